"""What the engine calls to train a text-to-MIDI model. Importing this loads no ML framework."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

from tunebook.adapters.adapter import Adapter
from tunebook.config import Config
from tunebook.data.check import Medium
from tunebook.data.examples import resumed_config
from tunebook.data.record import FolderRecord
from tunebook.data.request import (
    FolderJob,
    adapter_fingerprint,
    for_sampling,
    refuse_unlike_nodes,
    reopen_folder_run,
)
from tunebook.data.samples import Samples
from tunebook.errors import TunebookError, warn
from tunebook.launch.local import Context
from tunebook.midi import files, model_files
from tunebook.midi.songs import SONGS
from tunebook.runs.adapter_files import read_any
from tunebook.runs.record import Record
from tunebook.training.task import State, Task, Track
from tunebook.training.workers import ALONE

__all__ = ["FOLDER_JOB", "Sampler", "for_sampling", "make_task", "reopen", "resumed_config"]


def make_task(context: Context) -> tuple[Record, Task, State]:
    from tunebook.midi.training import make_midi_job

    job, checkpoint = make_midi_job(context.folder, context.record), context.checkpoint
    refuse_unlike_nodes(job.record, job.record.model_fingerprint or "", context.workers)
    if checkpoint:
        job.fitted(checkpoint.state.weights, str(checkpoint.path))
        return job.record, job.task(context.workers), checkpoint.state
    start = read_any(path) if (path := job.config.start_from) else None
    record = replace(job.record, start_fingerprint=adapter_fingerprint(start) if start else None)
    return record, job.task(context.workers), job.first_state(start, str(path))


def _media_for(
    config: Config, names: Sequence[str], known: FolderRecord | None
) -> Sequence[Medium]:
    """Returns the media to read. A hub model is checked only given songs, as it may download."""
    if known:
        return [SONGS] if known.kind == "midi" else []
    is_folder = os.path.isabs(config.model) and os.path.isdir(config.model)
    may_ask = is_folder or any(name.endswith(files.SUFFIXES) for name in names)
    return [SONGS] if may_ask and model_files.is_t5(config.model) else []


def _fingerprint(config: Config, record: FolderRecord) -> str:
    return model_files.locate(config.model, record.model_revision).fingerprint


def _plan(record: FolderRecord, notes: list[str]) -> NoReturn:
    raise TunebookError(
        f"{record.user_config.model}: trains on MIDI, which has no buckets to plan; see its "
        "phrases with tb.explore.dataset(config.data)"
    )


def _precompute(record: FolderRecord, track: Track) -> Iterable[Path]:
    from tunebook.midi.training import make_midi_job

    job = make_midi_job(None, record)
    for message in job.warnings + job.prepare(ALONE, track):
        warn(message)
    return job.data.texts.entries.values()


FOLDER_JOB = FolderJob("midi", [SONGS], _media_for, _fingerprint, _plan, _precompute)
reopen = partial(reopen_folder_run, FOLDER_JOB)


class Sampler:
    """Draws with any weights outside training, in the process that `launch` keeps for that."""

    def __init__(self, record: FolderRecord) -> None:
        from tunebook.midi.training import make_midi_job

        self.record, self._job = record, make_midi_job(None, record)

    def draw(self, adapter: Adapter, labels: None) -> Samples:
        return self._job.draw(adapter.weights)
