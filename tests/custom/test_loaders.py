"""Processes that read a user's examples ahead."""

import os
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import psutil
import pytest
import torch
from torch import nn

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
from tests.helpers import ON_MLX, ROOT, curve, logged_steps, until


def children():
    return {child.pid for child in psutil.Process().children()}


@pytest.mark.parametrize("framework", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_any_count_gives_the_same_bits_through_a_resume(train, framework):
    make, loss, values = FRAMEWORKS[framework]
    given = {"data": Augmented(), "loss": loss, "held_out": Augmented(), "show": str}
    given |= {"evaluate_every": 2}
    before = children()
    straight = train(alone := make(dropout=0.5), name="straight", **given)
    train(make(dropout=0.5), steps=4, loaders=2, **given)
    run = train(ahead := make(dropout=0.5), loaders=1, **given)
    assert_equal(values(ahead), values(alone))
    assert curve(run) == curve(straight)
    assert run.batch(7).shown == straight.batch(7).shown != [[]] * 4
    assert children() == before


class Photos:
    """Its sums are long enough for torch to share them among threads, and its channels are last."""

    def __len__(self):
        return 8

    def __getitem__(self, index):
        pixels = torch.rand(300, 300, 3)
        crop = (pixels - pixels.mean())[:8, :8]
        return crop.permute(2, 0, 1), crop.numpy().transpose(2, 0, 1)


def test_threads_and_the_layout_of_an_example_change_no_bit(train):
    layouts = []

    def loss(model, batch):
        layouts.append((batch[0].stride(), batch[1].stride()))
        return model(batch[0] + batch[1]).square().mean((1, 2, 3))

    threads, results = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        for count in (0, 2):
            torch.manual_seed(0)
            train(model := nn.Conv2d(3, 4, 3), Photos(), loss, f"{count}", loaders=count)
            results.append(torch_values(model))
    finally:
        torch.set_num_threads(threads)
    assert_equal(*results)
    assert len(set(layouts)) == 1


class Noted:
    """Leaves a file for each process that reads it, and fails as it is told to."""

    def __init__(self, folder, fail=lambda index, is_loader: None):
        self.folder, self.fail, self.owner = folder, fail, os.getpid()

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        (self.folder / f"read by {os.getpid()}").touch()
        self.fail(index, os.getpid() != self.owner)
        return DATA[index]


def test_each_loader_reads(train, tmp_path):
    train(data=Noted(tmp_path, lambda *_: time.sleep(0.002)), loaders=3)
    assert len(list(tmp_path.glob("read by *"))) == 4


def test_an_error_names_its_own_step_and_line(train, tmp_path):
    step_5 = train(name="first", steps=5).batch(5).indices[0]

    def fail(index, is_loader):
        if index == step_5 and (is_loader or logged_steps(tmp_path / "run") == 4):
            raise OSError("a damaged photo")

    with pytest.raises(tb.TunebookError, match=rf"(?s)step 5: `data` failed on example {step_5}"):
        train(data=Noted(tmp_path, fail), loaders=2, evaluate_every=0)
    assert logged_steps(tmp_path / "run") == 4


def test_a_loader_that_dies_costs_no_bit(train, tmp_path):
    def die(index, is_loader):
        if is_loader and index == 3:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.warns(tb.TunebookWarning, match="A loader could not read a batch"):
        run = train(data=Noted(tmp_path, die), loaders=2)
    assert curve(run) == curve(train(name="straight"))


def test_a_loader_that_hangs_is_given_up(train, tmp_path, monkeypatch):
    monkeypatch.setattr("tunebook.launch.loaders._PATIENCE", 0.1)
    before = children()
    with pytest.warns(tb.TunebookWarning, match="it did not answer"):
        run = train(
            data=Noted(tmp_path, lambda _, is_loader: time.sleep(999 * is_loader)), loaders=2
        )
    assert curve(run) == curve(train(name="straight"))
    assert children() == before


def test_loaders_do_not_share_a_place_in_an_open_file(train, tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        for index, (inputs, _) in enumerate(DATA):
            archive.writestr(f"{index}", inputs.tobytes() + bytes(50_000))

    class Zipped:
        def __len__(self):
            return len(DATA)

        def __getitem__(self, index):
            return np.frombuffer(archive.read(f"{index}")[:24], np.float32).copy(), DATA[index][1]

    with zipfile.ZipFile(tmp_path / "data.zip") as archive:
        run = train(data=Zipped(), loaders=4, steps=40)
    assert curve(run) == curve(train(name="straight", steps=40))


def test_a_dataset_that_training_changes_is_refused(train, tmp_path):
    class Curriculum:
        scale = 1

        def __len__(self):
            return len(DATA)

        def __getitem__(self, index):
            return DATA[index][0] * self.scale, DATA[index][1]

    def evaluate(_):
        data.scale += logged_steps(tmp_path / "run") > 0
        return {}

    data, how = Curriculum(), {"steps": 30, "checkpoint_every": 25}
    with pytest.raises(tb.TunebookError, match=r"step 26: a loader read .* otherwise than"):
        train(data=data, evaluate=evaluate, loaders=1, **how)


def test_a_dataset_with_a_generator_of_its_own_is_refused(train):
    class Noisy(Augmented):
        chance = np.random.default_rng(0)

        def __getitem__(self, index):
            return self.chance.random(6, np.float32), 0

    with pytest.raises(tb.TunebookError, match="repeat each other's numbers"):
        train(data=Noisy(), loaders=2)


_SCRIPT = """
import sys, tunebook as tb
from tests.custom.models import Augmented, torch_loss, torch_model
tb.train(torch_model(), Augmented(), torch_loss, out=sys.argv[1], steps=10**6, loaders=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_loaders_end_with_their_run_and_let_it_save(tmp_path, number):
    command = [sys.executable, "-c", _SCRIPT, tmp_path / "run"]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as trainer:
        until(lambda: logged_steps(tmp_path / "run") > 3)
        loaders = psutil.Process(trainer.pid).children()
        os.killpg(trainer.pid, number)
    run = tb.Run(tmp_path / "run")
    assert len(loaders) == 2
    if number == signal.SIGTERM:
        assert (run.status.state, list(run.checkpoints())) == ("stopped", [run.status.step])
    else:
        assert run.status.state == "killed"

    def has_ended(loader):
        try:
            return loader.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(lambda: all(map(has_ended, loaders)))


def test_a_list_is_read_as_any_dataset_is(train):
    class Wrapped:
        __len__, __getitem__ = DATA.__len__, DATA.__getitem__

    quick = train(torch_model(dropout=0.5), DATA, name="list", held_out=DATA)
    assert curve(quick) == curve(train(torch_model(dropout=0.5), Wrapped(), held_out=Wrapped()))


def test_another_count_is_the_same_call(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = [tb.train(torch_model(), DATA, torch_loss, steps=2, loaders=count) for count in (0, 2)]
    assert runs[0].folder == runs[1].folder
