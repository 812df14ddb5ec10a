"""What a layer's name tells: its block, the part of the pipeline, and perhaps the model family."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.kohya_names import from_original_wan
from tunebook.core.errors import TunebookError
from tunebook.core.lora import A, B

TEXT_ENCODER = "text_encoder"  # the start of the name of a layer that is not the denoiser's
_UNET = re.compile(r"(?:(?:down|up)_blocks|mid_block|conv_(?:in|out)|(?:time|add)_embedding)\b")
_TRANSFORMER = re.compile(
    r"(?:(?:single_)?transformer_blocks|(?:x|context)_embedder|time_(?:text|guidance)_embed"
    r"|(?:double|single)_stream_modulation\w*|(?:norm|proj)_out"
    r"|blocks\.\d+\.(?:attn[12]|ffn\.net)|condition_embedder|caption_projection|proj_in|time_embed\.(?:emb|linear))\b"
)
_ONLY_IN = {
    "flux2": re.compile(r"to_qkv_mlp_proj|linear_(?:in|out)|_stream_modulation|^single.*to_out$"),
    "flux": re.compile(r"^single_transformer_blocks"),
    "wan": re.compile(r"^blocks\.\d+\.ffn\.net"),
}
# A block ends at the last number that counts blocks, and not a block's own layers.
_BLOCK = re.compile(r"(.*(?<!\.to_out)(?<!\.net)\.\d+)\.(.+)")
_STAGE = re.compile(rf"{TEXT_ENCODER}\w*|[^.]+(?:\.\d+)?")
# Alphabetical order would put a UNet's last layer first.
_DEPTH = ("text", "time", "add", "x_", "context", "conv_in", "down", "mid", "up", "trans", "single")


def is_known(layer: str) -> bool:
    return bool(layer.startswith(TEXT_ENCODER) or _UNET.match(layer) or _TRANSFORMER.match(layer))


def family_of(layers: Collection[str]) -> str | None:
    """The family, if a layer gives it away."""
    own = [layer for layer in layers if _TRANSFORMER.match(layer)]
    return next((name for name, mark in _ONLY_IN.items() if any(map(mark.search, own))), None)


def with_usual_names(adapter: Adapter) -> Adapter:
    """CLIP has lost its `text_model` level in transformers, and its layers are the same ones."""
    usual = partial(
        re.compile(rf"^({TEXT_ENCODER}\w*)\.(?=encoder\.layers)").sub, r"\1.text_model."
    )
    return _renamed(adapter, usual)


def for_wan(adapter: Adapter) -> Adapter:
    """With diffusers' names for those of Wan's original code, which other models share too."""
    return _renamed(adapter, from_original_wan)


def _renamed(adapter: Adapter, rename: Callable[[str], str]) -> Adapter:
    layers = adapter.alphas
    weights = {rename(name) + end: adapter.weights[name + end] for name in layers for end in (A, B)}
    return replace(adapter, weights=weights, alphas={rename(k): v for k, v in layers.items()})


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
        )
        for part, ours in names.items()
    }


def lined_up(adapters: Sequence[Adapter]) -> list[Adapter]:
    """Under the same names. Refuses those for different models, which would have no layer in
    common, and so no shapes that could disagree."""

    def denoiser(adapter: Adapter) -> str | None:
        kinds = {"a UNet": _UNET, "a transformer": _TRANSFORMER}.items()
        return next((kind for kind, mark in kinds if any(map(mark.match, adapter.alphas))), None)

    for told in ([each.family for each in adapters], list(map(denoiser, adapters))):
        kinds = {kind: each for kind, each in zip(told, adapters, strict=True) if kind}
        if len(kinds) > 1:
            raise TunebookError(
                ", and ".join(f"{each.name or 'one'} is for {kind}" for kind, each in kinds.items())
                + "; adapters for different models cannot be compared or merged"
            )
    is_wan = any(each.family == "wan" for each in adapters)
    return [for_wan(each) if is_wan else each for each in adapters]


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
