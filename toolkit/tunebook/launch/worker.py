"""The body of a background training process."""

import os
import sys
from pathlib import Path

from tunebook.core.errors import TunebookError
from tunebook.launch import local
from tunebook.launch.driver import drive
from tunebook.store import record as records
from tunebook.store.lock import Lock


def main() -> None:
    """Train the folder in argv, under the lock whose descriptor follows it."""
    folder, descriptor = Path(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    try:
        by = drive if records.read(folder).asked.workers > 1 else None
        local.train(Lock(folder, descriptor), progress=False, by=by)
    except (TunebookError, KeyboardInterrupt) as error:
        sys.exit(str(error))
