"""Which model another tool's adapter is for, by all of its names together, and so what its layers
are called here. Where that is not certain, nothing is made up."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from tunebook.adapters import names
from tunebook.adapters.adapter import PEFT
from tunebook.adapters.names import TEXT_ENCODER

# What a tool puts before a name. After the first two, the name is flat.
_PREFIX = re.compile(
    r"(?P<flat>lora_unet_|lora_transformer_)|base_model\.model\.|transformer\.|unet\."
    r"|(?:model\.)?diffusion_model\.|pipe\.dit\.|"
)
_ENCODERS = {
    **{f"lora_te{n}_": end for n, end in (("", ""), ("1", ""), ("2", "_2"), ("3", "_3"))},
    **{f"{TEXT_ENCODER}{end}.": end for end in ("", "_2", "_3")},
    "text_encoders.clip_l.transformer.": "",
    "text_encoders.clip_g.transformer.": "_2",
    "text_encoders.t5xxl.transformer.": "_3",
}
# kohya and ComfyUI count T5 as the third text encoder of any model, as it is of SD3.
_T5_LAYER = re.compile(rf"^{TEXT_ENCODER}(_\d)?(?=\.encoder\.block\.)")
_T5_PARTS = {"flux": f"{TEXT_ENCODER}_2", "ltx": TEXT_ENCODER, "wan": TEXT_ENCODER}
# How headers and models' names speak of other models that have some of our names.
_BY_SURENESS = sorted(names.FAMILIES, key=lambda name: "flux" not in name)
_OTHERS = re.compile(
    r"hunyuan|framepack|qwen(?!.?image)|sd_?3|stable-diffusion-3|chroma|hidream|pixart|sana\b|cogvideo|mochi"
    r"|ltx.?2(?!b)"
)
# Many models have the diffusers names of FLUX's double blocks, or of LTX-Video's blocks.
_SHARED = re.compile(
    r"transformer_blocks(?!.*\.(img|txt)_m)|proj_(in|out)$|norm_out|context_embedder|caption_|time_"
)
_LTX_WIDTHS = (2048, 4096)  # which PixArt, Sana, CogVideoX and Mochi do not have
_HUNYUAN_DIT_WIDTH = 1408  # its attention layers have the names of Wan's
_BLOCK_COUNTS = {"flux": (19, 38), "flux2": (8, 48)}  # the numbers of double and of single blocks
# The two FLUXes share these original names. These are their outputs for each input.
_RATIOS = {
    "flux": {"mlp_0": 4, "mlp_2": 1 / 4, "linear1": 7, "linear2": 1 / 5},
    "flux2": {"mlp_0": 6, "mlp_2": 1 / 3, "linear1": 9, "linear2": 1 / 4},
}

Shapes = Mapping[str, tuple[int, int]]  # by stem, which is a key less its ending: outputs, inputs


@dataclass(frozen=True)
class Reading:
    layers: dict[str, list[str]]  # by stem
    family: str | None = None
    is_original: bool = False  # the file has the names of the model's original code


def recognise(shapes: Shapes, stated: Sequence[str], family: str | None = None) -> Reading:
    """Returns an adapter's layers and family. `stated` is what the file says of its model, surest
    first. `family` is that of the model that will load it, and takes precedence."""
    reading = _recognise(shapes, stated, family)
    own = [layer for layers in reading.layers.values() for layer in layers]
    if reading.is_original and reading.family is None and "flux" in names.kinds_with(own):
        t5 = _T5_PARTS["flux"]  # FLUX.2, which has the same names, has no T5
    elif reading.family in _T5_PARTS:
        t5 = _T5_PARTS[reading.family]
    else:
        return reading
    layers = {
        stem: [_T5_LAYER.sub(t5, layer) for layer in layers]
        for stem, layers in reading.layers.items()
    }
    return replace(reading, layers=layers)


def _recognise(shapes: Shapes, stated: Sequence[str], family: str | None) -> Reading:
    readings = {kind: found for kind in names.KINDS if (found := _read_as(kind, shapes))}
    if _kind(family) in readings:
        return Reading(readings[_kind(family)].layers, family, readings[_kind(family)].is_original)
    for words in map(str.lower, stated):
        if _OTHERS.search(words):  # none of which is a UNet, whatever a checkpoint may be called
            readings = {kind: found for kind, found in readings.items() if kind == "unet"}
        said = next((k for k in _BY_SURENESS if re.search(names.FAMILIES[k].stated, words)), None)
        if said == "qwen-image":  # whose attention layers have the names of FLUX's
            readings = {kind: found for kind, found in readings.items() if "flux" not in kind}
        if found := readings.get(_kind(said)):
            return Reading(found.layers, said, found.is_original)
    first, *others = readings.values() if readings else [None]
    # The two FLUXes have one name for their last norm, and not one order of its rows.
    is_unclear = others and any(map(is_final_norm, shapes))
    if first is None or is_unclear or any(o and o.layers != first.layers for o in others):
        return Reading({stem: [_unmapped_name(stem)] for stem in shapes})
    layers = (layer for own in first.layers.values() for layer in own)
    is_telling = first.is_original or not all(
        _SHARED.match(layer) or layer.startswith(TEXT_ENCODER) for layer in layers
    )
    is_telling |= "ltx" in readings and any(
        "attn1" in stem and inputs in _LTX_WIDTHS for stem, (_, inputs) in shapes.items()
    )
    is_certain = is_telling and not others and "unet" not in readings
    return Reading(first.layers, next(iter(readings)) if is_certain else None, first.is_original)


def is_final_norm(stem: str) -> bool:
    return stem.replace(".", "_").endswith(names.FINAL_NORM.replace(".", "_"))


def _kind(family: str | None) -> str:
    return "unet" if family in ("sd", "sdxl", "ddpm") else family or ""


def _split(stem: str) -> tuple[str, bool]:
    """Returns a stem's name, and whether it is flat."""
    found = _PREFIX.match(stem)
    assert found
    return stem[found.end() :], bool(found["flat"])


def _unmapped_name(stem: str) -> str:
    return _encoder_layer(stem) or _split(stem)[0]


def _encoder_layer(stem: str) -> str | None:
    for prefix, number in _ENCODERS.items():
        if stem.startswith(prefix):
            name, is_flat = stem.removeprefix(prefix), prefix.endswith("_")
            known = names.layers_of(name, TEXT_ENCODER, is_flat) or [name]
            return f"{TEXT_ENCODER}{number}.{known[0]}"
    return None


def _read_as(kind: str, shapes: Shapes) -> Reading | None:
    """Returns the layers as this kind of model names them, or None if it lacks any of them."""
    own = {stem: _split(stem) for stem in shapes if not _encoder_layer(stem)}
    flat = [name.replace(".", "_") for name, _ in own.values()]
    counted = names.from_original_unet(flat) if kind == "unet" else {}
    layers, is_original = {}, False
    for stem, (name, is_flat) in own.items():
        if stem.startswith(PEFT):  # around a whole pipeline
            name = re.sub(r"^(transformer|unet)\.", "", name)
        if (spelt := name.replace(".", "_")) in counted:
            name, is_flat = counted[spelt], True
        found = names.layers_of(name, kind, is_flat)
        if not found or not _is_possible(kind, spelt, found[0], shapes[stem]):
            return None
        layers[stem] = found
        is_original |= found[0].replace(".", "_") != spelt
    encoders = {stem: [_unmapped_name(stem)] for stem in shapes if stem not in own}
    return Reading(layers | encoders, None, is_original)


def _is_possible(kind: str, flat: str, layer: str, shape: tuple[int, int]) -> bool:
    if kind not in _BLOCK_COUNTS:
        return kind != "wan" or _HUNYUAN_DIT_WIDTH not in shape
    block = re.match(r"(single_)?transformer_blocks\.(\d+)", layer)
    if block and int(block[2]) >= _BLOCK_COUNTS[kind][bool(block[1])]:
        return False
    others = _RATIOS["flux2" if kind == "flux" else "flux"].items()
    return not any(flat.endswith(end) and shape[0] / shape[1] == ratio for end, ratio in others)
