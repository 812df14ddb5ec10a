"""Comparing adapters by their updates, scale × B·A, which no full matrix is needed for.

A and B are not unique, so they say nothing on their own.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import in_model_order, refuse_other_models
from tunebook.errors import TunebookError, suggest, warn

Doubles = NDArray[np.float64]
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
    layers = [
        (_change if layer in a.alphas or layer in b.alphas else _whole_change)(a, b, layer)
        for layer in in_model_order([*a.layers, *b.layers])
    ]
    return Difference((a.name or "A", b.name or "B"), layers)


def _change(a: Adapter, b: Adapter, layer: str) -> Change:
    """Compares a LoRA layer in rank × rank space: ⟨B₁A₁, B₂A₂⟩ is the sum of (B₁ᵀB₂) ∘ (A₁A₂ᵀ)."""
    down, up, scales = stacked([a, b], [1, 1], layer)
    terms = (down @ down.T) * (up.T @ up) * np.outer(scales, scales)
    cut = a.rank(layer) if layer in a.alphas else 0
    of_a, of_b = terms[:cut, :cut], terms[cut:, cut:]
    first, second, product = of_a.sum(), of_b.sum(), terms[:cut, cut:].sum()
    if layer in a.biases or layer in b.biases:  # which is one more column of the update
        x, y = (each.biases.get(layer, np.zeros(len(up))).astype(float) for each in (a, b))
        first, second, product = first + x @ x, second + y @ y, product + x @ y
    norm_a, norm_b = _norm(first, of_a), _norm(second, of_b)
    distance = _norm(first + second - 2 * product, terms)
    cosine = 1.0 if norm_a and norm_b and not distance else _cosine(product, norm_a, norm_b)
    return Change(layer, norm_a, norm_b, distance, cosine)


def _norm(square: float, terms: Doubles) -> float:
    """Returns the root of a sum of `terms`, or 0 if it is within their rounding."""
    return math.sqrt(square) if square > _RESOLUTION**2 * terms.trace() else 0.0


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


def stacked(
    adapters: Sequence[Adapter], weights: Sequence[float], layer: str
) -> tuple[Doubles, Doubles, Doubles]:
    """Returns A (ranks, inputs), B (outputs, ranks) and a scale for each rank, whose product is the
    weighted sum of the adapters' updates. They are float64, since a distance is a small difference
    of large sums."""
    having = [(each, w) for each, w in zip(adapters, weights, strict=True) if layer in each.alphas]
    if not having:
        valid = (name for each in adapters for name in each.layers)
        raise TunebookError(f'there is no layer "{layer}"; {suggest(layer, valid)}')
    downs, ups = zip(*(each.matrices(layer) for each, _ in having), strict=True)
    shapes = [(len(up), down.shape[1]) for down, up in zip(downs, ups, strict=True)]
    for (other, _), shape in zip(having, shapes, strict=True):
        if shape != shapes[0]:
            raise TunebookError(
                f"{having[0][0].name or 'one adapter'} and {other.name or 'another'} are for "
                f"different models: {layer} is {shapes[0]} in one and {shape} in the other"
            )
    scales = np.repeat([w * each.scale(layer) for each, w in having], list(map(len, downs)))
    return np.concatenate(downs, dtype=float), np.concatenate(ups, 1, dtype=float), scales


def decompose(down: Doubles, up: Doubles, scales: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    """Returns the thin SVD of what `stacked` gave: U, the singular values, and Vᵀ."""
    left, upper = np.linalg.qr(up * scales)
    right, lower = np.linalg.qr(down.T)
    u, values, vt = np.linalg.svd(upper @ lower.T, full_matrices=False)
    return left @ u, values, vt @ right.T


def singular_values(adapters: Sequence[Adapter], weights: Sequence[float], layer: str) -> Doubles:
    """Returns the singular values of the updates' weighted sum, largest first, rounding as 0."""
    names = [e.layers[layer][0] for e in adapters if layer in e.layers and layer not in e.alphas]
    if names:
        total = np.atleast_2d(np.tensordot(weights, _movements(adapters, names[0]), 1))
        return np.asarray(np.linalg.svd(total.reshape(len(total), -1), compute_uv=False))
    down, up, scales = stacked(adapters, weights, layer)
    size = np.linalg.norm(scales * np.linalg.norm(down, axis=1) * np.linalg.norm(up, axis=0))
    values = decompose(down, up, scales)[1]
    return np.where(values > _RESOLUTION * size, values, 0)


def effective_rank(values: Doubles) -> float:
    """Returns e to the entropy of the singular values' shares, so k equal values give k."""
    shares = values[values > 0] / (values.sum() or 1)
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0
