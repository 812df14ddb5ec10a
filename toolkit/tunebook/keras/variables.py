"""A Keras model's state as plain arrays, so that a run's checkpoints hold no code."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tunebook.core.errors import TunebookError, warn
from tunebook.core.protocols import Arrays, State
from tunebook.keras import settings
from tunebook.store.reader import RunReader


def is_legacy(model: Any) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__)


def learning_rate(optimizer: Any) -> float:
    rate = getattr(optimizer, "learning_rate", 0)
    return number(rate(optimizer.iterations) if callable(rate) else rate)


def number(value: Any) -> float:
    """NumPy cannot read a variable that is mirrored among workers."""
    return float(value.numpy() if hasattr(value, "numpy") else value)


def steps_taken(model: Any) -> float:
    return number(getattr(model.optimizer, "iterations", 0))


def has_mean_loss(model: Any, loss: float) -> bool:
    """Whether this is an epoch's running mean. A model's own `train_step` may give a batch's."""
    trackers = [metric for metric in model.metrics if metric.name == "loss"]
    return any(math.isclose(number(each.result()), loss, rel_tol=1e-5) for each in trackers)


def read(model: Any) -> State:
    """Under a distribution strategy, every worker must call this."""
    return State(_arrays(_of_model(model)), _arrays(_of_optimizer(model)), {})


def restore(model: Any, state: State, source: str) -> None:
    """Changes nothing unless all of it fits."""
    pairs, optimizer = _paired(_of_model(model), state.weights, source, "model"), model.optimizer
    if optimizer and len(_of_optimizer(model)) < len(state.optimizer):
        with _scope(model):
            if hasattr(optimizer, "_create_all_weights"):  # tf-keras's older optimizers
                optimizer._create_all_weights(model.trainable_variables)
            elif not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
                getattr(optimizer, "_optimizer", optimizer).build(model.trainable_variables)
    owner = "optimizer, or set of trainable layers"
    pairs += _paired(_of_optimizer(model), state.optimizer, source, owner)
    taken, rate = steps_taken(model), getattr(optimizer, "learning_rate", None)
    chosen = number(rate) if hasattr(rate, "assign") else None
    _assign(model, pairs)
    if chosen is not None and 0 < taken == steps_taken(model):  # set between two calls of fit
        optimizer.learning_rate.assign(chosen)
    others = [
        k for k, v in vars(model).items() if hasattr(v, "apply_gradients") and v is not optimizer
    ]
    if others:
        warn(f"{source}: has only the state of model.optimizer, not of {', '.join(others)}")


def load_weights(model: Any, run: str | os.PathLike[str], step: int | None = None) -> None:
    """Give a built model the weights of a run's checkpoint, by default the newest."""
    reader = RunReader(run)
    if not reader._record().is_keras:
        raise TunebookError(f"{reader.folder}: is not a run of a Keras model")
    adapter = reader.adapter(step)
    pairs = _paired(_of_model(model), adapter.weights, adapter.name, "model")
    if reader._record().facts.get("vocabulary") != settings.of_layers(model).get("vocabulary"):
        raise TunebookError(f"{reader.folder}: has another vocabulary; adapt to the same text")
    _assign(model, pairs)
    # These were traced with the old values.
    model.train_function = model.test_function = model.predict_function = None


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


def _assign(model: Any, pairs: list[Any]) -> None:
    for variable, array in pairs:
        variable.assign(array)
    for layer in model._flatten_layers():
        if hasattr(layer, "adapt_mean"):  # Normalization works from copies of its variables
            layer.finalize_state()


def _scope(model: Any) -> AbstractContextManager[Any]:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else nullcontext()
