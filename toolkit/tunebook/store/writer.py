"""The loop's journal: it turns what training measures into the files of a run folder."""

import time
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tunebook.core.protocols import Arrays, Outcome, Samples, State
from tunebook.store import checkpoints, metrics, pictures
from tunebook.store.record import Record

# Enough to show the batch again.
_LOGGED: tuple[str, ...] = (
    "example",
    "timestep",
    "signal",
    "sigma",
    "input",
    "mask_input",
    "caption",
)
_LOGGED += ("phrase", "backing", "semitones", "louder", "row", "offset")


class Writer:
    """Only the holder of the run's lock may make one."""

    def __init__(self, folder: Path, record: Record, environment: Mapping[str, str]) -> None:
        self._folder = folder
        self._record = record
        self._environment = environment
        self._log = metrics.Log(folder)
        self._data = zlib.crc32(repr(record.active).encode())  # which pictures a score is of
        self.latest = ""  # the last evaluation in words, for a progress bar

    def log_step(
        self, step: int, batch: Arrays, outcome: Outcome, rate: float, seconds: float
    ) -> None:
        # A phrase counts by its length. A class picture counts in full, whatever its weight.
        losses = outcome.losses * batch["weight"] if "phrase" in batch else outcome.losses
        line = {
            "step": step,
            "loss": float(losses.mean(dtype=np.float64)),
            "grad_norm": outcome.grad_norm,
            "learning_rate": rate,
            "seconds": seconds,
            "time": time.time(),
            "example_loss": outcome.losses.tolist(),
            **{key: batch[key].tolist() for key in _LOGGED if key in batch},
        }
        metrics.append(self._folder, line)

    def log_losses(self, step: int, losses: Mapping[str, float | list[float]]) -> None:
        metrics.append(
            self._folder, {"step": step, **losses, "data": self._data, "time": time.time()}
        )
        self.latest = ", ".join(
            f"{key}={losses[key]:.4f}" for key in metrics.CURVES if key in losses
        )

    def has_samples(self, step: int) -> bool:
        return pictures.samples_path(self._folder, step).exists()

    def save_samples(self, step: int, samples: Samples) -> None:
        pictures.write_samples(self._folder, step, samples)

    def save_checkpoint(self, step: int, state: State) -> None:
        metrics.sync(self._folder)
        checkpoints.write(self._folder, step, self._record, state, self._environment)
        self.prune()

    def prune(self) -> None:
        if keep := self._record.asked.keep_checkpoints:
            checkpoints.prune(self._folder, keep, self._log.curve("score"))
