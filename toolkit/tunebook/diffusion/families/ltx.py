"""LTX-Video, from text."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from tunebook.diffusion import parts
from tunebook.diffusion.families import flux
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.latent import (
    Latents,
    TextEncoderSpec,
    TextToImage,
)
from tunebook.diffusion.noise import Flow
from tunebook.errors import TunebookError

_TOKENS = 128


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config, vae = parts.config(folder, "transformer"), parts.skeleton(folder, "vae")
    if (config["patch_size"], config["patch_size_t"]) != (1, 1):
        raise TunebookError(
            f"{folder}: has tokens of several latents, as no LTX-Video release does"
        )
    scale = vae.spatial_compression_ratio
    latents = Latents(config["in_channels"], scale, 16 * scale, vae.temporal_compression_ratio)
    flow = Flow(parts.config(folder, "scheduler"), patch=1)
    shapes = {"text": (_TOKENS, config["caption_channels"]), "text_mask": (_TOKENS,)}

    def init_sampler(
        steps: int, shape: tuple[int, ...], generator: Any
    ) -> tuple[Any, torch.Tensor]:
        scheduler = flux.scheduler(folder, steps, flow.log_shift(math.prod(shape[2:])))
        return scheduler, torch.randn(shape, generator=generator)

    return TextToImage(
        name="ltx",
        source=source,
        defaults={
            "frames": [9, 17, 33, 49],
            "fps": 24,
            "preview_guidance": 3,
        },
        latents=latents,
        objective=flow,
        text_encoder=TextEncoderSpec(_encode, shapes),
        predict=partial(_predict, latents),
        init_sampler=init_sampler,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    states, mask, *_ = pipeline.encode_prompt(
        text, do_classifier_free_guidance=False, max_sequence_length=_TOKENS
    )
    return {"text": states, "text_mask": mask}


def _predict(latents: Latents, transformer: Any, batch: Mapping[str, torch.Tensor]) -> Any:
    """Returns the velocity. Positions are in seconds and pixels, so each clip gives its fps."""
    noised = batch["noised"]
    seconds = latents.frame_step / batch["fps"].view(-1, 1, 1, 1, 1)
    answer = transformer(
        hidden_states=noised.flatten(2).transpose(1, 2),
        encoder_hidden_states=batch["text"],
        encoder_attention_mask=batch["text_mask"],
        timestep=batch["timestep"],
        num_frames=noised.shape[2],
        height=noised.shape[3],
        width=noised.shape[4],
        rope_interpolation_scale=(seconds, latents.scale, latents.scale),
    ).sample
    return answer.float().transpose(1, 2).reshape(noised.shape)
