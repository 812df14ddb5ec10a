"""A model in 16 bits learns as it does in float32."""

import numpy as np
import pytest
import torch

from tests.custom.models import INPUTS, assert_equal, mlx_model
from tests.helpers import ON_MLX, distance
from tunebook.backends.frameworks import as_array
from tunebook.runs.reader import as_run

DTYPES = [
    *(("torch", dtype) for dtype in ("bfloat16", "float16")),
    *(pytest.param("mlx", dtype, marks=ON_MLX) for dtype in ("bfloat16", "float16")),
]


def scaling(framework, dtype, size=1.0):
    """Returns a norm layer, whose weights start at 1, and a loss that pulls them towards 3."""
    if framework == "torch":
        model, own = torch.nn.RMSNorm(6, eps=1e-5, dtype=getattr(torch, dtype)), torch

        def cast(values, dtype):
            return values.to(dtype)
    else:
        mlx_model()
        import mlx.core as own
        from mlx import nn

        (model := nn.RMSNorm(6)).set_dtype(getattr(own, dtype))

        def cast(values, dtype):
            return values.astype(dtype)

    def loss(model, batch):
        assert model.weight.dtype == getattr(own, dtype)
        outputs = cast(model(cast(batch, model.weight.dtype)), own.float32)
        return size * ((outputs - 3 * batch) ** 2).mean(1)

    return {"model": model, "data": INPUTS, "loss": loss}


def moved(run):
    return {name: weight - 1 for name, weight in run.adapter().weights.items()}


@pytest.mark.parametrize(("framework", "dtype"), DTYPES)
@pytest.mark.parametrize("ema_decay", [0, 0.9])
def test_small_updates_add_up_and_resume_to_the_same_bits(train, framework, dtype, ema_decay):
    keys = {"steps": 60, "learning_rate": 1e-4, "checkpoint_every": 30, "ema_decay": ema_decay}
    keys |= {"micro_batch_size": 2}
    wide = train(**scaling(framework, "float32"), name="wide", **keys)
    straight = train(**scaling(framework, dtype), name="straight", **keys)
    assert distance(moved(straight), moved(wide)) < 0.02

    train(**(given := scaling(framework, dtype)), **keys | {"steps": 45})
    run = train(**given, **keys)  # on the model that has the rounded weights by now
    assert_equal(run.adapter().weights, straight.adapter().weights)
    assert str(given["model"].weight.dtype).endswith(dtype)
    assert as_array(given["model"].weight) == pytest.approx(run.adapter().weights["weight"], 4e-3)


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_a_float16_models_small_gradients_do_not_round_to_zero(train, framework):
    wide, narrow = (train(**scaling(framework, n, 1e-8), name=n) for n in ("float32", "float16"))
    assert narrow.metrics()["grad_norm"] == pytest.approx(wide.metrics()["grad_norm"], rel=0.02)


@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.LBFGS, "adafactor"])
def test_any_optimizer_has_float32_state_and_resumes(train, optimizer):
    keys = {"optimizer": optimizer, "learning_rate": 1e-4}
    wide = train(**scaling("torch", "float32"), name="wide", **keys)
    straight = train(**scaling("torch", "bfloat16"), name="straight", **keys)
    train(**scaling("torch", "bfloat16"), steps=3, **keys)
    assert_equal(moved(train(**scaling("torch", "bfloat16"), **keys)), moved(straight))
    assert moved(straight)["weight"].all()
    if optimizer is not torch.optim.LBFGS:  # whose search stops where rounding hides a gain
        assert distance(moved(straight), moved(wide)) < 0.05


def test_the_log_has_the_rate_that_an_optimizer_found_itself(train):
    from prodigyopt import Prodigy

    made = []
    run = train(optimizer=lambda weights: made.append(Prodigy(weights)) or made[-1], steps=20)
    rates = run.metrics()["learning_rate"]
    assert rates[-1] == made[-1].param_groups[0]["d"] > 10 * rates[0]
    assert np.all(np.diff(rates) >= 0)


def test_a_weight_that_the_loss_itself_changes_keeps_the_change(train):
    def clamped(dtype):
        given = scaling("torch", dtype)

        def loss(model, batch):
            model.weight.data.clamp_(max=0.5)
            return given["loss"](model, batch)

        return train(**given | {"loss": loss}, name=dtype, learning_rate=0.01, evaluate_every=0)

    narrow, wide = (clamped(each).adapter().weights["weight"] for each in ("bfloat16", "float32"))
    assert narrow == pytest.approx(wide, abs=1e-3)


def test_weights_that_share_memory_get_both_updates_and_resume(train):
    def tied():
        model = torch.nn.ParameterList([torch.ones(2, 3, dtype=torch.bfloat16)])
        return model.append(torch.nn.Parameter(model[0].data.T[1:]))

    def loss(model, batch):
        return (model[0].sum() + 2 * model[1].sum()).float().expand(len(batch[1]))

    keys = {"loss": loss, "optimizer": torch.optim.SGD, "learning_rate": 1e-4, "device": "cpu"}
    train(tied(), steps=4, **keys)
    weights = as_run(train(tied(), **keys)).checkpoint().state.weights
    assert 1 - weights["0"] == pytest.approx(np.array([[8e-4, 24e-4, 24e-4]] * 2), rel=1e-3)
    assert np.array_equal(weights["1"], weights["0"].T[1:])
