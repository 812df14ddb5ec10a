"""A decoded frame as scaled RGB bytes, in the colours that a player shows."""

from functools import cache
from typing import Any

import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray

from tunebook.media.decoding import THREADS
from tunebook.media.window import Size
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels

# Without the other four, FFmpeg halves the chroma, and its rounding varies by processor.
_BICUBIC = Interpolation.BICUBIC | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
_BICUBIC |= Interpolation.ACCURATE_RND | Interpolation.BITEXACT
# The numbers of H.273, for the matrices that FFmpeg's scaler has.
_UNTAGGED, _MATRICES = 2, range(8)
_BT2020 = 9
_PQ, _HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67
_FROM_P3 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]
_FROM_BT2020 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]
_TO_BT709 = {ColorPrimaries.BT2020: _FROM_BT2020, ColorPrimaries.SMPTE432: _FROM_P3}
_WHITE, _KNEE = 203, 0.5  # nits of a white sheet in HDR; the share of that which is left as it is


def refuse_unknown(frame: Any) -> None:
    if frame.colorspace not in (*_MATRICES, _BT2020):
        raise ValueError("has a colour matrix that is not read; export it in BT.709")


def scaled(frame: Any, size: Size, scaler: VideoReformatter) -> Pixels:
    """Returns a frame scaled to `size`, as RGB of (height, width, 3)."""
    refuse_unknown(frame)
    options: dict[str, Any] = {"interpolation": _BICUBIC, "threads": THREADS}
    options["dst_color_range"] = "JPEG"
    if frame.colorspace == _UNTAGGED and (frame.width >= 1280 or frame.height > 576):
        options["src_colorspace"] = "ITU709"  # players take it for HD, and FFmpeg does not
    is_wide = frame.color_trc in (_PQ, _HLG) or frame.color_primaries in _TO_BT709
    has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
    kind = "rgb48le" if is_wide else "rgba" if has_alpha else "rgb24"
    pixels: NDArray[Any] = scaler.reformat(frame, *size, kind, **options).to_ndarray()
    if is_wide:
        return _tone_mapped(pixels, frame.color_trc, frame.color_primaries)
    if has_alpha:  # on white, as pictures are
        ink = (255 - pixels[..., :3]).astype(np.uint16) * pixels[..., 3:]
        return np.asarray(255 - (ink + 127) // 255, np.uint8)
    return pixels


def _tone_mapped(pixels: NDArray[np.uint16], curve: int, primaries: Any) -> Pixels:
    """Tone-maps pixels to BT.709. PyAV's scaler would clip all that is brighter than white."""
    light = _linear_light(curve)[pixels]
    if curve == _HLG:  # its signal is the scene's light, which a screen of 1,000 nits bends
        luminance = light @ np.array([[0.2627], [0.678], [0.0593]], np.float32)
        light *= 1000 / _WHITE * luminance**0.2
    light = (light @ np.array(_TO_BT709.get(primaries, np.eye(3)), np.float32).T).clip(0)
    if curve in (_PQ, _HLG):
        peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
        light *= (1 - (1 - _KNEE) ** 2 / (peak + 1 - 2 * _KNEE)) / peak
    return np.asarray((255 * light.clip(max=1) ** (1 / 2.4)).round(), np.uint8)


@cache
def _linear_light(curve: int) -> Floats:
    """Returns the linear light of each 16-bit value, by BT.2100 for HDR and else by BT.1886."""
    signal = np.linspace(0, 1, 1 << 16)
    if curve == _PQ:
        root = signal ** (32 / 2523)
        ratio = (root - 107 / 128).clip(0) / (2413 / 128 - 2392 / 128 * root)
        light = 10_000 / _WHITE * ratio ** (8192 / 1305)
    elif curve == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright)
    else:
        light = signal**2.4
    return np.asarray(light, np.float32)
