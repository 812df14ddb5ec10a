"""What a user asks for."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tunebook.core import train_json
from tunebook.core.errors import TunebookError, warn
from tunebook.core.text import parse_json, read_text
from tunebook.core.values import (
    AboveZero,
    Amount,
    Bits,
    Buckets,
    Bytes,
    Count,
    Frames,
    Positive,
    Rank,
    Rate,
    Side,
    Table,
    Texts,
    Windows,
    explain,
    one_or_many,
)

MAX_CONFIG_BYTES = 1 << 20
PATHS = ("model", "data", "held_out", "masks", "class_data", "start_from")

MIDI_KEYS = (
    *("bars", "sequence_length", "accompaniment", "transpose", "vary_velocity", "held_out_share"),
    *("vocab", "decoder_width", "decoder_layers"),
)

# A run with another value for one of these is another run. The rest may change at a resume.
DEFINING = (
    *("seed", "batch_size", "learning_rate", "schedule", "warmup_steps", "weight_decay"),
    *("max_grad_norm", "timestep_power", "guidance", "rank", "alpha", "targets"),
    *("resolution", "crops", "flip", "repeats", "prompt", "caption_variants", "caption_dropout"),
    *("class_prompt", "class_images", "prior_weight", "frames", "fps", "windows", "buckets"),
    "trigger",
    *MIDI_KEYS,
)


class Target(Table):
    """Layers that get LoRA, within some blocks, at a rank and alpha of their own."""

    layers: Texts
    blocks: Texts | None = None
    rank: Rank | None = None
    alpha: AboveZero | None = None


# With a discriminator, a bad value gets one message and not one for each form.
_Resolution = Annotated[
    Annotated[Side, Tag("<side>")] | Annotated[tuple[Side, Side], Tag("<size>")],
    Discriminator(lambda value: "<size>" if isinstance(value, list | tuple) else "<side>"),
]
_Target = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[Target, Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, Mapping | Target) else "<name>"),
]
_Targets = Annotated[tuple[_Target, ...], BeforeValidator(one_or_many), Field(min_length=1)]
_Lengths = Annotated[
    tuple[Frames, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,)),
    Field(min_length=1, max_length=64),
]


class Config(Table):
    """The settings of one run; docs/config.md describes each. None takes the model's default.

    Paths become absolute at once, so a later change of working folder does not move the run.
    """

    model: str
    data: Path
    out: Path
    held_out: Path | None = None
    masks: Path | None = None
    examples: Annotated[dict[str, str], Field(min_length=1)] | None = None
    repeats: dict[str, Annotated[Positive, Field(le=1000)]] | None = None
    resolution: _Resolution | None = None
    crops: Annotated[Positive, Field(le=16)] = 1
    flip: bool = False

    frames: _Lengths | None = None
    buckets: Buckets | None = None
    fps: Rate | None = None
    windows: Windows | None = None

    bars: Annotated[Positive, Field(le=64)] | None = None
    sequence_length: Annotated[Positive, Field(ge=4, le=4096)] | None = None
    accompaniment: Annotated[Amount, Field(le=1)] | None = None
    transpose: Annotated[Count, Field(le=12)] | None = None
    vary_velocity: Annotated[Count, Field(le=64)] | None = None
    held_out_share: Annotated[Amount, Field(lt=1)] | None = None
    vocab: dict[str, Count] | None = None
    decoder_width: Annotated[Positive, Field(le=2048, multiple_of=32)] | None = None
    decoder_layers: Annotated[Positive, Field(le=48)] | None = None

    prompt: str | None = None
    trigger: Annotated[str, Field(pattern=r"\S"), AfterValidator(str.strip)] | None = None
    caption_variants: bool | None = None
    caption_dropout: Annotated[Amount, Field(le=1)] = 0
    class_prompt: Annotated[str, Field(pattern=r"\S")] | None = None
    class_data: Path | None = None
    class_images: Annotated[Positive, Field(le=10_000)] = 50
    prior_weight: AboveZero = 1

    steps: Annotated[Positive, Field(le=9_999_999)] | None = None
    batch_size: Annotated[Positive, Field(le=65_536)] | None = None
    seed: Annotated[Count, Field(lt=2**63)] = 0
    learning_rate: AboveZero | None = None
    schedule: Literal["constant", "cosine"] | None = None
    warmup_steps: Count | None = None
    weight_decay: Amount = 0.01
    max_grad_norm: Amount | None = None
    timestep_power: AboveZero | None = None
    guidance: Amount = 1

    rank: Rank | None = None
    alpha: AboveZero | None = None
    targets: _Targets | None = None
    start_from: Path | None = None

    checkpoint_every: Count | None = None
    keep_checkpoints: Positive | None = None
    evaluate_every: Count | None = None
    preview_every: Count | None = None
    preview_prompts: Annotated[Texts, Field(max_length=16)] | None = None
    preview_count: Annotated[Positive, Field(le=64)] | None = None
    preview_steps: Annotated[Positive, Field(le=1000)] | None = None
    preview_guidance: Amount | None = None
    preview_bucket: tuple[Frames, Side, Side] | None = None

    backend: Literal["torch", "mlx"] | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    deterministic: bool = True
    quantize: Bits | None = None
    memory_budget: Bytes | None = None
    gradient_checkpointing: bool | None = None
    checkpointed_blocks: Count | None = None
    micro_batch_size: Positive | None = None
    workers: Annotated[Positive, Field(le=4096)] = 1
    shard: bool = False
    ray_address: Annotated[str, Field(pattern=r"^\S+$")] | None = None

    @field_validator(*PATHS, "out", mode="before")
    @classmethod
    def _anchor(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        text = os.fspath(value)
        if not text.strip():
            raise ValueError("is empty")
        path = Path((info.context or {}).get("folder", ""), os.path.expanduser(text))
        is_path = isinstance(value, os.PathLike) or text.startswith((".", "~", "/"))
        if info.field_name == "model" and not is_path and not path.is_dir():
            return text  # a name on the hub
        return os.path.realpath(path)

    @field_validator("repeats", mode="before")
    @classmethod
    def _repeats_of_some(cls, value: Any) -> Any:
        if isinstance(value, int):
            raise ValueError(
                "weighs some pictures against the rest, as in {closeups = 3}; to see them all "
                "more often, raise `steps`"
            )
        return value or None

    @field_validator("resolution", mode="before")
    @classmethod
    def _one_resolution(cls, value: Any) -> Any:
        if isinstance(value, list | tuple) and len(value) != 2:
            raise ValueError("is one side or [width, height]; a run has no list of resolutions")
        return value

    @model_validator(mode="after")
    def _one_way_to_buckets(self) -> Self:
        if self.buckets and (self.frames or self.resolution):
            raise ValueError(
                "buckets takes the place of frames and resolution; give one or the other"
            )
        return self

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The config in a TOML or JSON file, or in mflux's train.json. Paths are relative to it."""
        file = Path(os.path.expanduser(path))
        try:
            text = read_text(file, MAX_CONFIG_BYTES, lambda doubt: warn(f"{file}: {doubt}"))
            is_json = file.suffix.lower() == ".json" or text.lstrip().startswith("{")
            values = parse_json(text) if is_json else tomllib.loads(text)
            if train_json.recognise(values):
                values = train_json.translate(values, file.parent)
            return cls.model_validate(values, context={"folder": file.parent})
        except ValidationError as error:
            raise TunebookError(f"{file}: {explain(error)}") from None
        except (ValueError, RecursionError) as error:
            raise TunebookError(f"{file}: {error}") from None


def revise(config: Config, changes: Mapping[str, Any]) -> Config:
    """A validated copy with some settings changed."""
    try:
        revised = Config.model_validate({**dict(config), **changes})
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    # A hub name stays one, even if the working folder has a folder of that name by now.
    return revised if "model" in changes else revised.model_copy(update={"model": config.model})


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """The config, with a model's defaults where the user chose nothing."""
    unset = {key: value for key, value in defaults.items() if getattr(config, key) is None}
    if config.start_from:
        unset.pop("targets", None)  # the adapter's own layers are the default
    if config.buckets:
        unset.pop("frames", None)
        unset.pop("resolution", None)
    filled = revise(config, unset)
    return filled if filled.alpha else revise(filled, {"alpha": filled.rank})
