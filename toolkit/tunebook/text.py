"""Reading text that any editor on any system may have saved."""

import errno
import json
import math
import re
import stat
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import charset_normalizer

# Left to choose among all code pages, the library misreads short Western captions.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_NOT_ASCII = re.compile(r"[^\0-\x7f]")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1f]")
# tomllib takes time and memory by the square of a dotted key's length, and 1 kB for each table.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")
_MOST_TABLES = 100_000
# What fills an empty file in each folder that stands for a remote run.
downloaders: dict[Path, Callable[[Path], None]] = {}


def downloaded(path: Path) -> Path:
    """Returns the path of a file that is about to be read. A remote run's is fetched first."""
    download = downloaders.get(path.parent.parent) if downloaders else None
    if download and path.exists() and not path.stat().st_size:
        download(path)
    return path


def ordinary(path: Path) -> Path:
    """Returns the path if it is a file, or raises OSError. Opening a pipe would wait for ever."""
    if not stat.S_ISREG(downloaded(path).stat().st_mode):
        raise OSError(errno.EINVAL, "it is a folder, a pipe or a device", str(path))
    return path


def read_file(path: Path, limit: int) -> bytes:
    """Returns an ordinary file of at most `limit` bytes. Raises ValueError with the cause."""
    try:
        if not stat.S_ISREG(downloaded(path).stat().st_mode):  # a pipe would wait for ever
            raise ValueError("is a folder, a pipe or a device; put an ordinary file in its place")
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror})") from error
    if len(raw) > limit:
        raise ValueError(f"is larger than the limit of {limit // 1024:,} KiB")
    return raw


def read_text(path: Path, limit: int, doubt: Callable[[str], object] = lambda _: None) -> str:
    """Returns a file as `decode_text` reads it. Raises ValueError with the cause."""
    return decode_text(read_file(path, limit), doubt)


def decode_text(raw: bytes, doubt: Callable[[str], object] = lambda _: None) -> str:
    """Returns the text that was typed, with \\n line ends. Raises ValueError with the cause.

    A short text's code page cannot be told. So if a file is not Unicode, `doubt` gets a message
    that shows what was read.
    """
    # The library's own ranking, `best()`, takes short UTF-8 such as "× :-)" for Windows-1252.
    readings = charset_normalizer.from_bytes(
        raw, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    best = min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding), default=None)
    if best is None:
        raise ValueError("is in an unknown text encoding; save it as UTF-8")
    text = str(best)
    if text.startswith("{\\rtf") or _CONTROL.search(text):
        raise ValueError("is not plain text; save it as plain text in UTF-8")
    if best.encoding == "cp1252" and (first := _NOT_ASCII.search(text)):
        start = max(text.rfind("\n", 0, first.start()) + 1, first.start() - 80)
        shown = text[start : first.end() + 80].partition("\n")[0].strip()
        doubt(
            f'is not Unicode, and was read as Windows-1252: "{shown}". If that is not what was '
            "typed, save it as UTF-8"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str) -> dict[str, Any]:
    """Parses TOML as tomllib does, but raises ValueError if that would take long."""
    if _DEEP_KEY.search(text):
        raise ValueError("is nested too deeply: a key has more than 32 dotted parts")
    if sum(map(text.count, ".[{")) > _MOST_TABLES:
        raise ValueError(f"has more than the limit of {_MOST_TABLES:,} dots and brackets")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("is nested too deeply") from None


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
