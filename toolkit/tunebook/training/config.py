"""The settings that every run has. Each job adds its own in a subclass."""

import enum
import functools
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    StrictBool,
    Tag,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from tunebook import urls
from tunebook.errors import TunebookError
from tunebook.redaction import redact
from tunebook.values import (
    AboveZero,
    Amount,
    Count,
    Params,
    Positive,
    Rank,
    Table,
    Texts,
    Unset,
    explain,
    one_or_many,
)


class Role(enum.Enum):
    """What a setting is to a run. One that is not DEFINING may change at a resume."""

    DEFINING = "a run with another value is another run"
    BRANCHABLE = "a branch may change it, since no example and no noise depends on it"
    SHAPING = "it decides which weights are trained"
    MACHINE = "it says how a step is computed, so a past step may be computed with another value"
    SPEED = "it says only how fast the run trains or where it is copied, and changes no bit"
    PATH = "it may name a file or a folder, which may move"


_Value = TypeVar("_Value")
Defining = Annotated[_Value, Role.DEFINING]
Branchable = Annotated[_Value, Role.DEFINING, Role.BRANCHABLE]
Shaping = Annotated[_Value, Role.DEFINING, Role.SHAPING]
Machine = Annotated[_Value, Role.MACHINE]

_Fraction = Annotated[Amount, Field(lt=1)]
_Optimizer = Literal["adamw", "muon", "adamw8bit", "adafactor", "prodigy"]
_Metric = Annotated[str, Field(min_length=1)]
Schedule = Literal["constant", "cosine", "linear"]

# Among defaults, the key of a table that has other defaults for some optimizers.
BY_OPTIMIZER = "by_optimizer"
# Prodigy's rate multiplies the one that it finds.
OPTIMIZER_DEFAULTS: Mapping[str, Any] = {
    "optimizer": "adamw",
    "betas": (0.9, 0.999),
    BY_OPTIMIZER: {"muon": {"betas": (0.8, 0.999)}, "prodigy": {"learning_rate": 1}},
}


# The arguments of its own that each optimizer takes, with their types. Every other one either has a
# setting, or keeps a state that no checkpoint holds.
_OPTIMIZER_ARGS: Mapping[str, Mapping[str, Any]] = {
    "adamw": {"eps": AboveZero},
    "adamw8bit": {"eps": AboveZero},
    "muon": {},
    "adafactor": {
        "eps": tuple[AboveZero, Amount],
        "clip_threshold": AboveZero,
        "decay_rate": Annotated[float, Field(lt=0)],
        "beta1": _Fraction,
        **dict.fromkeys(("scale_parameter", "relative_step", "warmup_init"), StrictBool),
    },
    "prodigy": {
        **dict.fromkeys(("eps", "d0", "d_coef"), AboveZero),
        "growth_rate": Annotated[float, Field(ge=1, allow_inf_nan=False)],
        "beta3": _Fraction,
        "slice_p": Positive,
        **dict.fromkeys(("decouple", "use_bias_correction", "safeguard_warmup"), StrictBool),
    },
}
STATE_ARGS = ("beta1", "slice_p", "d0")  # an optimizer's state is made for one value of each


def optimizer_args_for(optimizer: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments as their types. Raises ValueError for one that the optimizer lacks."""
    known, found = _OPTIMIZER_ARGS[optimizer], {}
    for key, value in sorted(given.items()):
        if key in ("lr", "betas", "weight_decay"):
            setting = "learning_rate" if key == "lr" else key
            raise ValueError(f"optimizer_args: {key} is a setting of its own, {setting}")
        if key not in known:
            takes = ", ".join(known) or "none"
            raise ValueError(f'optimizer_args: {optimizer} has no "{key:.50}"; it takes {takes}')
        try:
            found[key] = TypeAdapter(known[key]).validate_python(value)
        except ValidationError as error:
            raise ValueError(f"optimizer_args: {key}: {explain(error)}") from None
    if found.get("warmup_init") and not found.get("relative_step"):
        raise ValueError("optimizer_args: warmup_init needs relative_step = true")
    return found


def _address(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str | os.PathLike):
        return value
    return urls.normalise(value, (info.context or {}).get("folder", ""))


class TrainingConfig(Table):
    """What the engine reads of a run's settings. None takes the job's default."""

    NEEDS: ClassVar[tuple[str, ...]] = ()  # the modules of the "torch" extra that training imports

    model: Machine[str]
    out: Path

    steps: Annotated[Positive, Field(le=9_999_999)] | Unset = None
    batch_size: Defining[Annotated[Positive, Field(le=65_536)] | Unset] = None
    seed: Defining[Annotated[Count, Field(lt=2**63)]] = 0
    learning_rate: Branchable[AboveZero | Unset] = None
    schedule: Branchable[Schedule | Unset] = None
    warmup_steps: Branchable[Count | Unset] = None
    restarts: Branchable[Annotated[Count, Field(le=10_000)]] = 0
    weight_decay: Branchable[Amount] = 0.01
    max_grad_norm: Branchable[Amount | Unset] = None
    optimizer: Branchable[_Optimizer | Unset] = None
    betas: Branchable[tuple[_Fraction, _Fraction] | Unset] = None
    optimizer_args: Branchable[Params] = None
    ema_decay: Defining[_Fraction] = 0

    maximize: _Metric | None = None
    minimize: _Metric | None = None
    patience: Positive | None = None
    notes: Annotated[str, Field(max_length=10_000), AfterValidator(redact)] | None = None
    params: Defining[Params] = None

    checkpoint_every: Count | Unset = None
    keep_checkpoints: Positive | None = None
    evaluate_every: Count | Unset = None
    preview_every: Count | Unset = None
    mirror: Annotated[str | None, BeforeValidator(_address), Role.SPEED] = None

    backend: Machine[Literal["torch", "mlx"] | Unset] = None
    device: Machine[Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]] = "auto"
    precision: Machine[Literal["auto", "float32", "bfloat16", "float16"]] = "auto"
    deterministic: bool = True
    compile: Machine[bool] = False
    micro_batch_size: Machine[Positive | None] = None
    workers: Annotated[Positive, Field(le=4096)] = 1
    shard: bool = False
    ray_address: Annotated[str, Field(pattern=r"^\S+$")] | None = None

    @model_validator(mode="after")
    def _can_be_judged(self) -> Self:
        if self.maximize and self.minimize:
            raise ValueError("maximize and minimize both choose the best checkpoint; give one")
        if self.evaluate_every == 0 and (self.metric or self.patience):
            raise ValueError("maximize, minimize and patience need evaluate_every above 0")
        return self

    @model_validator(mode="after")
    def _args_suit_the_optimizer(self) -> Self:
        if self.optimizer and self.optimizer_args:
            optimizer_args_for(self.optimizer, self.optimizer_args)
        return self

    @property
    def metric(self) -> str | None:
        """The metric that the user chose to judge by."""
        return self.maximize or self.minimize

    @classmethod
    def keys_with(cls, role: Role) -> tuple[str, ...]:
        """Returns the names of the settings that have a role."""
        return _keys_with(cls, role)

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


@functools.cache
def _keys_with(config_class: type[TrainingConfig], role: Role) -> tuple[str, ...]:
    return tuple(key for key, field in config_class.model_fields.items() if role in field.metadata)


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


class LoraConfig(TrainingConfig):
    """The settings of a job that can train LoRA layers, or another kind of adapter."""

    adapter: Shaping[Literal["lora", "dora", "lokr"] | Unset] = None
    rank: Shaping[Rank | Unset] = None
    alpha: Shaping[AboveZero | Unset] = None
    targets: Shaping[_Targets | None] = None
    lokr_factor: Shaping[Annotated[Positive, Field(le=65_536)] | None] = None
    lokr_full_rank: Shaping[bool | None] = None
    lora_dropout: Defining[Annotated[_Fraction | None, AfterValidator(lambda p: p or None)]] = None

    @model_validator(mode="after")
    def _suits_the_adapter(self) -> Self:
        if self.adapter not in (None, "lokr") and (self.lokr_factor or self.lokr_full_rank):
            raise ValueError('lokr_factor and lokr_full_rank need adapter = "lokr"')
        return self

    @property
    def torch_only(self) -> list[str]:
        """The settings in use that MLX does not have."""
        keys = ["lora_dropout"] if self.lora_dropout else []
        return keys if self.adapter in (None, "lora") else [f'adapter = "{self.adapter}"', *keys]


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
    config: AnyConfig,
    defaults: Mapping[str, Any],
    derived: Mapping[str, Any] | None = None,
    optimizer_defaults: Mapping[str, Any] = OPTIMIZER_DEFAULTS,
) -> AnyConfig:
    """Returns the config with a value for each setting that the user left unset.

    What is `derived` from the user's other settings comes first, then a default for the chosen
    optimizer, and then a general one. Of each sort, the job's `defaults` come first.
    """
    general = {**optimizer_defaults, **defaults}
    optimizer = config.optimizer or general["optimizer"]
    values = {
        **general,
        **optimizer_defaults[BY_OPTIMIZER].get(optimizer, {}),
        **defaults.get(BY_OPTIMIZER, {}).get(optimizer, {}),
        **(derived or {}),
    }
    del values[BY_OPTIMIZER]
    unset = {
        key: value
        for key, value in values.items()
        if getattr(config, key) is None and key not in config.overruled_defaults
    }
    if isinstance(config, LoraConfig) and not (config.alpha or unset.get("alpha")):
        unset["alpha"] = config.rank or unset.get("rank")
    if isinstance(config, LoraConfig) and not config.adapter:
        unset.setdefault("adapter", "lora")
    return revise(config, unset)


def optimizer_warnings(user_config: TrainingConfig, optimizer: str) -> list[str]:
    """Returns a warning for each of the user's settings that does not suit the optimizer."""
    betas, rate, found = user_config.betas, user_config.learning_rate, []
    if betas and optimizer == "adafactor":
        found.append(f"betas = {betas!r} has no effect: Adafactor has none")
    if betas and optimizer == "muon" and betas[1] != 0.999:
        found.append(
            "the second of betas has no effect: Muon has only a momentum, which is the first"
        )
    if (user_config.optimizer_args or {}).get("relative_step"):
        idle = ("learning_rate", "schedule", "warmup_steps")
        found += [
            f"{key} has no effect: with relative_step, Adafactor sets its own rate"
            for key in idle
            if getattr(user_config, key) not in (None, "constant", 0)
        ]
    if rate and optimizer == "prodigy" and rate < 0.1:
        found.append(
            f"learning_rate = {rate:g} multiplies the rate that Prodigy finds, and 1 is usual"
        )
    return found
