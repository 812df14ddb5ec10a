"""Pictures and clips as a run folder keeps them: side by side in one PNG, and as MP4 files."""

import io
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image, PngImagePlugin

from tunebook.errors import DamagedError
from tunebook.runs import samples
from tunebook.runs.reader import RunReader
from tunebook.runs.samples import Still
from tunebook.text import ordinary
from tunebook.training.task import Files, Pixels

_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_BT709 = 1
# x264's AVX-512 rate control reads memory that it never wrote, so its bits would vary by chance.
_OPTIONS = {"crf": "16", "preset": "veryfast", "x264-params": "cpu-independent=1"}


def encode_mp4(pixels: Pixels, fps: float) -> bytes:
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


def read_mp4_bytes(path: Path) -> bytes:
    try:
        raw = ordinary(path).read_bytes()
    except OSError as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error
    if raw[-12:] != _checksum_box(raw[:-12]):
        raise DamagedError(f"{path}: missing or damaged (its checksum is wrong)")
    return raw


def read_mp4(path: Path) -> Pixels:
    """Returns an MP4's frames as (frames, height, width, 3)."""
    scaler = VideoReformatter()
    with av.open(io.BytesIO(read_mp4_bytes(path)), "r", format="mp4") as container:
        frames = container.decode(video=0)
        shown = (scaler.reformat(frame, format="rgb24", interpolation=_EXACT) for frame in frames)
        return np.stack([frame.to_ndarray() for frame in shown], dtype=np.uint8)


MAX_STRIP = 178_000_000  # pixels in one file; Pillow opens no more
Labels = Sequence[tuple[int, str]]  # each sample's seed and prompt


@dataclass(frozen=True)
class Samples:
    """The pictures or clips that a model has drawn."""

    pixels: Pixels  # (n, height, width, 3), or (n, frames, height, width, 3)
    labels: Labels
    fps: float | None = None
    sources: Files = field(default_factory=dict)  # files that the pixels are pictures of

    @property
    def stills(self) -> Pixels:
        """The pictures, or the middle frames of the clips, as (n, height, width, 3)."""
        return self.pixels[:, self.pixels.shape[1] // 2] if self.fps else self.pixels

    def files(self) -> Files:
        clips = enumerate(self.pixels if self.fps else (), 1)
        encoded = {f"_{number}.mp4": encode_mp4(clip, self.fps or 1) for number, clip in clips}
        return {**encoded, **self.sources, ".png": encode_strip(self.stills, self.labels)}


def encode_strip(pictures: Pixels, labels: Labels = ()) -> bytes:
    """Returns pictures of (n, height, width, 3) side by side in one PNG."""
    notes, file = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text("count", str(len(pictures)))
    if labels:
        # A viewer refuses a PNG with megabytes of text.
        notes.add_text("labels", json.dumps([(seed, text[:200]) for seed, text in labels]))
    Image.fromarray(np.hstack(list(pictures))).save(file, "PNG", pnginfo=notes)
    return file.getvalue()


def read_strip(path: Path) -> Pixels:
    """Returns the pictures as (n, height, width, 3)."""
    try:
        raw = ordinary(path).read_bytes()
        Image.open(io.BytesIO(raw), formats=["PNG"]).verify()  # decoding skips the checksums
        image = Image.open(io.BytesIO(raw), formats=["PNG"])
        return np.stack(np.hsplit(np.asarray(image, np.uint8), int(image.info["count"])))
    except (OSError, SyntaxError, ValueError, KeyError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error


def strip_labels(path: Path) -> list[tuple[int, str]]:
    """Returns each sample's seed and prompt. It is empty if the file has none."""
    try:
        with Image.open(ordinary(path), formats=["PNG"]) as image:
            return [(seed, text) for seed, text in json.loads(image.info.get("labels", "[]"))]
    except (OSError, SyntaxError, ValueError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error


def sample_pixels(run: RunReader, step: int) -> Pixels:
    return read_strip(samples.path_of(run.folder, step, ".png"))


def sample_stills(run: RunReader, step: int) -> list[Still]:
    pixels, stored = (
        sample_pixels(run, step),
        strip_labels(samples.path_of(run.folder, step, ".png")),
    )
    stored = stored or [(run.config.seed + row, "") for row in range(len(pixels))]
    return [Still(*label, picture) for label, picture in zip(stored, pixels, strict=True)]
