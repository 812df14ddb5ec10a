"""Which files of a folder are data, the names that they go by, and noticing that they change."""

import hashlib
import os
import posixpath
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from io import BufferedReader
from pathlib import Path

from tunebook.errors import listed, printable
from tunebook.runs import record
from tunebook.runs.atomic import stamp

MAX_FILES = 200_000
_MOST_PROBLEMS = 200  # that are shown
_SYSTEM_FILES = {"__macosx", "@eadir", "__pycache__", "$recycle.bin", "thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Problem:
    path: str
    message: str
    blocks_training: bool = True

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.message}").replace("\n", "\\n")


def listed_problems(heading: str, problems: Sequence[Problem]) -> str:
    """Returns a line for each problem. If there are too many, the blocking ones come first."""
    if len(problems) > _MOST_PROBLEMS:
        problems = sorted(problems, key=lambda problem: not problem.blocks_training)
    return listed(heading, list(map(str, problems)), _MOST_PROBLEMS)


def portable(name: str) -> str:
    """Returns a name as it is on every system, since macOS splits accents from their letters."""
    printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable)


def plain(name: str) -> str:
    """Returns a path that a user typed, as `scan` would name it."""
    return posixpath.normpath(portable(name).replace("\\", "/"))


def finder(folder: Path) -> Callable[[str], Path]:
    """Returns a function from a portable name to its file, however this system spells it."""
    listing = cache(lambda: scan(folder)[0])

    def find(name: str) -> Path:
        path = folder / name
        return path if os.path.lexists(path) else listing().get(plain(name), path)

    return find


@contextmanager
def reading(path: Path, limit: int) -> Iterator[BufferedReader]:
    """Opens an ordinary file of at most `limit` bytes. Raises ValueError with the cause."""
    try:
        if not os.path.lexists(path):
            raise ValueError("no such file")
        if not path.is_file():
            raise ValueError("is a broken link, or not an ordinary file")
        if path.stat().st_size > limit:
            most = f"{limit >> 30} GiB" if limit >> 30 else f"{limit >> 20} MiB"
            raise ValueError(f"is larger than the limit of {most}")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from error


def read_hashed(path: Path, limit: int) -> tuple[bytes, str]:
    """Returns a file's content and its SHA-256. Raises ValueError with the cause."""
    with reading(path, limit) as file:
        raw = file.read()
    return raw, hashlib.sha256(raw).hexdigest()


def scan(
    folder: Path,
    without: Collection[Path | None] = (),
    *,
    recursive: bool = True,
    follow_links: bool = True,
) -> tuple[dict[str, Path], list[Problem]]:
    """Returns every file by its portable path within the folder, in order of path.

    Leaves out hidden files, what systems leave behind, the folders `without`, and run folders,
    whose samples would otherwise be trained on.
    """
    if not folder.is_dir():
        cause = "is a file; give the folder that holds it" if folder.exists() else "no such folder"
        return {}, [Problem(str(folder), cause)]
    files: dict[str, Path] = {}
    problems: list[Problem] = []
    seen: set[str] = set()

    def unreadable(error: OSError) -> None:
        name = portable(Path(error.filename).relative_to(folder).as_posix())
        problems.append(Problem(name, f"cannot be read ({error.strerror})"))

    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=follow_links):
        real = os.path.realpath(parent)
        if real in seen or real in map(str, without) or (seen and record.is_run(Path(parent))):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(filter(_wanted, folders)) if recursive else []
        place = Path(parent)  # pathlib is slow, so its work is done once for all the files here
        start = "".join(f"{part}/" for part in place.relative_to(folder).parts)
        for own in filter(_wanted, sorted(names)):
            name, path = portable(start + own), place / own
            if files.setdefault(name, path) is not path:
                problems.append(Problem(name, "two files have this name; rename one"))
        if len(files) + len(seen) > MAX_FILES:
            return {}, [Problem(str(folder), f"holds more than the limit of {MAX_FILES:,} files")]
    return dict(sorted(files.items())), problems


def _wanted(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES


_REST = 20  # times as long as the last look took, since a folder may hold 100,000 files


class FolderWatch:
    def __init__(self, folder: Path) -> None:
        self._folder, self._next_look, self._version = folder, 0.0, 0

    def version(self) -> int:
        """Returns a number that changes when a file is added, removed or saved again."""
        if (began := time.monotonic()) >= self._next_look:
            self._version = hash(tuple(map(stamp, scan(self._folder)[0].values())))
            took = time.monotonic() - began
            self._next_look = began + _REST * took if took > 0.02 else 0
        return self._version

    def forget(self) -> None:
        """Has the next `version` look at the folder, however soon that is."""
        self._next_look = 0
