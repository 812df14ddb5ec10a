"""Frozen weights that stay in main memory, and come to the device a block ahead of their use."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch

_ALIGNMENT = 512  # bytes


class Offloader:
    """The device holds two blocks: the one at work, and the next, which is copied meanwhile.

    Which is next is learnt from the pass before, so this needs no word of a model's order, nor of
    whether it runs forwards or backwards. A block that was not foreseen is only waited for.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._stored: dict[str, list[torch.Tensor]] = defaultdict(list)  # by block
        self._fetched: dict[str, tuple[list[torch.Tensor], Any]] = {}  # with the copy's event
        self._last_two = "", ""
        self._follows: dict[tuple[str, str], str] = {}
        self._spare: list[torch.Tensor] = []  # the unused end of each piece of pinned memory

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of the model shares its frozen weights."""
        return self

    def keep(self, block: str, weight: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Moves one of a block's weights to main memory. Returns the function that fetches it."""
        self._keep_only()
        self._last_two = "", ""
        self._stored[block].append(self._pinned(weight) if self._stream else weight.cpu())
        return partial(self._fetch, block, len(self._stored[block]) - 1)

    def _fetch(self, block: str, index: int) -> torch.Tensor:
        if block != self._last_two[1] or block not in self._fetched:
            self._enter(block)
        return self._fetched[block][0][index]

    def _enter(self, block: str) -> None:
        self._follows[self._last_two] = block
        self._last_two = self._last_two[1], block
        following = self._follows.get(self._last_two, block)
        self._keep_only(block, following)
        for each in (block, following):
            if each not in self._fetched:
                self._fetched[each] = self._copy(each)
        self._wait_for(block)

    def _keep_only(self, *blocks: str) -> None:
        for block in self._fetched.keys() - blocks:
            self._wait_for(block)  # or its memory could be given out while it is written to
            del self._fetched[block]

    def _copy(self, block: str) -> tuple[list[torch.Tensor], Any]:
        """Begins a copy beside the computation. Its memory is the computing stream's, so it is free
        again at once, but the work before must be done with it first."""
        stored = self._stored[block]
        if not self._stream:
            return [weight.to(self._device) for weight in stored], None
        copies = [torch.empty_like(weight, device=self._device) for weight in stored]
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for copy, weight in zip(copies, stored, strict=True):
                copy.copy_(weight, non_blocking=True)
        return copies, self._stream.record_event()

    def _wait_for(self, block: str) -> None:
        """Has the device wait, and not the host."""
        if (event := self._fetched[block][1]) is not None:
            torch.cuda.current_stream(self._device).wait_event(event)

    def _pinned(self, weight: torch.Tensor) -> torch.Tensor:
        """Returns a copy in pinned memory, from which alone a GPU copies while it computes. torch
        rounds each request up to a power of two, so several weights share one."""
        size = -(-weight.nbytes // _ALIGNMENT) * _ALIGNMENT
        at = next((at for at, spare in enumerate(self._spare) if len(spare) >= size), -1)
        if at < 0:
            try:
                self._spare.append(pinned_bytes(1 << (4 * size - 1).bit_length()))
            except RuntimeError:  # the system lends no more
                return weight.cpu()
        room, self._spare[at] = self._spare[at][: weight.nbytes], self._spare[at][size:]
        return room.view(weight.dtype).view(weight.shape).copy_(weight)


def pinned_bytes(count: int) -> torch.Tensor:
    return torch.empty(count, dtype=torch.uint8, pin_memory=True)
