"""Writes that a crash cannot leave half done."""

import fcntl
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tunebook.errors import TunebookError
from tunebook.text import downloaded

PARTIAL = ".partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, or any other failure to write, into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise TunebookError(
            f"{path}: cannot be written ({error.strerror or error}). Nothing saved earlier was "
            "touched; make room or fix the permissions, then try again"
        ) from error


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """Yields a file to write, which takes the place of `path` only once it is whole. With `sync`,
    it is on the disk by then too."""
    # Not named by process: on a shared filesystem, two machines may have the same one.
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                with suppress(OSError):  # tells `sweep_shared` that the writer is alive
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.flush()
                if sync:
                    os.fsync(file.fileno())
                os.replace(partial, path)
            if sync:
                sync_folder(path.parent)
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def folder(target: Path) -> Iterator[Path]:
    """Yields a folder to make and fill, which gets its name only once it is complete. If another
    process has made the same one meanwhile, that one stays."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(PARTIAL, f".{target.name}.", target.parent) as scratch,
            _opened(Path(scratch), os.O_RDONLY) as writer,
        ):
            with suppress(OSError):  # tells `sweep_shared` that the writer is alive
                fcntl.flock(writer, fcntl.LOCK_EX)
            yield Path(scratch, target.name)
            if not target.exists():
                Path(scratch, target.name).rename(target)


def write(path: Path, content: bytes, sync: bool = True) -> None:
    with replacing(path, sync) as file:
        file.write(content)


def copy(source: Path, target: Path) -> None:
    with downloaded(source).open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)


def sweep(folder: Path) -> None:
    """Removes what killed writers left. Only the holder of the run's lock may call this."""
    for pattern in (f".*{PARTIAL}", f"*/.*{PARTIAL}"):
        for leftover in folder.glob(pattern):
            _remove(leftover)


def sweep_shared(folder: Path) -> None:
    """Removes what killed writers left in the subfolders of a folder that others may write to.
    A writer takes its lock before it writes, so only what is empty has to be judged by age."""
    for leftover in folder.glob(f"*/.*{PARTIAL}"):
        with suppress(OSError):
            is_folder, facts = leftover.is_dir(), leftover.stat()
            is_begun = any(leftover.iterdir()) if is_folder else facts.st_size > 0
            if is_begun or time.time() - facts.st_mtime > 60:
                with _opened(leftover, os.O_RDONLY if is_folder else os.O_RDWR) as descriptor:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(leftover)


def _remove(leftover: Path) -> None:
    if leftover.is_dir():
        shutil.rmtree(leftover)
    else:
        leftover.unlink(missing_ok=True)


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    """Yields the descriptor of a file or a folder."""
    descriptor = os.open(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Waits for any other holder of the folder, where the filesystem has locks."""
    with _opened(folder, os.O_RDONLY) as descriptor:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def sync_folder(folder: Path) -> None:
    # Some network filesystems cannot sync a folder.
    with _opened(folder, os.O_RDONLY) as descriptor, suppress(OSError):
        os.fsync(descriptor)


Stamp = tuple[Path, int, int]


def stamp(path: Path) -> Stamp:
    """Returns a value that changes when the file does, as when a step is saved again."""
    try:
        facts = path.stat()
    except OSError:
        return path, 0, 0
    return path, facts.st_mtime_ns, facts.st_size
