"""Which example hurts?"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from tunebook.errors import counted
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import gallery, style
from tunebook.views.markup import tag, words
from tunebook.views.panels import panels_of, words_of
from tunebook.views.ranks import Rank, ranking

PAGE = 12


def plot_ranking(
    run: RunLike, page: int = 1, *, first_step: int | None = None, last_step: int | None = None
) -> Figure:
    """Draws twelve examples a page, hardest first."""
    run = as_run(run)
    ranks = ranking(run, first_step, last_step)
    return ranking_figure(run, ranks, ranks, page)


def ranking_figure(
    run: RunReader, ranks: Sequence[Rank], chosen: Sequence[Rank], page: int
) -> Figure:
    """Draws a page of `chosen`, on the scale of all `ranks`."""
    shown = style.paged(chosen, page, PAGE)
    height = 0.5 * max(len(shown), 1)
    figure = style.figure(1.2 + height, layout="none")
    style.heading(figure, _title(run))
    if not shown:
        style.nothing_yet(figure, "Nothing is flagged" if ranks else "No steps yet")
        return figure
    style.subheading(figure, f"{style.page_words(chosen, page, PAGE)}; {_hint(run, ranks)}")
    names, axes = (style.placed(figure, x, 0.6, w, height) for x, w in ((0.05, 4), (4.2, 4.65)))
    style.frameless(names)
    names.set(xlim=(-0.5, 7.5), ylim=(len(shown) - 0.5, -0.5), autoscale_on=False)
    thumbnails = panels_of(run).thumbnails(run, [rank.index for rank in shown])
    places = {rank.index: place for place, rank in enumerate(ranks, 1)}
    for y, rank in enumerate(shown):
        thumbnail = thumbnails.get(rank.index)
        title = f"{places[rank.index]}. {style.shorten(rank.path, 40)}"
        note = _note(rank)
        colour, ink = (style.WARNING, style.WARNING) if rank.flags else (style.BLUE, "#555555")
        if isinstance(thumbnail, str):
            names.text(-0.4, y - 0.18, title, **style.literal())
            names.text(7.3, y - 0.18, note, color=ink, ha="right", **style.literal(8))
            names.text(-0.4, y - 0.1, style.wrap(thumbnail, 66, 2), va="top", **style.literal(7.5))
        else:
            names.text(0.65, y - 0.06, title, **style.literal())
            names.text(0.65, y + 0.3, note, color=ink, **style.literal(8))
        if isinstance(thumbnail, np.ndarray):
            style.show(names, thumbnail, 0, y)
        axes.plot([rank.low, rank.high], [y, y], color=colour)
        axes.plot(rank.ratio, y, "D" if rank.flags else "o", color=colour)
        axes.text(rank.ratio, y - 0.17, f"{rank.ratio:.2f}×", ha="center", fontsize=8)
    axes.axvline(1, color=style.GREY)
    style.chart(axes, "", _axis_label(run), "")
    low, high = _limits(ranks)
    axes.set(xscale="log", xlim=(low, high), ylim=names.get_ylim(), yticks=[])
    marks = (1, 1.5, 2, 3, 5, 7) if high / low < 20 else (1, 3)
    axes.xaxis.set(major_locator=LogLocator(subs=marks), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    return figure


def ranking_table(
    run: RunReader,
    ranks: Sequence[Rank],
    chosen: Sequence[Rank],
    page: int,
    buttons: Mapping[int, str],
) -> str:
    """Returns what `ranking_figure` draws, as HTML, with any buttons by the example's index."""
    if not (shown := style.paged(chosen, page, PAGE)):
        return words("p", "Nothing is flagged" if ranks else "No steps yet")
    thumbnails = panels_of(run).thumbnails(run, [rank.index for rank in shown])
    places = {rank.index: place for place, rank in enumerate(ranks, 1)}
    low, high = _limits(ranks)

    def left(ratio: float) -> str:
        return f"{math.log(ratio / low) / math.log(high / low):.1%}"

    rows = [tag("tr", tag("th", colspan=2), words("th", _axis_label(run), colspan=2))]
    for rank in shown:
        picture = text = ""
        if isinstance(thumbnail := thumbnails.get(rank.index), str):
            text = words("div.tb-text", style.shorten(thumbnail, 300))
        elif thumbnail is not None:
            picture = gallery.enlargeable(gallery.picture(thumbnail, 256), rank.path)
        name = words("b", f"{places[rank.index]}. {rank.path}")
        marks = f"--one: {left(1)}; --low: {left(rank.low)}; --high: {left(rank.high)}; "
        bar = tag(
            "div.tb-interval",
            tag("i"),
            style=f"{marks}--ratio: {left(rank.ratio)}",
            data_tip=f"{rank.low:.2f}× to {rank.high:.2f}×, seen {counted(rank.seen, 'time')}",
        )
        cells = (
            tag("td.tb-thumbnail", picture),
            tag("td", name, words("div.tb-flags", _note(rank)), text, buttons.get(rank.index, "")),
            words("td.tb-number", f"{rank.ratio:.2f}×"),
            tag("td", bar, style="width: 40%"),
        )
        rows.append(tag("tr" + ".tb-flagged" * bool(rank.flags), *cells))
    table = tag("table.tb-table.tb-gallery", *rows)
    return words("h4", _title(run)) + words("p", _hint(run, ranks)) + table


def _title(run: RunReader) -> str:
    said = words_of(run)
    return f"{said.example.capitalize()}s by loss{said.ranked}: look at both ends, and at flags"


def _hint(run: RunReader, ranks: Sequence[Rank]) -> str:
    return f"{sum(bool(rank.flags) for rank in ranks):,} flagged. {words_of(run).hard}"


def _axis_label(run: RunReader) -> str:
    return f"loss ÷ the median {words_of(run).example}'s, ± 2 standard errors"


def _note(rank: Rank) -> str:
    return ", ".join(rank.flags) or f"seen {counted(rank.seen, 'time')}"


def _limits(ranks: Sequence[Rank]) -> tuple[float, float]:
    low, high = min(0.7, *(rank.low for rank in ranks)), max(1.4, *(rank.high for rank in ranks))
    return low / 1.08, high * 1.08
