"""The tree, the paired difference, the effect of a change, and the buttons that start a branch."""

import shutil

import numpy as np
import pytest

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tests.helpers import save_photo, words
from tunebook.launch.train import launch
from tunebook.runs.reader import as_run
from tunebook.views import paired
from tunebook.views.tree import tree_lanes

KEYS = {"steps": 40, "batch_size": 8, "learning_rate": 1e-3, "progress": False}


@pytest.fixture
def here(monkeypatch):
    """Has a branch train in this process, which saves starting another."""
    monkeypatch.setattr("tunebook.launch.branch.launch", lambda *given, **_: launch(*given))


def test_the_comparison_draws_a_tree_and_the_paired_difference(handle, tmp_path):
    run = tb.train(model := torch_model(), DATA, torch_loss, out=tmp_path / "a", **KEYS)
    fast = run.branch(10, tmp_path / "b", learning_rate=2e-3)
    runs = [run, fast, fast.branch(30, tmp_path / "c", without=[1]), run.branch(20, tmp_path / "d")]
    runs.append(tb.train(torch_model(), DATA, torch_loss, out=tmp_path / "e", seed=1, **KEYS))
    panel = handle(tb.explore.runs(runs))
    assert panel.text(".tb-tree > div").split("\n")[1::2] == [
        "1. a",
        "4. d: from step 20 of a, the same settings",
        "2. b: from step 10 of a, learning_rate 0.002",
        "3. c: from step 30 of b, without 1",
    ], model
    assert [lane.above for lane in tree_lanes(dict(enumerate(map(as_run, runs), 1)))] == [
        0,
        1,
        2,
        1,
    ]

    gaps = (fast.metrics()["loss"] - run.metrics()["loss"])[11:]
    (chart,) = panel.charts(1)
    line = chart["lines"][0]
    assert [each["name"] for each in chart["lines"]] == ["2. b", "3. c"]
    assert (line["x"][0], line["y"][-1]) == (14, pytest.approx(gaps[-10:].mean(), rel=1e-5))
    student = 2.262  # for nine degrees of freedom
    assert line["spread"][-1] == pytest.approx(student * gaps[-10:].std(ddof=1) / 10**0.5, 0.01)
    others = np.array([run.batch(step).indices for step in range(31, 41)]) != 1
    each = (runs[2].metrics()["example_loss"] - run.metrics()["example_loss"])[30:]
    expected = ((each * others).sum(1) / others.sum(1)).mean()
    assert chart["lines"][1]["y"][-1] == pytest.approx(expected, rel=1e-4)
    assert f"Run 2 is lower than run 1 by {-gaps[14:].mean():.2g} ± " in panel.text()
    assert "Runs 4 and 1 have the same losses so far" in panel.text()
    assert panel.saves(tb.views.plot_runs(runs))
    panel["Paired with"] = "5. e"
    assert "No other run has had its examples" in panel.text()

    early = fast.branch(4, tmp_path / "f", steps=5)
    assert [
        lane.above for lane in tree_lanes(dict(enumerate(map(as_run, (run, fast, early)), 1)))
    ] == [0, 1, 2]
    shutil.rmtree(run)
    assert "a (not shown)" in words(tb.views.plot_runs(runs[1:]))


def test_the_interval_of_noise_alone_has_zero_in_it_nineteen_times_in_twenty():
    for count in (6, 40):
        noise, steps = np.random.default_rng(0).normal(size=(4000, count)), np.arange(count)
        clear = [paired.gap(paired.Pair(steps, each, (steps, steps))).is_clear for each in noise]
        assert np.mean(clear) == pytest.approx(0.05, abs=0.012)


def test_branch_from_here_starts_what_its_form_says(handle, trained, here, tmp_path):
    run = trained()
    panel = handle(tb.explore.loss(run))
    panel["Batch of step"] = 3
    (button,) = (each for each in panel.find("button") if each.get_text() == "Branch from here")
    panel.send(set=button["data-name"], value=button["data-value"])
    panel["Learning rate"] = "fast"
    panel.press("Start the branch")
    assert panel.says("Learning rate: cannot be “fast”; type a number such as ")
    panel["Learning rate"], panel["Total steps"] = "0,001", "1,000"
    assert panel.text(".tb-code").endswith(", learning_rate='0,001', steps=1000)")
    panel["Learning rate"], panel["Total steps"] = "1e-3", "4"
    assert panel.text(".tb-code").endswith(", learning_rate=0.001, steps=4)")
    panel.press("Start the branch")
    assert panel.says("The branch was started")
    rates = tb.Run(tmp_path / "run-from-3-learning_rate=0.001-steps=4").metrics()["learning_rate"]
    assert rates.tolist() == [*run.metrics()["learning_rate"][:3], 1e-3]


def test_an_untouched_branch_form_keeps_a_linear_schedule(handle, configure):
    panel = handle(tb.explore.loss(tb.fit(configure(schedule="linear", steps=2))))
    (button,) = (each for each in panel.find("button") if each.get_text() == "Branch from here")
    panel.send(set=button["data-name"], value=button["data-value"])
    assert panel.text(".tb-code").endswith('run-from-2-steps=3", steps=3)')


def test_a_branch_from_the_end_trains_on_and_is_started_only_once(handle, trained, here, tmp_path):
    panel = handle(trained())
    panel.send(set="Branch from step", value="6")  # as "Branch from here" does
    panel.press("Start the branch")
    assert panel.says("The branch was started")
    assert tb.Run(tmp_path / "run-from-6-steps=9").status.step == 9
    panel.press("Start the branch")
    assert panel.says("has finished already, at step 9, so nothing was started")
    panel["Total steps"] = 4
    panel.press("Start the branch")
    assert panel.says("Total steps includes the 6 that")


def test_the_ranking_offers_to_train_without_a_flagged_picture(handle, configure, photos, here):
    for number in range(5):
        save_photo(photos / f"{number}.png", 1, (40 + number, 30))
    save_photo(photos / "odd.png", 7)
    run = tb.fit(configure(steps=12, checkpoint_every=6, evaluate_every=0, preview_every=12))
    ranking = handle(tb.explore.ranking(run))
    assert not ranking.can_press("Train without 0.png")
    ranking.press("Train without odd.png")
    branch = tb.Run(run.folder.with_name("run-without-odd"))
    assert curve_of(branch) == curve_of(run.branch(0, photos.parent / "whole", without="odd.png"))

    panel = handle(tb.explore.effect(run, branch))
    assert "run-without-odd beside run: without odd.png" in panel.text()
    shown = panel.pictures(".tb-grid img")
    assert np.array_equal(shown, [*run.samples(12), *branch.samples(12)])
    both = np.stack([each.metrics()["example_loss"] for each in (run, branch)])
    later = np.flatnonzero((both[0] != both[1]).any(1))
    later = later[len(later) // 2 :]
    is_odd = np.array([run.batch(int(row) + 1).paths for row in later]) == "odd.png"
    change = both[1, later][is_odd].sum() / both[0, later][is_odd].sum() - 1
    assert change > 0
    assert panel.text(".tb-flagged").startswith(f"odd.png\nleft out\n{change:+.1%} ± ")
    assert len(panel.find(".tb-interval")) == 6
    assert panel.saves(tb.views.plot_effect(run, branch), tb.views.plot_diff(run, branch))
    with pytest.raises(tb.TunebookError, match="have no steps on the same examples"):
        tb.views.plot_effect(run, tb.fit(configure("other", seed=3, steps=2)))


def curve_of(run):
    return run.metrics()["loss"].tolist()
