"""Pictures as batches. Each is decoded once, into the run folder, and is read from there."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from tunebook.core.config import Settings
from tunebook.core.errors import TunebookError
from tunebook.core.noise import Pixels, from_pixels, mix
from tunebook.core.protocols import Arrays
from tunebook.core.streams import Draw, fixed_draws, gaussian, training_draws
from tunebook.data import images
from tunebook.data.examples import source
from tunebook.data.folders import scan
from tunebook.store import pictures
from tunebook.store.record import DamagedError, Record

# Enough for a smooth curve. An evaluation then costs about two training steps at batch 4.
FIXED_DRAWS = 20


class PictureData:
    def __init__(
        self,
        folder: Path,
        record: Record,
        settings: Settings,
        noise_levels: Callable[[Sequence[float]], Arrays],
    ) -> None:
        self._folder = folder
        self._record = record
        self._settings = settings
        self._noise_levels = noise_levels
        self._scan = cache(scan)
        self._training = [i for i in record.active if not record.examples[i].held_out]
        self._held_out = [i for i in record.active if record.examples[i].held_out]

    def prepare(self) -> None:
        """Decode what is not in the run folder yet. After this, the originals are not needed."""
        for index in self._record.active:
            if not self._path(index).exists():
                self._decode(index)

    def plan(self, step: int) -> list[Draw]:
        seed, size = self._settings.seed, self._settings.batch_size
        draws = _among(self._training, training_draws(seed, step, size, len(self._training)))
        return [replace(draw, level=draw.level**self._settings.timestep_power) for draw in draws]

    def probes(self) -> Mapping[str, list[Draw]]:
        groups = {"fixed_loss": self._training, "held_out_loss": self._held_out}
        return {
            curve: _among(indices, fixed_draws(len(indices), FIXED_DRAWS))
            for curve, indices in groups.items()
            if indices
        }

    def load(self, draws: Sequence[Draw]) -> Arrays:
        """`clean`, `noise` and `noised`, each (n, 3, height, width); `example`, `timestep`,
        `signal` and `sigma`, each (n,)."""
        clean = from_pixels(np.concatenate([self._pixels(draw.example) for draw in draws]))
        seed, shape = self._settings.seed, clean.shape[1:]
        noise = np.stack([gaussian(seed, draw.purpose, draw.position, shape) for draw in draws])
        levels = self._noise_levels([draw.level for draw in draws])
        return {
            "example": np.array([draw.example for draw in draws]),
            "clean": clean,
            "noise": noise,
            "noised": mix(clean, noise, levels["signal"], levels["sigma"]),
            **levels,
        }

    def name(self, draw: Draw) -> str:
        return self._record.examples[draw.example].path

    def _path(self, index: int) -> Path:
        digest = self._record.examples[index].digest
        return pictures.input_path(self._folder, digest, self._settings.resolution)

    def _pixels(self, index: int) -> Pixels:
        try:
            return pictures.read(self._path(index))
        except DamagedError:
            return self._decode(index)

    def _decode(self, index: int) -> Pixels:
        example = self._record.examples[index]
        folder = source(self._record.asked, example.held_out)
        file = self._scan(folder)[0].get(example.path, folder / example.path)
        try:
            raw, digest = images.read_bytes(file)
            if digest != example.digest:
                raise ValueError("changed while the run was going; put it back and resume")
            pixels = images.square(images.decode(raw)[0], self._settings.resolution)[None]
        except ValueError as error:
            raise TunebookError(f"{file}: {error}") from error
        pictures.write(self._path(index), pixels)
        return pixels


def _among(indices: list[int], draws: list[Draw]) -> list[Draw]:
    return [replace(draw, example=indices[draw.example]) for draw in draws]
