"""The checkpoint picker."""

from collections.abc import Callable, Sequence

import ipywidgets as w

from tunebook.store.reader import RunReader
from tunebook.views import checkpoints, markup
from tunebook.widgets import controls
from tunebook.widgets.feed import explain
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot


def checkpoint_picker(run: RunReader, sample: Callable[[Sequence[int]], object]) -> Instrument:
    """`sample` stores the samples of some steps in the run."""
    zoom, pager, plot = controls.Zoom(), controls.Pager(checkpoints.PAGE), Plot("checkpoints")
    nearest, note = controls.checkbox("nearest picture", True), w.HTML()
    fill = controls.button(
        "Sample more", "Load the model, and draw checkpoints that have no samples"
    )
    presses: list[w.Button] = []
    fill.on_click(presses.append)

    def update() -> None:
        first, last = zoom.choose(run._log.last_step())
        best, sampled = run.best_step(), run.sample_steps()
        wanted = checkpoints.columns(list(run.checkpoints()), best, first, last)
        has_base = run.config.start_from is None  # or step 0 would need the adapter it began with
        missing = [step for step in wanted if step not in sampled and (step or has_base)]
        if presses and missing:
            fill.disabled = True
            note.value = markup.text(f"Drawing steps {', '.join(map(str, missing))}…")
            try:
                sample(missing)
                note.value, missing, sampled = "", [], run.sample_steps()
            except Exception as error:
                note.value = markup.text(explain(error), markup.RED)
        presses.clear()
        fill.disabled = not missing or len(wanted) == 1 or run.status.alive
        page = pager.choose(len(checkpoints.labels(run)))
        asked = {"first_step": first, "last_step": last, "nearest": nearest.value}
        shown = checkpoints.columns(sampled, best, first, last)
        key = run._log.position()[0], *shown, len(sampled), *wanted, best, page, *asked.values()
        plot.show(key, lambda: checkpoints.plot_checkpoints(run, page, **asked))

    children = [controls.row(zoom.slider, nearest, pager.box, fill), note, plot.box]
    return Instrument(f"Checkpoint picker of {run.folder.name}", children, update, live=True)
