"""Finding the runs in a folder, and summarising each."""

import os
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from tunebook import urls
from tunebook.errors import TunebookError
from tunebook.runs import cache, checkpoints, record
from tunebook.runs.reader import RunReader
from tunebook.runs.remote import replica

MAX_DEPTH = 4  # folders down: a sweep's runs in `runs` are three


def list_runs(source: str | os.PathLike[str]) -> list[dict[str, Any]]:
    """Returns a summary of each run in or below a folder, as JSON values, the latest first."""
    url = replica.address(source)
    if url and urls.is_url(url):
        summaries = map(_summary, replica.runs_at(url))
    elif (folder := Path(url or os.path.expanduser(source))).is_dir():
        summaries = map(_summary, _run_folders(folder))
    else:
        raise TunebookError(f"{folder}: no such folder")
    return sorted(summaries, key=lambda summary: summary["changed"], reverse=True)


def _run_folders(folder: Path) -> Iterator[Path]:
    for parent, subfolders, _ in os.walk(folder, followlinks=True):
        here = Path(parent)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if record.is_run(here) or (here / checkpoints.FOLDER).is_dir():
            yield here
            subfolders[:] = (name for name in subfolders if record.is_run(here / name))
        elif len(here.relative_to(folder).parts) == MAX_DEPTH:
            subfolders.clear()


def _summary(folder: Path) -> dict[str, Any]:
    changed = datetime.fromtimestamp(folder.stat().st_mtime).isoformat(" ", "seconds")
    on_disk = {"folder": str(folder), "changed": changed, "bytes": cache.measure(folder).size}
    if (remote := replica.of(folder)) and remote.snapshot:
        versions = remote.snapshot.files.values()
        latest = datetime.fromtimestamp(max(each.modified for each in versions) / 1e9)
        size = remote.snapshot.log_bytes + sum(each.size for each in versions)
        on_disk = {"folder": remote.url, "changed": latest.isoformat(" ", "seconds"), "bytes": size}
    try:
        run = RunReader(folder)
        status = run.status
    except TunebookError as error:
        return on_disk | {"state": "unreadable", "message": str(error)}
    losses = list((run.held_out_loss() or run.fixed_loss()).values())
    return on_disk | {
        "state": status.state,
        "step": status.step,
        "steps": status.steps,
        "model": run.config.model,
        "loss": losses[-1] if losses else None,
        "message": status.message,
    }
