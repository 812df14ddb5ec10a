"""The Keras job. Its user's own `fit` trains it, so a run has only curves and checkpoints."""

import inspect
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tunebook.errors import TunebookError
from tunebook.keras import variables
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import Difference, Part
from tunebook.runs.job import Job, Wording
from tunebook.runs.reader import RunReader, Step
from tunebook.runs.record import Record
from tunebook.training.config import TrainingConfig

if TYPE_CHECKING:
    from tunebook.views.job_views import JobViews

ADVICE = "Put it back as it was, or choose a new `out`; load_weights can carry the weights over"


def is_of_whole_run(key: str) -> bool:
    """Whether a setting is the same in every phase, so that their losses measure the same."""
    shared = ("loss", "layers", "layer_settings", "regularizers", "vocabulary", "parameters")
    return key.partition(".")[0] in shared


@dataclass(frozen=True)
class PhaseEnd:
    """The end of a phase, after which the run trained other layers with a new optimizer."""

    step: int
    options: dict[str, Any]  # the callback's metric, patience and keep_checkpoints until then
    is_out_of_patience: bool  # so that more epochs would have changed nothing


@dataclass(frozen=True)
class KerasRecord(Record):
    HAS_ADAPTER = False

    # As far as Keras tells them. Those of a later phase have keys such as "phase2.learning_rate".
    settings: dict[str, Any] = field(default_factory=dict)
    phase_ends: tuple[PhaseEnd, ...] = ()

    @property
    def phase(self) -> int:
        """The phase that the run is in, from 0."""
        return len(self.phase_ends)

    @property
    def phase_start(self) -> int:
        """The step after which that phase began."""
        return self.phase_ends[-1].step if self.phase_ends else 0

    @property
    def changes(self) -> dict[int, str]:
        begun = {end.step: f"phase {number}" for number, end in enumerate(self.phase_ends, 2)}
        return super().changes | begun

    def phase_settings(self, phase: int) -> dict[str, Any]:
        """Returns the settings of one phase, as a run with no other would have them."""
        prefix = _prefix(phase)
        return {
            key.removeprefix(prefix): value
            for key, value in self.settings.items()
            if is_of_whole_run(key) or (key.startswith(prefix) and "." not in key[len(prefix) :])
        }

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """Returns the record with these settings for the phase that it is in."""
        own = {_prefix(self.phase) + key: value for key, value in settings.items()}
        return replace(self, settings=self.settings | own)

    def job_differences(self, now: Self) -> Iterator[Difference]:
        for key, new in now.settings.items():
            if None not in (old := self.settings.get(key), new) and old != new:
                # Other shapes get a better message of their own.
                part = Part.OPTION if key in ("epochs", "parameters") else Part.SETTING
                yield Difference(part, key, f"{key} was {old} and is now {new}")


def _prefix(phase: int) -> str:
    return f"phase{phase + 1}." if phase else ""


class Fit(NamedTuple):
    """A call of `fit`."""

    model: Any
    epochs: int
    batches: int | None  # in an epoch, if Keras knows
    validates: bool


def has_validation_data(model: Any) -> bool:
    """Returns whether the `fit` that is running has any. Keras does not tell a callback, which with
    `validation_freq` could not otherwise know whether to wait for a validation."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return frame.f_locals.get("validation_data") is not None
    return False


def describe(
    config: TrainingConfig, fit: Fit, earlier: KerasRecord | None, checkpoint: Checkpoint | None
) -> KerasRecord:
    model = fit.model
    settings = variables.training_settings(model) | {"epochs": fit.epochs, "batches": fit.batches}
    settings |= variables.trainable_settings(model)
    if earlier and model.variables:
        settings |= variables.layer_settings(model)
    if earlier and variables.steps_taken(model):  # its user or a callback may have changed the rate
        settings.pop("learning_rate", None)
    return KerasRecord(config, JOB.name, settings=settings)


def resume(model: Any, point: Checkpoint, with_optimizer: bool) -> None:
    try:
        if with_optimizer:
            variables.restore(model, point.state, str(point.path))
        else:
            variables.restore_weights(model, point.state.weights, str(point.path))
    except TunebookError as error:
        raise TunebookError(f"{error}. {ADVICE}" if model.variables else str(error)) from None


def load_weights(model: Any, run: str | os.PathLike[str], step: Step = None) -> None:
    """Gives a built model the weights of a run's checkpoint: a step's, the "best" by the run's
    metric, or by default the newest.

    Example: `load_weights(model, "runs/mine", "best")`
    """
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
