"""Wan 2.2's experts and its 5B model, and clips from a first frame, against diffusers and peft."""

import numpy as np
import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan, pipeline_wan_i2v

import tunebook as tb
from tests import stock, stock_video
from tests.helpers import assert_same_bits, save_photo
from tests.stock_video import exact_frames

FROM_A_FRAME = [("wan-i2v", {}), ("wan22-i2v", {}), ("wan22-5b", {"image_to_video": True})]
EVERY = [("wan22", {}), ("wan22-5b", {}), *FROM_A_FRAME]
BOTH_EXPERTS = {"timestep_power": 0.5, "batch_size": 1, "steps": 8}


@pytest.fixture(autouse=True)
def no_ftfy(monkeypatch):
    """The stock pipeline for a first frame has a copy of this function that needs ftfy."""
    monkeypatch.setattr(pipeline_wan_i2v, "prompt_clean", pipeline_wan.prompt_clean)


@pytest.mark.parametrize(("family", "more"), EVERY, ids=str)
def test_losses_and_gradients_match_a_plain_loop(film, footage, family, more):
    run = tb.fit(film(family, steps=5, alpha=3, timestep_power=0.5, **more))

    def errors(pipeline, config, batch):
        return stock_video.errors(pipeline, config, batch, exact_frames(batch, footage[1]))

    assert {*(run.metrics()["timestep"].ravel() >= 875)} == {True, False}
    stock.assert_matches_a_plain_loop(run, errors=errors)
    if (family, more) in FROM_A_FRAME:
        firsts = [frames[0] for frames in exact_frames(run.batch(1), footage[1])]
        assert np.array_equal(run.batch(1).controls, firsts)


@pytest.mark.parametrize(("family", "more"), EVERY, ids=str)
def test_previews_match_the_stock_pipeline_with_the_export(
    film, footage, drawn, tmp_path, family, more
):
    looks = {"preview_every": 4, "preview_steps": 4, "preview_prompts": ["a wide clip"]}
    looks |= {"learning_rate": 0.05, "timestep_power": 0.5, "preview_bucket": (9, 32, 64)}
    run = tb.fit(film(family, **looks, **more))
    pipeline, out = stock.load(run.config.model), run.export(tmp_path / "clip", "comfyui")
    for file in out.glob("*.safetensors"):
        pipeline.load_lora_weights(file, load_into_transformer_2="low_noise" in file.name)
    first = footage[1]["wide.mkv"][0] if (family, more) in FROM_A_FRAME else None
    theirs = stock_video.draw(pipeline, run.config, "a wide clip", 0, (9, 32, 64), first)
    assert np.abs(drawn[4][0] - theirs).max() < 0.6
    assert np.abs(drawn[4] - drawn[0].astype(int)).max() > 2


def test_a_resume_is_exact_though_each_expert_sat_out_some_steps(film, stopped_at):
    straight = tb.fit(film("wan22-i2v", "straight", **BOTH_EXPERTS))
    is_high = straight.metrics()["timestep"][:, 0] >= 875
    assert 0 < is_high[:5].sum() < 5
    stopped_at(config := film("wan22-i2v", **BOTH_EXPERTS), 5)
    assert_same_bits(tb.fit(config), straight)


@pytest.mark.parametrize("format", ["peft", "diffusers", "comfyui"])
def test_each_expert_is_exported_alone_and_the_pair_is_read_as_one(film, tmp_path, format):
    run = tb.fit(film("wan22", **BOTH_EXPERTS))
    out = run.export(tmp_path / "out", format)
    files = sorted(str(path.relative_to(out)) for path in out.rglob("*.safetensors"))
    assert ["high_noise" in files[0], "low_noise" in files[1], len(files)] == [True, True, 2]
    total = tb.diff(out, run).total
    assert total.distance < 1e-6 * total.norm_a
    again = tb.fit(film("wan22", "again", start_from=out, steps=1, learning_rate=1e-12))
    assert tb.diff(again, run).total.cosine == pytest.approx(1)
    with pytest.raises(tb.TunebookError, match="only one would have an adapter"):
        tb.plan(film("wan22", "half", start_from=out / files[1]))


def test_each_expert_checkpoints_its_own_first_blocks(film, monkeypatch):
    calls, checkpoint = [], torch.utils.checkpoint.checkpoint
    monkeypatch.setattr(
        torch.utils.checkpoint, "checkpoint", lambda *a, **k: calls.append(1) or checkpoint(*a, **k)
    )
    tb.fit(film("wan22", checkpointed_blocks=1, **BOTH_EXPERTS))
    assert len(calls) == 8


def test_a_picture_among_clips_is_left_out_of_image_to_video(film, footage):
    save_photo(footage[0] / "still.png", 9, (64, 32))
    plan = tb.plan(film("wan-i2v", prompt="a still"))
    assert any("still.png: is one frame" in each for each in plan.warnings)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("wan22", {"image_to_video": True}, "draws only from text"),
        ("wan-i2v", {"image_to_video": False}, "always starts from a picture"),
        ("wan22", {"workers": 2, "shard": True}, "has two experts"),
    ],
)
def test_what_does_not_suit_the_model_is_refused(film, family, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.plan(film(family, **changes))
