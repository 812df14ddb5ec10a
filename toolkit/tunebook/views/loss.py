"""Is it learning?"""

from dataclasses import replace
from typing import Any, Literal

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import chart, style
from tunebook.views.chart import Chart, Line
from tunebook.views.curves import around, between, decimate, smoothed, window_for
from tunebook.views.panels import panels_of, words_of

HEIGHT = 3.0


def plot_loss(run: RunLike) -> Figure:
    """Draws the loss on fixed examples, which shows progress, beside the noisier training loss."""
    figure = style.figure(HEIGHT)
    draw_loss(figure, as_run(run))
    return figure


def draw_loss(panel: style.Panel, run: RunReader) -> None:
    for axes, each in zip(panel.subplots(1, 2), loss_charts(run), strict=True):
        chart.draw(axes, each)


def loss_charts(run: RunReader, first: int | None = None, last: int | None = None) -> list[Chart]:
    """Returns the two charts of the dashboard, which leave some room for the steps to come."""
    done = max(run.log.last_step(), 1)
    span = first or 0, last or min(run.config.steps or done, max(2 * done, 10))
    both = fixed_chart(run, first, last), training_chart(run, first, last)
    return [replace(each, span=span, marks=marks_of(run)) for each in both]


def marks_of(run: RunReader) -> list[tuple[float, str]]:
    """Returns the steps after which the run's code or data changed, for its charts."""
    return sorted(run.record.changes.items())


def cuts_of(run: RunReader, steps: NDArray[Any]) -> list[int]:
    """Returns the rows of a curve that come first after each such change."""
    return [int(np.searchsorted(steps, step, "right")) for step in run.record.changes]


def fixed_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    said, lines, changes = words_of(run), [], run.record.changes
    for name, key, colour, marker in (
        (f"training {said.example}s", "fixed_loss", style.BLUE, "o"),
        (f"held-out {said.example}s", "held_out_loss", style.VERMILION, "s"),
    ):
        steps, losses = run.log.curve(key)
        rows = around(steps, first, last)
        points = decimate(steps[rows], losses[rows])
        # Across a change of the code or the data, a rise or a fall says nothing of learning.
        is_mixed = any(points[0][0] <= at < points[0][-1] for at in changes if len(points[0]))
        readout: Literal["last", "change"] = "last" if is_mixed else "change"
        lines.append(Line(name, *points, colour, marker=marker, readout=readout))
    baselines = panels_of(run).baselines(run)
    levels = {f"{name}: {level:.3g}": level for name, level in baselines.items()}
    return Chart(f"Loss on {said.fixed}: falling means learning", "step", said.loss, lines, levels)


def training_chart(
    run: RunReader, first: int | None, last: int | None, window: int | None = None, spikes: int = 0
) -> Chart:
    table, said = run.log.table(), words_of(run)
    steps, losses = table["step"], table["loss"]
    rows = between(steps, first, last)
    window = window or window_for(rows.stop - rows.start)
    raw, mean = (
        decimate(steps[rows], losses[rows]),
        smoothed(steps, losses, window, rows, cuts_of(run, steps)),
    )
    lines = [
        Line("each step", *raw, style.GREY, marker=".", width=0.8, spikes=spikes),
        Line(f"mean of the last {window:,}", *mean, marker=""),
    ]
    hint = f"a ringed spike is often just {said.spike}" if spikes else said.training
    return Chart(f"Training loss: {hint}", "step", said.loss, lines)
