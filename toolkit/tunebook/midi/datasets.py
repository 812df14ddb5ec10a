"""Where examples come from, your own class or a folder of songs, and the augmenters that vary
them."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from numpy.random import RandomState

from tunebook.data.data_file import DataFile
from tunebook.data.examples import survey
from tunebook.data.folders import finder
from tunebook.data.record import Rules
from tunebook.errors import TunebookError
from tunebook.midi import songs
from tunebook.midi.config import MidiConfig
from tunebook.midi.examples import Song
from tunebook.midi.music import Midi
from tunebook.midi.score import recaption, shifts, varied
from tunebook.midi.songs import SONGS, song_of
from tunebook.training.config import revise
from tunebook.training.streams import Purpose, stream

ORDERS = ("random", "id")
_SHUFFLE_BUFFER = 16  # songs in memory at a time, whose phrases are shuffled together


@dataclass(frozen=True)
class RawExample:
    """A piece of music. Each use picks one of its descriptions and one of any accompaniments."""

    id: Any
    descs: Sequence[str]
    example: Any  # a Midi, or whatever `Midi.read` takes
    accomps: Sequence[Any] = ()


class Dataset(ABC):
    """A source of examples. Split 0 is for training, and split 1 is held out."""

    @abstractmethod
    def num_examples(self) -> Mapping[int, int]:
        """Returns the number of examples in each split, over all ranks."""

    @abstractmethod
    def stream_examples_impl(
        self, split: int, ranksize: tuple[int, int], order: str
    ) -> Iterable[RawExample]:
        """Yields one rank's share of a split. `ranksize` is (rank, world size)."""

    def shuffle(self) -> None:  # noqa: B027 (a dataset may have only one order)
        """Moves on to another "random" order."""

    def stream_examples(
        self, split: int = 0, ranksize: tuple[int, int] = (0, 1), order: str = "random"
    ) -> Iterator[RawExample]:
        if order not in ORDERS:
            raise TunebookError(f'order is "random" or "id", not {order!r}')
        if not 0 <= ranksize[0] < ranksize[1]:
            raise TunebookError(f"ranksize is (rank, world size), so it cannot be {ranksize}")
        if split not in (splits := self.num_examples()):
            raise TunebookError(f"there is no split {split!r}; there are {list(splits)}")
        return iter(self.stream_examples_impl(split, ranksize, order))


class _Listed(NamedTuple):
    example: DataFile
    first_id: int
    phrases: int


class FolderDataset(Dataset):
    """The phrases that a run would train on and hold out. It checks every file now, and keeps
    only its name and caption."""

    def __init__(
        self,
        root: str | os.PathLike[str],
        *,
        bars: int = 4,
        held_out_share: float = 0.1,
        seed: int = 0,
    ) -> None:
        keys = {"data": root, "bars": bars, "held_out_share": held_out_share, "seed": seed}
        # Long enough to cut no phrase: how much fits in a row is the generator's business.
        base = MidiConfig(model="-", data=Path(), out=Path(), sequence_length=4096)
        self._config = revise(base, {**keys, "caption_variants": True})
        self._find, self._epoch = finder(self._config.data), 0
        self._splits: dict[int, list[_Listed]] = {0: [], 1: []}
        self.losses = Counter[str]()  # what the songs have and their phrases do not
        count = 0
        for example in survey(self._config.dataset, [SONGS], Rules()).examples:
            song = self._read(example)
            self._splits[example.held_out].append(_Listed(example, count, len(song.phrases)))
            count += len(song.phrases)
            lost = {**song.score.unread, "tempo changes": len(song.score.tempos) - 1}
            self.losses += Counter(lost)

    def __repr__(self) -> str:
        counts = self.num_examples()
        sizes = (f"{counts[k]:,} phrases of {len(own):,} songs" for k, own in self._splits.items())
        return "<{}: {}, and held out, {}>".format(self._config.data.name, *sizes)

    def num_examples(self) -> dict[int, int]:
        return {split: sum(song.phrases for song in own) for split, own in self._splits.items()}

    def songs(self, split: int = 0) -> list[str]:
        return [listed.example.path for listed in self._splits.get(split, ())]

    def shuffle(self) -> None:
        self._epoch += 1

    def stream_examples_impl(
        self, split: int, ranksize: tuple[int, int], order: str
    ) -> Iterator[RawExample]:
        """Yields one rank's phrases. Ranks take turns, so their shares differ by at most one."""
        random, listed = stream(self._config.seed, Purpose.ORDER, self._epoch), self._splits[split]

        def ordered(items: list[Any]) -> list[Any]:
            return [items[at] for at in random.permutation(len(items))] if order != "id" else items

        (rank, world_size), listed, passed = ranksize, ordered(listed), 0
        for start in range(0, len(listed), _SHUFFLE_BUFFER):
            group = listed[start : start + _SHUFFLE_BUFFER]
            places = ordered([(each, number) for each in group for number in range(each.phrases)])
            own = places[(rank - passed) % world_size :: world_size]
            passed += len(places)
            read = {each: self._read(each.example) for each in dict(own)}
            for each, number in own:
                song = read[each]
                phrase = Midi.read(song.phrase(number))
                others = [Midi.read(song.backing(other)) for other in song.backings(number)]
                yield RawExample(each.first_id + number, song.captions(phrase), phrase, others)

    def _read(self, example: DataFile) -> Song:
        return song_of(songs.read_again(self._find(example.path), example), example, self._config)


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
        inside = shifts([own], self.semitones, self.lowest_pitch, self.highest_pitch)
        playable = shifts([own, *others], self.semitones, 0, 127)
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
    own, *others = (varied(score, semitones, louder) for score in scores)
    descs = example.descs
    if semitones and not isinstance(descs, str):
        descs = [recaption(text, own) for text in descs]
    return replace(example, descs=descs, example=own, accomps=others)
