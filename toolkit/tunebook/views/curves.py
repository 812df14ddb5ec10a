"""Long curves, made short enough to draw."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tunebook.runs.metrics import Curve

_MOST_POINTS = 2000


def between(steps: NDArray[Any], first: float | None, last: float | None) -> slice:
    """Returns the rows from one step to another, both included."""
    start = 0 if first is None else int(np.searchsorted(steps, first))
    end = len(steps) if last is None else int(np.searchsorted(steps, last, "right"))
    return slice(start, max(start, end))


def spread(count: int, most: int) -> NDArray[np.int64]:
    """Returns up to `most` indices, evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def window_for(count: int) -> int:
    return max(20, count // 50)


def smoothed(
    steps: NDArray[Any], values: NDArray[Any], window: int, rows: slice, cuts: Collection[int] = ()
) -> Curve:
    """Returns the mean of the last `window` values, at those of these rows that `decimate` keeps.
    So a step that is drawn has both its value and its mean. No mean reaches back past one of
    the rows in `cuts`."""
    start = max(rows.start - window, 0)
    sums = np.concatenate([[0], np.cumsum(values[start : rows.stop])])
    at = rows.start + _extremes(values[rows])
    ends = at + 1 - start
    starts = np.maximum(ends - window, 0)
    for cut in cuts:
        starts = np.where(at >= cut, np.maximum(starts, cut - start), starts)
    return steps[at], (sums[ends] - sums[starts]) / (ends - starts)


def decimate(steps: NDArray[Any], values: NDArray[Any]) -> Curve:
    """Keeps the lowest and the highest point of each stretch, which draws the same picture
    sooner."""
    kept = _extremes(values)
    return steps[kept], values[kept]


def _extremes(values: NDArray[Any]) -> NDArray[np.int64]:
    if len(values) <= _MOST_POINTS:
        return np.arange(len(values))
    width = -(-2 * len(values) // _MOST_POINTS)
    rows = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(rows)) * width
    return np.unique(np.r_[starts + rows.argmin(1), starts + rows.argmax(1), 0, len(values) - 1])


def peaks(steps: NDArray[Any], values: NDArray[Any], most: int) -> list[tuple[int, float]]:
    """Returns the points that stand furthest above their neighbours, highest first, and far enough
    apart to be picked. On a falling curve, only the very first point counts for its height."""
    if not len(values):
        return []
    found: list[tuple[int, float]] = []
    left = values - np.median(sliding_window_view(np.pad(values, 3, "reflect"), 7), axis=1)
    while len(found) < most and left.max() > np.ptp(values) / 50:  # or nobody could see it
        at = left.argmax()
        found.append((int(steps[at]), float(values[at])))
        left[np.abs(steps - steps[at]) <= (steps[-1] - steps[0]) / 25] = -np.inf
    return sorted(found, key=lambda point: -point[1])


def around(steps: NDArray[Any], first: float | None, last: float | None) -> slice:
    """Returns the rows of a stretch and one to either side, so that a line runs through it."""
    rows = between(steps, first, last)
    return slice(max(rows.start - 1, 0), min(rows.stop + 1, len(steps)))
