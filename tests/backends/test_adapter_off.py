"""With its adapter switched off, a model gives what it gave before it had one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tunebook as tb
from tests.custom.models import mlx_model
from tests.helpers import ON_MLX
from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.training.task import State

PICTURES = torch.linspace(-1, 1, 2 * 3 * 4 * 4).reshape(2, 3, 4, 4)


def convolutional():
    layers = torch.nn.Conv2d(3, 2, 3), torch.nn.Tanh(), torch.nn.Flatten(), torch.nn.Linear(8, 3)
    return torch.nn.Sequential(*layers)


def trained_adapter(model):
    """Returns LoRA of rank 2 for every layer, with a B that is not zero."""
    chance, weights = np.random.default_rng(0), {}
    layers = frameworks.of(model).layers(model)
    for name, (outputs, *inputs) in layers.items():
        kernel = [1] * (len(inputs) - 1)
        weights[f"{name}.lora_A.weight"] = chance.random((2, *inputs), np.float32)
        weights[f"{name}.lora_B.weight"] = chance.random((outputs, 2, *kernel), np.float32)
    return State(weights, alphas=dict.fromkeys(layers, 2.0), kind="lora")


def test_a_torch_model_gives_its_bases_outputs_and_then_its_own_again():
    model = convolutional()
    framework, base = frameworks.of(model), model(PICTURES)
    framework.attach(model, trained_adapter(model))
    adapted = model(PICTURES)
    assert not torch.allclose(adapted, base)
    with framework.adapter_off(model):
        with framework.adapter_off(model):
            assert torch.equal(model(PICTURES), base)
        assert torch.equal(model(PICTURES), base)
    with pytest.raises(ZeroDivisionError), framework.adapter_off(model):
        raise ZeroDivisionError
    assert torch.equal(model(PICTURES), adapted)


def test_gradient_checkpointing_repeats_no_pass_with_the_wrong_layers():
    model = convolutional()
    framework, base = frameworks.of(model), model(PICTURES).detach()
    framework.attach(model, trained_adapter(model))
    weights = list(framework.trainable(model).values())
    expected = torch.autograd.grad((model(PICTURES) - base).square().sum(), weights)

    adapted = checkpoint(model, PICTURES, use_reentrant=False)
    with framework.adapter_off(model):
        reference = checkpoint(model, PICTURES, use_reentrant=False)
    found = torch.autograd.grad((adapted - reference).square().sum(), weights)
    assert all(map(torch.equal, found, expected))

    loss = checkpoint(model, PICTURES, use_reentrant=False).sum()
    with framework.adapter_off(model), pytest.raises(tb.TunebookError, match="adapter is off"):
        loss.backward()


@pytest.mark.parametrize("make", [pytest.param(mlx_model, marks=ON_MLX)])
def test_an_mlx_model_gives_its_bases_outputs_though_it_was_compiled_before(make):
    model = make().eval()
    import mlx.core as mx

    framework, inputs = frameworks.of(model), mx.arange(12.0).reshape(2, 6) / 12
    base, compiled_base = model(inputs), mx.compile(lambda x: model(x))(inputs)
    framework.attach(model, trained_adapter(model))
    compiled = mx.compile(lambda x: model(x), inputs=model.state)
    adapted = compiled(inputs)
    assert not mx.allclose(adapted, base)
    with framework.adapter_off(model):
        assert mx.array_equal(model(inputs), base)
        assert mx.array_equal(compiled(inputs), compiled_base)
    assert mx.array_equal(compiled(inputs), adapted)

    def against_base(weights):
        with framework.adapter_off(model.update(weights)):
            reference = model(inputs)
        return (model(inputs) - reference).square().sum()

    def against_constant(weights):
        return (model.update(weights)(inputs) - base).square().sum()

    weights = model.trainable_parameters()
    found, expected = (
        as_array(mx.compile(mx.grad(loss))(weights)["layers"][0]["lora_B"]["weight"])
        for loss in (against_base, against_constant)
    )
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("make", [convolutional, pytest.param(mlx_model, marks=ON_MLX)])
def test_it_is_refused_where_it_would_not_give_the_base(make):
    model = make()
    framework = frameworks.of(model)
    with pytest.raises(tb.TunebookError, match="no adapter"), framework.adapter_off(model):
        pass
    state, last = trained_adapter(model), max(framework.layers(model))
    weights = {k: v for k, v in state.weights.items() if not k.startswith(last)}
    weights[f"{last}.bias"] = np.ones(3, np.float32)
    del state.alphas[last]
    framework.attach(model, replace(state, weights=weights))
    with pytest.raises(tb.TunebookError, match="bias trains in full"), framework.adapter_off(model):
        pass
    layer = dict(model.named_modules())[last]
    layer.freeze() if make is mlx_model else layer.requires_grad_(False)  # which undoes nothing
    with pytest.raises(tb.TunebookError, match="bias trains in full"), framework.adapter_off(model):
        pass
