"""Is it learning? Every curve, over any stretch of a run."""

import numbers
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.errors import TunebookError
from tunebook.runs.metrics import CURVES, Curve
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import chart, style
from tunebook.views.batch import BATCH, show_batch
from tunebook.views.branching import Brancher
from tunebook.views.chart import Chart, Line, around, between, decimate, peaks, smoothed, window_for
from tunebook.views.job_views import views_of, words_of
from tunebook.views.markup import words
from tunebook.views.page import Page


def plot_loss(run: RunLike) -> Figure:
    """Draws the loss on fixed examples, which shows progress, beside the noisier training loss."""
    figure = style.figure(3)
    charts = loss_charts(as_run(run))
    for place, curves in enumerate(charts, 1):
        chart.draw(figure.add_subplot(1, len(charts), place), curves)
    return figure


def loss_charts(run: RunReader, first: int | None = None, last: int | None = None) -> list[Chart]:
    """Returns the charts of the dashboard, which leave some room for the steps to come."""
    done = max(run.log.last_step(), 1)
    span = first or 0, last or min(run.config.steps or done, max(2 * done, 10))
    charts = [training_chart(run, first, last)]
    if is_measured(run, *CURVES):
        charts.insert(0, fixed_chart(run, first, last))
    if run.config.metric not in (None, *CURVES) and run.log.named():  # it is judged by one of these
        charts.append(_metrics_chart(run, first, last))
    return [replace(curves, span=span, marks=marks_of(run)) for curves in charts]


def is_measured(run: RunReader, *curves: str) -> bool:
    """Returns whether a run has a point of one of these curves, or is about to measure its first.
    Otherwise their chart would be empty axes."""
    if any(len(run.log.curve(name)[0]) for name in curves):
        return True
    return run.config.evaluate_every != 0 and not run.log.last_step()


def unmeasured_hint(run: RunReader) -> str:
    """Returns HTML that says why there is no chart of the fixed loss, if it is turned off."""
    if run.config.evaluate_every != 0 or is_measured(run, *CURVES):
        return ""
    reason = f"evaluate_every is 0, so there is no chart of the loss on {words_of(run).fixed}."
    return words("p.tb-hint", reason)


def marks_of(run: RunReader) -> list[tuple[float, str]]:
    """Returns the steps after which the run's code or data changed, for its charts."""
    return sorted(run.record.changes.items())


def cuts_of(run: RunReader, steps: NDArray[Any]) -> list[int]:
    """Returns the rows of a curve that come first after each such change."""
    return [int(np.searchsorted(steps, step, "right")) for step in run.record.changes]


def fixed_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    terms, lines, changes = words_of(run), [], run.record.changes
    for name, key, colour, marker in (
        (f"training {terms.example}s", "fixed_loss", style.BLUE, "o"),
        (f"held-out {terms.example}s", "held_out_loss", style.VERMILION, "s"),
    ):
        steps, losses = run.log.curve(key)
        rows = around(steps, first, last)
        points = decimate(steps[rows], losses[rows])
        # Across a change of the code or the data, a rise or a fall says nothing of learning.
        is_mixed = any(points[0][0] <= at < points[0][-1] for at in changes if len(points[0]))
        readout: Literal["last", "change"] = "last" if is_mixed else "change"
        lines.append(Line(name, *points, colour, marker=marker, readout=readout))
    baselines = views_of(run).baselines(run)
    levels = {f"{name}: {level:.3g}": level for name, level in baselines.items()}
    return Chart(
        f"Loss on {terms.fixed}: falling means learning", "step", terms.loss, lines, levels
    )


def training_chart(
    run: RunReader, first: int | None, last: int | None, window: int | None = None, spikes: int = 0
) -> Chart:
    table, terms = run.log.table(), words_of(run)
    steps, losses = table["step"], table["loss"]
    rows = between(steps, first, last)
    window = window or window_for(rows.stop - rows.start)
    raw, mean = (
        decimate(steps[rows], losses[rows]),
        smoothed(steps, losses, window, rows, cuts_of(run, steps)),
    )
    ringed = peaks(steps[rows], losses[rows], spikes) if spikes else []
    lines = [
        Line("each step", *raw, style.GREY, marker=".", width=0.8, spikes=ringed),
        Line(f"mean of the last {window:,}", *mean, marker=""),
    ]
    hint = f"a ringed spike is often just {terms.spike}" if ringed else terms.training
    return Chart(f"Training loss: {hint}", "step", terms.loss, lines)


_PREFIX = re.compile("^(val|fixed|held_out)_")  # of a metric that an evaluation measured


def plot_training(
    run: RunLike,
    first_step: int | None = None,
    last_step: int | None = None,
    *,
    smoothing: int | None = None,
    log: bool = False,
) -> Figure:
    """Draws the raw, smoothed, fixed and held-out loss, the gradient norm, the learning rate, and
    the job's own chart, such as loss by timestep or the named metrics."""
    if smoothing is not None and not (isinstance(smoothing, numbers.Integral) and smoothing > 0):
        raise TunebookError(f"smoothing is a whole number of steps from 1 up, not {smoothing}")
    if first_step is not None and last_step is not None and first_step > last_step:
        raise TunebookError(f"first_step {first_step} comes after last_step {last_step}")
    return training_figure(training_charts(as_run(run), first_step, last_step, smoothing, log))


def training_figure(charts: Sequence[Chart], hidden: Collection[str] = ()) -> Figure:
    """Draws the first chart across the figure, and the others in pairs below it."""
    last = len(charts) - 1
    layout = [[0, 0], *([at, min(at + 1, last)] for at in range(1, last + 1, 2))]
    heights = [2.5, 2.3, 1.6][: len(layout)]
    figure = style.figure(0.8 + sum(heights))
    panels = figure.subplot_mosaic(layout, height_ratios=heights)  # type: ignore[arg-type]
    for axes, curves in zip(panels.values(), charts, strict=True):
        chart.draw(axes, replace(curves, lines=[e for e in curves.lines if e.name not in hidden]))
    return figure


def training_charts(
    run: RunReader, first: int | None, last: int | None, smoothing: int | None, log: bool
) -> list[Chart]:
    table = run.log.table()
    rows = between(table["step"], first, last)

    def column(key: str) -> Curve:
        return decimate(table["step"][rows], table[key][rows])

    charts = [replace(training_chart(run, first, last, smoothing, spikes=6), is_log=log)]
    if is_measured(run, *CURVES):
        charts.append(replace(fixed_chart(run, first, last), is_log=log))
    if loss_detail := views_of(run).loss_detail:
        charts.append(loss_detail(run, first, last))
    elif run.log.named():
        charts.append(_metrics_chart(run, first, last))
    if "grad_norm" in run.log.numbers():
        ringed = peaks(table["step"][rows], table["grad_norm"][rows], 3)
        line = Line("gradient norm", *column("grad_norm"), marker=".", width=1, spikes=ringed)
        limit = run.config.max_grad_norm
        levels = {f"clipped to {limit:g}": limit} if limit else {}
        title = "Gradient norm: spikes jolt the weights"
        charts.append(Chart(title, "step", "before clipping", [line], levels, is_log=log))
    rate = Line("learning rate", *column("learning_rate"), marker=".", width=1)
    title = "Learning rate: the size of each step"
    charts.append(Chart(title, "step", "rate", [rate], has_legend=False))
    span = first or 0, max(run.log.last_step() if last is None else last, (first or 0) + 1)
    marks = marks_of(run)
    return [replace(e, span=span, marks=marks) if e.x_label == "step" else e for e in charts]


def _metrics_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    curves, lines = run.log.named(), []
    names = list(dict.fromkeys(_PREFIX.sub("", name) for name in curves))
    for name, colour in zip(names, style.PALETTE, strict=False):
        for metric, dashes in ((name, "-"), (f"val_{name}", "--"), (f"held_out_{name}", "--")):
            if metric in curves:
                steps, values = curves[metric]
                rows = around(steps, first, last)
                points = decimate(steps[rows], values[rows])
                if len(steps) >= 60 and f"fixed_{metric}" in curves:  # it has a noisy point a step
                    window = window_for(rows.stop - rows.start)
                    points, metric = (
                        smoothed(steps, values, window, rows, cuts_of(run, steps)),
                        f"{metric}, mean of {window:,}",
                    )
                lines.append(Line(metric, *points, colour, dashes, marker=".", readout="last"))
    more = f" (first {len(style.PALETTE)})" if len(names) > len(style.PALETTE) else ""
    return Chart(f"Metrics{more}: dashed is held out", "step", "value", lines)


_WINDOWS = {"automatic": None} | {f"{n:,} steps": n for n in (5, 20, 100, 1000, 10_000)}


def show_loss(page: Page, run: RunReader, start: Brancher) -> None:
    with page.row():
        page.add(words("b", run.folder.name))
        window, log = page.select("Smoothing", _WINDOWS), page.checkbox("log scale")
    key = run.log.position(), window, log
    make = partial(training_charts, run, smoothing=window, log=log)
    pick, hidden = BATCH if run.job.read_batch else None, tuple(page.hidden_lines())
    zoom = page.charts("Steps", key, make, look="tb-first-wide", pick=pick)
    page.add(unmeasured_hint(run))
    page.save((key, zoom, hidden), lambda: training_figure(make(*zoom), hidden))
    if run.job.read_batch:
        show_batch(page, run, start=start)
