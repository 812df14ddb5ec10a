"""Sweeping a function, and racing."""

import importlib
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tests.helpers import assert_same_bits, snapshot, until
from tests.views.test_compare import experiment
from tunebook.race import survivors
from tunebook.runs import lock
from tunebook.runs.held_out import Terms
from tunebook.runs.significance import Result


def field(*means, noise=0.01):
    """One run for each setting, whose examples vary by `noise` about its mean."""
    chance, places = np.random.default_rng(0), np.arange(50)
    rows = (chance.normal(0, noise, 50) for _ in means)
    terms = (Terms(places, places, row, np.ones(50)) for row in rows)
    return [{0: Result(mean, own)} for mean, own in zip(means, terms, strict=True)]


def test_a_round_keeps_a_third_and_one_that_is_not_ruled_out():
    assert survivors(field(6, 5, 4, 3, 2, 1), False, True) == [5, 4]
    assert survivors(field(1, 1.001, 1.002, 3, 4, 5), False, True) == [0, 1, 2]
    close = field(1, 1.01, 1.02, 1.03, 1.04, 9, noise=1)
    assert survivors(close, False, is_first_round=True) == [0, 1, 2, 3, 4]
    assert survivors(close, False, is_first_round=False) == [0, 1, 2]
    assert survivors(close, False, True, losses=field(1, 5, 6, 2, 4, 3)) == [0, 3, 4]
    assert survivors(field(1, 2, 3, 4), False, True, losses=field(4, 3, 2, 1)) == [0]
    assert survivors(field(1, 2, 3), True, False) == [2]


def test_a_function_that_cannot_take_the_grid_is_refused_at_once(tmp_path):
    with pytest.raises(tb.TunebookError, match="unexpected keyword argument 'rate'"):
        tb.sweep(lambda out, learning_rate=1: None, out=tmp_path / "sweep", rate=[1])
    with pytest.raises(tb.TunebookError, match="would share the folder count=1"):
        tb.sweep(lambda out, count: None, out=tmp_path / "sweep", count=[1, 1.0])
    assert not (tmp_path / "sweep").exists()


PROJECT = """
import signal, sys, torch, tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model

MODEL, STEPS, SIGN = torch_model(), 4, 1

def trial(out, rate, seed=0, password=""):
    signal.signal(signal.SIGTERM, lambda *_: None)
    if not rate:
        sys.exit("no rate")
    given = {"steps": STEPS, "learning_rate": rate, "seed": seed, "maximize": "score"}
    tb.train(MODEL, DATA, torch_loss, out=out, evaluate=lambda _: {"score": SIGN * rate}, **given)
"""


@pytest.mark.slow
def test_a_sweep_of_a_module_is_widened_narrowed_and_edited(tmp_path, monkeypatch):
    (tmp_path / "project.py").write_text(PROJECT)
    monkeypatch.syspath_prepend(tmp_path)
    project, out = importlib.import_module("project"), tmp_path / "sweep"
    project.STEPS = 2
    with pytest.raises(tb.TunebookError, match=r"sys.exit\('no rate'\)"):
        tb.sweep(project.trial, out=out, rate=[0, 0.1, 0.2], password=["made-up"]).wait()
    assert b"made-up" not in b"".join([*snapshot(out).values(), *map(bytes, out.iterdir())])
    runs = tb.compare(out).runs
    assert {(run.status.step, run.provenance.starts_from) for run in runs} == {(2, None)}

    wider = tb.sweep(project.trial, out=out, rate=[0.1], seed=[0, 1], password=["made-up"])
    wider.wait(progress=False)
    assert wider.runs[0].folder in [run.folder for run in runs]
    assert (tb.compare(wider).best, len(tb.compare(out).runs)) == ({}, 3)

    project.SIGN = -1
    with pytest.raises(tb.TunebookError, match=r"(?s)not applied.*`evaluate`"):
        tb.sweep(project.trial, out=out, rate=[0.1], password=["made-up"]).wait(progress=False)
    del sys.modules["project"]


@pytest.mark.slow
def test_a_race_stops_the_losers_and_its_winner_has_the_bits_of_a_run_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"steps": 18, "evaluate_every": 2, "checkpoint_every": 18, "schedule": "cosine"}

    def trial(out, rate, seed):
        if rate == 1:
            raise ValueError("no such rate")
        run = experiment(out, rate, seed, **settings)
        (out.parent / f"{out.name} went on").write_text(run.status.state)

    grid = {"rate": [1e-5, 1, 1e-4, 1e-3, 0.3, 3e-5, 3e-4], "seed": [0, 1]}
    sweep = tb.sweep(trial, race=True, **grid)
    assert tb.sweep(trial, race=True, **grid).folder == sweep.folder == tmp_path / "runs/trial"
    with pytest.raises(tb.TunebookError, match="still running"):
        tb.sweep(trial, race=True, rate=[1], seed=[0])
    with pytest.raises(tb.TunebookError, match=r"(?s)rate=1,seed=0: .*no such rate"):
        sweep.wait(progress=False)

    reached = {run.provenance.trial["rate"]: run.status.step for run in sweep}
    assert (reached[0.3], reached[1e-5] < 18, set(reached.values()) <= {2, 6, 18}) == (
        18,
        True,
        True,
    )
    assert {path.read_text() for path in sweep.folder.glob("* went on")} == {"finished"}
    found = tb.compare(sweep)
    assert found.best == {"rate": 0.3}
    assert "failed for 2 runs" in found.verdict
    winner, alone = (
        tb.Run(sweep.folder / "rate=0.3,seed=1"),
        experiment("alone", 0.3, 1, **settings),
    )
    ours, theirs = (run.adapter(18).weights for run in (winner, alone))
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    assert winner.held_out_loss() == alone.held_out_loss()
    assert "def loss(model, batch)" in winner.code["loss"]


def processes_of(folder):
    listed = subprocess.run(["pgrep", "-f", str(folder)], capture_output=True, text=True)
    return list(map(int, listed.stdout.split()))


@pytest.mark.slow
def test_a_sweep_survives_a_killed_trial_a_stop_and_its_own_death(tmp_path):
    model, gate = torch_model(), tmp_path / "gate"

    def show(_):
        until(lambda: gate.exists() or not list(gate.parent.glob("sweep/*/_checkpoints/*.zip")))
        return ""

    def trial(out, learning_rate):  # on a model of the caller's, which no trial may pass on trained
        values = {"steps": 6, "checkpoint_every": 2, "learning_rate": learning_rate}
        return tb.train(model, DATA, torch_loss, out=out, show=show, progress=False, **values)

    def start():
        return tb.sweep(trial, out=tmp_path / "sweep", learning_rate=[0.1, 0.2])

    def trainer(but=None):
        return until(lambda: sweep.runs and (pid := sweep.runs[0].status.pid) != but and pid)

    sweep = start()
    until(lambda: sweep.runs and sweep.runs[0].checkpoints())
    os.kill(first := trainer(), signal.SIGKILL)
    trainer(but=first)
    for pid in processes_of(sweep.folder):
        os.kill(pid, signal.SIGKILL)
    until(lambda: not lock.is_held(sweep.folder))
    with pytest.raises(tb.TunebookError, match=r"Call tb\.sweep again"):
        sweep.wait(progress=False)
    start().stop()
    assert len(sweep.runs) == 1
    until(lambda: not processes_of(sweep.folder), 20)  # one exits just after it lets go of its lock

    gate.touch()
    start().wait(progress=False)
    for run, rate in zip(sweep, (0.1, 0.2), strict=True):
        model = torch_model()
        assert_same_bits(run, trial(tmp_path / f"alone {rate}", rate))


@pytest.mark.slow
def test_a_race_never_pauses_code_that_a_resume_would_change_nor_ranks_unlike_losses(tmp_path):
    def trial(out, kind, learning_rate):
        calls, generator = 0, torch.Generator().manual_seed(0)

        def counting(model, batch):
            nonlocal calls
            calls += 1
            return torch_loss(model, batch)[0] / calls

        def noisy(model, batch):
            return torch_loss(model, batch)[0] * torch.rand((), generator=generator)

        loss = {"counting": counting, "noisy": noisy}.get(kind)
        loss = loss or (lambda model, batch: torch_loss(model, batch)[0] * kind)
        return tb.train(torch_model(), DATA, loss, out=out, steps=9, learning_rate=learning_rate)

    kinds = ["counting", "noisy", 1, 10, 100]
    sweep = tb.sweep(trial, out=tmp_path / "sweep", race=True, kind=kinds, learning_rate=[0.1])
    with pytest.warns(tb.TunebookWarning, match="The race stopped no run"):
        sweep.wait(progress=False)
    for run, kind in zip(sweep, kinds, strict=True):
        assert ("does not pause" in run.status.message) == isinstance(kind, str)
        assert run.fixed_loss() == trial(tmp_path / str(kind), kind, 0.1).fixed_loss()


@pytest.mark.slow
def test_a_config_races_too(configure):
    config = configure(steps=9, evaluate_every=1, warmup_steps=0)
    sweep = tb.sweep(config, race=True, learning_rate=[1e-7, 1e-6, 1e-5, 1e-2])
    sweep.wait(progress=False)
    assert [run.status.step for run in sweep][::3] in ([1, 9], [3, 9])
    alone = tb.fit(
        configure("alone", steps=9, evaluate_every=1, warmup_steps=0, learning_rate=1e-2)
    )
    assert sweep.runs[-1].fixed_loss() == alone.fixed_loss()
    assert tb.compare(sweep).best == {"learning_rate": 1e-2}
