"""The optimizers that a config names, float32 master weights, and any optimizer's state as
arrays."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from tunebook.backends import COUNT, MOMENTS, import_bitsandbytes, muon_scale
from tunebook.backends.torch import tensors
from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig, optimizer_args_for
from tunebook.training.task import Arrays


class Muon(torch.optim.Optimizer):
    """Moves each weight along the orthogonal matrix that is nearest to its Nesterov momentum. A
    weight is taken as a matrix with a row for each output. The momentum is the first of `betas`."""

    def __init__(
        self,
        weights: Iterable[Any],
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


_STRUCTURE = "structure"  # the JSON that says where each of the other arrays belongs


# Where these differ from the library's own defaults, they are what trainers of adapters advise.
_ADVISED: Mapping[str, Mapping[str, Any]] = {
    "adafactor": {"scale_parameter": False, "relative_step": False},
    "prodigy": {"decouple": True, "use_bias_correction": True, "safeguard_warmup": True},
}


def arguments(config: TrainingConfig) -> dict[str, Any]:
    """Returns what the config's optimizer is made with, but for its learning rate."""
    given = {"weight_decay": config.weight_decay, **_ADVISED.get(config.optimizer, {})}
    if config.optimizer != "adafactor":
        given["betas"] = config.betas
    return given | optimizer_args_for(config.optimizer, config.optimizer_args or {})


def named(rates: Mapping[nn.Parameter, float | None], config: TrainingConfig) -> Any:
    """Returns the config's optimizer, if possible from the library that other trainers use.
    `rates` has each weight, with its learning rate if that is not the config's."""
    given = arguments(config)
    given["lr"] = None if given.get("relative_step") else config.learning_rate
    by_rate: dict[float | None, list[nn.Parameter]] = {None: []}  # the config's group is the first
    for weight, rate in rates.items():
        by_rate.setdefault(rate, []).append(weight)
    groups = [
        {"params": weights, "lr": given["lr"] and (rate or given["lr"])}
        for rate, weights in by_rate.items()
        if weights
    ]
    if config.optimizer == "adamw8bit":
        import_bitsandbytes()
        from bitsandbytes.optim import AdamW8bit

        for weight in rates:  # its kernels walk raw memory, and take it to be in order
            weight.data = weight.data.contiguous()
        return AdamW8bit(groups, **given)
    if config.optimizer == "adafactor":
        from transformers import Adafactor

        return Adafactor(groups, **given)
    if config.optimizer == "prodigy":
        from prodigyopt import Prodigy

        return Prodigy(groups, **given)
    if config.optimizer == "muon":
        return Muon(groups, **given)
    is_fusable = all(each.device.type != "mps" and each.is_floating_point() for each in rates)
    return torch.optim.AdamW(groups, fused=is_fusable, **given)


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


def saved_moments(
    optimizer: Optimizer,
    weights: Mapping[str, nn.Parameter],
    step: int,
    array: Callable[[torch.Tensor], NDArray[Any]] = tensors.array,
) -> Arrays:
    """Returns the state of AdamW or Muon under the names that MLX reads too."""
    arrays: Arrays = {}
    for name, weight in weights.items():
        if weight_state := optimizer.state[weight]:  # a layer that the model never calls has none
            arrays |= {
                name + end: array(weight_state[end[1:]])
                for end in MOMENTS
                if end[1:] in weight_state
            }
            if (
                weight_state.get("step", step) != step
            ):  # as for an expert, which only some steps use
                arrays[name + COUNT] = tensors.array(weight_state["step"])
    return arrays


def restore_moments(
    optimizer: Optimizer, weights: Mapping[str, nn.Parameter], moments: Arrays, step: int
) -> None:
    for name, weight in weights.items():
        if name + MOMENTS[0] in moments:
            weight_state = {
                end[1:]: torch.tensor(moments[name + end])
                for end in MOMENTS
                if name + end in moments
            }
            if isinstance(optimizer, torch.optim.AdamW):
                device = weight.device if optimizer.defaults["fused"] else "cpu"
                weight_state["step"] = torch.tensor(
                    float(moments.get(name + COUNT, step)), device=device
                )
            optimizer.state[weight] = weight_state
    _match_layouts(optimizer)


def saved(
    optimizer: Optimizer, array: Callable[[torch.Tensor], NDArray[Any]] = tensors.array
) -> Arrays:
    """Returns any optimizer's whole `state_dict`."""
    arrays: Arrays = {}

    def encode(value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor) and value.is_sparse:  # uncoalesced, to keep its sums
            parts = [value._indices(), value._values(), list(value.shape)]
            return {"sparse": encode(parts, path)}
        if isinstance(value, torch.Tensor):
            arrays[path] = array(value)
            return {"tensor": [path, str(value.dtype).removeprefix("torch.")]}
        if isinstance(value, np.ndarray):
            arrays[path] = np.array(value, order="C")
            return {"array": path}
        if isinstance(value, Mapping):  # as pairs, since JSON would turn a number key into text
            return {"dict": [[key, encode(each, f"{path}.{key}")] for key, each in value.items()]}
        if isinstance(value, list | tuple):
            sequence = "list" if isinstance(value, list) else "tuple"
            return {sequence: [encode(each, f"{path}.{at}") for at, each in enumerate(value)]}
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


class MasterWeights:
    """The model computes with its own dtypes, and holds the masters only within `wide`. The
    parameters stay the same objects, so any optimizer that a user makes from them will do."""

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self.weights = [each for each in weights if each.dtype in (torch.bfloat16, torch.float16)]
        self._narrow = [each.data for each in self.weights]
        self._masters = _widened(self._narrow)
        self._gradients: dict[int, torch.Tensor] = {}

    @contextmanager
    def wide(self) -> Iterator[None]:
        """Gives each weight its master's values. Afterwards it has them rounded, and no
        gradient."""
        self._widen()
        try:
            yield
        finally:
            self._round()

    @contextmanager
    def narrow(self) -> Iterator[None]:
        """Within `wide`, gives the model its own dtypes for some passes. Afterwards each weight has
        the gradient that `collect` summed."""
        self._round()
        try:
            yield
            # A pass may itself change a weight, as a clamp or an embedding's `max_norm` does.
            for weight, master in zip(self.weights, self._masters, strict=True):
                torch.where(weight.data == master.to(weight.dtype), master, weight.data, out=master)
        finally:
            self._widen()

    def collect(self) -> None:
        """Adds a pass's gradients to sums in float32, where a 16-bit sum would lose its tail."""
        for at, weight in enumerate(self.weights):
            if weight.grad is None:
                continue
            if at in self._gradients:
                self._gradients[at] += weight.grad
            else:
                self._gradients[at] = weight.grad.float()
            weight.grad = None

    def _widen(self) -> None:
        for at, weight in enumerate(self.weights):
            weight.grad = None
            weight.data = self._masters[at]
            weight.grad = self._gradients.pop(at, None)

    def _round(self) -> None:
        for at, weight in enumerate(self.weights):
            weight.grad = None
            self._masters[at] = weight.data
            weight.data = self._narrow[at].copy_(weight.data)


def _widened(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Returns float32 copies that share memory just as the tensors do. A decoder whose weight is
    its encoder's transpose then gets both updates, as it would in a float32 model."""
    copies = {}
    for group in _overlapping(tensors):
        if len(group) == 1:
            copies[group[0]] = group[0].float()
            continue
        start, end = int(group[0].storage_offset()), max(map(_end, group))
        whole = group[0].as_strided((end - start,), (1,)).float()
        for each in group:
            offset = each.storage_offset() - start
            copies[each] = whole.as_strided(each.shape, each.stride(), offset)
    return [copies[each] for each in tensors]


def _overlapping(tensors: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    """Returns the tensors in groups whose stretches of one storage overlap, each in order."""
    groups: list[list[torch.Tensor]] = []
    latest: dict[object, list[torch.Tensor]] = {}  # by storage
    for each in sorted(tensors, key=lambda each: int(each.storage_offset())):
        is_ordinary = type(each) is torch.Tensor and each.layout == torch.strided and each.numel()
        address = each.untyped_storage().data_ptr() if is_ordinary else 0
        storage = (each.device, each.dtype, address) if address else id(each)
        if storage in latest and each.storage_offset() < max(map(_end, latest[storage])):
            latest[storage].append(each)
        else:
            latest[storage] = [each]
            groups.append(latest[storage])
    return groups


def _end(tensor: torch.Tensor) -> int:
    """Returns the place in its storage that follows a tensor's last number."""
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()) + reach + 1
