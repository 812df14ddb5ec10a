"""The process that keeps a mirror up to date.

In a thread, uploads would compete for the interpreter, and their libraries draw on `random` when
they retry, which would change a user's augmentations.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.redaction import redact
from tunebook.runs import heartbeat, lock, status
from tunebook.runs.remote.store import Store, UnreachableError
from tunebook.runs.remote.upload import NotOursError, Uploader
from tunebook.runs.status import Upload

GAVE_UP = 3  # its exit status, which unlike upload.json needs no room on the disk
_MUTE_SECONDS = 30  # after which a mirror that gives no answer is shown as failing
_ORPHAN_SECONDS = 10  # for which an uploader may outlive a trainer that was killed
_LAST_TRIES = 24  # heartbeats, after which a run that has ended gives a failing mirror up
_REST = 30  # times as long as looking for new files takes


def main() -> None:
    """Uploads until the trainer says that it has ended, and then what is left."""
    folder, (url, place, trainer) = Path(sys.argv[1]), sys.argv[2:]
    for number in (signal.SIGTERM, signal.SIGHUP):  # a machine that is taken back sends one to all
        signal.signal(number, signal.SIG_IGN)
    is_complete = False
    with suppress(TunebookError), lock.acquire_as_uploader(folder):
        is_complete = _Session(folder, url, place, int(trainer)).run()
    os._exit(0 if is_complete else GAVE_UP)  # a thread may be stuck in a mount that does not answer


class _Session:
    """The uploading process. Its main thread touches no network, so it can always say what is
    wrong, and end."""

    def __init__(self, folder: Path, url: str, place: str, trainer: int) -> None:
        self._folder, self._url, self._trainer = folder, url, trainer
        self._store, self._place = Store(url), place
        self._uploader, self._every = Uploader(folder, self._store, place), heartbeat.interval()
        self._errors = {"commit": "", "files": ""}
        self._wakes = {name: threading.Event() for name in self._errors}
        self._over = threading.Event()
        self._has_ended = self._is_orphan = self._has_all = False
        self._committed: float | None = None
        self._failed = 0.0  # when a try last did

    def run(self) -> bool:
        """Returns whether the mirror has the whole run."""
        jobs = [self._wait_for_end, lambda: self._repeat("commit", self._commit)]
        for job in (*jobs, lambda: self._repeat("files", self._send_files)):
            threading.Thread(target=job, daemon=True).start()
        began = calm = time.monotonic()
        deadline, said = None, None
        while True:
            is_over, now = self._over.wait(min(self._every / 4, 0.25)), time.monotonic()
            error = next(filter(None, self._errors.values()), "")
            if now - (self._committed or began) > _MUTE_SECONDS + self._every:
                error, self._failed = error or "it does not answer", now
            said = self._report(error, said)
            if os.getppid() != self._trainer and not deadline:
                self._is_orphan, deadline = True, now + _ORPHAN_SECONDS
                self._end()
            calm = calm if error and self._has_ended else now
            # A try that is under way may be a long upload, so only one that fails ends the wait.
            is_given_up = self._failed - calm > _LAST_TRIES * self._every
            if is_over or is_given_up or now > (deadline or now):
                return is_over and not error

    def _report(self, error: str, said: Upload | None) -> Upload | None:
        last = said or status.read_upload(self._folder) or Upload(url=self._url)
        news: dict[str, object] = {"error": error}
        if self._committed:
            news |= {"step": self._uploader.step, "checkpoint": self._uploader.checkpoint}
        upload = last.model_copy(update=news)
        if upload != said and heartbeat.is_still(self._folder, self._place):
            status.write_upload(self._folder, upload)
        return upload

    def _wait_for_end(self) -> None:
        if os.read(0, 1):
            self._end()

    def _end(self) -> None:
        self._has_ended = True
        for wake in self._wakes.values():
            wake.set()

    def _repeat(self, name: str, job: Callable[[], bool]) -> None:
        """Calls `job` at every heartbeat, and at once if it returns that it has more to do."""
        while not self._over.is_set():
            self._wakes[name].clear()
            began, work, has_more = time.monotonic(), time.thread_time(), False
            try:
                has_more, self._errors[name] = job(), ""
            except NotOursError as error:
                self._errors = dict.fromkeys(self._errors, str(error))
                self._over.set()
            except UnreachableError as error:
                self._errors[name] = error.cause
            except Exception as error:  # whatever it is, the next try may work
                self._errors[name] = redact(str(error) or type(error).__name__)
            if self._errors[name]:
                self._failed = time.monotonic()
            rest = self._every
            if name == "files" and not self._has_ended:
                rest = min(max(rest, _REST * (time.thread_time() - work)), 12 * rest)
            self._wakes[name].wait(0 if has_more else rest - (time.monotonic() - began))

    def _send_files(self) -> bool:
        if not self._committed or self._has_all:  # the first commit reads what the mirror has
            return False
        is_last = self._has_ended
        lacked_nothing = self._uploader.send_files(is_last)
        self._has_all = is_last and lacked_nothing
        if self._has_all or not lacked_nothing:
            self._errors["files"] = ""
            self._wakes["commit"].set()
        return is_last and not lacked_nothing

    def _commit(self) -> bool:
        has_all = self._has_all
        is_asked = self._uploader.relay_stop(is_training=not self._has_ended)
        state: status.RunState | None = None
        message = None
        is_alive = status.last_written(self._folder)["state"] in status.ALIVE
        if self._is_orphan and is_alive:
            state, message = "killed", status.KILLED
        elif not has_all and (not is_alive or (self._folder / status.STOP).exists()):
            state = "stopping"
        self._uploader.commit(state, message)
        if not self._committed:
            self._wakes["files"].set()
        self._committed, self._errors["commit"] = time.monotonic(), ""
        if is_asked:
            self._store.remove(status.STOP)
        if has_all:
            self._over.set()
        return False
