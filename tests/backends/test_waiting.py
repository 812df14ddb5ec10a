"""A step that does not wait for its device. A CPU stands in for one that runs ahead."""

import traceback

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tunebook as tb
from tests.custom.models import DATA, TEXTS, bigram, torch_loss, torch_model, weighted_loss
from tests.helpers import assert_same_bits, curve, logged_steps
from tunebook.backends.torch import learner
from tunebook.runs import checkpoints


@pytest.fixture
def runs_ahead(monkeypatch):
    return lambda: monkeypatch.setattr(learner, "runs_ahead", lambda _: True)


def test_a_step_is_logged_after_the_next_begins_and_always_before_a_save(
    configure, straight, runs_ahead, monkeypatch, tmp_path
):
    begin, write, seen = learner.TorchLearner.begin_step, checkpoints.write, {}

    def beginning(self, *given):
        pending = begin(self, *given)
        seen[f"step {self._steps}"] = logged_steps(tmp_path / "late")
        return pending

    def writing(folder, step, *rest):
        seen[f"save {step}"] = logged_steps(folder)
        write(folder, step, *rest)

    runs_ahead()
    monkeypatch.setattr(learner.TorchLearner, "begin_step", beginning)
    monkeypatch.setattr(checkpoints, "write", writing)
    assert_same_bits(tb.fit(configure("late")), straight)
    # Steps 2, 4 and 6 are saved, and 3 and 6 evaluated.
    assert [seen[f"step {step}"] for step in range(1, 7)] == [0, 0, 2, 3, 4, 4]
    assert [seen[f"save {step}"] for step in (2, 4, 6)] == [2, 4, 6]


@pytest.mark.parametrize("raises_on_nan", [False, True])
def test_a_divergence_is_told_of_its_own_step_and_is_never_saved(
    tmp_path, runs_ahead, raises_on_nan
):
    def loss(model, batch):
        if raises_on_nan and model[0].weight.isnan().any():
            raise ValueError("not a number")
        return torch_loss(model, batch)

    how = {"steps": 5, "batch_size": 4, "checkpoint_every": 0, "evaluate_every": 0}
    first = tb.train(torch_model(), DATA, loss, out=tmp_path / "first", **how)
    data = list(DATA)
    data[first.batch(3).indices[0]] = np.full(6, np.nan, np.float32), DATA[0][1]
    runs_ahead()
    with pytest.raises(tb.TunebookError, match="step 3: the loss is not finite"):
        tb.train(torch_model(), data, loss, out=tmp_path / "run", **how)
    assert (logged_steps(tmp_path / "run"), tb.Run(tmp_path / "run").checkpoints()) == (2, {})


def test_weighted_losses_and_metrics_are_the_same_a_step_later(tmp_path, runs_ahead):
    how = {"steps": 5, "batch_size": 4, "micro_batch_size": 3, "checkpoint_every": 0}
    at_once = tb.train(bigram(), TEXTS, weighted_loss, out=tmp_path / "at once", **how)
    runs_ahead()
    late = tb.train(bigram(), TEXTS, weighted_loss, out=tmp_path / "late", **how)
    assert curve(late) == curve(at_once)


class _Reads(TorchDispatchMode):
    """Notes each read of a tensor's values. `tolist` and `numpy` dispatch nothing."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.found, self.is_on = [], False
        for name in ("tolist", "numpy"):
            monkeypatch.setattr(torch.Tensor, name, self._noting(getattr(torch.Tensor, name)))

    def _noting(self, method):
        return lambda tensor: (self._note(method.__name__), method(tensor))[1]

    def _note(self, name):
        callers = [frame.filename for frame in traceback.extract_stack() if self.is_on]
        own = [each for each in callers if "/torch/" not in each or "tunebook/" in each]
        own = [each for each in own if each != __file__]
        # torch's AdamW reads its count of steps on a CPU, and diffusers' models are their own.
        if own and "tunebook/" in own[-1] and not any("/optim/" in each for each in callers):
            self.found.append((name, own[-1]))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
            self._note(str(function))
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("family", ["flux-dev", "qwen-image", "z-image", "wan22"])
def test_our_code_reads_no_tensor_within_a_step(tune, film, runs_ahead, monkeypatch, family):
    reads, begin, waits = _Reads(monkeypatch), learner.TorchLearner.begin_step, []

    def beginning(self, *given):
        with reads:
            reads.is_on = True
            pending = begin(self, *given)
            waits.append(list(reads.found))
            pending()
            reads.is_on = False
        return pending

    runs_ahead()
    monkeypatch.setattr(learner.TorchLearner, "begin_step", beginning)
    make = film if family == "wan22" else tune
    tb.fit(make(family, steps=1, evaluate_every=0, preview_every=0))
    assert waits == [[]]
    assert reads.found, "reading the outcome should have been seen"
