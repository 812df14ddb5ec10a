"""New adapters from old ones. Nothing here changes the adapter that it is given."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook.adapters.adapter import Adapter, Keys
from tunebook.adapters.diff import Doubles, decompose, diff, stacked
from tunebook.adapters.names import (
    in_model_order,
    is_for_a_known_model,
    namings_with,
    refuse_other_models,
)
from tunebook.errors import TunebookError, warn
from tunebook.training.kinds import A, B
from tunebook.training.lora import in_blocks
from tunebook.training.task import Arrays

MAX_FACTOR = 1e6


def merge(adapters: Sequence[Adapter], weights: Sequence[float] | None = None) -> Adapter:
    """Returns the exact weighted sum of the updates. A layer's rank is the sum of its ranks."""
    if not adapters:
        raise TunebookError("there are no adapters to merge")
    weights = [1.0] * len(adapters) if weights is None else list(map(_factor, weights))
    if len(weights) != len(adapters):
        raise TunebookError(f"{len(adapters)} adapters need as many weights, not {len(weights)}")
    refuse_other_models(adapters)
    for each in adapters:
        if each.in_full or not _are_equal(each.buffers, adapters[0].buffers):
            extras = each if each.in_full or each.buffers else adapters[0]
            extras.refuse_extras("which is a whole value and no update, so it cannot be summed")
    merged: Arrays = {}
    alphas = {}
    for layer in in_model_order(layer for each in adapters for layer in each.alphas):
        down, up, scales = stacked(adapters, weights, layer)
        merged |= _shaped(down, up * scales, next(a for a in adapters if layer in a.alphas), layer)
        alphas[layer] = float(len(down))
    biases: Arrays = {}
    for each, weight in zip(adapters, weights, strict=True):
        for layer, bias in each.biases.items():
            biases[layer] = biases.get(layer, 0) + bias * np.float32(weight)
    return Adapter(
        merged,
        alphas,
        next((each.base_model for each in adapters if each.base_model), ""),
        next((each.family for each in adapters if each.family), None),
        ", ".join(dict.fromkeys(each.trigger for each in adapters if each.trigger)),
        " + ".join(each.name or "an adapter" for each in adapters),
        tuple(path for each in adapters for path in each.sources),
        biases,
        _merged_keys(adapters, alphas),
        _merged_options(adapters),
        adapters[0].buffers,
    )


def _are_equal(some: Arrays, others: Arrays) -> bool:
    return some.keys() == others.keys() and all(np.array_equal(some[k], others[k]) for k in some)


def _merged_options(adapters: Sequence[Adapter]) -> dict[str, Any]:
    """Returns peft's options of all the adapters. Where they disagree, the first counts."""
    return {key: value for each in reversed(adapters) for key, value in each.peft_options.items()}


def _merged_keys(adapters: Sequence[Adapter], layers: Collection[str]) -> dict[str, Keys]:
    """Returns the merge's keys, or none if spellings differ, since a loader reads only one."""
    known = list(map(is_for_a_known_model, adapters))
    if any(known) and not all(known):
        odd = adapters[known.index(False)].name or "an adapter"
        warn(f"{odd}: is not for the same model as the others by its names, which the merge keeps")
    spellings = {frozenset(keys.spelling for keys in each.keys.values()) for each in adapters}
    if len(spellings) > 1 and namings_with(layers):
        return {}
    return {layer: keys for each in reversed(adapters) for layer, keys in each.keys.items()}


def resize(adapter: Adapter, rank: int) -> tuple[Adapter, float]:
    """Returns the nearest adapter with no layer above `rank`, and its distance from this one as a
    share of its LoRA layers' norm. Weights that were trained in full stay as they are."""
    if not isinstance(rank, numbers.Integral) or rank < 1:
        raise TunebookError(f"a rank is a whole number from 1 up, not {rank!r}")
    weights, alphas = dict(adapter.weights), dict(adapter.alphas)
    for layer in (layer for layer in alphas if adapter.rank(layer) > rank):
        u, values, vt = decompose(*stacked([adapter], [1], layer))
        # The values go into B alone, so that a rank with none can still be trained.
        weights |= _shaped(vt[:rank], (u * values)[:, :rank], adapter, layer)
        alphas[layer] = float(len(values[:rank]))
    small = replace(adapter, weights=weights, alphas=alphas, name=_named(adapter, f"rank {rank}"))
    difference = diff(adapter, small)
    layers = [layer for layer in difference.layers if layer.name in alphas]
    total = replace(difference, layers=layers).total
    return small, total.distance / (total.norm_a or 1)


def scale(adapter: Adapter, by: float = 1, blocks: Mapping[str, float] | None = None) -> Adapter:
    """Returns the adapter with every update multiplied by `by` and by its block's factor. Where
    blocks overlap, the later one counts. A factor of 0 mutes a block."""
    factors = layer_factors(adapter, by, blocks)
    ups = {k + B: adapter.weights[k + B] * np.float32(factor) for k, factor in factors.items()}
    biases = {k: bias * np.float32(factors[k]) for k, bias in adapter.biases.items()}
    return replace(
        adapter, weights=adapter.weights | ups, biases=biases, name=_named(adapter, "scaled")
    )


def layer_factors(
    adapter: Adapter, by: float = 1, blocks: Mapping[str, float] | None = None
) -> dict[str, float]:
    """Returns the number that `scale` multiplies each layer's update by."""
    if adapter.in_full:
        adapter.refuse_extras("which was trained in full, so it has no update to scale")
    by, factors = _factor(by), dict.fromkeys(adapter.alphas, 1.0)
    for block, factor in (blocks or {}).items():
        factors |= dict.fromkeys(in_blocks(factors, [block], "adapter"), _factor(factor))
    return {layer: by * factor for layer, factor in factors.items()}


def _factor(value: float) -> float:
    is_number = isinstance(value, numbers.Real) and math.isfinite(value)
    if not is_number or abs(value) > MAX_FACTOR:
        raise TunebookError(
            f"a weight or factor is a number within ±{MAX_FACTOR:,.0f}, not {value!r}"
        )
    return float(value)


def _named(adapter: Adapter, change: str) -> str:
    return f"{adapter.name}, {change}" if adapter.name else change


def _shaped(down: Doubles, up: Doubles, like: Adapter, layer: str) -> Arrays:
    """Returns two matrices as a layer's weights, with the kernel shape that it has in `like`."""
    shape_a = (len(down), *like.weights[layer + A].shape[1:])
    shape_b = (*up.shape, *like.weights[layer + B].shape[2:])
    return {
        layer + A: np.ascontiguousarray(down.reshape(shape_a), np.float32),
        layer + B: np.ascontiguousarray(up.reshape(shape_b), np.float32),
    }
