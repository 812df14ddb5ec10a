"""Whether a config and a stored run are the same run."""

from collections.abc import Sequence

from tunebook.errors import TunebookError, listed
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.record import Record, kind_of
from tunebook.training.config import TrainingConfig, with_defaults


def refuse_other_kind(record: Record, kind: str) -> None:
    if record.kind != kind:
        title = kind_of(record.kind).title
        raise TunebookError(f"{record.user_config.out}: holds a {title}; choose another `out`")


def refuse_other_run(record: Record, config: TrainingConfig, others: Sequence[str]) -> None:
    """Raises if a defining setting differs, or if the job has found `others` that do."""
    if changed := [*others, *changed_settings(record, config)]:
        raise TunebookError(
            listed(f"{record.user_config.out}: holds a different run", changed)
            + "\nThese define a run. Put them back, or train from step 0 in a new `out`"
        )


def refuse_stray(checkpoint: Checkpoint, record: Record) -> None:
    """Raises if a checkpoint was copied into the run's folder from another run."""
    theirs = checkpoint.record
    if theirs.kind != record.kind:
        changed = [f"it is of a {kind_of(theirs.kind).title}"]
    else:
        changed = changed_settings(record, theirs.config)
    if other_data := record.data_difference(theirs):
        changed.append(other_data)
    if record.model_fingerprint not in (None, theirs.model_fingerprint):
        changed.append("it was trained on another model")
    if changed:
        raise TunebookError(
            f"{checkpoint.path}: belongs to another run: {changed[0]}; move it away"
        )


def changed_settings(record: Record, config: TrainingConfig) -> list[str]:
    """Returns a line for each defining setting in which the config differs from the run."""
    old, new = record.config, with_defaults(config, record.defaults)
    return [
        f"{key} was {getattr(old, key)!r} and is now {getattr(new, key)!r}"
        for key in config.DEFINING
        if getattr(config, key) != getattr(record.user_config, key)
        and _comparable(old, key) != _comparable(new, key)
    ]


def unapplied_settings(record: Record, config: TrainingConfig) -> list[str]:
    """Returns the other settings in which a config differs from a run that it cannot change now."""
    wanted, fixed = record.filled(config), (*config.DEFINING, *config.PATHS, "model", "out")
    return [
        f"{key} = {getattr(wanted, key)}"
        for key, value in config
        if key not in fixed
        and value != getattr(record.user_config, key)
        and getattr(wanted, key) != getattr(record.config, key)
        and (key != "steps" or value)
    ]


def _comparable(config: TrainingConfig, key: str) -> object:
    value = getattr(config, key)
    if key == "targets" and value:  # the order of tables counts, and that of names does not
        names = {each for each in value if isinstance(each, str)}
        return names, [each for each in value if not isinstance(each, str)]
    return None if value is False else value  # a switch that is unset is off
