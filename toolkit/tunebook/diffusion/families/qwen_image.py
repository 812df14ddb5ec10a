"""Qwen-Image, and Qwen-Image-Edit in its first and its later forms."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

from tunebook import hub
from tunebook.diffusion import parts
from tunebook.diffusion.families import flux
from tunebook.diffusion.family import Pretrained, latents_in
from tunebook.diffusion.latent import (
    ControlEncoder,
    Latents,
    TextEncoderSpec,
    TextToImage,
    classifier_free,
)
from tunebook.diffusion.noise import Flow
from tunebook.errors import TunebookError
from tunebook.training.task import Pixels

_TOKENS = 512
_PIXELS_A_TOKEN = 28 * 28  # as the text encoder sees a picture
# By pipeline: the area to which a control is scaled for the text encoder.
_SEEN_AREA = {"QwenImageEditPipeline": 1024**2, "QwenImageEditPlusPipeline": 384**2}
_LABEL_TOKENS = 6  # around each control in the text: "Picture 2: ", and its start and end
_TextAndControls = tuple[str, *tuple[Pixels, ...]]


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config, vae = parts.config(folder, "transformer"), parts.config(folder, "vae")
    if config["in_channels"] != 4 * vae["z_dim"] or config["guidance_embeds"]:
        raise TunebookError(f"{folder}: is a variant of Qwen-Image that is not trained")
    scale = 2 ** len(vae["temperal_downsample"])
    latents, flow = (
        Latents(vae["z_dim"], scale, 128 * scale),
        Flow(parts.config(folder, "scheduler")),
    )
    area = _SEEN_AREA.get(source.index["_class_name"], 0)
    tokens = _TOKENS + area // _PIXELS_A_TOKEN
    shapes = {"text": (tokens, config["joint_attention_dim"]), "text_mask": (tokens,)}
    if source.rules.flattens_control:
        with_control = TextEncoderSpec(
            partial(_encode_with_control, area), shapes, processor=processor
        )
    else:
        with_control = TextEncoderSpec(
            partial(_encode_on_a_grid, area), shapes, processor=processor, version=2
        )
    with_control = replace(with_control, reference_tokens=area // _PIXELS_A_TOKEN + _LABEL_TOKENS)
    takes_several = source.index["_class_name"] == "QwenImageEditPlusPipeline"
    return TextToImage(
        name="qwen-image",
        source=source,
        defaults={
            "targets": flux.ATTENTION,
            "preview_steps": 30,
            "preview_guidance": 4,
        }
        | source.index.get("_tunebook", {}).get("defaults", {}),
        latents=latents,
        patch=2,
        objective=flow,
        text_encoder=with_control if area else TextEncoderSpec(_encode, shapes),
        predict=_predict,
        init_sampler=partial(flux.init_sampler, folder, flow),
        guide=_guide,
        trims_text=True,
        control_encoder=ControlEncoder("always" if area else "never", takes_several=takes_several),
    )


def processor(folder: Path) -> Any:
    """Returns the text encoder's processor without its part for video, which needs torchvision."""
    with hub.quiet():

        class ForPictures(transformers.Qwen2VLProcessor):  # type: ignore[misc]
            def __init__(self, image_processor: Any, tokenizer: Any) -> None:
                super().__init__(image_processor, tokenizer)

        pictures = parts.image_processor(folder)
        return ForPictures(pictures, parts.tokenizer(folder.parent, "tokenizer"))


def _encode(pipeline: Any, text: str, **options: Any) -> dict[str, torch.Tensor]:
    states, _ = pipeline.encode_prompt(text, **{"max_sequence_length": _TOKENS} | options)
    return {"text": states, "text_mask": states.new_ones(states.shape[:2])}


def _encode_with_control(
    area: int, pipeline: Any, given: _TextAndControls
) -> dict[str, torch.Tensor]:
    pictures = []
    for picture in map(Image.fromarray, given[1:]):
        scale = (area / (picture.width * picture.height)) ** 0.5
        width, height = (round(side * scale / 32) * 32 for side in picture.size)
        pictures.append(pipeline.image_processor.resize(picture, height, width))
    return _encode(pipeline, given[0], image=pictures)


def _encode_on_a_grid(area: int, pipeline: Any, given: _TextAndControls) -> dict[str, torch.Tensor]:
    """Encodes a text with its control, whose tokens get positions in rows and columns.

    transformers does that only for tokens that `mm_token_type_ids` marks. diffusers' pipelines do
    not pass it on, and so the encoder would see the picture as a line of text.
    """

    def mark_picture(encoder: Any, arguments: Any, options: dict[str, Any]) -> Any:
        is_picture = options["input_ids"] == encoder.config.image_token_id
        return arguments, options | {"mm_token_type_ids": is_picture.long()}

    with pipeline.text_encoder.register_forward_pre_hook(mark_picture, with_kwargs=True):
        return _encode_with_control(area, pipeline, given)


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    count = len(batch["noised"])
    grids = [(1, latent.shape[2] // 2, latent.shape[3] // 2) for latent in latents_in(batch)]
    lengths = batch["text_length"]
    longest = max(lengths)

    def call(tokens: torch.Tensor) -> Any:
        return transformer(
            hidden_states=tokens,
            encoder_hidden_states=batch["text"][:, :longest],
            # With no mask, a GPU can use its fastest attention.
            encoder_hidden_states_mask=(
                batch["text_mask"][:, :longest] if min(lengths) < longest else None
            ),
            timestep=batch["timestep"] / 1000,
            img_shapes=[grids] * count,
        )

    return flux.on_patches(batch, call)


def _guide(
    prompted: torch.Tensor, plain: Callable[[], torch.Tensor], guidance: float
) -> torch.Tensor:
    """Its pipeline gives each guided token the length that it had with the prompt."""
    if guidance <= 1:
        return prompted
    unguided, guided = (
        pixel_unshuffle(prediction, 2)
        for prediction in (prompted, classifier_free(prompted, plain, guidance))
    )
    return pixel_shuffle(guided * (unguided.norm(dim=1) / guided.norm(dim=1))[:, None], 2)
