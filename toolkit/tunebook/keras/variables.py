"""A Keras model's state as plain arrays, so that a run's checkpoints hold no code."""

import math
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tunebook.errors import TunebookError, warn
from tunebook.keras import settings
from tunebook.runs.reader import RunReader
from tunebook.training.task import Arrays, State


def is_legacy(model: Any) -> bool:
    return any(kind.__module__.startswith("tf_keras.") for kind in type(model).__mro__)


def learning_rate(optimizer: Any) -> float:
    rate = getattr(optimizer, "learning_rate", 0)
    return number(rate(optimizer.iterations) if callable(rate) else rate)


def number(value: Any) -> float:
    """Returns a value as a float. NumPy cannot read a variable that is mirrored among workers."""
    return float(value.numpy() if hasattr(value, "numpy") else value)


def steps_taken(model: Any) -> float:
    return number(getattr(model.optimizer, "iterations", 0))


def has_mean_loss(model: Any, loss: float) -> bool:
    """Returns whether `loss` is an epoch's running mean; a custom `train_step`'s may not be."""
    trackers = [metric for metric in model.metrics if metric.name == "loss"]
    return any(math.isclose(number(each.result()), loss, rel_tol=1e-5) for each in trackers)


def read(model: Any) -> State:
    """Returns the model's and optimizer's state. Under a strategy, every worker must call this."""
    return State(_arrays(_model_variables(model)), _arrays(_optimizer_variables(model)), {})


def restore(model: Any, state: State, source: str) -> None:
    """Loads a state into the model and its optimizer. Changes nothing unless all of it fits."""
    pairs, optimizer = (
        _paired(_model_variables(model), state.weights, source, "model"),
        model.optimizer,
    )
    if optimizer and len(_optimizer_variables(model)) < len(state.optimizer):
        with _scope(model):
            if hasattr(optimizer, "_create_all_weights"):  # tf-keras's older optimizers
                optimizer._create_all_weights(model.trainable_variables)
            elif not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
                getattr(optimizer, "_optimizer", optimizer).build(model.trainable_variables)
    owner = "optimizer, or set of trainable layers"
    pairs += _paired(_optimizer_variables(model), state.optimizer, source, owner)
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
    """Gives a built model the weights of a run's checkpoint, by default the newest."""
    reader = RunReader(run)
    if reader.record.kind != "keras":
        raise TunebookError(f"{reader.folder}: is not a run of a Keras model")
    adapter = reader.adapter(step)
    pairs = _paired(_model_variables(model), adapter.weights, adapter.name, "model")
    if reader.record.facts.get("vocabulary") != settings.of_layers(model).get("vocabulary"):
        raise TunebookError(f"{reader.folder}: has another vocabulary; adapt to the same text")
    _assign(model, pairs)
    # These were traced with the old values.
    model.train_function = model.test_function = model.predict_function = None


def assign(model: Any, state: State) -> None:
    """Puts back what `read` gave for this model."""
    own = [*_model_variables(model), *_optimizer_variables(model)]
    values = [*state.weights.values(), *state.optimizer.values()]
    _assign(model, list(zip(own, values, strict=True)))


def _model_variables(model: Any) -> list[Any]:
    """Returns the model's variables: in Keras 3 dropout's generators too, but no vocabulary."""
    return [each for each in model.variables if hasattr(each, "assign")]


def _optimizer_variables(model: Any) -> list[Any]:
    optimizer = model.optimizer
    own = getattr(optimizer, "variables", [])
    found = list(own() if callable(own) else own)
    rate = getattr(optimizer, "learning_rate", None)  # which a callback may have lowered
    if hasattr(rate, "assign") and not any(rate is each for each in found):
        found.append(rate)
    return found


def _arrays(variables: Sequence[Any]) -> Arrays:
    """Returns the values under numbered names, since Keras renames a layer each time it is made."""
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
        counts = f"it has {len(saved)} variables there and {len(variables)} here"
        raise TunebookError(f"{source}: is of another {owner}: {misfits[0] if misfits else counts}")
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
