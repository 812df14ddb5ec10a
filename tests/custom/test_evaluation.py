"""Evaluation and the ranking stand for the data, however it is sorted, as it is now."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import tunebook as tb
from tests.custom.models import assert_equal
from tunebook.views.ranking import HARD


def linear(inputs=2, outputs=2):
    torch.manual_seed(0)
    return torch.nn.Linear(inputs, outputs)


def loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1], reduction="none")


@pytest.mark.parametrize("count", [64, 320, 3200])
@pytest.mark.parametrize("order", ["sorted", "interleaved"])
def test_the_fixed_examples_and_the_held_out_batches_have_every_class(train, count, order):
    labels = np.arange(count) % 2 if order == "interleaved" else np.arange(count) * 2 // count
    data, batches = [(np.ones(2, "f4"), label) for label in labels], []

    def watched(model, batch):
        batches.extend([] if model.training else [batch[1].tolist()])
        return loss(model, batch)

    train(linear(), data, watched, held_out=data, steps=1, batch_size=16)
    fixed, held_out = Counter(batches[0] + batches[1]), batches[2 : 2 + count // 16]
    assert min(fixed[0], fixed[1]) >= 10
    assert Counter(label for batch in held_out for label in batch) == Counter(labels.tolist())
    assert all(len(set(batch)) == 2 for batch in held_out)


@pytest.mark.parametrize("wrong", [0, 1, 4, 12])
def test_every_wrong_label_is_flagged_until_it_is_corrected(train, wrong):
    inputs = np.random.default_rng(wrong).standard_normal((64, 2), np.float32)
    inputs[:, 0] += 3 * np.sign(inputs[:, 0])
    right, flipped = (inputs[:, 0] > 0).astype(int), set(range(0, 5 * wrong, 5))
    labels = [label ^ (at in flipped) for at, label in enumerate(right)]
    keys = {"batch_size": 8, "learning_rate": 0.05, "checkpoint_every": 80}

    def flagged(labels, **more):
        run = train(linear(), list(zip(inputs, labels, strict=True)), loss, **keys | more)
        return {rank.index for rank in run.ranking() if HARD in rank.flags}

    assert flagged(labels, steps=80) == flipped
    assert not flagged(right, steps=160, accept_changed_data=True) & flipped


@pytest.mark.parametrize("first", [0, 2])
def test_a_folder_copied_while_it_trained_resumes_to_the_whole_curve(
    train, tmp_path, at_step, first
):
    """The log is copied first, and the checkpoints some steps later."""
    live, copy = tmp_path / "live", tmp_path / "copy"
    at_step(first + 1, lambda: shutil.copytree(live, copy))
    at_step(
        7, lambda: shutil.copytree(live / "_checkpoints", copy / "_checkpoints", dirs_exist_ok=True)
    )
    straight = train(name="live")
    with pytest.warns(tb.TunebookWarning, match=f"going back to step {first}"):
        run = train(name="copy")
    assert run.metrics()["loss"].tolist() == straight.metrics()["loss"].tolist()
    assert run.fixed_loss() == straight.fixed_loss()
    assert_equal(run.adapter().weights, straight.adapter().weights)
