"""How a picture becomes the model's input. Training and the batch viewer both use this."""

import numpy as np

from tunebook.config import Config
from tunebook.media.window import Size, Window
from tunebook.training.streams import Floats, Purpose, stream
from tunebook.training.task import Pixels

# Enough for a smooth curve. An evaluation then costs about two training steps at batch 4.
FIXED_DRAWS = 20


def from_pixels(pixels: Pixels) -> Floats:
    """Converts (n, ..., 3) bytes to (n, 3, ...) in [-1, 1], with no second copy on the way."""
    values = np.moveaxis(pixels, -1, 1).astype(np.float32, order="C")
    values /= np.float32(127.5)
    values -= 1
    return values


def to_pixels(values: Floats) -> Pixels:
    """Clips (n, 3, ...) values to [-1, 1] and converts them to (n, ..., 3) bytes."""
    scaled = (np.moveaxis(np.clip(values, -1, 1), 1, -1) + 1) * 127.5
    return np.asarray(scaled.round(), np.uint8)


def is_grey(pixels: Pixels) -> bool:
    """Returns whether a sample is the flat grey that releases before run format 9 stored for one
    that was not finite."""
    return bool((pixels == 128).all())


def clean_and_noise(
    config: Config,
    purpose: Purpose,
    position: int,
    mean: Floats,
    log_variance: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Returns an example (drawn afresh if it is a latent) and its noise, each shaped as `mean`."""
    chance = stream(config.seed, purpose, position)
    clean, noise = mean, chance.standard_normal(mean.shape).astype(np.float32)
    if log_variance is not None:
        # In float64, because the last bit of float32's exp varies with the processor.
        deviation = np.exp(log_variance / 2, dtype=np.float64).astype(np.float32)
        clean = mean + deviation * chance.standard_normal(mean.shape).astype(np.float32)
    if config.noise_offset and purpose != Purpose.FIXED_NOISE:
        by_channel = chance.standard_normal((len(mean), *[1] * (mean.ndim - 1)))
        noise += (config.noise_offset * by_channel).astype(np.float32)
    return clean, noise


def mix(clean: Floats, noise: Floats, signal: Floats, sigma: Floats) -> Floats:
    """Returns signal × clean + sigma × noise, with one signal and sigma for each example."""
    shape = (-1,) + (1,) * (clean.ndim - 1)
    return signal.reshape(shape) * clean + sigma.reshape(shape) * noise


def conditions(
    guidance: float, size: Size, original: Size, corner: tuple[int, int], window: Window | None
) -> dict[str, Floats]:
    """Returns the non-text conditions of FLUX.1 dev, SDXL and LTX-Video. SDXL puts height first."""
    values = {"guidance": guidance, "geometry": [*original[::-1], *corner[::-1], *size[::-1]]}
    values |= {"fps": window.fps} if window else {}
    return {name: np.array(value, np.float32) for name, value in values.items()}
