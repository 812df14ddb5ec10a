"""Another trainer's settings on their way to ours, with what became of each key."""

import fnmatch
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

CARRIED, TRANSLATED, UNSUPPORTED, IDLE = "carried over", "translated", "unsupported", "no effect"
OFF = "turned off, empty, or not used with these settings"
UNKNOWN = UNSUPPORTED, "not known to the importer, and left out"
_ELSEWHERE = re.compile(r"[A-Za-z]:/|\w+://|.*\$\{")  # a Windows drive, an address, a variable


@dataclass
class Translation:
    """Its methods raise ValueError, with the key, for a value of the wrong type."""

    file: Path
    theirs: dict[str, Any]  # by dotted key
    # Returns the examples in one pass over "data" or "class_data", or None if it cannot be read.
    count_examples: Callable[["Translation", str], int | None]
    values: dict[str, Any] = field(default_factory=dict)  # Config's
    sources: dict[str, list[str]] = field(default_factory=dict)  # their keys behind each of ours
    fates: dict[str, tuple[str, str]] = field(default_factory=dict)  # a kind, and what it means
    twins: dict[str, str] = field(default_factory=dict)  # keys that share another's fate
    notes: list[str] = field(default_factory=list)
    to_fill: dict[str, str] = field(default_factory=dict)
    relative: set[Path] = field(default_factory=set)  # the paths that they gave as relative ones
    base: Path | None = None  # the folder in which the first of those was found

    def get(self, key: str, default: Any = None) -> Any:
        value = self.theirs.get(key)
        return default if value is None or value == "" else value

    def text(self, key: str, default: str = "") -> str:
        if isinstance(value := self.get(key, default), list | dict):
            raise ValueError(f"{key}: should be text")
        return str(value).strip()

    def number(self, key: str, default: float = 0) -> Any:
        """Returns an int if the number is whole. A GUI's "4" and YAML's 1e-4 arrive as text."""
        if (number := as_number(self.get(key, default))) is None:
            raise ValueError(f"{key}: should be a number")
        return number

    def count(self, key: str, default: int = 1) -> int:
        """Returns a whole number from 1 up; 0 stands for the default."""
        if not isinstance(number := self.number(key) or default, int) or number < 1:
            raise ValueError(f"{key}: should be a whole number above 0")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        word = str(self.get(key, default)).strip().lower()
        if word not in ("true", "false", "1", "0"):
            raise ValueError(f"{key}: should be true or false")
        return word in ("true", "1")

    def path(self, key: str, base: Path | None = None) -> Path | None:
        """Returns None for an empty path, or one that cannot be on this machine.

        Most trainers start a path from their working folder, which no config records. So it is
        sought from this one, then from the config's folder and the two above that.
        """
        text = os.path.expanduser(self.text(key).strip('"').replace("\\", "/"))
        if not text or _ELSEWHERE.match(text):
            return None
        if os.path.isabs(text):
            return Path(os.path.normpath(text))
        if base is None:
            bases = [self.base or Path.cwd(), Path.cwd(), *self.file.parents[:3]]
            found = next((each for each in bases if os.path.exists(each / text)), None)
            base, self.base = found or bases[0], self.base or found
        self.relative.add(path := Path(os.path.realpath(base / text)))
        return path

    def mark(self, kind: str, meaning: str, *keys: str) -> None:
        self.fates |= {key: (kind, meaning) for key in keys if key in self.theirs}

    def put(self, ours: str, value: Any, *keys: str, why: str = "") -> None:
        """Sets one of our keys from some of theirs. With a `why`, that is a translation; without
        any of the keys, the value is their default."""
        self.values[ours] = value
        self.sources[ours] = given = [key for key in keys if key in self.theirs]
        if given and value and not why and all(is_off(self.get(key)) for key in given):
            why = "the default there"
        shown = str(value).lower() if isinstance(value, bool) else value
        is_long = isinstance(value, dict | Path) or len(str(value)) > 50
        setting = ours if is_long else f"{ours} = {shown}"
        meaning = f"{setting}; {why}" if why else setting
        self.mark(TRANSLATED if why else CARRIED, meaning, *given)
        if keys and not given:
            self.notes.append(f"{keys[0]} is not set, so its default there gives {meaning}")

    def carry(self, ours: str, key: str, default: Any) -> None:
        """Copies a value of the same type as their default. Where that is off, so is ours."""
        read: Any = {bool: self.flag, str: self.text}.get(type(default), self.number)
        if (value := read(key, default)) or default:
            self.put(ours, value, key)
        else:
            self.mark(IDLE, OFF, key)

    def retract(self, ours: str, kind: str, meaning: str) -> None:
        """Takes back one of our keys, if it is set."""
        if self.values.pop(ours, None) is not None:
            self.mark(kind, meaning, *self.sources.pop(ours))
            self.notes = [note for note in self.notes if f" gives {ours} = " not in note]

    def sort_rest(self, table: Mapping[str, str], kind: str = UNSUPPORTED) -> None:
        """Gives a fate to the keys that have none, from a table of meanings and their keys.

        A key there is a pattern for the end of theirs. It has no effect if it is off, or, when it
        is written as `key=1|2`, at one of those values.
        """
        for meaning, words in table.items():
            rest = self.theirs.keys() - self.twins.keys()
            for pattern, _, idle in (word.partition("=") for word in words.split()):
                matches = re.compile(fnmatch.translate(f"*.{pattern}")).match
                for key in rest:
                    if key not in self.fates and matches(f".{key}"):
                        value = self.get(key)
                        is_idle = is_off(value) if not idle else value is None
                        is_idle |= bool(idle) and plain(value) in idle.lower().split("|")
                        self.mark(*((IDLE, OFF) if is_idle else (kind, meaning)), key)

    def outcome(self) -> dict[str, tuple[str, str]]:
        """Returns the fate of every key of theirs, in their order."""
        return {key: self.fates.get(self.twins.get(key, key), UNKNOWN) for key in self.theirs}


def as_number(value: Any) -> int | float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(value) if isinstance(value, int) else int(number) if number % 1 == 0 else number


def plain(value: Any) -> str:
    """Returns one spelling for 1, 1.0 and "1", and one for True and "true"."""
    number = None if isinstance(value, bool) else as_number(value)
    return str(value if number is None else number).lower()


def is_off(value: Any) -> bool:
    return not value or plain(value) in ("0", "false", "none")
