"""How a diffusion run is read."""

import numpy as np

from tunebook.config import Config
from tunebook.data.record import FolderRecord, ranked_names
from tunebook.data.samples import read_mp4, sample_pixels, sample_stills
from tunebook.diffusion.batch import rebuild
from tunebook.errors import DamagedError
from tunebook.runs import samples
from tunebook.runs.reader import RunReader
from tunebook.runs.record import RunKind
from tunebook.training.task import Pixels


def _samples(run: RunReader, step: int) -> Pixels:
    stills = sample_pixels(run, step)
    if not run.config.fps:
        return stills
    clips = samples.numbered(run.folder, step, ".mp4")
    if len(clips) != len(stills):
        raise DamagedError(f"{run.folder}: a sample's MP4 of step {step} is missing")
    return np.stack([read_mp4(path) for path in clips])


KIND = RunKind(
    has_grids=True,
    title="diffusion run",
    config=Config,
    record=FolderRecord,
    columns=("timestep",),
    batch=rebuild,
    samples=_samples,
    stills=sample_stills,
    names=ranked_names,
    fixed_loss="fixed-noise loss",
)
