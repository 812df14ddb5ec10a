"""LoRA layers around those of a frozen MLX module."""

from collections import Counter
from typing import Any

import mlx.core as mx
from mlx import nn

from tunebook.errors import TunebookError
from tunebook.training.lora import A, B
from tunebook.training.task import Shapes, State


class Adapted(nn.Module):  # type: ignore[misc]
    """base(x) + scale × B·A·x. Its factors have peft's names and shapes."""

    def __init__(self, base: nn.Module, a: mx.array, b: mx.array, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_A, self.lora_B = {"weight": a}, {"weight": b}

    def __getattr__(self, name: str) -> Any:
        """Models look at a layer's `weight` for their precision, and at its sizes."""
        if name in self or name.startswith("_") or "base" not in self:
            return super().__getattr__(name)
        return getattr(self["base"], name)

    def __call__(self, x: mx.array) -> mx.array:
        y: mx.array = self.base(x)
        update = (x @ self.lora_A["weight"].T * self.scale) @ self.lora_B["weight"].T
        return y + update.astype(y.dtype)


def layers(model: nn.Module) -> Shapes:
    """Returns the shape (outputs, inputs) of each linear layer, quantised or not."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in sorted(model.named_modules(), key=lambda pair: pair[0]):
        if name and isinstance(layer, nn.Linear | nn.QuantizedLinear):
            outputs, inputs = layer.weight.shape
            is_packed = isinstance(layer, nn.QuantizedLinear)
            shapes[name] = outputs, inputs * 32 // layer.bits if is_packed else inputs
    return shapes


def attach(model: nn.Module, state: State, layer_class: type[Adapted] = Adapted) -> None:
    """Freezes the model, and adds the adapter's layers in float32."""
    modules = dict(model.named_modules())
    uses = Counter(map(id, modules.values()))
    if shared := [name for name in state.alphas if uses[id(modules[name])] > 1]:
        raise TunebookError(
            f"the model holds {shared[0]} under two names, which MLX takes for two layers; keep one"
        )
    model.freeze()
    for name, alpha in state.alphas.items():
        a, b = (mx.array(state.weights[name + end]) for end in (A, B))
        _replace(model, name, layer_class(modules[name], a, b, alpha / len(a)))


def detach(model: nn.Module) -> None:
    """Takes every LoRA layer away. The model stays frozen."""
    for name, layer in model.named_modules():
        if isinstance(layer, Adapted):
            _replace(model, name, layer.base)


def _replace(parent: Any, name: str, layer: nn.Module) -> None:
    """`tree_unflatten` would take a dict whose keys are digits for a list."""
    first, _, rest = name.partition(".")
    key = int(first) if isinstance(parent, list) else first
    if rest:
        _replace(parent[key], rest, layer)
    else:
        parent[key] = layer
