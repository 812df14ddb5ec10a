# Needs Python 3.11 or later. constraints.txt pins the tested versions.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/.ready
SERVERS := build/servers/.ready
NEWEST := $(CURDIR)/build/newest
# Jupyter starts the `python` that is first on the path.
export PATH := $(BIN):$(PATH)
# pip compiles nothing, so Python must keep the bytecode of what is imported.
unexport PYTHONDONTWRITEBYTECODE
# A test of a small model cannot use two cores, so each core gets tests of its own.
# The import of torch.compile costs each process two seconds, so its own tests turn it on.
TESTING := OMP_NUM_THREADS=1 TORCHDYNAMO_DISABLE=1 PYTHONPATH="$(CURDIR)/tests/site"
# glibc would give each step's memory back to the system, and fault it in again.
TESTING += MALLOC_TRIM_THRESHOLD_=1073741824 MALLOC_MMAP_THRESHOLD_=33554432
PROCESSES := auto
PYTEST = $(TESTING) "$(BIN)/pytest" -n $(PROCESSES) --maxprocesses=4 --dist=loadgroup --durations=20

.PHONY: setup demo lab test models suite cluster-beside quick cluster newest lint gpu notebooks bench

setup: $(READY)

# Each of these marks that .venv has some extras. The demo's are a small part of the rest.
.venv/.demo: EXTRAS := torch,lab
.venv/.lab: EXTRAS := all
$(READY): EXTRAS := all,dev
.venv/.demo .venv/.lab $(READY): pyproject.toml constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet --no-compile --constraint constraints.txt --editable ".[$(EXTRAS)]"
	touch $@

# Train on the sample photos, and leave build/demo/01_quickstart.html.
demo: .venv/.demo
	"$(BIN)/python" tools/render.py notebooks/01_quickstart.ipynb build/demo

lab: .venv/.lab
	"$(BIN)/tunebook" lab notebooks

# Everything. Needs Chromium, ffmpeg, OpenBLAS, g++, rsync and micromamba,
# and downloads its models once.
# The parts run side by side, so that one computes while another waits for a browser or for Ray.
test: $(READY)
	$(MAKE) --jobs=3 lint suite cluster-beside

models: $(READY)
	"$(BIN)/python" tools/fetch_model.py

suite: models
	$(PYTEST)

# One process is enough beside the suite. Its output comes whole, when it ends.
cluster-beside: models
	output=$$($(MAKE) cluster PROCESSES=0 2>&1); status=$$?; echo "$$output"; exit $$status

# From conda-forge, since Debian's sshd would start listening on every interface.
$(SERVERS):
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(@D)" --channel conda-forge minio-server openssh
	touch $@

# The tests that start Ray or a server, or load TensorFlow, where they can reach nothing outside.
# Ray lowers its workers' priority, which would starve them beside the suite.
cluster: $(READY) $(SERVERS)
	tools/offline env RAY_worker_niceness=0 $(PYTEST) tests/cluster

# The tests that need no browser or download, and little waiting.
quick: $(READY)
	$(PYTEST) -m "not slow"

# What a new user gets: no pinned version, on the newest Python for which conda-forge has torch.
newest:
	rm -rf "$(NEWEST)"
	micromamba create --quiet --yes --prefix "$(NEWEST)" --channel conda-forge python pip pytorch-cpu
	"$(NEWEST)/bin/pip" install --quiet --no-compile ".[torch,heic,pandas,tensorboard]" \
	  beautifulsoup4 mido nbclient nbformat pytest
	$(TESTING) "$(NEWEST)/bin/pytest" -m "not slow" -k "not frames_match and not cut_short" \
	  tests/data/test_captions.py tests/data/test_clips.py tests/data/test_images.py \
	  tests/*/test_format_*.py

lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

# Ten minutes at most: six and a half for figures, the most valuable first, and three for tests.
# TF32 is off for the tests, which compare with diffusers on the CPU.
gpu: $(READY)
	"$(BIN)/python" benchmarks/gpu.py --minutes 6.5 flux-dev sdxl wan qwen-image ltx-video
	NVIDIA_TF32_OVERRIDE=0 timeout 180 env $(PYTEST) --maxprocesses=12 --device cuda -m "not slow" \
	  tests/launch/test_resume.py tests/launch/test_offloading.py tests/launch/test_free_memory.py \
	  tests/custom/test_resume.py tests/custom/test_loaders.py tests/backends/test_torch.py \
	  tests/backends/test_frozen.py tests/backends/test_float16.py tests/backends/test_kernels.py \
	  tests/diffusion/test_families.py tests/diffusion/test_video.py tests/diffusion/test_wan.py \
	  tests/diffusion/test_editing.py tests/midi/test_training.py tests/training/test_settings.py

# Train afresh, and store the pictures in the committed notebooks.
notebooks: $(READY)
	rm -rf build/notebooks
	for notebook in notebooks/*.ipynb; do \
	  case $$notebook in *scale_out*|*keras*) within=tools/offline;; *) within=;; esac; \
	  $$within "$(BIN)/python" tools/render.py $$notebook build/notebooks || exit; \
	done
	cp build/notebooks/*.ipynb notebooks/

# About four hours on two cores. mflux comes without the MLX for CUDA that it asks for.
bench: $(READY) $(SERVERS)
	"$(BIN)/pip" install --quiet --constraint constraints.txt --editable ".[bench]"
	"$(BIN)/pip" install --quiet --no-deps --upgrade --target build/peers mflux==0.24.0 piexif toml
	for name in time_to_result chat chat_and_classifier optimizers release steps overhead own_model memory instruments video midi scores look paired compare race everything; do \
	  PYTHONPATH="$(CURDIR)/build/peers" "$(BIN)/python" benchmarks/$$name.py || exit; \
	done
	tools/offline "$(BIN)/python" benchmarks/scale_out.py
	tools/offline "$(BIN)/python" benchmarks/mirror.py
