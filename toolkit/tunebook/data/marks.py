"""What a user has decided about their files: which are excluded, which are held out, and which
captions a model wrote. Each folder keeps the marks of its own files, so they hold whichever folder
above it is given as the data."""

import json
import os
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from tunebook.data.folders import Problem, portable
from tunebook.runs import cache
from tunebook.text import parse_json, read_file

NAME = "tunebook-marks.json"
MAX_BYTES = 32 << 20
_MAX_VALUES = 1_000_000  # a folder has at most 200,000 files, and a file two marks
_LONG_TEXT = re.compile(rb'"[^"]{4096}')
_MOST_STRAYS = 20
EXCLUDED, HELD_OUT = "excluded", "held_out"
_FIELDS = {EXCLUDED: list, HELD_OUT: list, "model_written": dict}
_FORM = '{"excluded": ["07.jpg"], "held_out": ["03.jpg"]}'


@dataclass(frozen=True)
class Marks:
    use: dict[str, str] = field(default_factory=dict)  # EXCLUDED or HELD_OUT, by name
    model_written: dict[str, str] = field(default_factory=dict)  # a `signature`, by name

    def is_model_written(self, name: str, caption: str | None) -> bool:
        """A caption that was edited since, in any program, is a person's."""
        return bool(caption) and self.model_written.get(name, "").startswith(signature(caption))


def signature(caption: str | None, *method: object) -> str:
    """Returns a digest of a caption, and then of the way that it was made, if that is given."""
    return cache.digest(caption)[:8] + cache.digest(method)[:8] * bool(method)


def resigned(earlier: str, caption: str) -> str:
    """Returns the signature of another caption that was made in the same way."""
    own = signature(caption)
    return own + earlier[len(own) :]


def parse(raw: bytes) -> Marks:
    """Returns the marks in a file's content. Raises ValueError with the cause."""
    if sum(map(raw.count, b",[{")) > _MAX_VALUES:  # each takes 30 times its size once parsed
        raise ValueError(f"has more than the limit of {_MAX_VALUES:,} values; write it as {_FORM}")
    if _LONG_TEXT.search(raw):
        raise ValueError(f"has a text too long to be a file's name; write it as {_FORM}")
    try:
        text = raw.decode(json.detect_encoding(raw))
        stored = parse_json(text) if text.strip() else {}
    except UnicodeDecodeError:
        raise ValueError("is not Unicode; save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"is not JSON ({error!s:.200}); write it as {_FORM}") from None
    if not isinstance(stored, dict):
        raise ValueError(f"is not a JSON object; write it as {_FORM}")
    for key, value in stored.items():
        is_known = type(value) is _FIELDS.get(key)
        texts = value.values() if isinstance(value, dict) else value
        if not is_known or not all(isinstance(each, str) for each in texts):
            raise ValueError(f"cannot be read at {key:.80}; write it as {_FORM}")
    names = ((name, mark) for mark in (HELD_OUT, EXCLUDED) for name in stored.get(mark, ()))
    return Marks({portable(name): mark for name, mark in names}, stored.get("model_written", {}))


def to_text(marks: Marks) -> str:
    """Returns the file's content, which is nothing if there are no marks."""
    names = {k: sorted(n for n in marks.use if marks.use[n] == k) for k in (EXCLUDED, HELD_OUT)}
    stored = names | {"model_written": dict(sorted(marks.model_written.items()))}
    return json.dumps(stored, indent=2, ensure_ascii=False) + "\n" if any(stored.values()) else ""


def read_marks(files: Mapping[str, Path]) -> tuple[Marks, list[Problem]]:
    """Returns the marks in the folders of these files, by the names that the files have here."""
    found, problems = Marks(), []
    for place, folder in {posixpath.dirname(n): file.parent for n, file in files.items()}.items():
        if not os.path.lexists(folder / NAME):
            continue
        try:
            own = parse(raw := read_file(folder / NAME, MAX_BYTES))
            if not raw.strip(b"\0\t\n\r \xef\xbb\xbf\xfe\xff"):  # but for a byte-order mark
                problems.append(Problem(posixpath.join(place, NAME), "is empty; remove it", False))
        except ValueError as error:
            problems.append(Problem(posixpath.join(place, NAME), str(error)))
            continue
        beside, strays = set(os.listdir(folder)), []
        for name, mark in own.use.items():
            path = posixpath.join(place, name)
            if "/" not in name and (path in files or name in beside):
                found.use[path] = mark
            else:
                strays.append(name)
        shown = [f"{name!r:.200}, which is no file" for name in strays[:_MOST_STRAYS]]
        if len(strays) > _MOST_STRAYS:
            shown.append(f"{len(strays) - _MOST_STRAYS:,} more that are no files")
        problems += [
            Problem(
                posixpath.join(place, NAME), f"names {each} beside it; mend or remove that", False
            )
            for each in shown
        ]
        found.model_written.update(
            (posixpath.join(place, name), each) for name, each in own.model_written.items()
        )
    return found, problems
