"""Waiting on a background run as if it trained here: its progress, warnings and errors show, and
an interrupt saves and stops it."""

import time

from tunebook.core.errors import TunebookError, warn
from tunebook.launch import signals
from tunebook.launch.background import spawn
from tunebook.launch.progress import run_progress
from tunebook.store import status
from tunebook.store.lock import Lock
from tunebook.store.reader import RunReader

_POLL_SECONDS = 0.2


def attend(lock: Lock, progress: bool) -> None:
    folder, run = lock.folder, RunReader(lock.folder)
    said = set[str]()

    def pass_on(message: str) -> None:
        if new := [line for line in message.splitlines() if line not in said]:
            said.update(new)
            warn("\n".join(new))

    with signals.deferred() as received, run_progress(folder.name, progress) as show:
        spawn(lock)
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
