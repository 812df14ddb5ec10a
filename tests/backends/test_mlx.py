"""FLUX.1 and FLUX.2 klein on MLX against the same run on torch."""

import os
import platform
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import tunebook as tb
from tests.custom.models import DATA, mlx_loss, mlx_model
from tests.helpers import ON_MLX, assert_same_bits, distance, python, save_config
from tunebook.backends.mlx.learner import MlxLearner
from tunebook.backends.torch.lora import layers
from tunebook.diffusion import latent, models, parts
from tunebook.diffusion.training import assemble
from tunebook.runs import checkpoints, record
from tunebook.training.config import revise
from tunebook.training.task import State

pytestmark = ON_MLX


def moved(run):
    return {name: weight for name, weight in run.adapter().weights.items() if "lora_B" in name}


@pytest.mark.parametrize(
    ("family", "edits"),
    [
        *[(family, False) for family in ("flux-dev", "flux-schnell", "flux2-klein")],
        *[(family, True) for family in ("flux-kontext", "flux2-klein")],
    ],
)
def test_the_output_and_every_layers_gradient_agree_with_torch(
    tune, pairs, stand_in, family, edits
):
    everything = list(layers(parts.skeleton(stand_in(family), "transformer")))
    # torch's exp differs in its last bit between CPU makers. A guidance of 3.5 makes that 1e-4.
    told = {"guidance": 0.5} if family in ("flux-dev", "flux-kontext") else {}
    make = pairs if edits else tune
    run = tb.fit(make(family, targets=everything, steps=2, alpha=3, max_grad_norm=0, **told))
    saved, found = checkpoints.newest(run.folder), {}
    for backend in ("torch", "mlx"):
        known = record.read(run.folder)
        known = replace(known, user_config=revise(known.user_config, {"backend": backend}))
        job, state = assemble(run.folder, known, models.locate(run.config.model, None), saved)
        learner = job.learner(State(state.weights, {}, state.alphas, kind=state.kind), 0)
        assert learner.environment()["backend"] == backend
        batch = job.data.load(job.data.plan(3))
        given = {k: v for k, v in batch.items() if v.dtype.kind in "if"}
        if backend == "torch":
            given = {name: torch.tensor(rows) for name, rows in given.items()}
        output = np.asarray(learner.apply(job._denoiser.predict, given))
        learner.step(batch, 0)
        found[backend] = output, learner.state().optimizer

    (output, moments), (expected, their_moments) = found["mlx"], found["torch"]
    assert np.abs(output - expected).max() < 1e-4 * np.abs(expected).max()
    # After one step from nothing, the first moment is a tenth of the gradient.
    for name in (name for name in their_moments if name.endswith("exp_avg")):
        scale = np.abs(their_moments[name]).max()
        assert np.abs(moments[name] - their_moments[name]).max() <= 1e-4 * scale, name
    assert sum(moment.any() for moment in moments.values()) > 0.9 * len(moments)


def test_klein_trains_quantised_and_resumes_exactly(tune, stopped_at):
    how = {"backend": "mlx", "quantize": 4, "resolution": (32, 32), "preview_every": 4}
    straight = tb.fit(tune("flux2-klein", "straight", ema_decay=0.5, **how))
    stopped_at(config := tune("flux2-klein", ema_decay=0.5, **how), 3)
    assert_same_bits(tb.fit(config), straight)


def test_ten_steps_agree_and_either_checkpoint_resumes_on_the_other(tune, tmp_path):
    options = {"steps": 10, "checkpoint_every": 5, "evaluate_every": 5, "preview_every": 10}
    options |= {"learning_rate": 1e-3, "max_grad_norm": 0.025, "schedule": "cosine"}
    runs = {b: tb.fit(tune("flux-dev", b, backend=b, **options)) for b in ("torch", "mlx")}
    assert runs["mlx"].metrics()["grad_norm"].max() > 0.025, "clipping took part"
    for first, second in (("torch", "mlx"), ("mlx", "torch")):
        with pytest.warns(tb.TunebookWarning, match=f"backend was {first} and is {second}"):
            runs[f"{first} first"] = tb.resume(
                runs[first].checkpoints()[5], backend=second, out=tmp_path / f"{first} first"
            )
    reference = runs.pop("torch")
    for run in runs.values():
        assert distance(moved(run), moved(reference)) < 1e-4
        assert distance(run.adapter().weights, reference.adapter().weights) < 1e-4
        assert run.metrics()["loss"] == pytest.approx(reference.metrics()["loss"], rel=1e-4)
        assert run.fixed_loss() == pytest.approx(reference.fixed_loss(), rel=1e-4)
        assert np.abs(run.samples() - reference.samples().astype(int)).max() <= 1


def test_slices_checkpointing_masks_and_class_pictures_agree_with_torch(tune, photos, tmp_path):
    masks = shutil.copytree(photos, tmp_path / "masks")
    options = {"masks": masks, "class_prompt": "a dog", "class_images": 2, "prior_weight": 0.5}
    reference = tb.fit(tune("flux-schnell", "torch", learning_rate=1e-3, **options))
    options |= {"micro_batch_size": 3, "gradient_checkpointing": False, "backend": "mlx"}
    run = tb.fit(tune("flux-schnell", learning_rate=1e-3, **options))
    assert distance(moved(run), moved(reference)) < 1e-3


def test_only_the_first_blocks_are_checkpointed_and_the_gradient_is_torchs(tune, monkeypatch):
    import mlx.core as mx

    calls, checkpoint = [], mx.checkpoint
    monkeypatch.setattr(mx, "checkpoint", lambda run: calls.append(1) or checkpoint(run))
    options = {"learning_rate": 1e-3, "resolution": (32, 32), "checkpointed_blocks": 3}
    run = tb.fit(tune("flux-schnell", backend="mlx", **options))
    assert len(calls) == 3
    assert distance(moved(run), moved(tb.fit(tune("flux-schnell", "torch", **options)))) < 1e-3


def test_a_step_is_traced_once_for_each_bucket_with_its_whole_batch(tune, monkeypatch):
    traced, step = [], MlxLearner._gradients

    def spy(self, weights, sums, part):
        traced.append(part["noised"].shape)
        return step(self, weights, sums, part)

    monkeypatch.setattr(MlxLearner, "_gradients", spy)
    tb.fit(tune("flux-schnell", backend="mlx", steps=10, batch_size=3, schedule="cosine"))
    assert sorted(traced) == [(3, 4, 6, 10), (3, 4, 10, 6)]


def test_the_packed_product_of_a_gpu_gives_what_unpacking_gives(tune, monkeypatch):
    unpacking = tb.fit(tune("flux-schnell", "unpacking", backend="mlx", quantize=4, steps=2))
    monkeypatch.setattr("tunebook.backends.mlx.layers.has_fast_packed_product", lambda: True)
    packed = tb.fit(tune("flux-schnell", backend="mlx", quantize=4, steps=2))
    for column in ("loss", "grad_norm"):
        assert packed.metrics()[column] == pytest.approx(unpacking.metrics()[column], rel=1e-3)


def test_bfloat16_is_near_float32_and_keeps_a_float32_state(tune):
    full, half = (
        tb.fit(tune("flux-schnell", name, backend="mlx", precision=name, steps=2))
        for name in ("float32", "bfloat16")
    )
    assert half.metrics()["loss"] == pytest.approx(full.metrics()["loss"], rel=0.03)
    assert not np.array_equal(half.metrics()["loss"], full.metrics()["loss"])
    with zipfile.ZipFile(half.checkpoints()[2]) as archive:
        moments = safetensors.numpy.load(archive.read("0000002_optimizer.safetensors"))
    assert {moment.dtype.name for moment in moments.values()} == {"float32"}


def test_mlx_holds_no_spare_buffers_while_torch_decodes_or_after_the_run(tune, monkeypatch):
    import mlx.core as mx

    spare, statistics = [], latent._statistics
    config = tune("flux-schnell", backend="mlx", preview_every=2)
    tb.fit(tune("flux-schnell", "fills the cache"))
    monkeypatch.setattr(
        latent, "_statistics", lambda *a: spare.append(mx.get_cache_memory()) or statistics(*a)
    )
    tb.fit(config)
    assert spare == [0, 0, 0]
    assert mx.get_cache_memory() == 0


def test_mlx_is_the_default_on_apple_silicon_and_a_moved_run_follows_its_machine(
    tune, stopped_at, monkeypatch
):
    with monkeypatch.context() as mac:
        mac.setattr(platform, "system", lambda: "Darwin")
        mac.setattr(platform, "machine", lambda: "arm64")
        run = stopped_at(tune("flux-schnell", backend=None), 2)
        assert run.config.backend == "mlx"
        assert tb.fit(tune("sd15", "other", backend=None, steps=1)).config.backend == "torch"
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    with pytest.warns(tb.TunebookWarning, match="backend was mlx and is torch"):
        assert tb.resume(run).status.state == "finished"


ABSENT = """
import ctypes
load = ctypes.CDLL.__init__
def refuse(self, name, *rest, **options):
    load(self, name and name.replace("openblas", "absent"), *rest, **options)
ctypes.CDLL.__init__ = refuse
"""


@pytest.mark.parametrize(
    ("before", "blas", "advice"),
    [
        ("", "openblas", ""),
        (ABSENT, "libblas", "OpenBLAS is not installed"),
        ("import mlx.core", "libblas", "imported before"),
    ],
    ids=["installed", "absent", "late"],
)
def test_on_linux_it_calls_openblas_or_says_why_not(tune, tmp_path, before, blas, advice):
    code = f"""{before}
import sys, tunebook as tb
print("advice:", tb.plan(sys.argv[1]).warnings)
"""
    config = save_config(tune("flux-schnell", backend="mlx"), tmp_path / "config.json")
    debug = {"LD_DEBUG": "bindings", "LD_DEBUG_OUTPUT": str(tmp_path / "loader")}
    said = python(code, config, env=os.environ | debug)
    assert advice in said if advice else "advice: []" in said
    # The dynamic loader's own account of where MLX's matrix product went.
    lines = (line for log in tmp_path.glob("loader.*") for line in log.read_text().splitlines())
    (bound,) = (line for line in lines if "libmlx.so [0] to" in line and "`cblas_sgemm'" in line)
    assert blas in bound.partition(" to ")[2]


@pytest.mark.parametrize("own", [1 << 20, 1 << 50])
def test_a_step_may_lower_the_limit_of_freed_buffers_but_never_raises_it(tmp_path, own):
    import mlx.core as mx

    def loss(model, batch):
        limits.append(mx.set_cache_limit(0))
        mx.set_cache_limit(limits[-1])
        return mlx_loss(model, batch)

    limits, usual = [], mx.set_cache_limit(own)
    try:
        tb.train(mlx_model(), DATA, loss, out=tmp_path / "run", steps=1, evaluate_every=0)
    finally:
        assert mx.set_cache_limit(usual) == own
    tenth = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 10
    assert limits[-1] == min(own, tenth)
