"""Is this the same run? A resume, a branch, a sweep, the form and the comparison all ask here."""

import enum
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pydantic_core import to_jsonable_python

from tunebook.errors import counted
from tunebook.runs.job import job_named
from tunebook.runs.paths import paths_in_words
from tunebook.training.config import Role, TrainingConfig

if TYPE_CHECKING:
    from tunebook.runs.record import Record


class Part(enum.Enum):
    """The part of a run in which two records differ."""

    # With one of these, it is another run.
    JOB = "the kind of training"
    SETTING = "a setting that defines the run"
    MODEL = "the weights that it begins from, or which of them are trained"
    OPTIMIZER = "a user's own optimizer"
    BRANCH = "the parent, or what changed on leaving it"
    # With one of these, a run may go on, and its curves then mark the step.
    DATA = "the examples"
    CODE = "what a user's code computes"
    # These change nothing that has been trained.
    OPTION = "anything that may change at a resume, such as the total of steps"
    SPEED = "a setting that changes no bit"
    NOTES = "the user's words about the run"
    PATH = "where some files are"
    DEFAULT = "a value that the user did not choose"
    SOURCE = "the text of a user's code, which may compute the same"


DEFINING = (Part.JOB, Part.SETTING, Part.MODEL, Part.OPTIMIZER, Part.BRANCH)
CHANGES = (*DEFINING, Part.DATA, Part.CODE, Part.OPTION)  # with any of these, it is another call


@dataclass(frozen=True)
class Difference:
    part: Part
    name: str  # the config key, or what a comparison calls the thing
    text: str  # a line for a message


def differences(then: "Record", now: "Record") -> list[Difference]:
    """Returns every way in which two records differ.

    `then` is a stored run's. `now` is another run's, or what the job's `describe` gave for a call.
    """
    if then.job != now.job:
        return [Difference(Part.JOB, "model", f"it is a {job_named(then.job).wording.title}")]
    return [
        *now.findings,
        *then.job_differences(now),
        *optimizer_differences(then.optimizer_groups or [], now.optimizer_groups or []),
        *_setting_differences(then, now),
        *_past_differences(then, now),
    ]


def texts(found: Iterable[Difference], *parts: Part) -> list[str]:
    """Returns a line for each difference that is in one of these parts."""
    return list(dict.fromkeys(each.text for each in found if each.part in parts))


def _setting_differences(then: "Record", now: "Record") -> Iterator[Difference]:
    old, new = then.config, now.config
    defining, paths = new.keys_with(Role.DEFINING), new.keys_with(Role.PATH)
    for key, value in new:
        if key == "out" or _comparable(old, key) == _comparable(new, key):
            continue
        change = f"{key} was {getattr(old, key)!r} and is now {value!r}"
        if key == "notes":
            yield Difference(Part.NOTES, key, f"notes = {value}")
        elif key in new.keys_with(Role.SPEED):
            yield Difference(Part.SPEED, key, change)
        elif key in paths or key == "model":  # the job compares what is there
            was, is_now = paths_in_words(getattr(old, key)), paths_in_words(value)
            yield Difference(Part.PATH, key, f"{key} was {was} and is now {is_now}")
        elif getattr(then.user_config, key) == getattr(now.user_config, key):
            # Without a default, it only follows from other settings, as alpha does from the rank.
            if key in then.defaults or key in now.defaults:
                yield Difference(Part.DEFAULT, key, change)
        elif key in defining:
            yield Difference(Part.SETTING, key, change)
        else:
            yield Difference(Part.OPTION, key, f"{key} = {value}")


def _comparable(config: TrainingConfig, key: str) -> object:
    value = getattr(config, key)
    if key == "targets" and value:  # the order of tables counts, and that of names does not
        names = {target for target in value if isinstance(target, str)}
        return names, [target for target in value if not isinstance(target, str)]
    return None if value is False else value  # a switch that is unset is off


def optimizer_differences(
    old: list[dict[str, Any]], new: list[dict[str, Any]]
) -> Iterator[Difference]:
    """Compares parameter groups. A setting that only one side has is left out, since a library's
    update may add one."""
    if len(old) != len(new):
        text = f"the optimizer had {counted(len(old), 'parameter group')}, and has {len(new)}"
        yield Difference(Part.OPTIMIZER, "optimizer", text)
        return
    for index, (old_group, new_group) in enumerate(zip(old, new, strict=True)):
        for key, value in old_group.items():
            if new_group.get(key, value) != value:
                name = "learning_rate" if (index, key) == (0, "lr") else "optimizer"
                text = f"the optimizer's {key} was {value!r} and is now {new_group[key]!r}"
                yield Difference(Part.OPTIMIZER, name, text)


def _past_differences(then: "Record", now: "Record") -> Iterator[Difference]:
    def past(record: "Record") -> object:
        forks = [(fork.step, fork.origin) for fork in record.forks]
        return forks, to_jsonable_python(record.phases)  # as they are once stored

    if past(then) != past(now):
        yield Difference(Part.BRANCH, "parent", "it has another parent, or left it in another way")
    if set(then.without) != set(now.without):
        yield Difference(Part.BRANCH, "without", "other examples have no weight")
    if then.code_changes != now.code_changes:
        yield Difference(Part.SOURCE, "code changes", "its code changed at other steps")
