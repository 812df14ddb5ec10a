"""One writer to a run. The system drops the lock when its holder dies, however it dies."""

import fcntl
import os
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.runs.atomic import writing
from tunebook.text import ordinary

NAME = ".lock"
# A Ray job's workers outlive its driver, which holds the lock, by a moment. They end when their
# folder in JOB_FOLDERS is gone, and the one that writes holds a second lock until it has.
JOB_FOLDERS, _WORKER = ".ray", ".worker-lock"
_UPLOADER = ".upload-lock"  # which also outlives a trainer that is killed, by a moment
_WORKER_SECONDS = 120
# How to release each run that a callback has locked, by its folder and the calling thread.
by_callback: dict[tuple[Path, int], Callable[[], None]] = {}


class BusyError(TunebookError):
    """Another process is training this run."""


@dataclass(frozen=True)
class Lock(AbstractContextManager["Lock"]):
    """A held lock. A child that inherits `descriptor` holds it too, with no gap between them."""

    folder: Path
    descriptor: int

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)

    def give_up(self) -> None:
        """Frees the run even if a forked child, such as a data loader's, has the descriptor."""
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)


def acquire(folder: Path) -> Lock:
    """Takes a run's lock, or raises BusyError if another process holds it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # A reader holds the lock for an instant to see whether it is free, so try a few times.
            for _ in range(25):
                if _try(descriptor, fcntl.LOCK_EX):
                    os.utime(descriptor)  # for `was_taken_after`
                    dismiss_workers(folder)
                    wait_for_uploader(folder)
                    return Lock(folder, descriptor)
                time.sleep(0.02)
            raise BusyError(
                f"{folder}: another process is already training this run; wait for it, or stop it "
                "with Run(folder).stop()"
            )
        except BaseException:
            os.close(descriptor)
            raise


def acquire_as_worker(folder: Path) -> Lock:
    """Takes the second lock, which the Ray worker that writes the run holds."""
    return _wait_for(folder, _WORKER)


def acquire_as_uploader(folder: Path) -> Lock:
    """Takes the lock of the process that writes the run's mirror."""
    return _wait_for(folder, _UPLOADER)


def _wait_for(folder: Path, name: str) -> Lock:
    with writing(folder):
        descriptor = os.open(folder / name, os.O_RDWR | os.O_CREAT, 0o666)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return Lock(folder, descriptor)


def dismiss_workers(folder: Path) -> None:
    """Returns once no worker can write to the run any more."""
    shutil.rmtree(folder / JOB_FOLDERS, ignore_errors=True)
    _wait_until_free(folder, _WORKER, "a Ray worker is still writing to this run")


def wait_for_uploader(folder: Path) -> None:
    _wait_until_free(folder, _UPLOADER, "a process is still uploading this run")


def _wait_until_free(folder: Path, name: str, cause: str) -> None:
    deadline = time.monotonic() + _WORKER_SECONDS
    while is_held(folder, name):
        if time.monotonic() > deadline:
            raise BusyError(f"{folder}: {cause}; end it first")
        time.sleep(0.05)


def is_held(folder: Path, name: str = NAME) -> bool:
    try:
        with ordinary(folder / name).open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def was_taken_after(file: Path) -> bool:
    """Returns whether a run's lock was taken since one of its files was last written."""
    try:
        return file.with_name(NAME).stat().st_mtime_ns > file.stat().st_mtime_ns
    except OSError:
        return True


def _try(descriptor: int, mode: int) -> bool:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def release_abandoned(folder: Path) -> None:
    """Ends a run that this thread was writing through a callback. A thread that waits for the run,
    or begins it again, has left the loop that made those calls."""
    if release := by_callback.get((folder, threading.get_ident())):
        release()
