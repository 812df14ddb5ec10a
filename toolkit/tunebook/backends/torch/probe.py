"""A step's passes on torch, for inspection. They change nothing."""

import copy
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tunebook.backends import MicroBatches, mean_weight
from tunebook.backends.torch import lora, tensors
from tunebook.backends.torch.device import Kernels
from tunebook.backends.torch.passes import Context, backward, reading
from tunebook.training.streams import Floats
from tunebook.training.task import Task


class TorchProbe:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        parts: MicroBatches,
        whole: Mapping[str, Any],
        contexts: tuple[Context, Context],  # of the device, and of the forward pass
        scale: float,
        changed: Sequence[str],  # the frozen weights that training has changed
        kernels: Kernels,
    ) -> None:
        self.model, self._task, self._whole = model, task, whole
        self._micro_batches, self._parts = parts, list(parts)
        self._batch_order = np.argsort(parts.rows).tolist()
        (self._on_device, self._autocast), self._scale, self._changed = contexts, scale, changed
        self._kernels, self.mean_loss = kernels, math.nan
        self._before = tensors.Snapshot(model)

    def batch(self) -> Any:
        return self._task.batch(self.model, self._whole)

    def copy_model(self) -> None:
        """Frozen weights share their memory with the original's."""
        self._before.restore_values()
        parameters = lora.named(self.model, self.model.named_parameters())
        shared: dict[int, Any] = {
            id(each): nn.Parameter(each.data, requires_grad=False)
            for name, each in parameters.items()
            if type(each) is nn.Parameter and not each.requires_grad and name not in self._changed
        }
        for kept in _floats([list(vars(module).values()) for module in self.model.modules()]):
            if not kept.is_leaf:  # such as an activation that a layer keeps
                shared[id(kept)] = kept.detach().clone()
        gradients = {name: each.grad for name, each in lora.trainable(self.model).items()}
        self._set_gradients(dict.fromkeys(gradients))
        self.model = copy.deepcopy(self.model, shared)
        self._before = tensors.Snapshot(self.model)
        self._set_gradients(gradients)

    def forward(self) -> torch.Tensor:
        """Buffers that it writes to are put back only at the next pass, since a backward pass
        may need them."""
        self._begin_pass()
        try:
            with self._on_device():
                return torch.cat([self._losses(part) for part in self._parts])[self._batch_order]
        finally:
            self._before.restore_attributes()

    def gradient(self) -> tuple[Floats, dict[str, float]]:
        """Leaves the step's gradient on the weights. As in a step, float16's scale is halved for
        as long as the gradient overflows."""
        losses, norms = self._kernels.retried(self._gradient)
        while (
            self._scale > 1
            and np.isfinite(losses).all()
            and not np.isfinite([*norms.values()]).all()
        ):
            self._scale /= 2
            losses, norms = self._gradient()
        return losses, norms

    def _gradient(self) -> tuple[Floats, dict[str, float]]:
        weights, size = lora.trainable(self.model), self._task.config.batch_size
        with self._passing():
            passes = (self._task, self.model, self._autocast, self._scale)
            measured = [backward(*passes, part) for part in self._parts]
        outcome = reading(self._micro_batches, measured)()
        batch, self.mean_loss = self._micro_batches.batch, float(outcome.mean_loss())
        for gradient in (each.grad for each in weights.values() if each.grad is not None):
            gradient.div_(self._scale * (mean_weight(batch, outcome.metrics, size) or 1))
        return outcome.losses, {name: _norm(each) for name, each in weights.items()}

    def example_norms(self) -> Floats:
        norms, weights = [], lora.trainable(self.model)
        scale = max(self._scale / self._task.config.batch_size / 4, 1)
        with self._passing(keeps_gradients=True):
            for losses in map(self._losses, self._parts):
                for loss in losses:
                    self.model.zero_grad()
                    (loss * scale).backward(retain_graph=True)
                    norms.append(np.linalg.norm(list(map(_norm, weights.values()))) / scale)
        return np.array([norms[at] for at in self._batch_order], np.float32)

    def first_fault(self, is_backward: bool) -> tuple[str | None, str, list[int]]:
        return self._kernels.retried(partial(self._first_fault, is_backward))

    def _first_fault(self, is_backward: bool) -> tuple[str | None, str, list[int]]:
        found: list[tuple[str | None, str, list[int]]] = []
        batch_rows, first, count = self._micro_batches.rows, 0, 0

        def note(layer: str, stage: str, value: Any) -> None:
            for each in () if found else _floats(value):
                if (bad := ~each.detach().isfinite()).any():
                    has_rows = bad.shape[:1] == (count,)
                    rows = (
                        bad.reshape(count, -1).any(1).nonzero().flatten().tolist()
                        if has_rows
                        else []
                    )
                    found.append((layer, stage, sorted(batch_rows[first + row] for row in rows)))

        def watch(layer: str, _: nn.Module, given: Any, output: Any) -> None:
            if is_backward:
                for each in (each for each in _floats(output) if each.requires_grad):
                    each.register_hook(partial(note, layer, "gradient"))
            elif not all(each.isfinite().all() for each in _floats(output)):
                note(layer, "input", given[:1])
                note(layer, "output", output)

        with self._passing(keeps_gradients=True), ExitStack() as hooks:
            for name, module in self.model.named_modules():
                hook = partial(watch, name.removesuffix(".base") or "the model")
                hooks.enter_context(module.register_forward_hook(hook))
            for part in self._parts:
                count = len(part["weight"])
                losses = self._losses(part)
                if is_backward:
                    (losses * self._scale).sum().backward()
                first += count
            bad = [name for name, each in lora.trainable(self.model).items() if _is_bad(each)]
        otherwise = (bad[-1] if bad else None, "gradient") if is_backward else (None, "loss")
        return found[0] if found else (*otherwise, [])

    def _losses(self, part: Mapping[str, Any]) -> torch.Tensor:
        with self._autocast():
            losses: torch.Tensor = self._task.loss(self.model, part)[0]
        return losses.sum(1) if losses.ndim > 1 else losses

    @contextmanager
    def _passing(self, keeps_gradients: bool = False) -> Iterator[None]:
        """A pass in training mode moves BatchNorm's statistics, so they are put back."""
        before = {name: each.grad for name, each in lora.trainable(self.model).items()}
        self._begin_pass()
        self.model.zero_grad()
        try:
            with self._on_device(), torch.enable_grad():
                yield
        finally:
            self._before.restore()
            if keeps_gradients:
                self._set_gradients(before)

    def _begin_pass(self) -> None:
        """Takes a new snapshot, so that an attribute which the user has set since stays so."""
        self._before.restore_values()
        self._before = tensors.Snapshot(self.model)

    def _set_gradients(self, gradients: Mapping[str, Any]) -> None:
        for name, each in lora.trainable(self.model).items():
            each.grad = gradients[name]


def _floats(value: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(value)
    return [each for each in leaves if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _norm(weight: nn.Parameter) -> float:
    if (gradient := weight.grad) is None:
        return 0
    return float((gradient.coalesce().values() if gradient.is_sparse else gradient).float().norm())


def _is_bad(weight: nn.Parameter) -> bool:
    return not np.isfinite(_norm(weight))
