"""Clips as MP4 files that any player opens. They are for viewing: training never reads one."""

import io
import zlib
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from tunebook.errors import DamagedError
from tunebook.text import ordinary
from tunebook.training.task import Pixels

_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_BT709 = 1
# x264's AVX-512 rate control reads memory that it never wrote, so its bits would vary by chance.
_OPTIONS = {"crf": "16", "preset": "veryfast", "x264-params": "cpu-independent=1"}


def encode(pixels: Pixels, fps: float) -> bytes:
    """Returns frames of (frames, height, width, 3), with even sides, as an H.264 MP4."""
    buffer, scaler = io.BytesIO(), VideoReformatter()
    with av.open(buffer, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("h264", rate, _OPTIONS)
        context = stream.codec_context
        context.height, context.width = pixels.shape[1:3]
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.thread_count = 2  # the bits depend on it
        for picture in pixels:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")
            colour = {"dst_colorspace": "ITU709", "dst_color_range": "MPEG"}
            converted = scaler.reformat(frame, format="yuv420p", interpolation=_EXACT, **colour)  # type: ignore[arg-type]
            container.mux(stream.encode(converted))
        container.mux(stream.encode())
    content = buffer.getvalue()
    return content + _checksum_box(content)


def _checksum_box(content: bytes) -> bytes:
    """Returns a checksum in an MP4 box that players skip. A decoder would hide most damage."""
    return (12).to_bytes(4) + b"free" + zlib.crc32(content).to_bytes(4)


def read_bytes(path: Path) -> bytes:
    try:
        raw = ordinary(path).read_bytes()
    except OSError as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error
    if raw[-12:] != _checksum_box(raw[:-12]):
        raise DamagedError(f"{path}: missing or damaged (its checksum is wrong)")
    return raw


def read(path: Path) -> Pixels:
    """Returns an MP4's frames as (frames, height, width, 3)."""
    scaler = VideoReformatter()
    with av.open(io.BytesIO(read_bytes(path)), "r", format="mp4") as container:
        frames = container.decode(video=0)
        shown = (scaler.reformat(frame, format="rgb24", interpolation=_EXACT) for frame in frames)
        return np.stack([frame.to_ndarray() for frame in shown], dtype=np.uint8)
