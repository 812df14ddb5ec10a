"""Training a claimed run in this process, alone or as one of its workers."""

import math
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.backends.memory import OutOfMemoryError, empty_caches
from tunebook.core import loop
from tunebook.core.config import revise
from tunebook.core.errors import TunebookError, warn
from tunebook.core.protocols import Data, Journal, State, Stepper
from tunebook.core.settings import Settings
from tunebook.core.team import ALONE, Team
from tunebook.launch import signals
from tunebook.launch.download import model_of, refuse_in_vain
from tunebook.launch.job import Job, assemble
from tunebook.launch.progress import progress_bar
from tunebook.launch.shares import SharedData, SharedJournal, SharedLearner
from tunebook.store import cache, checkpoints, status
from tunebook.store import record as records
from tunebook.store.checkpoints import Checkpoint
from tunebook.store.lock import Lock
from tunebook.store.record import Record
from tunebook.store.writer import Writer

if TYPE_CHECKING:  # it imports torch
    from tunebook.launch.midi_job import MidiJob


def train(
    lock: Lock, *, progress: bool, by: Callable[[Path], tuple[int, list[int]]] | None = None
) -> None:
    """Train until finished or stopped, record how it ended, and release the lock. `by` takes the
    place of `work`.

    After a signal, this saves and then ends as the signal asked, so a script does not run on.
    """
    folder = lock.folder
    with lock:
        try:
            step, received = by(folder) if by else work(folder, progress)
        except KeyboardInterrupt:
            status.write(folder, "stopped")
            raise
        except Exception as error:
            known = isinstance(error, TunebookError)
            status.fail(folder, str(error) if known else traceback.format_exc())
            raise
        finally:
            with suppress(OSError):
                (folder / status.STOP).unlink()
            empty_caches()
    signals.obey(received, folder, step)


def work(
    folder: Path,
    progress: bool,
    team: Team = ALONE,
    device: str | None = None,
    notes: Sequence[str] = (),
) -> tuple[int, list[int]]:
    """One worker's whole part. Returns the step reached, and the signals received."""
    say: Callable[..., None] = partial(status.write, folder) if team.leads else lambda *_: None
    job, state, start, before = _assemble(folder, team, device, partial(say, "starting"))
    record, settings = job.record, job.settings
    if team.leads:
        records.write(folder, record)
    for message in job.warnings:
        warn(message)

    def doing(work: str) -> None:
        say("starting", "\n".join([work, *job.warnings]), start)

    doing("Preparing the data")
    cache.sweep()
    try:
        with _advising(job, while_loading=True):
            late = job.prepare(state, partial(_track, folder, doing, progress), team)
    except _Stopped:
        say("stopped")
        return start, []
    doing("Loading the model")
    with _advising(job, while_loading=True):
        learner = job.learner(state, start)
    del state
    environment = learner.environment()
    late += filter(None, [*notes, _drift(before, environment)])
    if not settings.deterministic and "deterministic" not in environment:
        late.append("deterministic = False has no effect: it chooses among CUDA's kernels")
    for message in late:
        warn(message)
    note = "\n".join(job.warnings + late)
    writer = Writer(folder, record, environment)
    parts: tuple[Data, Stepper, Journal] = job.data, learner, writer
    if team.size > 1:
        journal = SharedJournal(writer if team.leads else None, team, settings)
        parts = SharedData(job.data, team, settings), SharedLearner(learner, team), journal

    with signals.deferred() as received, _advising(job, while_loading=False):
        team.gather(None)
        say("running", note, start)

        def should_stop() -> bool:
            return team.agree(bool(received) or (folder / status.STOP).exists())

        sample = partial(job.sample, learner)
        steps = loop.train(
            settings, *parts, start=start, legs=record.legs, sample=sample, should_stop=should_stop
        )
        step = next(steps)  # the bar's clock starts after step 0's samples
        with progress_bar(step, settings.steps, folder.name, progress) as show:
            for step in steps:
                show(step, writer.latest)
        if team.leads:
            writer.prune()  # in case a kill came between the last save and its pruning
        say("finished" if step == settings.steps else "stopped", note)
    team.gather(None)
    return step, received


@contextmanager
def _advising(job: "Job | MidiJob", while_loading: bool) -> Iterator[None]:
    """Adds the next thing to try to running out of memory."""
    try:
        yield
    except OutOfMemoryError as error:
        from tunebook.launch.savings import next_to_try

        when = "as the model loaded" if while_loading else "in training"
        raise TunebookError(f"{error} {when}; {next_to_try(job, while_loading)}") from error


def _assemble(
    folder: Path, team: Team, device: str | None, say: Callable[[str], None]
) -> "tuple[Job | MidiJob, State, int, dict[str, str]]":
    """The job and its state, with the step and the environment that it was saved in."""
    record = team.agree(records.read(folder))
    asked = record.asked
    checkpoint = checkpoints.newest(folder) if team.leads else None
    if (path := team.agree(checkpoint and checkpoint.path)) and not checkpoint:
        checkpoint = checkpoints.read(path)
    here = replace(record, asked=revise(asked, {"device": device})) if device else record
    here = _with_its_precision(here, checkpoint) if checkpoint else here
    refuse_in_vain(here, checkpoint)
    pretrained = model_of(here, say)
    if len(set(team.gather(pretrained.fingerprint))) > 1:
        raise TunebookError(f"{asked.model}: has other weights on some nodes than on others")
    job, state = assemble(folder, here, pretrained, checkpoint)
    if asked.memory_budget:  # devices may differ, and workers must cut a batch alike
        fit = min(team.gather(job.record.fit), key=_appetite)
        job = replace(
            job,
            record=(fitted := replace(job.record, fit=fit)),
            settings=Settings.of(fitted.config),
        )
    job = replace(job, record=replace(job.record, asked=asked))
    return (
        (job, state, checkpoint.step, checkpoint.environment) if checkpoint else (job, state, 0, {})
    )


def _with_its_precision(record: Record, checkpoint: Checkpoint) -> Record:
    """On the device that made a checkpoint, "auto" goes on meaning what it meant there. Runs of
    format 6 and earlier took float32 on a GPU that has no bfloat16."""
    from tunebook.backends.torch.device import choose_device, describe

    asked, then = record.asked, checkpoint.environment
    is_left_open = asked.precision == checkpoint.record.asked.precision == "auto"
    is_same = asked.backend != "mlx" and then.get("device") == describe(choose_device(asked.device))
    if is_left_open and is_same and "precision" in then:
        return replace(record, asked=revise(asked, {"precision": then["precision"]}))
    return record


def _appetite(fit: dict[str, Any]) -> tuple[int, int]:
    return fit["chosen"]["micro_batch_size"], -fit["chosen"]["checkpointed_blocks"]


class _Stopped(Exception):
    """Stop was pressed before the first step. What was encoded so far is kept."""


def _track(
    folder: Path, doing: Callable[[str], None], shown: bool, items: Sequence[Any], label: str
) -> Iterator[Any]:
    said = -math.inf
    with progress_bar(0, len(items), label, shown and bool(items), unit="item") as show:
        for done, item in enumerate(items):
            if (folder / status.STOP).exists():
                raise _Stopped
            if time.monotonic() - said > 1:
                doing(f"{label}: {done:,} of {len(items):,}")
                said = time.monotonic()
            yield item
            show(done + 1, "")


def _drift(then: dict[str, str], now: dict[str, str]) -> str:
    changed = [f"{k} was {then[k]} and is {now[k]}" for k in now if then.get(k, now[k]) != now[k]]
    if not changed:
        return ""
    return f"Since the checkpoint, {'; '.join(changed)}. The run goes on, but rounding will differ."
