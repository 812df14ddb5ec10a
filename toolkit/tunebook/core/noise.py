"""How a picture becomes the model's input. Training and the batch viewer both use this."""

import numpy as np
from numpy.typing import NDArray

from tunebook.core.settings import Size
from tunebook.core.streams import Floats, Purpose, gaussian
from tunebook.core.window import Window

Pixels = NDArray[np.uint8]


def from_pixels(pixels: Pixels) -> Floats:
    """(n, ..., 3) bytes as (n, 3, ...) in [-1, 1], with no second copy on the way."""
    values = np.moveaxis(pixels, -1, 1).astype(np.float32, order="C")
    values /= np.float32(127.5)
    values -= 1
    return values


def to_pixels(values: Floats) -> Pixels:
    """(n, 3, ...) as (n, ..., 3) bytes, clipped to [-1, 1]."""
    scaled = (np.moveaxis(np.clip(values, -1, 1), 1, -1) + 1) * 127.5
    return np.asarray(scaled.round(), np.uint8)


def clean_and_noise(
    seed: int, purpose: Purpose, position: int, mean: Floats, log_variance: Floats | None = None
) -> tuple[Floats, Floats]:
    """One example, drawn afresh if it is a latent, and its noise. Each is shaped as `mean`."""
    if log_variance is None:
        return mean, gaussian(seed, purpose, position, mean.shape)
    noise, spread = gaussian(seed, purpose, position, (2, *mean.shape))
    # In float64, because the last bit of float32's exp varies with the processor.
    deviation = np.exp(log_variance / 2, dtype=np.float64).astype(np.float32)
    return mean + deviation * spread, noise


def mix(clean: Floats, noise: Floats, signal: Floats, sigma: Floats) -> Floats:
    """signal × clean + sigma × noise, with one signal and sigma for each example."""
    shape = (-1,) + (1,) * (clean.ndim - 1)
    return signal.reshape(shape) * clean + sigma.reshape(shape) * noise


def conditions(
    guidance: float, size: Size, original: Size, corner: tuple[int, int], window: Window | None
) -> dict[str, Floats]:
    """What FLUX.1 dev, SDXL and LTX-Video are told besides the text. SDXL puts height first."""
    told = {"guidance": guidance, "geometry": [*original[::-1], *corner[::-1], *size[::-1]]}
    told |= {"fps": window.fps} if window else {}
    return {name: np.array(value, np.float32) for name, value in told.items()}
