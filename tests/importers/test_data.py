"""An imported config trains on the files, captions and repeats that its trainer would. For kohya
and ai-toolkit, the expected values are what their own dataset code gives for such folders."""

import json
import zlib

import pytest
import tomlkit

import tunebook as tb
from tests.helpers import assert_same_bits, save_photo
from tunebook.cli import main
from tunebook.data.examples import survey
from tunebook.data.scan import PICTURES

pytestmark = pytest.mark.filterwarnings("ignore::tunebook.TunebookWarning")


@pytest.fixture
def imported(tmp_path, monkeypatch):
    """Writes files, where None stands for a picture, and returns the imported config."""
    monkeypatch.chdir(tmp_path)

    def run(theirs, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                save_photo(tmp_path / name, zlib.crc32(name.encode()))
            else:
                (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
        is_kohyas = "network_module" in theirs
        name = "theirs.toml" if is_kohyas else "theirs.json"
        (tmp_path / name).write_text(tomlkit.dumps(theirs) if is_kohyas else json.dumps(theirs))
        assert main(["import", name, "ours.toml"]) == 0
        return tb.Config.load("ours.toml")

    return run


def trained(config):
    """Returns each file's repeats, "class" if it is a class picture, and its captions."""

    return {
        each.path: (each.repeats, *["class"][: each.is_class], *sorted(set(each.captions(config))))
        for each in survey(config, [PICTURES]).examples
    }


def pictures(*names):
    return dict.fromkeys(names)


KOHYA = {"network_module": "networks.lora", "train_data_dir": "img", "resolution": "32,32"}
TXT = KOHYA | {"caption_extension": ".txt"}


def test_kohya_takes_only_the_pictures_directly_in_numbered_folders(imported):
    kept = pictures("img/1_cat/a.png", "img/2_a_b/b.JPG", "img/3/c.bmp", "img/2024_trip/d.png")
    skipped = pictures("img/e.png", "img/rejects/f.png", "img/0_old/g.png", "img/1_cat/5_x/h.png")
    skipped |= pictures("img/1_cat/i.tiff", "img/1_cat/j.Png", "img/1.5_x/k.png")
    assert trained(imported(KOHYA, kept | skipped)) == {
        "1_cat/a.png": (1, "cat"),
        "2_a_b/b.JPG": (2, "a_b"),
        "3/c.bmp": (3, ""),
        "2024_trip/d.png": (2024, "trip"),
    }


CAPTIONS = pictures("img/1_dog/a.png", "img/1_dog/b.png", "img/1_dog/c_1_2_3_4.png") | {
    "img/1_dog/a.txt": "one {x|y}\ntwo;;;three",
    "img/1_dog/a.tags": "tags",
    "img/1_dog/b.png.txt": "never read",
    "img/1_dog/c.txt": "a face",
    "img/1_dog/metadata.csv": "file_name,text\nb.png,never read",
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"caption_extension": ".caption"}, [["dog"], ["dog"], ["dog"]]),
        ({"caption_extension": "tags"}, [["tags"], ["dog"], ["dog"]]),
        ({"class_tokens": "unused"}, [["one {x|y}"], ["dog"], ["a face"]]),
        ({"caption_prefix": "sks,"}, [["sks, one {x|y}"], ["sks, dog"], ["sks, a face"]]),
        (
            {"caption_prefix": "sks,", "cache_text_encoder_outputs": True},
            [["one {x|y}"], ["dog"], ["a face"]],
        ),
        (
            {"enable_wildcard": True, "secondary_separator": ";;;"},
            [["one x", "one y", "two,three"], ["dog"], ["a face"]],
        ),
    ],
)
def test_kohyas_captions(imported, changes, expected):
    assert [texts for _, *texts in trained(imported(TXT | changes, CAPTIONS)).values()] == expected


def test_a_caption_that_is_edited_after_the_import_counts(imported, tmp_path):
    config = imported(TXT, CAPTIONS)
    (tmp_path / "img/1_dog/b.txt").write_text("new")
    assert trained(config)["1_dog/b.png"] == (1, "new")


@pytest.mark.parametrize(("subjects", "expected"), [(3, [2, 2]), (6, [2, 2, 2]), (10, [4, 3, 3])])
def test_kohya_takes_as_many_class_pictures_as_subjects(imported, subjects, expected):
    files = pictures(f"img/{subjects}_sks/a.png", *(f"reg/2_dog/{n}.png" for n in "bcd"))
    found = trained(imported(KOHYA | {"reg_data_dir": "reg"}, files | pictures("reg/loose/e.png")))
    assert list(found.values())[1:] == [(times, "class", "dog") for times in expected]


def test_kohyas_subsets_may_lie_anywhere_and_each_has_its_own_captions(imported):
    subsets = [
        {"image_dir": "one/5_cat", "class_tokens": "a cat"},
        {"image_dir": "two", "num_repeats": 2, "caption_extension": ".txt"},
        {"image_dir": "two", "num_repeats": 9},
        {"image_dir": "off", "num_repeats": 0},
        {"image_dir": "reg", "is_reg": True},
    ]
    files = pictures("one/5_cat/a.png", "two/b.png", "two/in/c.png", "off/d.png", "reg/e.png")
    files |= {"two/b.txt": "a dog", "set.json": {"datasets": [{"subsets": subsets}]}}
    assert trained(
        imported(KOHYA | {"dataset_config": "set.json", "dataset_repeats": 3}, files)
    ) == {
        "one/5_cat/a.png": (3, "a cat"),
        "two/b.png": (2, "a dog"),
        "e.png": (5, "class", ""),
    }


def test_kohyas_metadata_file_chooses_the_pictures(imported):
    rows = {"sub/a.png": {"caption": "a dog", "tags": "grass"}, "b": {"caption": "one\ntwo"}}
    files = pictures("img/sub/a.png", "img/b.png", "img/c.png") | {"img/b.txt": "x", "m.json": rows}
    config = imported(TXT | {"in_json": "m.json", "dataset_repeats": 4}, files)
    assert trained(config) == {"sub/a.png": (4, "a dog,grass"), "b.png": (4, "one")}


def test_a_missing_dataset_config_does_not_fall_back_on_another_folder(imported):
    config = imported(KOHYA | {"dataset_config": "gone.toml"}, pictures("img/1_dog/a.png"))
    with pytest.raises(tb.TunebookError, match="FILL-IN"):
        trained(config)


def test_ai_toolkit_reads_subfolders_and_no_meaning_in_their_names(imported):
    datasets = [
        {"folder_path": "img", "num_repeats": 2, "default_caption": "[name] sits"},
        {"folder_path": "reg", "is_reg": True},
    ]
    files = pictures("img/0_old/a.png", "img/5_dog/b.Png", "img/c.png", "reg/d.png")
    files |= pictures("img/e.bmp", "img/_controls/c.png")
    files |= {"img/0_old/a.txt": "one\ntwo", "img/c.txt": "he asks", "reg/d.txt": "not [trigger]"}
    config = imported({"type": "sd_trainer", "trigger_word": "sks", "datasets": datasets}, files)
    assert trained(config) == {
        "0_old/a.png": (2, "sks one\ntwo"),
        "5_dog/b.Png": (2, "sks sits"),
        "c.png": (2, "he asks"),
        "d.png": (1, "class", "not sks"),
    }


MFLUX = {"model": "flux2-klein-4b", "data": "img", "training_loop": {}, "checkpoint": {}}


def test_mflux_reads_one_folder_and_needs_every_caption(imported):
    files = pictures("img/a.png", "img/more/b.png") | {"img/a.txt": "one\ntwo"}
    assert trained(imported(MFLUX, files)) == {"a.png": (1, "one\ntwo")}
    with pytest.raises(tb.TunebookError, match="has no caption, which mflux needs"):
        trained(imported(MFLUX, pictures("img/c.png")))


def test_mfluxs_pairs_are_trained_as_pairs(imported, tune, tmp_path):
    files = pictures("img/1_in.png", "img/1_out.png", "img/preview.png") | {"img/1_in.txt": "blue"}
    data = imported(MFLUX, files).model_dump(include={"data", "controls", "layout"})
    batch = tb.fit(tune("flux2-klein", steps=1, batch_size=1, **data)).batch(1)
    assert (list(batch.paths), list(batch.captions)) == (["1_out.png"], ["blue"])
    (tmp_path / "img/1_in.png").unlink()
    with pytest.raises(tb.TunebookError, match="has no control but itself"):
        tb.fit(tune("flux2-klein", "other", **data))


def test_an_imported_run_takes_kohyas_steps_and_resumes(imported, configure, stopped_at):
    files = pictures("img/1_cat/a.png", "img/2_dog/b.png", "img/3_fox/c.png", "img/no/d.png")
    data = imported(KOHYA, files).model_dump(include={"data", "layout", "subsets"})
    options = data | {"epochs": 1, "steps": None, "batch_size": 1}
    run = tb.fit(configure("straight", **options))
    seen = sorted(run.batch(step).paths[0][-5] for step in range(1, run.status.step + 1))
    assert seen == list("abbccc")
    assert_same_bits(tb.resume(stopped_at(configure(**options), 3)), run)
