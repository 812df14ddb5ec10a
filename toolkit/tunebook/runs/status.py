"""What a run is doing: what its writer last recorded, weighed against the log, and the lock
or the heartbeat."""

import json
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from tunebook.errors import TunebookError, counted
from tunebook.redaction import redact
from tunebook.runs import atomic, checkpoints, heartbeat, lock
from tunebook.runs.metrics import Log
from tunebook.text import ordinary, read_file
from tunebook.training.task import Arrays

NAME = "status.json"
_MAX_BYTES = 16 << 20
STOP = "stop"
UPLOAD = "upload.json"
OUTPUT = "train.log"  # all that a background process prints
QUEUED = "Waiting for its turn"  # the message of a run in a sweep

KILLED = "The training process ended without warning: it was killed, or ran out of memory."

RunState = Literal[
    "starting", "running", "stopping", "stopped", "finished", "failed", "killed", "silent"
]
ALIVE = ("starting", "running", "stopping")


class Upload(BaseModel, frozen=True):
    """How far a run's mirror has come."""

    url: str
    step: int = 0  # that its curve reaches
    checkpoint: int = 0  # the step from which another machine would go on
    error: str = ""  # why uploads fail

    def describe(self, step: int, is_over: bool) -> str:
        """`step` is the run's own."""
        saved = f"would go on from step {self.checkpoint:,}"
        if not self.error:
            return f"The mirror {self.url} has step {self.step:,}, and {saved}."
        lag = f"{counted(max(step - self.checkpoint, 0), 'step')} behind"
        failure = "Its last upload failed" if is_over else "Uploads fail"
        then = "The same call again completes it" if is_over else "Training goes on"
        return f"The mirror {self.url} is {lag}, and {saved}. {failure}: {self.error}. {then}."


@dataclass(frozen=True)
class Status:
    """A run's state and progress at one moment."""

    state: RunState
    step: int  # the last step recorded
    steps: int | None  # None until the job has given its default
    seconds_left: float | None
    message: str  # why it failed, or what the user should know
    pid: int | None  # of the process that is training
    host: str | None = None  # of the trainer, where that is not training this very folder
    mirror: Upload | None = None

    @property
    def alive(self) -> bool:
        return self.state in ALIVE

    @property
    def has_failed(self) -> bool:
        """Whether it has ended, or seems to have, with nobody asking it to."""
        return self.state in ("failed", "killed", "silent")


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


def is_alive_elsewhere(folder: Path) -> bool:
    """Returns whether a folder that nobody has locked is a copy of a run that is training."""
    written = last_written(folder)
    is_begun = written["state"] in ALIVE and written["message"] != QUEUED
    heard = is_begun and heartbeat.from_elsewhere(folder)
    return bool(heard and heard.seconds_ago <= heartbeat.SILENT_SECONDS)


def is_in_doubt(folder: Path) -> bool:
    """Returns whether a run may only seem silent, because its machine's clock is slow."""
    heard = last_written(folder)["state"] in ALIVE and heartbeat.from_elsewhere(folder)
    return bool(heard and heard.is_in_doubt)


def write_upload(folder: Path, upload: Upload) -> None:
    with suppress(TunebookError):  # a full disk is for the trainer to report
        atomic.write(folder / UPLOAD, upload.model_dump_json().encode(), sync=False)


def read_upload(folder: Path) -> Upload | None:
    with suppress(ValueError):
        return Upload.model_validate_json(read_file(folder / UPLOAD, _MAX_BYTES))
    return None


def read(folder: Path, log: Log, steps: int | None, last: int | None) -> Status:
    """Returns a run's status. `steps` is its planned length, and `last` the step at which it ends,
    which is earlier if its patience has run out."""
    # The lock is tried before and after, since a writer may start or end while we read.
    held = lock.is_held(folder)
    was_asked = (folder / STOP).exists()  # a writer removes it after recording its end
    written = last_written(folder)
    held = lock.is_held(folder) or held
    state, message = written["state"], written["message"]
    heard = None if held or state not in ALIVE else heartbeat.from_elsewhere(folder)
    if heard and message == QUEUED:
        state = "stopped"  # it has no heartbeat while it waits, so nobody should wait for it
    elif heard and heard.seconds_ago > heartbeat.SILENT_SECONDS:
        state, message = "silent", _silence_message(folder, heard)
    elif heard:
        state = "stopping" if was_asked else state
        since = f"Running elsewhere, on {heard.host}; heard from {_ago(heard.seconds_ago)}."
        message = f"{message}\n{since}".strip()
    elif held and lock.was_taken_after(folder / NAME):
        state, message = "starting", "Reading the run"  # a resume, which has written nothing yet
    elif held and state not in ALIVE:
        state = "stopping"  # its end is recorded, but the run is not free until the lock is
    elif held and was_asked:
        state = "stopping"
    elif not held and state in ALIVE:
        state, message = "killed", _exit_message(folder)
    elif state == "finished" and last not in checkpoints.listing(folder):
        state = "stopped"

    step = log.last_step()
    left = _seconds_left(log.table(), written["first_step"], steps) if state == "running" else None
    pid = written["pid"] if held and written["state"] == "running" else None
    if (upload := read_upload(folder)) and upload.error:
        message = f"{message}\n{upload.describe(step, is_over=state not in ALIVE)}".strip()
    return Status(state, step, steps, left, message, pid, heard and heard.host, upload)


def _ago(seconds: float) -> str:
    """It changes seldom, or a dashboard would be sent again at every look."""
    if seconds < 60:
        return "within the last minute"
    return f"{_roughly(seconds)} ago"


def _roughly(seconds: float) -> str:
    for unit, length in (("day", 86_400), ("hour", 3600)):
        if seconds >= 2 * length:
            return counted(int(seconds // length), unit)
    return counted(int(seconds // 60), "minute")


def _silence_message(folder: Path, heard: heartbeat.Heard) -> str:
    saved = max(checkpoints.listing(folder), default=0)
    return (
        f"Not heard from for {_roughly(heard.seconds_ago)}. It was training on {heard.host}, which "
        "may be gone or cut off, unless this copy is no longer kept up to date. A resume goes on "
        f"from step {saved:,}."
    )


def _seconds_left(table: Arrays, first: int, steps: int | None) -> float | None:
    """Goes by the clock over recent steps, so that previews and saves count, and pauses do not."""
    recent = table["step"][-201:] > first
    done, times = (table[key][-201:][recent] for key in ("step", "time"))
    if steps is None or len(done) < 2:
        return None
    return float((times[-1] - times[0]) / (done[-1] - done[0]) * (steps - done[-1]))


def _exit_message(folder: Path) -> str:
    saved = max(checkpoints.listing(folder), default=0)
    message = f"{KILLED} A resume goes on from step {saved}."
    if not (folder / heartbeat.NAME).exists():
        message += " A folder that was copied while it trained looks the same."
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
