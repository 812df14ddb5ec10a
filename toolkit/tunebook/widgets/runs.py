"""The comparison of runs."""

from collections.abc import Sequence

import ipywidgets as w

from tunebook.store.reader import RunReader
from tunebook.views import tables
from tunebook.views.runs import runs_figure
from tunebook.widgets import controls
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot


def run_comparison(runs: Sequence[RunReader]) -> Instrument:
    boxes = [controls.checkbox(f"run {number}", True) for number in range(1, len(runs) + 1)]
    along, log = (
        controls.dropdown("Along", ["step", "minutes"], 150),
        controls.checkbox("log scale"),
    )
    plot, table = Plot("runs"), w.HTML()

    def update() -> None:
        chosen = [at for at, box in enumerate(boxes) if box.value]
        asked = along.value, log.value
        states = [(run.status, run._log.position(), *run.sample_steps()[-1:]) for run in runs]
        if plot.show((*chosen, asked, *states), lambda: runs_figure(runs, chosen, *asked)):
            table.value = tables.runs_table(runs)

    children = [controls.row(along, log, *boxes), plot.box, table]
    return Instrument(f"Comparison of {len(runs)} runs", children, update, live=True)
