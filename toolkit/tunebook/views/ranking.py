"""Which picture hurts?"""

from collections.abc import Sequence

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from tunebook.analysis import seen
from tunebook.analysis.ranking import Rank, ranking
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.views import style, words

PAGE = 12


def plot_ranking(
    run: RunLike, page: int = 1, *, first_step: int | None = None, last_step: int | None = None
) -> Figure:
    """Twelve pictures a page, hardest first, by their loss corrected for timestep."""
    run = as_run(run)
    ranks = ranking(run, first_step, last_step)
    return ranking_figure(run, ranks, ranks, page)


def ranking_figure(
    run: RunReader, ranks: Sequence[Rank], chosen: Sequence[Rank], page: int
) -> Figure:
    """A page of `chosen`, on the scale of all `ranks`."""
    shown = style.paged(chosen, page, PAGE)
    height = 0.5 * max(len(shown), 1)
    figure = style.figure(1.2 + height, layout="none")
    said = words.of(run)
    title = f"{said.file.capitalize()}s by loss{said.ranked}: look at both ends, and at flags"
    style.heading(figure, title)
    if not shown:
        style.nothing_yet(figure, "Nothing is flagged" if ranks else "No steps yet")
        return figure
    flagged = sum(bool(rank.flags) for rank in ranks)
    hint = f"{style.page_words(chosen, page, PAGE)}; {flagged:,} flagged. "
    hint += said.hard
    style.subheading(figure, hint)
    names, axes = (style.placed(figure, x, 0.6, w, height) for x, w in ((0.05, 4), (4.2, 4.65)))
    style.frameless(names)
    names.set(xlim=(-0.5, 7.5), ylim=(len(shown) - 0.5, -0.5), autoscale_on=False)
    files = seen.crop_files(run, [run._record().examples[rank.index] for rank in shown])
    places = {rank.index: place for place, rank in enumerate(ranks, 1)}
    for y, (rank, own) in enumerate(zip(shown, files, strict=True)):
        if look := seen.look(rank.path, own):
            style.show(names, look.thumbnail, 0, y)
        colour = style.WARNING if rank.flags else style.BLUE
        title = f"{places[rank.index]}. {style.shorten(rank.path, 40)}"
        names.text(0.65, y - 0.06, title, **style.literal())
        note = ", ".join(rank.flags) or f"seen {rank.seen:,} time{'s' * (rank.seen > 1)}"
        ink = style.WARNING if rank.flags else "#555555"
        names.text(0.65, y + 0.3, note, color=ink, **style.literal(8))
        axes.plot([rank.low, rank.high], [y, y], color=colour)
        axes.plot(rank.ratio, y, "D" if rank.flags else "o", color=colour)
        axes.text(rank.ratio, y - 0.17, f"{rank.ratio:.2f}×", ha="center", fontsize=8)
    axes.axvline(1, color=style.GREY)
    style.chart(axes, "", f"loss ÷ the median {said.file}'s, ± 2 standard errors", "")
    low, high = min(0.7, *(rank.low for rank in ranks)), max(1.4, *(rank.high for rank in ranks))
    axes.set(xscale="log", xlim=(low / 1.08, high * 1.08), ylim=names.get_ylim(), yticks=[])
    marks = (1, 1.5, 2, 3, 5, 7) if high / low < 20 else (1, 3)
    axes.xaxis.set(major_locator=LogLocator(subs=marks), minor_locator=NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    return figure
