"""Is it learning? Every curve, over any stretch of a run."""

import numbers
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.analysis.curves import between, by_timestep, decimate, peaks, window_for
from tunebook.core.errors import TunebookError
from tunebook.core.protocols import Arrays
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.views import loss, style, words
from tunebook.views.columns import draw_columns

_STEPS_AT_AN_END = 1000


@dataclass(frozen=True)
class Spike:
    step: int
    value: float
    axes: Axes

    def place(self) -> tuple[float, float]:
        """From the left and the top, as shares of the figure, once that is drawn."""
        to_figure = self.axes.transData + self.axes.figure.transFigure.inverted()
        x, y = to_figure.transform((self.step, self.value))
        return float(x), float(1 - y)


def plot_training(
    run: RunLike,
    first_step: int | None = None,
    last_step: int | None = None,
    *,
    smoothing: int | None = None,
    log: bool = False,
) -> Figure:
    """Raw, smoothed, fixed-noise and held-out loss; loss by timestep; gradient norm and rate."""
    return training_figure(as_run(run), first_step, last_step, smoothing, log)[0]


def training_figure(
    run: RunReader, first: int | None, last: int | None, smoothing: int | None, log: bool
) -> tuple[Figure, list[Spike]]:
    """With the spikes that it rings, those of the loss first."""
    if smoothing is not None and not (isinstance(smoothing, numbers.Integral) and smoothing > 0):
        raise TunebookError(f"smoothing is a whole number of steps from 1 up, not {smoothing}")
    if first is not None and last is not None and first > last:
        raise TunebookError(f"first_step {first} comes after last_step {last}")
    table, figure = run._log.table(), style.figure(7.2)
    rows = between(table["step"], first, last)
    is_keras = run._record().is_keras
    layout = "aa;bc;ee" if is_keras else "aa;bc;de"
    panels = figure.subplot_mosaic(layout, height_ratios=[2.5, 2.3, 1.6])
    training, fixed, timestep, rate = (panels[letter] for letter in "abce")

    loss.draw_training(training, table, rows, smoothing or window_for(rows.stop - rows.start))
    loss.draw_fixed(fixed, run, first, last)
    if run._record().is_midi:
        draw_columns(timestep, run)
    elif is_keras:
        _draw_metrics(timestep, run)
    else:
        _draw_by_timestep(timestep, table, rows, run.config.batch_size)
    _draw_column(rate, table, rows, "learning_rate")
    spikes = _ring(training, 6) if rows.stop > rows.start else []
    if gradient := panels.get("d"):
        spikes += _draw_gradient(gradient, table, rows, run.config.max_grad_norm)

    said = words.of(run)
    title = f"Training loss: a ringed spike is often just {said.spike}"
    style.chart(training, title, "step", said.loss)
    style.chart(fixed, f"Loss on {said.fixed}: falling means learning", "step", said.loss)
    style.chart(rate, "Learning rate: the size of each step", "step", "rate")
    start, end = first or 0, max(run._log.last_step() if last is None else last, (first or 0) + 1)
    for axes in (each for each in panels.values() if each is not timestep or is_keras):
        axes.set_xlim(start - 0.02 * (end - start), end + 0.02 * (end - start))
        if log and axes not in (rate, timestep) and axes.dataLim.y1 > 0:
            axes.set_yscale("log")
            axes.set_ylim(axes.dataLim.minposy / 1.5, axes.dataLim.y1 * 4)
        else:
            style.from_zero(axes, 1.3)
    return figure, spikes


def _draw_column(axes: Axes, table: Arrays, rows: slice, key: str) -> None:
    points = decimate(table["step"][rows], table[key][rows])
    axes.plot(*points, color=style.BLUE, linewidth=1, marker="." * (rows.stop - rows.start < 4))


def _draw_gradient(axes: Axes, table: Arrays, rows: slice, limit: float | None) -> list[Spike]:
    _draw_column(axes, table, rows, "grad_norm")
    if limit:
        axes.axhline(limit, color=style.VERMILION, linewidth=1, label=f"clipped to {limit:g}")
        axes.legend(loc="upper right", frameon=False, fontsize=9, borderaxespad=0)
    style.chart(axes, "Gradient norm: spikes jolt the weights", "step", "before clipping")
    return _ring(axes, 3) if rows.stop > rows.start else []


def _draw_metrics(axes: Axes, run: RunReader) -> None:
    curves = run._log.named()
    names = list(dict.fromkeys(name.removeprefix("val_") for name in curves))
    for name, colour in zip(names, style.PALETTE, strict=False):
        for own, dashes in ((name, "-"), (f"val_{name}", "--")):
            if own in curves:
                steps, values = curves[own]
                label = f"{style.shorten(own, 30).lstrip('_')}: {values[-1]:.3g}"
                look = {"color": colour, "linestyle": dashes, "marker": "." * (len(steps) < 60)}
                axes.plot(*decimate(steps, values), label=label, **look)  # type: ignore[arg-type]
    title = "Metrics by epoch: dashed is held out" if names else "The model has no other metrics"
    style.chart(axes, title, "step", "value")
    if names:
        for entry in axes.legend(frameon=False, fontsize=9).get_texts():
            entry.set_parse_math(False)


def _ring(axes: Axes, most: int) -> list[Spike]:
    found = peaks(
        np.asarray(axes.lines[0].get_xdata()), np.asarray(axes.lines[0].get_ydata()), most
    )
    for step, value in found:
        axes.scatter(step, value, s=60, facecolors="none", edgecolors=style.VERMILION)
        axes.annotate(
            f"{step:,}", (step, value), (0, 8), textcoords="offset points", ha="center", size=8
        )
    return [Spike(step, value, axes) for step, value in found]


def _draw_by_timestep(axes: Axes, table: Arrays, rows: slice, batch_size: int | None) -> None:
    count = min(-(-(rows.stop - rows.start) // 3), _STEPS_AT_AN_END)
    ends = (
        (slice(rows.start, rows.start + count), style.GREY, "s"),
        (slice(rows.stop - count, rows.stop), style.BLUE, "o"),
    )
    for part, colour, marker in ends[-(rows.stop - rows.start) :] if count else ():
        steps = table["step"][part]
        label = f"steps {steps[0]:,.0f} to {steps[-1]:,.0f}"
        axes.plot(
            *by_timestep(table, part, batch_size),
            color=colour,
            marker=marker,
            markersize=4,
            label=label,
        )
    style.chart(axes, "Loss by timestep: a gap is what was learnt", "timestep", "median loss")
    if axes.dataLim.y1 > 0:
        axes.set_yscale("log")
        axes.legend(frameon=False, fontsize=9)
