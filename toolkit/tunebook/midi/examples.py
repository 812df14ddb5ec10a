"""How songs become training examples. Training and the batch viewer both use this."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

from tunebook.errors import TunebookError, suggest
from tunebook.midi.config import MidiConfig
from tunebook.midi.score import Score, beside, cut_phrases, facts_of, take_phrase, varied
from tunebook.midi.vocab import Losses, Tokens, Vocabulary

FRAME = 3  # the tokens that every sequence has: begin, tempo and end
TEMPERATURE = 0.8  # of sampling; at 1, a model this small wanders off the beat
NONE = -1  # in the place of an accompaniment's number, or a caption's
# A run records these at its start, but for held_out_share, which is needed sooner and must stay.
DEFAULTS: dict[str, Any] = {
    "bars": 4,
    "sequence_length": 256,
    "accompaniment": 0.25,
    "transpose": 5,
    "vary_velocity": 12,
    "held_out_share": 0.1,
    "decoder_width": 128,
    "decoder_layers": 2,
}


@dataclass(frozen=True)
class Recipe:
    """A config's MIDI keys, with nothing left to a default."""

    vocab: Vocabulary
    bars: int
    sequence_length: int
    accompaniment: float
    transpose: int
    vary_velocity: int
    held_out_share: float
    decoder_width: int
    decoder_layers: int

    @classmethod
    def of(cls, config: MidiConfig) -> Self:
        values = DEFAULTS | config.model_dump(include=set(DEFAULTS), exclude_none=True)
        valid = [each.name for each in fields(Vocabulary)]
        for key in config.vocab or {}:
            if key not in valid:
                raise TunebookError(f'vocab: unknown key "{key}"; {suggest(key, valid)}')
        vocab = Vocabulary(**{"accompaniment_bars": values["bars"], **(config.vocab or {})})
        return cls(vocab, **values)

    @property
    def beats(self) -> int:
        return self.bars * self.vocab.beats_per_bar


class Choice(NamedTuple):
    """One use of a phrase. The log keeps these."""

    phrase: int
    backing: int = NONE
    semitones: int = 0
    louder: int = 0
    caption: int = 0


class Song:
    def __init__(self, score: Score, recipe: Recipe, captions: list[str]) -> None:
        """Without a caption of the user's, the song's phrases are described from their facts."""
        self.score, self._recipe = score, recipe
        self._captions = [caption for caption in captions if caption]
        self.phrases = cut_phrases(score, recipe.beats, recipe.sequence_length - FRAME)

    def phrase(self, number: int) -> Score:
        """Returns a phrase folded into the vocab's range, so that its facts match its tokens."""
        phrase = take_phrase(self.score, self.phrases[number])
        phrase.notes["pitch"] = self._recipe.vocab.folded(phrase.notes)
        return phrase

    def backing(self, number: int) -> Score:
        return take_phrase(self.score, self.phrases[number])

    def captions(self, phrase: Score, semitones: int = 0) -> list[str]:
        return self._captions or facts_of(phrase).captions(semitones)

    def all_captions(self, phrase: Score) -> list[str]:
        """Returns a phrase's captions under every transposition."""
        if self._captions:
            return self._captions
        facts, most = facts_of(phrase), self._recipe.transpose
        return [text for by in (-most, 0, most) for text in facts.captions(by)]

    def backings(self, number: int) -> list[int]:
        """Returns the other parts' phrases that fit in a sequence with this one."""
        counts = self.phrases["last"] - self.phrases["first"]
        room = self._recipe.sequence_length - FRAME - counts[number]
        return [n for n in beside(self.score, self.phrases, number) if counts[n] <= room]

    def losses(self) -> Losses:
        lost = self._recipe.vocab.encode(self.score)[1]
        lost["rests shortened"] = 0  # a rest between phrases is in neither
        if self._recipe.vocab.longest_gap < self._recipe.beats * self._recipe.vocab.ticks_per_beat:
            each = (self._recipe.vocab.encode(self.phrase(n))[1] for n in range(len(self.phrases)))
            lost["rests shortened"] = sum(own["rests shortened"] for own in each)
        return +lost

    def example(self, choice: Choice) -> tuple[Tokens, str]:
        own, backing, text = self.phrase(choice.phrase), None, ""
        if choice.caption != NONE:
            text = self.captions(own, choice.semitones)[choice.caption]
        if choice.backing != NONE:
            backing = varied(self.backing(choice.backing), choice.semitones, choice.louder)
        own = varied(own, choice.semitones, choice.louder)
        return self._recipe.vocab.encode(own, backing)[0], text
