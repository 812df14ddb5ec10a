"""The files of a sweep that calls a function: its plan, and what it asks of the one run that it is
training. As a file, that reaches the trainer through any code of the user's, in any process."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from tunebook.runs import atomic, lock
from tunebook.runs.provenance import Provenance
from tunebook.text import ordinary
from tunebook.training.config import TrainingConfig

NAME, PLAN = ".trial.json", "sweep.json"  # in the sweep's folder


class Paused(BaseException):
    """Leaves a sweep's function, whose remaining lines expect a run that has finished."""


@dataclass(frozen=True)
class Trial:
    name: str  # of the run's folder
    values: dict[str, Any]  # the function's arguments, as JSON
    function: str  # a digest of its code
    share: float = 1  # of its steps, after which the run pauses
    is_checked: bool = False  # whether this very code trained the run so far
    mirror: str | None = None  # of this run


def pause_step(config: TrainingConfig, share: float) -> int:
    """Returns the evaluation that is nearest to a share of the steps. A pause anywhere else would
    need one of its own, which a run that trained alone would not have."""
    if share >= 1 or not (every := config.evaluate_every):
        return int(config.steps)
    return int(min(max(round(share * config.steps / every), 1) * every, config.steps))


def write(sweep: Path, trial: Trial) -> None:
    atomic.write(sweep / NAME, json.dumps(asdict(trial)).encode(), sync=False)


def is_running(sweep: Path) -> bool:
    """Whether a process is calling a sweep's function. A queue has the lock too, but no plan."""
    return lock.is_held(sweep) and (sweep / PLAN).exists()


def current(sweep: Path) -> Trial | None:
    """Returns the trial that a sweep is training now, if it is training one."""
    with suppress(OSError, ValueError, TypeError):
        trial = Trial(**json.loads(ordinary(sweep / NAME).read_bytes()))
        return trial if is_running(sweep) else None
    return None


def of_run(folder: Path) -> Trial | None:
    trial = current(folder.parent)
    return trial if trial and trial.name == folder.name else None


@dataclass(frozen=True)
class Plan:
    """All of a sweep's trials, and how far it has come."""

    trials: dict[str, dict[str, Any]] = field(default_factory=dict)  # their arguments, by name
    race: bool = False
    function: str = ""  # a digest of its code
    state: Literal["running", "stopped", "finished"] = "running"
    failures: dict[str, str] = field(default_factory=dict)  # their causes, by name
    note: str = ""
    mirror: str | None = None  # which has a folder for each run


def write_plan(sweep: Path, plan: Plan) -> None:
    atomic.write(sweep / PLAN, json.dumps(asdict(plan), indent=1).encode())


def read_plan(sweep: Path) -> Plan:
    """Returns a plan with no trials if the folder has none that can be read."""
    with suppress(OSError, ValueError):
        return TypeAdapter(Plan).validate_json(ordinary(sweep / PLAN).read_bytes())
    return Plan(state="finished")


def noted(provenance: Provenance, folder: Path) -> Provenance:
    """Returns a new run's provenance with the arguments of the trial that it is, if it is one."""
    trial = of_run(folder)
    return replace(provenance, trial=trial.values, sweep=trial.function) if trial else provenance
