"""The two files that peft's `PeftModel.from_pretrained` reads."""

import json
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import safetensors.numpy

from tunebook.adapters.adapter import PEFT, Adapter
from tunebook.adapters.names import TEXT_ENCODER, is_outside, namings_with
from tunebook.adapters.tensors import Tensors
from tunebook.adapters.updates import kernels, to_lora
from tunebook.errors import TunebookError
from tunebook.training import kinds
from tunebook.training.kinds import DORA, LOKR, MAGNITUDE, W1, W2, A, B
from tunebook.training.task import Arrays

_MAX_PATTERNS = 4096  # FLUX.1 has 500 layers, and each may have a pattern of its own
_MAX_CHOICES = 6  # repeats and groups in one. Each multiplies the time that a failing match takes


def value_for(layer: str, patterns: Mapping[str, Any], default: Any) -> Any:
    """Returns the value of the first pattern that matches the end of a layer's name, as peft does.
    Raises ValueError for patterns that could take hours to try."""
    if len(patterns) > _MAX_PATTERNS:
        raise ValueError(f"has more than the limit of {_MAX_PATTERNS:,} layer patterns")
    return next((value for key, value in patterns.items() if _compiled(key).match(layer)), default)


@lru_cache(_MAX_PATTERNS)
def _compiled(pattern: str) -> re.Pattern[str]:
    syntax = re.sub(r"\\.", "", pattern)
    if re.search(r"\)[*+{]", syntax) or len(re.findall(r"[*+{(]|(?<!\()\?", syntax)) > _MAX_CHOICES:
        raise ValueError(f"its layer pattern {pattern:.60} repeats too much to be tried")
    return re.compile(rf"(.*\.)?({pattern})$")


WEIGHTS = "adapter_model.safetensors"
CONFIG = "adapter_config.json"
BIAS = ".lora_B.bias"
ORIGINAL = ".original_module."  # in the names of a layer that peft has replaced with a copy
# Options of ours, which are no part of peft's config.
TIES = "ties"  # a tied weight's first name, by each of its other names
MERGED = "merged"  # the layers whose update is added to their weight, which is among the buffers
PREFIX = "prefix"  # what peft's keys have before the names in a model that it has not wrapped
# peft warns of config keys that it does not know, so the mark goes in the weights' metadata.
MARK = {"exported_by": "tunebook"}
FAMILY = "tunebook_family"  # in the metadata, for a family that no layer's name would tell
# Also in the metadata: the names of the weights that were trained in full, and of the buffers.
_EXTRAS = "besides_lora"
_BASE_LAYER = ".base_layer."  # what peft puts in the names of a LoRA layer's own weights
# With these, an adapter is not a change of alpha / rank × B·A to the model as it was published.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_OTHER_METHODS = ["alora_invocation_tokens", "layer_replication", "use_qalora", "target_parameters"]
_OTHER_METHODS += ["use_bdlora", "arrow_config", "kasa_config"]


def marks(adapter: Adapter) -> dict[str, str]:
    """Returns the metadata that every export has."""
    notes = MARK | ({} if adapter.step is None else {"step": str(adapter.step)})
    is_noted = adapter.kind and is_outside(adapter.family)
    return notes | ({FAMILY: str(adapter.family)} if is_noted else {})


def peft_files(adapter: Adapter) -> dict[str, bytes]:
    """Returns the bytes of peft's weights file and config file, keyed by file name."""
    count = sum(layer.startswith(TEXT_ENCODER) for layer in adapter.alphas)
    if count and not is_pefts(adapter):
        raise TunebookError(
            f"{adapter.name or 'the adapter'}: has {count} text-encoder layers, and a peft folder "
            'is for one model; use format "diffusers" or "kohya"'
        )
    adapter = _merged(adapter)
    if adapter.kind == LOKR and lokr_factor(adapter) is None:
        adapter = to_lora(adapter, 'peft\'s LoKr cannot hold it, so use format "comfyui"')
    paths = {layer: _module(adapter, layer) for layer in adapter.alphas}
    ranks = {paths[layer]: adapter.rank(layer) for layer in paths}
    weights = {
        PEFT + path + suffix: weight
        for layer, path in paths.items()
        for suffix, weight in saved_layer(adapter, layer).items()
    }
    for layer, bias in adapter.all_biases().items():
        weights[f"{PEFT}{paths[layer]}{BIAS}"] = bias / np.float32(adapter.scale(layer) or 1)
    notes = marks(adapter)
    extras = [{k: adapter.weights[k] for k in adapter.in_full}, _held(adapter)]
    extras = [{_key(name, paths): value for name, value in each.items()} for each in extras]
    if any(extras):
        weights |= extras[0] | extras[1]
        notes[_EXTRAS] = json.dumps(list(map(list, extras)))
    alphas = {paths[layer]: alpha for layer, alpha in adapter.alphas.items()}
    ours = (TIES, MERGED, "fan_in_fan_out") if adapter.kind == LOKR else (TIES, MERGED)
    config = {
        "peft_type": "LOKR" if adapter.kind == LOKR else "LORA",
        "base_model_name_or_path": adapter.base_model,
        "inference_mode": True,
        **{k: v for k, v in adapter.peft_options.items() if k not in ours},
        **kind_config(adapter, lora_config(ranks, alphas)),
        **({"lora_bias": True} if adapter.biases else {}),
    }
    return {
        WEIGHTS: safetensors.numpy.save(weights, notes),
        CONFIG: json.dumps(config, indent=2).encode() + b"\n",
    }


def saved_layer(adapter: Adapter, layer: str) -> Arrays:
    """Returns a layer's weights as peft saves them, by the ends of their keys."""
    weights = kinds.weights_of(adapter.weights, layer)
    if MAGNITUDE in weights and (kernel_axes := weights[A].ndim - 2):
        weights[MAGNITUDE] = weights[MAGNITUDE].reshape(1, -1, *[1] * kernel_axes)
    return {k if k in (A, B) else k.removesuffix(".weight"): v for k, v in weights.items()}


def kind_config(adapter: Adapter, config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what `lora_config` gave, as the config of the adapter's kind."""
    if adapter.kind != LOKR:
        return {**config, "use_dora": True} if adapter.kind == DORA else dict(config)
    renamed = {"alpha" if key == "lora_alpha" else key: value for key, value in config.items()}
    return renamed | {"decompose_factor": lokr_factor(adapter)}


def lokr_factor(adapter: Adapter) -> int | None:
    """Returns the `decompose_factor` with which peft builds a LoKr's shapes, or None if none does.
    peft has one for all layers, and no LoKr for transformers' Conv1D."""
    if adapter.peft_options.get("fan_in_fan_out"):
        return None
    layers, sizes = [], kernels(adapter)
    for layer in adapter.alphas:
        (outputs, inputs), size = adapter.shape(layer), sizes[layer]
        shapes = kinds.layer_shapes(adapter.weights, layer)
        layers.append((shapes, (outputs, inputs // math.prod(size), *size)))

    def builds(factor: int | None) -> bool:
        return all(_may_build(shapes, frozen, factor) for shapes, frozen in layers)

    widest = max(max(shapes[W1]) for shapes, _ in layers)
    if builds(widest):
        return widest
    return -1 if builds(None) else next(filter(builds, range(widest, 4 * widest)), None)


def _may_build(
    shapes: Mapping[str, tuple[int, ...]], frozen: tuple[int, ...], factor: int | None
) -> bool:
    """Returns whether peft gives a layer these shapes. A flat w2 of a layer that is not known to be
    a convolution may still have a kernel among its columns."""
    tried = [frozen]
    if W2 not in shapes and len(frozen) == 2:
        sides = (side for side in range(2, 17) if frozen[1] % side**2 == 0)
        tried += [(frozen[0], frozen[1] // side**2, side, side) for side in sides]
    return any(kinds.lokr_shapes(each, kinds.rank_of(shapes), factor) == shapes for each in tried)


def _merged(adapter: Adapter) -> Adapter:
    """Moves the update of each MERGED layer into its weight. The layer stays, with an update of
    zero, since peft loads no adapter that has none."""
    weights, buffers = dict(adapter.weights), dict(adapter.buffers)
    for layer in sorted(adapter.alphas.keys() & adapter.peft_options.get(MERGED, ())):
        merged = buffers.pop(f"{layer}.weight") + adapter.update(layer)
        weights[f"{layer}.weight"] = merged
        zeroed = layer + (W1 if adapter.kind == LOKR else B)
        weights[zeroed] = np.zeros_like(weights[zeroed])
        if adapter.kind == DORA:
            weights[layer + MAGNITUDE] = np.linalg.norm(merged, axis=1)
    return replace(adapter, weights=weights, buffers=buffers)


def _held(adapter: Adapter) -> Arrays:
    """Returns the buffers, and each tied weight that is not peft's own under its other names."""
    held = {k: adapter.weights[k] for k in adapter.in_full if adapter.kind} | adapter.buffers
    ties = adapter.peft_options.get(TIES, {})
    return adapter.buffers | {alias: held[first] for alias, first in ties.items() if first in held}


def _key(name: str, layers: Collection[str]) -> str:
    """Returns peft's key for one of the model's own tensors, which it loads like any other."""
    parts = name.split(".")
    for cut in range(1, len(parts)):
        if (layer := ".".join(parts[:cut])) in layers:
            return PEFT + layer + _BASE_LAYER + ".".join(parts[cut:])
    return PEFT + name


def take_extras(tensors: Tensors, name: str) -> tuple[Arrays, Arrays]:
    """Returns the weights that `peft_files` wrote besides LoRA, and the buffers. They are taken
    out of `tensors.shapes`."""

    def taken(keys: list[str]) -> Arrays:
        values = {k.removeprefix(PEFT).replace(_BASE_LAYER, "."): tensors[k] for k in keys}
        for key in keys:
            del tensors.shapes[key]
        return values

    try:
        trained, buffers = map(taken, json.loads(tensors.notes.get(_EXTRAS, "[[], []]")))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise TunebookError(f"{name}: its metadata has a wrong {_EXTRAS}") from error
    return trained, buffers


def wrapped_files(adapter: Adapter) -> dict[str, bytes]:
    """Returns the files for a model that peft itself had wrapped, with any of its methods."""
    options = adapter.peft_options
    weights = {theirs: adapter.weights[ours] for ours, theirs in options["weight_names"].items()}
    weights |= {key: weights[source] for key, source in options.get("copies", {}).items()}
    prefix, held = options.get(PREFIX, ""), _held(adapter)
    weights = {prefix + key: value for key, value in (weights | held).items()}
    notes = {_EXTRAS: json.dumps([[], [prefix + key for key in held]])} if held else {}
    config = json.dumps(options["config"] | {"inference_mode": True}, indent=2)
    return {
        WEIGHTS: safetensors.numpy.save(weights, marks(adapter) | notes),
        CONFIG: config.encode() + b"\n",
    }


def is_pefts(adapter: Adapter) -> bool:
    """Returns whether every layer is still under the key that peft gave it."""
    keys = adapter.keys
    return all(layer in keys and keys[layer].down.startswith(PEFT) for layer in adapter.alphas)


def _module(adapter: Adapter, layer: str) -> str:
    """Returns the layer's path in the model that peft wraps."""
    key = adapter.keys[layer].down if layer in adapter.keys else ""
    if key.startswith(("lora_", "lycoris_")) and "." not in layer and not namings_with([layer]):
        raise TunebookError(
            f"{adapter.name or 'the adapter'}: is for a model that Tunebook does not know, so the "
            f'dots in {layer} cannot be put back; use format "kohya"'
        )
    return key[len(PEFT) : key.rindex(".lora_")] if key.startswith(PEFT) else layer


def options_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config's options that describe its model, for an export to repeat."""
    keys = ("task_type", "auto_mapping", "fan_in_fan_out")
    return {key: config[key] for key in keys if config.get(key)}


def lora_config(
    ranks: Mapping[str, int], alphas: Mapping[str, float], whole: bool = True
) -> dict[str, Any]:
    """Returns peft's LoRA config. Its patterns match whole names if `whole`, or else their ends."""
    start = "^" if whole else ""
    rank = Counter(ranks.values()).most_common(1)[0][0]
    alpha = Counter(alphas.values()).most_common(1)[0][0]
    # In a list, a name also matches the end of longer ones: `proj_out` would be in every block.
    is_safe = not whole or all("." in layer for layer in ranks)
    return {
        "target_modules": sorted(ranks) if is_safe else "|".join(map(re.escape, sorted(ranks))),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {start + re.escape(k): v for k, v in ranks.items() if v != rank},
        "alpha_pattern": {start + re.escape(k): v for k, v in alphas.items() if v != alpha},
    }


def lycoris_scale(config: Mapping[str, Any], layer: str) -> float:
    """Returns the scale that peft gives a LoKr or LoHa layer."""
    alpha = float(value_for(layer, config.get("alpha_pattern") or {}, config.get("alpha", 8)))
    rank = float(value_for(layer, config.get("rank_pattern") or {}, config.get("r", 8)))
    if not (math.isfinite(alpha) and rank >= 1):
        raise ValueError(f"its alpha for {layer} is {alpha}, and its rank {rank}")
    return alpha / rank


def alpha_of(config: Mapping[str, Any], layer: str, rank: int) -> float:
    """Returns the alpha that gives a layer the scale that peft gives it. Raises ValueError if the
    adapter is not plain LoRA."""
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
        raise ValueError(
            f'was begun with init_lora_weights="{start}", which changed the base model too. Save '
            "it again as plain LoRA, with peft's save_pretrained(..., "
            "path_initial_model_for_weight_conversion=<the adapter as it was before training>)"
        )
    for key in _OTHER_METHODS:
        if config.get(key):
            raise ValueError(f"was trained with peft's {key}; only plain LoRA is read")
    patterns = config.get("alpha_pattern") or {}
    alpha = float(value_for(layer, patterns, config.get("lora_alpha", 8)))
    if not math.isfinite(alpha):
        raise ValueError(f"its alpha for {layer} is {alpha}")
    return alpha * math.sqrt(rank) if config.get("use_rslora") else alpha
