"""Shorter runs with Muon and with a tuned AdamW, beside 150 steps of plain diffusers and peft. Each
is a whole command, and ours include their monitoring. Stock peft scores them afterwards."""

import json
import shutil
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from racing import CORGI, DDPM, ROOT, main, row, spread, timed

import tunebook as tb

SUBJECTS = CORGI, ROOT / "tests/fixtures/berry_bowl", ROOT / "tests/fixtures/grown_corgi"
DRAWS = 100
MUON = {"optimizer": "muon", "steps": 55}
ADAMW = {"learning_rate": 8e-3, "betas": (0.8, 0.95), "schedule": "linear", "warmup_steps": 3}
RECIPES = {
    "muon": MUON,
    "muon, unmonitored": MUON | {"evaluate_every": 0, "preview_every": 0, "checkpoint_every": 0},
    "adamw": ADAMW | {"steps": 70},
}


def score(adapter):
    """The loss on fixed noise at evenly spaced timesteps, of the trained and held-out photos."""
    import torch
    from diffusers import DDPMPipeline, utils
    from peft import PeftModel
    from plain_loop import read

    utils.logging.disable_progress_bar()
    pipeline = DDPMPipeline.from_pretrained(DDPM)
    unet = PeftModel.from_pretrained(pipeline.unet, adapter).merge_and_unload()
    timesteps, losses = torch.arange(5, 1000, 1000 // DRAWS), []
    for photos in map(read, [Path("photos"), Path("held out")]):
        clean = photos[torch.arange(DRAWS) % len(photos)]
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
        noised = pipeline.scheduler.add_noise(clean, noise, timesteps)
        with torch.no_grad():
            parts = zip(noised.split(10), timesteps.split(10), strict=True)
            predicted = torch.cat([unet(*part).sample for part in parts])
        losses.append(float((predicted - noise).square().mean()))
    return losses


def plain(seed):
    seconds, _ = timed(ROOT / "benchmarks/plain_loop.py", "photos", "plain", seed)
    return seconds, *score("plain"), np.nan


def ours(name, seed):
    config = {"model": DDPM, "data": "photos", "out": name, "seed": seed, "device": "cpu"}
    Path("config.json").write_text(json.dumps(config | RECIPES[name]))
    seconds, _ = timed("-m", "tunebook", "train", "config.json")
    if not (run := tb.Run(name)).sample_steps():  # monitoring changes no weight
        return seconds, np.nan, np.nan, np.nan
    likeness = run.scores(steps=run.status.step, progress=False)[run.status.step]["likeness"]
    return seconds, *score(run.export(f"{name} adapter")), likeness


def race():
    """Each subject has a seed of its own, and its last photo held out."""
    snapshot_download(DDPM, allow_patterns=["*.json", "*.safetensors"])
    ways = {"baseline": plain} | {name: partial(ours, name) for name in RECIPES}
    results = {name: [] for name in ways}
    row("subject", "seed", "way", "seconds", "fixed-noise loss", "held-out loss", "likeness")
    for seed, subject in enumerate(SUBJECTS, 3):
        *trained, last = sorted(subject.glob("*.jpg"))
        for name, files in {"photos": trained, "held out": [last]}.items():
            (folder := Path(subject.name, name)).mkdir(parents=True)
            for file in files:
                shutil.copy(file, folder)
        with chdir(subject.name):
            for name in list(ways)[:: (-1) ** seed]:
                results[name].append(ways[name](seed))
                row(subject.name, seed, name, *(f"{each:.4g}" for each in results[name][-1]))
    row("way", "times sooner", "fixed-noise loss ÷ the baseline's", "held-out loss ÷ its")
    for name in RECIPES:
        seconds, fixed, held_out, _ = np.divide(results[name], results["baseline"]).T
        row(name, spread(1 / seconds), spread(fixed), spread(held_out))


if __name__ == "__main__":
    main(race)
