"""What a user asks for (Config), and the same with the model's defaults filled in (Settings)."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from tunebook.core.errors import TunebookError, suggest
from tunebook.core.text import parse_json, read_text

MAX_CONFIG_BYTES = 1 << 20

# A run with another value for one of these is another run. The rest may change at a resume.
DEFINING = (
    "seed",
    "batch_size",
    "learning_rate",
    "schedule",
    "warmup_steps",
    "weight_decay",
    "max_grad_norm",
    "timestep_power",
    "resolution",
    "rank",
    "alpha",
    "targets",
    "prompt",
)


def _not_a_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


_Number = BeforeValidator(_not_a_bool)
Count = Annotated[int, Field(ge=0), _Number]
Positive = Annotated[int, Field(ge=1), _Number]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), _Number]


class Config(BaseModel):
    """The settings of one run; docs/config.md describes each. None takes the model's default.

    Paths become absolute at once, so a later change of working folder does not move the run.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    model: str
    data: Path
    out: Path
    held_out: Path | None = None
    prompt: str | None = None
    resolution: Annotated[Positive, Field(le=4096)] | None = None

    steps: Annotated[Positive, Field(le=9_999_999)] | None = None
    batch_size: Annotated[Positive, Field(le=65_536)] | None = None
    seed: Annotated[Count, Field(lt=2**63)] = 0
    learning_rate: Annotated[Amount, Field(gt=0)] | None = None
    schedule: Literal["constant", "cosine"] | None = None
    warmup_steps: Count | None = None
    weight_decay: Amount = 0.01
    max_grad_norm: Amount | None = None
    timestep_power: Annotated[Amount, Field(gt=0)] | None = None

    rank: Annotated[Positive, Field(le=1024)] | None = None
    alpha: Annotated[Amount, Field(gt=0)] | None = None
    targets: Annotated[tuple[str, ...], Field(min_length=1)] | None = None

    checkpoint_every: Count | None = None
    keep_checkpoints: Positive | None = None
    evaluate_every: Count | None = None
    preview_every: Count | None = None
    preview_count: Annotated[Positive, Field(le=64)] | None = None
    preview_steps: Annotated[Positive, Field(le=1000)] | None = None

    backend: Literal["torch", "mlx"] | None = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    micro_batch_size: Positive | None = None
    workers: Positive = 1

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_keys(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            unknown = [str(key) for key in values if key not in cls.model_fields]
            if unknown:
                lines = (f'unknown key "{k}"; {suggest(k, cls.model_fields)}' for k in unknown)
                raise ValueError("\n  ".join(lines))
        return values

    @field_validator("model", "data", "out", "held_out", mode="before")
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

    @field_validator("targets", mode="before")
    @classmethod
    def _one_target(cls, value: Any) -> Any:
        return (value,) if isinstance(value, str) else value

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """The config in a TOML or JSON file, whose paths are relative to that file."""
        file = Path(os.path.expanduser(path))
        try:
            text = read_text(file, MAX_CONFIG_BYTES)
            is_json = file.suffix.lower() == ".json" or text.lstrip().startswith("{")
            values = parse_json(text) if is_json else tomllib.loads(text)
            return cls.model_validate(values, context={"folder": file.parent})
        except ValidationError as error:
            raise TunebookError(f"{file}: {explain(error)}") from None
        except (ValueError, RecursionError) as error:
            raise TunebookError(f"{file}: {error}") from None


def explain(error: ValidationError) -> str:
    """Every fault that pydantic found, one to a line."""
    lines = []
    for fault in error.errors():
        key = ".".join(map(str, fault["loc"]))
        cause = fault["msg"].removeprefix("Value error, ")
        given = "" if fault["type"] == "missing" else f" (got {fault['input']!r:.60})"
        lines.append(f"{key}: {cause}{given}" if key else cause)
    return "\n  ".join(lines)


def revise(config: Config, changes: Mapping[str, Any]) -> Config:
    """A validated copy with some settings changed."""
    try:
        revised = Config.model_validate({**config.model_dump(), **changes})
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    # A hub name stays one, even if the working folder has a folder of that name by now.
    return revised if "model" in changes else revised.model_copy(update={"model": config.model})


def with_defaults(config: Config, defaults: Mapping[str, Any]) -> Config:
    """The config, with a model's defaults where the user chose nothing."""
    unset = {key: value for key, value in defaults.items() if getattr(config, key) is None}
    filled = revise(config, unset)
    return filled if filled.alpha else revise(filled, {"alpha": filled.rank})


@dataclass(frozen=True)
class Settings:
    """What training needs of a config, once nothing is left to a default."""

    resolution: int
    steps: int
    batch_size: int
    seed: int
    learning_rate: float
    schedule: str
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    timestep_power: float
    rank: int
    alpha: float
    targets: tuple[str, ...]
    checkpoint_every: int
    keep_checkpoints: int | None
    evaluate_every: int
    preview_every: int
    preview_count: int
    preview_steps: int
    device: str
    precision: str
    micro_batch_size: int | None

    @classmethod
    def of(cls, filled: Config) -> Self:
        return cls(**{field.name: getattr(filled, field.name) for field in fields(cls)})
