"""What does it draw? A run's grids of samples, and the viewer that also draws new ones."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.adapters.edit import MAX_FACTOR
from tunebook.data import samples
from tunebook.diffusion import sampling
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.sampling import Cell, GridRequest
from tunebook.errors import DamagedError, TunebookError, counted
from tunebook.runs import atomic
from tunebook.runs.atomic import stamp
from tunebook.runs.export import refuse_among_data
from tunebook.runs.reader import RunReader
from tunebook.typed_numbers import decimals, whole_numbers
from tunebook.values import MAX_CAPTION_BYTES
from tunebook.views import style
from tunebook.views.gallery import NOT_SAMPLED, Card, Gallery, Heading, Media, Row
from tunebook.views.markup import words
from tunebook.views.page import Page

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument

PAGE, _COLUMNS = 6, 8
_MOST_ROWS = 200  # in one file


def varying(grid: GridRequest) -> list[str]:
    """Returns the axes that have several values, the best for columns first."""
    order = ("step", "strength", "seed", "prompt")
    return [name for name in order if len(grid.axes[name]) > 1] or ["step"]


def describe(cell: Cell, names: Sequence[str] = Cell._fields) -> str:
    labels = {
        "prompt": cell.prompt,
        "step": f"step {cell.step:,}" if cell.step else "base model",
        "seed": f"seed {cell.seed}",
        "strength": f"strength {cell.strength:g}",
    }
    return ", ".join(filter(None, (labels[name] for name in names)))


def rows(grid: GridRequest, across: str) -> list[list[Cell]]:
    """Returns the cells in rows, along each of which only the axis `across` changes."""
    groups: dict[tuple[object, ...], list[Cell]] = {}
    for cell in grid.cells:
        shared_values = tuple(getattr(cell, name) for name in _other_axes(grid, across))
        groups.setdefault(shared_values, []).append(cell)
    return [
        cells[start : start + _COLUMNS]
        for cells in groups.values()
        for start in range(0, len(cells), _COLUMNS)
    ]


def _other_axes(grid: GridRequest, across: str) -> list[str]:
    """Returns the axes that name a row. A strength that is always 1 goes without saying."""
    unnamed = (across, "strength") if grid.strengths == (1,) else (across,)
    return [name for name in Cell._fields if name not in unnamed]


def grid_gallery(
    run: RunReader, grid: GridRequest, across: str, shown: Sequence[Sequence[Cell]]
) -> Gallery:
    """Returns some of a grid's `rows`. A row has headings if they differ from those above it."""
    listed, above = [], None
    for cells in shown:
        headings = [Heading(describe(cell, [across])) for cell in cells]
        cards = [Card([_sample(run, grid, cell)], label=describe(cell)) for cell in cells]
        label = describe(cells[0], _other_axes(grid, across))
        listed.append(Row(cards, label, () if headings == above else headings))
        above = headings
    return Gallery(f"Samples: along a row, only the {across} changes", listed)


def _sample(run: RunReader, grid: GridRequest, cell: Cell) -> Media:
    try:
        still = sampling.read_still(run, grid, cell)
        mp4 = (
            samples.read_mp4_bytes(sampling.cell_path(run, grid, cell, ".mp4"))
            if run.config.fps
            else b""
        )
    except DamagedError:
        return NOT_SAMPLED
    return Media(still, None, mp4)


def write_grid(run: RunReader, grid: GridRequest, out: Path) -> Path:
    across = varying(grid)[0]
    if out.suffix.lower() != ".png":
        raise TunebookError(f"{out}: a grid is written as a PNG; end the name with .png")
    if len(all_rows := rows(grid, across)) > _MOST_ROWS:
        raise TunebookError(f"{out}: one picture takes {_MOST_ROWS} rows, not {len(all_rows):,}")
    refuse_among_data(out, run.record)
    atomic.write(out, style.png(grid_gallery(run, grid, across, all_rows).figure()))
    return out


_GRID = "Grid"
_FIELDS = ("Prompts", "Steps", "Seeds", "Strengths")
_EXAMPLES = {
    "Steps": " It takes a list such as “0, 500, best”, or a range such as “200-800”.",
    "Seeds": " It takes a list such as “0, 7”, or a range such as “0-3”.",
    "Strengths": " It takes a list such as “0.5, 1”, or a range such as “0-1”.",
}


def grid_viewer(run: RunReader, first: GridRequest | None = None) -> "Instrument":
    """Returns a viewer that opens on `first`, or else on the run's newest grid."""
    from tunebook.views.instrument import Instrument, code_for, shared

    run.require(isinstance(run.record, DiffusionRecord), "sample grids or scores")
    title, code = f"Sample grids of {run.folder.name}", code_for("explore.samples", run.folder)
    build = partial(_show, run=run, first=first)
    name = "grids", first.model_dump_json() if first else None
    viewer = shared(name, [run], lambda: Instrument(title, build, lambda: [run.folder], code=code))
    viewer.set_value(_GRID, "")
    return viewer


def _show(page: Page, run: RunReader, first: GridRequest | None) -> None:
    known = sampling.stored_requests(run)[::-1]
    if first and first not in known:
        known.append(first)
    offered = {_name(candidate, at): candidate for at, candidate in enumerate(known, 1)}
    if not offered:
        page.add(words("p", "No grid has been drawn yet. Fill in these fields, and press Draw."))
        _offer_drawing(page, run, None)
        return
    opening = (name for name, candidate in offered.items() if candidate == first)
    with page.row():
        grid = page.select(_GRID, offered, next(opening, list(offered)[-1]))
        across = page.select("Across", {name: name for name in varying(grid)})
        all_rows, request = rows(grid, across), grid.model_dump_json()
        shown = style.paged(all_rows, page.pager(len(all_rows), PAGE, (request, across)), PAGE)
    key = (
        request,
        across,
        *((cell, stamp(sampling.cell_path(run, grid, cell))) for row in shown for cell in row),
    )
    gallery = partial(grid_gallery, run, grid, across, shown)
    page.show("samples", key, lambda: gallery().html())
    page.save(key, lambda: gallery().figure())
    _offer_drawing(page, run, grid)


def _name(grid: GridRequest, number: int) -> str:
    prompts = style.shorten(" | ".join(grid.prompts), 45)
    return f"{number}. {counted(len(grid.cells), 'sample')}" + (f": {prompts}" if prompts else "")


def _offer_drawing(page: Page, run: RunReader, like: GridRequest | None) -> None:
    """Adds fields for another grid. One that is left empty is as in the grid that is shown."""
    if not run.checkpoints():
        return
    usual = dict(zip(_FIELDS, like.axes.values(), strict=True)) if like else {}
    typed: dict[str, str] = {}

    def add_field(label: str, separator: str) -> None:
        placeholder = separator.join(map(str, usual.get(label, ())))
        typed[label] = page.text(label, placeholder=placeholder)

    def draw() -> None:
        axes = {
            label.lower(): values or usual.get(label)
            for label, values in _read_fields(run, typed).items()
        }
        settings = sampling.as_settings(like.look) if like else {}
        grid = sampling.draw_grid(run, axes, settings, progress=False)
        known = sampling.stored_requests(run)[::-1]
        page.values[_GRID] = _name(grid, known.index(grid) + 1)

    if sampling.reads_text(sampling.diffusion_record(run)):
        with page.row():
            add_field(_FIELDS[0], " | ")
    with page.row():
        for label in _FIELDS[1:]:
            add_field(label, ", ")
        tip = (
            "Load the model, and draw every combination. Put | between prompts. Numbers may be a "
            "list, such as 0, 5, or a range, such as 0-3"
        )
        page.button("Draw", draw, tip, is_primary=True, is_slow=True)


def _read_fields(run: RunReader, typed: Mapping[str, str]) -> dict[str, Sequence[object]]:
    """Returns each field's values by its label, or raises with a line for each faulty field."""
    readers: dict[str, Callable[[str], Sequence[object]]] = {
        "Prompts": _prompts,
        "Steps": partial(_steps, run),
        "Seeds": _seeds,
        "Strengths": _strengths,
    }
    values: dict[str, Sequence[object]] = {}
    faults = []
    for label, text in typed.items():
        try:
            values[label] = readers[label](text)
        except ValueError as error:
            faults.append(f"{label}: {error}.{_EXAMPLES.get(label, '')}")
    if faults:
        raise TunebookError("\n".join(faults))
    return values


def _prompts(text: str) -> list[str]:
    prompts = [prompt.strip() for prompt in text.split("|") if prompt.strip()]
    if any(len(prompt) > MAX_CAPTION_BYTES for prompt in prompts):
        raise ValueError(f"one is longer than the limit of {MAX_CAPTION_BYTES:,} letters")
    return prompts


def _steps(run: RunReader, text: str) -> list[int]:
    """Returns the steps that a text names. A range gives the checkpoints that lie in it."""
    saved = {0, *run.checkpoints()}

    def best(_: re.Match[str]) -> str:
        if (step := run.best_step()) is None:
            raise ValueError("no checkpoint is the best, since none has been evaluated")
        return f" {step} "

    steps = whole_numbers(re.sub(r"(?i)\bbest\b", best, text), sampling.MOST_CELLS, saved)
    # The samples of a checkpoint that has been pruned can still be shown.
    known = saved.union(*(grid.steps for grid in sampling.stored_requests(run)))
    for step in steps:
        if step not in known:
            nearest = sorted(sorted(saved, key=lambda other: abs(other - step))[:3])
            listed = ", ".join(map(str, nearest))
            raise ValueError(f"there is no checkpoint at step {step}; the nearest are {listed}")
    return steps


def _seeds(text: str) -> list[int]:
    return whole_numbers(text, sampling.MOST_CELLS)


def _strengths(text: str) -> list[float]:
    strengths = decimals(text)
    if any(abs(strength) > MAX_FACTOR for strength in strengths):
        raise ValueError(f"one is beyond the limit of {MAX_FACTOR:,.0f}")
    return strengths
