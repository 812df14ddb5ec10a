"""The settings of the jobs that train a published model on a folder."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tunebook import urls
from tunebook.runs.paths import as_tuple, one_or_tuple
from tunebook.training.config import Defining, Machine, Role, TrainingConfig
from tunebook.values import (
    MAX_REPEATS,
    AboveZero,
    Amount,
    Buckets,
    Count,
    Frames,
    Positive,
    Rate,
    Side,
    Table,
    Texts,
    Unset,
    Windows,
)

_SINGLE_FILES = (".safetensors", ".sft", ".ckpt", ".gguf")  # a model's endings; the first two load


def _absolute(value: Any, info: ValidationInfo) -> Any:
    """Makes a path absolute at once, so that a later change of working folder moves no run."""
    if not isinstance(value, str | os.PathLike):
        return value
    if not os.fspath(value).strip():
        raise ValueError("is empty")
    if info.field_name == "out" and urls.is_url(value):
        raise ValueError(urls.NOT_A_FOLDER)
    return os.path.realpath(Path((info.context or {}).get("folder", ""), os.path.expanduser(value)))


def _absolute_or_hub_name(value: Any, info: ValidationInfo) -> Any:
    path = _absolute(value, info)
    if not isinstance(value, str) or value.startswith((".", "~", "/")):
        return path
    return path if os.path.isdir(path) or Path(value).suffix.lower() in _SINGLE_FILES else value


def _alone_if_one(value: Any) -> Any:
    """Reads a list of one as that one, so that both spellings are the same run."""
    if not isinstance(value, list | tuple):
        return value
    if not value:
        raise ValueError("is an empty list")
    return one_or_tuple(value)


def is_single_file(model: str) -> bool:
    """Returns whether a config's model is one file, and not a folder or a name on the hub."""
    is_file = model.lower().endswith(_SINGLE_FILES) or os.path.isfile(model)
    return os.path.isabs(model) and is_file and not os.path.isdir(model)


RequiredPath = Annotated[Path, BeforeValidator(_absolute), Role.PATH]
OptionalPath = Annotated[Path | None, BeforeValidator(_absolute), Role.PATH]
OptionalFolder = Annotated[Path | Unset, BeforeValidator(_absolute)]
ModelName = Annotated[str, BeforeValidator(_absolute_or_hub_name), Role.PATH]
OptionalModelName = Annotated[str | None, BeforeValidator(_absolute_or_hub_name), Role.PATH]
# With a discriminator, a bad value gets one message and not one for each form.
_Resolution = Annotated[
    Annotated[Side, Tag("<side>")] | Annotated[tuple[Side, Side], Tag("<size>")],
    Discriminator(lambda value: "<size>" if isinstance(value, list | tuple) else "<side>"),
]
_Path = Annotated[Path, BeforeValidator(_absolute)]
OptionalPaths = Annotated[
    Annotated[
        Annotated[_Path, Tag("<path>")] | Annotated[tuple[_Path, ...], Tag("<paths>")],
        Discriminator(lambda value: "<paths>" if isinstance(value, list | tuple) else "<path>"),
    ]
    | None,
    BeforeValidator(_alone_if_one),
    Role.PATH,
]
_Lengths = Annotated[
    tuple[Frames, ...],
    BeforeValidator(lambda value: value if isinstance(value, list | tuple) else (value,)),
    Field(min_length=1, max_length=64),
]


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


class FolderConfig(TrainingConfig):
    """The settings that all jobs on a folder have. docs/config.md describes each."""

    NEEDS = ("torch", "diffusers")

    model: Machine[ModelName]
    out: Annotated[Path, BeforeValidator(_absolute)]

    data: RequiredPath
    held_out: OptionalPath = None
    held_out_share: Defining[Annotated[Amount, Field(lt=1)] | None] = None
    examples: Annotated[dict[str, str], Field(min_length=1)] | None = None

    prompt: Defining[str | None] = None
    caption_variants: Defining[bool | None] = None
    caption_dropout: Defining[Annotated[Amount, Field(le=1)]] = 0

    start_from: Annotated[OptionalPath, Role.SHAPING] = None
    evaluation_draws: Defining[Annotated[Positive, Field(le=10_000)] | Unset] = None
    preview_prompts: Annotated[Texts, Field(max_length=16)] | None = None
    preview_count: Annotated[Positive, Field(le=64)] | Unset = None

    @property
    def dataset(self) -> "DatasetConfig":
        """The settings by which the folder is read. Those that the job lacks are neutral."""
        if isinstance(self, DatasetConfig):
            return self
        return DatasetConfig.model_construct(**dict(self))


class DatasetConfig(FolderConfig):
    """Every setting that says how a folder is read, which includes those for pictures and clips."""

    masks: OptionalPath = None
    controls: OptionalPaths = None
    layout: Literal["kohya", "ai-toolkit", "mflux"] | None = None
    subsets: Annotated[tuple[Subset, ...], Field(min_length=1, max_length=1000)] | None = None
    repeats: Defining[dict[str, Annotated[Positive, Field(le=1000)]] | None] = None

    resolution: Defining[_Resolution | None] = None
    resolutions: Defining[Annotated[tuple[Side, ...], Field(min_length=1, max_length=8)] | None] = (
        None
    )
    crops: Defining[Annotated[Positive, Field(le=16)]] = 1
    flip: Defining[bool] = False
    frames: Defining[_Lengths | None] = None
    buckets: Defining[Buckets | None] = None
    fps: Defining[Rate | None] = None
    windows: Defining[Windows | None] = None
    preview_bucket: tuple[Frames, Side, Side] | None = None

    trigger: Defining[Annotated[str, Field(pattern=r"\S"), AfterValidator(str.strip)] | None] = None
    shuffle_tags: Defining[bool] = False
    tag_dropout: Defining[Annotated[Amount, Field(le=1)]] = 0
    keep_tags: Defining[Count] = 0
    tag_variants: Defining[Annotated[Positive, Field(ge=2, le=256)]] = 8

    class_prompt: Defining[Annotated[str, Field(pattern=r"\S")] | None] = None
    class_data: OptionalPath = None
    class_images: Defining[Annotated[Positive, Field(le=10_000)]] = 50
    prior_weight: Defining[AboveZero] = 1

    @property
    def control_folders(self) -> tuple[Path, ...]:
        """The folders of `controls`, in the order in which the model is given their pictures."""
        return as_tuple(self.controls)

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
