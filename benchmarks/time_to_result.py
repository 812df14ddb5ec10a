"""A shorter run with every other default, beside 150 steps of plain diffusers and peft. Each
is a whole command, and ours includes its monitoring. Stock peft scores both afterwards."""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from racing import CORGI, DDPM, ROOT, main, row, spread

import tunebook as tb

SUBJECTS = CORGI, ROOT / "tests/fixtures/berry_bowl", ROOT / "tests/fixtures/grown_corgi"
DRAWS = 100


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


def timed(*command):
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    began = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True, env=environment)
    return time.perf_counter() - began


def plain(seed):
    script = ROOT / "benchmarks/plain_loop.py"
    return timed(script, "photos", "plain", str(seed)), *score("plain")


def ours(steps, seed):
    config = {"model": DDPM, "data": "photos", "out": "run", "steps": steps, "seed": seed}
    Path("config.json").write_text(json.dumps(config | {"device": "cpu"}))
    return timed("-m", "tunebook", "train", "config.json"), *score(tb.Run("run").export("ours"))


def race(steps, first_seed):
    """Each subject has a seed of its own, and its last photo held out."""
    snapshot_download(DDPM, allow_patterns=["*.json", "*.safetensors"])
    row("subject", "seed", "seconds", "fixed-noise loss", "held-out loss")
    ratios, own = [], partial(ours, steps)
    for seed, subject in enumerate(SUBJECTS, first_seed):
        *trained, last = sorted(subject.glob("*.jpg"))
        for name, files in {"photos": trained, "held out": [last]}.items():
            (folder := Path(subject.name, name)).mkdir(parents=True)
            for file in files:
                shutil.copy(file, folder)
        with chdir(subject.name):
            results = {way: way(seed) for way in (plain, own)[:: (-1) ** seed]}
        pairs = zip(results[own], results[plain], strict=True)
        row(subject.name, seed, *(f"{mine:.3g} against {theirs:.3g}" for mine, theirs in pairs))
        ratios.append(np.divide(results[own], results[plain]))
    seconds, *losses = np.transpose(ratios)
    row("ratio", "", f"{spread(1 / seconds)} times sooner", *map(spread, losses))


def steps_90():
    race(90, first_seed=0)


def steps_75():
    race(75, first_seed=3)


if __name__ == "__main__":
    main(steps_90, steps_75)
