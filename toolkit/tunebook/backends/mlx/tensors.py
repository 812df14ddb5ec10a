"""Moving values between MLX's trees and the named arrays of a checkpoint."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path
from numpy.typing import NDArray

from tunebook.backends import attributes
from tunebook.training.task import Deferred


def flat(tree: Any) -> dict[str, Any]:
    return dict(tree_flatten(tree))


def array(tensor: mx.array) -> NDArray[Any]:
    """Returns a copy. Narrow floats become float32, which holds them exactly."""
    is_narrow = tensor.dtype in (mx.bfloat16, mx.float16)
    return np.array(tensor.astype(mx.float32) if is_narrow else tensor, order="C")


def deferred(tensor: mx.array) -> NDArray[Any]:
    """Returns what stands for `array(tensor)`."""
    dtype = array(mx.zeros(0, tensor.dtype)).dtype
    return cast(NDArray[Any], Deferred(tuple(tensor.shape), dtype, partial(array, tensor)))


def filled(tree: Any, values: Mapping[str, Any]) -> Any:
    """Returns the tree with these values in the place of the leaves that have their names."""

    def chosen(name: str, leaf: mx.array) -> mx.array:
        return mx.array(values[name]).astype(leaf.dtype) if name in values else leaf

    return tree_map_with_path(chosen, tree)


def load(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Sets the arrays that have these names, and any of a checkpoint's `attributes`."""
    model.update(filled(model.parameters(), values))
    for path, layer in model.named_modules():
        if (name := attributes.name_of(path)) in values:
            attributes.assign(layer, values[name])


def layer_attributes(model: nn.Module) -> attributes.Layers:
    """Returns what each layer holds now besides its parameters and its layers. MLX keeps tuples and
    private arrays among the layer's items."""
    return {
        attributes.name_of(path): vars(layer)
        | {k: v for k, v in layer.items() if not layer.valid_parameter_filter(layer, k, v)}
        for path, layer in model.named_modules()
    }


def snapshot(model: nn.Module) -> Callable[[], None]:
    """Returns a function that gives each layer the arrays, the mode and the plain attributes that
    it has now. A layer that grows a cached array notes its length, so neither may go back alone."""
    parameters = model.parameters()
    layers = [(layer, dict(layer), dict(vars(layer))) for _, layer in model.named_modules()]

    def restore() -> None:
        for layer, items, plain in layers:
            for holder, content in ((layer, items), (vars(layer), plain)):
                dict.clear(holder)
                dict.update(holder, content)
        model.update(parameters)  # those in a layer's lists and dicts

    return restore
