"""The thread that keeps a widget up to date, even during a cell that blocks."""

import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tunebook.core.errors import TunebookError
from tunebook.store import lock

_NAME = "tunebook-feed"
_POLL_SECONDS = 0.5
# Drawing competes with training for the same cores, so it rests 15 times as long as it works.
_REST = 15
_LONGEST_REST_SECONDS = 10


class Feed:
    """Calls `refresh` when woken, and twice a second while a run in `folders` trains. Its argument
    is whether it may draw. Wakes that come while it draws become one, so a dragged slider builds no
    backlog. It has a thread only while it has work."""

    def __init__(
        self, refresh: Callable[[bool], None], folders: Sequence[Path], patience: int = 1
    ) -> None:
        self._refresh = refresh
        self._folders = folders
        self._patience = patience
        self._woken, self._guard = threading.Event(), threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_open = False
        self._seen = _stamp(folders)

    def start(self) -> None:
        self._is_open = True
        if self._folders:
            _watcher.add(self)
        self._work()

    def wake(self, *_: object) -> None:
        # A refresh moves controls too, and that is no reason for another.
        if threading.current_thread() is not self._thread:
            self._woken.set()
            self._work()

    def wake_if_changed(self) -> None:
        if self._thread is None and _stamp(self._folders) != self._seen:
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
            is_training = any(held for held, _ in self._seen)
            if not (self._is_open and (is_training or self._woken.is_set())):
                self._thread = None
            return self._thread is not None

    def _follow(self) -> None:
        rested = 0.0
        while self._has_work():
            if asked := self._woken.wait(_POLL_SECONDS):
                self._woken.clear()
            if not self._is_open:
                return
            self._seen = _stamp(self._folders)
            began, work = time.monotonic(), time.thread_time()
            may_draw = asked or began >= rested
            self._refresh(may_draw)
            if may_draw:
                rest = min(_REST * (time.thread_time() - work), _LONGEST_REST_SECONDS)
                rested = began + self._patience * rest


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
    """For each run, whether it trains, and when each of its files and subfolders last changed."""

    def of(folder: Path) -> tuple[bool, object]:
        try:
            return lock.is_held(folder), {
                p.name: p.stat().st_mtime_ns for p in folder.glob("[!.]*")
            }
        except OSError:
            return False, None

    return list(map(of, folders))


def explain(error: Exception) -> str:
    known = isinstance(error, TunebookError)
    return str(error) if known else "".join(traceback.format_exception(error))
