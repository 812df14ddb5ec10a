"""What is drawn and scored of a checkpoint afterwards. Any process may add to it at any time."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from tunebook.runs import atomic, cache
from tunebook.runs.metrics import Curve
from tunebook.text import read_file

GRIDS_FOLDER = "grids"
_OF_A_STEP = re.compile(r"([0-9]{7})_[0-9a-f]{32}\.\w+")


def grid_path(folder: Path, step: int, request: object, suffix: str) -> Path:
    """Returns the file for what `request` asks of a step. It is named by the request's JSON."""
    return folder / GRIDS_FOLDER / f"{step:07d}_{cache.digest(request)}{suffix}"


def remove_grids(folder: Path, which: range) -> None:
    """Deletes all that came from the checkpoints of these steps."""
    for path in (folder / GRIDS_FOLDER).glob("*"):
        if (ours := _OF_A_STEP.fullmatch(path.name)) and int(ours[1]) in which:
            with atomic.writing(path):
                path.unlink(missing_ok=True)


METHOD = "scores.json"
NAMES = ("likeness", "copying", "prompt_match", "variety")
# Scores of two runs compare if their methods agree in these.
SAME_METHOD = ("prompts", "seeds", "look", "pictures", "image_model")
_MAX_BYTES = 16 << 20
BySeed = dict[str, list[float]]  # by the score's name
_BY_SEED, _ANY = TypeAdapter(BySeed), TypeAdapter(dict[str, Any])
_FEW_SEEDS = (12.71, 4.3, 3.18)  # Student's t at 95%, for two to four


@dataclass(frozen=True)
class Scores:
    method: dict[str, Any]  # the prompts, seeds, models and pictures; equal where scores compare
    by_step: dict[int, BySeed]  # in order. Step 0 is the base model

    def names(self) -> list[str]:
        return list(next(iter(self.by_step.values()), ()))

    def curves(self) -> dict[str, Curve]:
        """Returns each score's steps, and its mean over the seeds at each."""
        steps, summary = np.array(list(self.by_step)), self.summary().values()
        return {name: (steps, np.array([row[name] for row in summary])) for name in self.names()}

    def summary(self) -> dict[int, dict[str, float]]:
        """Returns each score's mean over the seeds, and their standard deviation."""
        return {
            step: {name: float(np.mean(values)) for name, values in by_seed.items()}
            | {f"{name}_spread": float(np.std(values, ddof=1)) for name, values in by_seed.items()}
            for step, by_seed in self.by_step.items()
        }


def is_above(some: list[float], others: list[float]) -> bool:
    """Returns whether the same seeds score higher by more than chance explains: the 95% interval of
    the mean difference lies above zero.
    """
    differences = np.subtract(some, others)
    free = len(differences) - 1
    factor = _FEW_SEEDS[free - 1] if free <= 3 else 1.96 + 2.37 / free + 3.5 / free**2
    return bool(differences.mean() > factor * differences.std(ddof=1) / math.sqrt(free + 1))


def read(folder: Path, method: dict[str, Any] | None = None) -> Scores:
    """Returns the scores by a method, by default the one that was last asked for. A step whose file
    is damaged counts as not scored, so it is scored again."""
    with suppress(OSError, ValueError):
        method = method or _ANY.validate_json(read_file(folder / GRIDS_FOLDER / METHOD, _MAX_BYTES))
    by_step = {}
    for path in sorted((folder / GRIDS_FOLDER).glob(f"[0-9]*_{cache.digest(method)}.json")):
        with suppress(OSError, ValueError):
            by_step[int(path.name[:7])] = _BY_SEED.validate_json(read_file(path, _MAX_BYTES))
    return Scores(method or {}, by_step)


def write(folder: Path, method: Mapping[str, Any], step: int, scores: BySeed) -> None:
    """Stores a step's scores, and makes their method the one that is shown."""
    atomic.write(grid_path(folder, step, method, ".json"), json.dumps(scores).encode())
    choose(folder, method)


def choose(folder: Path, method: Mapping[str, Any]) -> None:
    """Makes this the method whose scores are shown."""
    atomic.write(folder / GRIDS_FOLDER / METHOD, json.dumps(method, indent=1).encode())
