"""Each text-to-image family against diffusers and peft."""

import shutil
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from PIL import Image

import tunebook as tb
from tests import stock
from tests.helpers import FAMILIES, assert_same_bits, edit_json
from tunebook.diffusion.noise import Flow


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_and_gradients_match_a_plain_loop(tune, photos, family):
    (photos / "1.txt").write_text("a caption that takes more tokens than the others do")
    own = {"flux-dev": {"guidance": 2.5}, "qwen-image": {"resolution": 48}}.get(family, {})
    run = tb.fit(tune(family, alpha=3, steps=5, **own))
    assert len({run.batch(step).pixels.shape for step in range(1, 6)}) == 2, "both buckets"
    stock.assert_matches_a_plain_loop(run)


def test_v_prediction_matches_a_plain_loop(tune, stand_in, tmp_path):
    model = shutil.copytree(stand_in("sd15"), tmp_path / "velocity")
    edit_json(model / "scheduler/scheduler_config.json", prediction_type="v_prediction")
    stock.assert_matches_a_plain_loop(tb.fit(tune("sd15", model=model)))


def test_masks_and_prior_preservation_match_a_plain_loop(tune, tmp_path):
    (tmp_path / "masks").mkdir()
    for name in "012":
        ramp = np.tile(np.linspace(0, 255, 40).astype(np.uint8), (30, 1))
        Image.fromarray(ramp).save(tmp_path / f"masks/{name}.png")
    prior = {"class_prompt": "a dog", "class_images": 2, "prior_weight": 0.3}
    config = tune("flux-schnell", masks=tmp_path / "masks", steps=5, micro_batch_size=3, **prior)

    def masked(errors, batch):
        weights = torch.nn.functional.avg_pool2d(torch.tensor(batch.masks[:, None] / 255), 4)
        return (errors.mean(1, keepdim=True) * weights).sum((1, 2, 3)) / weights.sum((1, 2, 3))

    run = tb.fit(config)
    assert min(run.batch(step).masks.mean() for step in range(1, 6)) < 200
    stock.assert_matches_a_plain_loop(run, masked)


@pytest.mark.parametrize("family", FAMILIES)
def test_previews_match_the_stock_pipeline(tune, family, tmp_path):
    prompts = ["a cat", "a boat at sea"]
    looks = {"preview_prompts": prompts, "preview_count": 2, "preview_every": 4, "preview_steps": 3}
    run = tb.fit(tune(family, resolution=(48, 32), seed=5, learning_rate=0.05, **looks))
    pipeline, guidance = stock.load(run.config.model), run.config.preview_guidance
    assert np.abs(run.samples(0) - run.samples(4).astype(int)).max() > 4
    for step in (0, 4):
        if step:
            pipeline.load_lora_weights(run.export(tmp_path / "export", "diffusers"))
        theirs = [
            stock.draw(pipeline, p, s, (48, 32), 3, guidance) for p in prompts for s in (5, 6)
        ]
        assert np.abs(run.samples(step) - np.stack(theirs)).max() < 0.6


@pytest.mark.parametrize(
    ("family", "file", "changes"),
    [
        ("flux2-klein", "model_index.json", {"is_distilled": True}),
        ("sdxl", "model_index.json", {"force_zeros_for_empty_prompt": False}),
        (
            "sdxl",
            "model_index.json",
            {"scheduler": ["diffusers", "EulerAncestralDiscreteScheduler"]},
        ),
        ("sd15", "scheduler/scheduler_config.json", {"steps_offset": 0}),
    ],
)
def test_previews_follow_the_models_own_options(tune, stand_in, tmp_path, family, file, changes):
    model = shutil.copytree(stand_in(family), tmp_path / "variant")
    edit_json(model / file, **changes)
    idle = pytest.warns(tb.TunebookWarning, match="this model draws without guidance")
    with idle if "is_distilled" in changes else nullcontext():
        run = tb.fit(tune(family, model=model, steps=1, preview_every=1, preview_guidance=3))
    theirs = stock.draw(stock.load(model), "caption 0", 0, (32, 32), 2, 3)
    assert np.abs(run.samples(0)[0] - theirs).max() < 0.6


@pytest.mark.parametrize("options", [{"use_dynamic_shifting": True}, {"shift": 3.0}, {}])
@pytest.mark.parametrize("side", [32, 128])
def test_flow_noise_is_logit_normal_under_the_schedulers_shift(options, side):
    scheduler, levels = FlowMatchEulerDiscreteScheduler(**options), np.linspace(0.01, 0.99, 9)
    plain = torch.distributions.Normal(0, 1).icdf(torch.tensor(levels)).sigmoid()
    scheduler.set_timesteps(sigmas=plain.tolist(), mu=calculate_shift((side // 2) ** 2))
    ours = Flow(scheduler.config).noise_levels(levels, (16, side, side))
    assert ours["timestep"] == pytest.approx(scheduler.timesteps.tolist(), rel=1e-5)


@pytest.mark.parametrize(
    "family", ["sd15", "sdxl", "flux-dev", "flux2-klein", "z-image", "qwen-image"]
)
def test_bfloat16_is_near_float32(tune, family):
    full, half = (tb.fit(tune(family, p, precision=p, steps=2)) for p in ("float32", "bfloat16"))
    assert half.metrics()["loss"] == pytest.approx(full.metrics()["loss"], rel=0.05)
    assert not np.array_equal(half.metrics()["loss"], full.metrics()["loss"])
    assert {weight.dtype.name for weight in half.adapter().weights.values()} == {"float32"}


@pytest.mark.parametrize("family", ["sdxl", "flux-dev", "flux2-klein"])
def test_gradient_checkpointing_recomputes_and_changes_nothing(tune, family, monkeypatch):
    calls, checkpoint = [], torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(
        torch.utils.checkpoint, "checkpoint", lambda *a, **k: calls.append(1) or checkpoint(*a, **k)
    )
    without = tb.fit(tune(family, "without", gradient_checkpointing=False, steps=2))
    assert not calls
    assert_same_bits(tb.fit(tune(family, gradient_checkpointing=True, steps=2)), without)
    assert calls


def test_loading_and_sampling_leave_the_users_generator_alone(tune):
    config = tune("sdxl", preview_every=4, quantize=4)
    before = torch.manual_seed(3).get_state()
    tb.plan(config), tb.fit(config)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("family", ["sd15", "flux-dev"])
def test_without_progress_no_library_draws_a_bar(tune, capsys, family):
    config = tune(family, preview_every=4)
    capsys.readouterr()
    tb.fit(config, progress=False)
    assert "%|" not in capsys.readouterr().err
