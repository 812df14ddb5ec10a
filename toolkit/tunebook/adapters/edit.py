"""New adapters from old ones. Nothing here changes the adapter that it is given."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunebook.adapters import updates
from tunebook.adapters.adapter import Adapter, Keys
from tunebook.adapters.diff import diff
from tunebook.adapters.lazy import lazy_layer, lora_layer, refuse_large
from tunebook.adapters.names import (
    in_model_order,
    is_for_a_known_model,
    namings_with,
    refuse_other_models,
)
from tunebook.adapters.terms import Term, as_product, matrix, truncated
from tunebook.errors import TunebookError, warn
from tunebook.training.kinds import DORA, LOKR, LORA, MAGNITUDE, W1, B, Layer, of_layers
from tunebook.training.lora import in_blocks
from tunebook.training.task import Arrays

MAX_FACTOR = 1e6


def merge(
    adapters: Sequence[Adapter], weights: Sequence[float] | None = None, rank: int | None = None
) -> Adapter:
    """Returns the weighted sum of the updates: a DoRA if any of them is one, and else a LoRA. It is
    exact, at the sum of their ranks, unless each layer is cut to `rank`."""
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
    name = " + ".join(each.name or "an adapter" for each in adapters)
    adapters = updates.on_a_base(adapters)
    dora = next((each for each in adapters if each.kind == DORA), None)
    if dora and any(each.biases for each in adapters):
        raise TunebookError(f"{name}: no loader takes both DoRA and changes to biases in one file")
    layers = in_model_order(layer for each in adapters for layer in each.alphas)
    outlines = [updates.sum_outline(adapters, layer) for layer in layers]
    if rank is None:
        refuse_large(outlines, name, "give the merge a rank to cut each layer to")
    else:
        _check_rank(rank)
    if dora:  # whose base model then stands for them all
        adapters = [replace(each, base=dora.found_base) for each in adapters]
    kernels: dict[str, tuple[int, ...]] = {}
    for each in adapters:
        kernels |= {k: size for k, size in updates.kernels(each).items() if not kernels.get(k)}
    merged: Arrays = {}
    alphas = {}
    for layer in layers:
        having = [pair for pair in zip(adapters, weights, strict=True) if layer in pair[0].alphas]
        summed = _sum(having, layer, rank, kernels[layer], bool(dora))
        merged |= {layer + suffix: weight for suffix, weight in summed.items()}
        alphas[layer] = float(summed[B].shape[1])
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
        name,
        tuple(path for each in adapters for path in each.sources),
        biases,
        _merged_keys(adapters, alphas),
        _merged_options(adapters),
        adapters[0].buffers,
        kind=DORA if dora else LORA,
        base=next((each.base for each in adapters if each.base), None),
        base_prefix=adapters[0].base_prefix,
        pipeline=next((each.pipeline for each in adapters if each.base_model), ""),
        clip_skip=adapters[0].clip_skip
        if len({each.clip_skip for each in adapters}) == 1
        else None,
    )


def _sum(
    weighted: Sequence[tuple[Adapter, float]],
    layer: str,
    rank: int | None,
    kernel: tuple[int, ...],
    is_dora: bool,
) -> Layer:
    """Returns the weights, at a scale of 1, of a weighted sum of updates cut to `rank`. DoRA's
    gains are summed apart from its factors, and are never cut."""
    frozen = matrix(weighted[0][0].frozen(layer)) if is_dora else np.empty((0, 0))
    gains = np.ones((len(frozen), 1))
    terms: list[Term] = []
    for adapter, weight in weighted:
        if adapter.kind == DORA:
            own_gains, product = updates.split_dora(adapter, layer, frozen)
            gains += weight * (own_gains - 1)
            terms.append(product.scaled(weight))
        else:
            terms += [term.scaled(weight) for term in updates.factor_terms(adapter, layer)]
    if rank is None or sum(term.rank for term in terms) <= rank:
        product = as_product(terms)
    else:
        product = truncated(terms, rank)
    if not is_dora:
        return lora_layer(product, kernel)
    magnitudes, product = updates.join_dora(gains, product, frozen)
    return lora_layer(product, kernel) | {MAGNITUDE: magnitudes}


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
    """Returns the adapter with each layer cut to `rank`, and its distance from this one as a share
    of its layers' norm. A DoRA stays one, and any other kind becomes the nearest LoRA. Weights that
    were trained in full stay as they are."""
    _check_rank(rank)
    weights, alphas = {k: adapter.weights[k] for k in adapter.in_full}, dict(adapter.alphas)
    kernels, is_dora = updates.kernels(adapter), adapter.kind == DORA
    for layer in alphas:
        lazy = lazy_layer(adapter.weights, layer)
        is_converted = adapter.kind == LOKR or (lazy and lazy.terms)
        if is_converted or adapter.rank(layer) > rank:
            cut = _sum([(adapter, 1)], layer, rank, kernels[layer], is_dora)
            weights |= {layer + suffix: weight for suffix, weight in cut.items()}
            alphas[layer] = float(cut[B].shape[1])
        else:
            weights |= of_layers(adapter.weights, [layer])
    name, kind = _named(adapter, f"rank {rank}"), DORA if is_dora else LORA
    small = replace(adapter, weights=weights, alphas=alphas, name=name, kind=kind)
    difference = diff(adapter, small)
    layers = [layer for layer in difference.layers if layer.name in alphas]
    total = replace(difference, layers=layers).total
    return small, total.distance / (total.norm_a or 1)


def _check_rank(rank: int) -> None:
    if not isinstance(rank, numbers.Integral) or rank < 1:
        raise TunebookError(f"a rank is a whole number from 1 up, not {rank!r}")


def scale(adapter: Adapter, by: float = 1, blocks: Mapping[str, float] | None = None) -> Adapter:
    """Returns the adapter with every update multiplied by `by` and by its block's factor. Where
    blocks overlap, the later one counts. A factor of 0 mutes a block. Its kind stays."""
    factors = layer_factors(adapter, by, blocks)
    weights = dict(adapter.weights)
    for layer, factor in factors.items():
        if adapter.kind != DORA:
            key = layer + (W1 if adapter.kind == LOKR else B)
            weights[key] = weights[key] * np.float32(factor)
        elif factor != 1:
            scaled = _sum([(adapter, factor)], layer, None, (), is_dora=True)
            up = scaled[B] / np.float32(adapter.scale(layer) or 1)  # so that its alpha stays
            weights[layer + B] = up.reshape(weights[layer + B].shape)
            weights[layer + MAGNITUDE] = scaled[MAGNITUDE]
    biases = {k: bias * np.float32(factors[k]) for k, bias in adapter.biases.items()}
    return replace(adapter, weights=weights, biases=biases, name=_named(adapter, "scaled"))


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
