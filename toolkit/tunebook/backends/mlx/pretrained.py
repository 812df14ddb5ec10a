"""`frameworks.Pretrained` for mlx-lm's models. That interface says what each function does."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx import nn
from numpy.typing import NDArray

from tunebook.backends.mlx import tensors
from tunebook.backends.mlx.layers import Adapted, detach_lora
from tunebook.backends.weights import MOST_ROUNDED_AWAY, share_rounded_away
from tunebook.errors import TunebookError

LIBRARY, EXTRA = "mlx_lm", "mlx"
_CONFIG, _GENERATION = "config.json", "generation_config.json"


class _Selecting:
    """Stands for the part of a model that comes before its output layer, and passes on only some
    of its states."""

    def __init__(self, body: Any, places: tuple[mx.array, mx.array]) -> None:
        self._body, self._places, self.was_called = body, places, False

    def __getattr__(self, name: str) -> Any:  # a tied output layer is the body's embedding
        return getattr(self._body, name)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        states = self._body(*arguments, **options)
        self.was_called = isinstance(states, mx.array)
        return states[self._places][None] if self.was_called else states


@contextmanager
def _selecting(model: Any, places: tuple[mx.array, mx.array]) -> Iterator[_Selecting]:
    holder = model.get("language_model", model)
    vars(holder)["model"] = stand_in = _Selecting(holder.get("model"), places)
    try:
        yield stand_in
    finally:
        del vars(holder)["model"]


def answer_losses(
    model: Any,
    batch: Mapping[str, mx.array],
    rows: NDArray[Any],
    columns: NDArray[Any],
    counts: NDArray[Any],
) -> tuple[mx.array, mx.array]:
    ids, places = batch["input_ids"], (mx.array(rows), mx.array(columns))
    if "attention_mask" in batch and not batch["attention_mask"][:, 0].all().item():
        raise TunebookError("mlx-lm's models take no attention mask, so pad on the right")
    with _selecting(model, places) as body:
        output = model(ids)
    logits = (output[0] if body.was_called else output[places]).astype(mx.float32)
    wanted = batch["labels"][:, 1:][places]

    def means(values: mx.array) -> mx.array:
        return mx.zeros(ids.shape).at[places].add(values).sum(1) / mx.array(counts)

    is_right = (logits.argmax(1) == wanted).astype(mx.float32)
    return means(nn.losses.cross_entropy(logits, wanted)), means(is_right)


def generate(
    model: Any, prompts: Sequence[list[int]], stops: Sequence[int], most: int
) -> list[list[int]]:
    from mlx_lm.models.cache import make_prompt_cache

    found = []
    for prompt in prompts:
        cache, answer = make_prompt_cache(model), list[int]()
        while len(answer) < most and not (answer and answer[-1] in stops):
            logits = model(mx.array([answer[-1:] or prompt]), cache=cache)
            answer.append(logits[0, -1].argmax().item())
        found.append(answer)
    return found


def config_files(model: Any) -> dict[str, bytes]:
    """mlx-lm's model does not keep its whole config, so the base's is used. These are the settings
    that it must agree with."""
    if not type(model).__module__.startswith("mlx_lm.models.") or type(model).__name__ != "Model":
        return {}
    return {_CONFIG: json.dumps({"settings": _settings(model), "float32": _wide(model)}).encode()}


def _settings(model: Any) -> dict[str, Any]:
    settings = getattr(model, "args", None) or getattr(model, "config", None)
    return dict(json.loads(json.dumps(getattr(settings, "__dict__", {}), default=str)))


def _wide(model: Any) -> list[str]:
    return [k for k, v in tensors.flat(model.parameters()).items() if v.dtype == mx.float32]


def load_base(name: str, configs: Path) -> tuple[Any, list[str]]:
    from mlx_lm.utils import _download, load_model

    folder, trained = _download(name), json.loads((configs / _CONFIG).read_bytes())
    model, config = load_model(folder)
    now = _settings(model)
    if other := {k: v for k, v in trained["settings"].items() if now.get(k, v) != v}:
        model, config = load_model(folder, model_config=other)
    vars(model)["_published"] = folder, config
    if set(trained["float32"]) - set(_wide(model)):  # or what was trained would be rounded
        _widen(model)
    return model, []


def _widen(model: Any) -> None:
    model.set_dtype(mx.float32)
    vars(model)["_published"][1].update(dtype="float32", torch_dtype="float32")


def _unquantised(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {k: _unquantised(v) for k, v in config.items() if not k.startswith("quantization")}


def save_merged(model: Any, folder: Path, configs: Path) -> bool:
    """A quantised model is saved unquantised, since quantising again would lose the update."""
    from mlx_lm.utils import dequantize_model, save_config, save_model

    base, config = vars(model)["_published"]
    updates = {name: each for name, each in model.named_modules() if isinstance(each, Adapted)}
    detach_lora(model)
    scaled = [name for name in tensors.flat(model.parameters()) if name.endswith("global_scale")]
    layers, weights = (
        dict(dequantize_model(model).named_modules()),
        tensors.flat(model.parameters()),
    )
    if packed := scaled + [k for k, v in weights.items() if v.dtype in (mx.uint8, mx.uint32)]:
        raise TunebookError(
            f"mlx-lm cannot unquantise {packed[0]}, so this model cannot be merged. Export the "
            "adapter, or train on the unquantised model"
        )
    del weights

    def update(name: str) -> mx.array:
        added = updates[name]
        return mx.array(added.scale * added.lora_B["weight"] @ added.lora_A["weight"])

    def merged(name: str) -> mx.array:
        weight = layers[name].weight
        return mx.array(weight + update(name)).astype(weight.dtype)

    changes = (
        (update(name), merged(name).astype(mx.float32) - layers[name].weight) for name in updates
    )
    if is_widened := share_rounded_away(changes) > MOST_ROUNDED_AWAY:
        _widen(model)
    for name in updates:
        layers[name].weight = merged(name)
        mx.eval(layers[name].weight)
    save_model(folder, model)
    save_config(_unquantised(config), folder / _CONFIG)
    if (base / _GENERATION).exists():
        (folder / _GENERATION).write_bytes((base / _GENERATION).read_bytes())
    return is_widened
