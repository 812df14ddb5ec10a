"""Training a claimed run in this process."""

import math
import signal
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.backends.memory import empty_caches
from tunebook.core import loop
from tunebook.core.errors import TunebookError, warn
from tunebook.launch import signals
from tunebook.launch.job import assemble, model_of
from tunebook.launch.progress import progress_bar
from tunebook.store import checkpoints, status
from tunebook.store import record as records
from tunebook.store.lock import Lock
from tunebook.store.writer import Writer


def train(lock: Lock, *, progress: bool) -> None:
    """Train until finished or stopped, record how it ended, and release the lock.

    After a signal, this saves and then ends as the signal asked, so a script does not run on.
    """
    folder = lock.folder
    with lock:
        try:
            step, received = _train(folder, progress)
        except KeyboardInterrupt:
            status.write(folder, "stopped")
            raise
        except Exception as error:
            known = isinstance(error, TunebookError)
            with suppress(TunebookError):  # on a full disk, the first error is the one to show
                status.write(folder, "failed", str(error) if known else traceback.format_exc())
            raise
        finally:
            with suppress(OSError):
                (folder / status.STOP).unlink()
            empty_caches()
    if signal.SIGINT in received:
        raise KeyboardInterrupt(f"{folder}: saved and stopped at step {step}; resume to go on")
    if received:
        raise SystemExit(128 + received[0])


def _train(folder: Path, progress: bool) -> tuple[int, list[int]]:
    record = records.read(folder)
    pretrained = model_of(record)
    checkpoint = checkpoints.newest(folder)
    start, before = (checkpoint.step, checkpoint.environment) if checkpoint else (0, {})
    job, state = assemble(folder, record, pretrained, checkpoint)
    record, settings = job.record, job.settings
    records.write(folder, record)
    for message in job.warnings:
        warn(message)

    try:
        late = job.prepare(state, partial(_track, folder, start, progress))
    except _Stopped:
        status.write(folder, "stopped")
        return start, []
    status.write(folder, "starting", "Loading the model", start)
    learner = job.learner(state, start)
    del checkpoint, state
    environment = learner.environment()
    late += filter(None, [_drift(before, environment)])
    for message in late:
        warn(message)
    note = "\n".join(job.warnings + late)
    writer = Writer(folder, record, environment)

    with signals.deferred() as received:
        status.write(folder, "running", note, start)

        def should_stop() -> bool:
            return bool(received) or (folder / status.STOP).exists()

        steps = loop.train(
            settings,
            job.data,
            learner,
            writer,
            start=start,
            legs=record.legs,
            sample=partial(job.sample, learner),
            should_stop=should_stop,
        )
        step = next(steps)  # the bar's clock starts after step 0's samples
        with progress_bar(step, settings.steps, folder.name, progress) as show:
            for step in steps:
                show(step, writer.latest)
        writer.prune()  # in case a kill came between the last save and its pruning
        status.write(folder, "finished" if step == settings.steps else "stopped", note)
    return step, received


class _Stopped(Exception):
    """Stop was pressed before the first step. What was encoded so far is kept."""


def _track(folder: Path, step: int, shown: bool, items: Sequence[Any], label: str) -> Iterator[Any]:
    said = -math.inf
    with progress_bar(0, len(items), label, shown and bool(items), unit="item") as show:
        for done, item in enumerate(items):
            if (folder / status.STOP).exists():
                raise _Stopped
            if time.monotonic() - said > 1:
                status.write(folder, "starting", f"{label}: {done:,} of {len(items):,}", step)
                said = time.monotonic()
            yield item
            show(done + 1, "")


def _drift(then: dict[str, str], now: dict[str, str]) -> str:
    changed = [f"{k} was {then[k]} and is {now[k]}" for k in now if then.get(k, now[k]) != now[k]]
    if not changed:
        return ""
    return f"Since the checkpoint, {'; '.join(changed)}. The run goes on, but rounding will differ."
