"""Reading a run folder, live or finished, with no ML framework."""

import os
from pathlib import Path

import numpy as np

from tunebook.adapters.adapter import Adapter
from tunebook.core.config import Config
from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels
from tunebook.core.protocols import Arrays
from tunebook.store import checkpoints, metrics, pictures, status
from tunebook.store import record as records
from tunebook.store.batch import Batch, rebuild

_COLUMNS = ("step", "loss", "grad_norm", "learning_rate", "seconds", "example_loss", "timestep")


class RunReader:
    """Every answer comes from the folder as it is at that moment."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder)).resolve()
        self._log = metrics.Log(self.folder)
        records.read(self.folder)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def config(self) -> Config:
        """The run's settings, with the model's defaults filled in once the model has loaded."""
        return records.read(self.folder).config

    @property
    def status(self) -> status.Status:
        return status.read(self.folder, self._log, self.config.steps)

    def metrics(self) -> Arrays:
        """A row a step: `step`, `loss`, `grad_norm`, `learning_rate` and `seconds`, each (steps,),
        and `example_loss` and `timestep`, each (steps, examples in a batch)."""
        lines = self._log.steps().values()
        return {column: np.array([line[column] for line in lines]) for column in _COLUMNS}

    def fixed_loss(self) -> dict[int, float]:
        """Loss on the training pictures, always with the same noise and timesteps, by step."""
        return self._log.curve("fixed_loss")

    def held_out_loss(self) -> dict[int, float]:
        """The same on the held-out pictures. Empty if there are none."""
        return self._log.curve("held_out_loss")

    def batch(self, step: int) -> Batch:
        lines = self._log.steps()
        if step not in lines:
            raise self._lacks("batch", step, list(lines))
        return rebuild(self.folder, records.read(self.folder), lines[step])

    def sample_steps(self) -> list[int]:
        return pictures.sample_steps(self.folder)

    def samples(self, step: int | None = None) -> Pixels:
        """The fixed-seed samples of a step, by default the latest: (n, height, width, 3)."""
        steps = self.sample_steps()
        chosen = max(steps, default=None) if step is None else step
        if chosen is None or chosen not in steps:
            raise self._lacks("samples", step, steps)
        return pictures.read(pictures.samples_path(self.folder, chosen))

    def checkpoints(self) -> dict[int, Path]:
        """Checkpoint files by step, oldest first."""
        return checkpoints.listing(self.folder)

    def best_step(self) -> int | None:
        """The checkpoint with the lowest held-out loss, or failing that, fixed-noise loss."""
        return checkpoints.best(self.folder, self._log.scores())

    def adapter(self, step: int | None = None) -> Adapter:
        """The adapter of a checkpoint, by default the newest that is whole."""
        saved = self.checkpoints()
        if step in saved:
            return checkpoints.read(saved[step]).adapter
        if step is None and (checkpoint := checkpoints.newest(self.folder)):
            return checkpoint.adapter
        raise self._lacks("checkpoint", step, list(saved))

    def _lacks(self, what: str, step: int | None, steps: list[int]) -> TunebookError:
        if step is None or not steps:
            return TunebookError(f"{self.folder}: has no {what} yet")
        nearest = sorted(sorted(steps, key=lambda other: abs(other - step))[:3])
        listed = ", ".join(map(str, nearest))
        return TunebookError(f"{self.folder}: no {what} at step {step}; the nearest are {listed}")
