"""Unconditional diffusion on pixels: a UNet2DModel, such as google/ddpm-cifar10-32."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor

from tunebook.core.config import Settings
from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Arrays

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_CONVOLUTIONS = ("conv1", "conv2", "conv", "conv_shortcut")


@dataclass(frozen=True)
class Ddpm:
    unet_folder: Path
    unet_config: Mapping[str, Any]
    scheduler: DDIMScheduler

    def defaults(self) -> Mapping[str, Any]:
        return {
            "resolution": int(np.min(self.unet_config.get("sample_size") or 32)),
            "steps": 150,
            "batch_size": 4,
            "learning_rate": 3.5e-3,  # 1e-2 diverges
            "schedule": "cosine",
            "warmup_steps": 10,
            # A batch with a low timestep has a far larger gradient than the rest.
            # Clipping below the usual norm gives every step about the same say.
            "max_grad_norm": 0.003,
            # Above timestep 500 there is little loss left to cut, so spend fewer examples there.
            "timestep_power": 2,
            "rank": 16,
            "targets": [*_ATTENTION, *_CONVOLUTIONS],
            "checkpoint_every": 25,
            "evaluate_every": 25,
            "preview_every": 50,
            "preview_count": 4,
            "preview_steps": 10,
            "backend": "torch",
        }

    def build(self, settings: Settings) -> Any:
        try:
            model, loading = UNet2DModel.from_pretrained(
                self.unet_folder, use_safetensors=True, output_loading_info=True
            )
            if loading["missing_keys"]:
                raise ValueError(f"{min(loading['missing_keys'])} is missing")
        except (OSError, ValueError) as error:
            raise TunebookError(
                f"{self.unet_folder}: needs whole weights in safetensors form; pickled .bin "
                f"weights are never opened ({error})"
            ) from error
        multiple = 2 ** (len(model.config.block_out_channels) - 1)
        if settings.resolution % multiple:
            raise TunebookError(
                f"resolution {settings.resolution} does not suit this model; "
                f"choose a multiple of {multiple}"
            )
        if settings.preview_steps > len(self.scheduler):
            raise TunebookError(f"preview_steps can be at most {len(self.scheduler)} here")
        return model

    def noise_levels(self, levels: Sequence[float]) -> Arrays:
        count = len(self.scheduler)
        timesteps = np.minimum(np.multiply(levels, count).astype(np.int64), count - 1)
        kept = self.scheduler.alphas_cumprod.numpy()[timesteps]
        return {"timestep": timesteps, "signal": np.sqrt(kept), "sigma": np.sqrt(1 - kept)}

    def loss(self, model: Any, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        prediction: torch.Tensor = model(batch["noised"], batch["timestep"]).sample
        kind = self.scheduler.config.prediction_type
        if kind == "v_prediction":
            signal, sigma = (batch[key].view(-1, 1, 1, 1) for key in ("signal", "sigma"))
            target = signal * batch["noise"] - sigma * batch["clean"]
        else:
            target = batch[{"epsilon": "noise", "sample": "clean"}[kind]]
        return (prediction.float() - target).square().mean(dim=(1, 2, 3))

    def sample(self, model: Any, seeds: Sequence[int], settings: Settings) -> torch.Tensor:
        """As DDIMPipeline draws with eta=1. Fresh noise at each step mends the colours that a
        young adapter gets wrong at the first; with eta=0, many samples are muddy."""
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        shape = (len(seeds), 3, settings.resolution, settings.resolution)
        picture: torch.Tensor = randn_tensor(shape, generators).to(model.device)
        self.scheduler.set_timesteps(settings.preview_steps)
        for timestep in self.scheduler.timesteps.tolist():
            prediction = model(picture, timestep).sample.float()
            picture = self.scheduler.step(
                prediction,
                timestep,
                picture,
                eta=1.0,
                use_clipped_model_output=True,
                generator=generators,
            ).prev_sample
        return picture


def load(folder: Path) -> Ddpm:
    unet, scheduler = (
        folder / part if (folder / part).is_dir() else folder for part in ("unet", "scheduler")
    )
    try:
        config = UNet2DModel.load_config(unet)
        ddim = DDIMScheduler.from_config(DDIMScheduler.load_config(scheduler))
    except (OSError, ValueError, NotImplementedError) as error:
        raise TunebookError(f"{folder}: its configuration cannot be read ({error})") from error
    channels = (config.get("in_channels", 3), config.get("out_channels", 3))
    if channels != (3, 3) or config.get("num_class_embeds") or config.get("class_embed_type"):
        raise TunebookError(
            f"{unet}: only a UNet with RGB in and out and no classes can be trained"
        )
    return Ddpm(unet, config, ddim)
