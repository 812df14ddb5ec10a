"""The size at which each picture or clip is trained, where it is cropped, and which frames it
gives."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import Bucket, DataFile, Size, Window
from tunebook.errors import TunebookError, counted

_WIDEST = 4  # aspect ratio


@dataclass(frozen=True)
class View:
    """One way of showing a picture or a clip to the model."""

    size: Size
    place: float = 0.5  # of the crop, from 0 to 1 along the side that is too long
    flip: bool = False
    window: Window | None = None  # for a video model, to which a picture is one frame
    references: tuple[Size, ...] = ()  # the size of each control after the first

    @property
    def batch_key(self) -> tuple[tuple[int, ...], tuple[Size, ...]]:
        """What the views in one batch must share, so that they can be stacked."""
        return self.bucket, self.references

    @property
    def bucket(self) -> tuple[int, ...]:
        """The view's (width, height), or with a window its (frames, height, width)."""
        return (self.window.frames, self.size[1], self.size[0]) if self.window else self.size

    def corner(self, example: DataFile) -> tuple[int, int]:
        """Returns the crop's left and top in the scaled picture."""
        across, down = spare(example, self.size)
        return round(across * self.place), round(down * self.place)

    def box(self, original: Size) -> tuple[float, float, float, float]:
        """Returns the crop's left, top, width and height in the unmirrored `original` size."""
        scale = min(original[0] / self.size[0], original[1] / self.size[1])
        width, height = self.size[0] * scale, self.size[1] * scale
        across = 1 - self.place if self.flip else self.place
        return (original[0] - width) * across, (original[1] - height) * self.place, width, height


def words(bucket: Sequence[int], times: str = "×", comma: str = ", ") -> str:
    """Returns a (width, height) or a (frames, height, width) in words, always width first."""
    if len(bucket) == 3:
        frames, height, width = bucket
        return f"{width}{times}{height}{comma}{counted(frames, 'frame')}"
    return times.join(map(str, bucket))


def at_each_resolution(config: DatasetConfig) -> list[DatasetConfig]:
    """Returns a config for each of `resolutions`, the largest first, or else the config itself."""
    sides = sorted(set(config.resolutions or ()), reverse=True)
    return [config.model_copy(update={"resolution": side}) for side in sides] or [config]


def sizes(config: DatasetConfig, multiple: int, buckets: bool) -> Sequence[Size]:
    """Returns the sizes to choose from. Buckets have no more pixels than the square has."""
    if any(side % multiple for side in base_size(config)):
        raise TunebookError(
            f"resolution {config.resolution} does not suit this model; "
            f"choose a multiple of {multiple}"
        )
    if buckets and isinstance(config.resolution, int):
        return _buckets(config.resolution, multiple)
    return [base_size(config)]


@cache
def _buckets(side: int, multiple: int) -> tuple[Size, ...]:
    grid = max(multiple, 2 ** (side.bit_length() - 5))  # 32 for 512, and 64 for 1024
    upright = [(short, side**2 // short // grid * grid) for short in range(grid, side, grid)]
    upright = [(short, long) for short, long in upright if short < long <= short * _WIDEST]
    return ((side, side), *upright, *((long, short) for short, long in upright))


def usual_sizes(resolution: int | Size) -> Sequence[Size]:
    """Returns a text-to-image model's buckets without loading one. From 512 up, all agree."""
    sides = (resolution,) if isinstance(resolution, int) else resolution
    if not all(isinstance(side, int) and 16 <= side <= 8192 for side in sides):
        raise TunebookError(f"resolution {resolution}: a side is from 16 to 8,192 pixels")
    return _buckets(resolution, 16) if isinstance(resolution, int) else [(sides[0], sides[-1])]


def nearest(original: Size, choices: Sequence[Size]) -> Size:
    """Returns the choice whose shape crops the least from a picture of size `original`."""
    return min(choices, key=lambda size: mismatch(original, size))


def reference_size(original: Size, beside: Size, multiple: int) -> Size:
    """Returns the size of a control after the first: its own shape, with the area of the picture
    `beside` it. Each side is rounded down to a `multiple`, as FLUX.2's pipeline rounds it."""
    (width, height), area = original, beside[0] * beside[1]
    is_rounded = width % multiple == 0 and height % multiple == 0
    if is_rounded and width * height <= area < (width + multiple) * (height + multiple):
        return original  # so a run's copy is not scaled and trimmed a second time
    sides = math.isqrt(area * width // height), math.isqrt(area * height // width)
    across, down = (max(side // multiple, 1) * multiple for side in sides)
    return across, down


def centre_view(example: DataFile, size: Size, multiple: int, window: Window | None = None) -> View:
    """Returns an example's centre crop at a size, with the sizes of its references."""
    references = tuple(reference_size(file.size, size, multiple) for file in example.references)
    return View(size, window=window, references=references)


def mismatch(original: Size, size: Size) -> float:
    """Returns the distance between two aspect ratios, which is 0 if they are equal."""
    return abs(math.log(size[0] * original[1] / size[1] / original[0]))


def spare(example: DataFile, size: Size) -> tuple[float, float]:
    """Returns the pixels across and down that overflow once the picture covers `size`."""
    scale = max(size[0] / example.width, size[1] / example.height)
    return example.width * scale - size[0], example.height * scale - size[1]


def views(example: DataFile, centres: Sequence[View], config: DatasetConfig) -> list[View]:
    """Returns every crop and flip for training. They are few and fixed, so each is encoded once."""
    count = min(config.crops, round(max(spare(example, centres[0].size))) + 1)
    places = [round(index / (count - 1), 2) for index in range(count)] if count > 1 else [0.5]
    flips = sorted({False, config.flip})
    return [
        replace(c, place=place, flip=flip) for c in centres for place in places for flip in flips
    ]


def base_size(config: DatasetConfig) -> Size:
    """Returns the size of every input, where there is only one."""
    if config.buckets:
        return config.buckets[0][2], config.buckets[0][1]
    side = config.resolution
    assert side
    return (side, side) if isinstance(side, int) else side


def sample_view(config: DatasetConfig) -> View:
    """Returns the size of samples, and if they are clips, their length and rate."""
    bucket = config.preview_bucket or (config.buckets[0] if config.buckets else None)
    size = (bucket[2], bucket[1]) if bucket else base_size(config)
    frames = bucket[0] if bucket else max(config.frames or [1])
    return View(size, window=Window(0, frames, config.fps) if config.fps else None)


MAX_PIXELS = 1 << 29  # in all the frames of one example


def clip_buckets(config: DatasetConfig, multiple: int, frame_step: int) -> Sequence[Bucket]:
    """Returns a run's buckets, or raises if one does not suit its VAE."""
    found = config.buckets or [
        (frames, height, width)
        for width, height in sizes(config, multiple, buckets=True)
        for frames in config.frames or ()
    ]
    for frames, height, width in (*found, *filter(None, [config.preview_bucket])):
        refuse_huge((frames, height, width))
        if height % multiple or width % multiple:
            raise TunebookError(
                f"bucket [{frames}, {height}, {width}] does not suit this model: it is [frames, "
                f"height, width], and the last two are multiples of {multiple}"
            )
        if over := (frames - 1) % frame_step:
            raise TunebookError(
                f"{frames} frames do not suit this model, which takes one more than a multiple of "
                f"{frame_step}; choose {frames - over} or {frames - over + frame_step}"
            )
    return found


def refuse_huge(bucket: Bucket) -> None:
    if bucket[0] * bucket[1] * bucket[2] > MAX_PIXELS:
        raise TunebookError(
            f"bucket {list(bucket)} has more than the limit of {MAX_PIXELS // 10**6} megapixels; "
            "choose fewer or smaller frames"
        )


def centred_views(
    size: Size, frames: int, seconds: float, among: Sequence[Bucket], fps: float | None, most: int
) -> list[View]:
    """Returns a centred view of each window, in the longest bucket that the clip fills and the
    nearest shape. A picture has 0 `frames`. With no `fps`, a clip keeps its own frame rate. Raises
    ValueError if the clip is too short."""
    lengths = {bucket[0] for bucket in among}
    found = (
        spread_windows(frames, seconds, lengths, fps, most)
        if frames
        else [Window(0, 1, fps or 1.0)]
    )
    fitting = [bucket for bucket in among if bucket[0] == found[0].frames] or among
    shape = nearest(size, [(width, height) for _, height, width in fitting])
    return [View(shape, window=window) for window in found]


def spread_windows(
    frames: int, seconds: float, lengths: Collection[int], fps: float | None, most: int
) -> list[Window]:
    """Returns up to `most` windows that do not overlap, from the clip's start to its end."""
    native_fps = max(round(frames / seconds, 3), 0.001)
    rate, moments = (fps, max(round(seconds * fps), 1)) if fps else (native_fps, frames)
    moving = [
        option for option in lengths if option > 1
    ] or lengths  # a short clip is not made a still
    length = max((option for option in moving if option <= moments), default=0)
    if not length and frames in lengths:
        return [Window(0, frames, native_fps)]  # it was cut to fit, so it is used as it is
    if not length:
        has = f"{frames:,} frame{'s' if frames > 1 else ''} in {seconds:.2f} s"
        if moments != frames:
            has += f", which make {moments:,} at {rate:g} fps"
        raise ValueError(f"is shorter than every bucket: {has}, and the shortest has {min(moving)}")
    count = min(most, moments // length)
    room = (moments - length) / max(count - 1, 1)
    return [Window(round(index * room), length, rate) for index in range(count)]
