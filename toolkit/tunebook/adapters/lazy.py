"""An adapter's weights that are read or worked out a layer at a time, as they are used."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tunebook.adapters.terms import Product, Term, as_product
from tunebook.errors import TunebookError
from tunebook.training.kinds import A, B, Layer
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

MAX_LORA_BYTES = 4 << 30  # of a LoRA that is made from another kind. An export holds three copies


class Outline(NamedTuple):
    """The size of a layer's update as LoRA."""

    outputs: int
    inputs: int  # times the kernel's size, for a convolution
    rank: int


class LazyLayer(NamedTuple):
    suffixes: tuple[str, ...]
    load: Callable[[], Layer]
    # These are for a layer that is converted to LoRA, which can be far larger than its terms.
    terms: Callable[[], list[Term]] | None = None
    outline: Outline | None = None
    kernel: tuple[int, ...] = ()


class LazyWeights(Mapping[str, Floats]):
    def __init__(self, layers: Mapping[str, LazyLayer]) -> None:
        self.layers = layers
        self._keys = {k + end: (k, end) for k, layer in layers.items() for end in layer.suffixes}
        self._load = lru_cache(1)(lambda name: layers[name].load())

    def __getitem__(self, key: str) -> Floats:
        layer, suffix = self._keys[key]
        return self._load(layer)[suffix]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def lazy_layer(weights: Mapping[str, Floats], layer: str) -> LazyLayer | None:
    return weights.layers[layer] if isinstance(weights, LazyWeights) else None


def converted(
    terms: Callable[[], list[Term]], outline: Outline, kernel: tuple[int, ...]
) -> LazyLayer:
    """Returns a LoRA layer that has these terms as its update, if its alpha is `outline.rank`."""

    def load() -> Layer:
        product = as_product(terms())
        return lora_layer(product.scaled(product.rank / outline.rank), kernel)

    return LazyLayer((A, B), load, terms, outline, kernel)


def lora_layer(product: Product, kernel: tuple[int, ...]) -> Layer:
    down = product.down.reshape(product.rank, -1, *kernel)
    up = product.up.reshape(*product.up.shape, *[1] * len(kernel))
    return {A: np.ascontiguousarray(down, np.float32), B: np.ascontiguousarray(up, np.float32)}


def in_memory(weights: Mapping[str, Floats], name: str, cure: str) -> Arrays:
    """Returns all the weights, unless those that are converted to LoRA are too large."""
    if isinstance(weights, LazyWeights):
        refuse_large((each.outline for each in weights.layers.values() if each.outline), name, cure)
    return dict(weights)


def refuse_large(outlines: Iterable[Outline], name: str, cure: str) -> None:
    size = 4 * sum(rank * (outputs + inputs) for outputs, inputs, rank in outlines)
    if size > MAX_LORA_BYTES:
        raise TunebookError(
            f"{name}: as an exact LoRA it would take {math.ceil(size / 2**30):,} GiB, and the "
            f"limit is {MAX_LORA_BYTES >> 30} GiB; {cure}"
        )
