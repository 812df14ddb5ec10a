"""How an input is noised, and what the model should answer."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

from tunebook.diffusion.noise import mix
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays


def squared_error(prediction: Any, batch: Mapping[str, Any]) -> Any:
    """Returns each example's mean squared error under its mask, on torch or MLX."""
    errors = (prediction - batch["target"]).square()
    if "mask" in batch:
        errors = errors * batch["mask"]
    return errors.mean(tuple(range(1, errors.ndim)))


@dataclass(frozen=True, eq=False)
class Diffusion:
    """The DDPM objective, with noise levels uniform over a scheduler's timesteps."""

    kept: Floats  # the share of the signal's power that is left at each timestep
    prediction: str  # "epsilon", "v_prediction" or "sample"

    @classmethod
    def of(cls, scheduler: Any) -> Self:
        return cls(scheduler.alphas_cumprod.numpy(), scheduler.config.prediction_type)

    def noise_levels(self, levels: Sequence[float], shape: tuple[int, ...]) -> Arrays:
        count = len(self.kept)
        timesteps = np.minimum(np.multiply(levels, count).astype(np.int64), count - 1)
        kept = self.kept[timesteps]
        return {"timestep": timesteps, "signal": np.sqrt(kept), "sigma": np.sqrt(1 - kept)}

    def target(self, clean: Floats, noise: Floats, levels: Arrays) -> Floats:
        if self.prediction == "v_prediction":
            return mix(noise, clean, levels["signal"], -levels["sigma"])
        return {"epsilon": noise, "sample": clean}[self.prediction]

    def min_snr_weights(self, levels: Arrays, gamma: float) -> Floats:
        """Hang et al., 2023. A timestep with no signal has a weight of 1 on noise."""
        snr = np.maximum(np.square(levels["signal"] / levels["sigma"]), 1e-12)
        own = {"epsilon": snr, "v_prediction": snr + 1, "sample": 1}[self.prediction]
        return np.asarray(np.minimum(snr, gamma) / own, np.float32)


@dataclass(frozen=True, eq=False)
class Flow:
    """Flow matching: logit-normal noise levels, shifted as the scheduler shifts for that size."""

    config: Mapping[str, Any]  # the scheduler's
    patch: int = 4  # latents in a token

    def log_shift(self, tokens: int) -> float:
        config = self.config
        if not config["use_dynamic_shifting"]:
            return math.log(config.get("flow_shift") or config["shift"])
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
