"""Reading a file of examples, as JSON Lines or as a table, with the number of each one's line."""

import csv
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunebook.errors import TunebookError, counted, listed, warn
from tunebook.text import parse_json, read_text

MAX_BYTES = 1 << 30
TABLES = (".csv", ".tsv")
_DELIMITERS = ",;\t|"


class Entry(NamedTuple):
    place: str  # such as "line 12"
    fields: Mapping[str, Any]
    fault: str = ""  # why it has none


Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def entries(source: Source) -> tuple[str, list[Entry]]:
    """Returns what a message calls a file or a list of dicts, and its entries."""
    if not isinstance(source, str | os.PathLike):
        # A dataset of Hugging Face's holds its classes as numbers, and their names apart.
        kinds = getattr(source, "features", None) or {}
        named = {key: kind.names for key, kind in kinds.items() if hasattr(kind, "int2str")}
        if named:
            source = [
                {**row, **{k: names[row[k]] if row[k] >= 0 else None for k, names in named.items()}}
                for row in source
            ]
        rows = (
            source.to_dict("records")
            if hasattr(source, "to_dict") and hasattr(source, "iloc")
            else source
        )
        return "the examples", list(_numbered(rows))
    path = Path(os.path.expanduser(source))
    try:
        text = read_text(path, MAX_BYTES, lambda doubt: warn(f"{path}: {doubt}"))
        if path.suffix.lower() in TABLES:
            return str(path), _table_entries(text)
        if re.match(r"\s*\[\s*\{", text) and not re.match(r"\s*\[.*\]\s*\n\s*\[", text):  # one list
            return str(path), list(_numbered(parse_json(text)))
    except ValueError as error:
        raise TunebookError(f"{path}: {error}") from error
    return str(path), list(_json_lines(text))


def refuse_faults(name: str, faults: list[str], has_examples: bool) -> None:
    """Raises with every fault at once, or if there is nothing to train on."""
    if faults:
        raise TunebookError(listed(f"{name}: has {counted(len(faults), 'fault')}", faults))
    if not has_examples:
        raise TunebookError(f"{name}: has no examples")


def refuse_broken_text(text: str) -> None:
    """Raises ValueError for half a character, which JSON can spell and no tokenizer reads."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"has half a character, {text[error.start]!a}; remove it") from None


def _entry(place: str, value: Any) -> Entry:
    if isinstance(value, Mapping):
        return Entry(place, value)
    return Entry(place, {}, f"is a {type(value).__name__}, and should be an object in braces")


def _numbered(values: Iterable[Any]) -> Iterator[Entry]:
    return (_entry(f"item {number}", value) for number, value in enumerate(values, 1))


def _json_lines(text: str) -> Iterator[Entry]:
    # Not `splitlines`, which also splits at characters that a JSON string may hold.
    for number, line in enumerate(text.split("\n"), 1):
        try:
            # Files that were joined have a byte order mark where each began.
            if line := line.removeprefix("\ufeff").strip():
                yield _entry(f"line {number}", parse_json(line))
        except ValueError as error:
            cause = re.sub(r"(?: at)?: line 1 column (\d+).*", r" at column \1", str(error))
            yield Entry(f"line {number}", {}, f"is not one whole JSON object ({cause})")


def _table_entries(text: str) -> list[Entry]:
    lines = [f"{line}\n" for line in text.split("\n")]
    start = next((at for at, line in enumerate(lines) if _has_cells(line)), 0)
    delimiter = max(_DELIMITERS, key=lines[start].count)
    rows = list(_rows(lines, start, delimiter))
    header = rows[0].cells if rows else []
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f'has two columns called "{twice[0]}"; rename one')
    seen = {cell for row in rows[1:] if len(row.lines) == 1 for cell in enumerate(row.cells)}

    def is_like_a_row(line: str) -> bool:
        cells = [cell.strip() for cell in line.split(delimiter)]
        return len(cells) == len(header) and any(c[1] and c in seen for c in enumerate(cells))

    found = []
    for number, written, cells, fault in rows:
        if any(cells[len(header) :]):
            fault = f"has more cells than the header; quote a text with {delimiter!r}"
        elif len(written) > 1 and is_like_a_row(written[0]) and is_like_a_row(written[-1]):
            fault = f"a quote opens, and takes in the rows up to line {number + len(written) - 1}"
        if fault:
            found.append(Entry(f"line {number}", {}, fault))
        elif any(cells) and cells != header:
            pairs = itertools.zip_longest(header, cells, fillvalue="")
            found.append(Entry(f"line {number}", {name: cell for name, cell in pairs if name}))
    return found


class _Row(NamedTuple):
    number: int  # of its first line
    lines: list[str]
    cells: list[str]
    fault: str


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[_Row]:
    # A file with tabs often has no quoting, and there a quote at the start of a cell is the text's.
    is_plain = delimiter == "\t" and not _is_well_quoted(lines[start:])
    quoting: Any = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    reader = csv.reader(
        lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
    )
    while (first := start + reader.line_num) < len(lines):
        try:
            cells, fault = [cell.strip() for cell in next(reader)], ""
        except csv.Error as error:
            cells, fault = [], f"cannot be read ({error}); look for a stray quote"
        yield _Row(first + 1, lines[first : start + reader.line_num], cells, fault)


def _has_cells(line: str) -> bool:
    """Excel may put `sep=;` above the header."""
    return bool(line.strip(f"{_DELIMITERS} \n")) and not line.startswith("sep=")


def _is_well_quoted(lines: list[str]) -> bool:
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return False
    return True
