"""Wan 2.1, from text."""

from collections.abc import Mapping
from typing import Any

import torch

from tunebook.core.errors import TunebookError
from tunebook.models import Pretrained, parts
from tunebook.models.latent import VIDEO_DEFAULTS, Latents, TextToImage
from tunebook.models.objectives import Flow
from tunebook.models.text import Reading

_TOKENS = 512


def load(source: Pretrained) -> TextToImage:
    folder = source.folder
    config, vae = parts.config(folder, "transformer"), parts.config(folder, "vae")
    if config["in_channels"] != vae["z_dim"] or config["image_dim"]:
        raise TunebookError(f"{folder}: starts from a picture or a control, which is not trained")
    scale, patch = vae["scale_factor_spatial"], config["patch_size"][1]
    latents = Latents(vae["z_dim"], scale, 80 * scale, vae["scale_factor_temporal"])

    def begin(steps: int, shape: tuple[int, ...], generator: Any) -> tuple[Any, torch.Tensor]:
        scheduler = parts.scheduler(folder)
        scheduler.set_timesteps(steps)
        scheduler.set_begin_index(0)
        return scheduler, torch.randn(shape, generator=generator)

    return TextToImage(
        name="wan",
        source=source,
        denoiser="transformer",
        defaults=VIDEO_DEFAULTS
        | {
            "resolution": latents.resolution,  # about the area of 480 × 832
            "frames": [5, 9, 17, 33, 49],
            "fps": 16,
            "preview_guidance": 5,
        },
        latents=latents,
        patch=patch,
        objective=Flow(parts.config(folder, "scheduler"), patch**2),
        reading=Reading(_encode, {"text": (_TOKENS, config["text_dim"])}),
        predict=_predict,
        begin=begin,
        contrasts=True,
        finish=_make_positions,
    )


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    options = {"do_classifier_free_guidance": False, "max_sequence_length": _TOKENS}
    return {"text": pipeline.encode_prompt(text, **options)[0]}


def _predict(transformer: Any, batch: Mapping[str, torch.Tensor]) -> Any:
    return transformer(batch["noised"], batch["timestep"], batch["text"]).sample.float()


def _make_positions(transformer: Any) -> None:
    rope = transformer.rope
    made = type(rope)(rope.attention_head_dim, rope.patch_size, rope.max_seq_len)
    transformer.rope = made.to(transformer.scale_shift_table.device, torch.float32)
