"""What a call of `fit` is to the run in its folder: a resume, a new phase, or done already.

A run has a phase for each set of layers that it has trained. Nothing here changes the folder, since
the model may yet refuse its checkpoint.
"""

import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from tunebook.errors import DamagedError, TunebookError, counted, listed
from tunebook.keras import variables
from tunebook.keras.job import ADVICE, JOB, Fit, KerasRecord, PhaseEnd, describe, is_of_whole_run
from tunebook.keras.judging import is_out_of_patience, keras_name, metric_name, unknown_metric
from tunebook.launch import disk, mirroring
from tunebook.launch.claim import own_record, refuse_foreign
from tunebook.runs import checkpoints, judging, lock, provenance, status, trial
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import DEFINING, Difference, differences, texts
from tunebook.runs.lock import Lock
from tunebook.runs.metrics import Log
from tunebook.training.config import TrainingConfig, revise

_OPTIONS = ("maximize", "minimize", "patience", "keep_checkpoints")  # each phase has its own

# The run and the phase of each model's last fit. It tells a script that has come to the end of the
# run's phases, and adds one, from a script in which one of them was edited.
last_fits: "WeakKeyDictionary[Any, tuple[Path, int]]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Start:
    """Where a call of `fit` begins."""

    record: KerasRecord
    phase: int = 0  # that the call is of, from 0
    checkpoint: Checkpoint | None = None
    restores_optimizer: bool = True  # which the checkpoint of another phase cannot
    is_over: bool = False  # whether the call has nothing to train
    is_past: bool = False  # whether the run has gone beyond the call, and so stays as it is
    note: str = ""
    warnings: tuple[str, ...] = ()


def claim(config: TrainingConfig, fit: Fit) -> tuple[Lock, Start]:
    refuse_foreign(config.out)
    lock.release_abandoned(config.out)
    with mirroring.consulted(config) as mirror, ExitStack() as cleanup:
        held = cleanup.enter_context(lock.acquire(config.out))
        start = find_start(config, fit)
        if start.is_over:
            mirror.complete()
        else:
            _refuse_small_disk(config, fit, start.checkpoint)
            mirror.take(start.checkpoint.step if start.checkpoint else 0)
        cleanup.pop_all()
    return held, start


def _refuse_small_disk(config: TrainingConfig, fit: Fit, point: Checkpoint | None) -> None:
    saves = fit.epochs - (int(point.environment["epoch"]) if point else 0)
    optimizer = getattr(fit.model.optimizer, "inner_optimizer", fit.model.optimizer)
    moments = disk.moments_of(type(optimizer).__name__, getattr(optimizer, "momentum", 0))
    size = variables.checkpoint_bytes(fit.model, moments)
    disk.refuse_if_too_small(config.out, size, saves, config.keep_checkpoints)


def find_start(config: TrainingConfig, fit: Fit) -> Start:
    """Raises if the call cannot be of the run in the config's `out`."""
    folder = config.out
    if not (point := checkpoints.newest(folder)):
        if records.is_run(folder):
            own_record(JOB, records.read(folder))
        return Start(replace(describe(config, fit, None, None), provenance=_provenance(folder)))
    stored, has_ended = _stored(folder, point)
    if config.notes is not None:
        stored = replace(stored, user_config=revise(stored.user_config, {"notes": config.notes}))
    config = revise(config, {"notes": stored.user_config.notes})
    call = describe(config, fit, stored, point)
    phase = _phase_of(call, stored, fit)
    if phase < stored.phase:
        return _past_phase(call, stored, phase, point)
    if not config.metric:  # or pruning would take the checkpoint that was best by the run's metric
        chosen = {key: getattr(stored.user_config, key) for key in ("maximize", "minimize")}
        call = replace(call, user_config=revise(config, chosen))
    if phase > stored.phase:
        return _next_phase(call, stored, fit, point, has_ended)
    return _same_phase(call, stored, fit, point, has_ended)


def _provenance(folder: Path) -> provenance.Provenance:
    loaded: list[str] = [name for name in ("tensorflow", "tf_keras") if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "")) for name in loaded}
    made_by = trial.noted(provenance.Provenance(libraries=versions), folder)
    return provenance.with_surroundings(made_by)


def _stored(folder: Path, point: Checkpoint) -> tuple[KerasRecord, bool]:
    """Returns the run's record in the phase of its newest checkpoint, with what later calls have
    changed, and whether that phase has ended there."""
    record = own_record(JOB, point.record)
    try:
        latest = own_record(JOB, records.read(folder))
    except DamagedError:
        return record, False
    if latest.phase < record.phase:
        return record, False
    if latest.phase > record.phase:  # the next phase began, and saved nothing
        end = latest.phase_ends[record.phase]
        options, has_ended = end.options, end.step == point.step
    else:
        is_finished = status.last_written(folder)["state"] == "finished"
        options = _options(latest)
        has_ended = is_finished and latest.user_config.steps == point.step
    config = revise(record.user_config, options | {"notes": latest.user_config.notes})
    epochs = latest.phase_settings(record.phase)["epochs"]
    return replace(record, user_config=config).with_settings({"epochs": epochs}), has_ended


def _options(record: KerasRecord) -> dict[str, Any]:
    return {key: getattr(record.user_config, key) for key in _OPTIONS}


def _phase_of(call: KerasRecord, stored: KerasRecord, fit: Fit) -> int:
    """Returns the phase that a call is of: one of the run's, or the next. Raises if it is none."""
    folder, layers = call.user_config.out, call.settings.get("trainable")
    last_folder, last_phase = last_fits.get(fit.model, (None, 0))
    last = last_phase if last_folder == folder else None
    # Two phases may train the same layers. A new optimizer then means the one after the last.
    expected = 0 if last is None else last if variables.steps_taken(fit.model) else last + 1
    alike = [
        phase
        for phase in sorted(range(stored.phase + 1), key=lambda phase: phase != expected)
        if layers is None or stored.phase_settings(phase).get("trainable", layers) == layers
    ]
    changes = {phase: _changes(call, stored, phase) for phase in alike}
    for phase in alike:
        if not changes[phase]:
            return phase
    if stored.phase in alike or (alike and last != stored.phase):
        raise _other_run(folder, changes[alike[0]])
    if last is not None and last < stored.phase:
        raise _other_run(folder, _changes(call, stored, last + 1))
    found = _differences(call, stored, stored.phase)
    shared = (each for each in found if each.name == "params" or is_of_whole_run(each.name))
    if lines := texts(shared, *DEFINING):
        raise _other_run(folder, lines)
    return stored.phase + 1


def _differences(call: KerasRecord, stored: KerasRecord, phase: int) -> list[Difference]:
    return differences(replace(stored, settings=stored.phase_settings(phase)), call)


def _changes(call: KerasRecord, stored: KerasRecord, phase: int) -> list[str]:
    """Returns a line for each reason why a call is not of this phase."""
    lines = texts(_differences(call, stored, phase), *DEFINING)
    if phase < stored.phase and not stored.phase_ends[phase].is_out_of_patience:
        old, new = stored.phase_settings(phase)["epochs"], call.settings["epochs"]
        if new > old:
            lines.append(f"epochs was {old} and is now {new}, but the next phase has begun")
    return [f"phase {phase + 1}: {line}" for line in lines] if stored.phase else lines


def _other_run(folder: Path, lines: list[str]) -> TunebookError:
    return TunebookError("\n  ".join([f"{folder}: holds a different run", *lines]) + f"\n{ADVICE}")


def _past_phase(call: KerasRecord, stored: KerasRecord, phase: int, newest: Checkpoint) -> Start:
    """Gives the model the weights with which an earlier phase ended, if they have been kept."""
    folder, end, point = call.user_config.out, stored.phase_ends[phase], newest
    if complaint := unknown_metric(call, Log(folder)):
        raise TunebookError(f"{folder}: {complaint}")
    if path := checkpoints.listing(folder).get(end.step):
        with suppress(DamagedError):
            point = checkpoints.read(path)
    is_kept = point.step == end.step
    weights = "that it ended with" if is_kept else f"of step {point.step:,}, the run's newest"
    warning = (
        f"{folder}: has finished phase {phase + 1}, at step {end.step:,}, and gone on with other "
        f"layers. So this fit trains nothing, and the model only gets the weights {weights}"
    )
    warnings = (warning, *_unapplied(call, end.options))
    return Start(stored, phase, point, is_kept, is_over=True, is_past=True, warnings=warnings)


def _next_phase(
    call: KerasRecord, stored: KerasRecord, fit: Fit, point: Checkpoint, has_ended: bool
) -> Start:
    folder, reached = call.user_config.out, int(point.environment["epoch"])
    planned = stored.phase_settings(stored.phase)["epochs"]
    is_impatient = _is_out_of_patience(stored, fit, point)
    heading = f"{folder}: the trainable layers have changed, which begins a new phase, but"
    if variables.steps_taken(fit.model):
        raise TunebookError(
            f"{heading} the optimizer has been used; compile the model again with a new one"
        )
    if not (has_ended or is_impatient or reached >= planned):
        raise TunebookError(
            f"{heading} the last one has done only {reached} of its {planned} epochs. Call its fit "
            f"again first: as it was to finish it, or with epochs={reached} to end it there"
        )
    if fit.epochs <= reached:
        raise TunebookError(
            f"{heading} epochs is the run's total, and it has done {reached}. For "
            f"{fit.epochs} more, give epochs={reached + fit.epochs}; or choose a new `out`"
        )
    ends = (*stored.phase_ends, PhaseEnd(point.step, _options(stored), is_impatient))
    record = replace(stored, user_config=call.user_config, phase_ends=ends)
    own = {key: value for key, value in call.settings.items() if not is_of_whole_run(key)}
    note = (
        f"{folder}: the trainable layers have changed, so phase {record.phase + 1} goes on from "
        f"the last weights, of epoch {reached}, with a new optimizer. The charts mark step "
        f"{point.step:,}. Earlier epochs still count for the best checkpoint"
    )
    if record.user_config.patience:
        note += ", and patience starts again"
    return Start(record.with_settings(own), record.phase, point, False, note=note)


def _same_phase(
    call: KerasRecord, stored: KerasRecord, fit: Fit, point: Checkpoint, has_ended: bool
) -> Start:
    folder, reached = call.user_config.out, int(point.environment["epoch"])
    settings = stored.phase_settings(stored.phase)
    if "trainable" in call.settings:  # which an earlier release did not record
        stored = stored.with_settings({"trainable": call.settings["trainable"]})
    record = replace(stored, user_config=call.user_config).with_settings({"epochs": fit.epochs})
    is_impatient = _is_out_of_patience(record, fit, point)
    # By another callback, such as EarlyStopping. Our own patience may have been raised since.
    was_ended = has_ended and not _is_out_of_patience(stored, fit, point)
    if not is_impatient and fit.epochs > (settings["epochs"] if was_ended else reached):
        return Start(record, record.phase, point)

    log = Log(folder)
    if complaint := unknown_metric(record, log):
        raise TunebookError(f"{folder}: {complaint}")
    is_past = fit.epochs < reached  # as when a script's first fit meets the epochs of its second
    record = stored if has_ended or is_past else record
    state = "has finished"
    if is_past and not has_ended:
        state = f"has done {counted(reached, 'epoch')}"
    best = checkpoints.best(folder, judging.scores(record, log))
    warning = (
        f"{folder}: {state}, so the model only gets the weights of its last epoch. Raise "
        f"{'patience' if is_impatient and fit.epochs > reached else 'epochs'} to go on, or take "
        f"the best by {metric_name(record, log)} with load_weights(model, run, {best})"
    )
    warnings = (warning, *_unapplied(call, _options(record)))
    return Start(record, record.phase, point, is_over=True, is_past=is_past, warnings=warnings)


def _is_out_of_patience(record: KerasRecord, fit: Fit, point: Checkpoint) -> bool:
    log, since = Log(record.user_config.out), record.phase_start
    return is_out_of_patience(record, log, point.step, since=since, validates=fit.validates)


def _unapplied(call: KerasRecord, options: dict[str, Any]) -> list[str]:
    """Returns a warning if a call that trains nothing gives other options than the run had."""
    lines = [
        f"{key} = {keras_name(value) if isinstance(value, str) else value}"
        for key, value in _options(call).items()
        if value is not None and value != options.get(key)
    ]
    heading = f"{call.user_config.out}: this fit has no epochs left, so these were not applied:"
    return [f"{listed(heading, lines)}\nTrain on with them, or use a new `out`"] if lines else []
