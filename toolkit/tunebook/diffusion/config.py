"""The settings of a diffusion run. docs/config.md describes each."""

from collections.abc import Collection
from typing import Annotated

from pydantic import Field

from tunebook.data.config import DatasetConfig, OptionalModelName, OptionalPaths
from tunebook.training.config import Branchable, Defining, LoraConfig, Machine, Role
from tunebook.values import (
    MAX_CAPTION_BYTES,
    AboveZero,
    Amount,
    Bits,
    Bytes,
    Count,
    Positive,
    Unset,
)


class DiffusionConfig(DatasetConfig, LoraConfig):
    """None takes the default of the model's family."""

    pipeline: OptionalModelName = None
    v_prediction: Defining[bool | None] = None
    image_to_video: Defining[bool | None] = None

    epochs: Annotated[AboveZero, Field(le=1_000_000)] | None = None

    text_encoder_learning_rate: Annotated[Branchable[AboveZero | None], Role.SHAPING] = None
    clip_skip: Defining[Annotated[Positive, Field(le=32)] | None] = None
    class_word: Defining[Annotated[str, Field(pattern=r"\S", max_length=1000)] | None] = None

    timestep_power: Defining[AboveZero | Unset] = None
    min_snr_gamma: Defining[AboveZero | None] = None
    noise_offset: Defining[Annotated[Amount, Field(le=1)]] = 0
    guidance: Defining[Amount] = 1

    preview_steps: Annotated[Positive, Field(le=1000)] | Unset = None
    preview_guidance: Amount | None = None
    negative_prompt: Annotated[str, Field(max_length=MAX_CAPTION_BYTES)] | None = None
    preview_control: OptionalPaths = None

    quantize: Machine[Bits | None] = None
    allow_quantize: bool = False
    memory_budget: Bytes | None = None
    gradient_checkpointing: bool | Unset = None
    checkpointed_blocks: Count | None = None
    offloaded_blocks: Count | None = None

    @property
    def examples_per_step(self) -> int:
        """Prior preservation doubles the batch."""
        return self.batch_size * (2 if self.class_prompt or self.class_data else 1)

    @property
    def torch_only(self) -> list[str]:
        keys = ("text_encoder_learning_rate", "class_word")
        return super().torch_only + [key for key in keys if getattr(self, key)]

    @property
    def overruled_defaults(self) -> Collection[str]:
        """A starting adapter brings its own layers, and buckets their own lengths and sizes."""
        overruled = ["targets"] if self.start_from else []
        return [*overruled, "frames", "resolution"] if self.buckets else overruled
