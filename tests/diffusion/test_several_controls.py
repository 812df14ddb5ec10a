"""Editing from several controls, against diffusers and peft."""

import json
import shutil

import numpy as np
import pytest
import torch
from diffusers.pipelines.qwenimage.pipeline_qwenimage_edit import calculate_dimensions
from PIL import Image, ImageOps

import tunebook as tb
from tests import stock
from tests.helpers import assert_same_bits, edit_json, save_photo
from tunebook.cli import main
from tunebook.data.buckets import reference_size

each_editor = pytest.mark.parametrize("family", ["flux2-klein", "qwen-image-edit"])


@pytest.fixture
def triples(pairs, tmp_path):
    """Makes configs with a second control, which is tall for three examples and wide for two."""
    (tmp_path / "garment").mkdir()
    for index in range(5):
        save_photo(
            tmp_path / f"garment/{index}.png", 20 + index, (90, 40) if index % 2 else (40, 90)
        )
    controls = [tmp_path / "before", tmp_path / "garment"]
    return lambda *names, **changes: pairs(*names, **{"controls": controls} | changes)


def klein_error(pipeline, latent, noise, sigma, caption, controls):
    latent, noise = (
        pipeline.vae.bn(pipeline._patchify_latents(latent)),
        pipeline._patchify_latents(noise),
    )
    with torch.no_grad():
        text, text_ids = pipeline.encode_prompt(caption)
        pixels = [stock.for_vae(pipeline, control[None]) for control in controls]
        seen, seen_ids = pipeline.prepare_image_latents(pixels, 1, None, "cpu", torch.float32)
    ids = pipeline._prepare_latent_ids(latent)
    tokens = pipeline._pack_latents(torch.lerp(latent, noise, sigma))
    packed = pipeline.transformer(
        hidden_states=torch.cat([tokens, seen], 1),
        timestep=sigma[None],
        encoder_hidden_states=text,
        txt_ids=text_ids,
        img_ids=torch.cat([ids, seen_ids], 1),
    ).sample[:, : ids.shape[1]]
    return (pipeline._unpack_latents_with_ids(packed, ids) - (noise - latent)) ** 2


def qwen_error(pipeline, latent, noise, sigma, caption, controls):
    vae, (channels, height, width) = pipeline.vae.config, noise.shape[1:]
    mean, std = (torch.tensor(x).view(-1, 1, 1) for x in (vae.latents_mean, vae.latents_std))
    latent = (latent[:, :, 0] - mean) / std
    pictures, seen = [torch.lerp(latent, noise, sigma)], []
    with torch.no_grad():
        for control in controls:
            pictures.append(
                pipeline._encode_vae_image(stock.for_vae(pipeline, control[None]), None)
            )
            size = calculate_dimensions(384**2, control.shape[1] / control.shape[0])[1::-1]
            seen.append(pipeline.image_processor.resize(Image.fromarray(control), *size))
        text, _ = pipeline.encode_prompt(caption, image=seen)
    tokens = [pipeline._pack_latents(each, 1, channels, *each.shape[-2:]) for each in pictures]
    packed = pipeline.transformer(
        hidden_states=torch.cat(tokens, 1),
        encoder_hidden_states=text,
        timestep=sigma[None],
        img_shapes=[[(1, each.shape[-2] // 2, each.shape[-1] // 2) for each in pictures]],
    ).sample[:, : height * width // 4]
    prediction = pipeline._unpack_latents(packed, 8 * height, 8 * width, 8)[:, :, 0]
    return (prediction - (noise - latent)) ** 2


def errors(pipeline, config, batch):
    """The squared errors of one example at a time, as the stock pipelines take them."""
    error = qwen_error if "Qwen" in type(pipeline).__name__ else klein_error
    latents, noise = stock.vae_draw(pipeline, config, batch), torch.from_numpy(batch.noise)
    sigmas = torch.from_numpy(batch.timesteps).float() / 1000
    rows = (
        latents.split(1),
        noise.split(1),
        sigmas,
        batch.captions,
        zip(*batch.controls, strict=True),
    )
    return torch.cat([error(pipeline, *row) for row in zip(*rows, strict=True)])


@each_editor
def test_training_and_previews_match_diffusers(triples, family, tmp_path, monkeypatch):
    # The stock pipeline would first scale each control to a megapixel.
    plus = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus"
    monkeypatch.setattr(f"{plus}.VAE_IMAGE_SIZE", 64 * 96)
    start = [
        save_photo(tmp_path / "a.png", 8, (96, 64)),
        save_photo(tmp_path / "b.png", 9, (64, 96)),
    ]
    looks = {"preview_prompts": ["make it red"], "preview_every": 2, "preview_control": start}
    run = tb.fit(triples(family, steps=2, resolution=(96, 64), learning_rate=0.01, **looks))
    stock.assert_matches_a_plain_loop(run, errors=errors)

    pipeline, how = stock.load(run.config.model), ((96, 64), 2, run.config.preview_guidance)
    pipeline.load_lora_weights(run.export(tmp_path / "edit.safetensors", "comfyui"))
    theirs = stock.draw(pipeline, "make it red", 0, *how, image=list(map(Image.open, start)))
    assert np.abs(run.samples(2)[0] - theirs).max() < 0.6


def test_mlx_gives_the_losses_that_torch_does(triples):
    how = {"steps": 2, "resolution": 48}
    ours, theirs = (tb.fit(triples("flux2-klein", b, backend=b, **how)) for b in ("mlx", "torch"))
    for step in (1, 2):
        assert ours.batch(step).losses == pytest.approx(theirs.batch(step).losses, rel=1e-4)


def test_a_reference_keeps_its_shape_and_is_mirrored_with_its_picture(triples, tmp_path):
    run = tb.fit(triples("flux2-klein", steps=6, resolution=(96, 96), crops=3, flip=True))
    seen = set()
    for batch in map(run.batch, range(1, 7)):
        first, second = batch.controls
        assert np.abs(first + batch.pixels.astype(int) - 255).max() <= 2
        for path, name, pixels in zip(batch.paths, batch.inputs, second, strict=True):
            whole = Image.open(tmp_path / "garment" / path)
            whole = ImageOps.mirror(whole) if "mirrored" in name else whole
            size = (144, 64) if whole.width == 90 else (64, 144)  # 9 to 4, with 96 × 96 pixels
            assert np.array_equal(pixels, whole.resize(size, Image.Resampling.LANCZOS))
            seen.add((size, "mirrored" in name))
    assert len(seen) == 4

    shown = [i.get_array() for axes in tb.views.plot_batch(run, 6).axes for i in axes.images]
    assert all(any(np.array_equal(pixels, each) for each in shown) for pixels in (*first, *second))
    for _ in ("with the originals", "with the run's copies"):
        shown = [i.get_array() for axes in tb.views.plot_dataset(run).axes for i in axes.images]
        shapes = sorted(round(each.shape[1] / each.shape[0], 2) for each in shown)
        assert (len(shapes), shapes[:3], shapes[-2:]) == (15, [0.44] * 3, [2.25] * 2)
        shutil.rmtree(tmp_path / "garment", ignore_errors=True)


@pytest.mark.parametrize(
    ("original", "size"),
    [((3000, 4000), (880, 1168)), ((100, 100), (1024, 1024)), ((4000, 500), (2896, 352))],
)
def test_a_reference_is_scaled_to_its_pictures_area_only_once(original, size):
    assert reference_size(original, (1024, 1024), 16) == size
    assert reference_size(size, (1024, 1024), 16) == size


def test_a_run_resumes_exactly_after_its_controls_move(triples, stopped_at, tmp_path, drawing_here):
    how = {"flip": True, "preview_every": 4, "evaluate_every": 4, "held_out_share": 0.2}
    straight = tb.fit(triples("flux2-klein", "straight", **how))
    stopped_at(config := triples("flux2-klein", **how), 2)
    garment = (tmp_path / "garment").rename(tmp_path / "clothes")
    flags = ["--controls", str(tmp_path / "before"), "--controls", str(garment)]
    main(["resume", str(config.out), *flags])
    assert_same_bits(run := tb.Run(config.out), straight)

    with pytest.raises(tb.TunebookError, match=r"among the training data in .*clothes"):
        run.export(garment / "edit.safetensors")
    with pytest.raises(tb.TunebookError, match="has 1 picture, and each example has 2 controls"):
        run.sample(preview_control=garment / "0.png")
    save_photo(garment / "1.png", 9)
    with pytest.raises(tb.TunebookError, match=r"1\.png.*: its control in \S*clothes changed"):
        tb.resume(run, steps=5)

    given = [garment / "0.png", garment / "1.png"]
    one_way, other_way = (run.sample(preview_control=each).pixels for each in (given, given[::-1]))
    assert not np.array_equal(one_way, other_way)
    shutil.rmtree(garment)
    assert np.array_equal(run.sample().pixels, run.samples(4))


def test_each_folder_follows_a_run_that_moves_with_it(triples, photos, tmp_path):
    run = tb.fit(triples("flux2-klein", steps=1))
    home = tmp_path / "moved"
    for folder in (run.folder, photos, tmp_path / "garment"):
        place = home / folder.relative_to(tmp_path)
        place.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(place)
    shutil.copytree(home / "garment", home / "before")  # other pictures, where the first would be
    run = tb.resume(home / run.folder.relative_to(tmp_path), steps=2)
    stored = json.loads((run.folder / "run.json").read_text())["config"]["controls"]
    assert stored == [str(tmp_path / "before"), str(home / "garment")]


def test_the_plan_counts_each_control(triples, pairs, photos, tmp_path):
    one = tb.plan(pairs("qwen-image-edit", controls=[tmp_path / "before"], resolution=(96, 96)))
    controls = [tmp_path / "before", (tmp_path / "garment").rename(photos / "garment")]
    two = tb.plan(triples("qwen-image-edit", controls=controls, resolution=(96, 96)))
    assert sorted(two.planned) == [f"{index}.png" for index in range(5)]
    assert two.needs["training"].working > 1.15 * one.needs["training"].working
    assert "split 1 bucket into 2 groups" in repr(two)


def test_faults_in_any_folder_are_named(triples, tmp_path):
    (tmp_path / "garment/1.png").unlink()
    (tmp_path / "garment/2.png").write_bytes(b"not a picture")
    with pytest.raises(tb.TunebookError) as caught:
        tb.plan(triples("flux2-klein"))
    assert "garment: has no control for 1.png" in str(caught.value)
    assert "garment/2.png: " in str(caught.value)
    for other, cause in {"before": "is in `controls` twice", "before/in": "lies within"}.items():
        with pytest.raises(tb.TunebookError, match=cause):
            tb.plan(triples("flux2-klein", controls=[tmp_path / "before", tmp_path / other]))


def test_a_model_that_takes_one_control_refuses_several(triples, pairs, stand_in, tmp_path):
    first = shutil.copytree(stand_in("qwen-image-edit"), tmp_path / "first")
    edit_json(first / "model_index.json", _class_name="QwenImageEditPipeline")
    for config in (triples("flux-kontext"), triples("qwen-image-edit", model=first)):
        with pytest.raises(tb.TunebookError, match="takes one control, and controls has 2 folders"):
            tb.plan(config)
    two = [tmp_path / "garment/0.png", tmp_path / "garment/1.png"]
    with pytest.raises(tb.TunebookError, match="has 2 pictures, and each example has 1 control"):
        tb.plan(pairs("flux-kontext", preview_control=two))
