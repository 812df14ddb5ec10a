"""The user's picture and mask files, cropped for the model."""

from functools import cache, lru_cache, partial
from pathlib import Path

from PIL import Image

from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels
from tunebook.data import images
from tunebook.data.buckets import View
from tunebook.data.examples import source
from tunebook.data.folders import finder
from tunebook.data.inputs import Input
from tunebook.data.masks import pair_masks
from tunebook.store.pictures import input_name
from tunebook.store.record import Example, Record


class Originals:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._masks: dict[str, Path] = {}
        self._finder = cache(finder)
        self._open = lru_cache(maxsize=1)(self._decode)  # a picture's views are made in a row

    def picture(self, example: Example, view: View) -> Input:
        name = input_name(example.digest, view.size, view.place, view.flip)
        return Input(name, partial(self._crop, example, view, False))

    def mask(self, example: Example, view: View) -> Input | None:
        if example.mask is None:
            return None
        name = input_name(example.mask, view.size, view.place, view.flip) + "_mask"
        return Input(name, partial(self._crop, example, view, True))

    def _crop(self, example: Example, view: View, mask: bool) -> Pixels:
        return images.crop(self._open(example, mask), view.size, view.place, view.flip)

    def _decode(self, example: Example, mask: bool) -> Image.Image:
        config = self._record.asked
        if mask and config.masks:
            paths = [each.path for each in self._record.in_use]
            self._masks = self._masks or pair_masks(config.masks, list(dict.fromkeys(paths)))[0]
            file = self._masks.get(example.path, config.masks / example.path)
        else:
            file = self._finder(source(config, example.held_out))(example.path)
        try:
            raw, digest = images.read_bytes(file)
            if digest != (example.mask if mask else example.digest):
                raise ValueError("changed while the run was going; put it back and resume")
            return images.decode(raw, mask=mask)[0]
        except ValueError as error:
            raise TunebookError(f"{file}: {error}") from error
