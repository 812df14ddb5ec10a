"""FLUX.2 klein, base and distilled."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch.nn.functional import pixel_shuffle

from tunebook.core.errors import TunebookError
from tunebook.models import INDEX, Pretrained, files, flux, parts
from tunebook.models.latent import DEFAULTS, TextToImage, latents_of
from tunebook.models.objectives import Flow
from tunebook.models.text import Reading

_DEEPEST_STATE = 27  # the stock pipeline joins the text encoder's states 9, 18 and 27


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config = parts.config(folder, "transformer")
    latents = latents_of(folder, config["in_channels"], patch=2)
    is_distilled = files.read_config(folder / INDEX).get("is_distilled", False)
    encoder = folder / "text_encoder/config.json"
    if files.read_config(encoder).get("num_hidden_layers", _DEEPEST_STATE) < _DEEPEST_STATE:
        raise TunebookError(f"{encoder}: FLUX.2 klein needs at least {_DEEPEST_STATE} layers here")

    def begin(steps: int, shape: tuple[int, ...], generator: Any) -> tuple[Any, torch.Tensor]:
        _, channels, height, width = shape
        shift = compute_empirical_mu(height * width // 4, steps)
        patches = torch.randn((1, channels * 4, height // 2, width // 2), generator=generator)
        return flux.scheduler(folder, steps, shift), pixel_shuffle(patches, 2)

    return TextToImage(
        name="flux2",
        source=source,
        denoiser="transformer",
        defaults=DEFAULTS
        | {
            "resolution": latents.resolution,
            # A single block has one layer for its attention and its MLP, and `to_out` for both.
            "targets": [*flux.ATTENTION, "to_qkv_mlp_proj", "to_out"],
            "preview_steps": 4 if is_distilled else 30,
            "preview_guidance": 1 if is_distilled else 4,
        },
        latents=latents,
        patch=2,
        objective=Flow(parts.config(folder, "scheduler")),
        reading=Reading(_encode, {"text": (512, config["joint_attention_dim"])}, wrap=_as_chat),
        predict=_predict,
        begin=begin,
        contrasts=not is_distilled,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    return {"text": pipeline.encode_prompt(text)[0]}


def _as_chat(tokenizer: Any, text: str) -> Any:
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    def call(tokens: torch.Tensor, places: torch.Tensor) -> Any:
        words = places.new_zeros(batch["text"].shape[1], 4)
        words[:, 3] = torch.arange(len(words), device=places.device)
        return transformer(
            hidden_states=tokens,
            encoder_hidden_states=batch["text"],
            timestep=batch["timestep"] / 1000,
            img_ids=places,
            txt_ids=words,
        )

    return flux.on_patches(batch["noised"], call, axes=4)
