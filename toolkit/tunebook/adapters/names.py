"""Layer names: each family's, in diffusers and in its original code, and what a name tells of its
block and its part of the pipeline."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, cast

from tunebook.adapters.lazy import LazyWeights
from tunebook.errors import TunebookError
from tunebook.training.kinds import weights_of
from tunebook.training.task import Arrays

if TYPE_CHECKING:  # an adapter finds its frozen weights by these names
    from tunebook.adapters.adapter import Adapter

Table = dict[str, tuple[str, ...]]  # an original name: diffusers' layers
TEXT_ENCODER = "text_encoder"  # the start of the name of a layer that is not the denoiser's
SECOND_EXPERT = "transformer_2"  # and of one in Wan 2.2's low-noise denoiser
FINAL_NORM = "final_layer.adaLN_modulation.1"
# The layers that mflux and diffusers name differently.
MFLUX_LAYERS = {
    "attn.to_out": "attn.to_out.0",
    "ff.linear1": "ff.net.0.proj",
    "ff.linear2": "ff.net.2",
    "ff_context.linear1": "ff_context.net.0.proj",
    "ff_context.linear2": "ff_context.net.2",
}
_NUMBER = re.compile(r"((?:blocks?|attentions|resnets|samplers|layers?|refiner)[._])(\d+)")


def _within(theirs: str, ours: str, layers: dict[str, str]) -> Table:
    return {
        theirs + name: tuple(ours + each for each in diffusers_names.split())
        for name, diffusers_names in layers.items()
    }


def _same(*layers: str) -> Table:
    return {layer: (layer,) for layer in layers}


def _pairs(theirs: str, first: str, second: str, ours: str) -> Table:
    """Returns the table for an embedder's two layers."""
    return _within(f"{theirs}.", f"{ours}.", {first: "linear_1", second: "linear_2"})


_ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
_BLOCK = [f"attn{n}.{layer}" for n in (1, 2) for layer in _ATTENTION]
_BLOCK += ["ff.net.0.proj", "ff.net.2"]
_LEVEL = [
    *(f"attentions.#.{layer}" for layer in ("proj_in", "proj_out", *_ATTENTION)),
    *(f"attentions.#.transformer_blocks.#.{layer}" for layer in _BLOCK),
    *(f"resnets.#.{layer}" for layer in ("conv1", "conv2", "conv_shortcut", "time_emb_proj")),
    *("downsamplers.#.conv", "upsamplers.#.conv"),
]
_LEVELS = ("down_blocks.#", "mid_block", "up_blocks.#")
_UNET: Table = {
    **_same(*(f"{level}.{layer}" for level in _LEVELS for layer in _LEVEL)),
    **_pairs("time_embed", "0", "2", "time_embedding"),
    **_pairs("label_emb.0", "0", "2", "add_embedding"),
    "input_blocks.#.0": ("conv_in",),
    "out.2": ("conv_out",),
}
_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}

_DOUBLE = "double_blocks.#.", "transformer_blocks.#."
_SINGLE = "single_blocks.#.", "single_transformer_blocks.#."
_QKV = "attn.to_q attn.to_k attn.to_v"
_ADDED_QKV = "attn.add_q_proj attn.add_k_proj attn.add_v_proj"
_BOTH_FLUXES: Table = {
    **_within(*_DOUBLE, {"img_attn.qkv": _QKV, "img_attn.proj": "attn.to_out.0"}),
    **_within(*_DOUBLE, {"txt_attn.qkv": _ADDED_QKV, "txt_attn.proj": "attn.to_add_out"}),
    **_within("", "", {"img_in": "x_embedder", "txt_in": "context_embedder"}),
    **_within("", "", {"final_layer.linear": "proj_out", FINAL_NORM: "norm_out.linear"}),
}
_IN_OUT = "in_layer", "out_layer"
_FLUX: Table = {
    **_BOTH_FLUXES,
    **_within(*_DOUBLE, {"img_mlp.0": "ff.net.0.proj", "img_mlp.2": "ff.net.2"}),
    **_within(*_DOUBLE, {"txt_mlp.0": "ff_context.net.0.proj", "txt_mlp.2": "ff_context.net.2"}),
    **_within(*_DOUBLE, {"img_mod.lin": "norm1.linear", "txt_mod.lin": "norm1_context.linear"}),
    **_within(*_SINGLE, {"linear1": f"{_QKV} proj_mlp", "linear2": "proj_out"}),
    **_within(*_SINGLE, {"modulation.lin": "norm.linear"}),
    **_pairs("time_in", *_IN_OUT, "time_text_embed.timestep_embedder"),
    **_pairs("vector_in", *_IN_OUT, "time_text_embed.text_embedder"),
    **_pairs("guidance_in", *_IN_OUT, "time_text_embed.guidance_embedder"),
}
_STREAMS = (
    "double_stream_modulation_img",
    "double_stream_modulation_txt",
    "single_stream_modulation",
)
_FLUX2: Table = {
    **_BOTH_FLUXES,
    **_within(*_DOUBLE, {"img_mlp.0": "ff.linear_in", "img_mlp.2": "ff.linear_out"}),
    **_within(
        *_DOUBLE, {"txt_mlp.0": "ff_context.linear_in", "txt_mlp.2": "ff_context.linear_out"}
    ),
    **_within(*_SINGLE, {"linear1": "attn.to_qkv_mlp_proj", "linear2": "attn.to_out"}),
    **_pairs("time_in", *_IN_OUT, "time_guidance_embed.timestep_embedder"),
    **_pairs("guidance_in", *_IN_OUT, "time_guidance_embed.guidance_embedder"),
    **{f"{stream}.lin": (f"{stream}.linear",) for stream in _STREAMS},
}
_QKVO = dict(zip("qkvo", _ATTENTION, strict=True))
_WAN: Table = {
    **_within("blocks.#.self_attn.", "blocks.#.attn1.", _QKVO),
    **_within("blocks.#.cross_attn.", "blocks.#.attn2.", _QKVO),
    **_within(
        "blocks.#.cross_attn.", "blocks.#.attn2.", {"k_img": "add_k_proj", "v_img": "add_v_proj"}
    ),
    **_within("blocks.#.ffn.", "blocks.#.ffn.net.", {"0": "0.proj", "2": "2"}),
    **_pairs("text_embedding", "0", "2", "condition_embedder.text_embedder"),
    **_pairs("time_embedding", "0", "2", "condition_embedder.time_embedder"),
    **_within(
        "img_emb.proj.", "condition_embedder.image_embedder.ff.net.", {"1": "0.proj", "3": "2"}
    ),
    "time_projection.1": ("condition_embedder.time_proj",),
    "head.head": ("proj_out",),
}
_LTX: Table = _same(
    *(f"transformer_blocks.#.{layer}" for layer in _BLOCK),
    *(f"caption_projection.linear_{n}" for n in (1, 2)),
    *(f"time_embed.emb.timestep_embedder.linear_{n}" for n in (1, 2)),
    *("time_embed.linear", "proj_in", "proj_out"),
)
_QWEN_BLOCK = [f"attn.{layer}" for layer in (*_ATTENTION, "to_add_out")]
_QWEN_BLOCK += _ADDED_QKV.split()
_QWEN_BLOCK += [
    f"{s}_{end}" for s in ("img", "txt") for end in ("mod.1", "mlp.net.0.proj", "mlp.net.2")
]
_QWEN_IMAGE: Table = _same(
    *(f"transformer_blocks.#.{layer}" for layer in _QWEN_BLOCK),
    *(f"time_text_embed.timestep_embedder.linear_{n}" for n in (1, 2)),
    *("img_in", "txt_in", "norm_out.linear", "proj_out"),
)
_Z_STACKS = ("layers.#.", "noise_refiner.#.", "context_refiner.#.")
_Z_BLOCK = [f"attention.{layer}" for layer in _ATTENTION]
_Z_BLOCK += ["feed_forward.w1", "feed_forward.w2", "feed_forward.w3", "adaLN_modulation.0"]
_Z_IMAGE: Table = _same(
    *(stack + layer for stack in _Z_STACKS for layer in _Z_BLOCK),
    *("t_embedder.mlp.0", "t_embedder.mlp.2", "cap_embedder.1", "all_x_embedder.2-1"),
    *("all_final_layer.#-1.linear", "all_final_layer.#-1.adaLN_modulation.1"),
)
# CLIP has lost its `text_model` level in transformers, and its layers are the same ones.
_CLIP = "encoder.layers.#.", "text_model.encoder.layers.#."
_T5 = [f"SelfAttention.{end}" for end in "qkvo"]
_T5 += ["DenseReluDense.wi_0", "DenseReluDense.wi_1", "DenseReluDense.wo"]
_TEXT: Table = {
    **_within(
        *_CLIP, {f"self_attn.{n}_proj": f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")}
    ),
    **_within(*_CLIP, {"mlp.fc1": "mlp.fc1", "mlp.fc2": "mlp.fc2"}),
    **_same("text_projection", *(f"encoder.block.#.layer.#.{layer}" for layer in _T5)),
}


class Known(NamedTuple):
    """What adapter files need to know of a family."""

    naming: str  # shared by families whose layers have the same names, such as SD, SDXL and DDPM
    table: Table
    stated: str  # the pattern of its name in a header or in a model's name
    architecture: str  # as the model-spec standard calls it
    version: str  # and as kohya does


FAMILIES = {
    "sdxl": Known(
        "unet", _UNET, "sdxl|stable-diffusion-xl", "stable-diffusion-xl-v1-base", "sdxl_base_v1-0"
    ),
    "sd": Known("unet", _UNET, "sd_v?[12]|stable-diffusion-v?[12]", "stable-diffusion-v1", "sd_v1"),
    "flux": Known("flux", _FLUX, "flux(?!.?2)", "flux-1-dev", "flux1"),
    "flux2": Known("flux2", _FLUX2, "flux.?2", "flux-2-klein", "flux2"),
    "ltx": Known("ltx", _LTX, "ltx", "ltx-video", "ltx_video"),
    "wan": Known("wan", _WAN, "wan", "wan2.1", "wan2_1_t2v"),
    "qwen-image": Known("qwen-image", _QWEN_IMAGE, "qwen.?image", "Qwen-Image", "qwen_image"),
    "z-image": Known("z-image", _Z_IMAGE, "z.?image", "Z-Image", "z_image"),
}
_TABLES = {known.naming: known.table for known in FAMILIES.values()}
# Names that are read and never written: XLabs', mflux's, and those of early diffusers.
_XLABS = {"qkv1": _QKV, "qkv2": _ADDED_QKV, "proj1": "attn.to_out.0", "proj2": "attn.to_add_out"}
_ALIASES: dict[str, Table] = {
    "flux": {
        **_within(f"{_DOUBLE[0]}processor.", _DOUBLE[1], _XLABS),
        **_within(f"{_SINGLE[0]}processor.", _SINGLE[1], {"qkv": _QKV, "proj": "proj_out"}),
        **_within(_DOUBLE[1], _DOUBLE[1], MFLUX_LAYERS),
    },
    "flux2": {
        **_within(_DOUBLE[1], _DOUBLE[1], {"attn.to_out": "attn.to_out.0"}),
        **_pairs(
            "time_guidance_embed", "linear_1", "linear_2", "time_guidance_embed.timestep_embedder"
        ),
        **_pairs(
            "time_guidance_embed",
            "guidance_linear_1",
            "guidance_linear_2",
            "time_guidance_embed.guidance_embedder",
        ),
    },
    "z-image": {
        f"{stack}attention.{name}": tuple(f"{stack}attention.{each}" for each in diffusers_names)
        for stack in _Z_STACKS
        for name, diffusers_names in (("qkv", _ATTENTION[:3]), ("out", _ATTENTION[3:]))
    },
    "unet": {
        re.sub(r"\.(to_\w+)(\.0)?$", r".processor.\1", layer): (layer,)
        for layer in _UNET
        if layer.endswith(_ATTENTION)
    },
    TEXT_ENCODER: _within(
        _CLIP[1],
        _CLIP[1],
        {f"self_attn.to_{n}": f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")},
    ),
}
NAMINGS = tuple(_TABLES)


def layers_of(name: str, naming: str, is_flat: bool = False) -> list[str] | None:
    """Returns the diffusers layers that a name stands for under this naming, or in a text
    encoder. A flat name has underscores for its dots."""
    found = _spellings(naming, is_flat).get(_NUMBER.sub(r"\1#", name))
    return found and [_numbered(layer, name) for layer in found]  # type: ignore[return-value]


def original(layer: str, naming: str) -> tuple[str, list[str]] | None:
    """Returns the original name of the layer that holds this one, and all that it holds."""
    pattern = _NUMBER.sub(r"\1#", layer)
    for theirs, held in _TABLES[naming].items():
        if pattern in held:
            return _numbered(theirs, layer), [_numbered(each, layer) for each in held]
    return None


def namings_with(layers: Iterable[str]) -> list[str]:
    """Returns the kinds of model that have all these diffusers layers, text encoders aside."""
    denoiser_layers = [
        x.removeprefix(f"{SECOND_EXPERT}.") for x in layers if not x.startswith(TEXT_ENCODER)
    ]
    return [
        naming
        for naming in NAMINGS
        if all(layers_of(each, naming) == [each] for each in denoiser_layers)
    ]


def row_counts(layers: list[str], width: int) -> list[int]:
    """Returns how many of a fused layer's outputs belong to each of its parts."""
    return [width * (4 if layer.endswith("proj_mlp") else 1) for layer in layers]


def from_original_unet(flat: Collection[str]) -> dict[str, str]:
    """Returns diffusers' flat names for those that count blocks straight through, as the original
    UNet does. A level is two blocks and a sampler, unless the first sampler shows otherwise."""
    pattern = re.compile(r"(?:(input|output)_blocks_(\d+)|middle_block)_(\d)_(.+)")
    matches = [found for name in flat if (found := pattern.fullmatch(name))]
    samplers = (int(m[2]) + (m[4] == "conv") for m in matches if m[2] and m[4] in ("op", "conv"))
    length = max(min([3, *samplers]), 2)
    renamed = {}
    for found in matches:
        side, number, inner, rest = found.groups()
        if side is None:
            level, place = "mid_block", int(inner) // 2
        else:
            index, place = divmod(int(number) - (side == "input"), length)
            level = f"{'down' if side == 'input' else 'up'}_blocks_{index}"
        if rest in ("op", "conv"):
            renamed[found[0]] = f"{level}_{'down' if rest == 'op' else 'up'}samplers_0_conv"
        elif rest in _RESNET:
            renamed[found[0]] = f"{level}_resnets_{place}_{_RESNET[rest]}"
        else:
            renamed[found[0]] = f"{level}_attentions_{place}_{rest}"
    return renamed


@cache
def _spellings(naming: str, is_flat: bool) -> Table:
    table = _TABLES.get(naming, _TEXT)
    unchanged = _same(*(each for diffusers_names in table.values() for each in diffusers_names))
    every = table | _ALIASES.get(naming, {}) | unchanged
    return {
        name.replace(".", "_") if is_flat else name: diffusers_names
        for name, diffusers_names in every.items()
    }


def _numbered(pattern: str, like: str) -> str:
    return pattern.replace("#", "{}").format(*(number for _, number in _NUMBER.findall(like)))


EXPERTS = ("high_noise", "low_noise")  # as Wan 2.2's files are called
_UNET_PREFIX = re.compile(
    r"(?:(?:down|up)_blocks|mid_block|conv_(?:in|out)|(?:time|add)_embedding\.linear_[12])\b"
)
# A block ends at the last number that counts blocks, and not a block's own layers.
_BLOCK_IN_NAME = re.compile(r"(.*(?<!\.to_out)(?<!\.net)\.\d+)\.(.+)")
_STAGE = re.compile(rf"{TEXT_ENCODER}\w*|(?:{SECOND_EXPERT}\.)?[^.]+(?:\.\d+)?")
# Alphabetical order would put a UNet's last layer first.
_DEPTH = (
    *("text", "time", "add", "x_", "context", "noise", "conv_in", "down", "mid", "up", "blocks"),
    *("trans", "single"),
)


def is_for_a_known_model(adapter: Adapter) -> bool:
    return bool(adapter.family or namings_with(adapter.alphas))


def is_outside(family: str | None) -> bool:
    """Returns whether a family comes from outside Tunebook. Its layers have diffusers' names, and
    nothing else is known of them, however like a known family's they are."""
    return family not in (None, "ddpm", *FAMILIES)


def has_unet(adapter: Adapter) -> bool:
    if is_outside(adapter.family):  # some transformers have a `time_embedding` or a `conv_in` too
        return any(k.startswith(("down_blocks", "mid_block", "up_blocks")) for k in adapter.alphas)
    return adapter.family in ("ddpm", "sd", "sdxl") or any(map(_UNET_PREFIX.match, adapter.alphas))


def unet_kernels(inputs: Mapping[str, int], family: str | None) -> dict[str, tuple[int, ...]]:
    """Returns the kernel size of each UNet convolution among these layers, given with their
    numbers of inputs. `proj_in` and `proj_out` are convolutions in SD 1 alone."""
    is_later = family == "sdxl" or any(
        re.search(rf"^{TEXT_ENCODER}_2|transformer_blocks\.[1-9]", layer)
        or (layer.endswith(("attn2.to_k", "attn2.to_v")) and count in (1024, 2048))
        for layer, count in inputs.items()
    )
    sizes = dict.fromkeys(("conv", "conv1", "conv2", "conv_in", "conv_out"), (3, 3))
    sizes |= dict.fromkeys(
        ["conv_shortcut", *(() if is_later else ("proj_in", "proj_out"))], (1, 1)
    )
    ends = {layer: layer.rpartition(".")[2] for layer in inputs if _UNET_PREFIX.match(layer)}
    return {layer: sizes[end] for layer, end in ends.items() if end in sizes}


def parts(adapter: Adapter) -> dict[str, Adapter]:
    """Returns an adapter for each part of the pipeline, with layers named within that part."""
    is_unet = has_unet(adapter)
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in adapter.alphas:
        if layer.startswith(TEXT_ENCODER):
            part, _, inner_name = layer.partition(".")
        else:
            part, inner_name = "unet" if is_unet else "transformer", layer
        names[part][inner_name] = layer
    return {part: _renamed(adapter, ours) for part, ours in names.items()}


def experts(adapter: Adapter) -> dict[str, Adapter]:
    """Returns an adapter for each of Wan 2.2's experts, or nothing if there is no second one."""
    start = f"{SECOND_EXPERT}."
    names: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in sorted(adapter.alphas, key=lambda name: name.startswith(start)):
        names[EXPERTS[layer.startswith(start)]][layer.removeprefix(start)] = layer
    is_split = adapter.family == "wan" and EXPERTS[1] in names
    return {
        name: replace(_renamed(adapter, ours), base_prefix=start if name == EXPERTS[1] else "")
        for name, ours in names.items()
        if is_split
    }


def join_parts(high: Adapter, low: Adapter) -> Adapter:
    """Returns the two experts' adapters as one."""
    if high.kind != low.kind:
        raise TunebookError(
            f"{high.name} is {high.title} and {low.name} is {low.title}; name one of the two files"
        )
    low = _renamed(low, {f"{SECOND_EXPERT}.{layer}": layer for layer in low.alphas})
    if isinstance(high.weights, LazyWeights) and isinstance(low.weights, LazyWeights):
        weights = cast(Arrays, LazyWeights({**high.weights.layers, **low.weights.layers}))
    else:
        weights = {**high.weights, **low.weights}
    return replace(
        high,
        weights=weights,
        alphas=high.alphas | low.alphas,
        biases=high.biases | low.biases,
        sources=high.sources + low.sources,
        family="wan",
        keys={},
    )


def _renamed(adapter: Adapter, layers: dict[str, str]) -> Adapter:
    """Returns some of an adapter's layers. `layers` has their present names, by their new ones."""
    if isinstance(adapter.weights, LazyWeights):
        lazy = {new: adapter.weights.layers[old] for new, old in layers.items()}
        weights = cast(Arrays, LazyWeights(lazy))
    else:
        weights = {
            new + suffix: weight
            for new, old in layers.items()
            for suffix, weight in weights_of(adapter.weights, old).items()
        }
    return replace(
        adapter,
        weights=weights,
        alphas={new: adapter.alphas[old] for new, old in layers.items()},
        biases={new: adapter.biases[old] for new, old in layers.items() if old in adapter.biases},
    )


def refuse_other_models(adapters: Sequence[Adapter]) -> None:
    """Raises if the adapters are for different models. Those share no layer, so no check of shapes
    would tell."""

    def denoiser(adapter: Adapter) -> str | None:
        if is_outside(adapter.family):
            return None
        if any(map(_UNET_PREFIX.match, adapter.alphas)):
            return "a UNet"
        namings = namings_with(adapter.alphas)
        return "a transformer" if namings and "unet" not in namings else None

    for told in ([each.family for each in adapters], list(map(denoiser, adapters))):
        by_model = {model: each for model, each in zip(told, adapters, strict=True) if model}
        if len(by_model) > 1:
            raise TunebookError(
                ", and ".join(
                    f"{each.name or 'one'} is for {model}" for model, each in by_model.items()
                )
                + "; adapters for different models cannot be compared or merged"
            )


def split_parts(layer: str) -> tuple[str, str]:
    """Returns a layer's block, and its name within that block."""
    found = _BLOCK_IN_NAME.fullmatch(layer)
    return (found[1], found[2]) if found else (layer, "itself")


def stage(layer: str) -> str:
    """Returns a layer's outermost block, such as `down_blocks.1` or `mid_block`."""
    found = _STAGE.match(layer)
    return found[0] if found else layer


def in_model_order(names: Iterable[str]) -> list[str]:
    """Returns each name once, roughly in the model's order, with block 10 after block 9."""

    def key(name: str) -> tuple[int, str]:
        depth = next((at for at, start in enumerate(_DEPTH) if name.startswith(start)), len(_DEPTH))
        return depth, re.sub(r"[0-9]+", lambda number: number[0].zfill(8), name)

    return sorted(set(names), key=key)
