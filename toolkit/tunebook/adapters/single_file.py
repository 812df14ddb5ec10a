"""An adapter as one file: for diffusers' `load_lora_weights`, or under names that ComfyUI reads."""

import json
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from tunebook.adapters import layout, names, peft_format
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.recognise import PEFT
from tunebook.core.lora import A, B
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Floats

DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"
DIFFUSERS_CONFIG = "lora_adapter_metadata"
_FLUX_WIDTH = 3072
_RENAMED_IN_LTX = ("proj_in", "time_embed")  # whose original names diffusers does not read
# FLUX.2's layers outside its blocks that diffusers reads under kohya's names.
_FLUX2_OUTER = ("img_in", "txt_in", "time_in", "final_layer.linear")
# A family as the model-spec standard names it, and as kohya does.
_KNOWN_AS = {
    "sd": ("stable-diffusion-v1", "sd_v1"),
    "sdxl": ("stable-diffusion-xl-v1-base", "sdxl_base_v1-0"),
    "flux": ("flux-1-dev", "flux1"),
    "flux2": ("flux-2-klein", "flux2"),
    "ltx": ("ltx-video", "ltx_video"),
    "wan": ("wan2.1", "wan2_1_t2v"),
}


class File(NamedTuple):
    content: bytes
    readers: str  # what loads it


_BOTH = "ComfyUI and diffusers' load_lora_weights"
_DIFFUSERS = "diffusers' load_lora_weights"


def diffusers_file(adapter: Adapter) -> File:
    """Each scale is folded into B, since ComfyUI and older diffusers read no alpha from here."""
    if not names.kinds_with(adapter.alphas) and (same := _as_it_was_read(adapter)):
        return same
    weights: Arrays = {}
    configs: dict[str, object] = {}
    for part, own in layout.parts(adapter).items():
        ranks = {layer: own.rank(layer) for layer in own.alphas}
        for layer in ranks:
            weights[f"{part}.{layer}{A}"], weights[f"{part}.{layer}{B}"] = own.factors(layer)
        weights |= {f"{part}.{k}{peft_format.BIAS}": bias for k, bias in own.all_biases().items()}
        # CLIP's names go by their ends, since only some releases have the `text_model` level.
        ranks = {layer.removeprefix("text_model."): rank for layer, rank in ranks.items()}
        config = peft_format.lora_config(
            ranks, ranks, whole=not part.startswith(names.TEXT_ENCODER)
        )
        config |= {"lora_bias": True} if own.biases else {}
        configs |= {f"{part}.{key}": value for key, value in config.items()}
    notes = _metadata(adapter) | {DIFFUSERS_CONFIG: json.dumps(configs)}
    is_mapped = adapter.family == "flux" and not adapter.biases  # by ComfyUI
    return File(safetensors.numpy.save(weights, notes), _BOTH if is_mapped else _loader(adapter))


def kohya_file(adapter: Adapter) -> File:
    """Where no name of kohya's or of the original code would be read rightly, diffusers' own."""
    parts, family = layout.parts(adapter), adapter.family
    is_unet = "unet" in parts and "unet" in names.kinds_with(adapter.alphas)
    if not family and not is_unet and (same := _as_it_was_read(adapter)):
        return same
    if not names.kinds_with(adapter.alphas):
        return diffusers_file(adapter)
    weights: Arrays | None = {}
    if adapter.biases and family != "wan":
        weights = None
    elif "unet" in parts:
        weights = _unet(parts["unet"]) if is_unet else None
    elif "transformer" in parts:
        write = {"flux": _flux, "flux2": _flux2, "ltx": _video, "wan": _video}.get(family or "")
        weights = write(parts["transformer"]) if write else None
    encoders = {part: own for part, own in parts.items() if part.startswith(names.TEXT_ENCODER)}
    if weights is None or not _beside(weights, encoders):
        return diffusers_file(adapter)
    for part, own in encoders.items():
        # kohya numbers a model's text encoders only if it has several.
        is_alone = family in (None, "sd") and parts.keys() <= {"unet", "text_encoder"}
        number = part.removeprefix(names.TEXT_ENCODER).strip("_") or ("" if is_alone else "1")
        weights |= _encoder(own, f"lora_te{number}_")
    readers = "Tunebook, and other readers of kohya's names" if family == "ddpm" else _BOTH
    if family == "ltx" and any(layer.startswith(_RENAMED_IN_LTX) for layer in adapter.alphas):
        readers = f"{_DIFFUSERS}; ComfyUI skips proj_in and time_embed"
    return File(safetensors.numpy.save(weights, _metadata(adapter)), readers)


def _loader(adapter: Adapter) -> str:
    """A DDPM pipeline has no LoRA loader of its own."""
    is_ddpm = adapter.family == "ddpm"
    return 'diffusers\' unet.load_lora_adapter, with prefix="unet"' if is_ddpm else _DIFFUSERS


def _beside(weights: Arrays, encoders: Collection[str]) -> bool:
    """Whether diffusers reads kohya's names for these text encoders beside these weights."""
    if any(key.startswith("lora_transformer_") for key in weights):
        return set(encoders) <= {names.TEXT_ENCODER}
    return not encoders or not any(key.endswith(A) for key in weights)


def _encoder(adapter: Adapter, prefix: str) -> Arrays:
    """diffusers finds CLIP's attention layers by an `out_proj`, so it gets one, if only a zero."""
    weights: Arrays = {}
    for layer in adapter.alphas:
        weights |= _entry(prefix + layer, *adapter.factors(layer), adapter.rank(layer))
    inputs = [layer for layer in adapter.alphas if layer.endswith(("q_proj", "k_proj", "v_proj"))]
    if inputs and not any(layer.endswith("out_proj") for layer in adapter.alphas):
        down, up = adapter.factors(inputs[0])
        weights |= _entry(f"{prefix}{inputs[0][:-6]}out_proj", down, np.zeros_like(up), len(down))
    return weights


def _as_it_was_read(adapter: Adapter) -> File | None:
    """Under its source's keys, if every layer has some that a single file can have."""
    keys = adapter.keys
    if adapter.biases or any(
        k not in keys or keys[k].down.startswith(PEFT) for k in adapter.alphas
    ):
        return None
    weights: Arrays = {}
    for layer in adapter.alphas:
        down, up, alpha = keys[layer]
        weights[down], weights[up] = adapter.factors(layer)
        weights |= {alpha: np.array(adapter.rank(layer), np.float32)} if alpha else {}
    return File(safetensors.numpy.save(weights, _metadata(adapter)), "whatever loaded its source")


def _unet(adapter: Adapter) -> Arrays:
    """One alpha for all, since diffusers misreads attention layers whose alphas differ."""
    alpha = Counter(adapter.alphas.values()).most_common(1)[0][0]
    weights: Arrays = {}
    for layer in adapter.alphas:
        # diffusers misreads its own names for these two.
        name = _original(layer, "unet")[0] if layer.startswith("add_embedding") else layer
        weights |= _entry(f"lora_unet_{name}", *adapter.factors(layer, alpha), alpha)
    return weights


def _video(adapter: Adapter) -> Arrays | None:
    """The original code's names, in the one form that both ComfyUI and diffusers read. diffusers
    needs a layer in a block to read them."""
    assert adapter.family
    if not any("blocks." in layer for layer in adapter.alphas):
        return None
    weights, biases = Arrays(), adapter.all_biases()
    for layer in adapter.alphas:
        stem = f"diffusion_model.{_original(layer, adapter.family)[0]}"
        weights[stem + A], weights[stem + B] = adapter.factors(layer)
        weights |= {f"{stem}.diff_b": biases[layer]} if biases else {}
    return weights


def _flux(adapter: Adapter) -> Arrays | None:
    """Under kohya's names, diffusers drops the layers outside the blocks, and splits a single
    block's first layer only at the real width. It reads OneTrainer's for attention layers."""
    groups = {layer: _original(layer, "flux") for layer in adapter.alphas}
    weights: Arrays = {}
    if all(
        "blocks." in name and (len(held) < 4 or _width(adapter, layer) == _FLUX_WIDTH)
        for layer, (name, held) in groups.items()
    ):
        for name, held in dict(groups.values()).items():
            down, up = _fuse(adapter, held)
            weights |= _entry(f"lora_unet_{name}", down, up, len(down))
    elif all(".attn." in layer for layer in adapter.alphas):
        for layer in adapter.alphas:
            down, up = adapter.factors(layer)
            weights |= _entry(f"lora_transformer_{layer}", down, up, len(down))
    return weights or None


def _flux2(adapter: Adapter) -> Arrays | None:
    """diffusers reads the other outer layers only under dotted names. It takes the last norm's rows
    to be in its own order and ComfyUI does not, so that layer has no name that suits both."""
    groups = dict(_original(layer, "flux2") for layer in adapter.alphas)
    if names.FINAL_NORM in groups:
        return None
    is_flat = all("blocks." in name or name.startswith(_FLUX2_OUTER) for name in groups)
    weights: Arrays = {}
    for name, held in groups.items():
        down, up = _fuse(adapter, held)
        if is_flat:
            weights |= _entry(f"lora_unet_{name}", down, up, len(down))
        else:
            weights |= {f"diffusion_model.{name}{A}": down, f"diffusion_model.{name}{B}": up}
    return weights


def _original(layer: str, kind: str) -> tuple[str, list[str]]:
    return names.original(layer, kind) or (layer, [layer])


def _fuse(adapter: Adapter, layers: list[str]) -> tuple[Floats, Floats]:
    """The As stacked and the Bs on a diagonal: exact, at the sum of their ranks."""
    if len(layers) == 1:
        return adapter.factors(layers[0])
    present = {layer: adapter.factors(layer) for layer in layers if layer in adapter.alphas}
    down = np.concatenate([a for a, _ in present.values()])
    counts = names.row_counts(layers, down.shape[1])
    up = np.zeros((sum(counts), len(down)), np.float32)
    row = column = 0
    for layer, count in zip(layers, counts, strict=True):
        if layer in present:
            rank = adapter.rank(layer)
            up[row : row + count, column : column + rank] = present[layer][1]
            column += rank
        row += count
    return down, up


def _entry(name: str, down: Floats, up: Floats, alpha: float) -> Arrays:
    parts = {"lora_down.weight": down, "lora_up.weight": up, "alpha": np.array(alpha, np.float32)}
    return {f"{name.replace('.', '_')}.{end}": each for end, each in parts.items()}


def _width(adapter: Adapter, layer: str) -> int:
    return int(adapter.weights[layer + A].shape[1])


def _metadata(adapter: Adapter) -> dict[str, str]:
    notes = {"format": "pt", **peft_format.MARK}
    notes |= {"base_model": adapter.base_model, "ss_sd_model_name": adapter.base_model}
    notes |= {"trigger_prompt": adapter.trigger, "modelspec.trigger_phrase": adapter.trigger}
    if adapter.family in _KNOWN_AS:
        architecture, version = _KNOWN_AS[adapter.family]
        notes |= {
            "modelspec.architecture": f"{architecture}/lora",
            "ss_base_model_version": version,
        }
    return notes
