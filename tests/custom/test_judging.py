"""Judging a run by any metric, ending it early, and seeing what it gets wrong."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.custom.models import DATA, FRAMEWORKS, INPUTS, LABELS, torch_loss, torch_model
from tests.helpers import ON_MLX, ROOT, assert_same_bits, words
from tunebook.errors import collected_notes

TRAIN, TEST = DATA[:12], DATA[12:]


def f1_of_class_0(model):
    guesses, truth = model(torch.tensor(INPUTS[12:])).argmax(1) == 0, torch.tensor(LABELS[12:]) == 0
    return {"f1": 2 * (guesses & truth).sum() / (guesses.sum() + truth.sum())}


def test_evaluate_measures_each_checkpoint_and_changes_no_weight(train):
    run = train(data=TRAIN, held_out=TEST, evaluate=f1_of_class_0, learning_rate=0.1)
    curve = run.dataframe()["f1"].dropna()
    assert list(curve.index) == [0, 2, 4, 6, 8]
    for step in run.checkpoints():
        model = run.load_into(torch_model(), step).eval()
        assert curve[step] == pytest.approx(float(f1_of_class_0(model)["f1"]))

    def restless(model):
        model.train()(torch.randn(9, 6))  # which moves BatchNorm, and draws random numbers
        return {}

    plain = train(torch_model(dropout=0.5), name="plain")
    other = train(torch_model(dropout=0.5), name="other", evaluate=restless)
    assert plain.metrics()["loss"].tolist() == other.metrics()["loss"].tolist()
    assert plain.fixed_loss() == other.fixed_loss()


class Scripted(torch.nn.Module):
    """Its buffer counts the steps, so that a metric can be any curve."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = torch.nn.Linear(6, 3)
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, inputs):
        self.count += self.training
        return self.inner(inputs)


#        0  1  2  3  4  5  6  7             8  9  10
SCORES = [9, 1, 3, 2, 5, 5, 4, float("nan"), 6, 0, 0]


def scripted(out, kill_at=None, **changes):
    def score(model):
        if kill_at == (step := int(model.count)) and os.environ.get("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"score": SCORES[step]}

    values = {"steps": 10, "evaluate_every": 1, "checkpoint_every": 3, "progress": False}
    return tb.train(Scripted(), DATA, torch_loss, out=out, evaluate=score, **values | changes)


@pytest.mark.parametrize(
    ("goal", "best", "kept"),
    [({"maximize": "score"}, 8, [8, 10]), ({"minimize": "score"}, 9, [9, 10])],
)
def test_the_metric_decides_the_best_checkpoint_and_pruning(tmp_path, goal, best, kept):
    run = scripted(tmp_path, keep_checkpoints=1, **goal)
    assert (run.best_step(), list(run.checkpoints())) == (best, kept)
    assert run.load_into(Scripted(), "best").count == best


@pytest.mark.parametrize(("patience", "end", "best"), [(1, 3, 2), (2, 6, 4), (3, 7, 4), (4, 10, 8)])
def test_patience_counts_a_tie_and_a_gap_as_no_gain(tmp_path, patience, end, best):
    run = scripted(tmp_path, maximize="score", patience=patience)
    assert (run.status.state, run.status.step, run.best_step()) == ("finished", end, best)
    assert ("Ended early" in run.status.message) == (end < 10)
    with collected_notes() as notes:
        assert scripted(tmp_path, maximize="score", patience=patience).status.step == end
    assert not notes
    if end < 10:
        assert scripted(tmp_path, maximize="score", patience=9).status.step == 10


def test_patience_survives_a_kill(tmp_path):
    settings = {"kill_at": 7, "maximize": "score", "patience": 3}
    call = (
        f"from tests.custom.test_judging import *; scripted({str(tmp_path / 'a')!r}, **{settings})"
    )
    killed = subprocess.run([sys.executable, "-c", call], cwd=ROOT, env=os.environ | {"KILL": "1"})
    assert (killed.returncode, tb.Run(tmp_path / "a").status.state) == (-signal.SIGKILL, "killed")
    straight = scripted(tmp_path / "b", **settings)
    assert_same_bits(scripted(tmp_path / "a", **settings), straight)
    # A kill after the last checkpoint, and before the end was recorded.
    (tmp_path / "a/status.json").write_text('{"state": "running"}')
    resumed = scripted(tmp_path / "a", **settings)
    assert (resumed.status.state, resumed.status.step) == ("finished", 7)


def test_a_branch_has_its_own_patience(tmp_path):
    run = scripted(tmp_path / "a", maximize="score", patience=2)
    given = {"model": Scripted(), "data": DATA, "loss": torch_loss, "progress": False}
    given["evaluate"] = lambda model: {"score": SCORES[int(model.count)]}
    branch = run.branch(6, tmp_path / "b", learning_rate=1e-4, **given)
    assert (branch.status.state, branch.status.step) == ("finished", 10)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"maximize": "acuracy"}, "one of fixed_accuracy, fixed_loss, held_out_accuracy, held_out"),
        ({"maximize": "accuracy", "held_out": None}, "one of fixed_accuracy, fixed_loss$"),
        ({"maximize": "accuracy", "minimize": "loss"}, "give one"),
        ({"patience": 2, "evaluate_every": 0}, "need evaluate_every above 0"),
        ({"evaluate": lambda model: 0.5}, "Give a dict of numbers"),
        ({"evaluate": lambda model: {"f1": [0.5, 0.2]}}, "one number for each name"),
        ({"evaluate": lambda model: {"accuracy": 1}}, "both give 'accuracy'"),
        ({"evaluate": lambda model: {"held_out_loss": 1}}, "cannot be called"),
        ({"evaluate": lambda model: 1 / 0}, "`evaluate` failed"),
        ({"params": {"model": object()}}, "params: a object is not a number"),
    ],
)
def test_a_mistake_is_named_before_the_first_step(train, tmp_path, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        train(**{"held_out": TEST} | changes)
    assert not list(tmp_path.glob("run/_checkpoints/*"))


def test_a_misspelt_metric_at_a_resume_prunes_nothing(train):
    run = train(held_out=TEST)
    with pytest.raises(tb.TunebookError, match="no evaluation measures"):
        train(held_out=TEST, steps=12, maximize="acuracy", keep_checkpoints=1)
    assert (list(run.checkpoints()), run.status.step) == ([2, 4, 6, 8], 8)


def test_an_edited_evaluate_does_not_compete_with_its_earlier_numbers(train):
    train(evaluate=lambda model: {"f1": 100}, maximize="f1")
    with pytest.warns(tb.TunebookWarning, match="`evaluate` is not what it was"):
        run = train(evaluate=lambda model: {"f1": 1}, maximize="f1", steps=12)
    assert run.best_step() == 10


def test_epochs_see_each_example_that_often(tmp_path):
    run = tb.train(torch_model(), DATA, torch_loss, out=tmp_path, epochs=2, batch_size=4)
    seen = [index for step in range(1, 12) for index in run.batch(step).indices]
    assert (run.config.steps, np.bincount(seen).tolist()) == (11, [2] * len(DATA))


def test_a_config_is_judged_and_ended_in_the_same_way(configure):
    run = tb.fit(configure(steps=30, evaluate_every=1, maximize="fixed_loss", patience=2))
    losses = run.fixed_loss()
    assert run.best_step() == max(list(losses)[1:], key=losses.get) == run.status.step - 2
    assert tb.resume(run).status.state == "finished"


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_each_checkpoint_keeps_each_held_out_examples_results(train, framework):
    make, loss, _ = FRAMEWORKS[framework]
    run = train(make(), TRAIN, loss, held_out=TEST, evaluate_every=8, micro_batch_size=2)
    for step in run.checkpoints():
        (model := run.load_into(make(), step)).eval()
        if framework == "mlx":
            from mlx.core import array as tensor
        else:
            tensor = torch.tensor
        losses, metrics = loss(model, (tensor(INPUTS[12:]), tensor(LABELS[12:])))
        worst = run.mistakes(step)
        assert [m.index for m in worst] == np.argsort(-np.array(losses.tolist())).tolist()
        assert [m.loss for m in worst] == pytest.approx(sorted(losses.tolist())[::-1], rel=1e-4)
        right = metrics["accuracy"].tolist()
        assert all(m.metrics == {"accuracy": right[m.index]} for m in worst)


def test_two_runs_mistakes_are_shown_as_the_user_shows_them(train):
    def show(example):
        return f"<b>${example[0][0]:.3f}$"

    runs = [
        train(torch_model(seed), TRAIN, name=str(seed), held_out=TEST, show=show) for seed in (0, 3)
    ]
    right = [{m.index for m in run.mistakes() if m.metrics["accuracy"]} for run in runs]
    said = " ".join(words(tb.views.plot_mistakes(*runs)).split())
    for ours, theirs in (right, right[::-1]):
        assert ours - theirs
        assert f"gets {len(ours - theirs)} example" in said
    listed = {index for index in range(10) if show(TEST[index]) in said}
    assert listed == right[0] ^ right[1]
    assert f"It gets {10 - len(right[0])} of 10 wrong" in words(tb.views.plot_mistakes(runs[0]))

    other = train(data=TRAIN, name="other", held_out=TEST[::-1])
    with pytest.raises(tb.TunebookError, match="different held-out examples"):
        tb.views.plot_mistakes(runs[0], other)
    with pytest.raises(tb.TunebookError, match="has no held-out examples"):
        tb.explore.mistakes(train(name="none"))


def test_going_back_takes_later_results_along_and_a_branch_inherits_earlier_ones(train, tmp_path):
    run = train(model := torch_model(), TRAIN, held_out=TEST)
    branch = run.branch(4, tmp_path / "branch", learning_rate=0.1, progress=False)
    assert branch.mistakes(4) == run.mistakes(4)
    assert branch.mistakes(8) != run.mistakes(8)
    del model


def test_a_show_that_cannot_take_a_held_out_example_costs_no_run(train):
    data = [(*example, "a text") for example in TRAIN]
    with pytest.warns(tb.TunebookWarning, match="held-out examples cannot be shown"):
        run = train(
            data=data,
            held_out=TEST,
            loss=lambda model, batch: torch_loss(model, batch[:2]),
            show=lambda example: example[2],
        )
    assert run.status.state == "finished"
