"""Other tools' DoRA as Tunebook's, and Tunebook's as ComfyUI needs it."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import cast

import numpy as np

from tunebook.adapters import updates
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.lazy import LazyLayer, LazyWeights, Outline, converted
from tunebook.adapters.tensors import Tensors
from tunebook.adapters.terms import Dense, Doubles, Term, as_product, dense, matrix
from tunebook.errors import TunebookError
from tunebook.training.kinds import DORA, MAGNITUDE, Layer, gains_of
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

Group = tuple[str, ...]  # the layers that one layer of a file stands for


def with_magnitudes(plain: Adapter, by_output: Arrays, by_input: Mapping[Group, Floats]) -> Adapter:
    """Returns a file's adapter, from its factors as a lazy LoRA and the magnitudes that it has.

    It is a DoRA if they all go by output. A layer that has none gets those that change nothing.
    No DoRA of ours has magnitudes by input, so then it is a LoRA of full rank.
    """
    assert isinstance(plain.weights, LazyWeights)
    if plain.biases:
        raise ValueError("has both DoRA's magnitudes and changes to biases, which is not read")
    if by_input:
        plain.require_base("has DoRA's magnitudes by input")
        return _at_full_rank(plain, by_output, by_input)
    if len(by_output) < len(plain.alphas):
        plain.require_base("has DoRA's magnitudes in only some layers")

    def load(name: str, layer: LazyLayer) -> Layer:
        if name in by_output:
            return layer.load() | {MAGNITUDE: by_output[name]}
        product = as_product(updates.factor_terms(plain, name))
        lengths = updates.row_norms(matrix(plain.frozen(name)), product)
        return layer.load() | {MAGNITUDE: lengths.ravel().astype(np.float32)}

    layers = {
        name: layer._replace(suffixes=(*layer.suffixes, MAGNITUDE), load=partial(load, name, layer))
        for name, layer in plain.weights.layers.items()
    }
    return replace(plain, weights=cast(Arrays, LazyWeights(layers)), kind=DORA)


def _at_full_rank(plain: Adapter, by_output: Arrays, by_input: Mapping[Group, Floats]) -> Adapter:
    assert isinstance(plain.weights, LazyWeights)

    @lru_cache(1)
    def changes(group: Group) -> dict[str, Doubles]:
        frozen = [matrix(plain.frozen(name)) for name in group]
        sums = [
            w + dense(updates.factor_terms(plain, k)) for k, w in zip(group, frozen, strict=True)
        ]
        if group in by_input:  # a fused layer's columns run through all its parts
            count = len(by_input[group])
            squares = sum((each**2).reshape(len(each), count, -1).sum((0, 2)) for each in sums)
            of_inputs = gains_of(by_input[group], np.sqrt(squares))
            gains = np.repeat(of_inputs, sums[0].shape[1] // count)
        else:
            gains = gains_of(by_output[group[0]], np.linalg.norm(sums[0], axis=1))[:, None]
        return {k: gains * each - w for k, each, w in zip(group, sums, frozen, strict=True)}

    def terms(group: Group, name: str) -> list[Term]:
        return [Dense(changes(group)[name])]

    layers, alphas, kernels = dict(plain.weights.layers), dict(plain.alphas), updates.kernels(plain)
    for group in (*by_input, *((name,) for name in by_output)):
        for name in group:
            outputs, inputs, _ = updates.outline(plain, name)
            outline = Outline(outputs, inputs, min(outputs, inputs))
            layers[name] = converted(partial(terms, group, name), outline, kernels[name])
            alphas[name] = float(outline.rank)
    return replace(plain, weights=cast(Arrays, LazyWeights(layers)), alphas=alphas)


# ComfyUI divides `dora_scale` by the norm of W, where DoRA divides by that of W + B·A. So a file
# for it holds magnitude × ‖W‖ / ‖W + B·A‖, and its header has those ratios, to read it back without
# W. They are no tensor, since ComfyUI would report that as a key that it did not load.
_RATIOS = "dora_scale_ratios"
_MAX_RATIOS = 5_900_000  # which a header that Tunebook reads has room for


def comfyui_ratios(adapter: Adapter, layer: str) -> Floats:
    """Returns what a layer's magnitudes are multiplied by, for ComfyUI to give DoRA's weight."""
    frozen = matrix(adapter.frozen(layer))
    lengths = updates.row_norms(frozen, as_product(updates.factor_terms(adapter, layer))).ravel()
    theirs = np.linalg.norm(frozen, axis=1) + np.finfo(np.float32).eps
    return gains_of(theirs, lengths).astype(np.float32)


def ratios_note(ratios: Arrays, name: str) -> dict[str, str]:
    """Returns the metadata that holds the ratios, which are given by their `dora_scale`'s key."""
    joined = np.concatenate([ratios[key] for key in sorted(ratios)]).astype("<f4")
    if len(joined) > _MAX_RATIOS:
        raise TunebookError(
            f"{name}: has {len(joined):,} magnitudes, and the limit for ComfyUI is "
            f'{_MAX_RATIOS:,}; use format "diffusers" or "peft"'
        )
    return {_RATIOS: base64.b64encode(joined.tobytes()).decode()}


def noted_ratios(tensors: Tensors) -> Arrays:
    """Returns what `ratios_note` was given, or nothing if the file is not such an export."""
    keys = sorted(key for key in tensors.shapes if key.endswith(".dora_scale"))
    if _RATIOS not in tensors.notes or not keys:
        return {}
    joined = np.frombuffer(base64.b64decode(tensors.notes[_RATIOS]), "<f4")
    ends = np.cumsum([np.prod(tensors.shapes[key], dtype=int) for key in keys])
    if len(joined) != ends[-1] or not (np.isfinite(joined) & (joined > 0)).all():
        raise ValueError(f"its {_RATIOS} do not fit its layers; export it again")
    return dict(zip(keys, np.split(joined, ends[:-1]), strict=True))
