"""Training a claimed run: from its job's task to the loop, in this process or in another."""

import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tunebook import backends
from tunebook.backends.memory import OutOfMemoryError
from tunebook.errors import TunebookError, tell, warn
from tunebook.launch import disk, processes, sampling_process
from tunebook.launch.batch_shards import sharded
from tunebook.launch.loaders import loading
from tunebook.launch.phases import PhasedLearner, unlike_the_log
from tunebook.launch.progress import progress_bar, tracked
from tunebook.runs import cache, checkpoints, judging, metrics, status, trial
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.job import ConfigT, InputsT, Job, OpenRun, RecordT, job_named
from tunebook.runs.record import Record
from tunebook.runs.writer import INEXACT, SINCE, RunWriter, is_same_environment
from tunebook.training import loop
from tunebook.training.config import TrainingConfig, revise
from tunebook.training.task import Data, DivergedError, Evaluation, Stepper, Task, Writer


def launch(
    job: Job[ConfigT, RecordT, InputsT],
    run: OpenRun[RecordT, InputsT],
    *,
    background: bool = False,
    progress: bool = True,
) -> None:
    """Trains a run that `claim` returned, records how it ended, and releases its lock.

    Several workers always train in another process, which this one waits for unless `background`
    is set.
    """
    assert run.lock
    folder = run.lock.folder
    sampling_process.unload()  # training needs the memory
    if background or run.record.config.workers > 1:
        processes.hand_over(run, wait=not background, progress=progress)
    else:
        with processes.ending(run.lock, run.record.config.mirror):
            step, received = work(job, run, progress)
        # The run is saved by now. Ending as a signal asked keeps a script from going on.
        processes.obey_signals(received, folder, step)
    if trial.of_run(folder) and status.last_written(folder)["state"] == "stopped":
        raise trial.Paused


def main() -> None:
    """Trains the run that this background process was handed."""

    def train(record: Record, packed: processes.Packed) -> tuple[int, list[int]]:
        run = OpenRun(record, checkpoints.newest(record.config.out), processes.unpack(packed.pop()))
        return work(job_named(record.job), run, progress=False)

    processes.take_over(train)


def work(
    job: Job[ConfigT, RecordT, InputsT],
    run: OpenRun[RecordT, InputsT],
    progress: bool,
    device: str | None = None,
    notes: Sequence[str] = (),
) -> tuple[int, list[int]]:
    """Does one worker's whole part. Returns the step reached, and the signals received."""
    assert job.make_task
    claimed, workers, folder = run.record, run.workers, run.record.config.out
    point, run.checkpoint = run.checkpoint, None
    start, before = (point.step, point.environment) if point else (0, {})
    report = _Reporter(folder, start, workers.is_first, progress)

    here = on_this_device(claimed, point, device)
    record, task, state = job.make_task(
        replace(run, record=here, checkpoint=point, report=report.starting)
    )
    # What this machine chose is no part of the run, but the model's defaults are.
    record, config = replace(record, user_config=claimed.user_config), task.config
    if workers.is_first and record != claimed:
        records.write(folder, record)
    task.inexact.extend(before.get(INEXACT, "").splitlines())
    report.warn([*record.warnings, *task.warnings, *task.inexact])

    report.starting("Preparing the data")
    cache.sweep()
    with _advising(task, while_loading=True):
        try:
            report.warn(task.prepare(report.track))
        except _Stopped:
            report.state("stopped")
            return start, []
        report.starting("Loading the model")
        stepper: Stepper
        if record.forks:  # a branch, whose settings change where it leaves its parent
            stepper = phased = PhasedLearner(record, task, state, start)
            learner = phased.learner
        else:
            stepper = learner = backends.make_learner(task, state, start)
    del state, point
    size = disk.checkpoint_bytes(record, learner.state(deferred=True))  # which takes every worker
    if workers.is_first:
        saves = disk.planned_saves(start, config.steps, config.checkpoint_every)
        disk.refuse_if_too_small(folder, size, saves, config.keep_checkpoints)
    environment = learner.environment()
    report.warn([*notes, *_environment_warnings(config, before, environment)])

    since = before.get(SINCE) if is_same_environment(before, environment) else start and str(start)
    writer = RunWriter(folder, record, task, environment | ({SINCE: since} if since else {}))
    parts: tuple[Data, Stepper, Writer] = task.data, stepper, writer
    if workers.size > 1:
        parts = sharded(*parts, workers, config)
    more = task.evaluate and partial(task.evaluate, learner)
    is_judged = bool(config.metric or config.patience)
    is_paused = _pause(task, folder)

    def evaluate(step: int) -> Evaluation:
        return loop.evaluate(step, parts[0], parts[1], more, read)

    def is_best(step: int) -> bool:
        return is_judged and workers.agree(
            judging.best_evaluation(record, writer.log, step) == step
        )

    def should_stop(step: int) -> bool:
        is_asked = bool(received) or (folder / status.STOP).exists() or is_paused(step)
        return workers.agree(is_asked or judging.is_out_of_patience(record, writer.log, step))

    with (
        loading(parts[0], task) as read,
        processes.deferring_signals() as received,
        _advising(task, while_loading=False),
        _explaining(record),
    ):
        workers.gather(None)
        if start and config.metric and not workers.agree(judging.metric_of(record, writer.log)):
            judging.refuse_unknown_metric(config, evaluate(start).names)  # before any pruning
        report.state("running")
        steps = loop.train(
            config,
            *parts,
            start=start,
            rate=record.rate,
            must_save=[phase.last_step for phase in record.phases],
            sample=task.sample and partial(task.sample, learner),
            evaluate=evaluate,
            evaluates_checkpoints=bool(
                config.keep_checkpoints
                or is_judged
                or (task.keep_held_out and config.evaluate_every)
            ),
            is_best=is_best,
            should_stop=should_stop,
            loads_ahead=task.is_pure,  # a user's data draws on the same generators as their model
            read=read,
        )
        # This only evaluates and samples where the run stands, before the bar's clock starts.
        step = next(steps)
        with progress_bar(step, config.steps, folder.name, progress) as show:
            for step in steps:  # each turn takes one
                show(step, writer.latest)
                if workers.is_first:
                    task.warnings.extend(_replay_warnings(record, step))
                if report.warn([*task.warnings, *task.inexact]):
                    report.state("running")
        if workers.is_first:
            writer.prune()  # in case a kill came between the last save and its pruning
        report.warn(task.warnings)
        if step < config.steps and judging.is_out_of_patience(record, writer.log, step):
            report.state("finished", reason := _why_it_ended(record, writer.log, step))
            if workers.is_first:
                tell(f"{folder.name}: {reason}")
        else:
            report.state("finished" if step == config.steps else "stopped")
    workers.gather(None)
    return step, received


def _why_it_ended(record: Record, log: metrics.Log, step: int) -> str:
    metric = judging.metric_of(record, log) or record.config.metric
    best = judging.best_evaluation(record, log, step)
    cause = f"had not improved since step {best:,}" if best else "had never been a finite number"
    return f"Ended early at step {step:,}: {metric} {cause}."


def _pause(task: Task, folder: Path) -> Callable[[int], bool]:
    """Returns a function that says whether a race wants the run to pause at a step."""
    found = trial.of_run(folder)
    pause = trial.pause_step(task.config, found.share if found else 1)
    unsaved_state = functools.cache(task.unsaved_state)

    def is_paused(step: int) -> bool:
        if step >= pause and (state := unsaved_state()):
            warning = f"The race does not pause this run, since a resume would lose {state}."
            if warning not in task.warnings:
                task.warnings.append(warning)
            return False
        return step >= pause

    return is_paused


def _replay_warnings(record: Record, step: int) -> Iterator[str]:
    check = record.forks[-1].check if record.forks else None
    if not check or check[0] not in (step - 1, step):  # a GPU's step is logged one later
        return
    line = metrics.Log(record.user_config.out).line(check[0])
    if line and (gap := unlike_the_log(line["example_loss"], check[1])):
        yield f"This branch did not repeat its parent: the losses of step {check[0]:,} {gap}."


class _Stopped(Exception):
    """Stop was pressed before the first step. What was encoded so far is kept."""


@dataclass
class _Reporter:
    """Tells the user what a run is doing, here and through its status, with its warnings."""

    folder: Path
    first_step: int
    writes: bool
    shows_progress: bool
    warnings: list[str] = field(default_factory=list)

    def state(self, state: status.RunState, *lines: str) -> None:
        if self.writes:
            status.write(self.folder, state, "\n".join([*lines, *self.warnings]), self.first_step)

    def starting(self, activity: str) -> None:
        self.state("starting", activity)

    def warn(self, messages: Sequence[str]) -> bool:
        """Gives each warning once. Returns whether any was new."""
        new = [each for each in dict.fromkeys(messages) if each not in self.warnings]
        self.warnings += new
        for message in new:
            warn(message)
        return bool(new)

    def track(self, items: Sequence[Any], label: str) -> Iterator[Any]:
        said = -math.inf
        for done, item in enumerate(tracked(items, label, self.shows_progress)):
            if (self.folder / status.STOP).exists():
                raise _Stopped
            if time.monotonic() - said > 1:
                self.starting(f"{label}: {done:,} of {len(items):,}")
                said = time.monotonic()
            yield item


@contextmanager
def _advising(task: Task, while_loading: bool) -> Iterator[None]:
    """Adds the next thing to try to running out of memory."""
    try:
        yield
    except OutOfMemoryError as error:
        when = "as the model loaded" if while_loading else "in training"
        raise TunebookError(f"{error} {when}; {task.memory_advice(while_loading)}") from error


@contextmanager
def _explaining(record: Record) -> Iterator[None]:
    try:
        yield
    except DivergedError as error:
        if not record.without:
            raise
        raise DivergedError(
            f"{error}. An example in `without` is still computed, so if its own numbers are not "
            "finite, mend it or take it out of the data"
        ) from error


def on_this_device(record: RecordT, checkpoint: Checkpoint | None, device: str | None) -> RecordT:
    """Returns the record with a worker's own device. On the device that made a checkpoint,
    precision "auto" goes on meaning what it meant there, whatever a later release would choose."""
    config = revise(record.user_config, {"device": device}) if device else record.user_config
    if checkpoint and config.precision == checkpoint.record.user_config.precision == "auto":
        then = checkpoint.environment
        if "mlx" not in (config.backend, then.get("backend")) and "precision" in then:
            from tunebook.backends.torch.device import choose_device, suits_checkpoint

            if suits_checkpoint(choose_device(config.device), then):
                config = revise(config, {"precision": then["precision"]})
    return replace(record, user_config=config)


def _environment_warnings(
    config: TrainingConfig, then: dict[str, str], now: dict[str, str]
) -> Iterator[str]:
    if then:  # a checkpoint with no master weights does not say so
        then = {"updates of a 16-bit model": "16-bit", "compile": "False"} | then
        now = {"compile": "False"} | now
    changed = [f"{k} was {then[k]} and is {now[k]}" for k in now if then.get(k, now[k]) != now[k]]
    if changed:
        changes = "; ".join(changed)
        yield f"Since the checkpoint, {changes}. The run goes on, but rounding will differ."
    if config.compile and now["backend"] == "mlx":
        yield "compile = True has no effect: it is for torch"
    if not config.deterministic and "deterministic" not in now:
        yield "deterministic = False has no effect: it chooses among CUDA's kernels"
