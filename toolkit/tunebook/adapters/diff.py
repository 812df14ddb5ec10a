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
from tunebook.adapters.layout import in_order, refuse_other_models
from tunebook.core.errors import TunebookError, suggest, warn

Doubles = NDArray[np.float64]
# Factors are float32, so a distance below this share of their size is their rounding.
_RESOLUTION = 4 * float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Change:
    """Frobenius norms. A layer that an adapter lacks is an update of zero."""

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
        """All layers as one vector."""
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
        """What `tunebook diff --json` prints."""
        return {"layers": [asdict(layer) for layer in self.layers]}


def diff(a: Adapter, b: Adapter) -> Difference:
    refuse_other_models([a, b])
    if a.alphas.keys().isdisjoint(b.alphas):
        warn(
            f"{a.name or 'A'} and {b.name or 'B'} share no layer, so their cosine of 0 says "
            f"nothing. The first has {min(a.alphas, default='none')}, and the second "
            f"{min(b.alphas, default='none')}; are they for the same model?"
        )
    layers = [_change(a, b, layer) for layer in in_order([*a.alphas, *b.alphas])]
    return Difference((a.name or "A", b.name or "B"), layers)


def _change(a: Adapter, b: Adapter, layer: str) -> Change:
    """⟨B₁A₁, B₂A₂⟩ is the sum of (B₁ᵀB₂) ∘ (A₁A₂ᵀ), so one rank × rank table holds it all."""
    down, up, scales = stacked([a, b], [1, 1], layer)
    terms = (down @ down.T) * (up.T @ up) * np.outer(scales, scales)
    cut = a.rank(layer) if layer in a.alphas else 0
    first, second, product = (
        terms[:cut, :cut].sum(),
        terms[cut:, cut:].sum(),
        terms[:cut, cut:].sum(),
    )
    if layer in a.biases or layer in b.biases:  # which is one more column of the update
        x, y = (each.biases.get(layer, np.zeros(len(up))).astype(float) for each in (a, b))
        first, second, product = first + x @ x, second + y @ y, product + x @ y
    floor = _RESOLUTION**2 * terms.trace()
    norm_a, norm_b, distance = (
        math.sqrt(square) if square > least else 0.0
        for square, least in (
            (first, _RESOLUTION**2 * terms[:cut, :cut].trace()),
            (second, _RESOLUTION**2 * terms[cut:, cut:].trace()),
            (first + second - 2 * product, floor),
        )
    )
    cosine = 1.0 if norm_a and norm_b and not distance else _cosine(product, norm_a, norm_b)
    return Change(layer, norm_a, norm_b, distance, cosine)


def _cosine(product: float, norm_a: float, norm_b: float) -> float:
    return float(min(max(product / norm_a / norm_b, -1), 1)) if norm_a and norm_b else 0.0


def stacked(
    adapters: Sequence[Adapter], weights: Sequence[float], layer: str
) -> tuple[Doubles, Doubles, Doubles]:
    """A (ranks, inputs), B (outputs, ranks) and a scale for each rank, whose product is the
    weighted sum of the adapters' updates. In float64, since a distance is a small difference of
    large sums."""
    having = [(each, w) for each, w in zip(adapters, weights, strict=True) if layer in each.alphas]
    if not having:
        valid = (name for each in adapters for name in each.alphas)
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
    """The thin SVD of what `stacked` gave: U, the singular values, and Vᵀ."""
    left, upper = np.linalg.qr(up * scales)
    right, lower = np.linalg.qr(down.T)
    u, values, vt = np.linalg.svd(upper @ lower.T, full_matrices=False)
    return left @ u, values, vt @ right.T


def singular_values(adapters: Sequence[Adapter], weights: Sequence[float], layer: str) -> Doubles:
    """Of the weighted sum of the updates, largest first. Rounding shows as 0."""
    down, up, scales = stacked(adapters, weights, layer)
    size = np.linalg.norm(scales * np.linalg.norm(down, axis=1) * np.linalg.norm(up, axis=0))
    values = decompose(down, up, scales)[1]
    return np.where(values > _RESOLUTION * size, values, 0)


def effective_rank(values: Doubles) -> float:
    """e to the entropy of the singular values' shares: k equal values give k."""
    shares = values[values > 0] / (values.sum() or 1)
    return float(np.exp(-(shares * np.log(shares)).sum())) if len(shares) else 0.0
