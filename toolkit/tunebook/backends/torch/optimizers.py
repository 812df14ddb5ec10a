"""The optimizers that a config names, and any optimizer's state as arrays, with no pickle."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from tunebook.backends import COUNT, MOMENTS
from tunebook.backends.offline import import_bitsandbytes
from tunebook.backends.torch import tensors
from tunebook.backends.torch.muon import Muon
from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig
from tunebook.training.task import Arrays

_STRUCTURE = "structure"  # the JSON that says where each of the other arrays belongs


def named(weights: Collection[nn.Parameter], config: TrainingConfig) -> Any:
    """Returns the config's optimizer, if possible from the library that other trainers use."""
    given: dict[str, Any] = {"lr": config.learning_rate, "weight_decay": config.weight_decay}
    if config.optimizer == "adamw8bit":
        import_bitsandbytes()
        from bitsandbytes.optim import AdamW8bit

        for weight in weights:  # its kernels walk raw memory, and take it to be in order
            weight.data = weight.data.contiguous()
        return AdamW8bit(weights, betas=config.betas, **given)
    if config.optimizer == "adafactor":
        from transformers import Adafactor

        return Adafactor(weights, scale_parameter=False, relative_step=False, **given)
    if config.optimizer == "prodigy":
        from prodigyopt import Prodigy

        advised = {"decouple": True, "use_bias_correction": True, "safeguard_warmup": True}
        return Prodigy(weights, betas=config.betas, **advised, **given)
    if config.optimizer == "muon":
        return Muon(weights, betas=config.betas, **given)
    is_fusable = all(each.device.type != "mps" and each.is_floating_point() for each in weights)
    return torch.optim.AdamW(weights, betas=config.betas, fused=is_fusable, **given)


def rate_used(optimizer: Any) -> float:
    """Returns the first group's learning rate in the last step. Some optimizers find their own."""
    group = optimizer.param_groups[0]
    if group.get("relative_step") and hasattr(optimizer, "_get_lr"):  # transformers' Adafactor
        states = [optimizer.state[each] for each in group["params"] if optimizer.state.get(each)]
        return float(np.mean([float(optimizer._get_lr(group, each)) for each in states] or 0))
    return float(group.get("lr") or 0) * float(group.get("d", 1))  # d is Prodigy's and D-Adapt's


def widen_state(optimizer: Optimizer, weights: Collection[nn.Parameter]) -> None:
    """Gives these weights' state float32, for a checkpoint that kept it in their 16 bits."""
    for state in filter(None, map(optimizer.state.get, weights)):
        for key, value in state.items():
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                state[key] = value.float()


def saved_moments(optimizer: Optimizer, weights: Mapping[str, nn.Parameter], step: int) -> Arrays:
    """Returns the state of AdamW or Muon under the names that MLX reads too."""
    arrays: Arrays = {}
    for name, weight in weights.items():
        if own := optimizer.state[weight]:  # a layer that the model never calls has none
            arrays |= {name + end: tensors.array(own[end[1:]]) for end in MOMENTS if end[1:] in own}
            if own.get("step", step) != step:  # as for an expert, which only some steps use
                arrays[name + COUNT] = tensors.array(own["step"])
    return arrays


def restore_moments(
    optimizer: Optimizer, weights: Mapping[str, nn.Parameter], moments: Arrays, step: int
) -> None:
    for name, weight in weights.items():
        if name + MOMENTS[0] in moments:
            own = {
                end[1:]: torch.tensor(moments[name + end])
                for end in MOMENTS
                if name + end in moments
            }
            if isinstance(optimizer, torch.optim.AdamW):
                device = weight.device if optimizer.defaults["fused"] else "cpu"
                own["step"] = torch.tensor(float(moments.get(name + COUNT, step)), device=device)
            optimizer.state[weight] = own
    _match_layouts(optimizer)


def saved(optimizer: Optimizer) -> Arrays:
    """Returns any optimizer's whole `state_dict`."""
    arrays: Arrays = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor) and value.is_sparse:  # uncoalesced, to keep its sums
            parts = [value._indices(), value._values(), list(value.shape)]
            return {"sparse": encode(parts, path)}
        if isinstance(value, torch.Tensor):
            arrays[path] = tensors.array(value)
            return {"tensor": [path, str(value.dtype).removeprefix("torch.")]}
        if isinstance(value, np.ndarray):
            arrays[path] = np.array(value, order="C")
            return {"array": path}
        if isinstance(value, Mapping):  # as pairs, since JSON would turn a number key into text
            return {"dict": [[key, encode(each, f"{path}.{key}")] for key, each in value.items()]}
        if isinstance(value, list | tuple):
            kind = "list" if isinstance(value, list) else "tuple"
            return {kind: [encode(each, f"{path}.{at}") for at, each in enumerate(value)]}
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        if isinstance(value, np.generic | bool | int | float | str | None):
            return value.item() if isinstance(value, np.generic) else value
        raise TunebookError(
            f"{type(optimizer).__name__} cannot be saved without pickle: {path} is a "
            f"{type(value).__name__}. Its state may hold tensors, numbers and text"
        )

    structure = json.dumps(encode(optimizer.state_dict(), "optimizer"))
    return arrays | {_STRUCTURE: np.frombuffer(structure.encode(), np.uint8)}


def restore(optimizer: Optimizer, arrays: Arrays) -> None:
    """Loads what `saved` returned. Before the first step, there is nothing to load."""

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": [path, dtype]}:
                return torch.tensor(arrays[path]).to(getattr(torch, dtype))
            case {"sparse": parts}:
                return torch.sparse_coo_tensor(*decode(parts), check_invariants=True)
            case {"array": path}:
                return np.array(arrays[path])
            case {"dict": pairs}:
                return {key: decode(each) for key, each in pairs}
            case {"list": items}:
                return list(map(decode, items))
            case {"tuple": items}:
                return tuple(map(decode, items))
            case {"dtype": name}:
                return getattr(torch, name)
        return value

    if _STRUCTURE not in arrays:
        return
    content = decode(json.loads(arrays[_STRUCTURE].tobytes()))
    optimizer.load_state_dict(content)
    # That cast every tensor to its weight's dtype, but an optimizer may keep a wider one.
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, weight in enumerate(weights):
        for key, value in content.get("state", {}).get(index, {}).items():
            if isinstance(value, torch.Tensor) and key in optimizer.state[weight]:
                optimizer.state[weight][key] = value.to(optimizer.state[weight][key].device)
    _match_layouts(optimizer)


def _match_layouts(optimizer: Optimizer) -> None:
    """A fused optimizer walks raw memory, so a weight's moments need its own layout."""
    for weight, state in optimizer.state.items():
        for key, value in state.items() if isinstance(weight, torch.Tensor) else ():
            is_dense = isinstance(value, torch.Tensor) and not value.is_sparse
            if is_dense and value.shape == weight.shape and key != "step":
                state[key] = torch.empty_like(weight, dtype=value.dtype).copy_(value)
