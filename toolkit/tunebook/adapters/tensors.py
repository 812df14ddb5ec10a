"""A safetensors file's tensors, read one at a time as float32.

The library's NumPy reader knows neither BF16 nor FP8, and most public adapters are one of those.
"""

import json
import math
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from tunebook.errors import TunebookError
from tunebook.training.streams import Floats

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4"}
_ML_TYPES = {"BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
_MAX_HEADER = 100_000_000  # bytes, as in the library


class Tensors:
    """A safetensors reader. `opener` opens the file for each read, so nothing is left to close."""

    def __init__(self, opener: Callable[[], BinaryIO], name: str) -> None:
        self._open, self._name = opener, name
        try:
            with opener() as file:
                length = int.from_bytes(file.read(8), "little")
                if length > _MAX_HEADER:
                    raise ValueError("it has no header")
                self._entries = dict(json.loads(file.read(length)))
                self._start, size = 8 + length, file.seek(0, 2)
            self.notes: dict[str, str] = dict(self._entries.pop("__metadata__", None) or {})
            self.shapes = {k: tuple(map(int, each["shape"])) for k, each in self._entries.items()}
            ends = [int(each["data_offsets"][1]) for each in self._entries.values()]
            if self._start + max(ends, default=0) != size:
                raise ValueError("its size is not what its header says")
        except (ValueError, KeyError, IndexError, TypeError, RecursionError) as error:
            raise TunebookError(f"{name}: not a whole safetensors file ({error})") from error

    def __getitem__(self, key: str) -> Floats:
        entry = self._entries[key]
        if entry.get("dtype") in _ML_TYPES:
            import ml_dtypes  # which takes most of a second

            kind = np.dtype(getattr(ml_dtypes, _ML_TYPES[entry["dtype"]]))
        elif entry.get("dtype") in _TYPES:
            kind = np.dtype(_TYPES[entry["dtype"]])
        else:
            raise TunebookError(f"{self._name}: {key} is {entry.get('dtype')}, which is not read")
        first, last = entry["data_offsets"]
        size = math.prod(self.shapes[key]) * kind.itemsize
        try:
            if not 0 <= first <= last or last - first != size:
                raise ValueError("its shape and its size disagree")
            with self._open() as file:
                file.seek(self._start + first)
                stored = np.frombuffer(file.read(last - first), kind).reshape(self.shapes[key])
        except (OSError, ValueError, TypeError) as error:
            raise TunebookError(f"{self._name}: {key} cannot be read ({error})") from error
        values = stored.astype(np.float32)
        if not np.isfinite(values).all():
            raise TunebookError(f"{self._name}: {key} is not finite")
        return values
