"""Which files of a folder are data, the names that they go by, the marks that a user has put on
them, and noticing that they change."""

import hashlib
import json
import os
import posixpath
import re
import time
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from io import BufferedReader
from pathlib import Path

from tunebook.errors import TunebookError, listed, printable
from tunebook.runs import record
from tunebook.runs.atomic import stamp
from tunebook.runs.cache import digest
from tunebook.text import decode_text, parse_json, read_file

MAX_FILES = 200_000
_MOST_PROBLEMS = 200  # that are shown
_SYSTEM_FILES = {"__macosx", "@eadir", "__pycache__", "$recycle.bin", "thumbs.db", "desktop.ini"}


@dataclass(frozen=True)
class Problem:
    path: str
    message: str
    blocks_training: bool = True
    is_left_out: bool = False  # whether a file that only warns goes unused

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.message}").replace("\n", "\\n")


def blocking_and_warnings(problems: Sequence[Problem]) -> tuple[list[str], list[str]]:
    """Returns a line for each problem that blocks training, and for each that only warns."""
    blocking = [str(problem) for problem in problems if problem.blocks_training]
    warnings = [str(problem) for problem in problems if not problem.blocks_training]
    return blocking, warnings


def listed_problems(heading: str, problems: Sequence[Problem]) -> str:
    """Returns a line for each problem. Where some block training and others only warn, each kind
    has a heading of its own."""
    blocking, warnings = blocking_and_warnings(problems)
    if not blocking or not warnings:
        return listed(heading, blocking + warnings, _MOST_PROBLEMS)
    return "\n".join(
        [
            heading,
            listed("These block training:", blocking, _MOST_PROBLEMS),
            listed("These only warn:", warnings, _MOST_PROBLEMS),
        ]
    )


def refuse_blocking(problems: Sequence[Problem]) -> None:
    """Raises with all the problems, if any of them blocks training."""
    if any(problem.blocks_training for problem in problems):
        raise TunebookError(listed_problems("the data has problems:", problems))


def within_folder(folder: Path, problems: Sequence[Problem]) -> list[Problem]:
    """Returns a folder's problems, each with its whole path."""
    return [replace(problem, path=str(folder / problem.path)) for problem in problems]


def portable(name: str) -> str:
    """Returns a name as it is on every system, since macOS splits accents from their letters."""
    printable = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", printable)


def plain(name: str) -> str:
    """Returns a path that a user typed, as `list_files` would name it."""
    return posixpath.normpath(portable(name).replace("\\", "/"))


def finder(folder: Path) -> Callable[[str], Path]:
    """Returns a function from a portable name to its file, however this system spells it."""
    listing = cache(lambda: list_files(folder)[0])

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


def file_or_missing(path: Path) -> str:
    """Returns why a path is not a folder."""
    return "is a file; give the folder that holds it" if path.exists() else "no such folder"


def list_files(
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
        return {}, [Problem(str(folder), file_or_missing(folder))]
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
        for file_name in filter(_wanted, sorted(names)):
            name, path = portable(start + file_name), place / file_name
            if files.setdefault(name, path) is not path:
                problems.append(Problem(name, "two files have this name; rename one"))
        if len(files) + len(seen) > MAX_FILES:
            return {}, [Problem(str(folder), f"holds more than the limit of {MAX_FILES:,} files")]
    return dict(sorted(files.items())), problems


def _wanted(name: str) -> bool:
    return not name.startswith((".", "~$")) and name.lower() not in _SYSTEM_FILES


_REST = 20  # times as long as the last look took, since a folder may hold 100,000 files


class FolderWatch:
    """Notices changes to a folder's files, by polling."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._next_look, self._version = folder, 0.0, 0

    def version(self) -> int:
        """Returns a number that changes when a file is added, removed or saved again."""
        if (began := time.monotonic()) >= self._next_look:
            self._version = hash(tuple(map(stamp, list_files(self._folder)[0].values())))
            took = time.monotonic() - began
            self._next_look = began + _REST * took if took > 0.02 else 0
        return self._version

    def forget(self) -> None:
        """Has the next `version` look at the folder, however soon that is."""
        self._next_look = 0


MARKS_FILE = "tunebook-marks.json"
_MAX_MARKS_BYTES = 32 << 20
_MAX_VALUES = 1_000_000  # a folder has at most 200,000 files, and a file two marks
_LONG_TEXT = re.compile(rb'"[^"]{4096}')
_MOST_STRAYS = 20
EXCLUDED, HELD_OUT = "excluded", "held_out"
_MARKS_FIELDS = {EXCLUDED: list, HELD_OUT: list, "model_written": dict}
_MARKS_FORM = '{"excluded": ["07.jpg"], "held_out": ["03.jpg"]}'


@dataclass(frozen=True)
class Marks:
    """What a user has decided about their files: which are excluded, which are held out, and which
    captions a model wrote. Each folder keeps the marks of its own files, so they hold whichever
    folder above it is given as the data."""

    use: dict[str, str] = field(default_factory=dict)  # EXCLUDED or HELD_OUT, by name
    model_written: dict[str, str] = field(default_factory=dict)  # a `signature`, by name

    def is_model_written(self, name: str, caption: str | None) -> bool:
        """Returns whether a model wrote this caption. One that was edited since is a person's."""
        return bool(caption) and self.model_written.get(name, "").startswith(signature(caption))


def signature(caption: str | None, *method: object) -> str:
    """Returns a digest of a caption, and then of the way that it was made, if that is given."""
    return digest(caption)[:8] + (digest(method)[:8] if method else "")


def resigned(earlier: str, caption: str) -> str:
    """Returns the signature of another caption that was made in the same way."""
    of_caption = signature(caption)
    return of_caption + earlier[len(of_caption) :]


def parse_marks(raw: bytes) -> Marks:
    """Returns the marks in a file's content. Raises ValueError with the cause."""
    if sum(map(raw.count, b",[{")) > _MAX_VALUES:  # each takes 30 times its size once parsed
        raise ValueError(
            f"has more than the limit of {_MAX_VALUES:,} values; write it as {_MARKS_FORM}"
        )
    if _LONG_TEXT.search(raw):
        raise ValueError(f"has a text too long to be a file's name; write it as {_MARKS_FORM}")
    doubts: list[str] = []
    text = decode_text(raw, doubts.append)
    if doubts:  # a misread name would leave its file unmarked
        raise ValueError("is not Unicode; save it as UTF-8")
    try:
        stored = parse_json(text) if text.strip() else {}
    except ValueError as error:
        raise ValueError(f"is not JSON ({error!s:.200}); write it as {_MARKS_FORM}") from None
    if not isinstance(stored, dict):
        raise ValueError(f"is not a JSON object; write it as {_MARKS_FORM}")
    for key, value in stored.items():
        is_known = type(value) is _MARKS_FIELDS.get(key)
        texts = value.values() if isinstance(value, dict) else value
        if not is_known or not all(isinstance(text, str) for text in texts):
            raise ValueError(f"cannot be read at {key:.80}; write it as {_MARKS_FORM}")
    names = ((name, mark) for mark in (HELD_OUT, EXCLUDED) for name in stored.get(mark, ()))
    return Marks({portable(name): mark for name, mark in names}, stored.get("model_written", {}))


def format_marks(marks: Marks) -> str:
    """Returns the file's content, which is nothing if there are no marks."""
    names = {k: sorted(n for n in marks.use if marks.use[n] == k) for k in (EXCLUDED, HELD_OUT)}
    stored = names | {"model_written": dict(sorted(marks.model_written.items()))}
    return json.dumps(stored, indent=2, ensure_ascii=False) + "\n" if any(stored.values()) else ""


def read_marks(files: Mapping[str, Path]) -> tuple[Marks, list[Problem]]:
    """Returns the marks in the folders of these files, by the names that the files have here."""
    found, problems = Marks(), []
    for place, folder in {posixpath.dirname(n): file.parent for n, file in files.items()}.items():
        if not os.path.lexists(folder / MARKS_FILE):
            continue
        try:
            marks = parse_marks(raw := read_file(folder / MARKS_FILE, _MAX_MARKS_BYTES))
            if not raw.strip(b"\0\t\n\r \xef\xbb\xbf\xfe\xff"):  # but for a byte-order mark
                problems.append(
                    Problem(posixpath.join(place, MARKS_FILE), "is empty; remove it", False)
                )
        except ValueError as error:
            problems.append(Problem(posixpath.join(place, MARKS_FILE), str(error)))
            continue
        beside, strays = set(os.listdir(folder)), []
        for name, mark in marks.use.items():
            path = posixpath.join(place, name)
            if "/" not in name and (path in files or name in beside):
                found.use[path] = mark
            else:
                strays.append(name)
        problems += _stray_marks(posixpath.join(place, MARKS_FILE), strays)
        found.model_written.update(
            (posixpath.join(place, name), signed) for name, signed in marks.model_written.items()
        )
    return found, problems


def _stray_marks(marks_file: str, names: Sequence[str]) -> list[Problem]:
    shown = [f"{name!r:.200}, which is no file" for name in names[:_MOST_STRAYS]]
    if len(names) > _MOST_STRAYS:
        shown.append(f"{len(names) - _MOST_STRAYS:,} more that are no files")
    return [
        Problem(marks_file, f"names {stray} beside it; mend or remove that", False)
        for stray in shown
    ]
