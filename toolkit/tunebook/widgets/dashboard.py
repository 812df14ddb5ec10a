"""The live view of a run: progress, Stop and Resume, curves, samples and any step's batch."""

import bisect
from collections.abc import Callable
from functools import partial

from tunebook.runs.reader import RunReader
from tunebook.views import style
from tunebook.views.curves import spread
from tunebook.views.loss import loss_charts
from tunebook.views.markup import tag, words
from tunebook.views.panels import panels_of, words_of
from tunebook.views.sample_grid import SampleGrid
from tunebook.views.summary import describe, summary_figure
from tunebook.widgets.branching import Brancher
from tunebook.widgets.page import Page
from tunebook.widgets.training import BATCH, show_batch

_COLUMNS, _ROWS = 5, 8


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
            can_stop = status.state in ("starting", "running")
            page.button(
                "Stop", self._stop, "Save as soon as it can, then stop", is_enabled=can_stop
            )
            if self._resume:
                is_over = status.alive or status.state == "finished" or run.kind.how_to_resume
                tip = run.kind.how_to_resume.capitalize() or "Go on from the last save"
                page.button("Resume", self._resume, tip, is_enabled=not is_over)
        has_failed = status.state in ("failed", "killed")
        page.add(words("div.tb-error" if has_failed else "div.tb-text.tb-status", status.message))

        pick = BATCH if run.kind.batch else None
        page.charts("Steps", (position, status.steps), partial(loss_charts, run), pick=pick)
        sampled = self._show_samples(page)
        page.save((position, status.state, status.steps, sampled), partial(summary_figure, run))
        if run.kind.batch:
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
            title = words("h4", f"{words_of(run).samples}. Click one to enlarge it")
            return title + grid.html(steps, requests, rows)

        page.show("samples", (key, number), html if requests else str)
        players = partial(panels_of(run).sample_players, run, last or 0)
        page.show("sample players", key, players if requests else str)
        page.enlarged = partial(grid.enlarged, requests)
        return key
