"""Long curves, made short enough to draw."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.core.protocols import Arrays
from tunebook.store.metrics import Curve

_MOST_POINTS = 2000
_NEARBY_STEPS, _NEAREST_DRAWS = 250, 15


def between(steps: NDArray[Any], first: float | None, last: float | None) -> slice:
    """The rows from one step to another, both included."""
    start = 0 if first is None else int(np.searchsorted(steps, first))
    end = len(steps) if last is None else int(np.searchsorted(steps, last, "right"))
    return slice(start, max(start, end))


def spread(count: int, most: int) -> NDArray[np.int64]:
    """Up to `most` indices, evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def window_for(count: int) -> int:
    return max(20, count // 50)


def smoothed(steps: NDArray[Any], values: NDArray[Any], window: int, rows: slice) -> Curve:
    """The mean of the last `window` values, at up to 2,000 of these rows."""
    start = max(rows.start - window, 0)
    sums = np.concatenate([[0], np.cumsum(values[start : rows.stop])])
    at = rows.start + spread(rows.stop - rows.start, _MOST_POINTS)
    ends = at + 1 - start
    starts = np.maximum(ends - window, 0)
    return steps[at], (sums[ends] - sums[starts]) / (ends - starts)


def decimate(steps: NDArray[Any], values: NDArray[Any]) -> Curve:
    """The lowest and highest point of each stretch: the same picture, with every spike, sooner."""
    if len(values) <= _MOST_POINTS:
        return steps, values
    width = -(-2 * len(values) // _MOST_POINTS)
    rows = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(rows)) * width
    kept = np.unique([*(starts + rows.argmin(1)), *(starts + rows.argmax(1)), 0, len(values) - 1])
    return steps[kept], values[kept]


def peaks(steps: NDArray[Any], values: NDArray[Any], most: int) -> list[tuple[int, float]]:
    """The highest points, highest first, far enough apart to be picked."""
    found: list[tuple[int, float]] = []
    for index in np.argsort(-values, kind="stable"):
        if all(abs(steps[index] - step) > (steps[-1] - steps[0]) / 25 for step, _ in found):
            found.append((int(steps[index]), float(values[index])))
        if len(found) == most:
            break
    return found


def by_timestep(table: Arrays, rows: slice, batch_size: int | None = None, bins: int = 12) -> Curve:
    """The median loss of the user's pictures, in bins that hold equally many."""
    timesteps, losses = _draws(table, rows, batch_size)
    order = np.argsort(timesteps, kind="stable")
    groups = np.array_split(order, min(max(len(order) // 6, 1), bins)) if len(order) else []
    x, y = (np.array([np.median(each[g]) for g in groups]) for each in (timesteps, losses))
    return x, y


def usual_losses(table: Arrays, step: int, batch_size: int | None = None) -> list[float]:
    """For each example of a step: the median loss at the nearest timesteps, in steps near it."""
    row = int(np.searchsorted(table["step"], step))
    timesteps, losses = _draws(
        table, slice(max(row - _NEARBY_STEPS, 0), row + _NEARBY_STEPS), batch_size
    )
    count = min(max(len(losses) // 20, 3), _NEAREST_DRAWS)
    nearest = (np.argsort(np.abs(timesteps - own))[:count] for own in table["timestep"][row][:1024])
    return [float(np.median(losses[indices])) for indices in nearest]


def _draws(table: Arrays, rows: slice, batch_size: int | None) -> Curve:
    """Without class pictures, which come after a batch's own examples."""
    timesteps, losses = (table[key][rows, :batch_size] for key in ("timestep", "example_loss"))
    own = table["example"][rows, :batch_size] >= 0
    return timesteps[own], losses[own]
