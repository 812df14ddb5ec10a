"""A MIDI run that format 4 stored. It must open and resume in every release: never regenerate
it."""

import shutil

import pytest

import tunebook as tb
from tests.helpers import FIXTURES, curve, distance, words
from tests.music import heard, listed
from tunebook.midi import Composer

pytestmark = pytest.mark.filterwarnings("ignore:Since the checkpoint")


@pytest.fixture
def run(tmp_path):
    return tb.Run(shutil.copytree(FIXTURES / "format_4", tmp_path / "copy") / "run")


def test_it_opens_whole(run):
    assert (run.status.state, run.samples().shape) == ("finished", (1, 192, 192, 3))
    batch = run.batch(4)
    assert batch.captions == ["sparse drums", "a chase", "low", "in a cellar", "low", "bass"]
    assert (batch.tokens.shape, batch.tokens.sum()) == ((2, 104, 7), 27001)
    assert "bigram, held-out" in words(tb.views.plot_columns(run))
    assert listed(Composer(run, 6)("low bass")) == heard(run.folder / "samples/0000006_1.mid")


def test_it_resumes_to_where_it_went_then(run, tmp_path):
    again = tb.resume(run.checkpoints()[3], out=tmp_path / "again")
    assert again.config.optimizer == "adamw"
    for key in ("example", "phrase", "backing", "semitones", "louder", "caption", "row", "offset"):
        assert [line.get(key) for line in curve(again)] == [line.get(key) for line in curve(run)]
    assert again.held_out_loss() == pytest.approx(run.held_out_loss(), rel=1e-4)
    assert distance(again.adapter().weights, run.adapter().weights) < 1e-3
