"""run.json: what a run is. Each checkpoint carries a copy."""

import functools
import json
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from pydantic import TypeAdapter

from tunebook.adapters.adapter import Adapter
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import atomic, migrate
from tunebook.runs.identity import Difference, Part
from tunebook.runs.job import job_named
from tunebook.runs.paths import as_tuple, config_paths, one_or_tuple
from tunebook.runs.provenance import Provenance
from tunebook.text import ordinary
from tunebook.training.config import OPTIMIZER_DEFAULTS, TrainingConfig, revise, with_defaults
from tunebook.training.schedule import Segment, learning_rate
from tunebook.training.task import State

FORMAT = 9
NAME = "run.json"
INPUTS = "inputs"  # the folder in which a job keeps what it needs to show a batch again
_UNSTORED = {"user_config", "former_paths", "findings", "notes"}  # the first goes under "config"
_MARK = "tunebook_format"  # the first key, which tells this run.json from any other tool's


if TYPE_CHECKING:  # pydantic before 2.11 takes no default beside a bound
    import typing_extensions

    ConfigT = typing_extensions.TypeVar(
        "ConfigT", bound=TrainingConfig, default=TrainingConfig, covariant=True
    )
else:
    ConfigT = TypeVar("ConfigT", bound=TrainingConfig)


@dataclass(frozen=True)
class Phase:
    """The settings of the steps that a branch shares with its parent."""

    last_step: int
    settings: dict[str, Any]  # the user's value for each one that a branch may change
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
class Record(Generic[ConfigT]):
    """What every run records. A job adds fields in a subclass, and they are stored too."""

    # The lists in a step's line that `run.metrics()` gives. The ranking corrects for the first.
    LOG_COLUMNS: ClassVar[tuple[str, ...]] = ()
    HAS_ADAPTER: ClassVar[bool] = True  # whether its checkpoints can be compared layer by layer

    user_config: ConfigT  # as the user gave it
    job: str
    # The defaults as they were at the start, so that a later release cannot change a run.
    defaults: dict[str, Any] = field(default_factory=dict)
    optimizer_defaults: dict[str, Any] = field(default_factory=lambda: dict(OPTIMIZER_DEFAULTS))
    optimizer_groups: list[dict[str, Any]] | None = None  # the settings of a user's own optimizer
    model_fingerprint: str | None = None
    schedule_segments: tuple[Segment, ...] = ()
    data_since: int = 0  # the step after which its data last changed
    code_changes: tuple[int, ...] = ()  # the steps after which a user's code gave other results
    warnings: tuple[str, ...] = ()  # of the call that last opened it, for the process that trains
    may_narrow_on_cpu: bool = True  # whether precision "auto" may be bfloat16 there
    provenance: Provenance = field(default_factory=Provenance)

    forks: tuple[Fork, ...] = ()
    phases: tuple[Phase, ...] = ()  # in order; the config holds after the last
    without: tuple[int | str, ...] = ()  # the examples that have no weight
    # What takes the place of some settings in the digest by which its branches know it.
    origin_settings: dict[str, str | None] = field(default_factory=dict)

    # The remaining fields are not stored.
    # Where its files were before the run moved, if their relative place exists too.
    former_paths: dict[str, str | list[str]] = field(default_factory=dict)
    # From `describe`: how the call differs from the run in ways that no stored field shows.
    findings: tuple[Difference, ...] = ()
    notes: tuple[str, ...] = ()  # from `describe`: what to tell the user if the run begins

    @cached_property
    def config(self) -> ConfigT:
        """The settings that the run trains with: the user's, and a default for each other one."""
        return self.resolve()

    def resolve(self) -> ConfigT:
        """Computes `config`. A job whose settings follow from one another extends this."""
        return with_defaults(self.user_config, self.defaults, None, self.optimizer_defaults)

    @property
    def has_begun(self) -> bool:
        """Whether the job has given its defaults, which may need the model."""
        return bool(self.defaults)

    def at(self, step: int) -> Self:
        """Returns the record with the settings that a step is taken under."""
        return next((record for last, record in self._by_phase if step <= last), self)

    @cached_property
    def _by_phase(self) -> list[tuple[int, Self]]:
        def during(phase: Phase) -> Any:
            config = revise(self.user_config, phase.settings)
            defaults = self.defaults | {"learning_rate": phase.default_rate}
            return replace(self, user_config=config, defaults=defaults, without=phase.without)

        return [(phase.last_step, during(phase)) for phase in self.phases]

    def rate(self, step: int) -> float:
        return learning_rate(self.at(step).config, step, self.schedule_segments)

    def job_differences(self, now: Self) -> Iterable[Difference]:
        """Returns how the job's own fields differ in another record. See `identity.differences`."""
        return ()

    def evident_changes(self, fresh: Self, inputs: Any) -> Iterable[Difference]:
        """Returns the ways, besides its settings, in which a call is certainly not this run.
        `fresh` is the record that it would have as a new one. `describe` finds the rest."""
        return (change for change in self.job_differences(fresh) if change.part == Part.DATA)

    @property
    def held_out_ratio(self) -> float:
        """The number of held-out examples for each that trains, if the job knows it."""
        return 0

    @property
    def steady_values(self) -> dict[str, Any]:
        """The plain values that the user's code reads, but for those that it changes itself."""
        return self.provenance.values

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

    def example_names(self, indices: Sequence[int]) -> dict[int, str]:
        """Returns the name of each of these examples that a ranking should have."""
        return {index: f"example {index}" for index in indices}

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
            state.weights, state.alphas, self.user_config.model, self.job, kind=state.kind
        )


def dump(record: Record, folder: Path) -> bytes:
    """Returns the JSON of a run in `folder`. Paths are kept relative too, for the day when both
    move."""
    config = record.user_config.model_dump(exclude={"out"})
    paths: dict[str, list[str]] = {}
    for key, path in config_paths(record.user_config):
        if os.path.isabs(path):
            paths.setdefault(key, []).append(str(path))
    content = {
        _MARK: FORMAT,
        "config": config | {key: one_or_tuple(absolute) for key, absolute in paths.items()},
        "relative_paths": {
            key: one_or_tuple([os.path.relpath(path, folder) for path in absolute])
            for key, absolute in paths.items()
        },
        **_schema(type(record)).dump_python(record, exclude=_UNSTORED),
    }
    return json.dumps(content, indent=1).encode() + b"\n"


def parse(raw: bytes, folder: Path, name: Path) -> Record:
    """Reads the record of a run in `folder`. `name` is the file to blame for any damage."""
    try:
        content = json.loads(raw)
        if content[_MARK] > FORMAT:
            raise TunebookError(f"{name}: written by a newer Tunebook; upgrade to open it")
        content = migrate.upgrade_record(content) if content[_MARK] < FORMAT else content
        job, stored = job_named(content["job"]), content["config"]
        moved = {
            key: _places_now(folder, stored[key], relative)
            for key, relative in content["relative_paths"].items()
        }
        config = stored | moved | {"out": folder}
        # A hub name stays one, even if the working folder has a folder of that name.
        user_config = job.config(**config).model_copy(update={"model": config["model"]})
        record: Record = _schema(job.record).validate_python(content | {"user_config": user_config})
        former = {
            key: stored[key] for key in moved if as_tuple(stored[key]) != as_tuple(moved[key])
        }
        return replace(record, former_paths=former)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedError(
            f"{name}: damaged, or not a Tunebook run ({type(error).__name__}: {error})"
        ) from error


def _places_now(folder: Path, absolute: Any, relative: Any) -> Any:
    """Returns a setting's paths, each at its place relative to the run if anything is there."""
    places = [
        os.path.realpath(folder / near) if (folder / near).exists() else far
        for far, near in zip(as_tuple(absolute), as_tuple(relative), strict=True)
    ]
    return one_or_tuple(places)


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
