"""What a second worker costs on this machine, and the bytes that a full-size FLUX LoRA would send.

Run it within tools/offline, once the model has been downloaded.
"""

import os
import tempfile
import time

import numpy as np
import torch
from racing import CORGI, DDPM, spread

import tunebook as tb
from tunebook.backends.torch.lora import layers
from tunebook.diffusion import latent
from tunebook.diffusion.families import flux
from tunebook.runs.reader import as_run
from tunebook.training.lora import match_targets

QUIET = {"steps": 16, "evaluate_every": 0, "preview_every": 0, "checkpoint_every": 0}
QUIET |= {"optimizer": "adamw", "precision": "float32"}
ROUNDS = 3


def measure(count, **keys):
    """Of `count` runs at once: the slowest one's median seconds a step, and to its first step."""
    with tempfile.TemporaryDirectory() as scratch:
        began = time.time()
        runs = [
            tb.start(tb.Config(model=DDPM, data=CORGI, out=f"{scratch}/{n}", **QUIET, **keys))
            for n in range(count)
        ]
        for run in runs:
            run.wait(progress=False)
        clocks = [as_run(run).log.table()["time"] for run in runs]
        return max(np.median(np.diff(c)) for c in clocks), max(c[0] for c in clocks) - began


def overhead():
    os.environ["OMP_NUM_THREADS"] = "1"
    cases = {
        "two separate runs of batch 2": lambda: measure(2, batch_size=2, device="cpu"),
        "two workers, batch 4": lambda: measure(1, batch_size=4, device="cpu", workers=2),
        "the same, sharded": lambda: measure(1, batch_size=4, device="cpu", workers=2, shard=True),
    }
    rounds = np.array([[case() for case in cases.values()] for _ in range(ROUNDS)])
    ratios = rounds[..., 0] / rounds[:, :1, 0]
    for name, (step, first), ratio in zip(cases, np.median(rounds, 0), ratios.T, strict=True):
        print(f"{name}: {step:.3f} s a step, ratio {spread(ratio)}; first step after {first:.0f} s")


def traffic():
    """Calculated for rings: a sum sends its tensor twice, and a gathering once, less one's own
    share. Shards are gathered for the forward pass, and again for the backward one."""
    from diffusers import FluxTransformer2DModel

    with torch.device("meta"):
        model = FluxTransformer2DModel(guidance_embeds=True)
    shapes, rank = layers(model), latent.DEFAULTS["rank"]
    trained = sum(rank * sum(shapes[name]) for name in match_targets(list(shapes), flux.ATTENTION))
    frozen = sum(weight.numel() for weight in model.parameters())
    print(f"FLUX.1 dev: {frozen:,} frozen weights, {trained:,} trained at rank {rank}")
    for workers in (8, 64):
        others = (workers - 1) / workers
        gradients, shards = 2 * others * 4 * trained, 2 * others * 2 * frozen
        print(
            f"{workers} workers, each: {gradients / 1e6:.0f} MB of gradients a step; with shard, "
            f"{shards / 1e9:.1f} GB a pass, holding {2 * frozen / workers / 1e9:.2f} GB"
        )


if __name__ == "__main__":
    traffic()
    overhead()
