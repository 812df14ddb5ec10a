"""A line chart as plain numbers, which matplotlib draws for a figure and a script for a widget,
and the functions that make a long curve short enough to draw."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tunebook.errors import printable
from tunebook.runs.metrics import Curve
from tunebook.views import style

_MOST_POINTS = 2000
_NEIGHBOURS, _CLOSE_NEIGHBOURS = 10, 4  # to either side of a point that may be a spike
# A spike is this many times as tall as the usual jitter. Of normal noise, 1 point in 2,000 is.
_SPIKE_FACTOR = 4


def between(steps: NDArray[Any], first: float | None, last: float | None) -> slice:
    """Returns the rows from one step to another, both included."""
    start = 0 if first is None else int(np.searchsorted(steps, first))
    end = len(steps) if last is None else int(np.searchsorted(steps, last, "right"))
    return slice(start, max(start, end))


def spread(count: int, most: int) -> NDArray[np.int64]:
    """Returns up to `most` indices, evenly from the first to the last."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def window_for(count: int) -> int:
    return max(20, count // 50)


def smoothed(
    steps: NDArray[Any], values: NDArray[Any], window: int, rows: slice, cuts: Collection[int] = ()
) -> Curve:
    """Returns the mean of the last `window` values, at those of these rows that `decimate` keeps.
    So a step that is drawn has both its value and its mean. No mean reaches back past one of
    the rows in `cuts`."""
    start = max(rows.start - window, 0)
    sums = np.concatenate([[0], np.cumsum(values[start : rows.stop])])
    at = rows.start + _extremes(values[rows])
    ends = at + 1 - start
    starts = np.maximum(ends - window, 0)
    for cut in cuts:
        starts = np.where(at >= cut, np.maximum(starts, cut - start), starts)
    return steps[at], (sums[ends] - sums[starts]) / (ends - starts)


def decimate(steps: NDArray[Any], values: NDArray[Any]) -> Curve:
    """Keeps the lowest and the highest point of each stretch, which draws the same picture
    sooner."""
    indices = _extremes(values)
    return steps[indices], values[indices]


def _extremes(values: NDArray[Any]) -> NDArray[np.int64]:
    if len(values) <= _MOST_POINTS:
        return np.arange(len(values))
    width = -(-2 * len(values) // _MOST_POINTS)
    rows = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(rows)) * width
    return np.unique(np.r_[starts + rows.argmin(1), starts + rows.argmax(1), 0, len(values) - 1])


def peaks(steps: NDArray[Any], values: NDArray[Any], most: int) -> list[tuple[int, float]]:
    """Returns up to `most` spikes, highest first, and far enough apart to be picked. A spike is a
    point that the curve rises to, by much more than it jitters there."""
    if len(values) < 3:
        return []
    rows = _extremes(values)  # only a point that is drawn can have a ring
    # The median around a point of a falling curve is that point itself, up to both padded ends.
    padded = np.pad(values, _NEIGHBOURS, constant_values=(values[0], values[-2]))
    heights = values[rows] - np.median(
        sliding_window_view(padded, 2 * _NEIGHBOURS + 1)[rows], axis=1
    )
    is_top = values[rows] >= sliding_window_view(np.pad(values, 1, "edge"), 3)[rows].max(axis=1)
    # The close neighbours count too, since a loss that falls fast jitters most where it begins.
    jitter = np.maximum(*(_jitter(values, rows, n) for n in (_NEIGHBOURS, _CLOSE_NEIGHBOURS)))
    is_visible = heights > np.ptp(values) / 50
    is_spike = is_top & is_visible & (heights > _SPIKE_FACTOR * jitter)
    found: list[tuple[int, float]] = []
    for at in rows[is_spike][np.argsort(-heights[is_spike])]:
        if all(abs(steps[at] - step) > (steps[-1] - steps[0]) / 25 for step, _ in found):
            found.append((int(steps[at]), float(values[at])))
    return sorted(found[:most], key=lambda point: -point[1])


def _jitter(values: NDArray[Any], rows: NDArray[np.int64], reach: int) -> NDArray[Any]:
    """Returns how much a curve usually changes in a step, within `reach` of each of these rows. A
    steady fall does not count, since it would hide a spike."""
    changes = sliding_window_view(np.pad(np.diff(values), reach, "symmetric"), 2 * reach)[rows]
    fall = np.minimum(np.median(changes, axis=1, keepdims=True), 0)
    return np.asarray(np.median(np.abs(changes - fall), axis=1))


def around(steps: NDArray[Any], first: float | None, last: float | None) -> slice:
    """Returns the rows of a stretch and one to either side, so that a line runs through it."""
    rows = between(steps, first, last)
    return slice(max(rows.start - 1, 0), min(rows.stop + 1, len(steps)))


_MOST_MARKERS = 60


@dataclass(frozen=True, eq=False)
class Line:
    name: str
    x: NDArray[Any]  # ascending
    y: NDArray[Any]
    colour: str = style.BLUE
    dashes: str = "-"  # as matplotlib spells them
    marker: str = "o"  # which only a line of few points has
    width: float = 1.5
    # What the legend adds to the name: the last value in view, and its change since the first.
    readout: Literal["", "last", "change"] = ""
    spikes: Sequence[tuple[int, float]] = ()  # the points that get a ring
    tag: str = ""  # which is written at its end
    spread: NDArray[Any] | None = None  # half the height of a band around it, at each point


@dataclass(frozen=True, eq=False)
class Chart:
    title: str
    x_label: str
    y_label: str
    lines: Sequence[Line]
    levels: Mapping[str, float] = field(default_factory=dict)  # horizontal lines, by label
    span: tuple[float, float] | None = None  # of the x axis; by default that of the lines
    is_log: bool = False
    has_legend: bool = True
    marks: Sequence[tuple[float, str]] = ()  # vertical lines, each an x and its label


def draw(axes: Axes, chart: Chart) -> None:
    """Draws a chart whose y axis fits the data within its span."""
    in_view = []
    for line in (line for line in chart.lines if len(line.x)):
        seen = line.y[between(line.x, *(chart.span or (None, None)))]
        in_view += [*seen, *np.interp(chart.span or [], line.x, line.y)]
        look = {"color": line.colour, "linestyle": line.dashes, "linewidth": line.width}
        marker = line.marker if len(line.x) < _MOST_MARKERS else ""
        axes.plot(line.x, line.y, marker=marker, ms=4, label=_label(line, seen), **look)  # type: ignore[arg-type]
        if line.spread is not None:
            low, high = line.y - line.spread, line.y + line.spread
            axes.fill_between(line.x, low, high, color=line.colour, alpha=0.15, linewidth=0)
            in_view += [*low, *high]
        if line.tag:
            axes.annotate(f" {line.tag}", (line.x[-1], line.y[-1]), va="center", fontsize=8)
        for step, value in line.spikes:
            axes.scatter(step, value, s=60, facecolors="none", edgecolors=style.VERMILION)
            above = {"xytext": (0, 8), "textcoords": "offset points", "ha": "center", "size": 8}
            axes.annotate(f"{step:,}", (step, value), **above)  # type: ignore[arg-type]
    for label, level in chart.levels.items():
        axes.axhline(level, color=style.VERMILION, linestyle="--", linewidth=1, label=label)
    for x, label in chart.marks:
        axes.axvline(x, color="black", linestyle=":", linewidth=1)
        # Under the legend, and above where a loss usually is.
        beside = {"xytext": (3, 0), "textcoords": "offset points", "size": 8, "rotation": 90}
        axes.annotate(label, (x, 0.45), xycoords=("data", "axes fraction"), **beside)  # type: ignore[arg-type]
    style.chart(axes, chart.title, chart.x_label, chart.y_label)
    if chart.span:
        start, end = chart.span
        axes.set_xlim(start - 0.02 * (end - start), end + 0.02 * (end - start))
    has_legend = chart.has_legend and len(axes.lines) > len(chart.marks)
    if has_legend:
        style.legend(axes, loc="upper right", ncols=1 + (len(axes.lines) > 3), borderaxespad=0)
    _fit_y(axes, chart, in_view, room=0.4 if has_legend else 0.08)


def draw_row(sheet: style.Sheet, charts: Sequence[Chart], height: float = 2) -> None:
    """Draws charts side by side, whose plots are so many inches tall."""
    pitch = style.WIDTH / len(charts)
    for column, chart in enumerate(charts):
        axes = sheet.axes(0.78 + pitch * column, sheet.top + 0.3, pitch - 0.95, height)
        draw(axes, chart)
        axes.tick_params(labelsize=8)
    sheet.top += height + 0.8


def _label(line: Line, seen: NDArray[Any]) -> str:
    name = style.shorten(line.name, 70).lstrip("_")  # with which matplotlib would leave it out
    if not line.readout or not len(seen):
        return name
    has_change = line.readout == "change" and len(seen) > 1 and seen[0] > 0
    change = f" ({seen[-1] / seen[0] - 1:+z.0%})" if has_change else ""
    return f"{name}: {seen[-1]:.3g}{change}"


def _fit_y(axes: Axes, chart: Chart, values: Sequence[float], room: float) -> None:
    """`room` is the share to leave free at the top. A far level would flatten the lines, so it is
    left out of view."""
    if positive := [value for value in values if value > 0 and chart.is_log]:
        axes.set_yscale("log")
        axes.set_ylim(
            min(positive) / 1.1, max(positive) * 1.1 * (max(positive) / min(positive)) ** room
        )
    elif values:
        low, high = min(values), max(values)
        near = [y for y in chart.levels.values() if 2 * low - high <= y <= 2 * high - low]
        low, high = min([low, *near]), max([high, *near])
        extent = high - low or abs(high) or 1
        axes.set_ylim(low - 0.06 * extent, high + room * extent)


def to_json(charts: Sequence[Chart]) -> str:
    """Returns the charts as static/chart.js reads them."""

    def plain(line: Line) -> dict[str, Any]:
        # Seven digits are all that a loss in float32 has.
        points = {"x": _rounded(line.x, 8), "y": _rounded(line.y, 7)}
        points["spread"] = [] if line.spread is None else _rounded(line.spread, 4)
        return vars(line) | points | {"name": printable(line.name)}

    found = [
        vars(chart) | {"lines": [plain(line) for line in chart.lines if len(line.x)]}
        for chart in charts
    ]
    return json.dumps(found, separators=(",", ":"))


def _rounded(values: NDArray[Any], digits: int) -> list[float]:
    if np.array_equal(values, values.round()):
        return list(map(int, values.tolist()))
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
