"""Sequences side by side in rows, with little padding. Training and DataGenerator both use this."""

import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Item = TypeVar("Item")

_LOOKAHEAD = 128  # sequences to choose among


def pack(items: Iterable[Item], length: Callable[[Item], int], width: int) -> Iterator[list[Item]]:
    """Yields rows of whole items, at most `width` long. A row starts with the oldest waiting item,
    which roughly keeps the order, and then takes the longest that fit."""
    source, waiting = enumerate(items), dict[int, Item]()
    by_size: list[tuple[int, int]] = []
    while True:
        while len(waiting) < _LOOKAHEAD and (arrival := next(source, None)):
            waiting[arrival[0]] = arrival[1]
            bisect.insort(by_size, (length(arrival[1]), -arrival[0]))
        if not waiting:
            return
        oldest = next(iter(waiting))
        at, room, row = by_size.index((length(waiting[oldest]), -oldest)), width, []
        while at >= 0:
            size, number = by_size.pop(at)
            row.append(waiting.pop(-number))
            room -= size
            at = bisect.bisect(by_size, (room, 1)) - 1
        yield row


def arrange(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the row and offset of each sequence of a batch. Attention costs least in short rows,
    so they are about as long as the longest sequence, in whichever width pads least."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    total, longest = sum(lengths), lengths[order[0]]
    counts = [max(total // longest - fewer, 1) for fewer in range(3)]
    widths = {longest, *(-(-total // count) + slack for count in counts for slack in (0, 2, 5))}

    def positions(rows: list[list[int]]) -> int:
        return len(rows) * max(sum(lengths[index] for index in row) for row in rows)

    rows = min((list(pack(order, lengths.__getitem__, w)) for w in sorted(widths)), key=positions)
    places = [(0, 0)] * len(lengths)
    for number, row in enumerate(rows):
        offset = 0
        for index in row:
            places[index], offset = (number, offset), offset + lengths[index]
    return places


def padded(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stacks the arrays one to a row, padding the shorter ones with zeros."""
    rows = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(rows, arrays, strict=True):
        row[: len(array)] = array
    return rows
