"""Songs cut into phrases: one part, for a few bars. Stored runs depend on where the cuts fall."""

import bisect
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.midi.score import DRUMS, Score

# `first` and `last` slice the song's notes. `start` and `end` are beats.
PHRASE = np.dtype([("first", "i4"), ("last", "i4"), ("start", "f8"), ("end", "f8")])
_EARLY = 1 / 48  # of a beat. A note played this much before a bar line belongs after it

Phrases = NDArray[Any]


def cut(song: Score, beats: int, most_notes: int) -> Phrases:
    """Cuts a song so that every note is in one phrase. A phrase is as many whole bars as fit in
    `beats`; one with more than `most_notes` is cut again."""
    notes, lines = song.notes, _lines(song, beats)
    if not len(notes):
        return np.zeros(0, PHRASE)
    spans = np.searchsorted(lines, notes["start"] + _EARLY, "right") - 1
    borders = np.flatnonzero(np.diff(spans) | np.diff(notes["part"])) + 1
    found = []
    for first, last in pairwise([0, *borders.tolist(), len(notes)]):
        start, end = lines[spans[first] : spans[first] + 2]
        pieces = -(-(last - first) // most_notes)
        cuts = [first + (last - first) * piece // pieces for piece in range(pieces + 1)]
        for since, until in pairwise(cuts):
            skipped = int(notes["start"][since] + _EARLY - start) if since > first else 0
            found.append((since, until, start + skipped, end))
    return np.array(found, PHRASE)


def _lines(song: Score, beats: int) -> list[float]:
    bars, lines, last = song.bar_lines().tolist(), [0.0], song.beats + _EARLY
    while lines[-1] <= last:
        limit = lines[-1] + beats
        bar = bars[bisect.bisect(bars, limit + 1e-6) - 1]
        lines.append(bar if lines[-1] + 1e-6 < bar < bars[-1] else limit)
    return lines


def take(song: Score, phrase: Any) -> Score:
    """Returns a phrase as a score from beat 0, at the tempo of its first note."""
    notes = song.notes[phrase["first"] : phrase["last"]].copy()
    at = bisect.bisect(song.tempos, notes["start"][0], key=lambda change: change[0]) - 1
    bar = bisect.bisect(song.metres, phrase["start"] + 1e-6, key=lambda change: change[0]) - 1
    notes["start"] = np.maximum(notes["start"] - phrase["start"], 0)
    return Score(notes, ((0, song.tempos[at][1]),), ((0, song.metres[bar][1]),))


def beside(song: Score, phrases: Phrases, number: int) -> list[int]:
    """Returns the phrases that other parts play in the same bars."""
    own, parts = phrases[number], song.notes["part"][phrases["first"]]
    is_level = (phrases["start"] == own["start"]) & (parts != parts[number])
    return [int(other) for other in np.flatnonzero(is_level)]


def shifts(scores: list[Score], most: int, lowest: int, highest: int) -> range:
    """Returns the transpositions, up to `most` semitones, that take no pitch further off range."""
    pitches = np.concatenate([score.pitches for score in scores])
    if not len(pitches):
        return range(1)
    down = min(max(int(pitches.min() - lowest), 0), most)
    up = min(max(int(highest - pitches.max()), 0), most)
    return range(-down, up + 1)


def varied(score: Score, semitones: int = 0, louder: int = 0) -> Score:
    """Returns the score transposed and with its velocities shifted. Drums keep their keys."""
    notes = score.notes.copy()
    notes["pitch"] += semitones * (notes["instrument"] != DRUMS)
    notes["velocity"] = np.clip(notes["velocity"] + louder, 1, 127)
    return replace(score, notes=notes)


def together(backing: Score, own: Score) -> Score:
    """Merges a phrase with its accompaniment, which sets the tempo and whose parts come last."""
    notes = np.concatenate([own.notes, backing.notes])
    notes["part"][len(own.notes) :] += own.notes["part"].max() + 1
    return replace(backing, notes=notes, unread={})
