"""What `show` gives, as files in the run."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tunebook.custom import items
from tunebook.runs import atomic
from tunebook.runs.record import INPUTS

MAX_SHOWN_BYTES = 1 << 30  # of all that `show` gives in one run
_SHOWN_SIDE = 256
_FULL = "what `show` gave has reached its limit of 1 GiB, so later batches may lack their examples"


class ShownFiles:
    """Keeps what `show` gives in the run, under the name of its content, so that an example which
    is always shown alike is kept once. Each of the `writers` is a process with a copy of this,
    and has an equal share of the room that is left."""

    def __init__(self, folder: Path, show: Callable[[Any], Any], writers: int) -> None:
        self._folder, self._show = folder / INPUTS, show
        kept = {path.name: path.stat().st_size for path in self._folder.glob("shown_*")}
        self._names = {name for name in kept if kept[name]}
        self._room = (MAX_SHOWN_BYTES - sum(kept.values())) // writers

    def __call__(self, example: Any) -> str:
        """Returns the names of an example's files, with spaces between."""
        names = []
        for label, item in items.labelled(self._show(example), _SHOWN_SIDE):
            is_labelled = label and isinstance(item, str)
            suffix, content = items.encode(f"{label}: {item}" if is_labelled else item)
            names.append(name := f"shown_{hashlib.sha256(content).hexdigest()[:16]}{suffix}")
            if not self._is_kept(name) and len(content) <= self._room:
                # A step cannot wait for a disk.
                atomic.write(self._folder / name, content, sync=False)
                self._names.add(name)
                self._room -= len(content)
        return " ".join(names)

    def warnings(self, names: str) -> list[str]:
        """Returns a warning if there was no room for one of these files."""
        return [] if all(map(self._is_kept, names.split())) else [_FULL]

    def _is_kept(self, name: str) -> bool:
        if name not in self._names and atomic.stamp(self._folder / name)[2]:
            self._names.add(name)  # by another writer
        return name in self._names
