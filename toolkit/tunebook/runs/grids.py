"""What is drawn or measured of a checkpoint afterwards. Any process may add to it at any time."""

import re
from pathlib import Path

from tunebook.runs import atomic, cache

FOLDER = "grids"
_OF_A_STEP = re.compile(r"([0-9]{7})_[0-9a-f]{32}\.\w+")


def path_of(folder: Path, step: int, request: object, suffix: str) -> Path:
    """Returns the file for what `request` asks of a step. It is named by the request's JSON."""
    return folder / FOLDER / f"{step:07d}_{cache.digest(request)}{suffix}"


def remove(folder: Path, which: range) -> None:
    """Deletes all that came from the checkpoints of these steps."""
    for path in (folder / FOLDER).glob("*"):
        if (ours := _OF_A_STEP.fullmatch(path.name)) and int(ours[1]) in which:
            with atomic.writing(path):
                path.unlink(missing_ok=True)
