"""A video run that format 3 stored. It must open and resume in every release: never regenerate
it."""

import shutil

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import FIXTURES, distance, words
from tests.video import gap, moving

pytestmark = pytest.mark.filterwarnings("ignore:Since the checkpoint", "ignore:these clips are too")


@pytest.fixture
def run(tmp_path):
    return tb.Run(shutil.copytree(FIXTURES / "format_3", tmp_path / "copy") / "run")


def test_it_opens_whole(run):
    assert (run.status.state, run.config.fps, run.adapter().family) == ("finished", 16, "wan")
    assert (run.sample_steps(), run.samples().shape) == ([0, 6], (1, 5, 32, 16, 3))
    batches = {batch.paths[0]: batch for batch in map(run.batch, range(1, 7))}
    assert batches["still.png"].noised.shape == (2, 16, 1, 2, 2)
    assert gap(batches["tall.mkv"].pixels[0], moving(1, 5, (16, 32))) < 12
    assert "window 3 of 3" in words(tb.views.plot_clip(run, "long.mkv", 3))


@pytest.mark.parametrize("has_inputs", [True, False])
def test_it_resumes_to_where_it_went_then(run, tmp_path, has_inputs):
    if not has_inputs:  # so the same frames must be chosen again
        shutil.rmtree(run.folder / "inputs")
    again = tb.resume(run.checkpoints()[3], out=tmp_path / "again")
    assert again.metrics()["example_loss"] == pytest.approx(run.metrics()["example_loss"], rel=1e-4)
    assert again.fixed_loss() == pytest.approx(run.fixed_loss(), rel=1e-4)
    assert distance(again.adapter().weights, run.adapter().weights) < 1e-3
    assert np.abs(again.samples() - run.samples().astype(int)).mean() < 3
