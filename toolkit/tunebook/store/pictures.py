"""The pictures in a run folder: each input as the model gets it, and samples by step."""

import io
from pathlib import Path

import numpy as np
from PIL import Image, PngImagePlugin

from tunebook.core.noise import Pixels
from tunebook.store import atomic
from tunebook.store.record import DamagedError

INPUTS = "inputs"
SAMPLES = "samples"


def input_path(folder: Path, digest: str, resolution: int) -> Path:
    return folder / INPUTS / f"{digest[:32]}_{resolution}.png"


def samples_path(folder: Path, step: int) -> Path:
    return folder / SAMPLES / f"{step:07d}.png"


def sample_steps(folder: Path) -> list[int]:
    return sorted(int(path.stem) for path in (folder / SAMPLES).glob("[0-9]" * 7 + ".png"))


def write(path: Path, pictures: Pixels) -> None:
    """Save (n, height, width, 3) side by side, as one PNG that any viewer opens."""
    notes = PngImagePlugin.PngInfo()
    notes.add_text("count", str(len(pictures)))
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
