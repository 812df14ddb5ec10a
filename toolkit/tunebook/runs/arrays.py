"""Arrays in a safetensors file that shows when it is damaged."""

import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from tunebook.adapters.tensors import read_arrays
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import atomic
from tunebook.text import downloaded
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

_CHECKSUM = "checksum"


def write(path: Path, arrays: Arrays) -> None:
    """Stores arrays as float32, or as bfloat16 where that loses nothing."""
    stored = {}
    for name, array in arrays.items():
        bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
        # What a bfloat16 encoder gave is whole in its upper halves.
        stored[name] = (
            bits.view(np.float32) if (bits << 16).any() else (bits >> 16).astype(np.uint16)
        )
    write_exactly(path, stored)


def write_exactly(path: Path, arrays: Arrays, sync: bool = True) -> None:
    """Stores each array in its own dtype. Avoid uint16, which `read` takes for bfloat16."""
    stored = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    atomic.write(path, safetensors.numpy.save({**stored, _CHECKSUM: _checksum(stored)}), sync)


def read(path: Path) -> Arrays:
    """Returns a file's arrays, or raises DamagedError."""
    downloaded(path)  # a failure of that is no damage
    try:
        stored = read_arrays(path)
        if not np.array_equal(stored.pop(_CHECKSUM), _checksum(stored)):
            raise ValueError("its checksum is wrong")
    except (OSError, ValueError, KeyError, TunebookError) as error:
        cause = str(error).removeprefix(f"{path}: ")
        raise DamagedError(f"{path}: missing or damaged ({cause})") from error
    return {
        name: _widen(array) if array.dtype == np.uint16 else array for name, array in stored.items()
    }


def _checksum(arrays: Arrays) -> NDArray[np.uint32]:
    value = 0
    for name, array in sorted(arrays.items()):
        value = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), value)
        value = zlib.crc32(array.data, value)
    return np.array([value], np.uint32)


def _widen(halves: NDArray[np.uint16]) -> Floats:
    """Returns the float32 values of bfloat16 bits."""
    return np.left_shift(halves, 16, dtype=np.uint32).view(np.float32)
