"""The user's MIDI files: reading one, and which of them are held out."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from tunebook.core.errors import TunebookError
from tunebook.data.folders import read_hashed
from tunebook.music import files
from tunebook.music.score import Score
from tunebook.store.record import Example

FEWEST_TO_SPLIT = 5


def read_bytes(path: Path) -> tuple[bytes, str]:
    """With their SHA-256. Raises ValueError with the cause."""
    return read_hashed(path, files.MAX_BYTES)


def read_again(path: Path, example: Example) -> bytes:
    try:
        raw, digest = read_bytes(path)
        if digest != example.digest:
            raise ValueError("has changed since it was first read; put it back")
    except ValueError as error:
        raise TunebookError(f"{path}: {error}") from error
    return raw


def tune(score: Score) -> str:
    """The same for two files with the same notes, however each was saved."""
    keys = np.rint(score.notes["start"] * 12).astype("<i8") << 7 | score.notes["pitch"]
    return hashlib.sha256(np.unique(keys).tobytes()).hexdigest()


def held_out(tunes: Sequence[str], share: float) -> set[str]:
    """That share of the songs, and at least one, where there are enough to spare any. It goes by
    their notes, so copies fall on one side, and names and seeds change nothing."""
    ordered = sorted(set(tunes))
    if not share or len(ordered) < FEWEST_TO_SPLIT:
        return set()
    return set(ordered[: min(max(round(share * len(ordered)), 1), len(ordered) - 1)])
