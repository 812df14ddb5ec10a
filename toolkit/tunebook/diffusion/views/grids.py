"""What does it draw? A run's grids of samples, and the viewer that also draws new ones."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunebook.data import samples
from tunebook.diffusion import sampling
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.sampling import Cell, GridRequest
from tunebook.errors import DamagedError, TunebookError, counted
from tunebook.runs import atomic
from tunebook.runs.atomic import stamp
from tunebook.runs.export import refuse_among_data
from tunebook.runs.reader import RunReader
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
    reads_text = sampling.reads_text(sampling.diffusion_record(run))
    usual = dict(zip(_FIELDS, like.axes.values(), strict=True)) if like else {}
    axes: dict[str, Any] = {}

    def field(label: str, mark: str, split: Callable[[str], list[str]]) -> None:
        typed = page.text(label, placeholder=mark.join(map(str, usual.get(label, ()))))
        axes[label.lower()] = split(typed) or usual.get(label)

    if reads_text:
        with page.row():
            field(_FIELDS[0], " | ", _prompts)
    with page.row():
        for label in _FIELDS[1:]:
            field(label, ", ", _numbers)

        def draw() -> None:
            settings = sampling.as_settings(like.look) if like else {}
            grid = sampling.draw_grid(run, axes, settings, progress=False)
            known = sampling.stored_requests(run)[::-1]
            page.values[_GRID] = _name(grid, known.index(grid) + 1)

        tip = "Load the model, and draw every combination. Put | between prompts"
        page.button("Draw", draw, tip, is_primary=True, is_slow=True)


def _prompts(text: str) -> list[str]:
    return [prompt.strip() for prompt in text.split("|") if prompt.strip()]


def _numbers(text: str) -> list[str]:
    return text.replace(",", " ").split()
