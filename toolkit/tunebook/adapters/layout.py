"""What a layer's name tells: its block, and its part of the pipeline."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.names import TEXT_ENCODER, kinds_with
from tunebook.core.errors import TunebookError
from tunebook.core.lora import A, B

_UNET = re.compile(
    r"(?:(?:down|up)_blocks|mid_block|conv_(?:in|out)|(?:time|add)_embedding\.linear_[12])\b"
)
# A block ends at the last number that counts blocks, and not a block's own layers.
_BLOCK = re.compile(r"(.*(?<!\.to_out)(?<!\.net)\.\d+)\.(.+)")
_STAGE = re.compile(rf"{TEXT_ENCODER}\w*|[^.]+(?:\.\d+)?")
# Alphabetical order would put a UNet's last layer first.
_DEPTH = ("text", "time", "add", "x_", "context", "conv_in", "down", "mid", "up", "trans", "single")


def is_for_a_known_model(adapter: Adapter) -> bool:
    return bool(adapter.family or kinds_with(adapter.alphas))


def parts(adapter: Adapter) -> dict[str, Adapter]:
    """An adapter for each part of the pipeline, with the names that layers have within it."""
    is_unet = adapter.family in ("ddpm", "sd", "sdxl") or any(map(_UNET.match, adapter.alphas))
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in adapter.alphas:
        if layer.startswith(TEXT_ENCODER):
            part, _, own = layer.partition(".")
        else:
            part, own = "unet" if is_unet else "transformer", layer
        names[part][own] = layer
    return {
        part: replace(
            adapter,
            weights={
                own + e: adapter.weights[full + e] for own, full in ours.items() for e in (A, B)
            },
            alphas={own: adapter.alphas[full] for own, full in ours.items()},
            biases={
                own: adapter.biases[full] for own, full in ours.items() if full in adapter.biases
            },
        )
        for part, ours in names.items()
    }


def refuse_other_models(adapters: Sequence[Adapter]) -> None:
    """Adapters for different models have no layer in common, and so no shapes that could
    disagree."""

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
    """The block, and the layer's name within it."""
    found = _BLOCK.fullmatch(layer)
    return (found[1], found[2]) if found else (layer, "itself")


def stage(layer: str) -> str:
    """The outermost block, such as `down_blocks.1`, `mid_block` or `transformer_blocks.12`."""
    found = _STAGE.match(layer)
    return found[0] if found else layer


def in_order(names: Iterable[str]) -> list[str]:
    """Each name once, about as data flows through the model, with block 10 after block 9."""

    def key(name: str) -> tuple[int, str]:
        depth = next((at for at, start in enumerate(_DEPTH) if name.startswith(start)), len(_DEPTH))
        return depth, re.sub(r"[0-9]+", lambda number: number[0].zfill(8), name)

    return sorted(set(names), key=key)
