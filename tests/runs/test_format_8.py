"""Runs that format 8 stored. They must open and resume in every release: never regenerate them."""

import shutil

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.helpers import FIXTURES, distance
from tunebook.runs.reader import as_run
from tunebook.views.tree import tree_lanes

DATA = [(np.float32([n, n % 3, 1]) / 4, np.float32(n % 2)) for n in range(7)]
INDICES = [0, 3, 4]  # of step 4
OPTIONS = {
    "lora": {"targets": ["0", "3"], "rank": 2},
    "whole": {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9)},
    # From step 3 of a run at the default rate, and without example 3.
    "branch": {"targets": ["0", "3"], "rank": 2, "learning_rate": 0.05},
    "muon": {"targets": ["0", "3"], "rank": 2, "optimizer": "muon"},
}


def train(name, out, scale=1):
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1)
    )
    for weight in model.parameters():
        weight.data = (torch.arange(weight.numel()) % 5 - 1.5).view(weight.shape) / 4

    def loss(model, batch):
        errors = model(batch[0])[:, 0] - batch[1]
        return errors.square() * scale, {"error": errors.abs()}

    shown = {"show": lambda example: example[1], "sample": lambda model: ["text", np.eye(2)]}
    length = {"steps": 4, "batch_size": 3, "checkpoint_every": 2, "device": "cpu"}
    keys = shown | length | OPTIONS[name]
    return tb.train(model, DATA, loss, out=out, held_out=DATA[:2], **keys)


@pytest.mark.filterwarnings("ignore:Since the checkpoint", "ignore:.*going back")
@pytest.mark.parametrize("name", OPTIONS)
def test_it_opens_and_resumes_to_where_it_went(tmp_path, name):
    stored = tb.Run(FIXTURES / "format_8" / name)
    assert (stored.samples()[0], stored.batch(4).indices) == ("text", INDICES)
    assert stored.batch(4).shown == [[f"{index % 2}.0"] for index in INDICES]
    assert tb.diff(stored.checkpoints()[2], stored).total.distance > 0
    copy = shutil.copytree(stored, tmp_path / name)
    for step in (3, 4):
        (copy / f"_checkpoints/000000{step}_checkpoint.zip").unlink(missing_ok=True)
    again = train(name, copy)
    assert (copy / "_checkpoints/0000002_checkpoint.zip").read_bytes() == stored.checkpoints()[
        2
    ].read_bytes()
    assert again.metrics()["error"] == pytest.approx(stored.metrics()["error"], rel=1e-4)
    assert again.held_out_loss() == pytest.approx(stored.held_out_loss(), rel=1e-4)
    assert distance(again.adapter().weights, stored.adapter().weights) < 1e-4


def test_a_stored_run_comes_back_to_the_same_loss_and_not_to_an_edited_one(tmp_path):
    copy = shutil.copytree(FIXTURES / "format_8/whole", tmp_path / "run")
    assert train("whole", copy).status.step == 4
    with pytest.raises(tb.TunebookError, match="other code trained them"):
        train("whole", copy, scale=2)


def test_a_stored_branch_still_hangs_from_its_parent():
    runs = [as_run(FIXTURES / "format_8" / name) for name in ("muon", "muon-branch")]
    assert [lane.above for lane in tree_lanes(dict(enumerate(runs, 1)))] == [0, 1]


@pytest.mark.filterwarnings("ignore:Since the checkpoint", "ignore:these captions have several")
def test_a_run_with_prodigy_an_average_tags_and_two_resolutions_resumes_too(tmp_path):
    for name in ("format_2", "format_8/settings"):  # the first has its model and photos
        copy = shutil.copytree(FIXTURES / name, tmp_path / name)
    run = tb.Run(copy)
    again = tb.resume(run.checkpoints()[2], out=tmp_path / "again")
    assert again.batch(3).captions == ["first\nsecond", "a shape, red, round"]
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-5)
    learnt = tb.diff(run.checkpoints()[2], run).total.distance
    assert tb.diff(again, run).total.distance < learnt / 100
