"""What other trainers keep in a dataset, and Tunebook would not use as they do."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from tunebook.core.errors import counted
from tunebook.core.text import read_text
from tunebook.data.folders import Problem

# The words for a picture that goes with another: the input of an edit, a control picture, a mask.
_PARTNER = re.compile(
    r"(?<![a-z])(?:in|inputs?|before|start|source|src|ref|reference|control(?:s|net)?|ctrl|cond"
    r"|condition(?:ing)?|masks?|masklabel|condlabel)(?![a-z])"
)
# With those, the words that may be all that two partners' names differ by.
_SIDE = re.compile(
    rf"{_PARTNER.pattern}(?:_?\d(?=/))?|(?<![a-z])(?:out|outputs?|after|end|targets?|tgt|results?"
    r"|edit(?:ed)?|images?|imgs?|train)(?![a-z])"
)
_DATASET_TABLE = re.compile(r"^\s*\[\[(datasets|directory|subsets)\b", re.MULTILINE)


def pairs(pictures: Collection[str]) -> list[Problem]:
    """Returns a problem if pictures come in pairs, as `01_in.png` and `01_out.png` do, or
    `control/01.png` and `01.png`."""
    alike: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for path in pictures:
        name = posixpath.splitext(path)[0].lower()
        rest = " ".join(re.findall(r"[^\W_]+", _SIDE.sub("", name)))
        alike[rest][tuple(_PARTNER.findall(name))] = path
    found = [sorted(group.values()) for group in alike.values() if len(group) > 1]
    if not found:
        return []
    first, second, *_ = found[0]
    message = (
        f"goes with {second}, and the folder has {counted(len(found), 'such pair')}. Tunebook does "
        "not train on pairs, so each file would be a picture of its own. Keep only those that the "
        "model should draw, or give a folder of masks as `masks`"
    )
    return [Problem(first, message, blocks_training=False)]


def dataset_configs(files: Mapping[str, Path]) -> list[Problem]:
    """Returns a problem for each dataset config of kohya, musubi-tuner or diffusion-pipe."""
    message = (
        "is another trainer's dataset config, and is not read. Set repeats, resolution, prompt "
        "and class_data in the run's own config"
    )
    return [Problem(name, message, False) for name, file in files.items() if _is_config(file)]


def _is_config(file: Path) -> bool:
    if file.suffix.lower() != ".toml":
        return False
    with suppress(ValueError):
        if _DATASET_TABLE.search(read_text(file, 1 << 20)):
            return True
    return "dataset" in file.stem.lower()
