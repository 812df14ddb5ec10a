"""What did a change do? Two runs on the same draws: their samples, and each example's loss."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from tunebook.adapters.diff import diff
from tunebook.errors import TunebookError
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.samples import Still
from tunebook.views import gallery, style
from tunebook.views.adapters import heat_figure, heat_maps, heat_table
from tunebook.views.comparison import Pair, differences, margin, pair
from tunebook.views.job_views import views_of, words_of
from tunebook.views.markup import tag, words
from tunebook.views.page import Page
from tunebook.views.samples import row_name, whole_stills

PAGE, _MOST_SAMPLES = 12, 6


class Shift(NamedTuple):
    """How one example's loss differs in the second run, as a share of the first's."""

    index: int  # type: ignore[assignment]
    name: str
    change: float
    margin: float  # half of a 95% interval; not finite for an example that was seen once
    is_left_out: bool


def require_pair(a: RunReader, b: RunReader) -> Pair:
    if (both := pair(a, b)) is None:
        raise TunebookError(
            f"{a.folder} and {b.folder.name} have no steps on the same examples and noise; give a "
            "run and its branch, or two runs that have the same data and seed"
        )
    return both


def shifts(a: RunReader, b: RunReader) -> list[Shift]:
    """Compares the later half of the steps since the runs parted. The largest change is first."""
    rows = [each[len(each) // 2 :] for each in require_pair(a, b).rows]
    ours, theirs = (r.log.table()["example_loss"][at] for r, at in zip((a, b), rows, strict=True))
    drawn = a.log.table()["example"][rows[0]].astype(int).ravel()
    indices, which, counts = np.unique(drawn, return_inverse=True, return_counts=True)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(which, values.ravel(), len(indices)) / counts

    usual = means(np.abs(ours)).clip(1e-12)
    change = means(theirs - ours) / usual
    left = (theirs - ours).ravel() - change[which] * np.abs(ours).ravel()
    deviation = np.sqrt(means(left**2) * counts / np.maximum(counts - 1, 1)) / usual
    margins = np.where(counts > 1, margin(deviation, counts), np.inf)
    names = a.require(a.kind.names, "record of its examples")(a, indices.tolist())
    without = set(a.record.without) ^ set(b.record.without)
    out = {index for name in without for index in b.record.indices_of(name)}
    found = zip(indices.tolist(), change.tolist(), margins.tolist(), strict=True)
    every = [Shift(at, names[at], *rest, at in out) for at, *rest in found if at in names]  # type: ignore[call-arg]
    return sorted(every, key=lambda each: (not each.is_left_out, -abs(each.change)))


def side_by_side(a: RunReader, b: RunReader) -> tuple[int, list[tuple[Still, Still]]]:
    """Returns the latest step that both have samples of, and those of the same request."""
    step = max(set(a.sample_steps()) & set(b.sample_steps()), default=0)
    both = zip(whole_stills(a, step), whole_stills(b, step), strict=False)
    return step, [each for each in both if each[0][:2] == each[1][:2]][:_MOST_SAMPLES]


def headline(a: RunReader, b: RunReader) -> str:
    said = (f"{key} {own[1]}" for key, own in differences([a, b]).items())
    return f"{b.folder.name} beside {a.folder.name}: {', '.join(said) or 'the same settings'}"


def _title(a: RunReader, b: RunReader) -> str:
    return f"Each {words_of(a).example}'s loss in {b.folder.name}: above zero, it is fitted worse"


def _note(each: Shift) -> str:
    half = f" ± {each.margin:.1%}" if np.isfinite(each.margin) else ", seen once"
    return f"{each.change:+.1%}{half}" + " (left out)" * each.is_left_out


def plot_effect(a: RunLike, b: RunLike, page: int = 1) -> Figure:
    """Draws two runs' samples on the same seeds, and how each example's loss differs in `b`."""
    a, b = as_run(a), as_run(b)
    shown, (step, samples) = style.paged(shifts(a, b), page, PAGE), side_by_side(a, b)
    top, height = 0.75 + 3.05 * bool(samples), 0.3 * max(len(shown), 2)
    figure = style.figure(top + height + 0.6, layout="none")
    style.heading(figure, style.shorten(headline(a, b), 100))
    if samples:
        axes = style.placed(figure, 1.2, 0.65, 7.6, 2.5)
        for x, both in enumerate(samples):
            for y, still in enumerate(both):
                style.cell(axes, still.content, x, y)
        style.frameless(axes)
        axes.set(xlim=(-0.5, _MOST_SAMPLES - 0.5), ylim=(1.5, -0.5))
        axes.set_title(f"Samples at step {step:,}", loc="left", fontsize=10)
        names = [row_name(each[0], 20, 1, "seed") for each in samples]
        axes.set_xticks(range(len(samples)), names, **style.literal(8))
        axes.set_yticks(
            [0, 1], [style.wrap(r.folder.name, 14, 3) for r in (a, b)], **style.literal()
        )
    axes = style.placed(figure, 3.4, top, 5.3, height)
    for y, each in enumerate(shown):
        colour, half = style.WARNING if each.is_left_out else style.BLUE, each.margin * 100
        axes.errorbar(
            each.change * 100, y, xerr=half if np.isfinite(half) else 0, fmt="o", c=colour
        )
    axes.axvline(0, color=style.GREY)
    style.chart(axes, "", "change in loss, in percent, with a 95% interval", "")
    axes.set_title(style.shorten(_title(a, b), 80), loc="right", **style.literal(10))
    labels = [f"{style.shorten(each.name, 22)}: {_note(each)}" for each in shown]
    axes.set_yticks(range(len(shown)), labels, **style.literal(8))
    axes.set_ylim(max(len(shown), 2) - 0.5, -0.5)
    return figure


def samples_html(a: RunReader, b: RunReader) -> str:
    step, samples = side_by_side(a, b)
    cells = []
    for side, run in enumerate((a, b)):
        cells.append(words("div.tb-request", run.folder.name))
        for still in (both[side] for both in samples):
            name = f"{run.folder.name}: {row_name(still, 200, 1, 'seed')}"
            cells.append(gallery.enlargeable(gallery.content(still.content, 384), name))
    grid = tag("div.tb-gallery.tb-grid", *cells, style=f"--columns: {len(samples)}")
    title = words("h4", f"Samples at step {step:,}: each column has one seed")
    return title + grid if samples else words("p", "They have no samples of the same step.")


def shifts_html(a: RunReader, b: RunReader, shown: Sequence[Shift]) -> str:
    if not shown:
        return words("p", "They have the same losses so far.")
    thumbnails = views_of(a).thumbnails(a, [each.index for each in shown])
    ends = [each.change + way * min(each.margin, 1) for each in shown for way in (-1, 1)]
    low, high = min(0, *ends) - 1e-9, max(0, *ends) + 1e-9

    def left(value: float) -> str:
        return f"{0.03 + 0.94 * (value - low) / (high - low):.1%}"

    rows = []
    for at, each in enumerate(shown):
        own = thumbnails.get(each.index, "")
        picture = "" if isinstance(own, str) else gallery.picture(own, 256)
        marks = f"--one: {left(0)}; --low: {left(ends[2 * at])}; --high: {left(ends[2 * at + 1])}"
        bar = tag("div.tb-interval", tag("i"), style=f"{marks}; --ratio: {left(each.change)}")
        text = words("div.tb-text", style.shorten(own, 200) if isinstance(own, str) else "")
        cells = (
            tag("td.tb-thumbnail", picture and gallery.enlargeable(picture, each.name)),
            tag("td", words("b", each.name), text),
            words("td.tb-number", _note(each)),
            tag("td", bar, style="width: 40%"),
        )
        rows.append(tag("tr" + ".tb-flagged" * each.is_left_out, *cells))
    return words("h4", _title(a, b)) + tag("table.tb-table.tb-gallery", *rows)


def show_effect(page: Page, a: RunReader, b: RunReader) -> None:
    key = a.log.position(), b.log.position(), *(tuple(r.sample_steps()[-1:]) for r in (a, b))
    page.add(words("h4", headline(a, b)))
    if not a.log.last_step() or not b.log.last_step():
        raise TunebookError("There are no steps yet")
    every = page.cached("shifts", key, partial(shifts, a, b))
    page.show("samples", key, partial(samples_html, a, b))
    with page.row():
        number = page.pager(len(every), PAGE)
    shown = style.paged(every, number, PAGE)
    page.show("losses", (key, number), partial(shifts_html, a, b, shown))
    page.save((key, number), partial(plot_effect, a, b, number))
    step = max(a.checkpoints().keys() & b.checkpoints().keys(), default=0)
    if step and a.kind.has_adapter:
        saved = tuple(stamp(run.checkpoints()[step]) for run in (a, b))
        heat = page.cached("heat", saved, lambda: heat_maps(diff(a.adapter(step), b.adapter(step))))
        page.show("heat table", saved, lambda: heat_table(heat, None))
        page.save(saved, partial(heat_figure, heat))
    elif a.kind.has_adapter:
        page.add(words("p", "They have no checkpoint of the same step, to compare their weights."))
