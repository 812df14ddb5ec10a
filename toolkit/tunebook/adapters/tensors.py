"""Reading safetensors files, whose headers are checked within a bound on time and memory, and
writing one an array at a time.

The library's reader parses any header of up to 100 MB, which can take gigabytes. Most public
adapters are in BF16 or FP8, which `safetensors.numpy.load` refuses, so `Tensors` reads them itself.
Files that Tunebook wrote go to the library once their header has passed.
"""

import io
import json
import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple

import numpy as np
import safetensors.numpy

from tunebook.errors import TunebookError
from tunebook.text import downloaded
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4"}
_ML_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
# By NumPy's names, in the order of a file's tensors, which keeps each one aligned.
_WRITTEN = {
    **{"uint64": "U64", "int64": "I64", "float64": "F64", "complex64": "C64", "float32": "F32"},
    **{"uint32": "U32", "int32": "I32", "bfloat16": "BF16", "float16": "F16", "uint16": "U16"},
    **{"int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL"},
}
_BITS = re.compile(r"[A-Z]+(\d\d?)(_\w+)?")  # in every dtype's name but BOOL
_MAX_HEADER = 32 << 20  # bytes. kohya's tag counts and a thumbnail take a few million
_MAX_VALUES = 1_000_000  # in a header. A tensor has about nine, and each takes 100 bytes to hold
_MAX_NAME, _MAX_AXES, _MAX_ELEMENTS = 1000, 32, 1 << 40


class _Entry(NamedTuple):
    start: int
    end: int
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    """A file's tensors, read one at a time as float32. `opener` opens the file for each read, so
    nothing is left to close."""

    def __init__(self, opener: Callable[[], BinaryIO], name: str) -> None:
        self._open, self._name = opener, name
        try:
            with opener() as file:
                header = _read_header(file)
                self._start = file.tell()
                size = file.seek(0, io.SEEK_END) - self._start
            self.notes: dict[str, str] = header.pop("__metadata__", None) or {}
            if not all(isinstance(note, str) for note in self.notes.values()):
                raise ValueError("its metadata is not all text")
            "".join([*header, *self.notes, *self.notes.values()]).encode()  # no lone surrogate
            self._entries = {key: _entry(key, stored) for key, stored in header.items()}
            _check_layout(self._entries, size)
        except OSError as error:
            raise TunebookError(f"{name}: cannot be read ({error.strerror})") from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise TunebookError(f"{name}: is not a whole safetensors file ({error})") from error
        self.shapes = {key: entry.shape for key, entry in self._entries.items()}

    def __getitem__(self, key: str) -> Floats:
        if key not in self._entries:
            raise TunebookError(f"{self._name}: has no tensor called {key}")
        start, end, dtype, shape = self._entries[key]
        if dtype in _ML_TYPES:
            import ml_dtypes  # which takes most of a second

            numpy_dtype = np.dtype(getattr(ml_dtypes, _ML_TYPES[dtype]))
        elif dtype in _TYPES:
            numpy_dtype = np.dtype(_TYPES[dtype])
        else:
            raise TunebookError(f"{self._name}: {key} is {dtype}, which is not read")
        try:
            with self._open() as file:
                file.seek(self._start + start)
                stored = np.frombuffer(file.read(end - start), numpy_dtype).reshape(shape)
        except (OSError, ValueError) as error:
            raise TunebookError(f"{self._name}: {key} cannot be read ({error})") from error
        with np.errstate(over="ignore"):
            values = stored.astype(np.float32)
        if not np.isfinite(values).all():
            raise TunebookError(f"{self._name}: {key} is not finite")
        return values


def open_tensors(path: Path) -> Tensors:
    """Checks a file's header, and returns its tensors. Call it before a library opens the file."""
    if downloaded(path).exists() and not path.is_file():  # opening a pipe would wait for ever
        raise TunebookError(f"{path}: is not an ordinary file")
    return Tensors(lambda: path.open("rb"), str(path))


def load_arrays(raw: bytes, name: str) -> Arrays:
    """Returns every array of a file that Tunebook wrote, each in its own dtype."""
    Tensors(partial(io.BytesIO, raw), name)
    return _load_checked(raw, name)


def read_arrays(path: Path) -> Arrays:
    """Does as `load_arrays` for a file on disk, which is not read whole unless its header fits."""
    open_tensors(path)
    return _load_checked(path.read_bytes(), str(path))


def write_arrays(file: IO[bytes], arrays: Arrays, notes: Mapping[str, str] | None = None) -> None:
    """Writes what `safetensors.numpy.save` returns, which holds two more copies of every array."""
    for name in (name for name in arrays if arrays[name].dtype.name not in _WRITTEN):
        raise TunebookError(f"{name} is {arrays[name].dtype}, which a safetensors file cannot hold")
    order = list(_WRITTEN)
    names = sorted(arrays, key=lambda name: (order.index(arrays[name].dtype.name), name))
    header: dict[str, Any] = {"__metadata__": notes} if notes else {}
    end = 0
    for name in names:
        dtype, shape = arrays[name].dtype, arrays[name].shape
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _WRITTEN[dtype.name], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)


def _load_checked(raw: bytes, name: str) -> Arrays:
    try:
        return safetensors.numpy.load(raw)
    except (KeyError, TypeError, safetensors.SafetensorError) as error:  # such as an unknown dtype
        raise TunebookError(f"{name}: is not a whole safetensors file ({error})") from error


def _read_header(file: BinaryIO) -> dict[str, Any]:
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER:
        raise ValueError(f"it has no header within the limit of {_MAX_HEADER >> 20} MiB")
    raw = file.read(length)
    if len(raw) < length:
        raise ValueError("it ends within its header")
    if sum(map(raw.count, (b",", b"[", b"{"))) > _MAX_VALUES:
        raise ValueError(f"its header has more than the limit of {_MAX_VALUES:,} values")
    header = json.loads(raw.decode())
    if not isinstance(header, dict):
        raise ValueError("its header is not a table")
    return header


def _entry(key: str, stored: Any) -> _Entry:
    if len(key) > _MAX_NAME:
        raise ValueError(f"{key:.60}... is longer than the limit of {_MAX_NAME:,} characters")
    dtype, shape, (start, end) = stored["dtype"], tuple(stored["shape"]), stored["data_offsets"]
    are_counts = all(type(number) is int and number >= 0 for number in (start, end, *shape))
    if not are_counts or len(shape) > _MAX_AXES or math.prod(filter(None, shape)) > _MAX_ELEMENTS:
        raise ValueError(f"{key} has an impossible shape or place")
    named = _BITS.fullmatch("U8" if dtype == "BOOL" else dtype)
    if not named or not int(named[1]):
        raise ValueError(f"{key} has the unknown dtype {dtype:.20}")
    if math.prod(shape) * int(named[1]) != 8 * (end - start):
        raise ValueError(f"the shape and the size of {key} disagree")
    return _Entry(start, end, dtype, shape)


def _check_layout(entries: dict[str, _Entry], size: int) -> None:
    """Raises unless the tensors fill the file end to end. Tensors that shared their bytes would
    let a small file take any amount of memory."""
    reached = 0
    for key in sorted(entries, key=entries.__getitem__):
        if entries[key].start != reached:
            raise ValueError(f"{key} does not begin where the tensor before it ends")
        reached = entries[key].end
    if reached != size:
        raise ValueError("its size is not what its header says")
