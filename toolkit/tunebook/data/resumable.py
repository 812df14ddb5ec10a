"""Where a user's own loop is in a dataset, in the form that torchdata's StatefulDataLoader saves.

What a dataset gives is a pure function of its settings and a `Position`, so that is all the state.
"""

import copy
import json
import numbers
import os
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError, listed

State = dict[str, Any]
Item = TypeVar("Item")


@dataclass
class Position:
    epoch: int = 0
    lap: int = 0  # the epochs that an endless iterator has finished since it began in `epoch`
    place: int = 0  # of the next item in the epoch. A DataLoader's worker adds its own number.
    notes: State = field(default_factory=dict)  # JSON that checks the way there, or shortens it
    has_ended: bool = False


def worker_share() -> tuple[int, int]:
    """Returns this process's number among a DataLoader's workers, and how many they are."""
    info = _worker_info()
    return (info.id, info.num_workers) if info else (0, 1)


def _worker_info() -> Any:
    loading = sys.modules.get("torch.utils.data")
    return loading.get_worker_info() if loading else None


def refuse_under(least: int, name: str, value: Any) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise TunebookError(f"{name} is a whole number from {least} up, not {value!r}")


def refuse_other_state(state: Any, settings: Mapping[str, Any], *counts: str) -> None:
    """Raises unless `state` was saved with these settings, and has each of the `counts`."""
    is_state = isinstance(state, Mapping) and isinstance(state.get("settings"), Mapping)
    if not is_state or not all(isinstance(state.get(key), int) for key in counts):
        raise TunebookError(
            f"this is not what state_dict() gave: {state!r:.100}. A loader, a dataset and a "
            "preprocessor each load only their own state"
        )
    saved = state["settings"]
    lines = [
        "the data is not the same" if key == "data" else f"{key} was {saved.get(key)}, and is {now}"
        for key, now in settings.items()
        if saved.get(key) != now
    ]
    if lines:
        heading = "this state is of other data or settings; put them back, or begin without it:"
        raise TunebookError(listed(heading, lines))


_MOST_WORKERS = 1024
_START = np.dtype(
    [
        ("latest", "i8"),  # the epoch that was last begun or chosen
        ("next", "i8", 3),  # the epoch, lap and place of the next iterator
        ("set_epoch", "i8"),  # the argument of `set_epoch`, or -1 if epochs follow by themselves
        ("is_in_workers", "i8"),  # whether a DataLoader's worker has the latest iterator
    ]
)


class _Starts:
    """Where the next iterator begins, for each of a DataLoader's workers.

    It is in shared memory, since a persistent worker would miss `set_epoch`, and any other would
    lose its count of epochs when it ends. Each worker has its own rows, so none waits for another.
    """

    def __init__(self, rows: NDArray[Any] | None = None, shared: Any = None) -> None:
        if shared:
            self._owner, self._memory = shared
        else:
            self._own(np.array((0, 0, -1, 0), _START) if rows is None else rows)
        _ALL_STARTS.add(self)

    def _own(self, rows: NDArray[Any]) -> None:
        self._owner, self._memory = os.getpid(), RawArray("b", _MOST_WORKERS * _START.itemsize)
        np.frombuffer(self._memory, _START)[:] = rows

    def rows(self) -> NDArray[Any]:
        """Returns the rows that this process writes. It reads the first."""
        if self._owner != os.getpid() and not _worker_info():  # a rank, which counts for itself
            self._own(np.frombuffer(self._memory, _START).copy())
        worker, workers = worker_share()
        return np.frombuffer(self._memory, _START)[worker::workers]

    def __reduce__(self) -> tuple[Any, ...]:
        first = self.rows()[:1].copy()
        return _Starts, (None, (self._owner, self._memory)) if get_spawning_popen() else (first,)


_ALL_STARTS = weakref.WeakSet[_Starts]()
# A forked rank may start its workers without ever having touched the dataset.
os.register_at_fork(before=lambda: [starts.rows() for starts in list(_ALL_STARTS)])


class Resumable:
    """A dataset whose iterators can be saved. Each begins the next epoch, or at a loaded state."""

    def __init__(self) -> None:
        self._starts = _Starts()
        self._position: Position | None = None  # of this process's latest iterator
        self._loaded = Position()

    def _settings(self) -> State:
        """Returns all that decides the items. Its "data" is a digest."""
        raise NotImplementedError

    @property
    def epoch(self) -> int:
        """The epoch that was last begun, set or loaded. The first is 0."""
        return int(self._starts.rows()[0]["latest"])

    def set_epoch(self, epoch: int) -> None:
        """Makes iterators give the order of `epoch`, until this is called again. Without it, each
        gives the next epoch's. A state that was loaded for the same epoch still applies.

        Example: `for epoch in range(first, last): dataset.set_epoch(epoch); train(loader)`
        """
        refuse_under(0, "epoch", epoch)
        self._starts.rows()["set_epoch"] = epoch
        self._go_to(epoch)

    def state_dict(self) -> State:
        """Returns the position of the latest iterator as JSON values, or once that has ended, the
        start of the next. With a DataLoader's workers, save a StatefulDataLoader's state instead.

        Example: `Path("data.json").write_text(json.dumps(dataset.state_dict()))`
        """
        if _worker_info():  # the other workers may not have ended
            return self._state(self._position or self._next())
        if self._starts.rows()[0]["is_in_workers"]:
            raise TunebookError(
                "a DataLoader's workers have the position, and the dataset does not. Use "
                "torchdata's StatefulDataLoader, and save its state_dict()"
            )
        is_under_way = self._position and not self._position.has_ended
        return self._state(self._position if self._position and is_under_way else self._next())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator go on from `state`, which `state_dict` gave. It raises if that
        was with other data or settings.

        Example: `dataset.load_state_dict(json.loads(Path("data.json").read_text()))`
        """
        self._loaded = self._position_in(state)
        self._begin_next_at(self._loaded)

    def _go_to(self, epoch: int) -> None:
        start, rows = self._next(), self._starts.rows()
        if rows[0]["set_epoch"] >= 0:
            rows["set_epoch"] = epoch
        self._begin_next_at(start if start.epoch == epoch else Position(epoch))

    def _begin_next_at(self, start: Position) -> None:
        rows, self._position = self._starts.rows(), None
        rows["next"] = start.epoch, start.lap, start.place
        rows["latest"], rows["is_in_workers"] = start.epoch, False

    def _next(self) -> Position:
        start = Position(*self._starts.rows()[0]["next"].tolist())
        is_loaded = replace(self._loaded, notes={}) == start
        return replace(self._loaded) if is_loaded else start

    def _begin(self, start: Position | None = None, moves_on: bool = True) -> Position:
        """Returns the position of a new iterator, which is to keep it up to date."""
        start, rows = start or self._next(), self._starts.rows()
        following = start.epoch
        if moves_on:
            following = rows[0]["set_epoch"] if rows[0]["set_epoch"] >= 0 else start.epoch + 1
        rows["next"] = following, 0, 0
        rows["latest"], rows["is_in_workers"] = start.epoch, bool(_worker_info())
        self._position = start
        return start

    def _state(self, at: Position) -> State:
        state = {"epoch": at.epoch, "lap": at.lap, "place": at.place, "notes": at.notes}
        return _as_json(state | {"settings": self._all_settings()})

    def _position_in(self, state: Mapping[str, Any]) -> Position:
        refuse_other_state(state, _as_json(self._all_settings()), "epoch", "lap", "place")
        notes = copy.deepcopy(state.get("notes") or {})
        return Position(state["epoch"], state["lap"], state["place"], notes)

    def _all_settings(self) -> State:
        return self._settings() | {"(worker, workers)": worker_share()}


def _as_json(values: State) -> State:
    """Returns a copy as JSON would give it back, with plain numbers for NumPy's."""
    return dict(json.loads(json.dumps(values, default=lambda number: number.item())))


class ResumableIterator(Iterator[Item]):
    """An iterator over a Resumable. `read` yields the items from a position, and moves it on."""

    def __init__(self, dataset: Resumable, read: Callable[[Position], Iterator[Item]]) -> None:
        self._dataset, self._read, self._position = dataset, read, dataset._begin()
        self._items = read(self._position)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        return next(self._items)

    def state_dict(self) -> State:
        """Returns this iterator's position as JSON values."""
        return self._dataset._state(self._position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state`, which `state_dict` gave."""
        self._position = self._dataset._begin(self._dataset._position_in(state))
        self._items = self._read(self._position)
