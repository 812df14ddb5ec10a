"""Telling a video file that is cut short. FFmpeg plays what is left of one, with no error.

Declared durations and frame counts do not tell: a trimmed MP4 has fewer frames than its header
says, and sound may outlast the picture. Declared lengths in bytes do.
"""

import io
from typing import BinaryIO

from PIL import Image

_SEGMENT = 0x18538067


def is_cut_short(file: BinaryIO, format_name: str) -> bool:
    """For MP4, MOV, MKV, WebM, AVI and GIF. Other formats declare no length."""
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    test = {"mov": _boxes, "matroska": _elements, "avi": _chunks, "gif": _gif}
    return test.get(format_name.partition(",")[0], lambda *_: False)(file, size)


def _boxes(file: BinaryIO, size: int) -> bool:
    start = 0
    while len(head := file.read(16)) >= 8:
        length = int.from_bytes(head[:4])
        length = int.from_bytes(head[8:]) if length == 1 else length
        if length < 8 or start + length > size:  # some phones append what is no box at all
            return length >= 8 and head[4:8] in (b"mdat", b"moov", b"moof")
        start = file.seek(start + length)
    return False


def _elements(file: BinaryIO, size: int) -> bool:
    end = size
    while file.tell() < end:
        name, length = _number(file), _number(file)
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


def _number(file: BinaryIO) -> int | None:
    """Its first set bit tells how many bytes it has. None at the file's end, or at a zero."""
    first = file.read(1)
    if first in (b"", b"\0"):
        return None
    more = 8 - first[0].bit_length()
    rest = file.read(more)
    return int.from_bytes(first + rest) if len(rest) == more else None


def _chunks(file: BinaryIO, size: int) -> bool:
    start = 0
    while (head := file.read(8)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:], "little")
        if start + 8 + length > size:
            return length != 0xFFFFFFFF  # which was written to a pipe
        start = file.seek(start + 8 + length + length % 2)
    return False


def _gif(file: BinaryIO, size: int) -> bool:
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
