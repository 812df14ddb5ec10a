"""The user's MIDI files: reading one, holding some out, and the copies that a run keeps."""

import functools
import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.data.check import SONG_FILES
from tunebook.data.config import FolderConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import Problem, read_hashed
from tunebook.data.record import FolderRecord
from tunebook.errors import DamagedError, TunebookError, counted
from tunebook.midi import files
from tunebook.midi.config import MidiConfig
from tunebook.midi.examples import DEFAULTS, Choice, Recipe, Song
from tunebook.midi.score import Score
from tunebook.midi.vocab import COLUMNS, Tokens
from tunebook.runs import atomic, cache
from tunebook.runs.metrics import Line
from tunebook.runs.reader import RunReader
from tunebook.runs.record import INPUTS
from tunebook.text import ordinary, read_file
from tunebook.training.streams import Floats

FEWEST_TO_SPLIT = 5


def read_bytes(path: Path) -> tuple[bytes, str]:
    """Returns the bytes and their SHA-256. Raises ValueError with the cause."""
    return read_hashed(path, files.MAX_BYTES)


def read_again(path: Path, example: DataFile) -> bytes:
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
    ordered, share = sorted({each.content for each in songs}), config.held_out_share
    if share is None:
        share = DEFAULTS["held_out_share"]
    if not share or len(ordered) < FEWEST_TO_SPLIT:
        return songs
    spared = set(ordered[: min(max(round(share * len(ordered)), 1), len(ordered) - 1)])
    return [replace(each, held_out=each.content in spared) for each in songs]


def _measure(raw: bytes) -> dict[str, Any]:
    score = files.parse(raw)
    if not len(score.notes):
        return {"notes": 0}
    facts = {"notes": len(score.notes), "unended": int(score.unread.get(files.UNENDED, 0))}
    return facts | {"seconds": score.seconds, "content": _digest_of_notes(score)}


def _read(item: DataFile) -> Iterator[DataFile | Problem]:
    raw, digest = read_bytes(item.file)
    facts = cache.remembered(cache.path("songs", digest), partial(_measure, raw))
    if not facts["notes"]:
        yield Problem(item.path, "has no notes, so it is left out", False)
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
    folder, record = run.folder, record_of(run)

    @functools.cache
    def song(index: int) -> Song:
        example = record.examples[index]
        return song_of(read_stored_bytes(folder, example), example, record.config)

    choices = list(map(Choice, *(line[key] for key in Choice._fields)))
    chosen = list(zip(map(song, line["example"]), choices, strict=True))
    sequences, texts = zip(*(own.example(choice) for own, choice in chosen), strict=True)
    places = list(zip(line["row"], line["offset"], sequences, strict=True))
    shape = max(line["row"]) + 1, max(offset + len(own) for _, offset, own in places)
    tokens, segments = np.zeros((*shape, len(COLUMNS)), np.int64), np.full(shape, -1)
    for number, (row, offset, own) in enumerate(places):
        span = slice(offset, offset + len(own))
        tokens[row, span], segments[row, span] = own, number
    return PackedBatch(
        step=line["step"],
        paths=[record.examples[index].path for index in line["example"]],
        captions=[text or None for text in texts],
        losses=np.array(line["example_loss"], np.float32),
        tokens=tokens,
        segments=segments,
        choices=choices,
        starts=[float(own.phrases[choice.phrase]["start"]) for own, choice in chosen],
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
