"""What text-to-image and text-to-video families share. Each one's file fills in a TextToImage."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.adapters.names import SECOND_EXPERT
from tunebook.backends import weights
from tunebook.backends.torch import distributed, frozen
from tunebook.backends.torch.device import choose_device, choose_precision
from tunebook.data.data_file import Size, Window
from tunebook.diffusion import encoders, parts
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import (
    ControlUse,
    Denoiser,
    Encoders,
    Objective,
    Predict,
    SampleRequest,
)
from tunebook.diffusion.models import Pretrained
from tunebook.diffusion.noise import conditions
from tunebook.diffusion.parts import with_adapter
from tunebook.errors import TunebookError
from tunebook.runs.cache import Encoder
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Pixels, Shapes, State

# The usual starting point for DreamBooth LoRA. None of these was tuned on real weights.
DEFAULTS = {
    "steps": 1000,
    "batch_size": 1,
    "learning_rate": 1e-4,
    "schedule": "constant",
    "warmup_steps": 0,
    "max_grad_norm": 1,
    "timestep_power": 1,
    "rank": 16,
    "checkpoint_every": 100,
    "evaluate_every": 100,
    "preview_every": 250,
    "preview_count": 2,
    "gradient_checkpointing": True,
}
VIDEO_DEFAULTS = DEFAULTS | {
    "targets": ["to_q", "to_k", "to_v", "to_out.0"],
    "windows": 4,
    "preview_count": 1,
    "preview_steps": 30,
}


@dataclass(frozen=True)
class Latents:
    channels: int
    scale: int  # pixels to a latent's side
    resolution: int  # that the VAE was made for
    frame_step: int = 0  # frames to a latent, after the first; 0 for a VAE of pictures

    def shape(self, size: Size, window: Window | None) -> tuple[int, ...]:
        """Returns a latent's shape: (channels, height, width), with any frames before height."""
        frames = [(window.frames - 1) // self.frame_step + 1] if window else []
        return self.channels, *frames, size[1] // self.scale, size[0] // self.scale


def latents_of(folder: Path, in_channels: int, patch: int = 1) -> Latents:
    config = parts.config(folder, "vae")
    if in_channels != config["latent_channels"] * patch**2 or config.get("latents_mean"):
        raise TunebookError(
            f"{folder}: is an inpainting, control or other variant, which is not trained"
        )
    scale = 2 ** (len(config["block_out_channels"]) - 1)
    return Latents(config["latent_channels"], scale, int(np.min(config["sample_size"])))


def classifier_free(
    prompted: torch.Tensor, plain: Callable[[], torch.Tensor], guidance: float
) -> torch.Tensor:
    """Returns a prediction that is pushed away from the one for no prompt."""
    return prompted if guidance <= 1 else (base := plain()) + guidance * (prompted - base)


def on_host(values: torch.Tensor, unknown: float) -> list[Any]:
    """Returns a tensor's numbers. In a plan, it is only a shape, and each is `unknown`."""
    return [unknown] * len(values) if values.is_meta else values.tolist()


def text_lengths(batch: Mapping[str, torch.Tensor]) -> list[int]:
    return on_host(batch["text_mask"].count_nonzero(1), batch["text"].shape[1])


_Firsts = Iterable[tuple[Pixels, int]]  # each control, and the frames of the clip that it starts


def as_latents(source: Pretrained, device: torch.device, controls: _Firsts) -> Iterator[Arrays]:
    for encoded in encoders.encode_pixels(source, device, (pixels for pixels, _ in controls)):
        yield {"control": encoded["mean"]}


@dataclass(frozen=True)
class ControlEncoder:
    """How a family is given a control."""

    use: ControlUse
    encode: Callable[[Pretrained, torch.device, _Firsts], Iterator[Arrays]] = as_latents
    shapes: Callable[[tuple[int, ...]], Shapes] = lambda latent: {"control": latent}
    parts: tuple[str, ...] = ("vae",)  # that `encode` reads


@dataclass(frozen=True)
class TextToImage:
    name: str
    source: Pretrained
    denoiser: str  # the part that gets the adapter
    defaults: Mapping[str, Any]
    latents: Latents
    patch: int  # latents to a token's side
    objective: Objective
    reading: encoders.TextEncoderSpec
    predict: Callable[[Any, Mapping[str, torch.Tensor]], torch.Tensor]
    # (steps, a latent's shape, generator) -> a scheduler that is ready to step, and the first noise
    begin: Callable[[int, tuple[int, ...], torch.Generator], tuple[Any, torch.Tensor]]
    # (the prediction, a second pass with no prompt, guidance) -> what is followed
    guide: Callable[[torch.Tensor, Callable[[], torch.Tensor], float], torch.Tensor] | None
    seeing: ControlEncoder = ControlEncoder("never")
    mlx: Callable[[], Denoiser] | None = None
    finish: Callable[[Any], None] = lambda model: None  # makes what no weights file holds
    has_experts: bool = False  # then a second denoiser is the first one's SECOND_EXPERT
    # (a sample's last latent, what it was conditioned on) -> the latent to decode
    settle: Callable[[torch.Tensor, Arrays], torch.Tensor] = lambda latent, _: latent

    @property
    def control(self) -> ControlUse:
        return self.seeing.use

    @property
    def is_guided(self) -> bool:
        return bool(self.guide) or self.defaults["preview_guidance"] > 1

    @property
    def multiple(self) -> int:
        return self.latents.scale * self.patch

    @property
    def frame_step(self) -> int:
        return self.latents.frame_step

    @property
    def denoisers(self) -> Mapping[str, Callable[[], Denoiser]]:
        makers = {"torch": lambda: Denoiser(self.build, self.predict)}
        if self.mlx:
            makers["mlx"] = self.mlx

        def reading_source(make: Callable[[], Denoiser]) -> Denoiser:
            denoiser = self.source.read(make)
            return replace(denoiser, build=partial(self.source.read, denoiser.build))

        return {name: partial(reading_source, make) for name, make in makers.items()}

    def skeleton(self) -> Any:
        return self.source.read(self._joined, partial(parts.skeleton, self.source.folder))

    def build(
        self, config: DiffusionConfig, state: State, device: torch.device, dtype: torch.dtype
    ) -> Any:
        shard, offloaded = distributed.is_sharded(config), list[str]()
        if count := config.offloaded_blocks:
            shapes = {name: tuple(w.shape) for name, w in self.skeleton().named_parameters()}
            offloaded = [name for own in weights.by_block(shapes)[:count] for name in own]

        def loaded(part: str) -> Any:
            start = f"{part}." * (part != self.denoiser)
            own = {name.removeprefix(start) for name in offloaded if name.startswith(start)}
            empty, files = parts.skeleton(self.source.folder, part), self.source.weights(part)
            self.finish(
                model := frozen.load(empty, files, device, dtype, config.quantize, shard, own)
            )
            return model

        return with_adapter(self._joined(loaded), config, state, device)

    def _joined(self, make: Callable[[str], Any]) -> Any:
        model = make(self.denoiser)
        if self.has_experts:
            model.add_module(SECOND_EXPERT, make(SECOND_EXPERT))
        return model

    def encoders(self, config: DiffusionConfig) -> Encoders:
        return self.source.read(self._encoders, config)

    def _encoders(self, config: DiffusionConfig) -> Encoders:
        source, device, seeing = self.source, choose_device(config.device), self.seeing
        precision = choose_precision(config.precision, device)
        control = None
        if seeing.use != "never":
            prints = [parts.fingerprint(source, part) for part in seeing.parts]
            identity = repr((prints, seeing.shapes((1, 1, 1, 1))))
            control = Encoder(identity, partial(seeing.encode, source, device))
        return Encoders(
            text=Encoder(
                encoders.text_encoder_identity(source, self.reading, precision),
                partial(
                    encoders.encode_texts, source, self.reading, device, getattr(torch, precision)
                ),
            ),
            picture=Encoder(
                parts.fingerprint(source, "vae"), partial(encoders.encode_pixels, source, device)
            ),
            lost_words=partial(source.read, encoders.lost_words, source.folder, self.reading),
            control=control,
            text_sees_control=bool(self.reading.processor),
        )

    def sample(
        self, predict: Predict, requests: Iterable[SampleRequest], config: DiffusionConfig
    ) -> Iterator[Floats]:
        latents = (self._denoise(predict, request) for request in requests)
        return encoders.decode_latents(self.source, choose_device(config.device), latents)

    def _denoise(self, predict: Predict, request: SampleRequest) -> torch.Tensor:
        """Denoises as the stock pipeline does with a seeded CPU generator, on either back end."""
        guidance = request.guidance or 0
        extra = conditions(guidance, request.size, request.size, (0, 0), request.window)

        def forward(noised: torch.Tensor, timestep: torch.Tensor, prompt: Arrays) -> torch.Tensor:
            row = extra | prompt | {"noised": noised[0].numpy(), "timestep": timestep.numpy()}
            return torch.from_numpy(predict({key: value[None] for key, value in row.items()}))

        generator = torch.Generator().manual_seed(request.seed)
        shape = (1, *self.latents.shape(request.size, request.window))
        scheduler, latent = self.source.read(self.begin, request.steps, shape, generator)
        is_random = "generator" in inspect.signature(scheduler.step).parameters
        scale = getattr(scheduler, "scale_model_input", lambda latent, _: latent)
        for timestep in scheduler.timesteps:
            noised = scale(latent, timestep)
            prediction = forward(noised, timestep, request.text)
            if self.guide:
                plain = partial(forward, noised, timestep, request.blank)
                prediction = self.guide(prediction, plain, guidance)
            rng = {"generator": generator} if is_random else {}
            latent = scheduler.step(prediction, timestep, latent, **rng).prev_sample
        return self.settle(latent, request.text)
