"""MIDI files to scores and back, through symusic."""

from collections import Counter
from typing import Any

import numpy as np
import symusic

from tunebook.midi import chunks
from tunebook.midi.score import DRUMS, MAX_BEATS, Notes, Score, changes, notes_of

SUFFIXES = (".mid", ".midi", ".kar", ".rmi", ".smf")
MAX_BYTES = 16 << 20
UNENDED = "notes that never end"
CHANNELS = 15  # besides that of the drums
_TICKS = 960
_MOST_OFFS = 1 << 22


def parse(raw: bytes) -> Score:
    """Returns a score, its notes by part and then start. Raises ValueError with the cause."""
    file = chunks.split(raw)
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


def _events(file: chunks.Chunks, more_offs: dict[int, int]) -> Any:
    """Parses with symusic. A data byte over 127 (some sequencers' volumes) is read as 127."""
    try:
        return symusic.Score.from_midi(chunks.join(file.tracks, more_offs), sanitize_data=True)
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
    is_added = (joined["time"] >= chunks.NEVER) & (joined["pitch"] == 0) & (joined["velocity"] == 1)
    order = np.argsort(number << 32 | joined["time"], kind="stable")
    order = order[~is_added[order]]
    instruments = np.array([DRUMS if each.is_drum else each.program for each in tracks])
    return notes_of(
        len(order),
        start=joined["time"][order],
        **{key: joined[key][order] for key in ("duration", "pitch", "velocity")},
        instrument=instruments[number[order]],
        part=number[order],
    )


def _keys_left_on(notes: Notes, times: int) -> list[int]:
    """Returns the keys that used at least this many of the added note-offs."""
    counts = np.bincount(notes["pitch"][notes["duration"] >= chunks.NEVER])
    return [int(key) for key in np.flatnonzero(counts >= times)]


def _end_all(notes: Notes, beat: float) -> int:
    """Ends the notes that never did, and returns how many there were.

    symusic gives each note-off to the oldest note of its key, so after a missing one, every later
    note has the next one's. Here each ends at the first note-off or note of its key after it, or
    else with the song.
    """
    is_open = notes["duration"] >= chunks.NEVER
    if not is_open.any():
        return 0
    starts, ends = notes["start"], notes["start"] + notes["duration"]
    last = max(ends[~is_open].max(initial=0), starts.max() + beat)
    keys = notes["part"].astype(int) << 7 | notes["pitch"]
    for key in np.unique(keys[is_open]):
        own = keys == key
        stops = np.sort(np.concatenate([starts[own], ends[own & ~is_open], [last]]))
        notes["duration"][own] = stops[np.searchsorted(stops, starts[own], "right")] - starts[own]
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
    marks += [beat for each in (score.tempos, score.metres) for beat, _ in each]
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
        own, is_drum = (tracks == key).all(1), key[0] == DRUMS
        track = symusic.Track("", 0 if is_drum else key[0], is_drum)
        keys, velocities = (notes[name][own].astype(np.int8) for name in ("pitch", "velocity"))
        track.notes = symusic.Note.from_numpy(starts[own], lengths[own], keys, velocities)
        file.tracks.append(track)
    return bytes(file.dumps_midi())


def _tracks(notes: Notes, ends: Any) -> Any:
    """Returns each note's instrument, part and layer. A note that lies within another of its key
    needs a track of its own, or a reader would swap their ends."""
    latest: dict[tuple[int, ...], list[int]] = {}
    layers = []
    for key, end in zip(notes[["part", "instrument", "pitch"]].tolist(), ends, strict=True):
        own = latest.setdefault(key, [])
        layers.append(next((at for at, other in enumerate(own) if other <= end), len(own)))
        own[layers[-1] : layers[-1] + 1] = [end]
    return np.stack([notes["instrument"], notes["part"], np.array(layers, int)], 1)
