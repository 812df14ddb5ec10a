"""One step's batch on an MLX model, for looking at and not for training."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
from mlx.utils import tree_map

from tunebook.backends import mean_weight, row_weights
from tunebook.backends.mlx import tensors
from tunebook.training.streams import Floats
from tunebook.training.task import LOSS_WEIGHT, Outcome, Task, joined


class MlxProbe:
    def __init__(
        self,
        task: Task,
        model: nn.Module,
        parts: Sequence[Mapping[str, Any]],
        whole: Mapping[str, Any],
        on_device: Callable[[], AbstractContextManager[object]],
    ) -> None:
        self.model, self._task, self._parts, self._whole = model, task, parts, whole
        self._on_device = on_device

    def batch(self) -> Any:
        return self._task.batch(self.model, self._whole)

    def copy_model(self) -> None:
        """Arrays never change, so the copy shares them."""
        arrays = tensors.flat(self.model.parameters()).values()
        self.model = copy.deepcopy(self.model, {id(each): each for each in arrays})

    def forward(self) -> mx.array:
        with self._passing():
            return mx.concatenate([self._task.loss(self.model, part)[0] for part in self._parts])

    def gradient(self) -> tuple[Floats, dict[str, float]]:
        outcomes, sums, size = [], None, self._task.config.batch_size
        with self._passing():
            for part in self._parts:
                (losses, metrics), own = self._gradient(part, None)
                if LOSS_WEIGHT in metrics and not metrics[LOSS_WEIGHT].any():
                    own = tree_map(mx.zeros_like, own)
                sums = own if sums is None else tree_map(mx.add, own, sums)
                mx.eval(losses, sums)
                arrays = {name: tensors.array(each) for name, each in metrics.items()}
                outcomes.append(Outcome.of(tensors.array(losses), arrays))
            whole, batch = joined(outcomes), {"weight": tensors.array(self._whole["weight"])}
            divisor = mean_weight(batch, whole.metrics, size) or 1
            return whole.losses, {name: norm / divisor for name, norm in _norms(sums).items()}

    def example_norms(self) -> Floats:
        with self._passing():
            rows = ((part, row) for part in self._parts for row in mx.eye(len(part["weight"])))
            every = [list(_norms(self._gradient(*each)[1]).values()) for each in rows]
        return np.asarray(np.linalg.norm(every, axis=1), np.float32)

    def first_fault(self, is_backward: bool) -> tuple[str | None, str, list[int]]:
        """MLX has no hooks on the backward pass, so there only a weight can be named."""
        if is_backward:
            bad = {name for name, norm in self.gradient()[1].items() if not np.isfinite(norm)}
            called = [name for name, *_ in self._calls(self._parts[0])]
            owners = (k for k in reversed(called) if any(w.startswith(f"{k}.") for w in bad))
            return next(owners, None), "gradient", []
        first = 0
        for part in self._parts:
            count = len(part["weight"])
            for name, given, output in self._calls(part):
                if (rows := _bad_rows(output, count)) is not None:
                    earlier = _bad_rows(given[:1], count)
                    stage, rows = ("output", rows) if earlier is None else ("input", earlier)
                    layer = name.removesuffix(".base") or "the model"
                    return layer, stage, [first + row for row in rows]
            first += count
        return None, "loss", []

    def _calls(self, part: Mapping[str, Any]) -> list[tuple[str, Any, Any]]:
        """Returns each layer's name, inputs and output, in the order in which they return. MLX has
        no hooks, so for one pass each layer is of a subclass that takes note."""
        calls = []

        def noting(name: str, kind: Any) -> type:
            def call(module: nn.Module, *given: Any, **named: Any) -> Any:
                calls.append((name, given, output := kind.__call__(module, *given, **named)))
                return output

            return type(kind.__name__, (kind,), {"__call__": call})

        with self._passing(), ExitStack() as undo:
            for name, module in self.model.named_modules():
                undo.callback(object.__setattr__, module, "__class__", kind := type(module))
                object.__setattr__(module, "__class__", noting(name, kind))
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
