"""`tb.resume`: going on from a run folder or from one checkpoint file, with no config."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunebook import urls
from tunebook.config import Config, as_config, choose_job
from tunebook.data.examples import PARTNERS, relocate
from tunebook.data.job import Resume
from tunebook.data.record import FolderRecord
from tunebook.errors import DamagedError, TunebookError
from tunebook.launch.claim import claim
from tunebook.launch.finding import usual_folder
from tunebook.launch.train import launch
from tunebook.runs import checkpoints
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.history import has_trained
from tunebook.runs.job import job_named
from tunebook.runs.paths import as_tuple, one_or_tuple
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.runs.remote import replica
from tunebook.runs.remote.pull import lead, pull
from tunebook.runs.remote.replica import Replica
from tunebook.training.config import revise


def resume_run(
    source: str | os.PathLike[str],
    changes: Mapping[str, Any],
    *,
    background: bool,
    accept_changed_data: bool = False,
    progress: bool = True,
) -> Path:
    """Trains on, and returns the run's folder."""
    if remote := replica.of(source := place(replica.local_path(source))):
        front, record, checkpoint = _remote_origin(remote, changes)
    else:
        replica.refuse_as_out(checkpoints.home(source) or source)
        front, record, checkpoint = find_origin(source, changes)
    job, config = choose_job(front, record)
    run = claim(job, config, Resume(), checkpoint, accept_changed_data=accept_changed_data)
    del checkpoint  # its weights should not stay in memory for the whole run
    if run:
        run.inputs = None  # training needs none
        launch(job, run, background=background, progress=progress)
    return config.out


def _remote_origin(
    remote: Replica, changes: Mapping[str, Any]
) -> tuple[Config, Record, Checkpoint | None]:
    """Does as `find_origin`. A mirror goes on being one, and `claim` fills the folder from it."""
    out = Path(urls.out_folder(changes.get("out") or usual_folder(remote.folder)))
    record = records.parse(records.read_bytes(remote.folder), out, remote.folder / records.NAME)
    is_a_mirror = remote.source.head is not None
    config = _changed_config(
        record, ({"mirror": remote.url} if is_a_mirror else {}) | dict(changes)
    )
    if config.mirror == remote.url:
        return config, record, None
    if (now := RunReader(remote.folder).status).alive:
        raise TunebookError(f"{remote.url}: is still being trained on {now.host}; stop it first")
    if not has_trained(out) or lead(remote, out, "Choose another `out`") > 0:
        pull(remote, out)
    return find_origin(out, changes)


def place(source: str | os.PathLike[str]) -> Path:
    """Returns the absolute path. A file is not resolved, since a link among a run's checkpoints
    belongs to that run."""
    path = Path(os.path.expanduser(source))
    return path.resolve() if path.is_dir() else path.parent.resolve() / path.name


def find_origin(
    source: Path, changes: Mapping[str, Any]
) -> tuple[Config, Record, Checkpoint | None]:
    """Returns the config to go on with, the run's record, and the checkpoint to go on from. None
    means the run's newest."""
    if not source.exists():
        raise TunebookError(f"{source}: no such run folder or checkpoint")
    checkpoint = None if source.is_dir() else checkpoints.read(source)
    folder = source if checkpoint is None else checkpoints.home(source)
    if folder is None:
        assert checkpoint is not None
        lone = {"out": source.with_name(f"{source.stem}_run")}
        return (
            _changed_config(checkpoint.record, lone | dict(changes)),
            checkpoint.record,
            checkpoint,
        )

    try:
        record = records.read(folder)
    except DamagedError:
        spare = checkpoint or checkpoints.newest(folder)
        if spare is None:
            raise
        record = spare.record
    config = _changed_config(record, changes)
    if checkpoint is None and config.out != folder:
        checkpoint = checkpoints.newest(folder)
    reached = max(checkpoints.listing(folder), default=0)
    if checkpoint is None and "steps" in changes and (config.steps or reached) < reached:
        raise TunebookError(
            f"{folder}: is already at step {reached}; `steps` is the new total, so it cannot be "
            f"{config.steps}"
        )
    return config, record, checkpoint


def _changed_config(record: Record, changes: Mapping[str, Any]) -> Config:
    """Returns a run's config with these changes. Folders that lay inside the data go with it."""
    if not isinstance(record, FolderRecord):
        wording = job_named(record.job).wording
        raise TunebookError(
            f"{record.user_config.out}: is a {wording.title}; {wording.how_to_resume}"
        )
    old = as_config(relocate(record))
    length = {"steps": None, "epochs": None} if changes.keys() & {"steps", "epochs"} else {}
    new = revise(old, length | dict(changes))

    def followed(path: Path) -> Path:
        moved = new.data / path.relative_to(old.data) if path.is_relative_to(old.data) else path
        return moved if moved.is_dir() else path

    folders = {
        key: [followed(path) for path in as_tuple(getattr(old, key))]
        for key in ("held_out", "class_data", *PARTNERS)
        if key not in changes
    }
    return revise(new, {key: one_or_tuple(paths) for key, paths in folders.items() if paths})
