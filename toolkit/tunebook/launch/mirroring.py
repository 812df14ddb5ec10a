"""What a mirror means to a call that is about to train: a run to go on with, one to leave alone, or
a place to fill."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tunebook.errors import TunebookError, amount, listed, tell, warn
from tunebook.launch.tending import tending
from tunebook.runs import checkpoints, heartbeat, lock, metrics, status, trial
from tunebook.runs import record as records
from tunebook.runs.history import has_trained
from tunebook.runs.identity import Part, differences, texts
from tunebook.runs.job import job_named
from tunebook.runs.remote import mirror, pull, replica
from tunebook.runs.remote.mirror import Head
from tunebook.runs.remote.replica import Replica
from tunebook.runs.remote.sources import NEWS, NoRunError
from tunebook.runs.remote.store import Store, UnreachableError
from tunebook.runs.remote.upload import Uploader, local_files
from tunebook.training.config import AnyConfig, TrainingConfig

_MISSED_BEATS = 6  # after which a trainer counts as gone
_MOUNTS = ("/content/drive", "/content/gdrive", "/mnt", "/media", "/run/media", "/Volumes")
_ANOTHER = "Choose another `mirror`, or go on with that run in a new `out`"


def for_sweep(config: AnyConfig) -> AnyConfig:
    """Returns the config with the mirror that a sweep has for this run, unless it has its own."""
    found = None if config.mirror else trial.of_run(config.out)
    return config.model_copy(update={"mirror": found.mirror}) if found else config


def check_for_sweep(url: str, folder: Path) -> None:
    """Raises now, and not in every trial, if a sweep's mirror is out of reach or is one run's."""
    refuse_unusable(url, folder)
    if mirror.read_head(Store(url)):
        raise TunebookError(f"{url}: is one run's mirror; give the sweep one of its own")


@dataclass
class Mirror:
    """A mirror that may become this folder's. `remote` is None if there is nothing to do with it
    before training: there is none, or it is out of reach."""

    folder: Path
    url: str | None
    remote: Replica | None = None
    is_restored: bool = False  # whether the folder has just been filled from it
    is_taken: bool = False

    def take(self, step: int) -> None:
        """Makes the folder, which the caller has locked, the mirror's writer from `step` on."""
        heartbeat.begin(self.folder)
        if self.remote or not self.url:
            (self.folder / status.UPLOAD).unlink(missing_ok=True)
        if not (remote := self.remote):
            return
        store, seen, began = remote.source.store, remote.source.head, time.monotonic()
        files = remote.snapshot.files if seen and remote.snapshot else {}
        if (later := max(mirror.saved_steps(files), default=0)) > step and not self.is_restored:
            raise TunebookError(
                f"{remote.url}: holds this run up to step {later:,}, and going on from step "
                f"{step:,} would replace that. {_ANOTHER}"
            )
        if (head := mirror.read_head(store)) != seen and head:
            raise _still_training(remote.url, head)
        uploader = Uploader(self.folder, store)
        uploader.take_over(head, step)
        # Of two machines that begin at once, the one that wrote last stays the writer.
        time.sleep(max(time.monotonic() - began, 0.2))
        head = mirror.read_head(store)
        if head and head.heartbeat.place != heartbeat.place(self.folder):
            raise _still_training(remote.url, head)
        self.is_taken = True
        uploader.tidy()

    def announce(self) -> None:
        announce(self.folder, self.url if self.is_taken else None)

    def complete(self) -> None:
        """Uploads what the mirror lacks of a locked run that has nothing to train."""
        if not (remote := self.remote):
            return
        head, snapshot = remote.source.head, remote.snapshot
        if head and snapshot and head.status.state == status.last_written(self.folder)["state"]:
            sizes = {name: version.size for name, version in snapshot.files.items()}
            local = local_files(self.folder).items()
            if all(sizes.get(name) == version.size for name, version in local):
                return
        self.take(max(checkpoints.listing(self.folder), default=0))
        with tending(self.folder, remote.url):
            pass


def announce(folder: Path, url: str | None) -> None:
    """Shows a claimed run in its mirror, so that it can be opened before its trainer has begun."""
    if url:
        with suppress(TunebookError):  # the trainer tries again, and says if it cannot
            uploader = Uploader(folder, replica.at(url).source.store)
            is_queued = status.last_written(folder)["message"] == status.QUEUED
            uploader.send_record()
            uploader.commit("stopped" if is_queued else None)  # it has no heartbeat while it waits


@contextmanager
def consulted(config: TrainingConfig, may_restore: bool = True) -> Iterator[Mirror]:
    """Yields the config's mirror, after filling the folder from it if it is ahead. Raises if
    another machine is training it, or it holds another run. If the call is then refused, a folder
    that had no run is left with none."""
    folder, url = config.out, config.mirror
    heartbeat.interval()
    if not url or lock.is_held(folder):
        yield Mirror(folder, url)
        return
    refuse_unusable(url, folder)
    lock.wait_for_uploader(folder)
    is_new = not has_trained(folder)
    try:
        remote, holds_a_run = _free_mirror(url, folder)
    except UnreachableError as error:
        upload = status.read_upload(folder)
        if is_new or not (may_restore and upload and upload.url == url):
            raise TunebookError(
                f"{error}. Training has not begun, since this mirror may hold a run to go on with"
            ) from None
        warn(f"{error}. The run goes on here, and the mirror catches up when it answers")
        remote, holds_a_run = None, False
    found, existed = Mirror(folder, url, remote), folder.exists()
    if remote and holds_a_run and (is_new or _is_ahead(remote, folder)) and may_restore:
        _refuse_other_settings(remote, config)
        with lock.acquire(folder):
            _restore(remote, folder)
        found.is_restored = True
    elif holds_a_run and is_new:
        raise TunebookError(f"{url}: holds a run already; choose another `mirror`")
    try:
        yield found
    except TunebookError as error:
        if not (found.is_restored and is_new) or found.is_taken or lock.is_held(folder):
            raise
        _empty(folder, existed)
        raise TunebookError(
            f"{str(error).replace(str(folder), url)}\nThat run came from the mirror, which is left "
            "as it is. A new run needs another `mirror`"
        ) from None


def refuse_unusable(url: str, folder: Path) -> None:
    if not Store(url).is_a_drive:
        return
    place = Path(url)
    if place.is_relative_to(folder) or folder.is_relative_to(place):
        raise TunebookError(f"{url}: a mirror cannot hold its run's folder, or lie within it")
    nearest = next(path for path in (place, *place.parents) if os.path.exists(path))
    is_bare = nearest != place and nearest.stat().st_dev == os.stat("/").st_dev
    if is_bare and any(map(place.is_relative_to, _MOUNTS)):
        raise TunebookError(
            f"{url}: no drive is mounted there, so the mirror would be lost with this machine. "
            "Mount it, or make that folder if this disk is meant"
        )


def _free_mirror(url: str, folder: Path) -> tuple[Replica, bool]:
    """Returns a mirror that nobody is writing, and whether a run has trained there."""
    remote = replica.at(url)
    store = remote.source.store
    if head := mirror.read_head(store):
        _wait_for_silence(store, head, folder)
    elif any(not name.startswith(".") for name in store.listing()):
        raise TunebookError(
            f"{url}: holds files that are not a run's mirror; choose a new or empty folder. In a "
            "sweep, give `mirror` to tb.sweep, which makes a folder there for each run"
        )
    try:
        remote.update()
    except NoRunError:
        remote.snapshot = None
        return remote, False
    return remote, has_trained(remote.folder)


def _wait_for_silence(store: Store, head: Head, folder: Path) -> None:
    """Raises if another trainer's heart beats. Clocks may disagree, so it is watched, not dated."""
    beat = head.heartbeat
    if head.status.state not in status.ALIVE or beat.place == heartbeat.place(folder):
        return
    seconds = _MISSED_BEATS * beat.every
    tell(f"{store.url}: was training on {beat.host}. Listening {seconds:g} s for its heartbeat.")
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        time.sleep(beat.every / 4)
        now = mirror.read_head(store)
        if not now or now.status.state not in status.ALIVE:
            return
        if now.heartbeat != beat:
            raise _still_training(store.url, now)


def _still_training(url: str, head: Head) -> TunebookError:
    return lock.BusyError(
        f"{url}: is still being trained on {head.heartbeat.host}. Watch it with tb.Run(mirror), "
        "or stop it with tb.Run(mirror).stop() and call this again"
    )


def _is_ahead(remote: Replica, folder: Path) -> bool:
    """It is also ahead if it has the whole of a newest checkpoint that is cut short here."""
    assert remote.snapshot
    if steps := pull.lead(remote, folder, _ANOTHER):
        return steps > 0
    files = remote.snapshot.files
    newest = list(mirror.saved_steps(files).values())[-1:]
    return any((folder / name).stat().st_size < files[name].size for name in newest)


def _refuse_other_settings(remote: Replica, config: TrainingConfig) -> None:
    """Raises for what shows without a checkpoint, before any is downloaded."""
    record = records.read(remote.folder)
    if type(config) is not type(record.user_config):
        title = job_named(record.job).wording.title
        raise TunebookError(f"{remote.url}: holds a {title}; choose another `mirror`")
    if lines := texts(differences(record, replace(record, user_config=config)), Part.SETTING):
        heading = f"{remote.url}: holds a different run"
        raise TunebookError(f"{listed(heading, lines)}\nPut these back, or choose another `mirror`")


def _restore(remote: Replica, folder: Path) -> None:
    assert remote.snapshot
    files = remote.snapshot.files
    size, newest = (
        sum(each.size for each in files.values()),
        max(mirror.saved_steps(files), default=0),
    )
    tell(f"{remote.url}: has a run at step {newest:,}. Copying it to {folder} ({amount(size)}).")
    pull.copy(remote, folder)
    step = max(checkpoints.listing(folder), default=0)
    # Later steps are taken again. One stays, or a run with no checkpoint would be anybody's.
    if status.last_written(folder)["state"] != "finished":
        metrics.truncate(folder, step + 1)


def _empty(folder: Path, existed: bool) -> None:
    """Takes back what `_restore` brought."""
    if not existed:
        shutil.rmtree(folder, ignore_errors=True)
        return
    for name in (*local_files(folder), metrics.NAME, *NEWS, records.NAME):
        (folder / name).unlink(missing_ok=True)
    for name in mirror.FOLDERS:
        with suppress(OSError):
            (folder / name).rmdir()
