"""`frameworks.Framework` for a torch model. That interface says what each function does."""

import copy
import sys
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from tunebook.backends.torch import huggingface, lora, optimizers, tensors
from tunebook.backends.torch.mergeable import Mergeable, refuse_lossy_merge
from tunebook.errors import TunebookError
from tunebook.training import kinds
from tunebook.training.config import TrainingConfig
from tunebook.training.kinds import in_full
from tunebook.training.lora import uncompiled
from tunebook.training.task import State

# The parts of the interface that other modules define.
layers = lora.layers
trainable = lora.trainable
load = tensors.load
new_weights = huggingface.new_weights
changed_weights = huggingface.changed_weights
outside_all_linear = huggingface.outside_all_linear
on_fast_path = huggingface.on_fast_path
refuse_peft_layers = huggingface.refuse_peft_layers
peft_options = huggingface.peft_options

Tensor = torch.Tensor
LORA_LAYERS = "Linear, Conv2d and transformers' Conv1D"
_VALUES_AT_ONCE = 1 << 20  # that are widened to be summed
# Among the arguments of the functions that have dropout within them.
_PLACE_OF_DROPOUT = {"scaled_dot_product_attention": 4, "multi_head_attention_forward": 10}
_UNDO = "_before_lora"  # the attribute in which a model with our layers keeps an `_Undo`


@dataclass(frozen=True)
class _Undo:
    trainable: list[nn.Parameter]
    first_values: list[tuple[nn.Parameter, Tensor]]  # of the weights that train in full
    hooks: list[RemovableHandle]


def stored(model: nn.Module) -> dict[str, Tensor]:
    _keep_4_bit_layers_trainable(model)
    saved = {k: v for k, v in model.state_dict(keep_vars=True).items() if isinstance(v, Tensor)}
    for name in (k for k, v in saved.items() if nn.parameter.is_lazy(v) or v.is_meta):
        raise TunebookError(
            f"the model's {name} has no values yet; load it, or call the model once"
        )
    # A weight that two layers share has one name in a checkpoint.
    named = dict(model.named_parameters()) | tensors.buffers(model)
    return {name: tensor for name, tensor in named.items() if name in saved}


def _keep_4_bit_layers_trainable(model: nn.Module) -> None:
    """On a CPU with AVX512-BF16, bitsandbytes repacks a layer at its first pass in evaluation mode,
    for a kernel that passes no gradient. This prevents that, and undoes it where it has happened.
    bitsandbytes' own inverse leaves the scales transposed, unless they are quantised too."""
    for name, layer in model.named_modules():
        if "support_avx512bf16_for_cpu" not in vars(layer):
            continue
        vars(layer)["support_avx512bf16_for_cpu"] = False
        weight: Any = layer.weight
        if not hasattr(weight, "quant_state"):
            raise TunebookError(
                f"{name} is a 4-bit layer with a new weight, which bitsandbytes cannot run. Name "
                "every new layer in BitsAndBytesConfig's llm_int8_skip_modules"
            )
        if getattr(weight.quant_state, "packing_format_for_cpu", False):
            unpack = sys.modules["bitsandbytes.functional"]._convert_weight_packed_for_cpu_inverse
            weight.data, packing = unpack(weight.data, weight.quant_state)
            if packing.absmax.ndim == 2:
                packing.absmax = packing.absmax.T.flatten().float()


def weight_names(model: nn.Module) -> dict[str, str]:
    first = {weight: name for name, weight in model.named_parameters()}
    return {name: first[weight] for name, weight in model.named_parameters(remove_duplicate=False)}


def can_train(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and (weight.is_floating_point() or weight.is_complex())


def bit_sums(tensor: Tensor) -> list[Tensor]:
    if type(tensor.data) is not Tensor:  # torchao's and the like, which keep their values inside
        return []
    values = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    rows = values.flatten(0, -2) if values.ndim > 1 else values.reshape(1, values.numel())
    along_rows, along_columns = [], rows.new_zeros(rows.shape[1], dtype=torch.int32)
    for part in rows.split(_VALUES_AT_ONCE // max(rows.shape[1], 1) + 1):
        bits = part.float().view(torch.int32) if part.is_floating_point() else part.int()
        along_rows.append(bits.sum(1, dtype=torch.int32))
        along_columns += bits.sum(0, dtype=torch.int32)
    return [torch.cat(along_rows), along_columns]


def statistics(model: nn.Module) -> dict[str, Tensor]:
    """Returns the buffers, but for large ones that the model would not save, such as masks."""
    saved = stored(model)
    return {k: v for k, v in tensors.buffers(model).items() if k in saved or v.numel() < 1 << 20}


def snapshot(model: nn.Module, weights: Collection[str]) -> Callable[[], None]:
    buffers, device = tensors.Snapshot(model), next(model.parameters()).device
    copies = {
        name: weight.detach().to("cpu", copy=True)
        for name, weight in model.named_parameters()
        if name in weights
    }

    def restore() -> None:
        buffers.restore()
        load(model, copies)
        place(model, device)  # training may have moved the model

    return restore


def attach(model: nn.Module, state: State) -> None:
    if compiled := [name for name in state.alphas if name.endswith("._orig_mod")]:
        raise TunebookError(
            f"{uncompiled(compiled[0])} was compiled by itself, so LoRA around it would never be "
            "called. Compile the module that holds it instead"
        )
    weights = {name: model.get_parameter(name) for name in in_full(state.weights, state.alphas)}
    first = [(weight, weight.detach().to("cpu", copy=True)) for weight in weights.values()]
    inner = lora.unwrapped(model)
    savers = {inner, *(part for part in inner.modules() if hasattr(type(part), "save_pretrained"))}
    hooks = [saver.register_state_dict_pre_hook(refuse_lossy_merge) for saver in savers]
    vars(inner)[_UNDO] = _Undo(list(trainable(model).values()), first, hooks)
    owners = [
        (weight, layer, f"{path}.{key}")
        for path, layer in model.named_modules()
        for key, weight in layer.named_parameters(recurse=False)
    ]
    lora.attach(model, state, Mergeable)
    for layer in adapted(model).values():
        base, frozen = layer.base, layer.base.weight
        others = (name for weight, owner, name in owners if weight is frozen and owner is not base)
        layer.tied_to = next(others, "")
    for weight in weights.values():
        weight.requires_grad_(True)
    load(model, {name: state.weights[name] for name in weights})


def adapter_off(model: nn.Module) -> AbstractContextManager[None]:
    # A weight that was trained in full stays changed, though it may have been frozen since.
    undo = vars(lora.unwrapped(model)).get(_UNDO)
    changed = {id(weight) for weight, _ in undo.first_values} if undo else set()
    trained = ((name, weight) for name, weight in model.named_parameters() if id(weight) in changed)
    return lora.switched_off(model, lora.named(model, trained))


def adapted(model: nn.Module) -> dict[str, Mergeable]:
    return {name: each for name, each in model.named_modules() if isinstance(each, Mergeable)}


def detach(model: nn.Module) -> State | None:
    """Weights that trained in full keep their values if the user has loaded another model's."""
    undo: _Undo | None = vars(lora.unwrapped(model)).pop(_UNDO, None)
    if undo is None:
        return None
    added = adapted(model)
    weights = {
        f"{path}.{name}.weight": tensors.array(factor)
        for path, layer in added.items()
        for name, factor in layer.factors.items()
    }
    alphas = {
        path: layer.scale * kinds.rank_of(kinds.layer_shapes(weights, path))
        for path, layer in added.items()
    }
    lora.detach(model)
    names = {weight: name for name, weight in model.named_parameters()}
    first = {names[weight]: value for weight, value in undo.first_values if weight in names}
    weights |= {name: tensors.array(model.get_parameter(name)) for name in first}
    if not any(layer.is_overwritten for layer in added.values()):
        load(model, {k: v for k, v in first.items() if v.shape == weights[k].shape})
    for weight, _ in undo.first_values:
        weight.requires_grad_(False)
    for weight in undo.trainable:
        weight.requires_grad_(True)
    for hook in undo.hooks:
        hook.remove()
    kind = next((layer.kind for layer in added.values()), kinds.LORA)
    return State(weights, alphas=alphas, kind=kind)


def place(model: nn.Module, device: torch.device) -> None:
    """Moves the model to the device, unless its owner has spread it over several."""
    _keep_4_bit_layers_trainable(model)
    if len({weight.device for weight in model.parameters()}) == 1:
        model.to(device)


def device_of(model: nn.Module) -> str:
    device = next(model.parameters()).device
    return {"cpu": "auto", "mps": "mps"}.get(device.type, str(device))


def is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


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
    if isinstance(value, Tensor):
        return tensors.uploaded(value, device)
    if isinstance(value, UserDict):  # a tokenizer's output
        moved = copy.copy(value)
        moved.data = _moved(value.data, device)
        return moved
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        parts = [_moved(each, device) for each in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    return value


def with_last_gradient(model: nn.Module, loss: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the loss, and a few columns of its gradient for the last trainable matrix. Nothing
    before that layer is recorded, so it takes little more memory than an evaluation."""
    *_, (name, weight) = ((k, v) for k, v in trainable(model).items() if v.ndim > 1)
    layer = model.get_submodule(kinds.split_name(name)[0])

    def record(*_: object) -> None:
        torch.set_grad_enabled(True)

    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        with layer.register_forward_pre_hook(record):
            value = loss()
        (gradient,) = torch.autograd.grad(value, weight)
    return value.detach(), gradient.flatten(1)[:, :16]


class _NoDropout(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name in _PLACE_OF_DROPOUT:
            place = _PLACE_OF_DROPOUT[name]
            if len(args) > place:
                args = (*args[:place], 0.0, *args[place + 1 :])
            else:
                kwargs["dropout_p"] = 0.0
        return function(*args, **kwargs)


@contextmanager
def without_dropout(model: nn.Module) -> Iterator[None]:
    # These draw their random numbers themselves, as timm's DropPath does.
    layers = [
        layer
        for layer in model.modules()
        if layer.training and ("Drop" in type(layer).__name__ or isinstance(layer, nn.RNNBase))
    ]
    rates = {layer: layer.dropout for layer in layers if isinstance(layer, nn.RNNBase)}
    # The backward pass of a checkpointed block would compute it again, with its dropout.
    blocks = [each for each in model.modules() if vars(each).get("gradient_checkpointing") is True]
    try:
        for layer in layers:  # cuDNN has no gradient for a recurrent layer in evaluation mode
            vars(layer).update({"dropout": 0.0} if layer in rates else {"training": False})
        for block in blocks:
            vars(block)["gradient_checkpointing"] = False
        with _NoDropout():
            yield
    finally:
        for layer in layers:
            vars(layer).update({"dropout": rates[layer]} if layer in rates else {"training": True})
        for block in blocks:
            vars(block)["gradient_checkpointing"] = True


@contextmanager
def watching_outputs(model: nn.Module) -> Iterator[list[Any]]:
    outputs: list[Any] = []
    with ExitStack() as hooks:
        for layer in model.modules():
            if hasattr(type(layer), "save_pretrained"):
                hook = layer.register_forward_hook(lambda *call: outputs.append(call[-1]))
                hooks.enter_context(hook)
        yield outputs


def is_disconnected(losses: Tensor) -> bool:
    return torch.is_grad_enabled() and not losses.requires_grad


def repeated(value: Any, count: int) -> Tensor:
    numbers = torch.as_tensor(value)
    numbers = numbers if numbers.is_floating_point() else numbers.float()
    return numbers.flatten() if numbers.numel() == count else numbers.mean().expand(count)


def parameters(model: nn.Module) -> Any:
    return list(trainable(model).values())


def named_optimizer(model: nn.Module, config: TrainingConfig) -> Any:
    def densify(*_: object) -> None:
        for weight in (each for each in weights if each.grad is not None and each.grad.is_sparse):
            weight.grad = weight.grad.to_dense()

    weights = parameters(model)
    optimizer = optimizers.named(dict.fromkeys(weights), config)
    optimizer.register_step_pre_hook(densify)  # for an embedding with sparse=True
    return optimizer


def is_optimizer(value: object) -> bool:
    return isinstance(value, torch.optim.Optimizer)


def is_unbound_optimizer(value: object) -> bool:
    """A torch optimizer holds the weights that it was made from."""
    return False


def groups(optimizer: Any) -> list[dict[str, Any]]:
    return [group | {"params": len(group["params"])} for group in optimizer.param_groups]


def set_rate(optimizer: Any, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def left_out(optimizer: Any, model: nn.Module) -> list[str]:
    held = {id(weight): weight for group in optimizer.param_groups for weight in group["params"]}
    if held.keys() - set(map(id, model.parameters())):
        raise TunebookError(
            "the optimizer has a weight that is not in the model, so no checkpoint would hold it. "
            "Make it a parameter of the model"
        )
    return [name for name, weight in trainable(model).items() if id(weight) not in held]


def frozen_groups(optimizer: Any, model: nn.Module) -> list[dict[str, Tensor]]:
    names = {weight: name for name, weight in lora.named(model, model.named_parameters()).items()}
    return [
        {names[weight]: weight for weight in group["params"]}
        for group in optimizer.param_groups
        if not any(weight.requires_grad for weight in group["params"])
    ]
