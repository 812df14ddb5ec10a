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
from tunebook.launch.download import model_of
from tunebook.launch.job import Job, assemble
from tunebook.launch.limits import refuse_long_texts
from tunebook.launch.notices import readings, untrained_prompt
from tunebook.launch.progress import progress_bar
from tunebook.store import cache
from tunebook.store.record import Record

if TYPE_CHECKING:
    from tunebook.launch.midi_job import MidiJob


def forecast(config: Config) -> Forecast:
    job, state, notes = _assemble(config, weights=False)
    if not isinstance(job, Job):
        raise TunebookError(
            f"{config.model}: trains on MIDI, which has no buckets to plan; see its phrases with "
            "tb.explore.dataset(config.data)"
        )

    from tunebook.launch import budget, savings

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
        if not each.held_out and not each.is_class
    }
    needs, room = savings.needs(job, state), budget.room(job.settings)
    warnings = list(dict.fromkeys(job.warnings + budget.shortfalls(needs, job.record)))
    remarks = readings(config) + notes + untrained_prompt(job.record)
    if savings.peak(needs) > room:
        configs = models.locate(config.model, None, weights=False)
        remarks.append(savings.what_would_fit(job, state, configs))
    name, chosen = os.path.basename(config.model), job.record.chosen
    return Forecast(name, config.data, buckets, needs, room, warnings, planned, chosen, remarks)


def precompute(config: Config, progress: bool) -> Cached:
    """Each entry is whole on disk as soon as it is made, so a second call makes only the rest."""
    job, state = without_a_run(config, weights=True)
    cache.sweep()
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
    return _assemble(config, weights)[:2]


def _assemble(config: Config, weights: bool) -> "tuple[Job | MidiJob, State, list[str]]":
    """Returns a job, its first state, and what was understood of its folders."""
    refuse_long_texts(config)
    examples, notes = survey(config, partial(models.medium, config.model))
    record = adopt(Record(config), examples)
    require("torch", "Reading a model", "torch", "diffusers", "transformers")
    pretrained = model_of(record) if weights else models.locate(config.model, None, weights=False)
    return *assemble(None, record, pretrained, None), notes
