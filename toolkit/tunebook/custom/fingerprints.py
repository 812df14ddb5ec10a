"""Digests that tell whether a model or a dataset is the one that a run began with."""

import hashlib
import itertools
import math
import re
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array

_VALUES = 4096  # that are read of each tensor. Training changes a tensor throughout.
_SECONDS, _FEWEST = 2, 16  # for reading a dataset's examples
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


def of_tensor(tensor: Any, dtype: Any = None) -> str:
    """Returns a tensor's shape and checksum, the same in any dtype that holds its values.
    With a framework's `dtype`, they are those of the values as that rounds them."""
    spread = as_array(tensor.reshape(-1)[:: math.prod(tensor.shape) // _VALUES | 1])
    name = str(dtype).rpartition(".")[2]
    if name == "bfloat16":
        import ml_dtypes  # which takes most of a second

        spread = spread.astype(ml_dtypes.bfloat16).astype(np.float32)
    elif name == "float16":
        spread = spread.astype(np.float16).astype(np.float32)
    return f"{tuple(tensor.shape)} {zlib.crc32(spread.astype(np.complex128).tobytes()):08x}"


def of_weights(model: Any) -> dict[str, str]:
    return {name: of_tensor(each) for name, each in frameworks.of(model).stored(model).items()}


def of_layers(model: Any) -> str:
    """Returns a digest of the classes of a model's layers, which its weights do not show."""
    return digest(
        sorted((name, type(each).__name__) for name, each in model.named_modules() if name)
    )


def of_data(
    read: Callable[[int], Any], count: int, earlier: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Returns the length, and a digest of as many examples as are `read` in two seconds, spread
    over the whole. To compare with an `earlier` answer, it reads as many as that did.

    The digest is None if an example differs from one reading to the next.
    """
    stride = next(n for n in itertools.count(int(count * 0.618) or 1) if math.gcd(n, count) == 1)
    order = (number * stride % count for number in range(count))
    first = list(itertools.islice(order, 2))
    digests = [digest(read(index)) for index in first]
    if digests != [digest(read(index)) for index in first]:
        return {"length": count, "read": 0, "digest": None}
    wanted = earlier["read"] if earlier and earlier["length"] == count else 0
    began = time.monotonic()
    for index in order:
        is_late = len(digests) >= _FEWEST and time.monotonic() - began > _SECONDS
        if len(digests) >= wanted > 0 or (is_late and not wanted):
            break
        digests.append(digest(read(index)))
    return {"length": count, "read": len(digests), "digest": digest(digests)}


def without_addresses(text: str) -> str:
    """Returns a `repr` without its memory addresses, which differ between two processes."""
    return _ADDRESS.sub("", text)


def digest(value: Any) -> str:
    """Returns 16 hex digits for what a value holds, which are the same in every process."""
    hasher = hashlib.sha256()
    for part in _content(value, depth=8):
        hasher.update(part if isinstance(part, bytes) else ascii(part).encode())
    return hasher.hexdigest()[:16]


def _content(value: Any, depth: int) -> Iterator[Any]:
    """Yields what a value holds, and nothing that differs between two processes."""
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif (
        isinstance(value, Image.Image)
        or hasattr(value, "__dlpack__")
        or hasattr(value, "__array__")
    ):
        array = as_array(value)
        yield array.shape
        yield from (
            _content(array.tolist(), depth - 1) if array.dtype == object else [array.tobytes()]
        )
    elif not depth:
        yield type(value).__name__
    elif isinstance(value, Mapping | list | tuple):
        yield len(value)
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _content(each, depth - 1)
    elif isinstance(value, set | frozenset):
        yield sorted(map(digest, value))
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _content(vars(value), depth - 1)
    else:
        yield without_addresses(repr(value))
