"""Checking that micro-batches and workers leave a user's objective as it is: that the loss of some
examples is the mean of the losses of their two halves."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.backends.memory import OutOfMemoryError
from tunebook.custom.borrowing import borrowed, is_narrow, learner_at, rounding, saved_values
from tunebook.custom.job import CustomJob
from tunebook.custom.objective import TokenCount, Weighted, parts_of
from tunebook.errors import TunebookError
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.record import Record
from tunebook.training.streams import Draw, Purpose, training_examples
from tunebook.training.task import CallbackError, Data, Stepper, joined

_EXAMPLES = 32
_REDRAWS = 8  # of a loss's own random numbers, to tell how much it varies by itself
_INTERACTION = 5e-2  # examples that depend on each other, as in a contrastive loss, differ by more


@dataclass(frozen=True)
class _Mismatch:
    whole: float
    halves: float
    is_one_loss: bool


def token_count_that_splits(
    job: CustomJob, record: Record, point: Checkpoint | None
) -> TokenCount | None:
    """Returns the way of counting tokens under which the loss splits, the record's own if that
    will do. Raises if there is none."""
    own: TokenCount | None = record.facts["token_count"]
    config = record.config
    if config.slice_size >= config.batch_size or not (found := _mismatch(job, record, point, own)):
        return own
    cure = "make each example's loss independent of the others, and of their padding"
    if found.is_one_loss:
        cure = "give a loss for each example, or for a mean over tokens, tb.weighted(loss, count)"
        rules: list[TokenCount | None] = ["shifted labels", "labels", None]
        for rule in rules:
            if rule != own and not _mismatch(job, record, point, rule):
                return rule
    cause = "micro_batch_size" if config.workers == 1 else "The workers' micro-batches"
    raise TunebookError(
        f"{cause} would change what is trained: `loss` is {found.whole:.4g} for some examples "
        f"together, and {found.halves:.4g} as the mean of their halves. Compute the whole batch at "
        f"once, or {cure}"
    )


def _mismatch(
    job: CustomJob, record: Record, point: Checkpoint | None, rule: TokenCount | None
) -> _Mismatch | None:
    """Measures in evaluation mode, where dropout and BatchNorm make no difference. An error in the
    loss is left for training to report, with its step."""
    losses_given: list[Any] = []

    def watched(model: Any, batch: Any) -> Any:
        result = job.loss(model, batch)
        losses_given[:] = parts_of(result)[:1]
        return result

    config = record.config
    size = 4 if config.slice_size > 1 and config.batch_size >= 4 else 2
    record = replace(
        record, facts=record.facts | {"token_count": rule, "evaluates_in_order": False}
    )
    values = saved_values(point) if point else {}
    with borrowed(job.model, values, bool(config.targets), ()):
        has_narrow_weights, settings = is_narrow(job.model), {"micro_batch_size": size}
        with suppress(CallbackError, OutOfMemoryError):
            learner, data = learner_at(replace(job, loss=watched), record, point, settings)
            examples = [range(len(job.data))]
            groups = [training_examples(0, n + 1, size, examples) for n in range(_EXAMPLES // size)]
            learner.evaluate(data.load(_draws(groups[0], 0)))
            if isinstance(losses_given[0], Weighted):  # the user has said how it splits
                return None
            is_one_loss = size not in losses_given[0].shape
            allowed = rounding(has_narrow_weights, learner.learner.environment())
            allowed = allowed if is_one_loss else max(allowed, _INTERACTION)
            if worst := _worst(learner, data, groups, allowed):
                return _Mismatch(*worst, is_one_loss)
    return None


def _worst(
    learner: Stepper, data: Data, groups: list[list[int]], allowed: float
) -> tuple[float, float] | None:
    """Returns the loss of a group and the mean of its halves', if the groups do not split."""

    def measure(group: list[int], redraw: int) -> NDArray[np.float64]:
        draws, half = _draws(group, redraw), len(group) // 2
        whole, *halves = (
            learner.evaluate(data.load(each)) for each in (draws, draws[:half], draws[half:])
        )
        return np.array([whole.mean_loss(), joined(halves).mean_loss()])

    pairs = np.array([measure(group, 0) for group in groups])
    pairs[~np.isfinite(pairs).all(axis=1)] = 0
    gaps = np.abs(pairs[:, 0] - pairs[:, 1])
    if gaps.mean() <= allowed * np.abs(pairs[:, 0]).mean() + 1e-6:
        return None
    # The halves draw other random numbers than the whole, so only a steady gap counts.
    again = np.array([measure(groups[gaps.argmax()], n + 1) for n in range(_REDRAWS)])
    steady = again[:, 0] - again[:, 1]
    if not abs(steady.mean()) > 3 * steady.std(ddof=1) + allowed * abs(again[:, 0].mean()):
        return None
    whole, halves = again.mean(axis=0)
    return float(whole), float(halves)


def _draws(group: list[int], redraw: int) -> list[Draw]:
    first = redraw * len(group)
    return [Draw(index, 0, Purpose.FIXED_READING, first + at) for at, index in enumerate(group)]
