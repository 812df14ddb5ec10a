"""The learning rate as a function of the step."""

import math
from collections.abc import Sequence

from tunebook.core.settings import Settings

# (step, total): up to and including `step`, the run was heading for `total` steps.
Leg = tuple[int, int]


def learning_rate(settings: Settings, step: int, legs: Sequence[Leg] = ()) -> float:
    """The rate of a step. Warm-up reaches the full rate at its last step; no step has rate 0."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.learning_rate
    total = next((total for last, total in legs if step <= last), settings.steps)
    done = (step - 1 - settings.warmup_steps) / (total - settings.warmup_steps)
    return settings.learning_rate * (1 + math.cos(math.pi * done)) / 2


def close_leg(legs: Sequence[Leg], step: int, total: int) -> tuple[Leg, ...]:
    """The legs after a run at `step` gives up `total` for another length.

    A cosine depends on the total, so the old totals are kept: a replay from an early checkpoint
    then meets the rates that those steps had the first time.
    """
    current = next((old for last, old in legs if step <= last), total)
    return (*(leg for leg in legs if leg[0] < step), (step, current)) if step else ()
