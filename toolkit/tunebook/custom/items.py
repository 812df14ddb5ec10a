"""The text, pictures and sound that `sample` and `show` give, as files that need no framework."""

import io
import json
import numbers
import wave
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunebook.backends.frameworks import as_array
from tunebook.errors import DamagedError, TunebookError
from tunebook.text import ordinary
from tunebook.training.streams import Floats
from tunebook.training.task import Files, Pixels

MAX_TEXT = 100_000  # characters that are kept of one text
MAX_SECONDS = 60
_LOWEST_RATE = 1000  # samples a second; a smaller number beside an array is taken for a label


class Sound(NamedTuple):
    waveform: Floats  # (samples, channels) in [-1, 1]
    rate: int


Item = str | Pixels | Sound


def labelled(value: Any, side: int, label: str = "") -> list[tuple[str, Item]]:
    """Returns the items in what a user's function gave, with the keys of any dict as their labels.
    Pictures are scaled down to `side`."""
    if isinstance(value, Mapping):
        named = ((f"{label} {key}".strip(), each) for key, each in value.items())
        return [pair for name, each in named for pair in labelled(each, side, name)]
    if sound := _sound(value):
        return [(label, sound)]
    if isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 4:
        return [pair for each in value for pair in labelled(each, side, label)]
    if isinstance(value, str | numbers.Number):
        return [(label, str(value)[:MAX_TEXT])]
    if hasattr(value, "savefig"):  # a matplotlib figure
        value.savefig(file := io.BytesIO(), format="png")
        value = Image.open(file)
    if not isinstance(value, Image.Image):
        array = as_array(value)
        if array.ndim == 0 and array.dtype.kind in "biuf":
            return [(label, str(array))]
        value = Image.fromarray(_pixels(array, value))
    picture = value.convert("RGB")
    picture.thumbnail((side, side))
    return [(label, np.asarray(picture))]


def _sound(value: Any) -> Sound | None:
    if not isinstance(value, tuple | list) or len(value) != 2:
        return None
    rate, samples = value if isinstance(value[0], numbers.Integral) else value[::-1]
    if not isinstance(rate, numbers.Integral) or int(rate) < _LOWEST_RATE:
        return None
    if not hasattr(samples, "ndim") or not (
        samples.ndim == 1 or 0 < min(samples.shape or [0]) <= 2
    ):
        return None
    array = as_array(samples)
    if array.dtype.kind == "i":
        array = array / (1 << 15 if np.abs(array).max(initial=0) <= 1 << 15 else 1 << 31)
    channels = np.atleast_2d(array.squeeze())
    channels = channels.T if len(channels) <= 2 else channels
    return Sound(np.nan_to_num(channels[: MAX_SECONDS * int(rate)]).astype(np.float32), int(rate))


def _pixels(array: NDArray[Any], given: object) -> Pixels:
    """Channels may come first or last. Floats are in [0, 1] or [-1, 1], or else are stretched."""
    if array.ndim == 3 and array.shape[-1] not in (1, 3, 4):
        array = np.moveaxis(array, 0, -1)
    is_picture = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4))
    if not is_picture or array.dtype.kind not in "biuf" or not array.size:
        shape = f" of shape {tuple(array.shape)}" if array.ndim else ""
        raise TunebookError(
            f"it gave a {type(given).__name__}{shape}. Give text, a picture, a sound as "
            "(waveform, sample_rate), or a list or a dict of those"
        )
    array = array[..., 0] if array.ndim == 3 and array.shape[-1] == 1 else array
    if array.dtype == np.uint8:
        return array
    values = np.nan_to_num(array.astype(np.float32), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    low, high = (
        (0, 1) if low >= 0 and high <= 1 else (-1, 1) if max(-low, high) <= 1 else (low, high)
    )
    return np.asarray(((values - low) / (high - low or 1) * 255).round(), np.uint8)


def encode(item: Item) -> tuple[str, bytes]:
    """Returns the suffix and the content of an item's file."""
    if isinstance(item, str):
        return ".txt", item.encode(errors="backslashreplace")
    file = io.BytesIO()
    if not isinstance(item, Sound):
        Image.fromarray(item).save(file, "PNG", compress_level=1)
        return ".png", file.getvalue()
    with wave.open(file, "wb") as out:
        out.setparams((item.waveform.shape[1], 2, item.rate, 0, "NONE", ""))
        out.writeframes((item.waveform.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
    return ".wav", file.getvalue()


def read(path: Path) -> Item:
    try:
        if ordinary(path).suffix == ".txt":
            return path.read_bytes().decode()
        if path.suffix == ".png":
            with Image.open(path, formats=["PNG"]) as picture:
                return np.asarray(picture.convert("RGB"))
        with wave.open(str(path)) as file:
            samples = np.frombuffer(file.readframes(file.getnframes()), "<i2")
            waveform = samples.reshape(-1, file.getnchannels()) / np.float32(32767)
            return Sound(waveform, file.getframerate())
    except (OSError, ValueError, SyntaxError, EOFError, wave.Error) as error:
        raise DamagedError(f"{path}: missing or damaged ({error})") from error


def still(item: Item) -> Pixels | str:
    """Returns what a figure can show: of a sound, a picture of its waveform."""
    if not isinstance(item, Sound):
        return item
    loudness = np.abs(item.waveform).max(axis=1, initial=0)
    peaks = np.array([each.max(initial=0) for each in np.array_split(loudness, 192)])
    is_inked = np.abs(np.linspace(-1, 1, 96))[:, None] <= peaks + 0.011
    return np.where(is_inked[..., None], (0, 114, 178), 243).astype(np.uint8)


def sample_files(value: Any) -> Files:
    """Returns a file for each item that `sample` gave, and last a list of them with their
    labels."""
    files, listing = {}, []
    for number, (label, item) in enumerate(labelled(value, side=1024), 1):
        suffix, content = encode(item)
        files[f"_{number}{suffix}"] = content
        listing.append({"label": label, "file": f"_{number}{suffix}"})
    return files | {".json": json.dumps(listing).encode()}
