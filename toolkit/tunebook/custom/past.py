"""Getting a user's model, data and functions back, for a branch or a look at one step. The model is
borrowed: it is set to the run's past, and goes back as it was."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from tunebook.backends import frameworks
from tunebook.custom.describe import (
    DEFAULT_OPTIMIZER,
    Call,
    as_continuation,
    read_call,
    replayed,
    source_edits,
    with_token_count,
)
from tunebook.custom.fingerprints import described
from tunebook.custom.loading import borrowed, saved_values, values_at
from tunebook.custom.record import CustomRecord
from tunebook.custom.task import UserCode, completed_by_data, refuse_unusable
from tunebook.errors import TunebookError, listed, warn
from tunebook.runs import checkpoints
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.identity import DEFINING, Part, differences, texts
from tunebook.runs.job import OpenRun, Planner
from tunebook.training.config import optimizer_warnings, revise

_PARTS = [field.name for field in fields(UserCode)][:11]
_MOST_REMEMBERED = 8
_remembered: dict[Path, UserCode] = {}  # each with only a weak reference to its model


def remember(folder: Path, code: UserCode) -> None:
    """Keeps what a run was given, for as long as the user keeps its model."""

    def forget(gone: object) -> None:
        for key in [key for key, each in list(_remembered.items()) if each.model is gone]:
            del _remembered[key]

    _remembered.pop(folder, None)
    _remembered[folder] = replace(
        code, model=weakref.ref(code.model, forget), earlier_optimizer=None, warnings=()
    )
    for old in list(_remembered)[:-_MOST_REMEMBERED]:
        del _remembered[old]


def forget_all() -> None:
    """Lets go of every run's data and functions, which may hold its model."""
    _remembered.clear()


@contextmanager
def reopen(
    run: OpenRun[CustomRecord, None], given: Mapping[str, Any], plan: Planner[CustomRecord]
) -> Iterator[OpenRun[CustomRecord, UserCode]]:
    old, point, folder = run.record, run.checkpoint, run.record.config.out
    remembered = _recall(folder)
    code, settings = _code_and_settings(old, remembered, given)
    newest = checkpoints.newest(folder)
    values, has_lora = values_at(folder, point), bool(old.config.targets)
    with frameworks.generators_kept(), borrowed(code.model, values, has_lora, newest):
        named = {"optimizer": settings.get("optimizer", old.user_config.optimizer)}
        if named["optimizer"] != old.user_config.optimizer:
            named["optimizer_args"] = settings.get("optimizer_args")
        call = read_call(revise(old.user_config, named), code, old)
        is_other = old.source().within("length") != call.source.within("length")
        if is_other and (old.pass_costs or code.length):
            raise TunebookError(
                f"{folder}: would be cut by length in another way; pass `length` as the run had "
                "it, or train a new one"
            )
        found = differences(old, as_continuation(call, old, saved_values(point) if point else ()))
        if lines := texts(found, Part.MODEL, Part.DATA):
            raise TunebookError(
                listed(f"{folder}: was trained with something else", lines)
                + "\nPass the model as it was first made, and the same data"
            )
        is_new_optimizer = bool(texts(found, Part.OPTIMIZER))
        if is_new_optimizer and "optimizer" not in given:
            raise TunebookError(f"{folder}: had an `optimizer` of its own; pass that too")
        record = plan(old, settings, is_new_optimizer)
        if run.read_only:  # which keeps nothing that `show` gives
            yield OpenRun(record, point, replace(code, show=None))
            return

        _refuse_other_code(call, old, None if is_new_optimizer else newest)
        if record.config.slice_size != old.config.slice_size:
            record = with_token_count(call, record, point)
        if is_new_optimizer and record.forks[-1].step > (start := point.step if point else 0):
            code = replace(code, earlier_optimizer=[_parents_optimizer(old, remembered, start)])
        if old.config.preview_every and record.config.preview_every and not code.sample:
            warn("the branch has no samples, since `sample` was not given")
        if old.source().within("evaluate") and not code.evaluate:
            warn("the branch has none of the metrics of `evaluate`, since that was not given")
        record = _with_optimizer(record, old, code, given, is_new_optimizer)
        try:
            yield OpenRun(record, point, code)
        finally:
            code.end_watch()
            with suppress(TunebookError):  # the folder may have been refused
                if not texts(differences(records.read(record.config.out), record), *DEFINING):
                    remember(record.config.out, code)


def _recall(folder: Path) -> UserCode | None:
    code = _remembered.get(folder)
    if code is None or (model := code.model()) is None:
        return None
    remember(folder, code := replace(code, model=model))  # so that its branches do not crowd it out
    return code


def _code_and_settings(
    old: CustomRecord, remembered: UserCode | None, given: Mapping[str, Any]
) -> tuple[UserCode, dict[str, Any]]:
    """Sorts the user's keyword arguments into objects, and settings of the config."""
    parts = {key: given[key] for key in _PARTS if key in given}
    settings = {key: value for key, value in given.items() if key not in _PARTS}
    if isinstance(name := parts.get("optimizer"), str):
        settings["optimizer"], parts["optimizer"] = name, None
    elif "optimizer" in parts and old.config.optimizer != "adamw":
        settings["optimizer"] = "adamw"  # as in any run with a function
    if not remembered and not parts.keys() >= {"model", "data", "loss"}:
        raise TunebookError(
            f"{old.config.out}: is a run of tb.train, and this process does not have what it was "
            "given. In Python, pass `model`, `data` and `loss` again, with any `held_out`, "
            "`collate`, `length`, `optimizer`, `evaluate`, `sample` and `show`"
        )
    code = replace(remembered, **parts) if remembered else UserCode(**parts)
    refuse_unusable(code)
    code = completed_by_data(code, has_previews=bool(old.config.preview_every))
    for key in (key for key in ("backend", "shard") if settings.get(key)):
        raise TunebookError(f"{key} does not apply to a run of tb.train")
    if settings.get("epochs"):
        raise TunebookError("give a branch its total as `steps`, and not as epochs")
    if settings.get("steps") and old.config.epochs:
        settings["epochs"] = None
    return code, settings


def _parents_optimizer(old: CustomRecord, remembered: UserCode | None, start: int) -> Any:
    """Returns the `optimizer` that takes a branch from `start` to where it leaves its parent."""
    if remembered:
        return remembered.optimizer
    if (old.optimizer_groups or [{}])[0].get("class") in (DEFAULT_OPTIMIZER, old.config.optimizer):
        return None
    raise TunebookError(
        f"{old.config.out}: its own optimizer is needed to reach that step. Branch from step "
        f"{start}, or first call tb.train again as it was called for this run"
    )


def _refuse_other_code(call: Call, old: CustomRecord, newest: Checkpoint | None) -> None:
    """Without a checkpoint, or with another optimizer, only the source can tell."""
    if newest:
        finding = replayed(call, old, newest)
        changes = finding.lines() if finding.is_change(trains_on=True) else []
    else:
        edits = source_edits(call, old) or ()
        changes = described(name for name in edits if not name.startswith("optimizer"))
    if changes:
        raise TunebookError(
            listed(f"{old.user_config.out}: was trained with other code", changes)
            + "\nA branch has its parent's model and loss. Undo the edit, or train a new run"
        )


def _with_optimizer(
    record: CustomRecord, old: CustomRecord, code: UserCode, given: Mapping[str, Any], is_new: bool
) -> CustomRecord:
    """Returns the record with the optimizer that its settings make, as a resume will find it."""
    for key in ("weight_decay", "betas") if code.optimizer else ():
        if key in given and getattr(record.config, key) != getattr(old.config, key):
            raise TunebookError(f"{key} cannot change, since `optimizer` sets its own")
    call = read_call(record.user_config, code, old)
    for key in call.idle_settings.keys() & given.keys():
        raise TunebookError(
            f"{call.idle_settings[key]}. Give the branch another `optimizer` instead"
        )
    new = call.record
    warnings = new.warnings if "optimizer" in given else ()
    if given.keys() & {"optimizer", "betas", "learning_rate"}:
        warnings += tuple(optimizer_warnings(record.user_config, record.config.optimizer))
    made_by = replace(old.provenance, source=new.provenance.source, values=new.provenance.values)
    record = replace(record, optimizer_groups=new.optimizer_groups, warnings=warnings)
    record = replace(record, code=new.code, provenance=made_by)
    if not is_new:
        return record
    rate, step = new.defaults["learning_rate"], record.forks[-1].step
    phases = [replace(p, default_rate=rate) if p.last_step > step else p for p in record.phases]
    return replace(record, defaults=record.defaults | {"learning_rate": rate}, phases=tuple(phases))
