"""A user's dataset as the batches of a run."""

import hashlib
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.backends.frameworks import seed_generators
from tunebook.custom import items
from tunebook.custom.blame import blamed, example_names
from tunebook.custom.fingerprints import digest
from tunebook.errors import TunebookError
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS
from tunebook.training.config import TrainingConfig
from tunebook.training.streams import (
    Draw,
    Purpose,
    fixed_draws,
    positions,
    representative_batches,
    seed_of,
    training_examples,
)
from tunebook.training.task import Arrays

MAX_SHOWN_BYTES = 1 << 30  # of all that `show` gives in one run
DIGEST = "digest"  # of examples, in a batch and in a step's line
_SHOWN_SIDE = 256
_FIXED = 32  # training examples whose loss makes the smooth curve


@dataclass(frozen=True)
class Examples:
    """A held-out example's number is the complement of its index: -1 is the first."""

    data: Any
    held_out: Any
    config: TrainingConfig
    keep_shown: Callable[[Any], str] | None = None  # stores an example, and names its files
    evaluates_in_order: bool = False
    # Whether the log gets a digest of each step's examples, as the run's fingerprint has too few.
    is_digested: bool = False

    def plan(self, step: int) -> list[Draw]:
        seed, size = self.config.seed, self.config.batch_size
        chosen = training_examples(seed, step, size, [range(len(self.data))])
        places = zip(chosen, positions(step, size), strict=True)
        return [Draw(example, 0, Purpose.READING, position) for example, position in places]

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        curves = {"fixed_loss": self._batches(len(self.data), _FIXED)}
        if self.held_out is not None:
            batches = self._batches(len(self.held_out), len(self.held_out))
            curves["held_out_loss"] = [[~index for index in batch] for batch in batches]
        return {
            curve: [list(map(fixed_draw, batch)) for batch in batches]
            for curve, batches in curves.items()
        }

    def _batches(self, count: int, most: int) -> list[list[int]]:
        size = self.config.batch_size
        if not self.evaluates_in_order:
            return representative_batches(count, most, size)
        chosen = [draw.example for draw in fixed_draws(count, min(count, most))]
        return [chosen[at : at + size] for at in range(0, len(chosen), size)]

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """`read` has each draw with its example. The loss collates them, a slice at a time."""
        draws = draws if rows is None else [draws[row] for row in rows]
        read = np.fromiter(((draw, self.read(draw)) for draw in draws), object, len(draws))
        numbers = np.array([draw.example for draw in draws])
        batch = {"read": read, "example": numbers, "weight": np.ones(len(draws), np.float32)}
        if self.is_digested and draws[0].purpose == Purpose.READING:
            batch[DIGEST] = np.array([digest(example) for _, example in read])
        if self.keep_shown and draws[0].purpose == Purpose.READING:
            shown = []
            for draw, example in read:
                with blamed("show", [draw.example]):
                    shown.append(self.keep_shown(example))
            batch["shown"] = np.array(shown)
        return batch

    def name(self, draw: Draw) -> str:
        return example_names([draw.example])

    def read(self, draw: Draw) -> Any:
        """Returns an example. Any random augmentation in it follows from the draw alone."""
        seed_generators(seed_of(self.config.seed, draw.purpose, draw.position))
        index = draw.example
        with blamed("data" if index >= 0 else "held_out", [index]):
            return self.data[index] if index >= 0 else self.held_out[~index]


def step_digest(batch: Arrays) -> str:
    return digest(batch[DIGEST].tolist())


def fixed_draw(example: int) -> Draw:
    return Draw(example, 0, Purpose.FIXED_READING, example)


def stacked(examples: Sequence[Any], stack: Callable[[Sequence[Any]], Any]) -> Any:
    """Collates tuples into a tuple and dicts into a dict. Numbers, arrays and lists of numbers
    become tensors, and anything else, such as text, becomes a list."""
    first = examples[0]
    if isinstance(first, Mapping):
        return {key: stacked([each[key] for each in examples], stack) for key in first}
    if _is_numeric(first):
        try:
            return stack(examples)
        except (ValueError, RuntimeError, TypeError) as error:
            raise TunebookError(
                f"these examples cannot be stacked ({error}). If they differ in length, give a "
                "`collate` function that pads them"
            ) from error
    if isinstance(first, tuple) or (isinstance(first, list) and any(map(_is_numeric, first))):
        columns = [stacked(column, stack) for column in zip(*examples, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    return list(examples)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list):
        return all(isinstance(e, numbers.Number | list) and _is_numeric(e) for e in value[:8])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    return isinstance(value, numbers.Number) or hasattr(value, "__dlpack__")


class ShownFiles:
    """Keeps what `show` gives in the run, under the name of its content, so that an example which
    is always shown alike is kept once."""

    def __init__(self, folder: Path, show: Callable[[Any], Any], warnings: list[str]) -> None:
        self._folder, self._show, self._warnings = folder / INPUTS, show, warnings
        kept = {path.name: path.stat().st_size for path in self._folder.glob("shown_*")}
        self._names, self._bytes = {name for name in kept if kept[name]}, sum(kept.values())

    def __call__(self, example: Any) -> str:
        names = []
        for label, item in items.labelled(self._show(example), _SHOWN_SIDE):
            is_labelled = label and isinstance(item, str)
            suffix, content = items.encode(f"{label}: {item}" if is_labelled else item)
            names.append(name := f"shown_{hashlib.sha256(content).hexdigest()[:16]}{suffix}")
            if name not in self._names:
                self._keep(name, content)
        return " ".join(names)

    def _keep(self, name: str, content: bytes) -> None:
        if self._bytes + len(content) <= MAX_SHOWN_BYTES:
            atomic.write(self._folder / name, content, sync=False)  # a step cannot wait for a disk
            self._names.add(name)
            self._bytes += len(content)
        elif _FULL not in self._warnings:
            self._warnings.append(_FULL)


_FULL = "what `show` gave has reached its limit of 1 GiB, so later batches may lack their examples"
