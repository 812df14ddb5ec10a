"""The plain attributes beside a layer's buffers, such as the length for which it has cached a
table. A checkpoint that held the table without its length would resume with the two out of step."""

import json
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.training.task import Arrays

KEY = "__dict__"  # after a layer's path, the name of its attributes in a checkpoint
_MODES = ("training", "_training")  # torch's and MLX's
Layers = Mapping[str, Mapping[str, Any]]  # each layer's attributes, by their name in a checkpoint


def name_of(path: str) -> str:
    return f"{path}.{KEY}".removeprefix(".")


def changed(
    first: Layers,
    now: Layers,
    buffers: Collection[str],
    held: Arrays,
    describe: Callable[[Any], dict[str, Any]] | None = None,
) -> Arrays:
    """Returns, for each layer that owns one of `buffers`, the attributes that are not what they
    were at first or that an earlier checkpoint `held`. `describe` gives a tensor as JSON, or raises
    TypeError. If one of them cannot be stored, none is, so that the layer computes all again.

    A float is no length but a setting, such as an annealed temperature, which its user may edit."""
    found = {}
    for name in sorted({name_of(each.rpartition(".")[0]) for each in buffers} & now.keys()):
        before, earlier = first.get(name, {}), _read(held[name]) if name in held else {}
        keys = [
            key
            for key, value in now[name].items()
            if key not in _MODES
            and not isinstance(value, float)
            and (key in earlier or key not in before or not _is_same(before[key], value))
        ]
        with suppress(TypeError):
            entries = {key: {"now": _plain(now[name][key], describe)} for key in keys}
            for key, entry in entries.items():
                if key in earlier:
                    entries[key] = earlier[key] | entry
                elif key in before:
                    entry["first"] = _plain(before[key], describe)
            if entries:
                found[name] = _written(entries)
    return found


def at_start(stored: Arrays) -> Arrays:
    """Returns a checkpoint's attributes with the values that they had before step 1. They belong
    with the first buffers, where a trained model is set back."""
    return {
        name: _written(
            {k: {"now": v["first"]} if "first" in v else {} for k, v in _read(array).items()}
        )
        for name, array in stored.items()
    }


def keys_of(array: NDArray[Any]) -> list[str]:
    return list(_read(array))


def assign(layer: Any, array: NDArray[Any], make: Callable[[dict[str, Any]], Any] = dict) -> None:
    """Gives a layer its stored attributes. `make` gives a tensor from its description."""

    def value_of(stored: Any) -> Any:
        if isinstance(stored, list):
            return tuple(map(value_of, stored))
        return make(stored) if isinstance(stored, dict) else stored

    for key, entry in _read(array).items():
        if "now" in entry:
            setattr(layer, key, value_of(entry["now"]))
        elif key in vars(layer) or (isinstance(layer, dict) and key in layer):  # as in MLX
            delattr(layer, key)


def _read(array: NDArray[Any]) -> dict[str, dict[str, Any]]:
    """Returns each attribute's value "now" and at "first". It lacks one where the layer did."""
    entries: dict[str, dict[str, Any]] = json.loads(array.tobytes())
    return entries


def _written(entries: Mapping[str, Mapping[str, Any]]) -> NDArray[np.uint8]:
    return np.frombuffer(json.dumps(entries, sort_keys=True).encode(), np.uint8)


def _plain(value: Any, describe: Callable[[Any], dict[str, Any]] | None) -> Any:
    if isinstance(value, tuple):
        return [_plain(each, describe) for each in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if describe is None:
        raise TypeError(type(value))
    return describe(value)


def _is_same(one: Any, other: Any) -> bool:
    """A number or a shape that is computed again is another object."""
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(_is_same, one, other))
    is_plain = type(one) is type(other) and isinstance(one, int | float | str)
    return one is other or (is_plain and one == other)
