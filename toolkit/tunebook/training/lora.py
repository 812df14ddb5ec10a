"""The kinds of adapter, which layers get one, and the weights that they start from. All of that is
the same on every back end."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.errors import TunebookError, suggest
from tunebook.training.config import LoraConfig, Target
from tunebook.training.streams import Floats, Purpose, position_of, stream
from tunebook.training.task import Arrays, Shapes, State

LORA = "lora"
A, B = ".lora_A.weight", ".lora_B.weight"
ALL_LINEAR = "all-linear"
_RANGE = re.compile(r"(.+)\.(\d{1,4})-(\d{1,4})")


@dataclass(frozen=True)
class AdapterKind:
    """What sets one kind of adapter apart, besides its layer on each back end. The functions take
    and give the weights of one layer, in the order of `suffixes`."""

    suffixes: tuple[str, ...]  # which follow a layer's name in the names of its weights
    # (seed, the layer's name, the shape of its frozen weight, rank) -> weights that change nothing
    initial_weights: Callable[[int, str, tuple[int, ...], int], Sequence[Floats]]
    # (weights, alpha) -> what they add to the frozen weight, as (outputs, all else)
    update: Callable[[Sequence[Floats], float], Floats]
    # (weights) -> whether their shapes go together
    shapes_fit: Callable[[Sequence[Floats]], bool]

    def weight_names(self, layer: str) -> list[str]:
        return [layer + suffix for suffix in self.suffixes]


def _initial_factors(seed: int, layer: str, frozen: tuple[int, ...], rank: int) -> list[Floats]:
    shape_a, shape_b = _shapes(frozen, rank)
    return [initial_a(seed, layer, shape_a), np.zeros(shape_b, np.float32)]


def _scaled_product(factors: Sequence[Floats], alpha: float) -> Floats:
    down, up = (factor.reshape(len(factor), -1) for factor in factors)
    return (up * np.float32(alpha / len(down))) @ down


def _can_multiply(factors: Sequence[Floats]) -> bool:
    down, up = factors
    return min(down.ndim, up.ndim) >= 2 and min(down.size, up.size) > 0 and up[0].size == len(down)


KINDS = {LORA: AdapterKind((A, B), _initial_factors, _scaled_product, _can_multiply)}


def uncompiled(name: str) -> str:
    """Returns a layer's or a weight's name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def in_full(names: Iterable[str], layers: Collection[str], kind: str | None = LORA) -> list[str]:
    """Returns the names of the trained weights that do not belong to these layers of an adapter."""
    suffixes = KINDS[kind].suffixes if kind else ()
    of_adapter = {layer + suffix for layer in layers for suffix in suffixes}
    return [name for name in names if name not in of_adapter]


def initial_state(
    layers: Shapes,
    config: LoraConfig,
    output_layers: Collection[str] = (),
    draws_by: Callable[[str], str] = uncompiled,
    kind: str = LORA,
) -> State:
    """Returns an adapter that changes nothing yet. Of two targets for a layer, the last table
    counts. As in peft, "all-linear" leaves out convolutions and the `output_layers`."""
    actual = {uncompiled(layer): layer for layer in layers}
    linear = [k for k, v in actual.items() if len(layers[v]) == 2 and v not in output_layers]
    targets = config.targets or ()
    names = tuple(target for target in targets if isinstance(target, str))
    tables = [target for target in targets if isinstance(target, Target)]
    chosen: dict[str, tuple[int, float]] = {}
    for target in [*([Target(layers=names)] if names else []), *tables]:
        rank = target.rank or config.rank
        # Without an alpha of its own, a target keeps the run's scale.
        alpha = target.alpha or config.alpha * (rank / config.rank)
        blocks = [uncompiled(block) for block in target.blocks or ()]
        within = in_blocks(actual, blocks) if blocks else list(actual)
        endings = [uncompiled(name) for name in target.layers if name.lower() != ALL_LINEAR]
        matched = match_targets(within, endings)
        if len(endings) < len(target.layers):
            if not (found := [layer for layer in linear if layer in within]):
                raise TunebookError(f'LoRA target "{ALL_LINEAR}" matches no layer')
            matched += found
        chosen |= {actual[layer]: (rank, alpha) for layer in matched}
    weights: Arrays = {}
    for layer, (rank, _) in chosen.items():
        values = KINDS[kind].initial_weights(config.seed, draws_by(layer), layers[layer], rank)
        weights |= zip(KINDS[kind].weight_names(layer), values, strict=True)
    return State(weights, alphas={layer: alpha for layer, (_, alpha) in chosen.items()}, kind=kind)


def fitted(weights: Arrays, layers: Shapes, name: str) -> Arrays:
    """Returns the weights of the adapter called `name`, which must be for this model."""
    result = {}
    for layer in (key.removesuffix(A) for key in weights if key.endswith(A)):
        if layer not in layers:
            raise TunebookError(f"{name}: this model has no layer {layer}; is it for another?")
        for end, shape in zip((A, B), _shapes(layers[layer], len(weights[layer + A])), strict=True):
            weight = weights[layer + end]
            # Some tools store a 1×1 convolution as a linear layer, or the reverse.
            if weight.shape[:2] != shape[:2] or weight.size != math.prod(shape):
                raise TunebookError(
                    f"{name}: is for another model; {layer}{end} is {weight.shape}, not {shape}"
                )
            result[layer + end] = weight.reshape(shape)
    return result


def match_targets(layers: Collection[str], targets: Sequence[str]) -> list[str]:
    """Returns the layers whose dotted name ends with a target. Every target must match
    something."""
    endings = {
        layer: {layer.split(".", cut)[-1] for cut in range(layer.count(".") + 1)}
        for layer in layers
    }
    valid = set().union(*endings.values())
    faults = [
        f'LoRA target "{target}" matches no layer; '
        + suggest(target, (name for name in valid if not name[0].isdigit()))
        for target in targets
        if target not in valid
    ]
    if faults:
        raise TunebookError("\n".join(faults))
    return [layer for layer in layers if not endings[layer].isdisjoint(targets)]


def in_blocks(layers: Collection[str], blocks: Sequence[str], owner: str = "model") -> list[str]:
    """Returns the layers whose dotted name starts with a block. `blocks.2-4` is 2, 3 and 4."""
    starts = {
        layer: {layer.rsplit(".", cut)[0] for cut in range(layer.count(".") + 1)}
        for layer in layers
    }
    valid = set().union(*starts.values())
    wanted: list[str] = []
    for block in blocks:
        span = _RANGE.fullmatch(block)
        numbers = range(int(span[2]), int(span[3]) + 1) if span else ()
        wanted += [f"{span[1]}.{number}" for number in numbers] if span and numbers else [block]
    for block in (block for block in wanted if block not in valid):
        stack = block.rpartition(".")[0]
        had = [number for number in range(10_000) if f"{stack}.{number}" in valid]
        is_range = had and had[-1] - had[0] == len(had) - 1
        hint = f"this {owner} has {stack}.{had[0]}-{had[-1]}" if is_range else suggest(block, valid)
        raise TunebookError(f'LoRA block "{block}" does not exist; {hint}')
    return [layer for layer in layers if not starts[layer].isdisjoint(wanted)]


def _shapes(frozen: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (rank, *frozen[1:]), (frozen[0], rank, *[1] * (len(frozen) - 2))


def initial_a(seed: int, layer: str, shape: tuple[int, ...]) -> Floats:
    """Draws A uniformly within 1/sqrt(fan-in), as peft does. B starts at zero.

    The stream goes by the layer's name, so adding a target leaves the others as they were.
    """
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    values = stream(seed, Purpose.INITIAL_WEIGHTS, position_of(layer)).uniform(-bound, bound, shape)
    return values.astype(np.float32)
