"""Starting a new run from any step of another, on the same examples and noise."""

import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from tunebook import jobs
from tunebook.errors import TunebookError, listed
from tunebook.launch import identity
from tunebook.launch.claim import Reopened, claim, refuse_unusable, trained_record
from tunebook.launch.dispatch import launch
from tunebook.launch.local import MakeTask
from tunebook.runs import atomic, checkpoints, history, lock
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.reader import RunReader, origin_of
from tunebook.runs.record import BRANCHABLE, Fork, Phase, Record
from tunebook.training.config import TrainingConfig, revise
from tunebook.training.schedule import close_segment


def whole_step(run: RunReader, step: object, first: int, last: int) -> int:
    run.require(run.kind.batch, "steps that can be computed again")
    if not run.record.defaults:
        raise TunebookError(f"{run.folder}: has not begun to train")
    is_whole = isinstance(step, numbers.Integral) and not isinstance(step, bool)
    if not is_whole or not first <= int(step) <= last:  # type: ignore[call-overload]
        raise TunebookError(f"{run.folder}: give a step from {first} to {last:,}, not {step!r}")
    return int(step)  # type: ignore[call-overload,no-any-return]


def alone(run: RunReader) -> dict[str, Any]:
    """Returns the settings under which one process takes the same slices as the run's workers."""
    one = {"workers": 1, "shard": False, "ray_address": None}
    return one | {"micro_batch_size": run.config.slice_size} if run.config.workers > 1 else {}


@contextmanager
def reopened(
    run: RunReader, step: int, given: Mapping[str, Any]
) -> Iterator[tuple[Checkpoint | None, Reopened]]:
    """Yields the checkpoint from which the state after `step` is reached, and the job's part."""
    point, record = checkpoints.newest(run.folder, at_most=step), run.record
    switches = (phase.last_step for phase in record.phases if phase.ends_optimizer)
    changes = {"data": record.data_since, "code": max(record.code_changes, default=0)}
    for what, since in (changes | {"optimizer": max(switches, default=0)}).items():
        if (point.step if point else 0) < since:
            raise TunebookError(
                f"{run.folder}: its {what} changed after step {since:,}, so only what follows a "
                "checkpoint from then on can be computed again"
            )
    reopen = getattr(jobs.module(record.kind, run.kind.reopened_by), "reopen", None)
    with reopen(run, given, point) if reopen else nullcontext(Reopened(given)) as own:
        yield point, own


@dataclass(frozen=True)
class Trial:
    """What makes a branch one of several short ones, which share a loaded model."""

    steps: int  # after which it ends, wherever its schedule was heading
    sibling: Path | None  # which has a checkpoint at the same step
    share_model: Callable[[MakeTask], MakeTask]


def branch(
    parent: RunReader,
    step: int,
    out: str | os.PathLike[str],
    changes: Mapping[str, Any],
    *,
    background: bool = False,
    progress: bool = True,
    trial: Trial | None = None,
) -> Path:
    """Trains the branch, or goes on with it if `out` has it already. Returns its folder."""
    step = whole_step(parent, step, 0, parent.log.last_step())
    if not isinstance(out, str | os.PathLike) or not os.fspath(out).strip():
        raise TunebookError(f"out should name a folder for the branch, not {out!r}")
    folder = Path(os.path.realpath(os.path.expanduser(out)))
    given = {key: value for key, value in changes.items() if key != "without"}
    with reopened(parent, step, given) as (point, job):
        record = _planned(parent, step, folder, job, changes.get("without"))
        record = _shortened(record, step, trial.steps) if trial else record
        if record.config.steps <= step:
            raise TunebookError(
                f"{parent.folder}: a branch from step {step:,} needs more steps than that; `steps` "
                "is its total"
            )
        record, make_task = job.adopt(record)
        refuse_unusable(record.user_config)
        source = parent.folder
        if trial:
            make_task = trial.share_model(make_task or jobs.module(record.kind, "job").make_task)
            if trial.sibling and step in checkpoints.listing(trial.sibling):
                source, point = trial.sibling, checkpoints.newest(trial.sibling, at_most=step)
        _seed(record, source, point)
        job.accepted(folder)
        going = _Going(
            record, keeps_total=not trial and not changes.get("steps"), is_trial=bool(trial)
        )
        if claimed := claim(going, attach=background):
            launch(claimed, make_task, background=background, progress=progress)
    return folder


def _planned(parent: RunReader, step: int, out: Path, job: Reopened, without: Any) -> Record:
    """Returns the branch's record. Its changes hold from the step after `step`."""
    old, settings = parent.record, dict(job.settings)
    total = settings.pop("steps", None) or old.config.steps
    asked = revise(old.user_config, settings | {"out": out, "steps": total})
    _refuse_fixed(old, asked, settings)
    warmups = old.at(step + 1).config.warmup_steps, old.filled(asked).warmup_steps
    if "warmup_steps" in settings and warmups[0] != warmups[1] and max(warmups) <= step:
        raise TunebookError(f"warmup_steps counts from step 0, and is over by step {step:,}")
    names = _names(parent, without)
    changed = {key: getattr(asked, key) for key in BRANCHABLE if key in settings}

    def later(phase: Phase) -> Phase:
        own = replace(phase, asked=phase.asked | changed, without=_joined(phase.without, names))
        return replace(own, ends_optimizer=False) if "optimizer" in changed else own

    then = old.at(step)
    was = {key: getattr(then.user_config, key) for key in BRANCHABLE}
    is_other = "optimizer" in changed and old.filled(asked).optimizer != then.config.optimizer
    ends = job.has_new_optimizer or is_other
    ends |= any(p.ends_optimizer for p in old.phases if p.last_step == step)
    shared = [Phase(step, was, then.defaults["learning_rate"], then.without, ends)] * bool(step)
    phases = [each for each in old.phases if each.last_step < step] + shared
    phases += [later(each) for each in old.phases if each.last_step > step]

    said = [f"{key} {value}" for key, value in changed.items()]
    said += ["another optimizer"] * job.has_new_optimizer
    said += [f"without {', '.join(map(str, names))}"] * bool(names)
    line = parent.log.line(step + 1) or parent.log.line(step)
    check = (line["step"], tuple(line["example_loss"])) if line else None
    fork = Fork(step, parent.folder.name, out.name, ", ".join(said), origin_of(parent), check)
    segments = old.schedule_segments
    if asked.steps != old.config.steps:
        segments = close_segment(segments, step, old.config.steps)
    return replace(
        old,
        user_config=asked,
        schedule_segments=segments,
        phases=tuple(phases),
        without=_joined(old.without, names),
        forks=(*old.forks, fork),
    )


def _shortened(record: Record, step: int, count: int) -> Record:
    """Returns the record of a branch that ends early, and has its whole schedule's rates."""
    end, total = step + count, max(record.config.steps, step + count)
    segments = record.schedule_segments
    if total > record.config.steps:
        segments = close_segment(segments, step, record.config.steps)
    asked = revise(record.user_config, {"steps": end})
    return replace(record, user_config=asked, schedule_segments=close_segment(segments, end, total))


def _refuse_fixed(old: Record, asked: TrainingConfig, settings: Mapping[str, Any]) -> None:
    """A model may have moved; the job checks that it is the same."""
    fixed = {*asked.DEFINING, *asked.PATHS} - {*BRANCHABLE, "model"}
    new, causes = old.filled(asked), []
    for key in (key for key in settings if key in fixed):
        if getattr(new, key) != getattr(old.config, key):
            why = "sees its parent's examples and noise"
            why = "has its parent's weights" if key in asked.SHAPING else why
            causes.append(f"{key} cannot change, since a branch {why}")
    if causes:
        raise TunebookError(
            listed(f"{old.user_config.out}: cannot be branched so", causes)
            + f"\nA branch may change {', '.join(BRANCHABLE)}, steps and `without`. For anything "
            "else, train a new run"
        )


def _names(parent: RunReader, without: Any) -> tuple[str | int, ...]:
    if without is None:
        return ()
    is_one = isinstance(without, str) or not isinstance(without, Iterable)
    record, given = parent.record, [without] if is_one else list(without)
    if given and parent.kind.names:
        parent.kind.names(parent, [])  # raises if the loss is not one for each example
    return tuple(record.example_called(name) for name in given)


def _joined(some: Iterable[str | int], more: Iterable[str | int]) -> tuple[str | int, ...]:
    return tuple(dict.fromkeys([*some, *more]))


def _seed(record: Record, source: Path, point: Checkpoint | None) -> None:
    """Makes the branch's folder a run that ends at the checkpoint, unless it is past that."""
    folder = record.user_config.out
    if earlier := trained_record(folder, None):
        _refuse_another(earlier, record)
    if checkpoints.listing(folder) or (earlier and not point) or lock.is_held(folder):
        return
    with lock.acquire(folder):
        atomic.sweep(folder)
        history.inherit(source, point.step if point else 0, record, folder)
        if point:
            checkpoints.write(folder, point.step, record, point.state, point.environment)


def _refuse_another(earlier: Record, record: Record) -> None:
    def essence(each: Record) -> object:
        forks = [(fork.step, fork.origin) for fork in each.forks]
        phases = to_jsonable_python(each.phases)  # as they are once stored
        return each.kind, forks, phases, each.without, each.facts.get("optimizer")

    if essence(earlier) != essence(record) or identity.changed_settings(
        earlier, record.user_config
    ):
        raise TunebookError(f"{record.user_config.out}: holds another run; choose a new `out`")


@dataclass(frozen=True)
class _Going:
    """The request to train a branch. Its model and data were checked against its parent."""

    record: Record
    keeps_total: bool  # of a branch that is there already, whose parent may have been extended
    is_trial: bool
    needs = ()

    @property
    def config(self) -> TrainingConfig:
        asked = self.record.user_config
        return asked.model_copy(update={"steps": None}) if self.keeps_total else asked

    @property
    def kind(self) -> str:
        return self.record.kind

    def first_record(self) -> Record:
        return self.record

    def next_record(self, earlier: Record, checkpoint: Checkpoint | None) -> Record:
        _refuse_another(earlier, self.record)
        # A longer trial goes on along its parent's schedule.
        return replace(self.record, forks=earlier.forks) if self.is_trial else earlier

    def unapplied(self, earlier: Record) -> list[str]:
        return []
