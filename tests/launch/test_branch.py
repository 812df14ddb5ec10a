"""Branches and moments of the jobs that train on a folder."""

import os
import shutil
import signal
import subprocess

import numpy as np
import pytest

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tests.helpers import (
    FIXTURES,
    ON_MLX,
    TUNEBOOK,
    assert_same_bits,
    logged_steps,
    save_pipeline,
    until,
)
from tests.helpers import snapshot as files_of
from tunebook.cli import main
from tunebook.diffusion.families import ddpm

CASES = ["ddpm", "flux", pytest.param("mlx", marks=ON_MLX), "midi"]


@pytest.mark.parametrize("case", CASES)
def test_a_branch_and_a_moment_repeat_the_run_with_its_data_gone(request, tmp_path, case):
    keys = {"steps": 5, "checkpoint_every": 2, "schedule": "cosine"}
    if case in ("ddpm", "midi"):
        config = request.getfixturevalue({"ddpm": "configure", "midi": "rehearse"}[case])(**keys)
    else:
        backend = "mlx" if case == "mlx" else "torch"
        config = request.getfixturevalue("tune")("flux-dev", backend=backend, **keys)
    run = tb.fit(config)
    shutil.rmtree(config.data)
    before = files_of(run)
    for step in (2, 3) if case == "ddpm" else (3,):
        assert_same_bits(run.branch(step, tmp_path / str(step)), run)
    moment, logged = run.at(4), run.metrics()
    assert moment.losses == pytest.approx(logged["example_loss"][3], rel=1e-5 * (case == "mlx"))
    assert moment.grad_norm == pytest.approx(logged["grad_norm"][3], rel=1e-4)
    assert moment.examples == run.batch(4).paths
    assert moment.grad_norm < moment.example_norms.max() * float(moment.batch["weight"].max())
    assert files_of(run) == before

    left_out = run.branch(3, tmp_path / "without", without=moment.examples[0])
    kept = left_out.at(4)
    assert kept.losses.tolist() == moment.losses.tolist()
    weights = [
        w * (n != kept.examples[0])
        for n, w in zip(kept.examples, moment.batch["weight"].tolist(), strict=True)
    ]
    assert kept.batch["weight"].tolist() == weights
    assert left_out.metrics()["grad_norm"][3] == pytest.approx(kept.grad_norm, rel=1e-4)
    assert kept.grad_norm != pytest.approx(moment.grad_norm, rel=1e-4)


def test_a_change_that_cannot_apply_is_refused_with_its_reason(configure, tmp_path):
    run = tb.fit(configure(steps=2))
    refusals = {
        "rank cannot change, since a branch has its parent's weights": {"rank": 4},
        "flip cannot change, since a branch sees its parent's examples": {"flip": True},
        "data cannot change": {"data": tmp_path},
        "should be 'adamw', ": {"optimizer": "sgd"},
        r'has not trained on "7\.png"; the nearest': {"without": ["7.png"]},
        "has other weights": {"model": save_pipeline(tmp_path / "other", seed=1)},
    }
    for cause, changes in refusals.items():
        with pytest.raises(tb.TunebookError, match=cause):
            run.branch(1, tmp_path / "b", **changes)
    assert not (tmp_path / "b").exists()
    assert run.branch(1, tmp_path / "b", rank=2).status.state == "finished"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*going back")
def test_a_branch_survives_kills_in_its_replay_and_after_and_outlives_its_parent(
    configure, tmp_path
):
    keys = {"steps": 90, "checkpoint_every": 20, "evaluate_every": 45, "preview_every": 90}
    run, out = tb.fit(configure(schedule="cosine", **keys)), tmp_path / "killed"
    changes = {"learning_rate": 1e-3, "weight_decay": 0.2, "without": ["1.png"]}
    straight = run.branch(38, tmp_path / "straight", **changes)
    flags = ["--learning-rate=1e-3", "--weight-decay=0.2", "--without", "1.png"]
    commands = ["branch", run.folder, "38", "--out", out, *flags], ["resume", out]
    for command, step in zip(commands, (23, 42), strict=True):
        with subprocess.Popen([*TUNEBOOK, *command]) as trainer:
            until(lambda: tb.Run(out).status.pid if (out / "status.json").exists() else None)
            until(lambda step=step: logged_steps(out) >= step)
            os.kill(trainer.pid, signal.SIGKILL)
        assert tb.Run(out).status.state == "killed"
        shutil.rmtree(run.folder, ignore_errors=True)
    assert main(["resume", str(out)]) == 0
    assert_same_bits(branch := tb.Run(out), straight)
    assert np.array_equal(branch.batch(1).pixels, straight.batch(1).pixels)


def test_a_search_loads_the_model_once(configure, tmp_path, monkeypatch):
    run, loads, load = tb.fit(configure(steps=4)), [], ddpm.with_adapter
    monkeypatch.setattr(ddpm, "with_adapter", lambda *given: loads.append(1) or load(*given))
    search = run.find_rate(3, tmp_path / "rates", rates=[1e-5, 1e-2], steps=6)
    assert (search.rate, len(loads)) == (1e-2, 1)
    alone = run.branch(3, tmp_path / "alone", learning_rate=1e-2, steps=9)
    assert search.runs[0].metrics()["loss"].tolist() == alone.metrics()["loss"].tolist()


@pytest.mark.filterwarnings("ignore:Since the checkpoint")
def test_a_run_of_the_first_format_can_be_entered_and_branched(tmp_path):
    (folder,) = shutil.copytree(FIXTURES / "format_1", tmp_path / "old").glob("*/run.json")
    run = tb.Run(folder.parent)
    assert run.at(2).losses == pytest.approx(run.batch(2).losses, rel=1e-4)
    again = run.branch(1, tmp_path / "b").metrics()["loss"]
    assert again[: run.status.step] == pytest.approx(run.metrics()["loss"], rel=1e-4)


@pytest.mark.parametrize("edit", ["caption", "loss"])
def test_a_branch_of_a_parent_that_was_trained_anew_is_another_run(configure, tmp_path, edit):
    def train(is_edited):
        if edit == "caption":  # which a DDPM does not read, so that its losses stay the same
            (tmp_path / "photos/4.txt").write_text("edited" if is_edited else "first")
            return tb.fit(configure(steps=2))

        def loss(model, batch):  # the same at step 1, from which the next steps go elsewhere
            losses = torch_loss(model, batch)[0]
            return 2 * losses.detach() - losses if is_edited else losses

        kept.append(model := torch_model())
        return tb.train(model, DATA, loss, out=tmp_path / "run", steps=4, learning_rate=0.05)

    kept, keys = [], {"out": tmp_path / "branch", "learning_rate": 0.1}
    train(False).branch(1, **keys)
    shutil.rmtree(tmp_path / "run")
    assert train(False).branch(1, **keys).status.state == "finished"
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(tb.TunebookError, match="holds another run"):
        train(True).branch(1, **keys)


def test_a_branch_keeps_its_settings_when_its_parent_gets_others(configure, tmp_path):
    parent = tb.fit(configure(steps=4))
    parent.branch(4, tmp_path / "branch", steps=6)
    tb.resume(parent, steps=5, checkpoint_every=1, preview_count=1)
    branch = parent.branch(4, tmp_path / "branch", steps=8)
    assert (list(branch.checkpoints()), branch.config.preview_count) == ([4, 6, 8], 2)
