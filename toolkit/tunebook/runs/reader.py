"""Reading a run folder, live or finished, with no ML framework."""

import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError
from tunebook.runs import cache, checkpoints, judging, migrate, samples, status
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.job import AnyJob, job_named
from tunebook.runs.metrics import Log
from tunebook.runs.record import Record
from tunebook.runs.remote import replica
from tunebook.runs.samples import Still
from tunebook.training.config import Role

RunLike = str | os.PathLike[str]  # a reader is one
Step = int | Literal["best"] | None  # of a checkpoint; None is the newest
Part = TypeVar("Part")
IS_ONE_LOSS = "is_one_loss"  # in a step's line, if its loss was one number for the whole batch


class RunReader:
    """Every answer comes from the folder as it is at that moment."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = replica.local_path(folder).resolve()
        self.remote = replica.of(self.folder)  # which keeps the folder up to date
        self._parsed: tuple[bytes, Record] | None = None
        self._logs: dict[tuple[str, ...], Log] = {}
        _ = self.record  # raises if the folder is not a run

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def record(self) -> Record:
        """It is parsed again only when it changes: with 10,000 files, that takes longer than a poll
        should."""
        self._catch_up()
        raw, parsed = records.read_bytes(self.folder), self._parsed
        if parsed is None or parsed[0] != raw:
            parsed = raw, records.parse(raw, self.folder, self.folder / records.NAME)
            self._parsed = parsed
        return parsed[1]

    @property
    def job(self) -> AnyJob:
        """The job of the record that was last read."""
        assert self._parsed
        return job_named(self._parsed[1].job)

    @property
    def log(self) -> Log:
        assert self._parsed
        self._catch_up()
        columns = self._parsed[1].LOG_COLUMNS  # another job may take over a run before step 1
        return self._logs.get(columns) or self._logs.setdefault(columns, Log(self.folder, columns))

    @property
    def config(self) -> Any:
        """The run's settings, with the model's defaults filled in once the model has loaded."""
        return self.record.config

    @property
    def status(self) -> status.Status:
        while status.is_in_doubt(self.folder):  # for two heartbeats at most, and once
            time.sleep(0.1)
            self._catch_up()
        record, log = self.record, self.log
        last = judging.last_step(record, log, log.last_step())
        now = status.read(self.folder, log, record.config.steps, last)
        if self.remote and self.remote.trouble:
            note = f"{self.remote.trouble}. This is what was last fetched."
            return replace(now, message=f"{now.message}\n{note}".strip())
        return now

    def _catch_up(self) -> None:
        if self.remote:
            self.remote.catch_up()

    def fixed_loss(self) -> dict[int, float]:
        """Returns the loss on training examples that never change, by step."""
        return self.log.by_step("fixed_loss")

    def held_out_loss(self) -> dict[int, float]:
        """Returns the loss on the held-out examples, by step. It is empty if there are none."""
        return self.log.by_step("held_out_loss")

    def batch(self, step: int) -> Any:
        """Returns the examples of a step, with their losses. Steps start at 1."""
        rebuild = self.require(self.job.read_batch, "record of its batches")
        if line := self.log.line(step):
            assert self._parsed
            return rebuild(self, migrate.upgrade_step(line, self._parsed[0]))
        raise self._lacks("batch", step, self.log.table()["step"].astype(int).tolist())

    def example_names(self, indices: Sequence[int]) -> dict[int, str]:
        """Returns the name of each of these examples that a ranking should have. Raises if the run
        has no loss for each example."""
        self.require(self.job.read_batch, "record of its examples")
        if IS_ONE_LOSS in (self.log.line(self.log.last_step()) or {}):
            raise TunebookError(
                f"{self.folder}: its loss gives one number for a whole batch, so its examples "
                "cannot be ranked; give a number for each example"
            )
        return self.record.example_names(indices)

    def sample_steps(self) -> list[int]:
        self._catch_up()
        return samples.steps(self.folder)

    def samples(self, step: int | None = None) -> Any:
        """Returns the samples of a step, by default the latest. Pictures are (n, height, width, 3)
        and clips (n, frames, height, width, 3). Of `tb.train`, it is a list."""
        return self.require(self.job.read_samples, "samples")(self, self._sampled(step))

    def stills(self, step: int | None = None) -> list[Still]:
        """Returns a picture or a text for each sample of a step, with its label."""
        return list(self.require(self.job.read_stills, "samples")(self, self._sampled(step)))

    def checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoint files by step, oldest first."""
        self._catch_up()
        return checkpoints.listing(self.folder)

    def best_step(self) -> int | None:
        """Returns the checkpoint that is best by the metric which the run is judged by."""
        return checkpoints.best(self.folder, judging.scores(self.record, self.log))

    def adapter(self, step: Step = None) -> Adapter:
        """Returns the trained weights of a checkpoint: a step's, the "best", or by default the
        newest that is whole."""
        return self.checkpoint(step).adapter

    def checkpoint(self, step: Step = None) -> Checkpoint:
        if isinstance(step, str):
            if step != "best":
                raise TunebookError(f'step is a number or "best", not {step!r}')
            if (step := self.best_step()) is None:
                raise TunebookError(
                    f"{self.folder}: has no best checkpoint, since none has been evaluated with a "
                    "finite score; give a step, or leave it out for the newest"
                )
        saved = self.checkpoints()
        if step in saved:
            return checkpoints.read(saved[step])
        if step is None and (checkpoint := checkpoints.newest(self.folder)):
            return checkpoint
        raise self._lacks("checkpoint", step, list(saved))

    def require(self, part: Part | None, what: str) -> Part:
        """Returns a member of the run's job, or raises if that job has none."""
        if not part:
            raise TunebookError(
                f"{self.folder}: is a {self.job.wording.title}, which has no {what}"
            )
        return part

    def require_here(self, action: str) -> None:
        """Raises for a remote run, whose folder here is only a view of it."""
        if self.remote:
            raise TunebookError(
                f"{self.remote.url}: {action} needs the run on this machine; fetch it with "
                "run.pull(folder), or `tunebook pull`"
            )

    def _sampled(self, step: int | None) -> int:
        self._catch_up()
        if step is not None and samples.exist(self.folder, step):
            return step
        steps = self.sample_steps()
        if step is not None or not steps:
            raise self._lacks("samples", step, steps)
        return steps[-1]

    def _lacks(self, what: str, step: int | None, steps: list[int]) -> TunebookError:
        if step is None or not steps:
            return TunebookError(f"{self.folder}: has no {what} yet")
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:3])
        listed = ", ".join(map(str, nearest))
        return TunebookError(f"{self.folder}: no {what} at step {step}; the nearest are {listed}")


def as_run(source: RunLike) -> RunReader:
    """Returns the reader that a `tb.Run` holds, since it has read the log already, or a new one."""
    reader = getattr(source, "_reader", source)
    return reader if isinstance(reader, RunReader) else RunReader(source)


def origin_of(run: RunReader) -> str:
    """Returns what a run and all its branches have in common: how the first of them began. It is
    the same after that run is trained again from step 0."""
    if (record := run.record).forks:
        return record.forks[0].origin
    # Only those with a value, so that a setting which a later release adds changes nothing.
    values = {key: getattr(record.config, key) for key in record.config.keys_with(Role.DEFINING)}
    texts = {key: repr(value) for key, value in values.items() if value is not None}
    settings = {k: text for k, text in sorted((texts | record.origin_settings).items()) if text}
    first = [f"{loss:.3g}" for loss in run.log.table()["loss"][:1]]
    return cache.digest(record.model_fingerprint, settings, record.optimizer_groups, first)
