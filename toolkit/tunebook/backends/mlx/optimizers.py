"""The optimizers that a config names, as MLX's own, set to take the steps that they do on torch."""

from typing import Any

import mlx.core as mx
from mlx import optimizers

from tunebook.backends import muon_scale
from tunebook.training.config import TrainingConfig


def named(config: TrainingConfig) -> optimizers.Optimizer:
    rate, betas, decay = config.learning_rate, list(config.betas), config.weight_decay
    if config.optimizer == "muon":
        return Muon(rate, betas[0], decay)
    # torch's AdamW corrects its bias, and MLX's by default does not.
    return optimizers.AdamW(rate, betas, weight_decay=decay, bias_correction=True)


def groups(optimizer: optimizers.Optimizer) -> list[Any]:
    """Returns the optimizers within a MultiOptimizer, which is MLX's form of parameter groups."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


class Muon(optimizers.Muon):  # type: ignore[misc]
    """MLX's Muon, with decoupled weight decay and with updates of the size of AdamW's."""

    def __init__(self, rate: float, momentum: float, decay: float) -> None:
        super().__init__(rate, momentum, weight_decay=0)
        self.decay = decay

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state["m"] = mx.zeros_like(parameter)  # as AdamW names its first moment

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]) -> Any:
        if not parameter.size:
            return parameter
        matrix = gradient.reshape(*gradient.shape[:1] or (1,), -1).astype(mx.float32)
        own = {"v": state["m"].reshape(matrix.shape)}
        update = super().apply_single(matrix, mx.zeros_like(matrix), own)
        state["m"] = own["v"].reshape(parameter.shape).astype(parameter.dtype)
        rows, columns = matrix.shape
        update *= muon_scale(matrix.shape) / max(1, rows / columns) ** 0.5  # in place of its own
        decayed = parameter * (1 - self.learning_rate * self.decay)
        return (decayed + update.reshape(parameter.shape)).astype(parameter.dtype)
