"""A grid of samples that a run keeps: what was asked for, and a file for each cell."""

import itertools
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import AfterValidator, Field

from tunebook.adapters.edit import MAX_FACTOR
from tunebook.data import samples
from tunebook.data.samples import Samples
from tunebook.errors import DamagedError, in_a_notebook, printable
from tunebook.runs import atomic, cache, scores
from tunebook.runs.migrate import is_failed_sample
from tunebook.runs.reader import RunReader
from tunebook.text import read_file
from tunebook.training.task import Pixels
from tunebook.values import MAX_CAPTION_BYTES, Count, Table

_MAX_REQUEST_BYTES = 16 << 20
_Each = Field(min_length=1), AfterValidator(lambda values: tuple(dict.fromkeys(values)))
_Strength = Annotated[float, Field(ge=-MAX_FACTOR, le=MAX_FACTOR)]


class Cell(NamedTuple):
    prompt: str
    step: int  # 0 is the base model
    seed: int
    strength: float


class Request(Table):
    """A grid has a cell for every combination of these."""

    prompts: Annotated[tuple[Annotated[str, Field(max_length=MAX_CAPTION_BYTES)], ...], *_Each]
    steps: Annotated[tuple[Count, ...], *_Each]
    seeds: Annotated[tuple[Annotated[Count, Field(lt=2**63)], ...], *_Each]
    strengths: Annotated[tuple[_Strength, ...], *_Each]
    look: dict[str, Any]  # the config keys that change a picture, such as `preview_steps`

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        values = self.prompts, self.steps, self.seeds, self.strengths
        return dict(zip(Cell._fields, values, strict=True))


@dataclass(frozen=True, repr=False)
class Grid:
    """What `run.sample` drew. Displaying it shows a widget, which can draw more."""

    run: RunReader
    request: Request

    @property
    def cells(self) -> list[Cell]:
        """Each sample's `prompt`, `step`, `seed` and `strength`. The last varies fastest."""
        return [Cell(*each) for each in itertools.product(*self.request.axes.values())]

    @property
    def pixels(self) -> Pixels:
        """The `cells` as (n, height, width, 3), or for clips (n, frames, height, width, 3)."""
        if self.run.config.fps:
            return np.stack([samples.read_mp4(self.path(cell, ".mp4")) for cell in self.cells])
        return np.stack([self.still(cell) for cell in self.cells])

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Writes the labelled grid as a PNG, and returns `out`."""
        from tunebook.diffusion.views.grids import write_grid

        return write_grid(self, Path(os.path.expanduser(out)))

    def path(self, cell: Cell, suffix: str = ".png") -> Path:
        """Returns a sample's file. Every cell of the base model, at step 0 or at strength 0, shares
        one for its prompt and seed."""
        step, strength = (cell.step, cell.strength) if cell.step and cell.strength else (0, 0)
        asked = cell.prompt, cell.seed, float(strength), self.request.look
        return scores.grid_path(self.run.folder, step, asked, suffix)

    def still(self, cell: Cell) -> Pixels:
        """Returns a picture, or a clip's middle frame, as (height, width, 3)."""
        picture: Pixels = samples.read_strip(self.path(cell))[0]
        return picture

    def has(self, cell: Cell) -> bool:
        """Whether a sample is drawn, and whole."""
        with suppress(DamagedError):
            if is_failed_sample(self.still(cell)):
                return False
            return not self.run.config.fps or bool(samples.read_mp4_bytes(self.path(cell, ".mp4")))
        return False

    def __repr__(self) -> str:
        return printable(f"<Grid of {self.run.folder.name}: {len(self.cells):,} samples>")

    def _ipython_display_(self) -> None:
        from tunebook.diffusion.views.grids import grid_viewer

        if in_a_notebook():
            grid_viewer(self.run, self)._ipython_display_()
        else:
            print(self)


def store(grid: Grid, cell: Cell, pixels: Pixels) -> None:
    files = Samples(pixels[None], [(cell.seed, cell.prompt)], grid.run.config.fps).files()
    for ending, content in files.items():
        atomic.write(grid.path(cell, ending[-4:]), content)


def remember(grid: Grid) -> None:
    """Lists a grid in its run, as the newest."""
    known = _listed(grid.run)
    if not known or known[-1][1] != grid.request:
        text = grid.request.model_dump_json(indent=1)
        name = f"grid_{len(known) + 1:07d}_{cache.digest(text)[:8]}.json"
        atomic.write(grid.run.folder / scores.GRIDS_FOLDER / name, text.encode())


def stored(run: RunReader) -> list[Grid]:
    """Returns the grids that were asked of a run, the newest first."""
    requests = {each.model_dump_json(): each for _, each in reversed(_listed(run))}
    return [Grid(run, each) for each in requests.values()]


def _listed(run: RunReader) -> list[tuple[Path, Request]]:
    found = []
    for path in sorted((run.folder / scores.GRIDS_FOLDER).glob("grid_*.json")):
        with suppress(ValueError):  # its samples remain, and asking again lists it again
            found.append((path, Request.model_validate_json(read_file(path, _MAX_REQUEST_BYTES))))
    return found
