"""The LoRA layer of a user's torch model, which saves and loads as the plain layer would."""

from typing import Any

import torch
from torch import nn

from tunebook.backends.torch import lora
from tunebook.errors import TunebookError

_MOST_LOST = 0.02  # the share of an update that may round away when it is merged
_INSTEAD = "Save the adapter by itself, with run.export(folder)"


class Mergeable(lora.Adapted):
    """Its `state_dict`, and so `save_pretrained`, gives the plain layer with the update added."""

    def __init__(self, base: Any, a: torch.Tensor, b: torch.Tensor, scale: float) -> None:
        super().__init__(base, a, b, scale)
        self.tied_to = ""  # another layer's name for the same weight
        self.is_overwritten = False  # whether `load_state_dict` has given it another weight
        self._uses: set[str] = set()  # private, so that it is not taken for the user's own state
        self.register_state_dict_post_hook(_save_merged)  # type: ignore[no-untyped-call]

    @property
    def uses(self) -> set[str]:
        """Returns how it has been "called", and whether its weight was "read"."""
        return self._uses

    @property
    def up(self) -> torch.Tensor:
        return self.lora_B.weight

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and not torch.compiler.is_compiling():
            self.uses.add("read")
        return super().__getattr__(name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not torch.compiler.is_compiling():
            self.uses.add("called" if torch.is_grad_enabled() else "called without gradients")
        return super().forward(x)

    def obstacle(self) -> str:
        """Returns why the update cannot be added to the weight, or nothing if it can."""
        if type(self.base.weight) is not nn.Parameter:
            return "its weight is quantised or computed"
        if self.tied_to:
            return f"its weight is tied to {self.tied_to}, which would change too"
        return ""

    @torch.no_grad()
    def update(self) -> torch.Tensor:
        with torch.autocast(self.up.device.type, enabled=False):
            update = self.scale * self.up.flatten(1) @ self.lora_A.weight.flatten(1)
        return update.T if lora.is_transposed(self.base) else update.view(self.base.weight.shape)

    def merged(self) -> torch.Tensor:
        weight: torch.Tensor = self.base.weight.detach()
        return (weight + self.update()).to(weight.dtype)

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes a plain layer's values. Unless they are what this layer would save, they replace
        the base's, and the update becomes zero."""
        plain = [name for name in saved if name.startswith(prefix)]
        if plain and f"{prefix}lora_A.weight" not in saved:
            values = {name.removeprefix(prefix): saved.pop(name) for name in plain}
            up = self.up
            if self._would_save(values.get("weight")):
                values["weight"] = self.base.weight
            elif values.keys() != {"bias"}:
                up, self.is_overwritten = torch.zeros_like(up), True
            saved.update({f"{prefix}base.{name}": value for name, value in values.items()})
            saved[f"{prefix}lora_A.weight"] = self.lora_A.weight
            saved[f"{prefix}lora_B.weight"] = up
        super()._load_from_state_dict(saved, prefix, *rest)

    def _would_save(self, weight: torch.Tensor | None) -> bool:
        if weight is None or self.obstacle():
            return False
        return torch.equal(merged := self.merged(), weight.to(merged))


def _save_merged(layer: Mergeable, saved: dict[str, Any], prefix: str, metadata: object) -> None:
    if obstacle := layer.obstacle():
        raise TunebookError(
            f"the LoRA update cannot be merged into {prefix[:-1]}: {obstacle}. {_INSTEAD}"
        )
    del saved[f"{prefix}lora_A.weight"], saved[f"{prefix}lora_B.weight"]
    for name in [name for name in saved if name.startswith(f"{prefix}base.")]:
        saved[prefix + name.removeprefix(f"{prefix}base.")] = saved.pop(name)
    saved[f"{prefix}weight"] = layer.merged()


def refuse_lossy_merge(model: nn.Module, *_: object) -> None:
    """A `state_dict` hook. Where an update is below half the spacing of 16-bit numbers, the sum
    rounds back to the weight. Rounding that is only noise leaves the update's own direction whole,
    so the measure is how much of that direction remains, over all layers."""
    whole = remaining = 0.0
    for layer in (each for each in model.modules() if isinstance(each, Mergeable)):
        if not layer.obstacle() and layer.base.weight.element_size() < 4:
            update = layer.update()
            change = layer.merged().float() - layer.base.weight.detach().float()
            whole += float(update.square().sum())
            remaining += float((update * change).sum())
    if remaining < (1 - _MOST_LOST) * whole:
        raise TunebookError(
            f"{1 - remaining / whole:.0%} of the LoRA update would round away if it were merged "
            f"into 16-bit weights. {_INSTEAD}, or call model.float() first"
        )
