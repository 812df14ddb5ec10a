"""A picture, or frames of a clip, at the size that a model needs to look at it."""

from collections.abc import Sequence

from PIL import Image

from tunebook.errors import TunebookError
from tunebook.media import clips, frames, images
from tunebook.media.data_file import DataFile


def read(file: DataFile, side: int, moments: Sequence[float]) -> list[Image.Image]:
    """Returns a picture, or a clip's frames at these shares of its length, within `side`."""
    try:
        if not file.frames:
            raw, digest = images.read_bytes(file.file)
            if digest != file.digest:
                raise ValueError("has changed since it was read; try again")
            picture, _ = images.decode(raw, at_least=side)
            picture.thumbnail((side, side))
            return [picture]
        clip = clips.probe(file.file)
        numbers = sorted({int(moment * clip.frames) for moment in moments})
        return list(
            map(Image.fromarray, frames.read(clip, numbers, frames.within(clip.size, side)))
        )
    except ValueError as error:
        raise TunebookError(f"{file.file}: {error}") from error


def poster(file: DataFile, side: int) -> Image.Image:
    return read(file, side, [0.5])[0]
