"""Reading a video file: what it holds, when each frame shows, and its frames as a player shows
them."""

import bisect
import hashlib
import io
import os
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any, BinaryIO

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from tunebook.data.data_file import Size, Window
from tunebook.data.folders import reading
from tunebook.text import ordinary
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels


@dataclass(frozen=True, eq=False)
class Clip:
    file: Path
    stamps: NDArray[np.int64]  # of the frames that play, in order
    tick: float  # the seconds in one unit of a stamp
    is_counted: bool  # its frames do not carry their own stamps, so it is read from the start
    seconds: float = 0
    size: Size = (0, 0)  # as displayed
    turn: tuple[bool, int, int] = (False, 1, 1)  # transpose it, then step down and across
    shape: float = 0  # its first frame's width over its height, where pixels are square

    @property
    def frames(self) -> int:
        return len(self.stamps)

    @property
    def times(self) -> NDArray[np.float64]:
        """The time at which each frame shows, in seconds from the first."""
        return np.asarray((self.stamps - self.stamps[0]) * self.tick)

    def numbers(self, window: Window) -> list[int]:
        """Returns the frame that a player shows, or is about to, at each of a window's moments."""
        times = self.times
        usual = np.median(np.diff(times)) if self.frames > 1 else self.seconds
        # Short of a half, so that rounded stamps do not decide a tie.
        slack = 0.45 * min(float(usual), 1 / window.fps)
        nearest = times[np.abs(times - window.start).argmin()]
        start = nearest if abs(nearest - window.start) <= 0.5 / window.fps else window.start
        moments = start + np.arange(window.frames) / window.fps
        return list(map(int, np.searchsorted(times, moments + slack, "right") - 1))


_SEGMENT = 0x18538067


def is_cut_short(file: BinaryIO, format_name: str) -> bool:
    """Returns whether an MP4, MOV, MKV, WebM, AVI or GIF is truncated. Others declare no length."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    tests = {"mov": _mp4_is_cut, "matroska": _mkv_is_cut, "avi": _avi_is_cut, "gif": _gif_is_cut}
    test = tests.get(format_name.partition(",")[0])
    return test is not None and test(file, size)


def _mp4_is_cut(file: BinaryIO, size: int) -> bool:
    start, more_may_come = 0, False
    while len(head := file.read(16)) >= 8:
        if not any(head):  # a download that stopped, in the place of the next fragment
            return more_may_come
        length = int.from_bytes(head[:4])
        length = int.from_bytes(head[8:]) if length == 1 else length
        if length < 8 or start + length > size:  # some phones append what is no box at all
            return length >= 8 and head[4:8] in (b"mdat", b"moov", b"moof")
        more_may_come = head[4:8] == b"moof" or (more_may_come and head[4:8] != b"mfra")
        start = file.seek(start + length)
    return False


def _mkv_is_cut(file: BinaryIO, size: int) -> bool:
    end = size
    while file.tell() < end:
        name, length = _ebml_integer(file), _ebml_integer(file)
        if name is None or length is None:
            return True
        marker = 1 << length.bit_length() - 1
        if length == 2 * marker - 1:
            continue  # a live recording leaves the length open, and its contents follow
        stop = file.tell() + length - marker
        if stop > size:
            return True
        if name == _SEGMENT:
            end = stop
        else:
            file.seek(stop)
    return False


def _ebml_integer(file: BinaryIO) -> int | None:
    """Reads an EBML integer, whose first set bit gives its length, or None at a zero or the end."""
    first = file.read(1)
    if first in (b"", b"\0"):
        return None
    more = 8 - first[0].bit_length()
    rest = file.read(more)
    return int.from_bytes(first + rest) if len(rest) == more else None


def _avi_is_cut(file: BinaryIO, size: int) -> bool:
    """Looks for holes too: AVI frames have no timestamps, so FFmpeg would silently close one up."""
    riff_end = frames_end = 0
    while len(head := file.read(12)) >= 8:
        start, length = file.tell() - len(head), int.from_bytes(head[4:8], "little")
        end = start + 8 + length + length % 2
        if length == 0xFFFFFFFF or (start >= riff_end and not head.startswith(b"RIFF")):
            return False  # it was written to a pipe, or has something after it
        if end - 1 > size or (start < frames_end and not any(head[:4])):
            return start < frames_end or start >= riff_end
        is_frames = head.startswith(b"LIST") and head.endswith(b"movi")
        if start >= riff_end:
            riff_end = end
        if is_frames:
            frames_end = end
        file.seek(start + 12 if is_frames or head.startswith(b"RIFF") else end)
    return False


def _gif_is_cut(file: BinaryIO, size: int) -> bool:
    file.seek(size - 2)
    if file.read() == b"\0;":
        return False
    file.seek(0)
    try:  # a whole one may lack its last byte, or have more after it
        image = Image.open(file, formats=["GIF"])
        image.seek(getattr(image, "n_frames", 1) - 1)
        image.load()
    except Exception:  # each fault has its own kind
        return True
    return False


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
    flags = av.stream.Disposition
    try:
        with reading(file, MAX_BYTES) as source:
            if not source.peek(1):
                raise ValueError("is empty; replace or remove it")
            with av.open(source, container_options=_OPTIONS, **_LENIENT) as container:
                streams = [
                    s for s in container.streams.video if not s.disposition & flags.attached_pic
                ]
                if not streams:
                    raise ValueError("has no video stream; remove it")
                stream = max(streams, key=lambda video: bool(video.disposition & flags.default))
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


def refuse_unknown_colours(frame: Any) -> None:
    if frame.colorspace not in (*_MATRICES, _BT2020):
        raise ValueError("has a colour matrix that is not read; export it in BT.709")


def scaled_rgb(frame: Any, size: Size, scaler: VideoReformatter) -> Pixels:
    """Returns a frame scaled to `size`, as RGB of (height, width, 3)."""
    refuse_unknown_colours(frame)
    options: dict[str, Any] = {"interpolation": _BICUBIC, "threads": THREADS}
    options["dst_color_range"] = "JPEG"
    if frame.colorspace == _UNTAGGED and (frame.width >= 1280 or frame.height > 576):
        options["src_colorspace"] = "ITU709"  # players take it for HD, and FFmpeg does not
    is_wide = frame.color_trc in (_PQ, _HLG) or frame.color_primaries in _TO_BT709
    has_alpha = frame.format.has_palette or any(c.is_alpha for c in frame.format.components)
    pixel_format = "rgb48le" if is_wide else "rgba" if has_alpha else "rgb24"
    pixels: NDArray[Any] = scaler.reformat(frame, *size, pixel_format, **options).to_ndarray()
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
    if file.suffix.lower() == ".gif":
        with suppress(Exception), Image.open(ordinary(file), formats=["GIF"]) as image:
            return bool(getattr(image, "is_animated", False))
    return file.suffix.lower() in SUFFIXES


def digest(file: Path) -> str:
    with reading(file, MAX_BYTES) as source:
        return hashlib.file_digest(source, "sha256").hexdigest()


def probe(file: Path) -> Clip:
    """Returns a clip's timestamps, size and rotation. Raises ValueError with the cause."""
    with opened(file) as (container, stream):
        with reading(file, MAX_BYTES) as source:
            if is_cut_short(source, container.format.name):
                raise ValueError(_CUT_SHORT)
        if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
            raise ValueError("is larger than the limit of 8K; scale it down")
        clip, seconds = _timeline(file, container, stream)
        pixel = float(stream.sample_aspect_ratio or 1)

    with closing(decode(clip, 0)) as frames:
        first, frame = next(frames, (0, None))
    if frame is None:
        raise ValueError("has no frame that can be decoded; export it again")
    refuse_unknown_colours(frame)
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
    for packet in (packet for packet in packets(container, stream) if not packet.is_discard):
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


_SKIPPED = 2  # stamps in a row that may have no frame of their own: hidden frames, second fields
_FAR = 10  # seconds, beyond which a seek is quicker than decoding on


def read_frames(clip: Clip, numbers: Sequence[int], size: Size) -> Pixels:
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
    number = min(clip.frames // 2, 15)
    picture: Pixels = read_frames(clip, [number], size_within(clip.size, side))[0]
    return picture


def size_within(original: Size, side: int) -> Size:
    """Returns a size shrunk to fit `side`, never enlarged, with the even sides that H.264 needs."""
    scale = min(side / max(original), 1) / 2
    return 2 * max(round(original[0] * scale), 1), 2 * max(round(original[1] * scale), 1)


def size_covering(original: Size, size: Size) -> Size:
    """Returns the smallest size with the shape of `original` from which `size` can be cut."""
    scale = max(size[0] / original[0], size[1] / original[1])
    return max(round(original[0] * scale), size[0]), max(round(original[1] * scale), size[1])


def crop_frames(pixels: Pixels, size: Size, place: float = 0.5, flip: bool = False) -> Pixels:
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
        pixels: Pixels = crop_frames(scaled_rgb(frame, whole, scaler)[None], size)[0]
    except av.FFmpegError as error:
        raise ValueError(f"cannot be scaled ({error.strerror}); export it as H.264") from None
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::down, ::across]


def _damaged(clip: Clip, number: int) -> ValueError:
    seconds = clip.times[min(number, clip.frames - 1)]
    return ValueError(f"is damaged after {seconds:.1f} s; copy or export it again")
