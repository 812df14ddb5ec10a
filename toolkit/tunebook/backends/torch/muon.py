"""Muon on torch. torch's own takes no convolutions, and iterates in bfloat16, which most CPUs
compute slowly."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tunebook.backends import muon_scale


class Muon(torch.optim.Optimizer):
    """Moves each weight along the orthogonal matrix that is nearest to its Nesterov momentum. A
    weight is taken as a matrix with a row for each output. The momentum is the first of `betas`."""

    def __init__(
        self,
        weights: Iterable[nn.Parameter],
        lr: float,
        betas: tuple[float, float],
        weight_decay: float,
    ) -> None:
        super().__init__(weights, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            alike = defaultdict(list)  # an adapter has hundreds of factors, but few shapes
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    alike[_real(weight).shape, weight.device].append(weight)
            for weights in alike.values():
                ahead = torch.stack([self._momentum(each, group["betas"][0]) for each in weights])
                rate = group["lr"] * muon_scale(ahead.shape[1:])
                for weight, update in zip(weights, _orthogonalized(ahead), strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    _real(weight).sub_(update.reshape_as(_real(weight)), alpha=rate)

    def _momentum(self, weight: torch.Tensor, momentum: float) -> torch.Tensor:
        """Takes in the weight's gradient, and returns Nesterov's look ahead as a matrix."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
        ahead = weight.grad.lerp(state["exp_avg"].lerp_(weight.grad, 1 - momentum), momentum)
        return _real(ahead).reshape(len(ahead) if ahead.ndim else 1, -1).float()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a view in which each complex number is two real ones, as AdamW takes it."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _orthogonalized(matrices: torch.Tensor) -> torch.Tensor:
    """Brings the singular values of each matrix near to 1, by Muon's five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalized(matrices.mT).mT
    matrices = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices
