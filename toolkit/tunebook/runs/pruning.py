"""What the cache holds, and deleting what has gone unused for longest."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tunebook.runs import atomic, cache

# An entry, or a folder that a killed process was filling. The cache's folder is the user's choice,
# so nothing else in it is counted or deleted.
_OURS = re.compile(r"\.?[0-9a-f]{32}(\.\w+)?")


class Entry(NamedTuple):
    path: Path
    size: int  # in bytes
    used: float  # when it was last read or written, as far as the filesystem keeps that


def measure(path: Path) -> Entry:
    """Measures a file or a whole folder. No link is followed."""
    within = (Path(at, name) for at, _, names in os.walk(path) for name in names)
    size, used = 0, 0.0
    for file in within if path.is_dir() else [path]:
        with suppress(OSError):  # a run may delete it meanwhile
            facts = file.lstat()
            size, used = size + facts.st_size, max(used, facts.st_atime, facts.st_mtime)
    return Entry(path, size, used)


def entries() -> list[Entry]:
    """Returns the cache's entries, the last used first."""
    paths = (path for path in cache.folder().glob("*/*") if _OURS.fullmatch(path.name))
    return sorted(map(measure, paths), key=lambda each: each.used, reverse=True)


def prune(days: float | None, keep: int | None) -> list[Entry]:
    """Deletes the entries that are unused for so many days, and those past the first `keep` bytes.
    Returns them."""
    cache.sweep()
    gone, kept = [], 0
    for each in entries():
        kept += each.size
        is_old = days is not None and (not days or time.time() - each.used > days * 86_400)
        if is_old or (keep is not None and kept > keep):
            with atomic.writing(each.path):
                _delete(each.path)
            gone.append(each)
    return gone


def _delete(path: Path) -> None:
    if not path.is_dir():
        path.unlink(missing_ok=True)
    elif path.name.startswith("."):
        shutil.rmtree(path)
    else:  # half a folder must not pass for an entry
        shutil.rmtree(path.rename(path.with_name(f".{path.name}.{os.getpid()}")))
