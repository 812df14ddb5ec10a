"""A MIDI file's outer structure, checked and tidied before symusic reads its events.

symusic stops without a word at a missing track, refuses SMPTE timing, and drops a note that never
ends.
"""

import struct
from collections.abc import Mapping, Sequence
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
    """Raises ValueError with the cause."""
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
            tracks.append(raw[at + 8 : at + 8 + size])
        at += 8 + size
    if len(tracks) > 0xFFFF:
        raise ValueError("is damaged: it has more tracks than a MIDI file can")
    if not division & (0xFF if division & 0x8000 else 0x7FFF):
        raise ValueError("is damaged: its header gives no length for a tick")
    if division & 0x8000:
        frames = 256 - (division >> 8)
        return Chunks(tracks, 1, (30 / 1.001 if frames == 29 else frames) * (division & 0xFF))
    return Chunks(tracks, division, None)


def join(tracks: Sequence[bytes], more_offs: Mapping[int, int]) -> bytes:
    """A plain file in which every key is turned off once, long after each track ends, and the keys
    in `more_offs` that many times more."""
    parts = [b"MThd", struct.pack(">IHHH", 6, 1, len(tracks), 960)]
    for track in tracks:
        # A byte that looks like a note-on may be something else, which costs only time.
        ons = np.bincount(np.frombuffer(track, np.uint8), minlength=256)[0x90:0xA0]
        offs = b"".join(
            _ALL_OFF[channel]
            + b"".join(bytes([0, 0x80 | channel, key, 0]) * n for key, n in more_offs.items())
            for channel in np.flatnonzero(ons).tolist()
        )
        events, end, rest = track.rpartition(_END)
        # An empty text takes the end's place, and another comes NEVER ticks later.
        events = events + b"\xff\x01\x00" if end and not rest.strip(b"\0") else track
        body = events + b"\xc0\x80\x80\x00\xff\x01\x00" + offs + b"\0" + _END
        parts += [b"MTrk", len(body).to_bytes(4), body]
    return b"".join(parts)
