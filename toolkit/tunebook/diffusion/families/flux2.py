"""FLUX.2 klein, base and distilled. It edits pictures too."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.pipelines.flux2.pipeline_flux2_klein import compute_empirical_mu
from torch.nn.functional import pixel_shuffle

from tunebook import hub
from tunebook.diffusion import parts
from tunebook.diffusion.families import flux
from tunebook.diffusion.family import Denoiser, Pretrained
from tunebook.diffusion.latent import (
    ControlEncoder,
    TextEncoderSpec,
    TextToImage,
    classifier_free,
    latents_of,
)
from tunebook.diffusion.noise import Flow
from tunebook.errors import TunebookError

_DEEPEST_STATE = 27  # the stock pipeline joins the text encoder's states 9, 18 and 27


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config = parts.config(folder, "transformer")
    latents = latents_of(folder, config["in_channels"], patch=2)
    is_distilled = source.index.get("is_distilled", False)
    encoder = folder / "text_encoder/config.json"
    if hub.read_config(encoder).get("num_hidden_layers", _DEEPEST_STATE) < _DEEPEST_STATE:
        raise TunebookError(f"{encoder}: FLUX.2 klein needs at least {_DEEPEST_STATE} layers here")

    def on_mlx() -> Denoiser:
        from tunebook.diffusion.families import flux2_mlx

        return flux2_mlx.denoiser(source.weights("transformer"), config)

    def init_sampler(
        steps: int, shape: tuple[int, ...], generator: Any
    ) -> tuple[Any, torch.Tensor]:
        _, channels, height, width = shape
        shift = compute_empirical_mu(height * width // 4, steps)
        patches = torch.randn((1, channels * 4, height // 2, width // 2), generator=generator)
        return flux.scheduler(folder, steps, shift), pixel_shuffle(patches, 2)

    return TextToImage(
        name="flux2",
        source=source,
        defaults={
            # A single block has one layer for its attention and its MLP, and `to_out` for both.
            "targets": [*flux.ATTENTION, "to_qkv_mlp_proj", "to_out"],
            "preview_steps": 4 if is_distilled else 30,
            "preview_guidance": 1 if is_distilled else 4,
        },
        latents=latents,
        patch=2,
        objective=Flow(parts.config(folder, "scheduler")),
        text_encoder=TextEncoderSpec(
            _encode, {"text": (512, config["joint_attention_dim"])}, wrap=as_chat
        ),
        predict=_predict,
        init_sampler=init_sampler,
        guide=None if is_distilled else classifier_free,
        control_encoder=ControlEncoder("optional", takes_several=True),
        mlx=on_mlx,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    return {"text": pipeline.encode_prompt(text)[0]}


def as_chat(tokenizer: Any, text: str, thinks: bool = False) -> Any:
    options = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": thinks}
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], **options)


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    def call(tokens: torch.Tensor) -> Any:
        places = flux.places(batch, axes=4, control_time=10)
        words = places.new_zeros(batch["text"].shape[1], 4)
        words[:, 3] = torch.arange(len(words), device=places.device)
        return transformer(
            hidden_states=tokens,
            encoder_hidden_states=batch["text"],
            timestep=batch["timestep"] / 1000,
            img_ids=places,
            txt_ids=words,
        )

    return flux.on_patches(batch, call)
