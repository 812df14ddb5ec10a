"""Two runs' training losses, step by step.

Two runs on the same examples and noise are paired. What a loss owes to its batch is then in both,
and cancels.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.errors import printable
from tunebook.runs.reader import RunReader
from tunebook.runs.significance import t_quantile
from tunebook.views import chart, style
from tunebook.views.chart import Chart, Line, around, spread
from tunebook.views.settings import CODE_CHANGES, differences, incomparable

_DASHES = ("-", "--", ":", "-.")


def line_name(number: int, run: RunReader) -> str:
    return printable(f"{number}. {run.folder.name}")


def line_look(number: int) -> tuple[str, str]:
    """Returns a colour and dashes, which together tell 28 runs apart."""
    turn, colour = divmod(number - 1, len(style.PALETTE))
    return style.PALETTE[colour], _DASHES[turn % len(_DASHES)]


_FEWEST, _MOST_PAIRED_POINTS = 3, 500


class Pair(NamedTuple):
    """The steps that two runs both have, from the first at which their losses differ."""

    steps: NDArray[Any]
    differences: NDArray[Any]  # the second's loss less the first's
    rows: tuple[NDArray[Any], NDArray[Any]]  # of those steps in each one's log


class Gap(NamedTuple):
    mean: float
    margin: float  # half of a 95% interval
    first: int
    last: int

    @property
    def is_clear(self) -> bool:
        return abs(self.mean) > self.margin


def pair(a: RunReader, b: RunReader) -> Pair | None:
    """Returns None unless the runs had the same draws, and their losses measure the same."""
    ours, theirs = a.log.table(), b.log.table()
    shared = np.intersect1d(ours["step"], theirs["step"], True, return_indices=True)
    since = max(a.record.comparable_since, b.record.comparable_since)
    steps, *rows = (values[shared[0] > since] for values in shared)
    if not a.job.read_batch or a.job.name != b.job.name or not len(steps):
        return None
    # One log may be padded further, for a step that the other lacks.
    width = min(ours["example"].shape[1], theirs["example"].shape[1])
    for table, at in zip((ours, theirs), rows, strict=True):
        if not np.isnan(table["example"][at, width:]).all():
            return None
    for key in ("example", *a.record.LOG_COLUMNS):
        if not np.array_equal(ours[key][rows[0], :width], theirs[key][rows[1], :width], True):
            return None
    if set(incomparable([a, b], differences([a, b]))) - {CODE_CHANGES}:  # which `since` is after
        return None
    gaps = theirs["loss"][rows[1]] - ours["loss"][rows[0]]
    if left_out := a.record.left_out + b.record.left_out:
        drawn = ours["example"][rows[0], :width]
        is_counted = ~np.isin(drawn, left_out) & ~np.isnan(drawn)  # their loss would hide the rest
        example_gaps = (
            theirs["example_loss"][rows[1], :width] - ours["example_loss"][rows[0], :width]
        )
        gaps = np.where(is_counted, example_gaps, 0).sum(axis=1) / is_counted.sum(axis=1).clip(1)
    start = int(next(iter(np.flatnonzero(gaps)), len(gaps)))
    return Pair(steps[start:], gaps[start:], (rows[0][start:], rows[1][start:]))


def margin(deviation: Any, count: Any) -> Any:
    """Returns half of a 95% interval of a mean, by Student's t."""
    counts, places = np.unique(count, return_inverse=True)
    quantiles = np.array([t_quantile(0.025, int(size) - 1) for size in counts])
    return quantiles[places].reshape(np.shape(count)) * deviation / np.sqrt(count)


def gap(both: Pair, first: int | None = None) -> Gap:
    """Returns the mean difference from a step on, by default over the later half."""
    start = len(both.steps) // 2 if first is None else int(np.searchsorted(both.steps, first))
    gaps, steps = both.differences[start:], both.steps[start:]
    if len(gaps) < _FEWEST:
        return Gap(0, np.inf, 0, 0)
    half = float(margin(gaps.std(ddof=1), len(gaps)))
    return Gap(float(gaps.mean()), half, int(steps[0]), int(steps[-1]))


def pairs_with(runs: Mapping[int, RunReader], base: int | None) -> tuple[int, dict[int, Pair]]:
    """Returns the number of the base run, and its pair with each other that has the same draws. By
    default the base is the first that has any."""
    for number in runs if base is None else [base]:
        found = ((n, pair(runs[number], run)) for n, run in runs.items() if n != number)
        if pairs := {n: both for n, both in found if both is not None}:
            return number, pairs
    return base or 0, {}


def paired_chart(
    runs: Mapping[int, RunReader],
    base: int,
    pairs: Mapping[int, Pair],
    first: float | None = None,
    last: float | None = None,
) -> Chart:
    window = max(10, max((len(both.steps) for both in pairs.values()), default=0) // 10)
    lines = []
    for number, both in pairs.items():
        x, y, half = _running(both, window, first, last)
        name, look = line_name(number, runs[number]), line_look(number)
        lines.append(Line(name, x, y, *look, marker="", tag=str(number), spread=half))
    title = f"Paired with run {base}, in means of {window:,} steps: below zero fits better"
    label = f"loss less run {base}'s"
    span = (first, last) if first is not None and last is not None else None
    return Chart(title, "step", label, lines, {"no difference": 0}, span, has_legend=False)


def _running(
    both: Pair, window: int, first: float | None, last: float | None
) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Returns steps, the mean difference over the window that ends at each, and its margin."""
    rows = around(both.steps, first, last)
    ends = np.arange(max(rows.start, _FEWEST - 1), rows.stop) + 1
    ends = ends[spread(len(ends), _MOST_PAIRED_POINTS)]
    starts = np.maximum(ends - window, 0)
    sums = (np.r_[0, np.cumsum(both.differences**power)] for power in (1, 2))
    count = ends - starts
    mean, square = ((running[ends] - running[starts]) / count for running in sums)
    deviation = np.sqrt((square - mean**2).clip(0) * count / np.maximum(count - 1, 1))
    return both.steps[ends - 1], mean, margin(deviation, count)


def verdicts(base: int, pairs: Mapping[int, Pair]) -> list[str]:
    """Returns a sentence for each run."""
    sentences = []
    for number, paired in pairs.items():
        measured, both = gap(paired), f"Runs {number} and {base}"
        size = f"± {measured.margin:.2g}, over steps {measured.first:,} to {measured.last:,}"
        if not len(paired.steps):
            sentences.append(f"{both} have the same losses so far.")
        elif not measured.last:
            sentences.append(f"{both} have only just parted.")
        elif measured.is_clear:
            way = "lower" if measured.mean < 0 else "higher"
            sentences.append(
                f"Run {number} is {way} than run {base} by {abs(measured.mean):.2g} {size}."
            )
        else:
            sentences.append(f"{both} cannot be told apart: {measured.mean:+.2g} {size}.")
    return sentences


def paired_figure(runs: Mapping[int, RunReader]) -> Figure:
    base, pairs = pairs_with(runs, None)
    figure = style.figure(3.2)
    axes = figure.subplots()
    chart.draw(axes, drawn := paired_chart(runs, base, pairs))
    if drawn.lines and base:
        axes.lines[-1].set_label(printable(line_name(base, runs[base])))
        axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), fontsize=8, frameon=False)
    return figure
