"""The learning rate as a function of the step."""

import math
from collections.abc import Sequence

from tunebook.training.config import TrainingConfig

# (step, total): up to and including `step`, the run was heading for `total` steps.
Segment = tuple[int, int]


def learning_rate(config: TrainingConfig, step: int, segments: Sequence[Segment] = ()) -> float:
    """Returns the rate of a step. Warm-up reaches the full rate at its last step, and no step has
    a rate of 0."""
    if step <= config.warmup_steps:
        return config.learning_rate * step / config.warmup_steps
    if config.schedule == "constant":
        return config.learning_rate
    total = next((total for last, total in segments if step <= last), config.steps)
    length = total - config.warmup_steps
    done = (step - 1 - config.warmup_steps) * (config.restarts + 1) % length / length
    if config.schedule == "linear":
        return config.learning_rate * (1 - done)
    return config.learning_rate * (1 + math.cos(math.pi * done)) / 2


def group_rate(config: TrainingConfig, rate: float, peak: float) -> float:
    """Returns the rate of a parameter group that has its own peak, when the run's is `rate`."""
    return rate if peak == config.learning_rate else peak * (rate / config.learning_rate)


def close_segment(segments: Sequence[Segment], step: int, total: int) -> tuple[Segment, ...]:
    """Returns the segments after a run at `step` gives up `total` for another length.

    A falling rate depends on the total, so the old totals are kept: a replay from an early
    checkpoint then meets the rates that those steps had the first time.
    """
    current = next((old for last, old in segments if step <= last), total)
    return (*(each for each in segments if each[0] < step), (step, current)) if step else ()
