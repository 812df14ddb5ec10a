"""The two things that an address may hold: a mirror, or a run's own folder."""

import os
import time
from dataclasses import dataclass
from functools import partial

from tunebook import urls
from tunebook.errors import DamagedError, TunebookError
from tunebook.runs import atomic, checkpoints, heartbeat, metrics, status
from tunebook.runs import record as records
from tunebook.runs.remote import mirror
from tunebook.runs.remote.mirror import Files, Head, Index, Read
from tunebook.runs.remote.store import Store, in_parallel

NEWS = (heartbeat.NAME, status.UPLOAD, status.NAME)  # small files, which are fetched at every look
_MOST_NEWS_BYTES = 1 << 20


class NoRunError(TunebookError):
    """An address holds no run."""


@dataclass(frozen=True)
class Snapshot:
    """A remote run at one moment. Its log reaches as far as its files, and those as its status."""

    news: dict[str, bytes | None]
    files: Files
    log_bytes: int
    # Only from a look that verifies:
    missing: tuple[str, ...] = ()  # files that the mirror lists, and lacks
    strays: tuple[str, ...] = ()  # uploads that never became part of the run


class Source:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.head: Head | None = None  # of a mirror, at the last look
        self._index = Index(store)
        self._verified: tuple[Head, Snapshot] | None = None
        # Of each subfolder: its time, when we first saw that, and its files if they are certain.
        self._listed: dict[str, tuple[int, float, Files | None]] = {}

    def look(self, verifies: bool = False) -> Snapshot:
        """With `verifies`, a mirror's index is checked against the files that are there."""
        head, before = mirror.read_head(self.store), self.head
        self.head = None  # until its index has been read
        if not head:
            return self._look_at_folder()
        if head != before or self._index.size < head.index_bytes:
            self._index.follow(head.index_bytes)
        parts = {heartbeat.NAME: head.heartbeat, status.NAME: head.status}
        news = {name: part.model_dump_json().encode() for name, part in parts.items()}
        snapshot = Snapshot({status.UPLOAD: None, **news}, self._index.files, head.log_bytes)
        if verifies or self._index.size < head.index_bytes:
            self._verified = head, self._verify(head, snapshot)
        if self._verified and self._verified[0] == head:
            snapshot = self._verified[1]
        self.head = head
        if records.NAME not in snapshot.files:
            if mirror.saved_steps(snapshot.files):
                raise DamagedError(
                    f"{self.store.url}: has lost its {records.NAME}. Each file in "
                    f"{checkpoints.FOLDER} there can still be resumed"
                )
            raise NoRunError(f"{self.store.url}: is a mirror whose run has not been uploaded yet")
        return snapshot

    def _verify(self, head: Head, listed: Snapshot) -> Snapshot:
        """A drive syncs files in any order, so the loss of its machine may leave the index or the
        head older than the rest. Then whatever is there counts, listed or not."""
        folders = "", mirror.LOG, *mirror.FOLDERS
        listings = dict(zip(folders, in_parallel(self.store.listing, folders), strict=True))
        there = {os.path.join(at, k): v for at in folders for k, v in listings[at].items()}
        real = {name: version for name, version in there.items() if mirror.is_ours(name)}
        log_bytes = mirror.length_of(listings[mirror.LOG])
        known = mirror.saved_steps(listed.files)
        later = [step for step in mirror.saved_steps(real) if step > max(known, default=0)]
        is_torn = (
            self._index.size < head.index_bytes
            or log_bytes < head.log_bytes
            or len(later) > 1  # one may have been on its way in
            or (later and known and known[max(known)] not in real)
        )
        files = {
            name: old if (old := listed.files.get(name)) and old.size == version.size else version
            for name, version in real.items()
            if is_torn or name in listed.files
        }
        missing = tuple(sorted(listed.files.keys() - real.keys()))
        unlisted = [name for name in mirror.saved_steps(real).values() if name not in files]
        strays = (*unlisted, *(name for name in there if name.endswith(atomic.PARTIAL)))
        return Snapshot(
            listed.news, files, log_bytes if is_torn else head.log_bytes, missing, strays
        )

    @property
    def read_log(self) -> Read:
        if self.head:
            return partial(mirror.read_block, self.store, mirror.LOG)
        return partial(self.store.read, metrics.NAME)

    def _look_at_folder(self) -> Snapshot:
        fetched = in_parallel(lambda name: self.store.find(name, _MOST_NEWS_BYTES), NEWS)
        news, top = dict(zip(NEWS, fetched, strict=True)), self.store.listing()
        if records.NAME not in top:
            url = self.store.url
            hint = ". Its path begins at the root; for one in a home, write ssh://host/~/runs"
            is_absolute = urls.is_url(url) and url.startswith("ssh") and "/~/" not in url
            inside = f". It holds {', '.join(sorted(top)[:3])}" if top else ""
            raise NoRunError(f"{url}: has no run{inside or (hint if is_absolute else '')}")
        files = {records.NAME: top[records.NAME]}
        for folder in (folder for folder in mirror.FOLDERS if folder in top):
            files |= self._files_in(folder, top[folder].modified)
        return Snapshot(news, files, self.store.size(metrics.NAME))

    def _files_in(self, folder: str, modified: int) -> Files:
        """Lists a folder only if it has changed. Its time is in whole seconds, so a listing counts
        once that second is over; and a bucket's folders have no time."""
        now = time.monotonic()
        known, since, files = self._listed.get(folder, (0, now, None))
        if known != modified or not modified:
            since, files = now, None
        if files is None:
            found = {f"{folder}/{k}": version for k, version in self.store.listing(folder).items()}
            files = {name: version for name, version in found.items() if mirror.is_ours(name)}
            self._listed[folder] = modified, since, files if now - since > 1 else None
        return files
