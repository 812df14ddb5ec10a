"""A user's code for people to read: the text of what `references` finds, with no secret in it."""

import inspect
import math
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from tunebook.custom.blame import is_library
from tunebook.custom.fingerprints import LAYERS, without_addresses
from tunebook.custom.references import Found, Name, is_user_defined
from tunebook.custom.source_text import definition
from tunebook.redaction import HIDDEN, is_password, redact, redact_source, redact_value
from tunebook.runs.provenance import Provenance
from tunebook.values import as_json

_MOST_CHARACTERS, _MOST_ENTRIES = 50_000, 200  # of a text; of texts, and of values
_MOST_ITEMS, _LONGEST_VALUE = 16, 500  # of a list that is a setting, and not the data
_SHORTEST_FROM_ENVIRONMENT = 8  # a shorter text may be there by chance
_NO_TEXT = "# Its text was not at hand, or its file was edited after it had been imported."


def provenance_of(model: Any, walks: Iterable[Found]) -> Provenance:
    source, values, libraries = dict[str, str](), dict[str, Any](), dict[str, str]()
    for found in walks:
        functions = {name for name, value in found.objects if isinstance(value, FunctionType)}
        for name, value in found.objects:
            if entry := _text_of(name, value):
                _add(source, entry[0], name, redact_source(entry[1][:_MOST_CHARACTERS]))
            libraries |= _version_of(value)
        for name, value in found.values:
            if name[: len(LAYERS)] != LAYERS:  # which the model's `repr` has
                # It goes by what the innermost function that reads it calls it.
                start = max((n for n in range(len(name)) if name[:n] in functions), default=0)
                with suppress(ValueError):
                    _add(values, ".".join(name[start:]), name, _plain(name[start:], value))
    _add(source, "model", LAYERS, redact_source(without_addresses(repr(model))[:_MOST_CHARACTERS]))
    return Provenance(source, values, libraries=libraries)


def _add(entries: dict[str, Any], short_name: str, name: Name, value: Any) -> None:
    """Two things that go by one name, as in two modules, both stay."""
    key = short_name if entries.get(short_name, value) == value else ".".join(name)
    if len(entries) < _MOST_ENTRIES:
        entries.setdefault(redact(key), value)


def _text_of(name: Name, value: Any) -> tuple[str, str] | None:
    """Returns the name and the text of a user's function or class. A method is in its class."""
    if isinstance(value, type) and is_user_defined(value):
        members = (getattr(member, "__func__", member) for member in vars(value).values())
        for member in filter(inspect.isfunction, members):
            if (found := definition(inspect.unwrap(member).__code__)) and found.class_text:
                return value.__name__, found.class_text
    if not isinstance(value, FunctionType) or is_library(value.__code__.co_filename):
        return None
    found = definition(value.__code__)
    *outer, own_name = value.__code__.co_qualname.split(".")
    if outer and outer[-1] != "<locals>" and (not found or found.class_text):
        return outer[-1], found.class_text if found and found.class_text else _NO_TEXT
    is_called_by_place = len(name) == 1 or own_name == "<lambda>"
    return name[-1] if is_called_by_place else own_name, found.text if found else _NO_TEXT


def _plain(name: Name, value: Any) -> Any:
    """Returns a value as it is stored. Raises ValueError for one that is not plain."""
    is_array = hasattr(value, "__dlpack__")
    if is_array and math.prod(value.shape) > _MOST_ITEMS:
        raise ValueError("it is data")
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value)
    if isinstance(value, list | tuple | Mapping) and len(value) > _MOST_ITEMS:
        raise ValueError("it is data")
    if isinstance(value, list | tuple) and not all(_is_small(item) for item in value):
        raise ValueError("it is data")
    plain = redact_value(
        next(filter(is_password, name), name[-1]), _without_environment(as_json(value))
    )
    text = plain if isinstance(plain, str) else repr(plain)
    return plain if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"


def _is_small(item: Any) -> bool:
    is_few = isinstance(item, list | tuple) and len(item) <= _MOST_ITEMS
    return all(isinstance(part, str | int | float | None) for part in (item if is_few else [item]))


def _without_environment(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_without_environment, value))
    is_long = isinstance(value, str) and len(value) >= _SHORTEST_FROM_ENVIRONMENT
    return HIDDEN if is_long and value in os.environ.values() else value


def _version_of(value: Any) -> dict[str, str]:
    """Returns the version of the library that a module, a class or a function comes from."""
    if not isinstance(value, ModuleType | type | FunctionType):
        return {}
    name = value.__name__ if isinstance(value, ModuleType) else str(value.__module__)
    package = name.partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", None)
    is_listed = isinstance(version, str) and package not in sys.stdlib_module_names
    return {package: str(version)} if is_listed else {}
