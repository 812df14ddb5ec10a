"""Scores as tokens: a row a note, a column a property."""

import numbers
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError
from tunebook.midi.score import DRUMS, Notes, Score, notes_of

COLUMNS = ("type", "gap", "pitch", "duration", "velocity", "instrument", "tempo")
TYPE, GAP, PITCH, DURATION, VELOCITY, INSTRUMENT, TEMPO_COLUMN = range(len(COLUMNS))
PAD, BEGIN, ACCOMPANIMENT, TEMPO, NOTE, END = range(6)
FIRST_DRUM = 128  # in the pitch column, drums come after all pitches
SLOWEST, FASTEST = 10, 400
FOLDED = "pitches folded by octaves"
_MOST_TICKS = 1 << 16

Tokens = NDArray[np.int64]  # (tokens, columns)
Losses = Counter[str]


class Type(NamedTuple):
    name: str
    index: int  # type: ignore[assignment]


@dataclass(frozen=True)
class Vocabulary:
    """The token format: `begin`, any `accompaniment` notes, `tempo`, the `note`s, and `end`."""

    lowest_pitch: int = 0
    highest_pitch: int = 127
    lowest_accompaniment_pitch: int = 0
    highest_accompaniment_pitch: int = 127
    lowest_velocity: int = 1
    highest_velocity: int = 127
    velocity_step: int = 6
    shortest_duration: int = 1
    longest_duration: int = 384
    beats_per_bar: int = 4
    longest_gap: int = 384
    accompaniment_bars: int = 4
    ticks_per_beat: int = 24

    columns: ClassVar = COLUMNS
    pad: ClassVar = Type("pad", PAD)
    begin: ClassVar = Type("begin", BEGIN)
    accompaniment: ClassVar = Type("accompaniment", ACCOMPANIMENT)
    tempo: ClassVar = Type("tempo", TEMPO)
    note: ClassVar = Type("note", NOTE)
    end: ClassVar = Type("end", END)

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            least = 0 if "pitch" in name else 1
            most = 127 if "pitch" in name or "velocity" in name else _MOST_TICKS
            if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
                raise TunebookError(f"vocab: {name} is a whole number from {least} to {most:,}")
        for low, high, room in (
            ("lowest_pitch", "highest_pitch", 11),  # a whole octave, for any pitch to fold into
            ("lowest_accompaniment_pitch", "highest_accompaniment_pitch", 11),
            ("lowest_velocity", "highest_velocity", 0),
            ("shortest_duration", "longest_duration", 0),
        ):
            if (least := getattr(self, low) + room) > getattr(self, high):
                raise TunebookError(f"vocab: with this {low}, {high} must be at least {least}")

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of values that each column has."""
        levels = (self.highest_velocity - self.lowest_velocity) // self.velocity_step + 1
        gaps, durations = self.longest_gap + 1, self.longest_duration + 1
        return END + 1, gaps, FIRST_DRUM + 128, durations, levels, DRUMS + 1, FASTEST + 1

    def encode(self, score: Score, accompany: Score | None = None) -> tuple[Tokens, Losses]:
        """Returns the tokens, and how often each kind of thing was lost. Rounding to a tick, a
        velocity step or a whole tempo is no loss."""
        lost, backing = Losses(score.unread), notes_of(0)
        if accompany is not None:
            limit = self.accompaniment_bars * self.beats_per_bar * self.ticks_per_beat
            is_late = np.rint(accompany.notes["start"] * self.ticks_per_beat) >= limit
            backing = accompany.notes[~is_late]
            lost["accompaniment notes past its last bar"] = int(is_late.sum())
            lost.update(accompany.unread)
        tempo = min(max(round(score.tempo), SLOWEST), FASTEST)
        lost["tempos out of range"] = int(tempo != round(score.tempo))
        lost["tempo changes"] = len(score.tempos) - 1
        lost["time signatures"] = sum(bar != self.beats_per_bar for _, bar in score.metres)

        first = len(backing) + 2
        tokens = np.zeros((first + len(score.notes) + 1, len(COLUMNS)), np.int64)
        tokens[[0, first - 1, -1], TYPE] = BEGIN, TEMPO, END
        tokens[first - 1, TEMPO_COLUMN] = tempo
        self._fill(tokens[1 : first - 1], backing, ACCOMPANIMENT, lost)
        self._fill(tokens[first:-1], score.notes, NOTE, lost)
        return tokens, +lost

    def _fill(self, rows: Tokens, notes: Notes, token_type: int, lost: Losses) -> None:
        if not len(notes):
            return

        def clip(values: Any, least: int, most: int, loss: str) -> Any:
            clipped = np.minimum(np.maximum(values, least), most)
            lost[loss] += int(np.count_nonzero(clipped != values))
            return clipped

        folded = self.folded(notes, token_type)
        lost[FOLDED] += int(np.count_nonzero(folded != notes["pitch"]))
        pitch = folded + FIRST_DRUM * (notes["instrument"] == DRUMS)
        ticks = np.maximum(np.rint(notes["duration"] * self.ticks_per_beat), 1).astype(np.int64)
        duration = clip(ticks, self.shortest_duration, self.longest_duration, "durations clipped")
        span = self.lowest_velocity, self.highest_velocity
        above = clip(notes["velocity"], *span, "velocities clipped") - self.lowest_velocity
        level = (above + self.velocity_step // 2) // self.velocity_step
        level = np.minimum(level, self.sizes[VELOCITY] - 1)

        # One order for a chord's notes, so that the same music always has the same tokens.
        onset = np.rint(notes["start"] * self.ticks_per_beat).astype(np.int64)
        order = np.lexsort((duration << 8 | level, onset << 16 | pitch << 8 | notes["instrument"]))
        gaps = onset[order]
        gaps[1:] -= onset[order[:-1]]
        rows[:, TYPE], rows[:, GAP] = token_type, clip(gaps, 0, self.longest_gap, "rests shortened")
        for column, values in enumerate((pitch, duration, level, notes["instrument"]), PITCH):
            rows[:, column] = values[order]

    def folded(self, notes: Notes, token_type: int = NOTE) -> NDArray[np.int64]:
        """Returns the notes' pitches, moved by octaves into range. Drums keep their keys."""
        (low, high), given = self.pitch_range(token_type), notes["pitch"].astype(np.int64)
        up, down = ((np.maximum(past, 0) + 11) // 12 for past in (low - given, given - high))
        return np.asarray(given + 12 * (up - down) * (notes["instrument"] != DRUMS))

    def pitch_range(self, token_type: int) -> tuple[int, int]:
        if token_type == ACCOMPANIMENT:
            return self.lowest_accompaniment_pitch, self.highest_accompaniment_pitch
        return self.lowest_pitch, self.highest_pitch

    def decode(self, tokens: Tokens, token_type: int = NOTE) -> Score:
        """Returns the notes of one type, in a part for each instrument."""
        rows, tempos = (tokens[tokens[:, TYPE] == wanted] for wanted in (token_type, TEMPO))
        notes = notes_of(
            len(rows),
            start=np.cumsum(rows[:, GAP]) / self.ticks_per_beat,
            duration=rows[:, DURATION] / self.ticks_per_beat,
            pitch=rows[:, PITCH] % FIRST_DRUM,
            velocity=self.lowest_velocity + self.velocity_step * rows[:, VELOCITY],
            instrument=rows[:, INSTRUMENT],
            part=np.unique(rows[:, INSTRUMENT], return_inverse=True)[1],
        )
        tempo = float(tempos[0, TEMPO_COLUMN]) if len(tempos) else 120
        return Score(notes, ((0, tempo),), ((0, self.beats_per_bar),))


def scored(types: Any) -> list[Any]:
    """Returns, for each column, a mask of the tokens that a model must predict it for. The model is
    given `begin` and the accompaniment. `types` is a NumPy array or a tensor."""
    is_note = types == NOTE
    return [is_note | (types == END), *[is_note] * 5, types == TEMPO]


def in_words(lost: Mapping[str, int]) -> str:
    return "; ".join(f"{cause}: {count:,}" for cause, count in sorted(lost.items()))
