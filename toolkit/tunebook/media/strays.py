"""What other trainers keep in a dataset, and Tunebook would not use as they do."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from tunebook.errors import counted
from tunebook.media.folders import Problem
from tunebook.text import read_text

# The words for one of a pair: an edit's input or result, a control picture, a mask.
_PARTNER = re.compile(
    r"(?<![a-z])(?:in|inputs?|before|start|source|src|ref|reference|control(?:s|net)?|ctrl|cond"
    r"|condition(?:ing)?|masks?|masklabel|condlabel|orig(?:inals?)?|depth|canny|(?:open)?pose|lq"
    r"|out|outputs?|after|end|targets?|tgt|results?|edit(?:ed)?|gt)(?![a-z])"
    r"(?:_?\d(?=/))?"
)
_NEUTRAL = re.compile(r"(?<![a-z])(?:images?|imgs?|train)(?![a-z])")
# A letter tells partners apart too, but also takes of one scene. It counts if all are in pairs.
_LETTER = re.compile(r"(?<=[\d_-])[abrt]$|(?:^|(?<=/)|(?<=train))[ab](?=/)")
_DATASET_TABLE = re.compile(r"^\s*\[\[(datasets|directory|subsets)\b", re.MULTILINE)


def pairs(pictures: Collection[str]) -> list[Problem]:
    """Returns a problem if pictures come in pairs, as `01_in.png` and `01_out.png` do, or
    `control/01.png` and `01.png`."""
    found = _groups(pictures, _PARTNER)
    if not found:
        found = [group for group in _groups(pictures, _LETTER) if len(group) == 2]
        if len(found) < 3 or 2 * len(found) < len(pictures):
            return []
    first, second, *_ = found[0]
    message = (
        f"goes with {second}, and the folder has {counted(len(found), 'such pair')}. For an "
        "editing model, put the inputs in a folder under their results' names, and give it as "
        "`controls`; give a folder of masks as `masks`. If they are unrelated, rename one of each"
    )
    return [Problem(first, message)]


def _groups(pictures: Collection[str], side: re.Pattern[str]) -> list[list[str]]:
    """Returns the groups of files whose names differ only by what `side` matches."""
    alike: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for path in pictures:
        name = posixpath.splitext(path)[0].lower()
        name = re.sub(r"(control[^/]*/[^/]+)_\d$", r"\1", name)  # one of several for a picture
        rest = " ".join(re.findall(r"[^\W_]+", _NEUTRAL.sub("", side.sub("", name))))
        alike[rest][tuple(side.findall(name))] = path
    return [sorted(group.values()) for group in alike.values() if len(group) > 1]


def dataset_configs(files: Mapping[str, Path]) -> list[Problem]:
    """Returns a problem for each dataset config of kohya, musubi-tuner or diffusion-pipe."""
    message = (
        "is another trainer's dataset config, and is not read. Set repeats, resolution, prompt "
        "and class_data in the run's own config, which `tunebook import` writes from kohya's"
    )
    return [Problem(name, message, False) for name, file in files.items() if _is_config(file)]


def _is_config(file: Path) -> bool:
    if file.suffix.lower() != ".toml":
        return False
    with suppress(ValueError):
        if _DATASET_TABLE.search(read_text(file, 1 << 20)):
            return True
    return "dataset" in file.stem.lower()
