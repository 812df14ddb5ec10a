"""Edits to a data folder, which can be undone. Each has a file in the folder's history, with a line
for every change. A line is on the disk before its change is made, so a kill loses no caption."""

import fcntl
import json
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TextIO

from tunebook.errors import TunebookError, listed, warn
from tunebook.media import metadata
from tunebook.media.changes import Change, opened
from tunebook.media.folders import reading
from tunebook.runs import atomic

HISTORY = ".tunebook-edits"
_DONE, _UNDONE = ".jsonl", ".undone"
_END = '"finished"\n'
_CHANGED = "was changed meanwhile by another program"


class ChangedError(TunebookError):
    """A file is no longer as it was when an edit was planned."""


@dataclass(frozen=True)
class Edit:
    file: Path
    title: str
    is_finished: bool


@contextmanager
def editing(folder: Path, title: str) -> Iterator[Callable[[Sequence[Change]], None]]:
    """Yields a function that makes some changes, or none of them if one cannot be made. All that it
    makes are one edit."""
    refuse_read_only(folder)
    log: TextIO | None = None

    def apply(changes: Sequence[Change]) -> None:
        nonlocal log
        if not changes:
            return
        with _locked(folder):
            planned = [_plan(own) for own in _by_file(changes)]
            log = log or cleanup.enter_context(_new_edit(folder, title))
            for each in (each for plan in planned for each in plan.changes):
                name = each.file.relative_to(folder).as_posix()
                log.write(json.dumps([name, each.key, each.before, each.after]) + "\n")
            log.flush()
            os.fsync(log.fileno())
            for plan in planned:
                plan.write()

    with ExitStack() as cleanup:
        yield apply
        if log:
            log.write(_END)


def edit(folder: Path, title: str, changes: Sequence[Change]) -> None:
    with editing(folder, title) as apply:
        apply(changes)


def last_edit(folder: Path) -> Edit | None:
    """Returns the edit that `undo` would take back."""
    return next(map(_describe, reversed(_history(folder, _DONE))), None)


def last_undone(folder: Path) -> Edit | None:
    return next(map(_describe, _history(folder, _UNDONE)), None)


def undo(folder: Path) -> None:
    if last := last_edit(folder):
        _replay(folder, last, [each.reversed() for each in _changes(folder, last)][::-1], _UNDONE)


def redo(folder: Path) -> None:
    if last := last_undone(folder):
        _replay(folder, last, _changes(folder, last), _DONE)


def refuse_read_only(*places: Path) -> None:
    for place in places:
        if os.path.exists(place) and not os.access(place, os.W_OK):
            raise TunebookError(
                f"{place}: is read-only, so nothing was changed. Allow writing to it, or work on "
                "a copy of the folder"
            )


def _replay(folder: Path, edit: Edit, changes: Sequence[Change], suffix: str) -> None:
    """Makes what changes it can. After a kill, some are made already."""
    refuse_read_only(folder)
    left: list[str] = []
    with _locked(folder), edit.file.open("a") as log:
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TunebookError(f"{edit.title}: is still going on; stop it first") from None
        except OSError:
            pass  # some network filesystems have no locks
        for plan in [_plan(own, left) for own in _by_file(changes)]:
            plan.write()
        edit.file.rename(edit.file.with_suffix(suffix))
    if left:
        warn(listed("These were changed since, and are left as they are:", left))


@dataclass(frozen=True)
class _Plan:
    file: Path
    old: bytes | None
    new: bytes | None
    changes: list[Change]  # with `before` exactly as it is stored

    def write(self) -> None:
        if self.new == self.old:
            return
        if _content(self.file) != self.old:
            raise ChangedError(f"{self.file}: {_CHANGED}, so the edit stopped there")
        if self.new is None:
            with atomic.writing(self.file):
                self.file.unlink()
            return
        with atomic.replacing(self.file) as file:
            file.write(self.new)
            with suppress(OSError):  # it is new, or the disk has no permissions
                os.fchmod(file.fileno(), stat.S_IMODE(self.file.stat().st_mode))


def _plan(changes: Sequence[Change], left: list[str] | None = None) -> _Plan:
    """Plans the changes to one file. Those that no longer fit are refused, or put in `left`."""
    file, fitting = changes[0].file, []
    refuse_read_only(file.parent, file)
    try:
        stored = opened(changes[0], old := _content(file))
        for change in changes:
            if found := stored.matching(change.key, change.before):
                fitting.append(replace(change, before=found[0]))
            elif left is None:
                raise ChangedError(f"{file}: {_CHANGED}, so nothing was saved")
            elif not stored.matching(change.key, change.after):
                left.append(f"{file}: {change.key}".removesuffix(": "))
        return _Plan(file, old, stored.rewritten(fitting) if fitting else old, fitting)
    except ValueError as error:
        if left is not None:
            left.append(f"{file}: {error}")
            return _Plan(file, None, None, [])
        raise TunebookError(f"{file}: {error}. Nothing was changed") from error


def _by_file(changes: Sequence[Change]) -> list[list[Change]]:
    groups = defaultdict(list)
    for change in changes:
        groups[change.file].append(change)
    return list(groups.values())


def _content(file: Path) -> bytes | None:
    if not os.path.lexists(file):
        return None
    with reading(file, metadata.MAX_BYTES) as source:
        return source.read()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keeps two editors of one folder from writing a table at once."""
    with atomic.writing(folder / HISTORY):
        (folder / HISTORY).mkdir(exist_ok=True)
        with (folder / HISTORY / "lock").open("a") as lock:
            with suppress(OSError):  # some network filesystems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _history(folder: Path, suffix: str) -> list[Path]:
    return sorted((folder / HISTORY).glob("[0-9]" * 8 + suffix))


def _new_edit(folder: Path, title: str) -> TextIO:
    for undone in _history(folder, _UNDONE):
        undone.unlink()
    number = max((int(each.stem) for each in _history(folder, _DONE)), default=0) + 1
    file = folder / HISTORY / f"{number:08}{_DONE}"
    atomic.write(file, json.dumps({"version": 1, "title": title}).encode() + b"\n")
    log = file.open("a")
    with suppress(OSError):
        fcntl.flock(log, fcntl.LOCK_EX)
    return log


def _describe(file: Path) -> Edit:
    with _reading(file) as lines:
        return Edit(file, str(json.loads(lines[0])["title"]), lines[-1] == _END)


def _changes(folder: Path, edit: Edit) -> list[Change]:
    with _reading(edit.file) as lines:
        rows = [json.loads(line) for line in lines[1:] if line.endswith("]\n")]
        # The history may have come with a download.
        if any(each[0].startswith("/") or ".." in PurePosixPath(each[0]).parts for each in rows):
            raise ValueError("it names a file outside the folder")
        return [Change(folder / name, *rest) for name, *rest in rows]


@contextmanager
def _reading(file: Path) -> Iterator[list[str]]:
    try:
        yield file.read_text("ascii").splitlines(keepends=True)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise TunebookError(f"{file}: cannot be read ({error}); remove it") from error
