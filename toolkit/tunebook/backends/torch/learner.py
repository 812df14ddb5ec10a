"""One optimizer step on torch, and the state that it changes."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any, TypeVar

import numpy as np
import torch

from tunebook.backends import ON_BOTH, MicroBatches, attributes, averaging_over, mean_weight
from tunebook.backends.memory import OutOfMemoryError, naming_exhaustion, release
from tunebook.backends.torch import distributed, lora, optimizers, passes, tensors
from tunebook.backends.torch.adapted import Adapted
from tunebook.backends.torch.compiling import CompiledBlocks, refuse_other_result
from tunebook.backends.torch.device import (
    Kernels,
    bfloat16_instructions,
    choose_device,
    choose_precision,
    describe,
    runs_ahead,
    undisturbed,
)
from tunebook.backends.torch.optimizers import MasterWeights
from tunebook.backends.torch.probe import TorchProbe
from tunebook.training.schedule import group_rate
from tunebook.training.task import Arrays, Outcome, Pending, State, Task, awaited

# float16 rounds small gradients to zero, so its loss is scaled up by as much as does not overflow.
_LOSS_SCALE = "loss_scale"  # its name in the optimizer's state
_LARGEST_SCALE = 2.0**16
_GROW_EVERY = 200  # steps
_HAS_MASTERS = "has_master_weights"  # in the optimizer's state, which is then float32
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size
_Result = TypeVar("_Result")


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
        self._savings = task.savings()
        self._blocks = CompiledBlocks(self._model, task) if task.config.compile else None
        # Whether a compiled step was compared with an eager one.
        self._is_checked = not self._blocks
        self._folded: dict[Adapted, torch.Tensor] | None = None  # until the weights change
        self.assign(state.weights | state.buffers | state.attributes)
        with self._masters.wide():
            tensors.load(self._model, state.unaveraged)
        self.reconfigure(task, state.optimizer, step)

    def reconfigure(self, task: Task, optimizer: Arrays, step: int) -> None:
        with self._masters.wide():
            self._make_optimizer(task, optimizer, step)

    def _make_optimizer(self, task: Task, optimizer: Arrays, step: int) -> None:
        before, now = map(optimizers.arguments, (self._config, task.config))
        changed = [key for key in before.keys() | now.keys() if before.get(key) != now.get(key)]
        self._task, self._config = task, task.config
        if task.optimizer:
            self._optimizer = task.optimizer(self._model)
        else:
            rates = {v: task.learning_rate_of(task.config, k) for k, v in self._weights.items()}
            self._optimizer = optimizers.named(rates, task.config)
        made = [dict(group) for group in self._optimizer.param_groups]
        self._peaks = [group.get("lr") for group in made]
        if self._is_portable:
            optimizers.restore_moments(self._optimizer, self._weights, optimizer, step)
            return
        optimizers.restore(self._optimizer, optimizer)  # which has its settings too
        if _HAS_MASTERS not in optimizer:
            optimizers.widen_state(self._optimizer, self._masters.weights)
        # A branch may change these within an optimizer.
        for group, wanted in zip(self._optimizer.param_groups, made, strict=True):
            group.update({key: wanted[key] for key in changed if key in wanted})

    @property
    def _is_portable(self) -> bool:
        """Whether the optimizer's state is kept in the form that MLX reads too."""
        return not self._task.optimizer and self._config.optimizer in ON_BOTH

    def probe(self, batch: Arrays) -> TorchProbe:
        count = len(batch["weight"])
        parts = self._micro_batches(averaging_over(count, batch, self._config))
        (whole,) = MicroBatches(batch, count, self._tensor)
        contexts = self._on_device, self._autocast
        changed = list(self.state(deferred=True).buffers)
        return TorchProbe(
            self._task, self._model, parts, whole, contexts, self._scale, changed, self._kernels
        )

    def environment(self) -> dict[str, str]:
        is_cuda = self._device.type == "cuda"
        is_narrow = self._masters.weights or (self._is_scaled and self._precision != "float16")
        is_cpus_half = (self._device.type, self._precision) == ("cpu", "bfloat16")
        return {
            "backend": "torch",
            "torch": version("torch"),
            "device": describe(self._device),
            "precision": self._precision,
            **({"deterministic": str(self._config.deterministic)} if is_cuda else {}),
            **({"the CPU's bfloat16": bfloat16_instructions() or "none"} if is_cpus_half else {}),
            **({"compile": "True"} if self._blocks else {}),
            "micro_batch_size": str(self._config.slice_size),
            "workers": str(self._config.workers),
            "shard": str(distributed.is_sharded(self._config)),
            **({"the LoRA code": "Tunebook's"} if self._kind else {}),
            **({"updates of a 16-bit model": "float32"} if is_narrow else {}),
            **self._task.environment,
        }

    def step(self, batch: Arrays, rate: float) -> Outcome:
        return awaited(self.begin_step(batch, rate))

    def begin_step(self, batch: Arrays, rate: float) -> Pending:
        self._steps, self._folded = self._steps + 1, None
        if not distributed.is_joined(self._config):  # a worker has only a share, already weighted
            batch = averaging_over(len(batch["weight"]), batch, self._config)
        rates = [peak and group_rate(self._config, rate, float(peak)) for peak in self._peaks]
        for group, its_rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = its_rate
        with self._on_device(), torch.enable_grad(), self._masters.wide():
            if not self._is_checked:
                self._check_compiled(batch)
            read = self._scaled_gradients(batch) if self._is_scaled else self._gradients(batch)
            if isinstance(self._optimizer, torch.optim.LBFGS):  # it tries several weights a step
                self._optimizer.step(lambda: float(self._gradients(batch)().mean_loss()))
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
        used = optimizers.rate_used(self._optimizer)

        def outcome() -> Outcome:
            return replace(read(), learning_rate=used)

        return outcome if runs_ahead(self._device) else outcome()

    def evaluate(self, batch: Arrays) -> Outcome:
        with self.evaluating() as model, self._compiled():
            parts = self._micro_batches(batch, self._evaluation_scale())
            measured = self._fitting(
                lambda: [passes.kept(*self._task.loss(model, part)) for part in parts]
            )
            return passes.reading(parts, measured)()

    def apply(self, function: Callable[[Any, Mapping[str, Any]], Any], batch: Any) -> Any:
        size = self._config.slice_size * self._evaluation_scale()
        starts = range(0, len(next(iter(batch.values()))), size)
        parts = ({name: rows[at : at + size] for name, rows in batch.items()} for at in starts)
        with self.evaluating() as model, self._compiled():
            if self._folded is None:
                self._folded = lora.folded_convolutions(model, getattr(torch, self._precision))
            with lora.folded(self._folded):
                return torch.cat([self._fitting(partial(function, model, part)) for part in parts])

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

    def state(self, deferred: bool = False) -> State:
        array = tensors.deferred if deferred else tensors.array
        if self._is_portable:
            optimizer = optimizers.saved_moments(self._optimizer, self._weights, self._steps, array)
        else:
            optimizer = optimizers.saved(self._optimizer, array)
        if self._is_scaled:
            optimizer[_LOSS_SCALE] = np.array([self._scale], np.float32)
        if self._masters.weights and not self._is_portable:
            optimizer[_HAS_MASTERS] = np.ones(1, np.uint8)
        with self._masters.wide():
            weights = {name: array(weight) for name, weight in self._weights.items()}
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
        average = dict(zip(weights, map(array, self._average), strict=True))
        return replace(state, weights=average, unaveraged=weights)

    def assign(self, weights: Arrays) -> None:
        self._folded = None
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

    def _gradients(self, batch: Arrays) -> Callable[[], Outcome]:
        """Leaves the clipped gradients on the weights. Their norm is the same on every worker."""
        with self._compiled():
            parts, measured = self._passes_that_fit(batch)
        weights, counts = self._weights.values(), passes.loss_weights(parts, measured)
        self._mean_weight = mean_weight(batch, counts, self._config.batch_size)
        if distributed.is_joined(self._config):
            distributed.sum_gradients(weights)
            if counts:
                self._mean_weight = distributed.sum_number(self._mean_weight, self._device)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        if gradients and (divisor := self._scale * self._mean_weight) not in (0, 1):
            torch._foreach_div_(gradients, divisor)
        norm = self._norm()
        if self._config.max_grad_norm:
            torch.nn.utils.clip_grads_with_norm_(weights, self._config.max_grad_norm, norm)
        return passes.reading(parts, measured, norm)

    def _norm(self) -> torch.Tensor:
        gradients = (weight.grad for weight in self._weights.values() if weight.grad is not None)
        values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
        return torch.nn.utils.get_total_norm(values)

    def _passes_that_fit(self, batch: Arrays) -> tuple[MicroBatches, list[passes.Measured]]:
        changing = None if self._task.is_pure else self._model
        return self._fitting(partial(self._kernels.retried, partial(self._passes, batch), changing))

    def _fitting(self, compute: Callable[[], _Result]) -> _Result:
        """What runs out of memory is computed again, after the task's next saving."""
        while True:
            try:
                with naming_exhaustion(self._device):
                    return compute()
            except OutOfMemoryError:
                if not (save_memory := next(self._savings, None)):
                    raise
            self._clear_gradients()
            release()  # only now, since the error held the pass's activations
            save_memory(self._model)

    def _passes(self, batch: Arrays) -> tuple[MicroBatches, list[passes.Measured]]:
        """Leaves the sum of the slices' gradients on the weights."""
        self._clear_gradients()
        parts, measured = self._micro_batches(batch), []
        with self._masters.narrow():
            for part in parts:
                given = self._task, self._model, self._autocast, self._scale, part
                measured.append(passes.backward(*given))
                self._masters.collect()
        return parts, measured

    def _scaled_gradients(self, batch: Arrays) -> Callable[[], Outcome]:
        """A step whose scaled gradient overflows is computed again at half the scale. torch's
        GradScaler would skip it, and its examples would never be trained on."""
        if self._steps % _GROW_EVERY == 0:
            self._scale = min(2 * self._scale, _LARGEST_SCALE)
        before = tensors.Snapshot(self._model)
        read = self._gradients(batch)
        while self._scale * self._mean_weight > 1 and not math.isfinite(read().grad_norm):
            self._scale /= 2
            before.restore()
            read = self._gradients(batch)
        return read

    def _check_compiled(self, batch: Arrays) -> None:
        """Computes the step both eagerly and compiled, and raises if they disagree."""
        before, results = tensors.Snapshot(self._model), []
        for way in (nullcontext, self._compiled):
            with way():
                read = passes.reading(*self._passes_that_fit(batch))
            gradients = {k: v.grad for k, v in self._weights.items() if v.grad is not None}
            results.append((read().losses, gradients))
            before.restore()
        dtypes = {each.dtype for each in self._model.parameters()}
        is_narrow = self._precision != "float32" or bool(dtypes & {torch.bfloat16, torch.float16})
        refuse_other_result(results[0], results[1], is_narrow)
        self._is_checked = True

    def _compiled(self) -> AbstractContextManager[None]:
        return self._blocks.in_use() if self._blocks else nullcontext()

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
                if bits.is_contiguous() and (bits.nbytes | bits.data_ptr()) % 8 == 0:
                    bits = bits.flatten().view(torch.int64)  # which needs no wider copy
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
        return tensors.uploaded(torch.tensor(array), self._device)

    def _autocast(self) -> torch.autocast:
        """The trained weights and the optimizer keep their precision; only the pass is narrowed."""
        dtype = torch.float16 if self._precision == "float16" else torch.bfloat16
        return torch.autocast(self._device.type, dtype, self._precision != "float32")

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with naming_exhaustion(self._device), self._kernels.chosen():
            yield
