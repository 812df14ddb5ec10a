"""Moving values between MLX's trees and the named arrays of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_flatten, tree_map_with_path
from numpy.typing import NDArray


def flat(tree: Any) -> dict[str, Any]:
    return dict(tree_flatten(tree))


def array(tensor: mx.array) -> NDArray[Any]:
    """Returns a copy. Narrow floats become float32, which holds them exactly."""
    is_narrow = tensor.dtype in (mx.bfloat16, mx.float16)
    return np.array(tensor.astype(mx.float32) if is_narrow else tensor, order="C")


def filled(tree: Any, values: Mapping[str, Any]) -> Any:
    """Returns the tree with these values in the place of the leaves that have their names."""

    def chosen(name: str, leaf: mx.array) -> mx.array:
        return mx.array(values[name]).astype(leaf.dtype) if name in values else leaf

    return tree_map_with_path(chosen, tree)


def load(model: nn.Module, values: Mapping[str, Any]) -> None:
    model.update(filled(model.parameters(), values))
