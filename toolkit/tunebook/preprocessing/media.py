"""What a dataset may give as a clip or a picture: a file, a PIL image, or a tensor."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from tunebook.diffusion.noise import to_pixels
from tunebook.errors import TunebookError
from tunebook.media import clips, frames, images
from tunebook.media.timeline import Clip
from tunebook.media.window import Size, Window
from tunebook.training.task import Pixels


@dataclass(frozen=True)
class Media:
    name: str
    size: Size
    scaled: Callable[[Window, Size], Pixels]  # (frames, height, width, 3)
    frames: int = 0  # 0 for a picture
    seconds: float = 0
    is_timed: bool = False  # or else its frames are taken one by one

    def read(self, window: Window, size: Size, place: float, stretch: bool) -> Pixels:
        whole = self.scaled(window, size if stretch else frames.covering(self.size, size))
        return frames.crop(whole, size, place)


def open_media(value: Any, name: str) -> Media:
    """Opens a file, a PIL image or a tensor. Raises ValueError with the cause for a bad file."""
    if isinstance(value, str | os.PathLike):
        file = Path(os.path.expanduser(value))
        if not clips.is_clip(file):
            return Media(name, _picture(file, 64)[1], lambda _, size: _fit(_picture(file)[0], size))
        clip = clips.probe(file)
        return Media(name, clip.size, partial(_of_clip, clip), clip.frames, clip.seconds, True)
    if isinstance(value, Image.Image):
        picture = images.to_srgb(ImageOps.exif_transpose(value))
        return Media(name, picture.size, lambda _, size: _fit(picture, size))
    if not (isinstance(value, torch.Tensor) and value.ndim in (3, 4) and value.shape[-3] == 3):
        raise TunebookError(
            f"{name}: give a file, a PIL image, or a tensor of ([frames,] 3, height, width), "
            f"not {type(value).__name__} {tuple(getattr(value, 'shape', ()))}"
        )
    if value.dtype != torch.uint8 and value.numel() and max(map(abs, value.aminmax())) > 2:
        raise TunebookError(f"{name}: a tensor is uint8, or else has values in [-1, 1]")
    count = len(value) if value.ndim == 4 else 0
    own = value.shape[-1], value.shape[-2]
    return Media(name, own, partial(_of_tensor, value if count else value[None]), count, count)


def _picture(file: Path, at_least: int | None = None) -> tuple[Image.Image, Size]:
    with images.strict():
        return images.decode(images.read_bytes(file)[0], at_least=at_least)


def _fit(picture: Image.Image, size: Size) -> Pixels:
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))[None]


def _of_clip(clip: Clip, window: Window, size: Size) -> Pixels:
    return frames.read(clip, clip.numbers(window), size)


def _of_tensor(video: torch.Tensor, window: Window, size: Size) -> Pixels:
    """Returns a window's frames from a tensor that is uint8, or else has values in [-1, 1]."""
    part = video[window.first : window.first + window.frames].detach().cpu()
    is_bytes = part.dtype == torch.uint8
    pixels = part.movedim(1, -1).numpy() if is_bytes else to_pixels(part.float().numpy())
    return np.concatenate([_fit(Image.fromarray(frame), size) for frame in pixels])
