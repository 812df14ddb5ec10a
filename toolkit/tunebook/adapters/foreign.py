"""Reading a LoRA that peft, diffusers, kohya or mflux wrote. Layers get their diffusers names."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import safetensors

from tunebook.adapters import kohya_names, layout, peft_format
from tunebook.adapters.adapter import Adapter, metadata_of, widen
from tunebook.adapters.single_file import DIFFUSERS_CONFIG, KNOWN_AS
from tunebook.core import train_json
from tunebook.core.errors import TunebookError
from tunebook.core.lora import A, B
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Floats

_KEY = re.compile(
    r"(?P<stem>.+?)(?:\.(?P<alpha>alpha)|[._]lora(?:_linear_layer\.|[._])"
    r"(?:(?P<down>A|down)|B|up)(?:(?:\.default)?\.weight)?)"
)
_OTHER_KINDS = {
    "DoRA": ("dora_scale", "lora_magnitude_vector"),
    "LoKr": ("lokr_",),
    "LoHa": ("hada_",),
}
_ENCODERS = {"te": "", "te1": "", "te2": "_2", "te3": "_3"}
_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "I64": "<i8", "I32": "<i4"}


def read(raw: bytes, name: str, peft_config: Mapping[str, Any] | None) -> Adapter:
    """Every key is read, or the file is refused."""
    try:
        tensors, notes = safetensors.deserialize(raw), metadata_of(raw)
        _refuse_other_kinds([key for key, _ in tensors])
        stored = json.loads(notes.get(DIFFUSERS_CONFIG, "{}"))
        stems: dict[str, Arrays] = defaultdict(dict)
        while tensors:  # each one's memory serves the next
            key, tensor = tensors.pop()
            if not (found := _KEY.fullmatch(key)):
                raise ValueError(f"{key} is not a LoRA weight")
            role = "alpha" if found["alpha"] else "down" if found["down"] else "up"
            stems[found["stem"]][role] = _floats(key, tensor)
        weights, alphas = {}, {}
        for stem, parts in sorted(stems.items()):
            down, up = _pair(stem, parts)
            alpha = _alpha(stem, parts, peft_config, stored)
            for layer, own in _layers(stem, up, down.shape[1]):
                if layer in alphas:
                    raise ValueError(f"has {layer} twice")
                if len(own) == len(up) or own.any() or not up.any():  # a part that was left out
                    weights[layer + A], weights[layer + B] = _without_idle_ranks(down, own, up)
                    alphas[layer] = alpha * len(weights[layer + A]) / len(down)
        if not weights:
            raise ValueError("holds no weights")
    except safetensors.SafetensorError as error:
        raise TunebookError(f"{name}: not a whole safetensors file ({error})") from error
    except (ValueError, TypeError, AttributeError, re.error) as error:
        raise TunebookError(f"{name}: {error}") from error
    base = notes.get("base_model") or (peft_config or {}).get("base_model_name_or_path") or ""
    stated = (own for own, names in KNOWN_AS.items() if notes.get("ss_base_model_version") in names)
    family = layout.family_of(alphas) or next(stated, None)
    adapter = Adapter(weights, alphas, str(base), family, notes.get("modelspec.trigger_phrase", ""))
    return layout.for_wan(adapter) if family == "wan" else adapter


def _refuse_other_kinds(keys: list[str]) -> None:
    for kind, marks in _OTHER_KINDS.items():
        for key in (key for key in keys if any(mark in key for mark in marks)):
            raise ValueError(f"is a {kind} adapter ({key}); only plain LoRA is read")


def _floats(key: str, tensor: Mapping[str, Any]) -> Floats:
    """safetensors.numpy cannot read BF16, and most public adapters are."""
    if tensor["dtype"] == "BF16":
        values = widen(np.frombuffer(tensor["data"], "<u2"))
    elif tensor["dtype"] in _TYPES:
        values = np.frombuffer(tensor["data"], _TYPES[tensor["dtype"]]).astype(
            np.float32, copy=False
        )
    else:
        raise ValueError(f"{key} is {tensor['dtype']}, which is not read")
    if not np.isfinite(values).all():
        raise ValueError(f"{key} is not finite")
    return values.reshape(tensor["shape"])


def _pair(stem: str, parts: Arrays) -> tuple[Floats, Floats]:
    if not parts.keys() >= {"down", "up"}:
        raise ValueError(f"{stem} lacks one of its two weights")
    down, up = parts["down"], parts["up"]
    is_pair = min(down.ndim, up.ndim) >= 2 and min(down.size, up.size) > 0
    if not is_pair or up.shape[1] != len(down) or up.size != len(up) * len(down):
        raise ValueError(f"{stem} has weights of {down.shape} and {up.shape}, which do not fit")
    return down, up


def _alpha(
    stem: str, parts: Arrays, peft_config: Mapping[str, Any] | None, stored: Mapping[str, Any]
) -> float:
    """The layer's own, or the config's, or else its rank."""
    rank = len(parts["down"])
    if "alpha" in parts:
        return float(parts["alpha"].item())
    if peft_config is not None:
        return peft_format.alpha_of(peft_config, stem.removeprefix("base_model.model."), rank)
    if stem.startswith("base_model.model."):
        raise ValueError(f"has no {peft_format.CONFIG} beside it, so its scale is unknown")
    part, _, layer = stem.partition(".")
    config = {k.removeprefix(f"{part}."): v for k, v in stored.items() if k.startswith(f"{part}.")}
    return peft_format.alpha_of(config, layer, rank) if config else rank


def _layers(stem: str, up: Floats, width: int) -> Iterator[tuple[str, Floats]]:
    """The layers that a stem stands for, each with its rows of B."""
    name = re.sub(r"^(base_model\.model\.)?((transformer|unet)\.)?", "", stem)
    if found := re.fullmatch(r"lora_(te\d?)_(.+)", name):
        layers = [
            f"{layout.TEXT_ENCODER}{_ENCODERS.get(found[1], '')}.{kohya_names.dotted(found[2])}"
        ]
    elif found := re.fullmatch(r"(?:lora_unet_|lora_transformer_|diffusion_model\.)(.+)", name):
        if found[1].replace(".", "_") == kohya_names.FINAL_NORM:
            up = np.roll(up, len(up) // 2, axis=0)
        layers = kohya_names.layers_of(found[1].replace(".", "_"), len(up), width)
        if "." in found[1] and not layout.is_known(layers[0]):
            layers = [found[1]]  # another model's layer, whose dots need no guessing
    else:  # diffusers once kept LoRA in an attention layer's processor
        name = name.replace(".processor.to_out", ".to_out.0").replace(".processor.", ".")
        layers = [_from_mflux(name)]
    counts = kohya_names.row_counts(layers, width) if len(layers) > 1 else [len(up)]
    if sum(counts) != len(up):
        raise ValueError(f"{stem} has {len(up)} outputs, and should have {sum(counts)}")
    return zip(layers, np.split(up, np.cumsum(counts)[:-1]), strict=True)


def _from_mflux(name: str) -> str:
    if found := re.fullmatch(r"(transformer_blocks\.\d+\.)(.+)", name):
        return found[1] + train_json.LAYERS.get(found[2], found[2])
    if found := re.fullmatch(r"(time_guidance_embed\.)(guidance_)?(linear_\d)", name):
        return f"{found[1]}{found[2] or 'timestep_'}embedder.{found[3]}"
    return name


def _without_idle_ranks(down: Floats, own: Floats, fused: Floats) -> tuple[Floats, Floats]:
    """A part of a fused layer, less the ranks that only its other parts use."""
    if len(own) == len(fused):
        return down, own
    used = own.any(axis=0) if own.any() else slice(None)
    return down[used].copy(), np.ascontiguousarray(own[:, used])
