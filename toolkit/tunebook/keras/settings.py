"""What Keras can tell of a run's settings, for comparing runs and for telling them apart."""

import zlib
from contextlib import suppress
from typing import Any


def of_training(model: Any) -> dict[str, Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    config = optimizer.get_config() if optimizer else {}
    found = {key: _plain(value) for key, value in config.items() if key != "name"}
    loss: Any = getattr(model, "loss", None)
    with suppress(AttributeError, NotImplementedError):  # a name or a function has no config
        numbers = {k: v for k, v in loss.get_config().items() if isinstance(v, int | float)}
        found |= {f"loss.{key}": _plain(value) for key, value in numbers.items()}
    return {"optimizer": type(optimizer).__name__, "loss": _name(loss)} | found


def of_layers(model: Any) -> dict[str, Any]:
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
