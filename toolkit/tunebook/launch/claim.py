"""Taking charge of a run folder: check everything, then lock it and set it at its next step.

Nothing here loads a model, and nothing in the folder changes until every check has passed.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from tunebook.errors import DamagedError, TunebookError, listed, require, warn
from tunebook.launch.identity import refuse_other_kind, refuse_stray, unapplied_settings
from tunebook.runs import atomic, checkpoints, history, lock, metrics, status
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.lock import Lock
from tunebook.runs.record import Record
from tunebook.training.config import TrainingConfig
from tunebook.training.schedule import close_segment

# The optimizers that a config may name and that MLX lacks, with the extra and module of each.
_TORCH_ONLY = {
    "adamw8bit": ("quantize", "bitsandbytes"),
    "adafactor": ("torch", "transformers"),
    "prodigy": ("torch", "prodigyopt"),
}


class Request(Protocol):
    """What a job asks of a run folder: to train this config, on a model and data that it knows."""

    @property
    def config(self) -> TrainingConfig: ...

    @property
    def kind(self) -> str: ...

    @property
    def needs(self) -> tuple[str, ...]:
        """The modules of the "torch" extra that training imports."""

    def first_record(self) -> Record:
        """Returns the record of a new run."""

    def next_record(self, earlier: Any, checkpoint: Checkpoint | None) -> Record:
        """Returns the record with which a run goes on, but for its config. It raises if the
        settings, the model or the data are those of another run."""

    def unapplied(self, earlier: Any) -> list[str]:
        """Returns what it would change, besides settings, in a run that is not going to restart."""


@dataclass
class Start:
    """Where training begins."""

    record: Record
    checkpoint: Checkpoint | None  # training takes it, so that its arrays can be freed


@dataclass(frozen=True)
class Reopened:
    """What a job's `reopen` yields, once it has the run's own model and data again."""

    settings: Mapping[str, Any]  # the arguments that are config keys
    # Takes the record to train, and returns it with the job's own part, and any `make_task` in
    # the place of the job's. It may refuse a change.
    adopt: Callable[[Any], tuple[Record, Any]] = lambda record: (record, None)
    has_new_optimizer: bool = False
    is_borrowed: bool = False  # whether the model is the user's own, and goes back as it was
    guard: Callable[[], AbstractContextManager[object]] = nullcontext  # around any pass
    accepted: Callable[[Path], None] = lambda folder: None  # is told of a branch that is made


class Claim(NamedTuple):
    """A locked run that is ready to train."""

    lock: Lock
    start: Start


def claim(
    request: Request, checkpoint: Checkpoint | None = None, *, attach: bool = False
) -> Claim | None:
    """Claims a run, to train it from `checkpoint`, by default its newest.

    Returns None if there is nothing to do: the run has all its steps, or with `attach`, it is
    training.
    """
    config, folder = request.config, request.config.out
    refuse_unusable(config)
    with ExitStack() as cleanup:
        try:
            held = cleanup.enter_context(lock.acquire(folder))
        except lock.BusyError:
            if not attach:
                raise
            _attach(request)
            return None

        point = checkpoint or _resume_point(folder)
        source = checkpoints.home(point.path) if point else folder
        earlier = trained_record(source, point) if source else point and point.record
        if source != folder and trained_record(folder, None):
            raise TunebookError(
                f"{folder}: already holds a run; resume it, or choose another `out`"
            )
        step = point.step if point else 0
        if earlier:
            refuse_other_kind(earlier, request.kind)
            record = _with_config(request.next_record(earlier, point), config, step)
            if record.data_version != earlier.data_version or step < record.data_since:
                record = replace(record, data_since=step)
            total = record.config.steps or 0
            if checkpoint and step > total:
                raise TunebookError(f"{checkpoint.path}: is already past step {total}")
            finished = status.last_written(folder)["state"] == "finished"
            if not checkpoint and (step > total or (step == total and finished)):
                _warn_of_no_steps(request, earlier, step)
                return None
        else:
            record = request.first_record()
        require("torch", "Training", *request.needs)
        if config.workers > 1:
            require("ray", "Training with several workers", "ray", "pyarrow")

        with suppress(FileNotFoundError):  # so that an old crash is not given as a new one's cause
            os.replace(folder / status.OUTPUT, folder / f"{status.OUTPUT}.1")
        if point and source != folder:
            _tidy(folder)
            history.go_on_in(point, record, folder)
        else:
            rewind(folder, earlier or record, step)
        records.write(folder, record)
        status.write(folder, "starting", "Loading the model", step)
        cleanup.pop_all()
        return Claim(held, Start(record, point))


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
        refuse_stray(newest, record)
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
    """Raises for what is wrong with any job. A request may call this before it reads its data."""
    refuse_foreign(config.out)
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
    ours = records.is_run(folder) or checkpoints.listing(folder)
    if not ours and any(folder.glob("[!.]*")):
        raise TunebookError(f"{folder}: holds files that are not a run; choose another `out`")


def trained_record(folder: Path, point: Checkpoint | None) -> Record | None:
    """Returns the record of a run that has trained. One that failed before step 1 has nothing to
    lose."""
    if not checkpoints.listing(folder) and not metrics.Log(folder).last_step():
        return None
    try:
        return records.read(folder)
    except DamagedError:
        if point is None:
            raise
        return point.record


def _attach(request: Request) -> None:
    folder = request.config.out
    live = records.read(folder)
    refuse_other_kind(live, request.kind)
    request.next_record(live, None)
    if changes := unapplied_settings(live, request.config) + request.unapplied(live):
        total = f" to step {live.config.steps}" if live.config.steps else ""
        warn(listed(f"{folder}: is training{total}; stop it first to make a change to", changes))


def _warn_of_no_steps(request: Request, record: Record, step: int) -> None:
    if changes := unapplied_settings(record, request.config) + request.unapplied(record):
        folder = request.config.out
        heading = f"{folder}: is at step {step}, with no steps left, so these were not applied:"
        cure = f"Resume with more than {step} steps, or use a new `out`"
        warn(f"{listed(heading, changes)}\n{cure}")


def _with_config(record: Record, config: TrainingConfig, step: int) -> Record:
    """Returns the record under the new config. Another total of steps begins a new segment."""
    total = record.config.steps
    if config.steps is None or config.steps == total or total is None:
        return replace(
            record, user_config=config.model_copy(update={"steps": config.steps or total})
        )
    shared = record.forks[-1].step if record.forks else 0  # a replay keeps its parent's rates
    segments = close_segment(record.schedule_segments, max(step, shared), total)
    return replace(record, user_config=config, schedule_segments=segments)


def _refuse_unusable_optimizer(config: TrainingConfig) -> None:
    if config.optimizer in _TORCH_ONLY:
        name, (extra, module) = f'optimizer "{config.optimizer}"', _TORCH_ONLY[config.optimizer]
        if config.backend == "mlx":
            raise TunebookError(f'{name} needs backend "torch"')
        require(extra, name, module)
