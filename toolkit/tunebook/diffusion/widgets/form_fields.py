"""The form's fields: how what is typed becomes a config's values, and where it is kept."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tunebook.errors import TunebookError
from tunebook.runs import atomic
from tunebook.text import parse_json, read_text

STAND_IN, LITTLE = "stand-in-", "little-flux"
MODELS = (
    f"{STAND_IN}flux-dev",
    LITTLE,
    "black-forest-labs/FLUX.1-dev",
    "black-forest-labs/FLUX.1-schnell",
    "black-forest-labs/FLUX.2-klein-base-4B",
    "Tongyi-MAI/Z-Image",
    "Qwen/Qwen-Image",
    "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "stabilityai/stable-diffusion-xl-base-1.0",
    "Lightricks/LTX-Video",
    "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
)
BITS = {"as they are": None, "8 bits": 8, "4 bits": 4}
KEPT = ".tunebook-form.json"
_MOST_KEPT_BYTES = 1 << 20
_WHOLE_NUMBER = re.compile(r"\d+|\d{1,3}([,_\s]\d{3})+")
# By a form's `data` and `out`, then by field: what the code said, and what was typed.
_Kept = TypeAdapter(dict[str, dict[str, tuple[str, str]]])


def _whole_number(text: str) -> int:
    if not _WHOLE_NUMBER.fullmatch(text):
        raise ValueError(text)
    return int(re.sub(r"\D", "", text))


def _size(text: str) -> int | tuple[int, ...]:
    sides = tuple(map(_whole_number, re.split(r"\s*[xX×*]\s*|,\s+", text.strip("()[]"))))
    return sides[0] if len(sides) == 1 else sides


def _path(text: str) -> str:
    """Returns a path without the quotes that a file manager copies with it."""
    return text[1:-1] if len(text) > 2 and text[0] == text[-1] and text[0] in "\"'" else text


@dataclass(frozen=True)
class Field:
    label: str
    empty: str  # what it means to leave it so
    advice: str = "Type some text."  # for a value that cannot be used
    parse: Callable[[str], Any] = str  # raises ValueError or KeyError


FIELDS = {
    "model": Field("Model", "a hub name, folder or file; type to see some", "Name a model.", _path),
    "data": Field("Folder of pictures", "", "Name the folder that holds your pictures.", _path),
    "prompt": Field("Prompt", "for pictures with no caption"),
    "trigger": Field("Trigger word", "none: captions stay as they are"),
    "class_data": Field("Class pictures", "a folder, for prior preservation", parse=_path),
    "steps": Field(
        "Steps", "the model's default", "Type a whole number from 1 to 9,999,999.", _whole_number
    ),
    "learning_rate": Field(
        "Learning rate",
        "the model's default",
        "Type a number above 0, such as 0.0001 or 1e-4.",
        float,
    ),
    "resolution": Field(
        "Resolution",
        "the model's own; or width x height",
        "Type one side, such as 512, or width x height, such as 512x768. The most is 4,096.",
        _size,
    ),
    "quantize": Field("Frozen weights", "", "Choose one of these.", BITS.__getitem__),
    "out": Field("Run folder", "", "Name a folder.", _path),
}


def as_typed(key: str, value: Any) -> str:
    """Returns a config's value as its field shows it."""
    if key == "quantize":
        return next((name for name, bits in BITS.items() if str(bits) == str(value)), "")
    if isinstance(value, tuple | list):
        return "x".join(map(str, value))
    return "" if value is None else str(value)


def recall(file: Path, name: str, given: Mapping[str, str]) -> dict[str, str]:
    """Returns what was typed into a form before, but for fields whose code has changed since."""
    kept = _read(file).get(name, {})
    return {key: typed for key, (code, typed) in kept.items() if given.get(key) == code}


def keep(file: Path, name: str, given: Mapping[str, str], typed: Mapping[str, str]) -> None:
    """Stores what has been typed into these fields, and leaves the others as they are stored."""
    earlier = _read(file)
    edits = {key: kept for key, kept in earlier.get(name, {}).items() if key not in typed}
    edits |= {key: (given[key], text) for key, text in typed.items() if text != given[key]}
    if edits != earlier.get(name, {}):
        atomic.write(file, json.dumps(earlier | {name: edits}, indent=1).encode())


def recall_run(file: Path, out: str) -> list[Path]:
    """Returns the run, if any, that was last trained by a form whose code gives this `out`."""
    return list(map(Path, recall(file, f"run of {out}", {"folder": ""}).values()))


def keep_run(file: Path, out: str, folder: Path) -> None:
    keep(file, f"run of {out}", {"folder": ""}, {"folder": str(folder)})


def _read(file: Path) -> dict[str, dict[str, tuple[str, str]]]:
    if not file.exists():
        return {}
    try:
        return _Kept.validate_python(parse_json(read_text(file, _MOST_KEPT_BYTES)))
    except ValueError:
        raise TunebookError(
            f"{file}: is damaged, so what was typed into the form is not known; delete it"
        ) from None
