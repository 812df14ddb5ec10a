"""The central promise: no kill, at any moment, changes a bit of the result."""

import multiprocessing
import os
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest

import tunebook as tb
from tests.helpers import TUNEBOOK, assert_same_bits, logged_steps, members, save_config, until
from tunebook.cli import main
from tunebook.runs import checkpoints


def command(*arguments):
    """Starts `tunebook` in a new process, from one that has imported the frameworks already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["tests.conftest", "tunebook.cli", "tunebook.diffusion.families.ddpm"]
    )
    process = context.Process(target=main, args=[list(map(str, arguments))])
    process.start()
    return process


def freeze_during_a_save(process, folder):
    """Returns with the process frozen, and a checkpoint half written."""

    def saving():
        return any((folder / "_checkpoints").glob("*.partial"))

    while process.is_alive():
        if saving():
            os.kill(process.pid, signal.SIGSTOP)
            until(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text())
            if saving():
                return
            os.kill(process.pid, signal.SIGCONT)
    pytest.fail("the run ended before a save was caught")


@pytest.mark.slow
def test_sigkill_at_random_moments_and_during_saves(configure, tmp_path):
    changes = {"steps": 150, "schedule": "cosine", "micro_batch_size": 2, "checkpoint_every": 3}
    changes |= {"evaluate_every": 4, "preview_every": 5, "keep_checkpoints": 2}
    straight = tb.fit(configure("straight", **changes))
    config = configure(**changes)
    file = save_config(config, tmp_path / "c.json")
    chance = random.Random(0)

    for moment in ("loading", "save", "random", "save", "random", "random", "save", "random"):
        reached = logged_steps(config.out)
        by_folder = reached and chance.random() < 0.5
        arguments = ["resume", config.out] if by_folder else ["train", file]
        process = command(*arguments)
        try:
            until((config.out / "status.json").exists)
            if moment != "loading":
                until(lambda reached=reached: logged_steps(config.out) > reached)
            time.sleep(chance.uniform(0, 0.3))
            if moment == "save":
                freeze_during_a_save(process, config.out)
        finally:
            process.kill()
            process.join()
        assert process.exitcode == -signal.SIGKILL
        run = tb.Run(config.out)
        assert run.status.state == "killed"
        assert all(checkpoints.read(path).step == step for step, path in run.checkpoints().items())

    subprocess.run([*TUNEBOOK, "resume", config.out], check=True)
    assert_same_bits(run, straight)
    assert list(run.checkpoints()) == list(straight.checkpoints())
    assert not list(config.out.rglob("*.partial"))


class Killed(BaseException):
    pass


@pytest.mark.filterwarnings("ignore::tunebook.TunebookWarning")
def test_a_kill_at_each_rename_while_going_back_loses_no_checkpoint(configure, monkeypatch):
    short = {"steps": 3, "checkpoint_every": 1, "preview_every": 0}
    straight = tb.fit(configure("straight", **short))
    replace = os.replace
    for allowed in range(6):
        run = tb.fit(configure(f"run{allowed}", **short))
        budget = iter(range(allowed))

        def mortal(source, target, budget=budget):
            if os.path.exists(source) and next(budget, None) is None:
                raise Killed
            replace(source, target)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", mortal)
            with pytest.raises(Killed):
                tb.resume(run.checkpoints()[1])
        assert len(list(run.folder.rglob("*_checkpoint.zip"))) == 3
        assert_same_bits(tb.resume(run), straight)


@pytest.mark.slow
def test_a_write_that_the_system_refuses_halfway(configure, stopped_at, straight):
    run = stopped_at(configure(), 2)
    saved = members(run.checkpoints()[2])
    limit = run.checkpoints()[2].stat().st_size // 2
    refused = subprocess.run(
        [*TUNEBOOK, "resume", run.folder],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
    )
    assert refused.returncode == 1
    assert "0000004_checkpoint.zip: cannot be written" in refused.stderr
    assert "Traceback" not in refused.stderr
    assert members(run.checkpoints()[2]) == saved
    assert_same_bits(tb.resume(run), straight)
