"""Rows of file name and caption, from a metadata.csv, a metadata.jsonl or a pair of lists."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from tunebook.text import parse_json, read_text

NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
MAX_BYTES = 64 << 20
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
    line: int
    file: str = ""
    caption: str = ""
    fault: str = ""
    # Where the caption is written, and what to write there for another.
    lines: slice = field(default_factory=lambda: slice(0), compare=False)
    with_caption: Callable[[str], str] = field(default=str, compare=False)


def read_rows(path: Path, doubt: Callable[[Path, str], object]) -> list[Row]:
    """Returns a table's rows, each bad one with its `fault`. Raises ValueError if unreadable."""
    return parse_rows(read_text(path, MAX_BYTES, partial(doubt, path)), path.suffix)


def parse_rows(text: str, suffix: str) -> list[Row]:
    if not text.strip():
        raise ValueError("is empty; fill or remove it")
    return list(_json_rows(text) if suffix.lower() == ".jsonl" else _table_rows(text))


def read_lists(files: Path, captions: Path, doubt: Callable[[Path, str], object]) -> list[Row]:
    """Returns rows that pair the lines of two files. Raises ValueError with the cause."""
    texts = []
    for path in (files, captions):
        try:
            texts.append(read_text(path, MAX_BYTES, partial(doubt, path)))
        except ValueError as error:
            raise ValueError(f"{path.name} {error}" if path != files else str(error)) from None
    return parse_lists(texts[0], texts[1], captions.name)


def parse_lists(files: str, captions: str, captions_name: str) -> list[Row]:
    lines = [list(enumerate(map(str.strip, t.rstrip().split("\n")))) for t in (files, captions)]
    if len(lines[0]) != len(lines[1]) or not all(line for _, line in lines[0]):
        # Blank lines may only space things out. Where both lists line up, one means no caption.
        spaced = [[(at, line) for at, line in each if line] for each in lines]
        lines = spaced if len(spaced[0]) == len(spaced[1]) else lines
    pairs = [(name, at, text) for (_, name), (at, text) in zip(*lines, strict=False)]
    if len(lines[0]) != len(lines[1]) or any(text and not name for name, _, text in pairs):
        counts = [sum(bool(line) for _, line in each) for each in lines]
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
            own = slice(number - 1, start + reader.line_num)
            rewrite = partial(_table_line, cells, caption_at, delimiter)
            caption = cells[caption_at]
            if _FORMULA.match(caption):
                caption = caption.removeprefix("'")
            yield Row(number, cells[file_at].strip(), caption, "", own, rewrite)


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
