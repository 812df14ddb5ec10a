"""Opening a video file, and getting its frames in order with their numbers."""

import bisect
import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import av

from tunebook.media.folders import reading
from tunebook.media.timeline import Clip

MAX_BYTES = 64 << 30
THREADS = min(os.cpu_count() or 1, 4)  # each holds frames of its own
# FFmpeg goes by content, and a playlist would have it open other files and addresses.
_OPTIONS = {"format_whitelist": "mov,matroska,avi,gif,mpeg,mpegts,asf,flv,ogg,mxf"}
# Tags need not be UTF-8. From release 19, PyAV takes any, and has no option for it.
_LENIENT: dict[str, Any] = {"metadata_errors": "ignore"} if av.__version__ < "19" else {}
_WITH_ALPHA = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own decoders drop it


@contextmanager
def opened(file: Path) -> Iterator[tuple[Any, Any]]:
    """Yields a file's container and default video stream. Raises ValueError with the cause."""
    kinds = av.stream.Disposition
    try:
        with reading(file, MAX_BYTES) as source:
            if not source.peek(1):
                raise ValueError("is empty; replace or remove it")
            with av.open(source, container_options=_OPTIONS, **_LENIENT) as container:
                streams = [
                    s for s in container.streams.video if not s.disposition & kinds.attached_pic
                ]
                if not streams:
                    raise ValueError("has no video stream; remove it")
                stream = max(streams, key=lambda each: bool(each.disposition & kinds.default))
                if not stream.codec_context:
                    raise ValueError("is in a codec that is not read; export it as H.264")
                yield container, stream
    except av.FFmpegError as error:
        if isinstance(error, MemoryError):
            raise
        cause = f"is not a video, or is cut short or damaged ({error.strerror})"
        raise ValueError(f"{cause}; replace or remove it") from None


def packets(container: Any, stream: Any) -> Iterator[Any]:
    """Yields the stream's packets that are not empty, from the first keyframe."""
    # PyAV raises this at the very end, if another stream began after the file was opened.
    with suppress(IndexError):
        full = (packet for packet in container.demux(stream) if packet.size)
        yield from dropwhile(lambda packet: not packet.is_keyframe, full)


def decode(clip: Clip, first: int) -> Generator[tuple[int, Any], None, None]:
    """Yields each frame's number and the frame, from the keyframe at or before `first`."""
    seeks = [int(clip.stamps[first] - back / clip.tick) for back in (0, 12)]
    # A transport stream has no index, so a seek may land too late.
    for seek in [*(s for s in seeks if s > clip.stamps[0] and not clip.is_counted), None]:
        with opened(clip.file) as (container, stream):
            if seek is not None:
                with suppress(av.FFmpegError):  # then it is read from the start
                    container.seek(seek, stream=stream)
            frames = _numbered(clip, container, stream)
            head = next(frames, None)
            if head and (head[0] <= first or seek is None):
                yield head
                yield from frames
                return


def _numbered(clip: Clip, container: Any, stream: Any) -> Iterator[tuple[int, Any]]:
    decoder, number = stream.codec_context, -1
    has_alpha = any(k.lower() == "alpha_mode" and v == "1" for k, v in stream.metadata.items())
    if has_alpha and _WITH_ALPHA.get(decoder.name) in av.codecs_available:
        decoder = av.CodecContext.create(_WITH_ALPHA[decoder.name], "r")
    decoder.thread_type, decoder.thread_count = "AUTO", THREADS
    for packet in chain(packets(container, stream), [None]):
        for frame in decoder.decode(packet):
            is_stamped = not clip.is_counted and frame.pts is not None
            number = bisect.bisect(clip.stamps, frame.pts) - 1 if is_stamped else number + 1
            if number >= 0:
                yield number, frame
