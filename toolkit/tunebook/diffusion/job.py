"""The diffusion job. Importing this loads no ML framework."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.data import examples
from tunebook.data.check import EVERY_MEDIUM, PICTURES, VIDEO, Medium
from tunebook.data.job import (
    Resume,
    as_one_note,
    describe_folder,
    refuse_unlike_nodes,
    reopen_folder,
)
from tunebook.data.samples import sample_stills
from tunebook.diffusion import models
from tunebook.diffusion.checks import untrained_prompt
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.inputs import read_batch, read_samples
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.training import assemble
from tunebook.errors import TunebookError, listed, warn
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import Part, differences, texts
from tunebook.runs.job import Job, OpenRun, Planner, Wording
from tunebook.training.config import revise
from tunebook.training.task import State, Task, Track
from tunebook.training.workers import ALONE

if TYPE_CHECKING:
    from tunebook.views.job_views import JobViews

_Run = OpenRun[DiffusionRecord, Resume | None]


def describe(
    config: DiffusionConfig,
    resume: Resume | None,
    earlier: DiffusionRecord | None,
    checkpoint: Checkpoint | None,
) -> DiffusionRecord:
    if earlier is None:
        record = new_record(config)
        return as_one_note(replace(record, notes=(*record.notes, *untrained_prompt(record))))
    _refuse_unshardable(config)
    if not config.steps and (steps := earlier.steps_for(config)):
        config = revise(config, {"steps": steps})
    record = replace(earlier, user_config=config)
    return describe_folder(record, earlier, resume, _media(config, earlier), _fingerprint)


def new_record(config: DiffusionConfig) -> DiffusionRecord:
    """Returns the record of a new run, whose `notes` say how its folders were read."""
    _refuse_unshardable(config)
    record = DiffusionRecord(config, JOB.name)
    return describe_folder(record, None, None, _media(config, None), _fingerprint)


def make_task(run: _Run) -> tuple[DiffusionRecord, Task, State]:
    record, workers = run.record, run.workers
    if models.lacks_weights(record):
        from tunebook.diffusion.savings import refuse_if_too_large

        refuse_if_too_large(record, run.checkpoint)
    pretrained = models.model_of(record, run.report)
    refuse_unlike_nodes(record, pretrained.fingerprint, workers)
    job, state = assemble(record.user_config.out, record, pretrained, run.checkpoint)
    if record.user_config.memory_budget:  # devices may differ, and workers must cut a batch alike
        fit = min(workers.gather(job.record.memory_fit), key=_memory_needed)
        job = replace(job, record=replace(job.record, memory_fit=fit))
    return job.record, job.task(state, workers), state


def _memory_needed(fit: dict[str, Any]) -> tuple[int, ...]:
    chosen = fit["chosen"]
    held = chosen.get("quantize", 16), -chosen.get("offloaded_blocks", 0)
    return *held, chosen["micro_batch_size"], -chosen["checkpointed_blocks"]


@contextmanager
def _reopen(
    run: OpenRun[DiffusionRecord, None], given: Mapping[str, Any], plan: Planner[DiffusionRecord]
) -> Iterator[_Run]:
    record, old = reopen_folder(run, given, plan, _fingerprint), run.record
    if not all(example.size for example in old.in_use):  # so its files must be measured
        measured = describe(examples.relocate(old), Resume(), old, None)
        if changes := texts(differences(old, measured), Part.DATA):
            raise TunebookError(listed(f"{old.config.out}: was trained on other data", changes))
        record = replace(record, examples=measured.examples)
    yield OpenRun(record, run.checkpoint, None)


def _refuse_unshardable(config: DiffusionConfig) -> None:
    if config.workers > 1 and config.shard and config.quantize:
        raise TunebookError("a quantised model cannot be sharded; choose shard or quantize")
    if config.workers > 1 and config.shard and config.offloaded_blocks:
        raise TunebookError("a sharded model cannot be offloaded; choose one or the other")


def _media(config: DiffusionConfig, earlier: DiffusionRecord | None) -> Sequence[Medium]:
    """Returns the media to read. It asks the model only if the files need that, as it may
    download."""
    others = [end for medium in EVERY_MEDIUM if medium is not PICTURES for end in medium.suffixes]
    if not any(
        name.endswith((*others, ".gif", "videos.txt")) for name in examples.file_names(config)
    ):
        return EVERY_MEDIUM
    if earlier and earlier.family and earlier.user_config.model == config.model:
        return VIDEO if earlier.config.fps else [PICTURES]
    return VIDEO if models.is_video(config) else [PICTURES]


def _fingerprint(record: DiffusionRecord) -> str:
    return models.of(record.user_config, record).fingerprint


def precompute(config: DiffusionConfig, track: Track) -> Iterable[Path]:
    """Fills the cache for a config, and returns its entries there."""
    record = new_record(config)
    job, state = assemble(None, record, models.model_of(record), None)
    for message in job.warnings:
        warn(message)
    if job.data.conditioning is None:
        return []
    for message in job.prepare(state, ALONE, track):
        warn(message)
    return {*job.data.conditioning.entries, *job.data.inputs.entries}


def _views() -> "JobViews":
    from tunebook.diffusion.views import VIEWS

    return VIEWS


JOB: Job[DiffusionConfig, DiffusionRecord, Resume | None] = Job(
    name="diffusion",
    config=DiffusionConfig,
    record=DiffusionRecord,
    describe=describe,
    make_task=make_task,
    wording=Wording("diffusion run", fixed_loss="fixed-noise loss"),
    reopen=_reopen,
    read_batch=read_batch,
    read_samples=read_samples,
    read_stills=sample_stills,
    views=_views,
)
