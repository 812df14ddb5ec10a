"""What sets some runs apart: their settings, and their losses step by step.

Two runs on the same examples and noise are paired. What a loss owes to its batch is then in both,
and cancels.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.errors import TunebookError, printable
from tunebook.runs import identity
from tunebook.runs import record as records
from tunebook.runs.identity import Part
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record
from tunebook.values import MOST_RUNS
from tunebook.views import chart, style
from tunebook.views.chart import Chart, Line, around, spread
from tunebook.views.job_views import views_of

Sources = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
_DASHES = ("-", "--", ":", "-.")


def find_runs(sources: Sources) -> list[RunReader]:
    """Returns the runs. A folder that is not one stands for the runs in it."""
    found: dict[Path, RunReader] = {}
    for source in [sources] if isinstance(sources, str | os.PathLike) else sources:
        folder = Path(os.path.expanduser(source))
        inside = [] if records.is_run(folder) else filter(records.is_run, folder.glob("*/"))
        paths = sorted(inside, key=_by_value)
        for run in map(as_run, paths) if paths else [as_run(source)]:
            found.setdefault(run.folder, run)
            if len(found) > MOST_RUNS:
                raise TunebookError(f"{source}: at most {MOST_RUNS} runs are compared at a time")
    if not found:
        raise TunebookError("there are no runs to compare")
    return list(found.values())


def _by_value(folder: Path) -> list[str | float]:
    """Sorts rank=4 before rank=16, and 5e-05 before 0.001."""
    parts = re.split(r"([0-9]+(?:\.[0-9]+)?(?:e[-+][0-9]+)?)", folder.name)
    return [float(part) if at % 2 else part for at, part in enumerate(parts)]


def differences(runs: Sequence[RunReader]) -> dict[str, list[str]]:
    """Returns each setting that is not the same in all, in words, run by run."""
    recorded = [run.record for run in runs]
    if len({record.job for record in recorded}) > 1:
        return {"model": [os.path.basename(record.user_config.model) for record in recorded]}
    # A run that is waiting for its turn knows nothing of its model yet, and is like its neighbours.
    begun = {record.user_config.model: record for record in recorded if record.has_begun}
    for at, record in enumerate(recorded):
        if not record.has_begun and (other := begun.get(record.user_config.model)):
            recorded[at] = replace(
                record, defaults=other.defaults, model_fingerprint=other.model_fingerprint
            )

    @functools.cache
    def differing(a: int, b: int) -> set[str]:
        found = identity.differences(recorded[a], recorded[b])
        return {difference.name for difference in found if difference.part != Part.PATH}

    # Neighbours too, in case the first run does not know a setting yet.
    keys = {key for at in range(1, len(runs)) for a in (0, at - 1) for key in differing(a, at)}
    tables = [_in_words(run, record) for run, record in zip(runs, recorded, strict=True)]
    return {
        key: _told_apart(key, [table.get(key, "none") for table in tables], differing)
        for key in dict.fromkeys(key for table in tables for key in table)
        if key in keys
    }


def _in_words(run: RunReader, record: Record) -> dict[str, str]:
    steps = ", ".join(f"{step:,}" for step in record.code_changes)
    return views_of(run).settings(record) | {
        "without": ", ".join(map(str, record.without)) or "nothing",
        "code changes": f"after step {steps}" if steps else "none",
    }


def first_unlike_step(runs: Sequence[RunReader]) -> int | None:
    """Returns the first step of runs with the same settings if their losses differ there by more
    than rounding. What no setting shows, such as a file that the loss reads, has then changed."""
    tables = [
        table for run in runs if run.job.read_batch and len((table := run.log.table())["step"])
    ]
    firsts = {int(table["step"][0]) for table in tables}
    losses = [table["loss"][0] for table in tables]
    if len(firsts) != 1 or np.allclose(losses, losses[0], rtol=1e-3, atol=0):
        return None
    return firsts.pop()


def incomparable(runs: Sequence[RunReader], settings: Iterable[str]) -> list[str]:
    """Returns those of these settings that change what a loss measures."""
    return [key for key in settings if any(key in views_of(run).measured_by for run in runs)]


def _told_apart(key: str, words: list[str], differing: Callable[[int, int], set[str]]) -> list[str]:
    """Numbers the values that go by the same words, as when one folder held other files for each
    run. `differing` gives the keys in which two runs differ."""
    firsts: dict[str, list[int]] = {}  # by its words, the first run that has each value
    versions = []
    for at, word in enumerate(words):
        known = firsts.setdefault(word, [])
        same = next((first for first in known if key not in differing(first, at)), at)
        if same == at:
            known.append(at)
        versions.append(known.index(same) + 1)
    return [
        f"{word} (version {version})" if len(firsts[word]) > 1 else word
        for word, version in zip(words, versions, strict=True)
    ]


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
    if incomparable([a, b], differences([a, b])):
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
    """Returns half of a 95% interval of a mean, by a series for Student's t."""
    free = np.maximum(count - 1, 1)
    return (1.96 + 2.37 / free + 2.82 / free**2 + 4 / free**3) * deviation / np.sqrt(count)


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
    title = f"Paired with run {base}, in means of {window:,} steps: a band clear of zero is real"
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
