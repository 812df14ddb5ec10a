"""Small real clips, and the ffmpeg command as a second decoder."""

import subprocess
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.helpers import ROOT

BUNNY = ROOT / "data/bunny/stretch.mp4"


def moving(seed, count, size):
    """(count, height, width, 3): coloured blobs that slide along. Each frame's top left corner has
    its number."""
    blobs = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    still = np.asarray(Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC))
    frames = np.stack([np.roll(still, 2 * number, axis=1) for number in range(count)])
    for number, frame in enumerate(frames):
        frame[: size[1] // 2, : size[0] // 2] = (number % 256, number // 256, seed)
    return frames


def numbers(pixels):
    """Of frames that `moving` made, even once they are scaled."""
    _, height, width, _ = pixels.shape
    return [int(red) + 256 * int(green) for red, green, _ in pixels[:, height // 4, width // 4]]


def save_clip(path, seed=0, count=9, size=(64, 32), fps=24, times=None):
    """Lossless, in a .mkv. `times` are in milliseconds. Returns its frames."""
    path.parent.mkdir(parents=True, exist_ok=True)
    frames = moving(seed, len(times) if times else count, size)
    with av.open(str(path), "w", format="matroska") as container:
        stream = container.add_stream("ffv1", Fraction(fps))
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = *size, "bgr0"
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = times[number] if times else number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return frames


def ffmpeg(*arguments):
    command = ["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def shown_by_ffmpeg(path, size, first="null", scale=""):
    """Every frame, (frames, height, width, 3)."""
    flags = "flags=bicubic+accurate_rnd+full_chroma_int+full_chroma_inp"
    filters = f"{first},scale={size[0]}:{size[1]}:{flags}{scale},format=rgb24"
    raw = ffmpeg("-i", path, "-vf", filters, "-fps_mode", "passthrough", "-f", "rawvideo", "-")
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3)


def gap(ours, theirs):
    """The mean difference in the frame that differs most, in levels out of 255."""
    assert ours.shape == theirs.shape
    return (np.maximum(ours, theirs) - np.minimum(ours, theirs)).mean(axis=(-1, -2, -3)).max()
