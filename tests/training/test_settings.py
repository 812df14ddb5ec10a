"""The settings that other trainers' configs use: each against a library, and through a resume."""

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.training_utils import compute_snr

import tunebook as tb
from tests import stock
from tests.helpers import ON_MLX, assert_same_bits, distance

TAGS = "sks dog, grass, sun, ball, collar"
SETTINGS = [
    {"betas": (0.5, 0.9)},
    {"optimizer": "adamw8bit", "rank": 64},  # it keeps small tensors in 32 bits
    {"optimizer": "adafactor"},
    {"optimizer": "muon"},
    {"optimizer": "prodigy", "learning_rate": None},
    {"ema_decay": 0.6, "evaluate_every": 2, "preview_every": 3},
    {"schedule": "linear", "restarts": 1, "warmup_steps": 1},
    {"resolutions": [32, 48], "resolution": None, "steps": None, "epochs": 1},
    {"shuffle_tags": True, "tag_dropout": 0.3, "keep_tags": 1},
]


@pytest.fixture(autouse=True)
def tagged(photos):
    for path in photos.glob("*.txt"):
        path.write_text(TAGS)


def assert_resumes_exactly(tune, stopped_at, family, changes):
    changes = {"steps": 5} | changes
    straight = tb.fit(tune(family, "straight", **changes))
    stopped_at(config := tune(family, **changes), 3)
    assert_same_bits(tb.fit(config), straight)
    return straight


@pytest.mark.parametrize("changes", SETTINGS, ids=str)
def test_a_resume_is_exact(tune, stopped_at, changes):
    assert_resumes_exactly(tune, stopped_at, "flux-schnell", changes)


def test_min_snr_and_noise_offset_match_a_plain_loop_and_resume(tune, stopped_at):
    changes = {"min_snr_gamma": 2, "noise_offset": 0.5, "steps": 5}
    run = assert_resumes_exactly(tune, stopped_at, "sd15", changes)
    plain = tb.fit(tune("sd15", "plain", steps=1)).batch(1)
    offsets = (run.batch(1).noise - plain.noise).reshape(2, 4, -1)
    assert offsets.std(axis=2).max() < 1e-6 < 0.2 < offsets[..., 0].std() < 1

    scheduler = DDPMScheduler.from_pretrained(run.config.model, subfolder="scheduler")
    every = compute_snr(scheduler, torch.tensor(run.metrics()["timestep"]).flatten())
    assert every.min() < 2 < every.max()

    def weighted(errors, batch):
        """The log has each example's own loss, and only the gradient is weighted."""
        snr, losses = compute_snr(scheduler, torch.tensor(batch.timesteps)), errors.mean((1, 2, 3))
        return losses.detach() + (losses - losses.detach()) * snr.clamp(max=2) / snr

    stock.assert_matches_a_plain_loop(run, weighted)


def theirs(name, weights):
    from bitsandbytes.optim import AdamW8bit
    from prodigyopt import Prodigy
    from transformers import Adafactor

    how = {"weight_decay": 0.01}
    if name == "adafactor":
        return Adafactor(weights, 0.01, scale_parameter=False, relative_step=False, **how)
    how["betas"] = (0.8, 0.95)
    if name == "prodigy":
        return Prodigy(weights, 1, use_bias_correction=True, safeguard_warmup=True, **how)
    return {"adamw": torch.optim.AdamW, "adamw8bit": AdamW8bit}[name](weights, 0.01, **how)


@pytest.mark.parametrize("name", ["adamw", "adamw8bit", "adafactor", "prodigy"])
def test_an_optimizer_matches_a_plain_loop(tune, name):
    how = {} if name == "adafactor" else {"betas": (0.8, 0.95)}
    how |= {"learning_rate": None, "steps": 12} if name == "prodigy" else {}
    run = tb.fit(tune("sd15", optimizer=name, **how))
    stock.assert_matches_a_plain_loop(run, make=lambda weights: theirs(name, weights))


def test_the_moving_average_of_your_own_model_is_torchs(tmp_path):
    def made():
        torch.manual_seed(0)
        return torch.nn.Linear(80, 64), torch.randn(12, 80)

    def loss(model, batch):
        return (model(batch) - 1).square().mean(1)

    how = {"steps": 8, "batch_size": 4, "schedule": "constant", "warmup_steps": 0}
    how |= {"max_grad_norm": 0, "learning_rate": 0.01, "ema_decay": 0.7, "betas": (0.8, 0.95)}
    run = tb.train(*made(), loss, out=tmp_path / "run", **how)

    model, data = made()
    first, optimizer = model.weight.detach().clone(), theirs("adamw", model.parameters())
    average = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.7)
    )
    average.update_parameters(model)
    for step in range(1, 9):
        loss(model, data[run.batch(step).indices]).mean().backward()
        optimizer.step(), optimizer.zero_grad(), average.update_parameters(model)
    ours = run.load_into(made()[0]).weight.detach()
    assert (ours - average.module.weight).norm() < 1e-3 * (average.module.weight - first).norm()


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_a_restarting_schedule_is_transformers(configure, schedule):
    from transformers import get_scheduler

    restarts = {"linear": 0, "cosine": 2}[schedule]
    run = tb.fit(configure(schedule=schedule, restarts=restarts, warmup_steps=0, steps=12))
    optimizer = torch.optim.SGD([torch.zeros(1)], run.config.learning_rate)
    name, more = ("cosine_with_restarts", {"num_cycles": 3}) if restarts else ("linear", {})
    shape = get_scheduler(name, optimizer, 0, 12, more).lr_lambdas[0]
    expected = [run.config.learning_rate * shape(step) for step in range(12)]
    assert run.metrics()["learning_rate"] == pytest.approx(expected, abs=1e-9)


def test_an_epoch_counts_repeats_and_resolutions_and_more_epochs_extend_the_run(tune):
    how = {"resolutions": [32, 64], "resolution": None, "repeats": {"0.png": 2}, "batch_size": 1}
    run = tb.fit(tune("flux-schnell", steps=None, epochs=1, **how))
    batches = [run.batch(step) for step in range(1, run.config.steps + 1)]
    seen = sorted((batch.paths[0], batch.pixels[0].size > 3 * 48 * 48) for batch in batches)
    assert seen == sorted((f"{n}.png", large) for n in (0, *range(5)) for large in (False, True))
    assert tb.resume(run, epochs=1.5).status.step == 18


def test_tags_are_shuffled_and_dropped_but_for_the_first(tune):
    how = {"shuffle_tags": True, "tag_dropout": 0.3, "keep_tags": 1, "steps": 8, "batch_size": 3}
    run = tb.fit(tune("flux-schnell", **how))
    seen = {tuple(c.split(", ")) for step in range(1, 9) for c in run.batch(step).captions}
    every = TAGS.split(", ")
    assert {tags[0] for tags in seen} == {"sks dog"}
    assert all(len(set(tags)) == len(tags) and set(tags) <= set(every) for tags in seen)
    assert any(len(tags) < 5 for tags in seen)
    assert any(list(tags) != sorted(tags, key=every.index) for tags in seen)
    assert stock.losses(stock.load(run.config.model), run, 1) == pytest.approx(
        run.batch(1).losses, rel=1e-4
    )


@pytest.mark.parametrize("backend", ["torch", pytest.param("mlx", marks=ON_MLX)])
def test_the_average_is_what_is_saved_and_leaves_training_alone(tune, backend):
    how = {"backend": backend, "checkpoint_every": 1, "resolution": (32, 32), "betas": (0.5, 0.9)}
    plain = tb.fit(tune("flux-schnell", "plain", **how))
    run = tb.fit(tune("flux-schnell", ema_decay=0.5, evaluate_every=2, **how))
    assert np.array_equal(run.metrics()["loss"], plain.metrics()["loss"])
    ups = [k for k in plain.adapter().weights if "lora_B" in k]
    expected = {
        k: sum(plain.adapter(n).weights[k] / 2 ** (5 - n) for n in range(1, 5)) for k in ups
    }
    assert distance({k: run.adapter().weights[k] for k in ups}, expected) < 1e-6


def test_a_branch_may_change_the_optimizer(configure, tmp_path):
    run = tb.fit(configure())
    branch = run.branch(3, tmp_path / "branch", optimizer="adafactor")
    same = branch.metrics()["loss"] == run.metrics()["loss"]
    assert same.tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"min_snr_gamma": 5}, "is a flow model"),
        ({"v_prediction": True}, "predicts a flow, and v_prediction applies only to a single file"),
        ({"optimizer": "prodigy", "backend": "mlx"}, 'needs backend "torch"'),
    ],
)
def test_what_cannot_apply_is_refused(tune, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.fit(tune("flux-schnell", **changes))


@pytest.mark.parametrize(
    "changes",
    [
        {"restarts": 1},
        {"keep_tags": 2},
        {"allow_quantize": True},
        {"epochs": 7},
        {"betas": (0.5, 0.9), "optimizer": "adafactor"},
    ],
    ids=str,
)
def test_a_setting_with_no_effect_gets_a_message(tune, changes):
    (warning,) = tb.plan(tune("flux-schnell", **changes)).warnings
    assert warning.startswith(f"{next(iter(changes))} = ")
