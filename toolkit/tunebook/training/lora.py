"""Which layers of a model get an adapter, and whether a stored one fits it. That is the same on
every back end."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tunebook.errors import TunebookError, suggest
from tunebook.training import kinds
from tunebook.training.config import LoraConfig, Target
from tunebook.training.kinds import LOKR, W1, W2, A
from tunebook.training.task import Arrays, Shapes, State

ALL_LINEAR = "all-linear"
_RANGE = re.compile(r"(.+)\.(\d{1,4})-(\d{1,4})")


def uncompiled(name: str) -> str:
    """Returns a layer's or a weight's name without the level that `torch.compile` adds."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def initial_state(
    layers: Shapes,
    config: LoraConfig,
    output_layers: Collection[str] = (),
    draws_by: Callable[[str], str] = uncompiled,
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
    alphas = {}
    for layer, (rank, alpha) in chosen.items():
        if config.adapter == LOKR:
            most = None if config.lokr_full_rank else rank
            shapes = kinds.lokr_shapes(layers[layer], most, config.lokr_factor)
        else:
            shapes = kinds.lora_shapes(layers[layer], rank)
        values = kinds.initial_weights(config.seed, draws_by(layer), shapes)
        weights |= {layer + suffix: value for suffix, value in values.items()}
        alphas[layer] = alpha * (kinds.rank_of(shapes) / rank)
    return State(weights, alphas=alphas, kind=config.adapter)


def fitted(weights: Arrays, layers: Shapes, name: str) -> Arrays:
    """Returns the weights of the adapter called `name`, which must be for this model."""
    result: Arrays = {}
    for layer, suffix in map(kinds.split_name, weights):
        if suffix not in (A, W1):
            continue
        if layer not in layers:
            raise TunebookError(f"{name}: this model has no layer {layer}; is it for another?")
        stored = kinds.weights_of(weights, layer)
        for end, shape in _shapes_for(layers[layer], stored).items():
            # Some tools store a 1×1 convolution as a linear layer, or the reverse.
            if stored[end].shape[:2] != shape[:2] or stored[end].size != math.prod(shape):
                raise TunebookError(
                    f"{name}: is for another model; {layer}{end} is {stored[end].shape}, "
                    f"not {shape}"
                )
            stored[end] = stored[end].reshape(shape)
        result |= {layer + end: weight for end, weight in stored.items()}
    return result


def _shapes_for(frozen: tuple[int, ...], stored: kinds.Layer) -> Shapes:
    """Returns the shapes that a layer's factors must have, given its rank and any w1."""
    if A in stored:
        return kinds.lora_shapes(frozen, len(stored[A]))
    rows, columns = (side / blocks for side, blocks in zip(frozen, stored[W1].shape, strict=False))
    rest: tuple[Any, ...] = tuple(int(n) if n.is_integer() else n for n in (rows, columns))
    if W2 in stored:
        return {W2: (*rest, *frozen[2:])}
    rank = len(stored[kinds.W2_B])
    return {kinds.W2_A: (rest[0], rank), kinds.W2_B: (rank, rest[1] * math.prod(frozen[2:]))}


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
