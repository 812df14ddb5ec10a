"""A processed item on disk: one safetensors file, with all that is no tensor as JSON inside it."""

import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tunebook.adapters.tensors import Tensors
from tunebook.errors import TunebookError
from tunebook.runs import atomic

_Tensors = dict[str, torch.Tensor]


def replace_all(
    folder: Path, rank: int, world_size: int, kind: str, items: Iterable[Any]
) -> list[Callable[[], Any]]:
    """Saves items over this rank's earlier files. Rank 0 also deletes those of ranks now gone."""
    ours = re.compile(rf"\.?{kind}-rank(\d+)-\d+\.safetensors(\.\d+\.partial)?")
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            owner = int(found[1]) if (found := ours.fullmatch(path.name)) else -1
            if owner == rank or (rank == 0 and owner >= world_size):
                path.unlink(missing_ok=True)
    return [
        _save(folder / f"{kind}-rank{rank}-{index:06d}.safetensors", item)
        for index, item in enumerate(items)
    ]


def _save(path: Path, item: Any) -> Callable[[], Any]:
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
    """Returns a value as [kind, *content] for JSON, and moves its tensors into `tensors`."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
        kind = "array" if isinstance(value, np.ndarray) else "number"
        return [kind, _outline(torch.from_numpy(np.array(value, order="C")), tensors, where)]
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
            [_outline(each, tensors, f"{where}[{key!r}]") for each in (key, own)]
            for key, own in value.items()
        )
        return ["dict", *pairs]
    if isinstance(value, list | tuple):
        parts = (_outline(own, tensors, f"{where}[{at}]") for at, own in enumerate(value))
        return ["list" if isinstance(value, list) else "tuple", *parts]
    raise TunebookError(
        f"{where} is a {type(value).__name__}, which only pickle could store; return tensors, "
        "arrays, numbers and text, in dicts, lists and tuples"
    )


def _restore(outline: list[Any], tensors: _Tensors) -> Any:
    kind, *parts = outline
    if kind == "tensor":
        return tensors[parts[0]].to(parts[1])
    if kind in ("plain", "path"):
        return Path(parts[0]) if kind == "path" else parts[0]
    if kind == "dict":
        return {_restore(key, tensors): _restore(own, tensors) for key, own in parts}
    values = [_restore(part, tensors) for part in parts]
    if kind in ("array", "number"):
        return values[0].numpy() if kind == "array" else values[0].numpy()[()]
    return values if kind == "list" else tuple(values)
