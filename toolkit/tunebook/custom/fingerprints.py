"""Digests that tell whether a model, a dataset or a user's code is what a run began with."""

import hashlib
import itertools
import json
import math
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.custom.prepared import Example
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS
from tunebook.text import ordinary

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
    found = {"length": count, "read": len(digests), "digest": digest(digests)}
    if wanted and earlier and "prefixes" not in earlier:
        return found
    # By these it compares with another run, which had the time for more or for fewer.
    ends = (1 << power for power in range(len(digests).bit_length()))
    return found | {"prefixes": [digest(digests[:end]) for end in ends]}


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
        if isinstance(value, Example):
            yield value.label
        for each in value.items() if isinstance(value, Mapping) else value:
            yield from _content(each, depth - 1)
    elif isinstance(value, set | frozenset):
        yield sorted(map(digest, value))
    elif hasattr(value, "__dict__") and not callable(value):
        yield from _content(vars(value), depth - 1)
    else:
        yield without_addresses(repr(value))


# Names the values that the code itself was seen to change, such as a counter or a cache.
CHANGING = f"{INPUTS}/changing.json"
FOR_LOOKING = ("sample", "show", "evaluate")
LAYERS, DATASET = ("model", "layers"), "dataset"


@dataclass(frozen=True, eq=False)
class Source:
    """Two are equal if neither has an edit that the other lacks."""

    method: str  # digests compare only if it is the same, since each Python has its own bytecode
    digests: Mapping[str, str]  # by names such as "loss.criterion.label_smoothing"
    changing: frozenset[str] = frozenset()
    # The rest are names that are not stored. Code that changes a list, a dict or a layer's plain
    # tensor keeps its results there: a history, a cache, or what the last call computed.
    results: frozenset[str] = frozenset()
    frames: frozenset[str] = frozenset()  # DataFrames, to which a later cell may add a column

    def edits(self, other: "Source") -> list[str]:
        """Returns the names that differ, but for those within another that does."""
        names = dict.fromkeys([*self.digests, *other.digests])
        differing = [name for name in names if self.digests.get(name) != other.digests.get(name)]
        added = {name for name in other.digests if name not in self.digests}
        new_columns = {name for name in added if name.rpartition(".")[0] in other.frames}
        ignored = self.changing | other.changing | new_columns
        edited = {name for name in differing if ignored.isdisjoint([name, *_holders(name)])}
        return [name for name in differing if name in edited and edited.isdisjoint(_holders(name))]

    def other_starts(self, other: "Source") -> list[str]:
        """Returns the changing values that differ, which `edits` leaves out."""
        names = sorted(self.changing | other.changing)
        return [name for name in names if self.within(name) != other.within(name)]

    def within(self, name: str) -> dict[str, str]:
        """Returns the digests of a value and of all that it holds."""
        return {k: v for k, v in self.digests.items() if f"{k}.".startswith(f"{name}.")}

    def of_training(self) -> "Source":
        """Returns all but what belongs to the functions that only look, and change no weight."""
        digests = {k: v for k, v in self.digests.items() if not _is_for_looking(k)}
        changing = frozenset(name for name in self.changing if not _is_for_looking(name))
        return replace(self, digests=digests, changing=changing)

    def part(self, root: str) -> "Source":
        """Returns what belongs to one argument of `tb.train`."""
        return replace(self, digests=self.within(root))

    def signature(self) -> tuple[tuple[str, str], ...]:
        """Returns a value that two sources have alike if neither has an edit."""
        steady = (k for k in self.digests if self.changing.isdisjoint([k, *_holders(k)]))
        return tuple((name, self.digests[name]) for name in sorted(steady))

    def stored(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "digests": dict(self.digests),
            "changing": sorted(self.changing),
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self.method == other.method and not self.edits(other)


def described(edits: Iterable[str]) -> list[str]:
    return [f"`{name}` is not what it was" for name in edits]


def is_hint(name: str) -> bool:
    """Whether a name is of a layer's settings or a dataset's. Many of those have no part in
    training, and a later cell or a library's update may change them."""
    return name.startswith(".".join([*LAYERS, ""])) or name.partition(".")[0] == DATASET


def _is_for_looking(name: str) -> bool:
    return name.partition(".")[0] in FOR_LOOKING


def _holders(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def stored_source(code: Mapping[str, Any], folder: Path) -> Source:
    """Returns the source that a run recorded."""
    return Source(code["method"], code["digests"], _read_changing(folder).union(code["changing"]))


def note_changing(folder: Path, names: Iterable[str]) -> None:
    known = _read_changing(folder)
    if not known.issuperset(names):
        atomic.write(folder / CHANGING, json.dumps(sorted(known.union(names))).encode())


def _read_changing(folder: Path) -> frozenset[str]:
    with suppress(OSError, ValueError, TypeError):
        return frozenset(map(str, json.loads(ordinary(folder / CHANGING).read_bytes())))
    return frozenset()


# By a value's name, and by the digest that training left it with: its digests before any training.
_origins: dict[str, dict[str, dict[str, str]]] = {}


def remember_moves(before: Source, after: Source) -> list[str]:
    """Remembers how calls of the code have changed its source, and returns the values' names."""
    names, origin = before.edits(after), unmoved(before)
    for name in names:
        _origins.setdefault(name, {})[_digest(after, name)] = origin.within(name)
    return names


def unmoved(source: Source) -> Source:
    """Returns the source with each value that is as training left it put back to what it was."""
    digests = dict(source.digests)
    for name, known in _origins.items():
        if (origin := known.get(_digest(source, name))) is not None:
            moved = source.within(name)
            digests = {key: value for key, value in digests.items() if key not in moved} | origin
    return replace(source, digests=digests)


def _digest(source: Source, name: str) -> str:
    return digest(sorted(source.within(name).items()))
