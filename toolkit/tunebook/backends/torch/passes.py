"""The forward and backward pass of one slice of a step's batch."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from tunebook.backends import row_weights
from tunebook.backends.torch import tensors
from tunebook.training.task import LOSS_WEIGHT, Outcome, Task


def backward(
    task: Task,
    model: nn.Module,
    autocast: Callable[[], AbstractContextManager[object]],
    scale: float,
    part: Mapping[str, Any],
) -> Outcome:
    """Adds the slice's share of the step's gradient, times `scale`, to that of the weights."""
    with autocast():
        losses, metrics = task.loss(model, part)
    losses = losses.sum(1) if losses.ndim > 1 else losses
    # A slice with no token to count has no loss, and its gradient may not be a number.
    if LOSS_WEIGHT not in metrics or metrics[LOSS_WEIGHT].any():
        # Over the whole batch, so that a short last slice weighs no more than its share.
        share = (losses * row_weights(part, metrics)).sum() / task.config.batch_size
        (share * scale).backward()
    return outcome_of(losses, metrics)


def outcome_of(losses: torch.Tensor, metrics: Mapping[str, torch.Tensor]) -> Outcome:
    return Outcome.of(tensors.array(losses), {k: tensors.array(v) for k, v in metrics.items()})
