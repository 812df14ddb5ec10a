"""Notes in beats, cut into phrases and described in words. Stored runs depend on where the cuts
fall and on the wording."""

import bisect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

DRUMS = 128  # the instrument after General MIDI's 128 programs. Its `pitch` says which drum
NOTE = np.dtype(
    [
        ("start", "f8"),
        ("duration", "f8"),
        ("pitch", "i2"),
        ("velocity", "i2"),
        ("instrument", "i2"),
        ("part", "i2"),
    ]
)
MAX_BEATS = 100_000

Notes = NDArray[Any]
Changes = tuple[tuple[float, float], ...]  # (beat, the value from then on), the first at beat 0


@dataclass(frozen=True, eq=False, repr=False)
class Score:
    """A piece's notes, tempos and metres. A beat is a quarter note."""

    notes: Notes
    tempos: Changes = ((0, 120),)  # in beats a minute
    metres: Changes = ((0, 4),)  # in beats a bar: 6/8 is 3
    unread: Mapping[str, int] = field(default_factory=dict)  # its file's other events, by kind

    def __repr__(self) -> str:
        return f"<MIDI: {len(self.notes):,} notes in {self.seconds:.1f} s>"

    @property
    def tempo(self) -> float:
        """The tempo at the start, in beats a minute."""
        return self.tempos[0][1]

    @property
    def beats(self) -> float:
        return float((self.notes["start"] + self.notes["duration"]).max(initial=0))

    @property
    def seconds(self) -> float:
        return float(self.clock(np.array(self.beats)))

    @property
    def pitches(self) -> NDArray[Any]:
        """The pitches of all notes but drums."""
        return np.asarray(self.notes["pitch"][self.notes["instrument"] != DRUMS])

    def clock(self, beats: NDArray[Any]) -> NDArray[Any]:
        """Returns the second at which each of these beats falls."""
        starts, tempos = np.array(self.tempos, float).T
        passed = np.concatenate([[0], np.cumsum(np.diff(starts) * 60 / tempos[:-1])])
        at = np.searchsorted(starts, beats, "right") - 1
        return np.asarray(passed[at] + (beats - starts[at]) * 60 / tempos[at])

    def bar_lines(self) -> NDArray[Any]:
        """Returns each bar line's beat, from 0 to past the last note. A new metre starts a bar."""
        starts, lengths = zip(*self.metres, strict=True)
        ends = (*starts[1:], max(self.beats, starts[-1]) + 2 * lengths[-1])
        spans = zip(starts, ends, lengths, strict=True)
        return np.concatenate([np.arange(start, end - 1e-6, bar) for start, end, bar in spans])


def notes_of(count: int, **columns: Any) -> Notes:
    notes = np.zeros(count, NOTE)
    for name, values in columns.items():
        notes[name] = values
    return notes


def changes(beats: NDArray[Any], values: NDArray[Any], first: float) -> Changes:
    """Returns the (beat, value) pairs that are real changes. At any one beat, the last wins."""
    order = np.argsort(beats, kind="stable")
    at = {0.0: first} | dict(zip(beats[order].tolist(), values[order].tolist(), strict=True))
    before = [None, *at.values()]
    return tuple(
        change for change, old in zip(at.items(), before, strict=False) if change[1] != old
    )


# `first` and `last` slice the song's notes. `start` and `end` are beats.
PHRASE = np.dtype([("first", "i4"), ("last", "i4"), ("start", "f8"), ("end", "f8")])
_EARLY = 1 / 48  # of a beat. A note played this much before a bar line belongs after it

Phrases = NDArray[Any]


def cut_phrases(song: Score, beats: int, most_notes: int) -> Phrases:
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


def take_phrase(song: Score, phrase: Any) -> Score:
    """Returns a phrase as a score from beat 0, at the tempo of its first note."""
    notes = song.notes[phrase["first"] : phrase["last"]].copy()
    at = bisect.bisect(song.tempos, notes["start"][0], key=lambda change: change[0]) - 1
    bar = bisect.bisect(song.metres, phrase["start"] + 1e-6, key=lambda change: change[0]) - 1
    notes["start"] = np.maximum(notes["start"] - phrase["start"], 0)
    return Score(notes, ((0, song.tempos[at][1]),), ((0, song.metres[bar][1]),))


def beside(song: Score, phrases: Phrases, number: int) -> list[int]:
    """Returns the phrases that other parts play in the same bars."""
    phrase, parts = phrases[number], song.notes["part"][phrases["first"]]
    is_level = (phrases["start"] == phrase["start"]) & (parts != parts[number])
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


def together(backing: Score, phrase: Score) -> Score:
    """Merges a phrase with its accompaniment, which sets the tempo and whose parts come last."""
    notes = np.concatenate([phrase.notes, backing.notes])
    notes["part"][len(phrase.notes) :] += phrase.notes["part"].max() + 1
    return replace(backing, notes=notes, unread={})


LOW, HIGH = 48, 67  # a mean pitch under C3 is low, and one from G4 up is high
SPARSE, BUSY = 1, 3  # onsets a beat
SLOW, FAST = 100, 140  # beats a minute

# General MIDI's programs, in runs of one name: (the first of a run, what a musician calls it).
_NAMES = {
    **{0: "piano", 4: "electric piano", 6: "harpsichord", 7: "clavinet", 8: "bells", 11: "mallets"},
    **{14: "bells", 15: "dulcimer", 16: "organ", 21: "accordion", 22: "harmonica"},
    **{23: "accordion", 24: "acoustic guitar", 26: "electric guitar", 29: "distorted guitar"},
    **{32: "bass", 38: "synth bass", 40: "violin", 41: "viola", 42: "cello", 43: "double bass"},
    **{44: "strings", 46: "harp", 47: "timpani", 48: "strings", 52: "choir", 55: "orchestra hit"},
    **{56: "trumpet", 57: "trombone", 58: "tuba", 59: "trumpet", 60: "horn", 61: "brass"},
    **{64: "saxophone", 68: "oboe", 70: "bassoon", 71: "clarinet", 72: "flute", 80: "synth lead"},
    **{88: "synth pad", 96: "synth effects", 104: "plucked strings", 108: "kalimba"},
    **{109: "bagpipes", 110: "violin", 111: "oboe", 112: "tuned percussion"},
    **{120: "sound effects", DRUMS: "drums"},
}


@cache
def instrument_name(instrument: int) -> str:
    return _NAMES[max(first for first in _NAMES if first <= instrument)]


class Generated(str):
    """A generated caption, which may be rewritten. `form` is its index in `Facts.captions`."""

    form = 0


@dataclass(frozen=True)
class Facts:
    instrument: str  # the one with most notes
    density: str
    tempo: str
    mean_pitch: float | None

    def captions(self, semitones: int = 0) -> list[str]:
        """Returns the captions after a transposition. The first has every fact, and the rest have
        fewer, as prompts do."""
        texts = list(map(Generated, self._texts(semitones)))
        for form, text in enumerate(texts):
            text.form = form
        return list[str](texts)

    def _texts(self, semitones: int) -> list[str]:
        name, density, tempo = self.instrument, self.density, self.tempo
        if self.mean_pitch is None:
            return [f"drums, {density}, {tempo}", "drums", f"{density} drums", f"{tempo} drums"]
        mean = self.mean_pitch + semitones
        register = "low" if mean < LOW else "high" if mean >= HIGH else "mid-range"
        return [
            f"{register} {name}, {density}, {tempo}",
            f"{register} {name}",
            f"a {register}, {density}, {tempo} phrase",
            f"a {register} phrase",
            register,
            name,
        ]


def recaption(text: str, score: Score) -> str:
    """Returns a generated caption rewritten for a changed score, or a user's own as it is."""
    return facts_of(score).captions()[text.form] if isinstance(text, Generated) else text


def facts_of(score: Score) -> Facts:
    """Returns the facts of a score, which must have at least one note."""
    starts, instrument = score.notes["start"], int(np.bincount(score.notes["instrument"]).argmax())
    onsets = len(set(np.rint(starts * 12).tolist()))  # a chord is one, if not quite together
    rate, tempo = onsets / max(score.beats - starts.min(), 4), round(score.tempo)
    return Facts(
        instrument_name(instrument),
        "sparse" if rate < SPARSE else "busy" if rate >= BUSY else "steady",
        "slow" if tempo < SLOW else "fast" if tempo >= FAST else "moderate",
        None if instrument == DRUMS else float(score.pitches.mean()),
    )
