"""What a forward pass keeps for the backward pass, counted on a model with no weights."""

from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from tunebook.diffusion.family import Family
from tunebook.diffusion.latent import TextToImage
from tunebook.media.buckets import View

_Storages = set[torch.UntypedStorage]


def input_shape(family: Family, view: View) -> tuple[int, ...]:
    if isinstance(family, TextToImage):
        return family.latents.shape(view.size, view.window)
    return 3, *view.size[::-1]


def working_bytes(
    family: Family, model: Any, view: View, matrix: torch.dtype | None, has_control: bool
) -> list[int]:
    """Returns one example's peak bytes with no block checkpointed, then one, two, and so on.
    `matrix` is the dtype of attention's tokens × tokens matrix, where one is kept."""
    shapes: dict[str, tuple[int, ...]] = {"timestep": (), "guidance": (), "fps": ()}
    shapes |= {"geometry": (6,), "noised": input_shape(family, view)}
    if isinstance(family, TextToImage):
        shapes |= family.reading.shapes
        shapes |= family.seeing.shapes(shapes["noised"]) if has_control else {}
    batch = {k: torch.empty(1, *s, dtype=model.dtype, device="meta") for k, s in shapes.items()}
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
