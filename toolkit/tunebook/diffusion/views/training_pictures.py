"""A run's training pictures as the model got them, and which of them a sample is most like."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from tunebook.data import samples, similarity
from tunebook.data.data_file import DataFile
from tunebook.data.record import trained_on
from tunebook.diffusion import inputs
from tunebook.diffusion.record import record_of
from tunebook.errors import DamagedError, counted
from tunebook.runs.reader import RunReader
from tunebook.training.streams import Floats
from tunebook.training.task import Pixels
from tunebook.views.gallery import Card, Gallery, Media, Row
from tunebook.views.markup import text

MOST_PICTURES = 1000  # that are decoded to answer one question
_THUMBNAIL = 128
_MOST_IN_A_REPORT = 60


@dataclass(frozen=True, eq=False)
class Features:
    path: str
    thumbnail: Pixels
    outline: Floats
    palette: Floats


def crop_files(run: RunReader, examples: Sequence[DataFile]) -> list[list[Path]]:
    """Returns each example's inputs, the most central first."""
    made = inputs.crop_views(run.folder)
    return [
        [
            inputs.input_path(run.folder, inputs.input_name(example.digest, *crop))
            for crop in made.get(example.digest[:32], [])
        ]
        for example in examples
    ]


def measure(path: str, files: Sequence[Path]) -> Features | None:
    """Measures the first of these inputs that is whole."""
    for file in files:
        with suppress(DamagedError):
            return Features(path, *_measure_file(file))
    return None


# An input is named by its content, so what was measured once stays true.
@lru_cache(maxsize=2 * MOST_PICTURES)
def _measure_file(file: Path) -> tuple[Pixels, Floats, Floats]:
    picture = Image.fromarray(samples.read_strip(file)[0])
    picture.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return np.asarray(picture), similarity.outline(picture), similarity.palette(picture)


def measure_crops(run: RunReader, examples: Sequence[DataFile]) -> tuple[list[Features], bool]:
    """Returns crops of the subject's training pictures among these, and whether that is all of
    them. A mirrored crop needs no place of its own."""
    examples = [example for example in examples if not example.held_out and not example.is_class]
    crops = [
        (turn, example.path, file)
        for example, files in zip(examples, crop_files(run, examples), strict=True)
        for turn, file in enumerate(file for file in files if "_mirrored" not in file.name)
    ]
    crops.sort(key=lambda crop: crop[0])
    found = [seen for _, path, file in crops[:MOST_PICTURES] if (seen := measure(path, [file]))]
    return found, len(found) == len(crops)


def nearest(sample: Pixels, candidates: Sequence[Features]) -> tuple[Features, float]:
    """Returns the training picture that is most like a sample, and their likeness."""
    picture, outlines = (
        Image.fromarray(sample),
        np.stack([candidate.outline for candidate in candidates]),
    )
    scores = similarity.compare(similarity.outline(picture)[None], outlines)[0]
    # Short of a copy, edges alone pick pictures that no one would call the nearest.
    colours = np.stack([candidate.palette for candidate in candidates]) @ similarity.palette(
        picture
    )
    at = int((scores if scores.max() >= similarity.SAME else scores + colours).argmax())
    return candidates[at], float(scores[at])


def report_section(run: RunReader) -> Iterator[str]:
    """Yields the run's own crop of each file that it trains on, with its captions. The data folder
    is not read, since it may now hold anything."""
    record = record_of(run)
    examples = trained_on(record)
    # A clip that is too short for every bucket has no crop.
    cropped = [
        (e, crop_paths)
        for e, crop_paths in zip(examples, crop_files(run, examples), strict=True)
        if crop_paths
    ]
    if not cropped and run.log.last_step():
        raise DamagedError(f"{run.folder}: its copies of the pictures are missing")
    shown, cards = cropped[:_MOST_IN_A_REPORT], []
    crops = [samples.read_strip(files[0])[0] for _, files in shown]
    outlines = [similarity.outline(Image.fromarray(crop)) for crop in crops]
    twins, made = similarity.twins(np.array(outlines)), inputs.crop_views(run.folder)
    for at, (example, _) in enumerate(shown):
        names = filter(None, inputs.stored_controls(example, made))
        pictures = [samples.read_strip(inputs.input_path(run.folder, name))[0] for name in names]
        pictures.append(crops[at])
        height, width = crops[at].shape[:2]
        facts = [f"{width} × {height}"]
        if example.size:
            facts.append(f"from {example.width} × {example.height}")
        if example.is_class:
            facts.append("class picture")
        if example.repeats > 1:
            facts.append(f"{example.repeats} repeats")
        if at in twins and not example.frames:  # clips of one scene look alike in any one frame
            facts.append(f"looks like {shown[twins[at][0]][0].path}")
        captions = (f"“{caption}”" for caption in example.captions(record.config) if caption)
        media = [Media(picture, 256) for picture in pictures]
        cards.append(Card(media, example.path, ", ".join(facts), "\n".join(captions)))
    title = f"{counted(len(cropped), 'file')}, as the model got them"
    card_width = 160 + 80 * max((len(example.references) for example, _ in shown), default=0)
    yield Gallery(title, [Row(cards)], card_width=card_width, can_enlarge=False).html()
    if len(cropped) > len(shown):
        yield text(f"These are the first {len(shown)}.")
