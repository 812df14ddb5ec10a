"""How an adapter moved in the course of a run."""

from dataclasses import dataclass
from functools import lru_cache

from tunebook.adapters.diff import Difference, diff
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs.adapter_files import read_any
from tunebook.runs.atomic import Stamp, stamp
from tunebook.runs.reader import RunReader
from tunebook.views.curves import spread

MOST_CHECKPOINTS = 16


@dataclass(frozen=True)
class Drift:
    to_newest: dict[int, Difference]  # by step
    to_next: dict[int, Difference]  # from a step to the next that is here
    unread: list[int]


def stamps(run: RunReader) -> tuple[tuple[int, Stamp], ...]:
    saved = list(run.checkpoints().items())
    return tuple((saved[at][0], stamp(saved[at][1])) for at in spread(len(saved), MOST_CHECKPOINTS))


def drift(run: RunReader) -> Drift:
    """Compares up to 16 checkpoints, of which three are in memory at a time."""
    if not run.kind.has_adapter:
        raise TunebookError(f"{run.folder}: {run.kind.whole_model}")
    return _drift(stamps(run))


@lru_cache(maxsize=8)
def _drift(saved: tuple[tuple[int, Stamp], ...]) -> Drift:
    found = Drift({}, {}, [])
    newest = later = None
    for step, (path, *_) in reversed(saved):
        try:
            adapter = read_any(path).as_update()
        except TunebookError as error:
            if path.exists() and not isinstance(error, DamagedError):  # else pruned, or damaged
                raise
            found.unread.insert(0, step)
            continue
        newest = newest or adapter
        found.to_newest[step] = diff(adapter, newest)
        if later:
            found.to_next[step] = diff(adapter, later)
        later = adapter
    return found
