"""Reading a LoRA that another tool wrote: its keys, its scales and its fused layers."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from itertools import chain
from pathlib import PurePath
from typing import Any, cast

import numpy as np

from tunebook.adapters import names, peft_format
from tunebook.adapters.adapter import PEFT, Adapter, Keys
from tunebook.adapters.recognise import Reading, is_final_norm, recognise
from tunebook.adapters.single_file import DIFFUSERS_CONFIG
from tunebook.adapters.tensors import Tensors
from tunebook.errors import TunebookError, counted, warn
from tunebook.training.lora import A, B
from tunebook.training.streams import Floats
from tunebook.training.task import Arrays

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
        stem: _shape(stem, own, tensors) for stem, own in stems.items() if _is_lora(stem, own)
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
    is_flux = reading.is_original and "flux" in names.kinds_with(chain(*reading.layers.values()))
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
    own = {k.removeprefix(f"{part}."): v for k, v in stored.items() if k.startswith(f"{part}.")}
    return own, layer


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
