"""`run.sample`: drawing the cells of a grid that the run does not have yet."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic import ValidationError

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.edit import scale
from tunebook.config import Config
from tunebook.data import words
from tunebook.data.buckets import base_size, sample_view
from tunebook.data.record import FolderRecord, record_of
from tunebook.data.request import for_sampling
from tunebook.diffusion import grids
from tunebook.diffusion.checks import preview_prompts
from tunebook.diffusion.dataset import PREVIEW_CONTROL as CONTROL
from tunebook.diffusion.dataset import digest_of
from tunebook.diffusion.grids import Cell, Grid, Request
from tunebook.errors import TunebookError, suggest, warn
from tunebook.launch.progress import progress_bar
from tunebook.launch.sampling_process import ask
from tunebook.runs import checkpoints
from tunebook.runs.reader import RunReader
from tunebook.training.config import revise
from tunebook.values import explain

MOST_CELLS = 4096
_CONTENT = "control_content"
_AT_A_TIME = 8  # pictures. An interrupt loses no more than these
# Config keys that change a picture, and those that say only where and how it is computed.
_LOOK = ("resolution", "frames", "preview_bucket", "preview_steps", "preview_guidance", "quantize")
_MACHINE = ("model", "pipeline", "offloaded_blocks", "backend", "device", "precision")


class Adapters:
    """A run's adapters by step. A run with `keep_checkpoints` prunes while a model loads, so the
    few that it has are held in memory from when they are first asked for."""

    def __init__(self, run: RunReader) -> None:
        self.run = run
        self._held: dict[int, tuple[Adapter, int | None]] = {}

    def step(self, step: Any) -> Any:
        """Returns the number of the newest step for None, and of the best for "best"."""
        if step is not None and step != "best":
            return step
        checkpoint = self.run.checkpoint(step)
        if self.run.config.keep_checkpoints:
            self._held[checkpoint.step] = checkpoint.adapter, _written(self.run, checkpoint.step)
        return checkpoint.step

    def get(self, step: int) -> tuple[Adapter, int | None]:
        """Returns a step's adapter, and when its checkpoint was written. Step 0 has the newest."""
        if step in self._held:
            return self._held[step]
        written = _written(self.run, step)
        found = self.run.adapter(step or None), written
        if self.run.config.keep_checkpoints:
            self._held[step] = found
        return found

    def hold(self, steps: Iterable[int]) -> None:
        """Makes sure of these steps for later, or raises and names the nearest that there are."""
        for step in sorted(set(steps) - {0}):  # the oldest is the next to be pruned
            if self.run.config.keep_checkpoints or step not in self.run.checkpoints():
                self.get(step)


def sample(
    run: RunReader, axes: Mapping[str, Any], settings: Mapping[str, Any], progress: bool
) -> Grid:
    adapters = Adapters(run)
    grid = plan(adapters, axes, settings)
    fill(grid, adapters, settings, progress, partial(grids.remember, grid))
    with suppress(TunebookError):  # a folder that cannot be written can still be read
        if grid not in grids.stored(run):
            grids.remember(grid)
    return grid


def diffusion_record(run: RunReader) -> FolderRecord:
    run.require(run.kind.has_grids, "sample grids or scores")
    if not (record := record_of(run)).family:
        raise TunebookError(f"{run.folder}: has no checkpoint yet")
    return record


def reads_text(record: FolderRecord) -> bool:
    return record.family != "ddpm"


def plan(adapters: Adapters, axes: Mapping[str, Any], settings: Mapping[str, Any]) -> Grid:
    """Returns the grid of these `prompts`, `steps`, `seeds` and `strengths`. One that is None is as
    in the run's previews, at its newest checkpoint. This needs no framework."""
    run = adapters.run
    record, config = diffusion_record(run), run.config
    for key in settings.keys() - (known := (*_LOOK, *_MACHINE, CONTROL)):
        raise TunebookError(f"{key} is no setting of samples; {suggest(key, known)}")
    look = _look(config, settings) | _control(record, settings)
    usual = {
        "prompts": preview_prompts(record) if reads_text(record) else [""],
        "seeds": range(config.seed, config.seed + config.preview_count),
        "strengths": [1],
    }
    given = {key: _listed(key, value) for key, value in axes.items() if value is not None}
    steps = [adapters.step(each) for each in given.get("steps", [None])]
    try:
        request = Request.model_validate(usual | given | {"steps": steps, "look": look})
    except ValidationError as error:
        raise TunebookError(explain(error)) from None
    if any(request.prompts) and not reads_text(record):
        raise TunebookError(f"{config.model}: reads no text; leave out the prompts")
    if (count := math.prod(map(len, request.axes.values()))) > MOST_CELLS:
        raise TunebookError(f"{count:,} samples are more than a grid's limit of {MOST_CELLS:,}")
    if config.trigger:
        prompts = dict.fromkeys(
            words.fill_placeholder(each, config.trigger) for each in request.prompts
        )
        request = request.model_copy(update={"prompts": tuple(prompts)})
    elif any(map(words.TRIGGER_PLACEHOLDER.search, request.prompts)):
        if record.first_format >= 9:  # an older run may have trained on it as it stands
            raise TunebookError(f"{run.folder}: has no `trigger` for [trigger]; write the words")
        warn("[trigger] is read as it stands, since this run has no `trigger`")
    return Grid(run, request)


def _look(config: Config, settings: Mapping[str, Any]) -> dict[str, Any]:
    changed = revise(config, {**settings, "buckets": None})
    look = changed.model_dump(mode="json", include=set(_LOOK))
    if config.fps:  # a clip has the previews' shape, but for what is given
        frames, height, width = settings.get("preview_bucket") or sample_view(config).bucket
        width, height = base_size(changed) if settings.get("resolution") else (width, height)
        frames = max(changed.frames or ()) if settings.get("frames") else frames
        look |= {"resolution": None, "frames": None, "preview_bucket": [frames, height, width]}
    return look


def _control(record: FolderRecord, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the part of a look that says which picture the samples start from, by its content."""
    if file := revise(record.user_config, {CONTROL: settings.get(CONTROL)}).preview_control:
        return {CONTROL: str(file), _CONTENT: digest_of(file)}
    return {_CONTENT: record.facts[CONTROL]} if CONTROL in record.facts else {}


def as_settings(look: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that give a request this look. For `quantize`, None is a choice."""
    given = {key: value for key, value in look.items() if key != _CONTENT}
    return {key: value for key, value in given.items() if value is not None or key == "quantize"}


def _listed(name: str, given: Any) -> list[Any]:
    is_one = isinstance(given, str) or not isinstance(given, Iterable)
    values = list(itertools.islice([given] if is_one else given, MOST_CELLS + 1))
    if len(values) > MOST_CELLS:
        raise TunebookError(f"the {name} are more than a grid's limit of {MOST_CELLS:,}")
    return values


def sampler_record(grid: Grid, settings: Mapping[str, Any]) -> FolderRecord:
    machine = {key: settings[key] for key in _MACHINE if key in settings}
    return for_sampling(record_of(grid.run), as_settings(grid.request.look) | machine)


def fill(
    grid: Grid,
    adapters: Adapters,
    settings: Mapping[str, Any],
    progress: bool,
    begun: Callable[[], object] = int,
) -> None:
    """Draws and stores what the grid lacks. If that is nothing, no model loads. `begun` is called
    once the first samples are stored."""
    run = grid.run
    missing = list({grid.path(cell): cell for cell in grid.cells if not grid.has(cell)}.values())
    if not missing:
        return
    adapters.hold(cell.step for cell in missing if cell.strength)
    record = sampler_record(grid, settings)
    with progress_bar(0, len(missing), "Drawing samples", progress, "sample") as show:
        for message in ask(record, "read", grid.request.prompts):
            warn(message)
        done, size = 0, 1 if run.config.fps else _AT_A_TIME
        for (step, strength), same in itertools.groupby(sorted(missing, key=_weights), _weights):
            whole, written = adapters.get(step)
            adapter, cells = scale(whole, strength), list(same)
            for some in (cells[start : start + size] for start in range(0, len(cells), size)):
                drawn = ask(record, "draw", adapter, [(each.seed, each.prompt) for each in some])
                if _written(run, step) != written and not _was_pruned(run, step):
                    raise TunebookError(f"{run.folder}: went back to before step {step} meanwhile")
                for cell, pixels in zip(some, drawn.pixels, strict=True):
                    grids.store(grid, cell, pixels)
                if not done:
                    begun()
                show(done := done + len(some), "")


def _written(run: RunReader, step: int) -> int | None:
    """Returns when a step's checkpoint was written, if it is there."""
    with suppress(OSError):
        return checkpoints.path_of(run.folder, step).stat().st_mtime_ns
    return None


def _was_pruned(run: RunReader, step: int) -> bool:
    saved = run.checkpoints()
    return step not in saved and max(saved, default=0) > step


def _weights(cell: Cell) -> tuple[int, float]:
    return (cell.step, cell.strength) if cell.step and cell.strength else (0, 0)
