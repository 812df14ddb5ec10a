"""What `tb.train` needs to know of a torch model. `on_mlx` has the same functions."""

import json
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tunebook.backends.torch import lora, optimizers, tensors
from tunebook.backends.torch.lora import layers, trainable
from tunebook.backends.torch.tensors import load
from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig
from tunebook.training.lora import A, B
from tunebook.training.task import State

__all__ = ["layers", "load", "trainable"]
Tensor = torch.Tensor
LORA_LAYERS = "Linear, Conv2d and transformers' Conv1D"


def stored(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and buffers that the model would save."""
    own = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    for name in (k for k, v in own.items() if nn.parameter.is_lazy(v) or v.is_meta):
        raise TunebookError(
            f"the model's {name} has no values yet; load it, or call the model once"
        )
    # A weight that two layers share has one name in a checkpoint.
    named = dict(model.named_parameters()) | tensors.buffers(model)
    return {name: tensor for name, tensor in named.items() if name in own}


def statistics(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers, but for large ones that the model would not save, such as masks."""
    own = stored(model)
    return {k: v for k, v in tensors.buffers(model).items() if k in own or v.numel() < 1 << 20}


def home(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def changeable(model: nn.Module, with_weights: bool) -> dict[str, Tensor]:
    """Returns copies of the values that training would change."""
    own = tensors.buffers(model) | (trainable(model) if with_weights else {})
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in own.items()}


def attach(model: nn.Module, state: State) -> None:
    vars(model)["_trainable_without_lora"] = list(trainable(model))
    lora.attach(model, state)
    for layer in model.modules():
        if isinstance(layer, lora.Adapted):
            layer.register_state_dict_post_hook(_merged)  # type: ignore[no-untyped-call]


def _merged(layer: Any, saved: dict[str, Any], prefix: str, metadata: object) -> None:
    """Has `state_dict`, and so `save_pretrained`, give the plain model with its update added. A
    weight that is quantised or computed cannot take one, and keeps its factors beside it."""
    weight = saved.get(f"{prefix}base.weight")
    if weight is None or type(layer.base.weight) is not nn.Parameter:
        return
    a, b = (saved.pop(prefix + end[1:]).detach().flatten(1) for end in (A, B))
    for name in [name for name in saved if name.startswith(f"{prefix}base.")]:
        saved[prefix + name.removeprefix(f"{prefix}base.")] = saved.pop(name)
    update = layer.scale * b @ a
    update = update.T if lora.is_transposed(layer.base) else update.view(weight.shape)
    saved[f"{prefix}weight"] = (weight.detach() + update).to(weight.dtype)


def detach(model: nn.Module) -> State | None:
    """Undoes `attach`, and returns the adapter that the model had."""
    if (names := vars(model).pop("_trainable_without_lora", None)) is None:
        return None
    adapted = {k: v for k, v in model.named_modules() if isinstance(v, lora.Adapted)}
    weights = {k + A: tensors.array(v.lora_A.weight) for k, v in adapted.items()}
    weights |= {k + B: tensors.array(v.lora_B.weight) for k, v in adapted.items()}
    lora.detach(model)
    for name in names:
        model.get_parameter(name).requires_grad_(True)
    return State(weights, alphas={k: v.scale * len(v.lora_A.weight) for k, v in adapted.items()})


def place(model: nn.Module, device: torch.device) -> None:
    """Moves the model to the device, unless its owner has spread it over several."""
    if len({weight.device for weight in model.parameters()}) == 1:
        model.to(device)


def device_of(model: nn.Module) -> str:
    """Returns the device that a model is on already, or "auto" for the CPU."""
    device = next(model.parameters()).device
    return {"cpu": "auto", "mps": "mps"}.get(device.type, str(device))


def stack(values: Sequence[Any]) -> Tensor:
    if isinstance(values[0], bool | int | float | list):
        return torch.tensor(values)
    return torch.stack(
        [each if isinstance(each, Tensor) else torch.tensor(each) for each in values]
    )


def call(loss: Callable[..., Any], model: nn.Module, batch: Any, config: TrainingConfig) -> Any:
    """Calls the loss with the batch on the model's device. The learner has set the precision."""
    device = next(model.parameters()).device

    return loss(model, batch if device.type == "cpu" else _moved(batch, device))


def _moved(value: Any, device: torch.device) -> Any:
    if hasattr(value, "to"):  # a tensor, or a tokenizer's output
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        parts = [_moved(each, device) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def is_disconnected(losses: Tensor) -> bool:
    return torch.is_grad_enabled() and not losses.requires_grad


def repeated(value: Any, count: int) -> Tensor:
    """Returns `count` floats from as many numbers, or from the mean of any other amount."""
    numbers = torch.as_tensor(value)
    numbers = numbers if numbers.is_floating_point() else numbers.float()
    return numbers.flatten() if numbers.numel() == count else numbers.mean().expand(count)


def parameters(model: nn.Module) -> Any:
    """Returns what an optimizer is made from."""
    return list(trainable(model).values())


def named_optimizer(model: nn.Module, config: TrainingConfig) -> Any:
    def densify(*_: object) -> None:
        for weight in (each for each in weights if each.grad is not None and each.grad.is_sparse):
            weight.grad = weight.grad.to_dense()

    optimizer = optimizers.named(weights := parameters(model), config)
    optimizer.register_step_pre_hook(densify)  # for an embedding with sparse=True
    return optimizer


def is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def groups(optimizer: Any) -> list[dict[str, Any]]:
    """Returns each parameter group's settings, with its rate as `lr`."""
    return [group | {"params": len(group["params"])} for group in optimizer.param_groups]


def set_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def left_out(optimizer: Any, model: nn.Module) -> list[str]:
    """Returns the trainable weights that the optimizer lacks. Raises if it has any others."""
    held = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    if held.keys() - set(map(id, model.parameters())):
        raise TunebookError(
            "the optimizer has a weight that is not in the model, so no checkpoint would hold it. "
            "Make it a parameter of the model"
        )
    return [name for name, weight in trainable(model).items() if id(weight) not in held]


def peft_options(model: Any, adapted: Collection[str]) -> dict[str, Any]:
    """Returns what an export to peft needs besides the weights, or nothing if there can be none."""
    if adapted:
        return {"fan_in_fan_out": any(lora.is_transposed(model.get_submodule(k)) for k in adapted)}
    peft = sys.modules.get("peft")
    if not peft or not isinstance(model, peft.PeftModel):
        return {}
    active, ours = model.active_adapter, {v.data_ptr(): k for k, v in trainable(model).items()}
    saved = peft.get_peft_model_state_dict(model, adapter_name=active, save_embedding_layers=False)
    names = {ours.get(weight.data_ptr()): name for name, weight in saved.items()}
    config = json.loads(json.dumps(model.peft_config[active].to_dict(), default=sorted))
    return {"config": config, "weight_names": names} if names.keys() == {*ours.values()} else {}
