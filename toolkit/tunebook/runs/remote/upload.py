"""Bringing a mirror up to date, in an order that leaves it a whole run at every moment."""

import io
import json
import os
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

from tunebook.errors import TunebookError
from tunebook.redaction import redact
from tunebook.runs import checkpoints, heartbeat, metrics, status
from tunebook.runs import record as records
from tunebook.runs.remote import mirror
from tunebook.runs.remote.mirror import Files, Head, Index, Written
from tunebook.runs.remote.sources import Snapshot
from tunebook.runs.remote.store import Store, UnreachableError, Version, in_parallel
from tunebook.text import read_file

_MOST_MESSAGE = 20_000  # characters


class NotOursError(TunebookError):
    """A mirror is no longer this folder's to write."""


def local_files(folder: Path) -> Files:
    """Returns the files of a run that a mirror gets, besides its log."""
    found = {}
    for within in (*mirror.FOLDERS, ""):
        with suppress(FileNotFoundError), os.scandir(folder / within) as entries:
            for entry in entries:
                name = os.path.join(within, entry.name)
                with suppress(FileNotFoundError):
                    if mirror.is_ours(name) and entry.is_file():
                        found[name] = Version.of(entry.stat())
    return found


class Uploader:
    """`send_files` copies files, which count for nothing until `commit` lists them, with the log
    and the status. Each has a thread, so that a long upload does not stop the heartbeat."""

    def __init__(self, folder: Path, store: Store, place: str) -> None:
        self._folder, self._store, self._place = folder, store, place
        self._file_store = Store(store.url)  # on one connection, a beat would queue behind a file
        self._head: Head | None = None  # as the mirror has it
        self._index = Index(store)
        self._last_line = b""  # of the mirror's log, if it is known
        self._changes: dict[str, Version | None] = {}  # that are sent and not yet listed
        self._damaged = Files()  # checkpoints here, which must not replace whole ones
        self._sent = Files()  # of a batch that is not complete
        self._guard = threading.Lock()

    @property
    def step(self) -> int:
        """The last step of the mirror's curve."""
        return max(_logged_step(self._last_line), self.checkpoint)

    @property
    def checkpoint(self) -> int:
        """The step from which another machine would go on."""
        return max(mirror.saved_steps(self._index.files), default=0)

    def take_over(self, head: Head | None, found: Snapshot | None, step: int) -> None:
        """Makes this folder the mirror's writer. It lists what was `found` there, except for the
        steps after `step`, which are about to be taken again."""
        self._store.create()
        self._load(head and head.model_copy(update={"log_bytes": found.log_bytes if found else 0}))
        files = {k: v for k, v in (found.files if found else {}).items() if _step_of(k) <= step}
        names = files.keys() | self._index.files.keys()
        self._changes = {k: files.get(k) for k in names if files.get(k) != self._index.files.get(k)}
        self._publish(Written(state="starting", message="", first_step=step), None)

    def tidy(self, strays: Iterable[str]) -> None:
        """Removes an old request to stop, and what an earlier writer left half sent or unlisted."""
        stop = [] if self._store.find(status.STOP, 1) is None else [status.STOP]
        for name in (*stop, *strays):
            self._store.remove(name)

    def commit(self, state: status.RunState | None = None, message: str | None = None) -> None:
        """Sends the log and a heartbeat, and lists the files that have been sent. The status is
        the folder's, unless one is given."""
        written = status.last_written(self._folder)
        told = redact(str(written["message"] if message is None else message))
        written |= {"state": state or written["state"], "message": told[-_MOST_MESSAGE:]}
        with self._guard:
            if (head := self._own_head()) != self._head:
                self._load(head)
            try:
                log: BinaryIO = (self._folder / metrics.NAME).open("rb")
            except FileNotFoundError:
                log = io.BytesIO()
            with log:
                self._publish(Written.model_validate(written), log)

    def send_record(self) -> None:
        """Sends run.json, without which nobody can open the run."""
        version = Version.of((self._folder / records.NAME).stat())
        self._store.write(records.NAME, self._folder / records.NAME, self._own_head)
        with self._guard:
            self._changes[records.NAME] = version

    def send_files(self, is_last: bool = False) -> bool:
        """Sends the newest checkpoint that the mirror lacks, with all that came before it. Returns
        whether the mirror lacked nothing. Older ones wait for a call that finds no newer."""
        local = local_files(self._folder)
        with self._guard:
            listed = self._index.files | self._changes
        held = {name: version for name, version in listed.items() if version}
        absent = [name for name, version in local.items() if held.get(name) != version]
        saved, keep = list(mirror.saved_steps(local).values()), _keep_checkpoints(self._folder)
        absent = [k for k in absent if k not in held or self._may_replace(k, local[k], k in saved)]
        unsent = [name for name in saved if name in absent]
        best = saved[:-keep] if keep else []  # which has outlived the others of its age
        large = [name for name in unsent if name in best or name == unsent[-1]]
        others = sorted(set(absent) - set(saved))

        if absent:
            self._own_head()
        for _ in in_parallel(lambda name: self._send(name, local[name]), others):
            pass
        for name in large:
            self._send(name, local[name], self._own_head)
        changes: dict[str, Version | None] = {**self._sent}
        self._sent = {}
        if keep and saved and all(changes.get(name) == local[name] for name in large):
            old = [name for name in mirror.saved_steps(held).values() if name < saved[-1]]
            # A drive may sync a deletion before an upload, so the one before the newest stays.
            spared = [] if is_last else old[-1:]
            changes |= {name: None for name in old if name not in (*local, *spared)}
        with self._guard:
            self._changes |= changes
        return not absent

    def relay_stop(self, is_training: bool) -> bool:
        """Passes on a request to stop, and returns whether there was one."""
        if self._store.find(status.STOP, 1) is None:
            return False
        self._own_head()
        if is_training:
            (self._folder / status.STOP).touch()
        return True

    def _may_replace(self, name: str, version: Version, is_a_checkpoint: bool) -> bool:
        is_checked = version in (self._damaged.get(name), self._sent.get(name))
        if is_a_checkpoint and not is_checked and not checkpoints.is_whole(self._folder / name):
            self._damaged[name] = version
        return version.size > 0 and self._damaged.get(name) != version

    def _send(
        self, name: str, version: Version, confirm: Callable[[], object] = lambda: None
    ) -> None:
        if self._sent.get(name) == version:
            return
        try:
            self._file_store.write(name, self._folder / name, confirm)
        except UnreachableError:
            if (self._folder / name).exists():  # or else it has been pruned meanwhile
                raise
        else:
            self._sent[name] = version

    def _own_head(self) -> Head | None:
        if not heartbeat.is_still(self._folder, self._place):
            raise NotOursError("the run's folder has been deleted or replaced")
        head = mirror.read_head(self._store)
        if head and head.heartbeat.place != self._place:
            raise NotOursError(f"a process on {head.heartbeat.host} has taken it over")
        return head

    def _load(self, head: Head | None) -> None:
        """Begins from what the mirror has, which may be nothing if someone has emptied it."""
        index = Index(self._store)
        index.follow(head.index_bytes if head else 0)
        self._index, self._head, self._last_line = index, head, b""
        if not head:
            self._changes, self._sent = {}, {}

    def _publish(self, written: Written, log: BinaryIO | None) -> None:
        head, changes = self._head, self._changes
        end, line = head.log_bytes if head else 0, self._last_line
        # A run that has had to go back leaves the mirror's log alone until it has caught up.
        newest = mirror.last_line(log, log.seek(0, os.SEEK_END)) if log else (b"", 0)
        if log and _logged_step(newest[0]) >= self.checkpoint:
            start = end
            if not line or mirror.last_line(log, end) != (line, end):  # a resume has cut the log
                read = partial(mirror.read_block, self._store, mirror.LOG)
                start = mirror.shared_length(log, read, end)
            line, end = newest
            mirror.write_blocks(self._store, mirror.LOG, log, start, end)
        index = self._index.with_changes(changes)
        mirror.write_blocks(self._store, mirror.INDEX, index.content, self._index.size, index.size)
        beat = heartbeat.now(self._place)
        head = Head(heartbeat=beat, status=written, log_bytes=end, index_bytes=index.size)
        confirm = self._own_head if log else lambda: None  # which a takeover cannot
        self._store.write(mirror.HEAD, head.model_dump_json(indent=1).encode(), confirm)
        self._head, self._index, self._last_line, self._changes = head, index, line, {}
        for name in (name for name, version in changes.items() if version is None):
            self._store.remove(name)


def _logged_step(line: bytes) -> int:
    with suppress(ValueError, KeyError, TypeError):
        return int(json.loads(line)["step"])
    return 0


def _step_of(name: str) -> int:
    """Returns the step that a file is named for, or 0. Inputs are named for their content."""
    folder, _, base = name.partition("/")
    return int(base[:7]) if folder != records.INPUTS and base[:7].isdecimal() else 0


def _keep_checkpoints(folder: Path) -> int | None:
    """Only pruning takes a checkpoint from a mirror. One that the user deletes here stays there."""
    with suppress(ValueError, KeyError, TypeError):
        keep = json.loads(read_file(folder / records.NAME, 1 << 30))["config"]["keep_checkpoints"]
        return int(keep)
    return None
