"""The pictures in a run folder: each input as the model gets it, and samples by step."""

import io
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tunebook.core.noise import Pixels
from tunebook.core.protocols import Samples
from tunebook.core.settings import Size
from tunebook.core.window import Window
from tunebook.store import atomic, movies
from tunebook.store.record import DamagedError, Record

INPUTS = "inputs"
SAMPLES = "samples"
MAX_STRIP = 178_000_000  # pixels in one file; Pillow opens no more
_WINDOW = re.compile(r"_(\d+)f_([\d.]+)fps_from(\d+)$")
_INPUT = re.compile(
    rf"([0-9a-f]{{32}})_(\d+)(?:x(\d+))?(?:_at(\d+))?(_mirrored)?({_WINDOW.pattern})?"
)
Crop = tuple[Size, float, bool, Window | None]


def input_name(
    digest: str, size: Size, place: float = 0.5, flip: bool = False, window: Window | None = None
) -> str:
    """Names a file's content, scaled to `size` and cropped at `place` along its spare side."""
    shape = str(size[0]) if size[0] == size[1] else f"{size[0]}x{size[1]}"
    crop = "" if place == 0.5 else f"_at{place * 100:.0f}"
    when = f"_{window.frames}f_{window.fps}fps_from{window.first}" if window else ""
    return f"{digest[:32]}_{shape}{crop}{'_mirrored' if flip else ''}{when}"


def window_of(name: str) -> Window | None:
    found = _WINDOW.search(name)
    return Window(int(found[3]), int(found[1]), float(found[2])) if found else None


def crops(folder: Path) -> dict[str, list[Crop]]:
    """What each input in a run was made with, the most central and the earliest first, by the
    first 32 characters of its digest."""
    found = defaultdict(list)
    for path in sorted((folder / INPUTS).glob("*.png")):
        if name := _INPUT.fullmatch(path.stem):
            size = int(name[2]), int(name[3] or name[2])
            place = int(name[4] or 50) / 100
            found[name[1]].append((size, place, bool(name[5]), window_of(path.stem)))
    return {
        digest: sorted(
            own, key=lambda crop: (crop[2], abs(crop[1] - 0.5), (crop[3] and crop[3].first) or 0)
        )
        for digest, own in found.items()
    }


def input_path(folder: Path, name: str) -> Path:
    """A picture, or a clip's middle frame."""
    return folder / INPUTS / f"{name}.png"


def movie_path(folder: Path, name: str) -> Path:
    return folder / INPUTS / f"{name}.mp4"


def latent_path(folder: Path, name: str, record: Record) -> Path:
    # A run that failed before its first step may be taken over by another model.
    return folder / INPUTS / f"{name}.{(record.model_fingerprint or '')[:8]}.safetensors"


def samples_path(folder: Path, step: int) -> Path:
    return folder / SAMPLES / f"{step:07d}.png"


def sample_files(folder: Path, step: int, suffix: str) -> list[Path]:
    """Where the samples are clips or phrases, the PNG has their middle frames or piano rolls, and
    each has a file too."""
    return list(takewhile(Path.exists, _file_paths(folder, step, suffix)))


def _file_paths(folder: Path, step: int, suffix: str) -> Iterator[Path]:
    return (folder / SAMPLES / f"{step:07d}_{number}{suffix}" for number in count(1))


def write_samples(folder: Path, step: int, samples: Samples) -> None:
    """The PNG comes last, since it is what says that a step has samples."""
    remove_samples(folder, step)
    if samples.fps:
        for clip, path in zip(samples.pixels, _file_paths(folder, step, ".mp4"), strict=False):
            atomic.write(path, movies.encode(clip, samples.fps))
    for raw, path in zip(samples.midi, _file_paths(folder, step, ".mid"), strict=False):
        atomic.write(path, raw)
    write(samples_path(folder, step), samples.stills, samples.labels)


def remove_samples(folder: Path, step: int) -> None:
    files = [*sample_files(folder, step, ".mp4"), *sample_files(folder, step, ".mid")]
    for path in (samples_path(folder, step), *reversed(files)):
        with atomic.writing(path):
            path.unlink(missing_ok=True)


def sample_steps(folder: Path) -> list[int]:
    # A dashboard asks at every refresh, and a glob of 20,000 files takes five times as long.
    try:
        names = "/".join(["", *os.listdir(folder / SAMPLES), ""])
    except OSError:
        return []
    return sorted(map(int, re.findall(r"/([0-9]{7})\.png(?=/)", names)))


def write(path: Path, pictures: Pixels, labels: Sequence[tuple[int, str]] = ()) -> None:
    """Save (n, height, width, 3) side by side, as one PNG that any viewer opens."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("count", str(len(pictures)))
    if labels:
        # A viewer refuses a PNG with megabytes of text.
        notes.add_text("labels", json.dumps([(seed, text[:200]) for seed, text in labels]))
    with atomic.replacing(path) as file:
        Image.fromarray(np.hstack(list(pictures))).save(file, "PNG", pnginfo=notes)


def read(path: Path) -> Pixels:
    """(n, height, width, 3)."""
    try:
        raw = path.read_bytes()
        Image.open(io.BytesIO(raw), formats=["PNG"]).verify()  # decoding skips the checksums
        image = Image.open(io.BytesIO(raw), formats=["PNG"])
        return np.stack(np.hsplit(np.asarray(image, np.uint8), int(image.info["count"])))
    except (OSError, SyntaxError, ValueError, KeyError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error


def labels(path: Path) -> list[tuple[int, str]]:
    """Each sample's seed and prompt. Format 1 has none."""
    try:
        with Image.open(path, formats=["PNG"]) as image:
            return [(seed, text) for seed, text in json.loads(image.info.get("labels", "[]"))]
    except (OSError, SyntaxError, ValueError) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error
