"""The training loop of every torch and MLX model. A Keras model trains in Keras's own `fit`."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np

from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig
from tunebook.training.streams import Draw
from tunebook.training.task import (
    AHEAD,
    WEIGHT_OF,
    Arrays,
    CallbackError,
    Data,
    DivergedError,
    Evaluation,
    Files,
    HeldOut,
    Outcome,
    Pending,
    Read,
    Stepper,
    Writer,
    awaited,
    joined,
    mean_metrics,
)


def train(
    config: TrainingConfig,
    data: Data,
    learner: Stepper,
    writer: Writer,
    *,
    start: int,
    rate: Callable[[int], float],
    must_save: Collection[int],
    sample: Callable[[], Files] | None,
    evaluate: Callable[[int], Evaluation],
    evaluates_checkpoints: bool,
    is_best: Callable[[int], bool],
    should_stop: Callable[[int], bool],
    loads_ahead: bool = False,
    read: Read | None = None,
) -> Iterator[int]:
    """Trains on from the state after step `start`, and yields each step that it has taken.

    It ends at the last step, or when asked to stop. Either way, the step reached is saved.
    So is each step whose evaluation `is_best`. A step that its device has not finished is logged
    once the next has begun, or before anything else is written, so that a GPU always has work.
    Batches come from any `read`. Otherwise, with `loads_ahead`, another thread builds the next
    batch during each step, and at no other time.
    """

    def due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == config.steps)

    batches = read and read(map(data.plan, range(start + 1, config.steps + 1)))

    def load(step: int) -> tuple[list[Draw], Arrays]:
        if batches:
            return next(batches)
        draws = data.plan(step)
        return draws, data.load(draws)

    coming: list[tuple[list[Draw], Arrays]] = []
    unlogged: list[tuple[int, list[Draw], Arrays, Pending, float]] = []  # at most one step

    def load_ahead(step: int) -> None:
        with suppress(Exception):  # its own step then builds it, and meets any error itself
            coming.append(load(step))

    def take_step(step: int) -> None:
        began = time.perf_counter()
        try:
            draws, batch = coming.pop() if coming else load(step)
            has_next = loads_ahead and step < config.steps
            try:
                with _meanwhile(load_ahead, step + 1) if has_next else nullcontext():
                    pending = learner.begin_step(batch, rate(step))
            except RuntimeError as error:  # as from the backward pass, where no line is the user's
                error.add_note(f"This was step {step}, whose examples are {_names(data, draws)}.")
                raise
            seconds = time.perf_counter() - began
        finally:
            log()  # the step before, whose divergence would explain an error in this one
        unlogged.append((step, draws, batch, pending, seconds))
        if isinstance(pending, Outcome):
            log()

    def log() -> None:
        if not unlogged:
            return
        step, draws, batch, pending, seconds = unlogged.pop()
        began = time.perf_counter()
        outcome = awaited(pending)
        if not (is_finite := np.isfinite(outcome.losses)).all():
            raise _diverged(step, "the loss", data, list(compress(draws, ~is_finite)))
        if not math.isfinite(outcome.grad_norm):
            raise _diverged(step, "the gradient", data, draws)
        writer.log_step(step, batch, outcome, seconds + time.perf_counter() - began)

    def preview(step: int) -> None:
        if sample and due(step, config.preview_every) and not writer.has_samples(step):
            log()
            writer.save_samples(step, sample())

    def save(step: int) -> None:
        log()
        state = learner.state(deferred=True)
        arrays = (*state.weights.values(), *state.optimizer.values())
        if not all(np.isfinite(array).all() for array in arrays):
            raise _diverged(step, "the update", data, data.plan(step))
        writer.save_checkpoint(step, state)

    step = saved = start
    try:
        if start == 0 and config.evaluate_every:
            writer.log_evaluation(0, evaluate(0))
        preview(start)
        yield start

        while step < config.steps and not should_stop(step):
            step += 1
            take_step(step)
            checkpoint = due(step, config.checkpoint_every) or step == config.steps
            # Pruning keeps the best checkpoint, so its score is written before it is.
            if due(step, config.evaluate_every) or (checkpoint and evaluates_checkpoints):
                log()
                writer.log_evaluation(step, evaluate(step))
                checkpoint = checkpoint or is_best(step)
            if checkpoint or step in must_save:
                save(step)
                saved = step
            preview(step)  # after the save: a preview is slow, and a resume can make it again
            yield step
    except CallbackError as error:
        raise TunebookError(f"step {step}: {error}") from error.__cause__

    if step > saved:
        save(step)


@contextmanager
def _meanwhile(load: Callable[[int], None], step: int) -> Iterator[None]:
    thread = threading.Thread(target=load, args=[step], name=AHEAD)
    thread.start()
    try:
        yield
    finally:
        thread.join()


def evaluate(
    step: int,
    data: Data,
    learner: Stepper,
    more: Callable[[], Mapping[str, float]] | None = None,
    read: Read | None = None,
) -> Evaluation:
    """Measures each curve's loss, the parts of that loss if it has any, the named metrics and any
    `more`. A set in which nothing counts leaves a gap in its curve, where a 0 would pass for the
    best."""
    numbers: dict[str, Any] = {}
    metrics, names, held_out = dict[str, float](), set[str](), None
    for curve, batches in data.evaluation_batches().items():
        outcomes = []
        for draws, batch in read(batches) if read else ((d, data.load(d)) for d in batches):
            outcome = learner.evaluate(batch)
            weighted = (outcome.losses.T * batch["weight"]).T
            bad = [d for d, x in zip(draws, weighted, strict=True) if not np.isfinite(x).all()]
            if bad:
                raise _diverged(step, f"the evaluation loss ({curve})", data, bad)
            outcomes.append(replace(outcome, losses=weighted))
        whole, prefix = joined(outcomes), curve.removesuffix("loss")
        if whole.has_weight:
            mean = whole.mean_loss()
            numbers[curve] = float(mean.sum())
            if mean.ndim:
                numbers[f"{curve}_parts"] = mean.tolist()
        metrics |= mean_metrics(whole, prefix)
        names |= {curve, *(prefix + k for k in whole.metrics if not k.startswith(WEIGHT_OF))}
        if curve == "held_out_loss":
            held_out = _by_example(batches, whole)
    for name, value in (more() if more else {}).items():
        if f"fixed_{name}" in names:
            raise CallbackError(f"`evaluate` and `loss` both give {name!r}; rename one of them")
        names.add(name)
        if math.isfinite(value):
            metrics[name] = value
    if metrics:
        numbers["metrics"] = metrics
    return Evaluation(numbers, frozenset(names), held_out)


def _by_example(batches: list[list[Draw]], whole: Outcome) -> HeldOut:
    """A metric that only some passes gave has no row for each example, and is left out."""
    examples = np.array([draw.example for draws in batches for draw in draws])
    assert whole.passes is not None
    measured = {name: rows for name, rows in whole.metrics.items() if len(rows) == len(examples)}
    losses = whole.losses.reshape(len(examples), -1).sum(axis=1)
    return HeldOut(examples, whole.passes, {"loss": losses, **measured})


def _diverged(step: int, what: str, data: Data, draws: Sequence[Draw]) -> TunebookError:
    looked_at = step + (what not in ("the loss", "the gradient"))  # the rest follow its update
    return DivergedError(
        f"step {step}: {what} is not finite; its examples are {_names(data, draws)}. Any earlier "
        f"checkpoints are intact. `run.at({looked_at})` shows the layer where it arose, and "
        "`run.branch` goes on from an earlier step with a lower learning_rate. If this run is in "
        '16 bits, resume with precision "float32"'
    )


def _names(data: Data, draws: Sequence[Draw]) -> str:
    return ", ".join(dict.fromkeys(map(data.name, draws)))
