"""What a video file holds and when each frame shows, found with next to no decoding."""

import hashlib
import os
from array import array
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tunebook.media import colour, containers
from tunebook.media.decoding import MAX_BYTES, decode, opened, packets
from tunebook.media.folders import reading
from tunebook.media.timeline import Clip

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts"}
SUFFIXES |= {".ts", ".wmv", ".flv", ".ogv", ".3gp", ".mxf"}
MAX_FRAMES = 1_000_000
MAX_PIXELS = 8192 * 4320
_WIDEST = 32  # aspect ratio
_CUT_SHORT = "is cut short or has a gap; copy or export it again"


def is_clip(file: Path) -> bool:
    """Returns whether a file is a video. A GIF is one if it moves, and a .ts may be TypeScript."""
    if file.suffix.lower() in (".ts", ".mts"):
        with suppress(ValueError), reading(file, MAX_BYTES) as source:
            head = source.read(400)
            return b"GG" in (head[0:189:188], head[4:197:192])  # each packet starts with a G
    if file.suffix.lower() == ".gif" and file.is_file():
        with suppress(Exception), Image.open(file, formats=["GIF"]) as image:
            return bool(getattr(image, "is_animated", False))
    return file.suffix.lower() in SUFFIXES


def digest(file: Path) -> str:
    with reading(file, MAX_BYTES) as source:
        return hashlib.file_digest(source, "sha256").hexdigest()


def probe(file: Path) -> Clip:
    """Returns a clip's timestamps, size and rotation. Raises ValueError with the cause."""
    with opened(file) as (container, stream):
        with reading(file, MAX_BYTES) as source:
            if containers.is_cut_short(source, container.format.name):
                raise ValueError(_CUT_SHORT)
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise ValueError("is larger than the limit of 8K; scale it down")
        clip, seconds = _timeline(file, container, stream)
        pixel = float(stream.sample_aspect_ratio or 1)

    with closing(decode(clip, 0)) as frames:
        first, frame = next(frames, (0, None))
    if frame is None:
        raise ValueError("has no frame that can be decoded; export it again")
    colour.refuse_unknown(frame)
    turn, size = _orientation(frame), (max(round(frame.width * pixel), 1), frame.height)
    if max(size) > _WIDEST * min(size):
        raise ValueError(f"has one side more than the limit of {_WIDEST} times the other; crop it")
    # A clip that was cut between keyframes may begin with frames that refer to what is gone.
    seconds = round(seconds - float(clip.times[first]), 6)
    clip = replace(clip, stamps=clip.stamps[first:], seconds=seconds, turn=turn)
    shape = frame.width / frame.height if pixel == 1 else 0.0
    clip = replace(clip, size=(size[1], size[0]) if turn[0] else size, shape=shape)
    if not _has_intact_end(clip):
        raise ValueError(_CUT_SHORT)
    return clip


def _timeline(file: Path, container: Any, stream: Any) -> tuple[Clip, float]:
    """Returns the clip's timestamps and its length in seconds."""
    stamps, count, last, is_torn = array("q"), 0, (-(2**63), 0), False
    for packet in (each for each in packets(container, stream) if not each.is_discard):
        count, is_torn = count + 1, packet.is_corrupt
        if count > MAX_FRAMES:
            raise ValueError(f"has more than the limit of {MAX_FRAMES:,} frames; cut it up")
        if packet.pts is not None:
            stamps.append(packet.pts)
            last = max(last, (packet.pts, packet.duration or 0))
    if is_torn or not count:
        raise ValueError(_CUT_SHORT)
    ordered, interval = np.unique(stamps), 1 / float(stream.guessed_rate or 25)
    codec, tick = stream.codec_context, float(stream.time_base)
    # Interlaced H.264 may have a packet for each field, and a stamp only for the first.
    needed = max(count // 2, 1) if codec.name == "h264" else count
    # An MPEG file stamps only some frames. FFmpeg guesses the rest, and after a seek, differently.
    is_guessed = container.format.name == "mpeg"
    distinct = len(stamps) * (1 if is_guessed else 0.98)
    if len(stamps) < needed or len(ordered) < distinct:
        return Clip(file, np.arange(count), interval, is_counted=True), count * interval
    # An AVI, or a copy of one, has its stamps in the order of decoding, and not that of showing.
    is_unordered = codec.name in ("h264", "hevc", "mpeg4") and np.array_equal(ordered, stamps)
    is_counted = bool(codec.has_b_frames) and (container.format.name == "avi" or is_unordered)
    is_counted |= is_guessed
    usual = float(np.median(np.diff(ordered))) if len(ordered) > 1 else interval / tick
    seconds = (ordered[-1] - ordered[0] + (last[1] if last[1] > usual / 2 else usual)) * tick
    even = len(ordered) * interval  # which is exact, where stamps are rounded to milliseconds
    length = even if abs(even - seconds) < 0.002 else float(seconds)
    return Clip(file, ordered, tick, is_counted), length


def _has_intact_end(clip: Clip) -> bool:
    """Returns whether the clip's end is there. A stopped download leaves zeros in its place."""
    with reading(clip.file, MAX_BYTES) as source:
        source.seek(max(source.seek(0, os.SEEK_END) - 256, 0))
        if any(source.read()):
            return True
    return any(
        number >= clip.frames - 1 - 2 * clip.is_counted
        for number, _ in decode(clip, clip.frames - 1)
    )


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Returns `Clip.turn` from the display matrix, which may mirror as well as rotate."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if not matrix:
        return False, 1, 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_transposed = abs(b) > abs(a)
    down, across = (b, c) if is_transposed else (d, a)
    return is_transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
