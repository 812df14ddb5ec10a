"""The types that config files are validated with, and the hints for a key that is unknown."""

import json
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from tunebook.errors import suggest
from tunebook.redaction import redact_value

MAX_CAPTION_BYTES = 64 << 10
MAX_CONFIG_BYTES = 1 << 20
MAX_REPEATS = 9999
MOST_RUNS = 1000  # in a sweep, or a comparison
MOST_QUEUED = 64  # runs that wait for their turn, each with its lock
_MOST_FAULTS = 50  # that are shown

# The None of a setting that a job gives a default. Training sees only the filled config, so a type
# checker should not ask it to rule None out.
if TYPE_CHECKING:
    Unset: TypeAlias = Any
else:
    Unset = None


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def one_or_many(value: Any) -> Any:
    """Returns a lone text or table as a tuple of one, and anything else as it is."""
    return (value,) if isinstance(value, str | Mapping | BaseModel) else value


def _one_or_many_rows(value: Any) -> Any:
    is_one = isinstance(value, list | tuple) and value and isinstance(value[0], int)
    return (value,) if is_one else value


def _in_bytes(value: Any) -> int:
    found = _SIZE.fullmatch(str(value).strip())
    if not found:
        raise ValueError('should be a size, such as "12 GB", "800MB" or "24GiB"')
    number, unit = float(found["number"]), (found["unit"] or "").upper()
    if not unit:  # nobody has a budget of under a megabyte, or of over a petabyte
        return int(number if number >= 1e6 else number * 1e9)
    return int(number * (1024 if found["binary"] else 1000) ** ("MGT".index(unit) + 2))


def as_json(value: Any) -> Any:
    """Returns a user's value as it is once stored. Raises ValueError for one that cannot be."""

    def plain(other: Any) -> Any:
        if isinstance(other, os.PathLike):
            return os.fspath(other)
        if hasattr(other, "tolist"):  # NumPy's or torch's
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        raise ValueError(f"a {type(other).__name__} is not a number, a text, or a list of those")

    try:
        return json.loads(json.dumps(value, default=plain, allow_nan=False))
    except TypeError as error:  # a key that is not a text or a number
        raise ValueError(str(error)) from None


def _params(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return redact_value("", dict(sorted(as_json(value).items()))) or None


_SIZE = re.compile(r"(?P<number>\d{1,16}(\.\d+)?) *((?P<unit>[MGT])(?P<binary>i)?B?)?", re.I)
_Number = BeforeValidator(_not_a_bool)
Count = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[int, Field(ge=1), _Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]
AboveZero = Annotated[Amount, Field(gt=0)]
MAX_RANK = 1024
Rank = Annotated[Positive, Field(le=MAX_RANK)]
Side = Annotated[Positive, Field(le=4096)]
Frames = Annotated[Positive, Field(le=1025)]
Rate = Annotated[Amount, Field(ge=0.1, le=240)]
Windows = Annotated[Positive, Field(le=1000)]
Buckets = Annotated[
    tuple[tuple[Frames, Side, Side], ...],
    BeforeValidator(_one_or_many_rows),
    Field(min_length=1, max_length=256),
]
Bytes = Annotated[int, Field(ge=10**6, le=10**15), BeforeValidator(_in_bytes)]
Bits = Annotated[Literal[4, 8], BeforeValidator(lambda v: int(v) if v in ("4", "8") else v)]
Texts = Annotated[tuple[str, ...], BeforeValidator(one_or_many), Field(min_length=1)]
Params = Annotated[dict[str, Any] | None, BeforeValidator(_params)]

# What kohya, ai-toolkit, diffusers' scripts, peft, SimpleTuner and others call a key.
_FOREIGN_KEYS = {
    "model": "pretrained_model_name_or_path name_or_path model_name model_path base_model",
    "data": "train_data_dir instance_data_dir folder_path image_dir dataset data_dir dataset_name",
    "out": "output_dir output_path output training_folder save_dir",
    "class_data": "reg_data_dir class_data_dir",
    "controls": "control_path control_directory control_dir",
    "epochs": "max_train_epochs num_epochs num_train_epochs epoch max_epochs",
    "optimizer": "optimizer_type optim",
    "shuffle_tags": "shuffle_caption shuffle_tokens",
    "keep_tags": "keep_tokens",
    "tag_dropout": "caption_tag_dropout_rate token_dropout_rate",
    "min_snr_gamma": "snr_gamma",
    "offloaded_blocks": "blocks_to_swap",
    "v_prediction": "v_parameterization",
    "masks": "mask_path conditioning_data_dir",
    "repeats": "num_repeats dataset_repeats",
    "resolution": "size image_size width height",
    "frames": "num_frames target_frames frame_buckets",
    "flip": "flip_aug random_flip flip_x",
    "prompt": "instance_prompt default_caption class_tokens caption",
    "trigger": "trigger_word trigger_phrase instance_token activation_text",
    "caption_dropout": "caption_dropout_rate caption_dropout_probability",
    "class_images": "num_class_images",
    "prior_weight": "prior_loss_weight",
    "steps": "max_train_steps max_steps iters num_steps train_steps",
    "batch_size": "train_batch_size per_device_train_batch_size bs batch",
    "learning_rate": "lr unet_lr",
    "schedule": "lr_scheduler lr_scheduler_type lr_schedule scheduler",
    "warmup_steps": "lr_warmup_steps warmup",
    "weight_decay": "adam_weight_decay wd",
    "max_grad_norm": "gradient_clipping grad_clip",
    "guidance": "guidance_scale",
    "rank": "network_dim lora_rank lora_r r dim linear",
    "adapter": "algo peft_type lora_type network_type",
    "lokr_factor": "factor decompose_factor",
    "lora_dropout": "network_dropout dropout",
    "text_encoder_learning_rate": "text_encoder_lr learning_rate_te train_text_encoder",
    "class_word": "diff_output_preservation diff_output_preservation_class",
    "negative_prompt": "neg validation_negative_prompt preview_negative_prompt",
    "optimizer_args": "optimizer_params optimizer_kwargs optim_args eps adam_epsilon d_coef",
    "alpha": "network_alpha lora_alpha linear_alpha",
    "targets": "target_modules lora_layers",
    "start_from": "network_weights init_lora pretrained_lora_path",
    "checkpoint_every": "save_every save_every_n_steps checkpointing_steps save_steps",
    "keep_checkpoints": "checkpoints_total_limit max_step_saves_to_keep save_total_limit",
    "maximize": "metric_for_best_model monitor greater_is_better",
    "patience": "early_stopping_patience early_stopping",
    "evaluate_every": "eval_steps eval_every",
    "preview_every": "sample_every sample_every_n_steps validation_steps",
    "preview_prompts": "sample_prompts validation_prompt validation_prompts prompts",
    "preview_count": "num_validation_images",
    "preview_steps": "sample_steps num_inference_steps",
    "precision": "mixed_precision dtype",
    "quantize": "quantization quantization_config",
    "ema_decay": "use_ema",
    "sequence_length": "max_seq_length max_length",
    "workers": "num_processes num_gpus",
}
# Other tools' switches, each of which is one value of a key here.
_FOREIGN_SWITCHES = {
    "use_dora": ("adapter", "dora"),
    "dora": ("adapter", "dora"),
    "dora_wd": ("adapter", "dora"),
    "fp16": ("precision", "float16"),
    "bf16": ("precision", "bfloat16"),
    "use_8bit_adam": ("optimizer", "adamw8bit"),
    "load_in_4bit": ("quantize", 4),
    "load_in_8bit": ("quantize", 8),
}
# Advice for other tools' keys that have no equivalent here, by a word in the key.
_NO_EQUIVALENT = {
    "epoch": 'a run is counted in "steps": epochs × examples ÷ batch_size',
    "accumulation": '"batch_size" is the whole batch, and "micro_batch_size" the part in memory',
}


class Table(BaseModel):
    """Frozen values, among which a misspelt key is an error that gives the nearest names."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            unknown = [f"{key!s:.100}" for key in values if key not in cls.model_fields]
            unknown = unknown[:_MOST_FAULTS]
            if unknown:
                raise ValueError("\n  ".join(f'unknown key "{k}"; {cls._hint(k)}' for k in unknown))
        return values

    @classmethod
    def _hint(cls, key: str) -> str:
        theirs = key.lower().replace("-", "_")
        name, value = _FOREIGN_SWITCHES.get(theirs, ("", ""))
        if name in cls.model_fields:
            return f"here it is {name} = {json.dumps(value)}"
        ours = next(
            (name for name, others in _FOREIGN_KEYS.items() if theirs in others.split()), None
        )
        unlike = next((advice for word, advice in _NO_EQUIVALENT.items() if word in theirs), None)
        if ours in cls.model_fields:
            return f'here it is "{ours}"'
        if unlike and "steps" in cls.model_fields:
            return unlike
        return suggest(key, cls.model_fields, otherwise="no setting has a name like it")


def explain(error: ValidationError) -> str:
    """Returns the faults that pydantic found, one to a line."""
    lines = []
    for fault in error.errors(include_url=False)[:_MOST_FAULTS]:
        key = ".".join(str(part) for part in fault["loc"] if not str(part).startswith("<"))
        cause = fault["msg"].removeprefix("Value error, ")
        is_private = key == "mirror" or "://" in repr(fault["input"])[:60]  # it may have a password
        given = "" if fault["type"] == "missing" or is_private else f" (got {fault['input']!r:.60})"
        lines.append(f"{key}: {cause}{given}" if key else cause)
    return "\n  ".join(lines)
