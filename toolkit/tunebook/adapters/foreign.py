"""Reading an adapter that another tool wrote: which model it is for, its keys, its scales and its
fused layers."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate, chain
from pathlib import PurePath
from typing import Any, cast

import numpy as np

from tunebook.adapters import dora, lycoris, names, peft_format
from tunebook.adapters.adapter import PEFT, Adapter, Keys
from tunebook.adapters.base_model import Base, find_base
from tunebook.adapters.lazy import LazyLayer, LazyWeights, Outline, converted
from tunebook.adapters.names import TEXT_ENCODER
from tunebook.adapters.single_file import DIFFUSERS_CONFIG
from tunebook.adapters.tensors import Tensors
from tunebook.adapters.terms import Term, row_ranges
from tunebook.adapters.updates import infer_kernels
from tunebook.errors import TunebookError, counted, warn
from tunebook.training.kinds import LOKR, LORA, A, B, Layer
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

# What a tool puts before a name. After the first three, the name is flat.
_PREFIX = re.compile(
    r"(?P<flat>lora_unet_|lora_transformer_|lycoris_)|base_model\.model\.|transformer\.|unet\."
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
    if names.is_outside(family):
        return Reading({stem: [_outside_name(stem)] for stem in shapes}, family)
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


def _outside_name(stem: str) -> str:
    return stem if stem.startswith(TEXT_ENCODER) else _split(stem)[0]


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
    rf"(?P<stem>.+?)(?:\.(?P<other>alpha|diff|diff_b|diff_m|{lycoris.ROLES})(?:\.default)?"
    r"|\.(?P<magnitude>dora_scale|magnitude|lora_magnitude_vector(?:\.default)?(?:\.weight)?)"
    r"|[._]lora(?P<stream>[12]?)(?:_linear_layer\.|[._])(?:(?P<down>A|down)|B|up)"
    r"(?:\.default)?(?:\.weight|(?P<bias>\.bias))?)"
)
_WANS_HEAD = "diffusion_model.head.head"
_MAX_CONFIG = 1 << 20  # characters of a header's LoRA config, which is searched for each layer

Config = Mapping[str, Any]
# A stem's keys: its "down", "up", "alpha", "magnitude", "bias", "diff", "diff_b", and LyCORIS's.
Roles = dict[str, str]


def read(
    tensors: Tensors,
    name: str,
    peft_config: Config | None,
    family: str | None,
    base: Base | None = None,
    base_prefix: str = "",
) -> Adapter:
    """Returns a file's adapter, whose weights load on use. Every key is read or gets a warning, or
    the file is refused. `family` is that of the adapter's model, if that is known.

    A file that is all DoRA or all LoKr keeps its kind, and any other becomes exactly a LoRA.
    """
    try:
        return _read(tensors, name, peft_config, family, base, base_prefix)
    except (
        ValueError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
        re.error,
    ) as error:
        raise TunebookError(f"{name}: {error}") from error


def _read(
    tensors: Tensors,
    name: str,
    peft_config: Config | None,
    family: str | None,
    base: Base | None,
    base_prefix: str,
) -> Adapter:
    notes, stems = tensors.notes, _stems(list(tensors.shapes))
    model = str(notes.get("base_model") or (peft_config or {}).get("base_model_name_or_path") or "")
    stated = [notes.get(key, "") for key in ("ss_base_model_version", "modelspec.architecture")]
    shapes = {
        stem: _shape(stem, roles, tensors) for stem, roles in stems.items() if _is_lora(stem, roles)
    }
    if not shapes:
        raise ValueError("holds no weights" if not stems else "holds no LoRA weights")
    family = notes.get(peft_format.FAMILY) or family
    reading = recognise(shapes, [" ".join(stated), PurePath(model).name], family)
    _check_unused(stems, shapes, reading, tensors, name)
    source = _Source(tensors, stems, shapes, reading, peft_config)
    is_lokr = all(map(source.stays_lokr, shapes))
    kernels = {}
    if not is_lokr and any(map(lycoris.method, stems.values())):
        inputs = {layer: shapes[stem][1] for stem in shapes for layer in reading.layers[stem]}
        kernels = infer_kernels(inputs, reading.family, base or find_base(model))

    layers = {}
    alphas: dict[str, float] = {}
    biases: Arrays = {}
    keys: dict[str, Keys] = {}
    for stem in sorted(shapes):
        roles, held = stems[stem], reading.layers[stem]
        if not lycoris.method(roles):
            found = source.lora_layers(stem)
        else:
            found = source.lokr_layers(stem) if is_lokr else source.converted_layers(stem, kernels)
        for layer, lazy, alpha, bias in found:
            if layer in alphas:
                raise ValueError(f"has {layer} twice")
            layers[layer], alphas[layer] = lazy, alpha
            biases |= {} if bias is None else {layer: bias}
        if reading.family is None and len(held) == 1 and "down" in roles:
            keys[held[0]] = Keys(roles["down"], roles["up"], roles.get("alpha"))
        elif reading.family is None and len(held) == 1 and lycoris.method(roles):
            down, up = (".lora_down.weight", ".lora_up.weight") if "." not in stem else (A, B)
            keys[held[0]] = Keys(stem + down, stem + up, None if "." in stem else f"{stem}.alpha")
    _warn_of_header_alpha(stems, tensors, alphas, name)
    adapter = Adapter(
        cast(Arrays, LazyWeights(layers)),
        alphas,
        model,
        reading.family,
        notes.get("modelspec.trigger_phrase", ""),
        name,
        biases=biases,
        keys=keys,
        peft_options=peft_format.options_of(peft_config or {}),
        kind=LOKR if is_lokr else LORA,
        base=base,
        base_prefix=base_prefix,
        clip_skip=_clip_skip(notes, reading.family),
    )
    by_output, by_input = source.magnitudes()
    return dora.with_magnitudes(adapter, by_output, by_input) if by_output or by_input else adapter


_Found = Iterator[tuple[str, LazyLayer, float, Floats | None]]  # a layer, its alpha and its bias


class _Source:
    """A file whose stems are recognised. It gives the layers that each stem stands for."""

    def __init__(
        self,
        tensors: Tensors,
        stems: Mapping[str, Roles],
        shapes: Shapes,
        reading: Reading,
        peft_config: Config | None,
    ) -> None:
        self.tensors, self.stems, self.shapes = tensors, stems, shapes
        self.reading, self.peft_config = reading, peft_config
        self.pair = lru_cache(1)(self._pair)

    def shift(self, stem: str) -> int:
        """Returns how far a stem's rows are rolled. FLUX's own last norm has its shift first, and
        diffusers' has its scale first. diffusers leaves those of a plain LoRA for FLUX.2 alone."""
        roles = self.stems[stem]
        is_plain = not lycoris.method(roles) and "magnitude" not in roles
        is_swapped = is_final_norm(stem) and self.reading.layers[stem] == ["norm_out.linear"]
        is_swapped &= not (is_plain and self.reading.family == "flux2")
        return self.shapes[stem][0] // 2 if is_swapped else 0

    def rows(self, stem: str) -> dict[str, slice]:
        """Returns the rows of each layer that a stem stands for."""
        held, (outputs, inputs) = self.reading.layers[stem], self.shapes[stem]
        counts = names.row_counts(held, inputs) if len(held) > 1 else [outputs]
        if sum(counts) != outputs:
            raise ValueError(f"{stem} has {outputs} outputs, and should have {sum(counts)}")
        places = zip(held, counts, accumulate(counts), strict=True)
        return {layer: slice(end - count, end) for layer, count, end in places}

    def _pair(self, stem: str) -> tuple[Floats, Floats]:
        roles = self.stems[stem]
        if "down" not in roles:  # the whole change, at full rank
            return self.tensors[roles["diff"]], np.eye(self.shapes[stem][0], dtype=np.float32)
        up = np.roll(self.tensors[roles["up"]], self.shift(stem), axis=0)
        return self.tensors[roles["down"]], up

    def lora_layers(self, stem: str) -> _Found:
        """A part of a fused layer goes without the ranks that only the others use, and one that was
        left out is skipped."""

        def load(rows: slice, ranks: Any) -> Layer:
            down, up = self.pair(stem)
            return {A: down[ranks], B: np.ascontiguousarray(up[rows][:, ranks])}

        roles, tensors, parts = self.stems[stem], self.tensors, self.rows(stem)
        rank = tensors.shapes[roles.get("down") or roles["diff"]][0]
        alpha = _alpha(stem, roles, rank, tensors, self.peft_config, self.reading)
        bias = _bias(stem, roles, tensors, self.shapes[stem][0], alpha / rank, self.reading)
        for layer, rows in parts.items():
            ranks: Any = slice(None)
            if len(parts) > 1:
                up = self.pair(stem)[1]
                if (used := up[rows].any(axis=0)).any():
                    ranks = used
                elif up.any() and "magnitude" not in roles:
                    continue
            share = alpha * len(np.arange(rank)[ranks]) / rank
            lazy = LazyLayer((A, B), partial(load, rows, ranks))
            yield layer, lazy, share, None if bias is None else bias[rows]

    def _unit(self, stem: str) -> int:
        """Returns the largest number of rows that no part of a stem begins or ends within."""
        return math.gcd(self.shift(stem), *(rows.stop for rows in self.rows(stem).values()))

    def _terms(self, stem: str, rows: slice, scale: float) -> list[Term]:
        term = lycoris.term(self.stems[stem], self.tensors).scaled(scale)
        start, count = rows.start + self.shift(stem), rows.stop - rows.start
        return row_ranges(term, start, count, self._unit(stem))

    def _scale(self, stem: str) -> float:
        """Returns the scale of a LoKr or LoHa layer. peft always divides alpha by its `r`."""
        roles, (config, layer) = self.stems[stem], _header_config(stem, self.tensors.notes)
        if self.peft_config is not None and stem.startswith(PEFT):
            config, layer = self.peft_config, stem.removeprefix(PEFT)
        if "alpha" not in roles and config:
            return peft_format.lycoris_scale(config, layer)
        if "alpha" not in roles and stem.startswith(PEFT):
            raise ValueError(f"has no {peft_format.CONFIG} beside it, so its scale is unknown")
        if (rank := lycoris.rank(roles, self.tensors)) is None:
            return lycoris.whole_scale(roles, self.tensors)
        return float(self.tensors[roles["alpha"]].item()) / rank if "alpha" in roles else 1.0

    def stays_lokr(self, stem: str) -> bool:
        """Returns whether each layer that a stem stands for is one Kronecker product."""
        roles = self.stems[stem]
        is_lokr = lycoris.method(roles) == "lokr" and "magnitude" not in roles
        return is_lokr and self._unit(stem) % lycoris.w2_rows(roles, self.tensors) == 0

    def lokr_layers(self, stem: str) -> _Found:
        def load(rows: slice) -> Layer:
            return lycoris.lokr_layer(self._terms(stem, rows, 1)[0], roles, self.tensors)

        roles = self.stems[stem]
        alpha = self._scale(stem) * lycoris.lokr_rank(roles, self.tensors)
        for layer, rows in self.rows(stem).items():
            yield layer, LazyLayer(lycoris.lokr_suffixes(roles), partial(load, rows)), alpha, None

    def converted_layers(self, stem: str, kernels: Mapping[str, tuple[int, ...]]) -> _Found:
        roles, scale = self.stems[stem], self._scale(stem)
        _, inputs, rank = lycoris.outline(stem, roles, self.tensors)
        kernel = lycoris.kernel(roles, self.tensors)
        for layer, rows in self.rows(stem).items():
            outputs = rows.stop - rows.start
            outline = Outline(outputs, inputs, min(rank, outputs))
            terms = partial(self._terms, stem, rows, scale)
            lazy = converted(terms, outline, kernels[layer] if kernel is None else kernel)
            yield layer, lazy, float(outline.rank), None

    def magnitudes(self) -> tuple[Arrays, dict[dora.Group, Floats]]:
        """Returns DoRA's magnitudes: those by output for each layer, and those by input for the
        layers of each stem."""
        keys = {k: roles["magnitude"] for k, roles in self.stems.items() if "magnitude" in roles}
        # diffusers' conversion to kohya's names leaves peft's shapes, which only peft has flat.
        from_peft = any(len(self.tensors.shapes[key]) == 1 for key in keys.values())
        ratios = dora.noted_ratios(self.tensors)
        by_output, by_input = Arrays(), {}
        for stem, key in keys.items():
            if stem not in self.shapes:
                raise ValueError(f"{key} is not a layer's magnitudes")
            values = self.tensors[key].ravel() / ratios.get(key, np.float32(1))
            if lycoris.is_by_input(key, *self.shapes[stem], self.tensors, from_peft):
                by_input[tuple(self.reading.layers[stem])] = values
            else:
                values = np.roll(values, self.shift(stem))
                by_output |= {layer: values[rows] for layer, rows in self.rows(stem).items()}
        return by_output, by_input


def _stems(keys: list[str]) -> dict[str, Roles]:
    stems: dict[str, Roles] = defaultdict(dict)
    for key in keys:
        found = _KEY.fullmatch(key)
        if not found or (found["down"] and found["bias"]):
            raise ValueError(f"{key} is not a LoRA weight")
        role = found["other"] or ("down" if found["down"] else "bias" if found["bias"] else "up")
        role = "magnitude" if found["magnitude"] else role
        if stems[found["stem"] + (found["stream"] or "")].setdefault(role, key) != key:
            raise ValueError(f"has {key} twice")
    return dict(stems)


def _is_lora(stem: str, roles: Roles) -> bool:
    if stem.endswith("position_embedding"):  # of CLIP, which is a table and no layer
        return False
    is_wans_head = stem == _WANS_HEAD and "diff" in roles
    return is_wans_head or bool(roles.keys() - {"diff", "diff_b", "diff_m"})


def _shape(stem: str, roles: Roles, tensors: Tensors) -> tuple[int, int]:
    if lycoris.method(roles):
        return lycoris.outline(stem, roles, tensors)[:2]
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


def _clip_skip(notes: Mapping[str, str], family: str | None) -> int | None:
    """kohya notes one for every model, and trains with it only on SD."""
    noted = notes.get("ss_clip_skip", "")
    is_used = family == "sd" or notes.items() >= peft_format.MARK.items()
    return int(noted) if is_used and re.fullmatch("[2-9]|1[0-2]", noted) else None


def _warn_of_header_alpha(
    stems: Mapping[str, Roles], tensors: Tensors, alphas: Mapping[str, float], name: str
) -> None:
    """Warns of an alpha that is only in the header. A converter may have folded it in already."""
    if any("alpha" in roles or lycoris.method(roles) for roles in stems.values()):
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
