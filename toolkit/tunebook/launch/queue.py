"""Runs that train one after another. A process holds each one's lock until its turn."""

import os
import shutil
import sys
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.launch import mirroring
from tunebook.launch.claim import claim
from tunebook.launch.processes import detach, pack, spawn
from tunebook.runs import lock, status
from tunebook.runs import record as records
from tunebook.runs.job import AnyJob
from tunebook.runs.lock import Lock
from tunebook.training.config import TrainingConfig

_POLL_SECONDS = 0.2


def enqueue(runs: Iterable[tuple[AnyJob, TrainingConfig]]) -> None:
    """Checks and claims every run before any starts; all lie in one folder. Those that are
    finished, training or waiting already are left alone."""
    held: list[Lock] = []
    with ExitStack() as undo:
        for job, config in runs:
            is_new = not config.out.exists()
            if claimed := claim(job, config, None, attach=True):
                assert claimed.lock
                held.append(run_lock := undo.enter_context(claimed.lock))
                if is_new:
                    undo.callback(shutil.rmtree, run_lock.folder)
                undo.callback(status.write, run_lock.folder, "stopped")
                status.write(run_lock.folder, "starting", status.QUEUED)
                mirroring.announce(run_lock.folder, config.mirror)
        undo.pop_all()
    if held:
        detach(__name__, held, pack(None))


def main() -> None:
    """Each run gets a process of its own, so one that crashes costs only itself.

    A sweep that is asked for again has two queues. The one that holds their folder's lock goes
    first, and neither ever waits for a run that is waiting, so they cannot wait for each other.
    """
    waiting = [Lock(Path(f), int(d)) for f, d in zip(sys.argv[1::2], sys.argv[2::2], strict=True)]
    for run_lock in waiting:
        os.set_inheritable(run_lock.descriptor, False)
    home, turn, packed = waiting[0].folder.parent, None, sys.stdin.buffer.read()
    while waiting := [run_lock for run_lock in waiting if not _cancel(run_lock)]:
        with suppress(lock.BusyError):
            turn = turn or lock.acquire(home)
        if turn and not any(map(_is_training, home.glob("*/"))):
            run_lock = waiting.pop(0)
            with suppress(TunebookError):  # on a full disk, the trainer says so
                status.write(run_lock.folder, "starting", "Loading the model")
            with suppress(TunebookError), ExitStack() as undo:  # it shows as killed, with its log
                undo.enter_context(run_lock)
                workers = records.read(run_lock.folder).user_config.workers
                undo.pop_all()
                spawn(run_lock, workers, packed)
        time.sleep(_POLL_SECONDS)


def _is_training(folder: Path) -> bool:
    return lock.is_held(folder) and status.last_written(folder)["message"] != status.QUEUED


def _cancel(run_lock: Lock) -> bool:
    """Lets go of a run that was stopped or deleted, and returns whether it was."""
    if run_lock.folder.exists() and not (run_lock.folder / status.STOP).exists():
        return False
    with run_lock, suppress(TunebookError, OSError):
        if run_lock.folder.exists():
            status.end(run_lock.folder, "stopped")
    return True
