import os
import signal

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import until, words
from tunebook.config import choose_job
from tunebook.launch.claim import claim
from tunebook.launch.queue import _cancel
from tunebook.runs import status
from tunebook.runs.reader import as_run
from tunebook.sweep_grid import expand
from tunebook.views.settings import differences


def test_each_combination_gets_a_folder_that_is_named_for_it(configure):
    configs = expand(configure(), {"rank": np.array([4, 16]), "learning_rate": [1e-3, 0.001, 1e-5]})
    assert [config.out.name for config in configs] == [
        f"learning_rate={rate},rank={rank}" for rank in (4, 16) for rate in ("0.001", "1e-05")
    ]
    prompts = ["../a/b", "A dog", "a dog", "a" * 999, "none", None]
    folders = [config.out for config in expand(configure(), {"prompt": prompts})]
    assert {folder.parent for folder in folders} == {configure().out}
    assert len({folder.name.lower() for folder in folders}) == len(prompts)


@pytest.mark.parametrize(
    ("grid", "cause"),
    [
        ({}, "give lists of values"),
        ({"rank": 4}, "rank: give a list"),
        ({"prompt": "abc"}, "prompt: give a list"),
        ({"rnak": [4]}, "nearest valid names are rank"),
        ({"rank": [4, -1]}, "rank"),
        ({"seed": range(10**12)}, "limit of 1,000 runs"),
        ({"seed": range(65)}, "limit of 64 runs in a queue"),
    ],
)
def test_a_bad_grid_is_refused_before_anything_is_written(configure, grid, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.sweep(configure(), **grid)
    assert not configure().out.exists()


def test_a_run_that_is_refused_leaves_none_of_the_others_waiting(configure):
    tb.fit(configure("run/rank=1", rank=1, steps=1))
    tb.fit(configure("run/rank=4", seed=5, rank=4, steps=1))
    with pytest.raises(tb.TunebookError, match="rank=4: holds a different run"):
        tb.sweep(configure(), rank=[1, 2, 4])
    assert tb.Run(configure("run/rank=1").out).status.state == "stopped"
    assert not configure("run/rank=2").out.exists()


@pytest.mark.slow
def test_runs_take_turns_and_a_failure_costs_only_its_own(configure):
    sweep = tb.sweep(configure(warmup_steps=0), learning_rate=[1e30, 1e-2])
    assert "queued" in words(tb.views.plot_runs(sweep))
    wider = tb.sweep(configure(warmup_steps=0), learning_rate=[1e30, 1e-2, 1e-3])
    assert list(differences([*map(as_run, wider)])) == ["learning_rate"]
    with pytest.raises(tb.TunebookError, match=r"1e\+30: step 2: the loss is not finite"):
        wider.wait(progress=False)
    assert repr(wider) == "<Sweep run: 2 of 3 finished>"
    times = np.concatenate([as_run(run).log.table()["time"] for run in wider])
    assert (len(times), sorted(times)) == (13, times.tolist())
    alone = tb.fit(configure("alone", warmup_steps=0, learning_rate=1e-3))
    assert wider.runs[2].metrics()["loss"] == pytest.approx(alone.metrics()["loss"], rel=1e-4)


@pytest.mark.slow
def test_a_sweep_stops_goes_on_and_survives_a_killed_run(configure):
    config = configure(steps=100_000)
    first, second, third = sweep = tb.sweep(config, seed=[0, 1, 2])
    second.stop()
    assert (second.status.state, third.status.message) == ("stopped", "Waiting for its turn")
    until(first.checkpoints)
    os.kill(first.status.pid, signal.SIGKILL)
    until(lambda: third.status.step)
    assert (first.status.state, second.status.step) == ("killed", 0)

    # Asked for again meanwhile, the other two wait for the third, and then take their turns.
    reached, again = max(first.checkpoints()), tb.sweep(config, seed=[0, 1, 2])
    third.stop()
    until(lambda: first.status.state == "running" and first.status.step > reached)
    first.stop()
    tb.sweep(config, seed=[0, 1, 2])
    until(lambda: second.status.step)
    second.stop()
    until(lambda: first.status.state == "running")
    assert third.status.message == "Waiting for its turn"
    again.stop()
    assert [run.status.state for run in sweep] == ["stopped"] * 3


def test_a_waiting_run_that_is_stopped_never_seems_to_wait_again(configure, monkeypatch):
    own, write, seen = claim(*choose_job(configure()), None).lock, status.write, []
    write(own.folder, "starting", status.QUEUED)
    (run := tb.Run(own.folder)).stop(wait=False)

    def watched(*word):
        seen.append(run.status.state)
        write(*word)
        seen.append(run.status.state)

    monkeypatch.setattr(status, "write", watched)
    assert _cancel(own)
    assert (seen, run.status.state) == (["stopping", "stopping"], "stopped")
    assert not (own.folder / status.STOP).exists()
