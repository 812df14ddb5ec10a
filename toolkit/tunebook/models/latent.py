"""What text-to-image and text-to-video families share. Each one's file fills in a TextToImage."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunebook.backends.torch import distributed, frozen
from tunebook.backends.torch.device import choose_device, choose_precision
from tunebook.core.errors import TunebookError
from tunebook.core.noise import conditions
from tunebook.core.protocols import Arrays, Encoder, Encoders, Network, Objective, Predict, Request
from tunebook.core.settings import Settings, Size
from tunebook.core.streams import Floats
from tunebook.core.window import Window
from tunebook.models import Pretrained, parts, text, vae
from tunebook.models.objectives import squared_error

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
        """(channels, height, width), or (channels, frames, height, width)."""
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


@dataclass(frozen=True)
class TextToImage:
    name: str
    source: Pretrained
    denoiser: str  # the part that gets the adapter
    defaults: Mapping[str, Any]
    latents: Latents
    patch: int  # latents to a token's side
    objective: Objective
    reading: text.Reading
    predict: Callable[[Any, Mapping[str, torch.Tensor]], torch.Tensor]
    # (steps, a latent's shape, generator) -> a scheduler that is ready to step, and the first noise
    begin: Callable[[int, tuple[int, ...], torch.Generator], tuple[Any, torch.Tensor]]
    contrasts: bool  # whether guidance takes a second pass with no prompt
    mlx: Callable[[], Network] | None = None
    finish: Callable[[Any], None] = lambda model: None  # makes what no weights file holds

    @property
    def multiple(self) -> int:
        return self.latents.scale * self.patch

    @property
    def frame_step(self) -> int:
        return self.latents.frame_step

    @property
    def networks(self) -> Mapping[str, Callable[[], Network]]:
        on_torch = {"torch": lambda: Network(self.build, self.predict, squared_error)}
        return on_torch | ({"mlx": self.mlx} if self.mlx else {})

    def skeleton(self) -> Any:
        return parts.skeleton(self.source.folder, self.denoiser)

    def build(self, settings: Settings, device: torch.device, dtype: torch.dtype) -> Any:
        files, shard = self.source.weights(self.denoiser), distributed.is_sharded(settings)
        model = frozen.load(self.skeleton(), files, device, dtype, settings.quantize, shard)
        self.finish(model)
        return model

    def encoders(self, settings: Settings) -> Encoders:
        source, device = self.source, choose_device(settings.device)
        precision = choose_precision(settings.precision, device)
        return Encoders(
            text=Encoder(
                text.identity(source, self.reading, precision),
                partial(text.encode, source, self.reading, device, getattr(torch, precision)),
            ),
            picture=Encoder(parts.fingerprint(source, "vae"), partial(vae.encode, source, device)),
            lost_words=partial(text.lost_words, source.folder, self.reading),
        )

    def sample(
        self, predict: Predict, requests: Iterable[Request], settings: Settings
    ) -> Iterator[Floats]:
        latents = (self._denoise(predict, request) for request in requests)
        return vae.decode(self.source, choose_device(settings.device), latents)

    def _denoise(self, predict: Predict, request: Request) -> torch.Tensor:
        """As the stock pipeline does with a CPU generator of that seed, on either back end."""
        guidance = request.guidance or 0
        told = conditions(guidance, request.size, request.size, (0, 0), request.window)

        def ask(noised: torch.Tensor, timestep: torch.Tensor, prompt: Arrays) -> torch.Tensor:
            row = told | prompt | {"noised": noised[0].numpy(), "timestep": timestep.numpy()}
            return torch.from_numpy(predict({key: value[None] for key, value in row.items()}))

        generator = torch.Generator().manual_seed(request.seed)
        shape = (1, *self.latents.shape(request.size, request.window))
        scheduler, latent = self.begin(request.steps, shape, generator)
        is_random = "generator" in inspect.signature(scheduler.step).parameters
        scale = getattr(scheduler, "scale_model_input", lambda latent, _: latent)
        for timestep in scheduler.timesteps:
            noised = scale(latent, timestep)
            prediction = ask(noised, timestep, request.text)
            if self.contrasts and guidance > 1:
                plain = ask(noised, timestep, request.blank)
                prediction = plain + guidance * (prediction - plain)
            chance = {"generator": generator} if is_random else {}
            latent = scheduler.step(prediction, timestep, latent, **chance).prev_sample
        return latent
