"""Master weights: float32 copies of trained 16-bit weights. bfloat16 has three digits, so most
updates would round away if they were added to the weight itself."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


class MasterWeights:
    """The model computes with its own dtypes, and holds the masters only within `wide`. The
    parameters stay the same objects, so any optimizer that a user makes from them will do."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self.weights = [each for each in weights if each.dtype in (torch.bfloat16, torch.float16)]
        self._narrow = [each.data for each in self.weights]
        self._masters = [each.data.float() for each in self.weights]
        self._gradients: dict[int, torch.Tensor] = {}

    @contextmanager
    def wide(self) -> Iterator[None]:
        """Gives each weight its master's values. Afterwards it has them rounded, and no
        gradient."""
        self._widen()
        try:
            yield
        finally:
            self._round()

    @contextmanager
    def narrow(self) -> Iterator[None]:
        """Within `wide`, gives the model its own dtypes for some passes. Afterwards each weight has
        the gradient that `collect` summed."""
        self._round()
        try:
            yield
            # A pass may itself change a weight, as a clamp or an embedding's `max_norm` does.
            for weight, master in zip(self.weights, self._masters, strict=True):
                torch.where(weight.data == master.to(weight.dtype), master, weight.data, out=master)
        finally:
            self._widen()

    def collect(self) -> None:
        """Adds a pass's gradients to sums in float32, where a 16-bit sum would lose its tail."""
        for at, weight in enumerate(self.weights):
            if weight.grad is None:
                continue
            if at in self._gradients:
                self._gradients[at] += weight.grad
            else:
                self._gradients[at] = weight.grad.float()
            weight.grad = None

    def _widen(self) -> None:
        for at, weight in enumerate(self.weights):
            weight.grad = None
            weight.data = self._masters[at]
            weight.grad = self._gradients.pop(at, None)

    def _round(self) -> None:
        for at, weight in enumerate(self.weights):
            weight.grad = None
            self._masters[at] = weight.data
            weight.data = self._narrow[at].copy_(weight.data)
