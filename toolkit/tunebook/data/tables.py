"""Reading a file of examples, as JSON Lines or as a table, with the number of each one's line."""

import csv
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunebook.errors import TunebookError, counted, listed, warn
from tunebook.text import parse_json, read_text

MAX_BYTES = 1 << 30
TABLES, JSON = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
_DELIMITERS = ",;\t|"


class Entry(NamedTuple):
    place: str  # such as "line 12"
    fields: Mapping[str, Any]
    fault: str = ""  # why it has none


Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]


def entries(source: Source) -> tuple[str, list[Entry]]:
    """Returns what a message calls a file or a list of dicts, and its entries."""
    if not isinstance(source, str | os.PathLike):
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
            return str(path), list(_table_rows(text))
        if text.lstrip().startswith("[") and path.suffix.lower() == ".json":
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
            cause = str(error).replace(": line 1 column", " at column").partition(" (char")[0]
            yield Entry(f"line {number}", {}, f"is not one whole JSON object ({cause})")


def _table_rows(text: str) -> Iterator[Entry]:
    lines = [f"{line}\n" for line in text.split("\n")]
    start = next((at for at, line in enumerate(lines) if _has_cells(line)), 0)
    delimiter = max(_DELIMITERS, key=lines[start].count)
    # A file with tabs often has no quoting, and there a quote at the start of a cell is the text's.
    is_plain = delimiter == "\t" and not _is_well_quoted(lines[start:])
    quoting: Any = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    reader = csv.reader(
        lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting
    )
    header: list[str] = []
    while True:
        place = f"line {start + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            yield Entry(place, {}, f"cannot be read ({error}); look for a stray quote")
            continue
        if not header:
            header = cells
            if twice := [name for name in cells if name and cells.count(name) > 1]:
                raise ValueError(f'has two columns called "{twice[0]}"; rename one')
        elif any(cells[len(header) :]):
            yield Entry(
                place, {}, f"has more cells than the header; quote a text with {delimiter!r}"
            )
        elif any(cells) and cells != header:
            cells += [""] * (len(header) - len(cells))
            yield Entry(place, {k: v for k, v in zip(header, cells, strict=False) if k})


def _has_cells(line: str) -> bool:
    """Excel may put `sep=;` above the header."""
    return bool(line.strip(f"{_DELIMITERS} \n")) and not line.startswith("sep=")


def _is_well_quoted(lines: list[str]) -> bool:
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error:
        return False
    return True
