"""An augmenter is any function from an example and a NumPy RandomState to an example."""

from dataclasses import dataclass, replace

from numpy.random import RandomState

from tunebook.errors import TunebookError
from tunebook.midi import phrases
from tunebook.midi.datasets import RawExample
from tunebook.midi.facts import recaption
from tunebook.midi.scores import Midi


@dataclass(frozen=True)
class TrivialAugmenter:
    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        return example


@dataclass(frozen=True)
class Transposer:
    """Moves an example and its accompaniments together, and never out of a range."""

    semitones: int = 5
    lowest_pitch: int = 0
    highest_pitch: int = 127

    def __post_init__(self) -> None:
        if (
            self.semitones not in range(128)
            or not 0 <= self.lowest_pitch <= self.highest_pitch <= 127
        ):
            raise TunebookError(
                f"{self}: needs whole semitones from 0 up, and a range within 0 to 127"
            )

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        own, *others = map(Midi.read, (example.example, *example.accomps))
        inside = phrases.shifts([own], self.semitones, self.lowest_pitch, self.highest_pitch)
        playable = phrases.shifts([own, *others], self.semitones, 0, 127)
        start, stop = max(inside.start, playable.start), min(inside.stop, playable.stop)
        return _varied(example, int(random.randint(start, stop)), 0)


@dataclass(frozen=True)
class VelocityAugmenter:
    """Makes all of an example louder or softer, by up to `amount` of MIDI's 127."""

    amount: int = 12

    def __post_init__(self) -> None:
        if self.amount not in range(128):
            raise TunebookError(f"{self}: amount is a whole number from 0 to 127")

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        return _varied(example, 0, int(random.randint(-self.amount, self.amount + 1)))


def _varied(example: RawExample, semitones: int, louder: int) -> RawExample:
    """Returns the varied example. Generated captions are rewritten, and a user's own are kept."""
    scores = [Midi.read(each) for each in (example.example, *example.accomps)]
    own, *others = (phrases.varied(score, semitones, louder) for score in scores)
    descs = example.descs
    if semitones and not isinstance(descs, str):
        descs = [recaption(text, own) for text in descs]
    return replace(example, descs=descs, example=own, accomps=others)
