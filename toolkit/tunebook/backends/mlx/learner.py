"""One optimizer step on MLX, the state that it changes, and the same passes for inspection."""

import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn, optimizers
from mlx.utils import tree_map, tree_map_with_path

from tunebook.backends import (
    COUNT,
    MOMENTS,
    MicroBatches,
    attributes,
    averaging_over,
    mean_weight,
    muon_scale,
    row_weights,
)
from tunebook.backends.memory import naming_exhaustion
from tunebook.backends.mlx import BLAS, CAME_LATE, tensors
from tunebook.errors import TunebookError
from tunebook.training.config import TrainingConfig, optimizer_args_for
from tunebook.training.schedule import group_rate
from tunebook.training.streams import Floats
from tunebook.training.task import LOSS_WEIGHT, Arrays, Outcome, State, Task


def named(config: TrainingConfig) -> optimizers.Optimizer:
    rate, betas, decay = config.learning_rate, list(config.betas), config.weight_decay
    if config.optimizer == "muon":
        return Muon(rate, betas[0], decay)
    # torch's AdamW corrects its bias, and MLX's by default does not.
    given = optimizer_args_for("adamw", config.optimizer_args or {})
    return optimizers.AdamW(rate, betas, weight_decay=decay, bias_correction=True, **given)


def groups(optimizer: optimizers.Optimizer) -> list[Any]:
    """Returns the optimizers within a MultiOptimizer, which is MLX's form of parameter groups."""
    return list(getattr(optimizer, "optimizers", [optimizer]))


class Muon(optimizers.Muon):  # type: ignore[misc]
    """MLX's Muon, with decoupled weight decay and with updates of the size of AdamW's."""

    def __init__(self, rate: float, momentum: float, decay: float) -> None:
        super().__init__(rate, momentum, weight_decay=0)
        self.decay = decay

    def init_single(self, parameter: mx.array, state: dict[str, Any]) -> None:
        state["m"] = mx.zeros_like(parameter)  # as AdamW names its first moment

    def apply_single(self, gradient: mx.array, parameter: mx.array, state: dict[str, Any]) -> Any:
        if not parameter.size:
            return parameter
        matrix = gradient.reshape(*gradient.shape[:1] or (1,), -1).astype(mx.float32)
        inner = {"v": state["m"].reshape(matrix.shape)}
        update = super().apply_single(matrix, mx.zeros_like(matrix), inner)
        state["m"] = inner["v"].reshape(parameter.shape).astype(parameter.dtype)
        rows, columns = matrix.shape
        update *= muon_scale(matrix.shape) / max(1, rows / columns) ** 0.5  # in place of its own
        decayed = parameter * (1 - self.learning_rate * self.decay)
        return (decayed + update.reshape(parameter.shape)).astype(parameter.dtype)


_MOMENTS = dict(zip((".m", ".v"), MOMENTS, strict=True))  # MLX's names for them
# float16 rounds small gradients to zero. A step takes the first of these that does not overflow.
_LOSS_SCALES = tuple(2.0**power for power in range(12, -13, -4))


class MlxLearner:
    def __init__(self, task: Task, state: State, step: int) -> None:
        self._task, self._config, self._alphas = task, task.config, state.alphas
        self._kind, self._steps = state.kind, step
        self._device = _choose_device(task.config.device)
        auto = "bfloat16" if self._device == mx.gpu else "float32"
        self._precision = auto if task.config.precision == "auto" else task.config.precision
        with self._on_device():
            self._model = task.build(state, self._device, getattr(mx, self._precision))
        # Arrays never change, so a frozen one that has been replaced is a buffer.
        self._unchanged = {k: v for k, v in self._frozen().items() if k not in state.buffers}
        self._first_attributes = tensors.layer_attributes(self._model)
        self._held_attributes = state.attributes
        self._average: Any = None
        # Most updates would round away in 16 bits, so such a weight is trained as a float32 master.
        trained = tensors.flat(self._model.trainable_parameters()).items()
        self._narrow = {k: v.dtype for k, v in trained if v.dtype in (mx.bfloat16, mx.float16)}
        self._masters: dict[str, mx.array] = {}
        dtypes = [each.dtype for each in tensors.flat(self._model.parameters()).values()]
        self._is_scaled = not task.is_pure and mx.float16 in dtypes
        self.assign(state.weights | state.buffers | state.attributes)
        self._set(tensors.filled(self._trained(), state.unaveraged))
        self.reconfigure(task, state.optimizer, step)

    def reconfigure(self, task: Task, optimizer: Arrays, step: int) -> None:
        self._task, self._config = task, task.config
        self._optimizer = task.optimizer(self._model) if task.optimizer else named(task.config)
        self._groups = [each for each in groups(self._optimizer) if "learning_rate" in each.state]
        self._peaks = [each.learning_rate.item() for each in self._groups]
        self._restore(optimizer, step)
        self._compile: Any = mx.compile if task.is_pure else lambda function: function
        self._differentiate = self._compile(self._gradients)
        self._update = self._updated
        if task.is_pure:
            held = self._optimizer.state
            self._update = mx.compile(self._updated, inputs=held, outputs=held)
        self._applied = cache(self._applying)

    def probe(self, batch: Arrays) -> "MlxProbe":
        count = len(batch["weight"])
        parts = self._micro_batches(averaging_over(count, batch, self._config))
        (whole,) = MicroBatches(batch, count, mx.array)
        return MlxProbe(self._task, self._model, parts, whole, self._on_device)

    def environment(self) -> dict[str, str]:
        on_gpu = self._device == mx.gpu
        return {
            "backend": "mlx",
            "mlx": version("mlx"),
            "device": str(mx.device_info()["device_name"]) if on_gpu else f"cpu ({BLAS} BLAS)",
            "precision": self._precision,
            "micro_batch_size": str(self._config.slice_size),
            "the AdamW code": "MLX's",
            **({"updates of a 16-bit model": "float32"} if self._narrow or self._is_scaled else {}),
            **self._task.environment,
        }

    def begin_step(self, batch: Arrays, rate: float) -> Outcome:
        return self.step(batch, rate)

    def step(self, batch: Arrays, rate: float) -> Outcome:
        self._steps += 1
        rates = [group_rate(self._config, rate, peak) for peak in self._peaks]
        for group, its_rate in zip(self._groups, rates, strict=True):
            group.learning_rate = its_rate
        weights, batch = self._trained(), averaging_over(len(batch["weight"]), batch, self._config)
        with self._on_device():
            parts, measured, gradients = self._step_gradients(weights, batch)
            weights, norm = self._update(weights, gradients)
            self._set(weights)
            if self._average:
                share = 1 - self._config.ema_decay
                self._average = tree_map(lambda a, w: a + share * (w - a), self._average, weights)
            mx.eval(measured, norm, self._model.parameters(), self._optimizer.state, self._average)
        used = self._groups[0].learning_rate.item() if rates else 0
        # Unless the optimizer has a schedule of its own, that is the rate given, in float32.
        rate = rates[0] if rates and used == np.float32(rates[0]) else used
        outcome = _joined(parts, measured)
        return replace(outcome, grad_norm=float(norm), learning_rate=rate)

    def _step_gradients(self, weights: Any, batch: Arrays) -> tuple[MicroBatches, list[Any], Any]:
        """Returns the micro-batches, the losses and metrics of each, and the gradient of the step's
        mean loss."""
        restore = tensors.snapshot(self._model) if self._is_scaled else lambda: None
        for scale in _LOSS_SCALES if self._is_scaled else [1.0]:
            restore()
            measured: list[Any] = []
            sums = None
            parts = self._micro_batches(batch | {"weight": batch["weight"] * scale})
            for part in parts:
                mx.eval(measured, sums)  # or MLX would hold every slice at once
                result, sums = self._differentiate(weights, sums, part)
                measured.append(result)
            gradients = tensors.flat(sums).values() if self._is_scaled else ()
            if all(mx.isfinite(each).all() for each in gradients):
                break
        if LOSS_WEIGHT in measured[0][1]:
            metrics = _joined(parts, measured).metrics
            scale *= mean_weight(batch, metrics, self._config.batch_size)
        return (
            parts,
            measured,
            sums if scale in (0, 1) else tree_map(lambda each: each / scale, sums),
        )

    def _trained(self) -> Any:
        """Returns the trained weights as the optimizer has them."""
        return _replaced(self._model.trainable_parameters(), self._masters)

    def _set(self, weights: Any) -> None:
        if self._narrow:
            self._masters = {k: v for k, v in tensors.flat(weights).items() if k in self._narrow}
        self._model.update(self._rounded(weights))

    def _rounded(self, weights: Any) -> Any:
        """Returns trained weights in the model's own dtypes."""
        flat = tensors.flat(weights) if self._narrow and weights else {}
        return _replaced(
            weights, {k: v.astype(self._narrow.get(k, v.dtype)) for k, v in flat.items()}
        )

    def evaluate(self, batch: Arrays) -> Outcome:
        parts = self._micro_batches(batch)
        return _joined(parts, self._outputs(self._task.loss, parts))

    def apply(self, function: Callable[[Any, Mapping[str, Any]], Any], batch: Arrays) -> Floats:
        parts = MicroBatches(batch, self._config.slice_size, mx.array)
        return np.concatenate(list(map(tensors.array, self._outputs(function, parts))))

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        restore = tensors.snapshot(self._model)
        try:
            with self._on_device():
                yield self._model.update(self._rounded(self._average or {})).eval()
        finally:
            restore()

    def state(self, deferred: bool = False) -> State:
        arrays = partial(_arrays, array=tensors.deferred if deferred else tensors.array)
        optimizer = tensors.flat(self._optimizer.state)
        if not self._task.optimizer:
            names, count = tensors.flat(self._model.trainable_parameters()), optimizer["step"]
            optimizer = {
                name + ours: optimizer[name + theirs]
                for name in names
                for theirs, ours in _MOMENTS.items()
                if name + theirs in optimizer
            }
            if count.item() != self._steps:  # in a branch that began with another optimizer
                optimizer |= {name + COUNT: count.astype(mx.float32) for name in names}
        buffers = {k: v for k, v in self._frozen().items() if v is not self._unchanged.get(k)}
        weights = arrays(tensors.flat(self._trained()))
        now = tensors.layer_attributes(self._model)
        beside = attributes.changed(self._first_attributes, now, buffers, self._held_attributes)
        state = State(
            weights,
            arrays(optimizer),
            self._alphas,
            _arrays(buffers),
            attributes=beside,
            kind=self._kind,
        )
        if not self._average:
            return state
        return replace(state, weights=arrays(tensors.flat(self._average)), unaveraged=weights)

    def assign(self, weights: Arrays) -> None:
        tensors.load(self._model, weights)
        trained = tensors.flat(self._model.trainable_parameters())
        self._masters = {
            k: mx.array(weights.get(k, trained[k])).astype(mx.float32) for k in self._narrow
        }
        if self._config.ema_decay:
            self._average = self._trained()

    def _gradients(self, weights: Any, sums: Any, part: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns a slice's losses and metrics, and the gradients with its own added."""

        def objective(trained: Any) -> tuple[mx.array, Any]:
            losses, metrics = self._task.loss(self._model.update(self._rounded(trained)), part)
            share = (losses * row_weights(part, metrics)).sum() / self._config.batch_size
            return share, (losses, metrics)

        try:
            (_, measured), gradients = mx.value_and_grad(objective)(weights)
        except BaseException:
            self._model.update(self._rounded(weights))
            raise
        return measured, _accumulated(sums, gradients, measured[1])

    def _updated(self, weights: Any, gradients: Any) -> tuple[Any, mx.array]:
        """Returns the weights after the optimizer's step, and the norm before clipping."""
        clipped, norm = optimizers.clip_grad_norm(gradients, self._config.max_grad_norm or 1)
        chosen = clipped if self._config.max_grad_norm else gradients
        return self._optimizer.apply_gradients(chosen, weights), norm

    def _outputs(self, function: Callable[..., Any], parts: MicroBatches) -> list[Any]:
        outputs = []
        with self.evaluating() as model:
            weights = model.trainable_parameters()
            for part in parts:
                outputs.append(self._applied(function)(weights, part))
                mx.eval(outputs[-1])
        return outputs

    def _applying(self, function: Callable[..., Any]) -> Any:
        """The weights are an argument, or compiling would make constants of them."""
        return self._compile(lambda weights, part: function(self._model.update(weights), part))

    def _restore(self, saved: Arrays, step: int) -> None:
        weights = self._trained()
        if not self._task.optimizer:
            counts = (int(each) for name, each in saved.items() if name.endswith(COUNT))
            saved = {"step": np.array(next(counts, step) if saved else 0)} | {
                name + theirs: saved[name + ours]
                for name in tensors.flat(weights)
                for theirs, ours in _MOMENTS.items()
                if name + ours in saved
            }
        self._optimizer.init(weights)
        self._optimizer.state = tensors.filled(self._optimizer.state, saved)
        self._optimizer.init(weights)  # setting the state marks it as unmade

    def _frozen(self) -> dict[str, mx.array]:
        trained = tensors.flat(self._model.trainable_parameters())
        return {k: v for k, v in tensors.flat(self._model.parameters()).items() if k not in trained}

    def _micro_batches(self, batch: Arrays) -> MicroBatches:
        return MicroBatches(batch, self._config.slice_size, mx.array, self._task.micro_batches)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """On a GPU, MLX keeps freed buffers until the machine is full, and each shape of batch has
        sizes of its own. They get at most the tenth of memory that a plan holds in reserve."""
        whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        reserve = min(self._task.memory_limit or whole, whole) // 10
        before = mx.set_cache_limit(reserve)  # which is the only way to read it
        mx.set_cache_limit(min(before, reserve))
        try:
            with naming_exhaustion("MLX"), mx.stream(self._device):
                yield
        finally:
            mx.set_cache_limit(before)


def _replaced(tree: Any, leaves: Mapping[str, mx.array]) -> Any:
    return tree_map_with_path(leaves.get, tree) if leaves else tree


def _arrays(
    arrays: Mapping[str, mx.array], array: Callable[[mx.array], Any] = tensors.array
) -> Arrays:
    return {name: array(value) for name, value in arrays.items()}


def _accumulated(sums: Any, gradients: Any, metrics: Mapping[str, mx.array]) -> Any:
    """Returns the gradients of the passes so far, which are None at first, with one more added."""
    # A slice with no token to count has no loss, and its gradient may not be a number.
    if LOSS_WEIGHT in metrics and not metrics[LOSS_WEIGHT].any():
        gradients = tree_map(mx.zeros_like, gradients)
    return gradients if sums is None else tree_map(mx.add, gradients, sums)


def _joined(parts: MicroBatches, measured: Sequence[Any]) -> Outcome:
    """Returns the losses and metrics of each pass as the outcome of their batch."""
    return parts.joined(
        [Outcome.of(tensors.array(losses), _arrays(metrics)) for losses, metrics in measured]
    )


def _choose_device(name: str) -> mx.Device:
    if name in ("auto", "cpu"):
        return mx.default_device() if name == "auto" else mx.Device(mx.cpu)
    if not mx.is_available(mx.Device(mx.gpu)):
        raise TunebookError(f'MLX finds no device "{name}"; use device "auto" or backend "torch"')
    return mx.Device(mx.gpu)


def advice() -> list[str]:
    """Returns why MLX will be slow here, if it will."""
    if mx.default_device() == mx.gpu:
        return []
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        return ['MLX is on the CPU here; backend "torch" would use the GPU']
    if BLAS != "reference":
        return []
    cure = "it was imported before Tunebook could load OpenBLAS; set LD_PRELOAD=libopenblas.so.0"
    if not CAME_LATE:
        cure = "OpenBLAS is not installed; on Debian or Ubuntu, `apt install libopenblas0`"
    return [f"MLX is using its slow reference BLAS, because {cure}"]


class MlxProbe:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        parts: MicroBatches,
        whole: Mapping[str, Any],
        on_device: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.model, self._task, self._whole = model, task, whole
        self._micro_batches, self._parts = parts, list(parts)
        self._batch_order = np.argsort(parts.rows)
        self._on_device, self.mean_loss = on_device, float("nan")

    def batch(self) -> Any:
        return self._task.batch(self.model, self._whole)

    def copy_model(self) -> None:
        """Arrays never change, so the copy shares them."""
        arrays = tensors.flat(self.model.parameters()).values()
        self.model = copy.deepcopy(self.model, {id(each): each for each in arrays})

    def forward(self) -> mx.array:
        with self._passing():
            losses = [self._task.loss(self.model, part)[0] for part in self._parts]
            return mx.concatenate(losses)[mx.array(self._batch_order)]

    def gradient(self) -> tuple[Floats, dict[str, float]]:
        measured, sums, size = [], None, self._task.config.batch_size
        with self._passing():
            for part in self._parts:
                (losses, metrics), gradients = self._gradient(part, None)
                sums = _accumulated(sums, gradients, metrics)
                measured.append((losses, metrics))
                mx.eval(measured[-1], sums)
            whole = _joined(self._micro_batches, measured)
            self.mean_loss = float(whole.mean_loss())
            divisor = mean_weight(self._micro_batches.batch, whole.metrics, size) or 1
            return whole.losses, {name: norm / divisor for name, norm in _norms(sums).items()}

    def example_norms(self) -> Floats:
        with self._passing():
            rows = ((part, row) for part in self._parts for row in mx.eye(len(part["weight"])))
            every = [list(_norms(self._gradient(*each)[1]).values()) for each in rows]
        return np.asarray(np.linalg.norm(every, axis=1), np.float32)[self._batch_order]

    def first_fault(self, is_backward: bool) -> tuple[str | None, str, list[int]]:
        """MLX has no hooks on the backward pass, so there only a weight can be named."""
        if is_backward:
            bad = {name for name, norm in self.gradient()[1].items() if not np.isfinite(norm)}
            called = [name for name, *_ in self._calls(self._parts[0])]
            owners = (k for k in reversed(called) if any(w.startswith(f"{k}.") for w in bad))
            return next(owners, None), "gradient", []
        batch_rows, first = self._micro_batches.rows, 0
        for part in self._parts:
            count = len(part["weight"])
            for name, given, output in self._calls(part):
                if (rows := _bad_rows(output, count)) is not None:
                    earlier = _bad_rows(given[:1], count)
                    stage, rows = ("output", rows) if earlier is None else ("input", earlier)
                    layer = name.removesuffix(".base") or "the model"
                    return layer, stage, sorted(batch_rows[first + row] for row in rows)
            first += count
        return None, "loss", []

    def _calls(self, part: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        """Returns each layer's name, inputs and output, in the order in which they return. MLX has
        no hooks, so for one pass each layer is of a subclass that takes note."""
        calls = []

        def noting(name: str, layer_class: Any) -> type:
            def call(module: nn.Module, *given: Any, **named: Any) -> Any:
                calls.append((name, given, output := layer_class.__call__(module, *given, **named)))
                return output

            return type(layer_class.__name__, (layer_class,), {"__call__": call})

        with self._passing(), ExitStack() as undo:
            for name, module in self.model.named_modules():
                undo.callback(object.__setattr__, module, "__class__", layer_class := type(module))
                object.__setattr__(module, "__class__", noting(name, layer_class))
            self._task.loss(self.model, part)
        return calls

    def _gradient(self, part: Mapping[str, Any], shares: mx.array | None) -> tuple[Any, Any]:
        """Returns the losses with their metrics, and the gradient. By default, each loss has the
        share that it has in a step."""

        def objective(trained: Any) -> tuple[mx.array, Any]:
            losses, metrics = self._task.loss(self.model.update(trained), part)
            in_step = row_weights(part, metrics) / self._task.config.batch_size
            return (losses * (in_step if shares is None else shares)).sum(), (losses, metrics)

        weights = self.model.trainable_parameters()
        (_, measured), gradients = mx.value_and_grad(objective)(weights)
        self.model.update(weights)
        return measured, gradients

    @contextmanager
    def _passing(self) -> Iterator[None]:
        """A pass in training mode moves BatchNorm's statistics, so they are put back."""
        restore = tensors.snapshot(self.model)
        try:
            with self._on_device():
                yield
        finally:
            restore()


def _norms(gradients: Any) -> dict[str, float]:
    named = tensors.flat(gradients).items()
    return {name: float(mx.linalg.norm(each.astype(mx.float32).flatten())) for name, each in named}


def _bad_rows(value: Any, count: int) -> list[int] | None:
    """Returns the examples with a number that is not finite, or None if there is no such number."""
    for each in (leaf for leaf in tensors.flat([value]).values() if isinstance(leaf, mx.array)):
        if (bad := ~np.isfinite(tensors.array(each))).any():
            has_rows = bad.shape[:1] == (count,)
            return np.flatnonzero(bad.reshape(count, -1).any(1)).tolist() if has_rows else []
    return None
