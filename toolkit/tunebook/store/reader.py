"""Reading a run folder, live or finished, with no ML framework."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.adapters.adapter import Adapter
from tunebook.core.config import Config
from tunebook.core.errors import TunebookError, require
from tunebook.core.noise import Pixels
from tunebook.core.protocols import Arrays
from tunebook.store import checkpoints, metrics, movies, pictures, songs, status
from tunebook.store import record as records
from tunebook.store.batch import rebuild
from tunebook.store.record import Record

_COLUMNS = ("step", "loss", "grad_norm", "learning_rate", "seconds", "example_loss", "timestep")

RunLike = str | os.PathLike[str]  # a reader is one


class RunReader:
    """Every answer comes from the folder as it is at that moment."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder)).resolve()
        self._log = metrics.Log(self.folder)
        self._parsed: tuple[bytes, Record] | None = None
        self._record()

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def config(self) -> Config:
        """The run's settings, with the model's defaults filled in once the model has loaded."""
        return self._record().config

    @property
    def status(self) -> status.Status:
        return status.read(self.folder, self._log, self.config.steps)

    def metrics(self) -> Arrays:
        """A row a step: `step`, `loss`, `grad_norm`, `learning_rate` and `seconds`, each (steps,),
        and `example_loss` and `timestep`, each (steps, examples in a batch). A MIDI run has no
        `timestep`, and a Keras run has only the numbers that Keras tells."""
        table = self._log.table()
        first = self._log.line(int(table["step"][0])) if len(table["step"]) else None
        # A diffusion model's timesteps are whole numbers, and a flow model's are not.
        types: dict[str, Any] = {
            "step": int,
            "timestep": type((first or {}).get("timestep", [0.0])[0]),
        }
        keys: tuple[str, ...] = _COLUMNS[:-1] if self._record().is_midi else _COLUMNS
        if self._record().is_keras:
            keys = ("step", "loss", "learning_rate", "seconds")
        return {key: np.array(table[key], types.get(key, float), order="C") for key in keys}

    def dataframe(self) -> Any:
        """A pandas DataFrame by step, with a column for each curve, and NaN where one has no
        point."""
        require("pandas", "A DataFrame", "pandas")
        import pandas as pd

        curves = self._log.numbers()
        series = {key: pd.Series(y, index=x.astype(int)) for key, (x, y) in curves.items()}
        return pd.DataFrame(series).sort_index().rename_axis("step")

    def fixed_loss(self) -> dict[int, float]:
        """Loss on the training pictures, always with the same noise and timesteps, by step."""
        return self._log.by_step("fixed_loss")

    def held_out_loss(self) -> dict[int, float]:
        """The same on the held-out pictures. Empty if there are none."""
        return self._log.by_step("held_out_loss")

    def batch(self, step: int) -> Any:
        """A `Batch` of pictures or clips, or a `PackedBatch` of phrases."""
        self._record().refuse_keras("record of its batches")
        if line := self._log.line(step):
            make = songs.rebuild if "phrase" in line else rebuild
            return make(self.folder, self._record(), line)
        raise self._lacks("batch", step, self._log.table()["step"].astype(int).tolist())

    def sample_steps(self) -> list[int]:
        return pictures.sample_steps(self.folder)

    def samples(self, step: int | None = None) -> Pixels:
        """The fixed-seed samples of a step, by default the latest: (n, height, width, 3), or for
        a video model (n, frames, height, width, 3)."""
        chosen = self._sampled(step)
        stills = self._stills(chosen)
        if not self.config.fps:
            return stills
        clips = pictures.sample_files(self.folder, chosen, ".mp4")
        if len(clips) != len(stills):
            raise records.DamagedError(f"{self.folder}: a sample's MP4 of step {chosen} is missing")
        return np.stack([movies.read(path) for path in clips])

    def checkpoints(self) -> dict[int, Path]:
        """Checkpoint files by step, oldest first."""
        return checkpoints.listing(self.folder)

    def best_step(self) -> int | None:
        """The checkpoint with the lowest held-out loss, or failing that, fixed-noise loss."""
        return checkpoints.best(self.folder, self._log.curve("score"))

    def adapter(self, step: int | None = None) -> Adapter:
        """The adapter of a checkpoint, by default the newest that is whole."""
        saved = self.checkpoints()
        if step in saved:
            return checkpoints.read(saved[step]).adapter
        if step is None and (checkpoint := checkpoints.newest(self.folder)):
            return checkpoint.adapter
        raise self._lacks("checkpoint", step, list(saved))

    def _stills(self, step: int | None = None) -> Pixels:
        """The samples, or where they are clips, their middle frames."""
        return pictures.read(pictures.samples_path(self.folder, self._sampled(step)))

    def _sampled(self, step: int | None) -> int:
        self._record().refuse_keras("samples")
        steps = self.sample_steps()
        chosen = max(steps, default=None) if step is None else step
        if chosen is None or chosen not in steps:
            raise self._lacks("samples", step, steps)
        return chosen

    def _record(self) -> Record:
        """Parsed again only when it changes: with 10,000 pictures, that takes longer than a poll
        should."""
        raw, parsed = records.read_bytes(self.folder), self._parsed
        if parsed is None or parsed[0] != raw:
            parsed = raw, Record.from_bytes(raw, self.folder, self.folder / records.NAME)
            self._parsed = parsed
        return parsed[1]

    def _lacks(self, what: str, step: int | None, steps: list[int]) -> TunebookError:
        if step is None or not steps:
            return TunebookError(f"{self.folder}: has no {what} yet")
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:3])
        listed = ", ".join(map(str, nearest))
        return TunebookError(f"{self.folder}: no {what} at step {step}; the nearest are {listed}")


def as_run(source: RunLike) -> RunReader:
    """The same reader if it is one, since it has read the log already."""
    return source if isinstance(source, RunReader) else RunReader(source)
