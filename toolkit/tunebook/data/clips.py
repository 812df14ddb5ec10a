"""What a video file holds and when each frame shows, found with next to no decoding."""

import bisect
import hashlib
import os
from array import array
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import dropwhile
from pathlib import Path
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunebook.core.settings import Size
from tunebook.core.window import Window
from tunebook.data import containers
from tunebook.data.folders import reading

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts"}
SUFFIXES |= {".ts", ".wmv", ".flv", ".ogv", ".3gp", ".mxf"}
MAX_BYTES = 64 << 30
MAX_FRAMES = 1_000_000
MAX_PIXELS = 8192 * 4320
THREADS = min(os.cpu_count() or 1, 4)  # each holds frames of its own
_WIDEST = 32  # aspect ratio
# FFmpeg goes by content, and a playlist would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif,mpeg,mpegts,asf,flv,ogg,mxf"}
_CUT_SHORT = "is cut short; copy or export it again"


@dataclass(frozen=True, eq=False)
class Clip:
    file: Path
    stamps: NDArray[np.int64]  # of the frames that play, in order
    tick: float  # the seconds in one unit of a stamp
    is_counted: bool  # its frames do not carry their own stamps, so it is read from the start
    seconds: float = 0
    size: Size = (0, 0)  # as displayed
    turn: tuple[bool, int, int] = (False, 1, 1)  # transpose it, then step down and across

    @property
    def frames(self) -> int:
        return len(self.stamps)

    @property
    def times(self) -> NDArray[np.float64]:
        """When each frame shows, in seconds from the first."""
        return np.asarray((self.stamps - self.stamps[0]) * self.tick)

    def numbers(self, window: Window) -> list[int]:
        """The frame that a player shows at each of a window's moments, or is just about to."""
        times = self.times
        usual = np.median(np.diff(times)) if self.frames > 1 else self.seconds
        # Short of a half, so that rounded stamps do not decide a tie.
        slack = 0.45 * min(float(usual), 1 / window.fps)
        nearest = times[np.abs(times - window.start).argmin()]
        start = nearest if abs(nearest - window.start) <= 0.5 / window.fps else window.start
        moments = start + np.arange(window.frames) / window.fps
        return list(map(int, np.searchsorted(times, moments + slack, "right") - 1))


def is_clip(file: Path) -> bool:
    """A GIF is one if it moves."""
    if file.suffix.lower() == ".gif" and file.is_file():
        with suppress(Exception), Image.open(file, formats=["GIF"]) as image:
            return bool(getattr(image, "is_animated", False))
    return file.suffix.lower() in SUFFIXES


def digest(file: Path) -> str:
    with reading(file, MAX_BYTES) as source:
        return hashlib.file_digest(source, "sha256").hexdigest()


def probe(file: Path) -> Clip:
    """Raises ValueError with the cause."""
    with _opened(file) as (container, stream):
        with reading(file, MAX_BYTES) as source:
            if containers.is_cut_short(source, container.format.name):
                raise ValueError(_CUT_SHORT)
        if stream.width * stream.height > MAX_PIXELS:
            raise ValueError("is larger than the limit of 8K; scale it down")
        clip, last_length = _timeline(file, container, stream)
        pixel = float(stream.sample_aspect_ratio or 1)

    with closing(decode(clip, 0)) as frames:
        first, frame = next(frames, (0, None))
    if frame is None:
        raise ValueError("has no frame that can be decoded; export it again")
    turn, size = _turn(frame), (max(round(frame.width * pixel), 1), frame.height)
    if max(size) > _WIDEST * min(size):
        raise ValueError(f"has one side more than the limit of {_WIDEST} times the other; crop it")
    # A clip that was cut between keyframes may begin with frames that refer to what is gone.
    stamps = clip.stamps[first:]
    seconds = round((int(stamps[-1] - stamps[0]) + last_length) * clip.tick, 6)
    clip = replace(clip, stamps=stamps, seconds=seconds, turn=turn)
    clip = replace(clip, size=(size[1], size[0]) if turn[0] else size)
    if not clip.is_counted and not _ends_well(clip):
        raise ValueError(_CUT_SHORT)
    return clip


def decode(clip: Clip, first: int) -> Generator[tuple[int, Any], None, None]:
    """Frames and their numbers, from the keyframe at or before `first`."""
    seeks = [int(clip.stamps[first] - back / clip.tick) for back in (0, 12)]
    # A transport stream has no index, so a seek may land too late.
    for seek in [*(s for s in seeks if s > clip.stamps[0] and not clip.is_counted), None]:
        with _opened(clip.file) as (container, stream):
            stream.thread_type, stream.thread_count = "AUTO", THREADS
            if seek is not None:
                with suppress(av.FFmpegError):  # then it is read from the start
                    container.seek(seek, stream=stream)
            frames = _numbered(clip, container, stream)
            head = next(frames, None)
            if head and (head[0] <= first or seek is None):
                yield head
                yield from frames
                return


@contextmanager
def _opened(file: Path) -> Iterator[tuple[Any, Any]]:
    """A container and its video stream."""
    try:
        with reading(file, MAX_BYTES) as source:
            if not source.peek(1):
                raise ValueError("is empty; replace or remove it")
            with av.open(source, container_options=_OPTIONS, metadata_errors="ignore") as container:
                cover = av.stream.Disposition.attached_pic
                streams = [s for s in container.streams.video if not s.disposition & cover]
                if not streams:
                    raise ValueError("has no video stream; remove it")
                if not streams[0].codec_context:
                    raise ValueError("is in a codec that is not read; export it as H.264")
                yield container, streams[0]
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        cause = f"is not a video, or is cut short or damaged ({error.strerror})"
        raise ValueError(f"{cause}; replace or remove it") from None


def _packets(container: Any, stream: Any) -> Iterator[Any]:
    """From the first keyframe. The last is empty, and flushes the decoder."""
    return dropwhile(lambda packet: packet.size and not packet.is_keyframe, container.demux(stream))


def _timeline(file: Path, container: Any, stream: Any) -> tuple[Clip, float]:
    """And how long the last frame shows, in the units of a stamp."""
    # An AVI has stamps only in the order of decoding.
    is_counted = container.format.name == "avi" and stream.codec_context.name in ("h264", "hevc")
    stamps, count, last, is_torn = array("q"), 0, (-(2**63), 0), False
    for packet in (p for p in _packets(container, stream) if p.size and not p.is_discard):
        count, is_torn = count + 1, packet.is_corrupt
        if count > MAX_FRAMES:
            raise ValueError(f"has more than the limit of {MAX_FRAMES:,} frames; cut it up")
        if packet.pts is not None:
            stamps.append(packet.pts)
            last = max(last, (packet.pts, packet.duration or 0))
    if is_torn or not count:
        raise ValueError(_CUT_SHORT)
    ordered, interval = np.unique(stamps), 1 / float(stream.guessed_rate or 25)
    if len(ordered) < 0.98 * count:
        return Clip(file, np.arange(count), interval, is_counted=True), 1
    tick = float(stream.time_base)
    usual = float(np.median(np.diff(ordered))) if len(ordered) > 1 else interval / tick
    return Clip(file, ordered, tick, is_counted), last[1] if last[1] > usual / 2 else usual


def _numbered(clip: Clip, container: Any, stream: Any) -> Iterator[tuple[int, Any]]:
    frames = (frame for packet in _packets(container, stream) for frame in packet.decode())
    number = -1
    for frame in frames:
        is_stamped = not clip.is_counted and frame.pts is not None
        number = bisect.bisect(clip.stamps, frame.pts) - 1 if is_stamped else number + 1
        if number >= 0:
            yield number, frame


def _ends_well(clip: Clip) -> bool:
    """A download that stopped leaves zeros, in a file of the right length."""
    with reading(clip.file, MAX_BYTES) as source:
        source.seek(max(source.seek(0, os.SEEK_END) - 256, 0))
        if any(source.read()):
            return True
    return any(number >= clip.frames - 1 for number, _ in decode(clip, clip.frames - 1))


def _turn(frame: Any) -> tuple[bool, int, int]:
    """From the display matrix, which may mirror as well as rotate."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = (
        np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    )
    is_transposed = abs(b) > abs(a)
    down, across = (b, c) if is_transposed else (d, a)
    return is_transposed, -1 if down < 0 else 1, -1 if across < 0 else 1
