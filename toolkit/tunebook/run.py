"""Run: a run folder with its controls, and the way it shows itself in a notebook."""

import asyncio
import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tunebook.analysis.ranking import Rank, ranking
from tunebook.core.errors import TunebookError, printable
from tunebook.launch import background
from tunebook.launch.claim import claim
from tunebook.launch.origin import find_origin
from tunebook.launch.progress import run_progress
from tunebook.store import checkpoints, lock, status
from tunebook.store.atomic import writing
from tunebook.store.export import export
from tunebook.store.mirror import Mirror
from tunebook.store.reader import RunReader

_POLL_SECONDS = 0.2
_MOST_DASHBOARDS = 50
# One dashboard to a folder, however often it is displayed; the last displayed come last.
_dashboards: dict[Path, Any] = {}


class Run(RunReader):
    """Any run: live, finished, or copied from another machine. Displaying it shows a dashboard."""

    def __repr__(self) -> str:
        try:
            now = self.status
        except TunebookError as error:
            return f"<Run {error}>"
        cause = f"\n{now.message}" if now.state in ("failed", "killed") else ""
        return printable(f"<Run {self.folder.name}: {now.state} at step {now.step}>{cause}")

    def stop(self, *, wait: bool = True) -> None:
        """Have the trainer finish its step, save and stop. Does nothing if it is not training."""
        if lock.is_held(self.folder):
            with writing(self.folder / status.STOP):
                (self.folder / status.STOP).touch()
        while wait and self.status.state == "stopping":
            time.sleep(_POLL_SECONDS)

    def wait(self, timeout: float | None = None, *, progress: bool = True) -> None:
        """Block until training ends, and raise with the cause if it failed.

        An interrupt ends the wait and not the training, because Jupyter also interrupts a kernel
        that it is about to restart.
        """
        try:
            for _ in self._watch(timeout, progress):
                time.sleep(_POLL_SECONDS)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("training goes on; run.stop() saves and stops it") from None

    async def wait_async(self, timeout: float | None = None, *, progress: bool = True) -> None:
        """`wait` for a notebook: a kernel hears the dashboard's buttons while a cell awaits, and
        not while one blocks."""
        for _ in self._watch(timeout, progress):
            await asyncio.sleep(_POLL_SECONDS)

    def _watch(self, timeout: float | None, progress: bool) -> Iterator[None]:
        """Yields for as long as the run trains, for the caller to sleep in its own way."""
        began = time.monotonic()
        with run_progress(self.folder.name, progress) as show:
            while (now := self.status).alive:
                if timeout is not None and time.monotonic() - began > timeout:
                    raise TimeoutError(f"{self.folder}: still training after {timeout} s")
                show(now)
                yield
            show(now)
        if now.state in ("failed", "killed"):
            raise TunebookError(f"{self.folder}: {now.message}")

    def export(
        self, out: str | os.PathLike[str], format: str = "peft", step: int | None = None
    ) -> Path:
        """Write a checkpoint's adapter, by default the newest, into the folder `out`.

        `format` is "peft", "diffusers", or "kohya", which is also called "comfyui". For all but
        the first, `out` may be a .safetensors file.
        """
        return export(self.adapter(step), Path(os.path.expanduser(out)), format)

    def ranking(self) -> list[Rank]:
        """The training pictures by loss, corrected for timestep, hardest first."""
        return ranking(self)

    def report(self, out: str | os.PathLike[str]) -> Path:
        """Write the run as one HTML page that needs nothing else, and return `out`."""
        from tunebook.views.report import write_report

        return write_report(self, Path(os.path.expanduser(out)))

    def tensorboard(self, logdir: str | os.PathLike[str]) -> Path:
        """Mirror the curves and samples into a folder within `logdir`, and return that. While the
        run trains and this process lives, the mirror keeps up."""
        mirror = Mirror(self, Path(os.path.expanduser(logdir)).absolute())
        is_alive = self.status.alive
        mirror.update()
        if is_alive:
            threading.Thread(target=mirror.follow, name="tunebook-mirror", daemon=True).start()
        return mirror.folder

    def prune(self, keep: int) -> list[Path]:
        """Delete all but the newest `keep` checkpoints and the best. Returns what was deleted."""
        if keep < 1:
            raise TunebookError("keep must be at least 1, or the run could not resume")
        with lock.acquire(self.folder):
            scores, saved = self._log.curve("score"), self.checkpoints()
            # A damaged checkpoint must not take the place of a whole one.
            for step, path in saved.items():
                if step in list(saved)[-keep:] or step == self.best_step():
                    checkpoints.read(path)
            return checkpoints.prune(self.folder, keep, scores)

    def _resume_in_background(self) -> None:
        if held := claim(find_origin(self.folder, {})[0], resuming=True):
            background.spawn(held)

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from tunebook.views.style import png
        from tunebook.views.summary import summary_figure
        from tunebook.widgets.dashboard import Dashboard

        dashboard = _dashboards.pop(self.folder, None)
        if dashboard is None or dashboard.comm is None:
            stop = partial(self.stop, wait=False)
            dashboard = Dashboard(self, stop=stop, resume=self._resume_in_background)
        _dashboards[self.folder] = dashboard
        for folder in list(_dashboards)[:-_MOST_DASHBOARDS]:
            if not lock.is_held(folder):
                _dashboards.pop(folder).close()
        bundle = {**dashboard._repr_mimebundle_(), "text/plain": repr(self)}
        with suppress(TunebookError):  # the dashboard says what is damaged
            bundle["image/png"] = png(summary_figure(self))
        return bundle
