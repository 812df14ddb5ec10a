"""The user's picture, clip and mask files, cropped for the model."""

from functools import cache, lru_cache, partial
from pathlib import Path

from PIL import Image

from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels
from tunebook.core.settings import Size
from tunebook.core.window import Window
from tunebook.data import clips, frames, images
from tunebook.data.buckets import View
from tunebook.data.examples import source
from tunebook.data.folders import finder
from tunebook.data.inputs import Input
from tunebook.data.masks import pair_masks
from tunebook.data.timeline import Clip
from tunebook.store.pictures import input_name
from tunebook.store.record import Example, Record

_CHANGED = "changed while the run was going; put it back and resume"


class Originals:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._masks: dict[str, Path] = {}
        self._finder = cache(finder)
        # A file's views are made in a row.
        self._open = lru_cache(maxsize=1)(self._decode)
        self._clip = lru_cache(maxsize=1)(self._probe)
        self._window = lru_cache(maxsize=1)(self._read)

    def picture(self, example: Example, view: View) -> Input:
        if example.frames and view.window:
            name = input_name(example.digest, view.size, view.place, view.flip, view.window)
            return Input(name, partial(self._cut, example, view), fps=view.window.fps)
        name = input_name(example.digest, view.size, view.place, view.flip)
        return Input(name, partial(self._crop, example, view, False))

    def mask(self, example: Example, view: View) -> Input | None:
        if example.mask is None:
            return None
        name = input_name(example.mask, view.size, view.place, view.flip) + "_mask"
        return Input(name, partial(self._crop, example, view, True))

    def file(self, example: Example) -> Path:
        return self._finder(source(self._record.asked, example))(example.path)

    def forget(self) -> None:
        """Give back the memory of the last file."""
        self._open.cache_clear()
        self._window.cache_clear()

    def _cut(self, example: Example, view: View) -> Pixels:
        try:
            whole = self._window(example, view.window, view.size)
        except ValueError as error:
            raise TunebookError(f"{self.file(example)}: {error}") from error
        return frames.crop(whole, view.size, view.place, view.flip)

    def _read(self, example: Example, window: Window, size: Size) -> Pixels:
        clip = self._clip(example)
        return frames.read(clip, clip.numbers(window), frames.covering(clip.size, size))

    def _probe(self, example: Example) -> Clip:
        if clips.digest(self.file(example)) != example.digest:
            raise ValueError(_CHANGED)
        return clips.probe(self.file(example))

    def _crop(self, example: Example, view: View, mask: bool) -> Pixels:
        return images.crop(self._open(example, mask), view.size, view.place, view.flip)

    def _decode(self, example: Example, mask: bool) -> Image.Image:
        config = self._record.asked
        if mask and config.masks:
            paths = [each.path for each in self._record.in_use + self._record.class_in_use]
            self._masks = self._masks or pair_masks(config.masks, list(dict.fromkeys(paths)))[0]
            file = self._masks.get(example.path, config.masks / example.path)
        else:
            file = self.file(example)
        try:
            raw, digest = images.read_bytes(file)
            if digest != (example.mask if mask else example.digest):
                raise ValueError(_CHANGED)
            return images.decode(raw, mask=mask)[0]
        except ValueError as error:
            raise TunebookError(f"{file}: {error}") from error
