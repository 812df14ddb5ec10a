"""The record of edits to a data folder: each change to a caption or a mark, and where it is
kept."""

import fcntl
import io
import json
import os
import posixpath
import re
import resource
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from tunebook.data.captions import (
    MAX_TABLE_BYTES,
    SIDECARS,
    TABLE_NAMES,
    Home,
    Row,
    clean,
    parse_lists,
    parse_rows,
)
from tunebook.data.folders import (
    EXCLUDED,
    HELD_OUT,
    MARKS_FILE,
    MAX_FILES,
    format_marks,
    parse_marks,
    portable,
    reading,
    resigned,
)
from tunebook.data.scan import Dataset
from tunebook.errors import TunebookError
from tunebook.runs import atomic, cache
from tunebook.text import decode_text, read_file, read_text
from tunebook.values import MAX_CAPTION_BYTES


@dataclass(frozen=True)
class Change:
    """A change to one caption or one mark."""

    file: Path
    key: str  # nothing in a sidecar, a row's file name in a table, or "use/07.jpg" in the marks
    before: str | None  # None where there is no such file or entry
    after: str | None

    def reversed(self) -> "Change":
        return replace(self, before=self.after, after=self.before)


def caption_changes(dataset: Dataset, captions: Mapping[str, str]) -> list[Change]:
    """Returns the changes that give these files these captions, wherever each caption lives. A file
    that has no place for one gets a sidecar."""
    found = {}
    for name, typed in captions.items():
        old, new, homes = dataset.captions.get(name, ""), clean(typed), dataset.homes.get(name, [])
        if new == old:
            continue
        _refuse_unreadable(name, new)
        homes = [home for home in homes if home.caption == old][: None if old else 1]
        if not homes:
            is_alone = dataset.find(posixpath.splitext(name)[0]) == [name]
            file = dataset.files[name].file
            homes = [Home(file.with_name(f"{file.stem if is_alone else file.name}.txt"), "", "")]
        for home in homes:
            after = new if home.key else f"{new}\n" if new else None
            found[home] = [Change(home.file, home.key, old, after)] * homes.count(home)
    return [change for changes in found.values() for change in changes]


def still_model_written(dataset: Dataset, captions: Mapping[str, str]) -> list[Change]:
    """Returns the changes that keep the marks of captions that are changed without being read."""
    signed = dataset.marks.model_written
    return [
        mark_change(
            dataset.files[name].file,
            "model_written",
            signed[name],
            resigned(signed[name], clean(text)),
        )
        for name, text in captions.items()
        if dataset.marks.is_model_written(name, dataset.captions.get(name))
    ]


def mark_change(file: Path, field: str, before: str | None, after: str | None) -> Change:
    """Returns a change to a data file's entry in one field of `Marks`."""
    return Change(file.with_name(MARKS_FILE), f"{field}/{portable(file.name)}", before, after)


def refuse_foreign(name: str, key: str, values: Sequence[str | None]) -> None:
    """Raises ValueError unless a stored change is to a caption or a mark within its folder."""
    *folders, file = name.lower().split("/")
    if "\0" in name or any(not part or part.startswith(".") for part in (*folders, file)):
        raise ValueError("names a file outside the folder")
    if file == MARKS_FILE:
        is_use = key.startswith("use/") and {*values} <= {None, EXCLUDED, HELD_OUT}
        is_ours = is_use or key.startswith("model_written/")
    elif key:
        is_ours = file in (*TABLE_NAMES, "prompt.txt", "prompts.txt")
    else:
        is_ours = file.endswith(SIDECARS)
    if not is_ours:
        raise ValueError(f"changes {name!r:.200} in a place that holds no caption or mark")


def _refuse_unreadable(name: str, caption: str) -> None:
    try:
        if len(caption.encode()) >= MAX_CAPTION_BYTES:
            raise ValueError(f"is longer than the limit of {MAX_CAPTION_BYTES >> 10} KiB")
        if decode_text(f"{caption}\n".encode()).strip() != caption.replace("\r", "\n"):
            raise ValueError("would be read back as other text; reword it")
    except ValueError as error:
        raise TunebookError(f"{name}: its new caption {error}") from None


class Sidecar:
    """A file with one caption. Its value has every byte, so an undo restores its encoding too."""

    def __init__(self, raw: bytes | None) -> None:
        self._value = None if raw is None else raw.decode(errors="surrogateescape")

    def matching(self, key: str, value: str | None) -> list[str | None]:
        """Returns what is stored under this key and means the same as `value`."""
        texts = (decode_text(_encoded(text or "")) for text in (self._value, value))
        return [self._value] if len(set(map(clean, texts))) == 1 else []

    def rewritten(self, changes: Sequence[Change]) -> bytes | None:
        """Returns the file's new content, or None if it is to be removed."""
        return None if changes[-1].after is None else _encoded(changes[-1].after)


class MarksFile:
    """A folder's marks, with the methods of `Sidecar`."""

    def __init__(self, raw: bytes | None) -> None:
        self._marks = parse_marks(raw or b"")

    def matching(self, key: str, value: str | None) -> list[str | None]:
        field, name = key.split("/", 1)
        return [value] if vars(self._marks)[field].get(name) == value else []

    def rewritten(self, changes: Sequence[Change]) -> bytes | None:
        for change in changes:
            field, name = change.key.split("/", 1)
            entries = vars(self._marks)[field]
            entries.pop(name, None)
            entries |= {} if change.after is None else {name: change.after}
        return format_marks(self._marks).encode() or None


class Table:
    """A metadata file, or the prompts beside a videos.txt. Other rows keep their very bytes."""

    def __init__(self, file: Path, raw: bytes | None) -> None:
        self._file, self._raw = file, raw or b""
        self._rows = self._read(self._raw) if raw else []
        self._named = defaultdict(list)
        for row in self._rows:
            self._named[row.file].append(row)

    def matching(self, key: str, value: str | None) -> list[str | None]:
        return [row.caption for row in self._matching(key, value)]

    def rewritten(self, changes: Sequence[Change]) -> bytes:
        try:
            text = self._raw.decode()
        except UnicodeDecodeError:
            raise ValueError("is not in UTF-8; save it so, and it can be edited here") from None
        mark = "\ufeff" if text.startswith("\ufeff") else ""
        lines = io.StringIO(text.removeprefix(mark), newline="").readlines()
        new: dict[Row, str] = {}
        for change in changes:  # a file may have several rows, and each change is to one
            rows = [row for row in self._matching(change.key, change.before) if row not in new]
            new |= dict.fromkeys(rows[:1], change.after or "")
        for row in sorted(new, key=lambda row: -row.line):
            last = "".join(lines[row.lines][-1:])
            lines[row.lines] = [row.with_caption(new[row]) + last[len(last.rstrip("\r\n")) :]]
        raw = (mark + "".join(lines)).encode(errors="backslashreplace")
        expected = [(row.file, clean(new.get(row, row.caption))) for row in self._rows]
        if [(row.file, clean(row.caption)) for row in self._read(raw)] != expected:
            raise ValueError("cannot hold such a caption without a change to its other rows")
        return raw

    def _matching(self, key: str, value: str | None) -> list[Row]:
        return [row for row in self._named[key] if clean(row.caption) == clean(value or "")]

    def _read(self, raw: bytes) -> list[Row]:
        if self._file.name.lower() in TABLE_NAMES:
            return parse_rows(decode_text(raw), self._file.suffix)
        lists = (file for file in self._file.parent.iterdir() if file.name.lower() == "videos.txt")
        names = read_text(next(lists, self._file.with_name("videos.txt")), MAX_TABLE_BYTES)
        return parse_lists(names, decode_text(raw), self._file.name)


def opened(change: Change, raw: bytes | None) -> Sidecar | MarksFile | Table:
    """Returns the file of a change, given its content. Raises ValueError with the cause."""
    if change.file.name.lower() == MARKS_FILE:
        return MarksFile(raw)
    if change.key:
        return Table(change.file, raw)
    return Sidecar(raw)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


FOLDER = ".tunebook-edits"
DONE, UNDONE, UNFINISHED = "done", "undone", "unfinished"
MODEL_CAPTIONS = "the model's captions"  # the title of a captioning
_VERSION = 1
_MAX_LOG_BYTES, _MAX_LINE_BYTES, _MAX_CHANGES = 256 << 20, 1 << 20, 500_000
_MAX_AUTHORS_BYTES = 16 << 20
_LINK = re.compile(rf"([0-9]+)-([0-9a-f]{{32}})\.({DONE}|{UNDONE}|{UNFINISHED})")
_AUTHORS = re.compile(rb"(?:[0-9a-f]{16} (?:hand|code)\r?\n)*+")
_FINISHED = b'"finished"'  # the last line of a log that was kept in the data folder


@dataclass(frozen=True)
class Link:
    """The part of an edit that changed the files of one folder."""

    folder: Path
    time: int  # in nanoseconds, when it was last done or undone
    log: Path
    state: str

    @property
    def file(self) -> Path:
        return self.folder / FOLDER / f"{self.time}-{self.log.stem}.{self.state}"


def log_path(name: str) -> Path:
    state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(state), "tunebook", "edits", f"{name}.jsonl")


@contextmanager
def locked(folders: Iterable[Path]) -> Iterator[None]:
    """Keeps every other editor from the files in these folders, and from their histories."""
    # One order for every editor, so that no two wait for each other.
    places = sorted({folder.resolve() / FOLDER for folder in folders})
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < soft < 2 * len(places):  # a thousand classes, each in a folder, need a lock each
        with suppress(ValueError):  # then opening one of them says so
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft + len(places), hard))
    with ExitStack() as held:
        for place in places:
            with atomic.writing(place):
                place.mkdir(exist_ok=True)
                lock = os.open(place / "lock", os.O_RDWR | os.O_CREAT, 0o666)
            held.callback(os.close, lock)
            with suppress(OSError):  # some network filesystems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def links_in(folder: Path) -> list[Link]:
    """Returns the links of this folder's own files."""
    found = (_LINK.fullmatch(file.name) for file in (folder / FOLDER).glob("*-*"))
    return [Link(folder, int(match[1]), log_path(match[2]), match[3]) for match in found if match]


def links_under(folder: Path) -> list[Link]:
    """Returns the links of a folder and its subfolders, but for those made on another machine."""
    links = []
    # A log that is moved out leaves links only in its own folder and below, which are yet to come.
    for place in _edited_folders(folder):
        links += _move_logs_out(place)
        links += [link for link in links_in(place) if os.path.exists(link.log)]
    return links


def _edited_folders(folder: Path) -> Iterator[Path]:
    seen, count = set[str](), 0
    for parent, folders, names in os.walk(folder, followlinks=True):
        real, count = os.path.realpath(parent), count + len(names) + 1
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        if FOLDER in folders:
            yield Path(parent)
        if count > 2 * MAX_FILES:  # it is no dataset, and its listing says so
            return
        folders[:] = sorted(name for name in folders if not name.startswith("."))


def place_of(folder: Path, root: Path) -> bytes:
    """Returns the content of a link: the name that its log has for the folder."""
    return os.fsencode(folder.relative_to(root).as_posix())


def begin_log(log: Path, title: str) -> None:
    _make_private(log.parent)
    atomic.write(log, json.dumps({"version": _VERSION, "title": title[:1000]}).encode() + b"\n")


def append(log: Path, root: Path, changes: Sequence[Change]) -> None:
    """Puts a line for each change on the disk. They name their files from `root`."""
    rows = ([c.file.relative_to(root).as_posix(), c.key, c.before, c.after] for c in changes)
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    with atomic.writing(log), log.open("ab") as file:
        if len(changes) > _MAX_CHANGES or file.tell() + len(lines) > _MAX_LOG_BYTES:
            raise TunebookError(f"{root}: this edit is too large to undo; do fewer files at once")
        file.write(lines)
        file.flush()
        os.fsync(file.fileno())


def title(log: Path) -> str:
    with _opened(log) as file:
        return _title(next(_lines(file), None))


def check(log: Path) -> None:
    """Raises for a wrong log, quickly and with none of it in memory."""
    with _opened(log) as file:
        blocks = iter(partial(file.read, _MAX_LINE_BYTES), b"")
        if sum(block.count(b"\n") for block in blocks) > _MAX_CHANGES + 2:
            raise ValueError(f"has more than the limit of {_MAX_CHANGES:,} changes")
    for _ in _rows(log):
        pass


def changes_of(links: Sequence[Link]) -> list[Change]:
    """Returns the changes that these links of one edit stand for, where their files are now."""
    check(links[0].log)
    folders = defaultdict(list)
    for link in links:
        try:
            folders[os.fsdecode(read_file(link.file, 4096))].append(link.folder)
        except ValueError as error:
            raise TunebookError(f"{link.file}: {error}; remove it") from None
    return [
        Change(folder / posixpath.basename(name), *rest)
        for name, *rest in _rows(links[0].log)
        for folder in folders[posixpath.dirname(name) or "."]
    ]


def _rows(log: Path) -> Iterator[list[Any]]:
    """Yields each `[file, key, before, after]` of a log, which may have come with a download."""
    with _opened(log) as file:
        lines = _lines(file)
        _title(next(lines, None))
        for number, row in enumerate(lines, 2):
            match row:
                case [str(name), str(key), str() | None as before, str() | None as after]:
                    refuse_foreign(name, key, (before, after))
                    yield row
                case "finished":
                    pass
                case _:
                    raise ValueError(f"line {number} is not [file, key, before, after]")


def _title(header: object) -> str:
    match header:
        case {"version": 1, "title": str(title)}:
            return title
        case {"version": int(version)} if version > _VERSION:
            raise ValueError("is from a newer Tunebook, which you can install to read it")
    raise ValueError("does not begin as an edit's log does")


def _lines(file: BinaryIO) -> Iterator[Any]:
    """Yields a log's lines, parsed one at a time. A last line that a kill cut short is left out."""
    while (line := file.readline(_MAX_LINE_BYTES)).endswith(b"\n"):
        try:
            yield json.loads(line.decode())
        except (ValueError, RecursionError):
            raise ValueError("has a line that is not JSON") from None
    if len(line) == _MAX_LINE_BYTES:
        raise ValueError(f"has a line longer than the limit of {_MAX_LINE_BYTES >> 20} MiB")


@contextmanager
def _opened(log: Path) -> Iterator[BinaryIO]:
    try:
        with reading(log, _MAX_LOG_BYTES) as file:
            yield file
    except ValueError as error:
        raise TunebookError(f"{log}: {error}. Remove it to undo earlier edits") from None


def _make_private(folder: Path) -> None:
    with atomic.writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)


def entry(file: Path, key: str) -> str:
    """Returns what `authors` calls a caption or a mark. A sidecar's suffix does not count."""
    return cache.digest(file.name if key else file.stem, key)[:16]


def authors_file(folder: Path) -> Path:
    return folder / FOLDER / "authors"


def authors(folder: Path) -> dict[str, str]:
    """Returns whether "hand" or "code" last changed each `entry` that was ever edited in a folder.
    It holds no text, so unlike a log it goes with the folder to another machine."""
    file = authors_file(folder)
    try:
        raw = read_file(file, _MAX_AUTHORS_BYTES) if os.path.lexists(file) else b""
        if not _AUTHORS.fullmatch(raw):
            raise ValueError("is damaged")
    except ValueError as error:
        raise TunebookError(f"{file}: {error}; remove it") from None
    words = raw.decode().split()
    return dict(zip(words[::2], words[1::2], strict=True))


def authors_text(found: dict[str, str]) -> bytes:
    return "".join(f"{name} {author}\n" for name, author in found.items()).encode()


def upgrade(folder: Path) -> None:
    """Moves the logs that older releases kept within a dataset to the state folder."""
    for place in _edited_folders(folder):
        _move_logs_out(place)


def _move_logs_out(folder: Path) -> list[Link]:
    """Moves one folder's logs. Returns a link to each that cannot be read, so that it is refused
    when its turn to be undone comes."""
    done = sorted((folder / FOLDER).glob("[0-9]" * 8 + ".jsonl"))
    undone = sorted((folder / FOLDER).glob("[0-9]" * 8 + ".undone"), reverse=True)
    links, time = [], 0
    for log in done + undone:
        with suppress(FileNotFoundError):  # another kernel has just moved it
            time = max(time + 1, log.lstat().st_mtime_ns)
            links.append(Link(folder, time, log, DONE if log.suffix == ".jsonl" else UNDONE))
    unread = []
    for link in reversed(links):  # so that after a kill, those that are left get the same times
        try:
            log_title, entries = title(link.log), _entries(link)
        except TunebookError:
            if os.path.lexists(link.log):
                unread.append(link)
            continue
        if os.access(folder / FOLDER, os.W_OK):
            is_by_code = log_title == MODEL_CAPTIONS and link.state == DONE
            _move_out(link, entries, "code" if is_by_code else "hand")
    return unread


def _entries(old: Link) -> dict[Path, list[str]]:
    """Returns the entries that a log changed, by folder."""
    check(old.log)
    found = defaultdict(list)
    for name, key, *_ in _rows(old.log):
        found[posixpath.dirname(name)].append(entry(Path(name), key))
    folders = {old.folder / place: entries for place, entries in found.items()}
    return {folder: entries for folder, entries in folders.items() if os.path.isdir(folder)}


def _move_out(old: Link, entries: dict[Path, list[str]], author: str) -> None:
    log, state = log_path(cache.digest(str(old.log.resolve()), old.time)), old.state
    with locked([old.folder, *entries]), atomic.writing(old.log):
        if not old.log.exists():
            return
        with old.log.open("rb") as file:
            file.seek(-len(_FINISHED) - 2, os.SEEK_END)
            if state == DONE and not file.read().rstrip().endswith(_FINISHED):
                state = UNFINISHED
        _make_private(log.parent)
        atomic.copy(old.log, log)
        for folder, names in entries.items():
            known = dict.fromkeys(names, author) | authors(folder)
            atomic.write(authors_file(folder), authors_text(known))
            atomic.write(Link(folder, old.time, log, state).file, place_of(folder, old.folder))
        old.log.unlink()
