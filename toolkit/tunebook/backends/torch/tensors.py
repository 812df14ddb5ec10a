"""Moving values between a torch model and the named arrays of a checkpoint."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from tunebook.backends.torch import lora


def array(tensor: torch.Tensor) -> NDArray[Any]:
    """Returns a copy. Narrow floats become float32, which holds them exactly."""
    tensor = tensor.detach()
    if tensor.is_floating_point() and tensor.element_size() < 4:
        tensor = tensor.float()
    return np.array(tensor.cpu().numpy(), order="C")


def buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """Returns the buffers by name. A sparse one is taken for a constant."""
    dense = ((name, each) for name, each in model.named_buffers() if each.layout == torch.strided)
    return lora.named(model, dense)


@torch.no_grad()
def load(model: nn.Module, values: Mapping[str, Any]) -> None:
    """Copies arrays or tensors into the parameters and buffers that have their names."""
    own = lora.named(model, model.named_parameters()) | buffers(model)
    for name, value in values.items():
        tensor = value if isinstance(value, torch.Tensor) else torch.tensor(value)
        old = own.get(name)
        # An expanded tensor, whose stride is 0, cannot be written to.
        if old is not None and old.shape == tensor.shape and all(old.stride()):
            old.copy_(tensor)
        else:  # a buffer that the model makes or resizes as it runs
            path, _, key = name.rpartition(".")
            like = next(model.parameters()).device if old is None else old
            setattr(model.get_submodule(path), key, tensor.to(like))
