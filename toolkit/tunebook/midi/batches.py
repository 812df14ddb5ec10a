"""Songs as batches: which phrases a step gets, how each is varied, and where it is packed."""

import bisect
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from tunebook.data.examples import source
from tunebook.data.folders import finder
from tunebook.errors import DamagedError
from tunebook.midi import score, songs
from tunebook.midi.config import MidiConfig
from tunebook.midi.score import Generated
from tunebook.midi.songs import NONE, Choice, MidiRecord, Recipe, Song
from tunebook.midi.vocab import NOTE, TEMPO, TYPE, Losses, Tokens, Vocabulary, scored
from tunebook.runs import atomic, cache
from tunebook.runs.cache import Encoder
from tunebook.training.streams import Draw, Purpose, fixed_draws, stream, training_draws
from tunebook.training.task import Arrays, Track, untracked
from tunebook.training.workers import ALONE, Workers


class Texts:
    def __init__(self, encoder: Encoder, texts: Iterable[str]) -> None:
        self._encoder = encoder
        self.entries: dict[str, Path] = {}  # the place of each in the cache
        self.include(texts)

    def include(self, texts: Iterable[str]) -> None:
        self.entries |= {text: cache.path("texts", text, self._encoder.identity) for text in texts}

    def are_encoded(self) -> bool:
        return all(map(cache.find, self.entries.values()))

    def prepare(self, track: Track = untracked, workers: Workers = ALONE) -> None:
        with workers.share(list(self.entries)) as own:
            inputs = {self.entries[text]: partial(str, text) for text in own}
            cache.fill(inputs, self._encoder, track, "Encoding captions")

    def __getitem__(self, text: str) -> Arrays:
        return cache.read(self.entries[text], self.prepare)  # it may be emptied under the run


Item = TypeVar("Item")

_LOOKAHEAD = 128  # sequences to choose among


def pack(items: Iterable[Item], length: Callable[[Item], int], width: int) -> Iterator[list[Item]]:
    """Yields rows of whole items, at most `width` long. A row starts with the oldest waiting item,
    which roughly keeps the order, and then takes the longest that fit."""
    source, waiting = enumerate(items), dict[int, Item]()
    by_size: list[tuple[int, int]] = []
    while True:
        while len(waiting) < _LOOKAHEAD and (arrival := next(source, None)):
            waiting[arrival[0]] = arrival[1]
            bisect.insort(by_size, (length(arrival[1]), -arrival[0]))
        if not waiting:
            return
        oldest = next(iter(waiting))
        at, room, row = by_size.index((length(waiting[oldest]), -oldest)), width, []
        while at >= 0:
            size, number = by_size.pop(at)
            row.append(waiting.pop(-number))
            room -= size
            at = bisect.bisect(by_size, (room, 1)) - 1
        yield row


def arrange_rows(lengths: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the row and offset of each sequence of a batch. Attention costs least in short rows,
    so they are about as long as the longest sequence, in whichever width pads least."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    total, longest = sum(lengths), lengths[order[0]]
    counts = [max(total // longest - fewer, 1) for fewer in range(3)]
    widths = {longest, *(-(-total // count) + slack for count in counts for slack in (0, 2, 5))}

    def positions(rows: list[list[int]]) -> int:
        return len(rows) * max(sum(lengths[index] for index in row) for row in rows)

    rows = min((list(pack(order, lengths.__getitem__, w)) for w in sorted(widths)), key=positions)
    places = [(0, 0)] * len(lengths)
    for number, row in enumerate(rows):
        offset = 0
        for index in row:
            places[index], offset = (number, offset), offset + lengths[index]
    return places


def padded(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Stacks the arrays one to a row, padding the shorter ones with zeros."""
    rows = np.zeros((len(arrays), max(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    for row, array in zip(rows, arrays, strict=True):
        row[: len(array)] = array
    return rows


class Bigram:
    """A bigram model with Witten-Bell smoothing. It backs off to "the same value again" as well as
    to a value's frequency, or an unseen instrument would cost it dearly at every note."""

    def __init__(self, vocab: Vocabulary, sequences: Iterable[Tokens]) -> None:
        self._sizes = vocab.sizes
        self._pairs = [Counter[tuple[int, int]]() for _ in self._sizes]
        for tokens in sequences:
            for counts, pairs in zip(self._pairs, _pairs(tokens), strict=True):
                counts.update(pairs)

    def losses(self, sequences: list[Tokens]) -> list[float]:
        """Returns each column's loss, in nats for each token after the accompaniment."""
        evaluated = [_pairs(tokens) for tokens in sequences]
        count = sum(len(by_column[TYPE]) + 1 for by_column in evaluated)
        return [
            self._loss(column, [pair for by_column in evaluated for pair in by_column[column]])
            / count
            for column in range(len(self._sizes))
        ]

    def _loss(self, column: int, pairs: list[tuple[int, int]]) -> float:
        counts, size = self._pairs[column], self._sizes[column]
        (before, after), times = np.array(list(counts)).T, np.array(list(counts.values()))
        seen, followers = (
            np.bincount(before, times, size),
            np.bincount(before, minlength=size).clip(1),
        )
        usual = (np.bincount(after, times, size) + 1) / (times.sum() + size)
        again = times[before == after].sum() / (times.sum() + 1)
        old, new = np.array(pairs).T
        fallback = again * (old == new) + (1 - again) * usual[new]
        met = np.array([counts[pair] for pair in pairs])
        return float(
            -np.log((met + followers[old] * fallback) / (seen[old] + followers[old])).sum()
        )


def _pairs(tokens: Tokens) -> list[list[tuple[int, int]]]:
    return [
        list(zip(tokens[:-1][rows, at].tolist(), tokens[1:][rows, at].tolist(), strict=True))
        for at, rows in enumerate(scored(tokens[1:, TYPE]))
    ]


_EVALUATED = {"fixed_loss": 128, "held_out_loss": 256}  # phrases
_SONGS_IN_MEMORY = 128


class MidiDataset:
    """A run's phrases. It holds eight bytes for each, and a few songs. With no `folder`, it can
    only fill the cache."""

    def __init__(self, folder: Path | None, record: MidiRecord, encoder: Encoder) -> None:
        config: MidiConfig = record.config
        self._folder, self._record, self._config = folder, record, config
        self._recipe, self._finder = Recipe.of(config), functools.cache(finder)
        self._song = lru_cache(_SONGS_IN_MEMORY)(self._read)
        self._phrases = np.zeros((0, 2), np.int32)  # song and number; the held-out ones come last
        self._trained = 0
        self.texts = Texts(encoder, ["", *(config.preview_prompts or ())])
        self.written: dict[str, str] = {}  # each of the user's captions, and a file that has it
        self.lost = Losses()

    def prepare(self, track: Track, workers: Workers) -> None:
        """Keeps a copy of every song in the run, and encodes its captions. What the songs hold is
        cached, so a resume parses only those that its steps use."""
        examples, config = self._record.examples, self._config.dataset
        in_use = sorted(self._record.active, key=lambda index: examples[index].held_out)
        for index in track(in_use, "Keeping songs"):
            self._bytes(index)
        contents = [
            (e.path, e.digest, e.held_out, e.captions(config))
            for e in map(examples.__getitem__, in_use)
        ]
        key = contents, asdict(self._recipe), config.evaluation_draws
        found = cache.get_or_compute(
            cache.path("phrases", *key), partial(self._survey, in_use, track)
        )
        counts = dict(zip(in_use, found["phrases"], strict=True))
        numbers = np.concatenate([np.arange(count) for count in counts.values()])
        self._phrases = np.stack([np.repeat(in_use, found["phrases"]), numbers], 1, dtype=np.int32)
        self._trained = sum(n for index, n in counts.items() if not examples[index].held_out)
        self.written, self.lost = found["written"], Losses(found["lost"])
        self.texts.include(found["captions"])
        self.texts.prepare(track, workers)
        if self._folder and workers.is_first:
            losses = cache.get_or_compute(
                cache.path("bigrams", *key), partial(self._bigram_losses, track)
            )
            songs.write_baseline(self._folder, losses)

    def plan(self, step: int) -> list[Draw]:
        config = self._config
        return training_draws(config.seed, step, config.batch_size, [range(self._trained)])

    def evaluation_batches(self) -> Mapping[str, list[list[Draw]]]:
        groups = range(self._trained), range(self._trained, len(self._phrases))
        curves = {}
        for (curve, most), group in zip(_EVALUATED.items(), groups, strict=True):
            if group:
                draws = fixed_draws(
                    len(group), min(len(group), self._config.evaluation_draws or most)
                )
                curves[curve] = [[Draw(group[d.example], 0, d.purpose, d.position) for d in draws]]
        return curves

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """Returns `tokens` (n, longest, columns) and `text` (n, longest, width), each with its
        length; the `row` and `offset` to pack each at; `weight`; and what the log keeps."""
        indices = self._phrases[[draw.example for draw in draws], 0]
        choices, sequences, captions = zip(*map(self._example, draws), strict=True)
        texts = list(map(functools.cache(lambda text: self.texts[text]["text"]), captions))
        lengths, size = [len(tokens) for tokens in sequences], self._config.slice_size
        places: list[tuple[int, int]] = []
        for start in range(0, len(draws), size):  # what is in memory at once is packed together
            first = max((row for row, _ in places), default=-1) + 1
            places += [(first + row, at) for row, at in arrange_rows(lengths[start:][:size])]
        # Every token counts the same, whichever phrase it is in.
        counts = np.array([(tokens[:, TYPE] >= TEMPO).sum() for tokens in sequences])
        batch = {
            "tokens": padded(sequences),
            "length": np.array(lengths),
            "text": padded(texts),
            "text_length": np.array([len(text) for text in texts]),
            **dict(zip(("row", "offset"), np.array(places).T, strict=True)),
            "weight": (counts / counts.mean()).astype(np.float32),
            "example": indices,
            **dict(zip(Choice._fields, np.array(choices).T, strict=True)),
        }
        return batch if rows is None else {key: array[list(rows)] for key, array in batch.items()}

    def name(self, draw: Draw) -> str:
        return self._record.examples[int(self._phrases[draw.example, 0])].path

    def _example(self, draw: Draw) -> tuple[Choice, Tokens, str]:
        index, number = self._phrases[draw.example].tolist()
        song = self._song(index)
        is_fixed = draw.purpose == Purpose.FIXED_NOISE
        choice = Choice(number) if is_fixed else self._choose(song, number, draw.position)
        return choice, *song.example(choice)

    def _choose(self, song: Song, number: int, position: int) -> Choice:
        recipe, phrase = self._recipe, song.phrase(number)
        random = stream(self._config.seed, Purpose.CHOICE, position)

        def pick(options: Sequence[int]) -> int:
            return options[random.randint(len(options))]

        chances = recipe.accompaniment, self._config.caption_dropout
        is_backed, is_dropped = random.random_sample(2) < chances
        backing = pick((is_backed and song.backings(number)) or [NONE])
        both = [phrase] if backing == NONE else [phrase, song.backing(backing)]
        shifts = score.shifts(both, recipe.transpose, *recipe.vocab.pitch_range(NOTE))
        louder = range(-recipe.vary_velocity, recipe.vary_velocity + 1)
        captions = [NONE] if is_dropped else range(len(song.captions(phrase)))
        return Choice(number, backing, pick(shifts), pick(louder), pick(captions))

    def _plain(self, numbers: Iterable[int]) -> Iterator[Tokens]:
        for index, number in (self._phrases[at].tolist() for at in numbers):
            yield self._recipe.vocab.encode(self._song(index).phrase(number))[0]

    def _survey(self, indices: Sequence[int], track: Track) -> dict[str, Any]:
        """Returns each song's count of phrases, every caption, and what the tokens lose."""
        counts, lost = [], Losses()
        captions: dict[str, str] = {}
        for index in track(indices, "Reading songs"):
            song, name = self._song(index), self._record.examples[index].path
            counts.append(len(song.phrases))
            lost += song.losses()
            for phrase in map(song.phrase, range(len(song.phrases))):
                captions |= dict.fromkeys(song.all_captions(phrase), name)
        written = {text: name for text, name in captions.items() if not isinstance(text, Generated)}
        return {"phrases": counts, "captions": list(captions), "written": written, "lost": lost}

    def _bigram_losses(self, track: Track) -> dict[str, list[float]]:
        bigram = Bigram(self._recipe.vocab, self._plain(track(range(self._trained), "Counting")))
        return {
            curve: bigram.losses(list(self._plain([draw.example for draw in draws])))
            for curve, [draws] in self.evaluation_batches().items()
        }

    def _read(self, index: int) -> Song:
        return songs.song_of(self._bytes(index), self._record.examples[index], self._config)

    def _bytes(self, index: int) -> bytes:
        """Returns the run's copy of a song, which is made if it is missing or damaged."""
        example = self._record.examples[index]
        if self._folder:
            with suppress(DamagedError):
                return songs.read_stored_bytes(self._folder, example)
        find = self._finder(source(self._record.user_config.dataset, example))
        raw = songs.read_again(find(example.path), example)
        if self._folder:
            atomic.write(songs.stored_path(self._folder, example), raw)
        return raw
