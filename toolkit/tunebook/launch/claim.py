"""Taking charge of a run folder: check everything, then lock it and set it at its next step.

Nothing here loads a model, and nothing in the folder changes until every check has passed.
"""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from tunebook.errors import DamagedError, TunebookError, listed, require, tell, warn
from tunebook.launch import mirroring
from tunebook.runs import (
    atomic,
    checkpoints,
    history,
    judging,
    lock,
    metrics,
    provenance,
    status,
    trial,
)
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.history import has_trained
from tunebook.runs.identity import CHANGES, DEFINING, Difference, Part, differences, texts
from tunebook.runs.job import ConfigT, InputsT, Job, OpenRun, RecordT, job_named
from tunebook.runs.record import Record
from tunebook.runs.remote import replica
from tunebook.runs.remote.mirror import is_mirror
from tunebook.training.config import Role, TrainingConfig
from tunebook.training.schedule import close_segment

_LOADING_SECONDS = 120
# The optimizers that a config may name and that MLX lacks, with the extra and module of each.
_TORCH_ONLY = {
    "adamw8bit": ("quantize", "bitsandbytes"),
    "adafactor": ("torch", "transformers"),
    "prodigy": ("torch", "prodigyopt"),
}


class OtherRunError(TunebookError):
    """A folder holds a run that this very call did not make."""

    def __init__(self, folder: Path, changes: list[Difference]) -> None:
        lines = texts(changes, *CHANGES)
        super().__init__(listed(f"{folder}: holds a different run", lines) + _NEW_OUT)
        self.changes = changes


_NEW_OUT = "\nUndo the change, or choose another `out`"


def claim(
    job: Job[ConfigT, RecordT, InputsT],
    config: ConfigT,
    inputs: InputsT,
    checkpoint: Checkpoint | None = None,
    *,
    attach: bool = False,
    accept_changed_data: bool = False,
    must_be_same: bool = False,
) -> OpenRun[RecordT, InputsT] | None:
    """Locks the run in the config's `out`, to train it from `checkpoint`, by default its newest.

    Returns None if there is nothing to do: the run has all its steps, or with `attach`, it is
    training already. With `must_be_same`, even a change that a run could go on with raises
    OtherRunError.
    """
    folder, config = config.out, mirroring.for_sweep(config)
    refuse_unusable(config)
    with mirroring.consulted(config, may_restore=not checkpoint) as mirror, ExitStack() as cleanup:
        # A new run is described before its folder is made, so that a refusal leaves nothing behind.
        is_new = not (checkpoint or has_trained(folder) or lock.is_held(folder))
        record = job.describe(config, inputs, None, None) if is_new else None
        try:
            held = cleanup.enter_context(lock.acquire(folder))
        except lock.BusyError:
            if not (attach or must_be_same):
                raise
            live = own_record(job, _live_record(folder, config))
            wanted = _described(job, config, inputs, live, None, must_be_same)
            if not attach:
                raise
            _attach(job, live, wanted, accept_changed_data)
            return None

        point = checkpoint or _resume_point(folder)
        step = point.step if point else 0
        if stored := _stored_record(folder, point):
            earlier = own_record(job, stored)
            if point:
                _refuse_stray(point, earlier)
            wanted = _described(job, config, inputs, earlier, point, must_be_same)
            record = _continued(job, earlier, wanted, point, bool(checkpoint), accept_changed_data)
            if record is None:
                given = {"notes": wanted.user_config.notes, "mirror": config.mirror}
                noted = stored.user_config.model_copy(
                    update={key: value for key, value in given.items() if value is not None}
                )
                if noted != stored.user_config:
                    records.write(folder, replace(stored, user_config=noted))
                mirror.complete()
                return None
        else:
            record = record or job.describe(config, inputs, None, None)
            made_by = provenance.with_surroundings(trial.noted(record.provenance, folder))
            record = replace(record, provenance=made_by)
            for note in record.notes:
                tell(note)
        require("torch", "Training", *config.NEEDS)
        if config.workers > 1:
            require("ray", "Training with several workers", "ray", "pyarrow")

        mirror.take(step)
        with suppress(FileNotFoundError):  # so that an old crash is not given as a new one's cause
            os.replace(folder / status.OUTPUT, folder / f"{status.OUTPUT}.1")
        if point and checkpoints.home(point.path) != folder:
            _tidy(folder)
            history.go_on_in(point, record, folder)
        else:
            rewind(folder, stored or record, step)
        records.write(folder, record)
        status.write(folder, "starting", "Loading the model", step)
        mirror.announce()
        cleanup.pop_all()
        return OpenRun(record, point, inputs, held)


def _live_record(folder: Path, config: TrainingConfig) -> Record:
    """Until a run has loaded its model, it knows neither its defaults nor that model's fingerprint.
    If those may decide whether a config is the same, this waits for them."""
    deadline = time.monotonic() + _LOADING_SECONDS
    while True:
        record = records.read(folder)
        given = record.user_config
        unset = (key for key in config.keys_with(Role.DEFINING) if getattr(given, key, 0) is None)
        is_open = given.model != config.model or any(getattr(config, key) for key in unset)
        is_loading = (
            lock.is_held(folder) and status.last_written(folder)["message"] != status.QUEUED
        )
        if record.has_begun or not (is_open and is_loading) or time.monotonic() > deadline:
            return record
        time.sleep(0.2)


def _described(
    job: Job[ConfigT, RecordT, InputsT],
    config: ConfigT,
    inputs: InputsT,
    earlier: RecordT,
    point: Checkpoint | None,
    must_be_same: bool,
) -> RecordT:
    """Returns a run's record as a call would have it. One that gives no notes leaves the run's."""
    if config.notes is None:
        config = config.model_copy(update={"notes": earlier.user_config.notes})
    wanted = job.describe(config, inputs, earlier, point)
    # A sweep's runs are compared with each other, so none may go on with other code.
    parts = CHANGES if must_be_same else (Part.CODE,) if trial.of_run(config.out) else ()
    if parts and (changes := [c for c in differences(earlier, wanted) if c.part in parts]):
        raise OtherRunError(config.out, changes)
    return wanted


def own_record(job: Job[ConfigT, RecordT, InputsT], record: Record) -> RecordT:
    """Returns a stored record for the job to bring up to date. Raises if it is another job's."""
    if record.job != job.name or not isinstance(record, job.record):
        title = job_named(record.job).wording.title
        raise TunebookError(f"{record.user_config.out}: holds a {title}; choose another `out`")
    return replace(record, warnings=())


def _continued(
    job: Job[ConfigT, RecordT, InputsT],
    earlier: RecordT,
    wanted: RecordT,
    point: Checkpoint | None,
    is_chosen_point: bool,
    accept_changed_data: bool,
) -> RecordT | None:
    """Returns the record with which a run goes on, or None if it has no steps left. Raises if the
    call that `wanted` describes cannot be this run."""
    folder, step = wanted.user_config.out, point.step if point else 0
    record = _with_total(earlier, wanted, step)
    total = judging.last_step(record, metrics.Log(folder), step) or 0
    found = differences(earlier, record)
    _refuse_other_run(earlier, found)
    if point and is_chosen_point and step > total:
        raise TunebookError(f"{point.path}: is already past step {total}")

    trains_on = step < total
    takes_new_data = trains_on or is_chosen_point
    if not (accept_changed_data and takes_new_data):
        # The data must be the checkpoint's, or else what the run has accepted since.
        saved = point.record if point else earlier
        unaccepted = texts(found, Part.DATA)
        untrained = texts(differences(saved, record), Part.DATA)
        is_unlike_saved = untrained or record.data_version != saved.data_version
        if (unaccepted and is_unlike_saved) or (untrained and not takes_new_data):
            raise _other_data(job, earlier, unaccepted or untrained, None if trains_on else step)
        if untrained and point:
            warn(listed(f"{point.path}: going on with data accepted later", untrained))
    if record.data_version != earlier.data_version or step < record.data_since:
        record = replace(record, data_since=step)
    if step and (lines := texts(found, Part.CODE)):
        record = _with_other_code(record, lines, step, trains_on)
        made_by = provenance.after_edit(earlier.provenance, record.provenance, step)
        record = replace(record, provenance=made_by)
    elif step:
        record = replace(record, provenance=earlier.provenance)

    is_finished = step == total and status.last_written(folder)["state"] == "finished"
    if is_chosen_point or not (step > total or is_finished):
        return record
    if lines := texts(found, Part.OPTION):
        heading = f"{folder}: is at step {step}, with no steps left, so these were not applied:"
        more = "more patience" if total < (record.config.steps or 0) else f"more than {step} steps"
        message = f"{listed(heading, lines)}\nResume with {more}, or use a new `out`"
        if trial.of_run(folder):  # where nobody would see a warning
            raise TunebookError(message)
        warn(message)
    return None


def _attach(
    job: Job[ConfigT, RecordT, InputsT], live: RecordT, wanted: RecordT, accept_changed_data: bool
) -> None:
    """Raises unless a call is the run that is training, and warns of what it cannot change."""
    folder, found = live.user_config.out, differences(live, _with_total(live, wanted, 0))
    _refuse_other_run(live, found)
    if (lines := texts(found, Part.DATA)) and not accept_changed_data:
        raise _other_data(job, live, lines, None)
    if lines := texts(found, Part.CODE, Part.DATA):
        heading = f"{folder}: is training with something else"
        raise TunebookError(f"{listed(heading, lines)}\nStop it, or choose another `out`")
    mirrors = [f"mirror = {wanted.config.mirror}" for each in found if each.name == "mirror"]
    if lines := texts(found, Part.OPTION, Part.NOTES) + mirrors:
        total = f" to step {live.config.steps}" if live.config.steps else ""
        warn(listed(f"{folder}: is training{total}; stop it first to make a change to", lines))


def _with_total(earlier: RecordT, wanted: RecordT, step: int) -> RecordT:
    """Returns the record with its total of steps, which stays the run's unless the call gives one.
    Another total begins a new segment of the schedule, unless the record has planned its own."""
    total, config = earlier.config.steps, wanted.user_config
    is_planned = wanted.schedule_segments != earlier.schedule_segments
    if config.steps in (None, total) or total is None or is_planned:
        config = config.model_copy(update={"steps": config.steps or total})
        return replace(wanted, user_config=config)
    shared = wanted.forks[-1].step if wanted.forks else 0  # a replay keeps its parent's rates
    segments = close_segment(wanted.schedule_segments, max(step, shared), total)
    return replace(wanted, schedule_segments=segments)


def _with_other_code(record: RecordT, lines: list[str], step: int, trains_on: bool) -> RecordT:
    """Marks the step after which other code trains. Raises if the old weights would be all that
    the new code got."""
    folder = record.user_config.out
    if not trains_on:
        raise TunebookError(
            listed(f"{folder}: has all its {step:,} steps, and other code trained them", lines)
            + "\nChoose another `out`, or undo the edit. tb.Run(out).load_into(model) gives the "
            "old weights"
        )
    heading = (
        f"{folder}: goes on from step {step:,} with other code. The charts mark that step, and "
        "earlier losses no longer count for the best checkpoint, the ranking or a comparison"
    )
    warnings = (*record.warnings, listed(heading, lines))
    return replace(record, code_changes=(*record.code_changes, step), warnings=warnings)


def _refuse_other_run(earlier: Record, found: list[Difference]) -> None:
    if lines := texts(found, *DEFINING):
        raise TunebookError(
            listed(f"{earlier.user_config.out}: holds a different run", lines)
            + "\nThese define a run. Put them back, or train from step 0 in a new `out`"
        )


def _other_data(
    job: Job[ConfigT, RecordT, InputsT], earlier: RecordT, lines: list[str], last: int | None
) -> TunebookError:
    """`last` is the run's last step, if it has none left."""
    go_on = "go on" if last is None else f"train past step {last:,}"
    accept = "accept_changed_data=True"
    if not job.wording.how_to_resume:
        accept = f"resume(run, {accept}), or `tunebook resume --accept-changed-data`"
    return TunebookError(
        listed(f"{earlier.user_config.out}: was trained on other data", lines)
        + f"\nPut it back, choose another `out`, or {go_on} with {accept}"
    )


def _refuse_stray(checkpoint: Checkpoint, record: Record) -> None:
    """Raises if a checkpoint was copied into the run's folder from another run."""
    found = differences(record, checkpoint.record)
    lines = texts(found, Part.JOB, Part.SETTING, Part.OPTIMIZER)
    if other_data := record.data_difference(checkpoint.record):
        lines.append(other_data)
    if texts(found, Part.MODEL):
        lines.append("it was trained on another model")
    if lines:
        raise TunebookError(f"{checkpoint.path}: belongs to another run: {lines[0]}; move it away")


def _stored_record(folder: Path, point: Checkpoint | None) -> Record | None:
    """Returns the record of the run that goes on in a folder, which may come from another one."""
    source = checkpoints.home(point.path) if point else folder
    if source != folder and has_trained(folder):
        raise TunebookError(f"{folder}: already holds a run; resume it, or choose another `out`")
    if source is None:  # a lone checkpoint
        return point.record if point else None
    return trained_record(source, point)


def _resume_point(folder: Path) -> Checkpoint | None:
    """Returns the newest checkpoint from which the run can go on with no hole in its curve. A
    folder that was copied while it trained may have checkpoints that are later than its log."""
    newest = checkpoints.newest(folder)
    last, written = metrics.Log(folder).last_step(), status.last_written(folder)
    if not last and written["state"] not in ("starting", "running"):
        return newest  # a lone checkpoint, whose curve begins after it
    logged = max(last, written["first_step"])
    if newest is None or newest.step <= logged:
        return newest
    if record := trained_record(folder, newest):
        _refuse_stray(newest, record)
    del newest  # two checkpoints may not fit in memory
    return checkpoints.newest(folder, at_most=logged)


def rewind(folder: Path, record: Record, step: int) -> None:
    """Sets a locked folder at `step`."""
    _tidy(folder)
    if aside := history.rewind(folder, record, step):
        warn(f"{folder}: going back to step {step}; what came after it is kept in {aside}")


def _tidy(folder: Path) -> None:
    atomic.sweep(folder)
    (folder / status.STOP).unlink(missing_ok=True)


def refuse_unusable(config: TrainingConfig) -> None:
    """Raises for what is wrong with any job."""
    refuse_foreign(config.out)
    refuse_unusable_settings(config)


def refuse_unusable_settings(config: TrainingConfig) -> None:
    _refuse_unusable_optimizer(config)
    if config.workers == 1:
        return
    if config.backend == "mlx":
        raise TunebookError('MLX trains in one process; set workers to 1, or backend to "torch"')
    if config.device not in ("auto", "cpu", "cuda"):
        raise TunebookError(
            f'several workers cannot share device "{config.device}"; set it to "auto", "cuda" or '
            '"cpu", and choose GPUs with CUDA_VISIBLE_DEVICES'
        )
    if (config.ray_address or "").startswith("ray://"):
        raise TunebookError(
            f"{config.ray_address}: Ray Client cannot see the run folder; run this on a node of "
            'the cluster, with its head\'s host:port or "auto" as ray_address'
        )


def refuse_foreign(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise TunebookError(f"{folder}: is a file; `out` should be a new or empty folder")
    replica.refuse_as_out(folder)
    if is_mirror(folder):
        raise TunebookError(f"{folder}: is a run's mirror; give it as `mirror`, with another `out`")
    ours = records.is_run(folder) or checkpoints.listing(folder)
    # A sweep may be stopped while its next run is being claimed.
    if not ours and any(path.name != status.STOP for path in folder.glob("[!.]*")):
        raise TunebookError(f"{folder}: holds files that are not a run; choose another `out`")


def trained_record(folder: Path, point: Checkpoint | None) -> Record | None:
    """Returns the record of a run that has trained. One that failed before step 1 has nothing to
    lose."""
    if not has_trained(folder):
        return None
    try:
        return records.read(folder)
    except DamagedError:
        if point is None:
            raise
        return point.record


def _refuse_unusable_optimizer(config: TrainingConfig) -> None:
    if config.optimizer in _TORCH_ONLY:
        name, (extra, module) = f'optimizer "{config.optimizer}"', _TORCH_ONLY[config.optimizer]
        if config.backend == "mlx":
            raise TunebookError(f'{name} needs backend "torch"')
        require(extra, name, module)
