"""The adapter's layers on a user's own model, which save as plain layers with the update added."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tunebook.backends.torch.adapted import Adapted, is_transposed
from tunebook.backends.weights import MOST_ROUNDED_AWAY, share_rounded_away
from tunebook.errors import TunebookError
from tunebook.training.kinds import DORA

_STARTS_AT_ZERO = ("lora_B", "lokr_w2", "lokr_w2_b")
_INSTEAD = "Save the adapter by itself, with run.export(folder)"


class Mergeable(Adapted):
    """Its `state_dict`, and so `save_pretrained`, gives the plain layer with the update added."""

    def __init__(
        self, base: Any, kind: str, factors: Mapping[str, torch.Tensor], scale: float
    ) -> None:
        super().__init__(base, kind, factors, scale)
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
        """The factor that is zero until the layer has learnt something."""
        return next(weight for name, weight in self.factors.items() if name in _STARTS_AT_ZERO)

    def _is_training(self) -> bool:
        return bool(self.base.training)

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

    def merged(self) -> torch.Tensor:
        weight: torch.Tensor = self.base.weight.detach()
        return (weight + self.update()).to(weight.dtype)

    def _load_from_state_dict(self, saved: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Takes a plain layer's values. Unless they are what this layer would save, they replace
        the base's, and the update becomes zero."""
        plain = [name for name in saved if name.startswith(prefix)]
        own = {f"{prefix}{name}.weight": weight for name, weight in self.factors.items()}
        if plain and own.keys().isdisjoint(saved):
            values = {name.removeprefix(prefix): saved.pop(name) for name in plain}
            if self._would_save(values.get("weight")):
                values["weight"] = self.base.weight
            elif values.keys() != {"bias"}:
                own |= self._neutral(prefix, values.get("weight", self.base.weight))
                self.is_overwritten = True
            saved.update({f"{prefix}base.{name}": value for name, value in values.items()})
            saved.update(own)
        super()._load_from_state_dict(saved, prefix, *rest)

    def _neutral(self, prefix: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
        """Returns the factors with which the layer adds nothing to this frozen weight."""
        zeroed = {k: torch.zeros_like(v) for k, v in self.factors.items() if k in _STARTS_AT_ZERO}
        if self.kind == DORA:
            rows = weight.T if is_transposed(self.base) else weight.flatten(1)
            zeroed["lora_magnitude_vector"] = torch.linalg.vector_norm(rows.float(), dim=1)
        return {f"{prefix}{name}.weight": values for name, values in zeroed.items()}

    def _would_save(self, weight: torch.Tensor | None) -> bool:
        if weight is None or self.obstacle():
            return False
        return torch.equal(merged := self.merged(), weight.to(merged))


def _save_merged(layer: Mergeable, saved: dict[str, Any], prefix: str, metadata: object) -> None:
    if obstacle := layer.obstacle():
        raise TunebookError(
            f"the LoRA update cannot be merged into {prefix[:-1]}: {obstacle}. {_INSTEAD}"
        )
    for name in layer.factors:
        del saved[f"{prefix}{name}.weight"]
    for name in [name for name in saved if name.startswith(f"{prefix}base.")]:
        saved[prefix + name.removeprefix(f"{prefix}base.")] = saved.pop(name)
    saved[f"{prefix}weight"] = layer.merged()


def rounded_away(model: nn.Module) -> float:
    """Returns the share of the update that merging it into 16-bit weights would lose."""
    layers = (each for each in model.modules() if isinstance(each, Mergeable))
    return share_rounded_away(
        (layer.update(), layer.merged().float() - layer.base.weight.detach().float())
        for layer in layers
        if not layer.obstacle() and layer.base.weight.element_size() < 4
    )


def refuse_lossy_merge(model: nn.Module, *_: object) -> None:
    """A `state_dict` hook."""
    if (lost := rounded_away(model)) > MOST_ROUNDED_AWAY:
        raise TunebookError(
            f"{lost:.0%} of the LoRA update would round away if it were merged into 16-bit "
            f"weights. {_INSTEAD}, or call model.float() first"
        )
