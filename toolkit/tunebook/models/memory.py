"""The memory that each stage of a run needs, counted on models that have shapes and no weights."""

import os
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from tunebook.backends.torch import lora
from tunebook.backends.torch.device import choose_device, choose_precision, undisturbed
from tunebook.backends.weights import is_quantized
from tunebook.core.protocols import Family, State
from tunebook.core.settings import Settings
from tunebook.data.buckets import View
from tunebook.data.plan import Need
from tunebook.models import parts
from tunebook.models.latent import TextToImage

# A VAE holds about this many of its largest feature map at once: input, norm, output, workspace.
_VAE_MAPS = 4


def estimate(family: Family, settings: Settings, state: State, view: View) -> dict[str, Need]:
    """By stage, in order. The framework's own gigabyte or so is not counted."""
    dtype = getattr(torch, choose_precision(settings.precision, choose_device(settings.device)))
    latent = family if isinstance(family, TextToImage) else None
    model = _cast(family.skeleton(), dtype if latent else torch.float32)
    # Weights, gradients and two moments, in float32.
    held = _weights(model, settings.quantize) + 4 * sum(w.nbytes for w in state.weights.values())
    training = Need(held, _activations(family, model, settings, state, view))
    if latent is None:
        return {"training": training}

    encoders = (
        parts.skeleton(latent.source.folder, p)
        for p in parts.names(latent.source.folder, "text_encoder")
    )
    needs = {"encoding captions": Need(sum(_weights(_cast(each, dtype)) for each in encoders), 0)}
    vae = parts.skeleton(latent.source.folder, "vae")
    shape = view.bucket if view.window else view.size[::-1]
    if view.window:  # one tile at a time
        shape = shape[0], *(min(side, vae.tile_sample_min_height) for side in shape[1:])
    pixels = torch.empty(1, 3, *shape, device="meta")
    stage = "encoding clips" if view.window else "encoding pictures"
    needs[stage] = Need(_weights(vae), _largest(vae, lambda: vae.encode(pixels)))
    needs["training"] = training
    if settings.preview_every or settings.class_prompt:
        code = vae.encode(pixels).latent_dist.mean
        given = [code, *[code.new_zeros(1)] * vae.config.get("timestep_conditioning", 0)]
        needs["previews"] = Need(held + _weights(vae), _largest(vae, lambda: vae.decode(*given)))
    return needs


def available(settings: Settings) -> tuple[str, int]:
    """The device's name and its whole memory."""
    device = choose_device(settings.device)
    if device.type == "cuda" and settings.backend == "torch":
        facts = torch.cuda.get_device_properties(device)
        return facts.name, facts.total_memory
    return "this machine", os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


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


def _activations(family: Family, model: Any, settings: Settings, state: State, view: View) -> int:
    """What a forward pass keeps for the backward pass. With checkpointing, that is each block's
    inputs, and the inside of one block."""
    dtype, shapes = model.dtype, {"timestep": (), "guidance": (), "fps": (), "geometry": (6,)}
    if isinstance(family, TextToImage):
        shapes |= {**family.reading.shapes, "noised": family.latents.shape(view.size, view.window)}
    else:
        shapes["noised"] = (3, *view.size[::-1])
    batch = {
        name: torch.empty(settings.slice_size, *shape, dtype=dtype, device="meta")
        for name, shape in shapes.items()
    }
    with undisturbed():
        lora.attach(model, state)
    weights = {weight.untyped_storage() for weight in _cast(model, dtype).parameters()}
    kept: set[torch.UntypedStorage] = set()
    insides = [0]

    def total(storages: Iterable[torch.UntypedStorage]) -> int:
        return sum(storage.nbytes() for storage in storages if storage not in weights)

    def keeping(storages: set[torch.UntypedStorage]) -> Any:
        def keep(tensor: torch.Tensor) -> None:
            storages.add(tensor.untyped_storage())

        return torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0))

    def block(module: Any, *inputs: Any) -> Any:
        kept.update(x.untyped_storage() for x in inputs if isinstance(x, torch.Tensor))
        with keeping(inside := set[torch.UntypedStorage]()):
            output = module(*inputs)
        insides.append(total(inside))
        return output

    if settings.gradient_checkpointing:
        model.enable_gradient_checkpointing(block)
    with torch.enable_grad(), keeping(kept), _Attention(fused=settings.backend == "torch"):
        family.networks["torch"]().predict(model, batch)
    # A block's gradients are as large as its inside.
    return total(kept) + 2 * max(insides)


class _Attention(torch.overrides.TorchFunctionMode):
    """On a real device, torch keeps no tokens × tokens matrix. MLX's backward pass has one."""

    def __init__(self, fused: bool) -> None:
        super().__init__()
        self._fused = fused

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is not scaled_dot_product_attention:
            return function(*args, **kwargs)
        q, k, v = args[:3] or (kwargs[name] for name in ("query", "key", "value"))
        return _KeepsItsInputs.apply(q, k, v) if self._fused else (q @ k.mT).softmax(-1) @ v


class _KeepsItsInputs(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(q, k, v, output := torch.empty_like(q))
        return output
