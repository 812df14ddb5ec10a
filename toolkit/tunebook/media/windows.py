"""Which bucket a clip goes to, and which stretches of it are trained on."""

from collections.abc import Collection, Sequence

from tunebook.config import Config
from tunebook.errors import TunebookError
from tunebook.media import buckets
from tunebook.media.buckets import View
from tunebook.media.window import Bucket, Size, Window

MAX_PIXELS = 1 << 29  # in all the frames of one example


def choices(config: Config, multiple: int, frame_step: int) -> Sequence[Bucket]:
    """Returns a run's buckets, or raises if one does not suit its VAE."""
    found = config.buckets or [
        (frames, height, width)
        for width, height in buckets.sizes(config, multiple, buckets=True)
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


def centres(
    size: Size, frames: int, seconds: float, among: Sequence[Bucket], fps: float | None, most: int
) -> list[View]:
    """Returns a centred view of each window, in the longest bucket that the clip fills and the
    nearest shape. A picture has 0 `frames`. With no `fps`, a clip keeps its own frame rate. Raises
    ValueError if the clip is too short."""
    lengths = {bucket[0] for bucket in among}
    found = spread(frames, seconds, lengths, fps, most) if frames else [Window(0, 1, fps or 1.0)]
    fitting = [bucket for bucket in among if bucket[0] == found[0].frames] or among
    nearest = buckets.nearest(size, [(width, height) for _, height, width in fitting])
    return [View(nearest, window=window) for window in found]


def spread(
    frames: int, seconds: float, lengths: Collection[int], fps: float | None, most: int
) -> list[Window]:
    """Returns up to `most` windows that do not overlap, from the clip's start to its end."""
    own = max(round(frames / seconds, 3), 0.001)
    rate, moments = (fps, max(round(seconds * fps), 1)) if fps else (own, frames)
    moving = [each for each in lengths if each > 1] or lengths  # a short clip is not made a still
    length = max((each for each in moving if each <= moments), default=0)
    if not length and frames in lengths:
        return [Window(0, frames, own)]  # it was cut to fit, so it is used as it is
    if not length:
        has = f"{frames:,} frame{'s' if frames > 1 else ''} in {seconds:.2f} s"
        if moments != frames:
            has += f", which make {moments:,} at {rate:g} fps"
        raise ValueError(f"is shorter than every bucket: {has}, and the shortest has {min(moving)}")
    count = min(most, moments // length)
    room = (moments - length) / max(count - 1, 1)
    return [Window(round(index * room), length, rate) for index in range(count)]
