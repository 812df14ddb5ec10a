"""Excluded and held-out files, as the check, training and a resume see them."""

import json
import shutil

import pytest

import tunebook as tb
from tests.helpers import assert_same_bits, save_photo, snapshot
from tunebook.data.folders import MARKS_FILE
from tunebook.preprocessing import ImageCaptionFilePairDataset


def mark(folder, **names):
    (folder / MARKS_FILE).write_text(json.dumps(names))


def trained(run):
    return {path for step in run.metrics()["step"] for path in run.batch(int(step)).paths}


def test_marks_train_as_moving_the_files_would(configure, photos, tmp_path):
    moved = shutil.copytree(photos, tmp_path / "moved")
    for file in moved.glob("[13].*"):
        (moved / "aside").mkdir(exist_ok=True)
        file.rename(moved / "aside" / file.name) if file.stem == "3" else file.unlink()
    expected = tb.fit(configure("moved-run", data=moved, held_out=moved / "aside"))

    (photos / "1.png").write_text("broken, but excluded"), (photos / "1.txt").write_text("{\\rtf1")
    mark(photos, excluded=["1.png"], held_out=["3.png"])
    report = tb.check(photos).to_dict()
    assert (report["problems"], report["excluded"]) == ([], ["1.png"])
    assert [item["path"] for item in report["items"] if item.get("held_out")] == ["3.png"]
    run = tb.fit(configure(repeats={"1.png": 2}))
    assert trained(run) == {"0.png", "2.png", "4.png"}
    assert run.metrics()["loss"].tolist() == expected.metrics()["loss"].tolist()
    assert run.held_out_loss() == expected.held_out_loss() != {}
    streamed = [each["image"].name for each in ImageCaptionFilePairDataset(photos)]
    assert streamed == ["0.png", "2.png", "4.png"]


def test_marks_hold_from_any_folder_above_and_touch_no_picture(photos):
    save_photo(photos / "sub/é.png", 9)
    before = snapshot(photos)
    tb.exclude(photos, ["sub\\e\u0301.png", "0.png"])
    assert snapshot(photos).items() >= before.items()
    assert '"é.png"' in (photos / "sub" / MARKS_FILE).read_text()
    assert tb.check(photos / "sub").excluded == ["é.png"]
    assert tb.check(photos.parent).excluded == ["photos/0.png", "photos/sub/é.png"]
    save_photo(photos / "caf\udce9.png", 3)
    tb.exclude(photos, odd := tb.check(photos).items[-1].path)
    assert odd in tb.check(photos).excluded
    save_photo(photos / "mixed/IMG_犬é(1).png", 4)
    tb.exclude(photos / "mixed", "IMG_犬é(1).png")
    assert tb.check(photos / "mixed").excluded == ["IMG_犬é(1).png"]
    with pytest.raises(tb.TunebookError, match=r'no picture, clip or song "1\.jpg".*1\.png'):
        tb.exclude(photos, "1.jpg")


def test_a_resume_says_what_changed_and_the_run_keeps_its_captions(configure, stopped_at, photos):
    mark(photos, held_out=["4.png"])
    run, straight = stopped_at(configure(), 2), tb.fit(configure("straight"))
    seen = run.batch(1).captions
    mark(photos, excluded=["0.png"], held_out=["1.png"])
    (photos / "2.txt").write_text("corrected")
    with pytest.raises(tb.TunebookError) as refusal:
        tb.resume(run)
    assert {line.strip() for line in str(refusal.value).splitlines()[1:-1]} == {
        "0.png: was excluded",
        "1.png: is held out now",
        "2.png: the caption changed from 'caption 2' to 'corrected'",
        "4.png: is no longer held out",
    }
    other = tb.resume(run, accept_changed_data=True, out=run.folder.with_name("other"))
    assert {*other.batch(5).paths, *other.batch(6).paths} == {"2.png", "3.png", "4.png"}
    assert other.batch(1).captions == tb.Run(run.folder).batch(1).captions == seen

    mark(photos, held_out=["4.png"])
    (photos / "2.txt").write_text("caption 2")
    assert_same_bits(tb.resume(run), straight)


def test_a_finished_run_never_stands_for_changed_data(configure, photos):
    run = tb.fit(config := configure(steps=1))
    (photos / "2.txt").write_text("corrected")
    for again in (lambda: tb.fit(config), lambda: tb.resume(run, accept_changed_data=True)):
        with pytest.raises(tb.TunebookError, match=r"2\.png: the caption changed"):
            again()


def test_a_mark_joins_a_share_and_says_when_it_cannot_be_measured(configure, photos, tmp_path):
    by_share = trained(tb.fit(configure("share", held_out_share=0.2)))
    mark(photos, held_out=[name := min(by_share)])
    assert trained(tb.fit(configure("both", held_out_share=0.2))) == by_share - {name}
    mark(photos)
    with pytest.raises(tb.TunebookError, match=f"{name}: is no longer held out"):
        tb.resume(tmp_path / "both", steps=7)
    mark(photos, held_out=[name])
    aside = save_photo(tmp_path / "aside/9.png", 9).parent
    with pytest.warns(tb.TunebookWarning, match=f"{name}: is marked .* neither trained nor"):
        assert name not in trained(tb.fit(configure("aside-run", held_out=aside)))


def test_listed_examples_and_masks_obey_marks_too(configure, photos, tmp_path):
    for name in ("0.png", "1.png"):
        save_photo(tmp_path / "masks" / name, 1)
    tb.exclude(photos, "1.png")
    assert "1.png" not in trained(tb.fit(configure(masks=tmp_path / "masks")))
    listed = configure("listed", examples={"0.png": "a", "1.png": "b"})
    assert trained(tb.fit(listed)) == {"0.png"}
    tb.exclude(photos, [f"{n}.png" for n in range(5)])
    with pytest.raises(tb.TunebookError, match="every picture is excluded"):
        tb.fit(configure("none"))


@pytest.mark.parametrize(
    ("text", "cause", "blocks"),
    [
        ('{"excluded": ["0.png",]}', "is not JSON", True),
        ('{"exclude": ["0.png"]}', "cannot be read at exclude", True),
        ('{"excluded": "0.png"}', "cannot be read at excluded", True),
        ('{"excluded": [1]}', "cannot be read at excluded", True),
        ("[]", "is not a JSON object", True),
        pytest.param("[" * 300_000, "is not JSON", True, id="nested"),
        pytest.param("[" + "[]," * 600_000, "has more than the limit", True, id="many"),
        pytest.param(f'["{"x" * 5000}"]', "has a text too long", True, id="long"),
        ("", "is empty", False),
        ('{"excluded": ["9.png"]}', "names '9.png', which is no file beside it", False),
    ],
)
def test_a_fault_in_the_marks_is_named(photos, text, cause, blocks):
    (photos / MARKS_FILE).write_text(text, "utf-16")
    (problem,) = tb.check(photos).problems
    assert (problem.path, problem.blocks_training) == (MARKS_FILE, blocks)
    assert problem.message.startswith(cause)
