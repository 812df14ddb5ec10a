"""Example order and randomness as pure functions, so that a resume has no state to restore."""

from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class Purpose(IntEnum):
    """Each use of randomness has its own stream. Stored runs depend on these numbers."""

    ORDER = 0
    LEVEL = 1
    NOISE = 2
    FIXED_NOISE = 3
    INITIAL_WEIGHTS = 4


def stream(seed: int, purpose: Purpose, position: int) -> np.random.RandomState:
    """The generator for one purpose at one position.

    NumPy freezes RandomState's output across releases and does not freeze Generator's. The batch
    viewer redraws a step's noise, perhaps years later and on another machine.
    """
    key = np.random.SeedSequence(seed, spawn_key=(int(purpose), position))
    return np.random.RandomState(np.random.PCG64(key))


def gaussian(seed: int, purpose: Purpose, position: int, shape: tuple[int, ...]) -> Floats:
    return stream(seed, purpose, position).standard_normal(shape).astype(np.float32)


@dataclass(frozen=True)
class Draw:
    """One example as it is used once: which it is, how much noise it gets, and from where."""

    example: int
    level: float  # in [0, 1); the model family turns it into a timestep
    purpose: Purpose
    position: int


def positions(step: int, batch_size: int) -> range:
    """Where a step's examples stand in the endless stream of shuffled epochs. Steps start at 1."""
    return range((step - 1) * batch_size, step * batch_size)


@lru_cache(maxsize=4)
def _epoch(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return stream(seed, Purpose.ORDER, epoch).permutation(count)


def training_draws(seed: int, step: int, batch_size: int, count: int) -> list[Draw]:
    """A step's draws from `count` examples. A batch runs on into the next epoch, so none is short.

    Each slot takes its noise level from its own slice of [0, 1). The levels stay uniform overall,
    and every batch spans the range, which steadies the gradient.
    """
    draws = []
    for slot, position in enumerate(positions(step, batch_size)):
        epoch, place = divmod(position, count)
        level = (slot + stream(seed, Purpose.LEVEL, position).random_sample()) / batch_size
        draws.append(Draw(int(_epoch(seed, epoch, count)[place]), level, Purpose.NOISE, position))
    return draws


def fixed_draws(count: int, size: int) -> list[Draw]:
    """`size` draws at evenly spaced noise levels, spread over `count` examples."""
    stride = max(count / size, 1)
    return [
        Draw(int(index * stride) % count, (index + 0.5) / size, Purpose.FIXED_NOISE, index)
        for index in range(size)
    ]
