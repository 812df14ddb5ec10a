import shutil

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

import tunebook as tb
from tests.helpers import FIXTURES, ROOT, save_photo, save_photos, words
from tunebook.data import images, similarity
from tunebook.data.buckets import View
from tunebook.diffusion.views.dataset import summary
from tunebook.diffusion.views.picture_index import PictureIndex


def names(index, show, search=""):
    return [entry.path for entry in index.select(show, search, 512)]


def test_copies_are_found_and_other_photos_of_the_subject_are_not(tmp_path):
    for name, source in {"dog": ROOT / "data/corgi", "bowl": FIXTURES / "berry_bowl"}.items():
        shutil.copytree(source, tmp_path / name)
    dogs = [Image.open(path) for path in sorted((tmp_path / "dog").iterdir())]
    dogs[0].resize((90, 90)).save(tmp_path / "small.jpg", quality=30)
    ImageOps.mirror(dogs[1]).save(tmp_path / "mirrored.png")
    ImageOps.crop(dogs[2], 12).save(tmp_path / "tighter.webp")
    ImageEnhance.Brightness(dogs[3]).enhance(1.2).save(tmp_path / "lighter.png")
    shutil.copy(tmp_path / "dog/04.jpg", tmp_path / "twin.jpg")
    for colour in ("black", "white"):
        Image.new("RGB", (20, 20), colour).save(tmp_path / f"{colour}.png")
    index = PictureIndex(tmp_path)
    assert names(index, "near-duplicates") == [
        *("dog/00.jpg", "small.jpg", "dog/01.jpg", "mirrored.png", "dog/02.jpg", "tighter.webp"),
        *("dog/03.jpg", "lighter.png", "dog/04.jpg", "twin.jpg"),
    ]
    assert index.entries["twin.jpg"].problems == ("is a duplicate of dog/04.jpg",)
    assert index.entries["mirrored.png"].problems == ("looks like dog/01.jpg (100%)",)


def test_twins_are_found_across_the_blocks_of_a_large_set():
    vectors = np.random.default_rng(0).standard_normal((1300, 2, 300), np.float32)
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    vectors[[512, 513, 1299]] = vectors[[511, 0, 700]]
    assert {k: v[0] for k, v in similarity.twins(vectors).items()} == {512: 511, 513: 0, 1299: 700}


def test_a_file_that_warns_but_is_used_is_not_dropped(photos):
    (photos / "0.txt").write_bytes("a café".encode("cp1252"))
    (photos / "1.txt").unlink()
    (photos / "metadata.csv").write_text("file_name,text\n1.png,a dog\ngone.png,a cat")
    index = PictureIndex(photos)
    assert [index.entries[name].caption for name in ("0.png", "1.png")] == ["a café", "a dog"]
    assert (names(index, "problems"), names(index, "dropped")) == (["0.txt", "metadata.csv"], [])
    assert summary(index) == "5 pictures, 5 with a caption, 2 with a problem, 0 dropped"


def test_what_is_dropped_says_why(photos):
    (photos / "cut.png").write_bytes((photos / "0.png").read_bytes()[:200])
    (photos / "orphan.txt").write_text("no picture")
    (photos / "raw.cr2").write_bytes(b"raw")
    save_photo(photos / "bare.png", 7, (30, 60))
    index = PictureIndex(photos)
    assert names(index, "dropped") == ["cut.png", "orphan.txt", "raw.cr2"]
    causes = [index.entries[name].problems for name in names(index, "problems")]
    assert causes == [(problem.message,) for problem in tb.check(photos).problems]
    assert names(index, "no caption") == names(index, (352, 736)) == ["bare.png"]
    assert names(index, "all", " CAPTION 3") == ["3.png"]
    assert index.buckets(512) == {(352, 736): 1, (576, 448): 5}
    unwrapped = words(tb.views.plot_dataset(photos, show="dropped")).replace("\n", " ")
    assert "BLOCKS TRAINING: is cut short" in unwrapped


def test_a_large_folder_is_read_a_page_at_a_time(tmp_path, monkeypatch):
    folder, read, read_bytes = save_photos(tmp_path, range(150), (8, 8)), [], images.read_bytes
    monkeypatch.setattr(
        images, "read_bytes", lambda path: read.append(path.stem) or read_bytes(path)
    )
    assert "Page 3 of 10" in words(tb.views.plot_dataset(folder, 3))
    assert read == [f"{number:03}" for number in range(30, 45)]
    with pytest.raises(tb.TunebookError, match="there is no page 11; the pages are 1 to 10"):
        tb.views.plot_dataset(folder, 11)


@pytest.mark.parametrize("own", [(90, 40), (40, 90)])
@pytest.mark.parametrize(
    "view", [View((20, 20), 0.25, True), View((30, 20), 0), View((20, 30), 1)], ids=str
)
def test_the_frame_is_the_crop_that_training_makes(own, view):
    ramps = np.dstack([*np.meshgrid(*map(np.arange, own)), np.zeros(own[::-1])]).astype(np.uint8)
    crop = images.crop(Image.fromarray(ramps), view.size, view.place, view.flip)
    left, top, width, height = view.box(own)
    middle = [left + width / 2 - 0.5, top + height / 2 - 0.5]
    assert crop[..., :2].mean(axis=(0, 1)) == pytest.approx(middle, abs=0.6)
    assert np.ptp(crop[..., :2], axis=(0, 1)) == pytest.approx([width, height], rel=0.1)


def test_a_run_shows_its_own_crops_with_its_data_or_without(tune, photos, tmp_path):
    run = tb.fit(tune("sd15", crops=2, flip=True, steps=1))
    index = PictureIndex(run)
    assert index.buckets(512) == {
        size: len(paths) for size, paths in tb.plan(run.config).buckets.items()
    }
    assert {(view.place, view.flip) for view in index.entries["3.png"].views} == {
        (place, flip) for place in (0, 1) for flip in (False, True)
    } | {(0.5, False)}

    (photos / "0.png").rename(tmp_path / "0.png")
    with pytest.warns(tb.TunebookWarning, match="caption with no picture"):
        tb.resume(run, steps=2, accept_changed_data=True)
    save_photo(photos / "late.png", 8), save_photo(photos / "1.png", 9)
    problems = {
        name: entry.problems for name, entry in PictureIndex(run).entries.items() if entry.problems
    }
    assert problems == {
        "0.png": ("was taken out when the data changed",),
        "0.txt": ("is a caption with no picture of that name",),
        "1.png": ("has changed since it was read",),
        "late.png": ("was added after the run began",),
    }
    shutil.rmtree(photos)
    figure = tb.views.plot_dataset(run)
    assert (
        words(figure).count("the run's crop") == sum(len(axes.images) for axes in figure.axes) == 5
    )
