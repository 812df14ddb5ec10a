"""The files of each step's samples. The job decides what they hold."""

import itertools
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tunebook.runs import atomic
from tunebook.training.task import Files, Pixels

FOLDER = "samples"
# A step's last file has one of these names. It is what says that the step has samples.
_LAST = re.compile(r"/([0-9]{7})\.(?:png|json)(?=/)")
_OURS = re.compile(r"([0-9]{7})(_[0-9]+)?\.\w+")


class Still(NamedTuple):
    """One sample, as a figure shows it."""

    seed: int | None
    label: str  # such as its prompt
    content: Pixels | str


def path_of(folder: Path, step: int, ending: str) -> Path:
    return folder / FOLDER / f"{step:07d}{ending}"


def numbered(folder: Path, step: int, suffix: str) -> list[Path]:
    """Returns a step's files `_1<suffix>`, `_2<suffix>` and so on."""
    paths = (path_of(folder, step, f"_{number}{suffix}") for number in itertools.count(1))
    return list(itertools.takewhile(Path.exists, paths))


def by_step(folder: Path) -> dict[int, list[Path]]:
    """Returns each step's files, the one that was written last first. A user's own are left out."""
    names = sorted(os.listdir(folder / FOLDER)) if (folder / FOLDER).is_dir() else []
    found = defaultdict(list)
    for ours in filter(None, map(_OURS.fullmatch, names)):
        found[int(ours[1])].append(folder / FOLDER / ours[0])
    return found


def exist(folder: Path, step: int) -> bool:
    return any(path_of(folder, step, ending).exists() for ending in (".png", ".json"))


def steps(folder: Path) -> list[int]:
    # A dashboard asks at every refresh, and a glob of 20,000 files takes five times as long.
    """Returns the steps that have samples, in order."""
    try:
        names = "/".join(["", *os.listdir(folder / FOLDER), ""])
    except OSError:
        return []
    return sorted(map(int, _LAST.findall(names)))


def write(folder: Path, step: int, files: Files) -> None:
    """Replaces a step's samples, writing the files in the order given."""
    if exist(folder, step):
        remove(folder, range(step, step + 1))
    for ending, content in files.items():
        atomic.write(path_of(folder, step, ending), content)


def remove(folder: Path, which: range) -> None:
    """Deletes the samples of these steps."""
    for path in (
        path for step, paths in by_step(folder).items() if step in which for path in paths
    ):
        with atomic.writing(path):
            path.unlink(missing_ok=True)
