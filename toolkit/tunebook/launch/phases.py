"""A branch's settings change where it leaves its parent. This makes the loop's learner follow them,
so that any stretch of any run can be computed again."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook import backends
from tunebook.runs.record import Record
from tunebook.training.config import Role
from tunebook.training.task import Arrays, Outcome, Pending, State, Task, awaited


class PhasedLearner:
    """Takes the steps after `start`, each under the settings that the record has for it."""

    def __init__(self, record: Record, task: Task, state: State, start: int) -> None:
        self._record, self._task, self._done = record, task, start
        self._ends = {phase.last_step: phase for phase in record.phases}
        if start in self._ends and self._ends[start].ends_optimizer:
            del self._ends[start]  # so that the optimizer which has ended is not needed
            state, start = replace(state, optimizer={}), start + 1
        # A checkpoint's optimizer goes into one like that which saved it.
        self.learner = backends.make_learner(self._enter(max(start, 1)), state, self._done)

    def ready(self, batch: Arrays) -> Arrays:
        """Sets the learner for the next step, and returns that step's batch as it will count."""
        if ended := self._ends.pop(self._done, None):
            kept = {} if ended.ends_optimizer else self.learner.state().optimizer
            self.learner.reconfigure(self._enter(self._done + 1), kept, self._done)
        if not self._left_out:
            return batch
        return batch | {"weight": batch["weight"] * ~np.isin(batch["example"], self._left_out)}

    def begin_step(self, batch: Arrays, rate: float) -> Pending:
        batch = self.ready(batch)
        self._done += 1
        return self.learner.begin_step(batch, rate)

    def step(self, batch: Arrays, rate: float) -> Outcome:
        return awaited(self.begin_step(batch, rate))

    def evaluate(self, batch: Arrays) -> Outcome:
        return self.learner.evaluate(batch)

    def state(self, deferred: bool = False) -> State:
        return self.learner.state(deferred)

    def _enter(self, step: int) -> Task:
        """Returns the task as it is at a step."""
        then, task = self._record.at(step), self._task
        self._left_out = then.left_out
        if then is self._record:
            return task
        keys = then.config.keys_with(Role.BRANCHABLE)
        config = task.config.model_copy(update={key: getattr(then.config, key) for key in keys})
        optimizer = task.optimizer_at(step) if task.optimizer_at else task.optimizer
        return replace(task, config=config, optimizer=optimizer)


def unlike_the_log(losses: Any, logged: Sequence[float]) -> str:
    """Returns how a step that was computed again differs from the first time, if it does."""
    if np.allclose(losses, logged, rtol=1e-4, atol=1e-7):
        return ""
    gap = np.abs(np.subtract(losses, logged)).sum() / max(np.abs(logged).sum(), 1e-12)
    return (
        f"differ from the log's by {gap:.2%}. Other hardware or another precision explains a "
        "little; more means other code, data or micro_batch_size"
    )
