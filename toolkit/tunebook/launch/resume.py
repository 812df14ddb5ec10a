"""What `resume` was pointed at: a run folder, or one checkpoint file."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook import jobs
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import checkpoints
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.record import Record, kind_of


def place(source: str | os.PathLike[str]) -> Path:
    """Returns the absolute path. A file is not resolved, since a link among a run's checkpoints
    belongs to that run."""
    path = Path(os.path.expanduser(source))
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def find_origin(source: Path, changes: Mapping[str, Any]) -> tuple[Any, Checkpoint | None]:
    """Returns the config to go on with, and the checkpoint to go on from. None means the run's
    newest."""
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
    except DamagedError:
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


def _revise(record: Record, changes: Mapping[str, Any]) -> Any:
    kind = kind_of(record.kind)
    if kind.how_to_resume:
        raise TunebookError(f"{record.user_config.out}: is a {kind.title}; {kind.how_to_resume}")
    return jobs.module(record.kind, "job").resumed_config(record, changes)
