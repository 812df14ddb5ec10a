import functools
import gc
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import tunebook as tb
from tests.helpers import TUNEBOOK, save_photo, save_pipeline, serving
from tests.music import save_song, save_t5
from tests.video import save_clip
from tunebook.backends import import_bitsandbytes
from tunebook.data import samples
from tunebook.launch import sampling_process
from tunebook.runs import lock, status

import_bitsandbytes()  # before any test imports diffusers


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' runs train, such as cuda")


def pytest_configure():
    """tests/site must not freeze objects in this process, where tests check that some are freed."""
    gc.callbacks.clear()


def pytest_collection_modifyitems(items):
    """Long tests go first. Left to the end, they would leave all cores but one idle."""

    def place(item):
        is_notebook = item.path.name in ("test_browser.py", "test_notebooks.py")
        return not is_notebook, not item.get_closest_marker("slow")

    items.sort(key=place)


@pytest.fixture(autouse=True)
def short_collections():
    """A run collects garbage between its stages. Walking the imported libraries each time would
    take longer than a small model trains, so the collector sees only what the test makes."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_wait_for_the_disk(monkeypatch):
    """Only a power cut could tell `fsync` from this, and it takes a seventh of a small run's time.
    The processes that a test starts call the real one."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own, and no edit's log."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TUNEBOOK_CACHE", str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder.with_name(f"{folder.name}-state")))
    return folder


@pytest.fixture(autouse=True)
def no_instrument_left_open():
    """One would go on drawing in a thread, which a later test that measures memory would count."""
    yield
    opened = getattr(sys.modules.get("tunebook.views.instrument"), "opened", {})
    while opened:
        opened.popitem()[1].close()


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("model"))


def save_captioned_photos(folder):
    for index in range(5):
        save_photo(folder / f"{index}.png", index)
        (folder / f"{index}.txt").write_text(f"caption {index}")
    return folder


@pytest.fixture
def photos(tmp_path):
    return save_captioned_photos(tmp_path / "photos")


@pytest.fixture
def configure(model, photos, tmp_path, pytestconfig):
    """Makes configs for a run of a few steps. Five pictures do not divide into batches of three."""

    def make(name="run", **changes):
        values = {
            **{"model": model, "data": photos, "out": tmp_path / name},
            **{"steps": 6, "batch_size": 3, "rank": 2, "warmup_steps": 2},
            **{"device": pytestconfig.getoption("device"), "precision": "float32"},
            **{"schedule": "constant", "max_grad_norm": 1, "optimizer": "adamw"},
            **{"checkpoint_every": 2, "evaluate_every": 3, "preview_every": 3},
            **{"preview_count": 2, "preview_steps": 2},
        }
        return tb.Config(**values | changes)

    yield make
    for held in tmp_path.rglob(lock.NAME):  # trainers that a failed test left behind
        pid = status.last_written(held.parent)["pid"]
        if lock.is_held(held.parent) and pid not in (None, os.getpid()):
            (held.parent / status.STOP).touch()
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


@pytest.fixture
def straight(configure, tmp_path, tmp_path_factory):
    """A copy of the run that `configure()` gives with no interruption, which is trained once."""
    shared = tmp_path_factory.getbasetemp() / "straight"
    if not shared.exists():
        tb.fit(configure(out=shared / "run", data=save_captioned_photos(shared / "photos")))
    return tb.Run(shutil.copytree(shared / "run", tmp_path / "straight"))


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """The folder of a small text-to-image model, by name."""
    from tunebook.diffusion.families import stand_ins

    @functools.cache
    def make(name):
        stand_ins.save(name, folder := tmp_path_factory.mktemp(name))
        return folder

    return make


@pytest.fixture
def tune(configure, stand_in, photos):
    """Makes configs for a text-to-image model, on three wide pictures and two tall ones."""
    for index in (3, 4):
        save_photo(photos / f"{index}.png", index, size=(30, 56))

    def make(family, name="run", **changes):
        values = {
            **{"model": stand_in(family), "resolution": 32, "batch_size": 2, "steps": 4},
            **{"learning_rate": 1e-2, "warmup_steps": 0, "backend": "torch"},
            **{"evaluate_every": 0, "preview_every": 0, "preview_count": 1},
        }
        return configure(name, **values | changes)

    return make


@pytest.fixture
def footage(tmp_path):
    """A folder of captioned clips at 24 fps, and the frames of each."""
    folder, frames = tmp_path / "clips", {}
    shapes = {"long": (20, (64, 32)), "wide": (9, (64, 32)), "tall": (12, (32, 64))}
    for seed, (name, shape) in enumerate(shapes.items()):
        frames[f"{name}.mkv"] = save_clip(folder / f"{name}.mkv", seed, *shape)
        (folder / f"{name}.txt").write_text(f"a {name} clip")
    return folder, frames


@pytest.fixture
def film(tune, footage):
    """Makes configs for a video model, whose buckets are the sizes of the clips."""

    def make(family, name="run", **changes):
        values = {"data": footage[0], "resolution": None, "fps": 24}
        return tune(family, name, **values | {"buckets": [(9, 32, 64), (9, 64, 32)]} | changes)

    return make


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    """Each step's sample clips in the run called "run", before they were compressed."""
    originals, encode = {}, samples.encode_mp4

    def remember(pixels, fps):
        originals[content := encode(pixels, fps)] = pixels
        return content

    class ByStep:
        def __getitem__(self, step):
            files = sorted(tmp_path.glob(f"run/samples/{step:07}_*.mp4"))
            return np.stack([originals[file.read_bytes()] for file in files])

    monkeypatch.setattr(samples, "encode_mp4", remember)
    return ByStep()


@pytest.fixture
def pairs(tune, photos, tmp_path):
    """Makes configs for an editing model. Each control is its picture's negative."""
    (tmp_path / "before").mkdir()
    for path in photos.glob("*.png"):
        ImageOps.invert(Image.open(path)).save(tmp_path / "before" / path.with_suffix(".bmp").name)
    return lambda *names, **changes: tune(*names, **{"controls": tmp_path / "before"} | changes)


@pytest.fixture
def drawing_here(monkeypatch):
    """Has samples drawn and scored in this process, which saves starting another."""

    def call_here(function, *arguments):
        return function(*arguments)

    def replace(old, new):
        for name, module in list(sys.modules.items()):
            if name.startswith("tunebook.") and vars(module).get("call") is old:
                module.call = new

    monkeypatch.setattr(sampling_process, "_loaded", {})
    replace(call := sampling_process.call, call_here)
    yield
    replace(call_here, call)


@pytest.fixture
def at_step(monkeypatch):
    """Schedules an action, once, for the moment when a step's line reaches a metrics.jsonl."""
    actions, open_path = {}, Path.open

    class WatchedLog(io.FileIO):
        def write(self, raw):
            written = super().write(raw)
            if "grad_norm" in (line := json.loads(raw)):
                actions.pop(line["step"], lambda: None)()
            return written

    def open_watched(path, mode="r", *arguments, **options):
        if actions and (path.name, mode) == ("metrics.jsonl", "ab"):
            return WatchedLog(path, mode)
        return open_path(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_watched)
    return actions.__setitem__


@pytest.fixture
def stopped_at(at_step):
    """Trains a config, and presses Stop during a step."""

    def train(config, step):
        at_step(step, lambda: tb.Run(config.out).stop(wait=False))
        run = tb.fit(config)
        assert (run.status.state, run.status.step) == ("stopped", step)
        return run

    return train


@pytest.fixture(scope="session")
def t5(tmp_path_factory):
    return save_t5(tmp_path_factory.mktemp("t5"))


@pytest.fixture
def songs(tmp_path):
    for seed in range(5):
        save_song(tmp_path / f"songs/{seed}.mid", seed)
    return tmp_path / "songs"


@pytest.fixture
def rehearse(t5, songs, tmp_path, pytestconfig):
    """Makes configs for a text-to-MIDI run of a few steps, on 24 phrases."""

    def make(name="run", **changes):
        values = {
            **{"model": t5, "data": songs, "out": tmp_path / name, "steps": 6, "batch_size": 7},
            **{"device": pytestconfig.getoption("device"), "precision": "float32"},
            **{"decoder_width": 32, "sequence_length": 64, "accompaniment": 0.5, "warmup_steps": 0},
            **{"checkpoint_every": 2, "evaluate_every": 3, "preview_every": 6},
            **{"preview_prompts": ["low bass"], "schedule": "constant"},
        }
        return tb.Config(**values | changes)

    return make


@pytest.fixture
def untraced(monkeypatch):
    """`torch.compile` wraps a model, and so renames its layers, but traces nothing."""
    import torch

    monkeypatch.delenv("TORCHDYNAMO_DISABLE", raising=False)
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.fixture(scope="session")
def mkl_override(tmp_path_factory):
    """A library that makes MKL choose its kernels by a CPU's instructions, and not by its maker."""
    library = tmp_path_factory.mktemp("mkl") / "any_maker.so"
    source = "int mkl_serv_intel_cpu() { return 1; } int mkl_serv_intel_cpu_true() { return 1; }"
    command = ["g++", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    return library


@pytest.fixture
def fast_matmul(request, monkeypatch):
    """On an AMD CPU, torch multiplies matrices twice as fast in the processes that a test starts.
    They then round differently from this one, so this is not for a test that compares bits."""
    if sys.platform == "linux":
        monkeypatch.setenv("LD_PRELOAD", str(request.getfixturevalue("mkl_override")), prepend=":")


@pytest.fixture
def page():
    from tests.browser import chromium

    with chromium() as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error.stack or ""))
        yield page
    assert not [stack for stack in errors if "blob:" in stack], "a widget's script failed"


@pytest.fixture
def lab(page, tmp_path):
    from tests.browser import Lab

    with serving(TUNEBOOK, tmp_path) as address:
        yield Lab(page, address, tmp_path)
    for folder in tmp_path.glob("lab/runs/*"):
        with suppress(tb.TunebookError):
            tb.Run(folder).stop()
