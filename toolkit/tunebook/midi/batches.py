"""Songs as batches: which phrases a step gets, how each is varied, and where it is packed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.config import Config
from tunebook.errors import DamagedError
from tunebook.media.examples import source
from tunebook.media.folders import finder
from tunebook.media.record import FolderRecord
from tunebook.media.texts import Texts
from tunebook.midi import packing, phrases, songs, stored
from tunebook.midi.bigram import Bigram
from tunebook.midi.examples import NONE, Choice, Recipe, Song
from tunebook.midi.facts import Generated
from tunebook.midi.vocab import NOTE, TEMPO, TYPE, Losses, Tokens
from tunebook.runs import atomic
from tunebook.runs.cache import Encoder, path, remembered
from tunebook.training.streams import Draw, Purpose, fixed_draws, stream, training_draws
from tunebook.training.task import Arrays, Track
from tunebook.training.workers import Workers

_EVALUATED = {"fixed_loss": 128, "held_out_loss": 256}  # phrases
_SONGS_IN_MEMORY = 128


class MidiDataset:
    """A run's phrases. It holds eight bytes for each, and a few songs. With no `folder`, it can
    only fill the cache."""

    def __init__(self, folder: Path | None, record: FolderRecord, encoder: Encoder) -> None:
        config: Config = record.config
        self._folder, self._record, self._config = folder, record, config
        self._recipe, self._finder = Recipe.of(config), cache(finder)
        self._song = lru_cache(_SONGS_IN_MEMORY)(self._read)
        self._phrases = np.zeros((0, 2), np.int32)  # song and number; the held-out ones come last
        self._trained = 0
        self.texts = Texts(encoder, ["", *(config.preview_prompts or ())])
        self.written: dict[str, str] = {}  # each of the user's captions, and a file that has it
        self.lost = Losses()

    def prepare(self, track: Track, workers: Workers) -> None:
        """Keeps a copy of every song in the run, and encodes its captions. What the songs hold is
        cached, so a resume parses only those that its steps use."""
        examples, config = self._record.examples, self._config
        in_use = sorted(self._record.active, key=lambda index: examples[index].held_out)
        for index in track(in_use, "Keeping songs"):
            self._bytes(index)
        own = [
            (e.path, e.digest, e.held_out, e.captions(config))
            for e in map(examples.__getitem__, in_use)
        ]
        key = own, asdict(self._recipe), config.evaluation_draws
        found = remembered(path("phrases", *key), partial(self._survey, in_use, track))
        counts = dict(zip(in_use, found["phrases"], strict=True))
        numbers = np.concatenate([np.arange(count) for count in counts.values()])
        self._phrases = np.stack([np.repeat(in_use, found["phrases"]), numbers], 1, dtype=np.int32)
        self._trained = sum(n for index, n in counts.items() if not examples[index].held_out)
        self.written, self.lost = found["written"], Losses(found["lost"])
        self.texts.include(found["captions"])
        self.texts.prepare(track, workers)
        if self._folder and workers.is_first:
            losses = remembered(path("bigrams", *key), partial(self._bigram_losses, track))
            stored.write_baseline(self._folder, losses)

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
        texts = list(map(cache(lambda text: self.texts[text]["text"]), captions))
        lengths, size = [len(tokens) for tokens in sequences], self._config.slice_size
        places: list[tuple[int, int]] = []
        for start in range(0, len(draws), size):  # what is in memory at once is packed together
            first = max((row for row, _ in places), default=-1) + 1
            places += [(first + row, at) for row, at in packing.arrange(lengths[start:][:size])]
        # Every token counts the same, whichever phrase it is in.
        counts = np.array([(tokens[:, TYPE] >= TEMPO).sum() for tokens in sequences])
        batch = {
            "tokens": packing.padded(sequences),
            "length": np.array(lengths),
            "text": packing.padded(texts),
            "text_length": np.array([len(text) for text in texts]),
            **dict(zip(("row", "offset"), np.array(places).T, strict=True)),
            "weight": (counts / counts.mean()).astype(np.float32),
            "example": indices,
            **dict(zip(Choice._fields, np.array(choices).T, strict=True)),
        }
        return batch if rows is None else {key: each[list(rows)] for key, each in batch.items()}

    def name(self, draw: Draw) -> str:
        return self._record.examples[int(self._phrases[draw.example, 0])].path

    def _example(self, draw: Draw) -> tuple[Choice, Tokens, str]:
        index, number = self._phrases[draw.example].tolist()
        song = self._song(index)
        is_fixed = draw.purpose == Purpose.FIXED_NOISE
        choice = Choice(number) if is_fixed else self._choose(song, number, draw.position)
        return choice, *song.example(choice)

    def _choose(self, song: Song, number: int, position: int) -> Choice:
        recipe, own = self._recipe, song.phrase(number)
        random = stream(self._config.seed, Purpose.CHOICE, position)

        def pick(options: Sequence[int]) -> int:
            return options[random.randint(len(options))]

        chances = recipe.accompaniment, self._config.caption_dropout
        is_backed, is_dropped = random.random_sample(2) < chances
        backing = pick((is_backed and song.backings(number)) or [NONE])
        both = [own] if backing == NONE else [own, song.backing(backing)]
        shifts = phrases.shifts(both, recipe.transpose, *recipe.vocab.pitch_range(NOTE))
        louder = range(-recipe.vary_velocity, recipe.vary_velocity + 1)
        captions = [NONE] if is_dropped else range(len(song.captions(own)))
        return Choice(number, backing, pick(shifts), pick(louder), pick(captions))

    def _plain(self, numbers: Iterable[int]) -> Iterator[Tokens]:
        for index, number in (self._phrases[each].tolist() for each in numbers):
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
        return stored.song_of(self._bytes(index), self._record.examples[index], self._config)

    def _bytes(self, index: int) -> bytes:
        """Returns the run's copy of a song, which is made if it is missing or damaged."""
        example = self._record.examples[index]
        if self._folder:
            with suppress(DamagedError):
                return stored.read_bytes(self._folder, example)
        find = self._finder(source(self._record.asked, example))
        raw = songs.read_again(find(example.path), example)
        if self._folder:
            atomic.write(stored.path_of(self._folder, example), raw)
        return raw
