"""One optimizer step on torch, and the state that it changes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunebook.backends.torch import lora
from tunebook.backends.torch.device import choose_device, choose_precision, describe, repeatable
from tunebook.core.config import Settings
from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Arrays, Family, Outcome, State
from tunebook.core.streams import Floats

_MOMENTS = ("exp_avg", "exp_avg_sq")


class TorchLearner:
    def __init__(self, family: Family, settings: Settings) -> None:
        self._family = family
        self._settings = settings
        self._device = choose_device(settings.device)
        self._precision = choose_precision(settings.precision, self._device)
        self._slice = min(settings.micro_batch_size or settings.batch_size, settings.batch_size)

        # Making layers draws from torch's global generator, which is the user's.
        with torch.random.fork_rng(devices=[]):
            # Evaluation mode throughout: dropout would be randomness that no step number decides.
            self._model = family.build(settings)
            self._weights = lora.attach(self._model, settings)
        layout = torch.contiguous_format if self._device.type == "mps" else torch.channels_last
        self._model.eval().to(self._device).to(memory_format=layout)
        self._optimizer = torch.optim.AdamW(
            self._weights.values(),
            weight_decay=settings.weight_decay,
            fused=self._device.type != "mps",
        )

    def environment(self) -> dict[str, str]:
        """What the last bits of a step depend on, besides the run itself."""
        return {
            **{name: version(name) for name in ("torch", "diffusers", "peft")},
            "device": describe(self._device),
            "precision": self._precision,
            "micro_batch_size": str(self._slice),
        }

    def step(self, batch: Arrays, rate: float) -> Outcome:
        size = len(batch["example"])
        losses = []
        with self._on_device(), torch.enable_grad():
            for part in self._slices(batch):
                with self._autocast():
                    loss = self._family.loss(self._model, part)
                # Over the whole batch, so that a short last slice weighs no more than its share.
                (loss.sum() / size).backward()
                losses.append(loss.detach())
            limit = self._settings.max_grad_norm or math.inf
            norm = torch.nn.utils.clip_grad_norm_(self._weights.values(), limit)
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
            self._optimizer.zero_grad()
        return Outcome(_array(torch.cat(losses)), float(norm))

    def evaluate(self, batch: Arrays) -> Floats:
        with self._on_device(), torch.no_grad(), self._autocast():
            parts = self._slices(batch)
            return _array(torch.cat([self._family.loss(self._model, part) for part in parts]))

    def sample(self, seeds: Sequence[int]) -> Floats:
        with self._on_device(), torch.no_grad(), self._autocast():
            groups = (seeds[at : at + self._slice] for at in range(0, len(seeds), self._slice))
            pictures = [self._family.sample(self._model, group, self._settings) for group in groups]
            return _array(torch.cat(pictures))

    def state(self) -> State:
        return State(
            weights={name: _array(weight) for name, weight in self._weights.items()},
            optimizer={
                f"{name}.{moment}": _array(self._optimizer.state[weight][moment])
                for name, weight in self._weights.items()
                if self._optimizer.state[weight]  # none for a layer that the model never calls
                for moment in _MOMENTS
            },
        )

    def restore(self, state: State, step: int) -> None:
        shapes = {name: tuple(weight.shape) for name, weight in self._weights.items()}
        if shapes != {name: weight.shape for name, weight in state.weights.items()}:
            raise TunebookError("the checkpoint's layers are not those of this model and config")
        for name, weight in self._weights.items():
            weight.detach().copy_(torch.tensor(state.weights[name]))
            if f"{name}.{_MOMENTS[0]}" not in state.optimizer:
                continue
            # The fused optimizer walks raw memory, so moments need their weight's layout.
            self._optimizer.state[weight] = {
                "step": torch.tensor(float(step), device=self._step_device()),
                **{
                    m: torch.empty_like(weight).copy_(torch.tensor(state.optimizer[f"{name}.{m}"]))
                    for m in _MOMENTS
                },
            }

    def _step_device(self) -> torch.device | str:
        return self._device if self._optimizer.defaults["fused"] else "cpu"

    def _slices(self, batch: Arrays) -> Iterator[dict[str, torch.Tensor]]:
        for start in range(0, len(batch["example"]), self._slice):
            yield {
                name: torch.tensor(array[start : start + self._slice], device=self._device)
                for name, array in batch.items()
            }

    def _autocast(self) -> torch.autocast:
        """Weights and the optimizer stay in float32; only the forward pass is narrowed."""
        return torch.autocast(self._device.type, torch.bfloat16, self._precision == "bfloat16")

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with repeatable(self._device):
                yield
        except torch.OutOfMemoryError as error:
            raise TunebookError(
                f"{self._device} ran out of memory with {self._slice} examples at a time; "
                "lower micro_batch_size, which leaves the batch the same, and resume"
            ) from error


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return np.array(tensor.detach().float().cpu().numpy(), order="C")
