"""Peak memory of a run on a mid-sized FLUX with random weights, as ratios. Linux only."""

import multiprocessing
import os
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

import tunebook as tb

SHAPE = {
    **{"num_layers": 6, "num_single_layers": 12, "num_attention_heads": 8},
    **{"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)},
}
CASES = {
    "torch": {},
    "torch, no checkpointing": {"gradient_checkpointing": False},
    "torch, 8 bits": {"quantize": 8},
    "torch, 4 bits": {"quantize": 4},
    "torch, 4 bits, 500 pictures": {"quantize": 4, "data": "500"},
    "mlx": {"backend": "mlx"},
    "mlx, no checkpointing": {"backend": "mlx", "gradient_checkpointing": False},
    "mlx, 8 bits": {"backend": "mlx", "quantize": 8},
    "mlx, 4 bits": {"backend": "mlx", "quantize": 4},
}


def prepare():
    from diffusers import FluxTransformer2DModel

    part = tb.sample_model("flux-dev").rename("large") / "transformer"
    config = FluxTransformer2DModel.load_config(part)
    FluxTransformer2DModel.from_config(config | SHAPE).save_pretrained(part)
    for count in (5, 500):
        Path(str(count)).mkdir()
        for index in range(count):
            pixels = np.random.default_rng(index).integers(0, 256, (128, 128, 3), np.uint8)
            Image.fromarray(pixels).save(f"{count}/{index}.png")
            Path(f"{count}/{index}.txt").write_text(f"picture {index}")


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(name):
    """What a run adds to a process that has already trained a tiny model, and the plan's figure."""
    values = {"data": "5", "steps": 3, "resolution": 128, "backend": "torch", "device": "cpu"}
    values |= {"preview_every": 0, "evaluate_every": 0, **CASES[name]}
    tiny = {"model": tb.sample_model("flux-dev"), "data": "5", "out": f"warm {name}"}
    tb.fit(tb.Config(**values | tiny), progress=False)
    config = tb.Config(**values, model="large", out=name)
    before = resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    tb.fit(config, progress=False)
    return resident("VmHWM") - before, max(tb.plan(config).memory.values())


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ |= {"TUNEBOOK_CACHE": f"{folder}/cache", "TQDM_DISABLE": "1"}
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            pool.apply(prepare)
            weights = sum(file.stat().st_size for file in Path("large/transformer").iterdir())
            print(f"Weights: {weights / 1e9:.2f} GB\n| case | peak ÷ weights | peak ÷ plan |")
            for name in CASES:
                peak, planned = pool.apply(measure, [name])
                print(f"| {name} | {peak / weights:.2f} | {peak / planned:.2f} |", flush=True)


if __name__ == "__main__":
    main()
