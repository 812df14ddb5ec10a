"""Filling a model with its frozen weights, one at a time: quantised, or kept off the device."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import nn

from tunebook.backends import weights
from tunebook.backends.memory import trim
from tunebook.backends.torch import distributed
from tunebook.backends.torch.adapted import Adapted, row_squares
from tunebook.backends.torch.offloading import Offloader


def load(
    skeleton: nn.Module,
    files: Sequence[Path],
    device: torch.device,
    dtype: torch.dtype,
    bits: int | None,
    shard: bool = False,
    offloaded: Collection[str] = (),
) -> nn.Module:
    """With `shard`, each block is split among the workers once it is whole, so no device ever
    holds the model. The `offloaded` weights of linear layers stay in main memory."""
    shapes = {name: tuple(weight.shape) for name, weight in skeleton.state_dict().items()}
    precise = set(getattr(skeleton, "_keep_in_fp32_modules", None) or ())  # as diffusers keeps them
    places = weights.places(files, shapes)
    # In the model's own order, a block's weights come together.
    ending = defaultdict(list)
    for path, block in distributed.blocks(skeleton) if shard else ():
        ending[f"{path}.{list(block.state_dict())[-1]}"].append(block)
    offloader = Offloader(device)
    for name in shapes if shard else places:
        weight_dtype = dtype if precise.isdisjoint(name.split(".")) else torch.float32
        # Opened for each weight, or the pages of a whole shard would stay mapped.
        with safetensors.safe_open(places[name], "pt") as opened:
            weight = opened.get_tensor(name).to(device, weight_dtype, copy=True)
        path, _, attribute = name.rpartition(".")
        layer = skeleton.get_submodule(path)
        is_packed = bits and weights.is_quantized(name, shapes[name])
        if isinstance(layer, nn.Linear) and (is_packed or name in offloaded):
            skeleton.set_submodule(path, replacement := FrozenLinear(weight, layer.bias, bits))
            if name in offloaded:
                replacement.offload(offloader, name)
        else:
            setattr(layer, attribute, nn.Parameter(weight, requires_grad=False))
        for block in ending[name]:
            distributed.shard(block, device)
    for name, buffer in list(skeleton.named_buffers()):  # which no file holds
        path, _, attribute = name.rpartition(".")
        narrowed = buffer.float() if buffer.dtype == torch.float64 else buffer  # as a Mac needs
        setattr(skeleton.get_submodule(path), attribute, narrowed.to(device))
    return skeleton


def offload(model: nn.Module, names: Collection[str]) -> None:
    """Moves these weights of a loaded model to main memory, with or without LoRA around them."""
    in_use = (layer.offloader for layer in model.modules() if isinstance(layer, FrozenLinear))
    offloader = next(filter(None, in_use), None) or Offloader(next(model.parameters()).device)
    for name in names:
        path = name.rpartition(".")[0]
        if isinstance(model.get_submodule(path), Adapted):
            path += ".base"
        layer = model.get_submodule(path)
        if isinstance(layer, nn.Linear) and not isinstance(layer, FrozenLinear):
            old = layer.weight
            model.set_submodule(path, layer := FrozenLinear(old.data, layer.bias, None))
            old.data = old.new_empty(0)  # a snapshot of the model may still hold the old layer
        if isinstance(layer, FrozenLinear) and not layer.offloader:
            layer.offload(offloader, name)


class FrozenLinear(nn.Linear):
    """A weight that is made ready for each pass: copied from main memory, unpacked, or both.

    bitsandbytes' own layers differ by device: they round activations in 8 bits, and on some CPUs
    they repack 4 bits into a form that has no gradient. diffusers' group offloading moves a block
    away after its forward pass, and the block's adapter with it, so it does not serve training.
    """

    def __init__(self, weight: torch.Tensor, bias: nn.Parameter | None, bits: int | None) -> None:
        super().__init__(weight.shape[1], weight.shape[0], bias=False, device="meta")
        self._unpack: Callable[..., torch.Tensor]
        stored, self._unpack = _packed(weight, bits) if bits else (weight, lambda same: same)
        self.stored: Callable[[], torch.Tensor] = lambda: stored  # on the device
        self.offloader: Offloader | None = None
        # Of the rows before they were rounded, so that DoRA's magnitudes suit the published model.
        self.row_squares = row_squares(weight) if bits else None
        # Models look at a layer's `weight` for its device and precision.
        self.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)
        self.bias = bias  # type: ignore[assignment]
        self._trims = bool(bits) and weight.device.type == "cpu" and weight.nbytes >= 1 << 20
        if self._trims:
            trim()

    def offload(self, offloader: Offloader, name: str) -> None:
        self.offloader = offloader
        self.stored = offloader.keep(weights.block_of(name), self.stored())

    def unpack(self) -> torch.Tensor:
        if self._trims:
            trim()
        return self._unpack(self.stored())

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = _Unpacking.apply(input, self.unpack, self.bias)
        return output


def _packed(weight: torch.Tensor, bits: int) -> tuple[torch.Tensor, Callable[..., torch.Tensor]]:
    """Returns the packed weight, and the function that unpacks it."""
    from bitsandbytes import functional

    if bits == 4:
        # bitsandbytes' CPU kernel unpacks wrongly unless each row is whole blocks.
        shape, size = weight.shape, weight.numel()
        if shape[1] % 64:
            weight = nn.functional.pad(weight.flatten(), (0, -size % 64)).view(-1, 64)
        packed, scales = functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")

        def unpack(stored: torch.Tensor) -> torch.Tensor:
            whole: torch.Tensor = functional.dequantize_4bit(stored, quant_state=scales)
            return whole.flatten()[:size].view(shape)

        return packed, unpack
    packed, scales = functional.quantize_blockwise(weight, blocksize=64)
    return packed, partial(functional.dequantize_blockwise, quant_state=scales)


class _Unpacking(torch.autograd.Function):
    """Autograd would keep every unpacked weight until the backward pass: the whole model."""

    @staticmethod
    def forward(
        context: Any, x: torch.Tensor, unpack: Callable[[], torch.Tensor], bias: torch.Tensor | None
    ) -> torch.Tensor:
        context.unpack = unpack
        weight = unpack()
        return nn.functional.linear(x.to(weight.dtype), weight, bias)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return gradient @ context.unpack(), None, None
