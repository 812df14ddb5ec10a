"""Refusing a run whose checkpoints cannot fit."""

import re
import shutil

import pytest
import torch

import tunebook as tb
from tests.mirrored import train
from tunebook.launch import disk


@pytest.fixture
def free(monkeypatch):
    usage = shutil.disk_usage("/")
    return lambda size: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: usage._replace(free=size)
    )


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"ema_decay": 0.9},
        {"optimizer": "muon"},
        {"targets": ["0"], "rank": 200},
        {"optimizer": "adafactor"},
        {"optimizer": lambda weights: torch.optim.SGD(weights, 0.001, momentum=0.9)},
        {"optimizer": lambda weights: torch.optim.Adam(weights)},
    ],
)
def test_the_plan_is_what_the_checkpoints_then_take(tmp_path, free, settings):
    paths = train(tmp_path / "real", width=400, **settings).checkpoints().values()
    real = sum(path.stat().st_size for path in paths)
    free(int(0.9 * real))
    with pytest.raises(tb.TunebookError, match=r"for 3 checkpoints.*keep_checkpoints"):
        train(tmp_path / "run", width=400, **settings)
    assert not tb.Run(tmp_path / "run").status.step
    free(real)
    assert train(tmp_path / "run", width=400, **settings).status.state == "finished"


def test_the_advice_is_enough(configure, free):
    size = tb.fit(configure("one", steps=1, rank=8)).checkpoints()[1].stat().st_size
    free(4 * size)
    values = {"steps": 12, "checkpoint_every": 1, "rank": 8, "preview_every": 0}
    with pytest.raises(tb.TunebookError, match="for 12 checkpoints") as refusal:
        tb.fit(configure(**values))
    keep = int(re.search(r"keep_checkpoints to (\d+)", str(refusal.value))[1])
    assert tb.fit(configure(**values, keep_checkpoints=keep)).status.state == "finished"


def test_the_number_of_saves_is_the_loops():
    for start, steps, every in ((a, b, c) for a in range(7) for b in range(1, 9) for c in range(5)):
        due = [s for s in range(start + 1, steps + 1) if s == steps or (every and s % every == 0)]
        assert disk.planned_saves(start, steps, every) == len(due)
