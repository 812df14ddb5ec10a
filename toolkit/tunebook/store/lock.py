"""One writer to a run. The system drops the lock when its holder dies, however it dies."""

import fcntl
import os
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from tunebook.core.errors import TunebookError
from tunebook.store.atomic import writing

NAME = ".lock"


class BusyError(TunebookError):
    """Another process is training this run."""


@dataclass(frozen=True)
class Lock(AbstractContextManager["Lock"]):
    """A held lock. A child that inherits `descriptor` holds it too, with no gap between them."""

    folder: Path
    descriptor: int

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


def acquire(folder: Path) -> Lock:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / NAME, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # A reader holds the lock for an instant to see whether it is free, so try a few times.
            for _ in range(25):
                if _try(descriptor, fcntl.LOCK_EX):
                    return Lock(folder, descriptor)
                time.sleep(0.02)
            raise BusyError(
                f"{folder}: another process is already training this run; wait for it, or stop it "
                "with Run(folder).stop()"
            )
        except BaseException:
            os.close(descriptor)
            raise


def is_held(folder: Path) -> bool:
    try:
        with (folder / NAME).open("rb") as file:
            return not _try(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _try(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
