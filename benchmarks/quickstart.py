"""What the defaults achieve on folders of photos, and their time beside a bare training loop."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from diffusers import UNet2DModel
from peft import LoraConfig, get_peft_model

import tunebook as tb

MODEL = "google/ddpm-cifar10-32"


def bare_step_seconds(config: tb.Config, steps: int = 12) -> float:
    """One step of diffusers and peft at the same settings, with no data, evaluation or saving."""
    lora = LoraConfig(r=config.rank, lora_alpha=config.alpha, target_modules=list(config.targets))
    unet = get_peft_model(UNet2DModel.from_pretrained(MODEL, use_safetensors=True), lora)
    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, config.learning_rate)
    noised, noise = torch.randn(2, config.batch_size, 3, config.resolution, config.resolution)
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        prediction = unet(noised, torch.randint(1000, [config.batch_size])).sample
        torch.nn.functional.mse_loss(prediction, noise).backward()
        torch.nn.utils.clip_grad_norm_(weights, config.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    return sorted(seconds)[steps // 2]


def measure(folder: Path) -> str:
    with tempfile.TemporaryDirectory() as out:
        began = time.perf_counter()
        run = tb.fit(tb.Config(model=MODEL, data=folder, out=out, device="cpu"), progress=False)
        seconds = time.perf_counter() - began
        first, *_, last = run.fixed_loss().values()
        bare = run.config.steps * bare_step_seconds(run.config)
    loss = f"{first:.4f} | {last:.4f} | {1 - last / first:.0%}"
    pictures = len(tb.check(folder).items)
    return f"| {folder.name} | {pictures} | {loss} | {seconds:.0f} s | {seconds / bare:.2f} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    folders = parser.parse_args().folders
    print("| folder | pictures | loss at step 0 | at the end | cut | time | ÷ bare loop |")
    print("|---|---|---|---|---|---|---|")
    for folder in folders:
        print(measure(folder), flush=True)
