"""The comparison of runs."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from pathlib import Path

from tunebook.runs.reader import RunReader
from tunebook.runs.record import is_run
from tunebook.views import paired, tree
from tunebook.views import runs as views
from tunebook.views.chart import to_json
from tunebook.views.comparison import find_runs, line_name
from tunebook.views.markup import words
from tunebook.widgets.page import Page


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
            parents = [each for each in self._parents if any(map(is_run, each.glob("*/")))]
            self._runs += [r for r in find_runs([*present, *parents]) if r.folder not in known]
        _show_runs(page, self._runs)


def _show_runs(page: Page, every: Sequence[RunReader]) -> None:
    # Deleting a run is one way to drop it.
    runs = {number: run for number, run in enumerate(every, 1) if is_run(run.folder)}
    with page.row():
        along = page.select("Along", {"step": "step", "minutes": "minutes"})
        log = page.checkbox("log scale")
    key = along, log, *((number, run.log.position()) for number, run in runs.items())
    make = partial(views.runs_charts, runs, along, log)
    zoom = page.charts(
        f"Range of {along}", key, make, look="tb-tall.tb-narrow", has_one_legend=True
    )

    hidden = page.hidden_lines()
    shown = {n: run for n, run in runs.items() if line_name(n, run) not in hidden}
    latest = {n: (run.log.position()[0], *run.sample_steps()[-1:]) for n, run in shown.items()}
    samples = {
        n: page.cached(f"samples of {n}", latest[n], partial(views.thumbnails, run))
        for n, run in shown.items()
    }
    states = key[2:], *((n, run.status, run.best_step(), latest[n]) for n, run in shown.items())
    page.show("runs", states, partial(views.runs_table, shown, samples))
    verdict, scored = views.compare_scores(runs)
    drawn = to_json(scored)
    if scored:
        page.add(words("h4", verdict))
        page.charts("Scored steps", drawn, lambda *_: scored)
    page.show("tree", states, lambda: tree.tree_html(tree.lanes(shown)))
    base = _show_pairs(page, shown, (key, *shown))
    figure = partial(views.runs_figure, shown, along, log, *zoom, base)
    page.save((key, states, zoom, drawn, base), figure)


def _show_pairs(page: Page, runs: Mapping[int, RunReader], key: Hashable) -> int | None:
    """Returns the number of the run that the others are paired with."""
    usual, pairs = page.cached("pairs", key, lambda: paired.pairs_with(runs, None))
    if not pairs:
        return None
    with page.row():
        names = {line_name(number, run): number for number, run in runs.items()}
        base = page.select("Paired with", names, line_name(usual, runs[usual]))
    if base != usual:
        pairs = page.cached("other pairs", (key, base), lambda: paired.pairs_with(runs, base)[1])
    chart = partial(paired.paired_chart, runs, base, pairs)
    page.charts("Paired steps", (key, base), lambda *stretch: [chart(*stretch)])
    said = paired.verdicts(base, pairs) or ["No other run has had its examples and noise."]
    page.add(words("div.tb-text", "\n".join(said)))
    return base
