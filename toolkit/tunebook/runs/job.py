"""Job, by which the engine calls one kind of training, and the registry that `jobs.py` fills."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

from tunebook.errors import TunebookError
from tunebook.training.workers import ALONE, Workers

if TYPE_CHECKING:
    from tunebook.runs.checkpoints import Checkpoint
    from tunebook.runs.lock import Lock
    from tunebook.runs.metrics import Line
    from tunebook.runs.reader import RunReader
    from tunebook.runs.record import Record
    from tunebook.runs.samples import Still
    from tunebook.training.config import TrainingConfig
    from tunebook.training.task import State, Task
    from tunebook.views.job_views import JobViews

ConfigT = TypeVar("ConfigT", bound="TrainingConfig")
RecordT = TypeVar("RecordT", bound="Record")
InputsT = TypeVar("InputsT")  # what a call gives besides its config, such as a user's own model


@dataclass
class OpenRun(Generic[RecordT, InputsT]):
    """A run at the step from which it goes on."""

    record: RecordT
    checkpoint: Checkpoint | None  # None at step 0. Training takes it, so that it can be freed
    inputs: InputsT
    lock: Lock | None = None  # of the process that claimed the run
    read_only: bool = False  # whether a past step is computed again, which must change nothing
    workers: Workers = ALONE
    report: Callable[[str], None] = lambda activity: None  # tells the user what is happening


class Planner(Protocol[RecordT]):
    def __call__(
        self, stored: RecordT, settings: Mapping[str, Any], /, has_new_optimizer: bool = False
    ) -> RecordT:
        """Returns the record of a branch, or of a look at one step. Raises if the settings cannot
        change there."""


@contextmanager
def _reopen_as_stored(
    run: OpenRun[RecordT, None], given: Mapping[str, Any], plan: Planner[RecordT]
) -> Iterator[OpenRun[RecordT, Any]]:
    yield OpenRun(plan(run.record, given), run.checkpoint, None)


@dataclass(frozen=True)
class Wording:
    """What messages say of a job's runs."""

    title: str  # such as "Keras run"
    fixed_loss: str = "fixed loss"
    # What a checkpoint that is no LoRA adapter is, and how to load it.
    whole_model: str = "holds a model's trained weights, not a LoRA adapter"
    how_to_resume: str = ""  # where `tb.resume` cannot do it


@dataclass(frozen=True)
class Job(Generic[ConfigT, RecordT, InputsT]):
    """One kind of training. Importing a job loads no ML framework and nothing that draws.

    Attributes:
        name: Its key in the registry, which each of its runs records.
        config: The class of its settings.
        record: The class of its `run.json`.
        describe: Takes the config and the inputs of a call, and returns the record of what that
            call would train. If a run has trained there already, it also gets that run's record
            and checkpoint, and returns that record brought up to date. It writes nothing.
        make_task: Returns what the loop trains: the record with the model's defaults, the task,
            and the state to go on from. A job that has a loop of its own has none.
        wording: What messages call its runs.
        reopen: Gets the model and the data of a stored run back, for a branch or `run.at`. It
            takes the run at a checkpoint and the user's keyword arguments, and passes those that
            are settings to the planner.
        read_batch: Returns the batch of a step's line in the log.
        read_samples: Returns what `run.samples` gives for a step.
        read_stills: Returns the same samples as a picture or a text each, with its label.
        views: Imports and returns what the job adds to the views that every run has.
    """

    name: str
    config: type[ConfigT]
    record: type[RecordT]
    describe: Callable[[ConfigT, InputsT, RecordT | None, Checkpoint | None], RecordT]
    make_task: Callable[[OpenRun[RecordT, InputsT]], tuple[RecordT, Task, State]] | None
    wording: Wording
    reopen: Callable[
        [OpenRun[RecordT, None], Mapping[str, Any], Planner[RecordT]],
        AbstractContextManager[OpenRun[RecordT, InputsT]],
    ] = _reopen_as_stored
    read_batch: Callable[[RunReader, Line], object] | None = None
    read_samples: Callable[[RunReader, int], object] | None = None
    read_stills: Callable[[RunReader, int], Sequence[Still]] | None = None
    views: Callable[[], JobViews] | None = None


# A job that was found by its name, and which gets only the config and the record that it made.
AnyJob: TypeAlias = "Job[TrainingConfig, Record, object]"
_Loader: TypeAlias = Callable[[], Job[Any, Any, Any]]
_loaders: dict[str, _Loader] = {}


def register(name: str, load: _Loader) -> None:
    """Makes a job known. `load` imports it, which happens only when it is needed."""
    _loaders[name] = load


def job_named(name: str) -> AnyJob:
    if name not in _loaders:
        raise TunebookError(f'this Tunebook has no job called "{name}"; upgrade to open its runs')
    return _loaders[name]()


def job_names() -> list[str]:
    """Returns the names of the jobs, in the order in which they were registered."""
    return list(_loaders)
