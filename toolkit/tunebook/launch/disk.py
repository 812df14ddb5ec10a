"""Whether the checkpoints that a run plans will fit on its disk."""

import math
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError, amount, counted
from tunebook.runs import checkpoints
from tunebook.runs.record import Record
from tunebook.training.task import State

# The least that each optimizer keeps, as a multiple of the weights that it trains.
_MOMENTS = {"muon": 1, "lion": 1, "rmsprop": 1, "adagrad": 1, "adamw8bit": 0.5, "prodigy": 3}
_MOMENTS |= dict.fromkeys(("adam", "adamw", "adamax", "nadam", "radam", "adadelta"), 2)


def _bytes_of(arrays: Iterable[Any]) -> int:
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def moments_of(optimizer: str, momentum: object) -> float:
    """Returns that multiple for an optimizer's name or class. An unknown one may keep nothing."""
    name = re.split(r"[ .]", optimizer)[-1].lower()
    return _MOMENTS.get(name, 1 if name == "sgd" and momentum else 0)


def checkpoint_bytes(record: Record, state: State) -> int:
    """Returns the least that a checkpoint takes. An optimizer has no state before its first step,
    so that is worked out from its settings."""
    groups = record.optimizer_groups or [{"class": record.config.optimizer}]
    moments = min(moments_of(group["class"], group.get("momentum")) for group in groups)
    weights = _bytes_of(state.weights.values())
    optimizer = max(_bytes_of(state.optimizer.values()), moments * weights)
    return int(
        weights + optimizer + _bytes_of([*state.buffers.values(), *state.unaveraged.values()])
    )


def planned_saves(start: int, steps: int, every: int) -> int:
    """Returns the number of checkpoints after step `start`. The last step has one."""
    if start >= steps:
        return 0
    return (steps - 1) // every - start // every + 1 if every else 1


def refuse_if_too_small(folder: Path, size: int, saves: int, keep: int | None) -> None:
    """Raises unless the disk has room for `saves` more checkpoints of `size` bytes."""
    held, free = len(checkpoints.listing(folder)), shutil.disk_usage(folder).free
    # Besides the newest, the best is kept, and a new one is written before an old one goes.
    count = min(saves, max(keep + 2 - held, 1)) if keep else saves
    if count * size <= free:
        return
    room = held + free // size - 2 if free >= size else 0
    advice = (
        f"Set keep_checkpoints to {room} or less, make room, or choose an `out` on another disk"
    )
    if room < 1:
        advice = (
            "No keep_checkpoints is low enough, since the newest, the best and the next must fit. "
            "Make room, or choose an `out` on another disk"
        )
    raise TunebookError(
        f"{folder}: the run needs {amount(count * size)} for {counted(count, 'checkpoint')} of "
        f"{amount(size)}, and its disk has {amount(free)} free. {advice}"
    )
