"""The user's pictures, clips, masks and controls, cropped for the model."""

from functools import cache, lru_cache, partial
from pathlib import Path

from PIL import Image

from tunebook.diffusion.input_files import input_name
from tunebook.diffusion.inputs import Input
from tunebook.errors import TunebookError
from tunebook.media import clips, frames, images
from tunebook.media.buckets import View
from tunebook.media.data_file import DataFile
from tunebook.media.examples import source
from tunebook.media.folders import finder
from tunebook.media.partners import PARTNERS, pair
from tunebook.media.record import FolderRecord
from tunebook.media.timeline import Clip
from tunebook.media.window import Size, Window
from tunebook.training.task import Pixels

_CHANGED = "changed while the run was going; put it back and resume"


class Originals:
    def __init__(self, record: FolderRecord) -> None:
        self._record = record
        self._paired = cache(self._pair)
        self._finder = cache(finder)
        # A file's views are made in a row.
        self._open = lru_cache(maxsize=1)(self._decode)
        self._clip = lru_cache(maxsize=1)(self._probe)
        self._window = lru_cache(maxsize=1)(self._read)

    def picture(self, example: DataFile, view: View) -> Input:
        if example.frames and view.window:
            name = input_name(example.digest, view.size, view.place, view.flip, view.window)
            return Input(name, partial(self._cut, example, view), fps=view.window.fps)
        name = input_name(example.digest, view.size, view.place, view.flip)
        return Input(name, partial(self._crop, example, view, "data"))

    def mask(self, example: DataFile, view: View) -> Input | None:
        if example.mask is None:
            return None
        name = input_name(example.mask, view.size, view.place, view.flip) + "_mask"
        return Input(name, partial(self._crop, example, view, "masks"))

    def control(self, example: DataFile, view: View) -> Input:
        """Returns a picture's control with the same crop and flip, or a clip's first frame."""
        if not example.control:
            name = self.picture(example, view).name + "_first"
            return Input(name, lambda: self._cut(example, view)[0])
        name = input_name(example.control, view.size, view.place, view.flip)
        return Input(name, partial(self._crop, example, view, "controls"))

    def partner(self, example: DataFile, key: str) -> Path:
        """Returns an example's file in the config's "masks" or "controls"."""
        folder: Path = getattr(self._record.asked, key)
        return self._paired(key).get(example.path, folder / example.path)

    def file(self, example: DataFile) -> Path:
        return self._finder(source(self._record.asked, example))(example.path)

    def forget(self) -> None:
        """Frees the last decoded picture and clip window."""
        self._open.cache_clear()
        self._window.cache_clear()

    def _cut(self, example: DataFile, view: View) -> Pixels:
        try:
            whole = self._window(example, view.window, view.size)
        except ValueError as error:
            raise TunebookError(f"{self.file(example)}: {error}") from error
        return frames.crop(whole, view.size, view.place, view.flip)

    def _read(self, example: DataFile, window: Window, size: Size) -> Pixels:
        clip = self._clip(example)
        return frames.read(clip, clip.numbers(window), frames.covering(clip.size, size))

    def _probe(self, example: DataFile) -> Clip:
        if clips.digest(self.file(example)) != example.digest:
            raise ValueError(_CHANGED)
        return clips.probe(self.file(example))

    def _pair(self, key: str) -> dict[str, Path]:
        paths = {each.path: None for each in self._record.in_use + self._record.class_in_use}
        return pair(getattr(self._record.asked, key), list(paths), PARTNERS[key])[0]

    def _crop(self, example: DataFile, view: View, key: str) -> Pixels:
        return images.crop(self._open(example, key), view.size, view.place, view.flip)

    def _decode(self, example: DataFile, key: str) -> Image.Image:
        file = self.partner(example, key) if key in PARTNERS else self.file(example)
        try:
            raw, digest = images.read_bytes(file)
            if digest != getattr(example, PARTNERS.get(key, "digest")):
                raise ValueError(_CHANGED)
            return images.decode(raw, mask=key == "masks")[0]
        except ValueError as error:
            raise TunebookError(f"{file}: {error}") from error
