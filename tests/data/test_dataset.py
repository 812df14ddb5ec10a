"""What training is shown: buckets, crops, flips, repeats, captions, masks and class pictures."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

import tunebook as tb
from tests import stock
from tests.helpers import assert_same_bits, save_photo
from tunebook.data import buckets


def batches(run):
    return [run.batch(step) for step in range(1, run.status.step + 1)]


def seen(run, field):
    return [value for batch in batches(run) for value in getattr(batch, field)]


@pytest.mark.parametrize(
    ("picture", "bucket"),
    [((4000, 3000), (1152, 896)), ((1080, 1920), (768, 1344)), ((3, 2), (1216, 832))],
)
def test_common_shapes_get_the_buckets_that_sdxl_was_trained_on(picture, bucket):
    assert buckets.nearest(picture, buckets._buckets(1024, 8)) == bucket


def test_every_bucket_suits_the_model_and_has_no_more_pixels_than_the_square():
    for multiple in (2, 8, 16):
        for side in range(multiple, 2049, multiple):
            for width, height in buckets._buckets(side, multiple):
                assert width % multiple == height % multiple == 0
                assert side**2 / 2 <= width * height <= side**2


def test_a_pair_is_one_size_and_a_bad_size_is_refused(tune):
    assert tb.plan(tune("sd15", resolution=(48, 32))).buckets.keys() == {(48, 32)}
    with pytest.raises(tb.TunebookError, match="choose a multiple of 8"):
        tb.fit(tune("flux-dev", resolution=(36, 32)))


def test_crops_and_flips_are_those_parts_of_the_picture_and_its_mask_follows(configure, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (16, 32, 3), np.uint8)
    for folder, values in (("one", pixels), ("masks", pixels[..., 0])):
        (tmp_path / folder).mkdir()
        Image.fromarray(values).save(tmp_path / folder / "a.png")
    places = {"data": tmp_path / "one", "masks": tmp_path / "masks"}
    run = tb.fit(configure(**places, crops=3, flip=True, steps=20))
    parts = [p[:, left : left + 16] for p in (pixels, pixels[:, ::-1]) for left in (0, 8, 16)]
    assert {each.tobytes() for each in seen(run, "pixels")} == {part.tobytes() for part in parts}
    assert np.array_equal(np.array(seen(run, "pixels"))[..., 0], seen(run, "masks"))


def test_sdxl_is_told_where_each_crop_is(tune, tmp_path, monkeypatch):
    from tunebook.diffusion.families import sdxl

    ramp = np.tile(np.arange(96, dtype=np.uint8)[:, None], (32, 1, 3))
    (tmp_path / "one").mkdir()
    Image.fromarray(ramp).save(tmp_path / "one/a.png")
    told, predict = [], sdxl._predict
    monkeypatch.setattr(sdxl, "_predict", lambda m, b: told.extend(b["geometry"]) or predict(m, b))
    run = tb.fit(tune("sdxl", data=tmp_path / "one", prompt="x", resolution=(32, 32), crops=3))
    told = [row for row in told if not row.is_meta]  # those are for the estimate of memory
    lefts = [int(pixels[0, 0, 0]) for pixels in seen(run, "pixels")]
    assert set(lefts) == {0, 32, 64}
    assert [row.tolist() for row in told] == [[32, 96, 0, left, 32, 32] for left in lefts]


def test_repeats_weigh_folders_and_files(configure, photos):
    for index in (5, 6):
        save_photo(photos / f"close ups/{index}.png", index)
    repeats = {"close ups/": 3, "./close ups/6.png": 2, "0.png": 6}
    run = tb.fit(configure(repeats=repeats, batch_size=5, steps=3))
    once = dict.fromkeys(["1.png", "2.png", "3.png", "4.png"], 1)
    assert Counter(seen(run, "paths")) == once | {
        "0.png": 6,
        "close ups/5.png": 3,
        "close ups/6.png": 2,
    }
    with pytest.raises(tb.TunebookError, match=r'called "closeups"; .* are close ups'):
        tb.fit(configure("other", repeats={"closeups": 2}))


def test_variants_and_dropout_reach_the_model_through_the_cache(tune, photos):
    for caption in photos.glob("*.txt"):
        caption.unlink()
    (photos / "0.txt").write_bytes(b"a dog\r\n\r\n sks \r\n")
    (photos / "metadata.jsonl").write_text(
        json.dumps({"file_name": "1.png", "text": ["x", "y\nz"]})
    )
    options = {"caption_variants": True, "caption_dropout": 0.25, "prompt": "other"}
    run = tb.fit(tune("sd15", batch_size=24, steps=10, learning_rate=1e-12, **options))
    pairs = Counter(zip(seen(run, "paths"), seen(run, "captions"), strict=True))
    assert {c for path, c in pairs if path == "0.png"} == {"a dog", "sks", None}
    assert {c for path, c in pairs if path == "1.png"} == {"x", "y z", None}
    assert {c for path, c in pairs if path == "2.png"} == {"other", None}
    assert seen(run, "captions").count(None) / 240 == pytest.approx(0.25, abs=0.08)
    pipeline = stock.load(run.config.model)
    for step in range(1, 6):
        assert run.batch(step).losses == pytest.approx(stock.losses(pipeline, run, step), rel=1e-5)


def test_several_lines_stay_one_caption_unless_asked_and_a_missing_caption_is_named(tune, photos):
    (photos / "0.txt").write_text("a dog\non grass")
    (photos / "1.txt").unlink()
    with pytest.warns(tb.TunebookWarning) as caught:
        run = tb.fit(tune("sd15", steps=5))
    assert [
        str(each.message).split()[-1] for each in caught if each.category is tb.TunebookWarning
    ] == ["1.png", "0.png"]
    assert "caption_variants" in run.status.message
    assert {"a dog\non grass", None} < set(seen(run, "captions"))


@pytest.mark.parametrize(
    ("family", "letters"),
    # These tokenizers have a token for a letter; T5's and klein's have one for a space too.
    [("sd15", 75), ("sdxl", 75), ("flux-schnell", 255 // 5 * 4), ("flux2-klein", 506 // 5 * 4)],
)
def test_a_long_caption_is_a_warning_that_shows_the_lost_words(tune, photos, family, letters):
    kept = "word " * (letters // 4)
    (photos / "3.txt").write_text(kept)
    assert tb.plan(tune(family)).warnings == []
    (photos / "3.txt").write_text(kept + "beside the sea")
    for name in ("first", "from the cache"):
        with pytest.warns(tb.TunebookWarning, match=r"last words:\n  3\.png: beside the sea$"):
            tb.fit(tune(family, name, steps=1))


@pytest.fixture
def masks(photos):
    (photos / "masks").mkdir()
    left = np.zeros((30, 40), np.uint8)
    left[:, :20] = 255
    Image.fromarray(left).convert("1").save(photos / "masks/0.png")
    Image.fromarray(left.astype(np.uint16) * 257).resize((80, 60), 0).save(photos / "masks/1.TIFF")
    Image.fromarray(np.dstack([left // 9] * 3 + [left])).save(
        photos / "masks/2.png.webp", lossless=True
    )
    return photos / "masks"


def test_masks_of_any_kind_and_scale_read_alike_and_are_not_trained_on(configure, masks):
    batch = tb.fit(configure(masks=masks, batch_size=5, steps=1)).batch(1)
    shares = dict(zip(batch.paths, batch.masks[:, :, 10:].mean(axis=(1, 2)) / 255, strict=True))
    expected = {"0.png": 0, "1.png": 0, "2.png": 0, "3.png": 1, "4.png": 1}
    assert shares == pytest.approx(expected, abs=0.01)
    assert batch.masks[:, :, :6].min() > 250


def test_bad_masks_are_all_listed_and_a_changed_one_is_refused(configure, masks, stopped_at):
    run = stopped_at(configure(masks=masks), 2)
    Image.new("L", (40, 30), 200).save(masks / "0.png")
    with pytest.raises(tb.TunebookError, match=r"0\.png: its mask changed"):
        tb.resume(run)
    Image.new("L", (40, 30)).save(masks / "0.png")
    Image.new("L", (30, 40), 255).save(masks / "3.png")
    (masks / "4.png").write_bytes(b"")
    shutil.copy(masks / "3.png", masks / "9.png")
    with pytest.raises(tb.TunebookError) as raised:
        tb.resume(run)
    for fault in (
        "0.png: is all black",
        "3.png: is 30 × 40",
        "4.png: is empty",
        "9.png: is a mask",
    ):
        assert f"masks/{fault}" in str(raised.value)


def test_a_nearly_opaque_mask_goes_by_its_brightness_and_a_crop_that_misses_it_is_named(
    configure, masks
):
    edge = np.zeros((30, 40, 4), np.uint8)
    edge[:, :2], edge[..., 3], edge[0, 0, 3] = 255, 255, 0
    Image.fromarray(edge).resize((400, 300), 0).save(masks / "3.png")
    with pytest.warns(tb.TunebookWarning, match=r"teaches nothing:\n  3\.png$"):
        tb.fit(configure(masks=masks, steps=1, resolution=(8, 16)))


def test_masks_follow_data_that_moved_and_not_a_run_that_moved(
    configure, masks, photos, stopped_at, tmp_path
):
    straight = tb.fit(configure("straight", masks=masks))
    stopped_at(configure(masks=masks), 2)
    alone = shutil.copytree(tmp_path / "run", tmp_path / "elsewhere/run")
    save_photo(tmp_path / "elsewhere/photos/masks/0.png", 77)
    assert_same_bits(tb.resume(alone), straight)
    assert_same_bits(tb.resume(tmp_path / "run", data=photos.rename(tmp_path / "moved")), straight)


def test_listed_examples_go_with_masks_and_a_held_out_folder(configure, masks, photos):
    save_photo(photos / "val/9.png", 9)
    listed = {"./0.png": "a", "3.png": "b"}
    run = tb.fit(configure(examples=listed, masks=masks, held_out=photos / "val", batch_size=2))
    batch = run.batch(1)
    assert dict(zip(batch.paths, batch.masks.min(axis=(1, 2)), strict=True)) == {
        "0.png": 0,
        "3.png": 255,
    }
    assert list(run.held_out_loss()) == [0, 3, 6]


def test_a_listed_name_finds_its_file_as_a_mac_or_windows_spells_it(configure, photos):
    save_photo(photos / "cafe\u0301/9.png", 9)
    run = tb.fit(configure(examples={"caf\xe9\\9.png": "a"}, steps=1))
    assert set(run.batch(1).paths) == {"caf\xe9/9.png"}


def test_a_repeated_picture_may_be_taken_out_of_a_run(configure, photos, stopped_at):
    run = stopped_at(configure(repeats={"0.png": 9}), 2)
    for file in photos.glob("0.*"):
        file.unlink()
    assert "0.png" not in tb.resume(run, accept_changed_data=True).batch(3).paths


PRIOR = {"class_prompt": "a dog", "class_images": 5, "steps": 5}


def test_class_pictures_are_the_base_models_own_at_each_bucket(tune):
    start = tb.fit(tune("flux-schnell", "start", learning_rate=0.1))
    run = tb.fit(tune("flux-schnell", start_from=start.folder, batch_size=6, **PRIOR))
    pipeline, found = stock.load(run.config.model), {}
    for batch in batches(run):
        assert batch.captions[6:] == ["a dog"] * 6
        found |= dict(zip(batch.paths[6:], batch.pixels[6:], strict=True))
    drawn = [((40, 24), seed) for seed in range(3)] + [((24, 40), seed) for seed in range(2)]
    for number, (size, seed) in enumerate(drawn, 1):
        theirs = stock.draw(pipeline, "a dog", seed, size, 4, 0)
        assert np.abs(found[f"class picture {number}"] - theirs).max() < 0.6


def test_a_run_keeps_its_class_pictures_and_a_lone_checkpoint_draws_them_again(
    tune, stopped_at, cache, tmp_path
):
    straight = tb.fit(tune("flux-schnell", "straight", **PRIOR))
    run = stopped_at(tune("flux-schnell", **PRIOR), 2)
    lone = shutil.copy(run.checkpoints()[2], tmp_path / "lone.zip")
    shutil.rmtree(cache)
    assert_same_bits(tb.resume(run), straight)
    assert not (cache / "pictures").exists()
    assert np.array_equal(tb.resume(lone).metrics()["loss"], straight.metrics()["loss"][2:])


@pytest.mark.parametrize("key", [{"class_prompt": "a"}, {"caption_dropout": 0.1}, {"quantize": 4}])
def test_what_needs_a_text_to_image_model_is_refused_on_another(configure, key):
    with pytest.raises(tb.TunebookError, match=f"so {next(iter(key))} does not apply"):
        tb.fit(configure(**key))
