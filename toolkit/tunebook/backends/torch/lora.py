"""Putting an adapter's layers on a model, and taking them off or switching them off."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from tunebook.backends.torch.adapted import Adapted, is_transposed
from tunebook.backends.weights import refuse_weights_beside_adapter
from tunebook.training import kinds
from tunebook.training.task import Shapes, State


def layers(model: nn.Module) -> Shapes:
    """Returns the shape (outputs, inputs, ...) of each layer that can have LoRA."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in list(model.named_modules())[1:]:
        if isinstance(layer, NonDynamicallyQuantizableLinear):
            continue  # MultiheadAttention reads its weight, and never calls it
        if isinstance(layer, nn.Linear):
            shapes[name] = layer.out_features, layer.in_features
        elif isinstance(layer, nn.Conv2d) and (layer.groups, layer.padding_mode) == (1, "zeros"):
            shapes[name] = tuple(layer.weight.shape)
        elif is_transposed(layer):
            shapes[name] = tuple(layer.get_parameter("weight").shape[::-1])
    return shapes


def attach(
    model: nn.Module,
    state: State,
    layer_class: type[Adapted] = Adapted,
    dropout: float | None = None,
) -> None:
    """Freezes the model, and adds the adapter's layers in float32. A layer that the model holds
    under several names is replaced under each."""
    model.requires_grad_(False)
    made = {}
    for name, alpha in state.alphas.items():
        base = model.get_submodule(name)
        device = next(base.parameters()).device
        stored = kinds.weights_of(state.weights, name)
        factors = {k.split(".")[1]: torch.tensor(v, device=device) for k, v in stored.items()}
        scale = alpha / kinds.rank_of(kinds.shapes_of(stored))
        made[base] = layer_class(base, state.kind or "", factors, scale).train(base.training)
        if dropout:
            made[base].dropout_rate = dropout
    for name, base in list(model.named_modules(remove_duplicate=False)):
        if base in made:
            if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer):
                made[base].register_forward_pre_hook(_no_fast_path)
            model.set_submodule(name, made[base])


def _no_fast_path(*_: object) -> None:
    """In evaluation, torch's encoder layer reads its layers' weights unless one has a hook."""


def adapted(model: nn.Module) -> dict[str, Adapted]:
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapted)}


def detach(model: nn.Module) -> None:
    """Takes every LoRA layer away. The model stays frozen."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, Adapted):
            model.set_submodule(name, layer.base)


@contextmanager
def switched_off(model: nn.Module, trained_in_full: Iterable[str] = ()) -> Iterator[None]:
    """Has each LoRA layer give its base's output. No pass is recorded meanwhile, so gradient
    checkpointing has none to repeat once the layers are on again."""
    layers = adapted(model)
    refuse_weights_beside_adapter([*trained_in_full, *trainable(model)], layers)
    switched = [layer for layer in layers.values() if not layer.is_off]
    for layer in switched:
        layer.is_off = True
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in switched:
            del layer.is_off  # or it would count among the layer's settings


_MOST_FOLDED = 64_000_000  # weights, each of which is held twice meanwhile


@torch.no_grad()
def folded_convolutions(model: nn.Module, dtype: torch.dtype) -> dict[Adapted, torch.Tensor]:
    """Returns each convolution's weight with its update added, if they are few. That takes a tenth
    to a fifth off a small UNet's pass. A 16-bit weight would lose a small update to rounding."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, Adapted) and type(layer.base) is nn.Conv2d
        if type(layer.base.weight) is nn.Parameter and layer.base.weight.dtype == torch.float32
    ]
    if sum(layer.base.weight.numel() for layer in layers) > _MOST_FOLDED:
        return {}
    return {each: each.base.weight.clone().add_(each.update()).to(dtype) for each in layers}


@contextmanager
def folded(weights: Mapping[Adapted, torch.Tensor]) -> Iterator[None]:
    """Has these layers compute with what `folded_convolutions` gave."""
    for layer, weight in weights.items():
        vars(layer)["_folded"] = weight
    try:
        yield
    finally:
        for layer in weights:
            del vars(layer)["_folded"]


def named(model: nn.Module, tensors: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns some of a model's tensors under the names that they have with no LoRA layers."""
    layers, found = adapted(model), {}
    for name, tensor in tensors:
        layer, _, key = name.rpartition(".base.")
        found[f"{layer}.{key}" if layer in layers else name] = tensor
    return found


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return named(model, (pair for pair in model.named_parameters() if pair[1].requires_grad))


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model that `torch.compile` was given, or any other model as it is."""
    return dict(model.named_children()).get("_orig_mod", model)
