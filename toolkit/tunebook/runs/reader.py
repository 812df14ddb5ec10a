"""Reading a run folder, live or finished, with no ML framework."""

import os
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from tunebook.adapters.adapter import Adapter
from tunebook.errors import TunebookError, require
from tunebook.runs import cache, checkpoints, samples, status
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.metrics import Log
from tunebook.runs.record import Record, RunKind, kind_of
from tunebook.runs.samples import Still
from tunebook.training.task import Arrays

RunLike = str | os.PathLike[str]  # a reader is one
Step = int | Literal["best"] | None  # of a checkpoint; None is the newest
Part = TypeVar("Part")


class RunReader:
    """Every answer comes from the folder as it is at that moment."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder)).resolve()
        self._parsed: tuple[bytes, Record] | None = None
        self._logs: dict[tuple[str, ...], Log] = {}
        _ = self.record  # raises if the folder is not a run

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def record(self) -> Record:
        """It is parsed again only when it changes: with 10,000 files, that takes longer than a poll
        should."""
        raw, parsed = records.read_bytes(self.folder), self._parsed
        if parsed is None or parsed[0] != raw:
            parsed = raw, records.parse(raw, self.folder, self.folder / records.NAME)
            self._parsed = parsed
        return parsed[1]

    @property
    def kind(self) -> RunKind:
        """The kind of the record that was last read."""
        assert self._parsed
        return kind_of(self._parsed[1].kind)

    @property
    def log(self) -> Log:
        columns = self.kind.columns  # another job may take over a run that has not trained yet
        return self._logs.get(columns) or self._logs.setdefault(columns, Log(self.folder, columns))

    @property
    def config(self) -> Any:
        """The run's settings, with the model's defaults filled in once the model has loaded."""
        return self.record.config

    @property
    def status(self) -> status.Status:
        steps = self.config.steps
        return status.read(self.folder, self.log, steps)

    def metrics(self) -> Arrays:
        """Returns arrays with a row a step: `step`, `loss`, `grad_norm`, `learning_rate`, `seconds`
        and each metric that the loss names, as (steps,); and `example_loss`, and for diffusion
        `timestep`, as (steps, examples in a batch). A Keras run has only what Keras tells."""
        table = self.log.table()
        steps = table["step"].astype(int)
        found: Arrays = {"step": steps}
        if self.kind.batch is None:
            return found | {key: table[key].copy() for key in ("loss", "learning_rate", "seconds")}
        for key in ("loss", "grad_norm", "learning_rate", "seconds", "example_loss"):
            found[key] = table[key].copy()
        first = self.log.line(int(steps[0])) if len(steps) else None
        for key in self.kind.columns:  # whole numbers stay whole, unless a step is padded with NaN
            dtype = type(first[key][0]) if first and not np.isnan(table[key]).any() else float
            found[key] = np.array(table[key], dtype, order="C")
        for name, (at, values) in self.log.named().items():
            if not name.startswith(("fixed_", "held_out_")):
                found[name] = np.full(len(steps), np.nan)
                found[name][np.isin(steps, at)] = values[np.isin(at, steps)]
        return found

    def dataframe(self) -> Any:
        """Returns a pandas DataFrame by step, with a column for each curve, and NaN where one has
        no point."""
        require("pandas", "A DataFrame", "pandas")
        import pandas as pd

        curves = self.log.numbers()
        series = {key: pd.Series(y, index=x.astype(int)) for key, (x, y) in curves.items()}
        return pd.DataFrame(series).sort_index().rename_axis("step")

    def fixed_loss(self) -> dict[int, float]:
        """Returns the loss on training examples that never change, by step."""
        return self.log.by_step("fixed_loss")

    def held_out_loss(self) -> dict[int, float]:
        """Returns the loss on the held-out examples, by step. It is empty if there are none."""
        return self.log.by_step("held_out_loss")

    def batch(self, step: int) -> Any:
        """Returns the examples of a step, with their losses. Steps start at 1."""
        rebuild = self.require(self.kind.batch, "record of its batches")
        if line := self.log.line(step):
            return rebuild(self, line)
        raise self._lacks("batch", step, self.log.table()["step"].astype(int).tolist())

    def sample_steps(self) -> list[int]:
        return samples.steps(self.folder)

    def samples(self, step: int | None = None) -> Any:
        """Returns the samples of a step, by default the latest. Pictures are (n, height, width, 3)
        and clips (n, frames, height, width, 3). Of `tb.train`, it is a list."""
        return self.require(self.kind.samples, "samples")(self, self._sampled(step))

    def stills(self, step: int | None = None) -> list[Still]:
        """Returns a picture or a text for each sample of a step, with its label."""
        return self.require(self.kind.stills, "samples")(self, self._sampled(step))

    def checkpoints(self) -> dict[int, Path]:
        """Returns the checkpoint files by step, oldest first."""
        return checkpoints.listing(self.folder)

    def best_step(self) -> int | None:
        """Returns the checkpoint with the lowest held-out loss, or failing that, fixed loss."""
        return checkpoints.best(self.folder, self.log.scores(self.record.comparable_since))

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
                    f"{self.folder}: has no best checkpoint, since none has been evaluated; give "
                    "a step, or leave it out for the newest"
                )
        saved = self.checkpoints()
        if step in saved:
            return checkpoints.read(saved[step])
        if step is None and (checkpoint := checkpoints.newest(self.folder)):
            return checkpoint
        raise self._lacks("checkpoint", step, list(saved))

    def require(self, part: Part | None, what: str) -> Part:
        """Returns a part of the run's kind, or raises if that kind has none."""
        if not part:
            raise TunebookError(f"{self.folder}: is a {self.kind.title}, which has no {what}")
        return part

    def _sampled(self, step: int | None) -> int:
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
    """Returns the same reader if it is one, since it has read the log already."""
    return source if isinstance(source, RunReader) else RunReader(source)


def origin_of(run: RunReader) -> str:
    """Returns what a run and all its branches have in common: how the first of them began. It is
    the same after that run is trained again from step 0."""
    if (record := run.record).forks:
        return record.forks[0].origin
    # Only those with a value, so that a setting which a later release adds changes nothing.
    given = {key: getattr(record.config, key) for key in sorted(record.user_config.DEFINING)}
    settings = {key: repr(value) for key, value in given.items() if value is not None}
    first = [f"{loss:.3g}" for loss in run.log.table()["loss"][:1]]
    return cache.digest(record.model_fingerprint, settings, record.facts.get("optimizer"), first)
