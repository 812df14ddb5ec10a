"""Starting a new run from any step of another, on the same examples and noise."""

import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook import urls
from tunebook.errors import TunebookError, listed, tell
from tunebook.launch.claim import claim, refuse_unusable, trained_record
from tunebook.launch.phases import unlike_the_log
from tunebook.launch.train import launch
from tunebook.runs import atomic, checkpoints, history, lock
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import DEFINING, Part, differences, texts
from tunebook.runs.job import AnyJob, OpenRun
from tunebook.runs.reader import RunReader, origin_of
from tunebook.runs.record import Fork, Phase, Record
from tunebook.training.config import STATE_ARGS, Role, TrainingConfig, revise
from tunebook.training.schedule import close_segment


def whole_step(run: RunReader, step: object, first: int, last: int) -> int:
    run.require_here("computing a step again")
    run.require(run.job.read_batch, "steps that can be computed again")
    if not run.record.has_begun:
        raise TunebookError(f"{run.folder}: has not begun to train")
    is_whole = isinstance(step, numbers.Integral) and not isinstance(step, bool)
    if not is_whole or not first <= int(step) <= last:  # type: ignore[call-overload]
        raise TunebookError(f"{run.folder}: give a step from {first} to {last:,}, not {step!r}")
    return int(step)  # type: ignore[call-overload,no-any-return]


def alone(run: RunReader) -> dict[str, Any]:
    """Returns the settings under which one process takes the same slices as the run's workers."""
    one = {"workers": 1, "shard": False, "ray_address": None}
    return one | {"micro_batch_size": run.config.slice_size} if run.config.workers > 1 else {}


def run_before(run: RunReader, step: int) -> OpenRun[Record, None]:
    """Returns the run at the checkpoint from which the state after `step` is reached."""
    point, record = checkpoints.newest(run.folder, at_most=step), run.record
    switches = (phase.last_step for phase in record.phases if phase.ends_optimizer)
    changes = {"data": record.data_since, "code": max(record.code_changes, default=0)}
    for what, since in (changes | {"optimizer": max(switches, default=0)}).items():
        if (point.step if point else 0) < since:
            raise TunebookError(
                f"{run.folder}: its {what} changed after step {since:,}, so only what follows a "
                "checkpoint from then on can be computed again"
            )
    return OpenRun(replace(record, warnings=()), point, None)


@dataclass(frozen=True)
class Trial:
    """What makes a branch one of several short ones, which share a loaded model."""

    steps: int  # after which it ends, wherever its schedule was heading
    sibling: Path | None  # which has a checkpoint at the same step
    job: AnyJob  # the run's own, but that builds the model only once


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
    folder = Path(urls.out_folder(out))
    given = {key: value for key, value in changes.items() if key != "without"}

    def plan(old: Record, settings: Mapping[str, Any], has_new_optimizer: bool = False) -> Record:
        names = _names(parent, changes.get("without"))
        settings = {"mirror": None, **settings, "out": folder}
        record = _planned(parent, old, step, settings, names, has_new_optimizer)
        record = _shortened(record, step, trial.steps) if trial else record
        if record.config.steps <= step:
            raise TunebookError(
                f"{parent.folder}: a branch from step {step:,} needs more steps than that; `steps` "
                "is its total"
            )
        return record

    job = trial.job if trial else parent.job
    with job.reopen(run_before(parent, step), given, plan) as run:
        planned = run.record
        config = planned.user_config
        refuse_unusable(config)
        if trial and trial.sibling and step in checkpoints.listing(trial.sibling):
            _seed(planned, trial.sibling, checkpoints.newest(trial.sibling, at_most=step))
        else:
            _seed(planned, parent.folder, run.checkpoint)

        def describe(
            config: TrainingConfig, _: object, earlier: Record | None, __: object
        ) -> Record:
            """The branch's model and data have been checked against its parent's."""
            if not earlier:
                return planned
            _refuse_another(earlier, planned)
            if trial:  # a longer one goes on along its parent's schedule
                return replace(planned, forks=earlier.forks)
            # It keeps its own settings, whatever its parent was given since, but follows a move.
            keys = {"steps", "model", *config.keys_with(Role.PATH), *given}
            updates = {key: value for key, value in config if key in keys}
            config = earlier.user_config.model_copy(update=updates)
            return replace(earlier, user_config=config, warnings=planned.warnings)

        if not trial and not changes.get("steps"):  # its parent may have been extended since
            config = config.model_copy(update={"steps": None})
        if claimed := claim(replace(job, describe=describe), config, run.inputs, attach=background):
            if parent.config.mirror and not (claimed.record.config.mirror or trial):
                tell(f"{folder.name}: has no mirror, unlike its parent; give it one as `mirror`.")
            launch(job, claimed, background=background, progress=progress)
    return folder


def _planned(
    parent: RunReader,
    old: Record,
    step: int,
    settings: dict[str, Any],
    names: tuple[int | str, ...],
    has_new_optimizer: bool,
) -> Record:
    """Returns the branch's record. Its changes hold from the step after `step`, and from then on
    the examples with these `names` have no weight."""
    total = settings.pop("steps", None) or old.config.steps
    if settings.get("optimizer", old.config.optimizer) != old.config.optimizer or has_new_optimizer:
        settings = ({"optimizer_args": None} if old.config.optimizer_args else {}) | settings
    config = revise(old.user_config, settings | {"steps": total})
    new = replace(old, user_config=config).config
    _refuse_fixed(old, config)
    warmups = old.at(step + 1).config.warmup_steps, new.warmup_steps
    if "warmup_steps" in settings and warmups[0] != warmups[1] and max(warmups) <= step:
        raise TunebookError(f"warmup_steps counts from step 0, and is over by step {step:,}")
    branchable = config.keys_with(Role.BRANCHABLE)
    changed = {key: getattr(config, key) for key in branchable if key in settings}

    def with_changes(phase: Phase) -> Phase:
        without = _joined(phase.without, names)
        phase = replace(phase, settings=phase.settings | changed, without=without)
        return replace(phase, ends_optimizer=False) if "optimizer" in changed else phase

    phases = [phase for phase in old.phases if phase.last_step < step]
    if step:
        then = old.at(step)
        shared = {key: getattr(then.user_config, key) for key in branchable}
        ends_optimizer = (
            has_new_optimizer
            or ("optimizer" in changed and new.optimizer != then.config.optimizer)
            or ("optimizer_args" in changed and _state_args(new) != _state_args(then.config))
            or any(phase.ends_optimizer for phase in old.phases if phase.last_step == step)
        )
        rate = then.defaults["learning_rate"]
        phases.append(Phase(step, shared, rate, then.without, ends_optimizer))
    phases += [with_changes(phase) for phase in old.phases if phase.last_step > step]

    words = [f"{key} {value}" for key, value in changed.items()]
    if has_new_optimizer:
        words.append("another optimizer")
    if names:
        words.append(f"without {', '.join(map(str, names))}")
    line = parent.log.line(step + 1) or parent.log.line(step)
    check = (line["step"], tuple(line["example_loss"])) if line else None
    fork = Fork(
        step, parent.folder.name, config.out.name, ", ".join(words), origin_of(parent), check
    )
    segments = old.schedule_segments
    if config.steps != old.config.steps:
        segments = close_segment(segments, step, old.config.steps)
    defaults = old.defaults
    if "optimizer" in defaults and not old.user_config.optimizer:  # which may follow from the rate
        defaults = defaults | {"optimizer": old.config.optimizer}
    return replace(
        old,
        user_config=config,
        defaults=defaults,
        schedule_segments=segments,
        phases=tuple(phases),
        without=_joined(old.without, names),
        forks=(*old.forks, fork),
        provenance=replace(old.provenance, trial={}, sweep=""),  # a branch may change its values
    )


def _state_args(config: TrainingConfig) -> list[Any]:
    return [(config.optimizer_args or {}).get(key) for key in STATE_ARGS]


def _shortened(record: Record, step: int, count: int) -> Record:
    """Returns the record of a branch that ends early, and has its whole schedule's rates."""
    end, total = step + count, max(record.config.steps, step + count)
    segments = record.schedule_segments
    if total > record.config.steps:
        segments = close_segment(segments, step, record.config.steps)
    config = revise(record.user_config, {"steps": end})
    return replace(
        record, user_config=config, schedule_segments=close_segment(segments, end, total)
    )


def _refuse_fixed(old: Record, config: TrainingConfig) -> None:
    """A model may have moved; the job checks that it is the same."""
    branchable, causes = config.keys_with(Role.BRANCHABLE), []
    for difference in differences(old, replace(old, user_config=config)):
        key = difference.name
        is_shaping = key in config.keys_with(Role.SHAPING)
        # A setting with both roles may change its value, but not be turned on or off.
        is_fixed = key not in (*branchable, "model") or (
            is_shaping and None in (getattr(old.config, key), getattr(config, key))
        )
        if difference.part in (Part.SETTING, Part.PATH) and is_fixed:
            why = (
                "has its parent's weights" if is_shaping else "sees its parent's examples and noise"
            )
            change = "be turned on or off" if key in branchable else "change"
            causes.append(f"{key} cannot {change}, since a branch {why}")
    if causes:
        raise TunebookError(
            listed(f"{old.user_config.out}: cannot be branched so", causes)
            + f"\nA branch may change {', '.join(branchable)}, steps and `without`. For anything "
            "else, train a new run"
        )


def _names(parent: RunReader, without: Any) -> tuple[str | int, ...]:
    if without is None:
        return ()
    is_one = isinstance(without, str) or not isinstance(without, Iterable)
    record, given = parent.record, [without] if is_one else list(without)
    if given:
        parent.example_names([])  # raises if the loss is not one for each example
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


def _refuse_another(earlier: Record, planned: Record) -> None:
    """Raises unless a stored run is this branch. Its parent may have been trained anew since."""
    found, fork = differences(earlier, planned), planned.forks[-1]
    is_another = bool(texts(found, *DEFINING))
    if not is_another:
        # Other data is its own affair if it accepted that after leaving its parent.
        has_other_data = texts(found, Part.DATA) and earlier.data_since <= fork.step
        then, now = earlier.forks[-1].check, fork.check
        has_other_losses = then and now and then[0] == now[0] and unlike_the_log(now[1], then[1])
        is_another = bool(has_other_data or has_other_losses)
    if is_another:
        raise TunebookError(f"{planned.user_config.out}: holds another run; choose a new `out`")
