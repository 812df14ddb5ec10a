"""`tb.caption`. One test has the real model, and the rest have one that names a colour."""

import shutil

import pytest

import tunebook as tb
from tests.helpers import ROOT, edit_json, save_photo, save_photos, until
from tunebook.cli import main
from tunebook.data import edits
from tunebook.diffusion import captioning
from tunebook.diffusion.views.picture_index import PictureIndex


def captions(folder):
    return {item.path: item.caption for item in tb.check(folder).items}


def model_written(folder):
    return [entry.path for entry in PictureIndex(folder).select("model-written", "", 512)]


@pytest.fixture
def asked(monkeypatch, drawing_here):
    """The instructions that the model got. Its `then` has actions, by the number of the call."""

    class Asked(list):
        then = {}  # noqa: RUF012

    def describe(folder, pictures, instruction):
        calls.append(instruction)
        calls.then.pop(len(calls), lambda: None)()
        return f" In this image we can see a\npatch of {pictures[0].getpixel((0, 0))}. "

    calls = Asked()
    monkeypatch.setattr(captioning, "_describe", describe)
    monkeypatch.setattr(captioning, "_locate", lambda model: model)
    return calls


@pytest.mark.slow
def test_the_real_model_names_what_is_in_a_photo_and_in_a_clip(tmp_path, capsys, drawing_here):
    for name in ("chow/04.jpg", "bunny/glance.mp4"):
        shutil.copy(ROOT / "data" / name, tmp_path)
    assert main(["caption", str(tmp_path), "--trigger=sks", f"--model={captioning.ON_A_CPU}"]) == 0
    captioning._load.cache_clear()
    photo, clip = ((tmp_path / name).read_text() for name in ("04.txt", "glance.txt"))
    assert f"04.jpg: {photo}" in capsys.readouterr().out
    assert photo.startswith("sks, ")
    assert " cat " in photo
    assert any(word in clip for word in ("rabbit", "bunny", "cartoon", "animat")), clip


def test_it_keeps_a_persons_caption_and_goes_on_after_an_interruption(asked, tmp_path):
    folder = save_photos(tmp_path / "photos", range(6))
    (folder / "000.txt").write_text("mine")
    (folder / "metadata.csv").write_text("file_name,text,stars\n001.png,,5\n")
    tb.exclude(folder, "005.png")

    def interrupt():
        raise KeyboardInterrupt

    asked.then[3] = interrupt
    with pytest.raises(KeyboardInterrupt):
        tb.caption(folder, trigger="sks dog")
    assert model_written(folder) == ["001.png", "002.png"]
    asked.then[4] = lambda: (folder / "003.txt").write_text("typed meanwhile")
    with pytest.warns(tb.TunebookWarning, match="003.txt: was changed meanwhile"):
        assert list(tb.caption(folder, trigger="sks dog")) == ["004.png"]
    now = captions(folder)
    assert (now["000.png"], now["003.png"]) == ("mine", "typed meanwhile")
    assert now["002.png"].startswith("sks dog, a patch of (")
    assert (folder / "metadata.csv").read_text().endswith(f'"{now["001.png"]}",5\n')
    assert not any(folder.glob("00[15].txt"))
    assert tb.caption(folder, trigger="sks dog") == tb.caption(folder) == {}
    assert len(asked) == 5


def test_another_instruction_replaces_only_the_models_own_and_overwrite_all(asked, tmp_path):
    folder = save_photos(tmp_path / "photos", range(3))
    tb.caption(folder)
    (folder / "000.txt").write_text("corrected in an editor")
    assert list(tb.caption(folder, instruction="Name it.")) == ["001.png", "002.png"]
    assert asked[-1] == "Name it."
    assert list(tb.caption(folder, instruction="Name it.", overwrite=True)) == ["000.png"]
    assert len(model_written(folder)) == 3
    edits.undo(folder)
    assert captions(folder)["000.png"] == "corrected in an editor"
    assert model_written(folder) == ["001.png", "002.png"]


def test_a_cell_that_is_run_again_undoes_nothing_that_was_done_by_hand(asked, tmp_path):
    folder = save_photos(tmp_path / "photos", range(7))

    def run_all(trigger="sks"):
        tb.exclude(folder, ["000.png", "001.png", "002.png"], keep_edits=True)
        return list(tb.caption(folder, trigger=trigger, keep_edits=True))

    def send(**message):
        browser._handle_custom_msg(message | {"time": 1}, [])

    run_all()
    browser = tb.explore.dataset(folder, trigger="sks")
    send(press="Include 000.png")
    send(set="Tool", value="Caption"), send(set="Instruction", value="Name it.")
    send(press="Write captions")
    until(lambda: captions(folder)["000.png"] and "Write captions…" not in str(browser.get_state()))
    send(submit="Caption of 003.png", value="", seen_text=captions(folder)["003.png"])
    fields = {"Tool": "Change words", "Change": "Remove", "Word": "patch", "Search": "004"}
    for label, value in fields.items():
        send(set=label, value=value)
    send(press="Apply"), send(set="Search", value=""), send(press="Include 001.png")
    send(press="Exclude 005.png"), send(press="Undo")
    edit_json(folder / "tunebook-marks.json", excluded=[])
    (folder / "006.txt").unlink()
    by_hand = {name: text for name, text in captions(folder).items() if name[2] in "0346"}
    assert "patch" not in by_hand["004.png"]

    assert run_all() == ["001.png", "002.png"]
    assert run_all(trigger="ohwx") == ["001.png", "002.png", "005.png"]
    assert captions(folder).items() >= by_hand.items()
    assert tb.check(folder).excluded == []
    send(press="Redo")
    assert tb.check(folder).excluded == ["005.png"]
    assert list(tb.caption(folder, trigger="ohwx")) == ["003.png", "006.png"]
    tb.exclude(folder, "000.png")
    assert tb.check(folder).excluded == ["000.png", "005.png"]
    browser.close()

    folder = save_photos(tmp_path / "undone", range(4))
    run_all()
    browser = tb.explore.dataset(folder)
    send(press="Undo"), send(press="Undo")
    assert list(tb.caption(folder, keep_edits=True)) == ["000.png", "001.png", "002.png"]
    run_all()
    assert (captions(folder)["003.png"], tb.check(folder).excluded) == (None, [])
    browser.close()


def test_kohyas_folders_keep_their_words_and_a_class_picture_gets_no_trigger(asked, tmp_path):
    save_photo(tmp_path / "img/10_sks dog/1.png", 1), save_photo(tmp_path / "reg/1_dog/1.png", 2)
    assert [text.split(", a")[0] for text in tb.caption(tmp_path).values()] == ["sks dog", "dog"]
    written = tb.caption(tmp_path, trigger="ohwx")
    assert [text.split(", a")[0] for text in written.values()] == ["ohwx", "dog"]


def test_captions_that_cannot_be_read_are_not_covered_up(asked, tmp_path):
    folder = save_photos(tmp_path / "photos", range(2))
    (folder / "metadata.jsonl").write_text('{"file_name": "000.png", "text": "cut short')
    with pytest.raises(tb.TunebookError, match=r"mend these(.|\n)*metadata.jsonl: line 1"):
        tb.caption(folder)
    (folder / "metadata.jsonl").unlink(), (folder / "001.png").write_text("no picture")
    with pytest.warns(tb.TunebookWarning, match="001.png: is not a picture"):
        assert list(tb.caption(folder)) == ["000.png"]


def test_captions_in_a_table_above_the_folder_are_not_hidden(asked, tmp_path):
    folder = save_photos(tmp_path / "train", range(2))
    (tmp_path / "metadata.csv").write_text("file_name,text\ntrain/000.png,mine\n")
    with pytest.raises(tb.TunebookError, match=r"metadata\.csv: has captions for files in train"):
        tb.caption(folder)
    assert list(tb.caption(tmp_path)) == ["train/001.png"]


def test_a_model_that_cannot_caption_is_named(model, tmp_path):
    with pytest.raises(tb.TunebookError, match=f"{model}: is no vision-language model"):
        tb.caption(save_photos(tmp_path / "photos", [1]), model=model)
