"""Whether a config, a checkpoint and the files on disk all belong to one run."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tunebook import models
from tunebook.core.config import DEFINING, Config, with_defaults
from tunebook.core.errors import TunebookError, listed, warn
from tunebook.core.protocols import Medium
from tunebook.data.examples import differences
from tunebook.launch.start_from import fingerprint
from tunebook.store.adapter_files import read_any
from tunebook.store.checkpoints import Checkpoint
from tunebook.store.record import Example, Record, is_run, read


def medium(config: Config) -> Medium:
    """A run knows, so that it needs no model to say that it has finished."""
    with suppress(TunebookError):
        record = read(config.out)
        if record.family and record.asked.model == config.model:
            return "midi" if record.is_midi else "video" if record.config.fps else "pictures"
    return models.medium(config.model)


def refuse_other_run(record: Record, config: Config, resuming: bool = False) -> None:
    changed = _changed_settings(record, config)
    if not _same_model(record, config.model):
        changed.insert(0, f"model {config.model} has other weights than the run began with")
    if not _same_start(record, config.start_from, resuming):
        changed.append(f"start_from {config.start_from} is not the adapter that the run began with")
    if changed:
        raise TunebookError(
            "\n  ".join([f"{record.asked.out}: holds a different run", *changed])
            + "\nThese define a run. Put them back, or train from step 0 in a new `out`"
        )


def refuse_stray(checkpoint: Checkpoint, record: Record) -> None:
    theirs = checkpoint.record
    changed = _changed_settings(record, theirs.config)
    if theirs.examples != record.examples[: len(theirs.examples)]:  # a run only adds to its list
        changed.append(f"it was trained on other {'songs' if theirs.is_midi else 'pictures'}")
    if record.model_fingerprint not in (None, theirs.model_fingerprint):
        changed.append("it was trained on another model")
    if changed:
        raise TunebookError(
            f"{checkpoint.path}: belongs to another run: {changed[0]}; move it away"
        )


def refuse_other_data(
    record: Record, checkpoint: Checkpoint | None, config: Config, examples: Sequence[Example]
) -> None:
    """The files must be those of the checkpoint, or ones that the user has accepted since."""
    since_checkpoint = differences(checkpoint.record if checkpoint else record, examples)
    if not since_checkpoint:
        return
    changed = differences(record, examples)
    if checkpoint and not changed:
        warn(listed(f"{checkpoint.path}: going on with data accepted later", since_checkpoint))
        return
    raise TunebookError(
        listed(f"{record.asked.out}: was trained on other data than {config.data}", changed)
        + "\nPut the files back, choose another `out`, or go on with the new data: "
        "resume(run, accept_changed_data=True), or `tunebook resume --accept-changed-data`"
    )


def refuse_other_batches(record: Record, examples: Sequence[Example]) -> None:
    """Class pictures double each batch, and a run's log has one size of batch."""
    has = any(example.is_class for example in examples)
    if not record.asked.class_prompt and has != bool(record.class_active):
        raise TunebookError(
            f"{record.asked.out}: began {'without' if has else 'with'} class pictures, and must go "
            "on so. To change that, train in a new `out`, with this run as start_from"
        )


def _changed_settings(record: Record, config: Config) -> list[str]:
    old, new = record.config, with_defaults(config, record.defaults)
    changed = [key for key in DEFINING if _value(old, key) != _value(new, key)]
    if record.has_rank_of_its_start:  # the values that it was given then had no effect either
        changed = [key for key in changed if getattr(config, key) != getattr(record.asked, key)]
    return [f"{key} was {getattr(old, key)!r} and is now {getattr(new, key)!r}" for key in changed]


def _value(config: Config, key: str) -> object:
    value = getattr(config, key)
    if key == "targets" and value:  # the order of tables counts, and that of names does not
        return {t for t in value if isinstance(t, str)}, [
            t for t in value if not isinstance(t, str)
        ]
    return bool(value) if key == "caption_variants" else value


def _same_start(record: Record, path: Path | None, resuming: bool) -> bool:
    """The file is not needed after the first checkpoint, so it may be gone, and a resume does not
    look at it. A run that is given as the start may have trained on since. Before format 7,
    some files were read under other names, and so have another fingerprint."""
    old = record.asked.start_from
    if path is None or old is None:
        return path == old
    if not path.exists():
        return not old.exists()
    if path == old and (resuming or is_run(path) or record.first_format < 7):
        return True
    return record.start_fingerprint in (None, fingerprint(read_any(path, record.family)))


def _same_model(record: Record, model: str) -> bool:
    """Two hub names are judged by name. A folder is judged by its content, since it may have moved
    or been fetched from the hub."""
    if record.model_fingerprint and (os.path.isabs(model) or os.path.isabs(record.asked.model)):
        found = models.locate(model, record.model_revision, record.model_variants)
        return found.fingerprint == record.model_fingerprint
    return model == record.asked.model
