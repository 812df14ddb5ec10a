"""The training loop. Every model trains here."""

import math
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Data, Journal, Samples, Stepper
from tunebook.core.schedule import Leg, learning_rate
from tunebook.core.settings import Settings
from tunebook.core.streams import Draw


def train(
    settings: Settings,
    data: Data,
    learner: Stepper,
    journal: Journal,
    *,
    start: int,
    legs: Sequence[Leg],
    sample: Callable[[], Samples],
    should_stop: Callable[[], bool],
) -> Iterator[int]:
    """Train on from the state after step `start`, and yield each step once it is recorded.

    Ends at the last step or when asked to stop. Either way, the step reached is saved.
    """

    def due(step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == settings.steps)

    def evaluate(step: int) -> None:
        curves: dict[str, float | list[float]] = {}
        for curve, batches in data.probes().items():
            loaded = map(data.load, batches)
            losses = np.concatenate([(learner.evaluate(b).T * b["weight"]).T for b in loaded])
            if not np.isfinite(losses).all():
                raise _diverged(step, "the evaluation loss", data, data.plan(step or 1))
            mean = losses.mean(axis=0, dtype=np.float64)
            curves[curve] = float(mean.sum())
            if mean.ndim:
                curves[f"{curve}_parts"] = mean.tolist()
        journal.log_losses(step, curves)

    def preview(step: int) -> None:
        if due(step, settings.preview_every) and not journal.has_samples(step):
            journal.save_samples(step, sample())

    def save(step: int) -> None:
        state = learner.state()
        arrays = (*state.weights.values(), *state.optimizer.values())
        if not all(np.isfinite(array).all() for array in arrays):
            raise _diverged(step, "the update", data, data.plan(step))
        journal.save_checkpoint(step, state)

    if start == 0 and settings.evaluate_every:
        evaluate(0)
    preview(start)
    yield start

    step = saved = start
    while step < settings.steps and not should_stop():
        step += 1
        began = time.perf_counter()
        draws = data.plan(step)
        batch = data.load(draws)
        rate = learning_rate(settings, step, legs)
        outcome = learner.step(batch, rate)

        bad = [draw for draw, x in zip(draws, outcome.losses, strict=True) if not np.isfinite(x)]
        if bad:
            raise _diverged(step, "the loss", data, bad)
        if not math.isfinite(outcome.grad_norm):
            raise _diverged(step, "the gradient", data, draws)
        journal.log_step(step, batch, outcome, rate, time.perf_counter() - began)

        # Pruning keeps the best checkpoint, so each one needs a score, written before it is.
        checkpoint = due(step, settings.checkpoint_every) or step == settings.steps
        if due(step, settings.evaluate_every) or (checkpoint and settings.keep_checkpoints):
            evaluate(step)
        if checkpoint:
            save(step)
            saved = step
        preview(step)  # after the save: a preview is slow, and a resume can make it again
        yield step

    if step > saved:
        save(step)


def _diverged(step: int, what: str, data: Data, draws: Sequence[Draw]) -> TunebookError:
    names = ", ".join(dict.fromkeys(data.name(draw) for draw in draws))
    return TunebookError(
        f"step {step}: {what} is not finite; its examples are {names}. Earlier checkpoints are "
        'intact. Start a new run with a lower learning_rate, or resume with precision "float32"'
    )
