"""The user's MIDI files: how they become training examples, which are held out, and the copies
that a run keeps. Training and the batch viewer both use this."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tunebook.data.config import FolderConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import Problem, read_hashed
from tunebook.data.record import FolderRecord
from tunebook.data.scan import SONG_FILES
from tunebook.errors import DamagedError, TunebookError, counted, suggest
from tunebook.midi import files
from tunebook.midi.config import MidiConfig
from tunebook.midi.score import Score, beside, cut_phrases, facts_of, take_phrase, varied
from tunebook.midi.vocab import COLUMNS, Losses, Tokens, Vocabulary
from tunebook.runs import atomic, cache
from tunebook.runs.metrics import Line
from tunebook.runs.reader import RunReader
from tunebook.runs.record import INPUTS
from tunebook.text import ordinary, read_file
from tunebook.training.streams import Floats

FRAME = 3  # the tokens that every sequence has: begin, tempo and end
TEMPERATURE = 0.8  # of sampling; at 1, a model this small wanders off the beat
NONE = -1  # in the place of an accompaniment's number, or a caption's
# A run records these at its start, but for held_out_share, which is needed sooner and must stay.
RECIPE_DEFAULTS: dict[str, Any] = {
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
        """Returns a config's recipe. A folder is also cut where there is no run to resolve the
        defaults, as by the dataset browser, so they are applied here too.
        """
        values = RECIPE_DEFAULTS | config.model_dump(
            include=set(RECIPE_DEFAULTS), exclude_none=True
        )
        valid = [field.name for field in fields(Vocabulary)]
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
    """A score cut into phrases, each of which can become a training example."""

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
        """Returns how often the tokens lose each sort of thing that the song has."""
        lost = self._recipe.vocab.encode(self.score)[1]
        lost["rests shortened"] = 0  # a rest between phrases is in neither
        if self._recipe.vocab.longest_gap < self._recipe.beats * self._recipe.vocab.ticks_per_beat:
            by_phrase = (
                self._recipe.vocab.encode(self.phrase(n))[1] for n in range(len(self.phrases))
            )
            lost["rests shortened"] = sum(counts["rests shortened"] for counts in by_phrase)
        return +lost

    def example(self, choice: Choice) -> tuple[Tokens, str]:
        """Returns the tokens and the caption for one use of a phrase."""
        phrase, backing, text = self.phrase(choice.phrase), None, ""
        if choice.caption != NONE:
            text = self.captions(phrase, choice.semitones)[choice.caption]
        if choice.backing != NONE:
            backing = varied(self.backing(choice.backing), choice.semitones, choice.louder)
        phrase = varied(phrase, choice.semitones, choice.louder)
        return self._recipe.vocab.encode(phrase, backing)[0], text


FEWEST_TO_SPLIT = 5


def read_bytes(path: Path) -> tuple[bytes, str]:
    """Returns the bytes and their SHA-256. Raises ValueError with the cause."""
    return read_hashed(path, files.MAX_BYTES)


def read_again(path: Path, example: DataFile) -> bytes:
    """Returns a song's bytes, or raises if they are not those that were first read."""
    try:
        raw, digest = read_bytes(path)
        if digest != example.digest:
            raise ValueError("has changed since it was first read; put it back")
    except ValueError as error:
        raise TunebookError(f"{path}: {error}") from error
    return raw


def _digest_of_notes(score: Score) -> str:
    """Returns a digest that is the same for files with the same notes, however each was saved."""
    keys = np.rint(score.notes["start"] * 12).astype("<i8") << 7 | score.notes["pitch"]
    return hashlib.sha256(np.unique(keys).tobytes()).hexdigest()


def _hold_out(config: FolderConfig, songs: list[DataFile]) -> list[DataFile]:
    """Holds out a share of the songs, and at least one, where there are enough to spare any. It
    goes by their notes, so copies fall on one side, and names and seeds change nothing."""
    ordered, share = sorted({song.content for song in songs}), config.held_out_share
    if share is None:
        share = RECIPE_DEFAULTS["held_out_share"]
    if not share or len(ordered) < FEWEST_TO_SPLIT:
        return songs
    spared = set(ordered[: min(max(round(share * len(ordered)), 1), len(ordered) - 1)])
    return [replace(song, held_out=song.content in spared) for song in songs]


def _measure(raw: bytes) -> dict[str, Any]:
    score = files.parse(raw)
    if not len(score.notes):
        return {"notes": 0}
    facts = {"notes": len(score.notes), "unended": int(score.unread.get(files.UNENDED, 0))}
    return facts | {"seconds": score.seconds, "content": _digest_of_notes(score)}


def _read(item: DataFile) -> Iterator[DataFile | Problem]:
    raw, digest = read_bytes(item.file)
    facts = cache.get_or_compute(cache.path("songs", digest), partial(_measure, raw))
    if not facts["notes"]:
        yield Problem(item.path, "has no notes, so it is left out", False, is_left_out=True)
        return
    if count := facts.pop("unended"):
        cure = "is ended by the next note of its pitch, or else by the song's end"
        yield Problem(item.path, f"has {counted(count, 'note')} with no end; each {cure}", False)
    yield replace(item, digest=digest, **facts)


SONGS = replace(SONG_FILES, read=_read, hold_out=_hold_out)


@dataclass(frozen=True)
class MidiRecord(FolderRecord[MidiConfig]):
    HAS_ADAPTER = False


def record_of(run: RunReader) -> MidiRecord:
    """Returns a run's record, or raises if it is not a text-to-MIDI run."""
    record = run.record
    return run.require(record if isinstance(record, MidiRecord) else None, "folder of songs")


_BASELINE = "bigram.json"


@dataclass(frozen=True, eq=False, repr=False)
class PackedBatch:
    """One step's phrases, exactly as the model saw them."""

    step: int
    paths: list[str]
    captions: list[str | None]
    losses: Floats
    tokens: Tokens  # (rows, positions, columns)
    segments: NDArray[Any]  # (rows, positions): whose each token is; -1 for padding
    choices: list[Choice]
    starts: list[float]  # the beat of its song at which each phrase begins

    def __repr__(self) -> str:
        rows, width = self.segments.shape
        return f"<Batch of step {self.step}: {len(self.paths)} phrases in {rows} × {width} tokens>"


def stored_path(folder: Path, example: DataFile) -> Path:
    return folder / INPUTS / f"{example.digest[:32]}.mid"


def read_stored_bytes(folder: Path, example: DataFile) -> bytes:
    """Returns the run's copy of the user's file."""
    path = stored_path(folder, example)
    try:
        raw = ordinary(path).read_bytes()
    except OSError as error:
        raise DamagedError(f"{path}: missing or damaged ({error.strerror})") from error
    if hashlib.sha256(raw).hexdigest() != example.digest:
        raise DamagedError(f"{path}: is damaged; it should be a copy of {example.path}")
    return raw


def song_of(raw: bytes, example: DataFile, config: MidiConfig) -> Song:
    return Song(files.parse(raw), Recipe.of(config), example.captions(config.dataset))


def read_batch(run: RunReader, line: Line) -> PackedBatch:
    """Rebuilds a step's batch from its line of the log and the run's copies of the songs."""
    folder, record = run.folder, record_of(run)

    @functools.cache
    def song(index: int) -> Song:
        example = record.examples[index]
        return song_of(read_stored_bytes(folder, example), example, record.config)

    choices = list(map(Choice, *(line[key] for key in Choice._fields)))
    chosen = list(zip(map(song, line["example"]), choices, strict=True))
    sequences, texts = zip(*(source.example(choice) for source, choice in chosen), strict=True)
    places = list(zip(line["row"], line["offset"], sequences, strict=True))
    shape = max(line["row"]) + 1, max(offset + len(sequence) for _, offset, sequence in places)
    tokens, segments = np.zeros((*shape, len(COLUMNS)), np.int64), np.full(shape, -1)
    for number, (row, offset, sequence) in enumerate(places):
        span = slice(offset, offset + len(sequence))
        tokens[row, span], segments[row, span] = sequence, number
    return PackedBatch(
        step=line["step"],
        paths=[record.examples[index].path for index in line["example"]],
        captions=[text or None for text in texts],
        losses=np.array(line["example_loss"], np.float32),
        tokens=tokens,
        segments=segments,
        choices=choices,
        starts=[float(source.phrases[choice.phrase]["start"]) for source, choice in chosen],
    )


def write_baseline(folder: Path, losses: dict[str, list[float]]) -> None:
    atomic.write(folder / INPUTS / _BASELINE, json.dumps(losses).encode())


def read_baseline(folder: Path) -> dict[str, list[float]]:
    """Returns a bigram's loss by column for each curve, or nothing until the songs are read."""
    try:
        return dict(json.loads(read_file(folder / INPUTS / _BASELINE, 1 << 20)))
    except (OSError, ValueError, TypeError):
        return {}


def read_sample(path: Path) -> Score:
    try:
        return files.parse(ordinary(path).read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error
