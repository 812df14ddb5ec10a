import json
import random
import unicodedata

import pytest

import tunebook as tb
from tests.helpers import save_photo
from tunebook.text import read_text

TYPED = "Zoë’s dog, “Café”; 5 €\nsecond line"


def folder_with(folder, pictures, texts):
    for seed, name in enumerate(pictures):
        save_photo(folder / name, seed)
    for name, content in texts.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tb.check(folder)


def captions(report, encoding="utf-8"):
    """Only a file that is not Unicode is a problem, and it does not block training."""
    doubts = [(p.blocks_training, "Windows-1252" in p.message) for p in report.problems]
    assert doubts == [(False, True)] * (encoding == "cp1252")
    return {item.path: item.caption for item in report.items}


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_a_caption_is_the_text_that_was_typed(tmp_path, encoding, newline):
    saved = f"{TYPED}\n".replace("\n", newline).encode(encoding)
    assert captions(folder_with(tmp_path, ["a.jpg"], {"a.txt": saved}), encoding) == {
        "a.jpg": TYPED
    }


def test_random_captions_are_read_rightly_in_unicode_and_in_windows_1252(tmp_path):
    western = "café dog’s “sks” — ½ × 3° l’été größe 5€ ¿qué? œuvre… © a I 35mm, f/1.8 :-)"
    others = f"{western} кот и пёс 猫, 草 ドッグ 🐕 ★ كلب ก \u200b"
    chance = random.Random(0)
    for _ in range(1500):
        encoding = chance.choice(["cp1252", "utf-8", "utf-8-sig", "utf-16"])
        words = chance.choices(
            (western if encoding == "cp1252" else others).split(), k=chance.randint(1, 6)
        )
        (file := tmp_path / "a.txt").write_bytes((text := " ".join(words)).encode(encoding))
        doubts = []
        assert read_text(file, 1000, doubts.append) == text, encoding
        assert bool(doubts) == (encoding == "cp1252" and not text.isascii())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["× :-)", "«x» f/1.8", "“sks”", "™", "¿qué?"])
def test_a_few_symbols_are_read_as_they_were_typed(tmp_path, text, encoding):
    report = folder_with(tmp_path, ["a.jpg"], {"a.txt": text.encode(encoding)})
    assert captions(report, encoding) == {"a.jpg": text}


@pytest.mark.parametrize("name", ["a.txt", "metadata.csv", "prompts.txt"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "кот и пёс"), ("shift_jis", "ドッグ"), ("gbk", "猫 草"), ("cp1254", "ağaçta")],
)
def test_another_code_page_is_shown_as_it_was_read(tmp_path, name, encoding, text):
    table = {"metadata.csv": "file,text\na.jpg,"}.get(name, "") + text
    lists = {"videos.txt": "a.jpg"} if name == "prompts.txt" else {}
    report = folder_with(tmp_path, ["a.jpg"], {name: table.encode(encoding)} | lists)
    (problem,) = report.problems
    assert (problem.path, problem.blocks_training) == (name, False)
    assert f'{report.items[0].caption}". If that is not what was typed' in problem.message


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ("犬の写真".encode("shift-jis"), "unknown text encoding"),
        (rb"{\rtf1\ansi a dog}", "not plain text"),
        (b"PK\x03\x04\x14", "not plain text"),
        ("a dog".encode("utf-16-le"), "UTF-8"),
        ("a dog".encode("utf-32"), "UTF-8"),
        (b"a dog\0 on grass\n", "not plain text"),
        (b"word " * 20_000, "limit of 64 KiB"),
    ],
    ids=range(7),
)
def test_a_caption_that_would_be_misread_is_a_problem(tmp_path, saved, cause):
    (problem,) = folder_with(tmp_path, ["a.jpg"], {"a.txt": saved}).problems
    assert (problem.path, cause in problem.message) == ("a.txt", True)


def test_awkward_names_and_subfolders_get_their_own_captions(tmp_path):
    sidecars = {
        "v1.2 final.jpg": "v1.2 final.txt",
        "v1.jpg": "v1.txt",
        "IMG_7.JPG": "img_7.TXT",
        "both.png": "both.png.txt",
        "kohya.png": "kohya.caption",
        unicodedata.normalize("NFD", "café.jpg"): "café.txt",
        "one/same.jpg": "one/same.txt",
        "two [x]/same.jpg": "two [x]/same.txt",
    }
    report = folder_with(tmp_path, [*sidecars, "bare.jpg"], {s: s for s in sidecars.values()})
    expected = {unicodedata.normalize("NFC", name): text for name, text in sidecars.items()}
    assert captions(report) == expected | {"bare.jpg": None}


QUOTED = f'"{TYPED}"'
ROWS = [{"file_name": "a.jpg", "text": TYPED}, {"file_name": "sub/b c.png", "text": "007"}]
TABLES = {
    "plain": ("metadata.csv", f"file_name,text\na.jpg,{QUOTED}\nsub/b c.png,007\n"),
    "semicolons": ("metadata.csv", f"file_name;text\r\na.jpg;{QUOTED}\r\nsub/b c.png;007\r\n"),
    "letter case": ("Metadata.CSV", f"File Name,CAPTION\nA.JPG,{QUOTED}\nSub/B C.png,007"),
    "reordered": ("metadata.csv", f"id, prompt, image\n1, {QUOTED}, ./a.jpg\n2, 007, sub\\b c.png"),
    "no suffixes": ("metadata.tsv", f"file\ttext\na\t{QUOTED}\nsub/b c\t007"),
    "spreadsheet": (
        "metadata.csv",
        f"sep=;\nMy dog;;\n\nfile_name;text;\na.jpg;{QUOTED};\n;;\nsub/b c.png;007;\n",
    ),
    "jsonl": ("metadata.jsonl", "\r\n\r\n".join(json.dumps(r, ensure_ascii=False) for r in ROWS)),
    "jsonl letter case": (
        "METADATA.jsonl",
        "\n".join(
            json.dumps({"FILE_NAME": r["file_name"], "Caption": r["text"]}, ensure_ascii=False)
            for r in ROWS
        ),
    ),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("table", TABLES)
def test_a_metadata_file_gives_what_sidecars_would(tmp_path, table, encoding):
    name, content = TABLES[table]
    report = folder_with(tmp_path, ["a.jpg", "sub/b c.png"], {name: content.encode(encoding)})
    assert captions(report, encoding) == {"a.jpg": TYPED, "sub/b c.png": "007"}


def test_a_table_for_a_larger_dataset_is_summed_up(tmp_path):
    rows = "".join(f"{number}.jpg,a dog\n" for number in range(5000))
    report = folder_with(tmp_path, ["7.jpg"], {"metadata.csv": f"file,text\n{rows}"})
    assert len(report.problems) == 21
    assert report.problems[-1].message == "has 4,979 more captions with no picture"


def test_of_very_many_problems_those_that_block_are_shown_first(tmp_path):
    report = folder_with(tmp_path, ["a.jpg"], {f"{n}.txt": "x" for n in range(300)} | {"z.png": ""})
    lines = repr(report).splitlines()
    assert (len(report.problems), len(lines), lines[-1]) == (301, 205, "  and 100 more")
    assert lines[2].startswith("  z.png: is empty")


def test_typed_quotes_are_kept(tmp_path):
    table = 'file,text\n"a.jpg","Rex" at the café\nb.jpg,Zoë’s'
    report = folder_with(tmp_path, ["a.jpg", "b.jpg"], {"metadata.csv": table})
    assert captions(report) == {"a.jpg": '"Rex" at the café', "b.jpg": "Zoë’s"}


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.json", "captions.csv", "license_2.txt"])
def test_captions_that_go_unused_are_listed_but_do_not_block(tmp_path, name):
    (problem,) = folder_with(tmp_path, ["a.jpg"], {name: "file_name,label\na.jpg,3"}).problems
    assert (problem.path, problem.blocks_training) == (name, False)


def test_a_metadata_file_in_a_subfolder_speaks_of_that_folder(tmp_path):
    table = f"file_name,text\na.jpg,inner\n{tmp_path}/sub/b.jpg,absolute"
    report = folder_with(tmp_path, ["a.jpg", "sub/a.jpg", "sub/b.jpg"], {"sub/metadata.csv": table})
    assert captions(report) == {"a.jpg": None, "sub/a.jpg": "inner", "sub/b.jpg": "absolute"}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("metadata.csv", "file_name,text\na.jpg,a dog, sitting", "line 2: has more cells"),
        ("metadata.csv", 'file_name,text\na.jpg,"a dog\nb.jpg,a cat\n', "line 2: a quote opens"),
        ("metadata.csv", 'file_name,text\na.jpg,"a dog\nb.jpg,"a cat"', "line 2: a quote opens"),
        ("metadata.csv", "file_name,text\n\nz.jpg,a dog", "line 3: is a caption with no pict"),
        ("metadata.csv", 'file_name,text\na.jpg,"a dog', "line 2: a quote opens"),
        ("metadata.csv", "a.jpg,a dog", "needs a header"),
        ("metadata.csv", "", "is empty"),
        ("metadata.jsonl", '{"file_name": "a.jpg", "text": "a do', "line 1: is not JSON"),
        ("metadata.jsonl", '\n{"file_name": "a.jpg"}', "line 2: needs a file column"),
        ("metadata.jsonl", '{"file_name": "a.jpg", "text": [{}]}', "should each be text"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, name, content, cause):
    (problem,) = folder_with(tmp_path, ["a.jpg", "b.jpg"], {name: content}).problems
    assert (problem.path, cause in problem.message) == (name, True)


def test_two_captions_for_one_picture_are_reported(tmp_path):
    texts = {"a.txt": "one", "b.txt": "same", "metadata.csv": "file,text\na.jpg,two\nb.jpg,same"}
    report = folder_with(tmp_path, ["a.jpg", "b.jpg"], texts)
    assert [item.caption for item in report.items] == ["one", "same"]
    assert list(map(str, report.problems)) == [
        "a.jpg: has different captions in a.txt and metadata.csv line 2; the first is used"
    ]
