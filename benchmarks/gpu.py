"""Step time, memory and exact resume on a CUDA GPU, at published sizes with random weights.

The text encoders are the stand-ins', so only the layers that take text are narrower than the real
ones. Each model needs its size in free disk, up to 41 GB.
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from props import HEADS, VAE, enlarge
from racing import afresh

import tunebook as tb

STEPS = 8
FLUX = {"in_channels": 64, "num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24}
FLUX |= HEADS
SDXL = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    **{"attention_head_dim": [5, 10, 20], "transformer_layers_per_block": [1, 2, 10]},
    **{"layers_per_block": 2, "norm_num_groups": 32},
}
LTX = {"in_channels": 128, "out_channels": 128, "num_layers": 28, "num_attention_heads": 32}
LTX |= {"attention_head_dim": 64, "cross_attention_dim": 2048}
LTX_VAE = {"latent_channels": 128}
for side in ("", "decoder_"):
    LTX_VAE[f"{side}block_out_channels"] = (128, 256, 512, 512)
    LTX_VAE[f"{side}layers_per_block"] = (4, 3, 3, 3, 4)
WAN = {"num_layers": 30, "num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960}
WAN_VAE = {"base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
QWEN = {"num_layers": 60, "num_attention_heads": 24} | HEADS
CLIPS = {"data": "bunny", "examples": {"stretch.mp4": "a rabbit"}, "windows": 1}
# By stand-in: what makes its denoiser and its VAE full size, and the run's settings.
MODELS = {
    "sdxl": ({"unet": SDXL, "vae": VAE}, {"resolution": 1024}),
    "flux-dev": ({"transformer": FLUX, "vae": VAE | {"latent_channels": 16}}, {"resolution": 1024}),
    "qwen-image": ({"transformer": QWEN, "vae": WAN_VAE}, {"resolution": 1024}),
    "ltx-video": ({"transformer": LTX, "vae": LTX_VAE}, {"buckets": [49, 512, 768], **CLIPS}),
    "wan": ({"transformer": WAN, "vae": WAN_VAE}, {"buckets": [49, 480, 832], **CLIPS}),
}
CASES = {
    "default": {"preview_every": STEPS},
    "not deterministic": {"deterministic": False},
    "float16": {"precision": "float16"},
    "4 bits": {"quantize": 4},
    "on a small card": {"preview_every": STEPS},
    "on a small card, quantised": {"preview_every": STEPS, "allow_quantize": True},
}
SMALL_CARDS = {"flux-dev": 12 * 10**9, "qwen-image": 24 * 10**9}


def bare_step(config, part, call):
    """Seconds and peak bytes of plain diffusers and peft on the arguments of one of our calls,
    with torch's default kernels and no data, log or saving."""
    import diffusers.training_utils
    from peft import LoraConfig

    kind = diffusers.UNet2DModel.load_config(Path(config.model, part))["_class_name"]
    model = getattr(diffusers, kind).from_pretrained(
        config.model, subfolder=part, dtype=torch.bfloat16, device_map="cuda"
    )
    model.requires_grad_(False).enable_gradient_checkpointing()
    model.add_adapter(LoraConfig(r=config.rank, target_modules=list(config.targets)))
    diffusers.training_utils.cast_training_params(model)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer, seconds = torch.optim.AdamW(weights, config.learning_rate), []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(STEPS):
        began = time.perf_counter()
        with torch.autocast("cuda", torch.bfloat16):
            model(*call[0], **call[1]).sample.float().square().mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), torch.cuda.max_memory_allocated()


def measure(name, model, case):
    """One row of the table, and the bare loop's time and memory after the default case."""
    import diffusers

    parts, values = MODELS[name]
    looks = {"preview_every": 0, "preview_count": 1, "preview_steps": 2, "evaluate_every": 0}
    values = {"data": "corgi", "prompt": "a subject", **looks, **values, **CASES[case]}
    if "small card" in case:  # torch then refuses to take more, as such a card would
        values["memory_budget"] = SMALL_CARDS[name]
        whole = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(SMALL_CARDS[name] / whole, 1.0))
    values["data"] = tb.sample_data(values["data"])
    config = tb.Config(model=model, out=f"{name} {case}", steps=STEPS, checkpoint_every=6, **values)
    denoiser = next(iter(parts))
    kind = getattr(diffusers, diffusers.UNet2DModel.load_config(model / denoiser)["_class_name"])
    calls, forward = [], kind.forward

    def spy(self, *arguments, **options):
        if torch.is_grad_enabled():
            calls[:] = [(arguments, options)]
        return forward(self, *arguments, **options)

    kind.forward = spy
    run = tb.fit(config, progress=False)
    kind.forward, peak = forward, torch.cuda.max_memory_allocated()
    again = tb.resume(run.checkpoints()[6], out=f"{run.folder} again", progress=False)
    is_exact = again.adapter().to_bytes() == run.adapter().to_bytes()
    if config.preview_every:
        is_exact &= np.array_equal(again.samples(), run.samples())
    step = statistics.median(run.metrics()["seconds"])
    bare = bare_step(run.config, denoiser, calls[0]) if case == "default" else None
    return step, peak, max(tb.plan(config).memory.values()), is_exact, bare


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print("| model | case | step | ÷ bare loop | peak | ÷ bare loop | ÷ plan | resume |")
    for name in parser.parse_args().models:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            os.environ |= {"TUNEBOOK_CACHE": f"{folder}/cache", "TQDM_DISABLE": "1"}
            os.environ["PYTHONWARNINGS"] = "ignore"
            model = afresh(enlarge, name, MODELS[name][0])
            for case in (each for each in CASES if name in SMALL_CARDS or "card" not in each):
                step, peak, planned, is_exact, own = afresh(measure, name, model, case)
                if own:
                    bare_seconds, bare_peak = own
                speed = f"{step:.2f} s | {step / bare_seconds:.2f}"
                room = f"{peak / 1e9:.1f} GB | {peak / bare_peak:.2f} | {peak / planned:.2f}"
                resume = "exact" if is_exact else "DIFFERS"
                print(f"| {name} | {case} | {speed} | {room} | {resume} |", flush=True)
            os.chdir("/")


if __name__ == "__main__":
    main()
