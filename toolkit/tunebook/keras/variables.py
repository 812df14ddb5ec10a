"""A Keras model's state as plain arrays, so that a run's checkpoints hold no code."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tunebook.adapters.adapter import KERAS
from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Arrays, State
from tunebook.store.reader import RunReader


def is_legacy(model: Any) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__)


def learning_rate(optimizer: Any) -> float:
    rate = getattr(optimizer, "learning_rate", 0)
    return number(rate(optimizer.iterations) if callable(rate) else rate)


def number(value: Any) -> float:
    """NumPy cannot read a variable that is mirrored among workers."""
    return float(value.numpy() if hasattr(value, "numpy") else value)


def describe(model: Any) -> dict[str, Any]:
    """The settings that Keras can tell, for comparing runs."""
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    rate = optimizer.get_config().get("learning_rate", 0) if optimizer else 0
    return {
        "optimizer": type(optimizer).__name__,
        "learning_rate": rate["class_name"] if isinstance(rate, dict) else float(f"{rate:.6g}"),
        "loss": _name(getattr(model, "loss", None)),
    }


def _name(loss: Any) -> str:
    if isinstance(loss, dict | list | tuple):
        return ", ".join(map(_name, loss.values() if isinstance(loss, dict) else loss))
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


def read(model: Any) -> State:
    """Under a distribution strategy, every worker must call this."""
    return State(_arrays(_of_model(model)), _arrays(_of_optimizer(model)), {})


def restore(model: Any, state: State, source: str) -> None:
    """Changes nothing unless all of it fits."""
    pairs = _paired(_of_model(model), state.weights, source, "model")
    with _scope(model):
        optimizer = model.optimizer
        if hasattr(optimizer, "_create_all_weights"):  # tf-keras's older optimizers
            optimizer._create_all_weights(model.trainable_variables)
        elif optimizer and not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
            getattr(optimizer, "_optimizer", optimizer).build(model.trainable_variables)
    _assign(pairs + _paired(_of_optimizer(model), state.optimizer, source, "optimizer"))


def load_weights(model: Any, run: str | os.PathLike[str], step: int | None = None) -> None:
    """Give a built model the weights of a run's checkpoint, by default the newest."""
    adapter = RunReader(run).adapter(step)
    if adapter.family != KERAS:
        raise TunebookError(f"{os.fspath(run)}: is not a run of a Keras model")
    _assign(_paired(_of_model(model), adapter.weights, adapter.name, "model"))


def _of_model(model: Any) -> list[Any]:
    """In Keras 3, these include the state of dropout's generators. A vocabulary is left out."""
    return [each for each in model.variables if hasattr(each, "assign")]


def _of_optimizer(model: Any) -> list[Any]:
    optimizer = model.optimizer
    own = getattr(optimizer, "variables", [])
    found = list(own() if callable(own) else own)
    rate = getattr(optimizer, "learning_rate", None)  # which a callback may have lowered
    return found + [rate] * (hasattr(rate, "assign") and not any(rate is each for each in found))


def _arrays(variables: Sequence[Any]) -> Arrays:
    """Numbered, since Keras names the same layer differently each time that it is made."""
    arrays = {}
    for at, variable in enumerate(variables):
        array = np.array(variable.numpy(), order="C")
        name = f"{at:06d} {getattr(variable, 'path', variable.name)}"
        arrays[name] = array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
    return arrays


def _paired(variables: list[Any], arrays: Arrays, source: str, owner: str) -> list[Any]:
    if arrays and not variables and owner == "model":
        raise TunebookError(
            f"{source}: the model has no weights yet to take these; begin it with keras.Input, or "
            "call it once"
        )
    saved = sorted(arrays.items())
    misfits = [
        f"{name[7:]} is {array.shape} there and {tuple(variable.shape)} here"
        for variable, (name, array) in zip(variables, saved, strict=False)
        if array.shape != tuple(variable.shape)
    ]
    if misfits or len(saved) != len(variables):
        cause = [*misfits, f"it has {len(saved)} variables there and {len(variables)} here"][0]
        raise TunebookError(f"{source}: is of another {owner}: {cause}")
    return [(variable, array) for variable, (_, array) in zip(variables, saved, strict=True)]


def _assign(pairs: list[Any]) -> None:
    for variable, array in pairs:
        variable.assign(array)


def _scope(model: Any) -> AbstractContextManager[Any]:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()
