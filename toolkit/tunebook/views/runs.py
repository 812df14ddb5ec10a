"""Which run is better? Their curves overlaid, a table of them, and a tree of those that share a
past."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs import scores as stored_scores
from tunebook.runs.metrics import Curve
from tunebook.runs.reader import RunReader, origin_of
from tunebook.runs.record import Fork, is_run
from tunebook.runs.scores import Scores
from tunebook.views import chart, comparison, scores, style
from tunebook.views.chart import (
    Chart,
    Line,
    around,
    decimate,
    smoothed,
    spread,
    to_json,
    window_for,
)
from tunebook.views.comparison import (
    Sources,
    differences,
    find_runs,
    first_unlike_step,
    incomparable,
    line_look,
    line_name,
)
from tunebook.views.dashboard import cause, describe
from tunebook.views.gallery import Media
from tunebook.views.job_views import Words, words_of
from tunebook.views.loss import cuts_of, marks_of
from tunebook.views.markup import flags, tag, words
from tunebook.views.page import Page
from tunebook.views.samples import whole_stills
from tunebook.views.table import THUMBNAIL_SIDE, Row, Table

_TREE_TITLE = "Runs that share a past: each leaves its parent at a dot"


@dataclass
class Lane:
    name: str
    first: int
    last: int
    change: str = ""
    colour: str = style.GREY  # which stays for a parent that is not among the runs
    children: "dict[object, Lane]" = field(default_factory=dict)
    above: int = 0  # how many lanes up its parent is


def tree_lanes(runs: Mapping[int, RunReader]) -> list[Lane]:
    """Returns the runs that have kin, each after its parent."""
    roots: dict[object, Lane] = {}
    for number, run in runs.items():
        forks = run.record.forks
        name = forks[0].parent if forks else ""
        lane = roots.setdefault(origin_of(run), Lane(f"{name} (not shown)", 0, 0))
        for fork in forks:
            lane.last = max(lane.last, fork.step)
            forked = Lane(f"{fork.name} (not shown)", fork.step, fork.step, _fork_label(fork))
            lane = lane.children.setdefault(fork, forked)
        if lane.colour != style.GREY:  # it began as a run that is there already
            lane = lane.children.setdefault(
                number, Lane("", lane.first, lane.first, "a copy or a twin")
            )
        lane.name, lane.colour = line_name(number, run), line_look(number)[0]
        lane.last = max(lane.last, run.log.last_step())

    def walk(lane: Lane, ancestors: tuple[tuple[int, Lane], ...]) -> None:
        """A branch from before its parent's own fork hangs from the run that had that step."""
        shared = (row for row, other in reversed(ancestors) if other.first <= lane.first)
        lane.above = len(found) - next(shared, len(found))
        ancestors = *ancestors, (len(found), lane)
        found.append(lane)
        # The latest first, so that stems seldom cross a lane.
        for child in sorted(lane.children.values(), key=lambda other: -other.first):
            walk(child, ancestors)

    found: list[Lane] = []
    has_forks = {origin_of(run) for run in runs.values() if run.record.forks}
    for root in (root for key, root in roots.items() if key in has_forks):
        walk(root, ())
    return found


def _lane_label(lane: Lane) -> str:
    return f"{lane.name}: {lane.change}" if lane.change else lane.name


def _fork_label(fork: Fork) -> str:
    return f"from step {fork.step:,} of {fork.parent}, {fork.change or 'the same settings'}"


def draw_tree(axes: Axes, every: list[Lane]) -> None:
    end = max(max(lane.last for lane in every), 1)
    for y, lane in enumerate(every):
        steps, heights = [lane.first, lane.first, lane.last], [y - lane.above, y, y]
        axes.plot(steps, heights, color=lane.colour, linewidth=2.5)
        if lane.above:
            axes.plot(lane.first, y - lane.above, "o", color=lane.colour, zorder=3)
        axes.text(
            1.03 * end, y, style.shorten(_lane_label(lane), 72), va="center", **style.literal(8)
        )
    style.chart(axes, _TREE_TITLE, "step", "")
    axes.set(xlim=(-0.02 * end, 1.02 * end), ylim=(len(every) - 0.5, -0.5), yticks=[])


def tree_html(every: list[Lane]) -> str:
    if not every:
        return ""
    end, rows = max(max(lane.last for lane in every), 1), []
    for lane in every:
        place = f"--from: {lane.first / end:.2%}; --to: {lane.last / end:.2%}; "
        line = tag(
            "div.tb-lane" + flags(forked=lane.above),
            style=f"{place}--above: {lane.above}; --colour: {lane.colour}",
            data_tip=f"steps {lane.first:,} to {lane.last:,}",
        )
        rows += [line, words("div", _lane_label(lane), title=_lane_label(lane))]
    return words("h4", _TREE_TITLE) + tag("div.tb-tree", *rows)


_MOST_SAMPLES = 4
_MOST_VERDICTS = 8
_MOST_POINTS = 500  # of a smoothed line
_SAME_METHOD = ("prompts", "seeds", "look", "pictures", "image_model")
_TITLES = {
    "fixed_loss": "{}: lower fits better",
    "held_out_loss": "Held-out: lower is better",
    "loss": "Training loss, smoothed",
}


def plot_runs(runs: Sources, *, x: str = "step", log: bool = False) -> Figure:
    """Draws runs overlaid by "step" or by "minutes" of training, with the settings that differ."""
    return runs_figure(dict(enumerate(find_runs(runs), 1)), x, log)


def runs_figure(
    runs: Mapping[int, RunReader],
    x: str,
    log: bool,
    first: float | None = None,
    last: float | None = None,
    base: int | None = None,
) -> Figure:
    """`runs` are by number. A run keeps its number and colour, whichever others are shown."""
    charts, sheet = runs_charts(runs, x, log, first, last), style.Sheet()
    chart.draw_row(sheet, charts)
    runs_table(runs, {number: latest_pictures(run) for number, run in runs.items()}).draw(sheet)
    if lanes := tree_lanes(runs):
        draw_tree(sheet.axes(0.3, sheet.top + 0.3, 4, 0.25 * len(lanes)), lanes)
        sheet.top += 0.9 + 0.25 * len(lanes)
    base, pairs = comparison.pairs_with(runs, base)
    if pairs:
        chart.draw_row(sheet, [comparison.paired_chart(runs, base, pairs)])
        sheet.paragraph("\n".join(comparison.verdicts(base, pairs)[:_MOST_VERDICTS]))
    verdict, scored = compare_scores(runs)
    if scored:
        sheet.heading(verdict)
    for start in range(0, len(scored), 2):
        chart.draw_row(sheet, scored[start : start + 2], height=1.8)
    return sheet.finish()


def runs_charts(
    runs: Mapping[int, RunReader], x: str, log: bool, first: float | None, last: float | None
) -> list[Chart]:
    """Returns the charts of a stretch of steps or of minutes."""
    if x not in ("step", "minutes"):
        raise TunebookError(f'x is "step" or "minutes", not {x!r}')
    has_held_out = any(len(run.log.curve("held_out_loss")[0]) for run in runs.values())
    terms = next(map(words_of, runs.values()), Words())
    window = window_for(max((run.log.last_step() for run in runs.values()), default=0))
    lines: dict[str, list[Line]] = {k: [] for k in _TITLES if has_held_out or k != "held_out_loss"}
    marks = []
    for number, run in runs.items():
        clock = _clock(run) if x == "minutes" else None
        for step, change in marks_of(run):
            marks.append((float(np.interp(step, *clock)) if clock else step, f"{number}: {change}"))
        for key, curves in lines.items():
            points = _curve(run, key, window, clock, first, last)
            curves.append(
                Line(line_name(number, run), *points, *line_look(number), tag=str(number))
            )
    ends = [line.x[-1] for curves in lines.values() for line in curves if len(line.x)]
    span = first or 0, float(last or max(ends, default=0)) or 1
    label = "step" if x == "step" else "minutes of training"
    look: dict[str, Any] = {"span": span, "is_log": log, "has_legend": False, "marks": marks}
    return [
        Chart(_TITLES[key].format(terms.fixed.capitalize()), label, terms.loss, curves, **look)
        for key, curves in lines.items()
    ]


def compare_scores(runs: Mapping[int, RunReader]) -> tuple[str, list[Chart]]:
    """Returns what the runs' scores say in a sentence, and a chart for each score."""
    every = {number: stored_scores.read(run.folder) for number, run in runs.items()}
    scored = {number: stored for number, stored in every.items() if stored.by_step}
    lines = defaultdict(list)
    for number, stored in scored.items():
        for name in stored.names():
            label = line_name(number, runs[number])
            lines[name].append(
                scores.line(stored, name, label, *line_look(number), tag=str(number))
            )
    chosen = {n: advice.step for n in scored if (advice := scores.recommend(runs[n]))}
    return _verdict(scored, chosen, len(runs)), scores.curves(lines)


def _verdict(scored: Mapping[int, Scores], chosen: Mapping[int, int], count: int) -> str:
    """Compares each run's recommended checkpoint."""
    methods = [scored[number].method for number in chosen]
    if len(methods) < 2:
        return "Only one run has scores." if count > 1 else ""
    if keys := [k for k in _SAME_METHOD if any(method[k] != methods[0][k] for method in methods)]:
        return f"These scores differ in their {', '.join(keys)}, so they do not compare."
    recommended = {number: scored[number].by_step[step] for number, step in chosen.items()}
    original = {
        number: by_seed for number, by_seed in recommended.items() if not scores.copies(by_seed)
    }
    if not original:
        return "Every run copies its training pictures."
    best = [f"run {n} at step {chosen[n]:,}" for n in scores.leaders(original, "likeness")]
    condition = " without copying" if len(original) < len(recommended) else ""
    sentence = f"Most like the subject{condition}: "
    sentence += (
        f"a tie between {', '.join(best[:-1])} and {best[-1]}." if best[1:] else f"{best[0]}."
    )
    if unscored := count - len(recommended):
        sentence += f" {unscored} of the runs are not scored."
    return sentence


def latest_pictures(run: RunReader) -> list[Media]:
    """Returns the first few of a run's latest samples that are pictures."""
    contents = (still.content for still in whole_stills(run, None))
    pictures = [content for content in contents if not isinstance(content, str)]
    return [Media(picture, THUMBNAIL_SIDE).shrunk() for picture in pictures[:_MOST_SAMPLES]]


def runs_table(runs: Mapping[int, RunReader], pictures: Mapping[int, Sequence[Media]]) -> Table:
    """Returns a row for each run, with its `latest_pictures`, under what sets the runs apart."""
    listed = list(runs.values())
    settings = differences(listed)
    # A fixed loss counts the example that a run leaves out, and so is against that run.
    is_unfair = "without" in settings and not all(run.held_out_loss() for run in listed)
    unlike_step = None if settings else first_unlike_step(listed)
    is_other_code = unlike_step is not None or "code changes" in settings
    can_compare = not (is_unfair or is_other_code or incomparable(listed, settings))
    winner, rows = _winner(listed) if can_compare else None, []
    for at, (number, run) in enumerate(runs.items()):
        facts = describe(run.status)
        if score := _score(run):
            star = "★ " if run is winner else ""
            facts += f"\n{star}{score[0]} {score[2]:.4g} at step {score[1]:,}"
        rows.append(
            Row(
                line_name(number, run),
                text=", ".join(f"{key} {values[at]}" for key, values in settings.items()),
                pictures=pictures[number],
                result=f"{facts}\n{cause(run.status)}".strip(),
                is_flagged=run is winner,
                line=line_look(number),
            )
        )
    if unlike_step is not None:
        unlike = f"other losses at step {unlike_step:,}, so their code or data differ"
        return Table(f"These runs have the same settings but {unlike}", rows)
    return Table(_headline(listed, settings), rows)


def _headline(runs: Sequence[RunReader], settings: dict[str, list[str]]) -> str:
    if "loss" in settings:
        return "These runs have different losses, which do not compare"
    if "code changes" in settings:
        return "These runs differ in when their code changed, so their losses do not compare"
    if keys := incomparable(runs, settings):
        return f"These runs differ in {', '.join(keys)}, so compare their samples, not their losses"
    if settings:
        named = ("what they leave out" if key == "without" else key for key in settings)
        return f"These runs differ only in {', '.join(named)}"
    return ("Choose runs to compare", "One run", "These runs have the same settings")[
        min(len(runs), 2)
    ]


def _curve(
    run: RunReader,
    key: str,
    window: int,
    clock: Curve | None,
    first: float | None,
    last: float | None,
) -> Curve:
    table = run.log.table()
    steps, values = (table["step"], table["loss"]) if key == "loss" else run.log.curve(key)
    along = steps if clock is None else np.interp(steps, *clock)
    rows = around(along, first, last)
    if key != "loss":
        return decimate(along[rows], values[rows])
    # A mean of the first few steps is as noisy as they are, and would set the scale.
    start = min(max(rows.start, min(window, len(steps)) // 2), rows.stop)
    means = smoothed(along, values, window, slice(start, rows.stop), cuts_of(run, steps))
    few = spread(len(means[0]), _MOST_POINTS)
    return means[0][few], means[1][few]


def _clock(run: RunReader) -> Curve:
    """Returns the minutes in the steps themselves, so that pauses and previews do not count."""
    table = run.log.table()
    return np.r_[0, table["step"]], np.r_[0, np.cumsum(table["seconds"]) / 60]


def _score(run: RunReader) -> tuple[str, int, float] | None:
    """Returns what its best checkpoint is judged by, that one's step, and its loss."""
    if (best := run.best_step()) is None:
        return None
    steps, values = run.log.curve("score")
    measure = "held-out" if best in run.log.curve("held_out_loss")[0] else words_of(run).fixed
    return measure, best, float(values[np.searchsorted(steps, best)])


def _winner(runs: Sequence[RunReader]) -> RunReader | None:
    scores = {run: score[2] for run in runs if (score := _score(run))}
    return min(scores, key=scores.__getitem__) if len(scores) > 1 else None


class Comparison:
    """Some runs, and any that join them later in one of the `parents`. Those come last, so that
    a run keeps its number and its colour."""

    def __init__(self, runs: Sequence[RunReader], parents: Sequence[Path]) -> None:
        self._runs, self._parents = list(runs), parents

    def folders(self) -> list[Path]:
        return [*self._parents, *(run.folder for run in self._runs)]

    def build(self, page: Page) -> None:
        known = {run.folder for run in self._runs}
        inside = (folder for parent in self._parents for folder in parent.glob("*/"))
        if any(folder.resolve() not in known and is_run(folder) for folder in inside):
            present = [run for run in self._runs if is_run(run.folder)]
            parents = [parent for parent in self._parents if any(map(is_run, parent.glob("*/")))]
            self._runs += [r for r in find_runs([*present, *parents]) if r.folder not in known]
        _show_runs(page, self._runs)


def _show_runs(page: Page, every: Sequence[RunReader]) -> None:
    # Deleting a run is one way to drop it.
    runs = {number: run for number, run in enumerate(every, 1) if is_run(run.folder)}
    with page.row():
        along = page.select("Along", {"step": "step", "minutes": "minutes"})
        log = page.checkbox("log scale")
    key = along, log, *((number, run.log.position()) for number, run in runs.items())
    make = partial(runs_charts, runs, along, log)
    zoom = page.charts(
        f"Range of {along}", key, make, look="tb-tall.tb-narrow", has_one_legend=True
    )

    hidden = page.hidden_lines()
    shown = {n: run for n, run in runs.items() if line_name(n, run) not in hidden}
    latest = {n: (run.log.position()[0], *run.sample_steps()[-1:]) for n, run in shown.items()}
    samples = {
        n: page.cached(f"samples of {n}", latest[n], partial(latest_pictures, run))
        for n, run in shown.items()
    }
    states = key[2:], *((n, run.status, run.best_step(), latest[n]) for n, run in shown.items())
    page.show("runs", states, lambda: runs_table(shown, samples).html())
    verdict, scored = compare_scores(runs)
    drawn = to_json(scored)
    if scored:
        page.add(words("h4", verdict))
        page.charts("Scored steps", drawn, lambda *_: scored)
    page.show("tree", states, lambda: tree_html(tree_lanes(shown)))
    base = _show_pairs(page, shown, (key, *shown))
    figure = partial(runs_figure, shown, along, log, *zoom, base)
    page.save((key, states, zoom, drawn, base), figure)


def _show_pairs(page: Page, runs: Mapping[int, RunReader], key: Hashable) -> int | None:
    """Returns the number of the run that the others are paired with."""
    usual, pairs = page.cached("pairs", key, lambda: comparison.pairs_with(runs, None))
    if not pairs:
        return None
    with page.row():
        names = {line_name(number, run): number for number, run in runs.items()}
        base = page.select("Paired with", names, line_name(usual, runs[usual]))
    if base != usual:
        pairs = page.cached(
            "other pairs", (key, base), lambda: comparison.pairs_with(runs, base)[1]
        )
    chart = partial(comparison.paired_chart, runs, base, pairs)
    page.charts("Paired steps", (key, base), lambda *stretch: [chart(*stretch)])
    sentences = comparison.verdicts(base, pairs) or ["No other run has had its examples and noise."]
    page.add(words("div.tb-text", "\n".join(sentences)))
    return base
