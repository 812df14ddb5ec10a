"""Getting a user's model, data and functions back, for a branch or a look at one step. The model is
borrowed: it is set to the run's past, and goes back as it was."""

import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.backends import frameworks
from tunebook.custom.job import CustomJob, refuse_unusable
from tunebook.custom.kind import CustomConfig
from tunebook.custom.loading import borrowed, saved_values, values_at
from tunebook.custom.request import DEFAULT_OPTIMIZER, CustomRequest
from tunebook.custom.source import described
from tunebook.errors import TunebookError, listed, warn
from tunebook.launch.claim import Reopened
from tunebook.launch.local import MakeTask
from tunebook.runs import checkpoints
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.config import optimizer_warnings, revise

_PARTS = [each.name for each in fields(CustomJob)][:8]
_MOST_REMEMBERED = 8
_remembered: dict[Path, CustomJob] = {}  # each with only a weak reference to its model


def remember(folder: Path, job: CustomJob) -> None:
    """Keeps what a run was given, for as long as the user keeps its model."""

    def forget(gone: object) -> None:
        for key in [key for key, each in list(_remembered.items()) if each.model is gone]:
            del _remembered[key]

    _remembered.pop(folder, None)
    _remembered[folder] = replace(job, model=weakref.ref(job.model, forget), earlier_optimizer=None)
    for old in list(_remembered)[:-_MOST_REMEMBERED]:
        del _remembered[old]


@contextmanager
def reopen(
    run: RunReader, given: Mapping[str, Any], point: Checkpoint | None
) -> Iterator[Reopened]:
    old, known = run.record, _remembered.get(run.folder)
    known = known and replace(known, model=known.model())
    if known and known.model is not None:
        remember(run.folder, known)  # so that its own branches do not crowd it out
    parts = {key: given[key] for key in _PARTS if key in given}
    settings = {key: value for key, value in given.items() if key not in _PARTS}
    if isinstance(name := parts.get("optimizer"), str):  # which is a setting, and not a function
        settings["optimizer"], parts["optimizer"] = name, None
    elif "optimizer" in parts and old.config.optimizer != "adamw":
        settings["optimizer"] = "adamw"  # as in any run with a function
    job = _job(run, known, parts)
    for key in (key for key in ("backend", "shard") if settings.get(key)):
        raise TunebookError(f"{key} does not apply to a run of tb.train")

    newest = checkpoints.newest(run.folder)
    values, has_lora = values_at(run.folder, point), bool(old.config.targets)
    with frameworks.generators_kept(), borrowed(job.model, values, has_lora, newest):
        named = {"optimizer": settings.get("optimizer", old.user_config.optimizer)}
        request = _request(job, old, named)
        request.refuse_other_inputs(old, saved_values(point) if point else ())
        is_new = request.has_other_optimizer(old)
        is_default = old.facts["optimizer"][0]["class"] in (DEFAULT_OPTIMIZER, old.config.optimizer)
        if is_new and "optimizer" not in given:
            raise TunebookError(f"{run.folder}: had an `optimizer` of its own; pass that too")

        def adopt(record: Record) -> tuple[Record, MakeTask]:
            own = job
            if (
                record.user_config.out == run.folder
            ):  # a look, which keeps nothing that `show` gives
                return record, replace(job, show=None).make_task
            _refuse_other_code(request, old, None if is_new else newest)
            if record.config.slice_size != old.config.slice_size:
                record = request.checked_to_split(record, point)
            if is_new and record.forks[-1].step > (point.step if point else 0):
                if not is_default and not known:
                    raise TunebookError(
                        f"{run.folder}: its own optimizer is needed to reach that step. Branch "
                        f"from step {point.step if point else 0}, or first call tb.train again "
                        "as it was called for this run"
                    )
                own = replace(job, earlier_optimizer=[known and known.optimizer])
            if old.config.preview_every and record.config.preview_every and not job.sample:
                warn("the branch has no samples, since `sample` was not given")
            return _with_optimizer(record, old, job, given, is_new), own.make_task

        accepted = partial(remember, job=job)
        try:
            yield Reopened(settings, adopt, is_new, True, frameworks.generators_kept, accepted)
        finally:
            job.end_watch()


def _request(job: CustomJob, record: Record, changes: Mapping[str, Any]) -> CustomRequest:
    assert isinstance(record.user_config, CustomConfig)
    return CustomRequest(job, revise(record.user_config, changes), False, [])


def _refuse_other_code(request: CustomRequest, old: Record, newest: Checkpoint | None) -> None:
    """Without a checkpoint, or with another optimizer, only the source can tell."""
    edits = request.edits(old)
    if newest:
        changes = request.other_code(old, newest, trains_on=True)
    else:
        changes = described(name for name in edits or () if not name.startswith("optimizer"))
    if changes:
        raise TunebookError(
            listed(f"{old.user_config.out}: was trained with other code", changes)
            + "\nA branch has its parent's model and loss. Undo the edit, or train a new run"
        )


def _job(run: RunReader, known: CustomJob | None, parts: dict[str, Any]) -> CustomJob:
    if not known and not parts.keys() >= {"model", "data", "loss"}:
        raise TunebookError(
            f"{run.folder}: is a run of tb.train, and this process does not have what it was "
            "given. In Python, pass `model`, `data` and `loss` again, with any `held_out`, "
            "`collate`, `optimizer`, `sample` and `show`"
        )
    job = replace(known, **parts) if known else CustomJob(**parts)
    refuse_unusable(job)
    return job


def _with_optimizer(
    record: Record, old: Record, job: CustomJob, given: Mapping[str, Any], is_new: bool
) -> Record:
    """Returns the record with the optimizer that its settings make, as a resume will find it."""
    for key in ("weight_decay", "betas") if job.optimizer else ():
        if key in given and getattr(record.config, key) != getattr(old.config, key):
            raise TunebookError(f"{key} cannot change, since `optimizer` sets its own")
    request = _request(job, record, {"out": old.user_config.out})
    own = request.new_record()
    for said in own.facts["warnings"]:
        if said.partition(" has no effect")[0] in given:
            raise TunebookError(f"{said}. Give the branch another `optimizer` instead")
    facts: dict[str, Any] = record.facts | {k: own.facts[k] for k in ("optimizer", "code")}
    facts["warnings"] = own.facts["warnings"] if "optimizer" in given else []
    if given.keys() & {"optimizer", "betas", "learning_rate"}:
        facts["warnings"] += optimizer_warnings(record.user_config, record.config.optimizer)
    if not is_new:
        return replace(record, facts=facts)
    rate, step = own.defaults["learning_rate"], record.forks[-1].step
    phases = [replace(p, default_rate=rate) if p.last_step > step else p for p in record.phases]
    defaults = record.defaults | {"learning_rate": rate}
    return replace(record, facts=facts, defaults=defaults, phases=tuple(phases))
