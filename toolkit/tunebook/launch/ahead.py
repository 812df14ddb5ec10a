"""Ahead of a run, and with no run folder: what it would need, and its cache filled."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tunebook import models
from tunebook.core.config import Config
from tunebook.core.errors import TunebookError, require, warn
from tunebook.core.protocols import State
from tunebook.data.examples import adopt, survey
from tunebook.data.plan import Cached, Forecast, Planned
from tunebook.launch.job import Job, assemble
from tunebook.launch.progress import progress_bar
from tunebook.store import cache
from tunebook.store.record import Record

if TYPE_CHECKING:
    from tunebook.launch.midi_job import MidiJob


def forecast(config: Config) -> Forecast:
    job, state = without_a_run(config, weights=False)
    if not isinstance(job, Job):
        raise TunebookError(
            f"{config.model}: trains on MIDI, which has no buckets to plan; see its phrases with "
            "tb.explore.dataset(config.data)"
        )

    from tunebook.launch import budget
    from tunebook.models import memory

    buckets = {
        size: [job.record.examples[index].path for index in dict.fromkeys(members)]
        for size, members in sorted(job.data.buckets.items())
    }
    data = job.data
    planned = {
        each.path: Planned(
            each, data.originals.file(each), data.views(i), data.framing.left_out.get(i)
        )
        for i, each in enumerate(job.record.examples)
        if not each.held_out
    }
    settings = job.settings
    needs = memory.Footprint.of(job.family, settings, state, job.bucket_views()).needs(settings)
    warnings = list(dict.fromkeys(job.warnings + budget.shortfalls(needs, job.record)))
    chosen = job.record.fit.get("chosen", {})
    name = os.path.basename(config.model)
    return Forecast(
        name, config.data, buckets, needs, budget.room(settings), warnings, planned, chosen
    )


def precompute(config: Config, progress: bool) -> Cached:
    """Each entry is whole on disk as soon as it is made, so a second call makes only the rest."""
    job, state = without_a_run(config, weights=True)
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


def without_a_run(config: Config, weights: bool) -> "tuple[Job | MidiJob, State]":
    record = adopt(Record(config), survey(config, partial(models.medium, config.model)))
    require("torch", "Reading a model", "torch", "diffusers", "transformers")
    return assemble(None, record, models.locate(config.model, None, weights=weights), None)
