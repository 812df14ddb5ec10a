"""A job's own cut of its batch, and a step of any size, against arithmetic done by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.helpers import ON_MLX
from tunebook import backends
from tunebook.backends.frameworks import as_array
from tunebook.backends.torch import distributed
from tunebook.launch.batch_shards import sharded
from tunebook.training.config import TrainingConfig
from tunebook.training.task import LOSS_WEIGHT, MicroBatch, State, Task
from tunebook.training.workers import Workers

BACKENDS = ["torch", pytest.param("mlx", marks=ON_MLX)]
CHANCE = np.random.default_rng(0)
START = CHANCE.normal(size=(1, 3)).astype(np.float32)
BATCH = {
    "x": CHANCE.normal(size=(6, 3)).astype(np.float32),
    "y": CHANCE.normal(size=6).astype(np.float32),
    "weight": np.float32([1, 2, 0.5, 1, 0, 3]),
}


def uneven(batch, size):
    """Cuts out of order, and gives each pass its inputs as one packed row."""
    for rows in ([4, 0, 5], [2], [3, 1]):
        yield MicroBatch(rows, {"x": batch["x"][rows].reshape(1, -1), "y": batch["y"][rows]})


def squared_error(model, part):
    error = model(part["x"].reshape(-1, 3))[:, 0] - part["y"]
    return error**2, {"error": error}


def learner_of(backend, out, loss=squared_error, cut=None, **settings):
    """Returns a linear model's learner. Its plain descent subtracts the gradient itself."""
    backends.load(backend)
    if backend == "mlx":
        from mlx import nn, optimizers

        model, optimizer = nn.Linear(3, 1, bias=False), lambda _: optimizers.SGD(1.0)
    else:
        model = torch.nn.Linear(3, 1, bias=False)
        optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=1)  # noqa: E731
    usual = {"batch_size": 6, "learning_rate": 1, "max_grad_norm": 0, "precision": "float32"}
    config = TrainingConfig(
        model="line", out=out, backend=backend, device="cpu", optimizer="adamw", **usual | settings
    )
    task = Task(config, None, lambda *_: model, loss, micro_batches=cut, optimizer=optimizer)
    if loss is not squared_error:
        task = replace(task, is_pure=False)
    return backends.make_learner(task, State({"weight": START}), 0)


def by_hand(batch):
    """Returns each example's error, and its squared error's gradient."""
    errors = batch["x"] @ START[0] - batch["y"]
    return errors, 2 * errors[:, None] * batch["x"]


def gradient_taken(learner):
    return (START - learner.state().weights["weight"])[0]


def close_to(expected):
    return pytest.approx(expected, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_uneven_cut_gives_the_whole_batchs_losses_and_gradient(backend, tmp_path):
    learner, (errors, gradients) = learner_of(backend, tmp_path, cut=uneven), by_hand(BATCH)
    gradient = BATCH["weight"] @ gradients / 6
    probe = learner.probe(BATCH)
    assert as_array(probe.forward()) == close_to(errors**2)
    assert probe.example_norms() == close_to(np.linalg.norm(gradients, axis=1))
    losses, norms = probe.gradient()
    assert losses == close_to(errors**2)
    assert norms["weight"] == close_to(np.linalg.norm(gradient))
    for outcome in (learner.evaluate(BATCH), learner.step(BATCH, 1)):
        assert outcome.losses == close_to(errors**2)
        assert outcome.metrics["error"] == close_to(errors)
    assert gradient_taken(learner) == close_to(gradient)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_uneven_cut_keeps_a_weighted_mean(backend, tmp_path):
    def weighted(model, part):
        return squared_error(model, part)[0], {LOSS_WEIGHT: abs(part["y"])}

    learner, shares = (
        learner_of(backend, tmp_path, weighted, uneven),
        BATCH["weight"] * abs(BATCH["y"]),
    )
    learner.step(BATCH, 1)
    assert gradient_taken(learner) == close_to(shares @ by_hand(BATCH)[1] / shares.sum())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fault_is_traced_to_its_row_of_the_batch(backend, tmp_path):
    inputs = BATCH["x"].copy()
    inputs[1] = np.nan
    probe = learner_of(backend, tmp_path, cut=uneven).probe(BATCH | {"x": inputs})
    assert probe.first_fault(False) == ("the model", "input", [1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("batch_size", [4, 9])
def test_a_step_is_the_mean_over_the_examples_that_it_has(backend, tmp_path, batch_size):
    learner = learner_of(backend, tmp_path, batch_size=batch_size)
    gradient = BATCH["weight"] @ by_hand(BATCH)[1] / 6
    assert learner.probe(BATCH).gradient()[1]["weight"] == close_to(np.linalg.norm(gradient))
    learner.step(BATCH, 1)
    assert gradient_taken(learner) == close_to(gradient)


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4], [0, 1, 2, 3, 4, 4]])
def test_a_cut_that_loses_an_example_is_refused(tmp_path, rows):
    learner = learner_of("torch", tmp_path, cut=lambda batch, size: [MicroBatch(rows, batch)])
    with pytest.raises(tb.TunebookError, match="each of the batch's 6 rows once"):
        learner.step(BATCH, 1)


def test_a_cut_is_refused_for_a_sharded_model(tmp_path):
    with pytest.raises(tb.TunebookError, match="without shard"):
        learner_of("torch", tmp_path, cut=uneven, workers=2, shard=True)


class Rows:
    def load(self, draws, rows):
        return {name: values[rows] for name, values in BATCH.items()}


def test_workers_cut_their_own_shares_of_a_step_of_any_size(tmp_path, monkeypatch):
    def backwards(batch, size):
        for row in reversed(range(len(batch["weight"]))):
            yield MicroBatch([row], {name: values[[row]] for name, values in batch.items()})

    # Each keeps its own part of the gradient, and the two are summed here.
    monkeypatch.setattr(distributed, "is_joined", lambda config: True)
    for exchange in ("sum_gradients", "share_buffers"):
        monkeypatch.setattr(distributed, exchange, lambda *_: None)
    barrier, given = threading.Barrier(2, timeout=60), [None, None]
    settings = {"batch_size": 4, "workers": 2}
    config = TrainingConfig(model="line", out=tmp_path, **settings)
    learners = [learner_of("torch", tmp_path, cut=backwards, **settings) for _ in range(2)]

    def work(rank):
        def gather(value):
            given[rank] = value
            barrier.wait()
            everyones = list(given)
            barrier.wait()
            return everyones

        data, learner, _ = sharded(Rows(), learners[rank], None, Workers(rank, 2, gather), config)
        return learner.begin_step(data.load(range(6)), 1)

    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(work, range(2)))
    errors, gradients = by_hand(BATCH)
    assert [outcome.losses for outcome in outcomes] == [close_to(errors**2)] * 2
    assert sum(map(gradient_taken, learners)) == close_to(BATCH["weight"] @ gradients / 6)
