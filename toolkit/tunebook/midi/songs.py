"""The user's MIDI files: reading one, and which of them are held out."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.config import Config
from tunebook.errors import TunebookError, counted
from tunebook.media.check import Medium
from tunebook.media.data_file import DataFile
from tunebook.media.folders import Problem, read_hashed
from tunebook.midi import files
from tunebook.midi.examples import Recipe
from tunebook.midi.score import Score
from tunebook.runs import cache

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


def _hold_out(config: Config, songs: list[DataFile]) -> list[DataFile]:
    """Holds out a share of the songs, and at least one, where there are enough to spare any. It
    goes by their notes, so copies fall on one side, and names and seeds change nothing."""
    ordered, share = sorted({each.content for each in songs}), Recipe.of(config).held_out_share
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


SONGS = Medium(
    noun="song",
    formats="MIDI files (.mid, .midi, .kar, .rmi or .smf)",
    needs='its MIDI files need a T5 model, such as "google-t5/t5-small"',
    suffixes=files.SUFFIXES,
    takes=lambda file: file.name.lower().endswith(files.SUFFIXES),
    read=_read,
    hold_out=_hold_out,
)
