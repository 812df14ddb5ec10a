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
    awaited,
    in_batch_order,
    joined,
)
from tunebook.training.workers import Workers


def sharded(
    data: Data, learner: Stepper, writer: Writer, workers: Workers, config: TrainingConfig
) -> tuple[Data, Stepper, Writer]:
    """Returns the three parts that one of several workers gives the loop."""
    first = _FirstWriter(writer, workers, config.shard)
    # Loading waits for no other worker, so a thread or another process can do it ahead.
    own_rows = _ShardedData(data, Workers(workers.rank, workers.size), config)
    return own_rows, _ShardedLearner(learner, workers, config), first


class _Batch(dict[str, NDArray[Any]]):
    """This worker's `rows` of a batch of `count`, in full as `share`. Once they are computed, it
    holds what the log keeps of the whole batch."""

    count: int
    rows: list[int]
    share: Arrays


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
        batch = _Batch()
        batch.count, batch.rows, batch.share = len(draws), rows, share
        return batch


@dataclass(frozen=True)
class _ShardedLearner:
    """It takes batches from _ShardedData. The learner within sums the gradients itself."""

    learner: Stepper
    workers: Workers
    config: TrainingConfig

    def begin_step(self, batch: Arrays, rate: float) -> Outcome:
        assert isinstance(batch, _Batch)
        share = averaging_over(batch.count, batch.share, self.config)
        return self._gathered(batch, awaited(self.learner.begin_step(share, rate)))

    def evaluate(self, batch: Arrays) -> Outcome:
        assert isinstance(batch, _Batch)
        return self._gathered(batch, self.learner.evaluate(batch.share))

    def state(self, deferred: bool = False) -> State:
        return self.learner.state(deferred)

    def _gathered(self, batch: _Batch, share: Outcome) -> Outcome:
        count = len(batch.rows)  # a spare row comes last
        metrics = {name: values[:count] for name, values in share.metrics.items()}
        passes = None if share.passes is None else share.passes[:count]
        kept = Outcome(share.losses[:count], metrics, passes=passes)
        logged = {k: v[:count] for k, v in batch.share.items() if v.ndim == 1 and v.dtype != object}
        gathered = self.workers.gather((batch.rows, kept, logged))
        rows = [row for theirs, _, _ in gathered for row in theirs]
        for key in logged:
            batch[key] = np.concatenate([theirs[key] for *_, theirs in gathered])[np.argsort(rows)]
        whole = in_batch_order(joined([outcome for _, outcome, _ in gathered]), rows)
        return replace(share, losses=whole.losses, metrics=whole.metrics, passes=whole.passes)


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
