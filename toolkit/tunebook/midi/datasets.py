"""Datasets and augmenters, for a training loop of your own."""

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import RandomState

from tunebook.backends.frameworks import generators_kept, seed_generators
from tunebook.data.data_file import DataFile
from tunebook.data.examples import survey
from tunebook.data.folders import finder
from tunebook.errors import TunebookError
from tunebook.midi import songs
from tunebook.midi.config import MidiConfig
from tunebook.midi.music import Midi
from tunebook.midi.score import recaption, shifts, varied
from tunebook.midi.songs import SONGS, Song, song_of
from tunebook.runs import cache
from tunebook.training.config import revise
from tunebook.training.streams import Purpose, seed_of, stream

ORDERS = ("random", "id")
_SONGS_BY_INDEX = 128  # in memory at a time
_SHUFFLE_BUFFER = 16  # songs whose phrases are shuffled together, so that few are in memory


@dataclass(frozen=True)
class RawExample:
    """A piece of music. Each use picks one of its `descs`, and one of any `accomps` to accompany
    it.

    Example: `RawExample("a", ["low bass"], Midi.read("bass.mid"))`
    """

    id: Any
    descs: Sequence[str]
    example: Any  # a Midi, or whatever `Midi.read` takes
    accomps: Sequence[Any] = ()


class Dataset(ABC):
    """A source of examples. Split 0 is for training, and split 1 is held out."""

    _times_shuffled = 0

    @abstractmethod
    def num_examples(self) -> Mapping[int, int]:
        """Returns the number of examples in each split, over all ranks."""

    @abstractmethod
    def stream_examples_impl(
        self, split: int, ranksize: tuple[int, int], order: str
    ) -> Iterable[RawExample]:
        """Yields one rank's share of a split, the same each time until `shuffle` is called.
        `ranksize` is (rank, world size). If it returns a sequence, a resume skips by index."""

    def shuffle(self) -> None:  # noqa: B027 (a dataset may have only one order)
        """Moves on to another "random" order."""

    def stream_examples(
        self, split: int = 0, ranksize: tuple[int, int] = (0, 1), order: str = "random"
    ) -> Iterator[RawExample]:
        """Returns one rank's examples of a split. `ranksize` is (rank, world size), and `order` is
        "random" or "id".
        """
        return iter(self._checked(split, ranksize, order))

    def _checked(self, split: int, ranksize: tuple[int, int], order: str) -> Iterable[RawExample]:
        if order not in ORDERS:
            raise TunebookError(f'order is "random" or "id", not {order!r}')
        if not 0 <= ranksize[0] < ranksize[1]:
            raise TunebookError(f"ranksize is (rank, world size), so it cannot be {ranksize}")
        if split not in (splits := self.num_examples()):
            raise TunebookError(f"there is no split {split!r}; there are {list(splits)}")
        return self.stream_examples_impl(split, ranksize, order)

    def _identity(self) -> str:
        """Returns a digest that tells this data from other data, without reading it."""
        return cache.digest(sorted(f"{key} {count}" for key, count in self.num_examples().items()))

    def _shuffle_to(self, times: int, seed: int) -> None:
        """Gives it the order that it has after so many calls of `shuffle`. The global generators
        are seeded for each, so that every process comes to the same order."""
        if type(self).shuffle not in (Dataset.shuffle, FolderDataset.shuffle):
            if times < self._times_shuffled:
                raise TunebookError(
                    f"a {type(self).__name__} cannot go back to an earlier order; make the dataset "
                    "and its DataGenerator again"
                )
            for number in range(self._times_shuffled, times):
                with generators_kept():
                    seed_generators(seed_of(seed, Purpose.ORDER, number))
                    self.shuffle()
        vars(self)["_times_shuffled"] = times  # a subclass may be frozen


class _Listed(NamedTuple):
    example: DataFile
    file: Path
    first_id: int
    phrases: int


class FolderDataset(Dataset):
    """The phrases that a run on the folder `root` would train on and hold out.

    A phrase is up to `bars` long. `held_out_share` of the songs go into split 1, and `seed` decides
    the random order. Every file is checked at once, and only its name and caption stay in memory.

    Example: `FolderDataset("songs", bars=2).num_examples()`
    """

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
        find = finder(self._config.data)
        self._splits: dict[int, list[_Listed]] = {0: [], 1: []}
        self.losses = Counter[str]()  # what the songs have and their phrases do not
        count = 0
        for example in survey(self._config.dataset, [SONGS]).examples:
            song = _read(file := find(example.path), example, self._config)
            self._splits[example.held_out].append(_Listed(example, file, count, len(song.phrases)))
            count += len(song.phrases)
            lost = {**song.score.unread, "tempo changes": len(song.score.tempos) - 1}
            self.losses += Counter(lost)
        found = [listed.example for split in self._splits.values() for listed in split]
        self._digest = cache.digest(bars, seed, [(e.digest, e.caption, e.held_out) for e in found])

    def __repr__(self) -> str:
        counts = self.num_examples()
        sizes = (
            f"{counts[k]:,} phrases of {len(listed):,} songs" for k, listed in self._splits.items()
        )
        return "<{}: {}, and held out, {}>".format(self._config.data.name, *sizes)

    def num_examples(self) -> dict[int, int]:
        return {
            split: sum(song.phrases for song in listed) for split, listed in self._splits.items()
        }

    def songs(self, split: int = 0) -> list[str]:
        """Returns the paths of a split's songs, within the folder."""
        return [listed.example.path for listed in self._splits.get(split, ())]

    def shuffle(self) -> None:
        self._times_shuffled += 1

    def stream_examples_impl(
        self, split: int, ranksize: tuple[int, int], order: str
    ) -> Iterable[RawExample]:
        """Returns one rank's phrases. Ranks take turns, so their shares differ by at most one."""
        random = stream(self._config.seed, Purpose.ORDER, self._times_shuffled)

        def ordered(count: int) -> Any:
            return np.arange(count) if order == "id" else random.permutation(count)

        listed, groups = self._splits[split], [np.zeros((0, 2), np.int32)]
        numbers = ordered(len(listed)).tolist()
        for start in range(0, len(listed), _SHUFFLE_BUFFER):
            group = numbers[start : start + _SHUFFLE_BUFFER]
            places = [(song, phrase) for song in group for phrase in range(listed[song].phrases)]
            groups.append(np.array(places, np.int32)[ordered(len(places))])
        return _Phrases(listed, np.concatenate(groups)[ranksize[0] :: ranksize[1]], self._config)

    def _identity(self) -> str:
        return self._digest


class _Phrases(Sequence[RawExample]):
    """Phrases in some order. A song is read only when one of its phrases is asked for."""

    def __init__(self, listed: list[_Listed], places: Any, config: MidiConfig) -> None:
        self._listed, self._places, self._config = listed, places, config  # (song, phrase) each
        self._songs: dict[int, Song] = {}  # the last used comes last
        self.songs_in_memory = _SHUFFLE_BUFFER

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[RawExample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Phrases(self._listed, self._places[index], self._config)
        at, number = self._places[index].tolist()
        entry = self._listed[at]
        song = self._songs.pop(at, None) or _read(entry.file, entry.example, self._config)
        self._songs[at] = song
        if len(self._songs) > self.songs_in_memory:
            del self._songs[next(iter(self._songs))]
        phrase = Midi.read(song.phrase(number))
        others = [Midi.read(song.backing(other)) for other in song.backings(number)]
        return RawExample(entry.first_id + number, song.captions(phrase), phrase, others)


def _read(file: Path, example: DataFile, config: MidiConfig) -> Song:
    return song_of(songs.read_again(file, example), example, config)


def by_index(examples: Iterable[RawExample]) -> Sequence[RawExample]:
    """Returns examples that can be read in any order. A stream's are all taken into memory."""
    if isinstance(examples, _Phrases):
        examples.songs_in_memory = _SONGS_BY_INDEX
    return examples if isinstance(examples, Sequence) else list(examples)


@dataclass(frozen=True)
class TrivialAugmenter:
    """An augmenter that changes nothing."""

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        return example


@dataclass(frozen=True)
class Transposer:
    """Transposes an example and its accompaniments together, by up to `semitones` either way.

    It takes no note of the example below `lowest_pitch` or above `highest_pitch`.

    Example: `DataGenerator(dataset, augmenter=Transposer(semitones=3))`
    """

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
        lead, *others = map(Midi.read, (example.example, *example.accomps))
        inside = shifts([lead], self.semitones, self.lowest_pitch, self.highest_pitch)
        playable = shifts([lead, *others], self.semitones, 0, 127)
        start, stop = max(inside.start, playable.start), min(inside.stop, playable.stop)
        return _varied(example, int(random.randint(start, stop)), 0)


@dataclass(frozen=True)
class VelocityAugmenter:
    """Makes all of an example louder or softer, by up to `amount` of MIDI's 127.

    Example: `DataGenerator(dataset, augmenter=[Transposer(), VelocityAugmenter(8)])`
    """

    amount: int = 12

    def __post_init__(self) -> None:
        if self.amount not in range(128):
            raise TunebookError(f"{self}: amount is a whole number from 0 to 127")

    def __call__(self, example: RawExample, random: RandomState) -> RawExample:
        return _varied(example, 0, int(random.randint(-self.amount, self.amount + 1)))


def _varied(example: RawExample, semitones: int, louder: int) -> RawExample:
    """Returns the varied example. Generated captions are rewritten, and a user's own are kept."""
    scores = [Midi.read(source) for source in (example.example, *example.accomps)]
    lead, *others = (varied(score, semitones, louder) for score in scores)
    descs = example.descs
    if semitones and not isinstance(descs, str):
        descs = [recaption(text, lead) for text in descs]
    return replace(example, descs=descs, example=lead, accomps=others)
