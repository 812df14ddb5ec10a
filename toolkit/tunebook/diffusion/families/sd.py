"""Stable Diffusion 1.5, and others that are built like it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler

from tunebook.diffusion import parts
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.latent import (
    DEFAULTS,
    TextEncoderSpec,
    TextToImage,
    classifier_free,
    latents_of,
)
from tunebook.diffusion.noise import Diffusion
from tunebook.errors import TunebookError


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    unet, scheduler = parts.config(folder, "unet"), parts.scheduler(folder)
    if unet["time_cond_proj_dim"] or not hasattr(scheduler, "alphas_cumprod"):
        raise TunebookError(f"{folder}: is an LCM or EDM model, whose objective is not trained")
    latents = latents_of(folder, unet["in_channels"])
    tokens = parts.tokenizer(folder, "tokenizer").model_max_length
    return TextToImage(
        name="sd",
        source=source,
        denoiser="unet",
        defaults=DEFAULTS
        | {
            "resolution": int(np.min(unet["sample_size"])) * latents.scale,
            "targets": ["to_q", "to_k", "to_v", "to_out.0"],
            "gradient_checkpointing": False,
            "preview_steps": 25,
            "preview_guidance": 7.5,
        },
        latents=latents,
        patch=1,
        objective=Diffusion.of(DDPMScheduler.from_config(scheduler.config)),
        text_encoder=TextEncoderSpec(_encode, {"text": (tokens, unet["cross_attention_dim"])}),
        predict=_predict,
        # The stock pipeline corrects these two in the configs of old models.
        init_sampler=partial(init_sampler, folder, {"steps_offset": 1, "clip_sample": False}),
        guide=classifier_free,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    return {"text": pipeline.encode_prompt(text, pipeline.device, 1, False)[0]}


def _predict(unet: Any, batch: Mapping[str, torch.Tensor]) -> Any:
    return unet(batch["noised"], batch["timestep"], batch["text"]).sample.float()


def init_sampler(
    folder: Path,
    corrections: Mapping[str, Any],
    steps: int,
    shape: tuple[int, ...],
    generator: torch.Generator,
) -> tuple[Any, torch.Tensor]:
    saved = parts.config(folder, "scheduler")
    scheduler = parts.scheduler(folder, **{k: v for k, v in corrections.items() if k in saved})
    scheduler.set_timesteps(steps)
    return scheduler, torch.randn(shape, generator=generator) * scheduler.init_noise_sigma
