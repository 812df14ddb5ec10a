"""Editing from pairs of pictures, against diffusers and peft."""

import shutil

import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests import stock
from tests.helpers import assert_same_bits, edit_json, save_photo, words
from tunebook.runs.reader import as_run
from tunebook.views.settings import differences

each_editor = pytest.mark.parametrize("family", ["flux-kontext", "flux2-klein", "qwen-image-edit"])


@each_editor
def test_losses_and_gradients_match_a_plain_loop(pairs, family):
    run = tb.fit(pairs(family, alpha=3, flip=True, resolution=48))
    stock.assert_matches_a_plain_loop(run)


def test_the_first_qwen_image_edit_does_too_with_texts_of_its_own(pairs, stand_in, tmp_path):
    model = shutil.copytree(stand_in("qwen-image-edit"), tmp_path / "first")
    edit_json(model / "model_index.json", _class_name="QwenImageEditPipeline")
    edit_json(model / "transformer/config.json", zero_cond_t=False)
    tb.precompute(pairs("qwen-image-edit"))
    stock.assert_matches_a_plain_loop(tb.fit(pairs("qwen-image-edit", model=model, steps=2)))


@each_editor
def test_previews_match_the_stock_pipeline_with_the_export(pairs, family, tmp_path, monkeypatch):
    # The stock pipelines would first scale the control to a megapixel.
    plus = "diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus"
    monkeypatch.setattr(f"{plus}.VAE_IMAGE_SIZE", 64 * 96)
    more = {"_auto_resize": False, "max_area": 64 * 96} if "kontext" in family else {}
    control = save_photo(tmp_path / "start.png", 8, (96, 64))
    looks = {"preview_prompts": ["make it red"], "preview_every": 4, "preview_control": control}
    run = tb.fit(pairs(family, resolution=(96, 64), learning_rate=0.05, **looks))
    pipeline, guidance = stock.load(run.config.model), run.config.preview_guidance
    pipeline.load_lora_weights(run.export(tmp_path / "edit.safetensors", "comfyui"))
    how = (96, 64), 2, guidance
    theirs = stock.draw(pipeline, "make it red", 0, *how, image=Image.open(control), **more)
    assert np.abs(run.samples(4)[0] - theirs).max() < 0.6
    assert np.abs(run.samples(4) - run.samples(0).astype(int)).max() > 2


def test_both_pictures_get_the_same_crop_and_flip_through_a_resume(pairs, stopped_at):
    how = {"crops": 3, "flip": True, "resolution": (32, 32), "steps": 8, "preview_every": 4}
    how |= {"caption_dropout": 0.3, "evaluate_every": 4, "held_out_share": 0.2, "targets": "to_v"}
    straight = tb.fit(pairs("qwen-image-edit", "straight", **how))
    batches = [straight.batch(step) for step in range(1, 9)]
    assert len({name for batch in batches for name in batch.inputs}) > 8
    for batch in batches:
        assert np.abs(batch.controls + batch.pixels.astype(int) - 255).max() <= 2
    stopped_at(config := pairs("qwen-image-edit", **how), 3)
    assert_same_bits(tb.fit(config), straight)


def test_a_run_draws_with_its_own_control_or_another_when_its_data_is_gone(
    pairs, photos, tmp_path, drawing_here
):
    run = tb.fit(pairs("flux2-klein", preview_every=4))
    for folder in (photos, tmp_path / "before"):
        shutil.rmtree(folder)
    assert np.array_equal(run.sample().pixels, run.samples(4))
    other = run.sample(preview_control=save_photo(tmp_path / "other.png", 8)).pixels
    assert not np.array_equal(other, run.samples(4))
    assert run.at(3).losses.tolist() == run.batch(3).losses.tolist()


def test_controls_inside_the_data_are_not_trained_on(pairs, photos, tmp_path):
    inside = (tmp_path / "before").rename(photos / "before")
    plan = tb.plan(pairs("flux-kontext", controls=inside))
    assert sorted(plan.planned) == [f"{index}.png" for index in range(5)]


def test_the_batch_viewer_and_the_browser_show_both(pairs):
    run = tb.fit(pairs("flux-kontext", steps=1))
    figure, batch = tb.views.plot_batch(run, 1), run.batch(1)
    shown = [image.get_array() for axes in figure.axes for image in axes.images]
    for pixels in (*batch.controls, *batch.pixels):
        assert any(np.array_equal(pixels, each) for each in shown)
    assert "control" in words(tb.views.plot_dataset(run)).lower()


def test_runs_with_other_controls_are_told_apart_and_not_ranked(pairs, tmp_path):
    runs = [tb.fit(pairs("flux-kontext", "a", steps=1, evaluate_every=1))]
    save_photo(tmp_path / "before/0.bmp", 7, size=Image.open(tmp_path / "before/0.bmp").size)
    runs.append(tb.fit(pairs("flux-kontext", "b", steps=1, evaluate_every=1)))
    changed = differences([as_run(run) for run in runs])
    assert changed == {"controls": ["before (version 1)", "before (version 2)"]}
    assert "differ in controls, so their fixed_loss measures" in words(tb.views.plot_runs(runs))


def test_a_changed_control_is_changed_data(pairs, tmp_path):
    run = tb.fit(pairs("flux-kontext", steps=1))
    save_photo(tmp_path / "before/1.bmp", 9)
    with pytest.raises(tb.TunebookError, match=r"other data[^$]*1\.png.*control"):
        tb.resume(run, steps=2)


def test_faults_in_the_pairs_are_named(pairs, tmp_path):
    (tmp_path / "before/1.bmp").unlink()
    save_photo(tmp_path / "before/2.bmp", 2, (30, 40))
    with pytest.raises(tb.TunebookError) as caught:
        tb.plan(pairs("flux-kontext"))
    assert "has no control for 1.png" in str(caught.value)
    assert "2.bmp: is 30 × 40 and its picture is 40 × 30" in str(caught.value)


def test_a_model_and_its_controls_must_go_together(pairs, tune):
    with pytest.raises(tb.TunebookError, match="does not edit pictures"):
        tb.plan(pairs("flux-dev"))
    with pytest.raises(tb.TunebookError, match="as `controls`"):
        tb.plan(tune("flux-kontext"))
