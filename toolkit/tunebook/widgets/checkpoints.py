"""The checkpoint picker."""

from collections.abc import Callable, Sequence

import ipywidgets as w
from matplotlib.figure import Figure

from tunebook.analysis.drift import stamp
from tunebook.store.pictures import samples_path
from tunebook.store.reader import RunReader
from tunebook.views import checkpoints, markup
from tunebook.widgets import controls
from tunebook.widgets.feed import explain
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot


def checkpoint_picker(run: RunReader, sample: Callable[[Sequence[int]], object]) -> Instrument:
    """`sample` stores the samples of some steps in the run."""
    run._record().refuse_keras("samples")
    zoom, pager, plot = controls.Zoom(), controls.Pager(checkpoints.PAGE), Plot("checkpoints")
    nearest, note = controls.checkbox("nearest picture", True), w.HTML()
    fill = controls.button(
        "Sample more", "Load the model, and draw checkpoints that have no samples"
    )
    presses: list[w.Button] = []
    fill.on_click(presses.append)
    missing: list[int] = []

    def update() -> None:
        (first, last), wanted = zoom.choose(run._log.last_step()), pager.page.value
        if presses:
            fill.disabled = True
            note.value = markup.text(f"Drawing steps {', '.join(map(str, missing))}…")
            try:
                sample(missing)
                note.value = ""
            except Exception as error:
                note.value = markup.text(explain(error), markup.RED)
            presses.clear()
        shown = sorted({*checkpoints.columns(run, first, last), *run.sample_steps()[-1:], *missing})
        files = (stamp(samples_path(run.folder, step)) for step in shown)
        asked = {"first_step": first, "last_step": last, "nearest": nearest.value}

        def draw() -> Figure:
            missing[:] = checkpoints.unsampled(run, first, last)
            page = pager.choose(len(checkpoints.labels(run)), wanted)
            return checkpoints.plot_checkpoints(run, page, **asked)

        saved = run._log.position()[0], run.best_step(), *run.checkpoints()
        plot.show((saved, *files, wanted, *asked.values()), draw)
        fill.disabled = not missing or run.status.alive

    children = [controls.row(zoom.slider, nearest, pager.box, fill), note, plot.box]
    return Instrument(f"Checkpoint picker of {run.folder.name}", children, update, [run])
