"""A rank's encoded items on disk, as safetensors and JSON."""

import io
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tunebook.adapters.tensors import Tensors
from tunebook.errors import TunebookError, amount, warn
from tunebook.runs import atomic

Load = Callable[[], Any]
_Tensors = dict[str, torch.Tensor]


class Store:
    """The results that this process has made. One with a key is kept while there is room. Any
    other lasts until the next round of its data type."""

    def __init__(self, folder: Path, rank: int, world_size: int, max_bytes: int) -> None:
        self._folder, self._rank, self._world_size = folder, rank, world_size
        self._max_bytes, self._bytes = max_bytes, 0
        self._kept: dict[tuple[str, str], tuple[Load, atomic.Stamp]] = {}
        self._of_round: dict[str, list[Path]] = {}
        self._counts: dict[str, int] = {}  # of the files that were written
        self._has_warned = False

    def begin_round(self, data_type: str) -> None:
        """Deletes the files that only the round before needed. The first round deletes this rank's
        from earlier processes, and rank 0's also those of ranks that are gone."""
        with atomic.writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
            is_first = data_type not in self._of_round
            for path in self._left_behind(data_type) if is_first else self._of_round[data_type]:
                path.unlink(missing_ok=True)
        self._of_round[data_type] = []

    def get_or_compute(
        self, data_type: str, key: str | None, compute: Callable[[], Any], must_keep: bool = False
    ) -> Load:
        if key and (found := self._kept.get((data_type, key))):
            load, stamp = found
            if atomic.stamp(stamp[0]) == stamp:
                return load
        number = self._counts.get(data_type, 0)
        self._counts[data_type] = number + 1
        path = self._folder / f"{data_type}-rank{self._rank}-{number:06d}.safetensors"
        load, stamp = _save(path, compute()), atomic.stamp(path)
        if key and (must_keep or self._bytes + stamp[2] <= self._max_bytes):
            self._kept[data_type, key] = load, stamp
            self._bytes += stamp[2]
            return load
        self._of_round[data_type].append(path)
        if key and not self._has_warned:
            self._has_warned = True
            warn(
                f"{self._folder}: has reached max_bytes, which is {amount(self._max_bytes)}, so "
                "further items are encoded again in each epoch"
            )
        return load

    def _left_behind(self, data_type: str) -> list[Path]:
        ours = re.compile(rf"\.?{data_type}-rank(\d+)-\d+\.safetensors(\.\w+\.partial)?")
        names = ((path, ours.fullmatch(path.name)) for path in self._folder.iterdir())
        owners = ((path, int(found[1])) for path, found in names if found)
        return [
            path
            for path, owner in owners
            if owner == self._rank or (self._rank == 0 and owner >= self._world_size)
        ]


def _save(path: Path, item: Any) -> Load:
    """Saves an item, and returns a function that loads it, or raises if its bytes have changed."""
    tensors: _Tensors = {}
    outline = json.dumps(_outline(item, tensors, f"{path}: item"))
    raw = safetensors.torch.save(tensors, {"tunebook_item": outline})
    atomic.write(path, raw)
    return partial(_load, path, (len(raw), zlib.crc32(raw)))


def _load(path: Path, written: tuple[int, int]) -> Any:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise TunebookError(f"{path}: cannot be read ({error.strerror}); consume again") from error
    if (len(raw), zlib.crc32(raw)) != written:
        raise TunebookError(
            f"{path}: is not what was written for this iterator; a later consume or another job "
            "replaced it, or it is damaged. Give each job its own save_dir, and consume again"
        )
    notes = Tensors(partial(io.BytesIO, raw), "an item").notes
    return _restore(json.loads(notes["tunebook_item"]), safetensors.torch.load(raw))


def _outline(value: Any, tensors: _Tensors, where: str) -> list[Any]:
    """Returns a value as [tag, *content] for JSON, and moves its tensors into `tensors`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        tag = "array" if isinstance(value, np.ndarray) else "number"
        return [tag, _outline(torch.from_numpy(np.array(value, order="C")), tensors, where)]
    if isinstance(value, torch.Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        return ["tensor", name, str(value.device)]
    if value is None or isinstance(value, bool | int | float | str):
        return ["plain", value]
    if isinstance(value, os.PathLike):
        return ["path", os.fspath(value)]
    if isinstance(value, Mapping):
        pairs = (
            [_outline(part, tensors, f"{where}[{key!r}]") for part in (key, member)]
            for key, member in value.items()
        )
        return ["dict", *pairs]
    if isinstance(value, list | tuple):
        parts = (_outline(member, tensors, f"{where}[{at}]") for at, member in enumerate(value))
        return ["list" if isinstance(value, list) else "tuple", *parts]
    raise TunebookError(
        f"{where} is a {type(value).__name__}, which only pickle could store; return tensors, "
        "arrays, numbers and text, in dicts, lists and tuples"
    )


def _restore(outline: list[Any], tensors: _Tensors) -> Any:
    tag, *parts = outline
    if tag == "tensor":
        return tensors[parts[0]].to(parts[1])
    if tag in ("plain", "path"):
        return Path(parts[0]) if tag == "path" else parts[0]
    if tag == "dict":
        return {_restore(key, tensors): _restore(member, tensors) for key, member in parts}
    values = [_restore(part, tensors) for part in parts]
    if tag in ("array", "number"):
        return values[0].numpy() if tag == "array" else values[0].numpy()[()]
    return values if tag == "list" else tuple(values)
