import numpy as np
import pytest
import torch
from diffusers.optimization import get_cosine_schedule_with_warmup

import tunebook as tb
from tests.helpers import assert_same_bits


def test_warm_up_then_constant(configure):
    run = tb.fit(configure(learning_rate=0.004, warmup_steps=4, schedule="constant"))
    assert run.metrics()["learning_rate"] == pytest.approx([0.001, 0.002, 0.003, *[0.004] * 3])


def test_cosine_follows_the_one_in_diffusers(configure):
    run = tb.fit(configure(learning_rate=0.01, warmup_steps=2, steps=9, schedule="cosine"))
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    factor = get_cosine_schedule_with_warmup(optimizer, 2, 9).lr_lambdas[0]
    # Theirs spends step 1 at rate 0; our warm-up begins one notch higher.
    expected = [0.005, 0.01, *(0.01 * factor(index) for index in range(2, 9))]
    assert run.metrics()["learning_rate"] == pytest.approx(expected)


def test_a_replay_of_an_extended_cosine_run_meets_the_same_rates(configure, tmp_path):
    extended = tb.resume(tb.fit(configure(schedule="cosine")), steps=9)
    extended = tb.resume(extended, steps=12)
    rates = extended.metrics()["learning_rate"]
    assert (np.diff(rates[2:]) > 0).nonzero()[0].tolist() == [3, 6]  # it rises at each extension
    assert_same_bits(tb.resume(extended.checkpoints()[2], out=tmp_path / "replay"), extended)
