"""Undoing what a user's code does to its own state, such as a counter, a history or a teacher's
moving average, while it is called for a check and not for training."""

import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from tunebook.custom.blame import is_library
from tunebook.custom.references import assigned_globals, is_own


@contextmanager
def kept(values: Iterable[Any]) -> Iterator[None]:
    """Afterwards, each of these objects holds what it holds now."""
    with ExitStack() as stack:
        for value in values:
            for undo in _undoing(value):
                stack.callback(undo)
        yield


def _undoing(value: Any) -> Iterator[Callable[[], object]]:
    kind = type(value)
    attributes = vars(value) if kind.__dictoffset__ else None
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
    elif hasattr(kind, "copy_"):  # a torch tensor
        yield partial(lambda was: value.data.copy_(was), value.detach().to("cpu", copy=True))
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState) or hasattr(kind, "initial_seed"):
        yield partial(value.set_state, value.get_state())
    elif kind is random.Random:
        yield partial(value.setstate, value.getstate())
    elif hasattr(kind, "named_modules") and isinstance(value, dict):  # a layer of MLX
        yield from map(_refilling, (value, vars(value)))
    elif (hasattr(kind, "named_modules") or is_own(kind)) and isinstance(attributes, dict):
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
