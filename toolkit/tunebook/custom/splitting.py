"""Checking that micro-batches and workers leave a user's objective as it is: that the loss of some
examples is the mean of the losses of their two halves, and so is its gradient."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunebook.backends import frameworks
from tunebook.backends.memory import OutOfMemoryError
from tunebook.custom.data import buckets_of
from tunebook.custom.loading import borrowed, is_narrow, learner_at, rounding, saved_values
from tunebook.custom.objective import TokenCount, Weighted, holds_causal_model, parts_of
from tunebook.custom.record import CustomRecord
from tunebook.custom.task import UserCode
from tunebook.errors import TunebookError
from tunebook.runs.checkpoints import Checkpoint
from tunebook.training.streams import Draw, Purpose, training_examples
from tunebook.training.task import LOSS_WEIGHT, CallbackError, Data, Outcome, Stepper, joined

_EXAMPLES, _LARGER_GROUP = 32, 4
_REDRAWS = 8  # of a loss's own random numbers, to tell how much it varies by itself
_INTERACTION = 5e-2  # examples that depend on each other, as in a contrastive loss, differ by more
_GRADIENT_ROUNDING = 5e-2
_ALIGNED = 0.9  # the least cosine between a gap and the line through the halves' gradients
_Pair = NDArray[np.float64]  # two numbers that are equal if a group splits


class _Mismatch(NamedTuple):
    cause: str
    is_one_loss: bool


def token_count_that_splits(
    code: UserCode, record: CustomRecord, point: Checkpoint | None
) -> TokenCount | None:
    """Returns the way of counting tokens under which the loss splits, the record's own if that
    will do. Raises if there is none."""
    own: TokenCount | None = record.token_count
    config = record.config
    # Only its loss can tell whether a model around a causal one shifts its labels. That matters to
    # evaluations even if no step is cut. A run keeps the answer that it began with.
    if own and not point and holds_causal_model(code.model):
        other: TokenCount = "shifted labels" if own == "labels" else "labels"
        if _gap(code, record, other) < _gap(code, record, own) / 2:
            own = other
    if config.slice_size >= config.batch_size or not (found := _mismatch(code, record, point, own)):
        return own
    cure = "make each example's loss independent of the others, and of their padding"
    if found.is_one_loss:
        cure = "give a loss for each example, or for a mean over tokens, tb.weighted(loss, count)"
        rules: list[TokenCount | None] = ["shifted labels", "labels", None]
        for rule in rules:
            if rule != own and not _mismatch(code, record, point, rule):
                return rule
    cause = "micro_batch_size" if config.workers == 1 else "The workers' micro-batches"
    raise TunebookError(
        f"{cause} would change what is trained: {found.cause}. Compute the whole batch at once, or "
        f"{cure}"
    )


def why_not_split(code: UserCode, record: CustomRecord, point: Checkpoint | None) -> str:
    """Returns how the loss is seen not to split, if it is."""
    found = _mismatch(code, record, point, record.token_count)
    return found.cause if found else ""


def _mismatch(
    code: UserCode, record: CustomRecord, point: Checkpoint | None, rule: TokenCount | None
) -> _Mismatch | None:
    """Measures in evaluation mode, where dropout and BatchNorm make no difference. An error in the
    loss is left for training to report, with its step. A gradient that cannot be taken, as in a
    model that trains no matrix, is not compared."""
    losses_given: list[Any] = []
    gradients: list[Any] = []
    takes_gradient = False

    def watched(model: Any, batch: Any) -> Any:
        if takes_gradient:
            loss, gradient = frameworks.of(model).with_last_gradient(
                model, lambda: parts_of(code.loss(model, batch))[0].mean()
            )
            gradients.append(frameworks.as_array(gradient).astype(np.float64).ravel())
            return loss
        result = code.loss(model, batch)
        losses_given[:] = parts_of(result)[:1]
        return result

    config = record.config
    groups, record = _groups(code, record), _counting(record, rule)
    size = len(groups[0])
    values = saved_values(point) if point else {}
    with borrowed(code.model, values, bool(config.targets)):
        has_narrow_weights, settings = (
            is_narrow(code.model),
            {"micro_batch_size": size, "compile": False},
        )
        with suppress(CallbackError, OutOfMemoryError):
            learner, data = learner_at(replace(code, loss=watched), record, point, settings)
            learner.evaluate(data.load(_draws(groups[0], 0)))
            if isinstance(losses_given[0], Weighted):  # the user has said how it splits
                return None
            is_one_loss = size not in losses_given[0].shape
            allowed = rounding(has_narrow_weights, learner.learner.environment())
            allowed = allowed if is_one_loss else max(allowed, _INTERACTION)

            outcomes = partial(_outcomes, learner, data)
            if worst := _worst(lambda *at: _losses(*outcomes(*at)), groups, allowed):
                cause = (
                    f"`loss` is {worst[0]:.4g} for some examples together, and {worst[1]:.4g} as "
                    "the mean of their halves"
                )
                return _Mismatch(cause, is_one_loss)
            # Under a new head all losses are alike, and so are their means, however weighted.
            takes_gradient = is_one_loss
            if is_one_loss and _worst(
                lambda *at: _pull(gradients, outcomes(*at)), groups, _GRADIENT_ROUNDING
            ):
                cause = (
                    "the gradient of `loss` for some examples together is not the mean of their "
                    "halves', as when it has class weights or is a mean over tokens"
                )
                return _Mismatch(cause, is_one_loss)
    return None


def _gap(code: UserCode, record: CustomRecord, rule: TokenCount) -> float:
    """Returns how far the first model's losses are from the means of their halves, under a rule. An
    untrained model's losses are so alike that a wrong rule may pass for rounding, so only two rules
    side by side show it. It is not a number if the loss cannot be measured."""
    groups, settings = _groups(code, record), {"micro_batch_size": _LARGER_GROUP, "compile": False}
    with (
        borrowed(code.model, {}, bool(record.config.targets)),
        suppress(CallbackError, OutOfMemoryError),
    ):
        learner, data = learner_at(code, _counting(record, rule), None, settings)
        pairs = np.array([_losses(*_outcomes(learner, data, group, 0)) for group in groups])
        return float(np.nansum(np.abs(pairs[:, 0] - pairs[:, 1])))
    return math.nan


def _groups(code: UserCode, record: CustomRecord) -> list[list[int]]:
    config, examples = record.config, buckets_of(code.data)
    size = _LARGER_GROUP if config.slice_size > 1 and config.batch_size >= _LARGER_GROUP else 2
    return [training_examples(0, n + 1, size, examples) for n in range(_EXAMPLES // size)]


def _counting(record: CustomRecord, rule: TokenCount | None) -> CustomRecord:
    return replace(record, token_count=rule, evaluates_in_order=False, pass_costs={})


def _outcomes(learner: Stepper, data: Data, group: list[int], redraw: int) -> list[Outcome]:
    """Returns the outcomes of a group and of its two halves."""
    draws, half = _draws(group, redraw), len(group) // 2
    return [learner.evaluate(data.load(each)) for each in (draws, draws[:half], draws[half:])]


def _losses(whole: Outcome, *halves: Outcome) -> _Pair:
    return np.array([whole.mean_loss(), joined(halves).mean_loss()])


def _pull(gradients: list[Any], outcomes: list[Outcome]) -> _Pair:
    """Returns the size of the halves' gradients, with and without how far the whole's is pulled
    towards one half. A gap that points elsewhere is rounding, or the loss's own random numbers."""
    whole, first, second = gradients[-3:]
    one, other = (np.sum(each.metrics.get(LOSS_WEIGHT, 1)) for each in outcomes[1:])
    apart = first - second
    gap = whole - second - apart * one / (one + other or 1)
    size = (np.linalg.norm(first) + np.linalg.norm(second)) / 2
    along = gap @ apart / (np.linalg.norm(apart) or 1)
    return np.array([size + along * (abs(along) > _ALIGNED * np.linalg.norm(gap)), size])


def _worst(
    measure: Callable[[list[int], int], _Pair], groups: list[list[int]], allowed: float
) -> tuple[float, float] | None:
    """Returns the pair that `measure` gives for the worst group, if the groups do not split."""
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
