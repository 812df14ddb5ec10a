"""One compiled optimizer step on MLX, and the state that it changes."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.metadata import version

import mlx.core as mx
import numpy as np

from tunebook.backends import slices
from tunebook.backends.memory import naming_exhaustion
from tunebook.backends.mlx import BLAS, CAME_LATE
from tunebook.backends.mlx.layers import Tensors
from tunebook.core.errors import TunebookError
from tunebook.core.lora import MOMENTS, A
from tunebook.core.protocols import Arrays, Network, Outcome, State
from tunebook.core.settings import Settings
from tunebook.core.streams import Floats

_BETAS, _EPSILON = (0.9, 0.999), 1e-8  # as torch's AdamW has them


class MlxLearner:
    def __init__(self, network: Network, settings: Settings, state: State, step: int) -> None:
        self._network = network
        self._settings = settings
        self._steps = step
        self._device = _choose_device(settings.device)
        auto = "bfloat16" if self._device == mx.gpu else "float32"
        self._precision = auto if settings.precision == "auto" else settings.precision
        with self._on_device():
            model = network.build(settings, self._device, getattr(mx, self._precision))
        scales = {name: a / len(state.weights[name + A]) for name, a in state.alphas.items()}
        self._model = replace(model, scales=scales)
        self._alphas = state.alphas
        # Sorted, since the order of a sum decides its last bits.
        self._weights = {name: mx.array(weight) for name, weight in sorted(state.weights.items())}
        self._moments = {
            name + end: mx.array(state.optimizer.get(name + end, np.zeros(w.shape, np.float32)))
            for name, w in self._weights.items()
            for end in MOMENTS
        }
        self._compiled_step = mx.compile(self._step)
        self._compiled_gradients = mx.compile(self._gradients)
        self._compiled_predict = mx.compile(self._predict)

    def environment(self) -> dict[str, str]:
        on_gpu = self._device == mx.gpu
        return {
            "backend": "mlx",
            "mlx": version("mlx"),
            "device": str(mx.device_info()["device_name"]) if on_gpu else f"cpu ({BLAS} BLAS)",
            "precision": self._precision,
            "quantize": str(self._settings.quantize),
            "gradient_checkpointing": str(self._settings.gradient_checkpointing),
            "checkpointed_blocks": str(self._settings.checkpointed_blocks),
            "micro_batch_size": str(self._settings.slice_size),
        }

    def step(self, batch: Arrays, rate: float) -> Outcome:
        self._steps += 1
        first, second = (1 - beta**self._steps for beta in _BETAS)
        decay = 1 - rate * self._settings.weight_decay
        # An array, so that a new rate is not a new program.
        numbers = mx.array([decay, rate / first, math.sqrt(second)], mx.float32)
        *earlier, last = self._slices(batch)
        losses: list[mx.array] = []
        sums: Tensors = {}
        with self._on_device():
            for part in earlier:
                loss, sums = self._compiled_gradients(self._weights, sums, part)
                mx.eval(loss, sums)  # or MLX would hold every slice at once
                losses.append(loss)
            loss, norm, self._weights, self._moments = self._compiled_step(
                self._weights, self._moments, sums, last, numbers
            )
            mx.eval(loss, norm, self._weights, self._moments)
        return Outcome(np.concatenate([np.array(part) for part in (*losses, loss)]), float(norm))

    def evaluate(self, batch: Arrays) -> Floats:
        with self._on_device():
            losses = (
                self._network.loss(self._compiled_predict(self._weights, part), part)
                for part in self._slices(batch)
            )
            return np.concatenate([np.array(loss) for loss in losses])

    def predict(self, batch: Arrays) -> Floats:
        with self._on_device():
            parts = (self._compiled_predict(self._weights, part) for part in self._slices(batch))
            return np.concatenate([np.array(part) for part in parts])

    def state(self) -> State:
        weights, moments = (
            {name: np.array(value, order="C") for name, value in tensors.items()}
            for tensors in (self._weights, self._moments)
        )
        return State(weights, moments, self._alphas)

    def assign(self, weights: Arrays) -> None:
        self._weights = {name: mx.array(weights[name]) for name in self._weights}

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """MLX keeps freed buffers until the machine is full, and each bucket has sizes of its own.
        They get the tenth of memory that a plan holds in reserve."""
        whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        before = mx.set_cache_limit(min(self._settings.memory_budget or whole, whole) // 10)
        try:
            with naming_exhaustion("MLX"), mx.stream(self._device):
                yield
        finally:
            mx.set_cache_limit(before)

    def _predict(self, weights: Tensors, batch: Tensors) -> mx.array:
        prediction: mx.array = self._network.predict(self._model.having(weights), batch)
        return prediction

    def _gradients(
        self, weights: Tensors, sums: Tensors, part: Tensors
    ) -> tuple[mx.array, Tensors]:
        def objective(trained: Tensors) -> tuple[mx.array, mx.array]:
            losses = self._network.loss(self._predict(trained, part), part)
            return (losses * part["weight"]).sum() / self._settings.batch_size, losses

        (_, losses), gradients = mx.value_and_grad(objective)(weights)
        return losses, {k: g + sums[k] if sums else g for k, g in gradients.items()}

    def _step(
        self, weights: Tensors, moments: Tensors, sums: Tensors, part: Tensors, numbers: mx.array
    ) -> tuple[mx.array, mx.array, Tensors, Tensors]:
        """The last slice's gradients, then clipping and AdamW, as torch computes them."""
        losses, gradients = self._gradients(weights, sums, part)
        norm = mx.stack([gradient.square().sum() for gradient in gradients.values()]).sum().sqrt()
        clip = mx.minimum((self._settings.max_grad_norm or math.inf) / (norm + 1e-6), 1)
        decay, stride, correction = numbers[0], numbers[1], numbers[2]
        new_weights: Tensors = {}
        new_moments: Tensors = {}
        for name, weight in weights.items():
            gradient = gradients[name] * clip
            mean, square = (
                beta * moments[name + end] + (1 - beta) * value
                for end, beta, value in zip(MOMENTS, _BETAS, (gradient, gradient**2), strict=True)
            )
            new_moments |= {name + MOMENTS[0]: mean, name + MOMENTS[1]: square}
            spread = square.sqrt() / correction + _EPSILON
            new_weights[name] = weight * decay - stride * mean / spread
        return losses, norm, new_weights, new_moments

    def _slices(self, batch: Arrays) -> Iterator[Tensors]:
        for part in slices(batch, self._settings.slice_size):
            yield {name: mx.array(array) for name, array in part.items()}


def _choose_device(name: str) -> mx.Device:
    if name in ("auto", "cpu"):
        return mx.default_device() if name == "auto" else mx.Device(mx.cpu)
    if not mx.is_available(mx.Device(mx.gpu)):
        raise TunebookError(f'MLX finds no device "{name}"; use device "auto" or backend "torch"')
    return mx.Device(mx.gpu)


def advice() -> list[str]:
    """Why MLX will be slow here, if it will."""
    import torch

    if mx.default_device() == mx.gpu:
        return []
    if torch.cuda.is_available():
        return ['MLX is on the CPU here; backend "torch" would use the GPU']
    if BLAS != "reference":
        return []
    cure = "it was imported before Tunebook could load OpenBLAS; set LD_PRELOAD=libopenblas.so.0"
    if not CAME_LATE:
        cure = "OpenBLAS is not installed; on Debian or Ubuntu, `apt install libopenblas0`"
    return [f"MLX is using its slow reference BLAS, because {cure}"]
