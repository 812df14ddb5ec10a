"""One optimizer step on MLX, and the state that it changes."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import optimizers
from mlx.utils import tree_map

from tunebook.backends import COUNT, MOMENTS, slices
from tunebook.backends.memory import naming_exhaustion
from tunebook.backends.mlx import BLAS, CAME_LATE, tensors
from tunebook.backends.mlx.optimizers import groups, named
from tunebook.backends.mlx.probe import MlxProbe
from tunebook.errors import TunebookError
from tunebook.training.schedule import group_rate
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays, Outcome, State, Task, joined

_MOMENTS = dict(zip((".m", ".v"), MOMENTS, strict=True))  # MLX's names for them


class MlxLearner:
    def __init__(self, task: Task, state: State, step: int) -> None:
        self._task, self._config, self._alphas = task, task.config, state.alphas
        self._steps = step
        self._device = _choose_device(task.config.device)
        auto = "bfloat16" if self._device == mx.gpu else "float32"
        self._precision = auto if task.config.precision == "auto" else task.config.precision
        with self._on_device():
            self._model = task.build(state, self._device, getattr(mx, self._precision))
        # Arrays never change, so a frozen one that has been replaced is a buffer.
        self._unchanged = {k: v for k, v in self._frozen().items() if k not in state.buffers}
        self._average: Any = None
        self.assign(state.weights | state.buffers)
        tensors.load(self._model, state.unaveraged)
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
            own = self._optimizer.state
            self._update = mx.compile(self._updated, inputs=own, outputs=own)
        self._applied = cache(self._applying)

    def probe(self, batch: Arrays) -> MlxProbe:
        (whole,) = slices(batch, len(batch["weight"]), mx.array)
        return MlxProbe(self._task, self._model, list(self._slices(batch)), whole, self._on_device)

    def environment(self) -> dict[str, str]:
        on_gpu = self._device == mx.gpu
        return {
            "backend": "mlx",
            "mlx": version("mlx"),
            "device": str(mx.device_info()["device_name"]) if on_gpu else f"cpu ({BLAS} BLAS)",
            "precision": self._precision,
            "micro_batch_size": str(self._config.slice_size),
            "the AdamW code": "MLX's",
            **self._task.environment,
        }

    def step(self, batch: Arrays, rate: float) -> Outcome:
        self._steps += 1
        rates = [group_rate(self._config, rate, peak) for peak in self._peaks]
        for group, own in zip(self._groups, rates, strict=True):
            group.learning_rate = own
        weights, sums = self._model.trainable_parameters(), None
        measured: list[Any] = []
        with self._on_device():
            for part in self._slices(batch):
                mx.eval(measured, sums)  # or MLX would hold every slice at once
                own, sums = self._differentiate(weights, sums, part)
                measured.append(own)
            weights, norm = self._update(weights, sums)
            self._model.update(weights)
            if self._average:
                share = 1 - self._config.ema_decay
                self._average = tree_map(lambda a, w: a + share * (w - a), self._average, weights)
            mx.eval(measured, norm, self._model.parameters(), self._optimizer.state, self._average)
        used = self._groups[0].learning_rate.item() if rates else 0
        # Unless the optimizer has a schedule of its own, that is the rate given, in float32.
        rate = rates[0] if rates and used == np.float32(rates[0]) else used
        outcome = joined([_outcome(*each) for each in measured])
        return replace(outcome, grad_norm=float(norm), learning_rate=rate)

    def evaluate(self, batch: Arrays) -> Outcome:
        return joined([_outcome(*each) for each in self._outputs(self._task.loss, batch)])

    def apply(self, function: Callable[[Any, Mapping[str, Any]], Any], batch: Arrays) -> Floats:
        return np.concatenate([tensors.array(each) for each in self._outputs(function, batch)])

    @contextmanager
    def evaluating(self) -> Iterator[Any]:
        modes = [(module, module.training) for _, module in self._model.named_modules()]
        before = self._model.parameters()
        try:
            with self._on_device():
                yield self._model.update(self._average or {}).eval()
        finally:
            self._model.update(before)
            for module, mode in modes:  # a module comes before its children, which it sets too
                if module.training != mode:
                    module.train(mode)

    def state(self) -> State:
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
        weights = _arrays(tensors.flat(self._model.trainable_parameters()))
        state = State(weights, _arrays(optimizer), self._alphas, _arrays(buffers))
        if not self._average:
            return state
        return replace(state, weights=_arrays(tensors.flat(self._average)), unaveraged=weights)

    def assign(self, weights: Arrays) -> None:
        tensors.load(self._model, weights)
        if self._config.ema_decay:
            self._average = self._model.trainable_parameters()

    def _gradients(self, weights: Any, sums: Any, part: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns a slice's losses and metrics, and the gradients with its own added."""

        def objective(trained: Any) -> tuple[mx.array, Any]:
            losses, metrics = self._task.loss(self._model.update(trained), part)
            return (losses * part["weight"]).sum() / self._config.batch_size, (losses, metrics)

        try:
            (_, measured), gradients = mx.value_and_grad(objective)(weights)
        except BaseException:
            self._model.update(weights)
            raise
        return measured, gradients if sums is None else tree_map(mx.add, gradients, sums)

    def _updated(self, weights: Any, gradients: Any) -> tuple[Any, mx.array]:
        """Returns the weights after the optimizer's step, and the norm before clipping."""
        clipped, norm = optimizers.clip_grad_norm(gradients, self._config.max_grad_norm or 1)
        chosen = clipped if self._config.max_grad_norm else gradients
        return self._optimizer.apply_gradients(chosen, weights), norm

    def _outputs(self, function: Callable[..., Any], batch: Arrays) -> list[Any]:
        outputs = []
        with self.evaluating() as model:
            weights = model.trainable_parameters()
            for part in self._slices(batch):
                outputs.append(self._applied(function)(weights, part))
                mx.eval(outputs[-1])
        return outputs

    def _applying(self, function: Callable[..., Any]) -> Any:
        """The weights are an argument, or compiling would make constants of them."""
        return self._compile(lambda weights, part: function(self._model.update(weights), part))

    def _restore(self, saved: Arrays, step: int) -> None:
        weights = self._model.trainable_parameters()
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

    def _slices(self, batch: Arrays) -> Iterator[dict[str, Any]]:
        return slices(batch, self._config.slice_size, mx.array)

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


def _arrays(arrays: Mapping[str, mx.array]) -> Arrays:
    return {name: tensors.array(value) for name, value in arrays.items()}


def _outcome(losses: mx.array, metrics: Mapping[str, mx.array]) -> Outcome:
    return Outcome(tensors.array(losses), _arrays(metrics))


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
