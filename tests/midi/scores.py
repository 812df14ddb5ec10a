"""Scores and datasets in Tunebook's own classes."""

import numpy as np

from tunebook.midi import Dataset, Midi, RawExample
from tunebook.midi.score import notes_of


def random_midi(chance, count, vocab, beats=16):
    """On the vocab's grid, with chords, drums, several instruments and notes within notes."""
    ticks, instruments = vocab.ticks_per_beat, chance.choice([0, 33, 127, 128], count)
    levels = np.arange(vocab.lowest_velocity, vocab.highest_velocity + 1, vocab.velocity_step)
    pitches = chance.integers(vocab.lowest_pitch, vocab.highest_pitch + 1, 5)
    notes = notes_of(
        count,
        start=chance.choice(chance.integers(0, beats * ticks, count // 2 + 1), count) / ticks,
        duration=chance.integers(vocab.shortest_duration, vocab.longest_duration + 1, count)
        / ticks,
        pitch=np.where(
            instruments == 128, chance.integers(0, 128, count), chance.choice(pitches, count)
        ),
        velocity=chance.choice(levels, count),
        instrument=instruments,
    )
    return Midi(notes, ((0, int(chance.integers(10, 401))),), ((0, vocab.beats_per_bar),))


class Listed(Dataset):
    def __init__(self, scores, descs=None):
        self.examples = [
            RawExample(at, descs or [f"text {at}"], score) for at, score in enumerate(scores)
        ]
        self.pulled = 0

    def num_examples(self):
        return {0: len(self.examples)}

    def stream_examples_impl(self, split, ranksize, order):
        for example in self.examples[ranksize[0] :: ranksize[1]]:
            self.pulled += 1
            yield example
