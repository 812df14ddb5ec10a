"""Telling when what an instrument remembers has stopped being true."""

import itertools
import os
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.runs import lock, metrics
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record, is_run

_MOST_FILES = 50_000  # that one stamp looks at in a folder, which takes about a third of a second
_DELETED = "deleted"


class RunWatch:
    """Knows which run each of an instrument's folders held when it was last looked at."""

    def __init__(self) -> None:
        self._readers: dict[Path, RunReader] = {}
        self._beginnings: dict[Path, Hashable] = {}

    def finds_new_run(self, folders: Sequence[Path]) -> bool:
        """Returns whether a run has been trained anew in one of these folders since the last
        call. One that is resumed, or that goes back to a checkpoint, is the same run."""
        is_new = False
        for folder in folders:
            before = self._beginnings.get(folder)
            if record := self._record(folder):
                self._beginnings[folder] = _beginning(folder, record)
                is_new |= before not in (None, self._beginnings[folder])
            elif before and not is_run(folder):
                self._beginnings[folder] = _DELETED
        return is_new

    def inputs(self, folders: Sequence[Path]) -> list[Path]:
        """Returns the data, models and other files that the runs in these folders read."""
        configs = [record.user_config for folder in folders if (record := self._record(folder))]
        named = (getattr(config, key) for config in configs for key in config.PATHS)
        return [Path(path) for path in named if path and os.path.isabs(path)]

    def _record(self, folder: Path) -> Record | None:
        if not is_run(folder):
            return None
        try:
            if folder not in self._readers:
                self._readers[folder] = RunReader(folder)
            return self._readers[folder].record
        except TunebookError:  # which the page shows, as it reads the same file
            return None


def _beginning(folder: Path, record: Record) -> Hashable:
    """Returns the log's first step, which holds the time, or None before there is one. A branch
    shares that with its parent, so its changes count too."""
    with suppress(OSError), (folder / metrics.NAME).open("rb") as log:
        for line in itertools.islice(log, 10):
            if b'"seconds"' in line and line.endswith(b"\n"):
                return line, *((fork.step, fork.change) for fork in record.forks)
    return None


def stamp_files(paths: Iterable[Path]) -> int:
    """Returns a number that changes when these files do, or anything within these folders. Of a
    run that is training, only its ending counts."""
    return hash(tuple(tuple(itertools.islice(_facts(path), _MOST_FILES)) for path in paths))


def _facts(path: Path) -> Iterator[Hashable]:
    if lock.is_held(path):
        return
    for each in itertools.chain([str(path)], _within(path)):
        with suppress(OSError):
            facts = os.stat(each)
            yield each, facts.st_size, facts.st_ctime_ns
    # Whether a missing file can be made depends on the nearest folder that is there.
    yield next((os.access(each, os.W_OK) for each in path.parents if os.path.exists(each)), None)


def _within(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_run(Path(parent, name)))
        yield from (os.path.join(parent, name) for name in (*folders, *sorted(names)))
