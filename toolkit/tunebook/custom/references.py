"""Following what a user's model and functions refer to: to make a `Source` of it, or to undo what
their code does to its own state."""

import argparse
import dis
import enum
import inspect
import itertools
import math
import os
import random
import sys
import zlib
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import itemgetter
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tunebook.backends.frameworks import as_array
from tunebook.custom.blame import is_library
from tunebook.custom.fingerprints import (
    DATASET,
    LAYERS,
    Source,
    digest,
    of_tensor,
    without_addresses,
)
from tunebook.custom.source_text import meaning, nested
from tunebook.redaction import is_password

_MOST_VALUES = 20_000  # that are read for one function
# An array may hold labels, one of which is corrected. So it is read whole, up to this many numbers
# each and in all, which take about 0.1 s. A Python object in one costs as much as many numbers.
_MOST_IN_ARRAY, _MOST_IN_ARRAYS, _NUMBERS_PER_OBJECT = 1 << 22, 1 << 25, 40
_CLOCK = (1.6e9, 4e9)  # what time.time() may give
_MOST_KEYS = 64  # of a dict whose values each get a name
_MOST_TRANSFORMS = 16  # a longer list in a dataset is taken for its examples
_DEEPEST_NAME, _DEEPEST_VALUE = 4, 24
_TORCH_PARTS = ("_parameters", "_buffers", "_modules")
# What these do shows in an object's attributes, or has no part in training.
_UNUSED_METHODS: tuple[str, ...] = (
    "__init__",
    "__post_init__",
    "__repr__",
    "__eq__",
    "__hash__",
    "__replace__",
)
_UNUSED_METHODS += ("__annotate__", "__annotate_func__")  # of Python 3.14, which hold line numbers

_UNPACKING = ("GET_ITER", "DICT_MERGE", "DICT_UPDATE")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")

Name = tuple[str, ...]


class Found(NamedTuple):
    """What one function, or the model, refers to."""

    objects: list[tuple[Name, Any]]
    values: list[tuple[Name, Any]]  # numbers, texts, lists and arrays, and the names of classes


def found_in(model: Any, functions: Mapping[str, Any], datasets: Sequence[Any]) -> list[Found]:
    return [walk.found() for walk in _walks(model, functions, datasets, makes_digests=False)]


def empty_containers(function: Any) -> list[Any]:
    """Returns the lists, dicts and sets that a function refers to, and that hold nothing yet."""
    walk = _Walk((), makes_digests=False)
    walk.visit(("function",), function)
    return [
        value for _, value in walk.objects if isinstance(value, list | dict | set) and not value
    ]


def digest_of_function(function: Any, skipped: Iterable[Any] = ()) -> str:
    """Returns a digest of a function and of all that it refers to, but for what is `skipped`."""
    walk = _Walk(skipped, makes_digests=True)
    walk.visit(("function",), function)
    return digest(sorted(walk.digests().items()))


def source_of(model: Any, functions: Mapping[str, Any], datasets: Sequence[Any]) -> Source:
    """Returns the source of a model and of some functions. The model's weights and the examples
    in `datasets` have fingerprints of their own, and are left out."""
    walks = list(_walks(model, functions, datasets))
    digests = {name: each for walk in walks for name, each in walk.digests().items()}
    objects = [(".".join(name), value) for walk in walks for name, value in walk.objects]
    results = frozenset(
        name
        for name, value in objects
        if type(value) in (list, dict)
        or (name.startswith("model.") and hasattr(type(value), "__dlpack__"))
    )
    frames = frozenset(name for name, value in objects if hasattr(type(value), "iloc"))
    method = "Python {}.{}".format(*sys.version_info)
    return Source(method, digests, results=results, frames=frames)


def values_of(
    model: Any, functions: Mapping[str, Any], datasets: Sequence[Any], changing: Collection[str]
) -> list[Any]:
    """Returns the objects that the source was read from, but of the arrays only those that are
    `changing`, since the rest may be a large model's."""
    return [
        value
        for walk in _walks(model, functions, datasets, makes_digests=False)
        for name, value in walk.objects
        if not hasattr(type(value), "__dlpack__")
        or any(".".join(name[:end]) in changing for end in range(1, len(name) + 1))
    ]


def _walks(
    model: Any, functions: Mapping[str, Any], datasets: Sequence[Any], makes_digests: bool = True
) -> Iterator["_Walk"]:
    layers = list(model.named_modules())
    weights = model.parameters() if hasattr(model, "named_parameters") else ()
    buffers = model.buffers() if hasattr(model, "named_buffers") else ()
    known = [*datasets, *weights, *buffers, *(layer for _, layer in layers)]
    for name, function in functions.items():
        walk = _Walk(known, makes_digests)
        walk.visit((name,), function)
        yield walk
    walk = _Walk(known, makes_digests)
    walk.add_computed(LAYERS, lambda: without_addresses(repr(model)))
    for name, layer in layers:
        if is_user_defined(type(layer)):
            walk.visit(("model", type(layer).__name__), type(layer))
            for key, value in _public(layer).items():
                walk.visit(("model", f"{name}.{key}".removeprefix(".")), value)
            walk.objects.append((("model", name), layer))
    for _, layer in layers:
        walk.visit_layer(layer)
    yield walk
    if "data" not in functions and type(datasets[0]) not in (list, tuple):
        walk = _Walk(known[len(datasets) :], makes_digests, reads_examples=False)
        walk.visit((DATASET,), datasets[0])
        yield walk


class _Walk:
    """Follows what a function refers to: the user's own code and objects in full, and of a
    library's only the name and the public settings."""

    def __init__(
        self, skipped: Iterable[Any], makes_digests: bool, reads_examples: bool = True
    ) -> None:
        self.objects: list[tuple[Name, Any]] = []
        self._makes_digests, self._reads_examples = makes_digests, reads_examples
        self._models: set[Name] = set()
        self._unread_numbers = _MOST_IN_ARRAYS
        self._seen = {id(each): each for each in skipped}
        self._found: list[tuple[Name, Any]] = []
        self._plain: list[tuple[Name, Any]] = []
        # Long lists have a limit of their own, or the code that comes after one would not be read.
        self._is_in_bulk, self._counts = False, [0, 0]
        self._words: set[str] = set()  # the names and strings in the user's code
        self._read_whole: set[str] = set()  # the names that it loops over, or unpacks
        self._tables: dict[Name, list[str]] = {}  # the keys of each dict or object of settings
        self._collapsed: set[Name] = set()  # which get one digest for all that they hold

    def add(self, name: Name, content: Any) -> None:
        self._found.append((name, content))
        self._counts[self._is_in_bulk] += 1

    def add_computed(self, name: Name, compute: Callable[[], Any]) -> None:
        """Adds content that takes time to compute, which a walk that only lists objects spares."""
        self.add(name, compute() if self._makes_digests else None)

    def _unread(self) -> set[Name]:
        """Of a table whose keys the code spells out, only those count. So the learning rate in a
        dict of settings does not make two runs' losses differ."""
        return {
            (*name, key)
            for name, keys in self._tables.items()
            if not self._words.isdisjoint(keys) and name[-1] not in self._read_whole
            for key in keys
            if key not in self._words
        }

    def found(self) -> Found:
        unread = self._unread()

        def is_read(name: Name) -> bool:
            return unread.isdisjoint(name[:end] for end in range(1, len(name) + 1))

        def stands_alone(name: Name) -> bool:
            return self._collapsed.isdisjoint(name[:end] for end in range(1, len(name)))

        objects = [(name, value) for name, value in self.objects if is_read(name)]
        values = list(self._plain)
        for name, value in objects:
            if isinstance(value, list | tuple | os.PathLike) or hasattr(type(value), "__dlpack__"):
                values.append((name, value))
            elif isinstance(value, type) and name[-1] == "class":
                values.append((name, value.__name__))
            elif inspect.isroutine(value) and (called := getattr(value, "__name__", "")):
                is_renamed = called not in (name[-1], "<lambda>") and len(name) > 1
                values += [(name, called)] if is_renamed else []
        return Found(objects, [(k, v) for k, v in values if stands_alone(k) and is_read(k)])

    def digests(self) -> dict[str, str]:
        unread, grouped = self._unread(), defaultdict(list)
        for name, content in self._found:
            starts = [name[:end] for end in range(1, len(name) + 1)]
            if unread.isdisjoint(starts):
                whole = next((each for each in starts if each in self._collapsed), name)
                grouped[".".join(whole[:_DEEPEST_NAME])].append((name, content))
        # A dict that was made from a set has another order in each process.
        return {k: digest(sorted(found, key=itemgetter(0)))[:8] for k, found in grouped.items()}

    def visit_layer(self, layer: Any) -> None:
        """Follows what a layer's `repr` leaves out, such as a hook, a config or peft's scaling."""
        name, attributes = (*LAYERS, type(layer).__name__), vars(layer)
        settings = {k: v for k, v in _public(layer).items() if not _is_path(v)}
        private = {k: v for k, v in attributes.items() if k[0] == "_" and _is_plain(v)}
        private.pop("_training", None)
        if is_user_defined(type(layer)):  # whose public values have been read
            settings = private
        elif isinstance(layer, dict):  # MLX keeps its settings private
            settings |= private
        settings["forward"] = attributes.get("forward", getattr(type(layer), "forward", None))
        self._visit_all(name, settings)
        for holder in (layer, *attributes.get("_parameters", {}).values()):
            hooks = [getattr(holder, key, None) or {} for key in _HOOKS]
            for hook in (each for table in hooks for each in table.values()):
                # transformers adds its own when it is first asked for hidden states.
                if not (isinstance(hook, FunctionType) and is_library(hook.__code__.co_filename)):
                    self.visit((*name, "hooks"), hook)
        for key in sorted(attributes.get("_non_persistent_buffers_set", ())):
            with suppress(Exception):  # None, or sparse
                # Such a buffer is computed as the model is made, and machines round differently.
                self.add_computed((*name, key), partial(of_tensor, getattr(layer, key), "bfloat16"))

    def visit(self, name: Name, value: Any) -> None:
        is_spent = self._counts[self._is_in_bulk] > _MOST_VALUES
        if value is None or is_spent or len(name) > _DEEPEST_VALUE:
            return
        if isinstance(value, float) and _CLOCK[0] < value < _CLOCK[1] and not value.is_integer():
            self.add(name, "a time")
        elif isinstance(value, str | bytes | int | float | complex | enum.Enum):
            # The digest of a password could be guessed.
            is_secret = isinstance(value, str) and is_password(name[-1])
            self.add(name, "a secret" if is_secret else repr(value))
            self._plain.append((name, str(value) if isinstance(value, enum.Enum) else value))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            try:
                if self._reads_examples or not _may_hold_examples(value):
                    self.objects.append((name, value))
                    self._visit_object(name, value)
            except Exception:  # such as a sparse tensor, or a proxy that is not connected
                self.add(name, type(value).__name__)

    def _visit_object(self, name: Name, value: Any) -> None:
        if isinstance(value, type):
            self.add(name, value.__qualname__)
            for owner in filter(is_user_defined, value.__mro__):
                self._visit_all(name, _members(owner))
        elif isinstance(value, ModuleType):
            self.add(name, value.__name__)
            if is_user_defined(value):
                self._visit_all(name, {k: v for k, v in vars(value).items() if k in self._words})
        elif isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            self._visit_function(name, value)
        elif isinstance(value, MethodType):
            self._visit_all(name, {"function": value.__func__, "self": value.__self__})
        elif isinstance(value, partial):
            self._visit_all(name, {"function": value.func, "args": value.args, **value.keywords})
        elif hasattr(value, "__dlpack__"):
            self.add_computed(name, partial(self._array_digest, name, value))
        elif hasattr(type(value), "iloc") and value.ndim == 1:  # a Series of pandas
            self.add_computed(name, lambda: self._array_digest(name, value.to_numpy()))
        elif hasattr(type(value), "iloc"):
            self._visit_table(name, dict(value.items()))
        elif isinstance(value, list | tuple):
            self._collapsed.add(name)
            self.add(name, len(value))
            self._visit_all(name, dict(zip(range(_MOST_VALUES), value, strict=False)))
        elif isinstance(value, set | frozenset):
            self.add_computed(name, partial(digest, value))
        elif isinstance(value, dict) and "PATH" in value and value["PATH"] == os.getenv("PATH"):
            self.add(name, "a copy of the environment")
        elif isinstance(value, dict) and not callable(value):
            self.add(name, len(value))
            self._visit_table(name, value)
        elif isinstance(value, np.random.Generator):
            seed = getattr(value.bit_generator.seed_seq, "entropy", None)
            self.add(name, seed if isinstance(seed, int) and seed < 1 << 64 else "unseeded")
        elif hasattr(type(value), "initial_seed"):  # torch's generator
            self.add(name, value.initial_seed())
        elif "__wrapped__" in getattr(value, "__dict__", ()):  # by a library's decorator
            self.visit(name, value.__wrapped__)
        elif inspect.isroutine(value):
            self.add(name, getattr(value, "__qualname__", ""))
        else:
            self._visit_instance(name, value)

    def _visit_function(self, name: Name, function: FunctionType) -> None:
        codes = list(nested(function.__code__))
        constants = [[e for e in code.co_consts if not inspect.iscode(e)] for code in codes]
        self.add_computed(name, lambda: digest(meaning(function.__code__)))
        names = [each for code in codes for each in code.co_names]
        self._words.update(names, (c for group in constants for c in group if isinstance(c, str)))
        self._read_whole.update(_read_whole(codes))
        used = {each: function.__globals__[each] for each in _globals(codes, function.__globals__)}
        for key, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                used[key] = cell.cell_contents
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        used |= {each.name: each.default for each in parameters if each.default is not each.empty}
        self._visit_all(name, used)

    def _array_digest(self, name: Name, array: Any) -> object:
        has_objects = isinstance(array, np.ndarray) and array.dtype.kind not in "biufc"
        cost = math.prod(array.shape) * (_cost_of_object(array) if has_objects else 1)
        is_weight = array.ndim > 1 and self._is_in_a_model(name)
        if not is_weight and cost <= min(_MOST_IN_ARRAY, self._unread_numbers):
            self._unread_numbers -= cost
            whole = digest(array) if has_objects else zlib.crc32(as_array(array).tobytes())
            return tuple(array.shape), whole
        if has_objects:
            return digest(array.ravel()[:: cost * 4 // _MOST_IN_ARRAY + 1])
        return of_tensor(array)

    def _is_in_a_model(self, name: Name) -> bool:
        return not self._models.isdisjoint(name[:end] for end in range(len(name)))

    def _visit_instance(self, name: Name, value: Any) -> None:
        self.visit((*name, "class"), type(value))
        if not hasattr(value, "__dict__"):
            self.add(name, without_addresses(repr(value)))
        elif hasattr(value, "named_modules"):  # a criterion, or a second model
            parts = value if isinstance(value, dict) else {}  # where MLX keeps them
            for key in _TORCH_PARTS:
                parts = {**parts, **vars(value).get(key, {})}
            if not self._is_in_a_model(name):
                self.add((*name[:-1], f"{name[-1]}.training"), value.training)
            self._models.add(name)
            if len(parts) > 2:
                self._collapsed.add(name)
            self._visit_all(name, {**_public(value), **parts})
        elif is_user_defined(type(value)) or isinstance(
            value, SimpleNamespace | argparse.Namespace
        ):
            self._visit_table(name, vars(value))
        else:
            self._visit_all(name, {k: v for k, v in _public(value).items() if _is_setting(v)})

    def _visit_table(self, name: Name, table: Mapping[Any, Any]) -> None:
        if len(table) > _MOST_KEYS:
            self._collapsed.add(name)
        elif all(isinstance(key, str) for key in table):
            self._tables[name] = list(table)
        self._visit_all(name, table)

    def _visit_all(self, name: Name, parts: Mapping[Any, Any]) -> None:
        outside = self._is_in_bulk
        self._is_in_bulk |= name in self._collapsed and len(parts) > _MOST_KEYS
        for key, value in list(parts.items())[:_MOST_VALUES]:
            self.visit((*name, without_addresses(str(key))[:40]), value)
        self._is_in_bulk = outside


def _cost_of_object(array: np.ndarray) -> int:
    """Returns as how many numbers each of an array's objects counts, to judge by its first."""
    first = next(iter(array.flat), None)
    if isinstance(first, list | tuple | dict):
        return _NUMBERS_PER_OBJECT * (1 + len(first))
    return _NUMBERS_PER_OBJECT + (len(first) // 4 if isinstance(first, str | bytes) else 0)


def _read_whole(codes: Iterable[CodeType]) -> Iterator[str]:
    """Yields each name that the code uses as in `name.items()`, `for key in name` or `**name`."""
    for code in codes:
        for step, following in itertools.pairwise(dis.get_instructions(code)):
            is_method = following.argval in ("keys", "values", "items")
            if isinstance(step.argval, str) and (is_method or following.opname in _UNPACKING):
                yield step.argval


def used_globals(function: FunctionType) -> list[str]:
    """Returns the global names that a function uses, also in its inner functions."""
    return _globals(nested(function.__code__), function.__globals__)


def assigned_globals(function: FunctionType) -> list[str]:
    """Returns the names that a function declares `global`, and gives a value."""
    return _globals(nested(function.__code__), function.__globals__, "STORE_GLOBAL")


def _globals(
    codes: Iterable[CodeType], defined: Mapping[str, Any], use: str = "_GLOBAL"
) -> list[str]:
    """Returns the global names that the code uses. `co_names` has its attributes too."""
    steps = (step for code in codes for step in dis.get_instructions(code))
    return [e.argval for e in steps if e.opname.endswith(use) and e.argval in defined]


def _members(owner: type) -> dict[str, Any]:
    """Returns the methods of a class, and its constants."""
    found = {}
    for key, member in vars(owner).items():
        member = member.fget if isinstance(member, property) else member
        member = getattr(member, "__func__", member)  # of a static method or a class method
        is_constant = not key.startswith("_") and not inspect.ismemberdescriptor(member)
        if key not in _UNUSED_METHODS and (is_constant or inspect.isfunction(member)):
            found[key] = member
    return found


def _public(value: Any) -> dict[str, Any]:
    return {k: v for k, v in vars(value).items() if not k.startswith("_") and k != "training"}


def _is_setting(value: Any) -> bool:
    """Whether an attribute of a library's object says what the object does. Its dicts and paths are
    bookkeeping, and another object may lead anywhere, as a logger's manager does."""
    if callable(value) or hasattr(value, "__dlpack__"):
        return True
    is_torchs = type(value).__module__.startswith("torch.utils.data.")  # within a DataLoader
    is_dataset = hasattr(type(value), "__getitem__") and (is_torchs or is_user_defined(type(value)))
    return is_dataset or not (
        _is_path(value) or isinstance(value, dict) or hasattr(value, "__dict__")
    )


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isabs(value)


def _is_plain(value: Any) -> bool:
    return isinstance(value, str | int | float | tuple | FunctionType)


def _may_hold_examples(value: Any) -> bool:
    is_long = isinstance(value, list | tuple | dict | set) and len(value) > _MOST_TRANSFORMS
    return is_long or hasattr(type(value), "__array__") or hasattr(type(value), "__dlpack__")


def is_generator(value: Any) -> bool:
    is_numpys = isinstance(value, np.random.Generator | np.random.RandomState)
    return is_numpys or type(value) is random.Random or hasattr(type(value), "initial_seed")


def is_user_defined(owner: type | ModuleType) -> bool:
    """Whether a class or a module is the user's. A notebook's has no file, nor has a built-in."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    if module is None or module.__name__ == "__main__":
        return True
    path = vars(module).get("__file__")
    return bool(path) and not is_library(str(path))


@contextmanager
def kept(values: Iterable[Any]) -> Iterator[None]:
    """Afterwards, each of these objects holds what it holds now."""
    with ExitStack() as stack:
        for value in values:
            for undo in _undoing(value):
                stack.callback(undo)
        yield


def _undoing(value: Any) -> Iterator[Callable[[], object]]:
    value_class = type(value)
    attributes = vars(value) if value_class.__dictoffset__ else None
    if isinstance(value, list | deque | set) or (isinstance(value, dict) and not callable(value)):
        yield _refilling(value)
    elif isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
        names = value.__globals__
        yield partial(names.update, {key: names[key] for key in assigned_globals(value)})
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                yield partial(setattr, cell, "cell_contents", cell.cell_contents)
    elif isinstance(value, np.ndarray) and value.flags.writeable:
        yield partial(np.copyto, value, value.copy())
    elif hasattr(value_class, "copy_"):  # a torch tensor
        yield partial(lambda was: value.data.copy_(was), value.detach().to("cpu", copy=True))
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState) or hasattr(value_class, "initial_seed"):
        yield partial(value.set_state, value.get_state())
    elif value_class is random.Random:
        yield partial(value.setstate, value.getstate())
    elif hasattr(value_class, "named_modules") and isinstance(value, dict):  # a layer of MLX
        yield from map(_refilling, (value, vars(value)))
    elif (hasattr(value_class, "named_modules") or is_user_defined(value_class)) and isinstance(
        attributes, dict
    ):
        yield _refilling(attributes)


def _refilling(holder: Any) -> Callable[[], None]:
    def content() -> list[Any]:
        return [*holder, *holder.values()] if isinstance(holder, dict) else list(holder)

    before, keys = content(), list(holder)

    def refill() -> None:
        if list(map(id, content())) == list(map(id, before)):
            return
        holder.clear()
        if isinstance(holder, dict):
            for key, each in zip(keys, before[len(keys) :], strict=True):
                holder[key] = each
        elif isinstance(holder, set):
            holder.update(before)
        else:
            holder.extend(before)

    return refill
