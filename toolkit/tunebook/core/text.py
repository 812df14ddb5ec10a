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
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")


def read_text(path: Path, limit: int, doubt: Callable[[str], object] = lambda _: None) -> str:
    """Returns the text that was typed, with \\n line ends. Raises ValueError with the cause.

    A short text's code page cannot be told. So a file that is not Unicode is read as Windows-1252,
    and `doubt` gets a message that shows what was read.
    """
    try:
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from error
    if len(raw) > limit:
        raise ValueError(f"is larger than the limit of {limit // 1024:,} KiB")
    encodings = _WIDE if 0 in raw.rstrip(b"\0") else _NARROW
    readings = charset_normalizer.from_bytes(
        raw, threshold=1e9, cp_isolation=encodings, preemptive_behaviour=False
    )
    if not readings:
        raise ValueError("is in an unknown text encoding; save it as UTF-8")
    # A wrong reading makes rarer characters of the same bytes, and so is longer in UTF-8.
    best = min(readings, key=lambda each: (not each.bom, len(str(each).encode())))
    # A byte-order mark may also stand mid-file, where two files were joined; ^Z ends DOS files.
    text = str(best).replace("\ufeff", "").rstrip("\x1a\x00")
    if text.startswith("{\\rtf") or _CONTROL.search(text):
        raise ValueError("is not plain text; save it as plain text in UTF-8")
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if best.encoding == "cp1252" and (guessed := re.search(r"[^\n]{0,80}[^\0-\x7f].{0,80}", text)):
        doubt(
            f'is not Unicode, and was read as Windows-1252: "{guessed[0].strip()}". If that is not '
            "what was typed, save it as UTF-8"
        )
    return text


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
