"""What training needs of a config, once nothing is left to a default."""

import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Self

from tunebook.core.config import Config, Target
from tunebook.core.window import Bucket, Window

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Settings:
    resolution: int | Size | None  # None where there are `buckets`
    frames: tuple[int, ...] | None
    buckets: tuple[Bucket, ...] | None
    fps: float | None  # None for a model of pictures
    windows: int | None
    masks: Path | None
    crops: int
    flip: bool
    prompt: str | None
    trigger: str | None
    caption_variants: bool | None
    caption_dropout: float
    class_prompt: str | None
    class_data: Path | None
    class_images: int
    prior_weight: float
    steps: int
    batch_size: int
    seed: int
    learning_rate: float
    schedule: str
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float
    timestep_power: float
    guidance: float
    rank: int
    alpha: float
    targets: tuple[str | Target, ...] | None
    checkpoint_every: int
    keep_checkpoints: int | None
    evaluate_every: int
    preview_every: int
    preview_prompts: tuple[str, ...] | None
    preview_count: int
    preview_steps: int
    preview_guidance: float | None
    preview_bucket: Bucket | None
    backend: str
    device: str
    precision: str
    deterministic: bool
    quantize: int | None
    memory_budget: int | None
    gradient_checkpointing: bool
    checkpointed_blocks: int | None
    micro_batch_size: int | None
    workers: int
    shard: bool

    @classmethod
    def of(cls, filled: Config) -> Self:
        return cls(**{field.name: getattr(filled, field.name) for field in fields(cls)})

    @property
    def size(self) -> Size:
        """Of every input, where there is only one."""
        if self.buckets:
            return self.buckets[0][2], self.buckets[0][1]
        side = self.resolution
        assert side
        return (side, side) if isinstance(side, int) else side

    @property
    def sample_size(self) -> Size:
        return (
            (self.preview_bucket[2], self.preview_bucket[1]) if self.preview_bucket else self.size
        )

    @property
    def sample_window(self) -> Window | None:
        """The length and rate of samples, if they are clips."""
        if self.fps is None:
            return None
        bucket = self.preview_bucket or (self.buckets[0] if self.buckets else None)
        return Window(0, bucket[0] if bucket else max(self.frames or [1]), self.fps)

    def checkpointed(self, blocks: int) -> int:
        """How many of a model's blocks are run again for the gradient. They are its first ones:
        the backward pass reaches those last, when it has freed what the others kept."""
        if self.checkpointed_blocks is None:
            return blocks if self.gradient_checkpointing else 0
        return min(self.checkpointed_blocks, blocks)

    @property
    def slice_size(self) -> int:
        """Examples in a worker's memory at a time. Prior preservation doubles the batch."""
        whole = self.batch_size * (2 if self.class_prompt or self.class_data else 1)
        share = math.ceil(whole / self.workers)
        size = min(self.micro_batch_size or share, share)
        # Slices are dealt out in turn, so those of several workers are evened out.
        return size if self.workers == 1 else math.ceil(share / math.ceil(share / size))
