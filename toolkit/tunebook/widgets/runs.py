"""The comparison of runs."""

from collections.abc import Sequence
from itertools import compress

import ipywidgets as w

from tunebook.store.reader import RunReader
from tunebook.store.record import is_run
from tunebook.views import tables
from tunebook.views.runs import runs_figure
from tunebook.widgets import controls
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot


def run_comparison(runs: Sequence[RunReader]) -> Instrument:
    boxes = [controls.checkbox(f"run {number}", True) for number in range(1, len(runs) + 1)]
    along = controls.dropdown("Along", ["step", "minutes"], 150)
    log, plot, table = controls.checkbox("log scale"), Plot("runs"), w.HTML()

    def update() -> None:
        is_there = [is_run(run.folder) for run in runs]  # deleting a run is one way to drop it
        for box, there in zip(boxes, is_there, strict=True):
            box.disabled = not there
        chosen = [at for at, box in enumerate(boxes) if box.value and is_there[at]]
        asked, left = (along.value, log.value), dict(compress(enumerate(runs, 1), is_there))
        states = [(r.status, r._log.position(), *r.sample_steps()[-1:]) for r in left.values()]
        if plot.show((*chosen, asked, *states), lambda: runs_figure(runs, chosen, *asked)):
            table.value = tables.runs_table(left)

    children = [controls.row(along, log, *boxes), plot.box, table]
    return Instrument(f"Comparison of {len(runs)} runs", children, update, runs)
