"""One optimizer step on torch, and the state that it changes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils import checkpoint

from tunebook.backends import slices
from tunebook.backends.memory import keep_freed, naming_exhaustion
from tunebook.backends.torch import distributed, lora
from tunebook.backends.torch.device import (
    choose_device,
    choose_precision,
    describe,
    repeatable,
    undisturbed,
)
from tunebook.core.lora import MOMENTS
from tunebook.core.protocols import Arrays, Network, Outcome, State
from tunebook.core.settings import Settings
from tunebook.core.streams import Floats

# float16 rounds small gradients to zero, so its loss is scaled up by as much as does not overflow.
_LOSS_SCALE = "loss_scale"  # its name in the optimizer's state
_LARGEST_SCALE = 2.0**16
_GROW_EVERY = 200  # steps


class TorchLearner:
    def __init__(self, network: Network, settings: Settings, state: State, step: int) -> None:
        self._network = network
        self._settings = settings
        self._alphas = state.alphas
        self._device = choose_device(settings.device)
        self._precision = choose_precision(settings.precision, self._device)
        self._steps = step
        self._is_scaled = self._precision == "float16"
        scale = state.optimizer.get(_LOSS_SCALE, [_LARGEST_SCALE])[0]
        self._scale = float(scale) if self._is_scaled else 1.0

        with undisturbed(), self._on_device():
            self._model = network.build(settings, self._device, getattr(torch, self._precision))
            self._weights = _trained(self._model, state)
        _checkpoint_blocks(self._model, settings)
        # Evaluation mode throughout: dropout would be randomness that no step number decides.
        self._model.eval()
        if distributed.is_sharded(settings):
            with self._on_device():
                distributed.shard(self._model, self._device)
        elif self._device.type != "mps" and not settings.fps:  # video has no 2D convolutions
            self._model.to(memory_format=torch.channels_last)
        self._optimizer = torch.optim.AdamW(
            self._weights.values(),
            weight_decay=settings.weight_decay,
            fused=self._device.type != "mps",
        )
        self._restore(state.optimizer, step)

    def environment(self) -> dict[str, str]:
        is_cuda = self._device.type == "cuda"
        return {
            "backend": "torch",
            **{name: version(name) for name in ("torch", "diffusers")},
            "device": describe(self._device),
            "precision": self._precision,
            **({"deterministic": str(self._settings.deterministic)} if is_cuda else {}),
            "quantize": str(self._settings.quantize),
            "micro_batch_size": str(self._settings.slice_size),
            "workers": str(self._settings.workers),
            "shard": str(distributed.is_sharded(self._settings)),
            **({"the LoRA code": "Tunebook's"} if self._alphas else {}),
        }

    def step(self, batch: Arrays, rate: float) -> Outcome:
        """A step whose scaled gradient overflows is computed again at half the scale. torch's
        GradScaler would skip it, and its examples would never be trained on."""
        keep_freed()
        self._steps += 1
        if self._is_scaled and self._steps % _GROW_EVERY == 0:
            self._scale = min(2 * self._scale, _LARGEST_SCALE)
        with self._on_device(), torch.enable_grad():
            losses, norm = self._gradients(batch)
            while self._scale > 1 and not norm.isfinite():
                self._scale /= 2
                self._optimizer.zero_grad()
                losses, norm = self._gradients(batch)
            self._optimizer.param_groups[0]["lr"] = rate
            self._optimizer.step()
            self._optimizer.zero_grad()
        return Outcome(_array(losses), float(norm))

    def evaluate(self, batch: Arrays) -> Floats:
        with self._on_device(), torch.no_grad():
            parts = self._slices(batch, self._roominess())
            return _array(torch.cat([self._network.loss(self._predict(p), p) for p in parts]))

    def predict(self, batch: Arrays) -> Floats:
        with self._on_device(), torch.no_grad():
            return _array(torch.cat([self._predict(part) for part in self._slices(batch)]))

    def state(self) -> State:
        optimizer = {
            name + end: _array(self._optimizer.state[weight][end[1:]])
            for name, weight in self._weights.items()
            if self._optimizer.state[weight]  # none for a layer that the model never calls
            for end in MOMENTS
        }
        if self._is_scaled:
            optimizer[_LOSS_SCALE] = np.array([self._scale], np.float32)
        weights = {name: _array(weight) for name, weight in self._weights.items()}
        return State(weights, optimizer, self._alphas)

    def assign(self, weights: Arrays) -> None:
        with torch.no_grad():
            for name, weight in self._weights.items():
                weight.copy_(torch.tensor(weights[name]))

    def _gradients(self, batch: Arrays) -> tuple[torch.Tensor, torch.Tensor]:
        """Leaves the clipped gradients on the weights. Returns each example's loss, and the norm
        before clipping, which is the same on every worker."""
        losses, weights = [], self._weights.values()
        for part in self._slices(batch):
            loss = self._network.loss(self._predict(part), part)
            loss = loss.sum(1) if loss.ndim > 1 else loss
            # Over the whole batch, so that a short last slice weighs no more than its share.
            ((loss * part["weight"]).sum() / self._settings.batch_size * self._scale).backward()
            losses.append(loss.detach())
        if distributed.is_joined(self._settings):
            distributed.sum_gradients(weights)
        if self._scale != 1:
            torch._foreach_div_([w.grad for w in weights if w.grad is not None], self._scale)
        limit = self._settings.max_grad_norm or math.inf
        return torch.cat(losses), torch.nn.utils.clip_grad_norm_(weights, limit)

    def _restore(self, moments: Arrays, step: int) -> None:
        for name, weight in self._weights.items():
            if name + MOMENTS[0] not in moments:
                continue
            # The fused optimizer walks raw memory, so moments need their weight's layout.
            self._optimizer.state[weight] = {
                "step": torch.tensor(float(step), device=self._step_device()),
                **{
                    end[1:]: torch.empty_like(weight).copy_(torch.tensor(moments[name + end]))
                    for end in MOMENTS
                },
            }

    def _step_device(self) -> torch.device | str:
        return self._device if self._optimizer.defaults["fused"] else "cpu"

    def _roominess(self) -> int:
        """A step that keeps every block's activations leaves room for several times its examples
        where none are kept, which takes a sixth off a UNet's evaluation. A size that was asked for
        stands, and workers must make the same number of passes."""
        settings = self._settings
        is_bound = settings.checkpointed(1) or settings.micro_batch_size or settings.workers > 1
        return 5 if self._alphas and not is_bound else 1

    def _slices(self, batch: Arrays, times: int = 1) -> Iterator[dict[str, torch.Tensor]]:
        for part in slices(batch, self._settings.slice_size * times):
            yield {name: torch.tensor(array, device=self._device) for name, array in part.items()}

    def _predict(self, part: dict[str, torch.Tensor]) -> Any:
        """The adapter and the optimizer stay in float32; only the forward pass is narrowed."""
        dtype = torch.float16 if self._precision == "float16" else torch.bfloat16
        with torch.autocast(self._device.type, dtype, self._precision != "float32"):
            return self._network.predict(self._model, part)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with (
            naming_exhaustion(self._device),
            repeatable(self._device, self._settings.deterministic),
        ):
            yield


def _trained(model: torch.nn.Module, state: State) -> dict[str, torch.nn.Parameter]:
    if state.alphas:
        return lora.attach(model, state)
    model.load_state_dict({name: torch.tensor(each) for name, each in state.weights.items()})
    return dict(model.named_parameters())


def _checkpoint_blocks(model: Any, settings: Settings) -> None:
    places: dict[int, int] = {}  # of each block, in the order that they run

    def run(block: torch.nn.Module, *inputs: Any) -> Any:
        place = places.setdefault(id(block), len(places))
        if place < settings.checkpointed(len(places)):
            return checkpoint.checkpoint(block.__call__, *inputs, use_reentrant=False)
        return block(*inputs)

    if settings.checkpointed(1):
        model.enable_gradient_checkpointing(run)


def _array(tensor: torch.Tensor) -> NDArray[Any]:
    return np.array(tensor.detach().float().cpu().numpy(), order="C")
