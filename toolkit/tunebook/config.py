"""The config of the built-in jobs, which train a published model on a folder."""

import os
import shlex
from collections.abc import Collection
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

from tunebook.errors import TunebookError, warn
from tunebook.importers import train_json
from tunebook.importers.translation import foreign_trainer
from tunebook.text import parse_json, parse_toml, read_text
from tunebook.training.config import TrainingConfig
from tunebook.values import (
    MAX_REPEATS,
    AboveZero,
    Amount,
    Bits,
    Buckets,
    Bytes,
    Count,
    Frames,
    Positive,
    Rate,
    Side,
    Table,
    Texts,
    Unset,
    Windows,
    explain,
)

MAX_CONFIG_BYTES = 1 << 20
_MOST_LIST_ITEMS = 20_000
_SINGLE_FILES = (".safetensors", ".sft", ".ckpt", ".gguf")  # a model's endings; the first two load
_MODELS = ("model", "pipeline")  # each may be a name on the hub
_PATHS = (
    *_MODELS,
    *("data", "held_out", "masks", "controls", "class_data", "start_from", "preview_control"),
)

MIDI_KEYS = (
    *("bars", "sequence_length", "accompaniment", "transpose", "vary_velocity"),
    *("vocab", "decoder_width", "decoder_layers"),
)


# With a discriminator, a bad value gets one message and not one for each form.
_Resolution = Annotated[
    Annotated[Side, Tag("<side>")] | Annotated[tuple[Side, Side], Tag("<size>")],
    Discriminator(lambda value: "<size>" if isinstance(value, list | tuple) else "<side>"),
]
_Lengths = Annotated[
    tuple[Frames, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,)),
    Field(min_length=1, max_length=64),
]


def is_single_file(model: str) -> bool:
    """Returns whether a config's model is one file, and not a folder or a name on the hub."""
    is_file = model.lower().endswith(_SINGLE_FILES) or os.path.isfile(model)
    return os.path.isabs(model) and is_file and not os.path.isdir(model)


def _refuse_outsized(values: Any) -> None:
    """Raises ValueError for values whose faults would take long to list, or cannot be printed."""
    pending, items = [values], 0
    while pending:
        value = pending.pop()
        if isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list):
            pending += value
            items += len(value)
        elif isinstance(value, int) and value.bit_length() > 1024:
            raise ValueError("has a number that is too large")
        if items > _MOST_LIST_ITEMS:
            raise ValueError(f"has more than the limit of {_MOST_LIST_ITEMS:,} items in its lists")


class Subset(Table):
    """One folder of a dataset that is read as another trainer does. docs/import.md has its keys."""

    folder: str = "."  # within `data`, or for class pictures within `class_data`
    is_class: bool = False
    numbered: bool = False
    clips: bool = False
    repeats: Annotated[Positive, Field(le=MAX_REPEATS)] = 1
    metadata_file: str | None = None
    caption_extension: str = ".txt"
    prompt: str | None = None
    trigger: str | None = None
    caption_prefix: str | None = None
    caption_suffix: str | None = None
    wildcards: bool = False
    tag_separators: tuple[Annotated[str, Field(min_length=1)], ...] = ()

    @field_validator("folder")
    @classmethod
    def _within_the_data(cls, folder: str) -> str:
        if os.path.isabs(folder) or ".." in Path(folder).parts:
            raise ValueError("should be a path within `data`, or within `class_data`")
        return folder

    @field_validator("caption_extension")
    @classmethod
    def _with_a_dot(cls, extension: str) -> str:
        return extension if extension.startswith(".") or not extension else f".{extension}"


# The keys of a subset that only one layout reads.
_LAYOUT_KEYS = {"metadata_file": "kohya", "clips": "ai-toolkit", "trigger": "ai-toolkit"}


class Config(TrainingConfig):
    """The settings of one run; docs/config.md describes each. None takes the model's default.

    Paths become absolute at once, so a later change of working folder does not move the run.
    """

    DEFINING = (
        *TrainingConfig.DEFINING,
        *("timestep_power", "guidance", "resolution", "crops", "flip", "repeats", "prompt"),
        *("caption_variants", "caption_dropout", "class_prompt", "class_images", "prior_weight"),
        *("frames", "fps", "windows", "buckets", "trigger", "held_out_share", *MIDI_KEYS),
        *("resolutions", "shuffle_tags", "tag_dropout", "keep_tags", "tag_variants"),
        *("min_snr_gamma", "noise_offset", "v_prediction", "image_to_video", "evaluation_draws"),
    )
    SHAPING = (*TrainingConfig.SHAPING, "start_from", "decoder_width", "decoder_layers", "vocab")
    PATHS = _PATHS

    pipeline: str | None = None
    v_prediction: bool | None = None

    epochs: Annotated[AboveZero, Field(le=1_000_000)] | None = None

    data: Path
    held_out: Path | None = None
    held_out_share: Annotated[Amount, Field(lt=1)] | None = None
    masks: Path | None = None
    controls: Path | None = None
    examples: Annotated[dict[str, str], Field(min_length=1)] | None = None
    layout: Literal["kohya", "ai-toolkit", "mflux"] | None = None
    subsets: Annotated[tuple[Subset, ...], Field(min_length=1, max_length=1000)] | None = None
    repeats: dict[str, Annotated[Positive, Field(le=1000)]] | None = None
    resolution: _Resolution | None = None
    resolutions: Annotated[tuple[Side, ...], Field(min_length=1, max_length=8)] | None = None
    crops: Annotated[Positive, Field(le=16)] = 1
    flip: bool = False

    frames: _Lengths | None = None
    buckets: Buckets | None = None
    fps: Rate | None = None
    windows: Windows | None = None
    image_to_video: bool | None = None

    bars: Annotated[Positive, Field(le=64)] | None = None
    sequence_length: Annotated[Positive, Field(ge=4, le=4096)] | None = None
    accompaniment: Annotated[Amount, Field(le=1)] | None = None
    transpose: Annotated[Count, Field(le=12)] | None = None
    vary_velocity: Annotated[Count, Field(le=64)] | None = None
    vocab: dict[str, Count] | None = None
    decoder_width: Annotated[Positive, Field(le=2048, multiple_of=32)] | None = None
    decoder_layers: Annotated[Positive, Field(le=48)] | None = None

    prompt: str | None = None
    trigger: Annotated[str, Field(pattern=r"\S"), AfterValidator(str.strip)] | None = None
    caption_variants: bool | None = None
    caption_dropout: Annotated[Amount, Field(le=1)] = 0
    shuffle_tags: bool = False
    tag_dropout: Annotated[Amount, Field(le=1)] = 0
    keep_tags: Count = 0
    tag_variants: Annotated[Positive, Field(ge=2, le=256)] = 8
    class_prompt: Annotated[str, Field(pattern=r"\S")] | None = None
    class_data: Path | None = None
    class_images: Annotated[Positive, Field(le=10_000)] = 50
    prior_weight: AboveZero = 1

    timestep_power: AboveZero | Unset = None
    min_snr_gamma: AboveZero | None = None
    noise_offset: Annotated[Amount, Field(le=1)] = 0
    guidance: Amount = 1

    start_from: Path | None = None

    evaluation_draws: Annotated[Positive, Field(le=10_000)] | None = None

    preview_prompts: Annotated[Texts, Field(max_length=16)] | None = None
    preview_count: Annotated[Positive, Field(le=64)] | Unset = None
    preview_steps: Annotated[Positive, Field(le=1000)] | Unset = None
    preview_guidance: Amount | None = None
    preview_bucket: tuple[Frames, Side, Side] | None = None
    preview_control: Path | None = None

    quantize: Bits | None = None
    allow_quantize: bool = False
    memory_budget: Bytes | None = None
    gradient_checkpointing: bool | Unset = None
    checkpointed_blocks: Count | None = None
    offloaded_blocks: Count | None = None

    @field_validator(*_PATHS, "out", mode="before")
    @classmethod
    def _anchor(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, str | os.PathLike):
            return value
        text = os.fspath(value)
        if not text.strip():
            raise ValueError("is empty")
        path = Path((info.context or {}).get("folder", ""), os.path.expanduser(text))
        is_path = isinstance(value, os.PathLike) or text.startswith((".", "~", "/"))
        is_path |= path.is_dir() or path.suffix.lower() in _SINGLE_FILES
        if info.field_name in _MODELS and not is_path:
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
            raise ValueError("is one side or [width, height]; give several sides as `resolutions`")
        return value

    @model_validator(mode="after")
    def _one_way_to_buckets(self) -> Self:
        if self.buckets and (self.frames or self.resolution or self.resolutions):
            raise ValueError(
                "buckets takes the place of frames and resolution; give one or the other"
            )
        return self

    @model_validator(mode="after")
    def _subsets_suit_the_layout(self) -> Self:
        if self.layout and self.examples:
            raise ValueError("layout and examples both choose the files; give one or the other")
        for subset in self.subsets or ():
            if not self.layout:
                raise ValueError("subsets needs a `layout`, which says whose rules read them")
            if subset.wildcards and not self.caption_variants:
                raise ValueError("subsets: wildcards needs caption_variants = true")
            for key, layout in _LAYOUT_KEYS.items():
                if getattr(subset, key) and self.layout != layout:
                    raise ValueError(f'subsets: {key} is only for layout = "{layout}"')
        return self

    @property
    def examples_per_step(self) -> int:
        """Prior preservation doubles the batch."""
        return self.batch_size * (2 if self.class_prompt or self.class_data else 1)

    @property
    def overruled_defaults(self) -> Collection[str]:
        """A starting adapter brings its own layers, and buckets their own lengths and sizes."""
        return ["targets"] * bool(self.start_from) + ["frames", "resolution"] * bool(self.buckets)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a TOML or JSON file, or mflux's train.json. Paths are relative to the file."""
        file = Path(os.path.expanduser(path))
        try:
            text = read_text(file, MAX_CONFIG_BYTES, lambda doubt: warn(f"{file}: {doubt}"))
            is_json = file.suffix.lower() == ".json" or text.lstrip().startswith("{")
            is_yaml = file.suffix.lower() in (".yaml", ".yml") and not is_json
            values = {} if is_yaml else parse_json(text) if is_json else parse_toml(text)
            if trainer := "another trainer" if is_yaml else foreign_trainer(values):
                raise ValueError(
                    f"looks like a config of {trainer}; convert it with `tunebook import "
                    f"{shlex.quote(file.name)} OUT.toml`"
                )
            _refuse_outsized(values)
            if train_json.recognise(values):
                values = train_json.translate(values, file.parent)
            return cls.model_validate(values, context={"folder": file.parent})
        except ValidationError as error:
            raise TunebookError(f"{file}: {explain(error)}") from None
        except (ValueError, RecursionError) as error:
            raise TunebookError(f"{file}: {error}") from None
