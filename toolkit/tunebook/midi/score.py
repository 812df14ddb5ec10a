"""Notes in beats, with what turns beats into seconds and bars."""

from collections.abc import Mapping
from dataclasses import dataclass, field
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
    return tuple(each for each, old in zip(at.items(), before, strict=False) if each[1] != old)
