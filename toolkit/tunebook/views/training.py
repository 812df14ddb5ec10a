"""Is it learning? Every curve, over any stretch of a run."""

import numbers
import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs.metrics import Curve
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import chart, loss, style
from tunebook.views.chart import Chart, Line
from tunebook.views.curves import around, between, decimate, smoothed, window_for
from tunebook.views.panels import panels_of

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
    figure, layout = style.figure(7.2), "aa;bc;de" if len(charts) == 5 else "aa;bc;dd"
    panels = figure.subplot_mosaic(layout, height_ratios=[2.5, 2.3, 1.6])
    for axes, each in zip(panels.values(), charts, strict=True):
        chart.draw(axes, replace(each, lines=[e for e in each.lines if e.name not in hidden]))
    return figure


def training_charts(
    run: RunReader, first: int | None, last: int | None, smoothing: int | None, log: bool
) -> list[Chart]:
    table = run.log.table()
    rows = between(table["step"], first, last)

    def column(key: str) -> Curve:
        return decimate(table["step"][rows], table[key][rows])

    charts = [
        replace(loss.training_chart(run, first, last, smoothing, spikes=6), is_log=log),
        replace(loss.fixed_chart(run, first, last), is_log=log),
        (panels_of(run).detail or _metrics_chart)(run, first, last),
    ]
    if "grad_norm" in run.log.numbers():
        line = Line("gradient norm", *column("grad_norm"), marker=".", width=1, spikes=3)
        limit = run.config.max_grad_norm
        levels = {f"clipped to {limit:g}": limit} if limit else {}
        title = "Gradient norm: spikes jolt the weights"
        charts.append(Chart(title, "step", "before clipping", [line], levels, is_log=log))
    rate = Line("learning rate", *column("learning_rate"), marker=".", width=1)
    title = "Learning rate: the size of each step"
    charts.append(Chart(title, "step", "rate", [rate], has_legend=False))
    span = first or 0, max(run.log.last_step() if last is None else last, (first or 0) + 1)
    marks = loss.marks_of(run)
    return [replace(e, span=span, marks=marks) if e.x_label == "step" else e for e in charts]


def _metrics_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    curves, lines = run.log.named(), []
    names = list(dict.fromkeys(_PREFIX.sub("", name) for name in curves))
    for name, colour in zip(names, style.PALETTE, strict=False):
        for own, dashes in ((name, "-"), (f"val_{name}", "--"), (f"held_out_{name}", "--")):
            if own in curves:
                steps, values = curves[own]
                rows = around(steps, first, last)
                points = decimate(steps[rows], values[rows])
                if len(steps) >= 60 and f"fixed_{own}" in curves:  # it has a noisy point a step
                    window = window_for(rows.stop - rows.start)
                    points, own = (
                        smoothed(steps, values, window, rows, loss.cuts_of(run, steps)),
                        f"{own}, mean of {window:,}",
                    )
                lines.append(Line(own, *points, colour, dashes, marker=".", readout="last"))
    more = f" (first {len(style.PALETTE)})" * (len(names) > len(style.PALETTE))
    title = f"Metrics{more}: dashed is held out" if names else "The run has no other metrics"
    return Chart(title, "step", "value", lines)
