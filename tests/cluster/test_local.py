"""The cluster that Tunebook starts by itself."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import ray  # noqa: F401  (it brings psutil)

import tunebook as tb
from tests.helpers import TUNEBOOK, curve, distance, logged_steps, save_config, until


def started_for(cache):
    """Every process that has this test's cache in its environment."""
    import psutil

    found = psutil.process_iter(["environ", "cmdline"])
    return [p.info for p in found if (p.info["environ"] or {}).get("TUNEBOOK_CACHE") == str(cache)]


def test_it_stops_at_ctrl_c_and_goes_on_with_another_worker_count(configure, tmp_path, cache):
    keys = {"steps": 30, "batch_size": 4, "checkpoint_every": 0, "learning_rate": 1e-3}
    keys |= {"evaluate_every": 0, "preview_every": 0}
    config = configure(workers=3, **keys)
    command = [*TUNEBOOK, "train", save_config(config, tmp_path / "c.json")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as trainer:
        until(lambda: logged_steps(config.out) or trainer.poll(), 400)
        trainer.send_signal(signal.SIGINT)
        processes = started_for(cache)
        assert "saved and stopped at step" in trainer.communicate()[1]
    assert trainer.returncode == 130
    until(lambda: not started_for(cache))

    # The head has a home of its own, with the file that keeps it from asking where it is.
    (head,) = (each for each in processes if each["cmdline"][0].endswith("gcs_server"))
    assert head["environ"]["HOME"] != os.environ["HOME"]
    assert Path(head["environ"]["HOME"], "ray_bootstrap_config.yaml").exists()
    assert "--node-ip-address=127.0.0.1" in head["cmdline"]

    run = tb.Run(config.out)
    assert (run.status.state, list(run.checkpoints())) == ("stopped", [run.status.step])
    with pytest.warns(tb.TunebookWarning, match="workers was 3 and is 1"):
        tb.resume(run, workers=1, progress=False)
    alone = tb.fit(configure("alone", **keys), progress=False)
    assert [line["timestep"] for line in curve(run)] == [line["timestep"] for line in curve(alone)]
    assert distance(run.adapter().weights, alone.adapter().weights) < 1e-4


def test_an_address_where_nothing_listens_is_named(configure):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unheard.getsockname()[1]}"
        with pytest.raises(tb.TunebookError, match=f"{address}: cannot join .*refused"):
            tb.fit(configure(workers=2, ray_address=address), progress=False)


def test_gpus_that_this_machine_lacks_are_refused(configure):
    with pytest.raises(tb.TunebookError, match="17 workers need a GPU each, and this machine has"):
        tb.fit(configure(workers=17, device="cuda"), progress=False)
