"""How a picture is noised, and what the model should answer. The batch viewer uses this too."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from tunebook.data.data_file import Size, Window
from tunebook.diffusion.config import DiffusionConfig
from tunebook.training.streams import Floats, Purpose, stream
from tunebook.training.task import Arrays, Pixels

# Enough for a smooth curve. An evaluation then costs about two training steps at batch 4.
FIXED_DRAWS = 20


def from_pixels(pixels: Pixels) -> Floats:
    """Converts (n, ..., 3) bytes to (n, 3, ...) in [-1, 1], with no second copy on the way."""
    values = np.moveaxis(pixels, -1, 1).astype(np.float32, order="C")
    values /= np.float32(127.5)
    values -= 1
    return values


def to_pixels(values: Floats) -> Pixels:
    """Clips (n, 3, ...) values to [-1, 1] and converts them to (n, ..., 3) bytes."""
    scaled = (np.moveaxis(np.clip(values, -1, 1), 1, -1) + 1) * 127.5
    return np.asarray(scaled.round(), np.uint8)


def clean_and_noise(
    config: DiffusionConfig,
    purpose: Purpose,
    position: int,
    mean: Floats,
    log_variance: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Returns an example (drawn afresh if it is a latent) and its noise, each shaped as `mean`."""
    chance = stream(config.seed, purpose, position)
    clean, noise = mean, chance.standard_normal(mean.shape).astype(np.float32)
    if log_variance is not None:
        # In float64, because the last bit of float32's exp varies with the processor.
        deviation = np.exp(log_variance / 2, dtype=np.float64).astype(np.float32)
        clean = mean + deviation * chance.standard_normal(mean.shape).astype(np.float32)
    if config.noise_offset and purpose != Purpose.FIXED_NOISE:
        by_channel = chance.standard_normal((len(mean), *[1] * (mean.ndim - 1)))
        noise += (config.noise_offset * by_channel).astype(np.float32)
    return clean, noise


def mix(clean: Floats, noise: Floats, signal: Floats, sigma: Floats) -> Floats:
    """Returns signal × clean + sigma × noise, with one signal and sigma for each example."""
    shape = (-1,) + (1,) * (clean.ndim - 1)
    return signal.reshape(shape) * clean + sigma.reshape(shape) * noise


def conditions(
    guidance: float, size: Size, original: Size, corner: tuple[int, int], window: Window | None
) -> dict[str, Floats]:
    """Returns the non-text conditions of FLUX.1 dev, SDXL and LTX-Video. SDXL puts height first."""
    values = {"guidance": guidance, "geometry": [*original[::-1], *corner[::-1], *size[::-1]]}
    values |= {"fps": window.fps} if window else {}
    return {name: np.array(value, np.float32) for name, value in values.items()}


def host_values(batch: Arrays) -> Arrays:
    """Returns the numbers by which a torch model chooses a shape or an expert. As objects they stay
    on the host, where reading them from a tensor would wait for the device."""
    found = {"host_timestep": batch["timestep"].astype(object)}
    if "text_mask" in batch:
        found["text_length"] = np.count_nonzero(batch["text_mask"], axis=1).astype(object)
    return found


def squared_error(prediction: Any, batch: Mapping[str, Any]) -> Any:
    """Returns each example's mean squared error under its mask, on torch or MLX."""
    errors = (prediction - batch["target"]).square()
    if "mask" in batch:
        errors = errors * batch["mask"]
    return errors.mean(tuple(range(1, errors.ndim)))


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The DDPM objective, with noise levels uniform over a scheduler's timesteps."""

    alphas_cumprod: Floats  # the share of the signal's power that is left at each timestep
    prediction: str  # "epsilon", "v_prediction" or "sample"

    @classmethod
    def of(cls, scheduler: Any) -> Self:
        return cls(scheduler.alphas_cumprod.numpy(), scheduler.config.prediction_type)

    def noise_levels(self, levels: Sequence[float], shape: tuple[int, ...]) -> Arrays:
        count = len(self.alphas_cumprod)
        timesteps = np.minimum(np.multiply(levels, count).astype(np.int64), count - 1)
        kept = self.alphas_cumprod[timesteps]
        return {"timestep": timesteps, "signal": np.sqrt(kept), "sigma": np.sqrt(1 - kept)}

    def target(self, clean: Floats, noise: Floats, levels: Arrays) -> Floats:
        if self.prediction == "v_prediction":
            return mix(noise, clean, levels["signal"], -levels["sigma"])
        return {"epsilon": noise, "sample": clean}[self.prediction]

    def min_snr_weights(self, levels: Arrays, gamma: float) -> Floats:
        """Hang et al., 2023. A timestep with no signal has a weight of 1 on noise."""
        snr = np.maximum(np.square(levels["signal"] / levels["sigma"]), 1e-12)
        implied_weight = {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[self.prediction]
        return np.asarray(np.minimum(snr, gamma) / implied_weight, np.float32)


@dataclass(frozen=True, eq=False)
class Flow:
    """Flow matching: logit-normal noise levels, shifted as the scheduler shifts for that size."""

    config: Mapping[str, Any]  # the scheduler's
    patch: int = 4  # latents in a token

    def log_shift(self, tokens: int) -> float:
        config = self.config
        if not config.get("use_dynamic_shifting"):
            return math.log(config.get("flow_shift") or config.get("shift", 1))
        few, many = config["base_image_seq_len"], config["max_image_seq_len"]
        low, high = config["base_shift"], config["max_shift"]
        return float(low + (high - low) * (tokens - few) / (many - few))

    def noise_levels(self, levels: Sequence[float], shape: tuple[int, ...]) -> Arrays:
        shifted = NormalDist(self.log_shift(math.prod(shape[1:]) // self.patch))
        logits = [shifted.inv_cdf(min(max(level, 1e-9), 1 - 1e-9)) for level in levels]
        sigma = np.array([1 / (1 + math.exp(-logit)) for logit in logits], np.float32)
        return {"timestep": sigma * 1000, "signal": 1 - sigma, "sigma": sigma}

    def target(self, clean: Floats, noise: Floats, levels: Arrays) -> Floats:
        return noise - clean

    def min_snr_weights(self, levels: Arrays, gamma: float) -> None:
        return None
