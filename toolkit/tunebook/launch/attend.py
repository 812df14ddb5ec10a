"""Waiting on a background run as if it trained here: its progress, warnings and errors show, and
an interrupt saves and stops it."""

import time
from contextlib import ExitStack

from tunebook.core.errors import TunebookError, warn
from tunebook.launch import signals
from tunebook.launch.background import spawn
from tunebook.launch.progress import progress_bar
from tunebook.store import status
from tunebook.store.lock import Lock
from tunebook.store.reader import RunReader

_POLL_SECONDS = 0.2


def attend(lock: Lock, progress: bool) -> None:
    folder, run = lock.folder, RunReader(lock.folder)
    said, is_training = set[str](), False

    def pass_on(message: str) -> None:
        if new := [line for line in message.splitlines() if line not in said]:
            said.update(new)
            warn("\n".join(new))

    with signals.deferred() as received, ExitStack() as bar:
        spawn(lock)
        show = bar.enter_context(progress_bar(0, None, folder.name, progress))
        while (now := run.status).alive:
            if received and now.state != "stopping":
                (folder / status.STOP).touch()
            if now.state == "running":
                pass_on(now.message)
                if not is_training:
                    bar.close()
                    show = bar.enter_context(
                        progress_bar(now.step, now.steps, folder.name, progress)
                    )
                    is_training = True
            show(now.step * is_training, now.message.partition("\n")[0] * (now.state == "starting"))
            time.sleep(_POLL_SECONDS)
        show(now.step * is_training, "")
    if now.state in ("failed", "killed"):
        raise TunebookError(f"{folder}: {now.message.removeprefix(f'{folder}: ')}")
    pass_on(now.message)
    signals.obey(received, folder, now.step)
