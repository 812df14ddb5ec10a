"""Taking charge of a run folder: check everything, then lock it and set it at its next step.

Nothing here loads a model, and nothing in the folder changes until every check has passed.
"""

import os
import warnings
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from tunebook.core.config import PATHS, Config
from tunebook.core.errors import TunebookError, listed, require, tell, warn
from tunebook.core.schedule import close_leg
from tunebook.data.examples import adopt, differences, keep_sides, relocate, survey
from tunebook.launch.identity import (
    medium,
    refuse_other_batches,
    refuse_other_data,
    refuse_other_run,
    refuse_stray,
)
from tunebook.launch.limits import refuse_long_texts
from tunebook.launch.notices import unmade_changes, untrained_prompt
from tunebook.store import atomic, checkpoints, history, lock, metrics, status
from tunebook.store import record as records
from tunebook.store.checkpoints import Checkpoint
from tunebook.store.record import Example, Record


def claim(
    config: Config,
    *,
    checkpoint: Checkpoint | None = None,
    accept_changed_data: bool = False,
    attach: bool = False,
    resuming: bool = False,
) -> lock.Lock | None:
    """The lock of a run that is ready to train from `checkpoint`, by default its newest.

    None if there is nothing to do: the run has all its steps, or with `attach`, it is training.
    """
    _refuse_unsupported(config)
    folder = config.out
    refuse_foreign(folder)
    if records.is_run(folder):
        with suppress(records.DamagedError):
            if records.read(folder).is_keras:
                raise TunebookError(f"{folder}: holds a Keras run; choose another `out`")
    examples, notes = survey(config, partial(medium, config), _first_format(folder, checkpoint))
    with ExitStack() as cleanup:
        try:
            held = cleanup.enter_context(lock.acquire(folder))
        except lock.BusyError:
            if not attach:
                raise
            _attach(config, examples)
            return None

        point = checkpoint or checkpoints.newest(folder)
        source = checkpoints.home(point.path) if point else folder
        earlier = _trained_record(source, point) if source else point and point.record
        if source != folder and _trained_record(folder, None):
            raise TunebookError(
                f"{folder}: already holds a run; resume it, or choose another `out`"
            )
        step = point.step if point else 0
        record = Record(config)
        if earlier:
            refuse_other_run(earlier, config, resuming)
            examples = keep_sides(earlier, config, examples)
            if point:
                refuse_stray(point, earlier)
            refuse_other_batches(earlier, examples)
            if not accept_changed_data:
                refuse_other_data(earlier, point, config, examples)
            record = _carry_on(earlier, config, step)
            total = record.config.steps or 0
            if checkpoint and step > total:
                raise TunebookError(f"{checkpoint.path}: is already past step {total}")
            finished = status.last_word(folder)["state"] == "finished"
            if not checkpoint and (step > total or (step == total and finished)):
                _say_unmade(earlier, config, examples, step, resuming)
                return None
        else:
            refuse_long_texts(config)
        require("torch", "Training", "torch", "diffusers")
        if config.workers > 1:
            require("ray", "Training with several workers", "ray", "pyarrow")
        record = adopt(record, examples)
        if not earlier and (notes := notes + untrained_prompt(record)):
            tell(listed(f"{config.data}: is read as follows", notes, len(notes)))

        with suppress(FileNotFoundError):  # so that an old crash is not given as a new one's cause
            os.replace(folder / status.OUTPUT, folder / f"{status.OUTPUT}.1")
        if point and source != folder:
            _tidy(folder)
            history.branch(point, record, folder)
        else:
            rewind(folder, earlier or record, step)
        records.write(folder, record)
        status.write(folder, "starting", "Loading the model", step)
        cleanup.pop_all()
        return held


def rewind(folder: Path, record: Record, step: int) -> None:
    """Set a folder that is locked at `step`."""
    _tidy(folder)
    if aside := history.rewind(folder, record, step):
        warn(f"{folder}: going back to step {step}; what came after it is kept in {aside}")


def _tidy(folder: Path) -> None:
    atomic.sweep(folder)
    (folder / status.STOP).unlink(missing_ok=True)


def _refuse_unsupported(config: Config) -> None:
    if config.workers == 1:
        return
    if config.backend == "mlx":
        raise TunebookError('MLX trains in one process; set workers to 1, or backend to "torch"')
    if config.device not in ("auto", "cpu", "cuda"):
        raise TunebookError(
            f'several workers cannot share device "{config.device}"; set it to "auto", "cuda" or '
            '"cpu", and choose GPUs with CUDA_VISIBLE_DEVICES'
        )
    if config.shard and config.quantize:
        raise TunebookError("a quantised model cannot be sharded; choose shard or quantize")
    if (config.ray_address or "").startswith("ray://"):
        raise TunebookError(
            f"{config.ray_address}: Ray Client cannot see the run folder; run this on a node of "
            'the cluster, with its head\'s host:port or "auto" as ray_address'
        )


def refuse_foreign(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise TunebookError(f"{folder}: is a file; `out` should be a new or empty folder")
    ours = records.is_run(folder) or checkpoints.listing(folder)
    if not ours and any(folder.glob("[!.]*")):
        raise TunebookError(f"{folder}: holds files that are not a run; choose another `out`")


def _trained_record(folder: Path, point: Checkpoint | None) -> Record | None:
    """The record of a run that has trained. One that failed before step 1 has nothing to lose."""
    if not checkpoints.listing(folder) and not metrics.Log(folder).last_step():
        return None
    try:
        return records.read(folder)
    except records.DamagedError:
        if point is None:
            raise
        return point.record


def _first_format(folder: Path, checkpoint: Checkpoint | None) -> int:
    try:
        record = checkpoint.record if checkpoint else _trained_record(folder, None)
    except records.DamagedError:
        with warnings.catch_warnings(action="ignore"):  # it is read again, under the lock
            record = spare.record if (spare := checkpoints.newest(folder)) else None
    return record.first_format if record else records.FORMAT


def _attach(config: Config, examples: list[Example]) -> None:
    live = records.read(config.out)
    refuse_other_run(live, config)
    refuse_other_data(live, None, config, keep_sides(live, config, examples))
    if changes := unmade_changes(live, config, {}):
        total = f" to step {live.config.steps}" if live.config.steps else ""
        warn(
            listed(f"{config.out}: is training{total}; stop it first to make a change to", changes)
        )


def _say_unmade(
    record: Record, config: Config, examples: list[Example], step: int, resuming: bool
) -> None:
    """A config may name files that have moved, but a path given to `resume` is a change."""
    old = relocate(record)
    changes = unmade_changes(record, config, {k: getattr(old, k) for k in PATHS if resuming})
    changes += ["the changed data"] * bool(differences(record, examples))
    if changes:
        heading = f"{config.out}: is at step {step}, with no steps left, so these were not applied:"
        cure = f"Resume with more than {step} steps, or use a new `out`"
        warn(f"{listed(heading, changes)}\n{cure}")


def _carry_on(record: Record, config: Config, step: int) -> Record:
    total = record.config.steps
    if config.steps is None or config.steps == total or total is None:
        return replace(record, asked=config.model_copy(update={"steps": config.steps or total}))
    return replace(record, asked=config, legs=close_leg(record.legs, step, total))
