"""A user's dataset as the batches of a run."""

import numbers
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tunebook.backends.frameworks import as_array, on_one_thread, seed_generators
from tunebook.custom.blame import blamed, example_names
from tunebook.custom.fingerprints import digest
from tunebook.custom.lengths import LENGTH
from tunebook.errors import TunebookError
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

DIGEST = "digest"  # of examples, in a batch and in a step's line
FIXED = 32  # training examples whose loss makes the smooth curve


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
    reads_on_one_thread: bool = True
    length_of: Callable[[Any], Any] | None = None  # where batches are cut by length

    @cached_property
    def _buckets(self) -> Sequence[Sequence[int]]:
        return buckets_of(self.data)

    def plan(self, step: int) -> list[Draw]:
        seed, size = self.config.seed, self.config.batch_size
        chosen = training_examples(seed, step, size, self._buckets)
        places = zip(chosen, positions(step, size), strict=True)
        return [Draw(example, 0, Purpose.READING, position) for example, position in places]

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        curves = {"fixed_loss": self._batches(self.data, FIXED)}
        if self.held_out is not None:
            batches = self._batches(self.held_out, len(self.held_out))
            curves["held_out_loss"] = [[~index for index in batch] for batch in batches]
        return {
            curve: [list(map(fixed_draw, batch)) for batch in batches]
            for curve, batches in curves.items()
        }

    def _batches(self, data: Any, most: int) -> list[list[int]]:
        """Each bucket has batches of its own, and its share of the `most` examples."""
        return [
            [bucket[at] for at in batch]
            for bucket in buckets_of(data)
            for batch in self._batches_among(len(bucket), -(-most * len(bucket) // len(data)))
        ]

    def _batches_among(self, count: int, most: int) -> list[list[int]]:
        size = self.config.batch_size
        if not self.evaluates_in_order:
            return representative_batches(count, most, size)
        chosen = [draw.example for draw in fixed_draws(count, min(count, most))]
        return [chosen[at : at + size] for at in range(0, len(chosen), size)]

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """`read` has each draw with its example. The loss collates them, a slice at a time."""
        draws = draws if rows is None else [draws[row] for row in rows]
        is_training = draws[0].purpose == Purpose.READING
        source = self.data if draws[0].example >= 0 else self.held_out
        if _only_looks_up(source) and not (is_training and self.keep_shown):
            # Seeding the generators for each example would take longer than a tiny model's step.
            examples = [source[max(draw.example, ~draw.example)] for draw in draws]
        else:
            examples = self._read_all(draws)
        read = np.fromiter(zip(draws, examples, strict=True), object, len(draws))
        numbers = np.array([draw.example for draw in draws])
        batch = {"read": read, "example": numbers, "weight": np.ones(len(draws), np.float32)}
        if self.is_digested and is_training:
            batch[DIGEST] = np.array(list(map(digest, examples)))
        if self.keep_shown and is_training:
            shown = []
            for draw, example in read:
                with blamed("show", [draw.example]):
                    shown.append(self.keep_shown(example))
            batch["shown"] = np.array(shown)
        if self.length_of:
            batch[LENGTH] = np.array([self.length(*pair) for pair in read])
        return batch

    def name(self, draw: Draw) -> str:
        return example_names([draw.example])

    def read(self, draw: Draw) -> Any:
        """Returns an example. Any random augmentation in it follows from the draw alone."""
        return self._read_all([draw])[0]

    def _read_all(self, draws: Sequence[Draw]) -> list[Any]:
        """The draws are all of `data`, or all of `held_out`."""
        name, examples, at_hand = "data" if draws[0].example >= 0 else "held_out", [], [0]
        source, seed = getattr(self, name), self.config.seed
        with blamed(name, at_hand), on_one_thread() if self.reads_on_one_thread else nullcontext():
            for draw in draws:
                seed_generators(seed_of(seed, draw.purpose, draw.position))
                at_hand[0] = draw.example
                examples.append(source[max(draw.example, ~draw.example)])
        return examples

    def length(self, draw: Draw, example: Any) -> float:
        assert self.length_of
        with blamed("length", [draw.example]):
            length = as_array(given := self.length_of(example))
            if length.size != 1 or length.dtype.kind not in "iuf" or not 0 <= length < np.inf:
                raise TunebookError(f"it gave {given!r:.60}. Give one number, such as of tokens")
        return float(length.item())


def buckets_of(data: Any) -> Sequence[Sequence[int]]:
    """Returns the groups of examples that may share a batch, such as clips of one size."""
    torch = sys.modules.get("torch")
    if (
        torch
        and type(data) is torch.utils.data.Subset
        and len(whole := buckets_of(data.dataset)) > 1
    ):
        bucket_of = np.empty(len(data.dataset), np.int64)
        for number, bucket in enumerate(whole):
            bucket_of[bucket] = number
        found = bucket_of[np.asarray(data.indices)]
        return [np.flatnonzero(found == number).tolist() for number in np.unique(found)]
    return (
        data.indices_by_bucket if hasattr(type(data), "indices_by_bucket") else [range(len(data))]
    )


def _only_looks_up(data: Any) -> bool:
    """Returns whether a dataset is of a kind that runs none of the user's code."""
    torch = sys.modules.get("torch")
    if torch and type(data) is torch.utils.data.Subset:
        return _only_looks_up(data.dataset)
    if torch and type(data) is torch.utils.data.TensorDataset:
        return all(map(_only_looks_up, data.tensors))
    return type(data) in (list, tuple, range, np.ndarray, torch and torch.Tensor)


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
