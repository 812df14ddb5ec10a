"""`tb.check(folder, look=True)`, with the real DINOv2 on real photos."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

import tunebook as tb
from tests.helpers import ROOT
from tunebook.cli import main
from tunebook.data import looks
from tunebook.data.data_file import DataFile
from tunebook.diffusion import embeddings
from tunebook.runs import arrays, cache

DATA = ROOT / "data"


@pytest.fixture
def chow(tmp_path, drawing_here):
    return shutil.copytree(DATA / "chow", tmp_path / "chow")


def flagged(report, key):
    return [item.path for item in report.items if getattr(item, key)]


@pytest.mark.slow
def test_each_planted_fault_is_found_and_a_second_look_embeds_nothing(chow, capsys, monkeypatch):
    assert main(["check", str(chow), "--look", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    found = {
        key: {item["path"]: item[key] for item in report["items"] if item[key]}
        for key in ("outlier", "blurred", "scaled_up", "copy_of")
    }
    assert found == {
        "outlier": {"04.jpg": True},
        "blurred": {"05.jpg": True},
        "scaled_up": {"08.jpg": True},
        "copy_of": {"07.jpg": "01.jpg"},
    }
    assert report["problems"][2]["message"] == "is a cropped mirrored copy of 01.jpg"

    from transformers import AutoModel
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(looks.MODEL, backend="pil")
    given = processor([Image.open(f).convert("RGB") for f in sorted(chow.iterdir())])
    pixels = given.convert_to_tensors("pt")
    vectors = AutoModel.from_pretrained(looks.MODEL).requires_grad_(False)(**pixels).pooler_output
    vectors /= vectors.norm(dim=1, keepdim=True)
    expected = (vectors @ vectors[3]).sort().values[-3:-1].mean()
    assert report["items"][3]["likeness"] == pytest.approx(float(expected), abs=1e-4)

    monkeypatch.delattr(embeddings, "of_pictures")
    (chow / "04.jpg").rename(chow / "cat.jpg")
    shutil.copy(chow / "cat.jpg", chow / "cat 2.jpg"), shutil.copy(chow / "cat.jpg", chow / "c.jpg")
    again = tb.check(chow, look=True, resolution=256)
    assert flagged(again, "outlier") == ["c.jpg", "cat 2.jpg", "cat.jpg"]
    assert not flagged(again, "scaled_up")
    assert "A map of the pictures" in again._repr_html_()


@pytest.mark.slow
def test_several_subjects_are_not_flagged_and_the_ranking_uses_the_embeddings(chow, configure):
    shutil.copytree(DATA / "corgi", chow / "corgi")
    shutil.copy(DATA / "bunny/glance.mp4", chow)
    with Image.open(chow / "03.jpg") as photo:
        Image.merge("RGB", photo.split()[::-1]).crop((90, 0, 450, 512)).save(chow / "blue.png")
    with Image.open(chow / "06.jpg") as photo:
        photo.filter(ImageFilter.BoxBlur((7, 0))).save(chow / "06.jpg")
    run = tb.fit(configure(data=chow, steps=5))
    assert not any("unlike the rest" in rank.flags for rank in run.ranking())

    report = tb.check(chow, look=True)
    assert flagged(report, "outlier") == ["04.jpg", "glance.mp4"]
    assert flagged(report, "copy_of") == ["07.jpg", "blue.png"]
    assert flagged(report, "blurred") == ["05.jpg", "06.jpg"]
    flags = {rank.path: [f for f in rank.flags if "far " not in f] for rank in run.ranking()}
    assert {path: own for path, own in flags.items() if own} == {"04.jpg": ["unlike the rest"]}


@pytest.mark.slow
def test_pictures_of_unrelated_things_are_not_flagged(chow, tmp_path):
    (style := tmp_path / "style").mkdir()
    mascot, shape = (min((DATA / name).glob("*.png")) for name in ("mascot", "shapes"))
    others = chow / "01.jpg", chow / "04.jpg", DATA / "corgi/00.jpg", DATA / "bunny/glance.mp4"
    for number, file in enumerate([mascot, shape, *others]):
        shutil.copy(file, style / f"{number}{file.suffix}")
    report = tb.check(style, look=True)
    assert not flagged(report, "outlier")
    assert "share no subject" in repr(report)


def test_copies_are_found_among_neighbours_and_a_damaged_search_is_made_again(monkeypatch):
    dog, other = (Image.open(DATA / f"corgi/0{n}.jpg") for n in (0, 3))
    part = dog.crop(tuple(np.multiply(dog.size * 2, (0.1, 0.2, 0.9, 0.9)).astype(int)))
    pictures = {"dog": dog, "other": other, "part": part, "turned": ImageOps.mirror(other)}
    files = [
        DataFile(name, digest=name, width=picture.width, height=picture.height)
        for name, picture in pictures.items()
    ]
    for entry, picture in zip(looks.entries(files), pictures.values(), strict=True):
        arrays.write(entry, {"vector": np.full(4, 0.5), **looks.measure(picture)})
    for _ in range(2):
        monkeypatch.setattr(looks, "_last", {})
        assert [str(p) for p in looks.judge(files).problems if "copy" in p.message] == [
            "part: is a cropped copy of dog",
            "turned: is a mirrored copy of other",
        ]
        for entry in sorted((cache.folder() / "copies").iterdir())[::2]:
            entry.write_bytes(b"")


def test_neighbours_are_found_without_all_the_cosines_in_memory():
    vectors = np.random.default_rng(0).standard_normal((6000, 16), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    sides = np.arange(6000) % 3 == 0
    tracemalloc.start()
    scores = looks.likeness(looks.nearest(vectors, sides)[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6000 * 6000 * 4 / 3
    for at in (0, 255, 256, 5999):
        cosines = np.sort(vectors[sides == sides[at]] @ vectors[at])
        assert scores[at] == pytest.approx(cosines[-3:-1].mean(), abs=1e-6)


def test_a_looks_settings_are_refused_without_it(photos):
    with pytest.raises(tb.TunebookError, match="are for a look"):
        tb.check(photos, resolution=1024)
