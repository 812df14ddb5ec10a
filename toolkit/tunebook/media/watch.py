"""Noticing that the files of a data folder have changed."""

import time
from pathlib import Path

from tunebook.media.folders import scan
from tunebook.views.drift import stamp

_REST = 20  # times as long as the last look took, since a folder may hold 100,000 files


class FolderWatch:
    def __init__(self, folder: Path) -> None:
        self._folder, self._next_look, self._version = folder, 0.0, 0

    def version(self) -> int:
        """Returns a number that changes when a file is added, removed or saved again."""
        if (began := time.monotonic()) >= self._next_look:
            self._version = hash(tuple(map(stamp, scan(self._folder)[0].values())))
            took = time.monotonic() - began
            self._next_look = began + _REST * took if took > 0.02 else 0
        return self._version

    def forget(self) -> None:
        """Has the next `version` look at the folder, however soon that is."""
        self._next_look = 0
