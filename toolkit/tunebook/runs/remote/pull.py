"""Copying a remote run into a folder, unless that would lose what the folder has."""

import shutil
from collections.abc import Callable
from pathlib import Path

from tunebook.errors import TunebookError, amount, counted, listed, warn
from tunebook.runs import atomic, checkpoints, lock, metrics
from tunebook.runs import record as records
from tunebook.runs.history import has_trained
from tunebook.runs.identity import DEFINING, Part, differences, texts
from tunebook.runs.metrics import Log
from tunebook.runs.remote import mirror, replica
from tunebook.runs.remote.mirror import Files
from tunebook.runs.remote.replica import Replica
from tunebook.runs.remote.sources import Snapshot
from tunebook.runs.remote.store import AbsentError, UnreachableError, in_parallel
from tunebook.runs.remote.upload import local_files
from tunebook.training.task import Track, untracked

_ATTEMPTS = 3  # at a file, and at a live run, which prunes meanwhile


def pull(remote: Replica, folder: Path, track: Track = untracked) -> None:
    """Copies a remote run into a new folder, or brings an earlier copy of it up to date."""
    remote.update(verifies=True)
    replica.refuse_as_out(folder)
    is_usable = records.is_run(folder) or not (folder.is_file() or any(folder.glob("[!.]*")))
    if not is_usable or mirror.is_mirror(folder):
        raise TunebookError(f"{folder}: holds something else; choose a new or empty folder")
    with lock.acquire(folder):
        atomic.sweep(folder)
        if has_trained(folder) and lead(remote, folder, "Choose another folder") < 0:
            raise TunebookError(f"{folder}: is further on than {remote.url}; choose another folder")
        copy(remote, folder, track)


def lead(remote: Replica, folder: Path, advice: str) -> int:
    """Returns the number of steps by which a remote run's newest checkpoint is ahead of a folder's.
    Raises unless one of them has gone on from the other. Both must have trained."""
    here, there = (max(checkpoints.listing(at), default=0) for at in (folder, remote.folder))
    # A line holds its time, so two runs have the same one only if they were one run until then.
    lines = [Log(at).line(min(here, there)) for at in (folder, remote.folder)]
    parts = DEFINING if lines[0] else (*DEFINING, Part.DATA, Part.CODE, Part.SOURCE)
    if changes := texts(differences(records.read(remote.folder), records.read(folder)), *parts):
        heading = f"{remote.url}: holds a different run than {folder}"
        raise TunebookError(f"{listed(heading, changes)}\n{advice}")
    if all(lines) and lines[0] != lines[1]:
        raise TunebookError(
            f"{remote.url}: was trained to step {there:,} apart from {folder}, which is at step "
            f"{here:,}, so neither may replace the other. {advice}"
        )
    return there - here


def copy(
    remote: Replica,
    folder: Path,
    track: Track = untracked,
    is_wanted: Callable[[int], bool] = lambda step: True,
    advice: str = "Make room, or choose a folder on another disk",
) -> None:
    """Gives a locked folder what it lacks of a remote run, with the checkpoints that `is_wanted`.
    The newest comes last, so a copy that was killed is behind, and the next one completes it."""
    missing: list[str] = []
    for _ in range(_ATTEMPTS):
        snapshot = remote.snapshot
        assert snapshot
        small, large = _lacking(snapshot.files, folder, is_wanted)
        size = sum(snapshot.files[name].size for name in (*small, *large))
        if size > (free := shutil.disk_usage(folder).free):
            raise TunebookError(
                f"{folder}: needs {amount(size)} for the run in {remote.url}, and its disk has "
                f"{amount(free)} free. {advice}"
            )
        gone = _copy_once(remote, snapshot, folder, small, large, track)
        missing = [*snapshot.missing, *gone]
        if not gone:
            break
        remote.update(verifies=True)
    if missing:
        warn(listed(f"{remote.url}: lacks {counted(len(missing), 'file')} that it lists:", missing))


def _lacking(
    files: Files, folder: Path, is_wanted: Callable[[int], bool]
) -> tuple[list[str], list[str]]:
    """Returns the small files and the checkpoints to fetch. No whole checkpoint is replaced."""
    local, saved = local_files(folder), mirror.saved_steps(files)

    def is_here(step: int, name: str) -> bool:
        is_same = local.get(name) == files[name] and step != max(saved)
        return is_same or (name in local and checkpoints.is_whole(folder / name))

    others = sorted(files.keys() - saved.values())
    small = [name for name in others if local.get(name) != files[name]]
    return small, [k for step, k in saved.items() if is_wanted(step) and not is_here(step, k)]


def _copy_once(
    remote: Replica,
    snapshot: Snapshot,
    folder: Path,
    small: list[str],
    large: list[str],
    track: Track,
) -> list[str]:
    """Returns the names of the files that had gone."""

    def is_fetched(name: str, tries: int = _ATTEMPTS) -> bool:
        try:
            remote.fetch(name, snapshot.files[name], folder / name)
        except AbsentError:
            return False
        except UnreachableError:  # one dropped connection should not cost the whole call
            if tries == 1:
                raise
            return is_fetched(name, tries - 1)
        return True

    def fetch_all(names: list[str], label: str) -> list[str]:
        fetched = zip(track(names, label), in_parallel(is_fetched, names), strict=True)
        return [name for name, is_there in fetched if not is_there]

    if records.NAME in small and not is_fetched(records.NAME):
        raise TunebookError(f"{remote.url}: has lost its {records.NAME}")
    atomic.copy(remote.folder / metrics.NAME, folder / metrics.NAME)
    gone = fetch_all([name for name in small if name != records.NAME], "Fetching files")
    for name, content in snapshot.news.items():
        if content is not None:
            atomic.write(folder / name, content)
    gone += fetch_all(large[:-1], "Fetching checkpoints")
    return gone + fetch_all(large[-1:], "Fetching the newest checkpoint")
