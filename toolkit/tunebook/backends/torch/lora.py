"""LoRA layers around those of a frozen model."""

import torch
from torch import nn

from tunebook.core.lora import A, B
from tunebook.core.protocols import Shapes, State


class Adapted(nn.Module):
    """base(x) + scale × B·A·x, as peft computes it. One `addmm` does the product with B, the scale
    and the sum, where peft makes three outputs of the layer's full size and a copy of its input."""

    def __init__(
        self, base: nn.Linear | nn.Conv2d, a: torch.Tensor, b: torch.Tensor, scale: float
    ) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)

    @property
    def weight(self) -> torch.Tensor:
        """Models look here for their precision."""
        return self.base.weight

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        base = self.base
        if isinstance(base, nn.Linear):
            rows = x.reshape(-1, x.shape[-1])
            return self._add(base(rows), rows @ self.lora_A.T).view(*x.shape[:-1], -1)
        low = nn.functional.conv2d(x, self.lora_A, None, base.stride, base.padding, base.dilation)
        y: torch.Tensor = base(x)
        if not y.is_contiguous(memory_format=torch.channels_last):  # its pixels are not rows
            return y.add(nn.functional.conv2d(low, self.lora_B), alpha=self.scale)
        y, low = y.movedim(1, -1), low.movedim(1, -1)
        return self._add(y.flatten(0, 2), low.flatten(0, 2)).view(y.shape).movedim(-1, 1)

    def _add(self, rows: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
        return torch.addmm(rows, low, self.lora_B.flatten(1).T, alpha=self.scale)


def layers(model: nn.Module) -> Shapes:
    """The weight shape of each layer that can have LoRA."""
    found = model.named_modules()
    return {
        name: tuple(m.weight.shape) for name, m in found if isinstance(m, nn.Linear | nn.Conv2d)
    }


def attach(model: nn.Module, state: State) -> dict[str, nn.Parameter]:
    """Freeze the model and add the adapter. Returns its float32 weights, in the model's order."""
    weights: dict[str, nn.Parameter] = {}
    for name, base in list(model.requires_grad_(False).named_modules()):
        if name in state.alphas and isinstance(base, nn.Linear | nn.Conv2d):
            device = base.weight.device
            a, b = (torch.tensor(state.weights[name + end], device=device) for end in (A, B))
            model.set_submodule(name, layer := Adapted(base, a, b, state.alphas[name] / len(a)))
            weights |= {name + A: layer.lora_A, name + B: layer.lora_B}
    return weights
