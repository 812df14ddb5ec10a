"""An adapter as one file: for diffusers' `load_lora_weights`, or under kohya's names."""

import json
from collections import Counter

import numpy as np
import safetensors.numpy

from tunebook.adapters import kohya_names, layout, peft_format
from tunebook.adapters.adapter import Adapter
from tunebook.core.errors import TunebookError
from tunebook.core.lora import A, B
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Floats

DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"
DIFFUSERS_CONFIG = "lora_adapter_metadata"
_FLUX_WIDTH = 3072
# A family as the model-spec standard names it, and as kohya does.
KNOWN_AS = {
    "sd": ("stable-diffusion-v1", "sd_v1"),
    "sdxl": ("stable-diffusion-xl-v1-base", "sdxl_base_v1-0"),
    "flux": ("flux-1-dev", "flux1"),
    "flux2": ("flux-2-klein", "flux2"),
    "ltx": ("ltx-video", "ltx_video"),
    "wan": ("wan2.1", "wan2_1_t2v"),
}


def diffusers_file(adapter: Adapter) -> bytes:
    """Each scale is folded into B, since ComfyUI and older diffusers read no alpha from here."""
    weights: Arrays = {}
    configs: dict[str, object] = {}
    for part, own in layout.parts(adapter).items():
        ranks = {layer: own.rank(layer) for layer in own.alphas}
        for layer in ranks:
            weights[f"{part}.{layer}{A}"], weights[f"{part}.{layer}{B}"] = own.factors(layer)
        # CLIP's names go by their ends, since only some releases have the `text_model` level.
        ranks = {layer.removeprefix("text_model."): rank for layer, rank in ranks.items()}
        config = peft_format.lora_config(
            ranks, ranks, whole=not part.startswith(layout.TEXT_ENCODER)
        )
        configs |= {f"{part}.{key}": value for key, value in config.items()}
    notes = {DIFFUSERS_CONFIG: json.dumps(configs)}
    return safetensors.numpy.save(weights, _metadata(adapter) | notes)


def kohya_file(adapter: Adapter) -> bytes:
    weights: Arrays = {}
    parts = layout.parts(adapter)
    for part, own in parts.items():
        if part == "unet":
            weights |= _unet(own)
        elif part == "transformer" and own.family in ("ltx", "wan"):
            weights |= _video(own)
        elif part == "transformer":
            weights |= _flux(own) if own.family in ("flux", "flux2") else _layer_by_layer(own)
        else:
            # kohya numbers a model's text encoders only if it has several.
            is_alone = adapter.family in (None, "sd") and parts.keys() <= {"unet", "text_encoder"}
            number = part.removeprefix(layout.TEXT_ENCODER).strip("_") or ("" if is_alone else "1")
            for layer in own.alphas:
                name = f"lora_te{number}_{layer.replace('.', '_')}"
                weights |= _entry(name, *own.factors(layer), own.rank(layer))
    return safetensors.numpy.save(weights, _metadata(adapter))


def _unet(adapter: Adapter) -> Arrays:
    """One alpha for all, since diffusers misreads attention layers whose alphas differ."""
    alpha = Counter(adapter.alphas.values()).most_common(1)[0][0]
    weights: Arrays = {}
    for layer in adapter.alphas:
        name = kohya_names.ADDED.get(layer, layer).replace(".", "_")
        weights |= _entry(f"lora_unet_{name}", *adapter.factors(layer, alpha), alpha)
    return weights


def _video(adapter: Adapter) -> Arrays:
    """The original code's names, in the one form that both ComfyUI and diffusers read. With a
    layer outside the blocks, diffusers' own names."""
    is_inside = all("blocks." in layer or not layout.is_known(layer) for layer in adapter.alphas)
    weights: Arrays = {}
    for layer in adapter.alphas:
        original = f"diffusion_model.{kohya_names.original_wan(layer) or layer}"
        stem = original if is_inside else f"transformer.{layer}"
        weights[stem + A], weights[stem + B] = adapter.factors(layer)
    return weights


def _flux(adapter: Adapter) -> Arrays:
    assert adapter.family
    is_flux2 = adapter.family == "flux2"
    outer = {ours: (theirs, [ours]) for theirs, ours in kohya_names.OUTER.items() if is_flux2}
    groups = {}
    for layer in adapter.alphas:
        group = kohya_names.fused(layer, adapter.family) or outer.get(layer)
        if group is None and is_flux2:
            raise TunebookError(
                f'{layer} has no kohya name that diffusers reads; use format "diffusers", which '
                "ComfyUI reads too"
            )
        # diffusers drops FLUX.1's outer layers under kohya's names, and splits a single block's
        # first layer only at the real width.
        if group is None or (len(group[1]) == 4 and _width(adapter, layer) != _FLUX_WIDTH):
            return _layer_by_layer(adapter)
        groups[group[0]] = group[1]
    weights: Arrays = {}
    for name, layers in groups.items():
        down, up = _fuse(adapter, layers)
        weights |= _entry(f"lora_unet_{name}", down, up, len(down))
    return weights


def _fuse(adapter: Adapter, layers: list[str]) -> tuple[Floats, Floats]:
    """The As stacked and the Bs on a diagonal: exact, at the sum of their ranks."""
    if len(layers) == 1:
        return adapter.factors(layers[0])
    present = {layer: adapter.factors(layer) for layer in layers if layer in adapter.alphas}
    down = np.concatenate([a for a, _ in present.values()])
    counts = kohya_names.row_counts(layers, down.shape[1])
    up = np.zeros((sum(counts), len(down)), np.float32)
    row = column = 0
    for layer, count in zip(layers, counts, strict=True):
        if layer in present:
            rank = adapter.rank(layer)
            up[row : row + count, column : column + rank] = present[layer][1]
            column += rank
        row += count
    return down, up


def _layer_by_layer(adapter: Adapter) -> Arrays:
    """Unfused names that ComfyUI and diffusers both read. diffusers takes the first form, which
    OneTrainer writes, only for attention layers."""
    weights: Arrays = {}
    only_attention = all(".attn." in layer for layer in adapter.alphas)
    for layer in adapter.alphas:
        down, up = adapter.factors(layer)
        if only_attention:
            weights |= _entry(f"lora_transformer_{layer.replace('.', '_')}", down, up, len(down))
        else:
            weights |= _entry(f"transformer.{layer}", down, up, None)
    return weights


def _entry(name: str, down: Floats, up: Floats, alpha: float | None) -> Arrays:
    pair = {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
    return pair | ({} if alpha is None else {f"{name}.alpha": np.array(alpha, np.float32)})


def _width(adapter: Adapter, layer: str) -> int:
    return int(adapter.weights[layer + A].shape[1])


def _metadata(adapter: Adapter) -> dict[str, str]:
    notes = {"format": "pt", **peft_format.MARK}
    notes |= {"base_model": adapter.base_model, "ss_sd_model_name": adapter.base_model}
    notes |= {"trigger_prompt": adapter.trigger, "modelspec.trigger_phrase": adapter.trigger}
    if adapter.family in KNOWN_AS:
        architecture, version = KNOWN_AS[adapter.family]
        notes |= {
            "modelspec.architecture": f"{architecture}/lora",
            "ss_base_model_version": version,
        }
    return notes
