"""The JSON that kohya_ss's GUI saves, as the sd-scripts keys that it would run with."""

from typing import Any

from tunebook.compat import foreign, kohya
from tunebook.compat.translation import IDLE, OFF, UNSUPPORTED, Translation, is_off

_RENAMED = {
    "optimizer": "optimizer_type",
    "max_resolution": "resolution",
    "lora_network_weights": "network_weights",
    "create_buckets": "enable_bucket",
}
_MODULES = {
    **dict.fromkeys(("Standard", "Kohya LoCon"), "networks.lora"),
    **dict.fromkeys(("LoCon", "LyCORIS/LoCon"), "lycoris.kohya"),
    "Flux1": "networks.lora_flux",
}
_NETWORK_ARGS = {"LoCon": ("conv_dim", "conv_alpha"), "Flux1": ("train_blocks", "split_qkv")}
_OTHER_TYPES = """use_cp use_tucker use_scalar decompose_both factor train_norm rescaled
    constrain bypass_mode rank_dropout_scale train_on_input unit LyCORIS_preset conv_dim conv_alpha
    split_qkv"""
_OTHER_MODELS = ("sd3", "hunyuan_image", "lumina", "anima")


def translate(job: Translation, values: dict[str, Any]) -> None:
    job.theirs = foreign.flatten(values)
    names: dict[str, str] = {}  # the GUI's key behind each of sd-scripts'
    displaced: list[str] = []

    def rename(key: str, script_key: str, value: Any = None) -> None:
        if key in job.theirs and is_off(job.get(script_key)):
            displaced.extend({script_key} & job.theirs.keys())
            given, names[script_key] = job.theirs.pop(key), key
            job.theirs[script_key] = given if value is None else value

    kind = job.text("LoRA_type")
    idle = {"is for other model families": " ".join(f"{each}_*" for each in _OTHER_MODELS)}
    if _MODULES.get(kind, "").startswith("networks"):
        idle["is for other adapter types"] = _OTHER_TYPES
    idle["another key takes its place"] = f"epoch lr_warmup noise_offset_type {' '.join(_RENAMED)}"
    if job.get("lr_scheduler_num_cycles") is None and "restarts" in job.text("lr_scheduler"):
        job.theirs["lr_scheduler_num_cycles"] = job.count("epoch")
    if noise := job.text("noise_offset_type"):  # the GUI passes on only the chosen kind
        unused = "noise_offset" if noise == "Multires" else "multires_noise_iterations"
        job.theirs |= dict.fromkeys({unused} & job.theirs.keys(), 0)
    for model, box in (("sdxl", "sdxl"), ("flux1", "flux1_checkbox")):
        if job.flag(box):
            rename(f"{model}_cache_text_encoder_outputs", "cache_text_encoder_outputs")
    if not job.flag("flux1_checkbox"):
        job.theirs |= dict.fromkeys({"fp8_base_unet"} & job.theirs.keys(), False)
    if job.text("image_folder") and not job.text("caption_extension"):
        job.theirs["caption_extension"] = ".txt"
    kohya.unpack(job, "additional_parameters", "")
    for key in ("optimizer_args", "network_args"):
        kohya.unpack(job, key, f"{key}.")
    for key, script_key in _RENAMED.items():
        rename(key, script_key)
    rename("LoRA_type", "network_module", _MODULES.get(kind, kind))
    # The GUI counts steps from `epoch` only where it counts the pictures itself.
    if not job.get("dataset_config") and not job.number("max_train_steps"):
        rename("epoch", "max_train_epochs")
    if percent := job.number("lr_warmup"):
        rename("lr_warmup", "lr_warmup_steps", min(percent / 100, 0.999999))
    if job.number("unet_lr") and not job.number("text_encoder_lr"):
        rename("text_encoder_lr", "network_train_unet_only", True)
    for model in (each for each in _OTHER_MODELS if job.flag(f"{each}_checkbox")):
        rename(f"{model}_checkbox", "model_type", model)
        job.mark(UNSUPPORTED, f"Tunebook does not train {model}", "model_type")
    job.sort_rest(idle, IDLE)
    for key in (key for word, keys in _NETWORK_ARGS.items() if word in kind for key in keys):
        rename(key, f"network_args.{key}")
    kohya.translate(job)

    # The report is in the file's own words.
    job.fates = {names.get(key, key): fate for key, fate in job.outcome().items()}
    job.fates |= dict.fromkeys(displaced, (IDLE, OFF))
    job.theirs, job.twins = dict.fromkeys(job.fates), {}
    job.sources = {ours: [names.get(k, k) for k in keys] for ours, keys in job.sources.items()}
