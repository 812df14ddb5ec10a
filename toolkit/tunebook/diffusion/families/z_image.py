"""Z-Image and Z-Image Turbo."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from tunebook.diffusion import parts
from tunebook.diffusion.families import flux, flux2
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.latent import (
    TextEncoderSpec,
    TextToImage,
    latents_of,
)
from tunebook.diffusion.noise import Flow

_TOKENS = 512
_TURBOS_SHIFT = 3  # the base model's scheduler has 6, and no file says more of which one it is


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config, flow = parts.config(folder, "transformer"), Flow(parts.config(folder, "scheduler"))
    latents = latents_of(folder, config["in_channels"])
    is_turbo = flow.config["shift"] == _TURBOS_SHIFT
    shapes = {"text": (_TOKENS, config["cap_feat_dim"]), "text_mask": (_TOKENS,)}
    return TextToImage(
        name="z-image",
        source=source,
        defaults={
            "targets": ["to_q", "to_k", "to_v", "to_out.0"],
            "preview_steps": 8 if is_turbo else 30,
            "preview_guidance": 0 if is_turbo else 4,
        },
        latents=latents,
        patch=2,
        objective=flow,
        text_encoder=TextEncoderSpec(_encode, shapes, wrap=partial(flux2.as_chat, thinks=True)),
        predict=_predict,
        init_sampler=partial(flux.init_sampler, folder, flow),
        guide=_guide,
        trims_text=True,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    (states,), _ = pipeline.encode_prompt(
        text, do_classifier_free_guidance=False, max_sequence_length=_TOKENS
    )
    return {"text": states[None], "text_mask": states.new_ones(1, len(states))}


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Returns the velocity. This model's time and output run from noise to picture."""
    texts = [
        text[:length] for text, length in zip(batch["text"], batch["text_length"], strict=True)
    ]
    time = (1000 - batch["timestep"]) / 1000
    answers = transformer(list(batch["noised"][:, :, None]), time, texts).sample
    return -torch.stack(answers)[:, :, 0].float()


def _guide(
    prompted: torch.Tensor, plain: Callable[[], torch.Tensor], guidance: float
) -> torch.Tensor:
    """Its pipeline counts guidance from 0, where the others count from 1."""
    return prompted + guidance * (prompted - plain()) if guidance else prompted
