"""A small run to mirror, here or on what stands for another machine."""

import json
import multiprocessing
import os
import random
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import tunebook as tb
from tests.helpers import curve, members
from tests.servers import kill_family
from tunebook.runs import status
from tunebook.runs.remote import mirror
from tunebook.runs.remote.store import Store

_SECONDS_A_STEP = "TEST_SECONDS_A_STEP"


def loss(model, batch):
    """It draws on Python's own generator, as many augmentations do."""
    time.sleep(float(os.environ.get(_SECONDS_A_STEP, 0)))
    inputs, labels = batch
    return (model(inputs * random.uniform(0.5, 1.5))[:, 0] - labels).square()


def describe(model):
    return f"{next(model.parameters()).sum().item():.6f}"


def train(out, mirror=None, width=8, loss=loss, **changes):
    import torch

    torch.manual_seed(0)
    layers = torch.nn.Linear(width, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, 1)
    data = torch.utils.data.TensorDataset(torch.randn(22, width), torch.randn(22))
    values = {"steps": 12, "batch_size": 4, "checkpoint_every": 4, "evaluate_every": 4}
    values |= {"preview_every": 4, "device": "cpu", "progress": False}
    values |= {
        "held_out": [data[0], data[1]],
        "sample": describe,
        "show": lambda pair: str(pair[1]),
    }
    return tb.train(
        torch.nn.Sequential(*layers), data, loss, out=out, mirror=mirror, **values | changes
    )


def _main(environment, out, mirror, changes):
    os.environ.update(environment)
    train(out, mirror, **changes)


@contextmanager
def machine(folder, mirror=None, seconds=0.02, **changes):
    """Yields a process that trains in `folder`/run, with a cache of its own. It is killed if it
    outlasts the block."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.mirrored_imports"])
    environment = os.environ | {
        "TUNEBOOK_CACHE": str(folder / "cache"),
        _SECONDS_A_STEP: str(seconds),
    }
    process = context.Process(target=_main, args=[environment, folder / "run", mirror, changes])
    process.start()
    try:
        yield process
    finally:
        if process.is_alive():
            kill_family(process.pid)
        process.join()


def lose(process, folder):
    kill_family(process.pid)
    process.join()
    shutil.rmtree(folder, ignore_errors=True)


def mirrored_step(folder):
    """The newest checkpoint that a trainer says its mirror has."""
    upload = status.read_upload(Path(folder))
    return upload.checkpoint if upload else 0


def head(url):
    found = mirror.read_head(Store(str(url)))
    return found and json.loads(found.model_dump_json())


def assert_part_of(run, straight):
    """Every checkpoint of a run is the straight one's, and its curve is whole as far as those."""
    saved, lines = run.checkpoints(), curve(run)
    assert lines == curve(straight)[: len(lines)]
    assert max(saved, default=0) <= run.status.step
    for step, path in saved.items():
        assert members(path) == members(straight.checkpoints()[step])
    for step in run.sample_steps():
        assert run.samples(step) == straight.samples(step)
    assert {step for step in straight.sample_steps() if step < max(saved, default=0)} <= set(
        run.sample_steps()
    )


def assert_same(run, straight):
    assert run.status.state == "finished"
    assert curve(run) == curve(straight)
    assert max(run.checkpoints()) == max(straight.checkpoints())
    assert run.sample_steps() == straight.sample_steps()
    assert_part_of(run, straight)
