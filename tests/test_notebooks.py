"""The notebooks under nbval. test_browser.py has the quickstart and the video notebook, whose runs
it begins in Chromium."""

import re

import nbformat
import pytest

import tunebook as tb
from tests.helpers import ROOT, logged_steps, nbval
from tunebook.store.songs import baseline

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_committed_notebook_shows_its_pictures_without_being_run(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert sum("image/png" in str(cell.outputs) for cell in cells) > len(cells) / 2
    assert "vnd.jupyter.widget" not in path.read_text()
    assert not re.search(r"(?<![\w/+])/(home|Users|root|tmp|work)/", path.read_text())


@pytest.mark.slow
def test_the_dreambooth_notebook_trains_and_exports_twice_in_a_row(tmp_path):
    nbval(ROOT / "notebooks/02_dreambooth.ipynb", tmp_path, times=2)
    run = tb.Run(tmp_path / "runs/corgi-stand-in-flux-dev")
    assert run.fixed_loss()[500] < 0.9 * run.fixed_loss()[0]
    assert len(list(tmp_path.glob("adapters/**/*.safetensors"))) == 2


@pytest.mark.slow
def test_the_inspection_notebook_finds_both_planted_faults(tmp_path):
    nbval(
        ROOT / "notebooks/03_inspect_adapters.ipynb",
        tmp_path,
        shorter={'"steps": 100': '"steps": 25'},
    )
    hardest, *others = tb.Run(tmp_path / "runs/puppy").ranking()
    assert (hardest.path, hardest.flags[0]) == ("extra/7.jpg", "far harder than the rest")
    assert not any("far harder than the rest" in rank.flags for rank in others)
    assert "looks like extra/6.jpg" in (tmp_path / "puppy.html").read_text()
    small = tb.load_adapter(tmp_path / "adapters/puppy-rank-8.safetensors")
    assert {small.rank(layer) for layer in small.alphas} == {8}


@pytest.mark.slow
def test_the_comparison_notebook_sweeps_and_trains_nothing_the_second_time(tmp_path):
    shorter = {'"steps": 30': '"steps": 8', "[4e-4, 1.5e-3, 6e-3]": "[4e-4, 1.5e-3]"}
    nbval(ROOT / "notebooks/04_compare_runs.ipynb", tmp_path, times=2, shorter=shorter)
    folders = [path.parent for path in tmp_path.glob("runs/*/*/run.json")]
    assert [logged_steps(folder) for folder in folders] == [8, 8]
    assert not any(tmp_path.glob("runs/*/*/train.log.1")), "a process was started again"


@pytest.mark.slow
def test_the_midi_notebook_beats_a_bigram_on_held_out_songs_and_runs_again(tmp_path):
    nbval(ROOT / "notebooks/06_text_to_midi.ipynb", tmp_path, times=2)
    run = tb.Run(tmp_path / "runs/freedoom")
    assert run.held_out_loss()[200] < 0.9 * sum(baseline(run.folder)["held_out_loss"])
