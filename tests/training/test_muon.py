"""Muon beside torch's own, on both back ends, and in each way to ask for it."""

import numpy as np
import pytest
import torch

import tunebook as tb
from tests import stock
from tests.custom.models import DATA, mlx_loss, mlx_model, mlx_values, torch_loss, torch_model
from tests.helpers import ON_MLX, assert_same_bits, distance
from tunebook.backends.torch.optimizers import Muon

SHAPES = [(4, 24), (24, 4), (6, 6), (4, 3, 3, 3), (9,), ()]


def steps_of_torchs_own(start, gradients):
    """It takes only matrices, and iterates in bfloat16."""
    weight = torch.nn.Parameter(start.reshape(*start.shape[:1] or (1,), -1).clone())
    optimizer = torch.optim.Muon([weight], 0.05, 0.5, 0.7, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        weight.grad = gradient.reshape(weight.shape).clone()
        optimizer.step()
    return weight.detach().reshape(start.shape)


def on_torch(start, gradients):
    """Beside a weight of the same shape, and one that gets no gradient."""
    weight, other, idle = (torch.nn.Parameter(start.clone()) for _ in range(3))
    optimizer = Muon([other, idle, weight], 0.05, (0.7, 0.999), 0.5)
    for gradient in gradients:
        weight.grad, other.grad = gradient, 100 * torch.randn_like(gradient)
        optimizer.step()
    assert torch.equal(idle, start)
    return weight.detach()


def on_mlx(start, gradients):
    from tunebook.backends.mlx.learner import Muon, mx

    optimizer, weights = Muon(0.05, 0.7, 0.5), {"weight": mx.array(start.numpy())}
    for gradient in gradients:
        weights = optimizer.apply_gradients({"weight": mx.array(gradient.numpy())}, weights)
    return torch.tensor(np.array(weights["weight"]))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("ours", [on_torch, pytest.param(on_mlx, marks=ON_MLX)])
def test_its_steps_are_those_of_torchs_own_muon(ours, shape):
    start, *gradients = torch.randn(6, *shape, generator=torch.Generator().manual_seed(0))
    expected = steps_of_torchs_own(start, gradients)
    undecayed = expected - start * (1 - 0.05 * 0.5) ** 5
    assert (ours(start, gradients) - expected).norm() < 0.08 * undecayed.norm()


def test_an_empty_weight_is_passed_over_and_a_complex_one_is_two_real_ones():
    start, *gradients = torch.randn(4, 5, 3, 2, generator=torch.Generator().manual_seed(0))
    weight, empty = map(torch.nn.Parameter, [torch.view_as_complex(start.clone()), start[:0]])
    optimizer = Muon([weight, empty], 0.05, (0.7, 0.999), 0.5)
    for gradient in gradients:
        weight.grad, empty.grad = torch.view_as_complex(gradient), gradient[:0]
        optimizer.step()
    assert torch.allclose(torch.view_as_real(weight), on_torch(start, gradients), atol=1e-5)


def test_a_run_matches_a_plain_loop(tune):
    run = tb.fit(tune("sd15", optimizer="muon", betas=(0.6, 0.999)))
    stock.assert_matches_a_plain_loop(run, make=lambda own: Muon(own, 0.01, (0.6, 0), 0.01))


@pytest.mark.filterwarnings("ignore:Since the checkpoint")
@pytest.mark.parametrize("first", [pytest.param(each, marks=ON_MLX) for each in ("mlx", "torch")])
def test_a_run_resumes_exactly_and_takes_its_momentum_to_the_other_back_end(
    tune, stopped_at, first
):
    def config(name, backend):
        return tune("flux-schnell", name, optimizer="muon", backend=backend, resolution=(32, 32))

    straight = tb.fit(config("straight", first))
    for name in ("stopped", "moved"):
        stopped_at(config(name, first), 2)
    assert_same_bits(tb.fit(config("stopped", first)), straight)
    moved = tb.fit(config("moved", "torch" if first == "mlx" else "mlx"))
    assert distance(moved.adapter().weights, straight.adapter().weights) < 1e-3


def test_your_own_model_takes_it_by_name_and_a_branch_may_leave_it(tmp_path):
    def train(out, steps, optimizer="muon"):
        how = {"steps": steps, "optimizer": optimizer, "checkpoint_every": 2}
        return tb.train(model, DATA, torch_loss, out=tmp_path / out, learning_rate=0.01, **how)

    model = torch_model()
    run, losses = train("run", 6), {}
    for name, other in {"muon": "muon", "adamw": "adamw", "sgd": torch.optim.SGD}.items():
        branch = run.branch(3, tmp_path / name, optimizer=other)
        losses[name] = branch.metrics()["loss"].tolist()
    assert losses["muon"] == run.metrics()["loss"].tolist()
    assert len({own[3] for own in losses.values()}) == 1
    assert len({own[4] for own in losses.values()}) == 3

    assert run.at(3, optimizer="muon").losses == pytest.approx(run.metrics()["example_loss"][2])
    with pytest.raises(tb.TunebookError, match="optimizer does not apply"):
        run.at(3, optimizer="adamw")
    with pytest.warns(tb.TunebookWarning, match="the second of betas has no effect"):
        run.branch(3, tmp_path / "betas", betas=(0.8, 0.5))
    with pytest.warns(tb.TunebookWarning, match="multiplies the rate that Prodigy finds"):
        run.branch(3, tmp_path / "prodigy", optimizer="prodigy")

    model = torch_model()
    train("stopped", 3)
    assert distance(train("stopped", 6).adapter().weights, run.adapter().weights) == 0
    with pytest.raises(tb.TunebookError, match="optimizer was 'muon' and is now 'adamw'"):
        train("stopped", 8, None)
    with pytest.raises(tb.TunebookError, match=r"optimizer.*muon"):
        train("misspelt", 2, "moun")


@pytest.mark.parametrize("make", [pytest.param(mlx_model, marks=ON_MLX)])
def test_your_own_mlx_model_resumes_exactly(tmp_path, make):
    def train(model, out, steps):
        tb.train(model, DATA, mlx_loss, out=tmp_path / out, steps=steps, optimizer="muon")
        return mlx_values(model)

    train(stopped := make(), "stopped", 3)
    assert distance(train(stopped, "stopped", 6), train(make(), "straight", 6)) == 0


def test_a_family_may_have_other_defaults_for_it_which_a_branch_follows(configure, tmp_path):
    run = tb.fit(configure(optimizer="muon", schedule=None, warmup_steps=None, steps=4))
    assert run.metrics()["learning_rate"] == pytest.approx([0.026, 0.0195, 0.013, 0.0065])
    branch = run.branch(2, tmp_path / "branch", optimizer="adamw")
    assert branch.metrics()["loss"][:3].tolist() == run.metrics()["loss"][:3].tolist()
    assert (branch.config.learning_rate, branch.config.betas) == (6e-3, (0.9, 0.999))


def test_a_second_beta_gets_a_message(tune):
    (warning,) = tb.plan(tune("flux-schnell", optimizer="muon", betas=(0.9, 0.99))).warnings
    assert warning.startswith("the second of betas has no effect")
