"""little-flux, and `run.scores` on it, against a plain computation with transformers."""

import itertools
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from diffusers import FluxPipeline
from huggingface_hub import snapshot_download
from PIL import Image

import tunebook as tb
from tests import shapes
from tests.helpers import FRAMEWORKS, ROOT, python
from tunebook import cli
from tunebook.diffusion import scoring

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("drawing_here")]
LITTLE = ROOT / "data/little-flux"
FOX = "a sks fox on a {} background"


def fox(out, **changes):
    quiet = {"preview_every": 0, "evaluate_every": 0, "backend": "torch", "device": "cpu"}
    values = {"model": LITTLE, "data": ROOT / "data/mascot", "out": out, **quiet}
    return tb.fit(tb.Config(**values | changes))


def downloaded(name):
    return snapshot_download(name, local_files_only=True, allow_patterns="config.json")


def test_the_stock_pipeline_draws_nine_prompts_in_ten(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tb.sample_model("little-flux")
    assert sum(file.stat().st_size for file in model.rglob("*")) < 6e6
    right = shapes.right_by_stock(model, every=2, num_inference_steps=12, max_sequence_length=32)
    assert np.mean(right) >= 0.9
    # The pipeline's own length of a prompt is 512 tokens, nearly all of them padding.
    assert np.mean(shapes.right_by_stock(model, every=10, num_inference_steps=12)) > 0.85


@torch.no_grad()
def test_the_scores_equal_a_plain_computation(tmp_path, capsys):
    with torch.enable_grad():
        run = fox(tmp_path / "run", steps=10, held_out_share=0.3)
    prompts, seeds = [FOX.format("green"), FOX.format("Black")], [4, 5, 6]
    ours = run.scores(prompts, steps=10, seeds=seeds)[10]

    pipeline = FluxPipeline.from_pretrained(LITTLE)
    pipeline.load_lora_weights(run.export(tmp_path / "adapter", "diffusers"))
    how = {"height": 64, "width": 64, "num_inference_steps": 12, "max_sequence_length": 32}
    samples = [
        pipeline(prompt, generator=torch.Generator().manual_seed(seed), **how).images[0]
        for prompt, seed in itertools.product(prompts, seeds)
    ]
    assert np.abs(np.array(samples, int) - run.sample(prompts, seeds=seeds).pixels).max() <= 1

    dino = transformers.AutoModel.from_pretrained(folder := downloaded(scoring.IMAGE_MODEL))
    reader = transformers.BitImageProcessorPil.from_pretrained(folder)

    def embed(pictures):
        tokens = dino(**reader(pictures, return_tensors="pt")).last_hidden_state[:, 0]
        return torch.nn.functional.normalize(tokens)

    trained = {path for step in range(1, 11) for path in run.batch(step).paths}
    files = sorted((ROOT / "data/mascot").glob("*.png"))
    others = embed([Image.open(each) for each in files if each.name not in trained])
    own = pipeline.image_processor.preprocess([Image.open(f) for f in files if f.name in trained])
    own = embed(pipeline.image_processor.postprocess(pipeline.vae(own).sample))
    drawn = embed(samples)
    by_seed = (drawn @ others.T).mean(1).view(2, 3).mean(0)
    apart = (1 - (own @ own.T).fill_diagonal_(-1).amax(1)).quantile(0.5)
    pairs = [1 - a @ b for same in drawn.split(3) for a, b in itertools.combinations(same, 2)]

    siglip = transformers.SiglipModel.from_pretrained(folder := downloaded(scoring.TEXT_MODEL))
    pictures = transformers.SiglipImageProcessorPil.from_pretrained(folder)
    words = transformers.SiglipTokenizer.from_pretrained(folder)(prompts, padding="max_length")
    both = siglip(torch.tensor(words.input_ids), **pictures(samples, return_tensors="pt"))
    match = (both.image_embeds * both.text_embeds.repeat_interleave(3, 0)).sum(1)
    plain = {
        "likeness": by_seed.mean(),
        "likeness_spread": by_seed.std(),
        "copying": (apart / (apart + 1 - (drawn @ own.T).amax(1))).view(2, 3).mean(1).max(),
        "prompt_match": match.mean(),
        "variety": sum(pairs) / len(pairs),
    }
    assert {name: ours[name] for name in plain} == pytest.approx(
        {name: float(value) for name, value in plain.items()}, abs=2e-3
    )

    code = f"""
import json, sys
sys.modules.update(dict.fromkeys({FRAMEWORKS}))
import tunebook as tb
run = tb.Run(sys.argv[1])
print(json.dumps(run.scores(steps=10)), "Likeness" in str(tb.explore.checkpoints(run).get_state()))
print(list(run.scores()))
"""
    copy = shutil.copytree(run.folder, tmp_path / "laptop/copy")
    assert python(code, copy) == f"{json.dumps({10: ours})} True\n[10]\n"
    capsys.readouterr()
    assert cli.main(["scores", str(copy), "--steps", "10"]) == 0
    assert f"likeness {ours['likeness']:.3f} ± " in capsys.readouterr().out


def test_likeness_rises_and_overtraining_copies_and_spoils_plain_shapes(tmp_path):
    names = {"01.png": "white", "03.png": "yellow"}
    examples = {name: FOX.format(colour) for name, colour in names.items()}
    run = fox(tmp_path, examples=examples, steps=200, checkpoint_every=10, batch_size=2, alpha=32)
    scores = run.scores(FOX.format("white"), steps=[0, 10, 200], text_model="")
    assert scores[200]["likeness"] > scores[0]["likeness"] + 0.2
    assert scores[10]["copying"] < 0.5 < scores[200]["copying"]
    with pytest.warns(tb.TunebookWarning, match="has yet to score"):
        assert "copying, which is seen at step 200" in run.recommend().reason
    before, after = run.sample(
        "a blue square on a white background", steps=[0, 200], seeds=0
    ).pixels
    assert shapes.seen(before) == ("blue", "square", "white") != shapes.seen(after)


def test_the_default_prompts_name_the_subject_and_damage_costs_only_its_own_part(tmp_path):
    run = fox(tmp_path, steps=2, checkpoint_every=1, prompt="a sks fox", preview_steps=1)
    tb.resume(run, steps=3, preview_prompts=["a red circle"], preview_every=3, checkpoint_every=0)
    run.checkpoints()[1].write_bytes(b"cut short")
    min((run.folder / "inputs").glob("*.png")).write_bytes(b"cut short")
    with pytest.warns(tb.TunebookWarning) as said:
        assert list(run.scores(seeds=[0, 1], text_model="")) == [0, 2, 3]
    ends = [str(each.message).rpartition("; ")[2] for each in said]
    assert {"the scores leave it out", "it is not scored"} <= set(ends)
    prompts = json.loads((run.folder / "grids/scores.json").read_text())["prompts"]
    assert [each.startswith("a sks fox") for each in prompts] == [True] * 3


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        ({"seeds": [1]}, "at least two seeds"),
        ({"image_model": LITTLE}, "little-flux: is no model that reads pictures"),
        ({"text_model": scoring.IMAGE_MODEL}, "reads no text; give a model such as SigLIP"),
    ],
)
def test_what_cannot_score_is_refused_before_anything_is_drawn(tmp_path, asked, cause):
    run = fox(tmp_path, steps=1)
    with pytest.raises(tb.TunebookError, match=cause):
        run.scores(**asked)
    assert not (run.folder / "grids").exists()


def test_a_checkpoint_that_is_pruned_as_the_models_load_is_scored(tmp_path, monkeypatch):
    run = fox(tmp_path, steps=2, checkpoint_every=1, keep_checkpoints=2, preview_steps=1)

    def prune_and_stand_in(*_):
        run.checkpoints()[1].unlink()
        return SimpleNamespace(scores=lambda pictures: {"likeness": [p().mean() for p in pictures]})

    monkeypatch.setattr(scoring._Judge, "of", prune_and_stand_in)
    assert list(run.scores("a fox", steps=[1, 2], seeds=[0, 1], text_model="")) == [1, 2]
