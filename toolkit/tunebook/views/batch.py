"""What did the model see at this step, and what is that step's gradient made of?"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.training.streams import Floats
from tunebook.views import style
from tunebook.views.branching import Brancher, show_branching
from tunebook.views.job_views import View, views_of
from tunebook.views.page import Page


def plot_batch(run: RunLike, step: int, page: int = 1) -> Figure:
    """Draws a page of a step's examples as the model got them, with their losses."""
    return batch_view(as_run(run), step, page).figure()


def batch_view(run: RunReader, step: int, page: int = 1) -> View:
    return require_batches(run)(run, *_batch_page(run, step, page))


def require_batches(run: RunReader) -> Callable[[RunReader, Any, Sequence[int]], View]:
    """Returns the job's function that shows a batch. It raises if the run keeps no batches."""
    return run.require(views_of(run).batch, "record of its batches")


def batch_title(step: int, shown: Sequence[int], total: int) -> str:
    """Returns words such as "Batch of step 3 (1-16 of 20)"."""
    part = f" ({shown[0] + 1}-{shown[-1] + 1} of {total})" if len(shown) < total else ""
    return f"Batch of step {step}{part}"


def _batch_page(run: RunReader, step: int, page: int) -> tuple[Any, Sequence[int]]:
    """Returns a step's batch, and the positions in it that are on this page."""
    batch = run.batch(step)
    return batch, style.paged(range(len(batch.losses)), page, views_of(run).batch_page_size)


BATCH = "Batch of step"


def show_batch(
    page: Page, run: RunReader, is_saved: bool = True, start: Brancher | None = None
) -> None:
    """Builds the batch viewer. With `start`, it offers a branch from the step."""
    describe, views, table = require_batches(run), views_of(run), run.log.table()
    with page.row():
        step = page.step(BATCH, table["step"])
        number = page.pager(table["example"].shape[1], views.batch_page_size)
    if start:
        show_branching(page, run, step, start)
    if step is None:
        return

    def html() -> str:
        batch, shown = _batch_page(run, step, number)
        return describe(run, batch, shown).html() + views.batch_players(run, batch, shown)

    # After the log is cut, the same step may hold other examples.
    key = run.folder, run.log.position()[0], step, number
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
    axes.bar_label(bars, ["not finite" if is_bad[at] else "" for at in order], color=style.WARNING)
    part = f": the largest {len(order)} of {len(norms):,}" if len(order) < len(norms) else ""
    style.chart(axes, title + part, "norm of the gradient", "")
    axes.set_yticks(range(len(order)), [names[at] for at in order], **style.literal(8))
    axes.set(ylim=(max(len(order), 4) - 0.5, -0.5), xlim=(0, None))
