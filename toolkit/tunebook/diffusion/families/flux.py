"""FLUX.1 dev, schnell and Kontext."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from tunebook.diffusion import parts
from tunebook.diffusion.family import Denoiser, Pretrained, latents_in
from tunebook.diffusion.latent import (
    Clip,
    ControlEncoder,
    TextEncoderSpec,
    TextToImage,
    latents_of,
)
from tunebook.diffusion.noise import Flow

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
    edits = "Kontext" in source.index["_class_name"]
    overrides = source.index.get("_tunebook", {})  # as little-flux has
    tokens = overrides.get("max_sequence_length", 512 if is_dev else 256)  # as each was trained
    shapes = {
        "text": (tokens, config["joint_attention_dim"]),
        "pooled": (config["pooled_projection_dim"],),
    }

    def on_mlx() -> Denoiser:
        from tunebook.diffusion.families import flux_mlx

        return flux_mlx.denoiser(source.weights("transformer"), config)

    return TextToImage(
        name="flux",
        source=source,
        defaults={
            "targets": ATTENTION,
            "preview_steps": 20 if is_dev else 4,
            "preview_guidance": 2.5 if edits else 3.5 if is_dev else 0,
        }
        | overrides.get("defaults", {}),
        latents=latents,
        patch=2,
        objective=flow,
        text_encoder=TextEncoderSpec(
            partial(_encode, tokens=tokens), shapes, tokenizer="tokenizer_2"
        ),
        clip=Clip(("text_encoder",), _encode_tokens),
        predict=_predict,
        init_sampler=partial(init_sampler, folder, flow),
        guide=None,
        control_encoder=ControlEncoder("always" if edits else "never"),
        mlx=on_mlx,
    )


def init_sampler(
    folder: Path, flow: Flow, steps: int, shape: tuple[int, ...], generator: Any
) -> tuple[Any, torch.Tensor]:
    shift = flow.log_shift(shape[2] * shape[3] // 4)
    return scheduler(folder, steps, shift), torch.randn(shape, generator=generator)


def scheduler(folder: Path, steps: int, log_shift: float) -> Any:
    ready = parts.scheduler(folder)
    ready.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=log_shift)
    ready.set_begin_index(0)
    return ready


def on_patches(
    batch: Mapping[str, torch.Tensor], model: Callable[[torch.Tensor], Any]
) -> torch.Tensor:
    """Calls the model on 2×2 patches as tokens, those of any control last. Returns its output for
    the noised ones, unpatched."""
    patches = [pixel_unshuffle(latent, 2) for latent in latents_in(batch)]
    tokens = [grid.flatten(2).transpose(1, 2) for grid in patches]
    answer = model(torch.cat(tokens, 1) if tokens[1:] else tokens[0]).sample[
        :, : tokens[0].shape[1]
    ]
    return pixel_shuffle(answer.float().transpose(1, 2).reshape(patches[0].shape), 2)


def places(batch: Mapping[str, torch.Tensor], axes: int, control_time: int) -> torch.Tensor:
    """Returns each token's position: its time, its row, its column, and 0 on any further axis.
    Each control is `control_time` later than the picture before it."""
    grids = []
    for index, latent in enumerate(latents_in(batch)):
        rows, columns = latent.shape[2] // 2, latent.shape[3] // 2
        grid = latent.new_zeros((rows, columns, axes), dtype=torch.float32)
        grid[..., 0] = index * control_time
        grid[..., 1] = torch.arange(rows, device=latent.device)[:, None]
        grid[..., 2] = torch.arange(columns, device=latent.device)
        grids.append(grid.flatten(0, 1))
    return torch.cat(grids)


def _encode(pipeline: Any, text: str, tokens: int) -> dict[str, torch.Tensor]:
    states, pooled, _ = pipeline.encode_prompt(text, max_sequence_length=tokens)
    return {"text": states, "pooled": pooled}


def _encode_tokens(
    encoders: Sequence[Any], tokens: Sequence[torch.Tensor], skip: int
) -> dict[str, torch.Tensor]:
    return {"pooled": encoders[0](tokens[0]).pooler_output}


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    def call(tokens: torch.Tensor) -> Any:
        ids = places(batch, axes=3, control_time=1)
        return transformer(
            hidden_states=tokens,
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            timestep=batch["timestep"] / 1000,
            guidance=batch["guidance"] if transformer.config.guidance_embeds else None,
            img_ids=ids,
            txt_ids=ids.new_zeros(batch["text"].shape[1], 3),
        )

    return on_patches(batch, call)
