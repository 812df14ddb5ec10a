"""Stable Diffusion XL: a second text encoder, and the picture's size and crop as conditions."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tunebook.diffusion import parts
from tunebook.diffusion.families import sd
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.latent import Clip, TextEncoderSpec, TextToImage


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    base, unet = sd.load(source), parts.config(folder, "unet")
    pooled = unet["projection_class_embeddings_input_dim"] - 6 * unet["addition_time_embed_dim"]
    return replace(
        base,
        name="sdxl",
        defaults={**base.defaults, "gradient_checkpointing": True, "preview_guidance": 5},
        text_encoder=TextEncoderSpec(_encode, {**base.text_encoder.shapes, "pooled": (pooled,)}),
        clip=Clip(("text_encoder", "text_encoder_2"), _encode_tokens, skip=2),
        predict=_predict,
        init_sampler=None,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    """Encodes a text. An empty one gets the negative embedding, usually zeros in SDXL."""
    states, no_states, pooled, no_pooled = pipeline.encode_prompt(
        text, device=pipeline.device, do_classifier_free_guidance=not text
    )
    return {"text": states, "pooled": pooled} if text else {"text": no_states, "pooled": no_pooled}


def _encode_tokens(
    encoders: Sequence[Any], tokens: Sequence[torch.Tensor], skip: int
) -> dict[str, torch.Tensor]:
    pairs = zip(encoders, tokens, strict=True)
    outputs = [encoder(ids, output_hidden_states=True) for encoder, ids in pairs]
    states = torch.cat([output.hidden_states[-skip] for output in outputs], -1)
    return {"text": states, "pooled": outputs[1].text_embeds}


def _predict(unet: Any, batch: Mapping[str, torch.Tensor]) -> Any:
    added = {"text_embeds": batch["pooled"], "time_ids": batch["geometry"]}
    output = unet(batch["noised"], batch["timestep"], batch["text"], added_cond_kwargs=added)
    return output.sample.float()
