"""Larger stand-ins and folders of pictures, made in the working folder."""

from pathlib import Path

import numpy as np
from PIL import Image

import tunebook as tb

HEADS = {"attention_head_dim": 128, "axes_dims_rope": (16, 56, 56)}
MID_FLUX = {"num_layers": 6, "num_single_layers": 12, "num_attention_heads": 8, **HEADS}
# As Stable Diffusion's and FLUX.1's.
VAE = {"block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "norm_num_groups": 32}
VAE |= {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}


def enlarge(name, parts):
    """A stand-in, with these changes to the configs of its parts. On a GPU, in bfloat16."""
    import diffusers
    import torch

    folder = tb.sample_model(name).rename(f"large-{name}")
    on_gpu = torch.cuda.is_available()
    for part, changes in parts.items():
        config = diffusers.UNet2DModel.load_config(folder / part) | {"_use_default_values": []}
        dtype = torch.bfloat16 if on_gpu and part != "vae" else torch.float32
        torch.set_default_dtype(dtype)  # in float32, Qwen-Image's 82 GB would not fit on the GPU
        with torch.device("cuda" if on_gpu else "cpu"):
            model = getattr(diffusers, config["_class_name"]).from_config(config | changes)
        torch.set_default_dtype(torch.float32)
        torch.nn.Module.to(model, dtype).save_pretrained(folder / part, max_shard_size="100GB")
    return folder


def pictures(count, size=(128, 128)):
    """A folder of JPEGs, each with a caption of its own."""
    (folder := Path(f"{count} pictures")).mkdir()
    for index in range(count):
        pixels = np.random.default_rng(index).integers(0, 256, (48, 64, 3), np.uint8)
        Image.fromarray(pixels).resize(size).save(folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text(f"picture {index}")
    return folder
