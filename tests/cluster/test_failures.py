"""A run on a cluster of two nodes, when things go wrong."""

import os
import re
import signal

import nbformat
import pytest
import ray
import torch
from nbclient import NotebookClient

import tunebook as tb
from tests.custom.models import TEXTS, bigram, weighted_loss
from tests.helpers import assert_same_bits, logged_steps, save_config, until


def is_free():
    return ray.available_resources().get("CPU") == 2


def follower(run):
    """The process of the worker that does not write."""
    import psutil  # Ray brings it

    names = {
        each.pid: " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"])
    }
    job = psutil.Process(run.status.pid).environ()["RAY_JOB_ID"]
    (other,) = (
        pid
        for pid, name in names.items()
        if name.startswith("ray::RayTrainWorker")
        and pid != run.status.pid
        and psutil.Process(pid).environ()["RAY_JOB_ID"] == job
    )
    assert psutil.Process(other).ppid() != psutil.Process(run.status.pid).ppid(), "on one node"
    return other


def test_several_workers_keep_a_mirror_and_a_killed_one_costs_no_bit(cluster, configure, tmp_path):
    keys = {"workers": 2, "ray_address": cluster.address, "steps": 24, "checkpoint_every": 4}
    keys |= {"evaluate_every": 12, "preview_every": 12}
    straight = tb.fit(configure("straight", mirror=tmp_path / "drive", **keys), progress=False)
    assert_same_bits(tb.Run(tmp_path / "drive"), straight)

    run = tb.start(configure(**keys))
    until(lambda: logged_steps(run.folder) > 4, 300)
    os.kill(leader := run.status.pid, signal.SIGSTOP)  # or it might finish during the search
    os.kill(follower(run), signal.SIGKILL)
    os.kill(leader, signal.SIGCONT)
    run.wait(600, progress=False)
    assert "A worker was lost, and the run went on from step" in run.status.message
    assert_same_bits(run, straight)
    assert not (run.folder / ".ray").exists()
    until(is_free)


@pytest.mark.filterwarnings("ignore:A worker was lost")
def test_workers_whose_group_is_ended_start_again_and_weigh_tokens_as_one_does(cluster, tmp_path):
    """Ray ends the group under the survivors of a lost worker, at any point of their step."""
    ended = tmp_path / "ended"

    def loss(model, batch):
        if torch.distributed.get_rank() == 1 and not ended.exists():
            ended.touch()
            torch.distributed.destroy_process_group()
        return weighted_loss(model, batch)

    options = {"steps": 4, "batch_size": 5, "held_out": TEXTS[:5], "progress": False}
    on_ray = {"workers": 2, "ray_address": cluster.address, "micro_batch_size": 2}
    run = tb.train(bigram(), TEXTS, loss, out=tmp_path / "two", **options, **on_ray)
    assert (run.status.state, "A worker was lost" in run.status.message) == ("finished", True)
    until(is_free)

    alone = tb.train(bigram(), TEXTS, weighted_loss, out=tmp_path / "one", **options)
    for key in ("loss", "accuracy", "grad_norm"):
        assert run.metrics()[key] == pytest.approx(alone.metrics()[key], rel=1e-5)
    assert run.held_out_loss() == pytest.approx(alone.held_out_loss(), rel=1e-5)


def test_an_exception_in_one_worker_reaches_the_notebook(cluster, configure, tmp_path):
    config = configure("poisoned", workers=2, ray_address=cluster.address)
    cell = f"import tunebook as tb; tb.fit({str(save_config(config, tmp_path / 'c.json'))!r})"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    NotebookClient(notebook, timeout=400, allow_errors=True).execute()
    error = notebook.cells[0].outputs[-1]
    assert error.ename == "TunebookError"
    assert " of 2 failed:" in error.evalue
    assert error.evalue.rstrip().endswith("ZeroDivisionError: a fault on one node")
    run = tb.Run(config.out)
    assert (run.status.state, list(run.checkpoints())) == ("failed", [2])
    started = re.findall(r"pid=(\d+)\) world_rank", (run.folder / "train.log").read_text())
    assert len(set(started)) == 2, "the workers were started again"
    until(is_free)


def test_a_folder_that_a_node_cannot_see_is_named(cluster, configure):
    config = configure(out=cluster.private / "run", workers=2, ray_address=cluster.address)
    with pytest.raises(tb.TunebookError, match="`out` must be on a filesystem"):
        tb.fit(config, progress=False)


def test_a_cache_that_a_node_cannot_see_is_not_used(
    cluster, configure, cache, monkeypatch, tmp_path
):
    from tunebook.launch import ray_nodes

    config = configure(workers=2)
    assert ray_nodes.shared_cache(config, ray.nodes(), tmp_path) == cache
    monkeypatch.setenv("TUNEBOOK_CACHE", str(cluster.private / "cache"))
    assert ray_nodes.shared_cache(config, ray.nodes(), tmp_path) is None
    (cluster.private / "photos").mkdir()
    with pytest.raises(tb.TunebookError, match=r"photos: the Ray node .* `data` must be"):
        ray_nodes.shared_cache(configure(data=cluster.private / "photos"), ray.nodes(), tmp_path)


def test_a_run_that_waits_for_nodes_says_so_and_can_be_stopped(cluster, configure):
    run = tb.start(configure(workers=3, ray_address=cluster.address))
    until(lambda: "3 workers need a CPU each, and the cluster has 2" in run.status.message)
    run.stop()
    assert (run.status.state, run.status.step) == ("stopped", 0)
    until(is_free)
