"""A worker's share of each batch, made to look to the loop like the whole."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.core.protocols import Arrays, Data, Outcome, Samples, State, Stepper
from tunebook.core.settings import Settings
from tunebook.core.streams import Draw, Floats
from tunebook.core.team import Team
from tunebook.store.writer import Writer


class _Batch(dict[str, NDArray[Any]]):
    """What the log keeps of the whole batch, with this worker's `rows` of it in full as `own`."""

    rows: list[int]
    own: Arrays


def _whole(team: Team, rows: list[int], own: Arrays) -> Arrays:
    parts = team.gather((rows, {key: values[: len(rows)] for key, values in own.items()}))
    order = np.argsort([row for theirs, _ in parts for row in theirs])
    return {key: np.concatenate([part[key] for _, part in parts])[order] for key in own}


@dataclass(frozen=True)
class SharedData:
    data: Data
    team: Team
    settings: Settings

    def plan(self, step: int) -> list[Draw]:
        return self.data.plan(step)

    def probes(self) -> Mapping[str, list[list[Draw]]]:
        return self.data.probes()

    def name(self, draw: Draw) -> str:
        return self.data.name(draw)

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """A worker with no rows, or with a pass too few to take part in every gathering of shards,
        gets a spare row that weighs nothing."""
        size = self.settings.slice_size
        rows = self.team.rows(len(draws), size)
        passes = -(-len(draws) // (size * self.team.size)) if self.settings.shard else 1
        own = self.data.load(draws, rows + [0] * (-(-len(rows) // size) < passes))
        own["weight"][len(rows) :] = 0
        batch = _Batch(_whole(self.team, rows, {k: v for k, v in own.items() if v.ndim == 1}))
        batch.rows, batch.own = rows, own
        return batch


@dataclass(frozen=True)
class SharedLearner:
    """Of batches from SharedData. The learner within sums the gradients itself."""

    learner: Stepper
    team: Team

    def step(self, batch: Arrays, rate: float) -> Outcome:
        assert isinstance(batch, _Batch)
        outcome = self.learner.step(batch.own, rate)
        return Outcome(self._losses(batch, outcome.losses), outcome.grad_norm)

    def evaluate(self, batch: Arrays) -> Floats:
        assert isinstance(batch, _Batch)
        return self._losses(batch, self.learner.evaluate(batch.own))

    def state(self) -> State:
        return self.learner.state()

    def _losses(self, batch: _Batch, own: Floats) -> Floats:
        return _whole(self.team, batch.rows, {"loss": own})["loss"]


@dataclass(frozen=True)
class SharedJournal:
    """Only the first worker has a writer. It draws the samples alone, unless the model is sharded,
    when each pass takes them all."""

    writer: Writer | None
    team: Team
    settings: Settings

    def log_step(
        self, step: int, batch: Arrays, outcome: Outcome, rate: float, seconds: float
    ) -> None:
        if self.writer:
            self.writer.log_step(step, batch, outcome, rate, seconds)

    def log_losses(self, step: int, losses: Mapping[str, float | list[float]]) -> None:
        if self.writer:
            self.writer.log_losses(step, losses)

    def has_samples(self, step: int) -> bool:
        known = self.writer is None or self.writer.has_samples(step)
        return self.team.agree(known) if self.settings.shard else known

    def save_samples(self, step: int, samples: Samples) -> None:
        if self.writer:
            self.writer.save_samples(step, samples)

    def save_checkpoint(self, step: int, state: State) -> None:
        if self.writer:
            self.writer.save_checkpoint(step, state)
