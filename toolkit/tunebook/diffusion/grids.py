"""`run.sample`, and the `Grid` that it returns."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.data.samples import read_mp4
from tunebook.diffusion import sampling
from tunebook.diffusion.sampling import Cell, GridRequest
from tunebook.errors import in_a_notebook, printable
from tunebook.runs.reader import RunReader
from tunebook.training.task import Pixels


@dataclass(frozen=True, repr=False)
class Grid:
    """What `run.sample` drew. Displaying it shows a widget, which can draw more."""

    run: RunReader
    request: GridRequest

    @property
    def cells(self) -> list[Cell]:
        """Each sample's `prompt`, `step`, `seed` and `strength`. The last varies fastest."""
        return self.request.cells

    @property
    def pixels(self) -> Pixels:
        """The `cells` as (n, height, width, 3), or for clips (n, frames, height, width, 3)."""
        if self.run.config.fps:
            return np.stack([read_mp4(self.path(cell, ".mp4")) for cell in self.cells])
        return np.stack([sampling.read_still(self.run, self.request, cell) for cell in self.cells])

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Writes the labelled grid as a PNG, and returns `out`."""
        from tunebook.diffusion.views.grids import write_grid

        return write_grid(self.run, self.request, Path(os.path.expanduser(out)))

    def path(self, cell: Cell, suffix: str = ".png") -> Path:
        """Returns the file in which the run keeps a cell's sample."""
        return sampling.cell_path(self.run, self.request, cell, suffix)

    def __repr__(self) -> str:
        return printable(f"<Grid of {self.run.folder.name}: {len(self.cells):,} samples>")

    def _ipython_display_(self) -> None:
        from tunebook.diffusion.views.grids import grid_viewer

        if in_a_notebook():
            grid_viewer(self.run, self.request)._ipython_display_()
        else:
            print(self)


def sample(
    run: RunReader, axes: Mapping[str, Any], settings: Mapping[str, Any], progress: bool
) -> Grid:
    return Grid(run, sampling.draw_grid(run, axes, settings, progress))
