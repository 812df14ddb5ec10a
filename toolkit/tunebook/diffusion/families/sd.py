"""Stable Diffusion 1.5, and others that are built like it."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from diffusers import DDPMScheduler

from tunebook.diffusion import parts
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.latent import (
    Clip,
    TextEncoderSpec,
    TextToImage,
    init_sampler,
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
        defaults={
            "resolution": int(np.min(unet["sample_size"])) * latents.scale,
            "targets": ["to_q", "to_k", "to_v", "to_out.0"],
            "gradient_checkpointing": False,
            "preview_steps": 25,
            "preview_guidance": 7.5,
        },
        latents=latents,
        objective=Diffusion.of(DDPMScheduler.from_config(scheduler.config)),
        text_encoder=TextEncoderSpec(_encode, {"text": (tokens, unet["cross_attention_dim"])}),
        clip=Clip(("text_encoder",), _encode_tokens, skip=1),
        predict=_predict,
        # The stock pipeline corrects these two in the configs of old models.
        init_sampler=partial(init_sampler, folder, {"steps_offset": 1, "clip_sample": False}),
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    return {"text": pipeline.encode_prompt(text, pipeline.device, 1, False)[0]}


def _encode_tokens(
    encoders: Sequence[Any], tokens: Sequence[torch.Tensor], skip: int
) -> dict[str, torch.Tensor]:
    """An earlier layer's output goes through the last norm too."""
    (encoder,) = encoders
    states = encoder(tokens[0], output_hidden_states=True).hidden_states[-skip]
    return {"text": getattr(encoder, "text_model", encoder).final_layer_norm(states)}


def _predict(unet: Any, batch: Mapping[str, torch.Tensor]) -> Any:
    return unet(batch["noised"], batch["timestep"], batch["text"]).sample.float()
