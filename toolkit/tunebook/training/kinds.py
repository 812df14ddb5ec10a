"""The kinds of adapter: which weights each gives a layer, how they start, and what they compute.

With `scale` = alpha / rank, a frozen weight W becomes:

- LoRA: W + scale × B·A.
- DoRA: the same, with each output's row then brought to the length in `magnitude`.
- LoKr: W + scale × (w1 ⊗ w2), where w2 is whole, or the product w2_a·w2_b.

The weights have peft's names and shapes, but that a magnitude is always a vector.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.training.streams import Floats, Purpose, position_of, stream

LORA, DORA, LOKR = "lora", "dora", "lokr"
TITLES = {LORA: "LoRA", DORA: "DoRA", LOKR: "LoKr"}

# Each of these follows a layer's name in the name of one of its weights.
A, B = ".lora_A.weight", ".lora_B.weight"  # (rank, inputs, ...) and (outputs, rank, 1, ...)
MAGNITUDE = ".lora_magnitude_vector.weight"  # (outputs,)
W1, W2 = ".lokr_w1.weight", ".lokr_w2.weight"  # a matrix, and (rows, columns, ...)
W2_A, W2_B = ".lokr_w2_a.weight", ".lokr_w2_b.weight"  # (rows, rank) and (rank, all else)
SUFFIXES = (A, B, MAGNITUDE, W1, W2, W2_A, W2_B)
# A buffer, for sampling. DoRA's update is no multiple of its weights, so its layer applies this.
STRENGTH = ".lora_magnitude_vector.strength"
_FORMS = {LORA: [{A, B}], DORA: [{A, B, MAGNITUDE}], LOKR: [{W1, W2}, {W1, W2_A, W2_B}]}

Layer = dict[str, Floats]  # one layer's weights, by suffix


def weights_of(weights: Mapping[str, Floats], layer: str) -> Layer:
    return {suffix: weights[layer + suffix] for suffix in SUFFIXES if layer + suffix in weights}


def of_layers(weights: Mapping[str, Floats], layers: Iterable[str]) -> dict[str, Floats]:
    """Returns the weights of these layers, under their whole names."""
    return {k + suffix: value for k in layers for suffix, value in weights_of(weights, k).items()}


def split_name(name: str) -> tuple[str, str]:
    """Returns the layer and the suffix in a weight's name, whether an adapter's or a model's."""
    plain = "." + name.rpartition(".")[2]
    suffix = next((suffix for suffix in (*SUFFIXES, STRENGTH) if name.endswith(suffix)), plain)
    return name[: -len(suffix)], suffix


def in_full(names: Iterable[str], layers: Collection[str]) -> list[str]:
    """Returns the names of the trained weights that do not belong to these layers of an adapter."""
    of_adapter = {layer + suffix for layer in layers for suffix in SUFFIXES}
    return [name for name in names if name not in of_adapter]


def rank_of(shapes: Mapping[str, tuple[int, ...]]) -> int:
    """Returns the number that divides a layer's alpha, from the shapes of its weights by suffix.
    A whole w2 counts as its longer side, at which peft too leaves it whole."""
    return max(shapes[W2][:2]) if W2 in shapes else shapes[W2_B if W1 in shapes else A][0]


def shapes_of(layer: Layer) -> dict[str, tuple[int, ...]]:
    return {suffix: tuple(weight.shape) for suffix, weight in layer.items()}


def layer_shapes(weights: Mapping[str, Floats], layer: str) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of one layer's weights, by the ends of their names."""
    return shapes_of(weights_of(weights, layer))


def matrix_shape(kind: str, shapes: Mapping[str, tuple[int, ...]]) -> tuple[int, int]:
    """Returns (outputs, all else) of the weight that a layer adapts. Raises ValueError if the
    layer's own weights are not those of its kind, or do not go together."""
    if shapes.keys() not in _FORMS[kind]:
        raise ValueError(f"lacks one of the weights of {TITLES[kind]}, or has another kind's")
    factors = [shape for suffix, shape in shapes.items() if suffix != MAGNITUDE]
    fits = all(len(shape) >= 2 and 0 not in shape for shape in factors)
    if fits:
        flat = {suffix: (shape[0], math.prod(shape[1:])) for suffix, shape in shapes.items()}
        up, down = (W2, W2) if W2 in flat else (W2_A, W2_B) if W1 in flat else (B, A)
        fits = up == down or flat[up][1] == flat[down][0]
        fits &= shapes.get(MAGNITUDE, flat[up][:1]) == flat[up][:1]
    if not fits:
        listed = " and ".join(map(str, shapes.values()))
        raise ValueError(f"has weights of {listed}, which do not fit")
    rows, columns = flat.get(W1, (1, 1))
    return rows * flat[up][0], columns * flat[down][1]


def update(layer: Layer, alpha: float, frozen: Floats | None = None) -> Floats:
    """Returns what a layer's weights add to the frozen weight, as (outputs, all else). DoRA needs
    that weight, in the same shape."""
    flat = {suffix: weight.reshape(len(weight), -1) for suffix, weight in layer.items()}
    scale = np.float32(alpha / rank_of(shapes_of(layer)))
    if W1 in flat:
        return np.kron(flat[W1] * scale, flat[W2] if W2 in flat else flat[W2_A] @ flat[W2_B])
    product = (flat[B] * scale) @ flat[A]
    if MAGNITUDE not in flat:
        return product
    assert frozen is not None
    lengths = np.linalg.norm(frozen.astype(np.float64) + product, axis=1, keepdims=True)
    gains = gains_of(flat[MAGNITUDE], lengths)
    return np.asarray((gains - 1) * frozen + gains * product, np.float32)


def gains_of(magnitudes: NDArray[Any], lengths: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns what takes each length to its magnitude. A row of zeros has no length to change."""
    return np.asarray(np.divide(magnitudes, lengths, out=np.ones_like(lengths), where=lengths > 0))


def at_strengths(
    weights: Mapping[str, Floats], strengths: Mapping[str, float]
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Returns the weights and the buffers that give each layer's update its strength."""
    scaled, buffers = dict(weights), {}
    for layer, strength in strengths.items():
        if layer + MAGNITUDE in weights:
            buffers[layer + STRENGTH] = np.array(strength, np.float32)
        else:
            name = layer + (B if layer + B in weights else W1)
            scaled[name] = weights[name] * np.float32(strength)
    return scaled, buffers


def lora_shapes(frozen: tuple[int, ...], rank: int) -> dict[str, tuple[int, ...]]:
    return {A: (rank, *frozen[1:]), B: (frozen[0], rank, *[1] * (len(frozen) - 2))}


def lokr_shapes(
    frozen: tuple[int, ...], rank: int | None, factor: int | None
) -> dict[str, tuple[int, ...]]:
    """As in LyCORIS and peft, w2 is whole where a product of this rank would save nothing. It is
    always whole if the rank is None."""
    (blocks_out, rows), (blocks_in, columns) = (factorize(side, factor) for side in frozen[:2])
    shapes: dict[str, tuple[int, ...]] = {W1: (blocks_out, blocks_in)}
    if rank is None or 2 * rank >= max(rows, columns):
        return shapes | {W2: (rows, columns, *frozen[2:])}
    return shapes | {W2_A: (rows, rank), W2_B: (rank, columns * math.prod(frozen[2:]))}


def factorize(side: int, factor: int | None) -> tuple[int, int]:
    """Returns w1's and w2's shares of a side. w1 gets `factor` if that divides the side, and
    otherwise the largest divisor that is above neither it nor the square root."""
    if factor and side % factor == 0:
        return factor, side // factor
    most = min(factor or side, math.isqrt(side))
    first = max(divisor for divisor in range(1, most + 1) if side % divisor == 0)
    return first, side // first


def initial_weights(seed: int, layer: str, shapes: Mapping[str, tuple[int, ...]]) -> Layer:
    """Returns weights of these shapes that change nothing: one factor is zero, as in peft's LoRA
    and LyCORIS's LoKr. A DoRA layer measures its magnitude once it has its frozen weight."""
    return {
        suffix: np.zeros(shape, np.float32)
        if suffix in (B, W2, W2_B)
        else initial_a(seed, layer if suffix == A else layer + suffix, shape)
        for suffix, shape in shapes.items()
    }


def initial_a(seed: int, layer: str, shape: tuple[int, ...]) -> Floats:
    """Draws a factor uniformly within 1/sqrt(fan-in), as peft does.

    The stream goes by the layer's name, so adding a target leaves the others as they were.
    """
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    values = stream(seed, Purpose.INITIAL_WEIGHTS, position_of(layer)).uniform(-bound, bound, shape)
    return values.astype(np.float32)
