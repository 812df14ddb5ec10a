"""The two things that an address may hold: a mirror, or a run's own folder."""

import time
from dataclasses import dataclass
from functools import partial

from tunebook import urls
from tunebook.errors import TunebookError
from tunebook.runs import heartbeat, metrics, status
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


class Source:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.head: Head | None = None  # of a mirror, at the last look
        self._index = Index(store)
        # Of each subfolder: its time, when we first saw that, and its files if they are certain.
        self._listed: dict[str, tuple[int, float, Files | None]] = {}

    def look(self) -> Snapshot:
        if not (head := mirror.read_head(self.store)):
            self.head = None
            return self._look_at_folder()
        if head != self.head:
            self._index.follow(head.index_bytes)
        self.head, files = head, self._index.files
        if records.NAME not in files:
            raise NoRunError(f"{self.store.url}: is a mirror whose run has not been uploaded yet")
        parts = {heartbeat.NAME: head.heartbeat, status.NAME: head.status}
        news = {name: part.model_dump_json().encode() for name, part in parts.items()}
        return Snapshot({status.UPLOAD: None, **news}, files, head.log_bytes)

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
