"""The thread that keeps a widget up to date, even during a cell that blocks."""

import threading
import time
import traceback
from collections.abc import Callable

from tunebook.core.errors import TunebookError

_POLL_SECONDS = 0.5
# Drawing competes with training for the same cores, so it rests 15 times as long as it works.
_REST = 15
_LONGEST_REST_SECONDS = 10


class Feed:
    """Calls `refresh` when woken, and if `polls`, twice a second. Its argument is whether it may
    draw. Wakes that come while it draws become one, so a dragged slider builds no backlog."""

    def __init__(self, refresh: Callable[[bool], None], *, polls: bool, patience: int = 1) -> None:
        self._refresh = refresh
        self._interval = _POLL_SECONDS if polls else None
        self._patience = patience
        self._woken, self._closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._follow, name="tunebook-feed", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self, *_: object) -> None:
        # A refresh moves controls too, and that is no reason for another.
        if threading.current_thread() is not self._thread:
            self._woken.set()

    def close(self) -> None:
        self._closed.set()
        self._woken.set()

    def _follow(self) -> None:
        rested = 0.0
        while True:
            if asked := self._woken.wait(self._interval):
                self._woken.clear()
            if self._closed.is_set():
                return
            began, work = time.monotonic(), time.thread_time()
            may_draw = asked or began >= rested
            self._refresh(may_draw)
            if may_draw:
                rest = min(_REST * (time.thread_time() - work), _LONGEST_REST_SECONDS)
                rested = began + self._patience * rest


def explain(error: Exception) -> str:
    known = isinstance(error, TunebookError)
    return str(error) if known else "".join(traceback.format_exception(error))
