"""`held_out_share` for pictures and clips."""

import shutil

import pytest
from PIL import Image, ImageOps

import tunebook as tb
from tests.helpers import ROOT, assert_same_bits, save_photos
from tests.video import ffmpeg, save_clip
from tunebook.data.examples import survey
from tunebook.data.scan import PICTURES, VIDEO
from tunebook.runs.reader import as_run


def held(examples):
    return {each.path for each in examples if each.held_out}


def split(folder, share, media=(PICTURES,)):
    config = tb.Config(model="any", data=folder, out=folder.parent / "run", held_out_share=share)
    return held(survey(config, media).examples)


@pytest.mark.parametrize(("share", "count"), [(0, 0), (0.01, 1), (0.25, 5), (0.99, 19)])
def test_the_share_is_met_and_each_side_keeps_a_picture(tmp_path, share, count):
    assert len(split(save_photos(tmp_path / "photos", range(20)), share)) == count


@pytest.mark.parametrize("share", [0.1, 0.3, 0.5, 0.7, 0.9])
def test_a_photo_and_its_mirrored_and_scaled_copies_stay_together(tmp_path, share):
    (folder := tmp_path / "photos").mkdir()
    for number, file in enumerate(sorted((ROOT / "data/corgi").iterdir())):
        photo = Image.open(shutil.copy(file, folder / f"{number}.jpg"))
        ImageOps.mirror(photo).save(folder / f"{number}_mirrored.jpg")
        photo.resize((100, 100)).save(folder / f"{number}_small.png")
    chosen = split(folder, share)
    assert 0 < len(chosen) == 3 * len({name[0] for name in chosen}) < 15


def test_a_clip_and_its_smaller_copy_stay_together(tmp_path):
    for seed in range(3):
        save_clip(clip := tmp_path / f"clips/{seed}.mkv", seed, size=(128, 64))
        ffmpeg("-i", clip, "-vf", "scale=64:32", clip.with_name(f"{seed}_small.mp4"))
    chosen = split(tmp_path / "clips", 0.34, VIDEO)
    assert (len(chosen), len({name[0] for name in chosen})) == (2, 1)


def test_copies_of_one_picture_cannot_be_split(tmp_path):
    photo = Image.open(save_photos(tmp_path / "photos", [0]) / "000.png")
    ImageOps.mirror(photo).save(tmp_path / "photos/mirrored.png")
    with pytest.raises(tb.TunebookError, match="photos: held_out_share needs two pictures"):
        split(tmp_path / "photos", 0.5)


def test_a_run_measures_them_never_trains_on_them_and_resumes(configure, stopped_at):
    keys = {"held_out_share": 0.4, "repeats": {f"{number}.png": 2 for number in range(5)}}
    run = tb.fit(configure(**keys))
    trained = {path for step in range(1, 7) for path in run.batch(step).paths}
    assert (len(trained), len(held(as_run(run).record.in_use) - trained)) == (3, 2)
    assert list(run.held_out_loss()) == [0, 3, 6]
    assert_same_bits(tb.resume(stopped_at(configure("stopped", **keys), 3)), run)
    assert str(tb.explore.dataset(run).get_state()).count("held out") >= 2
    with pytest.raises(tb.TunebookError, match="held_out_share"):
        tb.fit(configure(**keys | {"held_out_share": 0.2}))


def test_added_pictures_move_no_other_and_a_copy_joins_its_original(configure, photos):
    run = tb.fit(configure(held_out_share=0.2, steps=2))
    (first,) = held(as_run(run).record.in_use)
    for number in range(5):
        ImageOps.mirror(Image.open(photos / f"{number}.png")).save(photos / f"copy_{number}.png")
    save_photos(photos, range(10, 20))
    tb.resume(run, steps=4, accept_changed_data=True)
    assert {name for name in held(as_run(run).record.in_use) if name[:2] != "01"} == {
        first,
        f"copy_{first}",
    }


def test_pictures_that_were_once_held_out_train_once_they_join_the_data(configure, photos):
    others = save_photos(photos.with_name("others"), [20])
    run = tb.resume(
        tb.fit(configure(held_out=others, steps=1)),
        steps=2,
        held_out=None,
        accept_changed_data=True,
    )
    shutil.move(others / "020.png", photos)
    tb.resume(run, steps=3, accept_changed_data=True)
    assert (len(as_run(run).record.in_use), held(as_run(run).record.in_use)) == (6, set())
