"""The songs in a run folder, and a past step's packed batch, made again from them."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.core.config import Config
from tunebook.core.streams import Floats
from tunebook.music import files
from tunebook.music.lessons import Choice, Recipe, Song
from tunebook.music.score import Score
from tunebook.music.vocab import COLUMNS, Tokens
from tunebook.store import atomic, pictures
from tunebook.store.metrics import Line
from tunebook.store.record import DamagedError, Example, Record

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


def path_of(folder: Path, example: Example) -> Path:
    return folder / pictures.INPUTS / f"{example.digest[:32]}.mid"


def read_bytes(folder: Path, example: Example) -> bytes:
    """The run's copy of the user's file."""
    path = path_of(folder, example)
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise DamagedError(f"{path}: missing or damaged ({error.strerror})") from error
    if hashlib.sha256(raw).hexdigest() != example.digest:
        raise DamagedError(f"{path}: is damaged; it should be a copy of {example.path}")
    return raw


def song_of(raw: bytes, example: Example, config: Config) -> Song:
    return Song(files.parse(raw), Recipe.of(config), example.captions(config))


def rebuild(folder: Path, record: Record, line: Line) -> PackedBatch:
    @cache
    def song(index: int) -> Song:
        example = record.examples[index]
        return song_of(read_bytes(folder, example), example, record.config)

    choices = list(map(Choice, *(line[key] for key in Choice._fields)))
    chosen = list(zip(map(song, line["example"]), choices, strict=True))
    sequences, texts = zip(*(own.lesson(choice) for own, choice in chosen), strict=True)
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
    atomic.write(folder / pictures.INPUTS / _BASELINE, json.dumps(losses).encode())


def baseline(folder: Path) -> dict[str, list[float]]:
    """A bigram's loss by column, for each curve. Empty until the songs have been read."""
    try:
        return dict(json.loads((folder / pictures.INPUTS / _BASELINE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def read_sample(path: Path) -> Score:
    try:
        return files.parse(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error
