"""The baseline: LoRA on a folder of photos, with nothing but diffusers and peft. `--tuned` takes
all of Tunebook's best AdamW recipe, and its memory layout and fused optimizer."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMPipeline
from diffusers.optimization import get_scheduler
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageOps

MODEL = "google/ddpm-cifar10-32"
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2", "conv", "conv_shortcut"]


def read(folder):
    """(n, 3, 32, 32) in [-1, 1]."""
    photos = (ImageOps.exif_transpose(Image.open(file)) for file in sorted(folder.iterdir()))
    pixels = np.stack([ImageOps.fit(photo.convert("RGB"), (32, 32)) for photo in photos])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def main(folder, out, seed, precision, tuned):
    torch.manual_seed(seed)
    pipeline, photos = DDPMPipeline.from_pretrained(MODEL, use_safetensors=True), read(folder)
    rank, steps = (16, 70) if tuned else (8, 150)
    lora = LoraConfig(r=rank, lora_alpha=rank, target_modules=TARGETS)
    unet = get_peft_model(pipeline.unet, lora)
    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    if tuned:
        unet.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(weights, 8e-3, (0.8, 0.95), fused=True)
    else:
        optimizer = torch.optim.AdamW(weights, 2e-3)
    schedule = get_scheduler("linear" if tuned else "constant", optimizer, None, 3, steps)
    for _ in range(steps):
        clean = photos[torch.randperm(len(photos))[:4]]
        noise, levels = torch.randn_like(clean), torch.rand(len(clean))
        if tuned:
            levels = ((torch.arange(len(clean)) + levels) / len(clean)) ** 2
        timesteps = (1000 * levels).long().clamp(max=999)
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            noised = pipeline.scheduler.add_noise(clean, noise, timesteps)
            prediction = unet(noised, timesteps).sample
        torch.nn.functional.mse_loss(prediction.float(), noise).backward()
        if tuned:
            torch.nn.utils.clip_grad_norm_(weights, 0.003)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    unet.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"folder": Path, "out": Path, "seed": int, "precision": str}.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--tuned", action="store_true")
    main(**vars(parser.parse_args()))
