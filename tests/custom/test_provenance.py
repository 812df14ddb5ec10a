"""A run knows what made it, and keeps no secret."""

import importlib
import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import tunebook as tb
from tests.custom.models import DATA, torch_model
from tests.custom.test_finding import CELL, folder, run_cell  # noqa: F401
from tests.helpers import python, words
from tunebook.cli import main
from tunebook.redaction import redact, redact_source, redact_value


def test_a_run_has_the_source_and_the_values_that_its_code_reads():
    run = run_cell(CELL)["run"]
    code = run.code
    for name in ("Net", "loss", "target", "collate", "evaluate", "shrink"):
        assert len(code[name]) > 20
        assert code[name] in CELL
    assert "def __init__" in code["Net"]
    assert "(drop): Dropout(p=0.1" in code["model"]
    values = [code[name] for name in ("settings.scale", "WEIGHT", "criterion.beta", "by")]
    assert values == [
        *("settings.scale = 1.0", "WEIGHT = [1.0, 1.0, 1.0]", "criterion.beta = 1.0", "by = 0.5")
    ]
    assert not any("unused" in name or "examples" in name for name in code)
    libraries = run.provenance.libraries
    assert (libraries["torch"], libraries["numpy"]) == (torch.__version__, np.__version__)
    assert (run.params, run.provenance.commit) == ({"augment": "weak"}, None)


def test_the_commit_is_recorded_with_whether_it_was_edited(folder):  # noqa: F811
    def git(*arguments):
        who = ["-c", "user.name=t", "-c", "user.email=t@example.invalid"]
        return subprocess.check_output(["git", *who, *arguments], text=True).strip()

    git("init", "-q")
    git("add", "factor.txt")
    git("commit", "-qm", "First")
    first = run_cell(CELL)["run"].provenance
    assert (first.commit, first.has_uncommitted_changes) == (git("rev-parse", "HEAD"), False)
    (folder / "factor.txt").write_text("2")
    assert run_cell(CELL)["run"].provenance.has_uncommitted_changes


def test_diff_shows_the_changed_line_and_only_an_asked_report_has_source(capsys):
    first = run_cell(CELL)["run"]
    second = run_cell(CELL.replace("x.sum(1)", "x.mean(1)").replace("Net()", "Net(4)"))["run"]
    assert main(["diff", str(first.folder), str(second.folder)]) == 0
    assert (
        "\n-    return x.sum(1) ** power\n+    return x.mean(1) ** power\n"
        in capsys.readouterr().out
    )
    drawn = words(tb.views.plot_runs([first, second]))
    assert "+    return x.mean(1) ** power" in drawn
    main(["diff", str(first.folder), str(second.folder), "--json"])
    assert "@@ target" in json.loads(capsys.readouterr().out)["code"]

    lora = run_cell(CELL.replace("steps=6", "steps=6, targets=['inner']"))["run"]
    shared = [lora.report("page.html"), *lora.export("adapter").iterdir()]
    assert not any(b"x.sum(1)" in path.read_bytes() for path in shared)
    assert "x.sum(1)" in lora.report("page.html", code=True).read_text()


def test_a_run_that_went_on_with_other_code_has_both():
    fixed = CELL.replace("steps=6", "steps=6, out='run'")
    run_cell(fixed)
    code = run_cell(fixed.replace("x.sum(1)", "x.mean(1)").replace("steps=6", "steps=9"))[
        "run"
    ].code
    assert ("mean" in code["target"], "sum" in code["target, until step 6"]) == (True, True)


def test_a_file_that_was_edited_after_its_import_is_not_taken_for_the_source(folder, monkeypatch):  # noqa: F811
    text = "def loss(model, batch):\n    return model(batch[0]).sum(1) * 2\n"
    (folder / "my_losses.py").write_text(text)
    monkeypatch.syspath_prepend(folder)
    loss = importlib.import_module("my_losses").loss
    del sys.modules["my_losses"]
    (folder / "my_losses.py").write_text(text.replace("* 2", "+ 2 "))
    stored = tb.train(torch_model(), DATA, loss, steps=1).code["loss"]
    assert "edited after" in stored
    assert "+ 2" not in stored


# None of these is real. They are put together here so that no scanner takes them for a leak.
SECRETS = {
    "hub": "hf_" + "aBcDeFgHiJkLmNoPqRsTuVwXyZabcdefgh",
    "openai": "sk-" + "proj-abcdefghijklmnopqrstuvwx",
    "aws": "AKIA" + "ABCDEFGHIJKLMNOP",
    "hex": "0a1b2c3d4e5f60718293" + "a4b5c6d7e8f901234567",
    "password": "correct horse",
    "url": "battery-staple",
    "environment": "only-in-the-environment",
    "home": "/home/somebody/private",
}
LEAKY = """
import os, tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model

A, B, login = {hub!r}, [{openai!r}], {{"user": "me", "password": {password!r}}}
ADDRESS, C, D = "https://me:{url}@example.invalid/x", os.environ["MY_TOKEN"], os.environ["PLACE"]
EVERYTHING = dict(os.environ)

def loss(model, batch, db_password={password!r}):
    key = {aws!r}  # or {hex}
    api_key = {url!r}
    A, B, dict(**login), ADDRESS, C, D, EVERYTHING, os.environ
    return torch_loss(model, batch)

run = tb.train(
    torch_model(), DATA, loss, steps=2, notes="with {hub}",
    params={{"secret": {password!r}, "k": A}},
)
"""


def test_no_secret_reaches_any_file_of_the_run(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRETS["environment"])
    monkeypatch.setenv("PLACE", SECRETS["home"])
    monkeypatch.setenv("SHORT", "q7z")
    run = run_cell(LEAKY.format(**SECRETS))["run"]
    stored = b"".join(path.read_bytes() for path in run.folder.rglob("*") if path.is_file())
    assert zipfile.ZipFile(run.checkpoints()[2]).infolist()[0].compress_type == zipfile.ZIP_STORED
    assert [kind for kind, secret in SECRETS.items() if secret.encode() in stored] == []
    assert b'"q7z"' not in stored
    assert "return torch_loss(model, batch)" in run.code["loss"]
    assert run_cell(LEAKY.format(**SECRETS))["run"].folder == run.folder


@pytest.mark.parametrize(
    "text",
    [
        "Wav2Vec2ForSequenceClassification.from_pretrained('facebook/wav2vec2-base-960h')",
        "name = 'distilbert/distilbert-base-uncased-finetuned-sst-2-english'",
        "tokenizer.pad_token = '[PAD]'; max_tokens = '12'; tokenizer_name = 'gpt2'",
        "path = '/data/imagenet2012/train/n01440764/images'; kinds = ['token', 'word']",
        "batch['token_type_ids'], batch['input_ids']",
    ],
)
def test_ordinary_code_is_stored_as_it_is(text):
    assert redact_source(text) == text


@pytest.mark.parametrize(
    "text",
    [
        'password: str | None = "%s"',
        'PGPASSWORD = """%s"""',
        'DB_PASS = (\n    "%s"\n)',
        'secret = os.getenv("SECRET") or "%s"',
        'settings.get("password", "%s")',
        'get(address, auth=("me", "%s"))',
        '"https://example.invalid/a?api_key=%s&b=1"',
        '"https://%s@example.invalid"',
        '"--hub_token %s"',
        "# password: %s",
    ],
)
def test_a_secret_is_known_by_its_name(text):
    assert "made-up7x" not in redact_source(text % "made-up7x") + redact(text % "made-up7x")


def test_a_password_in_capitals_is_hidden_and_a_variables_name_is_not():
    code = 'password = os.getenv("DB_PASSWORD") or "HUNTER"'
    assert redact_source(code) == 'password = os.getenv("DB_PASSWORD") or "<hidden>"'


def test_a_setting_is_not_taken_for_a_secret(monkeypatch):
    monkeypatch.setenv("PWD", "/home/somebody/project")
    settings = {"token_pooling": "mean", "text_key": "sentence", "eos_token": "<|endoftext|>"}
    settings |= {"table": "/home/somebody/project/a.csv", "start": "gpt2/bs32lr3e4wd0ep10/best"}
    assert redact_value("", settings) == settings
    assert redact_value("", {"a": {"password": 55667788}}) == {"a": {"password": "<hidden>"}}


def test_a_failure_does_not_store_the_secret_in_its_line():
    failing = CELL.replace("factor = float(", f"factor = {SECRETS['hub']!r} / float(")
    with pytest.raises(tb.TunebookError, match="TypeError"):
        run_cell(failing)
    assert "factor = '<hidden" in tb.Run("runs/Net").status.message


def test_a_timed_cell_and_a_module_that_ipython_reloads_have_their_text(folder):  # noqa: F811
    helper = "import torch\n\ndef twice(x):\n    return torch.mul(x, 2)\n"
    cell = CELL.replace("x.sum(1) ** power", "twice(x.sum(1))")
    script = f"""
import os, pathlib, IPython
shell, file = IPython.InteractiveShell(), pathlib.Path("my_helper.py")
file.write_text({helper!r})
shell.run_cell("%load_ext autoreload\\n%autoreload 2\\nfrom my_helper import twice")
def run(magic=""):
    shell.run_cell(magic + {cell!r}).raise_error()
    return shell.user_ns["run"]
first, timed = run(), run("%%time")
file.write_text({helper.replace("x, 2", "x, 30")!r})
os.utime(file, (4e9, 4e9))
edited = run()
print(first.folder == timed.folder, edited.folder.name, edited.code["twice"].split()[-1])
"""
    said = python(script, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")})
    assert said.splitlines()[-1] == "True Net-2 30)"
