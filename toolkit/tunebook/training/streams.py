"""Example order and randomness as pure functions, so that a resume has no state to restore."""

import hashlib
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import cycle, islice
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Item = TypeVar("Item")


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
    # These seed the global generators, for a user's own functions.
    READING = 9
    FIXED_READING = 10
    FORWARD = 11
    SAMPLING = 12
    TAGS = 13
    EVALUATION_ORDER = 14
    ENCODING = 15  # seeds the generators for a preprocessor's functions


def stream(seed: int, purpose: Purpose, position: int) -> np.random.RandomState:
    """Returns the generator for one purpose at one position.

    NumPy freezes RandomState's output across releases and does not freeze Generator's. The batch
    viewer redraws a step's noise, perhaps years later and on another machine.
    """
    key = np.random.SeedSequence(seed, spawn_key=(int(purpose), position))
    return np.random.RandomState(np.random.PCG64(key))


def seed_of(seed: int, purpose: Purpose, position: int) -> int:
    """Returns a 64-bit seed for another library's generator. This is far quicker than a stream."""
    return position_of(f"{seed} {int(purpose)} {position}")


def position_of(name: str) -> int:
    """Returns the position of a layer's or a weight's own stream."""
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8])


def gaussian(seed: int, purpose: Purpose, position: int, shape: tuple[int, ...]) -> Floats:
    return stream(seed, purpose, position).standard_normal(shape).astype(np.float32)


class Draw(NamedTuple):
    """One use of an example: which it is, and where its randomness comes from."""

    example: int
    level: float  # uniform in [0, 1), and spread evenly over a batch
    purpose: Purpose
    position: int
    bucket: int = 0  # of a training draw


def positions(step: int, batch_size: int) -> range:
    """Returns a step's places in the endless stream of shuffled epochs. Steps start at 1."""
    return range((step - 1) * batch_size, step * batch_size)


@lru_cache(maxsize=64)
def _shuffled(seed: int, purpose: Purpose, position: int, count: int) -> NDArray[np.int64]:
    return stream(seed, purpose, position).permutation(count)


def _bucket_turn(seed: int, step: int, counts: Sequence[int]) -> tuple[int, int]:
    """Returns the bucket of a step, and how many steps that bucket has had before.

    In each round, a bucket has a step for each of its examples, so all are seen equally often.
    """
    if len(counts) == 1:
        return 0, step - 1
    rounds, place = divmod(step - 1, sum(counts))
    order = _shuffled(seed, Purpose.BUCKET, rounds, sum(counts))[: place + 1]
    buckets = np.searchsorted(np.cumsum(counts), order, side="right")
    bucket = int(buckets[-1])
    return bucket, rounds * counts[bucket] + int((buckets[:-1] == bucket).sum())


def training_examples(
    seed: int, step: int, batch_size: int, buckets: Sequence[Sequence[int]]
) -> list[int]:
    """Returns a step's examples, all from one bucket. A batch runs on into the bucket's next epoch,
    so none is short."""
    bucket, turn = _bucket_turn(seed, step, [len(examples) for examples in buckets])
    examples, chosen = buckets[bucket], list[int]()
    while len(chosen) < batch_size:
        epoch, place = divmod(turn * batch_size + len(chosen), len(examples))
        order = _shuffled(seed, Purpose.ORDER, bucket << 48 | epoch, len(examples))
        chosen += [examples[at] for at in order[place : place + batch_size - len(chosen)].tolist()]
    return chosen


def training_draws(
    seed: int, step: int, batch_size: int, buckets: Sequence[Sequence[int]]
) -> list[Draw]:
    """Returns a step's examples with their levels.

    Each slot takes its level from its own slice of [0, 1). The levels stay uniform overall, and
    every batch spans the range, which steadies the gradient.
    """
    examples, draws = training_examples(seed, step, batch_size, buckets), []
    bucket, _ = _bucket_turn(seed, step, [len(each) for each in buckets])
    for slot, position in enumerate(positions(step, batch_size)):
        level = (slot + stream(seed, Purpose.LEVEL, position).random_sample()) / batch_size
        draws.append(Draw(examples[slot], level, Purpose.NOISE, position, bucket))
    return draws


Remainder = Literal["keep", "drop", "repeat"]


def epoch_batches(
    seed: int | None,
    epoch: int,
    buckets: Sequence[Sequence[int]],
    batch_size: int,
    ranks: int,
    remainder: Remainder,
) -> list[list[int]]:
    """Returns one epoch as batches, each from one bucket. With no `seed`, they are in order.

    `remainder` is for the examples that fill no batch, and the batches that do not go round the
    `ranks`. To "keep" them, it halves batches until they do go round, or until none can be halved.
    """
    batches = []
    for bucket, examples in enumerate(buckets):
        order = list(examples)
        if seed is not None:
            places = stream(seed, Purpose.ORDER, bucket << 48 | epoch).permutation(len(order))
            order = [order[at] for at in places.tolist()]
        order = _evened(order, batch_size, remainder)
        batches += [order[at : at + batch_size] for at in range(0, len(order), batch_size)]
    batches.sort()
    if seed is not None:
        places = stream(seed, Purpose.BUCKET, epoch).permutation(len(batches))
        batches = [batches[at] for at in places.tolist()]
    while remainder == "keep" and len(batches) % ranks and max(map(len, batches)) > 1:
        at = max(range(len(batches)), key=lambda number: (len(batches[number]), number))
        half = len(batches[at]) // 2
        batches[at : at + 1] = batches[at][:half], batches[at][half:]
    return _evened(batches, ranks, remainder)


def _evened(items: list[Item], size: int, remainder: Remainder) -> list[Item]:
    if remainder == "drop":
        return items[: len(items) - len(items) % size]
    if remainder == "repeat":
        return [*items, *islice(cycle(items), -len(items) % size)]
    return items


def fixed_draws(count: int, size: int) -> list[Draw]:
    """Returns `size` draws at evenly spaced levels, spread over `count` examples."""
    stride = max(count / size, 1)
    return [
        Draw(int(index * stride) % count, (index + 0.5) / size, Purpose.FIXED_NOISE, index)
        for index in range(size)
    ]


def representative_batches(count: int, most: int, size: int) -> list[list[int]]:
    """Returns up to `most` of `count` examples, in batches that are the same in every run.

    Each is drawn from its own stretch of the data, and the batches are dealt at random. So both
    the whole and each batch stand for the data, whether it is sorted by class or interleaved.
    """
    chance = stream(0, Purpose.EVALUATION_ORDER, 0)
    edges = np.arange(min(most, count) + 1) * count // min(most, count)
    chosen = chance.permutation(chance.randint(edges[:-1], edges[1:], dtype=np.int64)).tolist()
    return sorted(sorted(chosen[at : at + size]) for at in range(0, len(chosen), size))
