"""The JSON that kohya_ss saves, as the keys that it would give to sd-scripts."""

from typing import Any

from tunebook.importers import kohya
from tunebook.importers.translation import IDLE, OFF, UNSUPPORTED, Translation, flatten, is_off

_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "create_buckets": "enable_bucket",
}
_CONV = "conv_dim conv_alpha"
_LYCORIS = f"{_CONV} LyCORIS_preset use_tucker use_scalar bypass_mode dora_wd train_norm"
_LYCORIS += " rank_dropout_scale"
# Each LoRA_type's module, its algorithm, and the keys that the GUI passes on as its network_args.
_TYPES = {
    "Standard": ("networks.lora", "", ""),
    "Kohya LoCon": ("networks.lora", "", _CONV),
    "Kohya LoKr": ("networks.lokr", "", f"{_CONV} use_tucker factor"),
    "Flux1": ("networks.lora_flux", "", "split_qkv train_t5xxl"),
    **dict.fromkeys(("LoCon", "LyCORIS/LoCon"), ("lycoris.kohya", "locon", _LYCORIS)),
    "LyCORIS/LoKr": ("lycoris.kohya", "lokr", f"{_LYCORIS} factor use_cp decompose_both"),
}
_OF_SOME_TYPES = f"""{_LYCORIS} use_cp decompose_both factor rescaled constrain train_on_input unit
    split_qkv train_blocks"""
_OTHER_MODELS = ("sd3", "hunyuan_image", "lumina", "anima")


def translate(draft: Translation, values: dict[str, Any]) -> None:
    """Translates the JSON that kohya_ss saves, by way of sd-scripts' names for its keys."""
    draft.theirs = flatten(values)
    names: dict[str, str] = {}  # the GUI's key behind each of sd-scripts'
    displaced: list[str] = []

    def rename(key: str, script_key: str, value: Any = None) -> None:
        if key in draft.theirs and is_off(draft.get(script_key)):
            displaced.extend({script_key} & draft.theirs.keys())
            given, names[script_key] = draft.theirs.pop(key), key
            draft.theirs[script_key] = given if value is None else value

    lora_type = draft.text("LoRA_type")
    idle = {"is for other model families": " ".join(f"{other}_*" for other in _OTHER_MODELS)}
    module, algorithm, network_args = _TYPES.get(lora_type, (lora_type, "", ""))
    if lora_type in _TYPES:
        idle["is for other adapter types"] = _OF_SOME_TYPES
    idle["another key takes its place"] = f"epoch lr_warmup noise_offset_type {' '.join(_RENAMED)}"
    if draft.get("lr_scheduler_num_cycles") is None and "restarts" in draft.text("lr_scheduler"):
        draft.theirs["lr_scheduler_num_cycles"] = draft.count("epoch")
    if noise := draft.text("noise_offset_type"):  # the GUI passes on only the chosen kind
        offset = {"noise_offset", "noise_offset_random_strength", "adaptive_noise_scale"}
        unused = offset if noise == "Multires" else {"multires_noise_iterations"}
        draft.theirs |= dict.fromkeys(unused & draft.theirs.keys(), 0)
    for model, box in (("sdxl", "sdxl"), ("flux1", "flux1_checkbox")):
        if draft.flag(box):
            rename(f"{model}_cache_text_encoder_outputs", "cache_text_encoder_outputs")
    if not draft.flag("flux1_checkbox"):
        draft.theirs |= dict.fromkeys({"fp8_base_unet"} & draft.theirs.keys(), False)
    if draft.text("image_folder") and not draft.text("caption_extension"):
        draft.theirs["caption_extension"] = ".txt"
    kohya.unpack(draft, "additional_parameters", "")
    for key in ("optimizer_args", "network_args"):
        kohya.unpack(draft, key, f"{key}.")
    for key, script_key in _RENAMED.items():
        rename(key, script_key)
    rename("LoRA_type", "network_module", module)
    if algorithm and "network_args.algo" not in draft.theirs:
        draft.theirs["network_args.algo"], names["network_args.algo"] = algorithm, "LoRA_type"
    for key in network_args.split():
        rename(key, f"network_args.{key.removeprefix('LyCORIS_')}")
    if lora_type == "Flux1" and draft.flag("split_mode"):
        rename("split_mode", "network_args.train_blocks", "single")
    # The GUI counts steps from `epoch` only where it counts the pictures itself.
    if not draft.get("dataset_config") and not draft.number("max_train_steps"):
        rename("epoch", "max_train_epochs")
    if percent := draft.number("lr_warmup"):
        rename("lr_warmup", "lr_warmup_steps", min(percent / 100, 0.999999))
    # A rate of 0 turns its part off, unless both are 0: then both parts train at learning_rate.
    if not draft.number("text_encoder_lr"):
        unset = {key for key in ("text_encoder_lr", "unet_lr") if not draft.number(key)}
        draft.theirs |= dict.fromkeys(unset & draft.theirs.keys())
        if draft.number("unet_lr"):
            draft.theirs.setdefault("text_encoder_lr")
            rename("text_encoder_lr", "network_train_unet_only", True)
    elif not draft.number("unet_lr"):
        rename("unet_lr", "network_train_text_encoder_only", True)
    for model in (other for other in _OTHER_MODELS if draft.flag(f"{other}_checkbox")):
        rename(f"{model}_checkbox", "model_type", model)
        draft.mark(UNSUPPORTED, f"Tunebook does not train {model}", "model_type")
    draft.sort_rest(idle, IDLE)
    kohya.translate_keys(draft)

    # The report is in the file's own words.
    draft.fates = {names.get(key, key): fate for key, fate in draft.outcome().items()}
    draft.fates |= dict.fromkeys(displaced, (IDLE, OFF))
    draft.theirs, draft.twins = dict.fromkeys(draft.fates), {}
    draft.sources = {
        ours: list(dict.fromkeys(names.get(k, k) for k in keys))
        for ours, keys in draft.sources.items()
    }
