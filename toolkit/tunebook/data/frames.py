"""A clip's frames as a player shows them. Each is scaled as it is decoded, and stays in bytes."""

import threading
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter

from tunebook.core.noise import Pixels
from tunebook.core.settings import Size
from tunebook.data.clips import THREADS, Clip, decode

# Without the other four, FFmpeg halves the chroma, and its rounding varies by processor.
_BICUBIC = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
_BICUBIC |= Interpolation.ACCURATE_RND | Interpolation.BITEXACT
_UNTAGGED = 2
_HDR = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_WIDE = (ColorPrimaries.BT2020, ColorPrimaries.SMPTE431, ColorPrimaries.SMPTE432)
_SKIPPED = 2  # stamps in a row that may have no frame of their own: hidden frames, second fields
_FAR = 10  # seconds, beyond which a seek is quicker than decoding on
_kept = threading.local()


def read(clip: Clip, numbers: Sequence[int], size: Size) -> Pixels:
    """These frames, in rising order, stretched to `size`: (frames, height, width, 3).

    Decoding starts at the keyframe before the first and stops at the last. Raises ValueError with
    the cause.
    """
    pixels, done = np.empty((len(numbers), size[1], size[0], 3), np.uint8), 0
    scaler = VideoReformatter()

    def fill(frame: Any, through: int) -> None:
        nonlocal done
        shown = None
        while done < len(numbers) and numbers[done] <= through:
            shown = _shown(clip, frame, size, scaler) if shown is None else shown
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
                if (
                    done > before
                    and (clip.stamps[numbers[done]] - clip.stamps[at]) * clip.tick > _FAR
                ):
                    break
            else:
                if at is None or numbers[-1] - at > _SKIPPED:
                    raise _damaged(clip, at or 0)
                fill(held, numbers[-1])
    return pixels


def poster(clip: Clip, side: int) -> Pixels:
    """A frame no larger than `side`: (height, width, 3). Past a fade-in, but quick to reach."""
    picture: Pixels = read(clip, [min(clip.frames // 2, 15)], within(clip.size, side))[0]
    return picture


def within(own: Size, side: int) -> Size:
    """A size of the same shape, never enlarged. Its sides are even, as H.264 needs."""
    scale = min(side / max(own), 1) / 2
    return 2 * max(round(own[0] * scale), 1), 2 * max(round(own[1] * scale), 1)


def covering(own: Size, size: Size) -> Size:
    """The least size of the same shape from which `size` can be cut."""
    scale = max(size[0] / own[0], size[1] / own[1])
    return max(round(own[0] * scale), size[0]), max(round(own[1] * scale), size[1])


def crop(pixels: Pixels, size: Size, place: float = 0.5, flip: bool = False) -> Pixels:
    """The same part of every frame, from `place` along the spare side."""
    turned = pixels[:, :, ::-1] if flip else pixels
    top, left = (
        round((own - cut) * place) for own, cut in zip(pixels.shape[1:3], size[::-1], strict=True)
    )
    return turned[:, top : top + size[1], left : left + size[0]]


def _shown(clip: Clip, frame: Any, size: Size, scaler: VideoReformatter) -> Pixels:
    is_transposed, down, across = clip.turn
    width, height = size[::-1] if is_transposed else size
    colour: dict[str, Any] = {"dst_color_range": "JPEG", "threads": THREADS}
    if frame.colorspace == _UNTAGGED and (frame.width >= 1280 or frame.height > 576):
        colour["src_colorspace"] = "ITU709"  # players take it for HD, and FFmpeg does not
    if frame.color_trc in _HDR or frame.color_primaries in _WIDE:
        colour |= {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
        # Its table takes seconds to make, so it is kept; with no threads, which a fork would lose.
        scaler, colour["threads"] = vars(_kept).setdefault("scaler", scaler), 1
    has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
    kind = "rgba" if has_alpha else "rgb24"
    scaled = scaler.reformat(frame, width, height, kind, interpolation=_BICUBIC, **colour)
    pixels: Pixels = scaled.to_ndarray().astype(np.uint8, copy=False)
    if has_alpha:  # on white, as pictures are
        ink = (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:]
        pixels = (255 - (ink + 127) // 255).astype(np.uint8)
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::down, ::across]


def _damaged(clip: Clip, number: int) -> ValueError:
    seconds = clip.times[min(number, clip.frames - 1)]
    return ValueError(f"is damaged after {seconds:.1f} s; copy or export it again")
