"""The text-to-MIDI job. Importing this loads no ML framework."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.data.job import (
    Resume,
    adapter_fingerprint,
    as_one_note,
    describe_folder,
    refuse_unlike_nodes,
    reopen_folder,
)
from tunebook.data.samples import sample_pixels, sample_stills
from tunebook.errors import warn
from tunebook.midi import t5
from tunebook.midi.config import MidiConfig
from tunebook.midi.songs import SONGS, MidiRecord, Recipe, read_batch
from tunebook.runs.adapter_files import read_any
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.job import Job, OpenRun, Planner, Wording
from tunebook.training.task import State, Task, Track
from tunebook.training.workers import ALONE

if TYPE_CHECKING:
    from tunebook.views.job_views import JobViews

_Run = OpenRun[MidiRecord, Resume | None]


def describe(
    config: MidiConfig,
    resume: Resume | None,
    earlier: MidiRecord | None,
    checkpoint: Checkpoint | None,
) -> MidiRecord:
    """Returns the record of the run that a config asks for, with its songs and model."""
    Recipe.of(config)  # raises for an unknown key of `vocab`
    record = replace(earlier, user_config=config) if earlier else MidiRecord(config, JOB.name)
    return as_one_note(describe_folder(record, earlier, resume, [SONGS], _fingerprint))


def make_task(run: _Run) -> tuple[MidiRecord, Task, State]:
    """Returns the completed record, the task to train, and the state to start from."""
    from tunebook.midi.training import set_up_training

    setup, checkpoint = set_up_training(run.record.user_config.out, run.record), run.checkpoint
    refuse_unlike_nodes(setup.record, setup.record.model_fingerprint or "", run.workers)
    if checkpoint:
        setup.check_shapes(checkpoint.state.weights, str(checkpoint.path))
        return setup.record, setup.task(run.workers), checkpoint.state
    start = read_any(path) if (path := setup.config.start_from) else None
    record = replace(setup.record, start_fingerprint=adapter_fingerprint(start) if start else None)
    return record, setup.task(run.workers), setup.first_state(start, str(path))


@contextmanager
def _reopen(
    run: OpenRun[MidiRecord, None], given: Mapping[str, Any], plan: Planner[MidiRecord]
) -> Iterator[_Run]:
    yield OpenRun(reopen_folder(run, given, plan, _fingerprint), run.checkpoint, None)


def _fingerprint(record: MidiRecord) -> str:
    return t5.locate(record.user_config.model, record.model_revision).fingerprint


def precompute(config: MidiConfig, track: Track) -> Iterable[Path]:
    """Fills the cache for a config, and returns its entries there."""
    from tunebook.midi.training import set_up_training

    setup = set_up_training(None, describe(config, None, None, None))
    for message in setup.warnings + setup.prepare(ALONE, track):
        warn(message)
    return setup.data.texts.entries.values()


def _views() -> "JobViews":
    from tunebook.midi.views import VIEWS

    return VIEWS


JOB: Job[MidiConfig, MidiRecord, Resume | None] = Job(
    name="midi",
    config=MidiConfig,
    record=MidiRecord,
    describe=describe,
    make_task=make_task,
    wording=Wording(
        "text-to-MIDI run",
        fixed_loss="fixed-phrase loss",
        whole_model="is a whole text-to-MIDI model, not a LoRA adapter; share its checkpoint "
        "file, and play it with tunebook.midi.Composer",
    ),
    reopen=_reopen,
    read_batch=read_batch,
    read_samples=sample_pixels,
    read_stills=sample_stills,
    views=_views,
)
