"""Copying a remote run into a folder, unless that would lose what the folder has."""

from pathlib import Path

from tunebook.errors import TunebookError, counted, listed, warn
from tunebook.runs import atomic, checkpoints, lock, metrics
from tunebook.runs import record as records
from tunebook.runs.history import has_trained
from tunebook.runs.identity import DEFINING, Part, differences, texts
from tunebook.runs.metrics import Log
from tunebook.runs.remote import mirror, replica
from tunebook.runs.remote.replica import Replica
from tunebook.runs.remote.store import AbsentError, in_parallel
from tunebook.runs.remote.upload import local_files
from tunebook.training.task import Track, untracked

_ATTEMPTS = 3  # at a live run, which prunes meanwhile


def pull(remote: Replica, folder: Path, track: Track = untracked) -> None:
    """Copies a remote run into a new folder, or brings an earlier copy of it up to date."""
    remote.update()
    is_usable = records.is_run(folder) or not (folder.is_file() or any(folder.glob("[!.]*")))
    if not is_usable or mirror.is_mirror(folder) or replica.of(folder):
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


def copy(remote: Replica, folder: Path, track: Track = untracked) -> None:
    """Gives a locked folder all that it lacks of a remote run. The newest checkpoint comes last, so
    a copy that was killed is behind, and the next one completes it."""
    for _ in range(_ATTEMPTS):
        before = remote.snapshot
        if not (missing := _copy_once(remote, folder, track)):
            return
        remote.update()
        if remote.snapshot and before and remote.snapshot.files == before.files:
            break
    warn(listed(f"{remote.url}: lacks {counted(len(missing), 'file')} that it lists", missing))


def _copy_once(remote: Replica, folder: Path, track: Track) -> list[str]:
    """Returns the names of the files that were not there."""
    assert remote.snapshot
    files, local = remote.snapshot.files, local_files(folder)
    saved = list(mirror.saved_steps(files).values())
    absent = {name for name, version in files.items() if local.get(name) != version}

    def is_fetched(name: str) -> bool:
        try:
            remote.fetch(name, files[name], folder / name)
        except AbsentError:
            return False
        return True

    if records.NAME in absent and not is_fetched(records.NAME):
        raise TunebookError(f"{remote.url}: has lost its {records.NAME}")
    atomic.copy(remote.folder / metrics.NAME, folder / metrics.NAME)
    small = sorted(absent - {records.NAME, *saved})
    fetched = zip(track(small, "Fetching files"), in_parallel(is_fetched, small), strict=True)
    missing = [name for name, is_there in fetched if not is_there]
    for name, content in remote.snapshot.news.items():
        if content is not None:
            atomic.write(folder / name, content)
    large = track([name for name in saved if name in absent], "Fetching checkpoints")
    return missing + [name for name in large if not is_fetched(name)]
