"""Editing and weeding in the dataset browser, and from the ranking."""

import json
import os
import shutil
import tracemalloc

import pytest

import tunebook as tb
from tests.helpers import FIXTURES, ROOT, python, save_photo, snapshot, until
from tunebook.data.folders import MARKS_FILE, signature


def captions(folder):
    return [item.caption for item in tb.check(folder).items]


def listed(panel):
    return [each.get_text() for each in panel.find(".tb-card > b")]


def type_caption(panel, name, text, seen=None):
    (field,) = panel.find(f'textarea[name="Caption of {name}"]')
    seen = field.get_text() if seen is None else seen
    panel.send(submit=field["name"], value=text, seen_text=seen)


def test_a_typed_caption_is_saved_and_the_list_stays_under_the_typist(handle, photos):
    (photos / "1.txt").unlink(), (photos / "3.txt").unlink()
    panel = handle(tb.explore.dataset(photos))
    panel["Show"] = "no caption"
    type_caption(panel, "1.png", hostile := "</textarea><b>$x$</b> & more")
    assert (photos / "1.txt").read_text() == f"{hostile}\n"
    assert listed(panel) == ["1.png", "3.png"]
    assert panel.text("textarea").strip() == hostile

    (photos / "3.txt").write_text("from an editor")
    panel["Show"] = "all"
    type_caption(panel, "3.png", "my words", seen="")
    assert (photos / "3.txt").read_text() == "from an editor"
    assert "so nothing was saved. You typed: my words" in panel.text(".tb-card .tb-error")
    panel["Search"] = "0.png"
    assert "You typed: my words" in panel.text(".tb-error")
    panel.press("Dismiss")
    assert not panel.find(".tb-error")


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,text\nsub/0.png,mine\n"},
        {"videos.txt": "sub/0.png\n", "prompts.txt": "mine\n"},
    ],
)
def test_typing_in_a_subfolder_hides_no_caption_in_a_table_above(handle, tmp_path, files):
    folder = tmp_path / "all/sub"
    save_photo(folder / "0.png", 0), save_photo(folder / "1.png", 1)
    for name, text in files.items():
        (folder.parent / name).write_text(text)
    panel = handle(tb.explore.dataset(folder))
    type_caption(panel, "0.png", "typed")
    assert f"work on {folder.parent} instead. You typed: typed" in panel.text(".tb-error")
    type_caption(panel, "1.png", "new")
    assert [each.name for each in folder.glob("*.txt")] == ["1.txt"]


def test_words_are_counted_previewed_changed_and_undone(handle, photos):
    (photos / "0.txt").write_text("sks, a Dog")
    save_photo(photos / "5_dog/a.png", 7), save_photo(photos / "reg/1_dog/b.png", 8)
    save_photo(photos / "uncaptioned.png", 9)
    (photos / "5_dog/a.txt").write_text("dog"), (photos / "reg/1_dog/b.txt").write_text("dog")
    (photos / MARKS_FILE).write_text(
        json.dumps({"model_written": {"1.png": signature("caption 1")}})
    )
    before, panel = captions(photos), handle(tb.explore.dataset(photos, trigger="sks"))
    assert panel.text(".tb-chip") == "1 model-written\n5 lacking the trigger"
    panel.send(set="Tool", value="Change words")
    assert panel.text(".tb-chips").split("\n")[:2] == ["dog 2", "sks 1"]
    panel["Change"], panel["Word"] = "Replace", "dog"
    panel["With"] = "corgi"
    assert (panel.text("del"), panel.text("ins")) == ("Dog\ndog", "corgi\ncorgi")
    assert captions(photos) == before

    panel["Change"], panel["Word"], panel["Show"] = "Add at the start", "sks", "lacking the trigger"
    panel.press("Apply")
    assert captions(photos) == [before[0], *(f"sks, {each}" for each in before[1:-2]), "dog", None]
    assert panel.text(".tb-chip").startswith("1 model-written")
    assert not listed(panel)
    assert "Last edit: add “sks” in 5 captions" in panel.text()
    panel.press("Undo")
    assert captions(photos) == before
    assert not panel.can_press("Undo")
    panel.press("Redo")
    assert captions(photos)[1] == "sks, caption 1"


def test_the_preview_names_the_longer_tags_that_it_passes_over(handle, photos):
    (photos / "0.txt").write_text("very long hair, long_hair, smile")
    (photos / "1.txt").write_text("Long hair, smile")
    panel = handle(tb.explore.dataset(photos))
    for label, value in {"Tool": "Change words", "Change": "Remove", "Word": "long hair"}.items():
        panel.send(set=label, value=value)
    assert panel.text(".tb-chips").split("\n")[:3] == ["long hair 2", "smile 2", "very long hair 1"]
    assert "In 1 caption, “long hair” is part of a longer tag" in panel.text()
    panel.press("Apply")
    assert captions(photos)[:2] == ["very long hair, smile", "smile"]
    panel["Match"] = "Words anywhere"
    assert "longer tag" not in panel.text()
    panel.press("Apply")
    assert captions(photos)[0] == "very, smile"


def test_a_click_excludes_or_holds_out_here_and_in_the_ranking(handle, photos, configure):
    def marks():
        stored = json.loads((photos / MARKS_FILE).read_text())
        return stored["excluded"], stored["held_out"]

    ranking, before = handle(tb.explore.ranking(tb.fit(configure()))), snapshot(photos)
    ranking.press("Exclude 4.png")
    assert "a new run obeys the mark" in ranking.text(".tb-note")
    assert ranking.can_press("Include 4.png")
    (photos / "5.png").write_text("no picture")
    panel = handle(tb.explore.dataset(photos))
    assert "5.png" in panel.text(".tb-error")
    panel.press("Exclude 5.png"), panel.press("Hold out 1.png"), panel.press("Include 4.png")
    assert marks() == (["5.png"], ["1.png"])
    assert not panel.find(".tb-error")
    panel["Show"] = "excluded"
    assert listed(panel) == ["5.png"]
    for _ in range(4):
        panel.press("Undo")
    assert not (photos / MARKS_FILE).exists()
    assert snapshot(photos).items() >= before.items()


@pytest.mark.parametrize(
    ("word", "other", "expected"),
    [("dog", "big dog", "a big big dog, a big dog"), ("big dog", "dog", "a big dog, a dog")],
)
def test_apply_pressed_twice_applies_once(handle, photos, word, other, expected):
    (photos / "0.txt").write_text("a big big dog, a dog")
    panel = handle(tb.explore.dataset(photos))
    for label, value in {"Tool": "Change words", "Change": "Replace", "Word": word}.items():
        panel.send(set=label, value=value)
    panel["With"] = other
    for _ in range(2):
        panel.press("Apply"), panel.send(press="Apply")
        assert captions(photos)[0] == expected
        panel.press("Undo")
        assert captions(photos)[0] == "a big big dog, a dog"


def test_a_removed_caption_stays_off_the_folder_and_undo_follows_a_move_or_a_copy(
    handle, photos, tmp_path, monkeypatch
):
    (photos / "0.txt").write_text("a dog called Rex")
    panel = handle(tb.explore.dataset(photos))
    for label, value in {"Tool": "Change words", "Change": "Remove", "Word": "Rex"}.items():
        panel.send(set=label, value=value)
    panel.press("Apply")
    assert not any(b"Rex" in content for content in snapshot(photos).values())
    copy, shared = (shutil.copytree(photos, tmp_path / name) for name in ("copy", "shared"))
    for folder in (photos.rename(tmp_path / "moved"), copy):
        assert captions(folder)[0] == "a dog called"
        handle(tb.explore.dataset(folder)).press("Undo")
        assert captions(folder)[0] == "a dog called Rex"

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    panel = handle(tb.explore.dataset(shared))
    assert (panel.can_press("Undo"), panel.find(".tb-error")) == (False, [])
    type_caption(panel, "0.png", "theirs")
    panel.press("Undo")
    assert captions(shared)[0] == "a dog called"


def test_marks_and_a_history_of_version_1_open_whole(handle, tmp_path):
    folder = shutil.copytree(FIXTURES / "edits_1", tmp_path / "photos")

    def state():
        report = tb.check(folder)
        held_out = [item.path for item in report.items if item.held_out]
        return [item.caption for item in report.items], report.excluded, held_out

    panel, square = handle(tb.explore.dataset(folder)), "sks, a red square"
    assert not any(b"Rex" in content for content in snapshot(folder).values())
    assert panel.text(".tb-chip") == "1 model-written"
    assert "Last edit: hold out b.png" in panel.text()
    tb.exclude(folder, "d.png", keep_edits=True)
    for text in ("first", "second"):
        panel.press("Redo")
        texts = ["sks at the café", "sks asleep", square, text, "sks on grass"]
        assert state() == (texts, ["garden/f.png"], ["b.png"])
    for _ in range(5):
        panel.press("Undo")
    texts = ["Rex at the café", "Rex asleep", square, "Rex on grass"]
    assert state() == (texts, ["d.png", "garden/f.png"], [])
    assert (folder / "a.txt").read_bytes() == "Rex at the café\r\n".encode("cp1252")
    panel.press("Undo"), panel.press("Undo")
    assert state() == (["Rex at the café", "Rex asleep", None, None, "Rex on grass", None], [], [])
    assert not panel.can_press("Undo")


def test_a_wrong_history_is_refused_in_a_line_with_little_memory(handle, photos):
    title, row = '{"version": 1, "title": "t"}\n', '["0.txt", "", "older", "caption 0"]\n'
    cases = {
        "has a line that is not JSON": "[" * 300_000 + "\n",
        "longer than the limit": title + "[" + "[]," * 5_000_000 + "[]]\n",
        "line 3 is not [file": title + row + '["0.txt", "", 5, 5]\n',
        "newer Tunebook": title.replace("1", "2") + row,
        "500,000 changes": title + "\n" * 600_000,
        "does not begin": "",
        "outside the folder": title + row + '["../notes.txt", "", "theirs", null]\n',
        "'run.sh' in a place": title + row + '["run.sh", "", "theirs", null]\n',
        "no caption or mark": title + row + f'["{MARKS_FILE}", "other/0.png", "x", null]\n',
        "not an ordinary file": None,
    }
    log = photos / ".tunebook-edits/00000002.jsonl"
    log.parent.mkdir()
    log.with_stem("00000001").write_text(title + row)
    handle(tb.explore.dataset(photos))
    for cause, text in cases.items():
        log.unlink(missing_ok=True)
        os.mkfifo(log) if text is None else log.write_text(text)
        tracemalloc.start()
        panel = handle(tb.explore.dataset(photos))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        panel.send(press="Undo")
        (refusal,) = panel.text(".tb-error").splitlines()
        assert refusal.startswith(f"{log}: "), cause
        assert cause in refusal
        assert (len(listed(panel)), captions(photos)[0], peak < 10e6) == (5, "caption 0", True)
    log.unlink()
    handle(tb.explore.dataset(photos)).press("Undo")
    assert captions(photos)[0] == "older"


def test_a_plans_browser_shows_captions_as_they_are_trained(handle, tune, photos):
    (photos / "0.txt").unlink(), (photos / "1.txt").write_text("a photo of [trigger]")
    panel = handle(tb.explore.dataset(tb.plan(tune("sd15", trigger="sks", prompt="a dog"))))
    shown = [text for text in panel.text(".tb-card").splitlines() if text.startswith("“")]
    assert shown[:3] == ["“sks, a dog”", "“a photo of sks”", "“sks, caption 2”"]


def test_it_shows_the_words_that_training_would_lose(handle, tune, photos, drawing_here):
    (photos / "2.txt").write_text(" ".join(f"word{n}" for n in range(99)))
    config = tune("sd15", trigger="sks dog")
    (warning,) = tb.plan(config).warnings
    panel = handle(tb.explore.dataset(photos, trigger="sks dog", model=config.model))
    assert panel.says("1 cut off")
    panel["Show"] = "cut off"
    assert listed(panel) == ["2.png"]
    assert f"cuts off “{warning.partition('2.png: ')[2]}”" in panel.text()
    panel["Model to train"] = str(photos)
    assert panel.says("has no readable model_index.json")
    with pytest.raises(tb.TunebookError, match="are for a folder"):
        tb.explore.dataset(tb.plan(config), trigger="sks")


@pytest.mark.slow
def test_a_look_flags_cards_and_draws_a_map(handle, tmp_path, drawing_here):
    panel = handle(tb.explore.dataset(shutil.copytree(ROOT / "data/chow", tmp_path / "chow")))
    panel.send(set="Tool", value="Look")
    panel.press("Look at the pictures")
    until(lambda: "8 pictures looked at, 3 flagged" in panel.text())
    assert len(panel.find(".tb-spot img")) == 8
    assert {each["data-value"] for each in panel.find(".tb-odd")} == {"04.jpg", "05.jpg", "07.jpg"}
    panel["Show"] = "near-duplicates"
    assert listed(panel) == ["01.jpg", "07.jpg"]
    panel.press("Exclude 07.jpg")
    assert "7 pictures looked at, 2 flagged" in panel.text()


WITHOUT_TORCH = """
import sys
sys.modules |= dict.fromkeys(["torch", "transformers", "diffusers"])
import tunebook as tb
browser = tb.explore.dataset(sys.argv[1])
typed = {"submit": "Caption of 0.png", "value": "", "seen_text": "caption 0"}
for message in ({"press": "Exclude 1.png"}, typed):
    browser._handle_custom_msg(message | {"time": 1}, [])
for act in (tb.caption, lambda folder: tb.check(folder, look=True)):
    try:
        act(sys.argv[1])
    except tb.TunebookError as error:
        print(error)
"""


def test_without_torch_it_edits_and_weeds_and_names_the_extra_for_the_rest(photos):
    assert python(WITHOUT_TORCH, photos).count('install Tunebook with its "torch" extra') == 2
    assert captions(photos) == [None, "caption 2", "caption 3", "caption 4"]
