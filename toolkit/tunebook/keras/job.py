"""The Keras job. Its user's own `fit` trains it, so a run has only curves and checkpoints."""

import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tunebook.errors import TunebookError
from tunebook.keras import variables
from tunebook.launch.claim import own_record, refuse_foreign
from tunebook.runs import checkpoints, lock
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import DEFINING, Difference, Part, differences, texts
from tunebook.runs.job import Job, OpenRun, Wording
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.config import TrainingConfig

if TYPE_CHECKING:
    from tunebook.views.job_views import JobViews

_ADVICE = "Put it back as it was, or choose a new `out`; load_weights can carry the weights over"


@dataclass(frozen=True)
class KerasRecord(Record):
    HAS_ADAPTER = False

    settings: dict[str, Any] = field(default_factory=dict)  # as far as Keras tells them

    def job_differences(self, now: Self) -> Iterator[Difference]:
        for key, new in now.settings.items():
            if None not in (old := self.settings.get(key), new) and old != new:
                # Other shapes get a better message of their own.
                part = Part.OPTION if key in ("epochs", "parameters") else Part.SETTING
                yield Difference(part, key, f"{key} was {old} and is now {new}")


class Fit(NamedTuple):
    """A call of `fit`."""

    model: Any
    epochs: int
    batches: int | None  # in an epoch, if Keras knows


def describe(
    config: TrainingConfig, fit: Fit, earlier: KerasRecord | None, checkpoint: Checkpoint | None
) -> KerasRecord:
    model = fit.model
    settings = variables.training_settings(model) | {"epochs": fit.epochs, "batches": fit.batches}
    if earlier and model.variables:
        settings |= variables.layer_settings(model)
    if earlier and variables.steps_taken(model):  # its user or a callback may have changed the rate
        settings.pop("learning_rate", None)
    return KerasRecord(config, JOB.name, settings=settings)


def claim(folder: Path, fit: Fit, keep: int | None) -> OpenRun[KerasRecord, Fit]:
    """Locks the run, and changes nothing in it, since the model may yet refuse its checkpoint."""
    refuse_foreign(folder)
    lock.release_abandoned(folder)
    config = TrainingConfig(model=fit.model.name, out=folder, keep_checkpoints=keep)
    with ExitStack() as cleanup:
        held = cleanup.enter_context(lock.acquire(folder))
        point = checkpoints.newest(folder)
        if not point and records.is_run(folder):
            own_record(JOB, records.read(folder))
        earlier = own_record(JOB, point.record) if point else None
        record = describe(config, fit, earlier, point)
        if earlier:
            if lines := texts(differences(earlier, record), *DEFINING):
                heading = f"{folder}: holds a different run"
                raise TunebookError("\n  ".join([heading, *lines]) + f"\n{_ADVICE}")
            record = replace(record, settings=earlier.settings | {"epochs": fit.epochs})
        cleanup.pop_all()
    return OpenRun(record, point, fit, held)


def resume(model: Any, point: Checkpoint) -> None:
    try:
        variables.restore(model, point.state, str(point.path))
    except TunebookError as error:
        raise TunebookError(f"{error}. {_ADVICE}" if model.variables else str(error)) from None


def load_weights(model: Any, run: str | os.PathLike[str], step: int | None = None) -> None:
    """Gives a built model the weights of a run's checkpoint, by default the newest."""
    reader = RunReader(run)
    if not isinstance(record := reader.record, KerasRecord):
        raise TunebookError(f"{reader.folder}: is not a run of a Keras model")
    adapter = reader.adapter(step)
    if record.settings.get("vocabulary") != variables.layer_settings(model).get("vocabulary"):
        raise TunebookError(f"{reader.folder}: has another vocabulary; adapt to the same text")
    variables.assign_weights(model, adapter.weights, adapter.name)


def begin_at(model: Any, epoch: int | None) -> None:
    """Makes `fit` start at an epoch, through the hooks that Keras's own BackupAndRestore uses. None
    undoes that."""
    if not variables.is_legacy(model):
        model._initial_epoch = epoch
    else:
        model._training_state = None if epoch is None else _Counters(epoch)


class _Counters:
    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def maybe_load_initial_counters_from_ckpt(self, *_: object, **__: object) -> tuple[int, int]:
        return self._epoch, 0


def _views() -> "JobViews":
    from tunebook.keras.views import VIEWS

    return VIEWS


JOB: Job[TrainingConfig, KerasRecord, Fit] = Job(
    name="keras",
    config=TrainingConfig,
    record=KerasRecord,
    describe=describe,
    make_task=None,
    wording=Wording(
        "Keras run",
        whole_model="is a whole Keras model, not a LoRA adapter; load it with "
        "tunebook.keras.load_weights",
        how_to_resume="call fit again with the same `out` to go on",
    ),
    views=_views,
)
