import functools
import gc
import os
import signal
from contextlib import suppress

import pytest
from PIL import Image, ImageOps

import tunebook as tb
from tests.helpers import TUNEBOOK, save_photo, save_pipeline, serving
from tests.music import save_song, save_t5
from tests.video import save_clip
from tunebook.backends import import_bitsandbytes
from tunebook.data.samples import Samples
from tunebook.runs import lock, status
from tunebook.runs.writer import RunWriter

import_bitsandbytes()  # before any test imports diffusers


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' runs train, such as cuda")


def pytest_collection_modifyitems(items):
    """The notebooks take minutes each. Left to the end, they would leave all cores but one idle."""
    items.sort(key=lambda item: item.path.name not in ("test_browser.py", "test_notebooks.py"))


@pytest.fixture(autouse=True)
def short_collections():
    """A run collects garbage between its stages. Walking the imported libraries each time would
    take longer than a small model trains, so the collector sees only what the test makes."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own, and no edit's log."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TUNEBOOK_CACHE", str(folder))
    monkeypatch.setenv("XDG_STATE_HOME", str(folder.with_name(f"{folder.name}-state")))
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return save_pipeline(tmp_path_factory.mktemp("model"))


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "photos"
    for index in range(5):
        save_photo(folder / f"{index}.png", index)
        (folder / f"{index}.txt").write_text(f"caption {index}")
    return folder


@pytest.fixture
def configure(model, photos, tmp_path, pytestconfig):
    """Makes configs for a run of a few steps. Five pictures do not divide into batches of three."""

    def make(name="run", **changes):
        values = {
            **{"model": model, "data": photos, "out": tmp_path / name},
            **{"steps": 6, "batch_size": 3, "rank": 2, "warmup_steps": 2},
            **{"device": pytestconfig.getoption("device"), "precision": "float32"},
            **{"schedule": "constant", "max_grad_norm": 1},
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
def drawn(monkeypatch):
    """Each step's samples, before they are compressed."""
    found, pending, files, save = {}, [], Samples.files, RunWriter.save_samples

    def spy(self, step, content):
        found[step] = pending.pop()
        save(self, step, content)

    monkeypatch.setattr(Samples, "files", lambda self: pending.append(self.pixels) or files(self))
    monkeypatch.setattr(RunWriter, "save_samples", spy)
    return found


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
    users = ("scoring", "embeddings", "captioning", "views.workshop")
    for module in ("launch.sampling_process", *(f"diffusion.{each}" for each in users)):
        monkeypatch.setattr(f"tunebook.{module}.call", lambda function, *given: function(*given))
    monkeypatch.setattr("tunebook.launch.sampling_process._loaded", {})


@pytest.fixture
def at_step(monkeypatch):
    """Schedules an action for the moment when a step has been logged, once."""
    actions = {}
    log_step = RunWriter.log_step

    def spy(self, step, *rest):
        log_step(self, step, *rest)
        actions.pop(step, lambda: None)()

    monkeypatch.setattr(RunWriter, "log_step", spy)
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
