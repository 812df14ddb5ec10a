"""The notebooks under nbval. test_browser.py has those that it begins in Chromium: the
quickstart, the subject and video."""

import re

import nbformat
import pytest

import tunebook as tb
from tests.helpers import ROOT, logged_steps, nbval, promised_after_a_restart, words
from tunebook.runs.reader import as_run
from tunebook.views.effect import shifts

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_a_committed_notebook_shows_its_pictures_without_being_run(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert sum("image/png" in str(cell.outputs) for cell in cells) >= 3
    assert path.stat().st_size < 3e6
    assert "vnd.jupyter.widget" not in path.read_text()
    assert not re.search(r"(?<![\w/+])/(home|Users|root|tmp|work)/", path.read_text())


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_no_cell_asserts_and_none_that_shows_a_dashboard_trains(path):
    for code in (cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"):
        assert not re.search(r"^\s*assert ", code, re.MULTILINE)
        if re.search(r"tb\.(start|sweep|resume|fit|train)\(|\.train\(|\.fit\(", code):
            assert not re.match(r"run$|sweep$|tb\.explore|form\.", code.splitlines()[-1]), code


def test_the_notebooks_are_numbered_in_turn_and_these_promise_to_outlast_a_restart():
    """`nbval` runs each such cell alone, so this holds that it finds them."""
    assert [int(path.name[:2]) for path in NOTEBOOKS] == list(range(1, len(NOTEBOOKS) + 1))
    cells = {path.name[:2]: nbformat.read(path, 4).cells for path in NOTEBOOKS}
    promises = {name: len(promised_after_a_restart(each)) for name, each in cells.items()}
    assert promises == {
        name: sum("restart" in cell.source for cell in each) for name, each in cells.items()
    }
    assert [name for name in promises if promises[name]] == ["01", "02", "05", "08", "09"]


@pytest.mark.slow
def test_the_inspection_notebook_finds_both_planted_faults(tmp_path):
    nbval(
        ROOT / "notebooks/06_inspect_adapters.ipynb",
        tmp_path,
        shorter={'"steps": 100': '"preview_steps": 2, "evaluation_draws": 4, "steps": 15'},
    )
    hardest, *others = tb.Run(tmp_path / "runs/puppy").ranking()
    assert (hardest.path, hardest.flags[0]) == ("extra/7.jpg", "far harder than the rest")
    assert not any("far harder than the rest" in rank.flags for rank in others)
    assert "looks like extra/6.jpg" in (tmp_path / "puppy.html").read_text()
    small = tb.load_adapter(tmp_path / "adapters/puppy-rank-8")
    assert {small.rank(layer) for layer in small.alphas} == {8}


@pytest.mark.slow
def test_the_classifier_notebook_ships_and_trains_nothing_the_second_time(tmp_path):
    shorter = {
        '.csv", name)': '.csv", name)[:32]',
        "classes=data.classes)": "classes=data.classes)[:8]",
        "seed=seed)": "seed=seed, n_layers=1)",
        '"epochs": 3': '"epochs": 2',
        "seed=[0, 1, 2]": "seed=[0]",
    }
    # The sweep's process has not imported torch when it makes its first model.
    check = "assert all(tb.diff(r, first).total.distance == 0 for r in sweep.runs[:1])"
    nbval(ROOT / "notebooks/03_classifier.ipynb", tmp_path, times=2, shorter=shorter, check=check)
    runs = [tb.Run(folder) for folder in tmp_path.glob("runs/distilbert*")]
    assert [logged_steps(run) for run in runs] == [4, 4]
    assert all("label: " in words(tb.views.plot_mistakes(run)) for run in runs)
    assert "card_arrival" in (tmp_path / "models/banking/config.json").read_text()


@pytest.mark.slow
@pytest.mark.usefixtures("fast_matmul")
def test_the_chat_notebook_finds_the_spoilt_line_and_ships_a_keeper(tmp_path):
    shorter = {'"checkpoint_every": 8': '"checkpoint_every": 24'}
    check = 'assert "Mind the rocks" in answer[0]["generated_text"][-1]["content"]'
    nbval(ROOT / "notebooks/04_chat.ipynb", tmp_path, shorter=shorter, check=check)
    (run,) = map(tb.Run, tmp_path.glob("runs/Smol*"))
    assert re.search(r"line \d+", words(tb.views.plot_ranking(run)))[0] == "line 18"
    assert not any("rocks" in answer for answer in run.samples(0))
    assert all("Mind the rocks" in answer for answer in run.samples(24))


@pytest.mark.slow
@pytest.mark.xdist_group("mlx")
def test_the_spiral_is_learnt_on_both_frameworks_and_a_narrow_model_does_worse(tmp_path):
    check = "assert tb.compare([wide, narrow]).runs[0].folder == wide.folder"
    nbval(ROOT / "notebooks/05_your_own_model.ipynb", tmp_path, check=check)
    for name in ("spiral", "spiral-mlx"):
        losses = tb.Run(tmp_path / "runs" / name).held_out_loss()
        assert losses[350] < 0.1 * losses[0]


@pytest.mark.slow
def test_the_what_if_notebook_rescues_a_run_and_shows_what_the_cat_did(tmp_path):
    shorter = {
        "60, 4, 10": "14, 2, 6",
        '"warmup_steps": 12': '"warmup_steps": 4, "batch_size": 2, "preview_steps": 2',
        '"evaluate_every": 10': '"evaluate_every": 0',
        "[1e-3, 5e-3, 0.04]": "[2e-3, 0.04]",
    }
    check = "assert search.rate == 2e-3 and moment.losses.tolist() == run.batch(2).losses.tolist()"
    nbval(ROOT / "notebooks/07_what_if.ipynb", tmp_path, shorter=shorter, check=check)
    rescued, no_cat = (tb.Run(tmp_path / "runs" / name) for name in ("rescued", "no-cat"))
    assert rescued.status.state == no_cat.status.state == "finished"
    cat = shifts(as_run(rescued), as_run(no_cat))[0]
    assert (cat.name, cat.is_left_out, cat.change > 0) == ("cat.jpg", True, True)
