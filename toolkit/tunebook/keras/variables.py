"""A Keras model's settings and state as plain values, so that a run's checkpoints hold no code."""

import math
import zlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.errors import TunebookError, counted, warn
from tunebook.training.task import Arrays, State


def training_settings(model: Any) -> dict[str, Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    config = optimizer.get_config() if optimizer else {}
    found = {key: _plain(value) for key, value in config.items() if key != "name"}
    loss = getattr(model, "loss", None)
    found |= _loss_settings(loss, "loss")
    compiled = getattr(model, "_compile_loss", None) or getattr(model, "compiled_loss", None)
    weights = getattr(compiled, "_user_loss_weights", None)
    if weights is not None:
        found["loss.weights"] = _numbers_in_words(weights)
    return {"optimizer": type(optimizer).__name__, "loss": _name(loss)} | found


def _loss_settings(loss: Any, prefix: str) -> dict[str, Any]:
    """Returns a loss's settings, or those of each output's loss."""
    found: dict[str, Any] = {}
    if isinstance(loss, Mapping | list | tuple):
        for key, part in loss.items() if isinstance(loss, Mapping) else enumerate(loss):
            found |= _loss_settings(part, f"{prefix}.{key}")
    with suppress(AttributeError, NotImplementedError):  # a name or a function has no config
        for key, value in loss.get_config().items():
            if isinstance(value, int | float) or (key == "reduction" and value != "auto"):
                found[f"{prefix}.{key}"] = _plain(value)
            elif isinstance(value, list | tuple):  # such as a weight for each class
                found[f"{prefix}.{key}"] = _numbers_in_words(value)
    return found


def _numbers_in_words(value: Any) -> str:
    """Leaves out variables, which a callback may change as the model trains."""
    if isinstance(value, Mapping | list | tuple):
        parts = value.values() if isinstance(value, Mapping) else value
        return f"[{', '.join(map(_numbers_in_words, parts))}]"
    return f"{value:.6g}" if isinstance(value, int | float | np.number) else type(value).__name__


def trainable_settings(model: Any) -> dict[str, str]:
    """Returns which variables are trained. That is not known of a model that is not built, nor of
    one with optimizers of its own, whose `train_step` may freeze layers in turn."""
    if not model.built or _other_optimizers(model):
        return {}
    if all(layer.trainable or not layer.weights for layer in model._flatten_layers()):
        return {"trainable": "all"}
    trained = set(map(id, model.trainable_variables))
    places = [at for at, each in enumerate(_model_variables(model)) if id(each) in trained]
    return {"trainable": f"{counted(len(places), 'variable')} ({_checksum(places)})"}


def layer_settings(model: Any) -> dict[str, Any]:
    """Returns a built model's layer facts. A vocabulary is no variable, so it gets a checksum."""
    layers = list(model._flatten_layers(include_self=False))
    kinds = [
        (type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", ""))
        for layer in layers
        if type(layer).__name__ != "InputLayer"
    ]
    words = [list(map(str, e.get_vocabulary())) for e in layers if hasattr(e, "get_vocabulary")]
    found = {"layers": f"{len(kinds)} ({_checksum(kinds)})"}
    found |= {"layer_settings": _checksum([*filter(None, map(_rates, layers))])}
    found |= {"regularizers": _regularizers(layers)}
    found |= {"vocabulary": _checksum(words)} if words else {}
    return found | ({"parameters": model.count_params()} if model.built else {})


def _rates(layer: Any) -> list[Any]:
    """Returns the numbers that no shape shows, such as a dropout rate or a regulariser's factor. A
    user's own layer may change its attributes as it trains, so it has none."""
    if type(layer).__module__.partition(".")[0] not in ("keras", "tf_keras"):
        return []
    found: list[Any] = []
    for key, value in sorted(vars(layer).items()):
        if isinstance(value, float) and not key.startswith("_"):
            found.append((key, value))
        elif key.endswith("_regularizer") and value is not None:
            found.append((key, [float(getattr(value, name, 0)) for name in ("l1", "l2")]))
    return found


def _regularizers(layers: Sequence[Any]) -> str:
    """Returns the penalties that Keras adds to the loss, such as "l2 0.01"."""
    found = {
        f"{name} {factor:.6g}"
        for layer in layers
        for key, factors in _rates(layer)
        if key.endswith("_regularizer")
        for name, factor in zip(("l1", "l2"), factors, strict=True)
        if factor
    }
    return ", ".join(sorted(found)) or "none"


def _checksum(value: object) -> str:
    return f"{zlib.crc32(ascii(value).encode()):08x}"


def _plain(value: Any) -> Any:
    if isinstance(value, dict) and "class_name" in value:  # a schedule
        own = (_plain(each) for key, each in value["config"].items() if key != "name")
        return f"{value['class_name']}({', '.join(map(str, own))})"
    if value is None or isinstance(value, bool | int | str):
        return "none" if value is None else value
    return float(f"{value:.6g}") if hasattr(value, "__float__") else str(value)


def _name(loss: Any) -> str:
    if isinstance(loss, dict | list | tuple):
        return ", ".join(map(_name, loss.values() if isinstance(loss, dict) else loss))
    return loss if isinstance(loss, str) else getattr(loss, "__name__", type(loss).__name__)


_TRAINS = "trains"  # in the state of an optimizer other than `model.optimizer`: see `_trained_by`
# After the number in the name of a tf-keras weight that is in the order of `_model_variables`.
_BY_LAYER = "|"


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
    """Returns the model's and optimizers' state. Under a strategy, every worker must call this."""
    arrays = _arrays(_optimizer_variables(model.optimizer))
    for name, optimizer in _other_optimizers(model).items():
        own = _arrays(_optimizer_variables(optimizer)) | {_TRAINS: _trained_by(optimizer, model)}
        arrays |= {f"{name}:{key}": array for key, array in own.items()}
    separator = _BY_LAYER if is_legacy(model) else " "
    return State(_arrays(_model_variables(model), separator), arrays, {})


def checkpoint_bytes(model: Any, moments: float) -> int:
    """Returns the least that a checkpoint takes, with so many moments for each trained weight."""

    def size(weights: Any) -> int:
        dtypes = (np.dtype(getattr(each.dtype, "as_numpy_dtype", each.dtype)) for each in weights)
        pairs = zip(weights, dtypes, strict=True)
        return sum(math.prod(each.shape) * dtype.itemsize for each, dtype in pairs)

    if not model.built:
        return 0
    return int(size(_model_variables(model)) + moments * size(model.trainable_weights))


def restore(model: Any, state: State, source: str) -> None:
    """Loads a state into the model and its optimizers. Changes nothing unless all of it fits."""
    pairs, rates = _pairs(model, state, source), []
    for optimizer in (model.optimizer, *_other_optimizers(model).values()):
        if hasattr(rate := getattr(optimizer, "learning_rate", None), "assign"):
            rates.append((optimizer, number(optimizer.iterations), number(rate)))
    _assign(model, pairs)
    for optimizer, taken, rate in rates:
        if 0 < taken == number(optimizer.iterations):  # it was set between two calls of fit
            optimizer.learning_rate.assign(rate)
    if lost := [k for k in _other_optimizers(model) if f"{k}:{_TRAINS}" not in state.optimizer]:
        warn(f"{source}: was saved without the state of {', '.join(lost)}, which starts afresh")


def _pairs(model: Any, state: State, source: str) -> list[Any]:
    """Returns each variable with its value in the state. It builds the optimizers that need it."""
    weights = _in_saved_order(model, state.weights)
    pairs = _paired(weights, state.weights, source, "model")
    main = {key: array for key, array in state.optimizer.items() if key[0].isdigit()}
    saved = [(model.optimizer, main, model.trainable_variables)]
    for name, optimizer in _other_optimizers(model).items():
        start = f"{name}:"
        own = {k.removeprefix(start): v for k, v in state.optimizer.items() if k.startswith(start)}
        if own:
            trained = [weights[at] for at in own.pop(_TRAINS) if 0 <= at < len(weights)]
            saved.append((optimizer, own, trained))
    for optimizer, arrays, trained in saved:
        if optimizer and len(_optimizer_variables(optimizer)) < len(arrays):
            _build(optimizer, trained, model)
        owner = "optimizer, or set of trainable layers"
        pairs += _paired(_optimizer_variables(optimizer), arrays, source, owner)
    return pairs


def _build(optimizer: Any, trained: list[Any], model: Any) -> None:
    with _scope(model):
        if hasattr(optimizer, "_create_all_weights"):  # tf-keras's older optimizers
            optimizer._create_all_weights(trained)
        elif not getattr(optimizer, "built", getattr(optimizer, "_built", False)):
            getattr(optimizer, "_optimizer", optimizer).build(trained)


def mark_as_used(model: Any) -> None:
    """Leaves the optimizer of a `fit` that is skipped built and used, as training would have."""
    if model.optimizer and not steps_taken(model):
        _build(model.optimizer, model.trainable_variables, model)
        getattr(model.optimizer, "_iterations", model.optimizer.iterations).assign(1)


def restore_weights(model: Any, weights: Arrays, source: str) -> None:
    """Loads weights during `fit`, whichever layers were trainable when they were saved."""
    _assign(model, _paired(_in_saved_order(model, weights), weights, source, "model"))


def assign_weights(model: Any, weights: Arrays, name: str) -> None:
    """Gives a built model the weights of the checkpoint with this name."""
    restore_weights(model, weights, name)
    # These were traced with the old values.
    model.train_function = model.test_function = model.predict_function = None


def assign(model: Any, state: State) -> None:
    """Puts back what `read` gave for this model."""
    _assign(model, _pairs(model, state, model.name))


def _model_variables(model: Any) -> list[Any]:
    """Returns the model's variables: in Keras 3 dropout's generators too, but no vocabulary. Their
    order does not depend on what is frozen, as that of tf-keras's `model.variables` does."""
    found = [each for each in model.variables if hasattr(each, "assign")]
    if not is_legacy(model):
        return found
    places: dict[int, int] = {}
    for layer in model._flatten_layers():
        for variable in (*layer._trainable_weights, *layer._non_trainable_weights):
            places.setdefault(id(variable), len(places))
    return sorted(found, key=lambda variable: places.get(id(variable), len(places)))


def _in_saved_order(model: Any, weights: Arrays) -> list[Any]:
    """Returns the model's variables in the order of these weights, which Keras 3 and earlier
    releases saved in that of `model.variables`."""
    if all(name[6:7] == _BY_LAYER for name in weights):
        return _model_variables(model)
    return [each for each in model.variables if hasattr(each, "assign")]


def _other_optimizers(model: Any) -> dict[str, Any]:
    """Returns the optimizers that the model keeps for its own `train_step`, as a GAN does."""
    held = dict(vars(model))
    for name, value in vars(model).items():
        if isinstance(value, Mapping | list | tuple) and not name.startswith("_"):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            held |= {f"{name}.{key}": each for key, each in items}
    return {
        name: each
        for name, each in held.items()
        if hasattr(each, "apply_gradients") and each is not model.optimizer
    }


def _trained_by(optimizer: Any, model: Any) -> NDArray[np.int64]:
    """Returns the positions among the model's variables of those that the optimizer was built for.
    Keras 3, tf-keras and its older optimizers each keep their keys under another name."""
    inner = getattr(optimizer, "_optimizer", optimizer)
    names = ("_trainable_variables_indices", "_index_dict", "_slots")
    keys = next(filter(None, (getattr(inner, name, None) for name in names)), ())
    key_of = getattr(inner, "_var_key", attrgetter("_unique_id"))
    positions = {key_of(each): at for at, each in enumerate(_model_variables(model))}
    return np.array([positions[key] for key in keys if key in positions], np.int64)


def _optimizer_variables(optimizer: Any) -> list[Any]:
    own = getattr(optimizer, "variables", [])
    found = list(own() if callable(own) else own)
    rate = getattr(optimizer, "learning_rate", None)  # which a callback may have lowered
    if hasattr(rate, "assign") and not any(rate is each for each in found):
        found.append(rate)
    return found


def _arrays(variables: Sequence[Any], separator: str = " ") -> Arrays:
    """Returns the values under numbered names, since Keras renames a layer each time it is made."""
    arrays = {}
    for at, variable in enumerate(variables):
        array = np.array(variable.numpy(), order="C")
        name = f"{at:06d}{separator}{getattr(variable, 'path', variable.name)}"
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
