"""Reading a LoRA that another tool wrote: which model it is for, its keys, its scales and its fused
layers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from pathlib import PurePath
from typing import Any, cast

import numpy as np

from tunebook.adapters import names, peft_format
from tunebook.adapters.adapter import PEFT, Adapter, Keys
from tunebook.adapters.names import TEXT_ENCODER
from tunebook.adapters.single_file import DIFFUSERS_CONFIG
from tunebook.adapters.tensors import Tensors
from tunebook.errors import TunebookError, counted, warn
from tunebook.training.kinds import A, B
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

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
    every_layer = [layer for layers in reading.layers.values() for layer in layers]
    if reading.is_original and reading.family is None and "flux" in names.namings_with(every_layer):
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
    readings = {naming: found for naming in names.NAMINGS if (found := _read_as(naming, shapes))}
    if _naming_of(family) in readings:
        return Reading(
            readings[_naming_of(family)].layers, family, readings[_naming_of(family)].is_original
        )
    for words in map(str.lower, stated):
        if _OTHERS.search(words):  # none of which is a UNet, whatever a checkpoint may be called
            readings = {naming: found for naming, found in readings.items() if naming == "unet"}
        stated_family = next(
            (k for k in _BY_SURENESS if re.search(names.FAMILIES[k].stated, words)), None
        )
        if stated_family == "qwen-image":  # whose attention layers have the names of FLUX's
            readings = {naming: found for naming, found in readings.items() if "flux" not in naming}
        if found := readings.get(_naming_of(stated_family)):
            return Reading(found.layers, stated_family, found.is_original)
    first, *others = readings.values() if readings else [None]
    # The two FLUXes have one name for their last norm, and not one order of its rows.
    is_unclear = others and any(map(is_final_norm, shapes))
    if first is None or is_unclear or any(o and o.layers != first.layers for o in others):
        return Reading({stem: [_unmapped_name(stem)] for stem in shapes})
    layers = (layer for held in first.layers.values() for layer in held)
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


def _naming_of(family: str | None) -> str:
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


def _read_as(naming: str, shapes: Shapes) -> Reading | None:
    """Returns the layers as models of this naming call them, or None if it lacks any of them."""
    of_denoiser = {stem: _split(stem) for stem in shapes if not _encoder_layer(stem)}
    flat = [name.replace(".", "_") for name, _ in of_denoiser.values()]
    counted = names.from_original_unet(flat) if naming == "unet" else {}
    layers, is_original = {}, False
    for stem, (name, is_flat) in of_denoiser.items():
        if stem.startswith(PEFT):  # around a whole pipeline
            name = re.sub(r"^(transformer|unet)\.", "", name)
        if (spelt := name.replace(".", "_")) in counted:
            name, is_flat = counted[spelt], True
        found = names.layers_of(name, naming, is_flat)
        if not found or not _is_possible(naming, spelt, found[0], shapes[stem]):
            return None
        layers[stem] = found
        is_original |= found[0].replace(".", "_") != spelt
    encoders = {stem: [_unmapped_name(stem)] for stem in shapes if stem not in of_denoiser}
    return Reading(layers | encoders, None, is_original)


def _is_possible(naming: str, flat: str, layer: str, shape: tuple[int, int]) -> bool:
    if naming not in _BLOCK_COUNTS:
        return naming != "wan" or _HUNYUAN_DIT_WIDTH not in shape
    block = re.match(r"(single_)?transformer_blocks\.(\d+)", layer)
    if block and int(block[2]) >= _BLOCK_COUNTS[naming][bool(block[1])]:
        return False
    others = _RATIOS["flux2" if naming == "flux" else "flux"].items()
    return not any(flat.endswith(end) and shape[0] / shape[1] == ratio for end, ratio in others)


# XLabs numbers the two streams after "lora". `diff` and `diff_b` are changes to a whole weight
# and to a bias, and `diff_m` to a modulation table, in an adapter extracted from a tuned model.
_KEY = re.compile(
    r"(?P<stem>.+?)(?:\.(?P<other>alpha|diff|diff_b|diff_m)"
    r"|[._]lora(?P<stream>[12]?)(?:_linear_layer\.|[._])(?:(?P<down>A|down)|B|up)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?)"
)
_OTHER_KINDS = {
    "DoRA": ("dora_scale", "lora_magnitude_vector"),
    "LoKr": ("lokr_",),
    "LoHa": ("hada_",),
}
_WANS_HEAD = "diffusion_model.head.head"
_MAX_CONFIG = 1 << 20  # characters of a header's LoRA config, which is searched for each layer

Config = Mapping[str, Any]
Roles = dict[str, str]  # a stem's keys: its "down", "up", "alpha", "bias", "diff" and "diff_b"


class _LazyWeights(Mapping[str, Floats]):
    """An adapter's weights, each read from its file when it is asked for."""

    def __init__(self, layers: Mapping[str, Callable[[], tuple[Floats, Floats]]]) -> None:
        self._keys = {name + end: (name, at) for name in layers for at, end in enumerate((A, B))}
        self._read = lru_cache(1)(lambda layer: layers[layer]())

    def __getitem__(self, key: str) -> Floats:
        layer, at = self._keys[key]
        return self._read(layer)[at]

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def read(tensors: Tensors, name: str, peft_config: Config | None, family: str | None) -> Adapter:
    """Returns a file's adapter, whose weights load on use. Every key is read or gets a warning, or
    the file is refused. `family` is that of the adapter's model, if that is known."""
    try:
        return _read(tensors, name, peft_config, family)
    except (
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
        re.error,
    ) as error:
        raise TunebookError(f"{name}: {error}") from error


def _read(tensors: Tensors, name: str, peft_config: Config | None, family: str | None) -> Adapter:
    notes, stems = tensors.notes, _stems(list(tensors.shapes))
    base = str(notes.get("base_model") or (peft_config or {}).get("base_model_name_or_path") or "")
    stated = [notes.get(key, "") for key in ("ss_base_model_version", "modelspec.architecture")]
    shapes = {
        stem: _shape(stem, roles, tensors) for stem, roles in stems.items() if _is_lora(stem, roles)
    }
    if not shapes:
        raise ValueError("holds no weights" if not stems else "holds no LoRA weights")
    reading = recognise(shapes, [" ".join(stated), PurePath(base).name], family)
    _check_unused(stems, shapes, reading, tensors, name)

    @lru_cache(1)
    def pair(stem: str) -> tuple[Floats, Floats]:
        if "down" not in stems[stem]:  # the whole change, at full rank
            return tensors[stems[stem]["diff"]], np.eye(shapes[stem][0], dtype=np.float32)
        down, up = tensors[stems[stem]["down"]], tensors[stems[stem]["up"]]
        # FLUX.1's own last norm has its shift first, and diffusers' has its scale first.
        is_swapped = is_final_norm(stem)
        is_swapped &= reading.layers[stem] == ["norm_out.linear"] and reading.family != "flux2"
        return down, np.roll(up, len(up) // 2, axis=0) if is_swapped else up

    def part(stem: str, rows: slice, ranks: Any) -> tuple[Floats, Floats]:
        down, up = pair(stem)
        return down[ranks], np.ascontiguousarray(up[rows][:, ranks])

    layers = {}
    alphas: dict[str, float] = {}
    biases: Arrays = {}
    keys: dict[str, Keys] = {}
    for stem, shape in sorted(shapes.items()):
        roles, held = stems[stem], reading.layers[stem]
        rank = tensors.shapes[roles.get("down") or roles["diff"]][0]
        alpha = _alpha(stem, roles, rank, tensors, peft_config, reading)
        bias = _bias(stem, roles, tensors, shape[0], alpha / rank, reading)
        for layer, rows, ranks in _parts(stem, held, shape, partial(pair, stem)):
            if layer in alphas:
                raise ValueError(f"has {layer} twice")
            layers[layer] = partial(part, stem, rows, ranks)
            alphas[layer] = alpha * len(np.arange(rank)[ranks]) / rank
            biases |= {} if bias is None else {layer: bias[rows]}
        if reading.family is None and len(held) == 1 and "down" in roles:
            keys[held[0]] = Keys(roles["down"], roles["up"], roles.get("alpha"))
    _warn_of_header_alpha(stems, tensors, alphas, name)
    return Adapter(
        cast(Arrays, _LazyWeights(layers)),
        alphas,
        base,
        reading.family,
        notes.get("modelspec.trigger_phrase", ""),
        biases=biases,
        keys=keys,
        peft_options=peft_format.options_of(peft_config or {}),
    )


def _stems(keys: list[str]) -> dict[str, Roles]:
    for kind, marks in _OTHER_KINDS.items():
        for key in keys:
            if any(mark in key for mark in marks):
                raise ValueError(f"is a {kind} adapter ({key}); only plain LoRA is read")
    stems: dict[str, Roles] = defaultdict(dict)
    for key in keys:
        found = _KEY.fullmatch(key)
        if not found or (found["down"] and found["bias"]):
            raise ValueError(f"{key} is not a LoRA weight")
        role = found["other"] or ("down" if found["down"] else "bias" if found["bias"] else "up")
        if stems[found["stem"] + (found["stream"] or "")].setdefault(role, key) != key:
            raise ValueError(f"has {key} twice")
    return dict(stems)


def _is_lora(stem: str, roles: Roles) -> bool:
    if stem.endswith("position_embedding"):  # of CLIP, which is a table and no layer
        return False
    is_wans_head = stem == _WANS_HEAD and "diff" in roles
    return is_wans_head or bool(roles.keys() - {"diff", "diff_b", "diff_m"})


def _shape(stem: str, roles: Roles, tensors: Tensors) -> tuple[int, int]:
    if stem == _WANS_HEAD and "down" not in roles and "diff" in roles:
        rows, columns = tensors.shapes[roles["diff"]]
        if not 0 < rows <= columns:  # it is read as a LoRA with a square of `rows` for its B
            raise ValueError(f"{stem} has a change of {rows} by {columns}, which is not Wan's head")
        return rows, columns
    if not roles.keys() >= {"down", "up"}:
        raise ValueError(f"{stem} lacks one of its two weights")
    down, up = tensors.shapes[roles["down"]], tensors.shapes[roles["up"]]
    if min(len(down), len(up)) < 2 or 0 in down + up or up[1] != down[0] or set(up[2:]) - {1}:
        raise ValueError(f"{stem} has weights of {down} and {up}, which do not fit")
    return up[0], down[1]


def _check_unused(
    stems: Mapping[str, Roles],
    loras: Mapping[str, Any],
    reading: Reading,
    tensors: Tensors,
    name: str,
) -> None:
    """Warns of changes to norms and FLUX.1's biases, which diffusers drops too. Refuses others."""
    is_wan = reading.family == "wan"
    unused = [
        key
        for stem, roles in stems.items()
        for role, key in roles.items()
        if stem not in loras
        or (role == "diff" and "down" in roles)
        or (role == "diff_b" and not is_wan)
    ]
    changing = [key for key in unused if tensors[key].any()]
    is_flux = reading.is_original and "flux" in names.namings_with(chain(*reading.layers.values()))
    if changing and not (is_wan or is_flux):
        raise ValueError(f"{changing[0]} is not a LoRA weight")
    if changing:
        warn(
            f"{name}: has {counted(len(changing), 'tensor')} besides its LoRA, such as "
            f"{changing[0]}. diffusers ignores them, and they are left out; ComfyUI applies them"
        )


def _alpha(
    stem: str,
    roles: Roles,
    rank: int,
    tensors: Tensors,
    peft_config: Config | None,
    reading: Reading,
) -> float:
    """Returns the layer's own alpha, or else a config's, or else its rank."""
    if "alpha" in roles:
        return float(tensors[roles["alpha"]].item())
    if peft_config is not None and stem.startswith(PEFT):
        return peft_format.alpha_of(peft_config, stem.removeprefix(PEFT), rank)
    config, layer = _header_config(stem, tensors.notes)
    if config:
        return peft_format.alpha_of(config, layer, rank)
    # fal's FLUX adapters have peft's keys and no config, and diffusers gives them a scale of 1.
    is_fals = reading.family == "flux2" or (
        reading.is_original and reading.family in ("flux", None)
    )
    if stem.startswith(PEFT) and not is_fals:
        raise ValueError(f"has no {peft_format.CONFIG} beside it, so its scale is unknown")
    return rank


def _header_config(stem: str, notes: Mapping[str, str]) -> tuple[Config, str]:
    """Returns the LoRA config of a stem's part of the pipeline, and its name in that part."""
    # The second key is finetrainers'.
    stored = _parsed(notes.get(DIFFUSERS_CONFIG) or notes.get("lora_config") or "{}")
    if "r" in stored or "lora_alpha" in stored:  # of one model
        return stored, stem.removeprefix(PEFT)
    part, _, layer = stem.partition(".")
    of_part = {k.removeprefix(f"{part}."): v for k, v in stored.items() if k.startswith(f"{part}.")}
    return of_part, layer


@lru_cache(1)
def _parsed(text: str) -> Config:
    if len(text) > _MAX_CONFIG:
        raise ValueError(f"its LoRA config is longer than the limit of {_MAX_CONFIG >> 20} MiB")
    return dict(json.loads(text))


def _warn_of_header_alpha(
    stems: Mapping[str, Roles], tensors: Tensors, alphas: Mapping[str, float], name: str
) -> None:
    """Warns of an alpha that is only in the header. A converter may have folded it in already."""
    if any("alpha" in roles for roles in stems.values()):
        return
    for key in ("ss_network_alpha", "lora_alpha", "alpha"):
        noted = str(tensors.notes.get(key, ""))
        if re.fullmatch(r"\d+(\.\d*)?", noted) and float(noted) not in alphas.values():
            warn(
                f"{name}: its header has {key} = {noted}, and its layers have no alpha. They are "
                f"read at a scale of 1, as diffusers and ComfyUI read them; tb.scale changes that"
            )
            return


def _bias(
    stem: str, roles: Roles, tensors: Tensors, rows: int, scale: float, reading: Reading
) -> Floats | None:
    """Returns what the layer adds to its bias."""
    if "bias" in roles:
        bias = tensors[roles["bias"]] * np.float32(scale)
    elif "diff_b" in roles and reading.family == "wan":
        bias = tensors[roles["diff_b"]]
    else:
        return None
    if bias.shape != (rows,):
        raise ValueError(f"{stem} has {rows} outputs, and a bias of {bias.shape}")
    return bias


def _parts(
    stem: str, held: list[str], shape: tuple[int, int], pair: Callable[[], tuple[Floats, Floats]]
) -> Iterator[tuple[str, slice, Any]]:
    """Yields each layer that a stem stands for, with its rows of B and its ranks. A part of a fused
    layer goes without the ranks that only the others use, and one that was left out is skipped."""
    if len(held) == 1:
        yield held[0], slice(None), slice(None)
        return
    counts, up = names.row_counts(held, shape[1]), pair()[1]
    if sum(counts) != len(up):
        raise ValueError(f"{stem} has {len(up)} outputs, and should have {sum(counts)}")
    for layer, count, end in zip(held, counts, np.cumsum(counts), strict=True):
        rows = slice(end - count, end)
        used = up[rows].any(axis=0)
        if used.any() or not up.any():
            yield layer, rows, used if used.any() else slice(None)
