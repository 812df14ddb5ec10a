"""Unconditional diffusion on pixels: a UNet2DModel, such as google/ddpm-cifar10-32."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from diffusers import DDIMScheduler, UNet2DModel
from diffusers.utils.torch_utils import randn_tensor

from tunebook import hub
from tunebook.adapters.tensors import open_tensors
from tunebook.data.buckets import base_size
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import ControlUse, Denoiser, Predict, Pretrained, SampleRequest
from tunebook.diffusion.noise import Diffusion
from tunebook.diffusion.parts import with_adapter
from tunebook.errors import TunebookError
from tunebook.training.config import BY_OPTIMIZER
from tunebook.training.streams import Floats
from tunebook.training.task import State

_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_CONVOLUTIONS = ("conv1", "conv2", "conv", "conv_shortcut")


@dataclass(frozen=True)
class Ddpm:
    name: ClassVar[str] = "ddpm"
    frame_step: ClassVar[int] = 0
    control: ClassVar[ControlUse] = "never"
    takes_several_controls: ClassVar[bool] = False
    is_guided: ClassVar[bool] = False
    takes_negative: ClassVar[bool] = False
    clip_parts: ClassVar[tuple[str, ...]] = ()
    trims_text: ClassVar[bool] = False
    unet_folder: Path
    unet_config: Mapping[str, Any]
    scheduler: DDIMScheduler

    @property
    def defaults(self) -> Mapping[str, Any]:
        return {
            "resolution": int(np.min(self.unet_config.get("sample_size") or 32)),
            "batch_size": 4,
            "optimizer": "muon",
            # For any other optimizer. Muon needs fewer steps.
            "steps": 150,
            "learning_rate": 6e-3,  # 1e-2 diverges
            "schedule": "cosine",
            "warmup_steps": 5,
            "checkpoint_every": 25,
            "evaluate_every": 25,
            "preview_every": 50,
            BY_OPTIMIZER: {
                "muon": {
                    **{
                        "steps": 60,
                        "learning_rate": 0.026,
                        "schedule": "linear",
                        "warmup_steps": 0,
                    },
                    **{"checkpoint_every": 20, "evaluate_every": 20, "preview_every": 30},
                }
            },
            # A batch with a low timestep has a far larger gradient than the rest.
            # Clipping below the usual norm gives every step about the same say.
            "max_grad_norm": 0.003,
            # Above timestep 500 there is little loss left to cut, so spend fewer examples there.
            "timestep_power": 2,
            "rank": 16,
            "targets": [*_ATTENTION, *_CONVOLUTIONS],
            "preview_count": 4,
            "preview_steps": 20,
            "gradient_checkpointing": False,
        }

    @property
    def multiple(self) -> int:
        return int(2 ** (len(self.unet_config["block_out_channels"]) - 1))

    @property
    def objective(self) -> Diffusion:
        return Diffusion.of(self.scheduler)

    @property
    def denoisers(self) -> Mapping[str, Callable[[], Denoiser]]:
        return {"torch": lambda: Denoiser(self.build, predict)}

    def skeleton(self) -> Any:
        with torch.device("meta"):
            return UNet2DModel.from_config(self.unet_config)

    def encoders(self, config: DiffusionConfig) -> None:
        return None

    def build(
        self, config: DiffusionConfig, state: State, device: torch.device, dtype: torch.dtype
    ) -> Any:
        """Loads the UNet with its adapter. These models are small, so they stay in float32."""
        try:
            for file in hub.matches(self.unet_folder, ["diffusion_pytorch_model*.safetensors"]):
                open_tensors(file)
            model, loading = UNet2DModel.from_pretrained(
                self.unet_folder, use_safetensors=True, output_loading_info=True
            )
            if loading["missing_keys"]:
                raise ValueError(f"{min(loading['missing_keys'])} is missing")
        except (OSError, ValueError, TunebookError) as error:
            raise TunebookError(
                f"{self.unet_folder}: needs whole weights in safetensors form; pickled .bin "
                f"weights are never opened ({error})"
            ) from error
        return with_adapter(model.to(device), config, state, device)

    def sample(
        self, predict: Predict, requests: Iterable[SampleRequest], config: DiffusionConfig
    ) -> Iterator[Floats]:
        """Samples as DDIMPipeline does with eta=1. Fresh noise at each step mends the colours that
        a young adapter gets wrong at the first; with eta=0, many samples are muddy."""
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        picture = randn_tensor((len(generators), 3, *base_size(config)[::-1]), generators)
        picture = picture.to(predict.device)
        self.scheduler.set_timesteps(config.preview_steps)
        for timestep in self.scheduler.timesteps.tolist():
            times = torch.full([len(picture)], timestep, device=predict.device)
            picture = self.scheduler.step(
                predict({"noised": picture, "timestep": times}),
                timestep,
                picture,
                eta=1.0,
                use_clipped_model_output=True,
                generator=generators,
            ).prev_sample
        yield from picture.cpu().numpy()


def predict(model: Any, batch: Mapping[str, torch.Tensor]) -> Any:
    return model(batch["noised"], batch["timestep"]).sample.float()


def load(source: Pretrained) -> Ddpm:
    folder = source.folder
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
