"""The baseline: LoRA on a folder of photos, with nothing but diffusers and peft."""

import argparse
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMPipeline
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageOps

MODEL = "google/ddpm-cifar10-32"
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "conv1", "conv2", "conv", "conv_shortcut"]


def read(folder):
    """(n, 3, 32, 32) in [-1, 1]."""
    photos = (ImageOps.exif_transpose(Image.open(file)) for file in sorted(folder.iterdir()))
    pixels = np.stack([ImageOps.fit(photo.convert("RGB"), (32, 32)) for photo in photos])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).contiguous() / 127.5 - 1


def main(folder, out, seed):
    torch.manual_seed(seed)
    pipeline, photos = DDPMPipeline.from_pretrained(MODEL, use_safetensors=True), read(folder)
    unet = get_peft_model(pipeline.unet, LoraConfig(r=8, lora_alpha=8, target_modules=TARGETS))
    optimizer = torch.optim.AdamW([w for w in unet.parameters() if w.requires_grad], 2e-3)
    for _ in range(150):
        clean = photos[torch.randperm(len(photos))[:4]]
        noise, timesteps = torch.randn_like(clean), torch.randint(1000, [len(clean)])
        prediction = unet(pipeline.scheduler.add_noise(clean, noise, timesteps), timesteps).sample
        torch.nn.functional.mse_loss(prediction, noise).backward()
        optimizer.step()
        optimizer.zero_grad()
    unet.save_pretrained(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in {"folder": Path, "out": Path, "seed": int}.items():
        parser.add_argument(name, type=kind)
    main(**vars(parser.parse_args()))
