"""What `resume` was pointed at: a run folder, or one checkpoint file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook.core.config import Config, revise
from tunebook.core.errors import TunebookError
from tunebook.data.examples import relocate
from tunebook.store import checkpoints
from tunebook.store import record as records
from tunebook.store.checkpoints import Checkpoint


def place(source: str | os.PathLike[str]) -> Path:
    """Absolute. A file is not resolved: a link in _checkpoints belongs to the run that holds it."""
    path = Path(os.path.expanduser(source))
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def find_origin(source: Path, changes: Mapping[str, Any]) -> tuple[Config, Checkpoint | None]:
    """The config to go on with, and the checkpoint to go on from; None means the run's newest."""
    if not source.exists():
        raise TunebookError(f"{source}: no such run folder or checkpoint")
    checkpoint = None if source.is_dir() else checkpoints.read(source)
    folder = source if checkpoint is None else checkpoints.home(source)
    if folder is None:
        assert checkpoint is not None
        lone = {"out": source.with_name(f"{source.stem}_run")}
        return _revise(checkpoint.record, lone | dict(changes)), checkpoint

    try:
        record = records.read(folder)
    except records.DamagedError:
        spare = checkpoint or checkpoints.newest(folder)
        if spare is None:
            raise
        record = spare.record
    config = _revise(record, changes)
    if checkpoint is None and config.out != folder:
        checkpoint = checkpoints.newest(folder)
    reached = max(checkpoints.listing(folder), default=0)
    if checkpoint is None and "steps" in changes and (config.steps or reached) < reached:
        raise TunebookError(
            f"{folder}: is already at step {reached}; `steps` is the new total, so it cannot be "
            f"{config.steps}"
        )
    return config, checkpoint


def _revise(record: records.Record, changes: Mapping[str, Any]) -> Config:
    """Folders that lay inside the data go where it goes."""
    if record.is_keras:
        raise TunebookError(
            f"{record.asked.out}: is a Keras run; call fit again with the same `out` to go on"
        )
    old = relocate(record)
    new = revise(old, changes)
    inside = {
        key: new.data / path.relative_to(old.data)
        for key, path in ((key, getattr(old, key)) for key in ("held_out", "masks", "class_data"))
        if path and path.is_relative_to(old.data) and key not in changes
    }
    return revise(new, {key: path for key, path in inside.items() if path.is_dir()})
