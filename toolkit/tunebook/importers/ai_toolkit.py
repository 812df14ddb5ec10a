"""ai-toolkit's job file, as Config values."""

import math
import re
from typing import Any

from tunebook.importers import lokr, recipe
from tunebook.importers.recipe import Folder
from tunebook.importers.translation import (
    AI_TOOLKIT_TRAINERS,
    IDLE,
    OFF,
    TRANSLATED,
    UNSUPPORTED,
    Translation,
    as_number,
    flatten,
    is_off,
)

_FAMILIES = {
    **dict.fromkeys(("sd1", "sd15", "sd2", "sdxl", "ssd", "vega"), "unet"),
    **dict.fromkeys(("flux", "flex1", "flux_kontext"), "flux"),
    **dict.fromkeys(("flux2_klein_4b", "flux2_klein_9b"), "flux2"),
    **dict.fromkeys(("qwen_image", "qwen_image_edit", "qwen_image_edit_plus"), "qwen-image"),
    **dict.fromkeys(("wan21", "wan21_i2v", "wan22_5b", "wan22_14b", "wan22_14b_i2v"), "wan"),
    "zimage": "z-image",
}
_FLAGS = {  # from before there was `arch`
    **{"is_v2": "sd2", "is_xl": "sdxl", "is_v3": "sd3"},
    **{
        f"is_{n}": n
        for n in ("flux", "ssd", "vega", "pixart", "pixart_sigma", "auraflow", "lumina2")
    },
}
# The published model behind each choice in its UI that a single file's header would not tell.
_PIPELINES = {
    "zimage:turbo": "Tongyi-MAI/Z-Image-Turbo",
    "flux_kontext": "black-forest-labs/FLUX.1-Kontext-dev",
    "qwen_image_edit": "Qwen/Qwen-Image-Edit",
    "qwen_image_edit_plus": "Qwen/Qwen-Image-Edit-2509",
    "qwen_image_edit_plus:2511": "Qwen/Qwen-Image-Edit-2511",
    "wan22_5b": "Wan-AI/Wan2.2-TI2V-5B-Diffusers",
    "wan21:1b": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
    "wan21:14b": "Wan-AI/Wan2.1-T2V-14B-Diffusers",
    "wan21_i2v:14b": "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers",
    "wan21_i2v:14b480p": "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers",
}
# Our key: theirs, and their default.
_TRAINING: dict[str, tuple[str, Any]] = {
    "max_grad_norm": ("train.max_grad_norm", 1),
    "min_snr_gamma": ("train.min_snr_gamma", 0),
    "noise_offset": ("train.noise_offset", 0),
    "gradient_checkpointing": ("train.gradient_checkpointing", True),
    "seed": ("training_seed", 0),
    "keep_checkpoints": ("save.max_step_saves_to_keep", 5),
    "preview_steps": ("sample.sample_steps", 20),
    "preview_guidance": ("sample.guidance_scale", 7),
}
_DATA: dict[str, tuple[str, Any]] = {
    "flip": ("flip_x", False),
    "shuffle_tags": ("shuffle_tokens", False),
    "keep_tags": ("keep_tokens", 0),
    "tag_dropout": ("token_dropout_rate", 0),
    "caption_dropout": ("caption_dropout_rate", 0),
}
_EPS = {"eps": 1e-6}  # which ai-toolkit gives to all of these, whatever the config says
_OPTIMIZER_ARGS = {
    **dict.fromkeys(("adamw", "adamw8bit"), _EPS),
    "prodigy": {**recipe.LIBRARY_ARGS["prodigy"], **_EPS},
}
_LEFT_OUT = {
    recipe.DENOISER: "train_unet=true",
    "both of SDXL's text encoders are used and trained": "use_text_encoder_?=true",
    recipe.FULL: """embedding.* embedding_lr adapter.* adapter_lr decorator.* train_text_encoder
        text_encoder_lr unet_lr""",
    recipe.OTHER_ADAPTER: "lorm.*",
    recipe.DROPOUT: "network.dropout *_kwargs.rank_dropout *_kwargs.module_dropout",
    recipe.LAYERS: """network_kwargs network_kwargs.* transformer_only=true all_layers conv
        conv_alpha *_if_contains split_multistage_loras=true""",
    "both experts are trained, each on its own timesteps": """train_high_noise=true
        train_low_noise=true switch_boundary_every""",
    recipe.SAMPLES: "network_multiplier=1 sample.* *_first_sample",
    recipe.NOISE: """timestep_type linear_timesteps* content_or_style=balanced loss_type=mse
        min_denoising_steps max_denoising_steps=999|1000 snr_gamma loss_target=noise do_cfg
        *noise_multiplier=1 bypass_guidance_embedding do_guidance_loss guidance_loss_*
        *differential_guidance* loss_multiplier=1 network_weight=1 use_feedback""",
    "the model's own output is not preserved in this way; `class_word` does a like job": """
        blank_prompt_preservation* inverted_mask_prior* prior_reg""",
    recipe.CAPTIONS: "random_triggers* replacements use_short_captions prompt_dropout_prob",
    recipe.CROPS: """random_crop random_scale scale=1 buckets=true bucket_tolerance flip_y augment*
        square_crop poi""",
    "only a folder of `masks` limits the loss, as it is": "alpha_mask invert_mask mask_min_value",
    "only an editing model takes controls, and none is generated": "control_path* controls",
    "clips are cut into windows at `fps`, without sound": """shrink_video_to_frames num_frames=1
        fps auto_frame_count do_audio audio_* do_i2v""",
    "no helper adapter is loaded, so a distilled model may lose its few-step sampling": """
        assistant_lora_path inference_lora_path""",
    recipe.PARTS: """vae_path lora_path refiner_* te_name_or_path unet_path model_paths*
        accuracy_recovery_adapter model_kwargs model_kwargs.*""",
    recipe.RESUME: "start_step",
    recipe.SCHEDULE: "lr_scheduler_params*",
    recipe.RECORDS: "save.* logging.* meta.* log_dir *log_every sqlite_db_path",
    recipe.SPEED: """cache_* low_vram quantize_te qtype* layer_offloading* auto_memory xformers sdp
        attention_backend unload_text_encoder *compile* num_workers prefetch_factor model.*dtype
        te_device vae_device split_model_* text_encoder_bits=16 quantize_kwargs*""",
}


def translate(draft: Translation, values: dict[str, Any]) -> None:
    """Translates the first process of a job file."""
    if "config" not in values:  # one process alone, as ai-toolkit prints it when a run starts
        values = {"config": {"process": [values]}}
    config = values["config"] if isinstance(values["config"], dict) else {}
    processes = config.get("process")
    first, *others = processes if processes and isinstance(processes, list) else [None]
    if not isinstance(first, dict) or first.get("type") not in AI_TOOLKIT_TRAINERS:
        trainers = ", ".join(AI_TOOLKIT_TRAINERS)
        raise ValueError(f"its first process is not one that trains a LoRA: {trainers}")
    # A process takes what it lacks from the job.
    around = {
        key: value for key, value in (values | config).items() if key not in ("config", "process")
    }
    draft.theirs = flatten(around | first)
    rest = flatten({f"process[{at}]": process for at, process in enumerate(others, 1)})
    hidden = flatten({key: around[key] for key in around.keys() & first.keys()}, "config.")
    draft.theirs |= rest | hidden
    draft.mark(UNSUPPORTED, "only the first process is imported", *rest)
    draft.mark(IDLE, "the process has its own", *hidden)
    draft.mark(IDLE, "says that this is a training job", "job", "type")
    name = draft.text("name")[:200]
    draft.theirs = {
        k: v.replace("[name]", name) if isinstance(v, str) else v for k, v in draft.theirs.items()
    }

    flagged = next((arch for flag, arch in _FLAGS.items() if draft.flag(f"model.{flag}")), "sd1")
    arch = draft.text("model.arch", flagged).partition(":")[0]
    family = _FAMILIES.get(arch, "other")
    folders = _data(draft, arch, family)
    draft.count_examples(draft, "data")
    recipe.model(draft, "model.name_or_path", "" if arch in _FAMILIES else arch)
    if str(draft.values["model"]).startswith("ai-toolkit/"):
        draft.to_fill["model"] = (
            "is ai-toolkit's own copy; Tunebook needs a whole diffusers pipeline"
        )
    draft.mark(IDLE, "the model's own files say this", "model.arch", "train.noise_scheduler")
    draft.mark(IDLE, "the model's own files say this", *(f"model.{flag}" for flag in _FLAGS))
    draft.carry("pipeline", "model.extras_name_or_path", "")
    if (path := draft.path("model.extras_name_or_path")) and path.is_dir():
        draft.values["pipeline"] = path
    if "pipeline" not in draft.values and (pipeline := _PIPELINES.get(draft.text("model.arch"))):
        draft.put("pipeline", pipeline)
    if family == "unet":
        recipe.prediction(draft, "model.is_v_pred", arch == "sd2")
    recipe.out(draft, "training_folder", "name")
    _training(draft, family, folders)
    _samples(draft, family)
    _network(draft, family)
    _class_word(draft)
    recipe.drop_unsuited(draft, family)
    idle = {recipe.CACHED: "cache_latents* cache_text_embeddings"}
    if draft.values["preview_every"] == 0:
        idle["no samples are drawn"] = "sample.*"
    draft.sort_rest(idle, IDLE)
    draft.sort_rest(_LEFT_OUT)


def _data(draft: Translation, arch: str, family: str) -> list[Folder]:
    """Returns the folders that are trained on, without those of class pictures."""
    starts = dict.fromkeys(
        m[0] for key in draft.theirs if (m := re.match(r"datasets\[\d+\]\.", key))
    )
    sides: dict[Folder, list[int]] = {}
    classes, folders = list[Folder](), list[Folder]()
    for start in starts or ["datasets[0]."]:
        given = draft.get(key := f"{start}resolution", 512)
        sizes = [as_number(side) for side in (given if isinstance(given, list) else [given])]
        if not sizes or not all(isinstance(side, int) for side in sizes):
            raise ValueError(f"{key}: should be a side, or a list of sides")
        path = start + ("dataset_path" if draft.get(f"{start}dataset_path") else "folder_path")
        draft.mark(IDLE, OFF, *(start + name for name in ("dataset_path", "folder_path", "is_reg")))
        folder = Folder(path, (start,))
        sides[folder] = [int(side or 0) for side in sizes]
        (classes if draft.flag(f"{start}is_reg") else folders).append(folder)
    if not folders:
        raise ValueError("datasets: has only class pictures (is_reg), and none to train on")
    class_keys = [
        key for key in draft.theirs if key.startswith(tuple(f.scopes[0] for f in classes))
    ]
    draft.mark(UNSUPPORTED, "class pictures follow the subject's settings", *class_keys)
    if family == "wan":
        draft.mark(UNSUPPORTED, "a video model is not trained on class pictures", *class_keys)
        classes = []
    if classes:
        draft.carry("prior_weight", "train.reg_weight", 1)
    draft.sort_rest({"there are no class pictures": "reg_weight"}, IDLE)
    names = recipe.home(draft, "data", folders)
    names += recipe.home(draft, "class_data", classes) if classes else []
    for folder in folders + classes:
        if draft.text(folder.key).lower().endswith(".json"):
            raise ValueError(f"{folder.key}: is a JSON list, which is not read; give a folder")
    every = [side for folder in folders for side in sides[folder]]
    recipe.resolutions(draft, every, *(folder.scopes[0] + "resolution" for folder in folders))
    recipe.carry_shared(draft, folders, _DATA)
    _captions(draft, folders)
    named = zip(folders + classes, names, strict=True)
    tables = [_subset(draft, folder, name, len(sides[folder])) for folder, name in named]
    if "flip" not in draft.values:  # a flipped folder is there twice, once each way
        for folder, table in zip(folders, tables, strict=False):
            table["repeats"] *= 2 if draft.flag(folder.scopes[0] + "flip_x") else 1
    recipe.subsets(draft, "ai-toolkit", tables, len(set(every)))
    recipe.partner(draft, "masks", folders, "mask_path")
    if "masks" in draft.values:
        _refuse_other_masks(draft, folders)
    if re.search("kontext|edit|klein", arch):
        _controls(draft, arch, folders)
    if family == "wan":
        keys = [folder.scopes[0] + "num_frames" for folder in folders]
        lengths = sorted({draft.count(key) for key in keys} - {1}) or [1]
        if not any(draft.flag(folder.scopes[0] + "auto_frame_count") for folder in folders):
            draft.put("frames", lengths, *keys, why="windows of a clip, not the whole clip sped up")
        if not draft.flag(folders[0].scopes[0] + "shrink_video_to_frames", True):
            draft.carry("fps", recipe.shared(draft, folders, "fps"), 24)
        if arch == "wan22_5b":
            draft.carry("image_to_video", recipe.shared(draft, folders, "do_i2v"), False)
    return folders


def _controls(draft: Translation, arch: str, folders: list[Folder]) -> None:
    """Sets one folder of controls, or a list of them for a model that is given several there."""
    by_folder = [_control_keys(draft, folder.scopes[0]) for folder in folders]
    if not re.search("edit_plus|klein", arch):
        others = (key for keys in by_folder for key in keys[1:])
        draft.mark(UNSUPPORTED, "this model takes one control, so only the first is used", *others)
        by_folder = [keys[:1] for keys in by_folder]
    every = [key for keys in by_folder for key in keys]
    if not every and "klein" in arch:
        return
    paths = [draft.path(key) for key in by_folder[0]]
    is_shared = all([draft.path(key) for key in keys] == paths for keys in by_folder)
    if every and (not is_shared or len({draft.path(folder.key) for folder in folders}) > 1):
        recipe.place(draft, "controls", None, *every)
        draft.to_fill["controls"] = "give a folder for each control, with the data's subfolders"
    else:
        recipe.places(draft, "controls", paths or [None], *every)


def _control_keys(draft: Translation, start: str) -> list[str]:
    """Returns the key of each of a dataset's folders of controls. A list becomes such keys."""
    key, numbered = f"{start}control_path", [f"{start}control_path_{n}" for n in (1, 2, 3)]
    draft.mark(IDLE, "empty, or another key takes its place", key, *numbered)
    if given := [name for name in numbered if draft.get(name)]:
        return given
    if (listed := draft.get(key)) and isinstance(listed, list):
        del draft.theirs[key]
        draft.theirs |= (entries := {f"{key}[{at}]": path for at, path in enumerate(listed)})
        return list(entries)
    return [key] if listed else []


def _refuse_other_masks(draft: Translation, folders: list[Folder]) -> None:
    """Asks for other masks if these would be inverted there, or matched by name alone."""
    inner = [path for path in recipe.entries(draft.path(folders[0].key)) if path.is_dir()]
    if any(draft.flag(folder.scopes[0] + "invert_mask") for folder in folders):
        draft.to_fill["masks"] = "invert_mask is not supported; give masks whose white is learnt"
    elif any(path != draft.values["masks"] and not path.name.startswith("_") for path in inner):
        draft.to_fill["masks"] = "give one folder, with the same subfolders as the data"
    else:
        return
    draft.values["masks"] = recipe.PLACEHOLDER


def _subset(draft: Translation, folder: Folder, name: str, sides: int) -> dict[str, Any]:
    """Returns the table for one of their folders, which is at `name` within ours."""
    start = folder.scopes[0]
    draft.mark(TRANSLATED, "subsets", start + "num_repeats", start + "is_reg")
    table = {
        "folder": name,
        "is_class": draft.flag(start + "is_reg"),
        "clips": draft.count(start + "num_frames") > 1 or draft.flag(start + "auto_frame_count"),
        "repeats": max(draft.number(start + "num_repeats", 1), 1) * sides,
    }
    if draft.flag("train.unload_text_encoder") and not _caches_captions(draft):
        draft.mark(TRANSLATED, "no caption is read, as there", "train.unload_text_encoder")
        draft.mark(IDLE, "no caption is read", start + "caption_ext", start + "caption_type")
        return table | {"caption_extension": ""}
    ending = "caption_type" if draft.get(start + "caption_type") else "caption_ext"
    word = draft.text(start + "trigger_word", draft.text("trigger_word"))
    if word != draft.values.get("trigger", ""):
        draft.mark(TRANSLATED, "subsets", start + "trigger_word")
        table["trigger"] = word
    return table | {
        "caption_extension": recipe.subset_setting(draft, folder, ending, ".txt"),
        "prompt": recipe.subset_setting(draft, folder, "default_caption"),
    }


def _caches_captions(draft: Translation) -> bool:
    return draft.flag("train.cache_text_embeddings") or draft.flag(
        "datasets[0].cache_text_embeddings"
    )


def _captions(draft: Translation, folders: list[Folder]) -> None:
    """Sets the trigger, and takes back what ai-toolkit does to captions in another way."""
    keys = [folder.scopes[0] + "trigger_word" for folder in folders]
    is_shared = not draft.text("trigger_word") and len({draft.text(key) for key in keys}) == 1
    draft.mark(IDLE, OFF, "trigger_word", *keys)
    draft.carry(
        "trigger",
        recipe.shared(draft, folders, "trigger_word") if is_shared else "trigger_word",
        "",
    )
    if draft.text("trigger_word") or (_caches_captions(draft) and any(map(draft.text, keys))):
        meaning = "leaves the trigger word there, and would leave nothing here; none is dropped"
        draft.retract("caption_dropout", UNSUPPORTED, meaning)
    if _caches_captions(draft) or draft.flag("train.unload_text_encoder"):
        for ours in ("shuffle_tags", "tag_dropout"):
            draft.retract(ours, IDLE, "each caption is encoded once there")
    if draft.values.get("shuffle_tags"):
        draft.retract("keep_tags", UNSUPPORTED, "keeps tags from being dropped there, not shuffled")
    draft.put("caption_variants", False)


def _training(draft: Translation, family: str, folders: list[Folder]) -> None:
    for ours, (theirs, default) in _TRAINING.items():
        draft.carry(ours, theirs, default)
    if draft.values.get("v_prediction"):
        draft.retract("min_snr_gamma", UNSUPPORTED, "weighs velocity as if it were noise there")
    draft.mark(IDLE, "Tunebook takes the first GPU by itself", "device")
    if draft.text("device", "cuda") not in ("cuda", "cuda:0"):
        draft.carry("device", "device", "")
    if family == "z-image":
        scale = max(draft.number(key := "sample.guidance_scale", 7) - 1, 0)
        draft.put("preview_guidance", scale, key, why="Z-Image's own scale starts at 0")
    precision = draft.text("train.dtype", "fp32").lower()
    draft.put("precision", recipe.PRECISIONS.get(precision, precision), "train.dtype")
    draft.mark(IDLE, OFF, "model.quantize")
    if draft.flag("model.quantize"):
        quantization, _, helper = draft.text("model.qtype").partition("|")
        why = "bitsandbytes' kind"
        if helper:
            why += ", with no accuracy recovery adapter"
        draft.put(
            "quantize",
            4 if re.search("[2-4]", quantization) else 8,
            "model.quantize",
            "model.qtype",
            why=why,
        )
    draft.sort_rest({OFF: "use_ema ema_decay"}, IDLE)
    if draft.flag("train.ema_config.use_ema"):
        key = "train.ema_config.ema_decay"
        draft.put("ema_decay", draft.number(key, 0.999), key, "train.ema_config.use_ema")

    # With the older of its two keys for accumulation, every slice counts as a step.
    if not draft.get(size := recipe.shared(draft, folders, "batch_size")):
        size = "train.batch_size"
    draft.mark(IDLE, "the dataset's batch_size takes its place", "train.batch_size")
    keys = size, "train.gradient_accumulation", "train.gradient_accumulation_steps"
    slices = 1 if draft.number(keys[2]) == -1 else draft.count(keys[2])
    recipe.batch(draft, draft.count(keys[0]), draft.count(keys[1]) * slices, *keys)
    if draft.number(keys[2]) == -1:
        draft.mark(UNSUPPORTED, "a whole epoch is not accumulated; set batch_size", keys[2])
    counts = {"steps": ("train.steps", 1000), "checkpoint_every": ("save.save_every", 1000)}
    for ours, (key, default) in (counts | {"preview_every": ("sample.sample_every", 100)}).items():
        why = "only optimizer steps count here" if slices > 1 else ""
        draft.put(ours, math.ceil(draft.number(key, default) / slices), key, why=why)

    draft.carry("learning_rate", key := "train.lr", 1e-6)
    name = draft.text("train.optimizer", "adamw")
    recipe.optimizer(draft, "train.optimizer", name, "train.optimizer_params.", _OPTIMIZER_ARGS)
    draft.sort_rest({OFF: "optimizer_params"}, IDLE)
    if draft.text("train.optimizer") == "adafactor":
        draft.put("max_grad_norm", 0, "train.max_grad_norm", why="Adafactor is not clipped there")
    if draft.values["optimizer"] == "prodigy" and draft.values.get("learning_rate", 1) < 0.1:
        draft.put("learning_rate", 1, key, why="ai-toolkit too gives Prodigy 1 for so small a rate")
    schedule = draft.text(key := "train.lr_scheduler", "constant")
    ours = "cosine" if schedule.startswith("cosine") else "constant"
    draft.put("schedule", ours, key, why="the same curve" if ours != schedule else "")
    if schedule == "constant_with_warmup":
        key = "train.lr_scheduler_params.num_warmup_steps"
        draft.put("warmup_steps", math.ceil(draft.number(key, 1000) / slices), key)
    elif schedule not in ("constant", "cosine", "cosine_with_restarts"):  # its `linear` rises
        draft.mark(UNSUPPORTED, f"Tunebook has no such curve; the schedule is {ours}", key)
    if family != "unet" and not draft.get("train.timestep_type"):
        draft.notes.append(f"train.timestep_type is not set, so it is sigmoid; {recipe.NOISE}")


def _samples(draft: Translation, family: str) -> None:
    keys_of_prompts = [
        key for key in draft.theirs if re.fullmatch(r"sample\.samples\[\d+\]\.prompt", key)
    ]
    listed = draft.get("sample.prompts", [])
    texts = [draft.text(key) for key in keys_of_prompts] or (
        listed if isinstance(listed, list) else [listed]
    )
    draft.mark(IDLE, OFF, "sample.prompts", "train.disable_sampling")
    if texts:
        name = draft.text("name")[:200]
        samples = [recipe.sample(str(text).replace("[name]", name)) for text in texts]
        recipe.prompts(draft, [text for text, _ in samples], *keys_of_prompts or ["sample.prompts"])
        _negative_prompt(draft, family, keys_of_prompts, [options for _, options in samples])
    if draft.flag("train.disable_sampling") or not texts:
        draft.retract("preview_every", IDLE, "no samples are drawn")
        sources = ["train.disable_sampling"] if draft.flag("train.disable_sampling") else []
        draft.put("preview_every", 0, *sources)
    if "controls" in draft.values:
        _preview_control(draft)


def _preview_control(draft: Translation) -> None:
    """Sets the first sample's controls, if it has one for each folder of `controls`."""
    start, controls = "sample.samples[0].ctrl_img", draft.values["controls"]
    first = f"{start}_1" if draft.get(f"{start}_1") else start
    keys = [key for key in (first, f"{start}_2", f"{start}_3") if draft.get(key)]
    count = len(controls) if isinstance(controls, list) else 1
    if len(keys) == count:
        recipe.places(draft, "preview_control", [draft.path(key) for key in keys], *keys)
    else:
        meaning = "a sample needs a picture for each control, so it is given an example's"
        draft.mark(UNSUPPORTED, meaning, *keys)


def _negative_prompt(
    draft: Translation, family: str, prompt_keys: list[str], options: list[dict[str, str]]
) -> None:
    """Sets it from each sample's `--n`, or else its own `neg`, or else that of all samples."""
    shared = "sample.neg"
    keys = [key.removesuffix("prompt") + "neg" for key in prompt_keys] or [shared] * len(options)
    keys = [key if key in draft.theirs else shared for key in keys]
    draft.mark(IDLE, OFF, shared, *keys)
    texts = [
        given.get("n", "" if is_off(draft.get(key)) else draft.text(key))
        for key, given in zip(keys, options, strict=True)
    ]
    if family == "flux" and not draft.flag("model.use_flux_cfg"):
        draft.mark(IDLE, "FLUX.1 is drawn without a second pass", shared, *keys)
        return
    key = "sample --n" if any("n" in given for given in options) else keys[0]
    recipe.sample_option(draft, "negative_prompt", key, texts)
    if key in keys:
        draft.twins |= {other: key for other in keys if other != key and other in draft.theirs}


def _class_word(draft: Translation) -> None:
    """Translates differential output preservation."""
    switch = "train.diff_output_preservation"
    word, weight = f"{switch}_class", f"{switch}_multiplier"
    if not draft.flag(switch):
        draft.mark(IDLE, OFF, switch, word, weight)
    elif "class_data" in draft.values:
        draft.mark(UNSUPPORTED, "class pictures take its place", switch, word, weight)
    elif not draft.text(word) or "trigger" not in draft.values:
        meaning = "class_word needs a class, and one trigger for all the data; nothing is preserved"
        draft.mark(UNSUPPORTED, meaning, switch, word, weight)
    else:
        draft.put("class_word", draft.text(word), word, switch)
        draft.put("prior_weight", draft.number(weight, 1), weight)


def _network(draft: Translation, family: str) -> None:
    if not any(key.startswith("network.") for key in draft.theirs):
        draft.notes.append(f"this config has no network; {recipe.FULL}")
        draft.retract("learning_rate", UNSUPPORTED, recipe.FULL)
        return
    draft.mark(IDLE, "an adapter trains at `lr` there", "train.unet_lr", "train.text_encoder_lr")
    if draft.flag(key := "train.train_text_encoder"):
        recipe.text_encoder(draft, family, draft.values.get("learning_rate", 1), key)
    ranks, alphas = ("network.rank", "network.linear"), ("network.linear_alpha", "network.alpha")
    kind = draft.text("network.type", "lora").lower()
    recipe.optional_place(draft, "start_from", "network.pretrained_lora_path")
    if kind != "lokr":
        draft.sort_rest({"is for LoKr": "lokr_* old_lokr_format"}, IDLE)
    if kind not in ("lora", "locon", "dora", "lokr"):
        draft.mark(UNSUPPORTED, recipe.OTHER_ADAPTER, "network.type", *ranks, *alphas)
        return
    if kind == "lokr":
        draft.mark(IDLE, "LoKr does not apply it there", "network.dropout")
    elif draft.number("network.dropout"):
        recipe.dropout(draft, "network.dropout")
    draft.mark(IDLE, "another key takes its place", *ranks, *alphas)
    key = ranks[0] if draft.get(ranks[0]) else ranks[1]
    draft.put("rank", rank := draft.count(key, 4), key)
    draft.mark(IDLE, "only the file's names and its alpha depend on it", "network.old_lokr_format")
    if family == "unet" or (kind == "lokr" and draft.flag("network.old_lokr_format")):
        key = alphas[1] if draft.get(alphas[1]) and not draft.get(alphas[0]) else alphas[0]
        draft.put("alpha", draft.number(key, 1) or rank, key)
    else:
        draft.put("alpha", rank, *alphas, why="for this model ai-toolkit always takes the rank")
    draft.mark(IDLE, "it is a LoRA", "network.type")
    is_full_rank = kind == "lokr" and draft.flag("network.lokr_full_rank", True)
    if family != "other":
        _targets(draft, family, is_full_rank)
    if kind in ("dora", "lokr"):
        draft.put("adapter", kind, "network.type")
    if kind == "lokr":
        keys = "network.lokr_factor", "network.lokr_full_rank"
        lokr.translate(draft, family, *keys, full_by_default=True)


def _targets(draft: Translation, family: str, is_full_rank: bool) -> None:
    """Sets the layers. A LoKr of full rank adapts a UNet's convolutions, whatever `conv` says."""
    keys = ["network.type"]
    targets = recipe.targets(family, ["layers"] if family == "z-image" else [])
    if family != "unet":
        draft.sort_rest({"the model has no convolutions to train": "conv conv_alpha"}, IDLE)
    elif draft.number("network.conv") or is_full_rank:
        keys += ["network.conv", "network.conv_alpha"]
        rank = draft.count(keys[1])
        targets += recipe.convolutions(rank, draft.number(keys[2]) or rank)
    why = "the layers that ai-toolkit trains, which are more than attention"
    if family == "flux2":
        why += "; q, k and v have an adapter each"
    draft.put("targets", targets, *keys, why=why)
