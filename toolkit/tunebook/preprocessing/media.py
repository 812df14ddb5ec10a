"""Measuring and decoding an item's file, PIL image or tensor."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from tunebook.custom.fingerprints import digest
from tunebook.data import clips, images
from tunebook.data.clips import Clip
from tunebook.data.data_file import Size, Window
from tunebook.diffusion.noise import to_pixels
from tunebook.errors import TunebookError
from tunebook.runs import cache
from tunebook.training.task import Pixels


class Measure(NamedTuple):
    size: Size
    frames: int = 0  # 0 for a picture
    seconds: float = 0
    is_timed: bool = False  # or else its frames are taken one by one


@dataclass(frozen=True)
class Media:
    """A picture, a clip or a tensor that has been measured, and is decoded when it is read."""

    measure: Measure
    scaled: Callable[[Window, Size], Pixels]  # (frames, height, width, 3)

    def read(self, window: Window, size: Size, place: float, stretch: bool) -> Pixels:
        covering = size if stretch else clips.size_covering(self.measure.size, size)
        return clips.crop_frames(self.scaled(window, covering), size, place)


def open_media(value: Any, name: str) -> Media:
    """Opens a file, a PIL image or a tensor. Raises ValueError with the cause for a bad file."""
    if isinstance(value, str | os.PathLike):
        file = Path(os.path.expanduser(value))
        if not clips.is_clip(file):
            return Media(
                Measure(_picture(file, 64)[1]), lambda _, size: _fit(_picture(file)[0], size)
            )
        clip = _probe(file, _stamp(file))
        return Media(Measure(clip.size, clip.frames, clip.seconds, True), partial(_of_clip, clip))
    if isinstance(value, Image.Image):
        picture = images.to_srgb(ImageOps.exif_transpose(value))
        return Media(Measure(picture.size), lambda _, size: _fit(picture, size))
    if not (isinstance(value, torch.Tensor) and value.ndim in (3, 4) and value.shape[-3] == 3):
        raise TunebookError(
            f"{name}: give a file, a PIL image, or a tensor of ([frames,] 3, height, width), "
            f"not {type(value).__name__} {tuple(getattr(value, 'shape', ()))}"
        )
    if value.dtype != torch.uint8 and value.numel() and max(map(abs, value.aminmax())) > 2:
        raise TunebookError(f"{name}: a tensor is uint8, or else has values in [-1, 1]")
    count = len(value) if value.ndim == 4 else 0
    tensor_size = value.shape[-1], value.shape[-2]
    return Media(
        Measure(tensor_size, count, count), partial(_of_tensor, value if count else value[None])
    )


def measure(value: Any, name: str) -> Measure:
    """Returns what decides an item's bucket. A file's is cached, so a resume opens no other files
    than it reads. Raises ValueError with the cause for a bad file."""
    if not isinstance(value, str | os.PathLike):
        return open_media(value, name).measure
    entry = cache.path("measures", version(value))
    size, *rest = cache.get_or_compute(entry, lambda: open_media(value, name).measure)
    return Measure((size[0], size[1]), *rest)


def version(value: Any) -> str:
    """Returns a digest that changes whenever a file, a PIL image or a tensor does."""
    if not isinstance(value, str | os.PathLike):
        return digest(
            np.asarray(images.to_srgb(value)) if isinstance(value, Image.Image) else value
        )
    return digest(_stamp(Path(os.path.expanduser(value))))


def _stamp(file: Path) -> str:
    with suppress(OSError):
        facts = file.stat()  # a copy may keep the time of modification, but not that of change
        return f"{file.absolute()} {facts.st_size} {facts.st_mtime_ns} {facts.st_ctime_ns}"
    return str(file)


@lru_cache(maxsize=256)
def _probe(file: Path, stamp: str) -> Clip:
    return clips.probe(file)


def _picture(file: Path, at_least: int | None = None) -> tuple[Image.Image, Size]:
    with images.strict():
        return images.decode(images.read_bytes(file)[0], at_least=at_least)


def _fit(picture: Image.Image, size: Size) -> Pixels:
    return np.asarray(picture.resize(size, Image.Resampling.BICUBIC))[None]


def _of_clip(clip: Clip, window: Window, size: Size) -> Pixels:
    return clips.read_frames(clip, clip.numbers(window), size)


def _of_tensor(video: torch.Tensor, window: Window, size: Size) -> Pixels:
    """Returns a window's frames from a tensor that is uint8, or else has values in [-1, 1]."""
    part = video[window.first : window.first + window.frames].detach().cpu()
    is_bytes = part.dtype == torch.uint8
    pixels = part.movedim(1, -1).numpy() if is_bytes else to_pixels(part.float().numpy())
    return np.concatenate([_fit(Image.fromarray(frame), size) for frame in pixels])
