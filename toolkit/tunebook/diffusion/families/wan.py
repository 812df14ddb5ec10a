"""Wan 2.1 and 2.2, from text or from a first frame.

Wan 2.2's 14B models are two experts, one for high noise and one for low. Its 5B model takes a first
frame in place of the first noised one, where the 14B models take it as further channels.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from tunebook.adapters.names import SECOND_EXPERT
from tunebook.backends.torch.device import repeatable
from tunebook.diffusion import parts
from tunebook.diffusion.family import Pretrained
from tunebook.diffusion.latent import (
    ControlEncoder,
    Latents,
    TextEncoderSpec,
    TextToImage,
    encode_pixels,
)
from tunebook.diffusion.noise import Flow
from tunebook.errors import TunebookError
from tunebook.training.task import Arrays, Pixels, Shapes

_TOKENS = 512
_PICTURE_TOKENS = 257  # of Wan 2.1's image encoder
_Batch = Mapping[str, torch.Tensor]


def load(source: Pretrained) -> TextToImage:
    folder, index = source.folder, source.index
    config, coder = parts.config(folder, "transformer"), parts.config(folder, "vae")
    scale, patch = coder["scale_factor_spatial"], config["patch_size"][1]
    is_5b = bool(index.get("expand_timesteps"))
    # About the area of 704 × 1280, or of 480 × 832.
    side = (60 if is_5b else 80) * scale
    latents = Latents(coder["z_dim"], scale, side, coder["scale_factor_temporal"])
    control_encoder = _control_encoder(source, config, latents, is_5b)
    boundary = index.get("boundary_ratio")

    def init_sampler(
        steps: int, shape: tuple[int, ...], generator: Any
    ) -> tuple[Any, torch.Tensor]:
        scheduler = parts.scheduler(folder)
        scheduler.set_timesteps(steps)
        scheduler.set_begin_index(0)
        return scheduler, torch.randn(shape, generator=generator)

    return TextToImage(
        name="wan",
        source=source,
        defaults={
            "frames": [5, 9, 17, 33, 49],
            "fps": 24 if is_5b else 16,
            "preview_guidance": 5 if boundary is None else 3.5,
        },
        latents=latents,
        patch=patch,
        objective=Flow(parts.config(folder, "scheduler"), patch**2),
        # The pipeline for a first frame reads text in the same way, but cannot do without ftfy.
        text_encoder=TextEncoderSpec(
            _encode, {"text": (_TOKENS, config["text_dim"])}, pipeline="WanPipeline"
        ),
        predict=_predict if boundary is None else partial(_by_expert, 1000 * boundary),
        init_sampler=init_sampler,
        control_encoder=control_encoder,
        has_experts=boundary is not None,
        postprocess_latent=_with_first_frame if is_5b else lambda latent, _: latent,
    )


def _control_encoder(
    source: Pretrained, config: Mapping[str, Any], latents: Latents, is_5b: bool
) -> ControlEncoder:
    starts_from_one = "ImageToVideo" in source.index["_class_name"]
    added = latents.frame_step + latents.channels if starts_from_one and not is_5b else 0
    is_other = config["pos_embed_seq_len"] or (config["image_dim"] and not added)
    if is_other or config["in_channels"] != latents.channels + added:
        raise TunebookError(f"{source.folder}: takes a control or a last frame, and is not trained")
    if is_5b:
        return ControlEncoder(
            "optional", shapes=lambda shape: {"control": (shape[0], 1, *shape[2:])}
        )

    def shapes(shape: tuple[int, ...]) -> Shapes:
        seen = {"picture": (_PICTURE_TOKENS, config["image_dim"])} if config["image_dim"] else {}
        return {"control": (added, *shape[1:]), **seen}

    used = ("vae", "image_encoder") if config["image_dim"] else ("vae",)
    encode = partial(_as_channels, latents.frame_step, bool(config["image_dim"]))
    return ControlEncoder("always" if added else "never", encode, shapes, used)


def _as_channels(
    frame_step: int,
    has_image_encoder: bool,
    source: Pretrained,
    device: torch.device,
    controls: Iterable[tuple[Pixels, int]],
) -> Iterator[Arrays]:
    """Yields a mask of the given frames, and the latent of a clip whose others are grey."""
    firsts: list[Pixels] = []

    def clips() -> Iterator[Pixels]:
        for first, frames in controls:
            firsts[:] = [first]
            clip = np.full((frames, *first.shape), 127.5, np.float16)  # no byte becomes 0
            clip[0] = first
            yield cast(Pixels, clip)

    if has_image_encoder:
        encoder = parts.load(source, "image_encoder", device, torch.float32)
        processor = source.read(parts.image_processor, source.folder / "image_processor")
    for encoded in encode_pixels(source, device, clips()):
        mask = np.zeros((frame_step, *encoded["mean"].shape[1:]), np.float32)
        mask[:, 0] = 1
        found = {"control": np.concatenate([mask, encoded["mean"]])}
        if has_image_encoder:
            given = processor(Image.fromarray(firsts[0]), return_tensors="pt").to(encoder.device)
            with torch.no_grad(), repeatable(encoder.device):
                states = encoder(**given, output_hidden_states=True).hidden_states
            found["picture"] = states[-2][0].cpu().numpy()
        yield found


def _encode(pipeline: Any, text: str) -> dict[str, torch.Tensor]:
    options = {"do_classifier_free_guidance": False, "max_sequence_length": _TOKENS}
    return {"text": pipeline.encode_prompt(text, **options)[0]}


def _predict(transformer: Any, batch: _Batch) -> Any:
    noised, timestep, control = batch["noised"], batch["timestep"], batch.get("control")
    if control is not None and control.shape[1] == noised.shape[1]:
        return _after_first_frame(transformer, batch)
    given = noised if control is None else torch.cat([noised, control], 1)
    return transformer(given, timestep, batch["text"], batch.get("picture")).sample.float()


def _after_first_frame(transformer: Any, batch: _Batch) -> torch.Tensor:
    """Returns the velocity where the first frame is given clean, at timestep 0. It has no loss."""
    given = torch.cat([batch["control"], batch["noised"][:, :, 1:]], 2)
    _, rows, columns = transformer.config.patch_size
    timesteps = batch["timestep"].view(-1, 1, 1, 1).expand_as(given[:, 0, :, ::rows, ::columns])
    timesteps = torch.cat([timesteps[:, :1] * 0, timesteps[:, 1:]], 1).flatten(1)
    answer = transformer(given, timesteps, batch["text"]).sample.float()
    return torch.cat([batch.get("target", answer)[:, :, :1], answer[:, :, 1:]], 2)


def _with_first_frame(latent: torch.Tensor, given: Arrays) -> torch.Tensor:
    if "control" in given:
        latent[0, :, :1] = torch.tensor(given["control"], device=latent.device)
    return latent


def _by_expert(boundary: float, transformer: Any, batch: _Batch) -> torch.Tensor:
    """Gives each example to the expert for its noise level, as the stock pipeline does."""
    experts = (
        transformer if timestep >= boundary else getattr(transformer, SECOND_EXPERT)
        for timestep in batch["host_timestep"]
    )
    rows = (
        {name: values[at, None] for name, values in batch.items()}
        for at in range(len(batch["text"]))
    )
    return torch.cat([_predict(*pair) for pair in zip(experts, rows, strict=True)])
