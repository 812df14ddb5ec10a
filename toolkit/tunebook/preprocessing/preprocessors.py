"""Encoding a rank's next items ahead of training, into memory or onto disk."""

import copy
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial, partialmethod
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from tunebook.backends.frameworks import generators_kept, seed_generators
from tunebook.custom.blame import is_library
from tunebook.custom.fingerprints import digest, of_tensor
from tunebook.custom.references import used_globals
from tunebook.data.resumable import State, refuse_other_state, refuse_under
from tunebook.errors import TunebookError, suggest, warn
from tunebook.preprocessing import streams
from tunebook.preprocessing.bucketing import Bucketed
from tunebook.preprocessing.storage import Load, Store
from tunebook.preprocessing.streams import WHOLE, Pending, Sample, Share, Stream, Unit, members
from tunebook.training.streams import Purpose, position_of, seed_of

PRECOMPUTED_DATA_DIR = "tunebook-precomputed-data"
_DEEPEST, _MOST_PARTS = 6, 100  # of what is searched for models, which may be a whole dataset
Processors = Mapping[str, Callable[..., Any]]


class _UsageError(TunebookError, ValueError):
    pass


class _Processor:
    """A user's function with its components, which encodes one item at a time."""

    def __init__(
        self, function: Callable[..., Any], components: Mapping[str, Any], generator: Any
    ) -> None:
        self._function, self._components, self._generator = function, components, generator
        parameters = inspect.signature(getattr(function, "forward", function)).parameters
        takes_all = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
        self._names = None if takes_all else set(parameters)
        self._own_seed = (
            generator.initial_seed() if isinstance(generator, torch.Generator) else None
        )

    def models(self) -> str:
        """Returns a digest of the weights and settings that it encodes with."""
        given = [self._function, self._taken(self._components), self._own_seed]
        return digest(_described([given, list(_models_behind(given, {}))]))

    def key(self, item: Pending) -> str | None:
        """Returns a digest of what the function gets of an item, or None if that never recurs."""
        version = item.version() if self._takes(item.key) else ""
        return None if version is None else digest([item.label, version, self._taken(item.facts)])

    def __call__(self, item: Pending, seed: int) -> Any:
        """Returns the result without any models in it. All its randomness follows from `seed`."""
        extras = {**self._components, "generator": self._generator}
        if self._own_seed is not None:
            own = seed_of(self._own_seed, Purpose.ENCODING, seed)
            extras["generator"] = torch.Generator(self._generator.device).manual_seed(own)
        seed_generators(seed)
        sample = item() if self._takes(item.key) else item.facts
        with torch.no_grad():
            result = self._function(**self._taken({**sample, **extras}))
        if not isinstance(result, dict):
            return result
        return {
            k: value for k, value in result.items() if k not in extras or value is not extras[k]
        }

    def _takes(self, name: str) -> bool:
        return self._names is None or name in self._names

    def _taken(self, values: Mapping[str, Any]) -> Sample:
        return {name: value for name, value in values.items() if self._takes(name)}


def _described(value: Any) -> Any:
    """A model counts by its weights, so one that is loaded again for each round is the same. Of
    other objects only the name counts, since a tokenizer or a pipeline changes as it is used."""
    if isinstance(value, torch.nn.Module):
        tensors = [*value.parameters(), *value.buffers()]
        return type(value).__name__, list(map(_checksum, tensors))
    if isinstance(value, Mapping | list | tuple):
        return list(map(_described, value.items() if isinstance(value, Mapping) else value))
    if isinstance(value, str | int | float | os.PathLike | torch.dtype | None):
        return repr(value)
    if hasattr(value, "__array__"):
        return value
    if isinstance(value, partial):
        return _described([value.func, value.args, value.keywords])
    if inspect.ismethod(value):
        return value.__name__, _described(value.__self__)
    return getattr(value, "__qualname__", type(value).__name__), getattr(value, "name_or_path", "")


def _models_behind(value: Any, seen: dict[int, Any], depth: int = 0) -> Iterator[torch.nn.Module]:
    """Yields the models that a value holds, as a pipeline does, or a function reads by name."""
    if id(value) in seen or depth > _DEEPEST or isinstance(value, type | ModuleType):
        return
    seen[id(value)] = value  # which keeps its id from being used again
    if isinstance(value, torch.nn.Module):
        yield value
        return
    if isinstance(value, Mapping | list | tuple):
        parts = list(islice(value.values() if isinstance(value, Mapping) else value, _MOST_PARTS))
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif inspect.ismethod(value):
        parts = [value.__func__, value.__self__]
    elif inspect.isfunction(value):
        parts = [value.__defaults__, value.__kwdefaults__, getattr(value, "__wrapped__", None)]
        if not is_library(value.__code__.co_filename):
            parts += map(value.__globals__.get, used_globals(value))
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # a variable that has no value yet
                    parts.append(cell.cell_contents)
    else:
        parts = list(getattr(value, "__dict__", {}).values())
    for part in parts:
        yield from _models_behind(part, seen, depth + 1)


def _checksum(weight: torch.Tensor) -> str:
    with suppress(Exception):  # an offloaded or quantised weight may have no values to read
        return of_tensor(weight)
    return str(weight.shape)


class _Items(Iterator[Any]):
    def __init__(self, loads: Sequence[Load | None], cycles: bool, given: int) -> None:
        self._loads, self._cycles, self.given = loads, cycles, given

    @property
    def is_spent(self) -> bool:
        return not self._cycles and self.given >= len(self._loads)

    def __next__(self) -> Any:
        if self.is_spent:
            raise StopIteration
        load = self._loads[self.given % len(self._loads)]
        self.given += 1  # even if it cannot be read, so that its partner stays its partner
        assert load  # only those that a resume skipped are missing
        return load()


@dataclass
class _Round:
    """The samples that one call took, kept so that each other data type is made from the same."""

    source: object
    units: list[Unit]
    behind: set[str]  # the data types that were never made from the round before
    start: int  # how many items or batches this rank took before it
    data: State | None  # the source's state before it, if the source has one
    skipped: Mapping[str, int] = field(default_factory=dict)  # what was given before a resume
    is_cached: bool = False
    is_dropped: bool = False
    served: dict[str, _Items] = field(default_factory=dict)


class _Preprocessor:
    def __init__(
        self, ranks: Share, share: Share, count: int, functions: Processors, store: Store | None
    ) -> None:
        self._ranks, self._share, self._count = ranks, share, count
        self._functions, self._store = functions, store
        self._round: _Round | None = None
        self._items: _Items | None = None
        self._loaded: State | None = None  # a state that the next round is to go on from
        self._has_warned = False

    @property
    def requires_data(self) -> bool:
        """Whether the latest iterator has given its last item, or there is none yet."""
        return self._items is None or self._items.is_spent

    def state_dict(self) -> State:
        """Returns, as JSON values, how far the iterators from `consume` have been read. The data's
        own position is ahead of that, so save this in its place.

        Example: `torch.save({"step": step, "data": preprocessor.state_dict()}, path)`
        """
        if not (taken := self._round):
            return copy.deepcopy(self._loaded or {"settings": self._settings(), "start": 0})
        if taken.data is None:
            raise _UsageError(
                "the data_iterator has no position to save; consume the iterator of one of "
                "Tunebook's datasets, or of a StatefulDataLoader"
            )
        source, served = taken.source, taken.served
        state = {"settings": self._settings(), "start": taken.start + len(taken.units)}
        is_spent = bool(served) and all(items.is_spent for items in served.values())
        if is_spent and isinstance(source, Stream):
            is_between_epochs = source.is_superseded or not taken.units
            return state | {"data": (source.dataset if is_between_epochs else source).state_dict()}
        return state | {
            "start": taken.start,
            "data": copy.deepcopy(taken.data),
            "first": _first_label(taken.units),
            "given": {**taken.skipped, **{name: items.given for name, items in served.items()}},
            "is_spent": is_spent,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `consume` go on from `state`, which `state_dict` gave. It moves the data's
        iterator there too, and encodes none of the items that were given before.

        Example: `preprocessor.load_state_dict(torch.load(path)["data"])`
        """
        refuse_other_state(state, self._settings(), "start")
        self._loaded = copy.deepcopy(dict(state)) if "data" in state else None
        self._round = self._items = None

    def precompute(
        self, dataset: Bucketed, components: Mapping[str, Any], generator: Any = None
    ) -> "Encoded":
        """Encodes every item of a wrapped `dataset` now, and returns a dataset for `tb.train`.

        Each of its examples is a dict with a result for each data type. The functions get
        `components` and `generator` as in `consume`.

        Example: `tb.train(model, preprocessor.precompute(clips, {"vae": vae, "t5": t5}), loss)`
        """
        if not isinstance(dataset, Bucketed):
            raise _UsageError("give precompute what wrap_iterable_dataset_for_preprocessing gave")
        if self._share != WHOLE:
            raise _UsageError("precompute encodes all the data; give rank 0 and a world_size of 1")
        buckets = dataset.indices_by_bucket
        indices = range(sum(map(len, buckets)))
        if indices and dataset.pending(0).version() is None:
            raise _UsageError(
                'precompute encodes one crop of each item; set reshape_mode to "center_crop"'
            )
        loads = {}
        with generators_kept():
            for data_type in self._functions:
                encode = self._encoder(data_type, components, generator, dataset.seed, True)
                loads[data_type] = [encode(dataset.pending(index), str(index)) for index in indices]
        return Encoded(loads, buckets)

    def _settings(self) -> State:
        return {
            "(rank, world_size)": list(self._ranks),
            "already_sharded": self._share != self._ranks,
            "num_items": self._count,
            "processor_fn": sorted(self._functions),
            "enable_precomputation": self._store is not None,
        }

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
        if taken is None or taken.is_dropped:
            raise _UsageError("no samples are cached; consume with cache_samples=True first")
        taken.is_cached |= cache_samples
        if not taken.units and (cycles or not taken.start):
            rank, world_size = self._share
            raise TunebookError(
                f"rank {rank} of {world_size} has no items: the data has run out, or has fewer "
                "than there are ranks"
            )
        seed = taken.source.dataset.seed if isinstance(taken.source, Stream) else 0
        encode = self._encoder(data_type, components, generator, seed)
        given = 0 if data_type in taken.served else taken.skipped.get(data_type, 0)

        def encoded(number: int, unit: Unit) -> Load:
            use = f"{self._ranks[0]} {taken.start + number}"
            loads = [encode(item, f"{use} {at}") for at, item in enumerate(members(unit))]
            return partial(_load_batch, loads) if isinstance(unit, list) else loads[0]

        with generators_kept():
            loads = [
                encoded(number, unit) if cycles or number >= given else None
                for number, unit in enumerate(taken.units)
            ]
        self._items = taken.served[data_type] = _Items(loads, cycles, given)
        if drop_samples or (not taken.is_cached and taken.served.keys() >= self._functions.keys()):
            taken.is_dropped = True
        return self._items

    # Each processes this rank's next `num_items` at once. The first then gives each of them once,
    # and the second gives them round and round.
    consume = partialmethod(_process, False)
    consume_once = partialmethod(_process, True)

    def _encoder(
        self,
        data_type: str,
        components: Mapping[str, Any],
        generator: Any,
        seed: int,
        must_keep: bool = False,
    ) -> Callable[[Pending, str], Load]:
        """Returns a function that encodes an item, given a name for this use of it. A result that
        is kept is seeded by the item alone, so it is the same whenever it comes to be encoded."""
        processor = _Processor(self._functions[data_type], components, generator)
        models = f"{processor.models()} {seed}" if self._store else ""
        if self._store:
            self._store.begin_round(data_type)

        def encode(item: Pending, use: str) -> Load:
            key = processor.key(item) if self._store else None
            if key:  # which for a file has its path and times, and so is no seed
                use = item.label if item.key else key
            position = position_of(f"{data_type} {use}")
            compute = partial(processor, item, seed_of(seed, Purpose.ENCODING, position))
            if not self._store:
                return partial(copy.deepcopy, compute())  # a loop may change what it is given
            if not key and not self._has_warned:
                self._has_warned = True
                warn(
                    "with random_crop, each item is encoded again in each epoch. To encode it "
                    'once, set reshape_mode to "center_crop"'
                )
            return self._store.get_or_compute(data_type, key and key + models, compute, must_keep)

        return encode

    def _next_round(self, data_type: str, source: Iterator[Sample]) -> _Round:
        """Returns the round that another data type began from this iterator, or else a new one."""
        if not isinstance(source, Iterator):
            raise _UsageError("data_iterator should be an iterator; give iter(dataset)")
        if self._loaded:
            self._round, self._loaded = self._resumed(source, self._loaded), None
            return self._round
        before = self._round
        last = before if before and before.source is source and not before.is_dropped else None
        if last and data_type in last.behind:
            raise _UsageError(
                f'"{data_type}" missed some items that another type was made from, so they would '
                "not be paired; consume each type once before any again"
            )
        if last and data_type not in last.served:
            return last
        self._round = self._take(source, before.start + len(before.units) if before else 0)
        self._round.behind = self._functions.keys() - last.served.keys() if last else set()
        return self._round

    def _take(self, source: Iterator[Sample], start: int) -> _Round:
        data = copy.deepcopy(source.state_dict()) if hasattr(source, "state_dict") else None
        found: list[Unit] = []
        while len(found) < self._count and (unit := streams.take(source, self._share)):
            found.append(unit)
        return _Round(source, found, set(), start, data)

    def _resumed(self, source: Iterator[Sample], state: State) -> _Round:
        if isinstance(source, Stream):
            source.load_state_dict(state["data"])
        taken = self._take(source, state["start"])
        if not state.get("first"):  # it was saved between two rounds
            return taken
        if _first_label(taken.units) != state["first"]:
            raise _UsageError(
                "the data_iterator is not where this state was saved. With a StatefulDataLoader, "
                'call loader.load_state_dict(state["data"]) before iter(loader)'
            )
        if state["is_spent"]:
            return self._take(source, taken.start + len(taken.units))
        taken.skipped = state["given"]
        return taken


def _first_label(units: list[Unit]) -> str:
    return members(units[0])[0].label if units else ""


def _load_batch(loads: list[Load]) -> Any:
    return streams.batch_of([load() for load in loads])


@dataclass(frozen=True, repr=False)
class Encoded:
    """What `precompute` returns: a dataset whose examples have a result for each data type."""

    _loads: Mapping[str, Sequence[Load]]
    _buckets: list[list[int]]

    @property
    def indices_by_bucket(self) -> list[list[int]]:
        return self._buckets

    def __len__(self) -> int:
        return sum(map(len, self._buckets))

    def __getitem__(self, index: int) -> Sample:
        return {data_type: loads[index]() for data_type, loads in self._loads.items()}


class InMemoryDistributedDataPreprocessor(_Preprocessor):
    """A preprocessor that keeps its items in memory. `initialize_preprocessor` makes it."""


class PrecomputedDistributedDataPreprocessor(_Preprocessor):
    """A preprocessor that keeps its items on disk. `initialize_preprocessor` makes it."""


def initialize_preprocessor(
    rank: int,
    world_size: int,
    num_items: int,
    processor_fn: Processors,
    save_dir: str | os.PathLike[str] | None = None,
    enable_precomputation: bool = False,
    *,
    already_sharded: bool = False,
    max_bytes: int = 100 * 10**9,
) -> InMemoryDistributedDataPreprocessor | PrecomputedDistributedDataPreprocessor:
    """Returns a preprocessor that encodes `num_items` items at a time, ahead of training.

    `processor_fn` maps each data type, such as "latent", to the function that encodes it. The
    results stay in memory. With `enable_precomputation` they go into `save_dir`, and each item is
    encoded only once, up to `max_bytes` of results. It takes only the share of `rank` among
    `world_size`, unless the data is `already_sharded`.

    Example:
        preprocessor = initialize_preprocessor(0, 1, 64, {"latent": encode_video})
        latents = preprocessor.consume("latent", {"vae": vae}, iter(clips))
    """
    if not 0 <= rank < world_size or num_items < 1:
        raise _UsageError(
            f"rank {rank} of {world_size} with {num_items} items: a rank is from 0 to "
            "world_size - 1, and num_items is at least 1"
        )
    refuse_under(0, "max_bytes", max_bytes)
    ranks = rank, world_size
    arguments = ranks, WHOLE if already_sharded else ranks, num_items, processor_fn
    if not enable_precomputation:
        return InMemoryDistributedDataPreprocessor(*arguments, None)
    if save_dir is None:
        raise _UsageError("enable_precomputation needs a save_dir")
    for data_type in processor_fn:
        if not re.fullmatch(r"[\w-]+", data_type):
            raise _UsageError(
                f"{data_type!r} names files, so it should be only letters, digits, - and _"
            )
    folder = Path(os.path.expanduser(save_dir), PRECOMPUTED_DATA_DIR).absolute()
    return PrecomputedDistributedDataPreprocessor(*arguments, Store(folder, *ranks, max_bytes))
