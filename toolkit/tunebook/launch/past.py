"""Getting back into a stored run's past, for a branch or a look at one step."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook import jobs
from tunebook.errors import TunebookError
from tunebook.runs import checkpoints
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record


@dataclass(frozen=True)
class Reopened:
    """What a job's `reopen` yields, once it has the run's own model and data again."""

    settings: Mapping[str, Any]  # the arguments that are config keys
    # Takes the record to train, and returns it with the job's own part, and any `make_task` in
    # the place of the job's. It may refuse a change.
    adopt: Callable[[Any], tuple[Record, Any]] = lambda record: (record, None)
    has_new_optimizer: bool = False
    is_borrowed: bool = False  # whether the model is the user's own, and goes back as it was
    guard: Callable[[], AbstractContextManager[object]] = nullcontext  # around any pass
    accepted: Callable[[Path], None] = lambda folder: None  # is told of a branch that is made


def whole_step(run: RunReader, step: object, first: int, last: int) -> int:
    run.require(run.kind.batch, "steps that can be computed again")
    if not run.record.defaults:
        raise TunebookError(f"{run.folder}: has not begun to train")
    is_whole = isinstance(step, numbers.Integral) and not isinstance(step, bool)
    if not is_whole or not first <= int(step) <= last:  # type: ignore[call-overload]
        raise TunebookError(f"{run.folder}: give a step from {first} to {last:,}, not {step!r}")
    return int(step)  # type: ignore[call-overload,no-any-return]


def alone(run: RunReader) -> dict[str, Any]:
    """Returns the settings under which one process takes the same slices as the run's workers."""
    one = {"workers": 1, "shard": False, "ray_address": None}
    return one | {"micro_batch_size": run.config.slice_size} if run.config.workers > 1 else {}


@contextmanager
def reopened(
    run: RunReader, step: int, given: Mapping[str, Any]
) -> Iterator[tuple[Checkpoint | None, Reopened]]:
    """Yields the checkpoint from which the state after `step` is reached, and the job's part."""
    point, record = checkpoints.newest(run.folder, at_most=step), run.record
    switches = (phase.last_step for phase in record.phases if phase.ends_optimizer)
    changes = {"data": record.data_since, "code": max(record.code_changes, default=0)}
    for what, since in (changes | {"optimizer": max(switches, default=0)}).items():
        if (point.step if point else 0) < since:
            raise TunebookError(
                f"{run.folder}: its {what} changed after step {since:,}, so only what follows a "
                "checkpoint from then on can be computed again"
            )
    reopen = getattr(jobs.module(record.kind, run.kind.reopened_by), "reopen", None)
    with reopen(run, given, point) if reopen else nullcontext(Reopened(given)) as own:
        yield point, own
