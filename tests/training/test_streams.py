import random

import numpy as np

from tunebook.training.streams import Purpose, fixed_draws, gaussian, training_draws


def draws(seed, steps, batch_size, count):
    return [
        d
        for step in range(1, steps + 1)
        for d in training_draws(seed, step, batch_size, [range(count)])
    ]


def test_every_epoch_has_every_example_once_at_any_batch_size():
    choose = random.Random(0).randint
    for _ in range(30):
        seed, batch_size, count = choose(0, 2**40), choose(1, 9), choose(1, 12)
        order = [draw.example for draw in draws(seed, 3 * count, batch_size, count)]
        for start in range(0, len(order), count):
            assert sorted(order[start : start + count]) == list(range(count))
        assert order == [draw.example for draw in draws(seed, len(order), 1, count)]


def test_epochs_and_seeds_are_shuffled_differently():
    first, second = np.reshape([d.example for d in draws(0, 2, 20, 20)], (2, 20)).tolist()
    assert first != second
    assert first != [d.example for d in draws(1, 1, 20, 20)]


def test_each_batch_spans_the_noise_levels_and_each_example_meets_them_all():
    found = draws(0, 500, 4, 4)
    levels = np.reshape([draw.level for draw in found], (-1, 4))
    assert (np.floor(levels * 4) == [0, 1, 2, 3]).all()
    for example in range(4):
        own = np.sort([draw.level for draw in found if draw.example == example])
        assert np.abs(own - np.linspace(0, 1, len(own))).max() < 0.08


def test_buckets_never_mix_and_every_example_is_seen_equally_often():
    choose = random.Random(1).randint
    for _ in range(30):
        seed, batch_size = choose(0, 2**40), choose(1, 5)
        buckets = [[100 * b + i for i in range(choose(1, 6))] for b in range(choose(2, 4))]
        everything = sorted(example for bucket in buckets for example in bucket)
        for first in (1, 1 + 7 * len(everything)):
            steps = range(first, first + len(everything))
            batches = [
                [d.example for d in training_draws(seed, s, batch_size, buckets)] for s in steps
            ]
            assert all(len({example // 100 for example in batch}) == 1 for batch in batches)
            assert sorted(np.ravel(batches)) == sorted(everything * batch_size)


def test_no_two_streams_collide():
    keys = [(seed, purpose, at) for seed in range(4) for purpose in Purpose for at in range(4)]
    assert len({gaussian(*key, (4,)).tobytes() for key in keys}) == len(keys)


def test_fixed_draws_share_a_small_folder_evenly_and_spread_over_a_large_one():
    assert np.bincount([draw.example for draw in fixed_draws(5, 20)]).tolist() == [4] * 5
    assert [draw.example for draw in fixed_draws(1000, 20)] == list(range(0, 1000, 50))
