"""Branches, `run.at` and `run.find_rate` on a model of one's own, beside a plain loop."""

import copy
import gc
import shutil
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import tunebook as tb
from tests.custom.models import (
    DATA,
    FRAMEWORKS,
    INPUTS,
    Augmented,
    assert_equal,
    torch_loss,
    torch_model,
    torch_values,
)
from tests.helpers import ON_MLX, assert_same_bits, curve, distance, snapshot
from tunebook.custom import past

BOTH = ["torch", pytest.param("mlx", marks=ON_MLX)]
KEYS = {"steps": 12, "batch_size": 4, "checkpoint_every": 4, "learning_rate": 0.02}
QUIET = {"progress": False}


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.1, momentum=0.9)


def batch_of(run, step):
    return torch.utils.data.default_collate([DATA[index] for index in run.batch(step).indices])


def plain_loop(run, last, change=lambda step, model, optimizer: optimizer, without=(), clip=None):
    """Returns a new model after these steps of the run's batches."""
    model = torch_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, weight_decay=0.01)
    for step in range(1, last + 1):
        optimizer = change(step, model, optimizer)
        kept = torch.tensor([not (step > 2 and at in without) for at in run.batch(step).indices])
        optimizer.zero_grad()
        (torch_loss(model, batch_of(run, step))[0] * kept).mean().backward()
        if clip and step > 6:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def assert_near(run, model):
    assert distance(run.adapter().weights, dict(weights_of(model))) < 1e-5


def weights_of(model):
    return ((name, each.detach().numpy()) for name, each in model.named_parameters())


@pytest.fixture
def run(tmp_path):
    run = tb.train(model := torch_model(), DATA, torch_loss, out=tmp_path / "a", **KEYS, **QUIET)
    run.model = model
    return run


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("lora", [False, True])
def test_with_no_change_it_ends_on_its_parents_bits_and_touches_nothing(tmp_path, name, lora):
    make, loss, values = FRAMEWORKS[name]
    targets = {"targets": ["0", "4"], "rank": 2} if lora else {}
    keys = KEYS | targets | {"schedule": "cosine", "warmup_steps": 2}
    run = tb.train(model := make(dropout=0.3), Augmented(), loss, out=tmp_path / "a", **keys)
    files, trained = snapshot(run), values(model.eval())
    for step in (0, 2, 4, 6):
        branch = run.branch(step, tmp_path / str(step), **QUIET)
        assert_same_bits(branch, run)
    for step in (1, 5, 7):
        assert run.at(step).losses == pytest.approx(run.batch(step).losses, rel=1e-6)
    assert snapshot(run) == files
    assert_equal(values(model), trained)
    assert not model.training


def test_each_change_holds_from_the_step_after(run, tmp_path):
    def change(step, model, optimizer):
        optimizer.param_groups[0] |= {"lr": 0.005, "weight_decay": 0.5} if step > 6 else {}
        return optimizer

    keys = {"learning_rate": 0.005, "weight_decay": 0.5, "max_grad_norm": 0.1}
    branch = run.branch(6, tmp_path / "b", steps=15, **keys)
    assert curve(branch)[:8] == curve(run)[:8]
    assert_near(branch, plain_loop(branch, 15, change, clip=0.1))
    assert (branch.config.learning_rate, run.config.learning_rate) == (0.005, 0.02)

    # A branch of a branch has its parent's whole course, from before their fork too.
    for step in (3, 6, 9):
        assert_same_bits(branch.branch(step, tmp_path / f"c{step}"), branch)
    assert branch.at(7).losses.tolist() == branch.batch(7).losses.tolist()
    cosine = run.branch(8, tmp_path / "d", schedule="cosine").metrics()["learning_rate"]
    assert cosine[7:9] == pytest.approx([0.02, 0.02 * (1 + np.cos(np.pi * 8 / 12)) / 2])


def test_another_optimizer_begins_afresh_after_the_replay(run, tmp_path):
    def change(step, model, optimizer):
        return torch.optim.SGD(model.parameters(), 0.02, 0.9) if step == 7 else optimizer

    with pytest.warns(tb.TunebookWarning, match="0.02 replaces the optimizer's own 0.1"):
        branch = run.branch(6, tmp_path / "b", optimizer=sgd)
    assert_near(branch, plain_loop(run, 12, change))
    assert branch.at(7).losses.tolist() == branch.batch(7).losses.tolist()
    with pytest.raises(tb.TunebookError, match="its optimizer changed after step 6"):
        branch.at(3)
    with pytest.raises(tb.TunebookError, match="weight_decay cannot change"):
        branch.branch(8, tmp_path / "c", weight_decay=0.3)


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("stop", [5, 6, 7])
@pytest.mark.filterwarnings("ignore:.*going back")
def test_a_branch_that_was_stopped_goes_on_alone_to_the_same_bits(tmp_path, at_step, name, stop):
    make, loss, _ = FRAMEWORKS[name]
    run = tb.train(model := make(dropout=0.3), DATA, loss, out=tmp_path / "a", **KEYS)
    keys = {"learning_rate": 0.007, "weight_decay": 0.4}
    straight = run.branch(6, tmp_path / "straight", without=[3], **keys)
    at_step(stop, lambda: tb.Run(tmp_path / "b").stop(wait=False))
    assert run.branch(6, tmp_path / "b", without=3, **keys).status.step == stop
    shutil.rmtree(run), model
    again = tb.train(make(dropout=0.3), DATA, loss, out=tmp_path / "b", **KEYS | keys)
    assert [line for line in curve(again) if "loss" in line] == [
        line for line in curve(straight) if "loss" in line
    ]
    assert_equal(again.adapter().weights, straight.adapter().weights)


def test_without_is_the_parent_until_the_draw_and_then_a_loop_with_no_weight_on_it(run, tmp_path):
    example = run.batch(5).indices[0]
    assert all(example not in run.batch(step).indices for step in range(1, 5))
    branch = run.branch(2, tmp_path / "b", without=[example])
    ours, theirs = branch.metrics()["example_loss"], run.metrics()["example_loss"]
    assert ours[:5].tolist() == theirs[:5].tolist()
    assert (ours[5] != theirs[5]).all()
    assert_near(branch, plain_loop(run, 12, without=[example]))


def test_a_moment_has_autograds_gradients_and_a_live_model(run):
    moment, model = run.at(7), plain_loop(run, 6)
    before = copy.deepcopy(model)
    model.zero_grad()
    losses, weights = torch_loss(model, batch_of(run, 7))[0], dict(model.named_parameters())
    each = [torch.autograd.grad(x, [*weights.values()], retain_graph=True) for x in losses]
    losses.mean().backward()
    norms = [float(torch.cat([g.flatten() for g in own]).norm()) for own in each]
    assert moment.example_norms == pytest.approx(norms, rel=1e-4)
    layers = {k: torch.cat([w.grad.flatten() for w in model[int(k)].parameters()]) for k in "014"}
    assert moment.layer_norms == pytest.approx(
        {k: float(g.norm()) for k, g in layers.items()}, 1e-4
    )
    assert moment.grad_norm == pytest.approx(run.metrics()["grad_norm"][6])
    assert torch.allclose(moment.model[4].weight.grad, weights["4.weight"].grad, atol=1e-6)
    assert distance(torch_values(moment.model), torch_values(before)) < 1e-5
    assert torch.equal(moment.batch[0], batch_of(run, 7)[0])

    seen, state = [], torch.get_rng_state()
    moment.model[2].register_forward_hook(lambda *given: seen.append(given[2].shape))
    assert moment.loss().tolist() == run.batch(7).losses.tolist()
    assert (seen, moment.fault) == ([(4, 8)], None)
    assert torch.equal(state, torch.get_rng_state())
    assert "The step" in moment._repr_html_()


@pytest.mark.xdist_group("mlx")
@pytest.mark.slow
def test_mlx_has_the_same_gradients_as_torch(tmp_path):
    make, loss, _ = FRAMEWORKS["mlx"]
    model, twin = make(), torch_model()
    for at in (0, 4):
        for key, weight in twin[at].named_parameters():
            weight.data = torch.tensor(np.array(model.layers[at][key]))
    ours = tb.train(model, DATA, loss, out=tmp_path / "a", **KEYS).at(6)
    theirs = tb.train(twin, DATA, torch_loss, out=tmp_path / "b", **KEYS).at(6)
    assert ours.example_norms == pytest.approx(theirs.example_norms, rel=1e-3)
    expected = {f"layers.{name}": norm for name, norm in theirs.layer_norms.items()}
    assert ours.layer_norms == pytest.approx(expected, rel=1e-3)
    assert ours.loss().tolist() == pytest.approx(ours.losses)
    assert ours.model is not model


def failing(name, fault):
    """Returns a model and a loss. Example 5 alone has a first number of 100."""
    if name == "torch":
        layers, top, call = nn, torch, "forward"
    else:
        FRAMEWORKS["mlx"][0]()
        import mlx.core as top
        import mlx.nn as layers

        call = "__call__"
    inner = {
        "output": lambda x: top.log(50 - x),
        "gradient": lambda x: top.abs(x - x[:, :1]) ** 0.5,
    }
    own = type("Own", (layers.Module,), {call: lambda _, x: inner.get(fault, lambda x: x)(x)})
    first = layers.Linear(6, 6)
    model = layers.Sequential(*([first, own()] if fault == "gradient" else [own(), first]))

    def loss(model, batch):
        return (model(batch) ** 2).mean(1) + (top.log(50 - batch[:, 0]) if fault == "loss" else 0)

    return model, loss


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(
    ("fault", "layer"), [("output", "0"), ("input", "0"), ("loss", None), ("gradient", "0")]
)
def test_it_names_where_a_number_first_was_not_finite(tmp_path, name, fault, layer):
    data, (model, loss) = INPUTS.copy(), failing(name, fault)
    keys = KEYS | {"evaluate_every": 4 * (fault == "input")}  # which then meets it first
    data[5, 0] = np.nan if fault == "input" else 100
    with pytest.raises(tb.TunebookError, match=r"not finite") as failure:
        tb.train(model, data, loss, out=tmp_path / "a", micro_batch_size=2, **keys)
    step = (run := tb.Run(tmp_path / "a")).status.step + 1
    assert f"`run.at({step})`" in str(failure.value)
    found = run.at(step).fault
    assert (found.stage, found.layer and found.layer.removeprefix("layers.")) == (fault, layer)
    assert fault == "gradient" or found.examples == ["example 5"]


def test_another_process_passes_the_same_model_data_and_loss(tmp_path):
    keys = {"held_out": DATA[:3], "optimizer": sgd}
    model = torch_model()
    run = tb.train(model, DATA, torch_loss, out=tmp_path / "a", steps=9, checkpoint_every=4, **keys)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert run.folder not in past._remembered
    with pytest.raises(tb.TunebookError, match="pass `model`, `data` and `loss` again"):
        run.branch(2, tmp_path / "b")
    given = {"model": torch_model(seed=5), "data": DATA, "loss": torch_loss, **keys}
    for step in (2, 6):
        assert_same_bits(run.branch(step, tmp_path / str(step), **given), run)
    refusals = {
        "some of them differ": {"data": DATA[::-1]},
        "another model": {"model": nn.Linear(6, 3)},
        "its own optimizer is needed": {"optimizer": torch.optim.Adam},
        "rank cannot change, since a branch has its parent's weights": {"rank": 3},
        "batch_size cannot change": {"batch_size": 2},
        "no example 22": {"without": [22]},
        "positions in the data": {"without": ["a.png"]},
        "needs more steps": {"steps": 6},
        "learning_rat": {"learning_rat": 1},
    }
    for cause, changes in refusals.items():
        with pytest.raises(tb.TunebookError, match=cause):
            run.branch(6, tmp_path / "b", **given | changes)
    assert not (tmp_path / "b").exists()
    for out in ("a", "2"):
        with pytest.raises(tb.TunebookError, match="holds another run"):
            run.branch(6, tmp_path / out, **given)
    with pytest.raises(tb.TunebookError, match="a step from 0 to 9, not 10"):
        run.branch(10, tmp_path / "b", **given)
    with pytest.warns(tb.TunebookWarning) as said:
        run.at(3, **given | {"loss": lambda model, batch: 2 * torch_loss(model, batch)[0]})
    assert "differ from the log's" in str(said[-1].message)


def test_a_replay_that_is_not_the_parents_says_so(run, tmp_path):
    with pytest.warns(tb.TunebookWarning, match="did not repeat its parent: the losses of step 4"):
        run.branch(3, tmp_path / "b", micro_batch_size=2)
    with pytest.raises(tb.TunebookError, match="is over by step 3"):
        run.branch(3, tmp_path / "c", warmup_steps=2)


def test_other_totals_leave_the_shared_steps_and_a_finished_branch_alone(tmp_path, at_step):
    keys = KEYS | {"schedule": "cosine", "checkpoint_every": 0}
    run = tb.train(model := torch_model(), DATA, torch_loss, out=tmp_path / "a", **keys)
    at_step(3, lambda: tb.Run(tmp_path / "b").stop(wait=False))
    run.branch(8, tmp_path / "b")
    assert curve(run.branch(8, tmp_path / "b", steps=20))[:9] == curve(run)[:9]
    tb.train(model, DATA, torch_loss, out=run, **keys | {"steps": 30})
    assert run.branch(8, tmp_path / "b").status.step == 20


@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_model_that_keeps_activations_and_an_unsaved_average(tmp_path, precision):
    class Keeper(nn.Linear):
        def forward(self, x):
            self.mean.lerp_(x.mean(), 0.5)
            self.last = super().forward(x - self.mean)
            return self.last

    (model := Keeper(6, 3)).register_buffer("mean", torch.ones(()), persistent=False)
    run = tb.train(model, DATA, torch_loss, out=tmp_path / "a", precision=precision, **KEYS)
    for step in (1, 3):
        moment = run.at(step)
        assert (moment.losses.tolist(), moment.fault) == (run.batch(step).losses.tolist(), None)
        assert moment.grad_norm == pytest.approx(run.metrics()["grad_norm"][step - 1], rel=1e-3)
        assert np.isfinite(moment.example_norms).all()


def test_steps_from_before_a_change_of_data_are_refused(run, tmp_path):
    keys = KEYS | {"steps": 16, "accept_changed_data": True}
    tb.train(run.model, DATA[:-1], torch_loss, out=run, **keys)
    assert run.at(14).losses.tolist() == run.batch(14).losses.tolist()
    with pytest.raises(tb.TunebookError, match="its data changed after step 12"):
        run.branch(11, tmp_path / "b")


@pytest.mark.parametrize("name", BOTH)
def test_a_search_recommends_the_rate_whose_branch_does_best(tmp_path, name):
    make, loss, _ = FRAMEWORKS[name]
    keys = KEYS | {"steps": 30, "learning_rate": 1e-4, "schedule": "cosine", "batch_size": 8}
    run = tb.train(model := make(), DATA, loss, out=tmp_path / "a", **keys)
    search = run.find_rate(2, tmp_path / "rates", rates=[1e-4, 0.05, 1e38], steps=12, **QUIET)
    assert (search.rate, len(search.runs)) == (0.05, 3), model
    assert (
        search.reason
        == "0.05 has the lowest loss over steps 9 to 14. 1e+38 diverged or did not finish."
    )
    whole = run.branch(2, tmp_path / "b", learning_rate=0.05)
    assert search.runs[0].metrics()["loss"].tolist() == whole.metrics()["loss"][:14].tolist()
    assert search.runs[1].metrics()["loss"].tolist() == run.metrics()["loss"][:14].tolist()
    assert search.reason in search._repr_html_()
    longer = run.find_rate(2, tmp_path / "rates", rates=[0.05, *np.arange(1, 9) / 1e4], steps=16)
    assert longer.runs[0].metrics()["loss"].tolist() == whole.metrics()["loss"][:18].tolist()
    late = run.find_rate(30, tmp_path / "late", rates=[1e-3, 1e-2], steps=6)
    assert "of its peak there" in late.reason
