"""What a run is doing: what its writer last recorded, weighed against the lock and the log."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tunebook.errors import TunebookError
from tunebook.redaction import redact
from tunebook.runs import atomic, checkpoints, lock
from tunebook.runs.metrics import Log
from tunebook.text import ordinary, read_file
from tunebook.training.task import Arrays

NAME = "status.json"
_MAX_BYTES = 16 << 20
STOP = "stop"
OUTPUT = "train.log"  # all that a background process prints
QUEUED = "Waiting for its turn"  # the message of a run in a sweep

RunState = Literal["starting", "running", "stopping", "stopped", "finished", "failed", "killed"]
_ALIVE = ("starting", "running", "stopping")


@dataclass(frozen=True)
class Status:
    """A run's state and progress at one moment."""

    state: RunState
    step: int  # the last step recorded
    steps: int | None  # None until the job has given its default
    seconds_left: float | None
    message: str  # why it failed, or what the user should know
    pid: int | None  # of the process that is training

    @property
    def alive(self) -> bool:
        return self.state in _ALIVE


def write(folder: Path, state: RunState, message: str = "", first_step: int = 0) -> None:
    atomic.write(folder / NAME, _encoded(state, message, first_step))


def fail(folder: Path, message: str) -> None:
    """Records why the run failed, and never raises. A full disk has no room for a new file, so
    the message then goes over the old one, into the block that it has already."""
    message = redact(message)  # it may quote the user's code
    try:
        write(folder, "failed", message)
    except TunebookError:
        with suppress(OSError), ordinary(folder / NAME).open("r+b") as file:
            file.write(_encoded("failed", message[-600:], 0))
            file.truncate()


def _encoded(state: RunState, message: str, first_step: int) -> bytes:
    written = {"state": state, "message": message, "first_step": first_step, "pid": os.getpid()}
    return json.dumps(written).encode() + b"\n"


def end(folder: Path, state: RunState, message: str = "") -> None:
    """Records the end. The request to stop is removed only then, or the run would seem to go on."""
    try:
        write(folder, state, message)
    finally:
        (folder / STOP).unlink(missing_ok=True)


def last_written(folder: Path) -> dict[str, Any]:
    """Returns what the writer last recorded. A run with no readable status counts as stopped."""
    written = {"state": "stopped", "message": "", "first_step": 0, "pid": None}
    with suppress(OSError, ValueError, TypeError):
        written.update(json.loads(read_file(folder / NAME, _MAX_BYTES)))
    return written


def read(folder: Path, log: Log, steps: int | None, last: int | None) -> Status:
    """Returns a run's status. `steps` is its planned length, and `last` the step at which it ends,
    which is earlier if its patience has run out."""
    # The lock is tried before and after, since a writer may start or end while we read.
    held = lock.is_held(folder)
    was_asked = (folder / STOP).exists()  # a writer removes it after recording its end
    written = last_written(folder)
    held = lock.is_held(folder) or held
    state, message = written["state"], written["message"]
    if held and lock.was_taken_after(folder / NAME):
        state, message = "starting", "Reading the run"  # a resume, which has written nothing yet
    elif held and state not in _ALIVE:
        state = "stopping"  # its end is recorded, but the run is not free until the lock is
    elif held and was_asked:
        state = "stopping"
    elif not held and state in _ALIVE:
        state, message = "killed", _exit_message(folder)
    elif state == "finished" and last not in checkpoints.listing(folder):
        state = "stopped"

    step = log.last_step()
    left = _seconds_left(log.table(), written["first_step"], steps) if state == "running" else None
    pid = written["pid"] if held and written["state"] == "running" else None
    return Status(state, step, steps, left, message, pid)


def _seconds_left(table: Arrays, first: int, steps: int | None) -> float | None:
    """Goes by the clock over recent steps, so that previews and saves count, and pauses do not."""
    recent = table["step"][-201:] > first
    done, times = (table[key][-201:][recent] for key in ("step", "time"))
    if steps is None or len(done) < 2:
        return None
    return float((times[-1] - times[0]) / (done[-1] - done[0]) * (steps - done[-1]))


def _exit_message(folder: Path) -> str:
    saved = max(checkpoints.listing(folder), default=0)
    message = (
        "The training process ended without warning: it was killed, ran out of memory, or this "
        f"folder was copied while it trained. A resume goes on from step {saved}."
    )
    with suppress(OSError):
        if shutil.disk_usage(folder).free < 1 << 20:  # so that not even its cause was written
            message += " The disk is full, which is the likely cause; make room first."
    with suppress(OSError), ordinary(folder / OUTPUT).open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 32_000, 0))
        printed = file.read().decode(errors="replace").strip()
        # A crash report gives its cause first; a traceback gives it last.
        _, crash, report = printed.rpartition("Fatal Python error")
        lines = (crash + report).splitlines()[:8] if crash else printed.splitlines()[-8:]
        if lines:
            message += "\n".join([f" From {OUTPUT}:", *lines])
    return message
