"""One pass of a step on torch, and the outcome of several, with no waiting for the device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from tunebook.backends import MicroBatches
from tunebook.backends.torch import tensors
from tunebook.training.task import LOSS_WEIGHT, Arrays, Outcome, Task

Context = Callable[[], AbstractContextManager[object]]
Measured = tuple[torch.Tensor, Mapping[str, torch.Tensor]]  # a pass's losses and metrics


def backward(
    task: Task, model: nn.Module, autocast: Context, scale: float, part: Mapping[str, Any]
) -> Measured:
    """Adds the slice's share of the step's gradient, times `scale`, to that of the weights."""
    with autocast():
        losses, metrics = task.loss(model, part)
    losses = losses.sum(1) if losses.ndim > 1 else losses
    # A slice with no token to count has no loss, and its gradient may not be a number.
    if LOSS_WEIGHT not in metrics or metrics[LOSS_WEIGHT].any():
        weights = part["weight"]
        if LOSS_WEIGHT in metrics:
            weights = weights * tensors.uploaded(metrics[LOSS_WEIGHT], weights.device)
        # Over the whole batch, so that a short last slice weighs no more than its share.
        share = (losses * weights).sum() / task.config.batch_size
        (share if scale == 1 else share * scale).backward()
    return kept(losses, metrics)


def kept(losses: torch.Tensor, metrics: Mapping[str, torch.Tensor]) -> Measured:
    """Lets go of a pass's graph. A metric is copied, since it may be a buffer that changes."""
    return losses.detach(), {name: each.detach().clone() for name, each in metrics.items()}


def loss_weights(parts: MicroBatches, measured: Sequence[Measured]) -> Arrays:
    """Returns any `LOSS_WEIGHT` of the passes, in the order of the batch. It is on the host."""
    if not any(LOSS_WEIGHT in metrics for _, metrics in measured):
        return {}
    outcomes = []
    for losses, metrics in measured:
        weights = {k: tensors.array(v) for k, v in metrics.items() if k == LOSS_WEIGHT}
        outcomes.append(Outcome(np.zeros(len(losses), np.float32), weights))
    return parts.joined(outcomes).metrics


def reading(
    parts: MicroBatches, measured: Sequence[Measured], norm: torch.Tensor | None = None
) -> Callable[[], Outcome]:
    """Begins to bring the passes' numbers and the gradient's norm to the host. Returns a function
    that waits for them."""
    values = [each for losses, metrics in measured for each in (losses, *metrics.values())]
    wait = tensors.downloading(values if norm is None else [*values, norm])
    names = [list(metrics) for _, metrics in measured]

    def read() -> Outcome:
        arrays = iter(wait())
        outcomes = [Outcome.of(next(arrays), {k: next(arrays) for k in own}) for own in names]
        return replace(parts.joined(outcomes), grad_norm=float(next(arrays, 0)))

    return read
