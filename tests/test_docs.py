"""The manual: its links lead somewhere, and every snippet of the guides and the README runs."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import transformers

import tunebook as tb
from tests.helpers import ROOT
from tunebook import backends
from tunebook.cli import main

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]
_BLOCK = re.compile(r"```(\w+)\n(.*?)```", re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    found = re.findall(r'\]\(([^)]+)\)|src="([^"]+)"', _BLOCK.sub("", page.read_text()))
    local = (link for link in map("".join, found) if "://" not in link)
    return [
        ((page.parent / (file or page.name)).resolve(), anchor)
        for file, _, anchor in (link.partition("#") for link in local)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert [
        (file, anchor)
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ] == []


def test_the_readme_lists_every_page_and_notebook_and_every_picture_is_shown():
    listed = {file for file, _ in links(ROOT / "README.md")}
    assert {*ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")} - listed == set()
    assert (
        set(ROOT.glob("docs/*.png")) - {file for page in PAGES for file, _ in links(page)} == set()
    )


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Does what a page's snippets say, in order, and returns their variables. `shorter` has pieces
    of them that set the length of a run or name an outside place, and what to put there."""
    monkeypatch.chdir(tmp_path)

    def run(page, shorter, only=slice(None)):
        text, names = (ROOT / page).read_text(), {}
        for piece, other in shorter.items():
            assert piece in text, piece
            text = text.replace(piece, other)
        for block in list(_BLOCK.finditer(text))[only]:
            language, code = block.groups()
            if language == "python":
                exec(code, names)
            elif language == "sh":
                for program, *arguments in map(shlex.split, code.splitlines()):
                    assert (program, main(arguments)) == ("tunebook", 0)
            elif language == "toml":
                Path(re.findall(r"`(\w+\.toml)`", text[: block.start()])[-1]).write_text(code)
            else:
                names[language] = json.loads(code)
        return names

    return run


@pytest.mark.slow
def test_the_readme_compares_two_rates(follow):
    follow(
        "README.md",
        {"model(name, data)": "model(name, data, n_layers=1)", ".split(0.2)": "[:40].split(0.2)"},
        slice(1),
    )
    result = tb.compare("runs")
    assert (len(result.runs), list(result.best)) == (2, ["learning_rate"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::tunebook.TunebookWarning")  # of words that little-flux lacks
def test_the_subject_guide_ends_with_a_file_for_comfyui(follow, tmp_path):
    shutil.copytree(ROOT / "data/mascot", "photos")
    shorter = {
        # The notebook's test has the captioning model write this, which takes it ten seconds.
        "tb.caption(photos": '(photos / "06.txt").write_text("a sks fox")\ntb.caption(photos',
        "preview_prompts=prompts": "preview_prompts=prompts, steps=2, preview_steps=2",
        '"black-forest-labs/FLUX.1-dev"': '"models/little-flux"\nsteps = 2\npreview_steps = 2',
        "s3://my-bucket": (tmp_path / "bucket").as_uri(),
        "--step 600": "--step 2",
    }
    run = follow("docs/subject.md", shorter)["run"]
    assert set(run.batch(1).paths) <= {f"0{number}.png" for number in range(1, 7)}
    assert tb.diff("fox.safetensors", run).total.cosine == pytest.approx(1)
    assert tb.diff("dog.safetensors", "runs/dog").total.cosine == pytest.approx(1)


@pytest.mark.slow
def test_the_classifier_guide_ends_with_a_pipeline(follow, capsys):
    shorter = {
        "model(name, data)": "model(name, data, n_layers=1)",
        ".split(0.2)": "[:50].split(0.2)",
    }
    names = follow("docs/classifier.md", shorter | {'"epochs": 3': '"epochs": 1'})
    assert names["result"].best is not None
    label = re.search(r"\[\{'label': '(\w+)'", capsys.readouterr().out)[1]
    assert label in names["data"].classes


@pytest.mark.slow
@pytest.mark.xdist_group("mlx")
def test_the_chat_guide_is_short_and_ships_from_torch_and_from_mlx(follow):
    assert len(_BLOCK.search((ROOT / "docs/chat.md").read_text())[2].splitlines()) < 15
    backends.load("mlx")  # which stands for LD_PRELOAD
    shorter = {
        "epochs=5": "steps=1, batch_size=1, evaluate_every=0, preview_every=0",
        ', step="best"': "",
        "import mlx_lm": "import mlx.core as mx, mlx_lm",
        "mlx_lm.load(name)": "mlx_lm.load(name)\nmodel.set_dtype(mx.float32)",
        "max_new_tokens=24": "max_new_tokens=2",
    }
    names = follow("docs/chat.md", shorter)
    assert names["answer"][0]["generated_text"][-1]["role"] == "assistant"
    assert tb.chat.read([names["json"]], names["name"]).text(0).endswith("⟦Ahoy!<|im_end|>\n⟧")
    loaded, notes = transformers.AutoModelForCausalLM.from_pretrained(
        "models/lighthouse-mlx", output_loading_info=True
    )
    assert not any(notes.values())
    assert loaded.config.rope_parameters["rope_theta"] == 100_000
