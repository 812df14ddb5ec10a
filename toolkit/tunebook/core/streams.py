"""Example order and randomness as pure functions, so that a resume has no state to restore."""

import hashlib
from collections.abc import Sequence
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
    BUCKET = 5
    CHOICE = 6  # of crop, flip and caption
    CLASS_PICTURE = 7
    CLASS_NOISE = 8


def stream(seed: int, purpose: Purpose, position: int) -> np.random.RandomState:
    """The generator for one purpose at one position.

    NumPy freezes RandomState's output across releases and does not freeze Generator's. The batch
    viewer redraws a step's noise, perhaps years later and on another machine.
    """
    key = np.random.SeedSequence(seed, spawn_key=(int(purpose), position))
    return np.random.RandomState(np.random.PCG64(key))


def position_of(name: str) -> int:
    """Of a layer's or a weight's own stream."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def gaussian(seed: int, purpose: Purpose, position: int, shape: tuple[int, ...]) -> Floats:
    return stream(seed, purpose, position).standard_normal(shape).astype(np.float32)


@dataclass(frozen=True)
class Draw:
    """One example as it is used once: which it is, how much noise it gets, and from where."""

    example: int  # negative for a class picture
    level: float  # in [0, 1); the model family turns it into a timestep
    purpose: Purpose
    position: int


def positions(step: int, batch_size: int) -> range:
    """Where a step's examples stand in the endless stream of shuffled epochs. Steps start at 1."""
    return range((step - 1) * batch_size, step * batch_size)


@lru_cache(maxsize=64)
def _shuffled(seed: int, purpose: Purpose, position: int, count: int) -> NDArray[np.int64]:
    return stream(seed, purpose, position).permutation(count)


def _bucket_turn(seed: int, step: int, counts: Sequence[int]) -> tuple[int, int]:
    """The bucket of a step, and how many steps that bucket has had before.

    In each round, a bucket has a step for each of its examples, so all are seen equally often.
    """
    if len(counts) == 1:
        return 0, step - 1
    rounds, place = divmod(step - 1, sum(counts))
    order = _shuffled(seed, Purpose.BUCKET, rounds, sum(counts))[: place + 1]
    buckets = np.searchsorted(np.cumsum(counts), order, side="right")
    bucket = int(buckets[-1])
    return bucket, rounds * counts[bucket] + int((buckets[:-1] == bucket).sum())


def training_draws(
    seed: int, step: int, batch_size: int, buckets: Sequence[Sequence[int]]
) -> list[Draw]:
    """A step's draws, all from one bucket. A batch runs on into the bucket's next epoch, so none
    is short.

    Each slot takes its noise level from its own slice of [0, 1). The levels stay uniform overall,
    and every batch spans the range, which steadies the gradient.
    """
    bucket, turn = _bucket_turn(seed, step, [len(examples) for examples in buckets])
    examples, draws = buckets[bucket], []
    for slot, position in enumerate(positions(step, batch_size)):
        epoch, place = divmod(turn * batch_size + slot, len(examples))
        order = _shuffled(seed, Purpose.ORDER, bucket << 48 | epoch, len(examples))
        level = (slot + stream(seed, Purpose.LEVEL, position).random_sample()) / batch_size
        draws.append(Draw(examples[order[place]], level, Purpose.NOISE, position))
    return draws


def class_draws(seed: int, draws: Sequence[Draw], examples: Sequence[int]) -> list[Draw]:
    """A class picture to go with each draw, at a noise level of its own."""
    partners = []
    for slot, draw in enumerate(draws):
        pick, jitter = stream(seed, Purpose.CLASS_PICTURE, draw.position).random_sample(2)
        example, level = examples[int(pick * len(examples))], (slot + jitter) / len(draws)
        partners.append(Draw(example, level, Purpose.CLASS_NOISE, draw.position))
    return partners


def fixed_draws(count: int, size: int) -> list[Draw]:
    """`size` draws at evenly spaced noise levels, spread over `count` examples."""
    stride = max(count / size, 1)
    return [
        Draw(int(index * stride) % count, (index + 0.5) / size, Purpose.FIXED_NOISE, index)
        for index in range(size)
    ]
