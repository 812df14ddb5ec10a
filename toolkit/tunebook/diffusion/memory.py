"""The memory that each stage of a run needs, counted on models that have shapes and no weights."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil
import torch
from torch.nn.functional import scaled_dot_product_attention

from tunebook.adapters.names import TEXT_ENCODER
from tunebook.backends.torch import distributed, lora
from tunebook.backends.torch.device import (
    choose_device,
    choose_precision,
    has_own_memory,
    undisturbed,
)
from tunebook.backends.weights import by_block, is_quantized
from tunebook.data.buckets import View, sample_view
from tunebook.diffusion import parts
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Family, checkpointed, control_key, has_controls
from tunebook.diffusion.latent import TextToImage, is_video_vae, moments
from tunebook.diffusion.noise import host_values
from tunebook.text import ordinary
from tunebook.training.task import Shapes, State

# The stages of a run, as a plan names them.
CAPTIONS, PICTURES, CLIPS = "encoding captions", "encoding pictures", "encoding clips"
TRAINING, PREVIEWS = "training", "previews"
_CONTAINER_LIMITS = [
    Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes")
]
_Storages = set[torch.UntypedStorage]


@dataclass(frozen=True)
class Need:
    """The memory that one stage of a run needs, in bytes."""

    weights: int
    working: int

    @property
    def total(self) -> int:
        return self.weights + self.working


def input_shape(family: Family, view: View) -> tuple[int, ...]:
    if isinstance(family, TextToImage):
        return family.latents.shape(view.size, view.window)
    return 3, *view.size[::-1]


def _with_controls(family: TextToImage, view: View, shapes: Shapes) -> Shapes:
    """Returns the shapes that an example's controls add to these, or make longer."""
    found: dict[str, tuple[int, ...]] = {}
    for slot, size in enumerate((view.size, *view.references)):
        encoded = family.control_encoder.shapes(family.latents.shape(size, view.window))
        found |= {control_key(name, slot): shape for name, shape in encoded.items()}
    more = len(view.references) * family.text_encoder.reference_tokens
    for name in shapes.keys() & {"text", "text_mask"}:
        found[name] = (shapes[name][0] + more, *shapes[name][1:])
    return found


def _input_size(family: Family, view: View) -> int:
    """Returns the number of values in an example's input, with its references."""
    sizes = (view.size, *view.references)
    return sum(math.prod(input_shape(family, View(size, window=view.window))) for size in sizes)


def working_bytes(
    family: Family, model: Any, view: View, matrix: torch.dtype | None, has_control: bool
) -> list[int]:
    """Returns one example's peak bytes with no block checkpointed, then one, two, and so on.
    `matrix` is the dtype of attention's tokens × tokens matrix, where one is kept."""
    shapes: dict[str, tuple[int, ...]] = {"timestep": (), "guidance": (), "fps": ()}
    shapes |= {"geometry": (6,), "noised": input_shape(family, view)}
    if isinstance(family, TextToImage):
        shapes |= family.text_encoder.shapes
        shapes |= {name: ids.shape for name, ids in family.text_encoder.tokenize("").items()}
        shapes |= _with_controls(family, view, shapes) if has_control else {}
    batch: dict[str, Any] = {
        k: torch.empty(1, *s, dtype=model.dtype, device="meta") for k, s in shapes.items()
    }
    # The longest text, and the first expert.
    batch |= host_values(
        {"timestep": np.array([math.inf])}
        | {k: np.ones((1, *s)) for k, s in shapes.items() if k == "text_mask"}
    )
    weights = {weight.untyped_storage() for weight in model.parameters()}
    outside: _Storages = set()
    inputs: list[_Storages] = []
    insides: list[_Storages] = []

    def total(*groups: _Storages) -> int:
        return sum(storage.nbytes() for storage in set().union(*groups) - weights)

    def keeping(storages: _Storages) -> Any:
        def keep(tensor: torch.Tensor) -> None:
            storages.add(tensor.untyped_storage())

        return torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0))

    def block(module: Any, *given: Any) -> Any:
        inputs.append({x.untyped_storage() for x in given if isinstance(x, torch.Tensor)})
        insides.append(set())
        with keeping(insides[-1]):
            return module(*given)

    model.enable_gradient_checkpointing(block)
    with torch.enable_grad(), keeping(outside), _Attention(matrix):
        family.denoisers["torch"]().predict(model, batch)

    sizes, peaks = list(map(total, insides)), []
    for count in range(len(sizes) + 1):
        kept = total(outside, *inputs[:count])
        # The backward pass begins with the inside of every other block, and ends with one at a
        # time. A block's gradients are as large as its inside.
        first = total(outside, *inputs[:count], *insides[count:])
        peaks.append(max(first, kept + max(sizes[:count], default=0)) + max(sizes))
    return peaks


class _Attention(torch.overrides.TorchFunctionMode):
    """Attention that saves the same tensors for the backward pass as a real device's does."""

    def __init__(self, matrix: torch.dtype | None) -> None:
        super().__init__()
        self._matrix = matrix

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs)
        q, k, v = args[:3] or (kwargs[name] for name in ("query", "key", "value"))
        if self._matrix is None:
            return _KeepsItsInputs.apply(q, k, v)
        return ((q @ k.mT).softmax(-1, dtype=self._matrix) @ v.to(self._matrix)).to(v.dtype)


class _KeepsItsInputs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(q, k, v, output := torch.empty_like(q))
        return output


# A VAE holds about this many of its largest feature map at once: input, norm, output, workspace.
_VAE_MAPS = 4
# CUDA's autocast keeps the inputs of norms in float32, and then a narrow copy for each LoRA layer.
# This is reckoned for a FLUX.1 block, and not measured.
_AUTOCAST = 1.4
# With the freed memory that lies among them, activations take this many times their bytes on a CPU.
_FRAGMENTATION = {"torch": 1.5, "mlx": 2}


@dataclass(frozen=True)
class Footprint:
    """One worker's memory needs in bytes, without the framework's own gigabyte or so."""

    bucket: tuple[int, ...]  # the one that takes the most to train on
    before: dict[str, Need]  # the stages before training
    frozen: Mapping[str, torch.Tensor]  # the denoiser's weights, as shapes
    adapter: int  # with its gradients and its optimizer
    largest_block: int
    working: list[int]  # for one example, by the number of checkpointed blocks
    previews: Need | None  # beside what is held

    @classmethod
    def of(
        cls, family: Family, config: DiffusionConfig, state: State, views: Sequence[View]
    ) -> Self:
        """Estimates a run's footprint. `views` holds one input of each bucket."""
        latent = family if isinstance(family, TextToImage) else None
        view = max(views, key=partial(_input_size, family))
        dtype = getattr(torch, precision(config)) if latent else torch.float32
        with undisturbed():
            model = _cast(family.skeleton(), dtype)
        # Weights, gradients and two moments, in float32. Prodigy has two more of them.
        copies = 6 if config.optimizer == "prodigy" else 4
        if config.ema_decay:
            copies += 1
        adapter = copies * sum(weight.nbytes for weight in state.weights.values())
        largest = max((_weights(block) for _, block in distributed.blocks(model)), default=0)
        held = dict(model.named_parameters()), adapter, largest
        lora.attach(model, state, dropout=config.lora_dropout)
        matrix, has_control = _attention_dtype(config, dtype), has_controls(family, config)
        working = working_bytes(family, _cast(model, dtype), view, matrix, has_control)
        passes = 2 if config.class_word else 1  # whose activations are kept together
        working = [int(passes * _overhead(config, dtype) * size) for size in working]
        if latent is None:
            return cls(view.bucket, {}, *held, working, None)

        folder, previews = latent.source.folder, None
        texts = (parts.skeleton(folder, name) for name in parts.names(folder, "text_encoder"))
        raw = max(views, key=lambda view: math.prod(view.bucket))
        vae = partial(_vae, folder, ordinary(folder / "vae/config.json").read_bytes())
        before = {
            CAPTIONS: Need(sum(_weights(_cast(encoder, dtype)) for encoder in texts), 0),
            CLIPS if view.window else PICTURES: vae(raw, decoding=False),
        }
        if config.preview_every or (config.class_prompt and not config.class_data):
            preview = sample_view(config)
            previews = vae(View(preview.size, window=preview.window), decoding=True)
        return cls(view.bucket, before, *held, working, previews)

    @property
    def block_count(self) -> int:
        """The number of blocks that can be checkpointed."""
        return len(self.working) - 1

    def _block_bytes(self, bits: int | None) -> list[int]:
        """Returns the bytes that each block would keep in main memory, in their order."""
        shapes = {name: tuple(weight.shape) for name, weight in self.frozen.items()}
        return [sum(_bytes(k, self.frozen[k], bits) for k in block) for block in by_block(shapes)]

    def held(self, config: DiffusionConfig) -> int:
        """Returns the bytes of the frozen weights on the device, the adapter and its optimizer."""
        frozen = sum(_bytes(name, w, config.quantize) for name, w in self.frozen.items())
        if config.shard:  # two blocks are whole: the one at work, and the next
            encoders = sum(w.nbytes for k, w in self.frozen.items() if k.startswith(TEXT_ENCODER))
            share = (frozen - encoders) // config.workers + 2 * self.largest_block
            frozen = min(frozen, share + encoders)
        elif away := self.offloaded(config):  # the same two come to the device
            blocks = self._block_bytes(config.quantize)[: config.offloaded_blocks]
            frozen += sum(sorted(blocks)[-2:]) - away
        return frozen + self.adapter

    def offloaded(self, config: DiffusionConfig) -> int:
        count = config.offloaded_blocks
        return (
            sum(self._block_bytes(config.quantize)[:count])
            if count and has_own_memory(config)
            else 0
        )

    def needs(self, config: DiffusionConfig) -> dict[str, Need]:
        """Returns the memory that each stage needs, in the order that they run."""
        held, per_example = self.held(config), self.working[checkpointed(config, self.block_count)]
        found = {**self.before, TRAINING: Need(held, config.slice_size * per_example)}
        if self.previews:
            found[PREVIEWS] = Need(held + self.previews.weights, self.previews.working)
        return found


def precision(config: DiffusionConfig) -> str:
    return choose_precision(config.precision, choose_device(config.device))


def available(config: DiffusionConfig) -> tuple[str, int]:
    """Returns the device's name and total memory. A Mac's GPU gets only part of the machine's."""
    device = choose_device(config.device)
    if device.type == "cuda" and config.backend == "torch":
        facts = torch.cuda.get_device_properties(device)
        return facts.name, facts.total_memory
    if device.type == "mps":
        return "this Mac's GPU", torch.mps.recommended_max_memory()
    return "this machine", main_memory()


def free(config: DiffusionConfig) -> int:
    """Returns the bytes that a run on torch may take now. Running out of main memory kills a
    process, or another, so there it is half of what is free, shared among the workers."""
    device = choose_device(config.device)
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(free_main_memory(), available(config)[1]) // 2 // config.workers


def free_main_memory() -> int:
    """Returns the machine's, or less where a container has a limit."""
    found: int = psutil.virtual_memory().available
    for limit in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            found = min(found, int(limit.read_text()) - psutil.Process().memory_info().rss)
    return found


def main_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _attention_dtype(config: DiffusionConfig, dtype: torch.dtype) -> torch.dtype | None:
    """Returns the dtype of the attention matrix, or None where attention is fused (torch on the CPU
    and CUDA). MPS uses float32 when it needs a gradient, and MLX's backward pass keeps it too."""
    if config.backend == "mlx":
        return dtype
    return torch.float32 if choose_device(config.device).type == "mps" else None


def _overhead(config: DiffusionConfig, dtype: torch.dtype) -> float:
    """Returns the ratio of the memory that activations take to the bytes that they hold."""
    if choose_device(config.device).type == "cuda" and config.backend == "torch":
        return 1 if dtype == torch.float32 else _AUTOCAST
    return _FRAGMENTATION[config.backend]


def _cast(model: Any, dtype: torch.dtype) -> Any:
    return torch.nn.Module.to(model, dtype)  # diffusers' own `to` warns of every cast


def _weights(model: Any) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _bytes(name: str, weight: torch.Tensor, bits: int | None) -> int:
    """Both back ends add about half a bit to each quantised weight."""
    is_packed = bits and is_quantized(name, tuple(weight.shape))
    return int(weight.numel() * (bits + 0.5) / 8) if bits and is_packed else weight.nbytes


@lru_cache(16)
def _vae(folder: Path, _config: bytes, view: View, decoding: bool) -> Need:
    """Returns a VAE's need. It is cached: tracing Wan's takes seconds, and a plan may repeat it."""
    vae = parts.skeleton(folder, "vae")
    if not decoding:
        return Need(_weights(vae), _largest(vae, lambda: _encode(vae, view)))
    code = _encode(vae, view)
    timestep = [code.new_zeros(1)] if vae.config.get("timestep_conditioning") else []
    return Need(_weights(vae), _largest(vae, lambda: vae.decode(code, *timestep)))


def _encode(vae: Any, view: View) -> Any:
    shape: tuple[int, ...] = view.size[::-1]
    if view.window:  # one tile at a time
        shape = view.window.frames, *(min(side, vae.tile_sample_min_height) for side in shape)
    elif is_video_vae(vae):  # for pictures
        shape = 1, *shape
    return moments(vae, torch.empty(1, 3, *shape, device="meta"))[0]


def _largest(model: Any, run: Callable[[], object]) -> int:
    sizes: list[int] = []
    hooks = [
        layer.register_forward_hook(lambda _, inputs, output: sizes.append(output.nbytes))
        for layer in model.modules()
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d)
    ]
    run()
    for hook in hooks:
        hook.remove()
    return _VAE_MAPS * max(sizes)
