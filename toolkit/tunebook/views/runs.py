"""Which run is better? The verdict, a table of the runs, their curves, and what changed."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs import judging
from tunebook.runs import scores as stored_scores
from tunebook.runs.metrics import CURVES, Curve
from tunebook.runs.reader import RunReader
from tunebook.runs.scores import Scores
from tunebook.views import chart, code, paired, runs_table, scores, style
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
from tunebook.views.job_views import Words, words_of
from tunebook.views.loss import cuts_of, is_measured, marks_of
from tunebook.views.markup import words
from tunebook.views.page import Page
from tunebook.views.paired import line_look, line_name
from tunebook.views.run_set import Look, Question, RunSet, Sources
from tunebook.views.settings import incomparable
from tunebook.views.standings import Standings, metric_names
from tunebook.views.tree import draw_tree, tree_html, tree_lanes

PAGE = 28  # runs, which is as many as colours and dashes tell apart
_MOST_VERDICTS = 8
_ON_BATCHES = "In training loss, with this one seed. The ± and the band are how the batches vary:"
_MOST_POINTS = 500  # of a smoothed line
_TITLES = {
    "fixed_loss": "{}: lower fits better",
    "held_out_loss": "Held-out: lower is better",
    "loss": "Training loss, smoothed",
}


@dataclass(frozen=True)
class Shown:
    """What the controls have chosen."""

    places: Sequence[int]  # of the runs that are shown, in order
    x: str = "step"
    is_log: bool = False
    zoom: tuple[float | None, float | None] = (None, None)
    base: int | None = None  # the number of the run that the others are paired with
    code_pair: tuple[int, int] | None = None
    sample_step: int | None = None  # by default `runs_table.usual_sample_step`


def plot_runs(
    runs: Sources, *, x: str = "step", log: bool = False, metric: str | None = None
) -> Figure:
    """Draws the leading 28 runs overlaid by "step" or by "minutes" of training, with the settings
    that differ and the verdict of `tb.compare`."""
    every, question = RunSet(runs), Question(metric)
    found = every.standings(look := every.look(), question)
    return runs_figure(
        look,
        found,
        question,
        Shown(found.order()[:PAGE], x, log, code_pair=code.usual_pair(look.runs)),
    )


def runs_figure(look: Look, found: Standings, question: Question, shown: Shown) -> Figure:
    runs, sheet = _numbered(look, shown.places), style.Sheet()
    sheet.top += sheet.text(" ".join(found.sentences), sheet.LEFT, sheet.top, sheet.WIDTH, 12, 10)
    sheet.top += 0.1
    if by_setting := runs_table.settings_table(found, question.over):
        by_setting.draw(sheet)
    chart.draw_row(sheet, runs_charts(runs, shown.x, shown.is_log, *shown.zoom, found))
    step = runs_table.usual_sample_step(look) if shown.sample_step is None else shown.sample_step
    pictures = {at: runs_table.thumbnails_at(look.progress[at].run, step) for at in shown.places}
    runs_table.table_for_figure(look, found, pictures).draw(sheet)
    if shown.code_pair:
        code.draw_changes(sheet, look.runs, shown.code_pair)
    if lanes := tree_lanes(runs):
        draw_tree(sheet.axes(0.3, sheet.top + 0.3, 4, 0.25 * len(lanes)), lanes)
        sheet.top += 0.9 + 0.25 * len(lanes)
    base, pairs = _pairs(runs, found, shown.base)
    if pairs:
        chart.draw_row(sheet, [paired.paired_chart(runs, base, pairs)])
        sheet.paragraph("\n".join([_ON_BATCHES, *paired.verdicts(base, pairs)[:_MOST_VERDICTS]]))
    verdict, scored = compare_scores(runs)
    if scored:
        sheet.heading(verdict)
    for start in range(0, len(scored), 2):
        chart.draw_row(sheet, scored[start : start + 2], height=1.8)
    return sheet.finish()


def _numbered(look: Look, places: Sequence[int]) -> dict[int, RunReader]:
    return {look.numbers[at]: look.progress[at].run for at in sorted(places)}


def _pairs(
    runs: Mapping[int, RunReader], found: Standings, base: int | None
) -> tuple[int, dict[int, paired.Pair]]:
    """Over several seeds the verdict is the better answer, so single runs are not set against each
    other, but for branches."""
    has_seeds = any(len(group.values) > 1 for group in found.groups)
    if any(run.record.forks for run in runs.values()):
        return paired.pairs_with(runs, base)
    # The longest first, since a pair has only the steps that both have.
    by_length = dict(sorted(runs.items(), key=lambda entry: -entry[1].log.last_step()))
    return (0, {}) if has_seeds else paired.pairs_with(by_length, base)


def runs_charts(
    runs: Mapping[int, RunReader],
    x: str,
    log: bool,
    first: float | None,
    last: float | None,
    found: Standings | None = None,
) -> list[Chart]:
    """Returns the charts of a stretch of steps or of minutes. The metric that the runs are ranked
    by takes the place of the fixed loss, unless it is a loss itself."""
    if x not in ("step", "minutes"):
        raise TunebookError(f'x is "step" or "minutes", not {x!r}')
    has_held_out = any(len(run.log.curve("held_out_loss")[0]) for run in runs.values())
    terms = next(map(words_of, runs.values()), Words())
    window = window_for(max((run.log.last_step() for run in runs.values()), default=0))
    titles = {k: title.format(terms.fixed.capitalize()) for k, title in _TITLES.items()}
    if runs and not any(is_measured(run, "fixed_loss") for run in runs.values()):
        del titles["fixed_loss"]
    if not has_held_out:
        del titles["held_out_loss"]
    if (
        found
        and has_held_out
        and incomparable(list(runs.values()), found.settings.parts, "held_out_loss")
    ):
        titles["held_out_loss"] = "Held-out: not measured alike"
    if found and found.metric not in CURVES:
        way = {True: ": higher is better", False: ": lower is better", None: ""}
        titles.pop("fixed_loss", None)
        titles = {found.metric: f"Metric{way[found.is_higher_better]}", **titles}
    lines: dict[str, list[Line]] = {key: [] for key in titles}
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
        Chart(titles[key], label, terms.loss if key in _TITLES else key, curves, **look)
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
    if keys := [
        k
        for k in stored_scores.SAME_METHOD
        if any(method[k] != methods[0][k] for method in methods)
    ]:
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


def _curve(
    run: RunReader,
    key: str,
    window: int,
    clock: Curve | None,
    first: float | None,
    last: float | None,
) -> Curve:
    table = run.log.table()
    curves = run.log.evaluations() | stored_scores.read(run.folder).curves()
    curves |= {"loss": (table["step"], table["loss"])}
    steps, values = curves.get(judging.find_metric(key, curves) or "", np.empty((2, 0)))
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


def show_runs(page: Page, every: RunSet, question: Question) -> None:
    look = every.look()
    found = _show_verdict(page, every, look, question)
    key = look.key, found.metric, found.is_higher_better
    columns = page.cached("columns", key, partial(runs_table.columns_of, look, found))
    sort = str(page.values.get(runs_table.SORT, ""))
    order = runs_table.in_order(look, found, columns, sort)
    with page.row():
        along = page.select("Along", {"step": "step", "minutes": "minutes"})
        log = page.checkbox("log scale")
        places = style.paged(order, page.pager(len(order), PAGE, of=sort), PAGE)
    runs = _numbered(look, places)
    verdict, scored = compare_scores(runs)
    drawn, logged = to_json(scored), ((n, run.log.position()) for n, run in runs.items())
    curves = along, log, *key[1:], drawn, *logged
    make = partial(runs_charts, runs, along, log, found=found)
    zoom = page.charts(
        f"Range of {along}", curves, make, look="tb-tall.tb-narrow", has_one_legend=True
    )

    hidden = page.hidden_lines()
    places = [
        at for at in places if line_name(look.numbers[at], look.progress[at].run) not in hidden
    ]
    shown = _numbered(look, places)
    sample_step, samples = _choose_samples(page, look, places)
    sampled = ((at, look.progress[at].run.log.position()[0], samples[at].caption) for at in places)
    states = key, sort, *sampled
    page.show("runs", states, partial(runs_table.table_html, look, found, columns, samples, sort))
    code_pair = code.show_changes(page, look.runs, look.key)
    if scored:
        page.add(words("h4", verdict))
        page.charts("Scored steps", drawn, lambda *_: scored)
    page.show("tree", states, lambda: tree_html(tree_lanes(shown)))
    base = _show_pairs(page, shown, found, (curves, *shown))
    chosen = Shown(places, along, log, zoom, base, code_pair, sample_step)
    figure = partial(runs_figure, look, found, question, chosen)
    page.save((curves, states, zoom, drawn, base, code_pair), figure)


def _choose_samples(
    page: Page, look: Look, places: Sequence[int]
) -> tuple[int, dict[int, runs_table.Thumbnails]]:
    """Adds the choice of a step, if the runs have pictures. Returns it, and its samples for the
    runs in these places."""
    runs = [progress.run for progress in look.progress]
    sampled = [tuple(run.sample_steps()) for run in runs]
    step, options = runs_table.usual_sample_step(look), sorted(set().union(*sampled))
    has_pictures = page.cached(
        "has pictures", tuple(options), lambda: any(runs_table.pictures_of(r, None) for r in runs)
    )
    with page.row():
        if has_pictures:
            step = page.select("Samples of step", {f"{n:,}": n for n in options}, f"{step:,}")
    thumbnails = {}
    for at in places:
        key = step, sampled[at], runs[at].log.position()[0], look.progress[at].status.has_failed
        read = partial(runs_table.thumbnails_at, runs[at], step)
        thumbnails[at] = page.cached(f"samples of {look.numbers[at]}", key, read)
    return step, thumbnails


def _show_verdict(page: Page, every: RunSet, look: Look, question: Question) -> Standings:
    def standings(name: str, asked: Question) -> Standings:
        return page.cached(name, (look.key, asked), partial(every.standings, look, asked))

    found = standings("usual", question)
    with page.row():
        names = metric_names(look.progress) or [found.metric]
        metric = page.select("Metric", {name: name for name in names}, found.metric)
        if metric != found.metric:
            found = standings(
                "chosen", question := replace(question, metric=metric, is_higher_better=None)
            )
        if found.is_higher_better is None:
            ways = {"not said": None, "higher": True, "lower": False}
            way = page.select(f"A better {metric} is", ways)
            found = standings("directed", replace(question, is_higher_better=way))
    by_setting = runs_table.settings_table(found, question.over)
    page.add(
        words("div.tb-text.tb-verdict", " ".join(found.sentences)),
        by_setting.html() if by_setting else "",
    )
    return found


def _show_pairs(
    page: Page, runs: Mapping[int, RunReader], found: Standings, key: Hashable
) -> int | None:
    """Returns the number of the run that the others are paired with."""
    usual, pairs = page.cached("pairs", key, lambda: _pairs(runs, found, None))
    if not pairs:
        return None
    with page.row():
        names = {line_name(number, run): number for number, run in runs.items()}
        base = page.select("Paired with", names, line_name(usual, runs[usual]))
    if base != usual:
        pairs = page.cached("other pairs", (key, base), lambda: paired.pairs_with(runs, base)[1])
    chart = partial(paired.paired_chart, runs, base, pairs)
    page.charts("Paired steps", (key, base), lambda *stretch: [chart(*stretch)])
    sentences = paired.verdicts(base, pairs) or ["No other run has had its examples and noise."]
    page.add(words("div.tb-text", "\n".join([_ON_BATCHES, *sentences])))
    return base
