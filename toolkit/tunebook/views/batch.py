"""What a job adds to the views that every run has, and the figures that only a job can draw."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.training.streams import Floats
from tunebook.views import style
from tunebook.views.branching import Brancher, show_branching
from tunebook.views.job_views import BatchView, views_of
from tunebook.views.markup import image
from tunebook.views.page import Page


def plot_batch(run: RunLike, step: int, page: int = 1) -> Figure:
    """Draws a page of a step's examples as the model got them, with their losses."""
    run = as_run(run)
    return batch_view(run).figure(run, run.batch(step), page)


def batch_view(run: RunReader) -> BatchView:
    return run.require(views_of(run).batch, "record of its batches")


BATCH = "Batch of step"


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


_MOST_BARS = 12


def moment_figure(
    step: int, examples: Sequence[str], losses: Floats, norms: Floats, layers: Mapping[str, float]
) -> Figure:
    figure = style.figure(1.3 + 0.22 * min(max(len(examples), len(layers)), _MOST_BARS))
    style.heading(figure, f"Before step {step:,}: the longest bars pull hardest on the weights")
    left, right = figure.subplots(1, 2)
    rows = zip(examples, losses, strict=True)
    named = [f"{style.shorten(name, 22)}, loss {loss:.3g}" for name, loss in rows]
    _bars(left, "By example", named, norms)
    short = [name if len(name) <= 42 else f"…{name[-41:]}" for name in layers]
    _bars(right, "By layer", short, np.array(list(layers.values()), np.float32))
    return figure


def _bars(axes: Axes, title: str, names: Sequence[str], norms: Floats) -> None:
    is_bad = ~np.isfinite(norms)
    order = np.argsort(-np.where(is_bad, np.inf, norms), kind="stable")[:_MOST_BARS]
    bars = axes.barh(range(len(order)), np.where(is_bad, 0, norms)[order], color=style.BLUE)
    axes.bar_label(bars, ["not finite" * int(is_bad[at]) for at in order], color=style.WARNING)
    part = f": the largest {len(order)} of {len(norms):,}" * (len(order) < len(norms))
    style.chart(axes, title + part, "norm of the gradient", "")
    axes.set_yticks(range(len(order)), [names[at] for at in order], **style.literal(8))
    axes.set(ylim=(max(len(order), 4) - 0.5, -0.5), xlim=(0, None))
