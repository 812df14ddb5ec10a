"""heartbeat.json, by which a copy of a run tells whether its trainer is alive. In the folder that
is being trained, the lock says that."""

import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field

from tunebook.errors import TunebookError
from tunebook.runs import atomic, cache, lock
from tunebook.text import read_file

NAME = "heartbeat.json"
SILENT_SECONDS = 600
MISSED_BEATS = 6  # after which nobody waits for a trainer
_HERE = ".here"
_SETTING, _USUAL_SECONDS, _MOST_SECONDS = "TUNEBOOK_HEARTBEAT_SECONDS", 5, 60


class Beat(BaseModel, frozen=True, allow_inf_nan=False):
    place: str  # of the folder that is being trained
    host: str = Field(max_length=255)
    time: float  # by that machine's clock
    every: float = Field(gt=0, le=_MOST_SECONDS)


def interval() -> float:
    """Returns the seconds between two beats."""
    with suppress(ValueError):
        if 0 < (seconds := float(os.environ.get(_SETTING) or _USUAL_SECONDS)) <= _MOST_SECONDS:
            return seconds
    raise TunebookError(f"{_SETTING} should be a number above 0, up to {_MOST_SECONDS}")


def place(folder: Path) -> str:
    """Returns a name that this folder keeps through a move or a reboot, and that no copy of it has:
    no tool can give a file the time at which another's inode changed."""
    try:
        return f"{(folder / lock.NAME).stat().st_ino}-{(folder / _HERE).stat().st_ctime_ns}"
    except OSError:
        return ""


def is_still(folder: Path, at: str) -> bool:
    """Returns whether a folder is the one that a live trainer named `at`, even after a chmod. No
    other file can have the inode of a lock that is open."""
    return place(folder).partition("-")[0] == at.partition("-")[0]


def mark(folder: Path) -> str:
    """Returns the `place` of a locked folder, which from now on has one."""
    if not place(folder):
        with atomic.writing(folder / _HERE):
            (folder / _HERE).touch()
    return place(folder)


def now(at: str) -> Beat:
    return Beat(place=at, host=socket.gethostname(), time=time.time(), every=interval())


def write(folder: Path, at: str) -> None:
    """A full disk is for the trainer to report, and a deleted run is not made again."""
    if is_still(folder, at):
        with suppress(TunebookError):
            atomic.write(folder / NAME, now(at).model_dump_json().encode(), sync=False)


class Heard(NamedTuple):
    host: str
    seconds_ago: float
    every: float
    # Whether the next beat, if there is one, will show that only a clock made it seem silent.
    is_in_doubt: bool


def from_elsewhere(folder: Path) -> Heard | None:
    """Returns when the trainer was last heard from, if it trained another copy of this folder.

    Its clock is believed only until its beat has been seen to change. From then on, ours counts.
    """
    try:
        arrival = min((folder / NAME).stat().st_ctime, time.time())
        beat = Beat.model_validate_json(read_file(folder / NAME, 1 << 12))
    except (OSError, ValueError):
        return None
    if beat.place == place(folder):
        return None
    entry, present = cache.path("heartbeats", str(folder), beat.place), time.time()
    stamped, noticed, heard = found[0] if (found := cache.get(entry)) else (None, 0, 0)
    if stamped != beat.time:
        if stamped is None:
            heard = min(beat.time, arrival)
        elif present - noticed < SILENT_SECONDS:
            heard = max(arrival, noticed)
        else:
            heard = min(heard + beat.time - stamped, arrival)
        cache.put(entry, [beat.time, noticed := present, heard])
    is_new = present - min(arrival, noticed) < 2 * beat.every
    is_in_doubt = is_new and present - heard > SILENT_SECONDS
    return Heard(beat.host, max(present - heard, 0), beat.every, is_in_doubt)
