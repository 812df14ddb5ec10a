"""Editing captions where they live, and undoing that."""

import csv
import io
import json
import os
import random
import signal
import subprocess
import sys

import pytest

import tunebook as tb
from tests.helpers import save_photos, snapshot
from tunebook.media import changes, edits, wording
from tunebook.media.check import VIDEO, list_folder

TABLE = (
    "My pictures\r\nfile_name;rating;text;note\r\n"
    '000.png;5;a dog;"first; best"\r\n001.png;  4;"two\nlines";\r\n\r\n002.png;3;;none yet'
)
LINES = (
    '{"id": 1.50, "file_name": "000.png", "text": "a dog", "tags": ["é"]}\n'
    '{"file_name":"001.png","text":["two","lines"]}\n{"file_name": "002.png", "text": null}\n'
)
HOMES = {
    "sidecars": {"000.txt": "a dog\r\n".encode("utf-16"), "001.png.caption": b"two\nlines"},
    "table": {"metadata.csv": TABLE.encode("utf-8-sig")},
    "json": {"metadata.jsonl": LINES.encode()},
}


@pytest.fixture
def folder(tmp_path):
    return save_photos(tmp_path / "photos", range(3))


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content)


def captions(folder):
    return {item.path: item.caption for item in tb.check(folder).items}


def plan(folder, new):
    return changes.of_captions(list_folder(folder, VIDEO), new)


def edit(folder, new):
    edits.edit(folder, "a test", plan(folder, new))


def data(folder):
    return {k.name: v for k, v in snapshot(folder).items() if edits.HISTORY not in k.parts}


@pytest.mark.parametrize("home", HOMES)
def test_any_caption_is_read_back_as_typed_and_every_edit_is_undone_in_turn(folder, home):
    write(folder, HOMES[home])
    files, states, chance = set(data(folder)), [captions(folder)], random.Random(0)
    pieces = ["dog", ",", ";", '"', "\t", " ", "\n", "犬", "é", "\\", "=1+1", "'", "file_name"]
    for turn in range(25):
        name = chance.choice(list(states[0]))
        text = f"{''.join(chance.choices(pieces, k=5))}{turn}".strip() * (turn % 7 != 6)
        if text or states[-1][name]:
            edit(folder, {name: text})
            states.append(states[-1] | {name: text or None})
        assert captions(folder) == states[-1]
        assert not tb.check(folder).problems
    assert home == "sidecars" or set(data(folder)) == files
    for state in states[-2::-1]:
        edits.undo(folder)
        assert captions(folder) == state
    assert set(data(folder)) == files
    assert not edits.last_edit(folder)
    for state in states[1:4]:
        edits.redo(folder)
        assert captions(folder) == state
    edit(folder, {"000.png": "another way"})
    assert not edits.last_undone(folder)


def test_other_rows_keep_their_bytes_and_other_columns_their_values(folder, tmp_path):
    write(folder, HOMES["table"])
    (folder / "metadata.csv").chmod(0o640)
    edit(folder, {"000.png": 'a "good"; dog'})
    raw = (folder / "metadata.csv").read_bytes()
    assert raw == TABLE.replace("a dog", '"a ""good""; dog"').encode("utf-8-sig")
    rows = list(csv.reader(io.StringIO(raw.decode("utf-8-sig"), newline=""), delimiter=";"))
    assert rows[2] == ["000.png", "5", 'a "good"; dog', "first; best"]
    assert (folder / "metadata.csv").stat().st_mode & 0o777 == 0o640

    write(other := save_photos(tmp_path / "other", range(3)), HOMES["json"])
    edit(other, {"000.png": "a cat"})
    first, *rest = (other / "metadata.jsonl").read_text().splitlines()
    assert json.loads(first) == {"id": 1.5, "file_name": "000.png", "text": "a cat", "tags": ["é"]}
    assert rest == LINES.splitlines()[1:]
    edit(other, {"001.png": "three\nnew\nlines"})
    assert '["three", "new", "lines"]' in (other / "metadata.jsonl").read_text()


def test_a_list_of_prompts_is_edited_on_the_right_line(folder):
    lists = {"videos.txt": b"000.png\n001.png\n002.png\n", "prompts.txt": b"same\n\nsame\n\nlast\n"}
    write(folder, lists)
    edit(folder, {"001.png": "other"})
    assert (folder / "prompts.txt").read_text() == "same\n\nother\n\nlast\n"
    with pytest.raises(tb.TunebookError, match=r"prompts\.txt: has one line for each file"):
        edit(folder, {"001.png": "two\nlines"})
    edits.undo(folder)
    assert data(folder).items() >= lists.items()


def test_an_undo_restores_a_sidecars_very_bytes(folder):
    write(folder, {"000.txt": "café\r\n".encode("cp1252"), "001.txt": b""})
    before = data(folder)
    edit(folder, {"000.png": "a", "001.png": "b", "002.png": "c"})
    edits.undo(folder)
    assert data(folder) == before


def test_an_undo_finds_the_right_one_of_a_files_rows(folder):
    write(
        folder,
        table := {"metadata.csv": b"file,text\n000.png,x\n000.png,y\n001.png,z\n001.png,z\n"},
    )
    edit(folder, {"000.png": "y", "001.png": "w"})
    assert not tb.check(folder).problems
    edits.undo(folder)
    assert data(folder).items() >= table.items()


def test_a_caption_in_two_places_stays_one_and_a_twin_gets_its_own_sidecar(folder):
    write(folder, HOMES["table"] | {"000.txt": b"a dog"})
    save_photos(folder / "more", [5])
    (folder / "more/005.jpg").write_bytes((folder / "002.png").read_bytes() + b" ")
    edit(folder, {"000.png": "a cat", "more/005.jpg": "only this"})
    assert not tb.check(folder).problems
    assert [captions(folder)[f"more/005.{end}"] for end in ("jpg", "png")] == ["only this", None]


@pytest.mark.parametrize("home", HOMES)
def test_what_another_program_changed_is_never_overwritten(folder, home):
    def outside(old, new):
        name, raw = next(iter(HOMES[home].items()))
        code = "utf-16" if raw.startswith(b"\xff") else "utf-8"
        text = (folder / name).read_bytes().decode(code if old == "a dog" else "utf-8")
        (folder / name).write_bytes(text.replace(old, new).encode())

    write(folder, HOMES[home])
    planned = plan(folder, {"001.png": "mine too", "000.png": "mine"})
    outside("a dog", "theirs")
    before = data(folder)
    with pytest.raises(tb.TunebookError, match="was changed meanwhile by another program"):
        edits.edit(folder, "stale", planned)
    assert data(folder) == before

    edit(folder, {"000.png": "later", "001.png": "also"})
    outside("later", "theirs again")
    with pytest.warns(tb.TunebookWarning, match="changed since, and are left"):
        edits.undo(folder)
    assert list(captions(folder).values()) == ["theirs again", "two\nlines", None]


@pytest.mark.parametrize(
    ("files", "text", "cause"),
    [
        ({"metadata.csv": b"file,text\n000.png,caf\xe9\n"}, "tea", "csv: is not in UTF-8"),
        ({}, "x" * 70_000, "000.png: its new caption is longer than the limit"),
        ({}, "a\x01b", "000.png: its new caption is not plain text"),
    ],
    ids=["code page", "long", "control"],
)
def test_an_edit_that_could_not_be_read_back_is_refused(folder, files, text, cause):
    write(folder, files)
    before = data(folder)
    with pytest.raises(tb.TunebookError, match=cause):
        edit(folder, {"000.png": text})
    assert data(folder) == before


def test_a_history_that_came_with_a_download_writes_only_captions_in_its_folder(folder):
    edit(folder, {"000.png": "a dog"})
    outside = "../notes.txt", pytest.raises(tb.TunebookError, match="outside the folder")
    for name, refusal in (outside, ("run.sh", pytest.warns(match="holds no caption"))):
        lines = [{"title": "x"}, [name, "", "theirs", None]]
        edits.last_edit(folder).file.write_text("".join(f"{json.dumps(e)}\n" for e in lines))
        with refusal:
            edits.undo(folder)
        assert not (folder / name).exists()


EDIT = """
import os, pathlib, signal, sys
from tunebook.media import changes, edits
from tunebook.media.check import VIDEO, list_folder
folder, left = pathlib.Path(sys.argv[1]), [int(sys.argv[2])]
def die(event, _):
    left[0] -= event == "os.rename"
    if not left[0]:
        left[0] = -1
        os.kill(os.getpid(), signal.SIGKILL)
listing = list_folder(folder, VIDEO)
own = changes.of_captions(listing, {k: f"sks, {v}" for k, v in listing.captions.items()})
sys.addaudithook(die)
edits.edit(folder, "add sks", own)
"""


@pytest.mark.parametrize("renames", [1, 2, 7, 12])
def test_a_kill_in_a_folder_wide_edit_loses_no_caption(tmp_path, renames):
    folder = save_photos(tmp_path / "photos", range(14), (8, 8))
    write(folder, {f"{n:03}.txt": f"dog {n}".encode() for n in range(10)})
    rows = "".join(f"{n:03}.png,dog {n}\n" for n in range(10, 14))
    (folder / "metadata.csv").write_text(f"file_name,text\n{rows}")
    before = captions(folder)
    done = subprocess.run([sys.executable, "-c", EDIT, folder, str(renames)])
    assert done.returncode == -signal.SIGKILL

    now = captions(folder)
    assert {name: text.removeprefix("sks, ") for name, text in now.items()} == before
    assert sum(text.startswith("sks") for text in now.values()) == max(renames - 2, 0)
    assert not tb.check(folder).problems
    assert renames == 1 or not edits.last_edit(folder).is_finished
    edits.undo(folder)
    assert captions(folder) == before


READ_ONLY = """
import sys, tunebook as tb
for act in (tb.caption, lambda folder: tb.exclude(folder, "000.png")):
    try:
        act(sys.argv[1])
    except tb.TunebookError as error:
        print(error)
state = tb.explore.dataset(sys.argv[1]).get_state()
print("is read-only" in str(state), "<textarea" in str(state))
"""


def test_a_read_only_folder_gets_a_clear_message(folder):
    before = snapshot(folder)
    folder.chmod(0o555)
    as_anyone = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    command = [*as_anyone, sys.executable, "-c", READ_ONLY, folder]
    *errors, shown = subprocess.check_output(command, text=True).splitlines()
    assert [each.partition(", so")[0] for each in errors] == [f"{folder}: is read-only"] * 2
    assert shown == "True False"
    assert snapshot(folder) == before


@pytest.mark.parametrize(
    ("old", "action", "word", "other", "new"),
    [
        ("a dog\nthe sks dog", "Add at the start", "sks", "", "sks, a dog\nthe sks dog"),
        ("It asks.", "Add at the end", "sks", "", "It asks, sks."),
        ("", "Add at the end", "sks", "", "sks"),
        ("Dog, a hotdog, dog, grass, dog.", "Remove", "dog", "", "a hotdog, grass."),
        (
            "dog, a dog's bowl, hot-dog, dog_ears",
            "Remove",
            "dog",
            "",
            "a dog's bowl, hot-dog, dog_ears",
        ),
        ("Sks dog\n[trigger] dog", "Add at the end", "sks", "", "Sks dog\n[trigger] dog"),
        ("a brown dog  sits", "Remove", "brown", "", "a dog  sits"),
        ("A Dog and dogs", "Replace", "dog", r"\1 (x)", r"A \1 (x) and dogs"),
        ("a (big) dog", "Replace", "(big)", "small", "a small dog"),
        ("茶色の犬が座る", "Remove", "茶色の", "", "犬が座る"),
    ],
)
def test_words_are_changed_whole(old, action, word, other, new):
    assert wording.changed(old, action, word, other, "sks") == new
