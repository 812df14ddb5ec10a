"""Calling tb.train again: exact resume, the background, and what is refused."""

import os
import random
import signal
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.custom.models import (
    DATA,
    FRAMEWORKS,
    Augmented,
    assert_equal,
    torch_loss,
    torch_model,
    torch_values,
)
from tests.helpers import ON_MLX, ROOT, curve, snapshot, until
from tunebook.custom import fingerprints

KILLED = """
import multiprocessing, os, signal, sys
import tunebook as tb
from tests.custom.models import FRAMEWORKS, Augmented
from tunebook.runs.writer import RunWriter

def train(name, last_step=None):
    make, loss, _ = FRAMEWORKS[sys.argv[1]]
    log = RunWriter.log_step
    def deadly(self, step, *rest):
        log(self, step, *rest)
        if step == last_step:
            os.kill(os.getpid(), signal.SIGKILL)
    RunWriter.log_step = deadly
    options = dict(steps=12, batch_size=5, micro_batch_size=3, checkpoint_every=3, progress=False)
    # The interrupted run also looks more often, which must change nothing.
    options |= {"evaluate_every": 1, "sample": lambda m: str(m.train())} if name == "killed" else {}
    tb.train(make(dropout=0.3), Augmented(), loss, out=f"{sys.argv[2]}/{name}", **options)

tb.train  # imported once, for all the forks
kills = [(["killed", 5], -9), (["killed", 10], -9)]
for arguments, code in [(["straight"], 0), *kills, (["killed"], 0)]:
    process = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    process.start()
    process.join()
    assert process.exitcode == code, (arguments, process.exitcode)
"""


def stored(run):
    with zipfile.ZipFile(max(run.checkpoints().values())) as archive:
        return {n: archive.read(n) for n in archive.namelist() if n.endswith(".safetensors")}


def steps(run):
    return [line for line in curve(run) if "loss" in line]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_dropout_batchnorm_and_augmentation_killed_twice_end_on_the_same_bits(tmp_path, framework):
    subprocess.run([sys.executable, "-c", KILLED, framework, tmp_path], cwd=ROOT, check=True)
    killed, straight = tb.Run(tmp_path / "killed"), tb.Run(tmp_path / "straight")
    assert (killed.status.state, len(stored(killed))) == ("finished", 3)
    assert stored(killed) == stored(straight)
    assert steps(killed) == steps(straight)
    make, _, values = FRAMEWORKS[framework]
    (name,) = (name for name in values(make()) if name.endswith("running_mean"))
    assert values(killed.load_into(make(dropout=0.3)))[name].all()


@pytest.mark.parametrize("targets", [None, ["4"]])
@pytest.mark.parametrize("failing", [2, 6])
def test_after_an_error_the_same_model_goes_on_to_the_same_bits(train, at_step, targets, failing):
    options = {"data": Augmented(), "targets": targets}
    straight = train(whole := torch_model(dropout=0.3), name="straight", **options)
    at_step(failing, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(model := torch_model(dropout=0.3), **options)
    run = train(model, **options)
    assert stored(run) == stored(straight)
    assert_equal(torch_values(model), torch_values(whole))
    before = snapshot(run)
    for again in (model, run.load_into(torch_model(dropout=0.3), 4), torch_model(dropout=0.3)):
        train(again, **options)
        assert_equal(torch_values(again), torch_values(whole))
    assert snapshot(run) == before


def test_randomness_differs_by_step_and_seed_and_the_callers_is_given_back(train):
    drawn = []

    def loss(model, batch):
        drawn.append((random.random(), np.random.random(), torch.rand(1).item()))
        return torch_loss(model, batch)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    model = torch_model().eval()
    before = states()
    train(model, Augmented(), loss, evaluate_every=0)
    assert (states(), model.training) == (before, False)
    train(None, Augmented(), loss, "other", evaluate_every=0, seed=1)
    assert len({number for each in drawn for number in each}) == 2 * 8 * 3


def test_a_batchnorm_that_was_frozen_by_itself_stays_frozen(train):
    model = torch_model()
    model[1].eval()
    train(model, steps=4)
    train(model.eval())
    assert not model[1].running_mean.any()


def test_another_run_in_the_same_folder_is_refused(train, configure):
    run = train(held_out=DATA[:3])
    before, frozen = snapshot(run), torch_model()
    frozen[0].requires_grad_(False)
    relabelled = [*DATA[:13], (DATA[13][0], (DATA[13][1] + 1) % 3), *DATA[14:]]
    for changes, cause in [
        ({"model": torch_model(seed=1)}, "another model: its 0.weight has other values"),
        ({"model": torch.nn.Linear(6, 3)}, r"its 0.weight was \(8, 6\) and is now absent"),
        ({"model": torch_model(activation=torch.nn.ReLU)}, "other kinds of layers"),
        ({"model": frozen}, "other weights of the model are trainable"),
        ({"data": DATA[1:]}, "`data` had 22 examples, and has 21"),
        ({"data": relabelled}, "`data` has as many examples as before, but some"),
        ({"held_out": DATA[3:6]}, "`held_out` has as many"),
        ({"optimizer": torch.optim.SGD}, "optimizer's class was"),
        ({"batch_size": 5}, "batch_size was 4 and is now 5"),
        ({"targets": "4"}, "targets was None"),
    ]:
        with pytest.raises(tb.TunebookError, match=cause):
            train(**{"held_out": DATA[:3], "steps": 9} | changes)
    with pytest.raises(tb.TunebookError, match=r"holds a run of tb.train"):
        tb.fit(configure(out=run.folder))
    with pytest.raises(tb.TunebookError, match=r"call tb.train again"):
        tb.resume(run)
    assert snapshot(run) == before
    assert (
        train(data=relabelled, held_out=DATA[:3], steps=9, accept_changed_data=True).status.step
        == 9
    )


def test_a_short_trial_that_is_extended_saves_at_the_longer_runs_intervals(train):
    train(steps=2, checkpoint_every=None)
    assert list(train(steps=40, checkpoint_every=None).checkpoints())[:4] == [1, 2, 4, 8]


def test_data_with_randomness_of_its_own_is_warned_of(train):
    class Wild(Augmented):
        def __getitem__(self, index):
            return np.random.default_rng().random(6, np.float32), 0

    for total in (2, 4):
        with pytest.warns(tb.TunebookWarning, match="resume will not be exact"):
            assert train(data=Wild(), steps=total).status.step == total


def test_a_second_experiment_begins_without_the_first_ones_adapter(train, capsys):
    def model():
        return torch.nn.Sequential(*(torch_model()[at] for at in (0, 2, 4)))

    train(used := model(), name="first", targets="2")
    assert stored(train(used, name="second")) == stored(train(model(), name="fresh"))
    assert "earlier LoRA layers were taken off" in capsys.readouterr().err


def test_load_into_refuses_another_shape(train):
    whole, lora = train(), train(name="lora", targets="4")
    for run in (whole, lora):
        with pytest.raises(tb.TunebookError, match="for another"):
            run.load_into(torch.nn.Linear(2, 2))


CELL = """
import time, torch, tunebook as tb
from pathlib import Path
from tests.custom.models import DATA, torch_model

def loss(model, batch):
    while model.training and not Path(GATE).exists():
        time.sleep(0.02)
    if Path(GATE).exists() and Path(GATE).read_text() == "fail" and model.training:
        return batch["oops"]
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

run = tb.train(torch_model(dropout=0.3), DATA, loss, out=OUT, steps=6, background=BACKGROUND)
"""


@pytest.mark.slow
def test_a_cells_functions_train_in_the_background_and_outlive_their_kernel(tmp_path):
    from jupyter_client.manager import start_new_kernel

    gate, out = tmp_path / "gate", tmp_path / "run"
    names = {"GATE": str(gate), "OUT": str(out), "BACKGROUND": True}
    kernel, client = start_new_kernel(cwd=ROOT)
    try:
        for code in (f"globals().update({names!r})", CELL, CELL):
            assert client.execute_interactive(code, timeout=120)["content"]["status"] == "ok"
        run = tb.Run(out)
        until(lambda: run.status.state == "running")
        assert not (out / "train.log.1").exists(), "the second call started another process"
    finally:
        client.stop_channels()
        os.killpg(kernel.provisioner.pgid, signal.SIGKILL)
        kernel.shutdown_kernel(now=True)
    assert run.status.alive
    gate.write_text("fail")
    with pytest.raises(
        tb.TunebookError, match=r'(?s)step 1: `loss` failed on examples \d.*return batch\["oops"\]'
    ):
        run.wait(progress=False)
    assert not any(b"cloudpickle" in content for content in snapshot(out).values())

    gate.write_text("go")
    exec(CELL, names := names | {"__name__": "__main__"})
    run.wait(progress=False)
    exec(CELL, names | {"OUT": str(tmp_path / "here"), "BACKGROUND": False})
    assert stored(run) == stored(tb.Run(tmp_path / "here"))


def test_what_cannot_be_sent_to_the_background_is_said(train, tmp_path):
    guard = threading.Lock()
    with pytest.raises(tb.TunebookError, match=r"cannot be sent to another process.*lock"):
        train(loss=lambda *given: guard and torch_loss(*given), background=True)
    assert not tb.Run(tmp_path / "run").status.alive


def test_stop_saves_the_step_reached(train, at_step, tmp_path):
    at_step(3, lambda: tb.Run(tmp_path / "run").stop(wait=False))
    run = train()
    assert (run.status.state, list(run.checkpoints())) == ("stopped", [2, 3])


class Unusual(torch.nn.Module):
    """Has a moving average, a layer under two names, and buffers that are not plain."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first = torch.nn.utils.spectral_norm(torch.nn.Linear(6, 3))
        self.net = torch.nn.Sequential(self.first)
        self.average = torch.nn.Parameter(torch.zeros(3), requires_grad=False)
        self.table = torch.nn.Embedding(2, 3, sparse=True)
        self.register_buffer("expanded", torch.arange(3.0).expand(2, -1))
        self.register_buffer("graph", torch.eye(3).to_sparse())

    def forward(self, inputs):
        outputs = self.net(inputs) + self.table((inputs[:, 0] > 0).long()) + self.expanded[0]
        if self.training:
            self.average.data.lerp_(outputs.detach().mean(0), 0.1)
        return outputs @ self.graph.to_dense() - self.average.clone()


@pytest.mark.parametrize(
    "options", [{}, {"targets": "first"}, {"optimizer": lambda p: torch.optim.SGD(p, 0.1, 0.9)}]
)
def test_whatever_training_changes_in_a_model_is_resumed(train, options):
    straight = train(whole := Unusual(), name="straight", **options)
    train(model := Unusual(), steps=3, **options)
    train(model, steps=5, **options)
    run = train(Unusual(), **options)
    assert stored(run) == stored(straight)
    assert run.metrics()["grad_norm"].all()
    assert torch.equal(run.load_into(Unusual()).average.cpu(), whole.average.cpu())
    assert whole.average.all()


def accept_and_fail(data, out):
    """Has a run accept other data, and end before it saves a checkpoint of that."""

    def fail(model):
        raise RuntimeError("as it begins")

    keys = {"steps": 20, "sample": fail, "preview_every": 1, "accept_changed_data": True}
    with pytest.raises(tb.TunebookError, match="as it begins"):
        tb.train(torch_model(), data, torch_loss, out=out, **keys)


def test_data_that_was_accepted_and_never_trained_does_not_get_the_old_weights(tmp_path):
    tb.train(torch_model(), DATA, torch_loss, out=tmp_path, steps=10)
    accept_and_fail(DATA[1:], tmp_path)
    with pytest.raises(tb.TunebookError, match="was trained on other data"):
        tb.train(torch_model(), DATA[1:], torch_loss, out=tmp_path, steps=10)
    with pytest.warns(tb.TunebookWarning, match="going on with data accepted later"):
        run = tb.train(torch_model(), DATA[1:], torch_loss, out=tmp_path, steps=20)
    assert run.status.step == 20


def test_a_third_dataset_is_refused_however_much_of_each_was_read(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "_SECONDS", 0)  # as for data that is slow to read
    monkeypatch.setattr(fingerprints, "_FEWEST", 3)
    tb.train(torch_model(), DATA, torch_loss, out=tmp_path, steps=10)
    accept_and_fail(DATA[1:], tmp_path)
    monkeypatch.setattr(fingerprints, "_FEWEST", 4)
    with pytest.raises(tb.TunebookError, match="was trained on other data"):
        tb.train(torch_model(), DATA[::-1], torch_loss, out=tmp_path, steps=20)
    assert tb.train(torch_model(), DATA, torch_loss, out=tmp_path, steps=20).status.step == 20


def test_a_setting_that_an_update_adds_to_the_optimizer_changes_nothing(tmp_path, monkeypatch):
    def optimizer(parameters):
        return torch.optim.SGD(parameters, lr=0.1)

    keys = {"out": tmp_path / "run", "optimizer": optimizer, "checkpoint_every": 2}
    run = tb.train(model := torch_model(), DATA, torch_loss, steps=4, **keys)
    run.branch(2, tmp_path / "branch", max_grad_norm=1)
    add = torch.optim.SGD.add_param_group
    monkeypatch.setattr(
        torch.optim.SGD, "add_param_group", lambda self, group: add(self, group | {"new": False})
    )
    run = tb.train(model, DATA, torch_loss, steps=6, **keys)
    assert run.branch(2, tmp_path / "branch", max_grad_norm=1, steps=6).status.step == 6
