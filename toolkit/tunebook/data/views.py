"""What the views of the jobs that train on a folder have in common."""

import os
from pathlib import Path

from tunebook.config import Config
from tunebook.data.record import FolderRecord
from tunebook.data.samples import strip_labels
from tunebook.errors import amount
from tunebook.runs import samples
from tunebook.runs.reader import RunReader
from tunebook.views import style
from tunebook.views.job_views import Setting, config_settings

MEASURED_BY = (
    *("model", "quantize", "data", "held_out", "masks", "resolution", "guidance", "prompt"),
    *("caption_variants", "seed", "bars", "sequence_length", "held_out_share", "vocab"),
    *("pipeline", "controls", "resolutions", "image_to_video", "v_prediction", "noise_offset"),
    "evaluation_draws",
)


def folder_settings(record: FolderRecord, config: Config) -> dict[str, Setting]:
    """Returns a run's settings. Files are compared by content, since paths vary by machine."""
    settings = config_settings(record, config)
    for key in Config.PATHS:
        words = settings[key].words
        settings[key] = Setting(
            Path(words).name if os.path.isabs(words) else words, _content(record, key)
        )
    if config.memory_budget:
        settings["memory_budget"] = Setting(amount(config.memory_budget), config.memory_budget)
    if isinstance(size := config.resolution, tuple):
        settings["resolution"] = Setting(f"{size[0]} × {size[1]}", size)
    return settings


def sample_names(run: RunReader, step: int) -> list[str]:
    """Returns what a player calls each sample of a step."""
    stored = strip_labels(samples.path_of(run.folder, step, ".png"))
    return [f"step {step:,}, seed {seed}: {style.shorten(text, 60)}" for seed, text in stored]


def _content(record: FolderRecord, key: str) -> object:
    if key == "model":
        return record.model_fingerprint or record.user_config.model
    if key == "start_from":
        return record.start_fingerprint or record.user_config.start_from
    if key == "masks":
        return sorted((example.digest, example.mask) for example in record.in_use if example.mask)
    if key == "controls":
        return sorted(
            (example.digest, example.control) for example in record.in_use if example.control
        )
    if key not in ("data", "held_out", "class_data"):  # the run has no digest of it
        return os.path.basename(getattr(record.user_config, key) or "")
    of_this_role = [example for example in record.in_use if example.held_out == (key == "held_out")]
    examples = record.class_in_use if key == "class_data" else of_this_role
    return sorted(
        (example.digest, example.caption or example.label or "", example.repeats)
        for example in examples
    )
