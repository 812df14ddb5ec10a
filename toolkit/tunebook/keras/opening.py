"""Taking charge of a Keras run's folder, and setting the model where the run left off."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.config import Config
from tunebook.errors import TunebookError
from tunebook.keras import variables
from tunebook.launch.claim import refuse_foreign
from tunebook.runs import checkpoints, lock
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.record import Record

_ADVICE = "Put it back as it was, or choose a new `out`; load_weights can carry the weights over"


def claim(
    folder: Path, model: Any, facts: dict[str, Any], keep: int | None
) -> tuple[lock.Lock, Record, Checkpoint | None]:
    """Returns the lock, the record, and any checkpoint to go on from. It changes nothing."""
    refuse_foreign(folder)
    lock.release_abandoned(folder)
    config = Config(model="-", data=folder, out=folder, keep_checkpoints=keep)
    record = Record(config.model_copy(update={"model": model.name}), "keras", facts=facts)
    with ExitStack() as cleanup:
        held = cleanup.enter_context(lock.acquire(folder))
        point = checkpoints.newest(folder)
        earlier = point.record if point else records.is_run(folder) and records.read(folder)
        if earlier and earlier.kind != "keras":
            raise TunebookError(f"{folder}: holds a run that is not of Keras; choose another `out`")
        if point:
            _refuse_other_run(folder, point.record.facts, facts, model)
            record = replace(record, facts=point.record.facts | {"epochs": facts["epochs"]})
        cleanup.pop_all()
    return held, record, point


def resume(model: Any, point: Checkpoint) -> None:
    try:
        variables.restore(model, point.state, str(point.path))
    except TunebookError as error:
        raise TunebookError(f"{error}. {_ADVICE}" if model.variables else str(error)) from None


def _refuse_other_run(folder: Path, old: dict[str, Any], new: dict[str, Any], model: Any) -> None:
    new = new | (variables.layer_settings(model) if model.variables else {})
    free = {"epochs", "parameters"}  # shapes get a better message of their own
    if variables.steps_taken(model):  # its user or a callback may have changed the rate since
        free.add("learning_rate")
    changed = [
        f"{key} was {old[key]} and is now {new[key]}"
        for key in new
        if key not in free and None not in (old.get(key), new[key]) and old[key] != new[key]
    ]
    if changed:
        raise TunebookError(
            "\n  ".join([f"{folder}: holds a different run", *changed]) + f"\n{_ADVICE}"
        )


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
