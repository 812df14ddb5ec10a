"""The paths in a config. A setting may hold none, one, or several, as `controls` does."""

from collections.abc import Collection, Sequence
from typing import Any, TypeVar

from tunebook.training.config import Role, TrainingConfig

_Item = TypeVar("_Item")


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Returns each item of a value that is None, one item, or a list of them."""
    if isinstance(value, list | tuple):
        return tuple(value)
    return () if value is None else (value,)


def one_or_tuple(items: Sequence[_Item]) -> _Item | tuple[_Item, ...]:
    """Returns items as they are stored: one stands alone."""
    return items[0] if len(items) == 1 else tuple(items)


def config_paths(
    config: TrainingConfig, keys: Collection[str] | None = None
) -> list[tuple[str, Any]]:
    """Returns the key and the path of each file or folder that a config names, or that these of
    its keys do. A model's path may be a name on the hub."""
    return [
        (key, path)
        for key in config.keys_with(Role.PATH)
        if keys is None or key in keys
        for path in as_tuple(getattr(config, key))
    ]


def paths_in_words(value: Any) -> str:
    """Returns a setting's paths as a message gives them."""
    return ", ".join(map(str, as_tuple(value))) or "None"
