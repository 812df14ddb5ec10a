"""A grid of samples, labelled, as a figure and as HTML."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from matplotlib.figure import Figure

from tunebook.data import samples
from tunebook.diffusion import grids, sampling
from tunebook.diffusion.grids import Cell, Grid
from tunebook.errors import DamagedError, TunebookError, counted
from tunebook.runs import atomic
from tunebook.runs.atomic import stamp
from tunebook.runs.export import refuse_among_data
from tunebook.runs.reader import RunReader
from tunebook.views import gallery, style
from tunebook.views.markup import tag, words
from tunebook.views.page import Page

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument

PAGE, _COLUMNS = 6, 8
_MOST_ROWS = 200  # in one file


class Row(NamedTuple):
    label: str  # what its cells share
    cells: list[Cell]
    headings: list[str]  # none where the row above has the same


def varying(grid: Grid) -> list[str]:
    """Returns the axes that have several values, the best for columns first."""
    order = ("step", "strength", "seed", "prompt")
    return [name for name in order if len(grid.request.axes[name]) > 1] or ["step"]


def describe(cell: Cell, names: Sequence[str] = Cell._fields) -> str:
    said = {
        "prompt": cell.prompt,
        "step": f"step {cell.step:,}" if cell.step else "base model",
        "seed": f"seed {cell.seed}",
        "strength": f"strength {cell.strength:g}",
    }
    return ", ".join(filter(None, (said[name] for name in names)))


def rows(grid: Grid, across: str) -> list[Row]:
    others = [name for name in Cell._fields if name != across]
    if grid.request.strengths == (1,):
        others = [name for name in others if name != "strength"]
    groups: dict[tuple[object, ...], list[Cell]] = {}
    for cell in grid.cells:
        groups.setdefault(tuple(getattr(cell, name) for name in others), []).append(cell)
    return [
        Row(describe(some[0], others), some, [describe(cell, [across]) for cell in some])
        for cells in groups.values()
        for some in (cells[start : start + _COLUMNS] for start in range(0, len(cells), _COLUMNS))
    ]


def _headed(shown: Sequence[Row]) -> list[Row]:
    is_new = (not at or row.headings != shown[at - 1].headings for at, row in enumerate(shown))
    return [
        row if new else row._replace(headings=[]) for row, new in zip(shown, is_new, strict=True)
    ]


def _title(across: str) -> str:
    return f"Samples: along a row, only the {across} changes"


def grid_figure(grid: Grid, across: str, shown: Sequence[Row]) -> Figure:
    shown, slots = _headed(shown), max(6, *(len(row.cells) for row in shown))
    inch = 8.8 / slots  # the side of a cell, which is the unit of the axes
    line, lines = 0.17 / inch, 3 if across == "prompt" else 1
    height = sum(1 + 1.3 * line + lines * line * bool(row.headings) for row in shown)
    figure = style.figure(0.45 + inch * height, layout="none")
    style.heading(figure, _title(across))
    axes = style.placed(figure, 0.1, 0.35, 8.8, inch * height)
    style.frameless(axes)
    axes.set(xlim=(-0.5, slots - 0.5), ylim=(height, 0), autoscale_on=False)
    y = 0.0
    for row in shown:
        y += lines * line * bool(row.headings)
        for x, heading in enumerate(row.headings):
            axes.text(
                x, y, style.wrap(heading, 130 // slots, lines), ha="center", **style.literal()
            )
        y += 1.3 * line
        label = style.shorten(row.label, 130)
        axes.text(-0.48, y - 0.2 * line, label, color="#555555", **style.literal())
        for x, cell in enumerate(row.cells):
            try:
                style.show(axes, grid.still(cell), x, y + 0.5)
            except DamagedError:
                axes.text(x, y + 0.5, "not sampled", ha="center", color="#666666", fontsize=9)
        y += 1
    return figure


def write_grid(grid: Grid, out: Path) -> Path:
    across = varying(grid)[0]
    if out.suffix.lower() != ".png":
        raise TunebookError(f"{out}: a grid is written as a PNG; end the name with .png")
    if len(every := rows(grid, across)) > _MOST_ROWS:
        raise TunebookError(f"{out}: one picture takes {_MOST_ROWS} rows, not {len(every):,}")
    refuse_among_data(out, grid.run.record)
    atomic.write(out, style.png(grid_figure(grid, across, every)))
    return out


def grid_html(grid: Grid, shown: Sequence[Row]) -> str:
    count, parts = max(len(row.cells) for row in shown), list[str]()
    for row in _headed(shown):
        headings = [tag("div.tb-heading", words("div.tb-text", each)) for each in row.headings]
        parts += [tag("div.tb-request")] * bool(
            headings and parts
        ) + headings  # on a line of theirs
        parts += [words("div.tb-request", row.label), *(_sample(grid, each) for each in row.cells)]
    return tag("div.tb-gallery.tb-grid", *parts, style=f"--columns: {count}")


def _sample(grid: Grid, cell: Cell) -> str:
    with suppress(DamagedError):
        if grid.run.config.fps:
            inner = gallery.clip(samples.read_mp4_bytes(grid.path(cell, ".mp4")))
        else:
            inner = gallery.picture(grid.still(cell), None)
        return tag("div", gallery.enlargeable(inner, describe(cell)))
    return words("div.tb-missing", "not sampled")


_GRID = "Grid"
_FIELDS = ("Prompts", "Steps", "Seeds", "Strengths")


def grid_viewer(run: RunReader, first: Grid | None = None) -> "Instrument":
    """Returns a viewer that opens on `first`, or else on the run's newest grid."""
    from tunebook.views.instrument import Instrument, code_for, shared

    run.require(run.kind.has_grids, "sample grids or scores")
    title, code = f"Sample grids of {run.folder.name}", code_for("explore.samples", run.folder)
    build = partial(_show, run=run, first=first)
    name = "grids", first.request.model_dump_json() if first else None
    viewer = shared(name, [run], lambda: Instrument(title, build, lambda: [run.folder], code=code))
    viewer.set_value(_GRID, "")
    return viewer


def _show(page: Page, run: RunReader, first: Grid | None) -> None:
    known = grids.stored(run)[::-1]
    known += [first] if first and first.request not in [each.request for each in known] else []
    offered = {_name(each, at): each for at, each in enumerate(known, 1)}
    if not offered:
        page.add(words("p", "No grid has been drawn yet. Fill in these fields, and press Draw."))
        _offer_drawing(page, run, None)
        return
    opening = (name for name, each in offered.items() if first and each.request == first.request)
    with page.row():
        grid = page.select(_GRID, offered, next(opening, list(offered)[-1]))
        across = page.select("Across", {name: name for name in varying(grid)})
        every, asked = rows(grid, across), grid.request.model_dump_json()
        shown = style.paged(every, page.pager(len(every), PAGE, (asked, across)), PAGE)
    key = asked, across, *((cell, stamp(grid.path(cell))) for row in shown for cell in row.cells)
    page.add(words("h4", _title(across)), words("p", "Click a sample to enlarge it."))
    page.show("samples", key, partial(grid_html, grid, shown))
    page.save(key, partial(grid_figure, grid, across, shown))
    _offer_drawing(page, run, grid)


def _name(grid: Grid, number: int) -> str:
    prompts = style.shorten(" | ".join(grid.request.prompts), 45)
    return f"{number}. {counted(len(grid.cells), 'sample')}" + f": {prompts}" * bool(prompts)


def _offer_drawing(page: Page, run: RunReader, like: Grid | None) -> None:
    """Adds fields for another grid. One that is left empty is as in the grid that is shown."""
    if not run.checkpoints():
        return
    reads_text = sampling.reads_text(sampling.diffusion_record(run))
    usual = dict(zip(_FIELDS, like.request.axes.values(), strict=True)) if like else {}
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
            settings = sampling.as_settings(like.request.look) if like else {}
            grid = sampling.sample(run, axes, settings, progress=False)
            known = [each.request for each in reversed(grids.stored(run))]
            page.values[_GRID] = _name(grid, known.index(grid.request) + 1)

        tip = "Load the model, and draw every combination. Put | between prompts"
        page.button("Draw", draw, tip, is_primary=True, is_slow=True)


def _prompts(text: str) -> list[str]:
    return [each.strip() for each in text.split("|") if each.strip()]


def _numbers(text: str) -> list[str]:
    return text.replace(",", " ").split()
