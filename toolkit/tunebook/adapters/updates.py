"""What an adapter of any kind adds to a layer's weight, and the same as LoRA.

DoRA makes a frozen weight W into g ∘ (W + B·A), with a gain g for each row. Any sum of such updates
has that form too, so DoRA is edited through its gains, and its magnitudes are then measured anew.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tunebook.adapters import names
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.base_model import Base
from tunebook.adapters.lazy import LazyWeights, Outline, converted, in_memory, lazy_layer
from tunebook.adapters.terms import (
    Dense,
    Doubles,
    Kronecker,
    Product,
    Term,
    as_product,
    matrix,
)
from tunebook.errors import TunebookError, suggest
from tunebook.training import kinds
from tunebook.training.kinds import DORA, LORA, MAGNITUDE, W1, W2, W2_A, W2_B, A, B
from tunebook.training.streams import Floats

_LEAST_GAIN = 1e-7  # B is divided by a row's gain. This much of W is below float32's rounding


def factor_terms(adapter: Adapter, layer: str) -> list[Term]:
    """Returns what a layer's factors add, which for all but DoRA is its whole update."""
    if (lazy := lazy_layer(adapter.weights, layer)) and lazy.terms:
        return lazy.terms()
    flat = {k: matrix(v) for k, v in kinds.weights_of(adapter.weights, layer).items()}
    if W1 not in flat:
        return [Product(flat[B] * adapter.scale(layer), flat[A])]
    w2 = Dense(flat[W2]) if W2 in flat else Product(flat[W2_A], flat[W2_B])
    return [Kronecker(Dense(flat[W1] * adapter.scale(layer)), w2)]


def update_terms(adapter: Adapter, layer: str) -> tuple[list[Term], float]:
    """Returns a layer's whole update, and the squared norm of the frozen weight if that has a part
    in it."""
    if adapter.kind != DORA:
        return factor_terms(adapter, layer), 0.0
    frozen = matrix(adapter.frozen(layer))
    gains, product = split_dora(adapter, layer, frozen)
    return [product, Dense((gains - 1) * frozen)], float(np.vdot(frozen, frozen))


def split_dora(adapter: Adapter, layer: str, frozen: Doubles) -> tuple[Doubles, Product]:
    """Returns the gains as (outputs, 1), and the product that is added to gains ∘ W."""
    product = as_product(factor_terms(adapter, layer))
    lengths, magnitudes = row_norms(frozen, product), matrix(adapter.weights[layer + MAGNITUDE])
    gains = kinds.gains_of(magnitudes, lengths)
    return gains, product.scaled(gains)


def join_dora(gains: Doubles, product: Product, frozen: Doubles) -> tuple[Floats, Product]:
    """Undoes `split_dora`, and returns the magnitudes and B·A."""
    gains = np.where(np.abs(gains) < _LEAST_GAIN, _LEAST_GAIN, gains)
    product = product.scaled(1 / gains)
    return (gains * row_norms(frozen, product)).ravel().astype(np.float32), product


def row_norms(frozen: Doubles, product: Product) -> Doubles:
    """Returns the length of each row of W + B·A, as (outputs, 1), without making that matrix."""
    up, down = product.up, product.down
    squares = np.einsum("ij,ij->i", frozen, frozen)
    squares += np.einsum("ij,ij->i", up, 2 * (frozen @ down.T) + up @ (down @ down.T))
    return np.asarray(np.sqrt(squares.clip(0)))[:, None]


def outline(adapter: Adapter, layer: str) -> Outline:
    """Returns the size of a layer's factors as LoRA, without converting them."""
    if (lazy := lazy_layer(adapter.weights, layer)) and lazy.outline:
        return lazy.outline
    shapes = kinds.layer_shapes(adapter.weights, layer)
    outputs, inputs = adapter.shape(layer)
    if W1 not in shapes:
        return Outline(outputs, inputs, shapes[A][0])
    of_w2 = min(shapes[W2][0], math.prod(shapes[W2][1:])) if W2 in shapes else shapes[W2_B][0]
    return Outline(outputs, inputs, min(min(shapes[W1]) * of_w2, outputs, inputs))


def sum_outline(adapters: Sequence[Adapter], layer: str) -> Outline:
    """Returns the size of the sum of the adapters' layers. Raises if their shapes differ."""
    having = [each for each in adapters if layer in each.alphas]
    if not having:
        valid = (name for each in adapters for name in each.layers)
        raise TunebookError(f'there is no layer "{layer}"; {suggest(layer, valid)}')
    first, *others = outlines = [outline(each, layer) for each in having]
    for other, found in zip(having[1:], others, strict=True):
        if found[:2] != first[:2]:
            raise TunebookError(
                f"{having[0].name or 'one adapter'} and {other.name or 'another'} are for "
                f"different models: {layer} is {first[:2]} in one and {found[:2]} in the other"
            )
    return first._replace(rank=min(sum(each.rank for each in outlines), *first[:2]))


def on_a_base(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Returns the adapters, of which a DoRA whose base model is not at hand has another's."""
    if all(each.kind != DORA for each in adapters):
        return list(adapters)
    base = next((each.found_base for each in adapters if each.found_base), None)
    return [each if each.found_base else replace(each, base=base) for each in adapters]


def kernels(adapter: Adapter) -> dict[str, tuple[int, ...]]:
    """Returns each layer's kernel size, which is () for a linear layer."""
    found, inputs = {}, {}
    for layer in adapter.alphas:
        if (lazy := lazy_layer(adapter.weights, layer)) and lazy.outline:
            found[layer] = lazy.kernel
        elif shaped := [layer + end for end in (A, W2) if layer + end in adapter.weights]:
            found[layer] = adapter.weights[shaped[0]].shape[2:]
        if adapter.kind == kinds.LOKR:
            inputs[layer] = outline(adapter, layer).inputs
    if len(found) == len(adapter.alphas):
        return found
    return infer_kernels(inputs, adapter.family, adapter.found_base) | found


def infer_kernels(
    inputs: Mapping[str, int], family: str | None, base: Base | None
) -> dict[str, tuple[int, ...]]:
    """Returns the kernel sizes of layers whose factors are stored flat, as LoKr's and LoHa's are.
    They come from the base model if it is at hand, and otherwise from the layers' names."""
    found = names.unet_kernels(inputs, family)
    for layer in inputs:
        if base and (shape := base.shape(layer)):
            found[layer] = shape[2:]
    return {
        k: () if n % math.prod(found.get(k, ())) else found.get(k, ()) for k, n in inputs.items()
    }


def to_lora(adapter: Adapter, cure: str = "tb.resize gives the nearest of a lower rank") -> Adapter:
    """Returns a LoRA with exactly the adapter's updates. `cure` ends the error for one that would
    be too large. A DoRA has none but at full rank, and is refused."""
    if adapter.kind in (None, LORA, DORA):
        return adapter.as_lora()
    sizes, outlines = kernels(adapter), {k: outline(adapter, k) for k in adapter.alphas}
    layers = {k: converted(partial(factor_terms, adapter, k), outlines[k], sizes[k]) for k in sizes}
    weights = in_memory(LazyWeights(layers), adapter.name or "the adapter", cure)
    weights |= {name: adapter.weights[name] for name in adapter.in_full}
    alphas = {layer: float(each.rank) for layer, each in outlines.items()}
    return replace(adapter, weights=weights, alphas=alphas, kind=LORA)
