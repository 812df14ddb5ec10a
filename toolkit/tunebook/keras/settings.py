"""What Keras can tell of a run's settings, for comparing runs and for telling them apart."""

import zlib
from typing import Any


def of_training(model: Any) -> dict[str, Any]:
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    config = optimizer.get_config() if optimizer else {}
    found = {key: _plain(value) for key, value in config.items() if key != "name"}
    loss = _name(getattr(model, "loss", None))
    return {"optimizer": type(optimizer).__name__, "loss": loss} | found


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
    found |= {"vocabulary": _checksum(words)} if words else {}
    return found | ({"parameters": model.count_params()} if model.built else {})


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
