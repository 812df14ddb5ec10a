"""kohya's training TOML, its dataset TOML and its GUI's JSON, as Config values."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from tunebook.importers import recipe
from tunebook.importers.recipe import Folder
from tunebook.importers.translation import (
    IDLE,
    OFF,
    TRANSLATED,
    UNSUPPORTED,
    Translation,
    as_number,
    flatten,
    is_kohyas_dataset,
    is_off,
    parse_config,
    read_config_text,
)

# Our key: theirs, and their default.
_TRAINING: dict[str, tuple[str, Any]] = {
    "max_grad_norm": ("max_grad_norm", 1),
    "min_snr_gamma": ("min_snr_gamma", 0),
    "seed": ("seed", 0),
}
_DATA: dict[str, tuple[str, Any]] = {
    "flip": ("flip_aug", False),
    "shuffle_tags": ("shuffle_caption", False),
    "keep_tags": ("keep_tokens", 0),
    "tag_dropout": ("caption_tag_dropout_rate", 0),
    "caption_dropout": ("caption_dropout_rate", 0),
    "held_out_share": ("validation_split", 0),
}
_SCHEDULES = {
    **{name: name for name in ("constant", "cosine", "linear")},
    **{"constant_with_warmup": "constant", "cosine_with_restarts": "cosine"},
    "polynomial": "linear",
}
_FLOW = "timestep_sampling sigmoid_scale=1 model_prediction_type discrete_flow_shift "
_FLOW += "weighting_scheme=uniform|none logit_mean logit_std=1 mode_scale=1.29"
_UNET_ONLY = "noise_offset* adaptive_noise_scale v_parameterization"
_FLOW_PARTS = "ae clip_l clip_g t5xxl flux1_clip_l flux1_t5xxl"
_FLOW_TEXT = "apply_t5_attn_mask apply_lg_attn_mask t5xxl_max_token_length=512"
_LEFT_OUT = {
    recipe.TEXT_ENCODER: """text_encoder_lr t5xxl_lr learning_rate_te* train_text_encoder
        network_train_text_encoder_only train_t5xxl stop_text_encoder_training*
        loraplus_text_encoder_lr_ratio""",
    recipe.NOT_LORA: """dora_wd use_cp use_tucker use_scalar decompose_both factor=-1 train_norm
        rescaled constrain bypass_mode rank_dropout_scale train_on_input unit=1""",
    recipe.FULL: "token_string init_word num_vectors_per_token template weights",
    recipe.DROPOUT: "network_dropout dropout rank_dropout module_dropout scale_weight_norms ggpo_*",
    recipe.LAYERS: """*block_dims *block_alphas conv_dims conv_alphas *_lr_weight block_lr*
        loraplus_* *_attn_dim *_mlp_dim *_mod_dim single_dim in_dims train_*_block_indices=all
        network_reg_* preset=full LyCORIS_preset=full network_multiplier=1 train_blocks=all
        conv_dim conv_alpha""",
    recipe.NOISE: f"""{_FLOW} multires_noise_* adaptive_noise_scale noise_offset_random_strength
        ip_noise_gamma* zero_terminal_snr min_timestep max_timestep=1000|0 loss_type=l2 huber_*
        debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss
        guidance_scale""",
    "the text encoder's last layer is used, as in a stock pipeline": "clip_skip=0|1",
    "CLIP reads only the first 75 tokens of a caption": "max_token_length=75",
    recipe.CAPTIONS: f"""{_FLOW_TEXT} caption_separator=, weighted_captions token_warmup_step
        token_warmup_min=1 caption_dropout_every_n_epochs no_token_padding""",
    "captions come from the files beside the pictures, and not from this": """
        *_metadata_filename create_caption generate_caption_database full_path""",
    recipe.CROPS: """color_aug face_crop_aug_range random_crop m??_bucket_reso bucket_reso_steps
        bucket_no_upscale resize_interpolation create_buckets generate_image_buckets""",
    "only a folder of `masks` limits the loss": "alpha_mask masked_loss conditioning_data_dir",
    recipe.PARTS: f"{_FLOW_PARTS} vae base_weights* controlnet_model_name_or_path",
    recipe.RESUME: "resume resume_from_huggingface initial_* skip_until_initial_step",
    recipe.SCHEDULE: """lr_scheduler_type lr_scheduler_args lr_scheduler_power=1 lr_decay_steps
        lr_scheduler_timescale lr_scheduler_min_lr_ratio""",
    recipe.SAMPLES: "sample_sampler sample_at_first",
    recipe.RECORDS: """save_* logging_dir log_* wandb_* use_wandb huggingface_* async_upload
        metadata_* no_metadata training_comment output_config config_file use_safetensors
        mem_eff_save validate_every_n_* validation_seed max_validation_steps debug_dataset
        console_log_* verbose train_dir""",
    recipe.SPEED: """*cache_* xformers sdpa mem_eff_attn torch_compile dynamo_* full_?p16 full_bf16
        *no_half_vae *_data_loader_* vae_batch_size *text_encoder_batch_size lowram lowvram highvram
        *fused_* cpu_offload_checkpointing split_mode *_blocks_to_swap disable_mmap_* ddp_*
        deepspeed zero* offload_* gpu_ids main_process_port num_cpu_threads_per_process
        num_machines=1 extra_accelerate_launch_args t5xxl_d* use_latent_files=no batch_size""",
}
_ENDING = "caption_extension"
_CAPTION_EDITS = "caption_prefix caption_suffix enable_wildcard"
_TAG_SEPARATORS = "secondary_separator", "keep_tokens_separator"
_MODEL_KINDS = "v2 sdxl sdxl_checkbox flux1_checkbox model_list model_type=flux"


def translate_toml(draft: Translation, values: dict[str, Any]) -> None:
    """Translates a training config, whose sections are only for show, or a dataset config."""
    dataset = {
        k: v for k, v in values.items() if k in ("general", "datasets") and "datasets" in values
    }
    for section, content in values.items():
        if section not in dataset:
            is_section = content and isinstance(content, dict)
            for key, value in flatten(content if is_section else {section: content}).items():
                if key in draft.theirs:
                    draft.theirs[earlier := f"{key} (before {section})"] = draft.theirs[key]
                    draft.mark(IDLE, "a later section sets it again", earlier)
                draft.theirs[key] = value
    is_training = bool(draft.theirs)
    draft.theirs |= flatten(dataset)
    for key in ("optimizer_args", "network_args"):
        unpack(draft, key, f"{key}.")
    _translate_keys(draft, is_training)


def unpack(draft: Translation, key: str, prefix: str) -> None:
    """Makes a key of each `name=value`, or `--name value`, in a list or a line of arguments."""
    given = draft.get(key, [])
    try:
        line = shlex.split(given.replace("\\", "/")) if isinstance(given, str) else list(given)
    except (ValueError, TypeError):
        raise ValueError(f"{key}: should be a list of arguments, with closed quotes") from None
    found: dict[str, list[str]] = {}
    last: list[str] = []
    for word in map(str, line):
        if named := re.fullmatch(r"(\w+) *=(.*)" if prefix else r"--([\w-]+)(?:=(.*))?", word):
            last = found[prefix + named[1]] = [named[2]] if named[2] else []
        elif found:
            last.append(word)
        else:
            draft.mark(UNSUPPORTED, "could not be read as arguments, and is left out", key)
            return
    if found:
        del draft.theirs[key]
    draft.mark(IDLE, OFF, key)
    draft.theirs |= {name: " ".join(words).strip() or True for name, words in found.items()}


def _translate_keys(draft: Translation, is_training: bool = True) -> None:
    """Translates flat keys under sd-scripts' names."""
    module = draft.text("network_module")
    other = re.search("sd3|lumina|hunyuan|anima|chroma", f"{module} {draft.text('model_type')}")
    is_flux = "flux" in module or draft.get("model_type") == "flux" or draft.get("flux1_checkbox")
    family = "other" if other else "flux" if is_flux else "unet"
    folders, passes = _data(draft, is_training)
    if draft.count_examples(draft, "class_data") == 0:
        draft.retract("class_data", IDLE, "holds no class picture that kohya would take")
        draft.values["subsets"] = [
            subset for subset in draft.values["subsets"] if "is_class" not in subset
        ]
    trained = (draft.count_examples(draft, "data") or 0) * (
        1 - draft.values.get("held_out_share", 0)
    )
    examples = math.ceil(trained) * len(draft.values.get("resolutions", [1])) // passes
    recipe.model(draft, "pretrained_model_name_or_path", other[0] if other else "")
    recipe.out(draft, "output_dir", "output_name")
    size = recipe.shared(draft, folders, "batch_size") if folders[0].scopes[0] else ""
    if size not in draft.theirs or size == "batch_size":
        size = "train_batch_size"
    else:
        draft.mark(IDLE, "the dataset's batch_size takes its place", "train_batch_size")
    times = draft.count("gradient_accumulation_steps")
    times *= draft.count("num_processes") if draft.flag("multi_gpu") else 1
    keys = size, "gradient_accumulation_steps", "num_processes", "multi_gpu"
    recipe.batch(draft, draft.count(size), times, *keys)
    if is_training:
        _training(draft, family, draft.count(size) * times, examples, passes)
        _network(draft, family, module)
    else:
        draft.notes.append("a dataset config has no training settings, so those are Tunebook's own")
    recipe.drop_unsuited(draft, family if is_training else None)
    idle = {"the model's own files say this": _MODEL_KINDS}
    if family == "unet":
        idle["is for other model families"] = f"{_FLOW} {_FLOW_PARTS} {_FLOW_TEXT} guidance_scale"
        idle["is for other model families"] += " blocks_to_swap"
    else:
        idle["kohya applies this only to SD and SDXL"] = _UNET_ONLY
    if draft.text("loss_type", "l2") == "l2":
        idle["the loss is l2"] = "huber_*"
    if not draft.number("multires_noise_iterations"):
        idle["there is no multires noise"] = "multires_noise_discount"
    draft.sort_rest(idle, IDLE)
    draft.sort_rest(_LEFT_OUT)


def _subsets(draft: Translation) -> list[Folder]:
    """Returns the folders of the dataset config, which is read first if it is another file."""
    key = "dataset_config"
    if draft.text(key):
        file = draft.path(key)
        if file and file.is_file():
            try:
                if not is_kohyas_dataset(values := parse_config(file)):
                    raise ValueError("is not a dataset config of kohya's, which has subsets")
                flat = flatten(values)
            except ValueError as error:
                raise ValueError(f"{key}: {file}: {error}") from None
            for name, value in flat.items():
                draft.theirs[
                    name if name.startswith(("general.", "datasets[")) else f"{key}.{name}"
                ] = value
            draft.mark(TRANSLATED, "its keys are read too", key)
        else:
            draft.mark(UNSUPPORTED, "was not found, so its folders and settings are missing", key)
            draft.to_fill[key] = "was not found; correct it in their config, and import again"
    else:
        draft.mark(IDLE, OFF, key)
    found = (re.match(r"(datasets\[\d+\]\.)subsets\[\d+\]\.", name) for name in draft.theirs)
    scopes = dict.fromkeys((match[0], match[1], "general.", "") for match in found if match)
    folders, seen = [], set()
    for folder in (Folder(f"{scope[0]}image_dir", scope) for scope in scopes):
        source = folder.scopes[0] + "metadata_file"
        place = folder.scopes[1], draft.text(source) or draft.text(folder.key)
        if draft.number(_repeats_key(draft, folder), 1) < 1 or place in seen:
            skipped = (key for key in draft.theirs if key.startswith(folder.scopes[0]))
            draft.mark(IDLE, "kohya skips a subset that has 0 repeats or is listed twice", *skipped)
        else:
            folders.append(folder)
            seen.add(place)
    if scopes and not folders:
        raise ValueError("datasets: every subset has 0 repeats")
    return folders


def _data(draft: Translation, is_training: bool) -> tuple[list[Folder], int]:
    """Returns the folders that are trained on, and how many of kohya's epochs make one of ours."""
    if draft.text("dataset_class"):
        raise ValueError("dataset_class: its code chooses the data, so it cannot be imported")
    every = _subsets(draft) or _command_line_folders(draft)
    classes = [folder for folder in every if _is_class(draft, folder)]
    if not (folders := [folder for folder in every if folder not in classes]):
        raise ValueError("datasets: has only class pictures (is_reg), and none to train on")
    every = folders + classes
    sizes = {folder: _size(draft, folder) for folder in folders}
    sides = {round(math.sqrt(width * height)) for width, height in sizes.values()}
    names = recipe.home(draft, "data", folders)
    names += recipe.home(draft, "class_data", classes) if classes else []
    draft.mark(TRANSLATED, "subsets", *(folder.scopes[0] + "is_reg" for folder in every))

    keys = [folder.setting(draft, "resolution") for folder in folders]
    if draft.flag(buckets := recipe.shared(draft, folders, "enable_bucket")) or len(sides) > 1:
        recipe.resolutions(draft, list(sides), *keys, buckets)
    else:
        draft.put("resolution", list(sizes[folders[0]]), *keys, buckets, why="one size, no buckets")
    recipe.carry_shared(draft, folders, _DATA)
    if share := draft.values.get("held_out_share"):
        why = "as many pictures, but Tunebook chooses which"
        draft.put("held_out_share", share, *draft.sources["held_out_share"], why=why)
    if draft.number(key := recipe.shared(draft, folders, "prior_loss_weight"), 1) != 1:
        draft.carry("prior_weight", key, 1)
    draft.sort_rest({OFF: "prior_loss_weight=1"}, IDLE)
    _drop_other_tags(draft, folders)

    tables = [_subset(draft, folder, name) for folder, name in zip(every, names, strict=True)]
    passes = recipe.subsets(draft, "kohya", tables, len(sides))
    if any(table.get("wildcards") for table in tables):
        draft.put("caption_variants", True)
    if draft.flag("masked_loss", not is_training):
        recipe.partner(draft, "masks", folders, "conditioning_data_dir")
        if "masks" in draft.values:
            draft.mark(TRANSLATED, "masks", "masked_loss")
    shared = [*(theirs for theirs, _ in _DATA.values()), "resolution", "enable_bucket"]
    scopes = {scope for folder in classes for scope in folder.scopes[:2] if scope}
    class_keys = {scope + name for scope in scopes for name in (*shared, "batch_size")}
    draft.mark(
        UNSUPPORTED,
        "class pictures follow the subject's settings",
        *class_keys - draft.fates.keys(),
    )
    unused = [*shared, *_TAG_SEPARATORS, _CAPTION_EDITS, "caption_exten?ion class_tokens in_json"]
    unused.append("num_repeats dataset_repeats train_data_dir reg_data_dir")
    draft.sort_rest(
        {"another key takes its place, or kohya does not read it": " ".join(unused)}, IDLE
    )
    return folders, passes


def _command_line_folders(draft: Translation) -> list[Folder]:
    """Returns the folders of a config that has no dataset config, or one that was not found."""
    if draft.text("dataset_config"):
        return [Folder("dataset_config.image_dir", ("",))]
    if draft.text("image_folder"):  # for which the GUI's fine-tuning writes a metadata file
        return [Folder("image_folder", ("",))]
    folders = [Folder("train_data_dir", ("",))]
    if draft.text("reg_data_dir") and not draft.text("in_json"):
        folders.append(Folder("reg_data_dir", ("",)))
    return folders


def _is_class(draft: Translation, folder: Folder) -> bool:
    return folder.key == "reg_data_dir" or draft.flag(folder.scopes[0] + "is_reg")


def _repeats_key(draft: Translation, folder: Folder) -> str:
    key = folder.setting(draft, "num_repeats")
    return key if key != "num_repeats" else "dataset_repeats"


def _subset(draft: Translation, folder: Folder, name: str) -> dict[str, Any]:
    """Returns the table for one of their folders, which is at `name` within ours."""
    table: dict[str, Any] = {"folder": name, "is_class": _is_class(draft, folder), "repeats": 1}
    is_listed = bool(folder.scopes[0])
    if draft.text(key := folder.scopes[0] + "metadata_file" if is_listed else "in_json"):
        table["metadata_file"] = _metadata_file(draft, key)
    else:
        table["numbered"] = folder.key in ("train_data_dir", "reg_data_dir")
        has_typo = draft.get("caption_extention") and folder.setting(draft, _ENDING) == _ENDING
        key = "caption_extention" if has_typo else _ENDING
        table[_ENDING] = recipe.subset_setting(draft, folder, key, ".caption")
        if is_listed:
            table["prompt"] = recipe.subset_setting(draft, folder, "class_tokens")
    if not table.get("numbered"):
        table["repeats"] = draft.count(key := _repeats_key(draft, folder))
        draft.mark(TRANSLATED, "subsets", key)
    if _caches_captions(draft):  # as they are written, so none of the rest is ever done to them
        return table
    for key in ("caption_prefix", "caption_suffix"):
        table[key] = recipe.subset_setting(draft, folder, key)
    table["wildcards"] = draft.flag(key := folder.setting(draft, "enable_wildcard"))
    draft.mark(TRANSLATED, "subsets", key)
    has_tags = draft.flag(folder.setting(draft, "shuffle_caption"))
    has_tags |= bool(draft.number(folder.setting(draft, "caption_tag_dropout_rate")))
    keys = _TAG_SEPARATORS if has_tags else _TAG_SEPARATORS[:1]
    separators = (recipe.subset_setting(draft, folder, key) for key in keys)
    return table | {"tag_separators": [separator for separator in separators if separator]}


def _caches_captions(draft: Translation) -> bool:
    return draft.flag("cache_text_encoder_outputs") or draft.flag(
        "cache_text_encoder_outputs_to_disk"
    )


def _metadata_file(draft: Translation, key: str) -> str:
    """Returns the path of a metadata file from `data`."""
    draft.mark(TRANSLATED, "subsets", key)
    file, data = draft.path(key), draft.values["data"]
    if file and isinstance(data, Path):
        if not file.exists():
            draft.to_fill["subsets"] = f"{file} was not found"
        if file.is_relative_to(data):
            return str(file.relative_to(data))
        return os.path.relpath(file.resolve(), data.resolve())
    draft.to_fill["subsets"] = "give each metadata_file, by its path from `data`"
    return recipe.PLACEHOLDER


def _drop_other_tags(draft: Translation, folders: list[Folder]) -> None:
    """Takes back shuffling and dropping if kohya's tags are not just what commas divide."""
    for folder in folders:
        separators = [draft.text(folder.setting(draft, key)) for key in _TAG_SEPARATORS]
        if any(separators) or draft.text(folder.setting(draft, "caption_separator"), ",") != ",":
            for ours in ("shuffle_tags", "tag_dropout"):
                draft.retract(ours, UNSUPPORTED, "separators group the tags there; here they stay")


def _size(draft: Translation, folder: Folder) -> tuple[int, int]:
    value = draft.get(key := folder.setting(draft, "resolution"), 512)
    parts = [
        as_number(part) for part in (value if isinstance(value, list) else str(value).split(","))
    ]
    sides = [part for part in parts if isinstance(part, int) and 0 < part < 10**6]
    if len(sides) != len(parts) or len(sides) not in (1, 2):
        raise ValueError(f"{key}: should be a side, or a width and a height")
    return sides[0], sides[-1]


def _training(draft: Translation, family: str, whole: int, examples: int, passes: int) -> None:
    for ours, (theirs, default) in _TRAINING.items():
        draft.carry(ours, theirs, default)
    if family == "unet":
        recipe.prediction(draft, "v_parameterization", draft.flag("v2"))
        draft.carry("noise_offset", "noise_offset", 0)
        if draft.flag("noise_offset_random_strength") or draft.number("adaptive_noise_scale"):
            draft.retract("noise_offset", UNSUPPORTED, "its strength varies there; none is added")
    else:
        draft.carry("offloaded_blocks", "blocks_to_swap", 0)
    key = "gradient_checkpointing"
    draft.put(key, draft.flag(key), key)
    precision = draft.text("mixed_precision", "no").lower()
    draft.put("precision", recipe.PRECISIONS.get(precision, precision), "mixed_precision")
    if draft.flag("fp8_base") or draft.flag("fp8_base_unet"):
        draft.put("quantize", 8, "fp8_base", "fp8_base_unet", why="8-bit integers, and not floats")
    draft.sort_rest({OFF: "fp8_base*"}, IDLE)
    if family == "flux":
        draft.carry("guidance", "guidance_scale", 3.5)
        if "schnell" in str(draft.values["model"]).lower():
            draft.retract("guidance", IDLE, "schnell is told no guidance")
        if not draft.get("timestep_sampling"):
            draft.notes.append(f"timestep_sampling is not set; {recipe.NOISE}")

    # kohya fills each epoch up with as many class pictures as there are others.
    has_classes = "class_data" in draft.values
    epoch = math.ceil(examples * (1 + has_classes) / whole)  # in steps, or 0 if that is unknown
    if epochs := draft.number("max_train_epochs"):
        is_doubled = has_classes and whole % 2 == 1
        why = "as many steps as there, where class pictures double an epoch" if is_doubled else ""
        ours = epochs * (1 + is_doubled)
        if passes > 1:
            ours, why = ours / passes, "as many steps as there, with each folder at every size"
        draft.put("epochs", ours, "max_train_epochs", why=why)
        draft.mark(IDLE, "the epochs take its place", "max_train_steps")
    else:
        draft.put("steps", draft.count("max_train_steps", 1600), "max_train_steps")
        draft.mark(IDLE, OFF, "max_train_epochs")
    _optimizer(draft, epochs * epoch if epochs else draft.values["steps"])
    _cadence(draft, "checkpoint_every", "save_every_n", epoch)
    _cadence(draft, "preview_every", "sample_every_n", epoch)
    _sample_prompts(draft)


def _optimizer(draft: Translation, steps: int) -> None:
    key = "unet_lr" if draft.number("unet_lr") else "learning_rate"
    draft.mark(IDLE, "the other learning rate is the denoiser's", "unet_lr", "learning_rate")
    draft.carry("learning_rate", key, 2e-6)
    name, key = draft.text("optimizer_type", "AdamW"), "optimizer_type"
    for flag, optimizer in (("use_8bit_adam", "AdamW8bit"), ("use_lion_optimizer", "Lion")):
        draft.mark(IDLE, OFF, flag)
        if draft.flag(flag) and not draft.text("optimizer_type"):
            name, key = optimizer, flag
    recipe.optimizer(draft, key, name, "optimizer_args.", scales=True)
    schedule = draft.text("lr_scheduler", "constant").lower()
    is_relative = name.lower() == "adafactor" and (
        draft.flag("optimizer_args.relative_step", True) or draft.flag("optimizer_args.warmup_init")
    )
    if is_relative:
        meaning = (
            "kohya's Adafactor sets its own rate (relative_step); here it has the default rate"
        )
        draft.retract("learning_rate", UNSUPPORTED, meaning)
    if draft.text("lr_scheduler_type") or is_relative:
        draft.put("schedule", "constant")
        draft.mark(
            UNSUPPORTED,
            "another schedule takes its place there; the rate is constant",
            "lr_scheduler",
        )
    elif ours := _SCHEDULES.get(schedule):
        draft.put(
            "schedule", ours, "lr_scheduler", why="the nearest curve" if ours != schedule else ""
        )
    else:
        draft.put("schedule", "cosine" if "cosine" in schedule else "constant")
        draft.mark(
            UNSUPPORTED, f"the schedule is {draft.values['schedule']} instead", "lr_scheduler"
        )
    key = "lr_scheduler_num_cycles"
    draft.mark(IDLE, "there is one cycle", key)
    if draft.values["schedule"] == "cosine" and "restarts" in schedule and draft.count(key) > 1:
        draft.put("restarts", draft.count(key) - 1, key, why="the cycles after the first")
    warmup = draft.number(key := "lr_warmup_steps")
    if schedule == "constant":
        draft.mark(IDLE, "kohya's constant schedule has no warm-up", key)
    elif warmup >= 1 and draft.flag("multi_gpu") and (gpus := draft.count("num_processes")) > 1:
        draft.put("warmup_steps", math.ceil(warmup / gpus), key, why="each GPU counts a step there")
    elif not 0 < warmup < 1:
        draft.carry("warmup_steps", key, 0)
    elif steps:
        draft.put("warmup_steps", int(warmup * steps), key, why=f"that share of {steps:,} steps")
    else:
        draft.mark(
            UNSUPPORTED, "no pictures were found to count the steps by; set warmup_steps", key
        )


def _cadence(draft: Translation, ours: str, start: str, epoch: int) -> None:
    steps, epochs = f"{start}_steps", f"{start}_epochs"
    draft.mark(IDLE, OFF, steps, epochs)
    by_epochs = draft.number(epochs) and not (ours == "checkpoint_every" and draft.number(steps))
    if draft.number(steps) and draft.number(epochs):
        draft.mark(UNSUPPORTED, f"{ours} is one number, which the other key gives", steps, epochs)
    if by_epochs and epoch:
        draft.put(
            ours, draft.number(epochs) * epoch, epochs, why=f"an epoch is {epoch:,} steps now"
        )
    elif by_epochs:
        draft.mark(UNSUPPORTED, f"no pictures were found to count an epoch by; set {ours}", epochs)
    elif draft.number(steps):
        draft.carry(ours, steps, 0)
    elif ours == "preview_every":
        draft.put(ours, 0)


def _sample_prompts(draft: Translation) -> None:
    text = draft.text(key := "sample_prompts")
    draft.mark(IDLE, OFF, key)
    if re.fullmatch(r".*\.(txt|toml|json)", text, re.I):
        try:
            file = draft.path(key)
            text = (
                read_config_text(file)
                if file and file.suffix.lower() == ".txt" and file.is_file()
                else ""
            )
        except ValueError:
            text = ""
        draft.mark(UNSUPPORTED, "no .txt file of prompts could be read; set preview_prompts", key)
    lines = (line.split(" --")[0].strip() for line in text.splitlines())
    if texts := [line for line in lines if line and not line.startswith("#")]:
        recipe.prompts(draft, texts, key, why="up to 16, without options such as --w and --n")


def _network(draft: Translation, family: str, module: str) -> None:
    if not module and draft.get("network_dim") is None:
        draft.notes.append(f"this config has no network; {recipe.FULL}")
        if draft.values["optimizer"] != "prodigy":
            draft.retract("learning_rate", UNSUPPORTED, recipe.FULL)
        return
    recipe.optional_place(draft, "start_from", "network_weights")
    algorithm = draft.text("network_args.algo", "lora").lower()
    is_lora = re.fullmatch(r"|networks\.lora(_(flux|sd3|lumina|anima))?|lycoris\.kohya", module)
    keys = "network_module", "network_args.algo"
    if not draft.flag("network_train_unet_only"):
        draft.notes.append(f"this config trains the text encoder too; {recipe.TEXT_ENCODER}")
        draft.mark(UNSUPPORTED, recipe.TEXT_ENCODER, "network_train_unet_only")
    else:
        draft.mark(
            IDLE, "only the denoiser is trained", "network_train_unet_only", "text_encoder_lr"
        )
    if not is_lora or algorithm not in ("lora", "locon"):
        draft.mark(UNSUPPORTED, recipe.NOT_LORA, *keys)
        meaning = "is for another adapter type; Tunebook's own rank, alpha and layers are used"
        draft.mark(UNSUPPORTED, meaning, "network_dim", "network_alpha", "dim_from_weights")
        return
    draft.mark(IDLE, "there is no starting adapter", "dim_from_weights")
    if "start_from" in draft.values:
        meaning = "the adapter in start_from gives the layers, rank and alpha"
        draft.mark(TRANSLATED, meaning, *keys, "network_dim", "network_alpha", "dim_from_weights")
        return
    draft.put("rank", rank := draft.count("network_dim", 4), "network_dim")
    draft.put("alpha", draft.number("network_alpha", 1) or rank, "network_alpha")
    if family == "other":
        draft.mark(UNSUPPORTED, "is for a model that Tunebook does not train", *keys)
        return
    blocks = draft.text("network_args.train_blocks")
    stacks = {"double": ["transformer_blocks"], "single": ["single_transformer_blocks"]}
    targets = recipe.targets(family, stacks.get(blocks, ()))
    why, sources = "the layers that kohya trains, which are more than attention", list(keys)
    if family == "flux":
        sources += ["network_args.train_blocks", "network_args.split_qkv"]
        why += "; q, k and v have a LoRA each, as with split_qkv"
    elif draft.number(key := "network_args.conv_dim"):
        sources += [key, "network_args.conv_alpha"]
        targets += recipe.convolutions(
            draft.count(key), draft.number(sources[-1], 1) or draft.count(key)
        )
    draft.put("targets", targets, *sources, why=why)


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


def translate_gui(draft: Translation, values: dict[str, Any]) -> None:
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
    if _MODULES.get(lora_type, "").startswith("networks"):
        idle["is for other adapter types"] = _OTHER_TYPES
    idle["another key takes its place"] = f"epoch lr_warmup noise_offset_type {' '.join(_RENAMED)}"
    if draft.get("lr_scheduler_num_cycles") is None and "restarts" in draft.text("lr_scheduler"):
        draft.theirs["lr_scheduler_num_cycles"] = draft.count("epoch")
    if noise := draft.text("noise_offset_type"):  # the GUI passes on only the chosen kind
        unused = "noise_offset" if noise == "Multires" else "multires_noise_iterations"
        draft.theirs |= dict.fromkeys({unused} & draft.theirs.keys(), 0)
    for model, box in (("sdxl", "sdxl"), ("flux1", "flux1_checkbox")):
        if draft.flag(box):
            rename(f"{model}_cache_text_encoder_outputs", "cache_text_encoder_outputs")
    if not draft.flag("flux1_checkbox"):
        draft.theirs |= dict.fromkeys({"fp8_base_unet"} & draft.theirs.keys(), False)
    if draft.text("image_folder") and not draft.text("caption_extension"):
        draft.theirs["caption_extension"] = ".txt"
    unpack(draft, "additional_parameters", "")
    for key in ("optimizer_args", "network_args"):
        unpack(draft, key, f"{key}.")
    for key, script_key in _RENAMED.items():
        rename(key, script_key)
    rename("LoRA_type", "network_module", _MODULES.get(lora_type, lora_type))
    # The GUI counts steps from `epoch` only where it counts the pictures itself.
    if not draft.get("dataset_config") and not draft.number("max_train_steps"):
        rename("epoch", "max_train_epochs")
    if percent := draft.number("lr_warmup"):
        rename("lr_warmup", "lr_warmup_steps", min(percent / 100, 0.999999))
    if draft.number("unet_lr") and not draft.number("text_encoder_lr"):
        rename("text_encoder_lr", "network_train_unet_only", True)
    for model in (other for other in _OTHER_MODELS if draft.flag(f"{other}_checkbox")):
        rename(f"{model}_checkbox", "model_type", model)
        draft.mark(UNSUPPORTED, f"Tunebook does not train {model}", "model_type")
    draft.sort_rest(idle, IDLE)
    for key in (key for word, keys in _NETWORK_ARGS.items() if word in lora_type for key in keys):
        rename(key, f"network_args.{key}")
    _translate_keys(draft)

    # The report is in the file's own words.
    draft.fates = {names.get(key, key): fate for key, fate in draft.outcome().items()}
    draft.fates |= dict.fromkeys(displaced, (IDLE, OFF))
    draft.theirs, draft.twins = dict.fromkeys(draft.fates), {}
    draft.sources = {ours: [names.get(k, k) for k in keys] for ours, keys in draft.sources.items()}
