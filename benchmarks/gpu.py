"""Step time, memory and exact resume on a CUDA GPU, at published sizes with random weights, beside
diffusers and peft both plain and compiled. The most valuable figures come first, and it stops when
its minutes are up. With no GPU it takes the small stand-ins, which shows only that it runs.

The text encoders are the stand-ins', so only the layers that take text are narrower than the real
ones. Each model needs its size in free disk, up to 41 GB.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import torch
from props import HEADS, VAE, enlarge
from racing import row

import tunebook as tb

ON_GPU = torch.cuda.is_available()
STEPS, WARM = 8, 2  # the first steps of a process are not timed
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
OURS = {
    "default": {},
    "compile": {"compile": True},
    "every block checkpointed": {"gradient_checkpointing": True},
    "not deterministic": {"deterministic": False},
    "in 12 GB": {"memory_budget": 12 * 10**9},
    "in 12 GB, quantised": {"memory_budget": 12 * 10**9, "allow_quantize": True},
    "float16": {"precision": "float16"},
}
# The peer's take the inputs of "default", and `resume` its run. The plain one checkpoints every
# block, as diffusers' guides to these models do.
PEERS = {"peft": (True, False), "peft, no checkpointing": (False, False)}
PEERS |= {"peft, compiled, no checkpointing": (False, True)}
FIRST = ("default", "peft", "compile", "peft, compiled, no checkpointing", "resume")
CASES = dict.fromkeys(MODELS, FIRST)
CASES["flux-dev"] = tuple(dict.fromkeys([*FIRST, "in 12 GB", *PEERS, *OURS]))


def peak():
    return torch.cuda.max_memory_allocated() if ON_GPU else 0


def denoiser_class(model, part):
    import diffusers

    return getattr(diffusers, diffusers.UNet2DModel.load_config(Path(model, part))["_class_name"])


def ours(name, model, case):
    """Seconds a step, peak bytes, and a remark."""
    parts, values = MODELS[name]
    if not ON_GPU:
        values = values | ({"buckets": [9, 64, 64]} if "buckets" in values else {"resolution": 64})
    looks = {"preview_every": 0, "evaluate_every": 0, "checkpoint_every": 0, "backend": "torch"}
    values = {"data": "corgi", "prompt": "a subject", **looks, **values, **OURS[case]}
    if ON_GPU and (
        budget := values.get("memory_budget")
    ):  # torch then refuses more, as a card would
        torch.cuda.set_per_process_memory_fraction(budget / torch.cuda.mem_get_info()[1])
    values["data"] = tb.sample_data(values["data"])
    config = tb.Config(model=model, out=f"{name} {case}", steps=STEPS, **values)
    planned, calls = tb.plan(config).memory["training"], []

    forward = (kind := denoiser_class(model, next(iter(parts)))).forward

    def keeping_inputs(self, *arguments, **options):
        calls[:] = [(arguments, options)]
        return forward(self, *arguments, **options)

    kind.forward = keeping_inputs
    run = tb.fit(config, progress=False)
    if case == "default":
        torch.save([calls[0], run.config.rank, list(run.config.targets)], f"{name}.pt")
    seconds = statistics.median(run.metrics()["seconds"][WARM:])
    return seconds, peak(), f"{planned / 1e9:.1f} GB planned"


def resume(name):
    """Whether half the steps, a new start and the other half give the default run's bytes."""
    straight = tb.Run(f"{name} default")
    half = straight.branch(0, out=f"{name} resumed", steps=STEPS // 2, progress=False)
    resumed = tb.resume(half, steps=STEPS, progress=False)
    is_exact = resumed.adapter().to_bytes() == straight.adapter().to_bytes()
    return 0, peak(), "exact" if is_exact else "DIFFERS"


def peer(name, model, case):
    """diffusers and peft on the inputs of one of our steps, with torch's default kernels and no
    data, log or saving."""
    from diffusers.training_utils import cast_training_params
    from peft import LoraConfig

    (arguments, options), rank, targets = torch.load(f"{name}.pt")
    (is_checkpointed, is_compiled), part = PEERS[case], next(iter(MODELS[name][0]))
    device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
    denoiser = denoiser_class(model, part).from_pretrained(
        model, subfolder=part, dtype=dtype, device_map=device
    )
    denoiser.requires_grad_(False).add_adapter(LoraConfig(r=rank, target_modules=targets))
    cast_training_params(denoiser)
    if is_checkpointed:
        denoiser.enable_gradient_checkpointing()
    if is_compiled:
        denoiser.compile_repeated_blocks()
    weights = [weight for weight in denoiser.parameters() if weight.requires_grad]
    optimizer, seconds = torch.optim.AdamW(weights, 1e-4), []
    for _ in range(STEPS):
        began = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=ON_GPU):
            loss = denoiser(*arguments, **options).sample.float().square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds[WARM:]), peak(), ""


def measure(name, model, case):
    if case == "resume":
        return resume(name)
    return (ours if case in OURS else peer)(name, model, case)


def by(deadline, function, *arguments):
    """Its result from a new process, which is ended at the deadline."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(function, arguments).get(max(deadline - time.monotonic(), 0))


def table(name, deadline):
    model, first = by(deadline, enlarge, name, MODELS[name][0] if ON_GPU else {}), 0
    for case in CASES[name]:
        try:
            seconds, most, remark = by(deadline, measure, name, model, case)
        except (RuntimeError, OSError, tb.TunebookError) as error:  # such as running out of memory
            row(name, case, "", "", "", f"FAILED: {error!s:.200}")
            continue
        first = seconds if case == "default" else first
        times = [f"{seconds:.3f}", f"{seconds / first:.2f}"] if seconds and first else ["", ""]
        row(name, case, *times, f"{most / 1e9:.1f}", remark)
    shutil.rmtree(model)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--minutes", type=float, default=60)
    given = parser.parse_args()
    deadline = time.monotonic() + 60 * given.minutes
    print(f"{torch.cuda.get_device_name() if ON_GPU else 'No GPU'}, torch {torch.__version__}")
    row("model", "case", "seconds a step", "÷ the default's", "peak GB", "")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        os.environ |= {"TUNEBOOK_CACHE": f"{folder}/cache", "TQDM_DISABLE": "1"}
        os.environ["PYTHONWARNINGS"] = "ignore"
        for name in given.models:
            try:
                table(name, deadline)
            except multiprocessing.TimeoutError:
                print(f"The time ran out within {name}; --minutes gives more.")
                return


if __name__ == "__main__":
    main()
