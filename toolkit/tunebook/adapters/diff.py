"""Comparing adapters by their updates.

Factors are not unique, so they say nothing on their own.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import in_model_order, refuse_other_models
from tunebook.adapters.terms import Doubles, Term, inner, spectrum, squared_size
from tunebook.adapters.updates import on_a_base, sum_outline, update_terms
from tunebook.errors import TunebookError, warn

# Factors are float32, so a distance below this share of their size is their rounding.
_RESOLUTION = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Change:
    """The Frobenius norms of two updates to a layer. A missing layer is an update of zero."""

    name: str
    norm_a: float
    norm_b: float
    distance: float
    cosine: float  # 0 if either update is zero


@dataclass(frozen=True, repr=False)
class Difference:
    names: tuple[str, str]
    layers: list[Change]

    @property
    def total(self) -> Change:
        """The change over all layers, taken as one vector."""
        a, b, distance = (
            math.hypot(*(getattr(layer, key) for layer in self.layers))
            for key in ("norm_a", "norm_b", "distance")
        )
        product = sum(layer.cosine * layer.norm_a * layer.norm_b for layer in self.layers)
        return Change("all layers", a, b, distance, _cosine(product, a, b))

    def __repr__(self) -> str:
        total = self.total
        return (
            f"<{' → '.join(self.names)}: {len(self.layers)} layers, norms {total.norm_a:.3g} and "
            f"{total.norm_b:.3g}, distance {total.distance:.3g}, cosine {total.cosine:.3f}>"
        )

    def to_dict(self) -> dict[str, Any]:
        """Returns what `tunebook diff --json` prints."""
        return {"layers": [asdict(layer) for layer in self.layers]}


def diff(a: Adapter, b: Adapter) -> Difference:
    refuse_other_models([a, b])
    if (a.kind is None) != (b.kind is None):
        raise TunebookError(
            f"{a.name or 'A'} and {b.name or 'B'}: one is a LoRA adapter and the other whole "
            "weights, which are not compared"
        )
    if a.layers.keys().isdisjoint(b.layers):
        warn(
            f"{a.name or 'A'} and {b.name or 'B'} share no layer, so their cosine of 0 says "
            f"nothing. The first has {min(a.layers, default='none')}, and the second "
            f"{min(b.layers, default='none')}; are they for the same model?"
        )
    a, b = on_a_base([a, b])
    layers = [
        (_change if layer in a.alphas or layer in b.alphas else _whole_change)(a, b, layer)
        for layer in in_model_order([*a.layers, *b.layers])
    ]
    return Difference((a.name or "A", b.name or "B"), layers)


def _change(a: Adapter, b: Adapter, layer: str) -> Change:
    outputs = sum_outline([a, b], layer).outputs
    (of_a, size_a), (of_b, size_b) = _update(a, layer), _update(b, layer)
    first, second, product = inner(of_a, of_a), inner(of_b, of_b), inner(of_a, of_b)
    if layer in a.biases or layer in b.biases:  # which is one more column of the update
        x, y = (each.biases.get(layer, np.zeros(outputs)).astype(float) for each in (a, b))
        first, second, product = first + x @ x, second + y @ y, product + x @ y
    norm_a, norm_b = _norm(first, size_a), _norm(second, size_b)
    distance = _norm(first + second - 2 * product, size_a + size_b)
    cosine = 1.0 if norm_a and norm_b and not distance else _cosine(product, norm_a, norm_b)
    return Change(layer, norm_a, norm_b, distance, cosine)


def _update(adapter: Adapter, layer: str, weight: float = 1) -> tuple[list[Term], float]:
    """Returns a layer's update times `weight`, and the squared size of all that went into it."""
    if layer not in adapter.alphas:
        return [], 0.0
    terms, frozen_size = update_terms(adapter, layer)
    size = weight**2 * (frozen_size + sum(map(squared_size, terms)))
    return terms if weight == 1 else [term.scaled(weight) for term in terms], size


def _norm(square: float, size: float) -> float:
    """Returns the root of a sum, or 0 if that is within the rounding of terms of this `size`."""
    return math.sqrt(square) if square > _RESOLUTION**2 * size else 0.0


def _whole_change(a: Adapter, b: Adapter, layer: str) -> Change:
    """Compares a fully trained layer, whose update is how far its weight and bias have moved."""
    first = second = product = apart = 0.0
    for name in {*a.layers.get(layer, ()), *b.layers.get(layer, ())}:
        x, y = _movements([a, b], name)
        first += np.vdot(x, x)
        second += np.vdot(y, y)
        product += np.vdot(x, y)
        apart += np.vdot(x - y, x - y)
    norm_a, norm_b, distance = map(math.sqrt, (first, second, apart))
    return Change(layer, norm_a, norm_b, distance, _cosine(product, norm_a, norm_b))


def _movements(adapters: Sequence[Adapter], name: str) -> list[Doubles]:
    """Returns how far a whole weight moved in each adapter, or zeros where it was not trained. An
    export has lost its first values, so it moved from the other adapter's, or else from zero."""
    shapes = {each.weights[name].shape for each in adapters if name in each.weights}
    if len(shapes) > 1:
        names = " and ".join(each.name for each in adapters)
        raise TunebookError(f"{names} are for different models: {name} has the shapes {shapes}")
    firsts = [each.first_value(name) for each in adapters]
    known = next((first for first in firsts if first is not None), 0)
    return [
        np.subtract(each.weights[name], known if first is None else first, dtype=np.float64)
        if name in each.weights
        else np.zeros(min(shapes))
        for each, first in zip(adapters, firsts, strict=True)
    ]


def _cosine(product: float, norm_a: float, norm_b: float) -> float:
    return float(min(max(product / norm_a / norm_b, -1), 1)) if norm_a and norm_b else 0.0


def singular_values(adapters: Sequence[Adapter], weights: Sequence[float], layer: str) -> Doubles:
    """Returns the singular values of the updates' weighted sum, largest first, rounding as 0."""
    names = [e.layers[layer][0] for e in adapters if layer in e.layers and layer not in e.alphas]
    if names:
        total = np.atleast_2d(np.tensordot(weights, _movements(adapters, names[0]), 1))
        return np.asarray(np.linalg.svd(total.reshape(len(total), -1), compute_uv=False))
    sum_outline(adapters, layer)  # raises unless they have the layer, in one shape
    pairs = zip(on_a_base(adapters), weights, strict=True)
    updates = [_update(each, layer, weight) for each, weight in pairs]
    values = spectrum([term for terms, _ in updates for term in terms])
    return np.where(values > _RESOLUTION * math.sqrt(sum(size for _, size in updates)), values, 0)


def effective_rank(values: Doubles) -> float:
    """Returns e to the entropy of the singular values' shares, so k equal values give k."""
    shares = values[values > 0] / (values.sum() or 1)
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0
