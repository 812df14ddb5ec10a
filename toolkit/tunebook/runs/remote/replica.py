"""A folder in the cache that follows a remote run, so that everything which reads a run reads it.

It has the record, the log and the status. Every other file is empty until someone opens it.
"""

import fcntl
import os
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from tunebook import text, urls
from tunebook.errors import TunebookError, addresses
from tunebook.runs import atomic, cache, lock, metrics, status
from tunebook.runs import record as records
from tunebook.runs.remote import mirror
from tunebook.runs.remote.mirror import Files
from tunebook.runs.remote.sources import NoRunError, Snapshot, Source
from tunebook.runs.remote.store import AbsentError, Store, UnreachableError, Version, in_parallel
from tunebook.runs.remote.upload import local_files
from tunebook.values import MOST_RUNS

_POLL_SECONDS, _IDLE_SECONDS = 1, 10
_PATIENCE_SECONDS = 30  # for an update, before an answer comes from what was fetched earlier
_FOLDER = re.compile(r"(?!.*\.(?:json|log)$)[^./#?][^/#?]*")  # beside a sweep's own files
_opened: dict[Path, "Replica"] = {}


def address(source: str | os.PathLike[str]) -> str | None:
    """Returns the address of what may be a remote run, or None for any other path."""
    source = os.fspath(source)
    if not (urls.is_url(source) or mirror.is_mirror(os.path.expanduser(source))):
        return None
    try:
        return urls.normalise(source)
    except ValueError as error:
        raise TunebookError(f"this address {error}") from None


def at(url: str) -> "Replica":
    """Returns the replica of an address, of which a process has one."""
    folder = cache.path("remote", url, suffix="").resolve() / os.path.basename(url)
    return _opened.get(folder) or _opened.setdefault(folder, Replica(url, folder))


def refuse_as_out(folder: Path) -> None:
    if folder.is_relative_to(cache.folder().resolve() / "remote"):
        raise TunebookError(
            f"{folder}: is only a view of a remote run, and cannot be trained in; fetch the run "
            "with run.pull(folder), or `tunebook pull`"
        )


def of(folder: Path) -> "Replica | None":
    return _opened.get(folder)


def local_path(source: str | os.PathLike[str]) -> Path:
    """Returns the path to read for a path or an address. A remote run is looked at now."""
    url = address(source)
    if url is None or not (urls.is_url(url) or mirror.is_mirror(url)):
        return Path(url or os.path.expanduser(source))
    (replica := at(url)).update()
    return replica.folder


def runs_at(url: str) -> list[Path]:
    """Returns the replica of the run at an address, or those of the runs in the folder there."""
    with suppress(NoRunError):
        return [local_path(url)]

    def opened(name: str) -> Path | None:
        replica = at(f"{url}/{name}")
        with suppress(NoRunError):
            if not replica.snapshot:
                replica.update()
            return replica.folder
        return None

    names = at(url).source.store.listing()
    folders = [name for name in sorted(names) if _FOLDER.fullmatch(name)][:MOST_RUNS]
    return list(filter(None, in_parallel(opened, folders))) or [local_path(url)]  # which raises


def is_training(folder: Path) -> bool:
    """Returns whether a run is being trained, here or elsewhere. It never waits for a network."""
    if lock.is_held(folder):
        return True
    is_elsewhere = status.is_alive_elsewhere(folder)
    if replica := of(folder):
        replica.catch_up(wait=False, is_idle=not is_elsewhere)
    return is_elsewhere


class Replica:
    """Threads and processes may share one folder."""

    def __init__(self, url: str, folder: Path) -> None:
        self.url, self.folder, self.source = url, folder, Source(Store(url))
        self.snapshot: Snapshot | None = None
        self.trouble = ""  # why the last update failed
        self._tried = 0.0
        self._thread: threading.Thread | None = None
        self._starting, self._updating = threading.Lock(), threading.Lock()
        text.downloaders[folder] = self._download
        addresses[str(folder)] = url

    def catch_up(self, wait: bool = True, is_idle: bool = False) -> None:
        """Updates the folder in another thread, unless that has just been done."""
        with self._starting:
            is_due = time.monotonic() - self._tried > (_IDLE_SECONDS if is_idle else _POLL_SECONDS)
            if not is_due and (self.trouble or self.folder.exists()):  # the cache may be cleared
                return
            if is_new := not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._try, name="tunebook-remote")
                self._thread.daemon = True
                self._thread.start()
        if wait and self._thread and (is_new or not self.trouble):
            self._thread.join(_POLL_SECONDS if self.trouble else _PATIENCE_SECONDS)
            if self._thread.is_alive():
                self.trouble = self.trouble or f"{self.url}: is slow to answer"

    def _try(self) -> None:
        with suppress(TunebookError):
            self.update()

    def update(self, verifies: bool = False) -> None:
        with self._updating:
            try:
                with atomic.writing(self.folder):
                    self._update(verifies)
                self.trouble = ""
            except TunebookError as error:
                self.trouble = str(error)
                raise
            finally:
                self._tried = time.monotonic()

    def _update(self, verifies: bool) -> None:
        folder, store = self.folder, self.source.store
        # The trainer takes a request away only once its status shows it.
        is_answered = (folder / status.STOP).exists() and store.find(status.STOP, 1) is None
        snapshot = self.source.look(verifies)
        known = self.snapshot if records.is_run(folder) else None  # the cache may have been cleared
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        with open(os.open(folder / metrics.NAME, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as log:
            fcntl.flock(log, fcntl.LOCK_EX)
            try:
                if snapshot != known:
                    mirror.follow(log, self.source.read_log, snapshot.log_bytes)
                    log.flush()
                    self._place_files(snapshot.files, known.files if known else None)
                    for name, content in snapshot.news.items():
                        _set(folder / name, content)
            finally:
                fcntl.flock(log, fcntl.LOCK_UN)  # a process that was forked meanwhile has it too
        self.snapshot = snapshot
        if is_answered:
            (folder / status.STOP).unlink(missing_ok=True)

    def _place_files(self, files: Files, known: Files | None) -> None:
        """A file has its original's time, by which any process knows that it is up to date."""
        for name in (local_files(self.folder) if known is None else known).keys() - files.keys():
            (self.folder / name).unlink(missing_ok=True)
        # Backwards, since the file that says that a step has samples sorts before its others.
        for name in sorted(files, reverse=True) if files is not known else ():
            path, version = self.folder / name, files[name]
            if known and known.get(name) == version:
                continue
            _, modified, size = atomic.stamp(path)
            if modified == version.modified and size in (version.size, 0):  # fetched, or not yet
                continue
            if name == records.NAME:
                self.fetch(name, version, path)
            else:
                path.parent.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)
                path.touch()
                os.utime(path, ns=(version.modified, version.modified))

    def fetch(self, name: str, version: Version, target: Path) -> None:
        """Downloads a file. One of another size than was listed will be downloaded again."""
        self.source.store.download(name, target)
        if target.stat().st_size == version.size:
            os.utime(target, ns=(time.time_ns(), version.modified))

    def _download(self, path: Path) -> None:
        name = str(path.relative_to(self.folder))
        version = self.snapshot.files.get(name) if self.snapshot else None
        if not version or not version.size:
            return
        try:
            if self.trouble:  # each picture of a page would wait for it in turn
                raise UnreachableError(self.url, self.trouble.removeprefix(f"{self.url}: "))
            self.fetch(name, version, path)
        except AbsentError:
            path.unlink(missing_ok=True)  # it has been pruned
        except UnreachableError:
            os.utime(path)  # so that no view remembers it as missing
            raise

    def stop(self) -> None:
        self.source.store.write(status.STOP, b"stop\n")
        with self._updating:
            atomic.write(self.folder / status.STOP, b"", sync=False)


def _set(path: Path, content: bytes | None) -> None:
    """Leaves a file alone if it has this content, since its time says when that arrived."""
    if content is None:
        path.unlink(missing_ok=True)
    elif not path.exists() or path.read_bytes() != content:
        atomic.write(path, content, sync=False)
