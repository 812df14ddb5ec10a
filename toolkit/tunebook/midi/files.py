"""MIDI files to scores and back, through symusic."""

import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import symusic

from tunebook.midi.score import DRUMS, MAX_BEATS, Notes, Score, changes, notes_of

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


def split_chunks(raw: bytes) -> Chunks:
    """Returns a MIDI file's tidied tracks and its timing. Raises ValueError with the cause."""
    start = raw.find(b"MThd", 0, _WRAPPER)
    if start < 0 or raw[start + 4 : start + 7].strip(b"\0"):
        raise ValueError("is not a MIDI file" if raw else "is empty")
    if len(raw) < start + 14:
        raise ValueError("is cut short, within its header")
    size, file_type, count, division = struct.unpack_from(">IHHH", raw, start + 4)
    if file_type == 2 and count > 1:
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
            first_byte = events[at]
            if first_byte == 0xF7 or events[at : at + 3] == _END:
                events[at : at + 1 + (first_byte == 0xFF)] = b"\xff\x01"
                last, whole = (last + 1, whole) if first_byte == 0xF7 else (last, at + 3)
                first_byte = 0xFF
            if first_byte >= 0xF0:
                at = sum(_number(events, at + 1 + (first_byte == 0xFF)))
            else:
                status = first_byte if first_byte & 0x80 else status
                at += (first_byte >> 7) + (1 if 0xC0 <= status < 0xE0 else 2)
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


def join_chunks(tracks: Sequence[bytes], more_offs: Mapping[int, int]) -> bytes:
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


MAX_BYTES = 16 << 20
UNENDED = "notes that never end"
CHANNELS = 15  # besides that of the drums
_TICKS = 960
_MOST_OFFS = 1 << 22


def parse(raw: bytes) -> Score:
    """Returns a score, its notes by part and then start. Raises ValueError with the cause."""
    file = split_chunks(raw)
    parsed = _events(file, {})
    notes = _notes(parsed)
    # One note-off ends one note, and a drum track may have left thousands on.
    times = 1
    while keys := _keys_left_on(notes, times):
        times *= 16
        if times * len(keys) * len(file.tracks) > _MOST_OFFS:
            raise ValueError(f"is damaged: it has too many {UNENDED}")
        notes = _notes(_events(file, dict.fromkeys(_keys_left_on(notes, 1), times - 1)))
    unended = _end_all(notes, file.ticks_per_second or file.ticks_per_beat)
    return _score(parsed, notes, file.ticks_per_beat, file.ticks_per_second, {UNENDED: unended})


def from_symusic(score: Any) -> Score:
    ticked = score.to("tick")
    return _score(ticked, _notes(ticked), ticked.ticks_per_quarter, None, {})


def _events(file: Chunks, more_offs: dict[int, int]) -> Any:
    """Parses with symusic. A data byte over 127 (some sequencers' volumes) is read as 127."""
    try:
        return symusic.Score.from_midi(join_chunks(file.tracks, more_offs), sanitize_data=True)
    except (RuntimeError, ValueError, OverflowError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(f"is damaged: its events cannot be read ({cause:.120})") from error


def _notes(parsed: Any) -> Notes:
    """Returns the notes of a symusic score, timed in ticks."""
    tracks = [track for track in parsed.tracks if len(track.notes)]
    if not tracks:
        return notes_of(0)
    if len(tracks) > 0x7FFF:
        raise ValueError("has more than the limit of 32,767 parts")
    parts = [track.notes.numpy() for track in tracks]
    counts = [len(part["time"]) for part in parts]
    joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
    number = np.repeat(np.arange(len(parts)), counts)
    is_added = (joined["time"] >= NEVER) & (joined["pitch"] == 0) & (joined["velocity"] == 1)
    order = np.argsort(number << 32 | joined["time"], kind="stable")
    order = order[~is_added[order]]
    instruments = np.array([DRUMS if track.is_drum else track.program for track in tracks])
    return notes_of(
        len(order),
        start=joined["time"][order],
        **{key: joined[key][order] for key in ("duration", "pitch", "velocity")},
        instrument=instruments[number[order]],
        part=number[order],
    )


def _keys_left_on(notes: Notes, times: int) -> list[int]:
    """Returns the keys that used at least this many of the added note-offs."""
    counts = np.bincount(notes["pitch"][notes["duration"] >= NEVER])
    return [int(key) for key in np.flatnonzero(counts >= times)]


def _end_all(notes: Notes, beat: float) -> int:
    """Ends the notes that never did, and returns how many there were.

    symusic gives each note-off to the oldest note of its key, so after a missing one, every later
    note has the next one's. Here each ends at the first note-off or note of its key after it, or
    else with the song.
    """
    is_open = notes["duration"] >= NEVER
    if not is_open.any():
        return 0
    starts, ends = notes["start"], notes["start"] + notes["duration"]
    last = max(ends[~is_open].max(initial=0), starts.max() + beat)
    keys = notes["part"].astype(int) << 7 | notes["pitch"]
    for key in np.unique(keys[is_open]):
        has_key = keys == key
        stops = np.sort(np.concatenate([starts[has_key], ends[has_key & ~is_open], [last]]))
        notes["duration"][has_key] = (
            stops[np.searchsorted(stops, starts[has_key], "right")] - starts[has_key]
        )
    return int(is_open.sum())


def _score(
    parsed: Any, notes: Notes, per_beat: float, per_second: float | None, unread: dict[str, int]
) -> Score:
    tempos, signatures = parsed.tempos.numpy(), parsed.time_signatures.numpy()
    times, lengths = (tempos[key][tempos["mspq"] > 0] for key in ("time", "mspq"))
    if per_second:  # a tempo then only says where the beats are
        times, lengths = times[:1] * 0, lengths[:1]
        per_beat = per_second * (lengths[0] / 1e6 if len(lengths) else 0.5)
    notes["start"] /= per_beat
    notes["duration"] /= per_beat
    bars = 4.0 * signatures["numerator"] / np.maximum(signatures["denominator"], 1e-3)
    is_sane = (bars >= 0.125) & (bars <= 1020)
    counts = Counter(unread)
    for track in parsed.tracks:
        counts["controller changes"] += len(track.controls)
        counts["pitch bends"] += len(track.pitch_bends)
    score = Score(
        notes,
        changes(times / per_beat, 6e7 / lengths, 120),
        changes(signatures["time"][is_sane] / per_beat, bars[is_sane], 4),
        dict(+counts),
    )
    marks = [notes["start"].min(initial=0), score.beats]
    marks += [beat for timeline in (score.tempos, score.metres) for beat, _ in timeline]
    if min(marks) < 0 or max(marks) > MAX_BEATS:
        raise ValueError(f"is longer than the limit of {MAX_BEATS:,} beats")
    return score


def dump(score: Score) -> bytes:
    """Returns the score as a type 1 MIDI file, at 960 ticks a beat."""
    file = symusic.Score(_TICKS)
    for beat, tempo in score.tempos:
        file.tempos.append(symusic.Tempo(round(beat * _TICKS), mspq=round(6e7 / max(tempo, 4))))
    for beat, bar in score.metres:
        unit = next((unit for unit in (4, 8, 16, 32) if bar * unit % 4 == 0), 64)
        count = min(round(bar * unit / 4), 255)
        file.time_signatures.append(symusic.TimeSignature(round(beat * _TICKS), count, unit))
    notes = score.notes[np.lexsort((score.notes["duration"], score.notes["start"]))]
    starts = np.rint(notes["start"] * _TICKS).astype(np.int32)
    lengths = np.rint(notes["duration"] * _TICKS).astype(np.int32).clip(1)
    tracks = _tracks(notes, starts + lengths)
    if len(np.unique(tracks[tracks[:, 0] != DRUMS], axis=0)) > CHANNELS:
        notes["part"] = 0  # a track takes a channel, and a channel has one instrument
        tracks = _tracks(notes, starts + lengths)
    # Drums come last, and a track for nested notes after all the others.
    for key in sorted(np.unique(tracks, axis=0).tolist(), key=lambda k: (k[0] == DRUMS, k[::-1])):
        in_track, is_drum = (tracks == key).all(1), key[0] == DRUMS
        track = symusic.Track("", 0 if is_drum else key[0], is_drum)
        keys, velocities = (notes[name][in_track].astype(np.int8) for name in ("pitch", "velocity"))
        track.notes = symusic.Note.from_numpy(starts[in_track], lengths[in_track], keys, velocities)
        file.tracks.append(track)
    return bytes(file.dumps_midi())


def _tracks(notes: Notes, ends: Any) -> Any:
    """Returns each note's instrument, part and layer. A note that lies within another of its key
    needs a track of its own, or a reader would swap their ends."""
    latest: dict[tuple[int, ...], list[int]] = {}
    layers = []
    for key, end in zip(notes[["part", "instrument", "pitch"]].tolist(), ends, strict=True):
        layer_ends = latest.setdefault(key, [])
        layers.append(
            next((at for at, other in enumerate(layer_ends) if other <= end), len(layer_ends))
        )
        layer_ends[layers[-1] : layers[-1] + 1] = [end]
    return np.stack([notes["instrument"], notes["part"], np.array(layers, int)], 1)
