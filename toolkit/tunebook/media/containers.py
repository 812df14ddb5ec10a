"""Telling a video file that is cut short. FFmpeg plays what is left of one, with no error.

Declared durations and frame counts do not tell: a trimmed MP4 has fewer frames than its header
says, and sound may outlast the picture. Declared lengths in bytes do.
"""

import io
from typing import BinaryIO

from PIL import Image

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
