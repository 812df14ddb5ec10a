"""A clip's frames as a player shows them. Each is scaled as it is decoded, and stays in bytes."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from tunebook.media import colour
from tunebook.media.decoding import decode
from tunebook.media.timeline import Clip
from tunebook.media.window import Size
from tunebook.training.task import Pixels

_SKIPPED = 2  # stamps in a row that may have no frame of their own: hidden frames, second fields
_FAR = 10  # seconds, beyond which a seek is quicker than decoding on


def read(clip: Clip, numbers: Sequence[int], size: Size) -> Pixels:
    """Returns the frames `numbers`, which ascend, stretched to `size`: (frames, height, width, 3).

    Decoding starts at the keyframe before the first and stops at the last. Raises ValueError with
    the cause.
    """
    pixels, done = np.empty((len(numbers), size[1], size[0], 3), np.uint8), 0
    scaler = VideoReformatter()

    def fill(frame: Any, through: int) -> None:
        nonlocal done
        shown = None
        while done < len(numbers) and numbers[done] <= through:
            shown = _as_displayed(clip, frame, size, scaler) if shown is None else shown
            pixels[done], done = shown, done + 1

    while done < len(numbers):
        at, held = None, None
        with closing(decode(clip, numbers[done])) as frames:
            for number, frame in frames:
                if at is not None and number > numbers[done]:
                    if number - at > _SKIPPED + 1:
                        raise _damaged(clip, at)
                    fill(held, number - 1)
                before = done
                fill(frame, number)
                at, held = number, frame
                if done == len(numbers):
                    break
                is_far = (clip.stamps[numbers[done]] - clip.stamps[at]) * clip.tick > _FAR
                if is_far and done > before and not clip.is_counted:
                    break
            else:
                if at is None or numbers[-1] - at > _SKIPPED:
                    raise _damaged(clip, at or 0)
                fill(held, numbers[-1])
    return pixels


def poster(clip: Clip, side: int) -> Pixels:
    """Returns an early frame, past any fade-in, as (height, width, 3) no larger than `side`."""
    picture: Pixels = read(clip, [min(clip.frames // 2, 15)], within(clip.size, side))[0]
    return picture


def within(own: Size, side: int) -> Size:
    """Returns `own` shrunk to fit `side`, never enlarged, with the even sides that H.264 needs."""
    scale = min(side / max(own), 1) / 2
    return 2 * max(round(own[0] * scale), 1), 2 * max(round(own[1] * scale), 1)


def covering(own: Size, size: Size) -> Size:
    """Returns the smallest size with the shape of `own` from which `size` can be cut."""
    scale = max(size[0] / own[0], size[1] / own[1])
    return max(round(own[0] * scale), size[0]), max(round(own[1] * scale), size[1])


def crop(pixels: Pixels, size: Size, place: float = 0.5, flip: bool = False) -> Pixels:
    """Returns the same part of every frame, from `place` along the spare side."""
    turned = pixels[:, :, ::-1] if flip else pixels
    top = round((pixels.shape[1] - size[1]) * place)
    left = round((pixels.shape[2] - size[0]) * place)
    return turned[:, top : top + size[1], left : left + size[0]]


def _as_displayed(clip: Clip, frame: Any, size: Size, scaler: VideoReformatter) -> Pixels:
    is_transposed, down, across = clip.turn
    size = whole = (size[1], size[0]) if is_transposed else size
    # A phone that is turned during a call changes its frames' shape. Their middle is kept.
    if clip.shape and abs((wider := frame.width / frame.height / clip.shape) - 1) > 0.02:
        whole = round(size[0] * max(wider, 1)), round(size[1] / min(wider, 1))
    try:
        pixels: Pixels = crop(colour.scaled(frame, whole, scaler)[None], size)[0]
    except av.FFmpegError as error:
        raise ValueError(f"cannot be scaled ({error.strerror}); export it as H.264") from None
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::down, ::across]


def _damaged(clip: Clip, number: int) -> ValueError:
    seconds = clip.times[min(number, clip.frames - 1)]
    return ValueError(f"is damaged after {seconds:.1f} s; copy or export it again")
