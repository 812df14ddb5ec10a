"""An adapter as one file: for diffusers' `load_lora_weights`, or under names that ComfyUI reads."""

import json
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from tunebook.adapters import dora, names, peft_format
from tunebook.adapters.adapter import PEFT, Adapter
from tunebook.adapters.updates import to_lora
from tunebook.errors import TunebookError
from tunebook.training.kinds import DORA, LOKR, LORA, MAGNITUDE, W1, A, B
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

DIFFUSERS_NAME = "pytorch_lora_weights.safetensors"
DIFFUSERS_CONFIG = "lora_adapter_metadata"
AS_LORA = ", as the exact LoRA of this LoKr"  # follows the name of what loads it
_FLUX_WIDTH = 3072
_LOAD_LOKR = ("flux2", "z-image")  # the families whose diffusers pipelines take LoKr
_RENAMED_IN_LTX = ("proj_in", "time_embed")  # whose original names diffusers does not read
# FLUX.2's layers outside its blocks that diffusers reads under kohya's names.
_FLUX2_OUTER = ("img_in", "txt_in", "time_in", "final_layer.linear")


class File(NamedTuple):
    content: bytes
    readers: str  # what loads it


_BOTH = "ComfyUI and diffusers' load_lora_weights"
_DIFFUSERS = "diffusers' load_lora_weights"


def diffusers_file(adapter: Adapter) -> File:
    """Returns a file with scales folded into B: ComfyUI and older diffusers read no alpha here."""
    if adapter.kind == LOKR and not _loads_as_lokr(adapter):
        cure = 'diffusers loads no LoKr for this model, so use format "peft" or "comfyui"'
        content, readers = diffusers_file(to_lora(adapter, cure))
        return File(content, f"{readers}{AS_LORA}")
    if not names.namings_with(adapter.alphas):
        if adapter.kind == LORA and (same := _with_source_keys(adapter)):
            return same
        _refuse_unknown_names(adapter)
    weights: Arrays = {}
    configs: dict[str, object] = {}
    for part, of_part in names.parts(adapter).items():
        ranks = {layer: of_part.rank(layer) for layer in of_part.alphas}
        is_encoder = part.startswith(names.TEXT_ENCODER)
        for layer in ranks:
            saved = peft_format.saved_layer(of_part, layer)
            scaled = W1.removesuffix(".weight") if adapter.kind == LOKR else B
            saved[scaled] = saved[scaled] * np.float32(of_part.scale(layer))
            if is_encoder and adapter.kind == DORA:  # transformers drops peft's shorter key
                saved[MAGNITUDE] = saved.pop(MAGNITUDE.removesuffix(".weight"))
            weights |= {f"{part}.{layer}{end}": weight for end, weight in saved.items()}
        weights |= {
            f"{part}.{k}{peft_format.BIAS}": bias for k, bias in of_part.all_biases().items()
        }
        # CLIP's names go by their ends, since only some releases have the `text_model` level.
        ranks = {layer.removeprefix("text_model."): rank for layer, rank in ranks.items()}
        config = peft_format.lora_config(ranks, ranks, whole=not is_encoder)
        config = peft_format.kind_config(of_part, config)
        config |= {"lora_bias": True} if of_part.biases else {}
        configs |= {f"{part}.{key}": value for key, value in config.items()}
    notes = _metadata(adapter) | {DIFFUSERS_CONFIG: json.dumps(configs)}
    is_mapped = (
        adapter.family == "flux" and adapter.kind == LORA and not adapter.biases
    )  # by ComfyUI
    return File(safetensors.numpy.save(weights, notes), _BOTH if is_mapped else _loader(adapter))


def _loads_as_lokr(adapter: Adapter) -> bool:
    is_denoisers = not any(layer.startswith(names.TEXT_ENCODER) for layer in adapter.alphas)
    return adapter.family in _LOAD_LOKR and is_denoisers and bool(peft_format.lokr_factor(adapter))


def _refuse_unknown_names(adapter: Adapter) -> None:
    """Raises for a DoRA under another tool's names for a model that Tunebook does not know."""
    dotted = ("transformer.", "unet.", names.TEXT_ENCODER, PEFT)
    if adapter.kind == DORA and not all(k.down.startswith(dotted) for k in adapter.keys.values()):
        raise TunebookError(
            f"{adapter.name or 'the adapter'}: is a DoRA for a model that Tunebook does not know, "
            'so diffusers\' names for its layers are unknown; use format "kohya" or "comfyui"'
        )


def kohya_file(adapter: Adapter, for_comfyui: bool = False) -> File:
    """Returns a file with kohya's or the original names, or diffusers' if those are misread. Only
    DoRA's magnitudes differ `for_comfyui`."""
    if names.is_outside(adapter.family):
        return diffusers_file(adapter)
    if adapter.kind != LORA:
        return _lycoris_file(adapter, for_comfyui)
    parts, family = names.parts(adapter), adapter.family
    is_unet = "unet" in parts and "unet" in names.namings_with(adapter.alphas)
    if not family and not is_unet and (same := _with_source_keys(adapter)):
        return same
    if not names.namings_with(adapter.alphas):
        return diffusers_file(adapter)
    weights: Arrays | None = {}
    if adapter.biases and family != "wan":
        weights = None
    elif "unet" in parts:
        weights = _unet(parts["unet"]) if is_unet else None
    elif "transformer" in parts:
        write = {"flux": _flux, "flux2": _flux2}.get(family or "", _dotted)
        weights = write(parts["transformer"]) if family in names.FAMILIES else None
    encoders = {
        part: of_part for part, of_part in parts.items() if part.startswith(names.TEXT_ENCODER)
    }
    if weights is None or not _can_add_encoders(weights, encoders):
        return diffusers_file(adapter)
    for part, of_part in encoders.items():
        weights |= _encoder(of_part, _encoder_prefix(part, parts, family))
    readers = "Tunebook, and other readers of kohya's names" if family == "ddpm" else _BOTH
    if family == "ltx" and any(layer.startswith(_RENAMED_IN_LTX) for layer in adapter.alphas):
        readers = f"{_DIFFUSERS}; ComfyUI skips proj_in and time_embed"
    return File(safetensors.numpy.save(weights, _metadata(adapter)), readers)


def _encoder_prefix(part: str, parts: Collection[str], family: str | None) -> str:
    # kohya numbers a model's text encoders only if it has several.
    is_alone = family in (None, "sd") and set(parts) <= {"unet", "text_encoder"}
    number = part.removeprefix(names.TEXT_ENCODER).strip("_") or ("" if is_alone else "1")
    if (family, number) == ("flux", "2"):
        number = "3"  # as kohya counts T5
    return f"lora_te{number}_"


def _lycoris_file(adapter: Adapter, for_comfyui: bool) -> File:
    """Returns a DoRA or a LoKr with LyCORIS's keys, which diffusers drops or refuses."""
    stems = _stems(adapter)
    if stems is None:
        return diffusers_file(adapter)
    weights, ratios = Arrays(), Arrays()
    for layer, stem in stems.items():
        weights[f"{stem}.alpha"] = np.array(adapter.rank(layer), np.float32)
        if adapter.kind == LOKR:  # whose alpha is ignored if w2 is whole, so w1 takes the scale
            saved = peft_format.saved_layer(adapter, layer)
            saved[".lokr_w1"] = saved[".lokr_w1"] * np.float32(adapter.scale(layer))
            weights |= {stem + end: weight for end, weight in saved.items()}
            continue
        (down, up), key = adapter.factors(layer), f"{stem}.dora_scale"
        shift = len(up) // 2 if stem.endswith(names.FINAL_NORM.replace(".", "_")) else 0
        magnitudes = np.roll(adapter.weights[layer + MAGNITUDE], shift)
        if for_comfyui:
            ratios[key] = np.roll(dora.comfyui_ratios(adapter, layer), shift)
            magnitudes *= ratios[key]
        weights[f"{stem}.lora_down.weight"] = down
        weights[f"{stem}.lora_up.weight"] = np.roll(up, shift, axis=0)
        weights[key] = magnitudes.reshape(-1, *[1] * (down.ndim - 1))
    notes = _metadata(adapter) | (dora.ratios_note(ratios, adapter.name) if ratios else {})
    if adapter.kind == DORA and not for_comfyui:
        readers = 'programs that compute DoRA as LyCORIS does. For ComfyUI, use format "comfyui"'
    elif adapter.family == "ddpm":
        return File(safetensors.numpy.save(weights, notes), "Tunebook")
    elif adapter.family or names.namings_with(adapter.alphas):
        readers = 'ComfyUI. For diffusers, use format "diffusers"'
    else:
        readers = "ComfyUI, if that loaded its source"
    if ratios:
        readers += (
            ". Its magnitudes suit ComfyUI's norm of the frozen weight, so for a node or a release "
            'that computes DoRA as LyCORIS does, use format "kohya"'
        )
    return File(safetensors.numpy.save(weights, notes), readers)


def _stems(adapter: Adapter) -> dict[str, str] | None:
    """Returns ComfyUI's name for each layer of a DoRA or a LoKr, or None if one is not known."""
    family, namings = adapter.family, names.namings_with(adapter.alphas)
    parts = names.parts(adapter).keys()
    stems = {}
    for layer in adapter.alphas:
        source = adapter.keys[layer].stem if layer in adapter.keys else PEFT
        if layer.startswith(names.TEXT_ENCODER) and namings:
            part, _, name = layer.partition(".")
            stem = _encoder_prefix(part, parts, family) + name.replace(".", "_")
        elif "unet" in parts and "unet" in namings:
            stem = f"lora_unet_{layer.replace('.', '_')}"
        elif not family and not source.startswith(PEFT):
            stem = source
        elif (naming := family or next(iter(namings), "")) in ("flux", "flux2"):
            stem = _flux_stem(layer, naming, adapter.kind) if naming in namings else ""
        elif family == "ltx" and layer.startswith(_RENAMED_IN_LTX):
            stem = ""
        else:
            is_known = family and family in namings
            stem = f"diffusion_model.{_original(layer, str(family))[0]}" if is_known else ""
        stems[layer] = stem
    return stems if all(stems.values()) else None


def _flux_stem(layer: str, naming: str, kind: str | None) -> str:
    """Returns a FLUX layer's name. Kronecker products cannot be fused, so the parts of a fused
    layer keep diffusers' names, which ComfyUI maps onto its slices. Under diffusers' name it swaps
    the halves of the last norm's update, but not those of its magnitudes."""
    name, held = _original(layer, naming)
    if len(held) > 1 or (name == names.FINAL_NORM and kind == LOKR):
        return f"lora_transformer_{layer.replace('.', '_')}"
    return f"lora_unet_{name.replace('.', '_')}"


def _loader(adapter: Adapter) -> str:
    """Returns what loads a diffusers file."""
    if adapter.family == "ddpm":
        return 'Tunebook. diffusers has no LoRA loader for DDPM, so for that use format "peft"'
    if names.is_outside(adapter.family):
        return f'{_DIFFUSERS}, if its pipeline has that. Otherwise use format "peft"'
    return _DIFFUSERS


def _can_add_encoders(weights: Arrays, encoders: Collection[str]) -> bool:
    """Returns whether diffusers reads kohya's names for these encoders beside these weights."""
    if any(key.startswith("lora_transformer_") for key in weights):
        return set(encoders) <= {names.TEXT_ENCODER}
    return not encoders or not any(key.endswith(A) for key in weights)


def _encoder(adapter: Adapter, prefix: str) -> Arrays:
    """Returns a text encoder's weights. diffusers finds CLIP's attention by an `out_proj`, so a
    zero one is added if there is none."""
    weights: Arrays = {}
    for layer in adapter.alphas:
        weights |= _entry(prefix + layer, *adapter.factors(layer), adapter.rank(layer))
    inputs = [layer for layer in adapter.alphas if layer.endswith(("q_proj", "k_proj", "v_proj"))]
    if inputs and not any(layer.endswith("out_proj") for layer in adapter.alphas):
        down, up = adapter.factors(inputs[0])
        weights |= _entry(f"{prefix}{inputs[0][:-6]}out_proj", down, np.zeros_like(up), len(down))
    return weights


def _with_source_keys(adapter: Adapter) -> File | None:
    """Returns a file with the source's keys, if every layer has some that suit a single file."""
    keys = adapter.keys
    lacks_keys = any(k not in keys or keys[k].down.startswith(PEFT) for k in adapter.alphas)
    if adapter.biases or lacks_keys:
        return None
    weights: Arrays = {}
    for layer in adapter.alphas:
        down, up, alpha = keys[layer]
        weights[down], weights[up] = adapter.factors(layer)
        weights |= {alpha: np.array(adapter.rank(layer), np.float32)} if alpha else {}
    return File(safetensors.numpy.save(weights, _metadata(adapter)), "whatever loaded its source")


def _unet(adapter: Adapter) -> Arrays:
    """Returns a UNet's weights under one alpha: diffusers misreads attention with several."""
    alpha = Counter(adapter.alphas.values()).most_common(1)[0][0]
    weights: Arrays = {}
    for layer in adapter.alphas:
        # diffusers misreads its own names for these two.
        name = _original(layer, "unet")[0] if layer.startswith("add_embedding") else layer
        weights |= _entry(f"lora_unet_{name}", *adapter.factors(layer, alpha), alpha)
    return weights


def _dotted(adapter: Adapter) -> Arrays | None:
    """Returns the weights under the original names, in the one form that both ComfyUI and diffusers
    read. Returns None if no layer is in a block, since diffusers needs one."""
    assert adapter.family
    if all(names.split_parts(layer)[1] == "itself" for layer in adapter.alphas):
        return None
    weights, biases = Arrays(), adapter.all_biases()
    for layer in adapter.alphas:
        stem = f"diffusion_model.{_original(layer, adapter.family)[0]}"
        weights[stem + A], weights[stem + B] = adapter.factors(layer)
        weights |= {f"{stem}.diff_b": biases[layer]} if biases else {}
    return weights


def _flux(adapter: Adapter) -> Arrays | None:
    """Returns FLUX.1's weights under kohya's names, or OneTrainer's if all are attention layers, or
    None. Under kohya's, diffusers drops the layers outside the blocks, and splits a single block's
    first layer only at the real width."""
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
    """Returns FLUX.2's weights, under dotted names if diffusers needs those for an outer layer.
    Returns None if the last norm is trained: diffusers and ComfyUI order its rows differently."""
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


def _original(layer: str, naming: str) -> tuple[str, list[str]]:
    return names.original(layer, naming) or (layer, [layer])


def _fuse(adapter: Adapter, layers: list[str]) -> tuple[Floats, Floats]:
    """Returns the As stacked and the Bs on a diagonal, which is exact at the sum of their ranks."""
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
    notes = {"format": "pt", **peft_format.marks(adapter)}
    if adapter.step is not None:
        notes["ss_steps"] = str(adapter.step)
    notes |= {"base_model": adapter.base_model, "ss_sd_model_name": adapter.base_model}
    notes |= {"trigger_prompt": adapter.trigger, "modelspec.trigger_phrase": adapter.trigger}
    if adapter.clip_skip:
        notes["ss_clip_skip"] = str(adapter.clip_skip)
    if known := names.FAMILIES.get(adapter.family or ""):
        notes["modelspec.architecture"] = f"{known.architecture}/lora"
        notes["ss_base_model_version"] = known.version
    return notes
