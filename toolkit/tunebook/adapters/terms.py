"""A layer's update as a sum of terms, and the algebra that needs no full matrix of one.

Every term stands for a matrix of (outputs, all else). They are float64, since a distance is a small
difference of large sums.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]


def matrix(weight: NDArray[Any]) -> Doubles:
    """Returns a weight as (outputs, all else), a convolution's too."""
    return np.asarray(weight, np.float64).reshape(len(weight), -1)


@dataclass(frozen=True, eq=False)
class Product:
    """up · down, as in LoRA."""

    up: Doubles
    down: Doubles

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    @property
    def rank(self) -> int:
        return len(self.down)

    def dense(self) -> Doubles:
        return self.up @ self.down

    def times(self, columns: Doubles) -> Doubles:
        return self.up @ (self.down @ columns)

    def scaled(self, factor: float | Doubles) -> "Product":
        return Product(self.up * factor, self.down)

    def factored(self) -> "Product":
        return self

    def rows(self, rows: slice | NDArray[np.intp]) -> "Product":
        return Product(self.up[rows], self.down)


@dataclass(frozen=True, eq=False)
class Dense:
    """A matrix that is held in full."""

    values: Doubles

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.values.shape[1]

    @property
    def rank(self) -> int:
        return min(self.shape)

    def dense(self) -> Doubles:
        return self.values

    def times(self, columns: Doubles) -> Doubles:
        return self.values @ columns

    def scaled(self, factor: float) -> "Dense":
        return Dense(self.values * factor)

    def factored(self) -> Product:
        if len(self.values) < self.values.shape[1]:
            return Product(np.eye(self.rank), self.values)
        return Product(self.values, np.eye(self.rank))

    def rows(self, rows: slice | NDArray[np.intp]) -> "Dense":
        return Dense(self.values[rows])


@dataclass(frozen=True, eq=False)
class Kronecker:
    """w1 ⊗ w2, as in LoKr."""

    w1: Product | Dense
    w2: Product | Dense

    @property
    def shape(self) -> tuple[int, int]:
        return self.w1.shape[0] * self.w2.shape[0], self.w1.shape[1] * self.w2.shape[1]

    @property
    def rank(self) -> int:
        return self.w1.rank * self.w2.rank

    def dense(self) -> Doubles:
        return _kron(self.w1.dense(), self.w2.dense())

    def times(self, columns: Doubles) -> Doubles:
        blocks = self.w2.times(columns.reshape(self.w1.shape[1], self.w2.shape[1], -1))
        return self.w1.times(blocks.reshape(len(blocks), -1)).reshape(self.shape[0], -1)

    def scaled(self, factor: float) -> "Kronecker":
        return Kronecker(self.w1.scaled(factor), self.w2)

    def factored(self) -> Product:
        first, second = self.w1.factored(), self.w2.factored()
        return Product(_kron(first.up, second.up), _kron(first.down, second.down))


Term = Product | Dense | Kronecker


def _kron(first: Doubles, second: Doubles) -> Doubles:
    return np.asarray(np.kron(first, second), np.float64)


def hadamard(first: Product, second: Product) -> Product | Dense:
    """Returns the elementwise product of two updates, as in LoHa. Its rank is the product of
    theirs: each pair of their ranks gives one."""
    (rows, columns), rank = first.shape, first.rank * second.rank
    if rank >= min(rows, columns):
        return Dense(first.dense() * second.dense())
    up = first.up[:, :, None] * second.up[:, None, :]
    down = first.down[:, None, :] * second.down[None, :, :]
    return Product(up.reshape(rows, rank), down.reshape(rank, columns))


def row_ranges(term: Term, start: int, count: int, unit: int) -> list[Term]:
    """Returns `count` rows of a term from `start`, going round past its end. Both are multiples of
    `unit`. Where they cut through w2, each piece of w2 makes a Kronecker product of its own."""
    if not isinstance(term, Kronecker):
        return [term.rows(np.arange(start, start + count) % term.shape[0])]
    height = math.gcd(term.w2.shape[0], unit)
    pieces = term.w2.shape[0] // height
    blocks = np.arange(start, start + count, height) % term.shape[0] // height
    w1 = term.w1.dense()[blocks // pieces]
    if pieces == 1:
        return [Kronecker(Dense(w1), term.w2)]
    found: list[Term] = []
    for piece in np.unique(blocks % pieces):
        is_used = blocks % pieces == piece
        chosen = Product(np.eye(len(blocks))[:, is_used], w1[is_used])
        found.append(Kronecker(chosen, term.w2.rows(slice(piece * height, (piece + 1) * height))))
    return found


def inner(some: Sequence[Term], others: Sequence[Term]) -> float:
    """Returns the Frobenius inner product of two sums."""
    return sum(_inner(first, second) for first in some for second in others)


def _inner(first: Term, second: Term) -> float:
    if isinstance(second, Product):
        return float(np.vdot(second.up, first.times(second.down.T)))
    if isinstance(first, Product):
        return _inner(second, first)
    if isinstance(first, Kronecker) and isinstance(second, Kronecker):  # noqa: SIM102
        if first.w1.shape == second.w1.shape:
            return _inner(first.w1, second.w1) * _inner(first.w2, second.w2)
    return float(np.vdot(first.dense(), second.dense()))


def squared_size(term: Term) -> float:
    """Returns the squared norm that a term would have if none of its ranks cancelled another. Its
    rounding error grows with that."""
    if isinstance(term, Product):
        return float((term.up**2).sum(0) @ (term.down**2).sum(1))
    if isinstance(term, Dense):
        return float(np.vdot(term.values, term.values))
    return squared_size(term.w1) * squared_size(term.w2)


def dense(terms: Sequence[Term]) -> Doubles:
    return sum((term.dense() for term in terms[1:]), terms[0].dense())


def _is_thin(terms: Sequence[Term]) -> bool:
    are_products = all(isinstance(term, Product) for term in terms)
    return are_products or sum(term.rank for term in terms) < min(terms[0].shape)


def as_product(terms: Sequence[Term]) -> Product:
    """Returns the sum exactly. The ranks add up, though only LoRA's go past the full rank."""
    if not _is_thin(terms):
        return Dense(dense(terms)).factored()
    parts = [term.factored() for term in terms]
    return Product(np.hstack([p.up for p in parts]), np.vstack([p.down for p in parts]))


def _svd(term: Product | Dense) -> tuple[Doubles, Doubles, Doubles]:
    """Returns the thin SVD: U, the singular values, and Vᵀ."""
    if isinstance(term, Dense):
        return np.linalg.svd(term.values, full_matrices=False)
    left, upper = np.linalg.qr(term.up)
    right, lower = np.linalg.qr(term.down.T)
    u, values, vt = np.linalg.svd(upper @ lower.T, full_matrices=False)
    return left @ u, values, vt @ right.T


def spectrum(terms: Sequence[Term]) -> Doubles:
    """Returns the sum's singular values, largest first."""
    if len(terms) == 1 and isinstance(only := terms[0], Kronecker):
        return np.sort(np.outer(spectrum([only.w1]), spectrum([only.w2])), axis=None)[::-1]
    if _is_thin(terms):
        return _svd(as_product(terms))[1]
    return np.asarray(np.linalg.svd(dense(terms), compute_uv=False))


def truncated(terms: Sequence[Term], rank: int) -> Product:
    """Returns the nearest matrix of at most this rank. The singular values go into `up` alone, so
    that a rank with none can still be trained."""
    if len(terms) == 1 and isinstance(only := terms[0], Kronecker):
        (u1, values1, vt1), (u2, values2, vt2) = _svd(only.w1), _svd(only.w2)
        every = np.outer(values1, values2)
        i, j = np.unravel_index(np.argsort(-every, axis=None)[:rank], every.shape)
        up = (u1[:, None, i] * u2[None, :, j]).reshape(-1, len(i)) * every[i, j]
        return Product(up, (vt1[i, :, None] * vt2[j, None, :]).reshape(len(i), -1))
    u, values, vt = _svd(as_product(terms) if _is_thin(terms) else _leading(dense(terms), rank))
    return Product((u * values)[:, :rank], vt[:rank])


def _leading(values: Doubles, rank: int) -> Product:
    """Projects a matrix onto its leading singular vectors. The eigenvectors of its shorter side's
    Gram matrix are those, and are found several times faster than by an SVD."""
    if len(values) > values.shape[1]:
        transposed = _leading(values.T, rank)
        return Product(transposed.down.T, transposed.up.T)
    vectors = np.linalg.eigh(values @ values.T)[1][:, -rank:]
    return Product(vectors, vectors.T @ values)
