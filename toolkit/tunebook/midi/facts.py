"""Captions written from what is in a phrase. Stored runs depend on their wording."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from tunebook.midi.score import DRUMS, Score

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
