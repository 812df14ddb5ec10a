"""The memory that each stage of a run needs, counted on models that have shapes and no weights."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import torch

from tunebook.backends.torch import distributed, lora
from tunebook.backends.torch.device import choose_device, choose_precision, undisturbed
from tunebook.backends.weights import is_quantized
from tunebook.core.protocols import Family, State
from tunebook.core.settings import Settings
from tunebook.data.buckets import View
from tunebook.data.plan import Need
from tunebook.models import parts
from tunebook.models.activations import input_shape, working_bytes
from tunebook.models.latent import TextToImage

# A VAE holds about this many of its largest feature map at once: input, norm, output, workspace.
_VAE_MAPS = 4
# CUDA's autocast keeps the inputs of norms in float32, and then a narrow copy for each LoRA layer.
# This is reckoned for a FLUX.1 block, and not measured.
_AUTOCAST = 1.4
# With the freed memory that lies among them, activations take this many times their bytes on a CPU.
_SCATTER = {"torch": 1.5, "mlx": 2}


@dataclass(frozen=True)
class Footprint:
    """In bytes, for one worker. The framework's own gigabyte or so is not counted."""

    bucket: tuple[int, ...]  # the one that takes the most to train on
    before: dict[str, Need]  # the stages before training
    held: int  # the frozen weights, the adapter and its optimizer
    working: list[int]  # for one example, by the number of checkpointed blocks
    after: dict[str, Need]

    @classmethod
    def of(cls, family: Family, settings: Settings, state: State, views: Sequence[View]) -> Self:
        """`views` has an input of each bucket."""
        latent = family if isinstance(family, TextToImage) else None
        view = max(views, key=lambda each: math.prod(input_shape(family, each)))
        dtype = getattr(torch, precision(settings)) if latent else torch.float32
        with undisturbed():
            model = _cast(family.skeleton(), dtype)
        frozen = _weights(model, settings.quantize)
        if settings.shard:  # two blocks are whole: the one at work, and the next
            whole = 2 * max((_weights(block) for _, block in distributed.blocks(model)), default=0)
            frozen = min(frozen, frozen // settings.workers + whole)
        # Weights, gradients and two moments, in float32.
        held = frozen + 4 * sum(weight.nbytes for weight in state.weights.values())
        lora.attach(model, state)
        working = working_bytes(family, _cast(model, dtype), view, _matrix(settings, dtype))
        working = [int(_excess(settings, dtype) * size) for size in working]
        if latent is None:
            return cls(view.bucket, {}, held, working, {})

        folder, after = latent.source.folder, {}
        texts = (parts.skeleton(folder, name) for name in parts.names(folder, "text_encoder"))
        pixels = "clips" if view.window else "pictures"
        raw = max(views, key=lambda each: math.prod(each.bucket))
        vae = partial(_vae, folder, (folder / "vae/config.json").read_bytes())
        before = {
            "encoding captions": Need(sum(_weights(_cast(each, dtype)) for each in texts), 0),
            f"encoding {pixels}": vae(raw, decoding=False),
        }
        if settings.preview_every or (settings.class_prompt and not settings.class_data):
            need = vae(View(settings.sample_size, window=settings.sample_window), decoding=True)
            after["previews"] = Need(held + need.weights, need.working)
        return cls(view.bucket, before, held, working, after)

    def training(self, examples: int, checkpointed: int) -> Need:
        return Need(self.held, examples * self.working[checkpointed])

    def needs(self, settings: Settings) -> dict[str, Need]:
        """By stage, in order."""
        training = self.training(settings.slice_size, settings.checkpointed(len(self.working) - 1))
        return {**self.before, "training": training, **self.after}


def precision(settings: Settings) -> str:
    return choose_precision(settings.precision, choose_device(settings.device))


def available(settings: Settings) -> tuple[str, int]:
    """The device's name and its whole memory. A Mac lets its GPU have only a part of its own."""
    device = choose_device(settings.device)
    if device.type == "cuda" and settings.backend == "torch":
        facts = torch.cuda.get_device_properties(device)
        return facts.name, facts.total_memory
    if device.type == "mps":
        return "this Mac's GPU", torch.mps.recommended_max_memory()
    return "this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _matrix(settings: Settings, dtype: torch.dtype) -> torch.dtype | None:
    """torch has fused attention for the CPU and CUDA. On MPS, attention that needs a gradient is
    worked out in float32, and MLX's backward pass has the matrix too."""
    if settings.backend == "mlx":
        return dtype
    return torch.float32 if choose_device(settings.device).type == "mps" else None


def _excess(settings: Settings, dtype: torch.dtype) -> float:
    """The memory that activations take, over the bytes that they hold."""
    if choose_device(settings.device).type == "cuda" and settings.backend == "torch":
        return 1 if dtype == torch.float32 else _AUTOCAST
    return _SCATTER[settings.backend]


def _cast(model: Any, dtype: torch.dtype) -> Any:
    return torch.nn.Module.to(model, dtype)  # diffusers' own `to` warns of every cast


def _weights(model: Any, bits: int | None = None) -> int:
    """Both back ends keep about half a bit of scales for each quantised weight."""
    return sum(
        int(weight.numel() * (bits + 0.5) / 8)
        if bits and is_quantized(name, tuple(weight.shape))
        else weight.nbytes
        for name, weight in model.named_parameters()
    )


@lru_cache(16)
def _vae(folder: Path, _config: bytes, view: View, decoding: bool) -> Need:
    """This is remembered, since tracing Wan's takes seconds and a plan may try several settings."""
    vae = parts.skeleton(folder, "vae")
    if not decoding:
        return Need(_weights(vae), _largest(vae, lambda: _encode(vae, view)))
    code = _encode(vae, view)
    given = [code, *[code.new_zeros(1)] * vae.config.get("timestep_conditioning", 0)]
    return Need(_weights(vae), _largest(vae, lambda: vae.decode(*given)))


def _encode(vae: Any, view: View) -> Any:
    shape: tuple[int, ...] = view.size[::-1]
    if view.window:  # one tile at a time
        shape = view.window.frames, *(min(side, vae.tile_sample_min_height) for side in shape)
    return vae.encode(torch.empty(1, 3, *shape, device="meta")).latent_dist.mean


def _largest(model: Any, run: Callable[[], object]) -> int:
    sizes: list[int] = []
    layers = (
        layer for layer in model.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d)
    )
    hooks = [
        layer.register_forward_hook(lambda *call: sizes.append(call[2].nbytes)) for layer in layers
    ]
    run()
    for hook in hooks:
        hook.remove()
    return _VAE_MAPS * max(sizes)
