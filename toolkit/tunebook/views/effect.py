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
from tunebook.views import gallery, style, table
from tunebook.views.adapters import heat_maps
from tunebook.views.gallery import Card, Gallery, Heading, Media
from tunebook.views.job_views import views_of, words_of
from tunebook.views.markup import words
from tunebook.views.page import Page
from tunebook.views.paired import Pair, margin, pair
from tunebook.views.samples import request_name, whole_stills
from tunebook.views.settings import differences
from tunebook.views.table import Axis, Table, thumbnail_of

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
    rows = [logged[len(logged) // 2 :] for logged in require_pair(a, b).rows]
    ours, theirs = (r.log.table()["example_loss"][at] for r, at in zip((a, b), rows, strict=True))
    drawn = a.log.table()["example"][rows[0]]
    ours, theirs, drawn = (padded[~np.isnan(padded)] for padded in (ours, theirs, drawn))
    drawn = drawn.astype(int)
    indices, which, counts = np.unique(drawn, return_inverse=True, return_counts=True)

    def means(values: np.ndarray) -> np.ndarray:
        return np.bincount(which, values.ravel(), len(indices)) / counts

    usual = means(np.abs(ours)).clip(1e-12)
    change = means(theirs - ours) / usual
    left = (theirs - ours).ravel() - change[which] * np.abs(ours).ravel()
    deviation = np.sqrt(means(left**2) * counts / np.maximum(counts - 1, 1)) / usual
    margins = np.where(counts > 1, margin(deviation, counts), np.inf)
    names = a.example_names(indices.tolist())
    without = set(a.record.without) ^ set(b.record.without)
    out = {index for name in without for index in b.record.indices_of(name)}
    found = zip(indices.tolist(), change.tolist(), margins.tolist(), strict=True)
    every = [Shift(at, names[at], *rest, at in out) for at, *rest in found if at in names]  # type: ignore[call-arg]
    return sorted(every, key=lambda shift: (not shift.is_left_out, -abs(shift.change)))


def headline(a: RunReader, b: RunReader) -> str:
    changes = (f"{key} {values[1]}" for key, values in differences([a, b]).items())
    return f"{b.folder.name} beside {a.folder.name}: {', '.join(changes) or 'the same settings'}"


def samples_side_by_side(a: RunReader, b: RunReader) -> Gallery:
    """Returns both runs' samples of the same requests, at the latest step that both have."""
    step = max(set(a.sample_steps()) & set(b.sample_steps()), default=0)
    pairs = zip(whole_stills(a, step), whole_stills(b, step), strict=False)
    matching = [pair for pair in pairs if pair[0][:2] == pair[1][:2]][:_MOST_SAMPLES]
    if not matching:
        return Gallery("Samples", [], "They have no samples of the same step.")
    names = [request_name(still[:2]) for still, _ in matching]
    rows = []
    for side, run in enumerate((a, b)):
        cards = [
            Card([Media(pair[side].content, 384)], label=f"{run.folder.name}: {name}")
            for name, pair in zip(names, matching, strict=True)
        ]
        headings = [] if side else [Heading(style.shorten(name, 60)) for name in names]
        rows.append(gallery.Row(cards, run.folder.name, headings))
    return Gallery(f"Samples at step {step:,}: each column has one seed", rows)


def shifts_table(a: RunReader, b: RunReader, shown: Sequence[Shift]) -> Table:
    title = f"Each {words_of(a).example}'s loss in {b.folder.name}: above zero, it is fitted worse"
    if not shown:
        return Table(title, [], "They have the same losses so far.")
    thumbnails, rows = views_of(a).thumbnails(a, [shift.index for shift in shown]), []
    for shift in shown:
        pictures, text = thumbnail_of(thumbnails.get(shift.index))
        if np.isfinite(shift.margin):
            half, precision = min(shift.margin, 1), f" ± {shift.margin:.1%}"
        else:
            half, precision = 0, ", seen once"
        rows.append(
            table.Row(
                shift.name,
                note="left out" if shift.is_left_out else "",
                text=text,
                pictures=pictures,
                result=f"{shift.change:+.1%}{precision}",
                value=100 * shift.change,
                interval=(100 * (shift.change - half), 100 * (shift.change + half)),
                is_flagged=shift.is_left_out,
            )
        )
    return Table(title, rows, axis=Axis("change in loss, in percent, with a 95% interval"))


def plot_effect(a: RunLike, b: RunLike, page: int = 1) -> Figure:
    """Draws two runs' samples on the same seeds, and how each example's loss differs in `b`."""
    a, b = as_run(a), as_run(b)
    return _figure(a, b, style.paged(shifts(a, b), page, PAGE))


def _figure(a: RunReader, b: RunReader, shown: Sequence[Shift]) -> Figure:
    sheet = style.Sheet()
    sheet.heading(headline(a, b))
    if (samples := samples_side_by_side(a, b)).rows:
        samples.draw(sheet)
    shifts_table(a, b, shown).draw(sheet)
    return sheet.finish()


def show_effect(page: Page, a: RunReader, b: RunReader) -> None:
    key = a.log.position(), b.log.position(), *(tuple(r.sample_steps()[-1:]) for r in (a, b))
    page.add(words("h4", headline(a, b)))
    if not a.log.last_step() or not b.log.last_step():
        raise TunebookError("There are no steps yet")
    every = page.cached("shifts", key, partial(shifts, a, b))
    page.show("samples", key, lambda: samples_side_by_side(a, b).html())
    with page.row():
        number = page.pager(len(every), PAGE)
    shown = style.paged(every, number, PAGE)
    page.show("losses", (key, number), lambda: shifts_table(a, b, shown).html())
    page.save((key, number), partial(_figure, a, b, shown))
    step = max(a.checkpoints().keys() & b.checkpoints().keys(), default=0)
    if step and a.record.HAS_ADAPTER:
        saved = tuple(stamp(run.checkpoints()[step]) for run in (a, b))
        heat = page.cached("heat", saved, lambda: heat_maps(diff(a.adapter(step), b.adapter(step))))
        page.show("heat table", saved, heat.html)
        page.save(saved, heat.figure)
    elif a.record.HAS_ADAPTER:
        page.add(words("p", "They have no checkpoint of the same step, to compare their weights."))
