"""`tb.classifier`: reading labelled texts and pictures, and shipping the model."""

import copy
import csv
import re

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import tunebook as tb
from tests.helpers import save_photo, words

pytestmark = pytest.mark.slow  # they need DistilBERT's tokenizer
BERT, DINO = "distilbert/distilbert-base-uncased", "facebook/dinov2-small"
ROWS = [("Café, s’il vous plaît", "drink"), ('A "large"\npizza; now', "food"), ("Tea", "drink")]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(BERT)


def read(tmp_path, tokenizer, content, name="a.csv", **options):
    (tmp_path / name).write_text(content)
    return tb.classifier.read(tmp_path / name, tokenizer, **options)


@pytest.mark.parametrize(
    ("delimiter", "encoding"), [(",", "utf-8-sig"), (";", "utf-8"), ("\t", "utf-16")]
)
def test_a_table_reads_alike_however_it_was_saved(tmp_path, tokenizer, delimiter, encoding):
    with (tmp_path / "a.csv").open("w", encoding=encoding, newline="") as file:
        rows = [("id", "Label ", "Text", ""), *((7, b, a, "") for a, b in ROWS), ("",) * 4]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    data = tb.classifier.read(tmp_path / "a.csv", tokenizer)
    assert data.classes == ["drink", "food"]
    assert list(data) == [{**tokenizer(a), "labels": data.classes.index(b)} for a, b in ROWS]
    assert data[2].shown == {"label": "drink", "line 5": "Tea"}


def test_a_folder_of_texts_a_list_and_plain_tabs_give_the_same(tmp_path, tokenizer):
    texts = {'"Rex" is a dog': "10", "A cat": "9"}
    for text, label in texts.items():
        (tmp_path / "texts" / label).mkdir(parents=True)
        (tmp_path / "texts" / label / "a.txt").write_text(text)
    lines = "".join(f"{text}\t{label}\n" for text, label in texts.items())
    for data in (
        tb.classifier.read(tmp_path / "texts", tokenizer),
        tb.classifier.read([{"tweet": a, "label": int(b)} for a, b in texts.items()], tokenizer),
        read(tmp_path, tokenizer, f"sentence\tlabel\n{lines}", "a.tsv"),
    ):
        assert list(data) == [{**tokenizer(a), "labels": int(b) - 9} for a, b in texts.items()]


def test_every_bad_line_is_named_by_its_number(tmp_path, tokenizer):
    lines = 'text,label\nA,spam\nB,\n,ham\nC,D,ham\nE,Spam\nF,spam\n"G,ham\n'
    with pytest.raises(tb.TunebookError, match=r"a\.csv: has 5 faults") as refused:
        read(tmp_path, tokenizer, lines)
    causes = {3: 'has no "label"', 4: 'has no "text"', 5: "has more cells", 8: "cannot be read"}
    for number, cause in (causes | {6: 'has the label "Spam", where others have "spam"'}).items():
        assert f"line {number}: {cause}" in str(refused.value)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("A,spam\nB,ham\n", {}, 'which column has the label.* has "A", "spam"'),
        ("a,b,label\nA,B,spam\n", {}, 'Name it with text="…"'),
        ("body,label\nA,spam\n", {"text": "bdy"}, 'no column "bdy".*body'),
        ("text,label\nA,spam\nB,spam\n", {}, 'only the class "spam"'),
        ("text,label\nA,spm\n", {"classes": ["ham", "spam"]}, 'line 2: "spm" is not in `classes`'),
        ("text,label\n", {}, "has no examples"),
        ("text,label\nA,spam\nB,spam.\n", {}, 'line 3: has the label "spam."'),
        ('text,label\n"Good,pos\nBad,neg\n12",neg\nA,pos\nB,neg', {}, "line 2: .* up to line 4"),
    ],
)
def test_what_is_ambiguous_is_refused(tmp_path, tokenizer, text, options, message):
    with pytest.raises(tb.TunebookError, match=message):
        read(tmp_path, tokenizer, text, **options)


@pytest.mark.parametrize("more", ["It was {} days late", "遅れて届きました{}"])
def test_a_second_column_of_texts_is_not_left_out_in_silence(tokenizer, more):
    rows = [
        {"text": f"Order {at}", "label": at % 2, "label_text": f"is class number {at % 2}"}
        | {"date": f"2020-01-0{at} 12:00 PM", "author": f"Ann Lee{at}", "url": f"a.test/b/{at}"}
        | {"embedding": np.arange(4.0) + at}
        for at in range(1, 7)
    ]
    pairs = [row | {"reply": more.format(at)} for at, row in enumerate(rows)]
    with pytest.raises(tb.TunebookError, match='has texts in both "text" and "reply"'):
        tb.classifier.read(pairs, tokenizer)
    chosen = tb.classifier.read(pairs, tokenizer, text="text")
    assert list(chosen) == list(tb.classifier.read(rows, tokenizer))


def test_contradictions_and_long_texts_are_told(tmp_path, tokenizer):
    with pytest.warns(tb.TunebookWarning, match='line 2 has "spam"; line 4 has "ham"'):
        read(tmp_path, tokenizer, "text,label\nA,spam\nB,ham\nA,ham\n")
    with pytest.warns(tb.TunebookWarning, match=r"off 1 text\n  line 3: loses 4 of 12"):
        data = read(tmp_path, tokenizer, f"text,label\nA,spam\n{'a ' * 10},ham\n", max_length=8)
    assert len(data[1]["input_ids"]) == data.tokenizer.model_max_length == 8


def test_classes_that_would_be_numbered_wrongly_are_refused(tmp_path, tokenizer, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def train(names, model=None, **more):
        rows = [{"text": f"Text {at}", "label": name} for at, name in enumerate(names)]
        data = tb.classifier.read(rows, tokenizer)
        model = model or tb.classifier.model(BERT, data, n_layers=1)
        how = {"targets": ["q_lin"], "steps": 1, "batch_size": 2, "progress": False}
        return tb.train(model, data, tb.classifier.loss, **how, **more), model

    run, model = train("abc")
    assert train("abc")[0].folder == run.folder
    assert train("abd")[0].folder != run.folder  # or its export would have the old name
    with pytest.raises(tb.TunebookError, match="the model's classes are a, b, c"):
        train("abd", model)
    held_out = read(tmp_path, tokenizer, "text,label\nA,b\nB,c\n")
    with pytest.raises(tb.TunebookError, match=r"classes=data\.classes"):
        train("abc", model, held_out=held_out)


@pytest.fixture
def classes(tmp_path):
    for number in range(8):
        folder = tmp_path / "classes" / ("dark", "light")[number % 2]
        path = save_photo(folder / f"{number}.png", number)
        Image.open(path).point(lambda v, number=number: v // 4 + number % 2 * 190).save(path)
    return tmp_path / "classes"


def test_bad_pictures_and_layouts_are_named(classes, tmp_path):
    (classes / "dark/.DS_Store").write_text("")
    (classes / "dark/cut.png").write_bytes((classes / "dark/0.png").read_bytes()[:200])
    save_photo(classes / "stray.jpg", 9)
    with pytest.raises(tb.TunebookError, match="has 2 faults") as refused:
        tb.classifier.read(classes, DINO)
    assert re.search(
        "stray.jpg: is in no class.*\n  dark/cut.png: is cut short", str(refused.value)
    )
    with pytest.raises(tb.TunebookError, match="since the model takes texts"):
        tb.classifier.read(classes, BERT)
    (tmp_path / "all").mkdir()
    classes.rename(tmp_path / "all/train")
    with pytest.raises(tb.TunebookError, match="has train, which are not classes"):
        tb.classifier.read(tmp_path / "all", DINO)


def test_a_folder_of_pictures_trains_and_ships_to_a_pipeline(classes, tmp_path, handle):
    whole = tb.classifier.read(classes, DINO)
    (classes / "a.csv").write_text("file_name,label\ndark\\0.png,dark\nlight/1.png,light\n")
    listed = tb.classifier.read(classes / "a.csv", DINO)
    assert np.array_equal(listed[1]["pixel_values"], whole[4]["pixel_values"])
    data, held_out = whole.split(0.25)
    model = tb.classifier.model(
        DINO, data, num_hidden_layers=1, out_features=["stage1"], out_indices=[1]
    )
    how = {"targets": "all-linear", "steps": 3, "batch_size": 6, "checkpoint_every": 3}
    how |= {"maximize": "accuracy"}
    run = tb.train(model, data, tb.classifier.loss, held_out=held_out, out=tmp_path / "run", **how)
    label, file, picture = run.batch(1).shown[0]
    assert file.startswith(label.replace("label", "file"))
    assert picture.shape == (30, 40, 3)
    assert re.search(r"label: dark · file: dark/\d\.png", words(tb.views.plot_ranking(run)))
    assert "held_out_accuracy: 1" in words(tb.views.plot_loss(run))
    picker = handle(tb.explore.checkpoints(run))
    assert "is step 3, with held_out_accuracy 1." in picker.text(".tb-note")
    pipeline = transformers.pipeline("image-classification", run.export(tmp_path / "out", "merged"))
    for example in held_out:
        found = pipeline(str(classes / example.shown["file"]))[0]
        shares = model.eval()(torch.tensor(example["pixel_values"])[None]).logits.softmax(1)
        assert found == {"label": example.label, "score": pytest.approx(shares.max().item(), 1e-4)}


def test_a_dataset_of_hugging_faces_keeps_the_names_of_its_classes(tokenizer):
    import datasets

    rows = datasets.Dataset.from_dict({"text": ["A", "B"], "label": [1, 0]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["pos", "neg"]))
    assert [example.label for example in tb.classifier.read(rows, tokenizer)] == ["neg", "pos"]


def test_a_trained_head_is_kept_by_the_names_of_its_classes(tmp_path, tokenizer):
    shape = {"n_layers": 1, "dim": 16, "hidden_dim": 16, "n_heads": 2, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(**shape, id2label={0: "POS", 1: "NEG"})
    trained = transformers.DistilBertForSequenceClassification(config)
    trained.save_pretrained(tmp_path)

    def head(*labels):
        data = tb.classifier.read([{"text": each, "label": each} for each in labels], tokenizer)
        return tb.classifier.model(tmp_path, data).classifier.weight

    with pytest.raises(tb.TunebookError, match="has no tokenizer's files"):
        tb.classifier.read([], tmp_path)
    assert torch.equal(head("neg", "pos"), trained.classifier.weight.flip(0))
    assert head("cat", "dog").std() < 0.1 * trained.classifier.weight.std()


def test_an_exported_decoder_gives_the_same_in_a_batch(tmp_path, published_tokenizer):
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, initializer_range=0.5)
    transformers.GPT2Model(config).save_pretrained(tmp_path / "base")
    own = copy.deepcopy(published_tokenizer)
    own.pad_token, own.padding_side = None, "left"
    texts = ["Hi", "A much longer text than that"]
    data = tb.classifier.read([{"text": text, "label": text} for text in texts], own)
    model = tb.classifier.model(tmp_path / "base", data)
    run = tb.train(model, data, tb.classifier.loss, out=tmp_path / "run", steps=1)
    pipeline = transformers.pipeline("text-classification", run.export(tmp_path / "out", "merged"))
    together, alone = ([e["score"] for e in pipeline(texts, batch_size=size)] for size in (2, 1))
    assert together == pytest.approx(alone, abs=1e-5)
    assert (own.pad_token, own.padding_side) == (None, "left")


def test_a_body_that_would_be_random_is_refused(tokenizer):
    data = tb.classifier.read([{"text": each, "label": each} for each in "ab"], tokenizer)
    with pytest.raises(tb.TunebookError, match=r"no fitting weights for distilbert\.transformer"):
        tb.classifier.model(BERT, data, n_layers=1, hidden_dim=8)
