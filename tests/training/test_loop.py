import contextlib
import itertools
import threading

import numpy as np
import pytest

import tunebook as tb
from tests.helpers import members, python, save_photo
from tunebook.backends.torch.learner import TorchLearner
from tunebook.diffusion import loss as diffusion_loss
from tunebook.diffusion.dataset import PictureDataset
from tunebook.diffusion.families.ddpm import Ddpm


def test_every_step_is_recorded_and_monitoring_starts_at_step_0(configure):
    run = tb.fit(configure(steps=7))
    metrics = run.metrics()
    assert metrics["step"].tolist() == [1, 2, 3, 4, 5, 6, 7]
    assert metrics["example_loss"].shape == metrics["timestep"].shape == (7, 3)
    assert metrics["loss"] == pytest.approx(metrics["example_loss"].mean(axis=1))
    assert (metrics["grad_norm"] > 0).all()
    assert (metrics["seconds"] > 0).all()
    assert list(run.fixed_loss()) == run.sample_steps() == [0, 3, 6, 7]
    assert list(run.checkpoints()) == [2, 4, 6, 7]
    assert run.samples(0).shape == (2, 16, 16, 3)
    assert run.held_out_loss() == {}


@pytest.mark.parametrize(
    ("given", "optimizer", "steps"),
    [
        ({}, "muon", 60),
        ({"learning_rate": 2e-3}, "adamw", 150),
        ({"optimizer": "adamw"}, "adamw", 150),
    ],
)
def test_the_ddpm_has_muons_recipe_unless_a_rate_is_given(
    model, photos, tmp_path, stopped_at, given, optimizer, steps
):
    quiet = {"evaluate_every": 0, "preview_every": 0}
    run = stopped_at(tb.Config(model=model, data=photos, out=tmp_path / "run", **quiet, **given), 2)
    assert (run.config.optimizer, run.config.steps) == (optimizer, steps)
    branch = run.branch(2, tmp_path / "branch", learning_rate=1e-3, steps=3)
    assert branch.config.optimizer == optimizer


def test_a_rate_that_brings_adamw_starts_another_run_and_says_so(model, photos, tmp_path, capsys):
    def fit(**given):
        quiet = {"evaluate_every": 0, "preview_every": 0, "steps": 1}
        return tb.fit(tb.Config(model=model, data=photos, **quiet, **given))

    with contextlib.chdir(tmp_path):
        default, with_rate = fit(), fit(learning_rate=0.026)
        assert "optimizer was 'muon' and is now 'adamw'" in "".join(capsys.readouterr())
        assert (default.config.optimizer, with_rate.config.optimizer) == ("muon", "adamw")
        assert fit(learning_rate=0.026, optimizer="adamw").folder == with_rate.folder


def test_fixed_loss_and_samples_change_only_when_the_weights_do(configure):
    frozen = tb.fit(configure("frozen", learning_rate=1e-30))
    assert len(set(frozen.fixed_loss().values())) == 1
    assert np.array_equal(frozen.samples(0), frozen.samples(6))
    learning = tb.fit(configure())
    assert learning.fixed_loss()[6] < learning.fixed_loss()[0] == frozen.fixed_loss()[0]
    assert not np.array_equal(learning.samples(0), learning.samples(6))


def test_how_often_we_look_or_save_changes_no_weight(configure, tmp_path):
    save_photo(tmp_path / "other/a.png", 99)
    never = tb.fit(configure("never", checkpoint_every=0, evaluate_every=0, preview_every=0))
    often = {"checkpoint_every": 1, "evaluate_every": 1, "preview_every": 1, "preview_count": 5}
    always = tb.fit(configure("always", **often, keep_checkpoints=2, held_out=tmp_path / "other"))
    assert (never.sample_steps(), never.fixed_loss(), list(never.checkpoints())) == ([], {}, [6])
    assert members(never.checkpoints()[6]) == members(always.checkpoints()[6])
    assert np.array_equal(never.metrics()["example_loss"], always.metrics()["example_loss"])


def test_timestep_power_skews_training_and_leaves_the_fixed_loss_uniform(configure):
    even, skewed = (tb.fit(configure(f"power{p}", timestep_power=p, steps=2)) for p in (1, 2))
    squares = even.metrics()["timestep"] ** 2 / 1000
    assert skewed.metrics()["timestep"] == pytest.approx(squares, abs=2)
    assert skewed.fixed_loss()[0] == even.fixed_loss()[0]


@pytest.mark.parametrize(
    ("changes", "draws"),
    [({"evaluate_every": 1}, 2), ({"evaluate_every": 25}, 20), ({"evaluation_draws": 7}, 7)],
    ids=str,
)
def test_an_evaluation_is_sized_to_its_first_cadence(configure, monkeypatch, changes, draws):
    sizes, evaluate = set(), TorchLearner.evaluate

    def counted(self, batch):
        sizes.add(len(batch["weight"]))
        return evaluate(self, batch)

    monkeypatch.setattr(TorchLearner, "evaluate", counted)
    tb.fit(configure(steps=1, **changes))
    tb.resume(tb.fit(configure(steps=2, evaluation_draws=draws)), steps=3, evaluate_every=2)
    assert sizes == {draws}


def test_the_next_batch_is_built_during_a_step_and_its_fault_waits_for_its_own(
    configure, monkeypatch
):
    planned, plan, step = threading.Event(), PictureDataset.plan, TorchLearner.begin_step

    def failing(self, number):
        if number == 2:
            planned.set()
            raise tb.TunebookError("step 2 cannot be read")
        return plan(self, number)

    def waiting(self, *given):
        assert planned.wait(60)
        return step(self, *given)

    monkeypatch.setattr(PictureDataset, "plan", failing)
    monkeypatch.setattr(TorchLearner, "begin_step", waiting)
    with pytest.raises(tb.TunebookError, match="step 2 cannot be read"):
        tb.fit(config := configure(checkpoint_every=1))
    assert list(tb.Run(config.out).checkpoints()) == [1]


@pytest.mark.slow
def test_a_run_in_a_thread_outlives_the_main_thread(configure):
    code = """import sys, threading, time, tunebook as tb
run = tb.Run(sys.argv[1])
threading.Thread(target=lambda: tb.resume(run, steps=12, progress=False)).start()
while run.status.step < 3: time.sleep(0.01)"""
    run = tb.fit(configure(steps=1, evaluate_every=0, preview_every=0))
    python(code, run.folder)
    assert (run.status.state, run.status.step) == ("finished", 12)


def test_another_seed_gives_another_adapter(configure):
    one, two = (tb.fit(configure(f"seed{seed}", seed=seed, steps=1)) for seed in (0, 1))
    assert members(one.checkpoints()[1]) != members(two.checkpoints()[1])


@pytest.mark.parametrize("where", ["photos/check", "elsewhere", "photos/link"])
def test_held_out_pictures_are_measured_and_never_trained_on(configure, tmp_path, where):
    (tmp_path / "linked").mkdir()
    (tmp_path / "photos/link").symlink_to(tmp_path / "linked")
    save_photo(tmp_path / where / "unseen.png", 99)
    run = tb.fit(configure(held_out=tmp_path / where))
    assert not any("unseen" in path for step in range(1, 7) for path in run.batch(step).paths)
    alone = tb.fit(configure("alone", data=tmp_path / where, steps=1))
    assert list(run.held_out_loss()) == [0, 3, 6]
    assert run.held_out_loss()[0] == alone.fixed_loss()[0] != run.fixed_loss()[0]


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_step_that_is_not_finite_stops_the_run_and_names_its_examples(
    configure, monkeypatch, what
):
    straight = tb.fit(configure("straight", evaluate_every=0))
    names = straight.batch(4).paths
    healthy, steps = diffusion_loss.squared_error, itertools.count(1)

    def poisoned(prediction, batch):
        loss = healthy(prediction, batch)
        if next(steps) <= 3:
            return loss
        if what == "gradient":
            return loss + (loss - loss.detach()).sqrt()  # adds 0, with an infinite slope
        return loss * loss.new_tensor([1, float("nan"), 1])

    monkeypatch.setattr(diffusion_loss, "squared_error", poisoned)
    culprits = names[1] if what == "loss" else ", ".join(dict.fromkeys(names))
    with pytest.raises(tb.TunebookError, match=f"step 4: the {what} .* are {culprits}. "):
        tb.fit(config := configure(evaluate_every=0))
    run = tb.Run(config.out)
    assert (run.status.state, run.status.step, list(run.checkpoints())) == ("failed", 3, [2])
    assert "step 4" in run.status.message
    assert members(run.checkpoints()[2]) == members(straight.checkpoints()[2])


def test_a_rate_that_really_diverges_saves_nothing_that_is_not_finite(configure):
    config = configure(learning_rate=1e30, checkpoint_every=1, warmup_steps=0)
    with pytest.raises(tb.TunebookError, match=r"step 2: the loss is not finite.*\.png"):
        tb.fit(config)
    assert all(
        np.isfinite(weight).all() for weight in tb.Run(config.out).adapter().weights.values()
    )


def test_an_update_that_overflows_is_not_saved(configure):
    config = configure(learning_rate=1e300, checkpoint_every=1)
    with pytest.raises(tb.TunebookError, match="step 1: the update is not finite"):
        tb.fit(config)
    assert tb.Run(config.out).checkpoints() == {}


def test_the_batch_that_a_run_shows_is_the_one_that_the_model_got(configure, monkeypatch, photos):
    seen = []
    build = Ddpm.build

    def spying_build(*arguments):
        unet = build(*arguments)
        unet.register_forward_pre_hook(lambda _, inputs: seen.append([x.numpy() for x in inputs]))
        return unet

    monkeypatch.setattr(Ddpm, "build", spying_build)
    run = tb.fit(configure(evaluate_every=0, preview_every=0))
    photos.rename(photos.with_name("gone"))
    assert len(seen) == 6
    for step, (noised, timesteps) in enumerate(seen, 1):
        batch = run.batch(step)
        assert batch.noised.tobytes() == noised.tobytes()
        assert np.array_equal(batch.timesteps, timesteps)
        assert batch.captions == [f"caption {path[0]}" for path in batch.paths]
