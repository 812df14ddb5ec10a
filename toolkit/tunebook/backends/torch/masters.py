"""Master weights: float32 copies of trained 16-bit weights. bfloat16 has three digits, so most
updates would round away if they were added to the weight itself."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn


class MasterWeights:
    """The model computes with its own dtypes, and holds the masters only within `wide`. The
    parameters stay the same objects, so any optimizer that a user makes from them will do."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self.weights = [each for each in weights if each.dtype in (torch.bfloat16, torch.float16)]
        self._narrow = [each.data for each in self.weights]
        self._masters = _widened(self._narrow)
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


def _widened(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns float32 copies that share memory just as the tensors do. A decoder whose weight is
    its encoder's transpose then gets both updates, as it would in a float32 model."""
    copies = {}
    for group in _overlapping(tensors):
        if len(group) == 1:
            copies[group[0]] = group[0].float()
            continue
        start, end = int(group[0].storage_offset()), max(map(_end, group))
        whole = group[0].as_strided((end - start,), (1,)).float()
        for each in group:
            offset = each.storage_offset() - start
            copies[each] = whole.as_strided(each.shape, each.stride(), offset)
    return [copies[each] for each in tensors]


def _overlapping(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Returns the tensors in groups whose stretches of one storage overlap, each in order."""
    groups: list[list[torch.Tensor]] = []
    latest: dict[object, list[torch.Tensor]] = {}  # by storage
    for each in sorted(tensors, key=lambda each: int(each.storage_offset())):
        is_ordinary = type(each) is torch.Tensor and each.layout == torch.strided and each.numel()
        address = each.untyped_storage().data_ptr() if is_ordinary else 0
        storage = (each.device, each.dtype, address) if address else id(each)
        if storage in latest and each.storage_offset() < max(map(_end, latest[storage])):
            latest[storage].append(each)
        else:
            latest[storage] = [each]
            groups.append(latest[storage])
    return groups


def _end(tensor: torch.Tensor) -> int:
    """Returns the place in its storage that follows a tensor's last number."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1
