"""kohya's training TOML, its dataset TOML and its GUI's JSON, as Config values."""

import math
import os
import re
import shlex
from pathlib import Path
from typing import Any

from tunebook.importers import recipe, translation
from tunebook.importers.recipe import Folder
from tunebook.importers.translation import (
    IDLE,
    OFF,
    TRANSLATED,
    UNSUPPORTED,
    Translation,
    as_number,
    is_off,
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


def from_toml(job: Translation, values: dict[str, Any]) -> None:
    """Translates a training config, whose sections are only for show, or a dataset config."""
    own = {k: v for k, v in values.items() if k in ("general", "datasets") and "datasets" in values}
    for section, each in values.items():
        if section not in own:
            is_section = each and isinstance(each, dict)
            for key, value in translation.flatten(each if is_section else {section: each}).items():
                if key in job.theirs:
                    job.theirs[earlier := f"{key} (before {section})"] = job.theirs[key]
                    job.mark(IDLE, "a later section sets it again", earlier)
                job.theirs[key] = value
    is_training = bool(job.theirs)
    job.theirs |= translation.flatten(own)
    for key in ("optimizer_args", "network_args"):
        unpack(job, key, f"{key}.")
    translate(job, is_training)


def unpack(job: Translation, key: str, prefix: str) -> None:
    """Makes a key of each `name=value`, or `--name value`, in a list or a line of arguments."""
    given = job.get(key, [])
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
            job.mark(UNSUPPORTED, "could not be read as arguments, and is left out", key)
            return
    if found:
        del job.theirs[key]
    job.mark(IDLE, OFF, key)
    job.theirs |= {name: " ".join(words).strip() or True for name, words in found.items()}


def translate(job: Translation, is_training: bool = True) -> None:
    """Translates flat keys under sd-scripts' names."""
    module = job.text("network_module")
    other = re.search("sd3|lumina|hunyuan|anima|chroma", f"{module} {job.text('model_type')}")
    is_flux = "flux" in module or job.get("model_type") == "flux" or job.get("flux1_checkbox")
    family = "other" if other else "flux" if is_flux else "unet"
    folders, passes = _data(job, is_training)
    if job.count_examples(job, "class_data") == 0:
        job.retract("class_data", IDLE, "holds no class picture that kohya would take")
        job.values["subsets"] = [each for each in job.values["subsets"] if "is_class" not in each]
    trained = (job.count_examples(job, "data") or 0) * (1 - job.values.get("held_out_share", 0))
    examples = math.ceil(trained) * len(job.values.get("resolutions", [1])) // passes
    recipe.model(job, "pretrained_model_name_or_path", other[0] if other else "")
    recipe.out(job, "output_dir", "output_name")
    size = recipe.shared(job, folders, "batch_size") if folders[0].scopes[0] else ""
    if size not in job.theirs or size == "batch_size":
        size = "train_batch_size"
    else:
        job.mark(IDLE, "the dataset's batch_size takes its place", "train_batch_size")
    times = job.count("gradient_accumulation_steps")
    times *= job.count("num_processes") if job.flag("multi_gpu") else 1
    keys = size, "gradient_accumulation_steps", "num_processes", "multi_gpu"
    recipe.batch(job, job.count(size), times, *keys)
    if is_training:
        _training(job, family, job.count(size) * times, examples, passes)
        _network(job, family, module)
    else:
        job.notes.append("a dataset config has no training settings, so those are Tunebook's own")
    recipe.drop_unsuited(job, family if is_training else None)
    idle = {"the model's own files say this": _MODEL_KINDS}
    if family == "unet":
        idle["is for other model families"] = f"{_FLOW} {_FLOW_PARTS} {_FLOW_TEXT} guidance_scale"
        idle["is for other model families"] += " blocks_to_swap"
    else:
        idle["kohya applies this only to SD and SDXL"] = _UNET_ONLY
    if job.text("loss_type", "l2") == "l2":
        idle["the loss is l2"] = "huber_*"
    if not job.number("multires_noise_iterations"):
        idle["there is no multires noise"] = "multires_noise_discount"
    job.sort_rest(idle, IDLE)
    job.sort_rest(_LEFT_OUT)


def _subsets(job: Translation) -> list[Folder]:
    """Returns the folders of the dataset config, which is read first if it is another file."""
    key = "dataset_config"
    if job.text(key):
        file = job.path(key)
        if file and file.is_file():
            try:
                if not translation.is_kohyas_dataset(values := translation.parse_config(file)):
                    raise ValueError("is not a dataset config of kohya's, which has subsets")
                flat = translation.flatten(values)
            except ValueError as error:
                raise ValueError(f"{key}: {file}: {error}") from None
            for name, value in flat.items():
                job.theirs[
                    name if name.startswith(("general.", "datasets[")) else f"{key}.{name}"
                ] = value
            job.mark(TRANSLATED, "its keys are read too", key)
        else:
            job.mark(UNSUPPORTED, "was not found, so its folders and settings are missing", key)
            job.to_fill[key] = "was not found; correct it in their config, and import again"
    else:
        job.mark(IDLE, OFF, key)
    found = (re.match(r"(datasets\[\d+\]\.)subsets\[\d+\]\.", name) for name in job.theirs)
    scopes = dict.fromkeys((each[0], each[1], "general.", "") for each in found if each)
    folders, seen = [], set()
    for folder in (Folder(f"{own[0]}image_dir", own) for own in scopes):
        source = folder.scopes[0] + "metadata_file"
        place = folder.scopes[1], job.text(source) or job.text(folder.key)
        if job.number(_repeats_key(job, folder), 1) < 1 or place in seen:
            own = (key for key in job.theirs if key.startswith(folder.scopes[0]))
            job.mark(IDLE, "kohya skips a subset that has 0 repeats or is listed twice", *own)
        else:
            folders.append(folder)
            seen.add(place)
    if scopes and not folders:
        raise ValueError("datasets: every subset has 0 repeats")
    return folders


def _data(job: Translation, is_training: bool) -> tuple[list[Folder], int]:
    """Returns the folders that are trained on, and how many of kohya's epochs make one of ours."""
    if job.text("dataset_class"):
        raise ValueError("dataset_class: its code chooses the data, so it cannot be imported")
    every = _subsets(job) or _command_line_folders(job)
    classes = [each for each in every if _is_class(job, each)]
    if not (folders := [each for each in every if each not in classes]):
        raise ValueError("datasets: has only class pictures (is_reg), and none to train on")
    every = folders + classes
    sizes = {each: _size(job, each) for each in folders}
    sides = {round(math.sqrt(width * height)) for width, height in sizes.values()}
    names = recipe.home(job, "data", folders)
    names += recipe.home(job, "class_data", classes) if classes else []
    job.mark(TRANSLATED, "subsets", *(each.scopes[0] + "is_reg" for each in every))

    keys = [each.setting(job, "resolution") for each in folders]
    if job.flag(buckets := recipe.shared(job, folders, "enable_bucket")) or len(sides) > 1:
        recipe.resolutions(job, list(sides), *keys, buckets)
    else:
        job.put("resolution", list(sizes[folders[0]]), *keys, buckets, why="one size, no buckets")
    recipe.carry_shared(job, folders, _DATA)
    if share := job.values.get("held_out_share"):
        why = "as many pictures, but Tunebook chooses which"
        job.put("held_out_share", share, *job.sources["held_out_share"], why=why)
    if job.number(key := recipe.shared(job, folders, "prior_loss_weight"), 1) != 1:
        job.carry("prior_weight", key, 1)
    job.sort_rest({OFF: "prior_loss_weight=1"}, IDLE)
    _drop_other_tags(job, folders)

    tables = [_subset(job, each, name) for each, name in zip(every, names, strict=True)]
    passes = recipe.subsets(job, "kohya", tables, len(sides))
    if any(table.get("wildcards") for table in tables):
        job.put("caption_variants", True)
    if job.flag("masked_loss", not is_training):
        recipe.partner(job, "masks", folders, "conditioning_data_dir")
        job.mark(TRANSLATED, "masks", *["masked_loss"] * ("masks" in job.values))
    shared = [*(theirs for theirs, _ in _DATA.values()), "resolution", "enable_bucket"]
    scopes = {scope for each in classes for scope in each.scopes[:2] if scope}
    own = {scope + name for scope in scopes for name in (*shared, "batch_size")}
    job.mark(UNSUPPORTED, "class pictures follow the subject's settings", *own - job.fates.keys())
    unused = [*shared, *_TAG_SEPARATORS, _CAPTION_EDITS, "caption_exten?ion class_tokens in_json"]
    unused.append("num_repeats dataset_repeats train_data_dir reg_data_dir")
    job.sort_rest(
        {"another key takes its place, or kohya does not read it": " ".join(unused)}, IDLE
    )
    return folders, passes


def _command_line_folders(job: Translation) -> list[Folder]:
    """Returns the folders of a config that has no dataset config, or one that was not found."""
    if job.text("dataset_config"):
        return [Folder("dataset_config.image_dir", ("",))]
    if job.text("image_folder"):  # for which the GUI's fine-tuning writes a metadata file
        return [Folder("image_folder", ("",))]
    folders = [Folder("train_data_dir", ("",))]
    if job.text("reg_data_dir") and not job.text("in_json"):
        folders.append(Folder("reg_data_dir", ("",)))
    return folders


def _is_class(job: Translation, folder: Folder) -> bool:
    return folder.key == "reg_data_dir" or job.flag(folder.scopes[0] + "is_reg")


def _repeats_key(job: Translation, folder: Folder) -> str:
    key = folder.setting(job, "num_repeats")
    return key if key != "num_repeats" else "dataset_repeats"


def _subset(job: Translation, folder: Folder, name: str) -> dict[str, Any]:
    """Returns the table for one of their folders, which is at `name` within ours."""
    table: dict[str, Any] = {"folder": name, "is_class": _is_class(job, folder), "repeats": 1}
    is_listed = bool(folder.scopes[0])
    if job.text(key := folder.scopes[0] + "metadata_file" if is_listed else "in_json"):
        table["metadata_file"] = _metadata_file(job, key)
    else:
        table["numbered"] = folder.key in ("train_data_dir", "reg_data_dir")
        has_typo = job.get("caption_extention") and folder.setting(job, _ENDING) == _ENDING
        key = "caption_extention" if has_typo else _ENDING
        table[_ENDING] = recipe.subset_setting(job, folder, key, ".caption")
        if is_listed:
            table["prompt"] = recipe.subset_setting(job, folder, "class_tokens")
    if not table.get("numbered"):
        table["repeats"] = job.count(key := _repeats_key(job, folder))
        job.mark(TRANSLATED, "subsets", key)
    if _caches_captions(job):  # as they are written, so none of the rest is ever done to them
        return table
    for key in ("caption_prefix", "caption_suffix"):
        table[key] = recipe.subset_setting(job, folder, key)
    table["wildcards"] = job.flag(key := folder.setting(job, "enable_wildcard"))
    job.mark(TRANSLATED, "subsets", key)
    has_tags = job.flag(folder.setting(job, "shuffle_caption"))
    has_tags |= bool(job.number(folder.setting(job, "caption_tag_dropout_rate")))
    keys = _TAG_SEPARATORS if has_tags else _TAG_SEPARATORS[:1]
    separators = (recipe.subset_setting(job, folder, key) for key in keys)
    return table | {"tag_separators": [each for each in separators if each]}


def _caches_captions(job: Translation) -> bool:
    return job.flag("cache_text_encoder_outputs") or job.flag("cache_text_encoder_outputs_to_disk")


def _metadata_file(job: Translation, key: str) -> str:
    """Returns the path of a metadata file from `data`."""
    job.mark(TRANSLATED, "subsets", key)
    file, data = job.path(key), job.values["data"]
    if file and isinstance(data, Path):
        if not file.exists():
            job.to_fill["subsets"] = f"{file} was not found"
        if file.is_relative_to(data):
            return str(file.relative_to(data))
        return os.path.relpath(file.resolve(), data.resolve())
    job.to_fill["subsets"] = "give each metadata_file, by its path from `data`"
    return recipe.PLACEHOLDER


def _drop_other_tags(job: Translation, folders: list[Folder]) -> None:
    """Takes back shuffling and dropping if kohya's tags are not just what commas divide."""
    for folder in folders:
        separators = [job.text(folder.setting(job, key)) for key in _TAG_SEPARATORS]
        if any(separators) or job.text(folder.setting(job, "caption_separator"), ",") != ",":
            for ours in ("shuffle_tags", "tag_dropout"):
                job.retract(ours, UNSUPPORTED, "separators group the tags there; here they stay")


def _size(job: Translation, folder: Folder) -> tuple[int, int]:
    value = job.get(key := folder.setting(job, "resolution"), 512)
    parts = [
        as_number(each) for each in (value if isinstance(value, list) else str(value).split(","))
    ]
    sides = [each for each in parts if isinstance(each, int) and 0 < each < 10**6]
    if len(sides) != len(parts) or len(sides) not in (1, 2):
        raise ValueError(f"{key}: should be a side, or a width and a height")
    return sides[0], sides[-1]


def _training(job: Translation, family: str, whole: int, examples: int, passes: int) -> None:
    for ours, (theirs, default) in _TRAINING.items():
        job.carry(ours, theirs, default)
    if family == "unet":
        recipe.prediction(job, "v_parameterization", job.flag("v2"))
        job.carry("noise_offset", "noise_offset", 0)
        if job.flag("noise_offset_random_strength") or job.number("adaptive_noise_scale"):
            job.retract("noise_offset", UNSUPPORTED, "its strength varies there; none is added")
    else:
        job.carry("offloaded_blocks", "blocks_to_swap", 0)
    key = "gradient_checkpointing"
    job.put(key, job.flag(key), key)
    precision = job.text("mixed_precision", "no").lower()
    job.put("precision", recipe.PRECISIONS.get(precision, precision), "mixed_precision")
    if job.flag("fp8_base") or job.flag("fp8_base_unet"):
        job.put("quantize", 8, "fp8_base", "fp8_base_unet", why="8-bit integers, and not floats")
    job.sort_rest({OFF: "fp8_base*"}, IDLE)
    if family == "flux":
        job.carry("guidance", "guidance_scale", 3.5)
        if "schnell" in str(job.values["model"]).lower():
            job.retract("guidance", IDLE, "schnell is told no guidance")
        job.notes += [f"timestep_sampling is not set; {recipe.NOISE}"] * (
            not job.get("timestep_sampling")
        )

    # kohya fills each epoch up with as many class pictures as there are others.
    has_classes = "class_data" in job.values
    epoch = math.ceil(examples * (1 + has_classes) / whole)  # in steps, or 0 if that is unknown
    if epochs := job.number("max_train_epochs"):
        is_doubled = has_classes and whole % 2 == 1
        why = "as many steps as there, where class pictures double an epoch" * is_doubled
        ours = epochs * (1 + is_doubled)
        if passes > 1:
            ours, why = ours / passes, "as many steps as there, with each folder at every size"
        job.put("epochs", ours, "max_train_epochs", why=why)
        job.mark(IDLE, "the epochs take its place", "max_train_steps")
    else:
        job.put("steps", job.count("max_train_steps", 1600), "max_train_steps")
        job.mark(IDLE, OFF, "max_train_epochs")
    _optimizer(job, epochs * epoch if epochs else job.values["steps"])
    _cadence(job, "checkpoint_every", "save_every_n", epoch)
    _cadence(job, "preview_every", "sample_every_n", epoch)
    _sample_prompts(job)


def _optimizer(job: Translation, steps: int) -> None:
    key = "unet_lr" if job.number("unet_lr") else "learning_rate"
    job.mark(IDLE, "the other learning rate is the denoiser's", "unet_lr", "learning_rate")
    job.carry("learning_rate", key, 2e-6)
    name, key = job.text("optimizer_type", "AdamW"), "optimizer_type"
    for flag, own in (("use_8bit_adam", "AdamW8bit"), ("use_lion_optimizer", "Lion")):
        job.mark(IDLE, OFF, flag)
        if job.flag(flag) and not job.text("optimizer_type"):
            name, key = own, flag
    recipe.optimizer(job, key, name, "optimizer_args.", scales=True)
    schedule = job.text("lr_scheduler", "constant").lower()
    is_relative = name.lower() == "adafactor" and (
        job.flag("optimizer_args.relative_step", True) or job.flag("optimizer_args.warmup_init")
    )
    if is_relative:
        meaning = (
            "kohya's Adafactor sets its own rate (relative_step); here it has the default rate"
        )
        job.retract("learning_rate", UNSUPPORTED, meaning)
    if job.text("lr_scheduler_type") or is_relative:
        job.put("schedule", "constant")
        job.mark(
            UNSUPPORTED,
            "another schedule takes its place there; the rate is constant",
            "lr_scheduler",
        )
    elif ours := _SCHEDULES.get(schedule):
        job.put("schedule", ours, "lr_scheduler", why="the nearest curve" * (ours != schedule))
    else:
        job.put("schedule", "cosine" if "cosine" in schedule else "constant")
        job.mark(UNSUPPORTED, f"the schedule is {job.values['schedule']} instead", "lr_scheduler")
    key = "lr_scheduler_num_cycles"
    job.mark(IDLE, "there is one cycle", key)
    if job.values["schedule"] == "cosine" and "restarts" in schedule and job.count(key) > 1:
        job.put("restarts", job.count(key) - 1, key, why="the cycles after the first")
    warmup = job.number(key := "lr_warmup_steps")
    if schedule == "constant":
        job.mark(IDLE, "kohya's constant schedule has no warm-up", key)
    elif warmup >= 1 and job.flag("multi_gpu") and (gpus := job.count("num_processes")) > 1:
        job.put("warmup_steps", math.ceil(warmup / gpus), key, why="each GPU counts a step there")
    elif not 0 < warmup < 1:
        job.carry("warmup_steps", key, 0)
    elif steps:
        job.put("warmup_steps", int(warmup * steps), key, why=f"that share of {steps:,} steps")
    else:
        job.mark(UNSUPPORTED, "no pictures were found to count the steps by; set warmup_steps", key)


def _cadence(job: Translation, ours: str, start: str, epoch: int) -> None:
    steps, epochs = f"{start}_steps", f"{start}_epochs"
    job.mark(IDLE, OFF, steps, epochs)
    by_epochs = job.number(epochs) and not (ours == "checkpoint_every" and job.number(steps))
    if job.number(steps) and job.number(epochs):
        job.mark(UNSUPPORTED, f"{ours} is one number, which the other key gives", steps, epochs)
    if by_epochs and epoch:
        job.put(ours, job.number(epochs) * epoch, epochs, why=f"an epoch is {epoch:,} steps now")
    elif by_epochs:
        job.mark(UNSUPPORTED, f"no pictures were found to count an epoch by; set {ours}", epochs)
    elif job.number(steps):
        job.carry(ours, steps, 0)
    elif ours == "preview_every":
        job.put(ours, 0)


def _sample_prompts(job: Translation) -> None:
    text = job.text(key := "sample_prompts")
    job.mark(IDLE, OFF, key)
    if re.fullmatch(r".*\.(txt|toml|json)", text, re.I):
        try:
            file = job.path(key)
            text = (
                translation.read_config_text(file)
                if file and file.suffix.lower() == ".txt" and file.is_file()
                else ""
            )
        except ValueError:
            text = ""
        job.mark(UNSUPPORTED, "no .txt file of prompts could be read; set preview_prompts", key)
    lines = (line.split(" --")[0].strip() for line in text.splitlines())
    if texts := [line for line in lines if line and not line.startswith("#")]:
        recipe.prompts(job, texts, key, why="up to 16, without options such as --w and --n")


def _network(job: Translation, family: str, module: str) -> None:
    if not module and job.get("network_dim") is None:
        job.notes.append(f"this config has no network; {recipe.FULL}")
        if job.values["optimizer"] != "prodigy":
            job.retract("learning_rate", UNSUPPORTED, recipe.FULL)
        return
    recipe.optional_place(job, "start_from", "network_weights")
    algorithm = job.text("network_args.algo", "lora").lower()
    is_lora = re.fullmatch(r"|networks\.lora(_(flux|sd3|lumina|anima))?|lycoris\.kohya", module)
    keys = "network_module", "network_args.algo"
    if not job.flag("network_train_unet_only"):
        job.notes.append(f"this config trains the text encoder too; {recipe.TEXT_ENCODER}")
        job.mark(UNSUPPORTED, recipe.TEXT_ENCODER, "network_train_unet_only")
    else:
        job.mark(IDLE, "only the denoiser is trained", "network_train_unet_only", "text_encoder_lr")
    if not is_lora or algorithm not in ("lora", "locon"):
        job.mark(UNSUPPORTED, recipe.NOT_LORA, *keys)
        meaning = "is for another adapter type; Tunebook's own rank, alpha and layers are used"
        job.mark(UNSUPPORTED, meaning, "network_dim", "network_alpha", "dim_from_weights")
        return
    job.mark(IDLE, "there is no starting adapter", "dim_from_weights")
    if "start_from" in job.values:
        meaning = "the adapter in start_from gives the layers, rank and alpha"
        job.mark(TRANSLATED, meaning, *keys, "network_dim", "network_alpha", "dim_from_weights")
        return
    job.put("rank", rank := job.count("network_dim", 4), "network_dim")
    job.put("alpha", job.number("network_alpha", 1) or rank, "network_alpha")
    if family == "other":
        job.mark(UNSUPPORTED, "is for a model that Tunebook does not train", *keys)
        return
    blocks = job.text("network_args.train_blocks")
    stacks = {"double": ["transformer_blocks"], "single": ["single_transformer_blocks"]}
    targets = recipe.targets(family, stacks.get(blocks, ()))
    why, own = "the layers that kohya trains, which are more than attention", list(keys)
    if family == "flux":
        own += ["network_args.train_blocks", "network_args.split_qkv"]
        why += "; q, k and v have a LoRA each, as with split_qkv"
    elif job.number(key := "network_args.conv_dim"):
        own += [key, "network_args.conv_alpha"]
        targets += recipe.convolutions(job.count(key), job.number(own[-1], 1) or job.count(key))
    job.put("targets", targets, *own, why=why)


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


def translate_gui(job: Translation, values: dict[str, Any]) -> None:
    job.theirs = translation.flatten(values)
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
    unpack(job, "additional_parameters", "")
    for key in ("optimizer_args", "network_args"):
        unpack(job, key, f"{key}.")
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
    translate(job)

    # The report is in the file's own words.
    job.fates = {names.get(key, key): fate for key, fate in job.outcome().items()}
    job.fates |= dict.fromkeys(displaced, (IDLE, OFF))
    job.theirs, job.twins = dict.fromkeys(job.fates), {}
    job.sources = {ours: [names.get(k, k) for k in keys] for ours, keys in job.sources.items()}
