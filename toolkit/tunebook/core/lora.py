"""Which layers get LoRA, and the weights that they start from, the same on every back end."""

import hashlib
import math
from collections.abc import Collection, Sequence

import numpy as np

from tunebook.core.errors import TunebookError, suggest
from tunebook.core.streams import Floats, Purpose, stream


def match_targets(layers: Collection[str], targets: Sequence[str]) -> list[str]:
    """The layers whose dotted name ends with a target. Every target must match something."""
    endings = {
        layer: {layer.split(".", cut)[-1] for cut in range(layer.count(".") + 1)}
        for layer in layers
    }
    valid = set().union(*endings.values())
    faults = [
        f'LoRA target "{target}" matches no layer; '
        + suggest(target, (name for name in valid if not name[0].isdigit()))
        for target in targets
        if target not in valid
    ]
    if faults:
        raise TunebookError("\n".join(faults))
    return [layer for layer in layers if not endings[layer].isdisjoint(targets)]


def initial_a(seed: int, layer: str, shape: tuple[int, ...]) -> Floats:
    """Uniform within 1/sqrt(fan-in), as peft draws it. B starts at zero.

    The stream goes by the layer's name, so adding a target leaves the others as they were.
    """
    position = int.from_bytes(hashlib.sha256(layer.encode()).digest()[:8])
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    values = stream(seed, Purpose.INITIAL_WEIGHTS, position).uniform(-bound, bound, shape)
    return values.astype(np.float32)
