"""The batch viewer, the loss explorer that opens it, and the ranking of examples."""

from functools import cache, partial

from tunebook.runs.reader import RunReader
from tunebook.views import ranking as ranking_view
from tunebook.views import style
from tunebook.views.markup import image
from tunebook.views.panels import batch_view, panels_of, plot_batch
from tunebook.views.ranks import ranking
from tunebook.views.training import training_charts, training_figure
from tunebook.widgets.branching import Brancher, offer_without, show_branching
from tunebook.widgets.page import Page

BATCH = "Batch of step"
_WINDOWS = {"automatic": None} | {f"{n:,} steps": n for n in (5, 20, 100, 1000, 10_000)}


def show_batch(
    page: Page, run: RunReader, is_saved: bool = True, start: Brancher | None = None
) -> None:
    """With `start`, it offers a branch from the step."""
    view, table = batch_view(run), run.log.table()
    with page.row():
        step = page.step(BATCH, table["step"])
        number = page.pager(table["example"].shape[1], view.page_size)
    if start:
        show_branching(page, run, step, start)
    if step is None:
        return
    # After the log is cut, the same step may hold other examples.
    key, batch = (run.folder, run.log.position()[0], step, number), cache(lambda: run.batch(step))

    def html() -> str:
        shown = run, batch(), number
        if view.cards:
            return view.cards(*shown) + view.players(*shown)
        figure = image(view.figure(*shown), f"The batch of step {step}")
        return figure + view.players(*shown) + view.table(*shown)

    page.show("batch", key, html)
    if is_saved:
        page.save(key, partial(plot_batch, run, step, number))


def show_loss(page: Page, run: RunReader, start: Brancher) -> None:
    with page.row():
        window, log = page.select("Smoothing", _WINDOWS), page.checkbox("log scale")
    key = run.log.position(), window, log
    make = partial(training_charts, run, smoothing=window, log=log)
    pick, hidden = BATCH if run.kind.batch else None, tuple(page.hidden_lines())
    zoom = page.charts("Steps", key, make, look="tb-first-wide", pick=pick)
    page.save((key, zoom, hidden), lambda: training_figure(make(*zoom), hidden))
    if run.kind.batch:
        show_batch(page, run, start=start)


def show_ranking(page: Page, run: RunReader, start: Brancher) -> None:
    with page.row():
        stretch = page.stretch(run.log.last_step())
        order = page.select("Show", {k: k for k in ("hardest first", "easiest first", "flagged")})
        key = run.log.position(), stretch
        ranks = page.cached("ranks", key, lambda: ranking(run, *stretch))
        chosen = [rank for rank in ranks if rank.flags or order != "flagged"]
        chosen = chosen[::-1] if order == "easiest first" else chosen
        number = page.pager(len(chosen), ranking_view.PAGE, of=order)
    shown = run, ranks, chosen, number
    listed = style.paged(chosen, number, ranking_view.PAGE)
    offers, buttons = panels_of(run).offers(run, [rank.index for rank in listed]), {}
    for rank in listed:
        without = {"Train without": offer_without(run, rank, start)} if rank.flags else {}
        buttons[rank.index] = page.inline_buttons(
            rank.path, {**without, **offers.get(rank.index, {})}
        )
    table = partial(ranking_view.ranking_table, *shown, buttons)
    page.show("ranking", (key, order, number, *buttons.values()), table)
    page.save((key, order, number), partial(ranking_view.ranking_figure, *shown))
