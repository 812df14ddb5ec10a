"""The diffusion job. Importing this loads no ML framework."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.data import examples
from tunebook.data.job import (
    Resume,
    as_one_note,
    describe_folder,
    refuse_unlike_nodes,
    reopen_folder,
)
from tunebook.data.samples import sample_stills
from tunebook.data.scan import EVERY_MEDIUM, PICTURES, VIDEO, Medium
from tunebook.diffusion import models
from tunebook.diffusion.checks import untrained_prompt
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.inputs import read_batch, read_samples
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.training import assemble
from tunebook.errors import TunebookError, amount, listed, require, warn
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import Difference, Part, differences, texts
from tunebook.runs.job import Job, OpenRun, Planner, Wording
from tunebook.training.config import revise
from tunebook.training.task import State, Task, Track
from tunebook.training.workers import ALONE

if TYPE_CHECKING:
    from tunebook.diffusion.plan import Plan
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
    record = describe_folder(record, earlier, resume, _media(config, earlier), _fingerprint)
    record = replace(record, findings=(*record.findings, *_overruled_changes(earlier, record)))
    saved = checkpoint.record if checkpoint else earlier
    return _with_family_code(record, saved) if isinstance(saved, DiffusionRecord) else record


def _with_family_code(record: DiffusionRecord, saved: DiffusionRecord) -> DiffusionRecord:
    """Returns the record with a finding if its family has been edited since `saved`."""
    if not saved.has_begun:
        return record
    code, findings = models.family_code(record), record.findings
    if saved.family_code and not code:
        models.of(record.user_config, saved, weights=False)  # raises, and says what is missing
    if models.is_other_code(saved.family_code, code):
        text = f"the code of the family {saved.family} is not what it was"
        findings += (Difference(Part.CODE, "family", text),)
    return replace(record, family_code=code, code_changes=saved.code_changes, findings=findings)


def _overruled_changes(earlier: DiffusionRecord, record: DiffusionRecord) -> Iterator[Difference]:
    """Yields a new `rank` or `alpha` that the config lacks, since `start_from` overrules it."""
    for key in ("rank", "alpha"):
        given, actual = getattr(record.user_config, key), getattr(record.config, key)
        if given not in (None, actual, getattr(earlier.user_config, key)):
            yield Difference(Part.SETTING, key, f"{key} was {actual!r} and is now {given!r}")


def new_record(config: DiffusionConfig) -> DiffusionRecord:
    """Returns the record of a new run, whose `notes` say how its folders were read."""
    _refuse_unshardable(config)
    record = DiffusionRecord(config, JOB.name)
    return describe_folder(record, None, None, _media(config, None), _fingerprint)


def make_task(run: _Run) -> tuple[DiffusionRecord, Task, State]:
    record, workers = run.record, run.workers
    if models.lacks_weights(record):
        _refuse_if_too_large(record, run.checkpoint)
    pretrained = models.model_of(record, run.report)
    refuse_unlike_nodes(record, pretrained.fingerprint, workers)
    setup, state = assemble(record.user_config.out, record, pretrained, run.checkpoint, workers)
    return setup.record, setup.task(state, workers), state


def _refuse_if_too_large(record: DiffusionRecord, checkpoint: Checkpoint | None) -> None:
    """Raises if a run whose weights have yet to be downloaded would not fit on its device. With
    the weights at hand, trying costs little and is surer than the estimate."""
    from tunebook.diffusion import budget, memory

    pretrained = models.of(record.user_config, record, weights=False)
    setup, state = assemble(None, record, pretrained, checkpoint)
    adviser = setup.adviser(state)
    needed, (device, whole) = (
        budget.peak(adviser.needs(setup.config)),
        memory.available(setup.config),
    )
    if needed > whole:
        raise TunebookError(
            f"{record.user_config.model}: this run needs about {amount(needed)}, and {device} has "
            f"{amount(whole)}, so no weights were downloaded. {setup.what_would_fit(adviser)}. To "
            "try it as it is, download them first with tb.precompute or `tunebook precompute`"
        )


@contextmanager
def _reopen(
    run: OpenRun[DiffusionRecord, None], given: Mapping[str, Any], plan: Planner[DiffusionRecord]
) -> Iterator[_Run]:
    record, old = reopen_folder(run, given, plan, _fingerprint), run.record
    if models.is_other_code(old.family_code, models.family_code(record)):
        raise TunebookError(
            f"{old.config.out}: was trained by other code of the family {old.family}, so its steps "
            "cannot be computed again; undo the edit, or train a new run"
        )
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


def plan(config: DiffusionConfig) -> "Plan":
    """Returns what a new run of a config would do with its data, and the memory that it needs."""
    from tunebook.diffusion.plan import make_plan

    record = new_record(config)
    require("torch", "Reading a model", "torch", "diffusers", "transformers")
    return make_plan(record, _plan_html)


def _plan_html(plan: "Plan") -> str:
    from tunebook.diffusion.views import plan_html

    return plan_html(plan)


def precompute(config: DiffusionConfig, track: Track) -> Iterable[Path]:
    """Fills the cache for a config, and returns its entries there."""
    record = new_record(config)
    setup, state = assemble(None, record, models.model_of(record), None)
    for message in setup.warnings:
        warn(message)
    if setup.data.conditioning is None:
        return []
    for message in setup.prepare(state, ALONE, track):
        warn(message)
    return {*setup.data.conditioning.entries, *setup.data.inputs.entries}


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
