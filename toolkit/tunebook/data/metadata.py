"""Rows of file name and caption, from a metadata.csv, a metadata.jsonl or a pair of lists."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tunebook.core.text import parse_json, read_text

NAMES = ("metadata.csv", "metadata.tsv", "metadata.jsonl")
MAX_BYTES = 64 << 20
_FILE_COLUMNS: tuple[str, ...] = ("file_name", "file", "image", "image_path", "file_path", "path")
_FILE_COLUMNS += ("video", "video_path", "media_path", "midi", "midi_path")
_CAPTION_COLUMNS = ("text", "caption", "prompt", "description")
_NEEDS = 'a file column ("file_name") and a caption column ("text" or "caption")'
_HEADER_WITHIN = 20  # lines; spreadsheets put titles and notes above the header


class NoCaptionsError(ValueError):
    """A table of something else, such as class labels."""


@dataclass(frozen=True)
class Row:
    line: int
    file: str = ""
    caption: str = ""
    fault: str = ""


def read_rows(path: Path, doubt: Callable[[Path, str], object]) -> list[Row]:
    """A bad row comes back with its `fault`. A file that cannot be read at all is a ValueError."""
    text = read_text(path, MAX_BYTES, partial(doubt, path))
    if not text.strip():
        raise ValueError("is empty; fill or remove it")
    return list(_json_rows(text) if path.suffix.lower() == ".jsonl" else _table_rows(text))


def read_lists(files: Path, captions: Path, doubt: Callable[[Path, str], object]) -> list[Row]:
    """Two files whose lines go together. Raises ValueError with the cause."""
    lines = []
    for path in (files, captions):
        try:
            text = read_text(path, MAX_BYTES, partial(doubt, path))
            lines.append([line.strip() for line in text.rstrip().split("\n")])
        except ValueError as error:
            raise ValueError(f"{path.name} {error}" if path != files else str(error)) from None
    if len(lines[0]) != len(lines[1]) or not all(lines[0]):
        # Blank lines may only space things out. Where both lists line up, one means no caption.
        spaced = [[line for line in each if line] for each in lines]
        lines = spaced if len(spaced[0]) == len(spaced[1]) else lines
    names, texts = lines
    if len(names) != len(texts) or any(t and not n for n, t in zip(names, texts, strict=True)):
        counts = [sum(map(bool, each)) for each in lines]
        raise ValueError(
            f"names {counts[0]:,} files and {captions.name} has {counts[1]:,} captions, so they "
            "cannot be paired; give each file one line in both"
        )
    pairs = enumerate(zip(names, texts, strict=True), 1)
    return [Row(number, name.strip('"'), text) for number, (name, text) in pairs if name]


def _columns(names: Iterable[str]) -> tuple[str, str] | None:
    """The names of the file column and the caption column, as the file spells them."""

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
            yield Row(number, file.strip(), "" if caption is None else str(caption))
        else:
            yield Row(number, fault="the file name and the caption should each be text")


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
            yield Row(number, cells[file_at].strip(), cells[caption_at])


def _well_quoted(row: str, delimiter: str) -> bool:
    row = re.sub(f'" +(?={re.escape(delimiter)})', '"', row)  # padding after a cell is harmless
    try:
        list(csv.reader([row.rstrip()], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    return True


def _find_header(lines: list[str]) -> tuple[int, str, list[str], tuple[str, str]]:
    """The header's line number, the delimiter, the header, and the two columns that matter."""
    for number, line in enumerate(lines[:_HEADER_WITHIN], 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line[:65_536]], delimiter=delimiter, skipinitialspace=True))
            if columns := _columns(header):
                return number, delimiter, header, columns
    raise NoCaptionsError(f"needs a header with {_NEEDS}; it starts with {lines[0].strip():.80}")
