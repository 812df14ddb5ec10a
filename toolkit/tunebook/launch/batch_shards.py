"""A worker's share of each batch, made to look to the loop like the whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.backends import averaging_over
from tunebook.training.config import TrainingConfig
from tunebook.training.streams import Draw
from tunebook.training.task import (
    Arrays,
    Data,
    Evaluation,
    Files,
    Outcome,
    State,
    Stepper,
    Writer,
    in_batch_order,
    joined,
)
from tunebook.training.workers import Workers


def sharded(
    data: Data, learner: Stepper, writer: Writer, workers: Workers, config: TrainingConfig
) -> tuple[Data, Stepper, Writer]:
    """Returns the three parts that one of several workers gives the loop."""
    first = _FirstWriter(writer, workers, config.shard)
    return _ShardedData(data, workers, config), _ShardedLearner(learner, workers, config), first


class _Batch(dict[str, NDArray[Any]]):
    """What the log keeps of the whole batch, with this worker's `rows` of it in full as `share`."""

    rows: list[int]
    share: Arrays


def _whole(workers: Workers, rows: list[int], share: Arrays) -> Arrays:
    parts = workers.gather((rows, {key: values[: len(rows)] for key, values in share.items()}))
    order = np.argsort([row for theirs, _ in parts for row in theirs])
    return {key: np.concatenate([part[key] for _, part in parts])[order] for key in share}


@dataclass(frozen=True)
class _ShardedData:
    data: Data
    workers: Workers
    config: TrainingConfig

    def plan(self, step: int) -> list[Draw]:
        return self.data.plan(step)

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        return self.data.evaluation_batches()

    def name(self, draw: Draw) -> str:
        return self.data.name(draw)

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """A worker with no rows, or with a pass too few to take part in every gathering of shards,
        gets a spare row that weighs nothing."""
        size = self.config.slice_size
        rows = self.workers.rows(len(draws), size)
        passes = -(-len(draws) // (size * self.workers.size)) if self.config.shard else 1
        spare = [0] if -(-len(rows) // size) < passes else []
        share = self.data.load(draws, rows + spare)
        share["weight"][len(rows) :] = 0
        logged = {k: v for k, v in share.items() if v.ndim == 1 and v.dtype != object}
        batch = _Batch(_whole(self.workers, rows, logged))
        batch.rows, batch.share = rows, share
        return batch


@dataclass(frozen=True)
class _ShardedLearner:
    """It takes batches from _ShardedData. The learner within sums the gradients itself."""

    learner: Stepper
    workers: Workers
    config: TrainingConfig

    def step(self, batch: Arrays, rate: float) -> Outcome:
        assert isinstance(batch, _Batch)
        share = averaging_over(len(batch["weight"]), batch.share, self.config)
        return self._gathered(batch, self.learner.step(share, rate))

    def evaluate(self, batch: Arrays) -> Outcome:
        assert isinstance(batch, _Batch)
        return self._gathered(batch, self.learner.evaluate(batch.share))

    def state(self) -> State:
        return self.learner.state()

    def _gathered(self, batch: _Batch, share: Outcome) -> Outcome:
        count = len(batch.rows)  # a spare row comes last
        kept = Outcome(share.losses[:count], {k: v[:count] for k, v in share.metrics.items()})
        rows, outcomes = zip(*self.workers.gather((batch.rows, kept)), strict=True)
        whole = in_batch_order(joined(outcomes), [row for theirs in rows for row in theirs])
        return replace(share, losses=whole.losses, metrics=whole.metrics)


@dataclass(frozen=True)
class _FirstWriter:
    """Only the first worker writes. It draws the samples alone, unless the model is sharded, when
    each pass takes them all."""

    writer: Writer
    workers: Workers
    is_model_sharded: bool

    def log_step(self, step: int, batch: Arrays, outcome: Outcome, seconds: float) -> None:
        if self.workers.is_first:
            self.writer.log_step(step, batch, outcome, seconds)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        if self.workers.is_first:
            self.writer.log_evaluation(step, evaluation)

    def has_samples(self, step: int) -> bool:
        known = not self.workers.is_first or self.writer.has_samples(step)
        return self.workers.agree(known) if self.is_model_sharded else known

    def save_samples(self, step: int, files: Files) -> None:
        if self.workers.is_first:
            self.writer.save_samples(step, files)

    def save_checkpoint(self, step: int, state: State) -> None:
        if self.workers.is_first:
            self.writer.save_checkpoint(step, state)
