"""held_out/: each held-out example's loss and metrics, in a file for each evaluation."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import DamagedError
from tunebook.runs import arrays
from tunebook.training.task import WEIGHT_OF, Arrays, HeldOut

FOLDER = "held_out"
_MEASURED = "measured/"  # before the user's names, which could be any of ours


@dataclass(frozen=True, eq=False)
class Terms:
    """What each example adds to a metric, in the order of an evaluation."""

    examples: NDArray[Any]
    passes: NDArray[Any]
    values: NDArray[np.float64]
    weights: NDArray[np.float64]

    @property
    def is_by_pass(self) -> bool:
        """Whether the metric is one number for each pass, and so says nothing of any example."""
        order = np.argsort(self.passes, kind="stable")
        is_within = np.diff(self.passes[order]) == 0
        return bool(is_within.any() and not np.diff(self.values[order])[is_within].any())


def path_of(folder: Path, step: int) -> Path:
    return folder / FOLDER / f"{step:07d}.safetensors"


def steps(folder: Path) -> list[int]:
    names = (path.stem for path in (folder / FOLDER).glob("*.safetensors"))
    return sorted(int(name) for name in names if name.isdecimal())


def write(folder: Path, step: int, held_out: HeldOut) -> None:
    measured = {_MEASURED + k: np.asarray(v, np.float32) for k, v in held_out.measured.items()}
    places: Arrays = {"examples": held_out.examples, "passes": held_out.passes}
    arrays.write_exactly(path_of(folder, step), places | measured)


def read(folder: Path, step: int) -> HeldOut:
    """Raises DamagedError if the run has not kept this step's."""
    stored = arrays.read(path_of(folder, step))
    examples, passes = stored.pop("examples"), stored.pop("passes")
    return HeldOut(examples, passes, {k.removeprefix(_MEASURED): v for k, v in stored.items()})


def terms(folder: Path, step: int, metric: str) -> Terms | None:
    """Returns the terms of a curve such as "held_out_accuracy", if the run has kept them."""
    name = metric.removeprefix("held_out_")
    try:
        found = read(folder, step) if name != metric else None
    except DamagedError:
        return None
    if found is None or name not in found.measured:
        return None
    values = found.measured[name].astype(np.float64)
    weights = found.measured.get(WEIGHT_OF + name, np.ones(len(values))).astype(np.float64)
    return Terms(found.examples, found.passes, np.where(weights > 0, values, 0), weights)


def remove(folder: Path, after: int) -> None:
    for step in steps(folder):
        if step > after:
            path_of(folder, step).unlink()
