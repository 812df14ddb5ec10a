"""How a picture becomes the model's input. Training and the batch viewer both use this."""

import numpy as np
from numpy.typing import NDArray

from tunebook.core.streams import Floats

Pixels = NDArray[np.uint8]


def from_pixels(pixels: Pixels) -> Floats:
    """(n, height, width, 3) bytes as (n, 3, height, width) in [-1, 1]."""
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2) / np.float32(127.5) - 1, np.float32)


def to_pixels(values: Floats) -> Pixels:
    """(n, 3, height, width) as (n, height, width, 3) bytes, clipped to [-1, 1]."""
    scaled = (np.clip(values, -1, 1).transpose(0, 2, 3, 1) + 1) * 127.5
    return np.asarray(scaled.round(), np.uint8)


def mix(clean: Floats, noise: Floats, signal: Floats, sigma: Floats) -> Floats:
    """signal × clean + sigma × noise, with one signal and sigma for each example."""
    shape = (-1,) + (1,) * (clean.ndim - 1)
    return signal.reshape(shape) * clean + sigma.reshape(shape) * noise
