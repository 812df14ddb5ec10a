"""A MIDI file's outer structure, checked and tidied before symusic reads its events.

symusic stops without a word at a missing track, or at an early end marker. It refuses SMPTE timing,
reads an F7 event as a rest, and drops a note that never ends.
"""

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

NEVER = 1 << 27  # ticks after a track's end, where the notes that it left on are turned off
_END = b"\xff\x2f\x00"
_WRAPPER = 4096  # bytes; RIFF and MacBinary each put a header before the MIDI data
_ALL_OFF = [
    b"".join(bytes([0, 0x80 | channel, key, 0]) for key in range(128)) for channel in range(16)
]


@dataclass(frozen=True)
class Chunks:
    tracks: list[bytes]
    ticks_per_beat: int
    ticks_per_second: float | None  # where the file counts time and not beats


def split(raw: bytes) -> Chunks:
    """Returns a MIDI file's tidied tracks and its timing. Raises ValueError with the cause."""
    start = raw.find(b"MThd", 0, _WRAPPER)
    if start < 0 or raw[start + 4 : start + 7].strip(b"\0"):
        raise ValueError("is not a MIDI file" if raw else "is empty")
    if len(raw) < start + 14:
        raise ValueError("is cut short, within its header")
    size, kind, count, division = struct.unpack_from(">IHHH", raw, start + 4)
    if kind == 2 and count > 1:
        raise ValueError("is type 2, whose tracks are separate pieces; save each as type 0 or 1")
    at, tracks = start + 8 + size, list[bytes]()
    while len(tracks) < count or raw[at : at + 4] == b"MTrk":
        name, size = raw[at : at + 4], int.from_bytes(raw[at + 4 : at + 8])
        if at + 8 + size > len(raw) or not name.isalnum():
            fault = "cut short" if name == b"MTrk" or at + 8 > len(raw) else "damaged"
            raise ValueError(f"is {fault}: it has {len(tracks)} whole tracks of {count}")
        if name == b"MTrk":
            tracks.append(_tidy(raw[at + 8 : at + 8 + size]))
        at += 8 + size
    if len(tracks) > 0xFFFF:
        raise ValueError("is damaged: it has more tracks than a MIDI file can")
    if not division & (0xFF if division & 0x8000 else 0x7FFF):
        raise ValueError("is damaged: its header gives no length for a tick")
    if division & 0x8000:
        frames = 256 - (division >> 8)
        return Chunks(tracks, 1, (30 / 1.001 if frames == 29 else frames) * (division & 0xFF))
    return Chunks(tracks, division, None)


def _tidy(track: bytes) -> bytes:
    """Returns a track with each end marker made an empty text event, and each F7 event a text.

    Python is slow at this, so it goes only as far as something that may be one.
    """
    events = bytearray(track)
    last = max(track.rfind(b"\xf7"), track.rfind(_END, 0, len(track) - 1))
    at = status = 0
    whole = None  # where the latest end marker ends
    with suppress(IndexError):
        while at <= last:
            at = _number(events, at)[1]
            kind = events[at]
            if kind == 0xF7 or events[at : at + 3] == _END:
                events[at : at + 1 + (kind == 0xFF)] = b"\xff\x01"
                last, whole = (last + 1, whole) if kind == 0xF7 else (last, at + 3)
                kind = 0xFF
            if kind >= 0xF0:
                at = sum(_number(events, at + 1 + (kind == 0xFF)))
            else:
                status = kind if kind & 0x80 else status
                at += (kind >> 7) + (1 if 0xC0 <= status < 0xE0 else 2)
    if events.endswith(_END):
        return bytes(events[:-3] + b"\xff\x01\x00")
    return bytes(events[:whole])  # what follows the last marker is padding


def _number(events: bytearray, at: int) -> tuple[int, int]:
    """Returns the variable-length number (up to four bytes) at `at`, and where it ends."""
    value = 0
    for end in range(at, at + 4):
        value = value << 7 | events[end] & 0x7F
        if events[end] < 0x80:
            break
    return value, end + 1


def join(tracks: Sequence[bytes], more_offs: Mapping[int, int]) -> bytes:
    """Returns a plain MIDI file. NEVER ticks after each track ends, every key is turned off once,
    and those in `more_offs` that many times more. Then each channel gets a note of key 0 and
    velocity 1, since symusic drops the controllers of a channel that has no note."""
    parts = [b"MThd", struct.pack(">IHHH", 6, 1, len(tracks), 960)]
    for track in tracks:
        # A byte that looks like a status may be something else, which costs only time.
        seen = np.bincount(np.frombuffer(track, np.uint8), minlength=256).reshape(16, 16)
        tail = [b"\xc0\x80\x80\x00\xff\x01\x00"]
        for channel in np.flatnonzero(seen[0x9]).tolist():
            tail.append(_ALL_OFF[channel])
            tail += [bytes([0, 0x80 | channel, key, 0]) * n for key, n in more_offs.items()]
        for channel in np.flatnonzero(seen[0xB] | seen[0xE]).tolist():
            tail.append(bytes([0, 0x90 | channel, 0, 1, 1, 0x80 | channel, 0, 0]))
        body = b"".join([track, *tail, b"\0", _END])
        parts += [b"MTrk", len(body).to_bytes(4), body]
    return b"".join(parts)
