"""Pictures side by side in one PNG, which is how a run on a folder keeps its inputs and samples."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tunebook.errors import DamagedError
from tunebook.media import movies
from tunebook.runs import samples
from tunebook.runs.reader import RunReader
from tunebook.runs.samples import Still
from tunebook.text import ordinary
from tunebook.training.task import Files, Pixels

MAX_STRIP = 178_000_000  # pixels in one file; Pillow opens no more
Labels = Sequence[tuple[int, str]]  # each sample's seed and prompt


@dataclass(frozen=True)
class Samples:
    """The pictures or clips that a model has drawn."""

    pixels: Pixels  # (n, height, width, 3), or (n, frames, height, width, 3)
    labels: Labels
    fps: float | None = None
    sources: Files = field(default_factory=dict)  # files that the pixels are pictures of

    @property
    def stills(self) -> Pixels:
        """The pictures, or the middle frames of the clips, as (n, height, width, 3)."""
        return self.pixels[:, self.pixels.shape[1] // 2] if self.fps else self.pixels

    def files(self) -> Files:
        clips = enumerate(self.pixels if self.fps else (), 1)
        encoded = {f"_{number}.mp4": movies.encode(clip, self.fps or 1) for number, clip in clips}
        return {**encoded, **self.sources, ".png": encode(self.stills, self.labels)}


def encode(pictures: Pixels, labels: Labels = ()) -> bytes:
    """Returns pictures of (n, height, width, 3) side by side in one PNG."""
    notes, file = PngImagePlugin.PngInfo(), io.BytesIO()
    notes.add_text("count", str(len(pictures)))
    if labels:
        # A viewer refuses a PNG with megabytes of text.
        notes.add_text("labels", json.dumps([(seed, text[:200]) for seed, text in labels]))
    Image.fromarray(np.hstack(list(pictures))).save(file, "PNG", pnginfo=notes)
    return file.getvalue()


def read(path: Path) -> Pixels:
    """Returns the pictures as (n, height, width, 3)."""
    try:
        raw = ordinary(path).read_bytes()
        Image.open(io.BytesIO(raw), formats=["PNG"]).verify()  # decoding skips the checksums
        image = Image.open(io.BytesIO(raw), formats=["PNG"])
        return np.stack(np.hsplit(np.asarray(image, np.uint8), int(image.info["count"])))
    except (OSError, SyntaxError, ValueError, KeyError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error


def labels(path: Path) -> list[tuple[int, str]]:
    """Returns each sample's seed and prompt. A run of format 1 stored none."""
    try:
        with Image.open(ordinary(path), formats=["PNG"]) as image:
            return [(seed, text) for seed, text in json.loads(image.info.get("labels", "[]"))]
    except (OSError, SyntaxError, ValueError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error


def sample_pixels(run: RunReader, step: int) -> Pixels:
    return read(samples.path_of(run.folder, step, ".png"))


def stills(run: RunReader, step: int) -> list[Still]:
    pixels, stored = sample_pixels(run, step), labels(samples.path_of(run.folder, step, ".png"))
    stored = stored or [(run.config.seed + row, "") for row in range(len(pixels))]
    return [Still(*label, picture) for label, picture in zip(stored, pixels, strict=True)]
