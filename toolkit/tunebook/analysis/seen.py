"""A run's training pictures as the model got them, and which of them a sample is most like."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from tunebook.analysis import likeness
from tunebook.core.noise import Pixels
from tunebook.core.streams import Floats
from tunebook.store import pictures
from tunebook.store.reader import RunReader
from tunebook.store.record import DamagedError, Example

MOST_PICTURES = 1000  # that are decoded to answer one question
_THUMBNAIL = 128


@dataclass(frozen=True, eq=False)
class Seen:
    path: str
    thumbnail: Pixels
    outline: Floats
    palette: Floats


def crop_files(run: RunReader, examples: Sequence[Example]) -> list[list[Path]]:
    """Each example's inputs, the most central first."""
    made = pictures.crops(run.folder)
    return [
        [
            pictures.input_path(run.folder, pictures.input_name(example.digest, *crop))
            for crop in made.get(example.digest[:32], [])
        ]
        for example in examples
    ]


def look(path: str, files: Sequence[Path]) -> Seen | None:
    """The first of these inputs that is whole."""
    for file in files:
        with suppress(DamagedError):
            return Seen(path, *_measure(file))
    return None


# An input is named by its content, so what was measured once stays true.
@lru_cache(maxsize=2 * MOST_PICTURES)
def _measure(file: Path) -> tuple[Pixels, Floats, Floats]:
    picture = Image.fromarray(pictures.read(file)[0])
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return np.asarray(picture), likeness.outline(picture), likeness.palette(picture)


def trained_on(run: RunReader) -> tuple[list[Seen], bool]:
    """Every crop of the training pictures, and whether that is all of them. A mirrored crop needs
    no place of its own."""
    examples = [each for each in run._record().examples if not each.held_out and not each.is_class]
    crops = [
        (turn, example.path, file)
        for example, files in zip(examples, crop_files(run, examples), strict=True)
        for turn, file in enumerate(file for file in files if "_mirrored" not in file.name)
    ]
    crops.sort(key=lambda crop: crop[0])
    found = [seen for _, path, file in crops[:MOST_PICTURES] if (seen := look(path, [file]))]
    return found, len(found) == len(crops)


def nearest(sample: Pixels, candidates: Sequence[Seen]) -> tuple[Seen, float]:
    """And their likeness."""
    picture, outlines = Image.fromarray(sample), np.stack([each.outline for each in candidates])
    scores = likeness.likeness(likeness.outline(picture)[None], outlines)[0]
    # Short of a copy, edges alone pick pictures that no one would call the nearest.
    colours = np.stack([each.palette for each in candidates]) @ likeness.palette(picture)
    at = int((scores if scores.max() >= likeness.SAME else scores + colours).argmax())
    return candidates[at], float(scores[at])
