"""What a copy of a live run says of its trainer."""

import json
import shutil
import subprocess
import threading
import time

import pytest

import tunebook as tb
from tests.helpers import logged_steps, until
from tests.mirrored import machine, train
from tunebook.runs import heartbeat, status
from tunebook.views.dashboard import describe

HOUR = 3600


@pytest.fixture
def later(monkeypatch):
    """Moves this process's clock on. The times of files stay as they are."""
    now = time.time
    return lambda seconds: monkeypatch.setattr(time, "time", lambda: now() + seconds)


@pytest.fixture
def copy(tmp_path):
    """A copy of a run that seems to be training, and a function that delivers a beat to it."""
    folder = shutil.copytree(train(tmp_path / "run").folder, tmp_path / "copy")
    status.write(folder, "running")

    def beat(skew=0):
        old = json.loads((folder / heartbeat.NAME).read_text())
        new = old | {"time": time.time() + skew, "every": 0.2, "host": "gpu-1"}
        (folder / "beat").write_text(json.dumps(new))
        (folder / "beat").replace(folder / heartbeat.NAME)

    return tb.Run(folder), beat


@pytest.mark.slow
def test_a_folder_that_rsync_keeps_up_to_date_follows_its_run(tmp_path, later):
    def sync():
        done = subprocess.run(["rsync", "-a", f"{tmp_path}/gpu/run/", tmp_path / "copy"])
        assert done.returncode in (0, 24)  # a temporary file has vanished

    with machine(tmp_path / "gpu", steps=100_000):
        until(lambda: logged_steps(tmp_path / "gpu/run") > 4)
        sync()
        run = tb.Run(tmp_path / "copy")
        first = run.status
        assert describe(first).startswith("running elsewhere, step")
        assert (first.alive, first.pid) == (True, None)
        assert run._dashboard().is_live
        with pytest.raises(tb.TunebookError, match="is a copy of a run that is training"):
            run.stop()
        until(lambda: sync() or run.status.step > first.step)
    assert tb.Run((tmp_path / "gpu/run").rename(tmp_path / "moved")).status.state == "killed"
    later(590)
    assert run.status.state == "running"
    later(610)
    assert (run.status.state, run.status.alive) == ("silent", False)
    with pytest.raises(tb.TunebookError, match="Not heard from for 10 minutes"):
        run.wait()


@pytest.mark.parametrize("skew", [-50 * HOUR, -HOUR, 0, HOUR, 50 * HOUR])
def test_the_trainers_clock_may_be_wrong(copy, later, skew):
    run, beat = copy
    beat(skew)
    (next_beat := threading.Timer(0.1, beat, [skew])).start()
    assert run.status.state == "running"
    next_beat.join()
    assert "Running elsewhere, on gpu-1" in run.status.message
    later(610)
    assert run.status.state == "silent"


def test_a_new_copy_of_a_run_that_died_long_ago_is_not_running(copy):
    run, beat = copy
    beat(-5 * HOUR)
    assert describe(run.status).startswith("not heard from")
    assert run.status.message.startswith("Not heard from for 5 hours. It was training on gpu-1")


def test_a_heartbeat_that_cannot_be_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNEBOOK_HEARTBEAT_SECONDS", "often")
    with pytest.raises(tb.TunebookError, match="TUNEBOOK_HEARTBEAT_SECONDS"):
        train(tmp_path / "run")
