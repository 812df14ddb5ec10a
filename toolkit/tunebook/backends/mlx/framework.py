"""`frameworks.Framework` for an MLX model. That interface says what each function does."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_map, tree_map_with_path

from tunebook.backends.frameworks import as_array
from tunebook.backends.mlx import learner, tensors
from tunebook.backends.mlx.layers import (
    Adapted,
    attach_lora,
    detach_lora,
    lora_layers,
    switched_off,
)
from tunebook.errors import TunebookError, warn
from tunebook.training.config import TrainingConfig
from tunebook.training.kinds import LORA, A, B, in_full
from tunebook.training.task import State

# The parts of the interface that other modules define.
layers = lora_layers
load = tensors.load

Tensor = mx.array
LORA_LAYERS = "Linear and QuantizedLinear"
_UNDO = "_before_lora"  # the attribute in which a model with our layers keeps what it was


def trainable(model: nn.Module) -> dict[str, Tensor]:
    return tensors.flat(model.trainable_parameters())


def stored(model: nn.Module) -> dict[str, Tensor]:
    return tensors.flat(model.parameters())


def bit_sums(tensor: Tensor) -> list[Tensor]:
    rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor.reshape(1, tensor.size)
    bits = rows.astype(mx.float32).view(mx.int32) if can_train(rows) else rows.astype(mx.int32)
    return [bits.sum(1), bits.sum(0)]


def statistics(model: nn.Module) -> dict[str, Tensor]:
    """Returns BatchNorm's. MLX does not tell other buffers from frozen weights."""
    return {name: each for name, each in stored(model).items() if "running_" in name}


def snapshot(model: nn.Module, weights: Collection[str]) -> Callable[[], None]:
    """An array never changes, so every weight comes back, and none needs a copy."""
    return tensors.snapshot(model)


def weight_names(model: nn.Module) -> dict[str, str]:
    """Returns each weight's name in a checkpoint, by its name in the model, which is the same."""
    return {name: name for name in stored(model).keys() - statistics(model).keys()}


def can_train(weight: Tensor) -> bool:
    return bool(mx.issubdtype(weight.dtype, mx.inexact))


def new_weights(model: nn.Module) -> tuple[list[str], list[str]]:
    """MLX does not mark the weights that it has loaded."""
    return [], []


def changed_weights(model: nn.Module, known: Collection[str]) -> tuple[list[str], bool]:
    """An MLX model does not name the files that it came from."""
    return [], True


def outside_all_linear(model: nn.Module) -> list[str]:
    """Returns the layers that have mlx-lm's name for the one that gives the logits."""
    return [name for name in layers(model) if name.rpartition(".")[2] == "lm_head"]


class _Watched(Adapted):
    """A LoRA layer that notes whether it has been "called", and its weight "read"."""

    def __init__(self, base: nn.Module, a: Tensor, b: Tensor, scale: float) -> None:
        super().__init__(base, a, b, scale)
        self.uses: set[str] = set()

    @property
    def up(self) -> Tensor:
        return self.lora_B["weight"]

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            self.uses.add("read")
        return super().__getattr__(name)

    def __call__(self, x: Tensor) -> Tensor:
        self.uses.add("called")
        return super().__call__(x)


def attach(model: nn.Module, state: State) -> None:
    names, weights = in_full(state.weights, state.alphas), stored(model)
    if inside := [name for name in names if name.rpartition(".")[0] in state.alphas]:
        raise TunebookError(
            f"also_train: {inside[0]} is in a layer that gets LoRA, which on MLX stays frozen. "
            "Leave it out, or name its whole layer"
        )
    before = list(trainable(model)), {name: weights[name] for name in names}
    attach_lora(model, state, _Watched)
    vars(model)[_UNDO] = before
    _unfreeze(model, names)
    load(model, {name: state.weights[name] for name in names})


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    # A weight that was trained in full stays changed, though it may have been frozen since.
    _, first_values = vars(model).get(_UNDO, ((), {}))
    return switched_off(model, first_values)


def adapted(model: nn.Module) -> dict[str, _Watched]:
    return {name: each for name, each in model.named_modules() if isinstance(each, _Watched)}


def detach(model: nn.Module) -> State | None:
    if _UNDO not in vars(model):
        return None
    (names, first), added = vars(model).pop(_UNDO), adapted(model)
    weights = {k + A: tensors.array(v.lora_A["weight"]) for k, v in added.items()}
    weights |= {k + B: tensors.array(v.lora_B["weight"]) for k, v in added.items()}
    detach_lora(model)
    trained = {name: each for name, each in stored(model).items() if name in first}
    weights |= {name: tensors.array(each) for name, each in trained.items()}
    load(model, {name: first[name] for name, v in trained.items() if v.shape == first[name].shape})
    model.freeze()
    _unfreeze(model, names)
    return State(
        weights, alphas={k: v.scale * len(weights[k + A]) for k, v in added.items()}, kind=LORA
    )


def _unfreeze(model: nn.Module, names: Sequence[str]) -> None:
    """A module freezes a list or a dict of arrays as one, under its attribute's name."""
    for path, module in model.named_modules():
        start = f"{path}." if path else ""
        keys = [name.removeprefix(start).split(".")[0] for name in names if name.startswith(start)]
        if keys:
            nn.Module.unfreeze(module, keys=keys, recurse=False)


def place(model: nn.Module, device: mx.Device) -> None:
    """MLX's arrays belong to no device. A model large enough to feel it is told if MLX is slow."""
    if sum(weight.size for weight in stored(model).values()) > 10**6:
        for message in learner.advice():
            warn(message)


def device_of(model: nn.Module) -> str:
    return "auto"


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def stack(values: Sequence[Any]) -> Tensor:
    if all(isinstance(each, Tensor) for each in values):
        return mx.stack(list(values))
    if isinstance(values[0], bool | int | float | list):
        return mx.array(list(values))
    return mx.array(np.stack([as_array(each) for each in values]))


def call(loss: Callable[..., Any], model: nn.Module, batch: Any, config: TrainingConfig) -> Any:
    """MLX has no autocast. For bfloat16, the loss gets narrow copies of the weights and the batch,
    and the model keeps its own. BatchNorm's statistics stay as they are."""
    is_auto = config.precision == "auto" and mx.default_device() == mx.gpu
    if config.precision != "bfloat16" and not is_auto:
        return loss(model, batch)

    def narrow(value: Any) -> Any:
        is_wide = isinstance(value, Tensor) and value.dtype == mx.float32
        return value.astype(mx.bfloat16) if is_wide else value

    weights = {name: each for name, each in stored(model).items() if "running_" not in name}

    def put(values: Mapping[str, Any]) -> None:
        model.update(tree_map_with_path(lambda k, old: values.get(k, old), model.parameters()))

    put(tree_map(narrow, weights))
    try:
        return loss(model, tree_map(narrow, batch))
    finally:
        put(weights)


def with_last_gradient(model: nn.Module, loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the loss, and a few columns of its gradient for the last trainable matrix."""
    *_, (name, weight) = (each for each in trainable(model).items() if each[1].ndim > 1)

    def put(value: Tensor) -> None:
        model.update(tree_map_with_path(lambda k, v: value if k == name else v, model.parameters()))

    def loss_at(value: Tensor) -> Tensor:
        put(value)
        return loss()

    try:
        value, gradient = mx.value_and_grad(loss_at)(weight)
    finally:
        put(weight)
    return value, gradient.flatten(1)[:, :16]


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    layers = [each for each in model.modules() if each.training and "Drop" in type(each).__name__]
    for layer in layers:
        layer.eval()
    try:
        yield
    finally:
        for layer in layers:
            layer.train()


def watching_outputs(model: nn.Module) -> AbstractContextManager[list[Any]]:
    return nullcontext([])


def is_disconnected(losses: Tensor) -> bool:
    """MLX cannot tell."""
    return False


def repeated(value: Any, count: int) -> Tensor:
    numbers = (value if isinstance(value, Tensor) else mx.array(value)).astype(mx.float32)
    return numbers.flatten() if numbers.size == count else mx.broadcast_to(numbers.mean(), [count])


def parameters(model: nn.Module) -> Any:
    return model.trainable_parameters()


def named_optimizer(model: nn.Module, config: TrainingConfig) -> Any:
    return learner.named(config)


def is_optimizer(value: object) -> bool:
    return isinstance(value, optimizers.Optimizer)


def is_unbound_optimizer(value: object) -> bool:
    """An MLX optimizer is given the weights at each update."""
    return is_optimizer(value)


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """Returns each optimizer's settings, with its rate as `lr`. One that has a schedule of its own
    has no rate."""
    found = []
    for each in learner.groups(optimizer):
        is_set = "learning_rate" in each.state and "learning_rate" not in each._schedulers
        # The shortest decimal that gives this float32, which is what was typed.
        rate = float(str(np.float32(each.learning_rate.item()))) if is_set else None
        schedules = {
            f"schedule of {name}": [f"{at(mx.array(10**power)).item():.4g}" for power in range(5)]
            for name, at in each._schedulers.items()
        }
        found.append({**vars(each), **schedules, "class": type(each).__name__, "lr": rate})
    return found


def set_rate(optimizer: Any, rate: float) -> None:
    optimizer.learning_rate = rate


def left_out(optimizer: Any, model: nn.Module) -> list[str]:
    """An MLX optimizer is given every trainable weight."""
    return []


def frozen_groups(optimizer: Any, model: nn.Module) -> list[dict[str, Tensor]]:
    """Returns the weights, by name, of each part of a MultiOptimizer that has nothing to train."""
    filters = getattr(optimizer, "filters", [])
    parts: list[dict[str, Tensor]] = [{} for _ in filters]
    for name, weight in stored(model).items() if filters else ():
        parts[next(at for at, takes in enumerate(filters) if takes(name, weight))][name] = weight
    trained = trainable(model)
    return [part for part in parts if trained.keys().isdisjoint(part)]


def refuse_peft_layers(model: nn.Module, has_targets: bool) -> None:
    """peft has no layers for MLX."""


def on_fast_path(model: nn.Module, layers: Iterable[str]) -> list[str]:
    """MLX's encoder layer always calls its layers."""
    return []


def peft_options(model: nn.Module, state: State) -> dict[str, Any]:
    return {"fan_in_fan_out": False} if state.kind else {}
