"""Songs as batches: which phrases a step gets, how each is varied, and where it is packed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from tunebook.core.protocols import Arrays, Encoder, Track
from tunebook.core.settings import Settings
from tunebook.core.streams import Draw, Purpose, fixed_draws, stream, training_draws
from tunebook.core.team import Team
from tunebook.data import songs
from tunebook.data.originals import Originals
from tunebook.data.texts import Texts
from tunebook.music import packing, phrases
from tunebook.music.bigram import Bigram
from tunebook.music.lessons import NONE, Choice, Recipe, Song
from tunebook.music.vocab import NOTE, TEMPO, TYPE, Losses, Tokens
from tunebook.store import atomic
from tunebook.store import songs as stored
from tunebook.store.record import DamagedError, Record

_PROBES = {"fixed_loss": 128, "held_out_loss": 256}  # phrases
_SONGS_IN_MEMORY = 128


class Songbook:
    """It holds eight bytes for each phrase, and a few songs. With no `folder`, it can only fill the
    cache."""

    def __init__(
        self, folder: Path | None, record: Record, settings: Settings, encoder: Encoder
    ) -> None:
        self._folder, self._record, self._settings = folder, record, settings
        self._recipe, self._originals = Recipe.of(record.config), Originals(record)
        self._song = lru_cache(_SONGS_IN_MEMORY)(self._read)
        self._phrases = np.zeros((0, 2), np.int32)  # song and number; the held-out ones come last
        self._trained = 0
        self.texts = Texts(encoder, ["", *(settings.preview_prompts or ())])
        self.captions: dict[str, str] = {}  # each, and a file that has it
        self.lost = Losses()

    def prepare(self, track: Track, team: Team) -> None:
        """Read every song, keep a copy of it in the run, and encode its captions."""
        examples, found = self._record.examples, []
        in_use = sorted(self._record.active, key=lambda index: examples[index].held_out)
        for index in track(in_use, "Reading songs"):
            song = self._song(index)
            self._take_stock(song, examples[index].path)
            found.append(np.array([(index, n) for n in range(len(song.phrases))], np.int32))
            self._trained += len(song.phrases) * (not examples[index].held_out)
        self._phrases = np.concatenate(found)
        self.texts.include(self.captions)
        self.texts.prepare(track, team)
        if self._folder and team.leads:
            bigram = Bigram(
                self._recipe.vocab, self._plain(track(range(self._trained), "Counting"))
            )
            losses = {
                curve: bigram.losses(list(self._plain([draw.example for draw in draws])))
                for curve, [draws] in self.probes().items()
            }
            stored.write_baseline(self._folder, losses)

    def plan(self, step: int) -> list[Draw]:
        settings = self._settings
        return training_draws(settings.seed, step, settings.batch_size, [range(self._trained)])

    def probes(self) -> Mapping[str, list[list[Draw]]]:
        groups = range(self._trained), range(self._trained, len(self._phrases))
        return {
            curve: [
                [
                    Draw(group[draw.example], 0, draw.purpose, draw.position)
                    for draw in fixed_draws(len(group), min(len(group), most))
                ]
            ]
            for (curve, most), group in zip(_PROBES.items(), groups, strict=True)
            if group
        }

    def load(self, draws: Sequence[Draw], rows: Sequence[int] | None = None) -> Arrays:
        """`tokens` (n, longest, columns) and `text` (n, longest, width), each with its length; the
        `row` and `offset` to pack each at; `weight`; and what the log keeps."""
        indices = self._phrases[[draw.example for draw in draws], 0]
        choices, sequences, captions = zip(*map(self._lesson, draws), strict=True)
        texts = list(map(cache(lambda text: self.texts[text]["text"]), captions))
        lengths, size = [len(tokens) for tokens in sequences], self._settings.slice_size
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

    def _lesson(self, draw: Draw) -> tuple[Choice, Tokens, str]:
        index, number = self._phrases[draw.example].tolist()
        song = self._song(index)
        is_fixed = draw.purpose == Purpose.FIXED_NOISE
        choice = Choice(number) if is_fixed else self._choose(song, number, draw.position)
        return choice, *song.lesson(choice)

    def _choose(self, song: Song, number: int, position: int) -> Choice:
        recipe, own = self._recipe, song.phrase(number)
        random = stream(self._settings.seed, Purpose.CHOICE, position)

        def pick(options: Sequence[int]) -> int:
            return options[random.randint(len(options))]

        is_backed, is_dropped = random.random_sample(2) < (
            recipe.accompaniment,
            self._settings.caption_dropout,
        )
        backing = pick((is_backed and song.backings(number)) or [NONE])
        both = [own] if backing == NONE else [own, song.backing(backing)]
        shifts = phrases.shifts(both, recipe.transpose, *recipe.vocab.pitch_range(NOTE))
        louder = range(-recipe.vary_velocity, recipe.vary_velocity + 1)
        captions = [NONE] if is_dropped else range(len(song.captions(own)))
        return Choice(number, backing, pick(shifts), pick(louder), pick(captions))

    def _plain(self, numbers: Iterable[int]) -> Iterator[Tokens]:
        for index, number in (self._phrases[each].tolist() for each in numbers):
            yield self._recipe.vocab.encode(self._song(index).phrase(number))[0]

    def _take_stock(self, song: Song, path: str) -> None:
        self.lost += song.losses()
        for phrase in map(song.phrase, range(len(song.phrases))):
            self.captions |= dict.fromkeys(song.all_captions(phrase), path)

    def _read(self, index: int) -> Song:
        example = self._record.examples[index]
        if self._folder:
            with suppress(DamagedError):
                raw = stored.read_bytes(self._folder, example)
                return stored.song_of(raw, example, self._record.config)
        raw = songs.read_again(self._originals.file(example), example)
        if self._folder:
            atomic.write(stored.path_of(self._folder, example), raw)
        return stored.song_of(raw, example, self._record.config)
