"""From a dataset of files to one of tensors, each at the size of its bucket."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import Field, ValidationError
from torch.utils.data import IterableDataset, get_worker_info

from tunebook.data import clips, images
from tunebook.data.buckets import View, centred_views, refuse_huge
from tunebook.data.clips import Clip
from tunebook.data.data_file import Bucket, Size, Window
from tunebook.diffusion.noise import from_pixels, to_pixels
from tunebook.errors import TunebookError, listed, warn
from tunebook.preprocessing.streams import Listed, Pending, Sample
from tunebook.training.streams import Purpose, stream
from tunebook.training.task import Pixels
from tunebook.values import Buckets, Count, Rate, Side, Table, Windows, explain


@dataclass(frozen=True)
class Media:
    """A picture, a clip or a tensor that has been measured, and is decoded when it is read."""

    name: str
    size: Size
    scaled: Callable[[Window, Size], Pixels]  # (frames, height, width, 3)
    frames: int = 0  # 0 for a picture
    seconds: float = 0
    is_timed: bool = False  # or else its frames are taken one by one

    def read(self, window: Window, size: Size, place: float, stretch: bool) -> Pixels:
        whole = self.scaled(window, size if stretch else clips.size_covering(self.size, size))
        return clips.crop_frames(whole, size, place)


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
    tensor_size = value.shape[-1], value.shape[-2]
    return Media(
        name, tensor_size, partial(_of_tensor, value if count else value[None]), count, count
    )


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


_MOST_SKIPPED = 10_000  # before the first item that can be used


class _Options(Table):
    video_resolution_buckets: Buckets | None = None
    image_resolution_buckets: (
        Annotated[tuple[tuple[Side, Side], ...], Field(min_length=1)] | None
    ) = None
    reshape_mode: Literal["bicubic", "center_crop", "resize_crop", "random_crop"] = "bicubic"
    fps: Rate | None = None
    windows: Windows = 1
    seed: Count = 0
    id_token: str | None = None


def wrap_iterable_dataset_for_preprocessing(
    dataset: Iterable[Sample], dataset_type: str, config: Mapping[str, Any]
) -> Listed:
    """Returns a dataset whose items are decoded to the size of their buckets, in [-1, 1].

    With a `dataset_type` of "video", an item's `video` is (frames, 3, height, width). With "image",
    its `image` is (3, height, width). `config` gives the buckets and the other keys that
    docs/preprocessing.md lists. An unusable file is left out, with a warning of why.

    Example:
        config = {"video_resolution_buckets": [[49, 256, 448]], "fps": 24}
        clips = wrap_iterable_dataset_for_preprocessing(files, "video", config)
    """
    if dataset_type not in ("video", "image"):
        raise TunebookError(f'dataset_type is "video" or "image", not {dataset_type!r}')
    try:
        options = _Options.model_validate(config)
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    stills = [(1, *size) for size in options.image_resolution_buckets or ()]
    buckets = list(options.video_resolution_buckets or ()) if dataset_type == "video" else stills
    if not buckets:
        raise TunebookError(f"config needs {dataset_type}_resolution_buckets")
    for bucket in buckets:
        refuse_huge(bucket)
    return _Bucketed(dataset, dataset_type, buckets, stills or buckets, options)


class _Bucketed(Listed):
    def __init__(
        self,
        source: Iterable[Sample],
        key: str,
        buckets: list[Bucket],
        stills: list[Bucket],
        options: _Options,
    ) -> None:
        self.infinite = isinstance(source, Listed) and source.infinite
        self._source, self._key, self._options = source, key, options
        self._buckets, self._stills = buckets, stills
        self._problems: dict[str, str] = {}
        self._passes = 0
        # By torch's convention, an IterableDataset sees to that itself.
        self.is_split = (
            source.is_split if isinstance(source, Listed) else isinstance(source, IterableDataset)
        )

    def one_pass(self) -> Iterator[Pending]:
        source, place, skipped = self._source, 0, set[str]()
        # A DataLoader's worker has a new copy of this in each epoch, and a new seed.
        worker, self._passes = get_worker_info(), self._passes + 1
        first = (self._passes + (worker.seed if worker else 0)) << 40
        samples = (
            (pending() for pending in source.one_pass()) if isinstance(source, Listed) else source
        )
        for index, sample in enumerate(samples):
            keys = (self._key, "video", "image")
            key = next((option for option in keys if sample.get(option) is not None), None)
            if key is None:
                raise TunebookError(f'item {index} has no "{self._key}"; it has {list(sample)}')
            value = sample[key]
            name = os.fspath(value) if isinstance(value, str | os.PathLike) else f"item {index}"
            try:
                media = open_media(value, name)
                views = self._views(media)
            except ValueError as error:
                if name not in self._problems:
                    warn(f"{name}: is left out, since it {error}")
                self._problems[name] = f"{name}: {error}"
                if not place and (name in skipped or len(skipped) >= _MOST_SKIPPED):
                    break  # an endless dataset that has nothing to give
                skipped.add(name)
                continue
            rest = {k: value for k, value in sample.items() if k != key}
            for view in views:
                yield partial(self._read, rest, media, view, first + place)
                place += 1
        if skipped and not place:
            raise TunebookError(listed("no item can be used:", list(self._problems.values())))

    def _views(self, media: Media) -> list[View]:
        options, frames = self._options, media.frames if self._key == "video" else 0
        among = self._buckets if frames else self._stills
        fps = options.fps if media.is_timed else None
        return centred_views(media.size, frames, media.seconds, among, fps, options.windows)

    def _read(self, rest: Sample, media: Media, view: View, position: int) -> Sample:
        options, place = self._options, 0.5
        if options.reshape_mode == "random_crop":
            place = stream(options.seed, Purpose.CHOICE, position).random_sample()
        assert view.window
        try:
            pixels = media.read(view.window, view.size, place, options.reshape_mode == "bicubic")
        except ValueError as error:
            raise TunebookError(f"{media.name}: {error}") from error
        values = torch.from_numpy(from_pixels(pixels))
        facts: Sample = {self._key: values if self._key == "video" else values[0]}
        if self._key == "video" and media.is_timed:
            facts |= {"fps": view.window.fps, "start": view.window.start}
        if options.id_token:
            facts["caption"] = f"{options.id_token} {rest.get('caption') or ''}".strip()
        return {"path": media.name} | rest | facts
