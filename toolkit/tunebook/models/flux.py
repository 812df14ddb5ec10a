"""FLUX.1 dev and schnell."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from tunebook.core.protocols import Network
from tunebook.models import Pretrained, parts
from tunebook.models.latent import DEFAULTS, TextToImage, latents_of
from tunebook.models.objectives import Flow
from tunebook.models.text import Reading

ATTENTION = [
    "to_q",
    "to_k",
    "to_v",
    "to_out.0",
    "add_q_proj",
    "add_k_proj",
    "add_v_proj",
    "to_add_out",
]


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config, flow = parts.config(folder, "transformer"), Flow(parts.config(folder, "scheduler"))
    latents = latents_of(folder, config["in_channels"], patch=2)
    is_dev = config["guidance_embeds"]
    tokens = 512 if is_dev else 256  # as each was trained
    shapes = {
        "text": (tokens, config["joint_attention_dim"]),
        "pooled": (config["pooled_projection_dim"],),
    }

    def on_mlx() -> Network:
        from tunebook.models import flux_mlx

        return flux_mlx.network(source.weights("transformer"), config)

    def begin(steps: int, shape: tuple[int, ...], generator: Any) -> tuple[Any, torch.Tensor]:
        shift = flow.log_shift(shape[2] * shape[3] // 4)
        return scheduler(folder, steps, shift), torch.randn(shape, generator=generator)

    return TextToImage(
        name="flux",
        source=source,
        denoiser="transformer",
        defaults=DEFAULTS
        | {
            "resolution": latents.resolution,
            "targets": ATTENTION,
            "preview_steps": 20 if is_dev else 4,
            "preview_guidance": 3.5 if is_dev else 0,
        },
        latents=latents,
        patch=2,
        objective=flow,
        reading=Reading(partial(_encode, tokens=tokens), shapes, tokenizer="tokenizer_2"),
        predict=_predict,
        begin=begin,
        contrasts=False,
        mlx=on_mlx,
    )


def scheduler(folder: Path, steps: int, log_shift: float) -> Any:
    ready = parts.scheduler(folder)
    ready.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=log_shift)
    ready.set_begin_index(0)
    return ready


def on_patches(
    noised: torch.Tensor, model: Callable[[torch.Tensor, torch.Tensor], Any], axes: int
) -> torch.Tensor:
    """Call model(tokens, their places) on 2×2 patches, and put its answer back in shape."""
    patches = pixel_unshuffle(noised, 2)
    places = noised.new_zeros((*patches.shape[2:], axes), dtype=torch.float32)
    places[..., 1] = torch.arange(patches.shape[2], device=noised.device)[:, None]
    places[..., 2] = torch.arange(patches.shape[3], device=noised.device)
    answer = model(patches.flatten(2).transpose(1, 2), places.flatten(0, 1)).sample
    return pixel_shuffle(answer.float().transpose(1, 2).reshape(patches.shape), 2)


def _encode(pipeline: Any, text: str, tokens: int) -> dict[str, torch.Tensor]:
    states, pooled, _ = pipeline.encode_prompt(text, max_sequence_length=tokens)
    return {"text": states, "pooled": pooled}


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    def call(tokens: torch.Tensor, places: torch.Tensor) -> Any:
        return transformer(
            hidden_states=tokens,
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            timestep=batch["timestep"] / 1000,
            guidance=batch["guidance"] if transformer.config.guidance_embeds else None,
            img_ids=places,
            txt_ids=places.new_zeros(batch["text"].shape[1], 3),
        )

    return on_patches(batch["noised"], call, axes=3)
