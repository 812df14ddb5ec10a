"""Training a claimed run where it belongs: here, in the background, or on Ray."""

import os
import sys
import time
from pathlib import Path

from tunebook.backends.memory import keep_freed
from tunebook.errors import TunebookError, warn
from tunebook.launch import local, sampling_process, signals
from tunebook.launch.background import pack, spawn, unpack
from tunebook.launch.claim import Claim, Start
from tunebook.launch.local import MakeTask
from tunebook.launch.progress import run_progress
from tunebook.launch.ray import drive
from tunebook.runs import checkpoints, status
from tunebook.runs import record as records
from tunebook.runs.lock import Lock
from tunebook.runs.reader import RunReader

_POLL_SECONDS = 0.2


def launch(
    claim: Claim,
    make_task: MakeTask | None = None,
    *,
    background: bool = False,
    progress: bool = True,
) -> None:
    """`make_task` is by default that of the run's job. Several workers always train in another
    process, which this one waits for unless `background` is set."""
    sampling_process.unload()  # training needs the memory
    if not background and claim.start.record.user_config.workers == 1:
        local.train(claim, make_task, progress=progress)
        return
    claim.start.checkpoint = None  # the other process reads its own
    try:
        code = pack(make_task) if make_task else b""
    except BaseException:
        with local.ending(claim.lock):
            raise
    if background:
        spawn(claim.lock, code)
    else:
        _spawn_and_wait(claim.lock, code, progress)


def _spawn_and_wait(lock: Lock, code: bytes, progress: bool) -> None:
    """Shows the run's progress, warnings and errors here. An interrupt saves and stops it."""
    folder, run = lock.folder, RunReader(lock.folder)
    said = set[str]()

    def pass_on(message: str) -> None:
        if new := [line for line in message.splitlines() if line not in said]:
            said.update(new)
            warn("\n".join(new))

    with signals.deferred() as received, run_progress(folder.name, progress) as show:
        spawn(lock, code)
        while (now := run.status).alive:
            if received and now.state != "stopping":
                (folder / status.STOP).touch()
            if now.state == "running":
                pass_on(now.message)
            show(now)
            time.sleep(_POLL_SECONDS)
        show(now)
    if now.state in ("failed", "killed"):
        raise TunebookError(f"{folder}: {now.message.removeprefix(f'{folder}: ')}")
    pass_on(now.message)
    signals.obey(received, folder, now.step)


def main() -> None:
    """In a background process, trains the folder in argv, under the lock whose descriptor follows
    it."""
    folder, descriptor = Path(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    code, lock = sys.stdin.buffer.read(), Lock(folder, descriptor)
    keep_freed()
    try:
        with local.ending(lock):
            record = records.read(folder)
            if record.user_config.workers > 1:
                step, received = drive(record.user_config, code)
            else:
                make_task = unpack(code)
                del code
                start = Start(record, checkpoints.newest(folder))
                step, received = local.work(start, make_task, progress=False)
        signals.obey(received, folder, step)
    except (TunebookError, KeyboardInterrupt) as error:
        sys.exit(str(error))
