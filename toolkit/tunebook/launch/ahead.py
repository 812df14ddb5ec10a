"""Ahead of a run, and with no run folder: what it would need, and its cache filled."""

import math
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tunebook import models
from tunebook.core.config import Config
from tunebook.core.errors import TunebookError, require, warn
from tunebook.core.protocols import State
from tunebook.data.buckets import View
from tunebook.data.examples import adopt, survey
from tunebook.data.plan import Cached, Forecast, Planned, amount
from tunebook.launch.job import Job, assemble
from tunebook.launch.progress import progress_bar
from tunebook.store import cache
from tunebook.store.record import Record

if TYPE_CHECKING:
    from tunebook.launch.midi_job import MidiJob


def forecast(config: Config) -> Forecast:
    job, state = _without_a_run(config, weights=False)
    if not isinstance(job, Job):
        raise TunebookError(
            f"{config.model}: trains on MIDI, which has no buckets to plan; see its phrases with "
            "tb.explore.dataset(config.data)"
        )

    from tunebook.models import memory

    buckets = {
        size: [job.record.examples[index].path for index in dict.fromkeys(members)]
        for size, members in sorted(job.data.buckets.items())
    }
    data, preview = job.data, View(job.settings.sample_size, window=job.settings.sample_window)
    planned = {
        each.path: Planned(
            each, data.originals.file(each), data.views(i), data.framing.left_out.get(i)
        )
        for i, each in enumerate(job.record.examples)
        if not each.held_out
    }
    shown = [each.views[0] for each in planned.values() if each.views]
    if job.settings.preview_every or not preview.window:
        shown.insert(0, preview)
    largest = max(shown, key=lambda view: math.prod(view.bucket))
    needs = memory.estimate(job.family, job.settings, state, largest)
    device, available = memory.available(job.settings)
    cures = {
        "encoding captions": 'precision "bfloat16"',
        "training": "quantize, gradient_checkpointing, or a lower resolution or micro_batch_size",
        "previews": "quantize, a lower resolution, or preview_every = 0",
    }
    warnings = job.warnings + [
        f"{stage} needs about {amount(need.total)}, and {device} has {amount(available)}; "
        f"try {cures.get(stage, 'a lower resolution')}"
        for stage, need in needs.items()
        if need.total > available
    ]
    name = os.path.basename(config.model)
    return Forecast(name, config.data, buckets, needs, device, available, warnings, planned)


def precompute(config: Config, progress: bool) -> Cached:
    """Each entry is whole on disk as soon as it is made, so a second call makes only the rest."""
    job, state = _without_a_run(config, weights=True)
    for message in job.warnings:
        warn(message)
    data = job.data
    if data.texts is None:
        return Cached(cache.folder(), {}, {})

    def track(items: Sequence[Any], label: str) -> Iterator[Any]:
        with progress_bar(0, len(items), label, progress and bool(items), unit="item") as show:
            for done, item in enumerate(items, 1):
                yield item
                show(done, "")

    for message in job.prepare(state, track):
        warn(message)
    entries = data.texts.entries
    if isinstance(job, Job) and job.data.clips:
        entries |= job.data.inputs.entries | job.data.clips.entries
    return Cached.of(cache.folder(), entries)


def _without_a_run(config: Config, weights: bool) -> "tuple[Job | MidiJob, State]":
    record = adopt(Record(config), survey(config, partial(models.medium, config.model)))
    require("torch", "Reading a model", "torch", "diffusers", "peft", "transformers")
    return assemble(None, record, models.locate(config.model, None, weights=weights), None)
