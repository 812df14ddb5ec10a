import os
import shutil

import pytest

import tunebook as tb
from tests.helpers import ROOT, save_photo
from tunebook.data import folders


def test_the_sample_photos_are_clean():
    report = tb.check(ROOT / "data/corgi")
    assert [(item.width, item.height) for item in report.items] == [(512, 512)] * 5
    assert repr(report) == "corgi: 5 pictures, 0 with a caption, 0 problems"


def test_what_systems_leave_behind_is_ignored(photos):
    save_photo(photos / ".ipynb_checkpoints/0-checkpoint.png", 0)
    save_photo(photos / "__MACOSX/0.png", 0)
    for name in ("._0.png", "._0.txt", ".DS_Store", "Thumbs.db", "README.txt", "LICENSE.txt"):
        (photos / name).write_bytes(b"\0\5\26\7")
    report = tb.check(photos)
    assert ([item.path for item in report.items], report.problems) == (
        [f"{index}.png" for index in range(5)],
        [],
    )


def test_every_problem_is_listed_at_once(photos):
    (photos / "0.png").write_bytes((photos / "0.png").read_bytes()[:300])
    (photos / "1.png").write_bytes(b"")
    (photos / "page.jpg").write_text("<html>Not found</html>")
    (photos / "orphan.txt").write_text("a caption")
    (photos / "raw.NEF").write_bytes(b"raw")
    (photos / "link.jpg").symlink_to("nowhere.jpg")
    os.mkfifo(photos / "pipe.jpg")
    shutil.copy(photos / "2.png", photos / "twin.png")
    causes = {
        "0.png": "cut short",
        "1.png": "is empty",
        "link.jpg": "broken link",
        "orphan.txt": "no picture",
        "page.jpg": "not a picture",
        "pipe.jpg": "not an ordinary file",
        "raw.NEF": "left out",
        "twin.png": "duplicate of 2.png",
    }
    report = tb.check(photos)
    assert [problem.path for problem in report.problems] == list(causes)
    assert all(causes[problem.path] in problem.message for problem in report.problems)
    assert [item.path for item in report.items] == ["2.png", "3.png", "4.png", "twin.png"]


def test_what_blocks_is_listed_apart_from_what_only_warns(photos, configure):
    (photos / "1.png").write_bytes(b"")
    (photos / "orphan.txt").write_text("a caption")
    (photos / "z.png").write_bytes(b"")
    with pytest.raises(tb.TunebookError) as refusal:
        tb.fit(configure())
    for message in (str(refusal.value), repr(tb.check(photos))):
        starts = [line.split(":")[0] for line in message.replace(f"{photos}/", "").splitlines()]
        assert starts[1:] == [
            *("These block training", "  1.png", "  z.png"),
            *("These only warn", "  orphan.txt"),
        ]


def test_a_folder_that_is_missing_empty_or_a_file(tmp_path):
    assert "holds no pictures" in tb.check(tmp_path).problems[0].message
    assert tb.check(tmp_path / "nope").problems[0].message == "no such folder"
    assert "is a file" in tb.check(save_photo(tmp_path / "a.png", 0)).problems[0].message


CHAT = '{"messages": [{"role": "user", "content": "Hello"}]}'


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("chat.jsonl", f"{CHAT}\n{CHAT}".encode(), "`tb.chat.read`"),
        ("chat.json", f"[\n{CHAT}]".encode("utf-16"), "`tb.chat.read`"),
        ("alpaca.json", b'[{"instruction": "Add", "input": "", "output": "2"}]', "`tb.chat.read`"),
        ("reviews.CSV", "Text;Label\ntrès bon;1".encode("cp1252"), "`tb.classifier.read`"),
        ("reviews.jsonl", b'{"text": "good", "label": 1}', "`tb.classifier.read`"),
    ],
)
def test_conversations_and_texts_are_sent_to_what_trains_on_them(tmp_path, name, content, advice):
    (folder := tmp_path / "texts").mkdir()
    (folder / name).write_bytes(content)
    (folder / "README.md").write_text("Where these came from")
    for data in (folder, folder / name):
        (problem,) = tb.check(data).problems
        with pytest.raises(tb.TunebookError) as refusal:
            tb.fit(tb.Config(model="someone/a-chat-model", data=data, out=tmp_path / "run"))
        for message in (str(problem), str(refusal.value)):
            assert all(words in message for words in (name, advice, "`tb.train`"))
            assert "holds no" not in message
    with pytest.raises(tb.TunebookError, match=advice):
        tb.explore.dataset(folder / name)


def test_captions_without_their_pictures_are_no_table_of_texts(tmp_path):
    (tmp_path / "list.csv").write_text("file_name,text\na.png,a dog")
    (tmp_path / "settings.json").write_text('{"steps": 3}')
    (tmp_path / "empty.csv").touch()
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert "holds no pictures" in tb.check(tmp_path).problems[0].message


def test_linked_folders_are_followed_but_not_in_circles(photos, tmp_path):
    (photos / "more").symlink_to(save_photo(tmp_path / "more/a.png", 9).parent)
    (photos / "again").symlink_to(photos)
    assert [item.path for item in tb.check(photos).items][4:] == ["4.png", "more/a.png"]


def test_a_folder_past_the_limit_is_refused_unread(photos, monkeypatch):
    monkeypatch.setattr(folders, "MAX_FILES", 4)
    report = tb.check(photos)
    assert (report.items, "limit of 4 files" in report.problems[0].message) == ([], True)
