"""The training loop of every torch and MLX model. A Keras model trains in Keras's own `fit`."""

import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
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
    Stepper,
    Writer,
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
) -> Iterator[int]:
    """Trains on from the state after step `start`, and yields each step once it is recorded.

    It ends at the last step, or when asked to stop. Either way, the step reached is saved.
    So is each step whose evaluation `is_best`.
    With `loads_ahead`, another thread builds the next batch during each step, and at no other time.
    """

    def due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == config.steps)

    def load(step: int) -> tuple[list[Draw], Arrays]:
        draws = data.plan(step)
        return draws, data.load(draws)

    coming: list[tuple[list[Draw], Arrays]] = []

    def load_ahead(step: int) -> None:
        with suppress(Exception):  # its own step then builds it, and meets any error itself
            coming.append(load(step))

    def take_step(step: int) -> None:
        began = time.perf_counter()
        draws, batch = coming.pop() if coming else load(step)
        try:
            has_next = loads_ahead and step < config.steps
            with _meanwhile(load_ahead, step + 1) if has_next else nullcontext():
                outcome = learner.step(batch, rate(step))
        except RuntimeError as error:  # as from the backward pass, where no line is the user's
            error.add_note(f"This was step {step}, whose examples are {_names(data, draws)}.")
            raise
        bad = [draw for draw, x in zip(draws, outcome.losses, strict=True) if not math.isfinite(x)]
        if bad:
            raise _diverged(step, "the loss", data, bad)
        if not math.isfinite(outcome.grad_norm):
            raise _diverged(step, "the gradient", data, draws)
        writer.log_step(step, batch, outcome, time.perf_counter() - began)

    def preview(step: int) -> None:
        if sample and due(step, config.preview_every) and not writer.has_samples(step):
            writer.save_samples(step, sample())

    def save(step: int) -> None:
        state = learner.state()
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
    slice_size: int,
    more: Callable[[], Mapping[str, float]] | None = None,
) -> Evaluation:
    """Measures each curve's loss, the parts of that loss if it has any, the named metrics and any
    `more`. A set in which nothing counts leaves a gap in its curve, where a 0 would pass for the
    best."""
    numbers: dict[str, Any] = {}
    metrics, names, held_out = dict[str, float](), set[str](), None
    for curve, batches in data.evaluation_batches().items():
        outcomes = []
        for draws in batches:
            batch = data.load(draws)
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
            held_out = _by_example(batches, whole, slice_size)
    for name, value in (more() if more else {}).items():
        if f"fixed_{name}" in names:
            raise CallbackError(f"`evaluate` and `loss` both give {name!r}; rename one of them")
        names.add(name)
        if math.isfinite(value):
            metrics[name] = value
    if metrics:
        numbers["metrics"] = metrics
    return Evaluation(numbers, frozenset(names), held_out)


def _by_example(batches: list[list[Draw]], whole: Outcome, slice_size: int) -> HeldOut:
    """A metric that only some passes gave has no row for each example, and is left out."""
    examples = np.array([draw.example for draws in batches for draw in draws])
    passes = np.cumsum([row % slice_size == 0 for draws in batches for row in range(len(draws))])
    measured = {name: rows for name, rows in whole.metrics.items() if len(rows) == len(examples)}
    losses = whole.losses.reshape(len(examples), -1).sum(axis=1)
    return HeldOut(examples, passes, {"loss": losses, **measured})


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
