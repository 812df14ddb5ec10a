"""What a layer's name tells: its block, and its part of the pipeline."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import SECOND_EXPERT, TEXT_ENCODER, kinds_with
from tunebook.errors import TunebookError
from tunebook.training.lora import A, B

EXPERTS = ("high_noise", "low_noise")  # as Wan 2.2's files are called
_UNET = re.compile(
    r"(?:(?:down|up)_blocks|mid_block|conv_(?:in|out)|(?:time|add)_embedding\.linear_[12])\b"
)
# A block ends at the last number that counts blocks, and not a block's own layers.
_BLOCK = re.compile(r"(.*(?<!\.to_out)(?<!\.net)\.\d+)\.(.+)")
_STAGE = re.compile(rf"{TEXT_ENCODER}\w*|(?:{SECOND_EXPERT}\.)?[^.]+(?:\.\d+)?")
# Alphabetical order would put a UNet's last layer first.
_DEPTH = (
    *("text", "time", "add", "x_", "context", "noise", "conv_in", "down", "mid", "up", "blocks"),
    *("trans", "single"),
)


def is_for_a_known_model(adapter: Adapter) -> bool:
    return bool(adapter.family or kinds_with(adapter.alphas))


def parts(adapter: Adapter) -> dict[str, Adapter]:
    """Returns an adapter for each part of the pipeline, with layers named within that part."""
    is_unet = adapter.family in ("ddpm", "sd", "sdxl") or any(map(_UNET.match, adapter.alphas))
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in adapter.alphas:
        if layer.startswith(TEXT_ENCODER):
            part, _, own = layer.partition(".")
        else:
            part, own = "unet" if is_unet else "transformer", layer
        names[part][own] = layer
    return {part: _renamed(adapter, ours) for part, ours in names.items()}


def experts(adapter: Adapter) -> dict[str, Adapter]:
    """Returns an adapter for each of Wan 2.2's experts, or nothing if there is no second one."""
    start = f"{SECOND_EXPERT}."
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in sorted(adapter.alphas, key=lambda name: name.startswith(start)):
        names[EXPERTS[layer.startswith(start)]][layer.removeprefix(start)] = layer
    is_split = adapter.family == "wan" and EXPERTS[1] in names
    return {name: _renamed(adapter, ours) for name, ours in names.items() if is_split}


def joined(high: Adapter, low: Adapter) -> Adapter:
    """Returns the two experts' adapters as one."""
    low = _renamed(low, {f"{SECOND_EXPERT}.{layer}": layer for layer in low.alphas})
    return replace(
        high,
        weights={**high.weights, **low.weights},
        alphas=high.alphas | low.alphas,
        biases=high.biases | low.biases,
        sources=high.sources + low.sources,
        family="wan",
        keys={},
    )


def _renamed(adapter: Adapter, layers: dict[str, str]) -> Adapter:
    """Returns some of an adapter's layers. `layers` has their present names, by their new ones."""
    return replace(
        adapter,
        weights={new + e: adapter.weights[old + e] for new, old in layers.items() for e in (A, B)},
        alphas={new: adapter.alphas[old] for new, old in layers.items()},
        biases={new: adapter.biases[old] for new, old in layers.items() if old in adapter.biases},
    )


def refuse_other_models(adapters: Sequence[Adapter]) -> None:
    """Raises if the adapters are for different models. Those share no layer, so no check of shapes
    would tell."""

    def denoiser(adapter: Adapter) -> str | None:
        if any(map(_UNET.match, adapter.alphas)):
            return "a UNet"
        kinds = kinds_with(adapter.alphas)
        return "a transformer" if kinds and "unet" not in kinds else None

    for told in ([each.family for each in adapters], list(map(denoiser, adapters))):
        kinds = {kind: each for kind, each in zip(told, adapters, strict=True) if kind}
        if len(kinds) > 1:
            raise TunebookError(
                ", and ".join(f"{each.name or 'one'} is for {kind}" for kind, each in kinds.items())
                + "; adapters for different models cannot be compared or merged"
            )


def split(layer: str) -> tuple[str, str]:
    """Returns a layer's block, and its name within that block."""
    found = _BLOCK.fullmatch(layer)
    return (found[1], found[2]) if found else (layer, "itself")


def stage(layer: str) -> str:
    """Returns a layer's outermost block, such as `down_blocks.1` or `mid_block`."""
    found = _STAGE.match(layer)
    return found[0] if found else layer


def in_order(names: Iterable[str]) -> list[str]:
    """Returns each name once, roughly in the model's order, with block 10 after block 9."""

    def key(name: str) -> tuple[int, str]:
        depth = next((at for at, start in enumerate(_DEPTH) if name.startswith(start)), len(_DEPTH))
        return depth, re.sub(r"[0-9]+", lambda number: number[0].zfill(8), name)

    return sorted(set(names), key=key)
