"""One optimizer step on torch, the state that it changes, and the same passes for inspection."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from tunebook.backends import (
    ON_BOTH,
    MicroBatches,
    attributes,
    averaging_over,
    mean_weight,
    row_weights,
)
from tunebook.backends.memory import naming_exhaustion
from tunebook.backends.torch import distributed, lora, optimizers, tensors
from tunebook.backends.torch.device import (
    Kernels,
    choose_device,
    choose_precision,
    describe,
    undisturbed,
)
from tunebook.backends.torch.optimizers import MasterWeights
from tunebook.training.schedule import group_rate
from tunebook.training.streams import Floats
from tunebook.training.task import LOSS_WEIGHT, Arrays, Outcome, State, Task

# float16 rounds small gradients to zero, so its loss is scaled up by as much as does not overflow.
_LOSS_SCALE = "loss_scale"  # its name in the optimizer's state
_LARGEST_SCALE = 2.0**16
_GROW_EVERY = 200  # steps
_HAS_MASTERS = "has_master_weights"  # in the optimizer's state, which is then float32
_IN_GROUPS = ("weight_decay", "betas")  # the settings that a branch may change within an optimizer
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


class TorchLearner:
    def __init__(self, task: Task, state: State, step: int) -> None:
        self._task, self._config = task, task.config
        self._kind, self._alphas, self._steps = state.kind, state.alphas, step
        self._device = choose_device(task.config.device)
        self._precision = choose_precision(task.config.precision, self._device)
        self._kernels = Kernels(self._device, task.config.deterministic, task.inexact)

        with undisturbed(), self._on_device():
            self._model = task.build(state, self._device, getattr(torch, self._precision))
        self._weights = lora.trainable(self._model)
        self._masters = MasterWeights(self._weights.values())
        # A user's model may compute in float16 by itself, whatever the precision.
        dtypes = set() if task.is_pure else {each.dtype for each in self._model.parameters()}
        self._is_scaled = self._precision == "float16" or torch.float16 in dtypes
        scale = state.optimizer.get(_LOSS_SCALE, [_LARGEST_SCALE])[0]
        self._scale, self._mean_weight = float(scale) if self._is_scaled else 1.0, 1.0
        # A checkpoint holds the buffers that differ from these, or that an earlier one held.
        buffers = tensors.buffers(self._model)
        self._unchanged = {k: v.clone() for k, v in buffers.items() if k not in state.buffers}
        self._first_attributes = tensors.layer_attributes(self._model)
        self._held_attributes = state.attributes
        # Code that is not pure may change frozen weights too, as a moving average does.
        self._frozen = {} if task.is_pure else self._marks()
        self._frozen |= dict.fromkeys(self._frozen.keys() & state.buffers.keys())
        self._average: list[torch.Tensor] = []
        self.assign(state.weights | state.buffers | state.attributes)
        with self._masters.wide():
            tensors.load(self._model, state.unaveraged)
        self.reconfigure(task, state.optimizer, step)

    def reconfigure(self, task: Task, optimizer: Arrays, step: int) -> None:
        with self._masters.wide():
            self._make_optimizer(task, optimizer, step)

    def _make_optimizer(self, task: Task, optimizer: Arrays, step: int) -> None:
        changed = [k for k in _IN_GROUPS if getattr(task.config, k) != getattr(self._config, k)]
        self._task, self._config = task, task.config
        if task.optimizer:
            self._optimizer = task.optimizer(self._model)
        else:
            self._optimizer = optimizers.named(self._weights.values(), task.config)
        self._peaks = [group.get("lr") for group in self._optimizer.param_groups]
        if self._is_portable:
            optimizers.restore_moments(self._optimizer, self._weights, optimizer, step)
            return
        optimizers.restore(self._optimizer, optimizer)  # which has its settings too
        if _HAS_MASTERS not in optimizer:
            optimizers.widen_state(self._optimizer, self._masters.weights)
        for group in self._optimizer.param_groups if optimizer else ():
            group.update({key: getattr(task.config, key) for key in changed if key in group})

    @property
    def _is_portable(self) -> bool:
        """Whether the optimizer's state is kept in the form that MLX reads too."""
        return not self._task.optimizer and self._config.optimizer in ON_BOTH

    def probe(self, batch: Arrays) -> "TorchProbe":
        count = len(batch["weight"])
        parts = self._micro_batches(averaging_over(count, batch, self._config))
        (whole,) = MicroBatches(batch, count, self._tensor)
        contexts, changed = (self._on_device, self._autocast), list(self.state().buffers)
        return TorchProbe(
            self._task, self._model, parts, whole, contexts, self._scale, changed, self._kernels
        )

    def environment(self) -> dict[str, str]:
        is_cuda = self._device.type == "cuda"
        is_narrow = self._masters.weights or (self._is_scaled and self._precision != "float16")
        return {
            "backend": "torch",
            "torch": version("torch"),
            "device": describe(self._device),
            "precision": self._precision,
            **({"deterministic": str(self._config.deterministic)} if is_cuda else {}),
            "micro_batch_size": str(self._config.slice_size),
            "workers": str(self._config.workers),
            "shard": str(distributed.is_sharded(self._config)),
            **({"the LoRA code": "Tunebook's"} if self._kind else {}),
            **({"updates of a 16-bit model": "float32"} if is_narrow else {}),
            **self._task.environment,
        }

    def step(self, batch: Arrays, rate: float) -> Outcome:
        self._steps += 1
        if not distributed.is_joined(self._config):  # a worker has only a share, already weighted
            batch = averaging_over(len(batch["weight"]), batch, self._config)
        rates = [peak and group_rate(self._config, rate, float(peak)) for peak in self._peaks]
        for group, its_rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = its_rate
        with self._on_device(), torch.enable_grad(), self._masters.wide():
            outcome = self._scaled_gradients(batch) if self._is_scaled else self._gradients(batch)
            if isinstance(self._optimizer, torch.optim.LBFGS):  # it tries several weights a step
                self._optimizer.step(lambda: float(self._gradients(batch).mean_loss()))
            else:
                with self._kernels.updating():
                    self._optimizer.step()
            self._clear_gradients()
            if self._average:
                current = [weight.detach() for weight in self._weights.values()]
                torch._foreach_lerp_(self._average, current, 1 - self._config.ema_decay)
            if distributed.is_joined(self._config) and self._model.training:
                if not self._task.is_pure:
                    changed = self._attributes_beside(tensors.buffers(self._model))
                    distributed.share_attributes(self._model, changed, self._device)
                distributed.share_buffers(self._model)
        return replace(outcome, learning_rate=optimizers.rate_used(self._optimizer))

    def evaluate(self, batch: Arrays) -> Outcome:
        with self.evaluating() as model:
            parts = self._micro_batches(batch, self._evaluation_scale())
            return parts.joined([outcome_of(*self._task.loss(model, part)) for part in parts])

    def apply(self, function: Callable[[Any, Mapping[str, Any]], Any], batch: Arrays) -> Floats:
        with self.evaluating() as model:
            parts = MicroBatches(batch, self._config.slice_size, self._tensor)
            outputs = [function(model, part) for part in parts]
            return tensors.array(torch.cat(outputs))

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        # Where nothing can change, a sampler's many passes need not walk the model.
        is_fixed = self._task.is_pure and not self._model.training
        modes = {} if is_fixed else {module: module.training for module in self._model.modules()}
        before = None if is_fixed else tensors.Snapshot(self._model)
        if any(modes.values()):
            self._model.eval()
        self._swap_with_average()
        try:
            with self._on_device(), self._kernels.evaluating(), torch.no_grad(), self._autocast():
                yield self._model
        finally:
            self._swap_with_average()
            for module, mode in modes.items():
                if module.training != mode:
                    module.training = mode
            if before:
                before.restore()

    def state(self) -> State:
        if self._is_portable:
            optimizer = optimizers.saved_moments(self._optimizer, self._weights, self._steps)
        else:
            optimizer = optimizers.saved(self._optimizer)
        if self._is_scaled:
            optimizer[_LOSS_SCALE] = np.array([self._scale], np.float32)
        if self._masters.weights and not self._is_portable:
            optimizer[_HAS_MASTERS] = np.ones(1, np.uint8)
        with self._masters.wide():
            weights = {name: tensors.array(weight) for name, weight in self._weights.items()}
        changed = {
            name: buffer
            for name, buffer in tensors.buffers(self._model).items()
            if name not in self._unchanged or not torch.equal(buffer, self._unchanged[name])
        }
        if self._frozen:
            now, parameters = self._marks(), lora.named(self._model, self._model.named_parameters())
            changed |= {
                name: parameters[name] for name, mark in self._frozen.items() if now[name] != mark
            }
        buffers = {name: tensors.array(each) for name, each in changed.items()}
        state = State(
            weights,
            optimizer,
            self._alphas,
            buffers,
            attributes=self._attributes_beside(changed),
            kind=self._kind,
        )
        if not self._average:
            return state
        average = dict(zip(weights, map(tensors.array, self._average), strict=True))
        return replace(state, weights=average, unaveraged=weights)

    def assign(self, weights: Arrays) -> None:
        with self._masters.wide():
            tensors.load(self._model, weights)
            if self._config.ema_decay:
                self._average = [weight.detach().clone() for weight in self._weights.values()]

    def _swap_with_average(self) -> None:
        if not self._average:
            return
        with self._masters.wide():
            for at, weight in enumerate(self._weights.values()):
                weight.data, self._average[at] = self._average[at], weight.data

    def _gradients(self, batch: Arrays) -> Outcome:
        """Leaves the clipped gradients on the weights. Their norm is the same on every worker."""
        changing = None if self._task.is_pure else self._model
        outcome = self._kernels.retried(partial(self._passes, batch), changing)
        weights = self._weights.values()
        self._mean_weight = mean_weight(batch, outcome.metrics, self._config.batch_size)
        if distributed.is_joined(self._config):
            distributed.sum_gradients(weights)
            if LOSS_WEIGHT in outcome.metrics:
                self._mean_weight = distributed.sum_number(self._mean_weight, self._device)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if gradients and (divisor := self._scale * self._mean_weight) not in (0, 1):
            torch._foreach_div_(gradients, divisor)
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        norm = torch.nn.utils.get_total_norm(values)
        if self._config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self._config.max_grad_norm, norm)
        return replace(outcome, grad_norm=float(norm))

    def _passes(self, batch: Arrays) -> Outcome:
        """Leaves the sum of the slices' gradients on the weights."""
        self._clear_gradients()
        parts, outcomes = self._micro_batches(batch), []
        with self._masters.narrow():
            for part in parts:
                outcomes.append(
                    backward(self._task, self._model, self._autocast, self._scale, part)
                )
                self._masters.collect()
        return parts.joined(outcomes)

    def _scaled_gradients(self, batch: Arrays) -> Outcome:
        """A step whose scaled gradient overflows is computed again at half the scale. torch's
        GradScaler would skip it, and its examples would never be trained on."""
        if self._steps % _GROW_EVERY == 0:
            self._scale = min(2 * self._scale, _LARGEST_SCALE)
        before = tensors.Snapshot(self._model)
        outcome = self._gradients(batch)
        while self._scale * self._mean_weight > 1 and not math.isfinite(outcome.grad_norm):
            self._scale /= 2
            before.restore()
            outcome = self._gradients(batch)
        return outcome

    def _clear_gradients(self) -> None:
        for weight in self._weights.values():
            weight.grad = None

    def _attributes_beside(self, buffers: Collection[str]) -> Arrays:
        first, now = self._first_attributes, tensors.layer_attributes(self._model)
        return attributes.changed(first, now, buffers, self._held_attributes, tensors.describe)

    def _marks(self) -> dict[str, Any]:
        """Returns the sum of each frozen weight's bits, which tells of a change with no copy."""
        marks = {}
        for name, weight in lora.named(self._model, self._model.named_parameters()).items():
            if not weight.requires_grad:
                bits = weight.detach().view(_INTEGERS[min(weight.element_size(), 8)])
                marks[name] = int(bits.sum(dtype=torch.int64))
        return marks

    def _evaluation_scale(self) -> int:
        """Returns how many times a step's examples an evaluation may take at once. Workers must
        make the same number of passes, and a size that was asked for stands."""
        is_bound = self._config.micro_batch_size or self._config.workers > 1
        return 1 if is_bound else self._task.evaluation_scale

    def _micro_batches(self, batch: Arrays, times: int = 1) -> MicroBatches:
        size = self._config.slice_size * times
        return MicroBatches(batch, size, self._tensor, self._task.micro_batches)

    def _tensor(self, array: Any) -> torch.Tensor:
        return torch.tensor(array, device=self._device)

    def _autocast(self) -> torch.autocast:
        """The trained weights and the optimizer keep their precision; only the pass is narrowed."""
        dtype = torch.float16 if self._precision == "float16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, self._precision != "float32")

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with naming_exhaustion(self._device), self._kernels.chosen():
            yield


def backward(
    task: Task,
    model: nn.Module,
    autocast: Callable[[], AbstractContextManager[object]],
    scale: float,
    part: Mapping[str, Any],
) -> Outcome:
    """Adds the slice's share of the step's gradient, times `scale`, to that of the weights."""
    with autocast():
        losses, metrics = task.loss(model, part)
    losses = losses.sum(1) if losses.ndim > 1 else losses
    # A slice with no token to count has no loss, and its gradient may not be a number.
    if LOSS_WEIGHT not in metrics or metrics[LOSS_WEIGHT].any():
        # Over the whole batch, so that a short last slice weighs no more than its share.
        share = (losses * row_weights(part, metrics)).sum() / task.config.batch_size
        (share * scale).backward()
    return outcome_of(losses, metrics)


def outcome_of(losses: torch.Tensor, metrics: Mapping[str, torch.Tensor]) -> Outcome:
    return Outcome.of(tensors.array(losses), {k: tensors.array(v) for k, v in metrics.items()})


_Context = Callable[[], AbstractContextManager[object]]


class TorchProbe:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        parts: MicroBatches,
        whole: Mapping[str, Any],
        contexts: tuple[_Context, _Context],  # of the device, and of the forward pass
        scale: float,
        changed: Sequence[str],  # the frozen weights that training has changed
        kernels: Kernels,
    ) -> None:
        self.model, self._task, self._whole = model, task, whole
        self._micro_batches, self._parts = parts, list(parts)
        self._batch_order = np.argsort(parts.rows).tolist()
        (self._on_device, self._autocast), self._scale, self._changed = contexts, scale, changed
        self._kernels = kernels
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
            outcome = self._micro_batches.joined([backward(*passes, part) for part in self._parts])
        batch = self._micro_batches.batch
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
