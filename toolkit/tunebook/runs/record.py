"""run.json: what a run is. Each checkpoint carries a copy."""

import functools
import json
import numbers
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from tunebook import jobs
from tunebook.adapters.adapter import Adapter
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import atomic
from tunebook.runs.samples import Still
from tunebook.text import ordinary
from tunebook.training.config import TrainingConfig, revise, with_defaults
from tunebook.training.schedule import Segment, learning_rate
from tunebook.training.task import State

FORMAT = 9
NAME = "run.json"
INPUTS = "inputs"  # the folder in which a job keeps what it needs to show a batch again
_MARK = "tunebook_format"  # the first key, which tells this run.json from any other tool's


# The defining settings that a branch may change, since no example and no noise depends on them.
BRANCHABLE = (
    *("learning_rate", "schedule", "warmup_steps", "restarts"),
    *("weight_decay", "max_grad_norm", "optimizer", "betas"),
)


@dataclass(frozen=True)
class Phase:
    """The settings of the steps that a branch shares with its parent."""

    last_step: int
    asked: dict[str, Any]  # each of BRANCHABLE
    default_rate: float
    without: tuple[int | str, ...]
    ends_optimizer: bool  # the next step is the first of another


@dataclass(frozen=True)
class Fork:
    """Where a run, or one that it descends from, left its parent."""

    step: int  # the last that they share
    parent: str  # the names that their folders had then
    name: str
    change: str  # in words
    origin: str  # a digest of how the first of the family began
    # A step that no change has reached yet, and the parent's losses there, to check a replay by.
    check: tuple[int, tuple[float, ...]] | None = None


@dataclass(frozen=True)
class Record:
    """What every run records. A job may add fields in a subclass, and they are stored too."""

    user_config: TrainingConfig
    kind: str  # its job's name in the table of jobs
    first_format: int = FORMAT  # that of the release which began it
    # The job's defaults as they were at the start, so that a later release cannot change a run.
    defaults: dict[str, Any] = field(default_factory=dict)
    schedule_segments: tuple[Segment, ...] = ()
    forks: tuple[Fork, ...] = ()
    phases: tuple[Phase, ...] = ()  # in order; the config holds after the last
    without: tuple[int | str, ...] = ()  # the examples that have no weight
    data_since: int = 0  # the step after which its data last changed
    code_changes: tuple[int, ...] = ()  # the steps after which a user's code gave other results
    model_fingerprint: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)  # what else the job must remember
    # Where its files were before the run moved, if their relative place exists too.
    former_paths: dict[str, str] = field(default_factory=dict)

    @cached_property
    def config(self) -> Any:
        """The settings with their defaults, as a config of the job's own class."""
        return self.filled(self.user_config)

    def filled(self, config: Any) -> TrainingConfig:
        """Returns a config with this run's defaults."""
        own: TrainingConfig = with_defaults(config, self.defaults)
        return own

    def at(self, step: int) -> "Record":
        """Returns the record with the settings that a step is taken under."""
        return next((own for last, own in self._by_phase if step <= last), self)

    @cached_property
    def _by_phase(self) -> "list[tuple[int, Record]]":
        def of(phase: Phase) -> Record:
            asked = revise(self.user_config, phase.asked)
            defaults = self.defaults | {"learning_rate": phase.default_rate}
            return replace(self, user_config=asked, defaults=defaults, without=phase.without)

        return [(phase.last_step, of(phase)) for phase in self.phases]

    def rate(self, step: int) -> float:
        return learning_rate(self.at(step).config, step, self.schedule_segments)

    @property
    def data_version(self) -> int:
        """Losses compare only between steps that have the same one."""
        return 0

    @property
    def comparable_since(self) -> int:
        """The step after which the data and the code have been what they are now. Earlier losses
        measure something else."""
        return max([self.data_since, *self.code_changes])

    @property
    def changes(self) -> dict[int, str]:
        """What changed after each such step, in words."""
        found = dict.fromkeys(self.code_changes, "code changed")
        if self.data_since:
            is_both = self.data_since in found
            found[self.data_since] = "code and data changed" if is_both else "data changed"
        return found

    @property
    def ranking_cuts(self) -> tuple[int, ...]:
        """The steps after which an example's earlier losses no longer say how hard it is."""
        return self.code_changes

    def data_difference(self, saved: "Record") -> str | None:
        """Returns why the data in a checkpoint's record cannot have been this run's, if so."""
        return None

    def moved_data(self, places: Collection[Path]) -> Path | None:
        """Returns the one of these folders to which the run's data has been moved, if any."""
        return None

    def example_called(self, name: Any) -> int | str:
        """Returns what `without` keeps of a user's name for an example, or raises."""
        if isinstance(name, bool) or not isinstance(name, numbers.Integral) or int(name) < 0:
            raise TunebookError(f"without takes positions in the data, and not {name!r}")
        return int(name)

    def indices_of(self, name: int | str) -> list[int]:
        """Returns the values of a batch's `example` that an entry of `without` stands for."""
        return [int(name)]

    @property
    def left_out(self) -> list[int]:
        """The values of a batch's `example` that have no weight, because of `without`."""
        return [index for name in self.without for index in self.indices_of(name)]

    def adapter(self, state: State) -> Adapter:
        """Returns the trained weights with what is known of their model."""
        return Adapter(
            state.weights, state.alphas, self.user_config.model, self.kind, kind=state.kind
        )


@dataclass(frozen=True)
class RunKind:
    """How a job's runs are read, with no ML framework. What is None, such a run does not have."""

    title: str  # such as "Keras run"
    config: type[TrainingConfig]
    record: type[Record] = Record
    # The lists in a step's line that `run.metrics()` gives. The ranking corrects for the first.
    columns: tuple[str, ...] = ()
    batch: Callable[[Any, dict[str, Any]], Any] | None = None  # (run, a step's line) -> its batch
    samples: Callable[[Any, int], Any] | None = None  # (run, step) -> what `run.samples` gives
    stills: Callable[[Any, int], list[Still]] | None = None  # the same, for a figure
    # (run, indices) -> the name of each of these examples that the ranking should have
    names: Callable[[Any, Sequence[int]], dict[int, str]] | None = None
    fixed_loss: str = "fixed loss"  # what a command calls that curve
    has_adapter: bool = True  # whether its checkpoints can be compared layer by layer
    has_grids: bool = False  # whether it can draw any prompt at any checkpoint, and be scored
    whole_model: str = ""  # what a checkpoint that is no LoRA adapter is, and how to load it
    how_to_resume: str = ""  # where `tb.resume` cannot do it
    reopened_by: str = "job"  # the job's module with any `reopen`, for a branch and `run.at`


def kind_of(name: str) -> RunKind:
    kind: RunKind = jobs.module(name, "kind").KIND
    return kind


def dump(record: Record, folder: Path) -> bytes:
    """Returns the JSON of a run in `folder`. Paths are kept relative too, for the day when both
    move."""
    config = record.user_config.model_dump(exclude={"out"})
    paths = {k: str(config[k]) for k in record.user_config.PATHS if os.path.isabs(config[k] or "")}
    content = {
        _MARK: FORMAT,
        "config": config | paths,
        "relative_paths": {key: os.path.relpath(path, folder) for key, path in paths.items()},
        **_schema(type(record)).dump_python(record, exclude={"user_config", "former_paths"}),
    }
    return json.dumps(content, indent=1).encode() + b"\n"


def parse(raw: bytes, folder: Path, name: Path) -> Record:
    """Reads the record of a run in `folder`. `name` is the file to blame for any damage."""
    try:
        content = json.loads(raw)
        if content[_MARK] > FORMAT:
            raise TunebookError(f"{name}: written by a newer Tunebook; upgrade to open it")
        content = jobs.upgraded(content) if content[_MARK] < FORMAT else content
        kind, stored = kind_of(content["kind"]), content["config"]
        moved = {
            key: os.path.realpath(folder / relative)
            for key, relative in content["relative_paths"].items()
            if (folder / relative).exists()
        }
        config = stored | moved | {"out": folder}
        # A hub name stays one, even if the working folder has a folder of that name.
        asked = kind.config(**config).model_copy(update={"model": config["model"]})
        record: Record = _schema(kind.record).validate_python(content | {"user_config": asked})
        former = {key: stored[key] for key in moved if stored[key] != moved[key]}
        return replace(record, former_paths=former)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(
            f"{name}: damaged, or not a Tunebook run ({type(error).__name__}: {error})"
        ) from error


_schema: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)


def is_run(folder: Path) -> bool:
    try:
        with ordinary(folder / NAME).open("rb") as file:
            return _MARK.encode() in file.read(64)
    except OSError:
        return False


def read(folder: Path) -> Record:
    return parse(read_bytes(folder), folder, folder / NAME)


def read_bytes(folder: Path) -> bytes:
    if (folder / NAME).is_fifo() or (folder / NAME).is_char_device():
        raise DamagedError(f"{folder / NAME}: is a pipe or a device, and not a run's record")
    try:
        return (folder / NAME).read_bytes()
    except OSError as error:
        inside = next(filter(is_run, sorted(folder.glob("*/"))), None)
        hint = f". It holds runs, such as {inside}" if inside else ""
        raise DamagedError(
            f"{folder}: not a run folder; its {NAME} cannot be read ({error.strerror}){hint}"
        ) from error


def write(folder: Path, record: Record) -> None:
    atomic.write(folder / NAME, dump(record, folder))
