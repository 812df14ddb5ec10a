"""Telling which framework a model is of, and seeding the generators that a user's code draws on."""

import importlib
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError


def name_of(model: object) -> str:
    """Returns "torch" or "mlx". Whoever made the model has imported its framework."""
    for name in ("torch", "mlx"):
        if (nn := sys.modules.get(f"{name}.nn")) and isinstance(model, nn.Module):
            return name
    raise TunebookError(
        f"model should be a torch.nn.Module or an mlx.nn.Module, not a {type(model).__name__}. "
        "For Keras, see tunebook.keras; for a diffusers pipeline, tb.fit"
    )


def of(model: object) -> Any:
    """Returns `on_torch` or `on_mlx`, two modules that have the same functions."""
    return importlib.import_module(f"tunebook.backends.{name_of(model)}.framework")


def as_array(value: Any) -> NDArray[Any]:
    """Returns a tensor of either framework, or anything that NumPy reads, as an array."""
    for name, module, tensor in (("torch", "torch", "Tensor"), ("mlx", "mlx.core", "array")):
        if module in sys.modules and isinstance(value, getattr(sys.modules[module], tensor)):
            tensors = importlib.import_module(f"tunebook.backends.{name}.tensors")
            return np.asarray(tensors.array(value))
    return np.asarray(value)


def seed_generators(seed: int) -> None:
    """Seeds the global generators of Python, NumPy and each framework that is in use."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)
        for device in _devices(torch):
            device.manual_seed(seed)
    if mx := sys.modules.get("mlx.core"):
        mx.random.seed(seed)


@contextmanager
def generators_kept() -> Iterator[None]:
    """Gives those generators their state back afterwards."""
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):
            for owner in (torch, *_devices(torch)):
                undo.callback(owner.set_rng_state, owner.get_rng_state())
        if mx := sys.modules.get("mlx.core"):
            high, low = mx.random.state[0].tolist()  # its state is the two halves of a seed
            undo.callback(mx.random.seed, high << 32 | low)
        yield


def _devices(torch: Any) -> list[Any]:
    is_mps = sys.platform == "darwin" and torch.backends.mps.is_available()
    return [torch.cuda] * torch.cuda.is_initialized() + [torch.mps] * is_mps
