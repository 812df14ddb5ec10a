"""The viewer of a run's sample grids, which also draws new ones."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tunebook.diffusion import grids, sampling
from tunebook.diffusion.grids import Grid
from tunebook.diffusion.views import grid as views
from tunebook.errors import counted
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunReader
from tunebook.views import style
from tunebook.views.markup import words
from tunebook.widgets.instrument import Instrument, code_for
from tunebook.widgets.page import Page
from tunebook.widgets.registry import shared

_GRID = "Grid"
_FIELDS = ("Prompts", "Steps", "Seeds", "Strengths")


def grid_viewer(run: RunReader, first: Grid | None = None) -> Instrument:
    """Returns a viewer that opens on `first`, or else on the run's newest grid."""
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
        across = page.select("Across", {name: name for name in views.varying(grid)})
        every, asked = views.rows(grid, across), grid.request.model_dump_json()
        shown = style.paged(every, page.pager(len(every), views.PAGE, (asked, across)), views.PAGE)
    key = asked, across, *((cell, stamp(grid.path(cell))) for row in shown for cell in row.cells)
    page.add(words("h4", views.title(across)), words("p", "Click a sample to enlarge it."))
    page.show("samples", key, partial(views.grid_html, grid, shown))
    page.save(key, partial(views.grid_figure, grid, across, shown))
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
