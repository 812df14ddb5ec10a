"""Editing captions where they live, and undoing that."""

import csv
import io
import itertools
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest

import tunebook as tb
from tests.helpers import save_photos, snapshot
from tunebook.data import edits, history, words
from tunebook.data.scan import VIDEO, scan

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
    return history.caption_changes(scan(folder, VIDEO), new)


def edit(folder, new):
    edits.edit(folder, "a test", plan(folder, new))


def data(folder):
    return {k.name: v for k, v in snapshot(folder).items() if ".tunebook-edits" not in k.parts}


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
    assert not edits.next_edits(folder)[0]
    for state in states[1:4]:
        edits.redo(folder)
        assert captions(folder) == state
    edit(folder, {"000.png": "another way"})
    assert not edits.next_edits(folder)[1]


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


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.tsv"])
def test_a_caption_never_becomes_a_spreadsheet_formula(folder, name):
    delimiter, table = "," if name.endswith("csv") else "\t", folder / name
    table.write_text(f"file_name{delimiter}text\n000.png{delimiter}a dog\n")
    cells = {"=1+1": "'=1+1", "+1": "'+1", "- a dog": "'- a dog", "@sks": "'@sks"}
    for typed, cell in (cells | {"'=1": "''=1", "'tis a dog": "'tis a dog"}).items():
        edit(folder, {"000.png": typed})
        assert list(csv.reader(io.StringIO(table.read_text()), delimiter=delimiter))[1][1] == cell
        assert captions(folder)["000.png"] == typed
    table.write_text(f"file_name{delimiter}text\n000.png{delimiter}-_- face\n")
    assert captions(folder)["000.png"] == "-_- face"


def in_a_child(action):
    (process := multiprocessing.get_context("fork").Process(target=action)).start()
    return process


def is_killed(action, renames):
    """Whether the action gets as far as so many renames, at the last of which it is killed."""
    counter = itertools.count(1)

    def die(event, _):
        if event == "os.rename" and next(counter) == renames:
            os.kill(os.getpid(), signal.SIGKILL)

    process = in_a_child(lambda: (sys.addaudithook(die), action()))
    process.join()
    assert process.exitcode in (0, -signal.SIGKILL)
    return bool(process.exitcode)


@pytest.mark.parametrize("killed", ["edit", "undo", "redo"])
def test_after_a_kill_at_any_moment_undo_and_redo_reach_both_ends(tmp_path, killed):
    source = save_photos(tmp_path / "photos", range(2), (8, 8))
    write(source, {"000.txt": b"dog 0", "metadata.csv": b"file_name,text\n001.png,dog 1\n"})
    write(save_photos(source / "more", [2], (8, 8)), {"002.txt": b"dog 2"})
    before = captions(source)
    after = {name: f"sks, {text}" for name, text in before.items()}
    if killed != "edit":
        edit(source, after)
    if killed == "redo":
        edits.undo(source)
    halfway = 0
    for renames in itertools.count(1):
        folder = shutil.copytree(source, tmp_path / str(renames))
        actions = {"edit": partial(edit, new=after), "undo": edits.undo, "redo": edits.redo}
        if not is_killed(partial(actions[killed], folder), renames):
            break
        assert not tb.check(folder).problems
        if captions(folder) not in (before, after):
            halfway += 1
            assert not edits.next_edits(folder)[0].is_finished
            edits.redo(other := shutil.copytree(folder, tmp_path / f"{renames}-redone"))
            assert captions(other) == after
        edit(folder, {"000.png": "any next edit"})
        for _ in range(3):
            edits.undo(folder)
        assert captions(folder) == before
        assert edits.next_edits(folder)[0] is None
    assert halfway == 2


@pytest.mark.parametrize("action", ["edit", "undo"])
def test_an_edit_that_runs_out_of_room_changes_nothing(folder, action):
    table = f"file_name,text,notes\n001.png,a dog,{'x' * 50_000}\n"
    write(folder, {"000.txt": b"a dog", "metadata.csv": table.encode()})
    edit(folder, {"001.png": "a cat", "000.png": "a cat"})
    before = snapshot(folder)

    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        with pytest.raises(tb.TunebookError, match=r"metadata\.csv: cannot be written"):
            edits.undo(folder) if action == "undo" else edit(
                folder, {"000.png": "a", "001.png": "b"}
            )

    (process := in_a_child(with_little_room)).join()
    assert (process.exitcode, snapshot(folder)) == (0, before)


def test_kernels_on_a_parent_and_its_subfolder_lose_no_mark_and_share_one_history(tmp_path):
    parent = tmp_path / "photos"
    names = sorted(each.name for each in save_photos(parent / "dog", range(24), (8, 8)).iterdir())

    def exclude(folder, prefix, own):
        for name in own:
            tb.exclude(folder, prefix + name)

    kernels = [
        in_a_child(partial(exclude, parent, "dog/", names[::2])),
        in_a_child(partial(exclude, parent / "dog", "", names[1::2])),
    ]
    assert [each.join() or each.exitcode for each in kernels] == [0, 0]
    assert tb.check(parent / "dog").excluded == names
    for turn in range(24):
        edits.undo(parent / "dog" if turn % 3 else parent)
    assert tb.check(parent).excluded == []


def test_an_edit_spans_more_subfolders_than_files_may_be_open(tmp_path):
    for number in range(80):
        save_photos(tmp_path / str(number), [number], (8, 8))

    def exclude():
        for descriptor in range(64, 4096):
            with suppress(OSError):
                os.close(descriptor)
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard))
        tb.exclude(tmp_path, [f"{number}/{number:03}.png" for number in range(80)])

    in_a_child(exclude).join()
    assert len(tb.check(tmp_path).excluded) == 80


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
        ("a big dog, a dog", "Replace", "dog", "big dog", "a big dog, a big dog"),
        ("a dog", "Replace", "dog", "Dog", "a Dog"),
        ("a (big) dog", "Replace", "(big)", "small", "a small dog"),
        ("茶色の犬が座る", "Remove", "茶色の", "", "犬が座る"),
    ],
)
def test_words_are_changed_whole(old, action, word, other, new):
    assert words.change_words(old, action, word, other, "sks") == new


@pytest.mark.parametrize(
    ("old", "action", "word", "other", "new"),
    [
        ("very long hair, long hair, smile", "Remove", "long hair", "", "very long hair, smile"),
        ("very long hair", "Add at the end", "long hair", "", "very long hair, long hair"),
        ("solo, Long_Hair", "Add at the end", "long hair", "", "solo, Long_Hair"),
        ("sks dog, solo", "Add at the start", "sks", "", "sks dog, solo"),
        ("long_hair,very_long_hair,solo", "Remove", "long hair", "", "very_long_hair,solo"),
        ("long_hair, solo", "Replace", "long_hair", "long hair", "long hair, solo"),
        (r"rem \(re:zero\), rem, solo", "Remove", "rem_(re:zero)", "", "rem, solo"),
        (r"rem \(re:zero\), rem, solo", "Remove", "rem", "", r"rem \(re:zero\), solo"),
        ("depth of field, field", "Replace", "field", "meadow", "depth of field, meadow"),
        ("red hair, solo, ginger", "Replace", "ginger", "red hair", "red hair, solo"),
        ("hat, red, hat, red bow", "Remove", "hat, red", "", "hat, red bow"),
        ("a dog on grass, at noon", "Replace", "dog", "cat", "a cat on grass, at noon"),
        ("photo of sks dog", "Replace", "dog", "cat", "photo of sks cat"),
        ("Brown dog runs.", "Replace", "dog", "cat", "Brown cat runs."),
        ("A dog sits. dog, dog ears", "Replace", "dog", "cat", "A cat sits. cat, dog ears"),
        ("A cat sits. dog, dog ears", "Remove", "dog", "", "A cat sits. dog ears"),
        ("dog ears, dog\nThe dog sits", "Remove", "dog", "", "dog ears\nThe sits"),
        ("sks ||| dog, dog ears", "Remove", "dog", "", "sks ||| dog ears"),
        ("超长发\uff0c长发\uff0c微笑", "Remove", "长发", "", "超长发\uff0c微笑"),
        ("超长发、微笑。", "Add at the end", "长发", "", "超长发、微笑、长发。"),
    ],
)
def test_tags_are_changed_whole_and_sentences_by_the_word(old, action, word, other, new):
    assert words.change_words(old, action, word, other, "sks") == new


@pytest.mark.parametrize(
    ("match", "new", "counts"),
    [
        (words.AUTOMATIC, "dog ears, the cat, cat", {"dog ears": 1, "dog": 1}),
        (words.TAGS, "dog ears, the dog, cat", {"dog ears": 1, "the dog": 1, "dog": 1}),
        (words.WORDS, "cat ears, the cat, cat", {"dog": 1, "ears": 1}),
    ],
)
def test_the_match_decides_what_is_changed_and_counted(match, new, counts):
    caption = "dog ears, the dog, dog"
    assert words.change_words(caption, "Replace", "dog", "cat", match=match) == new
    assert words.word_counts([caption], match) == counts
