"""The DDPM with every default, beside diffusers and peft both plain and with our best AdamW recipe,
in each precision. Each is a whole command, and only ours has previews, evaluations and checkpoints.
Stock peft scores them afterwards, in float32. bfloat16 needs a CPU that has it."""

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
PRECISIONS = ("float32", "bfloat16")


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


def plain(options, precision, seed):
    out = " ".join(["plain", precision, *options])
    seconds, _ = timed(ROOT / "benchmarks/plain_loop.py", "photos", out, seed, precision, *options)
    return seconds, *score(out), np.nan


def ours(precision, seed):
    """Also the likeness of its samples, which are drawn in float32 for either precision."""
    config = {"model": DDPM, "data": "photos", "out": precision, "seed": seed, "device": "cpu"}
    Path("config.json").write_text(json.dumps(config | {"precision": precision}))
    seconds, _ = timed("-m", "tunebook", "train", "config.json")
    last = (run := tb.Run(precision)).status.step
    scores = run.scores(steps=last, seeds=range(16), precision="float32", progress=False)
    return seconds, *score(run.export(f"{precision} adapter")), scores[last]["likeness"]


def race():
    """Each subject has a seed of its own, and its last photo held out."""
    snapshot_download(DDPM, allow_patterns=["*.json", "*.safetensors"])
    makers = {"peft": partial(plain, []), "peft, tuned": partial(plain, ["--tuned"]), "ours": ours}
    results = {(name, precision): [] for precision in PRECISIONS for name in makers}
    row("subject", "way", "precision", "seconds", "fixed-noise loss", "held-out loss", "likeness")
    for seed, subject in enumerate(SUBJECTS, 3):
        *trained, last = sorted(subject.glob("*.jpg"))
        for name, files in {"photos": trained, "held out": [last]}.items():
            (folder := Path(subject.name, name)).mkdir(parents=True)
            for file in files:
                shutil.copy(file, folder)
        with chdir(subject.name):
            for name, precision in list(results)[:: (-1) ** seed]:
                results[name, precision].append(result := makers[name](precision, seed))
                row(subject.name, name, precision, *(f"{each:.4g}" for each in result))
    row("ours in", "against", "in", "times sooner", "fixed-noise loss ÷ its", "held-out loss ÷ its")
    pairs = [(each, peer, each) for each in PRECISIONS for peer in ("peft", "peft, tuned")]
    for own, *other in [*pairs, ("bfloat16", "peft", "float32"), ("bfloat16", "ours", "float32")]:
        seconds, fixed, held_out, _ = np.divide(results["ours", own], results[tuple(other)]).T
        row(own, *other, spread(1 / seconds), spread(fixed), spread(held_out))


if __name__ == "__main__":
    main(race)
