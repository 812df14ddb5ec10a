"""A change to one caption or one mark, and how it is made in each kind of file that holds one."""

import io
import posixpath
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.media import marks, metadata
from tunebook.media.captions import SIDECARS, Home, clean
from tunebook.media.check import Listing
from tunebook.media.folders import portable
from tunebook.text import decode_text, read_text
from tunebook.values import MAX_CAPTION_BYTES


@dataclass(frozen=True)
class Change:
    file: Path
    key: str  # nothing in a sidecar, a row's file name in a table, or "use/07.jpg" in the marks
    before: str | None  # None where there is no such file or entry
    after: str | None

    def reversed(self) -> "Change":
        return replace(self, before=self.after, after=self.before)


def of_captions(listing: Listing, captions: Mapping[str, str]) -> list[Change]:
    """Returns the changes that give these files these captions, wherever each caption lives. A file
    that has no place for one gets a sidecar."""
    files, found = listing.every_file, {}
    for name, typed in captions.items():
        old, new, homes = listing.captions.get(name, ""), clean(typed), listing.homes.get(name, [])
        if new == old:
            continue
        _refuse_unreadable(name, new)
        homes = [home for home in homes if home.caption == old][: None if old else 1]
        if not homes:
            is_alone = listing.find(posixpath.splitext(name)[0]) == [name]
            stem = files[name].stem if is_alone else files[name].name
            homes = [Home(files[name].with_name(f"{stem}.txt"), "", "")]
        for home in homes:
            after = new if home.key else f"{new}\n" if new else None
            found[home] = [Change(home.file, home.key, old, after)] * homes.count(home)
    return [change for own in found.values() for change in own]


def still_model_written(listing: Listing, captions: Mapping[str, str]) -> list[Change]:
    """Returns the changes that keep the marks of captions that are changed without being read."""
    signed = listing.marks.model_written
    return [
        of_mark(
            listing.every_file[name],
            "model_written",
            signed[name],
            marks.resigned(signed[name], clean(text)),
        )
        for name, text in captions.items()
        if listing.marks.is_model_written(name, listing.captions.get(name))
    ]


def of_mark(file: Path, field: str, before: str | None, after: str | None) -> Change:
    """Returns a change to a data file's entry in one field of `Marks`."""
    return Change(file.with_name(marks.NAME), f"{field}/{portable(file.name)}", before, after)


def refuse_foreign(name: str, key: str, values: Sequence[str | None]) -> None:
    """Raises ValueError unless a stored change is to a caption or a mark within its folder."""
    *folders, file = name.lower().split("/")
    if "\0" in name or any(not part or part.startswith(".") for part in (*folders, file)):
        raise ValueError("names a file outside the folder")
    if file == marks.NAME:
        is_use = key.startswith("use/") and {*values} <= {None, marks.EXCLUDED, marks.HELD_OUT}
        is_ours = is_use or key.startswith("model_written/")
    elif key:
        is_ours = file in (*metadata.NAMES, "prompt.txt", "prompts.txt")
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
    """Its value has every byte of the file, so that an undo restores its encoding too."""

    def __init__(self, raw: bytes | None) -> None:
        self._value = None if raw is None else raw.decode(errors="surrogateescape")

    def matching(self, key: str, value: str | None) -> list[str | None]:
        """Returns what is stored under this key and means the same as `value`."""
        texts = (decode_text(_encoded(each or "")) for each in (self._value, value))
        return [self._value] if len(set(map(clean, texts))) == 1 else []

    def rewritten(self, changes: Sequence[Change]) -> bytes | None:
        """Returns the file's new content, or None if it is to be removed."""
        return None if changes[-1].after is None else _encoded(changes[-1].after)


class MarksFile:
    def __init__(self, raw: bytes | None) -> None:
        self._marks = marks.parse(raw or b"")

    def matching(self, key: str, value: str | None) -> list[str | None]:
        field, name = key.split("/", 1)
        return [value] if vars(self._marks)[field].get(name) == value else []

    def rewritten(self, changes: Sequence[Change]) -> bytes | None:
        for change in changes:
            field, name = change.key.split("/", 1)
            entries = vars(self._marks)[field]
            entries.pop(name, None)
            entries |= {} if change.after is None else {name: change.after}
        return marks.to_text(self._marks).encode() or None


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
        new: dict[metadata.Row, str] = {}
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

    def _matching(self, key: str, value: str | None) -> list[metadata.Row]:
        return [row for row in self._named[key] if clean(row.caption) == clean(value or "")]

    def _read(self, raw: bytes) -> list[metadata.Row]:
        if self._file.name.lower() in metadata.NAMES:
            return metadata.parse_rows(decode_text(raw), self._file.suffix)
        lists = (each for each in self._file.parent.iterdir() if each.name.lower() == "videos.txt")
        names = read_text(next(lists, self._file.with_name("videos.txt")), metadata.MAX_BYTES)
        return metadata.parse_lists(names, decode_text(raw), self._file.name)


def opened(change: Change, raw: bytes | None) -> Sidecar | MarksFile | Table:
    """Returns the file of a change, given its content. Raises ValueError with the cause."""
    if change.file.name.lower() == marks.NAME:
        return MarksFile(raw)
    if change.key:
        return Table(change.file, raw)
    return Sidecar(raw)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
