"""A sweep: a config for every combination of some values, and a queue that trains one at a time."""

import hashlib
import itertools
import math
import os
import re
import shutil
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError
from tunebook.launch.claim import claim
from tunebook.launch.processes import detach, spawn
from tunebook.runs import lock, status
from tunebook.runs import record as records
from tunebook.runs.job import AnyJob
from tunebook.runs.lock import Lock
from tunebook.training.config import AnyConfig, TrainingConfig, revise
from tunebook.values import MOST_RUNS


def expand(config: AnyConfig, grid: Mapping[str, Any]) -> list[AnyConfig]:
    """Returns the configs. Each has a folder in `config.out` that is named for its values, so a
    wider grid finds the runs of a narrower one."""
    if not grid or "out" in grid:
        raise TunebookError("give lists of values for keys other than `out`, as in rank=[4, 16]")
    lists = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(
            values, str | Mapping | TrainingConfig
        )
        lists[key] = list(itertools.islice(values, MOST_RUNS + 1)) if is_list else []
        if not lists[key]:
            raise TunebookError(f"{key}: give a list of values to try, not {values!r}")
    if math.prod(map(len, lists.values())) > MOST_RUNS:
        raise TunebookError(f"this grid has more than the limit of {MOST_RUNS} runs")
    configs = {}
    for values in itertools.product(*lists.values()):
        # NumPy's numbers, as from logspace, become Python's.
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        changed = revise(config, dict(zip(lists, plain, strict=True)))
        name = ",".join(f"{key}={_word(getattr(changed, key))}" for key in sorted(lists))
        name = name if len(name) <= 200 else f"{name[:190]}-{_digest(name)}"
        configs[name] = revise(changed, {"out": config.out / name})
    return list(configs.values())


def _word(value: object) -> str:
    """Returns a word that is safe in a file name, and differs for two values even without case."""
    text = repr(value).removesuffix(".0").lower() if isinstance(value, int | float | None) else ""
    if text or (
        isinstance(value, str) and re.fullmatch(r"(?!none$)[a-z0-9][a-z0-9_.-]{0,23}", value)
    ):
        return text or str(value)
    words = re.findall(r"[a-z0-9]+", str(value).rpartition("/")[2].lower())
    return f"{'-'.join(words)[:16]}-{_digest(str(value))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]


_POLL_SECONDS = 0.2


def enqueue(runs: Iterable[tuple[AnyJob, TrainingConfig]]) -> None:
    """Checks and claims every run before any starts; all lie in one folder. Those that are
    finished, training or waiting already are left alone."""
    held: list[Lock] = []
    with ExitStack() as undo:
        for job, config in runs:
            is_new = not config.out.exists()
            if claimed := claim(job, config, None, attach=True):
                assert claimed.lock
                held.append(own := undo.enter_context(claimed.lock))
                if is_new:
                    undo.callback(shutil.rmtree, own.folder)
                undo.callback(status.write, own.folder, "stopped")
                status.write(own.folder, "starting", status.QUEUED)
        undo.pop_all()
    if held:
        detach("sweep", held)


def main() -> None:
    """Each run gets a process of its own, so one that crashes costs only itself.

    A sweep that is asked for again has two queues. The one that holds their folder's lock goes
    first, and neither ever waits for a run that is waiting, so they cannot wait for each other.
    """
    waiting = [Lock(Path(f), int(d)) for f, d in zip(sys.argv[1::2], sys.argv[2::2], strict=True)]
    for own in waiting:
        os.set_inheritable(own.descriptor, False)
    home, turn = waiting[0].folder.parent, None
    while waiting := [own for own in waiting if not _cancel(own)]:
        with suppress(lock.BusyError):
            turn = turn or lock.acquire(home)
        if turn and not any(map(_is_training, home.glob("*/"))):
            own = waiting.pop(0)
            with suppress(TunebookError):  # on a full disk, the trainer says so
                status.write(own.folder, "starting", "Loading the model")
            with suppress(TunebookError), ExitStack() as undo:  # it shows as killed, with its log
                undo.enter_context(own)
                workers = records.read(own.folder).user_config.workers
                undo.pop_all()
                spawn(own, workers)
        time.sleep(_POLL_SECONDS)


def _is_training(folder: Path) -> bool:
    return lock.is_held(folder) and status.last_written(folder)["message"] != status.QUEUED


def _cancel(own: Lock) -> bool:
    """Lets go of a run that was stopped or deleted, and returns whether it was."""
    if own.folder.exists() and not (own.folder / status.STOP).exists():
        return False
    with own, suppress(TunebookError, OSError):
        if own.folder.exists():
            status.end(own.folder, "stopped")
    return True
