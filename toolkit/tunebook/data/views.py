"""What the views of the jobs that train on a folder have in common."""

import os
from pathlib import Path

from tunebook.data.record import FolderRecord
from tunebook.data.samples import strip_labels
from tunebook.errors import amount
from tunebook.runs import samples
from tunebook.runs.paths import as_tuple
from tunebook.runs.reader import RunReader
from tunebook.training.config import Role
from tunebook.views import style
from tunebook.views.job_views import config_settings

MEASURED_BY = (
    *("model", "quantize", "data", "held_out", "masks", "resolution", "guidance", "prompt"),
    *("caption_variants", "seed", "bars", "sequence_length", "held_out_share", "vocab"),
    *("pipeline", "controls", "resolutions", "image_to_video", "v_prediction", "noise_offset"),
    *("evaluation_draws", "clip_skip"),
)


def folder_settings(record: FolderRecord) -> dict[str, str]:
    """Returns a run's settings in words. A path goes by its last part, as machines differ."""
    settings, config = config_settings(record), record.config
    for key in config.keys_with(Role.PATH):
        if paths := as_tuple(getattr(config, key)):
            settings[key] = ", ".join(Path(p).name if os.path.isabs(p) else p for p in paths)
    if budget := getattr(config, "memory_budget", None):
        settings["memory_budget"] = amount(budget)
    if isinstance(size := config.dataset.resolution, tuple):
        settings["resolution"] = f"{size[0]} × {size[1]}"
    return settings


def sample_names(run: RunReader, step: int) -> list[str]:
    """Returns what a player calls each sample of a step."""
    stored = strip_labels(samples.path_of(run.folder, step, ".png"))
    return [f"step {step:,}, seed {seed}: {style.shorten(text, 60)}" for seed, text in stored]
