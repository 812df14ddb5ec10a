"""LTX-Video and Wan against diffusers and peft."""

import itertools
import shutil

import diffusers
import numpy as np
import pytest
import safetensors.torch
import torch
from diffusers.pipelines.ltx.pipeline_ltx import calculate_shift
from PIL import Image

import tunebook as tb
from tests import stock, stock_video
from tests.helpers import VIDEO_FAMILIES, assert_same_bits, edit_json, save_photo, update
from tests.stock_video import exact_frames
from tests.video import gap, save_clip
from tunebook.diffusion import models

each_family = pytest.mark.parametrize("family", VIDEO_FAMILIES)


@each_family
def test_losses_and_gradients_match_a_plain_loop(film, footage, family):
    """With two windows of a long clip, a tall clip, and a picture."""
    folder, originals = footage
    originals["still.png"] = np.asarray(Image.open(save_photo(folder / "still.png", 9, (64, 32))))[
        None
    ]
    run = tb.fit(film(family, steps=8, alpha=3, prompt="a still"))
    batches = [run.batch(step) for step in range(1, 9)]
    assert {b.pixels.shape[1:4] for b in batches} == {(9, 32, 64), (9, 64, 32), (1, 32, 64)}
    assert len({name for batch in batches for name in batch.inputs}) == 5
    assert all(gap(b.pixels, np.stack(exact_frames(b, originals))) < 9 for b in batches)

    def errors(pipeline, config, batch):
        return stock_video.errors(pipeline, config, batch, exact_frames(batch, originals))

    stock.assert_matches_a_plain_loop(run, errors=errors)


@pytest.mark.parametrize(("family", "width"), [("ltx-video", 576), ("wan", 272)])
def test_a_wide_clip_is_encoded_and_drawn_in_tiles(film, tmp_path, drawn, family, width):
    frames = save_clip(tmp_path / "wide/0.mkv", size=(width, 32))
    options = {"data": tmp_path / "wide", "buckets": [9, 32, width], "prompt": "wide"}
    run = tb.fit(film(family, steps=1, batch_size=1, preview_every=1, **options))
    pipeline, batch = stock.load(run.config.model), run.batch(1)

    def loss():
        with torch.no_grad():
            return stock_video.errors(pipeline, run.config, batch, [frames]).mean().item()

    assert batch.losses[0] == pytest.approx(loss(), rel=1e-5)
    theirs = stock_video.draw(pipeline, run.config, "wide", 0, (9, 32, width))
    assert np.abs(drawn[0][0] - theirs).max() < 0.6
    pipeline.vae.enable_tiling = pipeline.vae.disable_tiling
    assert batch.losses[0] != pytest.approx(loss(), rel=1e-5)


def test_ltx_is_told_the_rate_of_a_clip_that_was_cut_to_fit(film, tmp_path):
    rates = {"fast.mkv": 50, "usual.mkv": 24}
    frames = {name: save_clip(tmp_path / "cut" / name, fps=fps) for name, fps in rates.items()}
    with pytest.warns(tb.TunebookWarning, match="own rate:\n  fast.mkv: 9 frames at 50 fps$"):
        run = tb.fit(film("ltx-video", data=tmp_path / "cut", steps=1, prompt="cut"))
    batch = run.batch(1)
    given = [frames[path] for path in batch.paths], [rates[path] for path in batch.paths]
    theirs = stock_video.errors(stock.load(run.config.model), run.config, batch, *given)
    assert batch.losses == pytest.approx(theirs.mean((1, 2, 3, 4)).tolist(), rel=1e-5)


def test_a_mask_holds_for_every_frame(film, footage, tmp_path):
    (tmp_path / "masks").mkdir()
    mask = np.zeros((32, 64), np.uint8)
    mask[:, :32] = 255
    for name in ("long", "wide"):
        Image.fromarray(mask).save(tmp_path / f"masks/{name}.png")
    (footage[0] / "tall.mkv").unlink(), (footage[0] / "tall.txt").unlink()
    run = tb.fit(film("wan", masks=tmp_path / "masks", steps=1))
    batch = run.batch(1)
    frames = exact_frames(batch, footage[1])
    theirs = stock_video.errors(stock.load(run.config.model), run.config, batch, frames)
    assert batch.losses == pytest.approx(theirs[..., :4].mean((1, 2, 3, 4)).tolist(), rel=1e-5)
    assert np.array_equal(batch.masks[0], mask)


@each_family
def test_previews_match_the_stock_pipeline(film, family, drawn, tmp_path):
    looks = {"preview_prompts": ["a cat"], "preview_count": 2, "preview_every": 4}
    looks |= {"preview_steps": 3, "preview_bucket": (17, 32, 64)}
    run = tb.fit(film(family, seed=5, learning_rate=0.05, **looks))
    pipeline = stock.load(run.config.model)
    assert np.abs(drawn[0] - drawn[4].astype(int)).max() > 4
    for step in (0, 4):
        if step:
            pipeline.load_lora_weights(run.export(tmp_path / "export", "diffusers"))
        theirs = [stock_video.draw(pipeline, run.config, "a cat", s, (17, 32, 64)) for s in (5, 6)]
        assert np.abs(drawn[step] - np.stack(theirs)).max() < 0.6
        # These samples are noise, which keeps its brightness in an MP4 and loses its colour.
        light = [each @ [0.2126, 0.7152, 0.0722] for each in (run.samples(step), drawn[step])]
        assert np.corrcoef(light[0].ravel(), light[1].ravel())[0, 1] > 0.9


def test_a_later_ltx_decoder_gets_its_timestep_and_repeats_itself(film, stand_in, tmp_path, drawn):
    model = shutil.copytree(stand_in("ltx-video"), tmp_path / "later")
    config = diffusers.AutoencoderKLLTXVideo.load_config(model / "vae")
    config |= {"timestep_conditioning": True, "decoder_inject_noise": [True] * 5}
    vae = diffusers.AutoencoderKLLTXVideo.from_config(config)
    vae.save_pretrained(model / "vae")
    options = {"model": model, "steps": 1, "preview_every": 1}
    run = tb.fit(film("ltx-video", prompt="a cat", **options))
    theirs = stock_video.draw(stock.load(model), run.config, "a cat", 0, (9, 32, 64))
    assert np.abs(drawn[0][0] - theirs).max() < 0.6

    for name, weight in vae.named_parameters():
        if "per_channel_scale" in name:  # of the decoder's own noise, which starts at 0
            weight.data.fill_(1)
    vae.save_pretrained(model / "vae")
    before = torch.manual_seed(3).get_state()
    first = tb.fit(film("ltx-video", "first", **options))
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(4)
    assert np.array_equal(tb.fit(film("ltx-video", "second", **options)).samples(), first.samples())
    assert tb.plan(first.config).memory["previews"] > 0


@each_family
@pytest.mark.parametrize(
    ("format", "outer"),
    [("diffusers", ["proj_out"]), ("kohya", []), ("kohya", ["proj_out"])],
    ids=str,
)
def test_stock_load_lora_weights_reads_the_export(film, footage, family, format, outer, tmp_path):
    mlp = {"layers": ["net.0.proj", "net.2", *outer], "rank": 3, "alpha": 1}
    run = tb.fit(film(family, targets=["to_q", "to_k", "to_v", "to_out.0", mlp], steps=3, alpha=5))
    pipeline, file = stock.load(run.config.model), tmp_path / "lora.safetensors"
    pipeline.load_lora_weights(run.export(file, format, step=2))
    adapter, batch = run.adapter(2), run.batch(3)
    assert len(adapter.alphas) == 2 * 10 + len(outer)
    for layer in adapter.alphas:
        theirs = pipeline.transformer.get_submodule(layer).get_delta_weight("default_0")
        assert theirs.detach().numpy() == pytest.approx(update(adapter, layer), abs=1e-7)
    theirs = stock_video.errors(pipeline, run.config, batch, exact_frames(batch, footage[1]))
    assert batch.losses == pytest.approx(theirs.mean((1, 2, 3, 4)).tolist(), rel=1e-5)
    again = tb.load_adapter(file)
    assert (again.alphas.keys(), again.family) == (adapter.alphas.keys(), adapter.family)
    assert tb.diff(again, adapter).total.distance < 1e-5


@pytest.mark.parametrize("stem", ["diffusion_model.blocks.0.{}.{}", "lora_unet_blocks_0_{}_{}"])
def test_a_wan_adapter_under_the_original_names_reads_as_diffusers_reads_it(film, tmp_path, stem):
    weights, file = {}, tmp_path / "theirs.safetensors"
    layers = [*itertools.product(("self_attn", "cross_attn"), "qkvo"), ("ffn", 0), ("ffn", 2)]
    for kind, part in layers:
        pair = {"lora_down.weight": torch.randn(2, 64), "lora_up.weight": torch.randn(64, 2)}
        pair["alpha"] = torch.tensor(3.0)
        weights |= {f"{stem.format(kind, part)}.{key}": value for key, value in pair.items()}
    safetensors.torch.save_file(weights, file)
    run = tb.fit(film("wan", start_from=file, steps=1, learning_rate=1e-12))
    pipeline, adapter = stock.load(run.config.model), run.adapter()
    pipeline.load_lora_weights(file)
    assert len(adapter.alphas) == 10
    for layer in adapter.alphas:
        theirs = pipeline.transformer.get_submodule(layer).get_delta_weight("default_0")
        assert theirs.detach().numpy() == pytest.approx(update(adapter, layer), abs=1e-5)
    assert tb.diff(run, file).total.cosine > 0.9999
    assert tb.merge([file, run]).alphas.keys() == adapter.alphas.keys()
    curves = tb.views.plot_spectrum(file, run, layer="blocks.0.attn1.to_q").axes[0].lines
    assert curves[0].get_ydata() == pytest.approx(curves[1].get_ydata(), rel=1e-4)


@each_family
@pytest.mark.parametrize(
    "changes", [{}, {"precision": "bfloat16"}, {"precision": "bfloat16", "quantize": 4}], ids=str
)
def test_a_resume_is_exact(film, stopped_at, cache, footage, family, changes):
    options = {"steps": 6, "preview_every": 6, "evaluate_every": 6, "flip": True, "crops": 2}
    options |= {"caption_dropout": 0.3, "buckets": [9, 32, 32], **changes}
    straight = tb.fit(film(family, "straight", **options))
    stopped_at(film(family, **options), 1)
    run = stopped_at(film(family, **options), 4)
    if not changes:  # all is then decoded and encoded afresh
        shutil.rmtree(cache), shutil.rmtree(run.folder / "inputs")
    assert_same_bits(tb.resume(run), straight)


@each_family
def test_bfloat16_is_near_float32(film, family):
    full, half = (tb.fit(film(family, p, precision=p, steps=2)) for p in ("float32", "bfloat16"))
    assert half.metrics()["loss"] == pytest.approx(full.metrics()["loss"], rel=0.02)
    assert not np.array_equal(half.metrics()["loss"], full.metrics()["loss"])


@each_family
def test_noise_is_logit_normal_under_the_schedulers_shift(stand_in, family):
    levels = np.linspace(0.01, 0.99, 9)
    plain = torch.distributions.Normal(0, 1).icdf(torch.tensor(levels)).sigmoid()
    options = {"use_dynamic_shifting": True} if family == "ltx-video" else {"shift": 3.0}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(**options)
    scheduler.set_timesteps(sigmas=plain.tolist(), mu=calculate_shift(2688, 1024, 4096, 0.95, 2.05))
    objective = models.load_family(models.locate(str(stand_in(family)), None)).objective
    ours = objective.noise_levels(levels, (8, 7, 16, 24))
    assert ours["timestep"] == pytest.approx(scheduler.timesteps.tolist(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("ltx-video", {"buckets": [13, 32, 32]}, "13 frames do not suit.*choose 9 or 17"),
        ("wan", {"buckets": None, "frames": 16}, "16 frames do not suit.*choose 13 or 17"),
        ("wan", {"preview_bucket": (2, 32, 32)}, "choose 1 or 5"),
        ("ltx-video", {"buckets": [9, 48, 32]}, r"\[9, 48, 32\] .* multiples of 32"),
        ("wan", {"buckets": [9, 32, 40]}, "multiples of 16"),
        ("wan", {"buckets": [1025, 4096, 4096]}, "more than the limit"),
        ("wan", {"buckets": [33, 32, 32]}, r"no clip is long enough[^$]*long.mkv: is shorter"),
        ("wan", {"class_prompt": "a dog"}, "is a video model, so class_prompt does not apply"),
        ("sd15", {}, "holds no pictures .*; its clips need a video model"),
    ],
)
def test_what_does_not_suit_the_model_is_refused_before_it_loads(film, family, changes, cause):
    with pytest.raises(tb.TunebookError, match=cause):
        tb.plan(film(family, **changes))


def test_other_kinds_of_wan_are_refused_by_name(film, stand_in, tmp_path):
    model = shutil.copytree(stand_in("wan"), tmp_path / "other")
    edit_json(model / "transformer/config.json", in_channels=36)
    with pytest.raises(tb.TunebookError, match="takes a control or a last frame"):
        tb.plan(film("wan", model=model))
