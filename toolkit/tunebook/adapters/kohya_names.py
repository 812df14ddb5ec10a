"""Between diffusers' layer names and kohya's, whose dots are underscores.

For FLUX, kohya follows the original code, which has one layer where diffusers has up to four.
"""

import re

# kohya's name in a block: diffusers' layers, in the order of the fused layer's rows.
_DOUBLE: dict[str, tuple[str, ...]] = {
    "img_attn_qkv": ("attn.to_q", "attn.to_k", "attn.to_v"),
    "txt_attn_qkv": ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"),
    "img_attn_proj": ("attn.to_out.0",),
    "txt_attn_proj": ("attn.to_add_out",),
}
_Table = dict[str, dict[str, tuple[str, ...]]]
_FLUX: _Table = {
    "double_blocks": _DOUBLE
    | {
        "img_mlp_0": ("ff.net.0.proj",),
        "img_mlp_2": ("ff.net.2",),
        "txt_mlp_0": ("ff_context.net.0.proj",),
        "txt_mlp_2": ("ff_context.net.2",),
        "img_mod_lin": ("norm1.linear",),
        "txt_mod_lin": ("norm1_context.linear",),
    },
    "single_blocks": {
        "linear1": ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"),
        "linear2": ("proj_out",),
        "modulation_lin": ("norm.linear",),
    },
}
_FLUX2: _Table = {
    "double_blocks": _DOUBLE
    | {
        "img_mlp_0": ("ff.linear_in",),
        "img_mlp_2": ("ff.linear_out",),
        "txt_mlp_0": ("ff_context.linear_in",),
        "txt_mlp_2": ("ff_context.linear_out",),
    },
    "single_blocks": {"linear1": ("attn.to_qkv_mlp_proj",), "linear2": ("attn.to_out",)},
}
_BLOCKS = {"flux": _FLUX, "flux2": _FLUX2}
_STACKS = {"double_blocks": "transformer_blocks", "single_blocks": "single_transformer_blocks"}
OUTER = {"img_in": "x_embedder", "txt_in": "context_embedder", "final_layer_linear": "proj_out"}
FINAL_NORM = "final_layer_adaLN_modulation_1"  # shift then scale, where diffusers has scale first
ADDED = {"add_embedding.linear_1": "label_emb_0_0", "add_embedding.linear_2": "label_emb_0_2"}
_READ_ONLY = {
    "input_blocks_0_0": "conv_in",
    "out_2": "conv_out",
    "time_embed_0": "time_embedding.linear_1",
    "time_embed_2": "time_embedding.linear_2",
    FINAL_NORM: "norm_out.linear",
    **{
        f"{theirs}_in_{end}_layer": f"time_text_embed.{ours}_embedder.linear_{number}"
        for theirs, ours in (("time", "timestep"), ("vector", "text"), ("guidance", "guidance"))
        for end, number in (("in", 1), ("out", 2))
    },
}

# Within a block of Wan: diffusers' name, and the original code's.
_WAN = {
    f"attn{number}.{ours}": f"{kind}_attn.{theirs}"
    for number, kind in ((1, "self"), (2, "cross"))
    for ours, theirs in (("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("to_out.0", "o"))
} | {"ffn.net.0.proj": "ffn.0", "ffn.net.2": "ffn.2"}

# The words in a diffusers or transformers name that have underscores of their own.
_COMPOUND = re.compile(
    r"(?:single_)?transformer_blocks|(?:down|up)_blocks|mid_block|to_add_out|to_qkv_mlp_proj"
    r"|add_[qkv]_proj|to_(?:[qkv]|out)|(?:ff|norm1)_context|time_emb_proj|(?:time|add)_embedding"
    r"|time_text_embed|(?:x|context|timestep|guidance|text)_embedder|linear_(?:[12]|in|out)"
    r"|(?:proj|conv|norm)_(?:in|out|mlp|shortcut)|text_(?:model|projection)|self_attn"
    r"|(?:[qkv]|out)_proj|[^_]+"
)
_RESNET = {
    "in_layers_2": "conv1",
    "out_layers_3": "conv2",
    "emb_layers_1": "time_emb_proj",
    "skip_connection": "conv_shortcut",
}


def fused(layer: str, family: str) -> tuple[str, list[str]] | None:
    """kohya's name for the FLUX layer that holds this one, and all that it holds."""
    for stack, table in _BLOCKS[family].items():
        if found := re.fullmatch(rf"({_STACKS[stack]}\.(\d+))\.(.+)", layer):
            for name, held in table.items():
                if found[3] in held:
                    return f"{stack}_{found[2]}_{name}", [f"{found[1]}.{part}" for part in held]
    return None


def original_wan(layer: str) -> str | None:
    found = re.fullmatch(r"(blocks\.\d+)\.(.+)", layer)
    return f"{found[1]}.{_WAN[found[2]]}" if found and found[2] in _WAN else None


def from_original_wan(layer: str) -> str:
    """Its dots may have been guessed from underscores. Any other name comes back as it is."""
    found = re.fullmatch(r"(blocks\.\d+)\.(.+)", layer)
    ours = {theirs.replace("_", "."): ours for ours, theirs in _WAN.items()}
    own = found and ours.get(found[2].replace("_", "."))
    return f"{found[1]}.{own}" if found and own else layer


def row_counts(layers: list[str], width: int) -> list[int]:
    """Each part's share of a fused layer's outputs."""
    return [width * (4 if layer.endswith("proj_mlp") else 1) for layer in layers]


def layers_of(name: str, rows: int, columns: int) -> list[str]:
    """The diffusers layers that a kohya layer of this shape stands for."""
    if found := re.fullmatch(r"(double_blocks|single_blocks)_(\d+)_(.+)", name):
        # The two families share these names, but FLUX.2 has a gated MLP of another width.
        is_flux2 = rows in (6 * columns, 9 * columns) or columns == 3 * rows
        is_flux2 |= found[3] == "linear2" and columns == 4 * rows
        table = _BLOCKS["flux2" if is_flux2 and "mod" not in found[3] else "flux"][found[1]]
        held = table.get(found[3], (found[3],))
        return [f"{_STACKS[found[1]]}.{found[2]}.{part}" for part in held]
    known = OUTER | _READ_ONLY | {theirs: ours for ours, theirs in ADDED.items()}
    return [known.get(name) or dotted(_from_original_unet(name))]


def dotted(name: str) -> str:
    return ".".join(_COMPOUND.findall(name))


def _from_original_unet(name: str) -> str:
    """SDXL adapters count blocks as the original UNet does: two layers and a sampler to a level."""
    found = re.fullmatch(r"(?:(input|output)_blocks_(\d+)|middle_block)_(\d)_(.+)", name)
    if not found:
        return name
    side, number, inner, rest = found.groups()
    if side is None:
        level, place = "mid_block", int(inner) // 2
    else:
        index, place = divmod(int(number) - (side == "input"), 3)
        level = f"{'down' if side == 'input' else 'up'}_blocks_{index}"
    if rest in ("op", "conv"):
        return f"{level}_{'down' if rest == 'op' else 'up'}samplers_0_conv"
    if rest in _RESNET:
        return f"{level}_resnets_{place}_{_RESNET[rest]}"
    return f"{level}_attentions_{place}_{rest}"
