"""The settings that every run has. A job may add its own in a subclass."""

import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Discriminator, Field, Tag, ValidationError

from tunebook.errors import TunebookError
from tunebook.values import (
    AboveZero,
    Amount,
    Count,
    Positive,
    Rank,
    Table,
    Texts,
    Unset,
    explain,
    one_or_many,
)


class Target(Table):
    """Layers that get LoRA, within some blocks, at a rank and alpha of their own."""

    layers: Texts
    blocks: Texts | None = None
    rank: Rank | None = None
    alpha: AboveZero | None = None


_Target = Annotated[
    Annotated[str, Tag("<name>")] | Annotated[Target, Tag("<table>")],
    Discriminator(lambda value: "<table>" if isinstance(value, Mapping | Target) else "<name>"),
]

_Targets = Annotated[tuple[_Target, ...], BeforeValidator(one_or_many), Field(min_length=1)]
_Fraction = Annotated[Amount, Field(lt=1)]
Schedule = Literal["constant", "cosine", "linear"]

# In a job's defaults, the key of a table that has other defaults for some optimizers.
BY_OPTIMIZER = "by_optimizer"
# Runs do not record these, so they must stay. Prodigy's rate multiplies the one that it finds.
_WITH_OPTIMIZER: dict[str, dict[str, Any]] = {
    "muon": {"betas": (0.8, 0.999)},
    "prodigy": {"learning_rate": 1},
}


class TrainingConfig(Table):
    """What the engine reads of a run's settings. None takes the job's default."""

    # A run with another value for one of these is another run. The rest may change at a resume.
    DEFINING: ClassVar[tuple[str, ...]] = (
        *("seed", "batch_size", "learning_rate", "schedule", "warmup_steps", "weight_decay"),
        *("max_grad_norm", "rank", "alpha", "targets"),
        *("optimizer", "betas", "restarts", "ema_decay"),
    )
    SHAPING: ClassVar[tuple[str, ...]] = ("rank", "alpha", "targets")  # what the weights are
    PATHS: ClassVar[tuple[str, ...]] = ()  # the keys that may name files

    model: str
    out: Path

    steps: Annotated[Positive, Field(le=9_999_999)] | Unset = None
    batch_size: Annotated[Positive, Field(le=65_536)] | Unset = None
    seed: Annotated[Count, Field(lt=2**63)] = 0
    learning_rate: AboveZero | Unset = None
    optimizer: Literal["adamw", "muon", "adamw8bit", "adafactor", "prodigy"] | Unset = None
    betas: tuple[_Fraction, _Fraction] | Unset = None
    schedule: Schedule | Unset = None
    restarts: Annotated[Count, Field(le=10_000)] = 0
    warmup_steps: Count | Unset = None
    weight_decay: Amount = 0.01
    max_grad_norm: Amount | Unset = None
    ema_decay: _Fraction = 0

    rank: Rank | Unset = None
    alpha: AboveZero | Unset = None
    targets: _Targets | None = None

    checkpoint_every: Count | Unset = None
    keep_checkpoints: Positive | None = None
    evaluate_every: Count | Unset = None
    preview_every: Count | Unset = None

    backend: Literal["torch", "mlx"] | Unset = None
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    deterministic: bool = True
    micro_batch_size: Positive | None = None
    workers: Annotated[Positive, Field(le=4096)] = 1
    shard: bool = False
    ray_address: Annotated[str, Field(pattern=r"^\S+$")] | None = None

    @property
    def examples_per_step(self) -> int:
        return self.batch_size

    @property
    def slice_size(self) -> int:
        """The number of examples that a worker has in memory at a time."""
        share = math.ceil(self.examples_per_step / self.workers)
        size = min(self.micro_batch_size or share, share)
        # Slices are dealt out in turn, so those of several workers are evened out.
        return size if self.workers == 1 else math.ceil(share / math.ceil(share / size))

    @property
    def overruled_defaults(self) -> Collection[str]:
        """The keys that get no default, because another setting takes their place."""
        return ()


AnyConfig = TypeVar("AnyConfig", bound=TrainingConfig)


def revise(config: AnyConfig, changes: Mapping[str, Any]) -> AnyConfig:
    """Returns a validated copy with some settings changed."""
    try:
        revised = config.model_validate({**dict(config), **changes})
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    # A hub name stays one, even if the working folder has a folder of that name by now.
    return revised if "model" in changes else revised.model_copy(update={"model": config.model})


def with_defaults(
    config: AnyConfig, defaults: Mapping[str, Any], derived: Mapping[str, Any] | None = None
) -> AnyConfig:
    """Returns the config with a job's defaults where the user chose nothing. What is `derived` from
    the user's other settings comes before any default."""
    name = config.optimizer or defaults.get("optimizer", "adamw")
    defaults = {
        "optimizer": name,
        "betas": (0.9, 0.999),
        **{key: value for key, value in defaults.items() if key != BY_OPTIMIZER},
        **_WITH_OPTIMIZER.get(name, {}),
        **defaults.get(BY_OPTIMIZER, {}).get(name, {}),
        **(derived or {}),
    }
    unset = {
        key: value
        for key, value in defaults.items()
        if getattr(config, key) is None and key not in config.overruled_defaults
    }
    filled = revise(config, unset)
    return filled if filled.alpha else revise(filled, {"alpha": filled.rank})


def optimizer_warnings(asked: TrainingConfig, optimizer: str) -> list[str]:
    """Returns a warning for each of the user's settings that does not suit the optimizer."""
    betas, rate, found = asked.betas, asked.learning_rate, []
    if betas and optimizer == "adafactor":
        found.append(f"betas = {betas!r} has no effect: Adafactor has none")
    if betas and optimizer == "muon" and betas[1] != 0.999:
        found.append(
            "the second of betas has no effect: Muon has only a momentum, which is the first"
        )
    if rate and optimizer == "prodigy" and rate < 0.1:
        found.append(
            f"learning_rate = {rate:g} multiplies the rate that Prodigy finds, and 1 is usual"
        )
    return found
