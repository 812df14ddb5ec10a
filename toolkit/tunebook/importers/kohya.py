"""kohya's training TOML and its dataset TOML, as Config values."""

import math
import re
import shlex
from typing import Any

from tunebook.importers import kohya_data, kohya_network, recipe
from tunebook.importers.translation import (
    IDLE,
    OFF,
    TRANSLATED,
    UNSUPPORTED,
    Translation,
    flatten,
    read_config_text,
)

# Our key: theirs, and their default.
_TRAINING: dict[str, tuple[str, Any]] = {
    "max_grad_norm": ("max_grad_norm", 1),
    "min_snr_gamma": ("min_snr_gamma", 0),
    "seed": ("seed", 0),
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
    recipe.T5: "t5xxl_lr train_t5xxl",
    recipe.DENOISER: "network_train_text_encoder_only",
    "a text encoder that trains does so until the last step": "stop_text_encoder_training*",
    "the adapter is trained without this option, so the result will differ": """dora_wd use_cp
        use_tucker use_scalar decompose_both factor=-1 train_norm
        rescaled constrain bypass_mode rank_dropout_scale train_on_input unit=1
        wd_on_output=true rs_lora unbalanced_factorization full_matrix""",
    recipe.FULL: """token_string init_word num_vectors_per_token template weights
        learning_rate_te* train_text_encoder text_encoder_lr""",
    recipe.DROPOUT: "network_dropout dropout rank_dropout module_dropout scale_weight_norms ggpo_*",
    recipe.LAYERS: """*block_dims *block_alphas conv_dims conv_alphas *_lr_weight block_lr*
        loraplus_* *_attn_dim *_mlp_dim *_mod_dim single_dim in_dims train_*_block_indices=all
        network_reg_* preset=full LyCORIS_preset=full network_multiplier=1 train_blocks=all
        conv_dim conv_alpha""",
    recipe.NOISE: f"""{_FLOW} multires_noise_* adaptive_noise_scale noise_offset_random_strength
        ip_noise_gamma* zero_terminal_snr min_timestep max_timestep=1000|0 loss_type=l2 huber_*
        debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss
        guidance_scale""",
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
    recipe.RECORDS: """save_model_as=safetensors save_precision=float save_*
        logging_dir log_* wandb_* use_wandb huggingface_* async_upload
        metadata_* no_metadata training_comment output_config config_file use_safetensors
        mem_eff_save validate_every_n_* validation_seed max_validation_steps debug_dataset
        console_log_* verbose train_dir""",
    recipe.SPEED: """*cache_* torch_compile dynamo_backend=no dynamo_* full_?p16 full_bf16
        *_data_loader_* vae_batch_size *text_encoder_batch_size lowram lowvram highvram
        *fused_* cpu_offload_checkpointing split_mode *_blocks_to_swap disable_mmap_* ddp_*
        deepspeed zero* offload_* gpu_ids main_process_port num_cpu_threads_per_process
        num_machines=1 extra_accelerate_launch_args t5xxl_d* use_latent_files=no batch_size""",
}
_AS_OURS = {
    recipe.CACHED: "cache_latents* *cache_text_encoder_outputs*",
    "the VAE is always in float32": "*no_half_vae",
    "attention is always torch's own memory-efficient kind": "xformers sdpa mem_eff_attn",
}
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
    translate_keys(draft, is_training)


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


def translate_keys(draft: Translation, is_training: bool = True) -> None:
    """Translates flat keys under sd-scripts' names."""
    module = draft.text("network_module")
    other = re.search("sd3|lumina|hunyuan|anima|chroma", f"{module} {draft.text('model_type')}")
    is_flux = "flux" in module or draft.get("model_type") == "flux" or draft.get("flux1_checkbox")
    family = "other" if other else "flux" if is_flux else "unet"
    folders, passes = kohya_data.translate(draft, is_training)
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
        kohya_network.translate(draft, family, module)
    else:
        draft.notes.append("a dataset config has no training settings, so those are Tunebook's own")
    recipe.drop_unsuited(draft, family if is_training else None)
    idle = {"the model's own files say this": _MODEL_KINDS}
    if family == "unet":
        idle["is for other model families"] = f"{_FLOW} {_FLOW_PARTS} {_FLOW_TEXT} guidance_scale"
        idle["is for other model families"] += " blocks_to_swap"
    else:
        idle["kohya applies this only to SD and SDXL"] = f"{_UNET_ONLY} max_token_length"
    if draft.text("loss_type", "l2") == "l2":
        idle["the loss is l2"] = "huber_*"
    if not draft.number("multires_noise_iterations"):
        idle["there is no multires noise"] = "multires_noise_discount"
    if not draft.number("ip_noise_gamma"):
        idle["there is no input perturbation"] = "ip_noise_gamma_random_strength"
    if draft.values.get("preview_every") == 0:
        idle["no samples are drawn"] = "sample_sampler"
    if not draft.flag("torch_compile"):
        idle["nothing is compiled"] = "dynamo_mode"
    draft.sort_rest(idle | _AS_OURS, IDLE)
    draft.sort_rest(_LEFT_OUT)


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
        _flow(draft)
    _clip_skip(draft, family)
    if draft.text("training_comment"):
        draft.carry("notes", "training_comment", "")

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
    _sample_prompts(draft, family)


def _flow(draft: Translation) -> None:
    """Marks the settings of FLUX.1's objective that are the same as ours."""
    sampling = draft.text("timestep_sampling")
    if not sampling:
        draft.notes.append(f"timestep_sampling is not set; {recipe.NOISE}")
    if sampling == "flux_shift" and "guidance" in draft.values:  # schnell has no shift here
        draft.mark(TRANSLATED, "these are Tunebook's own timesteps", "timestep_sampling")
        draft.mark(IDLE, "the picture's size gives the shift", "discrete_flow_shift")
    if draft.text("model_prediction_type") == "raw":
        draft.mark(TRANSLATED, "this is Tunebook's own prediction", "model_prediction_type")


def _clip_skip(draft: Translation, family: str) -> None:
    if family != "unet" or kohya_network.is_sdxl(draft):
        draft.mark(IDLE, "kohya reads it only for SD 1 and 2", "clip_skip")
    elif draft.count("clip_skip") == 1:
        draft.mark(IDLE, "the text encoder's last layer is used anyway", "clip_skip")
    else:
        draft.carry("clip_skip", "clip_skip", 0)


def _optimizer(draft: Translation, steps: int) -> None:
    key = "unet_lr" if draft.number("unet_lr") else "learning_rate"
    draft.mark(IDLE, "the other learning rate is the denoiser's", "unet_lr", "learning_rate")
    if (
        draft.theirs.get("unet_lr") is not None and draft.number("unet_lr") == 0
    ):  # which kohya skips
        draft.mark(UNSUPPORTED, recipe.DENOISER, "unet_lr")
    draft.carry("learning_rate", key, 2e-6)
    name, key = draft.text("optimizer_type", "AdamW"), "optimizer_type"
    for flag, optimizer in (("use_8bit_adam", "AdamW8bit"), ("use_lion_optimizer", "Lion")):
        draft.mark(IDLE, OFF, flag)
        if draft.flag(flag) and not draft.text("optimizer_type"):
            name, key = optimizer, flag
    is_relative = name.lower() == "adafactor" and (
        draft.flag("optimizer_args.relative_step", True) or draft.flag("optimizer_args.warmup_init")
    )
    if is_relative and "optimizer_args.relative_step" in draft.theirs:
        draft.theirs["optimizer_args.relative_step"] = True  # warmup_init turns it on there
    recipe.optimizer(draft, key, name, "optimizer_args.", recipe.LIBRARY_ARGS)
    if is_relative:
        meaning = "with relative_step, Adafactor sets its own rate"
        draft.retract("learning_rate", IDLE, meaning)
        draft.put("schedule", "constant")
        draft.put("warmup_steps", 0)
        draft.sort_rest({meaning: "lr_scheduler* lr_warmup_steps lr_decay_steps"}, IDLE)
    else:
        _schedule(draft, steps)


def _schedule(draft: Translation, steps: int) -> None:
    schedule = draft.text("lr_scheduler", "constant").lower()
    if draft.text("lr_scheduler_type"):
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


def _sample_prompts(draft: Translation, family: str) -> None:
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
    lines = [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    if not lines:
        return
    samples = [recipe.sample(line) for line in lines]
    why = "up to 16, without options such as --w and --d"
    recipe.prompts(draft, [prompt for prompt, _ in samples], key, why=why)
    options = {"s": "preview_steps", "g" if family == "flux" else "l": "preview_guidance"}
    for option, ours in (options | {"n": "negative_prompt"}).items():
        recipe.sample_option(draft, ours, f"{key} --{option}", [o.get(option) for _, o in samples])
    if family == "flux":
        draft.retract("negative_prompt", UNSUPPORTED, "FLUX.1 is drawn without a second pass here")
