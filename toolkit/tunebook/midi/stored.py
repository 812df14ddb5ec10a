"""The songs in a run folder, and a past step's packed batch, made again from them."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.config import Config
from tunebook.errors import DamagedError
from tunebook.media.data_file import DataFile
from tunebook.media.record import record_of
from tunebook.midi import files
from tunebook.midi.examples import Choice, Recipe, Song
from tunebook.midi.score import Score
from tunebook.midi.vocab import COLUMNS, Tokens
from tunebook.runs import atomic
from tunebook.runs.metrics import Line
from tunebook.runs.reader import RunReader
from tunebook.runs.record import INPUTS
from tunebook.text import ordinary, read_file
from tunebook.training.streams import Floats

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


def path_of(folder: Path, example: DataFile) -> Path:
    return folder / INPUTS / f"{example.digest[:32]}.mid"


def read_bytes(folder: Path, example: DataFile) -> bytes:
    """Returns the run's copy of the user's file."""
    path = path_of(folder, example)
    try:
        raw = ordinary(path).read_bytes()
    except OSError as error:
        raise DamagedError(f"{path}: missing or damaged ({error.strerror})") from error
    if hashlib.sha256(raw).hexdigest() != example.digest:
        raise DamagedError(f"{path}: is damaged; it should be a copy of {example.path}")
    return raw


def song_of(raw: bytes, example: DataFile, config: Config) -> Song:
    return Song(files.parse(raw), Recipe.of(config), example.captions(config))


def rebuild(run: RunReader, line: Line) -> PackedBatch:
    folder, record = run.folder, record_of(run)

    @cache
    def song(index: int) -> Song:
        example = record.examples[index]
        return song_of(read_bytes(folder, example), example, record.config)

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


def baseline(folder: Path) -> dict[str, list[float]]:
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
