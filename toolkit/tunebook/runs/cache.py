"""Where all runs keep what is slow to make. An entry is named by all that it was made from."""

import hashlib
import json
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import arrays, atomic
from tunebook.training.task import AHEAD, Arrays, State, Track

# Raise this when the same key would give another entry, as after a change to decoding.
_VERSION = 1
_JSON = "json"
_ATTEMPTS = 5  # to make an entry, in a cache that is being cleared meanwhile


def folder() -> Path:
    """Returns the cache's folder, which TUNEBOOK_CACHE may name."""
    shared = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("TUNEBOOK_CACHE") or f"{shared}/tunebook"))


def sweep() -> None:
    """Removes the unfinished entries of processes that were killed."""
    atomic.sweep_shared(folder())


def digest(*key: object) -> str:
    """Returns 32 hex digits that stand for a key of JSON values."""
    return hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]


def digest_of_layers(state: State) -> str:
    """Returns a digest of all that an adapter's layers compute with."""
    values = state.weights | state.buffers
    digests = [
        (name, hashlib.sha256(values[name].tobytes()).hexdigest()) for name in sorted(values)
    ]
    return digest(sorted(state.alphas.items()), digests)


def path(category: str, *key: object, suffix: str = ".safetensors") -> Path:
    """Returns the place of an entry, in a folder for its category, such as "songs"."""
    return folder() / category / (digest(_VERSION, *key) + suffix)


@dataclass(frozen=True)
class Encoder:
    """`encode` loads the weights, yields a result for each input, and frees them."""

    identity: str  # of its weights and precision; part of a cache key
    encode: Callable[[Iterable[Any]], Iterator[Arrays]]


def find(entry: Path) -> Arrays | None:
    """Returns an entry's arrays, or None if it is missing or damaged."""
    with suppress(DamagedError):
        return arrays.read(entry)
    return None


def put(entry: Path, content: Any, tables: Arrays | None = None) -> None:
    """Stores JSON with any arrays, only to save time later, so a cache that is full is no error."""
    text = np.frombuffer(json.dumps(content).encode(), np.uint8)
    with suppress(TunebookError):
        arrays.write_exactly(entry, {**(tables or {}), _JSON: text}, sync=False)


def get(entry: Path) -> tuple[Any, Arrays] | None:
    """Returns what `put` stored, or None if it is missing or damaged."""
    found = find(entry)
    return (json.loads(found.pop(_JSON).tobytes()), found) if found else None


def get_or_compute(entry: Path, make: Callable[[], Any]) -> Any:
    """Returns the JSON in an entry. If the cache lacks it, `make` computes it and it is stored."""
    if found := get(entry):
        return found[0]
    put(entry, content := make())
    return content


def attempts(entry: Path) -> Iterator[int]:
    """Yields for each try at making an entry and using it, since the cache may be cleared between
    the two. It raises after the last."""
    yield from range(_ATTEMPTS)
    raise TunebookError(
        f"{entry}: is removed each time that it is made; stop whatever clears the cache, or set "
        "TUNEBOOK_CACHE to another folder"
    )


def read(entry: Path, make: Callable[[], object]) -> Arrays:
    """Returns an entry's arrays. If it is missing or damaged, `make` is called to write it."""
    tries = attempts(entry)
    while (found := find(entry)) is None:
        next(tries)
        make()
    return found


def fill_folders(makers: Mapping[Path, Callable[[Path], None]]) -> None:
    """Makes each of these folders that the cache lacks. Its function writes into a given folder."""
    tries = {entry: attempts(entry) for entry in makers}
    while absent := [entry for entry in makers if not entry.exists()]:
        next(tries[absent[0]])
        with atomic.folder(absent[0]) as scratch:
            makers[absent[0]](scratch)


def fill(
    inputs: Mapping[Path, Callable[[], Any]], encoder: Encoder, track: Track, label: str
) -> None:
    """Encodes the input of each entry that the cache lacks. If it lacks none, no encoder loads.
    Each entry is on disk as soon as it is made."""
    if absent := [entry for entry in inputs if find(entry) is None]:
        # An encoder would take the step's memory, and change torch's settings for all threads.
        if threading.current_thread().name == AHEAD:
            raise TunebookError("no encoder may load during a step")
        results = encoder.encode(inputs[entry]() for entry in track(absent, label))
        for result, entry in zip(results, absent, strict=True):
            arrays.write(entry, result)


# An entry, or a folder that a killed process was filling. The cache's folder is the user's choice,
# so nothing else in it is counted or deleted.
_OURS = re.compile(r"\.?[0-9a-f]{32}(\.\w+)?")


class Entry(NamedTuple):
    path: Path
    size: int  # in bytes
    used: float  # when it was last read or written, as far as the filesystem keeps that


def measure(path: Path) -> Entry:
    """Measures a file or a whole folder. No link is followed."""
    within = (Path(at, name) for at, _, names in os.walk(path) for name in names)
    size, used = 0, 0.0
    for file in within if path.is_dir() else [path]:
        with suppress(OSError):  # a run may delete it meanwhile
            facts = file.lstat()
            size, used = size + facts.st_size, max(used, facts.st_atime, facts.st_mtime)
    return Entry(path, size, used)


def entries() -> list[Entry]:
    """Returns the cache's entries, the last used first."""
    paths = (path for path in folder().glob("*/*") if _OURS.fullmatch(path.name))
    return sorted(map(measure, paths), key=lambda entry: entry.used, reverse=True)


def prune(days: float | None, max_bytes: int | None) -> list[Entry]:
    """Deletes the entries that are unused for so many days, and those past the `max_bytes` that
    were used last. Returns the deleted entries.
    """
    sweep()
    gone, total = [], 0
    for entry in entries():
        total += entry.size
        is_old = days is not None and (not days or time.time() - entry.used > days * 86_400)
        if is_old or (max_bytes is not None and total > max_bytes):
            with atomic.writing(entry.path):
                _delete(entry.path)
            gone.append(entry)
    return gone


def _delete(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.startswith("."):
        shutil.rmtree(path)
    else:  # half a folder must not pass for an entry
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.{os.getpid()}")))
