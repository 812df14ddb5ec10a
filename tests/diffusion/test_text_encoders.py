"""An adapter on the text encoders, `clip_skip`, and the negative prompt."""

import numpy as np
import pytest

import tunebook as tb
from tests import stock
from tests.helpers import assert_same_bits, distance
from tunebook.diffusion import parts

TRAINED = {"text_encoder_learning_rate": 0.03}


def of_encoders(adapter):
    return {k: v for k, v in adapter.weights.items() if k.startswith("text_encoder")}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("sd15", TRAINED),
        ("sd15", {"clip_skip": 2}),
        ("sd15", TRAINED | {"clip_skip": 2, "adapter": "lokr"}),
        ("sdxl", TRAINED | {"adapter": "dora"}),
        ("flux-dev", TRAINED),
    ],
)
def test_losses_and_gradients_match_a_plain_loop(tune, family, settings):
    stock.assert_matches_a_plain_loop(tb.fit(tune(family, alpha=3, steps=3, **settings)))


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux-dev"])
@pytest.mark.usefixtures("drawing_here")
def test_previews_and_grids_are_the_stock_pipelines_with_the_export(tune, family, tmp_path):
    run = tb.fit(tune(family, preview_every=4, learning_rate=1e-6, text_encoder_learning_rate=0.1))
    assert np.abs(run.samples(4) - run.samples(0).astype(int)).max() > 1, "CLIP alone shows"
    grid = run.sample("caption 0", strengths=[0, 1], progress=False).pixels.squeeze()
    assert np.abs(grid.astype(int) - [run.samples(0)[0], run.samples(4)[0]]).max() <= 1
    pipeline = stock.load(run.config.model)
    pipeline.load_lora_weights(run.export(tmp_path / "export", "diffusers"))
    theirs = stock.draw(pipeline, "caption 0", 0, (32, 32), 2, run.config.preview_guidance)
    assert np.abs(run.samples(4)[0] - theirs).max() < 0.6


def test_a_run_resumes_exactly_and_a_branch_may_change_the_rate(tune, stopped_at, tmp_path):
    settings = TRAINED | {"caption_dropout": 0.5, "schedule": "cosine", "optimizer": "adafactor"}
    straight = tb.fit(tune("sd15", "straight", **settings))
    stopped_at(tune("sd15", **settings), 1)
    assert_same_bits(tb.fit(tune("sd15", **settings)), straight)

    still = straight.branch(2, tmp_path / "still", text_encoder_learning_rate=1e-12, progress=False)
    assert distance(of_encoders(still.adapter()), of_encoders(straight.adapter(2))) < 1e-6
    assert distance(of_encoders(straight.adapter()), of_encoders(straight.adapter(2))) > 1e-2
    with pytest.raises(
        tb.TunebookError, match="text_encoder_learning_rate cannot be turned on or off"
    ):
        straight.branch(2, tmp_path / "off", text_encoder_learning_rate=None)


@pytest.mark.parametrize("kind", ["lora", "dora"])
def test_start_from_keeps_and_uses_the_layers_with_no_encoder_in_a_step(
    tune, stopped_at, at_step, monkeypatch, kind
):
    measured = {"evaluate_every": 4, "evaluation_draws": 4}
    first = tb.fit(tune("sdxl", "first", adapter=kind, **TRAINED, **measured))
    config = tune("sdxl", start_from=first.folder, rank=None, **measured)
    run = stopped_at(config, 1)
    assert run.fixed_loss()[0] == pytest.approx(first.fixed_loss()[first.config.steps], rel=1e-6)
    monkeypatch.setattr(parts, "load", None)  # which is how an encoder would come
    later = tb.fit(config).adapter()
    assert distance(of_encoders(later), of_encoders(first.adapter())) == 0
    assert distance(later.weights, first.adapter().weights) > 0


def test_start_from_trains_the_layers_on_with_a_rate(tune):
    first = tb.fit(tune("sd15", "first", steps=2, **TRAINED))
    later = tb.fit(tune("sd15", start_from=first.folder, rank=None, steps=1, **TRAINED))
    before, after = (of_encoders(run.adapter()) for run in (first, later))
    assert max(np.abs(after[name] - before[name]).max() for name in before) == pytest.approx(
        0.03, rel=0.02
    ), "one step of AdamW"


def test_start_from_takes_the_clip_skip_of_a_run_or_of_its_export(tune, tmp_path):
    first = tb.fit(tune("sd15", "first", steps=1, clip_skip=2))
    for name, start in {"a": first.folder, "b": first.export(tmp_path / "out", "comfyui")}.items():
        assert tb.fit(tune("sd15", name, start_from=start, steps=1)).config.clip_skip == 2


@pytest.mark.parametrize(
    "settings",
    [
        TRAINED | {"optimizer": "adafactor", "optimizer_args": {"relative_step": True}},
        {"text_encoder_learning_rate": 1},
    ],
)
def test_a_rate_that_does_not_suit_the_optimizer_is_named(tune, settings):
    warnings = tb.plan(tune("sd15", **settings)).warnings
    assert any(text.startswith("text_encoder_learning_rate = ") for text in warnings)


def test_sdxl_reads_zeros_for_a_dropped_caption_as_its_pipeline_does(tune):
    frozen, trained = (
        tb.fit(tune("sdxl", name, caption_dropout=1, steps=2, **settings))
        for name, settings in (("frozen", {}), ("trained", TRAINED))
    )
    assert trained.metrics()["loss"] == pytest.approx(frozen.metrics()["loss"], rel=1e-6)


def test_the_plan_counts_the_encoders(tune):
    without, trained = (tb.plan(tune("sdxl", **each)).needs for each in ({}, TRAINED))
    encoders = without["encoding captions"].weights
    assert trained["training"].weights > without["training"].weights + encoders
    assert trained["training"].working > without["training"].working


@pytest.mark.parametrize("family", ["sd15", "sdxl", "flux2-klein"])
@pytest.mark.usefixtures("drawing_here")
def test_samples_take_a_negative_prompt(tune, family):
    run = tb.fit(tune(family, steps=1, preview_every=1, negative_prompt="blurry"))
    pipeline, guidance = stock.load(run.config.model), run.config.preview_guidance

    def theirs(text):
        negative = {"negative_prompt": text}
        if family == "flux2-klein":  # whose pipeline takes one only once it is encoded
            negative = {"negative_prompt_embeds": pipeline.encode_prompt(text)[0]}
        return stock.draw(pipeline, "caption 0", 0, (32, 32), 2, guidance, **negative)

    assert np.abs(run.samples(0)[0] - theirs("blurry")).max() < 0.6
    other = run.sample("caption 0", steps=0, negative_prompt="dark", progress=False)
    assert np.abs(other.pixels.squeeze() - theirs("dark")).max() < 0.6
    assert not np.array_equal(other.pixels.squeeze(), run.samples(0)[0])


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("flux-dev", {}, "this model reads none"),
        ("sd15", {"preview_guidance": 1}, "preview_guidance is too low"),
    ],
)
def test_a_negative_prompt_that_is_never_read_is_named(tune, family, settings, cause):
    plan = tb.plan(tune(family, negative_prompt="blurry", **settings))
    assert any("negative_prompt" in text and cause in text for text in plan.warnings)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("z-image", TRAINED, "has no CLIP encoder"),
        ("flux-dev", {"clip_skip": 2}, "is not SD or SDXL"),
        ("sdxl", {"clip_skip": 1}, "goes from 2, which is the model's own, to 2"),
        ("sd15", {"clip_skip": 3}, "goes from 1, which is the model's own, to 2"),
        ("sd15", TRAINED | {"optimizer": "prodigy", "learning_rate": 1}, "must equal"),
    ],
)
def test_settings_that_cannot_apply_are_refused(tune, family, settings, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.plan(tune(family, **settings))
