"""Reading text that any editor on any system may have saved."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Western text has its accents one or two at a time. Longer runs are another script's code page,
# which cannot be told from its neighbours.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_text(path: Path, limit: int) -> str:
    """The text that was typed, with \\n line ends. Raises ValueError with the cause."""
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from error
    if len(raw) > limit:
        raise ValueError(f"is larger than the limit of {limit // 1024:,} KiB")
    try:
        text = _decode(raw)
    except UnicodeError as error:
        raise ValueError("is in an unknown text encoding; save it as UTF-8") from error
    # A byte-order mark may also stand mid-file, where two files were joined; ^Z ends DOS files.
    text = text.replace("\ufeff", "").rstrip("\x1a\x00")
    if text.startswith("{\\rtf") or _CONTROL.search(text):
        raise ValueError("is not plain text; save it as plain text in UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _decode(raw: bytes) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    if 0 in raw.rstrip(b"\x00") or raw[1:] == b"\x00":
        little = raw[1::2].count(0) >= raw[::2].count(0)
        if max(raw[1::2].count(0), raw[::2].count(0)) * 4 >= len(raw):
            return raw.decode("utf-16-le" if little else "utf-16-be")
    return "".join(map(_decode_line, raw.splitlines(keepends=True)))


def _decode_line(raw: bytes) -> str:
    """Line by line, since rows added in another editor may be in another encoding."""
    try:
        return raw.decode("utf-8")
    except UnicodeDecodeError:
        if _OTHER_SCRIPT.search(raw):
            raise
        return raw.decode("cp1252")


def parse_json(text: str) -> Any:
    """Like json.loads, but a key given twice is a ValueError, not a value lost in silence."""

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
