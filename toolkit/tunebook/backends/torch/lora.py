"""LoRA layers around those of a frozen model, and the form of them that saves as a plain layer."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from tunebook.backends.weights import refuse_weights_beside_adapter
from tunebook.errors import TunebookError
from tunebook.training.kinds import A, B
from tunebook.training.task import Shapes, State


class Factor(nn.Module):
    """A or B. As a module of its own, it has peft's name, and comes after the base's weights, so
    that a model's first parameter still tells its dtype."""

    def __init__(self, values: torch.Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(values)


class Adapted(nn.Module):
    """base(x) + scale × B·A·x, as peft computes it. One `addmm` does the product with B, the scale
    and the sum, where peft makes three outputs of the layer's full size and a copy of its input."""

    is_off = False  # see `switched_off`
    _folded: torch.Tensor | None = None  # see `folded`

    def __init__(self, base: Any, a: torch.Tensor, b: torch.Tensor, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        self.lora_A, self.lora_B = Factor(a), Factor(b)

    def __getattr__(self, name: str) -> Any:
        """Models look at a layer's `weight` for their precision, and at its sizes."""
        modules = self.__dict__.get("_modules", {})
        if name in modules or name.startswith("_") or "base" not in modules:
            return super().__getattr__(name)
        return getattr(modules["base"], name)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_off:
            return self._base_alone(x)
        base, a = self.base, self.lora_A.weight
        if self._folded is not None:
            sizes = base.stride, base.padding, base.dilation
            return nn.functional.conv2d(x, self._folded, base.bias, *sizes)
        # Without autocast, a narrow model's adapter works in float32, as peft's does.
        is_widened = x.dtype != a.dtype and not _is_autocast(x)
        if x.is_nested:  # as torch's encoder makes of a padded batch in evaluation mode
            return torch.nested.as_nested_tensor(list(map(self.forward, x.unbind())))
        if a.ndim == 2:
            rows = x.reshape(-1, x.shape[-1])
            low = (rows.to(a.dtype) if is_widened else rows) @ a.T
            return self._add(base(rows), low, is_widened).view(*x.shape[:-1], -1)
        given = x.to(a.dtype) if is_widened else x
        low = nn.functional.conv2d(given, a, None, base.stride, base.padding, base.dilation)
        y: torch.Tensor = base(x)
        if not y.is_contiguous(memory_format=torch.channels_last):  # its pixels are not rows
            return y.add(nn.functional.conv2d(low, self.lora_B.weight), alpha=self.scale).to(
                y.dtype
            )
        y, low = y.movedim(1, -1), low.movedim(1, -1)
        total = self._add(y.flatten(0, 2), low.flatten(0, 2), is_widened)
        return total.view(y.shape).movedim(-1, 1)

    def _base_alone(self, x: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            raise TunebookError(
                "no gradient can be computed while the adapter is off, since gradient "
                "checkpointing would repeat a pass with other layers than it had. Call backward "
                "once the adapter is on again"
            )
        output: torch.Tensor = self.base(x)
        return output

    def _add(self, rows: torch.Tensor, low: torch.Tensor, is_widened: bool) -> torch.Tensor:
        up = self.lora_B.weight.flatten(1).T
        if is_widened:
            return torch.addmm(rows.to(up.dtype), low, up, alpha=self.scale).to(rows.dtype)
        return torch.addmm(rows, low, up, alpha=self.scale)


def _is_autocast(x: torch.Tensor) -> bool:
    return x.is_meta or torch.is_autocast_enabled(x.device.type)


def is_transposed(layer: nn.Module) -> bool:
    """Whether it is transformers' Conv1D, a linear layer whose weight is (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def layers(model: nn.Module) -> Shapes:
    """Returns the shape (outputs, inputs, ...) of each layer that can have LoRA."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, layer in list(model.named_modules())[1:]:
        if isinstance(layer, NonDynamicallyQuantizableLinear):
            continue  # MultiheadAttention reads its weight, and never calls it
        if isinstance(layer, nn.Linear):
            shapes[name] = layer.out_features, layer.in_features
        elif isinstance(layer, nn.Conv2d) and (layer.groups, layer.padding_mode) == (1, "zeros"):
            shapes[name] = tuple(layer.weight.shape)
        elif is_transposed(layer):
            shapes[name] = tuple(layer.get_parameter("weight").shape[::-1])
    return shapes


def attach(model: nn.Module, state: State, layer_class: type[Adapted] = Adapted) -> None:
    """Freezes the model, and adds the adapter's layers in float32. A layer that the model holds
    under several names is replaced under each."""
    model.requires_grad_(False)
    adapted = {}
    for name, alpha in state.alphas.items():
        base = model.get_submodule(name)
        device = next(base.parameters()).device
        a, b = (torch.tensor(state.weights[name + end], device=device) for end in (A, B))
        adapted[base] = layer_class(base, a, b, alpha / len(a)).train(base.training)
    for name, base in list(model.named_modules(remove_duplicate=False)):
        if base in adapted:
            if isinstance(model.get_submodule(name.rpartition(".")[0]), nn.TransformerEncoderLayer):
                adapted[base].register_forward_pre_hook(_no_fast_path)
            model.set_submodule(name, adapted[base])


def _no_fast_path(*_: object) -> None:
    """In evaluation, torch's encoder layer reads its layers' weights unless one has a hook."""


def detach(model: nn.Module) -> None:
    """Takes every LoRA layer away. The model stays frozen."""
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if isinstance(layer, Adapted):
            model.set_submodule(name, layer.base)


@contextmanager
def switched_off(model: nn.Module, trained_in_full: Iterable[str] = ()) -> Iterator[None]:
    """Has each LoRA layer give its base's output. No pass is recorded meanwhile, so gradient
    checkpointing has none to repeat once the layers are on again."""
    adapted = {name: layer for name, layer in model.named_modules() if isinstance(layer, Adapted)}
    refuse_weights_beside_adapter([*trained_in_full, *trainable(model)], adapted)
    switched = [layer for layer in adapted.values() if not layer.is_off]
    for layer in switched:
        layer.is_off = True
    try:
        with torch.no_grad():
            yield
    finally:
        for layer in switched:
            del layer.is_off  # or it would count among the layer's settings


_MOST_FOLDED = 64_000_000  # weights, each of which is held twice meanwhile


@torch.no_grad()
def folded_convolutions(model: nn.Module, dtype: torch.dtype) -> dict[Adapted, torch.Tensor]:
    """Returns each convolution's weight with its update added, if they are few. That takes a tenth
    to a fifth off a small UNet's pass. A 16-bit weight would lose a small update to rounding."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, Adapted) and type(layer.base) is nn.Conv2d
        if type(layer.base.weight) is nn.Parameter and layer.base.weight.dtype == torch.float32
    ]
    if sum(layer.base.weight.numel() for layer in layers) > _MOST_FOLDED:
        return {}
    weights = {}
    for layer in layers:
        weight, down, up = layer.base.weight, layer.lora_A.weight, layer.lora_B.weight
        with torch.autocast(weight.device.type, enabled=False):
            update = (up.flatten(1) @ down.flatten(1)).view(weight.shape)
            weights[layer] = weight.clone().add_(update, alpha=layer.scale).to(dtype)
    return weights


@contextmanager
def folded(weights: Mapping[Adapted, torch.Tensor]) -> Iterator[None]:
    """Has these layers compute with what `folded_convolutions` gave."""
    for layer, weight in weights.items():
        vars(layer)["_folded"] = weight
    try:
        yield
    finally:
        for layer in weights:
            del vars(layer)["_folded"]


def named(model: nn.Module, tensors: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Returns some of a model's tensors under the names that they have with no LoRA layers."""
    adapted = {name for name, layer in model.named_modules() if isinstance(layer, Adapted)}
    found = {}
    for name, tensor in tensors:
        layer, _, key = name.rpartition(".base.")
        found[f"{layer}.{key}" if layer in adapted else name] = tensor
    return found


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return named(model, (pair for pair in model.named_parameters() if pair[1].requires_grad))


def unwrapped(model: nn.Module) -> nn.Module:
    """Returns the model that `torch.compile` was given, or any other model as it is."""
    return dict(model.named_children()).get("_orig_mod", model)


_MOST_LOST = 0.02  # the share of an update that may round away when it is merged
_INSTEAD = "Save the adapter by itself, with run.export(folder)"


class Mergeable(Adapted):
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
        return update.T if is_transposed(self.base) else update.view(self.base.weight.shape)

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
