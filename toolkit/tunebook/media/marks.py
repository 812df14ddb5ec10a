"""What a user has decided about their files: which are excluded, which are held out, and which
captions a model wrote. Each folder keeps the marks of its own files, so they hold whichever folder
above it is given as the data."""

import json
import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from tunebook.media.folders import Problem, portable
from tunebook.runs import cache
from tunebook.text import parse_json, read_text

NAME = "tunebook-marks.json"
MAX_BYTES = 64 << 20
EXCLUDED, HELD_OUT = "excluded", "held_out"
_FORM = '{"excluded": ["07.jpg"], "held_out": ["03.jpg"]}'


class _Stored(BaseModel, extra="forbid"):
    excluded: list[str] = []
    held_out: list[str] = []
    model_written: dict[str, str] = {}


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


def parse(text: str) -> Marks:
    """Raises ValueError with the cause."""
    try:
        stored = _Stored.model_validate(parse_json(text) if text.strip() else {})
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"])) or "it"
        raise ValueError(f"cannot be read at {where:.80}; write it as {_FORM}") from None
    except ValueError as error:
        raise ValueError(f"is not JSON ({error}); write it as {_FORM}") from None
    use = dict.fromkeys(stored.held_out, HELD_OUT) | dict.fromkeys(stored.excluded, EXCLUDED)
    return Marks({portable(name): mark for name, mark in use.items()}, stored.model_written)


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
            own = parse(text := read_text(folder / NAME, MAX_BYTES))
            if not text.strip():
                problems.append(Problem(posixpath.join(place, NAME), "is empty; remove it", False))
        except ValueError as error:
            problems.append(Problem(posixpath.join(place, NAME), str(error)))
            continue
        for name, mark in own.use.items():
            path = posixpath.join(place, name)
            if "/" not in name and (path in files or name in os.listdir(folder)):
                found.use[path] = mark
            else:
                message = f"names {name!r:.200}, which is no file beside it; mend or remove that"
                problems.append(Problem(posixpath.join(place, NAME), message, False))
        found.model_written.update(
            (posixpath.join(place, name), each) for name, each in own.model_written.items()
        )
    return found, problems
