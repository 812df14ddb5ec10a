import pytest

import tunebook as tb
from tests.helpers import ROOT, nbval
from tunebook.midi.songs import read_baseline


@pytest.mark.slow
@pytest.mark.usefixtures("fast_matmul")
def test_the_midi_notebook_beats_a_bigram_on_held_out_songs_and_runs_again(tmp_path):
    nbval(ROOT / "notebooks/09_text_to_midi.ipynb", tmp_path, times=2, check="assert gap >= 12")
    run = tb.Run(tmp_path / "runs/freedoom")
    assert (run.batch(1).segments < 0).mean() < 0.1
    assert run.held_out_loss()[200] < 0.9 * sum(read_baseline(run.folder)["held_out_loss"])
