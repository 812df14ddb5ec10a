"""Encoding a rank's next items ahead of training, into memory or onto disk."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, partialmethod
from pathlib import Path
from typing import Any

from tunebook.core.errors import TunebookError, suggest
from tunebook.preprocessing import stored, streams
from tunebook.preprocessing.streams import Pending, Sample
from tunebook.store import atomic

PRECOMPUTED_DATA_DIR = "tunebook-precomputed-data"
Processors = Mapping[str, Callable[..., Any]]
_Load = Callable[[], Any]


@dataclass
class _Round:
    """The samples that one call took, kept so that each other kind is made from the same."""

    source: object
    samples: list[Pending]
    is_cached: bool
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
        rank: int,
        world_size: int,
        num_items: int,
        processor_fn: Processors,
        keep: Callable[[str, Iterable[Any]], list[_Load]],
        already_sharded: bool,
    ) -> None:
        if not 0 <= rank < world_size or num_items < 1:
            raise TunebookError(
                f"rank {rank} of {world_size} with {num_items} items: a rank is from 0 to "
                "world_size - 1, and num_items is at least 1"
            )
        self._share = (0, 1) if already_sharded else (rank, world_size)
        self._count, self._functions, self._keep = num_items, processor_fn, keep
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
            raise _Misuse(f'no processor for "{data_type}"; {suggest(data_type, self._functions)}')
        if cache_samples and (use_cached_samples or drop_samples):
            raise _Misuse("cache_samples takes new samples, so it goes with neither other flag")
        taken = self._round
        is_due = taken and taken.source is data_iterator and data_type not in taken.served
        if not use_cached_samples and (cache_samples or not is_due):
            taken = self._round = _Round(data_iterator, self._take(data_iterator), cache_samples)
        if taken is None:
            raise _Misuse("no samples are cached; consume with cache_samples=True first")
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

    def _take(self, source: Iterator[Sample]) -> list[Pending]:
        if not isinstance(source, Iterator):
            raise _Misuse("data_iterator should be an iterator; give iter(dataset)")
        found: list[Pending] = []
        while len(found) < self._count and (each := streams.take(source, *self._share)):
            found.append(each)
        return found


class _Misuse(TunebookError, ValueError):
    pass


def _call(function: Callable[..., Any], extras: Mapping[str, Any], sample: Sample) -> Any:
    """With the arguments that it takes. The models that it hands back are no part of the item."""
    given, wanted = {**sample, **extras}, inspect.signature(function).parameters
    if all(each.kind != each.VAR_KEYWORD for each in wanted.values()):
        given = {name: value for name, value in given.items() if name in wanted}
    item = function(**given)
    if not isinstance(item, dict):
        return item
    return {k: value for k, value in item.items() if k not in extras or value is not extras[k]}


class InMemoryDistributedDataPreprocessor(_Preprocessor):
    def __init__(
        self,
        rank: int,
        world_size: int,
        num_items: int,
        processor_fn: Processors,
        *,
        already_sharded: bool = False,
    ) -> None:
        def keep(_: str, items: Iterable[Any]) -> list[_Load]:
            return [partial(copy.copy, item) for item in items]

        super().__init__(rank, world_size, num_items, processor_fn, keep, already_sharded)


class PrecomputedDistributedDataPreprocessor(_Preprocessor):
    def __init__(
        self,
        rank: int,
        world_size: int,
        num_items: int,
        processor_fn: Processors,
        save_dir: str | os.PathLike[str],
        *,
        already_sharded: bool = False,
    ) -> None:
        for kind in (kind for kind in processor_fn if not re.fullmatch(r"[\w-]+", kind)):
            raise _Misuse(f"{kind!r} names files, so it should be only letters, digits, - and _")
        folder = Path(os.path.expanduser(save_dir), PRECOMPUTED_DATA_DIR).absolute()
        keep = partial(_write, folder, rank, world_size)
        super().__init__(rank, world_size, num_items, processor_fn, keep, already_sharded)


def _write(
    folder: Path, rank: int, world_size: int, kind: str, items: Iterable[Any]
) -> list[_Load]:
    """In place of this rank's earlier files. Rank 0 also clears up after ranks that are gone."""
    ours = re.compile(rf"\.?{kind}-rank(\d+)-\d+\.safetensors(\.\d+\.partial)?")
    with atomic.writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            owner = int(found[1]) if (found := ours.fullmatch(path.name)) else -1
            if owner == rank or (rank == 0 and owner >= world_size):
                path.unlink(missing_ok=True)
    return [
        stored.save(folder / f"{kind}-rank{rank}-{index:06d}.safetensors", item)
        for index, item in enumerate(items)
    ]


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
    """Every rank is given the same data and takes its own share, unless `already_sharded`."""
    shared = rank, world_size, num_items, processor_fn
    if not enable_precomputation:
        return InMemoryDistributedDataPreprocessor(*shared, already_sharded=already_sharded)
    if save_dir is None:
        raise _Misuse("enable_precomputation needs a save_dir")
    return PrecomputedDistributedDataPreprocessor(
        *shared, save_dir, already_sharded=already_sharded
    )
