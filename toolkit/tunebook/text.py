"""Reading text that any editor on any system may have saved."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import charset_normalizer

# Left to choose among all code pages, the library misreads short Western captions.
_NARROW = ["utf_8", "utf_16", "utf_32", "cp1252"]
_WIDE = ["utf_16", "utf_32", "utf_16_le", "utf_16_be"]
_NOT_ASCII = re.compile(r".{0,80}[^\0-\x7f].{0,80}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_text(path: Path, limit: int, doubt: Callable[[str], object] = lambda _: None) -> str:
    """Returns a file as `decode_text` reads it. Raises ValueError with the cause."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from error
    if len(raw) > limit:
        raise ValueError(f"is larger than the limit of {limit // 1024:,} KiB")
    return decode_text(raw, doubt)


def decode_text(raw: bytes, doubt: Callable[[str], object] = lambda _: None) -> str:
    """Returns the text that was typed, with \\n line ends. Raises ValueError with the cause.

    A short text's code page cannot be told. So a line that is not Unicode is read as Windows-1252,
    and `doubt` gets a message that shows what was read.
    """
    parts = [_decode(raw)]
    if parts[0] is None or parts[0].encoding == "cp1252":  # rows may be from several editors
        parts = list(map(_decode, raw.splitlines(keepends=True)))
    read = [part for part in parts if part is not None]
    if len(read) < len(parts):
        raise ValueError("is in an unknown text encoding; save it as UTF-8")
    # A byte-order mark may also stand mid-file, where two files were joined; ^Z ends DOS files.
    text = "".join(map(str, read)).replace("\ufeff", "").rstrip("\x1a\x00")
    if text.startswith("{\\rtf") or _CONTROL.search(text):
        raise ValueError("is not plain text; save it as plain text in UTF-8")
    guessed = "".join(str(part) for part in read if part.encoding == "cp1252")
    if shown := _NOT_ASCII.search(guessed):
        doubt(
            f'is not Unicode, and was read as Windows-1252: "{shown[0].strip()}". If that is not '
            "what was typed, save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> charset_normalizer.CharsetMatch | None:
    encodings = _WIDE if 4 * raw.rstrip(b"\0").count(0) >= len(raw) else _NARROW
    readings = charset_normalizer.from_bytes(
        raw, threshold=1e9, cp_isolation=encodings, preemptive_behaviour=False
    )
    # A wrong reading makes rarer characters of the same bytes, and so is longer in UTF-8.
    return min(readings, key=lambda each: (not each.bom, len(str(each).encode())), default=None)


def parse_json(text: str) -> Any:
    """Parses JSON as json.loads does, but raises ValueError if a key is given two values."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found and found[key] != value:
                raise ValueError(f'"{key}" is given twice')
            found[key] = value
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except RecursionError:
        raise ValueError("is nested too deeply") from None
