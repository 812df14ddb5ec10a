"""The live view of a run: progress, Stop and Resume, curves, samples and any step's batch. Where
widgets do not run, one figure stands in for it."""

import bisect
from collections.abc import Callable
from functools import partial

from matplotlib.figure import Figure

from tunebook.runs.reader import RunReader
from tunebook.runs.status import QUEUED, Status
from tunebook.views import chart, style
from tunebook.views.batch import BATCH, show_batch
from tunebook.views.branching import Brancher
from tunebook.views.chart import spread
from tunebook.views.job_views import views_of, words_of
from tunebook.views.loss import loss_charts, unmeasured_hint
from tunebook.views.markup import tag, words
from tunebook.views.page import Page
from tunebook.views.samples import SampleGrid, samples_gallery


def describe(status: Status) -> str:
    """Returns words such as "running, step 40 of 150, 1 min 50 s left"."""
    parts: list[str] = ["queued" if status.message == QUEUED else status.state]
    if status.state == "silent":
        parts = ["not heard from"]
    elif status.host and status.alive:
        parts[0] += " elsewhere"
    if status.steps:
        parts.append(f"step {status.step:,} of {status.steps:,}")
    if status.seconds_left is not None:
        parts.append(f"{duration(status.seconds_left)} left")
    return ", ".join(parts)


def cause(status: Status) -> str:
    """Returns the cause of a failure, in a line."""
    return status.message.strip().rpartition("\n")[2] if status.state == "failed" else ""


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes} min"
    return f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def summary_figure(run: RunReader) -> Figure:
    """Draws what stands in for the dashboard where widgets do not run."""
    status, sheet = run.status, style.Sheet()
    sheet.heading(f"{run.folder.name}: {describe(status)}. {cause(status)}".removesuffix(". "))
    chart.draw_row(sheet, loss_charts(run), height=2.2)
    if run.sample_steps() or run.config.preview_every:
        samples_gallery(run).draw(sheet)
    return sheet.finish()


_COLUMNS, _ROWS = 5, 8
_ONLY_A_COPY = "This is a copy. To stop the run, open its mirror or its own folder over ssh"


class Dashboard:
    def __init__(
        self,
        run: RunReader,
        stop: Callable[[], object],
        resume: Callable[[], object] | None,
        branch: Brancher | None = None,
    ) -> None:
        self.run, self._stop, self._resume, self._grid = run, stop, resume, SampleGrid(run)
        self._branch = branch

    def build(self, page: Page) -> None:
        run = self.run
        status, position = run.status, (run.folder, *run.log.position())
        with page.row():
            page.add(words("b.tb-status", f"{run.folder.name}: {describe(status)}"))
            page.add(tag("progress", value=status.step, max=status.steps or 1))
            is_a_copy = bool(status.host and not run.remote)  # which the trainer does not read
            can_stop = status.state in ("starting", "running") and not is_a_copy
            tip = _ONLY_A_COPY if is_a_copy else "Save as soon as it can, then stop"
            page.button("Stop", self._stop, tip, is_enabled=can_stop)
            if self._resume and not run.remote:
                is_over = (
                    status.alive or status.state == "finished" or run.job.wording.how_to_resume
                )
                tip = run.job.wording.how_to_resume.capitalize() or "Go on from the last save"
                page.button("Resume", self._resume, tip, is_enabled=not is_over)
        lines, upload = [status.message], status.mirror
        if upload and not upload.error:
            lines.append(upload.describe(status.step, is_over=not status.alive))
        if status.state == "stopped" and not self._resume:
            lines.append("Press Train to go on.")
        is_wrong = status.has_failed or (upload and upload.error)
        message = "\n".join(filter(None, lines))
        page.add(words("div.tb-error" if is_wrong else "div.tb-text.tb-status", message))

        pick = BATCH if run.job.read_batch else None
        page.charts("Steps", (position, status.steps), partial(loss_charts, run), pick=pick)
        page.add(unmeasured_hint(run))
        sampled = self._show_samples(page)
        page.save((position, status.state, status.steps, sampled), partial(summary_figure, run))
        if run.job.read_batch:
            show_batch(page, run, is_saved=False, start=self._branch)

    def _show_samples(self, page: Page) -> object:
        """Returns a key that changes when the samples do."""
        run, grid = self.run, self._grid
        sampled = run.sample_steps()
        with page.row():
            last = page.step("Samples up to step", sampled, arrows=False)
            requests = grid.requests(last)
            number = page.pager(len(requests), _ROWS, label="Samples page")
        earlier = sampled[: bisect.bisect(sampled, last or 0)]
        steps = [earlier[at] for at in spread(len(earlier), _COLUMNS)]
        key = run.folder, len(sampled), *map(grid.version, steps)

        def html() -> str:
            rows = style.paged(range(len(requests)), number, _ROWS)
            return grid.gallery(words_of(run).samples, steps, requests, rows).html()

        page.show("samples", (key, number), html if requests else str)
        players = partial(views_of(run).sample_players, run, last or 0)
        page.show("sample players", key, players if requests else str)
        page.enlarged = partial(grid.enlarged, requests)
        return key
