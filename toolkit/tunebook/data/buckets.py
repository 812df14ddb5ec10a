"""The size at which each picture is trained, and where it is cropped."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from tunebook.core.errors import TunebookError
from tunebook.core.settings import Settings, Size
from tunebook.core.window import Window
from tunebook.store.record import Example

_WIDEST = 4  # aspect ratio


@dataclass(frozen=True)
class View:
    """One way of showing a picture or a clip to the model."""

    size: Size
    place: float = 0.5  # of the crop, from 0 to 1 along the side that is too long
    flip: bool = False
    window: Window | None = None  # for a video model, to which a picture is one frame

    @property
    def bucket(self) -> tuple[int, ...]:
        """(width, height), or with a window (frames, height, width)."""
        return (self.window.frames, self.size[1], self.size[0]) if self.window else self.size

    def corner(self, example: Example) -> tuple[int, int]:
        """The crop's left and top, in the picture once it is scaled."""
        across, down = spare(example, self.size)
        return round(across * self.place), round(down * self.place)

    def box(self, own: Size) -> tuple[float, float, float, float]:
        """The crop's left, top, width and height, on the unmirrored picture at the size `own`."""
        scale = min(own[0] / self.size[0], own[1] / self.size[1])
        width, height = self.size[0] * scale, self.size[1] * scale
        across = 1 - self.place if self.flip else self.place
        return (own[0] - width) * across, (own[1] - height) * self.place, width, height


def words(bucket: Sequence[int], times: str = "×") -> str:
    return times.join(map(str, bucket))


def sizes(settings: Settings, multiple: int, buckets: bool) -> Sequence[Size]:
    """The sizes to choose from. Buckets have no more pixels than the square has."""
    if any(side % multiple for side in settings.size):
        raise TunebookError(
            f"resolution {settings.resolution} does not suit this model; "
            f"choose a multiple of {multiple}"
        )
    if buckets and isinstance(settings.resolution, int):
        return _buckets(settings.resolution, multiple)
    return [settings.size]


@cache
def _buckets(side: int, multiple: int) -> tuple[Size, ...]:
    grid = max(multiple, 2 ** (side.bit_length() - 5))  # 32 for 512, and 64 for 1024
    upright = [(short, side**2 // short // grid * grid) for short in range(grid, side, grid)]
    upright = [(short, long) for short, long in upright if short < long <= short * _WIDEST]
    return ((side, side), *upright, *((long, short) for short, long in upright))


def usual_sizes(resolution: int | Size) -> Sequence[Size]:
    """What a text-to-image model would choose from, without asking one. From 512 up, all agree."""
    sides = (resolution,) if isinstance(resolution, int) else resolution
    if not all(isinstance(side, int) and 16 <= side <= 8192 for side in sides):
        raise TunebookError(f"resolution {resolution}: a side is from 16 to 8,192 pixels")
    return _buckets(resolution, 16) if isinstance(resolution, int) else [(sides[0], sides[-1])]


def nearest(own: Size, choices: Sequence[Size]) -> Size:
    """The size whose shape cuts the least from a picture of this one."""
    return min(choices, key=lambda size: mismatch(own, size))


def mismatch(own: Size, size: Size) -> float:
    """How far two shapes are apart; 0 for the same one."""
    return abs(math.log(size[0] * own[1] / size[1] / own[0]))


def spare(example: Example, size: Size) -> tuple[float, float]:
    """The pixels across and down that do not fit, once the picture is scaled to cover `size`."""
    scale = max(size[0] / example.width, size[1] / example.height)
    return example.width * scale - size[0], example.height * scale - size[1]


def views(example: Example, centres: Sequence[View], settings: Settings) -> list[View]:
    """All that training may choose from. They are few and fixed, so that each is encoded once."""
    count = min(settings.crops, round(max(spare(example, centres[0].size))) + 1)
    places = [round(index / (count - 1), 2) for index in range(count)] if count > 1 else [0.5]
    flips = sorted({False, settings.flip})
    return [
        replace(c, place=place, flip=flip) for c in centres for place in places for flip in flips
    ]
