"""What a mirror means to a call that is about to train: a run to go on with, one to leave alone, or
a place to fill."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tunebook.errors import TunebookError, listed, tell, warn
from tunebook.launch.tending import tending
from tunebook.runs import atomic, checkpoints, heartbeat, lock, metrics, status, trial
from tunebook.runs import record as records
from tunebook.runs.history import has_trained
from tunebook.runs.identity import Part, differences, texts
from tunebook.runs.job import job_named
from tunebook.runs.reader import RunReader
from tunebook.runs.remote import mirror, pull, replica
from tunebook.runs.remote.mirror import Head
from tunebook.runs.remote.replica import Replica
from tunebook.runs.remote.sources import NEWS, NoRunError, Snapshot
from tunebook.runs.remote.store import Store, UnreachableError
from tunebook.runs.remote.upload import Uploader, local_files
from tunebook.runs.status import Upload
from tunebook.training.config import AnyConfig, TrainingConfig

_MOUNTS = ("/content/drive", "/content/gdrive", "/mnt", "/media", "/run/media", "/Volumes")
_GOES_ON = "The run goes on here, and the mirror catches up when it can"
_ANOTHER = "Choose another `mirror`, or go on with that run in a new `out`"


def for_sweep(config: AnyConfig) -> AnyConfig:
    """Returns the config with the mirror that a sweep has for this run, unless it has its own."""
    found = None if config.mirror else trial.of_run(config.out)
    return config.model_copy(update={"mirror": found.mirror}) if found else config


def check_for_sweep(url: str, folder: Path) -> None:
    """Raises now, and not in every trial, if a sweep's mirror is out of reach or is one run's."""
    refuse_unusable(url, folder)
    if is_in_use(url):
        raise TunebookError(f"{url}: is one run's mirror; give the sweep one of its own")


def is_in_use(url: str) -> bool:
    return mirror.read_head(Store(url)) is not None


@dataclass
class Mirror:
    """A mirror that may become this folder's. `store` is None if there is nothing to do with it
    before training: there is none, or it is out of reach."""

    folder: Path
    url: str | None
    store: Store | None = None
    head: Head | None = None  # as it was found
    snapshot: Snapshot | None = None
    is_restored: bool = False  # whether the folder has just been filled from it
    is_taken: bool = False

    def take(self, step: int) -> None:
        """Makes the folder, which the caller has locked, the mirror's writer from `step` on."""
        place = heartbeat.mark(self.folder)
        if self.store:
            files = self.snapshot.files if self.snapshot else {}
            later = max(mirror.saved_steps(files), default=0)
            if later > step and not self.is_restored:
                raise TunebookError(
                    f"{self.url}: holds this run up to step {later:,}, and going on from step "
                    f"{step:,} would replace that. {_ANOTHER}"
                )
            try:
                self._take(self.store, place, step)
            except UnreachableError as error:  # it may be full
                if not (self.head and self.head.heartbeat.place == place):
                    raise
                warn(f"{error}. {_GOES_ON}")
        if self.is_taken or not self.url:
            (self.folder / status.UPLOAD).unlink(missing_ok=True)

    def _take(self, store: Store, place: str, step: int) -> None:
        began, uploader = time.monotonic(), Uploader(self.folder, store, place)
        if (head := mirror.read_head(store)) != self.head and head:
            raise _still_training(store.url, head)
        uploader.take_over(head, self.snapshot, step)
        # Of two machines that begin at once, the one that wrote last stays the writer.
        time.sleep(max(time.monotonic() - began, 0.2))
        if (head := mirror.read_head(store)) and head.heartbeat.place != place:
            raise _still_training(store.url, head)
        self.is_taken = True
        uploader.tidy(self.snapshot.strays if self.snapshot else ())

    def announce(self) -> None:
        announce(self.folder, self.url if self.is_taken else None)

    def complete(self) -> None:
        """Uploads what the mirror lacks of a locked run that has nothing to train."""
        if not (self.store and self.url):
            return
        step = max(checkpoints.listing(self.folder), default=0)
        if self._has_everything():
            status.write_upload(self.folder, Upload(url=self.url, step=step, checkpoint=step))
            return
        self.take(step)
        with tending(self.folder, self.url):
            pass

    def _has_everything(self) -> bool:
        if not (self.head and self.snapshot) or self.snapshot.missing:
            return False
        return (
            self.head.status.state == status.last_written(self.folder)["state"]
            and self.snapshot.log_bytes == atomic.stamp(self.folder / metrics.NAME)[2]
            and local_files(self.folder).items() <= self.snapshot.files.items()
        )


def announce(folder: Path, url: str | None) -> None:
    """Gives a claimed run its first heartbeat, and shows it in its mirror, so that it can be opened
    before its trainer has begun."""
    heartbeat.write(folder, place := heartbeat.place(folder))
    if url:
        with suppress(TunebookError):  # the trainer tries again, and says if it cannot
            uploader = Uploader(folder, replica.at(url).source.store, place)
            is_queued = status.last_written(folder)["message"] == status.QUEUED
            uploader.send_record()
            uploader.commit("stopped" if is_queued else None)  # it has no heartbeat while it waits


@contextmanager
def consulted(config: TrainingConfig, may_restore: bool = True) -> Iterator[Mirror]:
    """Yields the config's mirror, after filling the folder from it if it is ahead. Raises if
    another machine is training it, or it holds another run. If the call is then refused, a folder
    that had no run is left with none."""
    folder, url = config.out, config.mirror
    heartbeat.interval()  # which raises for a bad setting
    found = Mirror(folder, url)
    if not url or lock.is_held(folder):
        yield found
        return
    refuse_unusable(url, folder)
    lock.wait_for_uploader(folder)
    remote, is_new, existed = replica.at(url), not has_trained(folder), folder.exists()
    try:
        found.head, found.snapshot = _look_when_free(remote, folder)
        found.store = remote.source.store
    except UnreachableError as error:
        upload = status.read_upload(folder)
        if is_new or not (may_restore and upload and upload.url == url):
            raise TunebookError(
                f"{error}. Training has not begun, since this mirror may hold a run to go on with"
            ) from None
        warn(f"{error}. {_GOES_ON}")
    if found.snapshot and has_trained(remote.folder) and (is_new or _is_ahead(remote, folder)):
        if may_restore:
            _refuse_other_settings(remote, config)
            with lock.acquire(folder):
                _restore(remote, config)
            found.is_restored, found.snapshot = True, remote.snapshot
        elif is_new:
            raise TunebookError(f"{url}: holds a run already; choose another `mirror`")
    try:
        yield found
    except TunebookError as error:
        if found.is_restored and is_new and not found.is_taken and not lock.is_held(folder):
            _empty(folder, existed)
            cause = str(error).replace(str(folder), url)
            error.args = (f"{cause}\nThat run is the mirror's, so a new one needs a new `mirror`",)
        raise


def refuse_unusable(url: str, folder: Path) -> None:
    (store := Store(url)).refuse_unsendable_options()
    if not store.is_a_drive:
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


def _look_when_free(remote: Replica, folder: Path) -> tuple[Head | None, Snapshot | None]:
    """Returns what a mirror holds. Raises unless it is empty, or nobody is writing it."""
    url, store = remote.url, remote.source.store
    if head := mirror.read_head(store):
        _wait_for_silence(store, head, folder)
    elif any(not name.startswith(".") for name in store.listing()):
        raise TunebookError(
            f"{url}: holds files that are not a run's mirror; choose a new or empty folder. In a "
            "sweep, give `mirror` to tb.sweep, which makes a folder there for each run"
        )
    snapshot = None
    with suppress(NoRunError):
        remote.update(verifies=True)
        snapshot = remote.snapshot
    latest = remote.source.head
    if latest and latest.heartbeat.place != (head and head.heartbeat.place):  # it has just begun
        raise _still_training(url, latest)
    return latest, snapshot


def _wait_for_silence(store: Store, head: Head, folder: Path) -> None:
    """Raises if another trainer's heart beats. Clocks may disagree, so it is watched, not dated."""
    beat = head.heartbeat
    if head.status.state not in status.ALIVE or beat.place == heartbeat.place(folder):
        return
    seconds = heartbeat.MISSED_BEATS * beat.every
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
    """It is also ahead if it has the newest checkpoint, and that is damaged here."""
    if steps := pull.lead(remote, folder, _ANOTHER):
        return steps > 0
    return not all(map(checkpoints.is_whole, list(checkpoints.listing(folder).values())[-1:]))


def _refuse_other_settings(remote: Replica, config: TrainingConfig) -> None:
    """Raises for what shows without a checkpoint, before any is downloaded."""
    record = records.read(remote.folder)
    if type(config) is not type(record.user_config):
        title = job_named(record.job).wording.title
        raise TunebookError(f"{remote.url}: holds a {title}; choose another `mirror`")
    if lines := texts(differences(record, replace(record, user_config=config)), Part.SETTING):
        heading = f"{remote.url}: holds a different run"
        raise TunebookError(f"{listed(heading, lines)}\nPut these back, or choose another `mirror`")


def _restore(remote: Replica, config: TrainingConfig) -> None:
    """Copies the run, without the checkpoints that the folder has gone past or would prune."""
    folder, saved = config.out, list(checkpoints.listing(remote.folder))
    first, best = max(checkpoints.listing(folder), default=0), RunReader(remote.folder).best_step()
    if (keep := config.keep_checkpoints) and saved:
        first = max(first, saved[-keep - 1 :][0])  # one more, in case the newest is damaged
    tell(f"{remote.url}: has a run at step {max(saved, default=0):,}. Copying it to {folder}.")
    advice = "Set keep_checkpoints, make room, or choose an `out` on another disk"
    pull.copy(remote, folder, is_wanted=lambda step: step >= first or step == best, advice=advice)
    step, logged = max(checkpoints.listing(folder), default=0), metrics.Log(folder).last_step()
    if logged < step:
        warn(f"{remote.url}: has lost the curve from step {logged:,} to its checkpoint at {step:,}")
        status.write(folder, "stopped", first_step=step)  # or the run would go back to that curve
    elif status.last_written(folder)["state"] != "finished":
        # Later steps are taken again. One stays, or a run with no checkpoint would be anybody's.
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
