"""A frozen layer with an adapter around it: the arithmetic of LoRA, DoRA and LoKr on torch."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, dropout

from tunebook.errors import TunebookError
from tunebook.training.kinds import DORA, LOKR


class Factor(nn.Module):
    """One of an adapter's weights. As a module of its own, it has peft's name, and comes after the
    base's weights, so that a model's first parameter still tells its dtype."""

    strength: Tensor | None = None  # see `kinds.STRENGTH`

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(values)


class Adapted(nn.Module):
    """Computes what peft's layer of the same kind does, but never forms an update of the
    layer's full size. One `addmm` does the last product, the scale and the sum."""

    is_off = False  # see `lora.switched_off`
    dropout_rate = 0.0  # of the adapter's input
    _folded: Tensor | None = None  # see `lora.folded`

    def __init__(self, base: Any, kind: str, factors: Mapping[str, Tensor], scale: float) -> None:
        """`factors` are by peft's names, such as "lora_A"."""
        super().__init__()
        self.base, self.kind, self.scale = base, kind, scale
        self._is_convolution = isinstance(base, nn.Conv2d)
        for name, values in factors.items():
            self.add_module(name, Factor(values))
        if kind == DORA and "lora_magnitude_vector" not in factors:
            self.lora_magnitude_vector = Factor(self.lengths())

    def __getattr__(self, name: str) -> Any:
        """Models look at a layer's `weight` for their precision, and at its sizes."""
        modules = self.__dict__.get("_modules", {})
        if name in modules or name.startswith("_") or "base" not in modules:
            return super().__getattr__(name)
        return getattr(modules["base"], name)

    @property
    def factors(self) -> dict[str, Tensor]:
        return {k: v.weight for k, v in self.named_children() if isinstance(v, Factor)}

    def forward(self, x: Tensor) -> Tensor:
        if self.is_off:
            return self._base_alone(x)
        base = self.base
        if self._folded is not None:
            return conv2d(x, self._folded, base.bias, base.stride, base.padding, base.dilation)
        if x.is_nested:  # as torch's encoder makes of a padded batch in evaluation mode
            return torch.nested.as_nested_tensor(list(map(self.forward, x.unbind())))
        if self._is_convolution:
            return self._adapted(x)
        return self._adapted(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)

    def _is_training(self) -> bool:
        """A denoiser stays in evaluation mode, so that its own dropout is off."""
        return torch.is_grad_enabled()

    def _base_alone(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            raise TunebookError(
                "no gradient can be computed while the adapter is off, since gradient "
                "checkpointing would repeat a pass with other layers than it had. Call backward "
                "once the adapter is on again"
            )
        output: Tensor = self.base(x)
        return output

    def _adapted(self, x: Tensor) -> Tensor:
        """Takes a linear layer's input as rows, or a convolution's as it is."""
        given = dropout(x, self.dropout_rate) if self.dropout_rate and self._is_training() else x
        low, up = self._kronecker(given) if self.kind == LOKR else self._low_rank(given)
        plain = self.base(x)
        output = self._add(plain, low, up)
        if self.kind != DORA:
            return output
        # As in peft, the change of length goes by the input that dropout has left.
        scaled = output if given is x else self._add(self.base(given), low, up)
        shape = (-1, 1, 1) if self._is_convolution else (-1,)
        if (bias := self.base.bias) is not None:
            scaled = scaled - bias.view(shape).to(scaled.dtype)
        output = torch.addcmul(output, scaled, (self._gains() - 1).view(shape).to(scaled.dtype))
        strength = self.lora_magnitude_vector.strength
        return output if strength is None else plain + strength * (output - plain)

    def _low_rank(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns A·x, and B."""
        down, up = self.lora_A.weight, self.lora_B.weight
        x = _for_adapter(x, down)
        return self._convolve(x, down) if self._is_convolution else x @ down.T, up

    def _kronecker(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the rows and the weight of the last product in (w1 ⊗ w2)·x, which is w1·X·w2ᵀ
        with x cut into the rows of X. A convolution with a whole w2 has no last product."""
        w1, is_whole = self.lokr_w1.weight, "lokr_w2" in self._modules
        down = self.lokr_w2.weight if is_whole else self.lokr_w2_b.weight
        up = None if is_whole else self.lokr_w2_a.weight
        x, count = _for_adapter(x, w1), w1.shape[1]
        if self._is_convolution:
            kernels = down.reshape(len(down), -1, *self.base.kernel_size).repeat(count, 1, 1, 1)
            blocks = self._convolve(x, kernels, count).movedim(-3, -1).reshape(-1, count, len(down))
        elif is_whole:
            blocks, up = x.unflatten(1, (count, -1)), down
        else:
            blocks = x.unflatten(1, (count, -1)) @ down.T
        return (w1 @ blocks).flatten(0, 1), up

    def _convolve(self, x: Tensor, weight: Tensor, groups: int = 1) -> Tensor:
        base = self.base
        return conv2d(x, weight, None, base.stride, base.padding, base.dilation, groups)

    def _add(self, y: Tensor, low: Tensor, up: Tensor | None) -> Tensor:
        """Returns y + scale × up·low."""
        if self.kind == LOKR:
            return self._add_blocks(y, low, up)
        assert up is not None
        if not self._is_convolution:
            return self._add_rows(y, low, up)
        if not y.is_contiguous(memory_format=torch.channels_last):
            return y.add(conv2d(low, up), alpha=self.scale).to(y.dtype)
        y, low = y.movedim(1, -1), low.movedim(1, -1)  # so that its pixels are rows
        return self._add_rows(y.flatten(0, 2), low.flatten(0, 2), up).view(y.shape).movedim(-1, 1)

    def _add_blocks(self, y: Tensor, low: Tensor, up: Tensor | None) -> Tensor:
        """Adds LoKr's update, in which each of w1's rows has a block of the outputs."""
        by_pixel = y.movedim(-3, -1) if self._is_convolution else y
        rows = by_pixel.reshape(len(low), -1)
        total = rows.add(low, alpha=self.scale) if up is None else self._add_rows(rows, low, up)
        total = total.to(y.dtype).view(by_pixel.shape)
        if not self._is_convolution:
            return total
        total = total.movedim(-1, -3)
        return total.contiguous() if y.is_contiguous() else total  # a model may take a view of it

    def _add_rows(self, rows: Tensor, low: Tensor, up: Tensor) -> Tensor:
        total = torch.addmm(_for_adapter(rows, up), low, up.flatten(1).T, alpha=self.scale)
        return total if _is_autocast(rows) else total.to(rows.dtype)

    def _product(self) -> Tensor:
        """Returns B·A or w1 ⊗ w2, as (outputs, all else)."""
        flat = {name: each.flatten(1) for name, each in self.factors.items() if each.ndim > 1}
        if self.kind != LOKR:
            return flat["lora_B"] @ flat["lora_A"]
        w2 = flat["lokr_w2"] if "lokr_w2" in flat else flat["lokr_w2_a"] @ flat["lokr_w2_b"]
        return torch.kron(flat["lokr_w1"], w2)

    @torch.no_grad()
    def lengths(self) -> Tensor:
        """Returns the norm of each row of W + scale × B·A. DoRA takes it for a constant."""
        frozen = frozen_matrix(self.base)
        down, up = self.lora_A.weight.flatten(1), self.scale * self.lora_B.weight.flatten(1)
        with _exactly(frozen):
            across = (frozen @ down.T.to(frozen.dtype)).to(down.dtype)
            added = ((2 * across + up @ (down @ down.T)) * up).sum(1)
        squares = getattr(self.base, "row_squares", None)  # which a `FrozenLinear` may keep
        squares = row_squares(frozen) if squares is None else squares
        return torch.sqrt((squares.to(down.dtype) + added).clamp_min(0))

    def _gains(self) -> Tensor:
        """Returns what DoRA multiplies each output by. A row of zeros has no length to change."""
        lengths = self.lengths()
        ratios = self.lora_magnitude_vector.weight / torch.where(lengths > 0, lengths, 1)
        return torch.where(lengths > 0, ratios, 1)

    @torch.no_grad()
    def update(self) -> Tensor:
        """Returns what the adapter adds to the frozen weight, in that weight's shape."""
        with _exactly(self.base.weight):
            update = self.scale * self._product()
        if self.kind == DORA:
            gains, strength = self._gains()[:, None], self.lora_magnitude_vector.strength
            update = (gains - 1) * frozen_matrix(self.base) + gains * update
            update = update if strength is None else strength * update
        return update.T if is_transposed(self.base) else update.reshape(self.base.weight.shape)


def frozen_matrix(layer: Any) -> Tensor:
    """Returns a layer's weight as (outputs, all else), however it is stored."""
    weight: Tensor = layer.weight
    if hasattr(layer, "unpack"):  # a `FrozenLinear`
        weight = layer.unpack()
    elif hasattr(weight, "full_tensor"):  # it is sharded, and outside a pass
        weight = weight.full_tensor()
    elif type(weight) not in (Tensor, nn.Parameter) or hasattr(layer, "W_q"):
        from peft.utils.integrations import dequantize_module_weight

        weight = dequantize_module_weight(layer)
    return weight.T if is_transposed(layer) else weight.flatten(1)


def row_squares(matrix: Tensor) -> Tensor:
    """Returns each row's squared norm, in at least float32."""
    wide = torch.promote_types(matrix.dtype, torch.float32)
    return torch.square(torch.linalg.vector_norm(matrix, dim=1, dtype=wide))


def is_transposed(layer: nn.Module) -> bool:
    """Whether it is transformers' Conv1D, a linear layer whose weight is (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _for_adapter(x: Tensor, weight: Tensor) -> Tensor:
    """Without autocast, a narrow model's adapter works in float32, as peft's does."""
    return x if x.dtype == weight.dtype or _is_autocast(x) else x.to(weight.dtype)


def _is_autocast(x: Tensor) -> bool:
    return x.is_meta or torch.is_autocast_enabled(x.device.type)


def _exactly(tensor: Tensor) -> AbstractContextManager[object]:
    return nullcontext() if tensor.is_meta else torch.autocast(tensor.device.type, enabled=False)
