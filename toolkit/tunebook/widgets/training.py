"""The batch viewer, the loss explorer that opens it, and the ranking of pictures."""

from collections.abc import Hashable
from functools import lru_cache

import ipywidgets as w
from matplotlib.figure import Figure

from tunebook.analysis.ranking import Rank, ranking
from tunebook.store.reader import RunReader
from tunebook.store.songs import PackedBatch
from tunebook.views import packed, style, tables
from tunebook.views import ranking as ranking_view
from tunebook.views.batch import BATCH_PAGE, batch_figure
from tunebook.views.clips import batch_players
from tunebook.views.training import Spike, training_figure
from tunebook.widgets import controls
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Players, Plot, StepPicker

_MOST_SPIKES = 9
# A button lies over each ring of the picture. Without this, they stand in a row beside it.
_CSS = """<style>
.tunebook-frame { position: relative }
.tunebook-frame .jupyter-button.tunebook-spike {
  position: absolute; margin: -12px; padding: 0; width: 24px; height: 24px; border-radius: 50%;
  font-size: 0; background: none; box-shadow: none }
.tunebook-frame .jupyter-button.tunebook-spike:is(:hover, .tunebook-picked) {
  background: #d55e0055 }
</style>"""


class _Batches:
    def __init__(self, run: RunReader, step: int | None) -> None:
        self._run = run
        size = packed.PAGE if run._record().is_midi else BATCH_PAGE
        self.picker, self._pager = StepPicker("Batch of step"), controls.Pager(size)
        self._plot, self._players, self._table = Plot("batch"), Players(), w.HTML()
        self.picker.box.children += tuple(controls.arrows(self.picker.slider, "step"))
        self.children = [
            self.picker.box,
            self._pager.box,
            self._plot.box,
            self._players.box,
            self._table,
        ]
        if step is not None:
            run.batch(step)  # raises, and names the nearest steps
            self.pick(step)

    def pick(self, step: int) -> None:
        self.picker.choose(self._run._log.table()["step"])
        self.picker.follow.value, self.picker.slider.value = False, step

    def update(self) -> None:
        table = self._run._log.table()
        step, page = (
            self.picker.choose(table["step"]),
            self._pager.choose(table["example"].shape[1]),
        )

        key = self._run._log.position()[0], step, page

        def draw() -> Figure:
            self._table.value = ""
            self._players.show(None, None)
            batch = self._run.batch(step or 0)
            self._table.value = tables.batch_table(self._run, batch, page)
            if isinstance(batch, PackedBatch):
                self._players.show(key, lambda: packed.packed_players(self._run, batch, page))
            else:
                shown = style.paged(range(len(batch.paths)), page, BATCH_PAGE)
                self._players.show(key, lambda: batch_players(self._run, batch, shown))
            return batch_figure(self._run, batch, page)

        self._plot.show(key, draw if step else None)
        self._table.layout.display = None if step else "none"


def batch_viewer(run: RunReader, step: int | None) -> Instrument:
    run._record().refuse_keras("record of its batches")
    batches = _Batches(run, step)
    title = f"Batch viewer of {run.folder.name}"
    return Instrument(title, batches.children, batches.update, [run])


def loss_explorer(run: RunReader) -> Instrument:
    zoom, log, batches = controls.Zoom(), controls.checkbox("log scale"), _Batches(run, None)
    windows = [("automatic", 0), *((f"{n:,} steps", n) for n in (5, 20, 100, 1000, 10_000))]
    smoothing, plot = controls.dropdown("Smoothing", windows, 190), Plot("training")
    rings = [w.Button().add_class("tunebook-spike") for _ in range(_MOST_SPIKES)]
    for ring in rings:
        ring.on_click(lambda pressed: batches.pick(int(pressed.description.split()[-1])))
    spikes: list[Spike] = []
    has_batches = not run._record().is_keras

    def update() -> None:
        asked = *zoom.choose(run._log.last_step()), smoothing.value or None, log.value

        def draw() -> Figure:
            figure, spikes[:] = training_figure(run, *asked)
            return figure

        is_new = plot.show((run._log.position(), asked), draw)
        if not has_batches:
            return
        if is_new:
            for ring, spike in zip(rings, [*spikes, *[None] * _MOST_SPIKES], strict=False):
                _place(ring, spike)
        batches.update()
        for ring, spike in zip(rings, spikes, strict=False):
            is_picked = spike.step == batches.picker.slider.value
            (ring.add_class if is_picked else ring.remove_class)("tunebook-picked")

    hint = w.HTML(_CSS + "Click a ringed spike to see its batch.")
    children = [controls.row(zoom.slider, smoothing, log), plot.box]
    if has_batches:
        plot.frame.children += tuple(rings)
        children += [hint, *batches.children]
    return Instrument(f"Loss explorer of {run.folder.name}", children, update, [run])


def _place(ring: w.Button, spike: Spike | None) -> None:
    ring.layout.display = None if spike else "none"
    if spike:
        ring.layout.left, ring.layout.top = (f"{share:.2%}" for share in spike.place())
        ring.description, ring.tooltip = f"Step {spike.step}", f"The batch of step {spike.step}"


def picture_ranking(run: RunReader) -> Instrument:
    run._record().refuse_keras("record of its examples")
    zoom, pager, plot = controls.Zoom(), controls.Pager(ranking_view.PAGE), Plot("ranking")
    show = controls.dropdown("Show", ["hardest first", "easiest first", "flagged"], 170)
    pager.restart_on(show)

    @lru_cache(1)
    def ranked(_: Hashable, first: int | None, last: int | None) -> list[Rank]:
        return ranking(run, first, last)

    def update() -> None:
        asked = run._log.position(), *zoom.choose(run._log.last_step())
        ranks, order = ranked(*asked), show.value
        chosen = [rank for rank in ranks if rank.flags or order != "flagged"]
        chosen = chosen[::-1] if order == "easiest first" else chosen
        page = pager.choose(len(chosen))
        plot.show(
            (asked, order, page), lambda: ranking_view.ranking_figure(run, ranks, chosen, page)
        )

    children = [controls.row(zoom.slider, show, pager.box), plot.box]
    return Instrument(f"Picture ranking of {run.folder.name}", children, update, [run])
