"""Pairing pictures, clips and songs with captions, from sidecar files, tables and lists."""

import csv
import io
import json
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from tunebook.data.folders import Problem, portable
from tunebook.errors import TunebookError
from tunebook.text import parse_json, read_text
from tunebook.values import MAX_CAPTION_BYTES

TABLE_NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
MAX_TABLE_BYTES = 64 << 20
_FILE_COLUMNS: tuple[str, ...] = ("file_name", "file", "image", "image_path", "file_path", "path")
_FILE_COLUMNS += ("video", "video_path", "media_path", "midi", "midi_path")
_CAPTION_COLUMNS = ("text", "caption", "prompt", "description")
_NEEDS = 'a file column ("file_name") and a caption column ("text" or "caption")'
_HEADER_WITHIN = 20  # lines; spreadsheets put titles and notes above the header
# A spreadsheet runs such a cell as a formula, unless an apostrophe comes first. Captions that have
# apostrophes there already get one more, so that every caption is read back as it was typed.
_FORMULA = re.compile(r"'*[=+\-@]")


class NoCaptionsError(ValueError):
    """The table holds something other than captions, such as class labels."""


@dataclass(frozen=True)
class Row:
    """One file's caption in a table, or else the `fault` that keeps its line from being read."""

    line: int
    file: str = ""
    caption: str = ""
    fault: str = ""
    # Where the caption is written, and what to write there for another.
    lines: slice = field(default_factory=lambda: slice(0), compare=False)
    with_caption: Callable[[str], str] = field(default=str, compare=False)


def read_rows(path: Path, doubt: Callable[[Path, str], object]) -> list[Row]:
    """Returns a table's rows, each bad one with its `fault`. Raises ValueError if unreadable."""
    return parse_rows(read_text(path, MAX_TABLE_BYTES, partial(doubt, path)), path.suffix)


def parse_rows(text: str, suffix: str) -> list[Row]:
    """Returns the rows of a CSV, TSV or JSONL table. Raises ValueError with the cause."""
    if not text.strip():
        raise ValueError("is empty; fill or remove it")
    return list(_json_rows(text) if suffix.lower() == ".jsonl" else _table_rows(text))


def read_lists(files: Path, captions: Path, doubt: Callable[[Path, str], object]) -> list[Row]:
    """Returns rows that pair the lines of two files. Raises ValueError with the cause."""
    texts = []
    for path in (files, captions):
        try:
            texts.append(read_text(path, MAX_TABLE_BYTES, partial(doubt, path)))
        except ValueError as error:
            raise ValueError(f"{path.name} {error}" if path != files else str(error)) from None
    return parse_lists(texts[0], texts[1], captions.name)


def parse_lists(files: str, captions: str, captions_name: str) -> list[Row]:
    """Pairs the lines of a videos.txt and of its prompts. Raises ValueError with the cause."""
    lines = [list(enumerate(map(str.strip, t.rstrip().split("\n")))) for t in (files, captions)]
    if len(lines[0]) != len(lines[1]) or not all(line for _, line in lines[0]):
        # Blank lines may only space things out. Where both lists line up, one means no caption.
        spaced = [[(at, line) for at, line in column if line] for column in lines]
        lines = spaced if len(spaced[0]) == len(spaced[1]) else lines
    pairs = [(name, at, text) for (_, name), (at, text) in zip(*lines, strict=False)]
    if len(lines[0]) != len(lines[1]) or any(text and not name for name, _, text in pairs):
        counts = [sum(bool(line) for _, line in column) for column in lines]
        raise ValueError(
            f"names {counts[0]:,} files and {captions_name} has {counts[1]:,} captions, so they "
            "cannot be paired; give each file one line in both"
        )
    return [
        Row(number, name.strip('"'), text, lines=slice(at, at + 1), with_caption=_list_line)
        for number, (name, at, text) in enumerate(pairs, 1)
        if name
    ]


def _list_line(caption: str) -> str:
    if "\n" in caption or not caption:
        raise ValueError("has one line for each file, so a caption there must be just one line")
    return caption


def _columns(names: Iterable[str]) -> tuple[str, str] | None:
    """Returns the names of the file column and the caption column, as the file spells them."""

    def plain(name: str) -> str:
        return re.sub(r"[\W_]", "", name).casefold()

    spelt = {plain(name): name for name in names}
    file, caption = (
        next((spelt[plain(name)] for name in wanted if plain(name) in spelt), None)
        for wanted in (_FILE_COLUMNS, _CAPTION_COLUMNS)
    )
    return (file, caption) if file and caption else None


def is_caption_header(names: Iterable[str]) -> bool:
    """Returns whether a table with these columns pairs files with captions."""
    return _columns(names) is not None


def _json_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            row = parse_json(line)
        except ValueError as error:
            cause = getattr(error, "msg", error)
            yield Row(number, fault=f"is not JSON ({cause}); write one object on each line")
            continue
        columns = _columns(row) if isinstance(row, dict) else None
        if columns is None:
            yield Row(number, fault=f"needs {_NEEDS}")
            continue
        file, caption = (row[column] for column in columns)
        if isinstance(caption, list) and all(isinstance(variant, str) for variant in caption):
            caption = "\n".join(" ".join(variant.splitlines()) for variant in caption)
        if isinstance(file, str) and (caption is None or type(caption) in (str, int, float)):
            text, rewrite = "" if caption is None else str(caption), partial(_json_line, line)
            yield Row(number, file.strip(), text, "", slice(number - 1, number), rewrite)
        else:
            yield Row(number, fault="the file name and the caption should each be text")


def _json_line(line: str, caption: str) -> str:
    row = json.loads(line)
    _, column = _columns(row) or ("", "")
    row[column] = caption.split("\n") if isinstance(row[column], list) else caption
    return json.dumps(row, ensure_ascii=False)


def _table_rows(text: str) -> Iterator[Row]:
    lines = io.StringIO(text).readlines()
    start, delimiter, header, columns = _find_header(lines)
    file_at, caption_at = (header.index(column) for column in columns)
    width = max(index for index, name in enumerate(header) if name.strip()) + 1
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    while True:
        number = start + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            yield Row(number, fault=f"cannot be read ({error}); look for an unclosed quote")
            return
        if cells is None:
            return
        written = "".join(lines[number - 1 : start + reader.line_num])
        if not "".join(cells).strip() or cells == header:
            continue
        if not _well_quoted(written, delimiter):
            if "\n" in written.rstrip("\n") or written.count('"') % 2:
                yield Row(number, fault="a quote opens and does not close; close or double it")
                continue
            # As in `"Rex" the dog`: these quotes are the user's words, which csv would drop.
            cells = [
                re.sub(r'^"([^"]*)"$', r"\1", cell.strip()) for cell in written.split(delimiter)
            ]
        if "".join(cells[width:]).strip():
            fault = f"has more cells than the header; quote a caption that holds {delimiter!r}"
            yield Row(number, fault=fault)
        else:
            cells += [""] * (width - len(cells))
            span = slice(number - 1, start + reader.line_num)
            rewrite = partial(_table_line, cells, caption_at, delimiter)
            caption = cells[caption_at]
            if _FORMULA.match(caption):
                caption = caption.removeprefix("'")
            yield Row(number, cells[file_at].strip(), caption, "", span, rewrite)


def _table_line(cells: list[str], at: int, delimiter: str, caption: str) -> str:
    if _FORMULA.match(caption):
        caption = f"'{caption}"
    line = io.StringIO()
    csv.writer(line, delimiter=delimiter).writerow([*cells[:at], caption, *cells[at + 1 :]])
    return line.getvalue().removesuffix("\r\n")


def _well_quoted(row: str, delimiter: str) -> bool:
    row = re.sub(f'" +(?={re.escape(delimiter)})', '"', row)  # padding after a cell is harmless
    try:
        list(csv.reader([row.rstrip()], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _find_header(lines: list[str]) -> tuple[int, str, list[str], tuple[str, str]]:
    """Returns the header's line number, delimiter, cells, and file and caption columns."""
    for number, line in enumerate(lines[:_HEADER_WITHIN], 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:65_536]], delimiter=delimiter, skipinitialspace=True))
            if columns := _columns(header):
                return number, delimiter, header, columns
    raise NoCaptionsError(f"needs a header with {_NEEDS}; it starts with {lines[0].strip():.80}")


_MOST_STRAYS = 20  # of a table's rows that name no file, as in one for a larger dataset
SIDECARS = (".txt", ".caption")
_NOTES = ("readme", "license", "licence", "credits", "copying", "notice", "attribution")
_NEAR_MISS = re.compile(r"(metadata|captions?)\.(csv|tsv|jsonl?|xlsx|parquet)")


class Home(NamedTuple):
    """A place where a picture's caption is written."""

    file: Path
    key: str  # the picture's name in that row, or nothing for a sidecar
    caption: str


_Found = tuple[str, Home, str]  # a picture, its caption, and that place in words


def clean(text: str) -> str:
    """Returns a caption as it is compared and trained: stripped, and with \\n line ends."""
    return text.replace("\r\n", "\n").encode(errors="replace").decode().strip()


class Finder:
    """Finds pictures by name, with or without the suffix. The exact letter case wins."""

    def __init__(self, pictures: Collection[str], noun: str = "picture") -> None:
        self.noun = noun  # what a message calls one
        self._exact: dict[str, list[str]] = defaultdict(list)
        self._folded: dict[str, list[str]] = defaultdict(list)
        for picture in pictures:
            for name in (picture, posixpath.splitext(picture)[0]):
                self._exact[name].append(picture)
                self._folded[name.casefold()].append(picture)

    def __call__(self, name: str) -> list[str]:
        found = self._exact.get(name) or self._folded.get(name.casefold(), [])
        return [name] if name in found else found


def read_captions(
    files: Mapping[str, Path],
    pictures: Collection[str],
    with_lists: bool,
    noun: str,
    excluded: Collection[str] = (),
) -> tuple[dict[str, str], dict[str, list[Home]], list[Problem]]:
    """Returns the caption of each picture that has one, where they are, and any problems."""
    find, lists = Finder(pictures, noun), _lists(files) if with_lists else {}
    paired = {*lists, *lists.values()}
    sidecars = [name for name in files if name.lower().endswith(SIDECARS) and name not in paired]
    tables = [name for name in files if posixpath.basename(name).lower() in TABLE_NAMES]
    found = [entry for name in sidecars for entry in _sidecar(name, files[name], find)]
    found += [entry for name in tables for entry in _table(name, files[name], find)]
    for name, texts in lists.items():
        found += _table(name, files[name], find, files[texts])

    def is_unused(sidecar: str) -> bool:
        owners = find(posixpath.splitext(sidecar)[0]) if sidecar.lower().endswith(SIDECARS) else []
        return bool(owners) and all(owner in excluded for owner in owners)

    problems = [
        entry for entry in found if isinstance(entry, Problem) and not is_unused(entry.path)
    ]
    cause = "is not read; put captions in metadata.csv or metadata.jsonl"
    problems += [
        Problem(name, cause, False, is_left_out=True)
        for name in files
        if name not in tables and _NEAR_MISS.fullmatch(posixpath.basename(name).lower())
    ]
    captions: dict[str, str] = {}
    sources: dict[str, str] = {}
    homes = defaultdict(list)
    for picture, home, source in (entry for entry in found if not isinstance(entry, Problem)):
        homes[picture].append(home)
        if not (caption := home.caption):
            continue
        first = sources.setdefault(picture, source)
        if captions.setdefault(picture, caption) != caption:
            message = f"has different captions in {first} and {source}; the first is used"
            problems.append(Problem(picture, message, blocks_training=False))
    return captions, dict(homes), problems


def unread(files: Collection[str], pictures: Collection[str]) -> list[str]:
    """Returns the files that seem meant as captions, in a folder where no picture got one: tables,
    and sidecars that have a picture's name in another folder."""
    places = {posixpath.splitext(picture)[0].lower() for picture in pictures}
    names = set(map(posixpath.basename, places))

    def is_meant(path: str) -> bool:
        place, suffix = posixpath.splitext(path)
        is_astray = posixpath.basename(place) in names and place not in places
        return bool(_NEAR_MISS.fullmatch(posixpath.basename(path))) or (
            suffix in SIDECARS and is_astray
        )

    return [name for name in files if is_meant(name.lower())]


def refuse_hiding(folder: Path, pictures: Collection[str]) -> None:
    """Raises if a table outside a folder has a caption for any of these in it. A sidecar would
    take the place of that caption, which its writer has not seen."""
    folder = Path(os.path.abspath(folder))
    for parent in folder.parents if pictures else ():
        within = portable(folder.relative_to(parent).as_posix())
        find = Finder([f"{within}/{picture}" for picture in pictures])
        for table, texts in _tables_in(parent):
            found = _table(table.name, table, find, texts)
            if any(not isinstance(entry, Problem) and entry[1].caption for entry in found):
                raise TunebookError(
                    f"{texts or table}: has captions for files in {folder.name}, which sidecars "
                    f"would hide; work on {parent} instead"
                )


def _tables_in(folder: Path) -> list[tuple[Path, Path | None]]:
    """Returns each metadata file in a folder, and any videos.txt with its prompts."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    tables = dict.fromkeys(name for name in names if name.lower() in TABLE_NAMES) | _lists(names)
    return [
        (folder / name, folder / texts if texts else None)
        for name, texts in tables.items()
        if os.path.isfile(folder / name)
    ]


def _lists(files: Collection[str]) -> dict[str, str]:
    """Returns each videos.txt with the prompts.txt or prompt.txt beside it."""
    spelt = {name.lower(): name for name in files}
    return {
        name: spelt[beside]
        for lower, name in spelt.items()
        if posixpath.basename(lower) == "videos.txt"
        for texts in ("prompt.txt", "prompts.txt")
        if (beside := posixpath.join(posixpath.dirname(lower), texts)) in spelt
    }


def _sidecar(name: str, file: Path, find: Finder) -> Iterator[_Found | Problem]:
    pictures = find(posixpath.splitext(name)[0])
    if not pictures:
        if PurePosixPath(name).stem.lower() not in _NOTES:
            cause = f"is a caption with no {find.noun} of that name"
            yield Problem(name, cause, False, is_left_out=True)
        return
    doubts: list[str] = []
    try:
        text = read_text(file, MAX_CAPTION_BYTES, doubts.append)
    except ValueError as error:
        yield Problem(name, str(error))
        return
    yield from (Problem(name, doubt, blocks_training=False) for doubt in doubts)
    yield from ((picture, Home(file, "", clean(text)), name) for picture in pictures)


def _table(
    name: str, file: Path, find: Finder, texts: Path | None = None
) -> Iterator[_Found | Problem]:
    doubts: dict[Path, str] = {}
    doubt, strays = doubts.__setitem__, 0
    try:
        rows = read_lists(file, texts, doubt) if texts else read_rows(file, doubt)
    except ValueError as error:
        yield Problem(name, str(error), not isinstance(error, NoCaptionsError), is_left_out=True)
        return
    for path, message in doubts.items():
        yield Problem(posixpath.join(posixpath.dirname(name), portable(path.name)), message, False)
    for row in rows:
        written = portable(row.file.encode(errors="replace").decode()).replace("\\", "/")
        written = written.removeprefix(f"{portable(file.parent.absolute().as_posix())}/")
        pictures = find(posixpath.normpath(posixpath.join(posixpath.dirname(name), written)))
        if row.fault:
            yield Problem(name, f"line {row.line}: {row.fault}")
        elif len(row.caption.encode(errors="replace")) > MAX_CAPTION_BYTES:
            limit = f"{MAX_CAPTION_BYTES >> 10} KiB"
            yield Problem(name, f"line {row.line}: the caption is longer than the limit of {limit}")
        elif not pictures:
            message = f"line {row.line}: is a caption with no {find.noun} named {written!r:.200}"
            strays += 1
            if strays <= _MOST_STRAYS:
                yield Problem(name, message, blocks_training=False)
        else:
            home = Home(texts or file, row.file, clean(row.caption))
            yield from ((picture, home, f"{name} line {row.line}") for picture in pictures)
    if strays > _MOST_STRAYS:
        message = f"has {strays - _MOST_STRAYS:,} more captions with no {find.noun}"
        yield Problem(name, message, blocks_training=False)
