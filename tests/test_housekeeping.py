"""`tunebook ls`, `tunebook cache`, and the card that comes with an export."""

import json
import os
import time

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image

import tunebook as tb
from tests.custom.models import DATA, torch_loss, torch_model
from tests.helpers import snapshot
from tunebook.cli import main


def printed(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_ls_lists_each_run_even_beside_one_that_is_damaged(configure, stopped_at, tmp_path, capsys):
    done, stopped = tb.fit(configure("runs/done")), stopped_at(configure("runs/sweep/b"), 3)
    broken = tb.fit(configure("runs/broken", steps=1)).folder
    (broken / "run.json").write_text("{")
    found = {own["folder"]: own for own in json.loads(printed(capsys, "ls", tmp_path, "--json"))}
    assert {name: own["state"] for name, own in found.items()} == {
        str(done.folder): "finished",
        str(stopped.folder): "stopped",
        str(broken): "unreadable",
    }
    assert found[str(done.folder)]["bytes"] == sum(map(len, snapshot(done.folder).values()))
    (line,) = (each for each in printed(capsys, "ls", tmp_path).splitlines() if "sweep" in each)
    assert line.split()[1:4] == ["stopped", "3/6", f"{stopped.fixed_loss()[3]:.4f}"]
    assert "has no runs" in printed(capsys, "ls", tmp_path / "photos")


def test_the_cache_is_pruned_by_age_or_size_and_only_of_its_own_files(tune, cache, capsys):
    run = tb.fit(tune("flux-schnell", steps=1))
    texts = sorted(cache.glob("texts/*"))
    assert ["texts", "6"] in [line.split()[:2] for line in printed(capsys, "cache").splitlines()]
    (mine := cache / "texts/notes.txt").write_text("mine")
    os.utime(texts[0], (time.time() - 3 * 86_400,) * 2)
    assert "Deleted 0 items" in printed(capsys, "cache", "--older-than", "4")
    assert "Deleted 1 item," in printed(capsys, "cache", "--older-than", "2")
    assert [path.exists() for path in texts] == [False] + [True] * 5

    (large := cache / "models" / ("a" * 32)).mkdir(parents=True)
    (large / "weights").write_bytes(bytes(2 * 10**6))
    os.utime(large / "weights", (time.time() - 60,) * 2)
    assert "Deleted 1 item, 2" in printed(capsys, "cache", "--keep", "1MB")
    printed(capsys, "cache", "--clear")
    assert list(cache.glob("*/*")) == [mine]
    assert tb.resume(run, steps=2).status.state == "finished"


@pytest.mark.parametrize("format", ["peft", "diffusers", "comfyui"])
def test_an_export_has_a_card_and_no_path_of_this_machine(tune, photos, tmp_path, format):
    how = {"trigger": "sks `<b>`", "preview_every": 4, "preview_count": 2, "class_data": None}
    run = tb.fit(tune("flux-schnell", repeats={"0.png": 2}, **how))
    out = run.export(tmp_path / "out", format)
    for path, content in snapshot(out).items():
        assert os.fsencode(tmp_path.parent) not in content, path
    card = ModelCard.load(out / "README.md")
    assert card.data.instance_prompt == "sks `<b>`"
    for words in (os.path.basename(run.config.model), "`` sks `<b>` ``", "learning_rate: `0.01`"):
        assert words in card.text
    assert np.array_equal(Image.open(out / "samples.png"), np.hstack(run.samples(4)))
    assert tb.diff(out, run).total.cosine == pytest.approx(1)


@pytest.mark.parametrize(("optimizer", "name"), [(torch.optim.SGD, "SGD"), ("muon", "muon")])
@pytest.mark.filterwarnings("ignore:.*also changed buffers")
def test_a_card_names_the_optimizer_that_trained(tmp_path, optimizer, name):
    how = {"out": tmp_path / "run", "steps": 1, "targets": ["0"], "optimizer": optimizer}
    out = tb.train(torch_model(), DATA, torch_loss, **how).export(tmp_path / "out")
    card = (out / "README.md").read_text()
    assert f'- optimizer: `"{name}"`' in card
    assert "betas" not in card


def test_a_card_replaces_only_an_earlier_card_and_shows_only_true_samples(configure, tmp_path):
    run, out = tb.fit(configure()), tmp_path / "loras"
    run.export(out / "dog.safetensors", "kohya", step=4)
    assert "Samples at step 3" in (out / "dog.md").read_text()
    tb.save_adapter(tb.scale(run, 2), out / "dog.safetensors")
    assert "Samples" not in (out / "dog.md").read_text()
    assert not (out / "dog.png").exists()
    for name in ("README.md", "cat.png"):
        (out / name).write_text("mine")
    run.export(out), run.export(out / "cat.safetensors", "kohya")
    assert {(out / name).read_text() for name in ("README.md", "cat.png")} == {"mine"}


def test_an_edited_card_stays_and_one_without_a_checksum_is_replaced(configure, tmp_path, capsys):
    run, card = tb.fit(configure()), tmp_path / "out/README.md"
    run.export(card.parent, step=4)
    card.write_text(edited := card.read_text().replace("---", "---\nlicense: mit", 1))
    run.export(card.parent)
    assert card.read_text() == edited
    assert "README.md: is not a card as Tunebook wrote it, so it stays" in capsys.readouterr().err
    card.write_text(
        "<!-- Written by Tunebook. An export replaces this file while it has this line. -->"
    )
    run.export(card.parent, step=4)
    assert "Trained for 4 steps" in card.read_text()
