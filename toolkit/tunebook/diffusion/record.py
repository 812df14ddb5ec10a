"""What a diffusion run records besides its files."""

import math
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from tunebook.adapters.adapter import Adapter
from tunebook.data.record import FolderRecord
from tunebook.diffusion.config import DiffusionConfig
from tunebook.runs.identity import Difference, Part
from tunebook.runs.paths import as_tuple, paths_in_words
from tunebook.runs.reader import RunReader
from tunebook.training.config import with_defaults
from tunebook.training.kinds import DORA
from tunebook.training.task import State


@dataclass(frozen=True)
class DiffusionRecord(FolderRecord[DiffusionConfig]):
    LOG_COLUMNS = ("timestep",)

    model_variants: dict[str, str] = field(default_factory=dict)
    model_pipeline: str = ""  # see `Adapter.pipeline`
    family_code: str | None = None  # see `Registration.code`
    epoch_size: int | None = None  # the number of examples in one, as it was at first
    preview_control: str | tuple[str, ...] | None = None  # the name of the run's copy of each
    # What `memory_budget` has `chosen`, and the settings that it was chosen `for`.
    memory_fit: dict[str, Any] = field(default_factory=dict)

    def resolve(self) -> DiffusionConfig:
        return self._resolve(self.chosen)

    @property
    def config_before_budget(self) -> DiffusionConfig:
        """The config without the values that `memory_budget` has chosen."""
        return self._resolve({})

    def _resolve(self, chosen: dict[str, Any]) -> DiffusionConfig:
        config, derived = self.user_config, dict(chosen)
        if config.resolutions:
            derived["resolution"] = max(config.resolutions)
        if steps := self.steps_for(config):
            derived["steps"] = steps
        if self.class_active:  # without class_data, they are those in kohya's `reg`
            folder = posixpath.commonpath([posixpath.dirname(e.path) for e in self.class_in_use])
            derived["class_data"] = config.data / re.sub(r"/\d+_[^/]*$", "", folder)
        if self.start_fingerprint and not config.targets and self.rules.takes_rank_of_start:
            config = config.model_copy(update={"rank": None, "alpha": None})  # `defaults` has them
        defaults = self.defaults
        if (config.learning_rate or config.betas) and not self.forks:  # a branch has its parent's
            defaults = defaults | {"optimizer": "adamw"}  # whose they are taken to be, as anywhere
        return with_defaults(config, defaults, derived, self.optimizer_defaults)

    def job_differences(self, now: Self) -> Iterator[Difference]:
        yield from super().job_differences(now)
        was, is_now = self.config.optimizer, now.config.optimizer
        if was != is_now and not (self.user_config.optimizer or now.user_config.optimizer):
            text = f"optimizer was {was!r} and is now {is_now!r}, since a rate alone means AdamW's"
            yield Difference(Part.SETTING, "optimizer", text)
        old, new = self.user_config.preview_control, now.user_config.preview_control
        if [file.name for file in as_tuple(old)] != [file.name for file in as_tuple(new)]:
            text = f"preview_control = {paths_in_words(new)}"
            yield Difference(Part.OPTION, "preview_control", text)

    def adapter(self, state: State) -> Adapter:
        """Only a DoRA depends on its base model's weights, and so says which those were."""
        pipeline = self.model_pipeline if state.kind == DORA else ""
        return replace(super().adapter(state), pipeline=pipeline, clip_skip=self.config.clip_skip)

    def steps_for(self, config: DiffusionConfig) -> int | None:
        """Returns the steps of a config's `epochs`."""
        if not config.epochs or self.epoch_size is None:
            return None
        batch_size = config.batch_size or self.defaults["batch_size"]
        return math.ceil(round(float(config.epochs * self.epoch_size / batch_size), 6))

    @property
    def chosen(self) -> dict[str, Any]:
        """The config values that `memory_budget` decides."""
        return self.memory_fit.get("chosen", {}) if self.user_config.memory_budget else {}


def record_of(run: RunReader) -> DiffusionRecord:
    """Returns a run's record, or raises if it is not a diffusion run."""
    record = run.record
    return run.require(
        record if isinstance(record, DiffusionRecord) else None, "folder of pictures"
    )
