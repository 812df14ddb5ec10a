"""A run of 100 steps with every other default, beside 150 steps of plain diffusers and peft. Each
is a whole command, and neither scores itself."""

import json
import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from racing import CORGI, DDPM, ROOT, interleaved, main, row, spread

import tunebook as tb

SEEDS, DRAWS = 3, 100


def score(adapter):
    """The loss on fixed noise at evenly spaced timesteps, of the trained and held-out photos."""
    import torch
    from diffusers import DDPMPipeline
    from peft import PeftModel
    from plain_loop import read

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
    began = time.perf_counter()
    subprocess.run([sys.executable, *command], check=True, capture_output=True)
    return time.perf_counter() - began


def plain(seeds):
    seed = str(next(seeds))
    launch = "import racing, runpy; runpy.run_module('plain_loop', run_name='__main__')"
    path = f"import sys; sys.path.insert(0, {str(ROOT / 'benchmarks')!r})"
    return timed("-c", f"{path}; {launch}", "photos", f"plain {seed}", seed), *score(
        f"plain {seed}"
    )


def ours(seeds):
    out = f"run {(seed := next(seeds))}"
    config = {"model": DDPM, "data": "photos", "out": out, "steps": 100, "seed": seed}
    Path("config.json").write_text(json.dumps(config | {"device": "cpu"}))
    return timed("-m", "tunebook", "train", "config.json"), *score(
        tb.Run(out).export(f"our {seed}")
    )


def compare(folder):
    """The last photo is held out."""
    *trained, last = sorted(folder.glob("*.jpg"))
    for name, files in {"photos": trained, "held out": [last]}.items():
        Path(name).mkdir()
        for file in files:
            shutil.copy(file, name)
    contenders = {way.__name__: partial(way, iter(range(SEEDS))) for way in (plain, ours)}
    theirs, own = interleaved(contenders, SEEDS).values()
    row("", "plain", "Tunebook", "ratio")
    seconds = (f"{np.median(each[:, 0]):.0f} s" for each in (theirs, own))
    row("times sooner", *seconds, spread(theirs[:, 0] / own[:, 0]))
    for column, name in enumerate(["fixed-noise loss", "held-out loss"], 1):
        losses = (f"{np.median(each[:, column]):.4f}" for each in (theirs, own))
        row(name, *losses, spread(own[:, column] / theirs[:, column]))


def corgi():
    compare(CORGI)


def berry_bowl():
    compare(ROOT / "tests/fixtures/berry_bowl")


if __name__ == "__main__":
    main(corgi, berry_bowl)
