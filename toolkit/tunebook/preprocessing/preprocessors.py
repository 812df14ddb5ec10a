"""Encoding a rank's next items ahead of training, into memory or onto disk."""

import copy
import inspect
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tunebook.adapters.tensors import Tensors
from tunebook.errors import TunebookError, suggest
from tunebook.preprocessing import streams
from tunebook.preprocessing.streams import Pending, Sample
from tunebook.runs import atomic

_Tensors = dict[str, torch.Tensor]


def replace_all(
    folder: Path, rank: int, world_size: int, data_type: str, items: Iterable[Any]
) -> list[Callable[[], Any]]:
    """Saves items over this rank's earlier files. Rank 0 also deletes those of ranks now gone."""
    ours = re.compile(rf"\.?{data_type}-rank(\d+)-\d+\.safetensors(\.\d+\.partial)?")
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            owner = int(found[1]) if (found := ours.fullmatch(path.name)) else -1
            if owner == rank or (rank == 0 and owner >= world_size):
                path.unlink(missing_ok=True)
    return [
        _save(folder / f"{data_type}-rank{rank}-{index:06d}.safetensors", item)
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


PRECOMPUTED_DATA_DIR = "tunebook-precomputed-data"
Processors = Mapping[str, Callable[..., Any]]
_Load = Callable[[], Any]


@dataclass
class _Round:
    """The samples that one call took, kept so that each other data type is made from the same."""

    source: object
    samples: list[Pending]
    behind: set[str]  # the data types that were never made from the round before
    is_cached: bool = False
    served: set[str] = field(default_factory=set)


class _Items(Iterator[Any]):
    def __init__(self, loads: list[_Load], cycles: bool) -> None:
        self._loads, self._cycles, self._given = loads, cycles, 0

    @property
    def is_spent(self) -> bool:
        return not self._cycles and self._given == len(self._loads)

    def __next__(self) -> Any:
        if self.is_spent:
            raise StopIteration
        self._given += 1  # even if it cannot be read, so that its partner stays its partner
        return self._loads[(self._given - 1) % len(self._loads)]()


class _Preprocessor:
    def __init__(
        self,
        share: tuple[int, int],
        count: int,
        functions: Processors,
        keep: Callable[[str, Iterable[Any]], list[_Load]],
    ) -> None:
        self._share, self._count, self._functions, self._keep = share, count, functions, keep
        self._round: _Round | None = None
        self._items: _Items | None = None

    @property
    def requires_data(self) -> bool:
        """Whether the latest iterator has given its last item, or there is none yet."""
        return self._items is None or self._items.is_spent

    def _process(
        self,
        cycles: bool,
        data_type: str,
        components: Mapping[str, Any],
        data_iterator: Iterator[Sample],
        generator: Any = None,
        cache_samples: bool = False,
        use_cached_samples: bool = False,
        drop_samples: bool = False,
    ) -> Iterator[Any]:
        if data_type not in self._functions:
            raise _UsageError(
                f'no processor for "{data_type}"; {suggest(data_type, self._functions)}'
            )
        if cache_samples and (use_cached_samples or drop_samples):
            raise _UsageError("cache_samples takes new samples, so it goes with neither other flag")
        taken = self._round if use_cached_samples else self._next_round(data_type, data_iterator)
        if taken is None:
            raise _UsageError("no samples are cached; consume with cache_samples=True first")
        taken.is_cached |= cache_samples
        if not taken.samples and (cycles or self._items is None):
            rank, world_size = self._share
            raise TunebookError(
                f"rank {rank} of {world_size} has no items: the data has run out, or has fewer "
                "than there are ranks"
            )
        call = partial(_call, self._functions[data_type], {**components, "generator": generator})
        self._items = _Items(self._keep(data_type, (call(s()) for s in taken.samples)), cycles)
        taken.served.add(data_type)
        if drop_samples or (not taken.is_cached and taken.served >= self._functions.keys()):
            self._round = None
        return self._items

    # Each processes this rank's next `num_items` at once. The first then gives each of them once,
    # and the second gives them round and round.
    consume = partialmethod(_process, False)
    consume_once = partialmethod(_process, True)

    def _next_round(self, data_type: str, source: Iterator[Sample]) -> _Round:
        """Returns the round that another data type began from this iterator, or else a new one."""
        if not isinstance(source, Iterator):
            raise _UsageError("data_iterator should be an iterator; give iter(dataset)")
        last = self._round if self._round and self._round.source is source else None
        if last and data_type in last.behind:
            raise _UsageError(
                f'"{data_type}" missed some items that another type was made from, so they would '
                "not be paired; consume each type once before any again"
            )
        if last and data_type not in last.served:
            return last
        found: list[Pending] = []
        while len(found) < self._count and (pending := streams.take(source, *self._share)):
            found.append(pending)
        self._round = _Round(source, found, self._functions.keys() - last.served if last else set())
        return self._round


class _UsageError(TunebookError, ValueError):
    pass


def _call(function: Callable[..., Any], extras: Mapping[str, Any], sample: Sample) -> Any:
    """Calls a processor with the arguments that it takes, and drops any models that it returns."""
    given = {**sample, **extras}
    wanted = inspect.signature(getattr(function, "forward", function)).parameters
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in wanted.values()):
        given = {name: value for name, value in given.items() if name in wanted}
    with torch.no_grad():
        item = function(**given)
    if not isinstance(item, dict):
        return item
    return {k: value for k, value in item.items() if k not in extras or value is not extras[k]}


class InMemoryDistributedDataPreprocessor(_Preprocessor):
    """A preprocessor that keeps its items in memory. `initialize_preprocessor` makes it."""


class PrecomputedDistributedDataPreprocessor(_Preprocessor):
    """A preprocessor that keeps its items on disk. `initialize_preprocessor` makes it."""


def _in_memory(data_type: str, items: Iterable[Any]) -> list[_Load]:
    return [partial(copy.deepcopy, item) for item in items]  # a loop may change what it is given


def initialize_preprocessor(
    rank: int,
    world_size: int,
    num_items: int,
    processor_fn: Processors,
    save_dir: str | os.PathLike[str] | None = None,
    enable_precomputation: bool = False,
    *,
    already_sharded: bool = False,
) -> InMemoryDistributedDataPreprocessor | PrecomputedDistributedDataPreprocessor:
    """Returns a preprocessor that encodes `num_items` items at a time, ahead of training.

    `processor_fn` maps each data type, such as "latent", to the function that encodes it. The
    results stay in memory, or with `enable_precomputation` in `save_dir`. It takes only the share
    of `rank` among `world_size`, unless the data is `already_sharded`.

    Example:
        preprocessor = initialize_preprocessor(0, 1, 64, {"latent": encode_video})
        latents = preprocessor.consume("latent", {"vae": vae}, iter(clips))
    """
    if not 0 <= rank < world_size or num_items < 1:
        raise _UsageError(
            f"rank {rank} of {world_size} with {num_items} items: a rank is from 0 to "
            "world_size - 1, and num_items is at least 1"
        )
    share = (0, 1) if already_sharded else (rank, world_size)
    if not enable_precomputation:
        return InMemoryDistributedDataPreprocessor(share, num_items, processor_fn, _in_memory)
    if save_dir is None:
        raise _UsageError("enable_precomputation needs a save_dir")
    for data_type in processor_fn:
        if not re.fullmatch(r"[\w-]+", data_type):
            raise _UsageError(
                f"{data_type!r} names files, so it should be only letters, digits, - and _"
            )
    folder = Path(os.path.expanduser(save_dir), PRECOMPUTED_DATA_DIR).absolute()
    on_disk = partial(replace_all, folder, rank, world_size)
    return PrecomputedDistributedDataPreprocessor(share, num_items, processor_fn, on_disk)
