"""The live view of a run: progress, Stop and Resume, curves, samples and any step's batch."""

import bisect
import threading
from collections.abc import Callable
from functools import partial

import ipywidgets as w

from tunebook.store.reader import RunReader
from tunebook.store.status import Status
from tunebook.views import plot_batch, plot_loss, plot_samples
from tunebook.views.clips import sample_players
from tunebook.views.markup import RED, text
from tunebook.views.summary import describe
from tunebook.widgets.feed import Feed, explain
from tunebook.widgets.instrument import close_parts
from tunebook.widgets.panels import Players, Plot, StepPicker

_BAR_STYLES = {"finished": "success", "stopped": "warning", "failed": "danger", "killed": "danger"}


class Dashboard(w.VBox):  # type: ignore[misc]
    """A thread feeds it, so it stays live during a cell that blocks, such as `run.wait()`."""

    def __init__(
        self, run: RunReader, *, stop: Callable[[], object], resume: Callable[[], object]
    ) -> None:
        self._run = run
        self._is_keras = run._record().is_keras
        self._feed = Feed(lambda may_draw: self.refresh(figures=may_draw), [run.folder])
        self._refreshing = threading.Lock()
        self._complaint = ""  # why the last button press failed

        self.headline = w.HTML().add_class("tunebook-status")
        self.message = w.HTML().add_class("tunebook-message")
        self.progress = w.FloatProgress(max=1, layout={"flex": "1"})
        self.stop_button = self._button("Stop", "stop", "Save a checkpoint, then stop", stop)
        self.resume_button = self._button("Resume", "play", "Go on from the last save", resume)
        if self._is_keras:
            self.stop_button.tooltip = "Finish the epoch, save a checkpoint, then stop"
            self.resume_button.tooltip = "Call fit again to go on"
        self.loss, self.samples, self.batch = Plot("loss"), Plot("samples"), Plot("batch")
        self.players = Players()
        self.samples_picker = StepPicker("Samples up to step", self._feed.wake)
        self.batch_picker = StepPicker("Batch of step", self._feed.wake)
        controls = w.HBox([self.progress, self.stop_button, self.resume_button])
        super().__init__(
            [
                *(self.headline, controls, self.message, self.loss.box),
                *(self.samples_picker.box, self.samples.box, self.players.box),
                *(self.batch_picker.box, self.batch.box),
            ],
            layout={"max_width": "910px"},
        )
        self.refresh()
        self._feed.start()

    def __repr__(self) -> str:
        return f"<Dashboard of {self._run.folder.name}>"

    def close(self) -> None:
        self._feed.close()
        close_parts(self)
        super().close()

    def refresh(self, *, figures: bool = True) -> None:
        """Bring everything up to date. A failure shows in the dashboard, where someone sees it."""
        with self._refreshing:
            try:
                status = self._run.status
                self._show_status(status)
                if figures or not status.alive:
                    self._show_figures(status)
            except Exception as error:
                self.message.value = text(explain(error), RED)

    def _button(self, label: str, icon: str, tip: str, action: Callable[[], object]) -> w.Button:
        def press(button: w.Button) -> None:
            button.disabled = True
            try:
                action()
                self._complaint = ""
            except Exception as error:
                self._complaint = explain(error)
            self.refresh(figures=False)

        button = w.Button(description=label, icon=icon, tooltip=tip, layout={"width": "110px"})
        button.on_click(press)
        return button

    def _show_status(self, status: Status) -> None:
        self.headline.value = f"<b>{text(f'{self._run.folder.name}: {describe(status)}')}</b>"
        self.progress.value = status.step / (status.steps or 1)
        self.progress.bar_style = _BAR_STYLES.get(status.state, "")
        self.stop_button.disabled = status.state not in ("starting", "running")
        self.resume_button.disabled = status.alive or status.state == "finished" or self._is_keras
        if status.state in ("starting", "running"):
            self._complaint = ""
        is_bad = self._complaint or status.state in ("failed", "killed")
        self.message.value = text(self._complaint or status.message, RED if is_bad else "inherit")

    def _show_figures(self, status: Status) -> None:
        run = self._run
        cuts, length = run._log.position()  # after a cut, the same step may hold other things
        self.loss.show((cuts, length, status.steps), partial(plot_loss, run))

        sampled = run.sample_steps()
        step = self.samples_picker.choose(sampled)
        shown = cuts, step, bisect.bisect(sampled, step or 0)
        self.samples.show(shown, partial(plot_samples, run, step) if sampled else None)
        self.players.show(shown, None if step is None else partial(sample_players, run, step))

        step = self.batch_picker.choose([] if self._is_keras else run._log.table()["step"])
        self.batch.show((cuts, step), partial(plot_batch, run, step) if step else None)
