"""`compile`: a model's blocks as compiled code, and the check that they compute the same."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from tunebook.backends.torch import distributed
from tunebook.backends.torch.frozen import FrozenLinear
from tunebook.errors import TunebookError
from tunebook.training.streams import Floats
from tunebook.training.task import CallbackError, Task

# Each bucket needs code for training, for evaluation and for previews, and a UNet's blocks differ.
# Beyond its limit, which is 8 by default, torch runs new shapes eagerly.
_LIMITS = {"cache_size_limit": 1024, "accumulated_cache_size_limit": 1024}
_ANY_SHAPE = (
    "A resume of this run may not be exact to the bit, because its batches have many shapes, and "
    "compiled kernels are tuned to the first. It has the same data and noise."
)
_CURE = "Train or resume with compile = False"


class CompiledBlocks:
    """Blocks of one kind share their compiled code, so a deep model is ready as soon as a shallow
    one. They are compiled only within `in_use`, which leaves a user's model as it was."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        # Dropout draws the numbers that it does eagerly, and no kernel is chosen by a clock.
        options: dict[str, Any] = {"fallback_random": True}
        if task.config.deterministic and "deterministic" in torch._inductor.list_options():
            options["deterministic"] = True
        if not task.has_few_shapes and _ANY_SHAPE not in task.inexact:
            task.inexact.append(_ANY_SHAPE)
        for layer in model.modules():  # which fetch and unpack their weights in Python
            if isinstance(layer, FrozenLinear):
                for name in ("forward", "unpack"):
                    eager = torch.compiler.disable(getattr(type(layer), name))
                    vars(layer)[name] = MethodType(eager, layer)
        # With a cache, each layer of a transformers model has its own number, and so its own code.
        configs = (vars(layer).get("config") for layer in model.modules())
        self._caching: list[Any] = [
            each for each in configs if getattr(each, "use_cache", None) is True
        ]
        self._calls: dict[nn.Module, Any] = {
            block: torch.compile(
                _caller(block.forward), dynamic=not task.has_few_shapes, options=options
            )
            for block in _innermost_blocks(model)
            if block._compiled_call_impl is None  # or the user has compiled it
        }

    @contextmanager
    def in_use(self) -> Iterator[None]:
        from torch._dynamo import config, exc

        own = {block: vars(block)["forward"] for block in self._calls if "forward" in vars(block)}
        for block, call in self._calls.items():
            vars(block)["forward"] = call
        for each in self._caching:
            each.use_cache = False
        try:
            with config.patch(_LIMITS):
                yield
        except (exc.TorchDynamoException, CallbackError) as error:
            fault = error.__cause__ if isinstance(error, CallbackError) else error
            if not isinstance(fault, exc.TorchDynamoException):
                raise
            cause = " ".join(str(fault).strip().partition("\n\n")[0].split())
            raise TunebookError(f"the model cannot be compiled ({cause:.500}). {_CURE}") from fault
        finally:
            for block in self._calls:
                vars(block).pop("forward", None)
            for block, forward in own.items():
                vars(block)["forward"] = forward
            for each in self._caching:
                each.use_cache = True


def _caller(forward: Any) -> Any:
    """torch compiles no frame of its own library by itself, such as `nn.Sequential`'s."""

    def call(*given: Any, **named: Any) -> Any:
        return forward(*given, **named)

    return call


def _innermost_blocks(model: nn.Module) -> list[nn.Module]:
    """Returns the blocks that hold no others, or the model itself if it has none."""
    found: list[nn.Module] = []
    for _, block in distributed.blocks(model):
        if any(distributed.blocks(block)):
            continue
        # transformers checkpoints a layer within its `forward`, which torch then leaves uncompiled.
        is_checkpointed = vars(block).get("gradient_checkpointing") is True
        found += block.children() if is_checkpointed else [block]
    return found or [model]


_Result = tuple[Floats, Mapping[str, torch.Tensor]]  # a step's losses, and each weight's gradient


def refuse_other_result(eager: _Result, compiled: _Result, is_narrow: bool) -> None:
    """Raises if a compiled step differs from the eager one by more than rounding explains."""
    (losses, gradients), (other_losses, others) = eager, compiled
    size = apart = 0.0
    for name in gradients.keys() | others.keys():
        pair = [found[name].to_dense() for found in (gradients, others) if name in found]
        size += float(pair[0].norm()) ** 2
        apart += float((pair[0] - pair[1] if pair[1:] else pair[0]).norm()) ** 2
    gaps = {"losses": (np.abs(losses - other_losses).sum(), np.abs(losses).sum(), 0.03, 2e-3)}
    gaps["gradients"] = apart**0.5, size**0.5, 0.3, 0.02
    for what, (gap, whole, in_16_bits, in_32_bits) in gaps.items():
        is_near = gap <= whole * (in_16_bits if is_narrow else in_32_bits) + 1e-12
        # An eager result that is not finite has its own report. In float16, it is tried again.
        if np.isfinite(whole) and not is_near:
            share = f"by {gap / whole:.1%}" if whole and np.isfinite(gap) else "wholly"
            raise TunebookError(
                f"the compiled model's {what} differ from the eager model's {share}. {_CURE}"
            )
