"""The adapter of a kohya config, sd-scripts' own or LyCORIS's, as Config values."""

import math
import re
from pathlib import Path
from typing import Any

from tunebook.importers import kohya_data, lokr, recipe
from tunebook.importers.translation import IDLE, OFF, TRANSLATED, UNSUPPORTED, Translation

_ARG = "network_args."
_LYCORIS = "lycoris.kohya"
_KINDS = "network_module", _ARG + "algo"
_SIZES = "network_dim", "network_alpha"
_PRESETS = "full", "unet-only", "full-lin", "attn-mlp"


def translate(draft: Translation, family: str, module: str) -> None:
    """Sets the adapter's kind, size and layers, once the optimizer is set."""
    if not module and draft.get("network_dim") is None:
        draft.notes.append(f"this config has no network; {recipe.FULL}")
        if draft.values["optimizer"] != "prodigy":
            draft.retract("learning_rate", UNSUPPORTED, recipe.FULL)
        return
    recipe.optional_place(draft, "start_from", "network_weights")
    draft.mark(IDLE, "there is no starting adapter", "dim_from_weights")
    _text_encoder(draft, family)
    if not draft.number(_ARG + "rank_dropout") and not draft.number("rank_dropout"):
        draft.sort_rest({"there is no rank_dropout": "rank_dropout_scale"}, IDLE)
    if not (adapter := _adapter(draft, module)):
        draft.mark(UNSUPPORTED, recipe.OTHER_ADAPTER, *_KINDS)
        meaning = "is for another adapter type; Tunebook's own rank, alpha and layers are used"
        draft.mark(UNSUPPORTED, meaning, *_SIZES)
        return
    _dropout(draft, module, adapter)
    if "start_from" in draft.values:
        meaning = "the adapter in start_from gives the kind, layers, rank and alpha"
        draft.mark(TRANSLATED, meaning, *_KINDS, *_SIZES, "dim_from_weights")
        return
    rank = draft.count("network_dim", 4)
    draft.put("rank", rank, "network_dim")
    draft.put("alpha", draft.number("network_alpha", 1) or rank, "network_alpha")
    if family == "other":
        draft.mark(UNSUPPORTED, "is for a model that Tunebook does not train", *_KINDS)
        return
    _targets(draft, family, module)
    if adapter == "dora":
        draft.put("adapter", "dora", _ARG + "dora_wd", why="peft's, whose norm has no gradient")
    if adapter == "lokr":
        draft.put("adapter", "lokr", *(key for key in _KINDS if key in draft.theirs))
        lokr.translate(draft, family, _ARG + "factor", _ARG + "full_matrix")
        if draft.values.get("lokr_full_rank"):
            draft.sort_rest({"no factor is decomposed": "decompose_both use_cp use_tucker"}, IDLE)
        elif 2 * rank < draft.values.get("lokr_factor", math.inf):
            meaning = "LyCORIS takes even False as true, whereas here the first factor stays whole"
            draft.mark(UNSUPPORTED, meaning, _ARG + "decompose_both")
    elif module == _LYCORIS:
        draft.sort_rest({"it gives the same sum in another order": "bypass_mode"}, IDLE)
        if draft.flag(_ARG + "rs_lora"):
            _rank_stabilised(draft)
    if family == "flux":
        draft.sort_rest({OFF: "conv_dim conv_alpha use_cp use_tucker"}, IDLE)


def is_sdxl(draft: Translation) -> bool:
    """Returns whether a UNet's config is evidently for SDXL. A TOML does not name its script."""
    for key in ("sdxl", "sdxl_checkbox"):
        if draft.get(key) is not None:
            return draft.flag(key)
    model = Path(draft.text("pretrained_model_name_or_path").replace("\\", "/"))
    if (folder := draft.path("pretrained_model_name_or_path")) and recipe.entries(folder):
        return (folder / "text_encoder_2").is_dir()
    return "xl" in model.name.lower() or kohya_data.caches_captions(draft)


def _adapter(draft: Translation, module: str) -> str | None:
    """Returns our name for their kind of adapter, or None if Tunebook does not train it."""
    if re.fullmatch(r"|networks\.lora(_(flux|sd3|lumina|anima))?", module):
        return "lora"
    algorithm = draft.text(_ARG + "algo", "lora").lower() if module == _LYCORIS else module
    if algorithm in ("lokr", "networks.lokr"):
        return "lokr"
    if algorithm not in ("lora", "locon"):
        return None
    if draft.flag(_ARG + "bypass_mode"):
        draft.mark(IDLE, "LyCORIS ignores it with bypass_mode", _ARG + "dora_wd")
        return "lora"
    return "dora" if draft.flag(_ARG + "dora_wd") else "lora"


def _text_encoder(draft: Translation, family: str) -> None:
    """kohya trains it unless told not to. For FLUX.1 only T5's outputs are cached, so CLIP still
    trains, while SDXL refuses to train encoders whose outputs are cached."""
    keys = "text_encoder_lr", "network_train_unet_only"
    rates = draft.get(keys[0], [])
    rates = rates if isinstance(rates, list) else str(rates).split()
    if keys[0] in draft.theirs:
        draft.theirs[keys[0]] = rates[0] if rates else None  # the second is T5's
    if not draft.flag("train_t5xxl") and not draft.flag(_ARG + "train_t5xxl"):
        draft.mark(IDLE, "T5 is not trained", "t5xxl_lr")
    is_off = draft.flag(keys[1]) or draft.text(_ARG + "preset") == "unet-only"
    is_off |= family == "unet" and kohya_data.caches_captions(draft)
    key = keys[0] if rates else "learning_rate"
    if is_off or not (rate := draft.number(key, 2e-6)):
        draft.mark(IDLE, "only the denoiser is trained", *keys)
        return
    recipe.text_encoder(draft, family, rate, *(k for k in (key, keys[1]) if k in draft.theirs))


def _dropout(draft: Translation, module: str, adapter: str) -> None:
    key = _ARG + "dropout"
    if module != _LYCORIS or key not in draft.theirs:
        draft.mark(IDLE, "only LyCORIS reads it", key)
        key = "network_dropout"
    draft.mark(IDLE, OFF, "network_dropout", key)
    if not draft.number(key):
        return
    if module == _LYCORIS and draft.flag(_ARG + "bypass_mode"):
        recipe.dropout(draft, key, "on its output")
    elif module == _LYCORIS or adapter == "lokr":
        draft.mark(IDLE, "this kind of adapter does not apply it there", key)
    else:
        recipe.dropout(draft, key)


def _targets(draft: Translation, family: str, module: str) -> None:
    blocks = draft.text(_ARG + "train_blocks")
    stacks = {"double": ["transformer_blocks"], "single": ["single_transformer_blocks"]}
    targets = recipe.targets(family, stacks.get(blocks, ()))
    why, sources = "the layers that kohya trains, which are more than attention", list(_KINDS)
    dim, alpha = _ARG + "conv_dim", _ARG + "conv_alpha"
    if module == _LYCORIS and draft.text(_ARG + "preset", "full") in _PRESETS:
        sources.append(_ARG + "preset")
    if family == "flux":
        sources += [_ARG + "train_blocks", _ARG + "split_qkv"]
        why += "; q, k and v have an adapter each, as with split_qkv"
    elif module == _LYCORIS:
        sources += [dim, alpha]
        targets += _beyond_transformers(draft)
    elif draft.number(dim):
        sources += [dim, alpha]
        targets += recipe.convolutions(draft.count(dim), draft.number(alpha, 1) or draft.count(dim))
    else:
        draft.mark(IDLE, OFF, dim, alpha)
    draft.put("targets", targets, *sources, why=why)


def _beyond_transformers(draft: Translation) -> list[Any]:
    """Returns the other layers of a UNet that LyCORIS's preset trains. It finds the first and last
    layers by diffusers' names, which kohya's SDXL does not use."""
    preset = draft.text(_ARG + "preset", "full")
    if preset == "attn-mlp":
        return []
    rank = draft.number(_ARG + "conv_dim", draft.values["rank"])
    alpha = draft.number(_ARG + "conv_alpha", draft.number("network_alpha", 1)) or rank
    *linear, three_by_three = recipe.convolutions(rank, alpha)
    if not is_sdxl(draft):
        linear += ["time_embedding.linear_1", "time_embedding.linear_2"]
        three_by_three["layers"] += ["conv_in", "conv_out"]
    return [*linear, three_by_three] if rank and preset != "full-lin" else linear


def _rank_stabilised(draft: Translation) -> None:
    """Gives each alpha the value at which alpha / rank is their alpha / √rank."""
    tables = [t for t in draft.values["targets"] if isinstance(t, dict) and "rank" in t]
    for table in (draft.values, *tables):
        table["alpha"] *= math.sqrt(table["rank"])
    keys = *draft.sources["alpha"], _ARG + "rs_lora"
    draft.put("alpha", draft.values["alpha"], *keys, why="times the rank's root, for rs_lora")
