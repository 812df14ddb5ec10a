"""Digests of a user's code and of the values that it reads, by name. They say what was edited.
Whether an edit changes any result is for `replay.py` to say."""

import argparse
import dis
import enum
import inspect
import json
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from tunebook.custom.blame import is_library
from tunebook.custom.fingerprints import digest, of_tensor
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS

# Names the values that the code itself was seen to change, such as a counter or a cache.
CHANGING = f"{INPUTS}/changing.json"
_MOST_VALUES = 20_000  # that are read for one function
_MOST_KEYS = 64  # of a dict whose values each get a name
_DEEPEST_NAME, _DEEPEST_VALUE = 4, 24
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_TORCH_PARTS = ("_parameters", "_buffers", "_modules")
# What these do shows in an object's attributes, or has no part in training.
_UNUSED_METHODS = ("__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__replace__")

_Name = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """Two are equal if neither has an edit that the other lacks."""

    method: str  # digests compare only if it is the same, since each Python has its own bytecode
    digests: Mapping[str, str]  # by names such as "loss.criterion.label_smoothing"
    changing: frozenset[str] = frozenset()

    def edits(self, other: "Source") -> list[str]:
        """Returns the names that differ, but for those within another that does."""
        names = dict.fromkeys([*self.digests, *other.digests])
        differing = [name for name in names if self.digests.get(name) != other.digests.get(name)]
        ignored = self.changing | other.changing
        edited = {name for name in differing if ignored.isdisjoint([name, *_holders(name)])}
        return [name for name in differing if name in edited and edited.isdisjoint(_holders(name))]

    def part(self, root: str) -> "Source":
        """Returns what belongs to one argument of `tb.train`."""
        own = {k: v for k, v in self.digests.items() if k.partition(".")[0] == root}
        return Source(self.method, own, self.changing)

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


def _holders(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def stored_source(facts: Mapping[str, Any], folder: Path) -> Source:
    """Returns the source that a run recorded."""
    code = facts["code"]
    return Source(code["method"], code["digests"], _read_changing(folder).union(code["changing"]))


def note_changing(folder: Path, names: Iterable[str]) -> None:
    known = _read_changing(folder)
    if not known.issuperset(names):
        atomic.write(folder / CHANGING, json.dumps(sorted(known.union(names))).encode())


def _read_changing(folder: Path) -> frozenset[str]:
    with suppress(OSError, ValueError, TypeError):
        return frozenset(map(str, json.loads((folder / CHANGING).read_bytes())))
    return frozenset()


def source_of(model: Any, functions: Mapping[str, Any], skipped: Iterable[Any]) -> Source:
    """Returns the source of a model and of some functions. The model's weights and the `skipped`
    objects have fingerprints of their own, and are left out."""
    layers = list(model.named_modules())
    weights = model.parameters() if hasattr(model, "named_parameters") else ()
    buffers = model.buffers() if hasattr(model, "named_buffers") else ()
    known = [*skipped, *weights, *buffers, *(layer for _, layer in layers)]
    digests: dict[str, str] = {}
    for name, function in functions.items():
        walk = _Walk(known)
        walk.visit((name,), function)
        digests |= walk.digests()
    walk = _Walk(known)
    walk.add(("model", "layers"), _ADDRESS.sub("", repr(model)))
    for name, layer in layers:
        if _is_own(type(layer)):
            walk.visit(("model", type(layer).__name__), type(layer))
            for key, value in _public(layer).items():
                walk.visit(("model", f"{name}.{key}".removeprefix(".")), value)
    return Source("Python {}.{}".format(*sys.version_info), digests | walk.digests())


class _Walk:
    """Follows what a function refers to: the user's own code and objects in full, and of a
    library's only the name and the public settings."""

    def __init__(self, skipped: Iterable[Any]) -> None:
        self._seen = {id(each): each for each in skipped}
        self._found: list[tuple[_Name, Any]] = []
        self._words: set[str] = set()  # the names and strings in the user's code
        self._tables: dict[_Name, list[str]] = {}  # the keys of each dict or object of settings
        self._collapsed: set[_Name] = set()  # which get one digest for all that they hold

    def add(self, name: _Name, content: Any) -> None:
        self._found.append((name, content))

    def digests(self) -> dict[str, str]:
        """Of a table whose keys the code spells out, only those count. So the learning rate in a
        dict of settings does not make two runs' losses differ."""
        unread = {
            (*name, key)
            for name, keys in self._tables.items()
            if not self._words.isdisjoint(keys)
            for key in keys
            if key not in self._words
        }
        grouped = defaultdict(list)
        for name, content in self._found:
            starts = [name[:end] for end in range(1, len(name) + 1)]
            if unread.isdisjoint(starts):
                whole = next((each for each in starts if each in self._collapsed), name)
                grouped[".".join(whole[:_DEEPEST_NAME])].append(content)
        return {name: digest(contents)[:8] for name, contents in grouped.items()}

    def visit(self, name: _Name, value: Any) -> None:
        if len(self._found) > _MOST_VALUES or len(name) > _DEEPEST_VALUE:
            return
        if isinstance(value, str | bytes | int | float | complex | enum.Enum | None):
            self.add(name, repr(value))
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            try:
                self._visit_object(name, value)
            except Exception:  # such as a sparse tensor, or a proxy that is not connected
                self.add(name, type(value).__name__)

    def _visit_object(self, name: _Name, value: Any) -> None:
        if isinstance(value, type):
            self.add(name, value.__qualname__)
            for owner in filter(_is_own, value.__mro__):
                self._visit_all(name, _members(owner))
        elif isinstance(value, ModuleType):
            self.add(name, value.__name__)
            if _is_own(value):
                self._visit_all(name, {k: v for k, v in vars(value).items() if k in self._words})
        elif isinstance(value, FunctionType) and not is_library(value.__code__.co_filename):
            self._visit_function(name, value)
        elif isinstance(value, MethodType):
            self._visit_all(name, {"function": value.__func__, "self": value.__self__})
        elif isinstance(value, partial):
            self._visit_all(name, {"function": value.func, "args": value.args, **value.keywords})
        elif hasattr(value, "__dlpack__"):
            self.add(name, of_tensor(value))
        elif isinstance(value, list | tuple):
            self._collapsed.add(name)
            self.add(name, len(value))
            self._visit_all(name, dict(zip(range(_MOST_VALUES), value, strict=False)))
        elif isinstance(value, set | frozenset):
            self.add(name, digest(value))
        elif isinstance(value, dict) and not callable(value):
            self.add(name, len(value))
            self._visit_table(name, value)
        elif "__wrapped__" in getattr(value, "__dict__", ()):  # by a library's decorator
            self.visit(name, value.__wrapped__)
        elif inspect.isroutine(value):
            self.add(name, getattr(value, "__qualname__", ""))
        else:
            self._visit_instance(name, value)

    def _visit_function(self, name: _Name, function: FunctionType) -> None:
        codes = list(_nested(function.__code__))
        constants = [[e for e in code.co_consts if not inspect.iscode(e)] for code in codes]
        self.add(name, digest([[(code.co_code, code.co_names) for code in codes], constants]))
        names = [each for code in codes for each in code.co_names]
        self._words.update(names, (e for own in constants for e in own if isinstance(e, str)))
        used = {each: function.__globals__[each] for each in _globals(codes, function.__globals__)}
        for key, cell in zip(codes[0].co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it has no value yet
                used[key] = cell.cell_contents
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        used |= {each.name: each.default for each in parameters if each.default is not each.empty}
        self._visit_all(name, used)

    def _visit_instance(self, name: _Name, value: Any) -> None:
        self.visit((*name, "class"), type(value))
        if not hasattr(value, "__dict__"):
            self.add(name, _ADDRESS.sub("", repr(value)))
        elif hasattr(value, "named_modules"):  # a criterion, or a second model
            parts = value if isinstance(value, dict) else {}  # where MLX keeps them
            for key in _TORCH_PARTS:
                parts = {**parts, **vars(value).get(key, {})}
            if len(parts) > 2:
                self._collapsed.add(name)
            self._visit_all(name, {**_public(value), **parts})
        elif _is_own(type(value)) or isinstance(value, SimpleNamespace | argparse.Namespace):
            self._visit_table(name, vars(value))
        else:
            self._visit_all(name, {k: v for k, v in _public(value).items() if _is_setting(v)})

    def _visit_table(self, name: _Name, table: Mapping[Any, Any]) -> None:
        if len(table) > _MOST_KEYS:
            self._collapsed.add(name)
        elif all(isinstance(key, str) for key in table):
            self._tables[name] = list(table)
        self._visit_all(name, table)

    def _visit_all(self, name: _Name, parts: Mapping[Any, Any]) -> None:
        for key, value in list(parts.items())[:_MOST_VALUES]:
            self.visit((*name, _ADDRESS.sub("", str(key))[:40]), value)


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in filter(inspect.iscode, code.co_consts):
        yield from _nested(constant)


def _globals(codes: Iterable[CodeType], defined: Mapping[str, Any]) -> list[str]:
    """Returns the global names that the code uses. `co_names` has its attributes too."""
    steps = (step for code in codes for step in dis.get_instructions(code))
    return [e.argval for e in steps if e.opname.endswith("_GLOBAL") and e.argval in defined]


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
    is_path = isinstance(value, str | os.PathLike) and os.path.isabs(value)
    return not (is_path or isinstance(value, dict) or hasattr(value, "__dict__"))


def _is_own(owner: type | ModuleType) -> bool:
    """Whether a class or a module is the user's. A notebook's has no file, nor has a built-in."""
    module = sys.modules.get(owner.__module__) if isinstance(owner, type) else owner
    if module is None or module.__name__ == "__main__":
        return True
    path = vars(module).get("__file__")
    return bool(path) and not is_library(str(path))
