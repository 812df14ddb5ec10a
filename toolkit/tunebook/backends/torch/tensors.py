"""Moving values between a torch model and the named arrays of a checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tunebook.backends import attributes
from tunebook.backends.torch import lora
from tunebook.training.task import Deferred


def array(tensor: torch.Tensor) -> NDArray[Any]:
    """Returns a copy. Narrow floats become float32, which holds them exactly."""
    return np.array(_view(tensor), order="C")


def deferred(tensor: torch.Tensor) -> NDArray[Any]:
    """Returns what stands for `array(tensor)` as long as the tensor does not change."""
    dtype = _view(torch.empty(0, dtype=tensor.dtype)).dtype
    return cast(NDArray[Any], Deferred(tuple(tensor.shape), dtype, partial(_view, tensor.detach())))


def _view(tensor: torch.Tensor) -> NDArray[Any]:
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return tensor.cpu().numpy()


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Returns the tensor on a device. Unless it is pinned, a copy to CUDA waits for all the work
    before it."""
    is_plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    if device.type == "cuda" and tensor.is_cpu and is_plain and not tensor.is_nested:
        pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return pinned.to(device, non_blocking=True)
    return tensor.to(device)


def downloading(values: Sequence[torch.Tensor]) -> Callable[[], list[NDArray[Any]]]:
    """Begins to copy tensors to the host. The function that it returns waits for those copies, and
    for no work that is queued after them."""
    copies = [each.detach().to("cpu", non_blocking=each.is_cuda, copy=True) for each in values]
    devices = {each.device for each in values if each.is_cuda}
    events = [torch.cuda.current_stream(device).record_event() for device in devices]

    def wait() -> list[NDArray[Any]]:
        for event in events:
            event.synchronize()
        return list(map(array, copies))

    return wait


def buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the buffers by name. A sparse one is taken for a constant."""
    dense = ((name, each) for name, each in model.named_buffers() if each.layout == torch.strided)
    return lora.named(model, dense)


def layer_attributes(model: nn.Module) -> attributes.Layers:
    """Returns the attributes of each layer as they are now."""
    return {name: dict(vars(layer)) for name, layer in layers(model).items()}


def describe(value: Any) -> dict[str, Any]:
    """Returns a tensor of one number as JSON. Raises TypeError for anything else."""
    if not isinstance(value, torch.Tensor) or value.ndim or value.is_complex():
        raise TypeError(type(value))
    return {"dtype": str(value.dtype).removeprefix("torch."), "value": value.item()}


def _scalar(described: dict[str, Any]) -> torch.Tensor:
    return torch.tensor(described["value"], dtype=getattr(torch, described["dtype"]))


def layers(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers by the name of their attributes. A base takes its LoRA layer's place."""
    found = model.named_modules(remove_duplicate=False)
    return lora.named(model, ((attributes.name_of(path), layer) for path, layer in found))


@torch.no_grad()
def load(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Copies arrays or tensors into the parameters and buffers that have their names, and sets any
    of a checkpoint's `attributes` that are among them."""
    current, owners = lora.named(model, model.named_parameters()) | buffers(model), layers(model)
    for name, value in values.items():
        path, _, key = name.rpartition(".")
        layer = owners[attributes.name_of(path)]
        if key == attributes.KEY:
            attributes.assign(layer, value, _scalar)
            continue
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value)
        old = current.get(name)
        if old is not None and _can_take(old, tensor) and not _is_borrowed(layer, key):
            old.copy_(tensor)
            continue
        # It is a buffer that the model makes or resizes as it runs.
        like: Any = next(model.parameters()).device if old is None else old
        if hasattr(layer, key):
            setattr(layer, key, tensor.to(like))
        else:
            layer.register_buffer(key, tensor.to(like), persistent=False)


def _can_take(tensor: torch.Tensor, values: torch.Tensor) -> bool:
    """An expanded tensor, whose stride is 0, cannot be written to."""
    return tensor.shape == values.shape and all(tensor.stride())


def _is_borrowed(layer: nn.Module, key: str) -> bool:
    """Whether a cache is for now another of the layer's buffers, as a rotary embedding's
    frequencies are its original ones after a short input. Writing to it would change both."""
    if key not in layer._non_persistent_buffers_set:
        return False
    return sum(each is layer._buffers[key] for each in layer._buffers.values()) > 1


class Snapshot:
    """A model's buffers, and the plain attributes beside them, to be put back after some passes.

    A layer that grows a cached buffer notes its length in an attribute, its own or a parent's, so
    neither may go back alone. Other layers keep their attributes, which may tell of something that
    is not undone, such as a hook.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers = {
            path: (layer, dict(layer._buffers.items()), dict(vars(layer)))
            for path, layer in model.named_modules()
        }
        self._values = {each: each.clone() for each in buffers(model).values()}

    def restore(self) -> None:
        written = self._written()
        self._restore_attributes(written)
        self._restore_values(written)

    def restore_attributes(self) -> None:
        """Puts back the attributes, and each buffer that another has replaced. It writes to no
        tensor, so a backward pass may still follow."""
        self._restore_attributes(self._written())

    def restore_values(self) -> None:
        """Undoes what was written to the buffers in place."""
        self._restore_values(self._written())

    def _restore_attributes(self, written: set[torch.Tensor]) -> None:
        parents = set[str]()
        for path, (layer, held, plain) in self._layers.items():
            now = dict(layer._buffers.items())
            replaced = [k for k in now.keys() | held.keys() if now.get(k) is not held.get(k)]
            if not replaced and written.isdisjoint(held.values()):
                continue
            for key in replaced:
                if key in held:
                    layer._buffers[key] = held[key]
                else:
                    del layer._buffers[key]
                    layer._non_persistent_buffers_set.discard(key)
            for key in vars(layer).keys() - plain.keys():
                del vars(layer)[key]
            vars(layer).update(plain)
            parts = path.split(".")
            parents.update(".".join(parts[:end]) for end in range(len(parts)))
        # A parent keeps what is new, such as transformers' note that it has installed its hooks.
        for path in parents:
            layer, _, plain = self._layers[path]
            vars(layer).update({key: plain[key] for key in plain.keys() & vars(layer).keys()})

    @torch.no_grad()
    def _restore_values(self, written: set[torch.Tensor]) -> None:
        for buffer in written:
            if _can_take(buffer, values := self._values[buffer]):
                buffer.copy_(values)
            else:
                buffer.data = values.clone()

    def _written(self) -> set[torch.Tensor]:
        return {
            buffer
            for buffer, values in self._values.items()
            if not buffer.is_meta and not torch.equal(buffer, values.to(buffer.device))
        }
