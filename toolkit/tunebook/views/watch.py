"""Following the runs and files that an instrument shows: the thread that keeps it up to date, even
during a cell that blocks, and the checks that tell when what it remembers is no longer true."""

import itertools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.runs import metrics
from tunebook.runs.paths import config_paths
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record, is_run
from tunebook.runs.remote.replica import is_training

_NAME = "tunebook-feed"
_POLL_SECONDS = 0.5
# A refresh competes with training for the same cores, so it rests 15 times as long as it works.
_REST = 15
_LONGEST_REST_SECONDS = 5


class Feed:
    """Calls `refresh` when woken, and up to twice a second while a run in `folders` trains. Wakes
    that come meanwhile become one, so a dragged slider builds no backlog. It has a thread only
    while it has work."""

    def __init__(self, refresh: Callable[[], None], folders: Callable[[], Sequence[Path]]) -> None:
        self._refresh, self._folders = refresh, folders
        self._woken, self._guard = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_open = False
        self._seen = _stamp(folders())

    def start(self) -> None:
        self._is_open = True
        _watcher.add(self)
        self._work()

    def wake(self) -> None:
        self._woken.set()
        self._work()

    def has_changed(self) -> bool:
        """Whether the runs may be other than the last refresh found them."""
        return self._thread is not None or _stamp(self._folders()) != self._seen

    def wake_if_changed(self) -> None:
        if self._thread is None and self.has_changed():
            self.wake()

    def close(self) -> None:
        self._is_open = False
        _watcher.discard(self)
        self._woken.set()

    def _work(self) -> None:
        with self._guard:
            if self._is_open and self._thread is None:
                self._thread = threading.Thread(target=self._follow, name=_NAME, daemon=True)
                self._thread.start()

    def _has_work(self) -> bool:
        with self._guard:
            if not (self._is_open and (self._is_training() or self._woken.is_set())):
                self._thread = None
            return self._thread is not None

    def _is_training(self) -> bool:
        return any(held for held, _ in self._seen)

    def _follow(self) -> None:
        rested = 0.0
        while self._has_work():
            if was_woken := self._woken.wait(_POLL_SECONDS):
                self._woken.clear()
            if not self._is_open:
                return
            self._seen = _stamp(self._folders())
            began, work = time.monotonic(), time.thread_time()
            if was_woken or began >= rested or not self._is_training():
                self._refresh()
                rested = began + min(_REST * (time.thread_time() - work), _LONGEST_REST_SECONDS)


class _Watcher:
    """One thread for all idle feeds, which wakes one whose run is resumed or otherwise changed."""

    def __init__(self) -> None:
        self._feeds: set[Feed] = set()
        self._thread = threading.Thread(target=self._watch, name="tunebook-watcher", daemon=True)
        self.discard = self._feeds.discard

    def add(self, feed: Feed) -> None:
        self._feeds.add(feed)
        with suppress(RuntimeError):  # it runs already
            self._thread.start()

    def _watch(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            for feed in self._feeds.copy():
                feed.wake_if_changed()


_watcher = _Watcher()


def _stamp(folders: Sequence[Path]) -> list[tuple[bool, object]]:
    """Returns whether each run trains, and when each of its files and subfolders last changed."""

    def of(folder: Path) -> tuple[bool, object]:
        try:
            return is_training(folder), {p.name: p.stat().st_mtime_ns for p in folder.glob("[!.]*")}
        except OSError:
            return False, None

    return list(map(of, folders))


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
        named = (path for config in configs for _, path in config_paths(config))
        return [Path(path) for path in named if os.path.isabs(path)]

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
    if is_training(path):
        return
    for entry in itertools.chain([str(path)], _within(path)):
        with suppress(OSError):
            facts = os.stat(entry)
            yield entry, facts.st_size, facts.st_ctime_ns
    # Whether a missing file can be made depends on the nearest folder that is there.
    yield next((os.access(entry, os.W_OK) for entry in path.parents if os.path.exists(entry)), None)


def _within(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not is_run(Path(parent, name)))
        yield from (os.path.join(parent, name) for name in (*folders, *sorted(names)))
