"""Runs that train one after another. A process holds each one's lock until its turn."""

import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from tunebook.core.config import Config
from tunebook.core.errors import TunebookError
from tunebook.launch.background import detach, spawn
from tunebook.launch.claim import claim
from tunebook.store import lock, status
from tunebook.store.lock import Lock

_POLL_SECONDS = 0.2


def enqueue(configs: Sequence[Config]) -> None:
    """Check and claim every run before any starts. Those that are finished are left alone, and
    those that are training or waiting already go first."""
    held: list[Lock] = []
    with ExitStack() as undo:
        for config in configs:
            if own := claim(config, attach=True):
                held.append(undo.enter_context(own))
                undo.callback(status.write, own.folder, "stopped")
                status.write(own.folder, "starting", status.QUEUED)
        undo.pop_all()
    if held:
        ours = {own.folder for own in held}
        detach("queue", held, json.dumps([str(c.out) for c in configs if c.out not in ours]))


def main() -> None:
    """Each run gets a process of its own, so one that crashes costs only itself."""
    *pairs, others = sys.argv[1:]
    waiting = [Lock(Path(f), int(d)) for f, d in zip(pairs[::2], pairs[1::2], strict=True)]
    ahead = list(map(Path, json.loads(others)))
    for own in waiting:
        os.set_inheritable(own.descriptor, False)
    while waiting:
        for own in [own for own in waiting if _is_cancelled(own.folder)]:
            waiting.remove(own)
            with own, suppress(TunebookError, OSError):
                if own.folder.exists():
                    status.write(own.folder, "stopped")
                    (own.folder / status.STOP).unlink()
        if waiting and not any(map(lock.is_held, ahead)):
            ahead.append((own := waiting.pop(0)).folder)
            with suppress(TunebookError):  # on a full disk, the trainer says so
                status.write(own.folder, "starting", "Loading the model")
            with suppress(TunebookError):  # it shows as killed, with its log
                spawn(own)
        time.sleep(_POLL_SECONDS)


def _is_cancelled(folder: Path) -> bool:
    return (folder / status.STOP).exists() or not folder.exists()
