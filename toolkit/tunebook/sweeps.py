"""Sweep: a grid of runs that train one after another."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError, in_a_notebook, listed
from tunebook.run import Run


@dataclass(frozen=True, repr=False)
class Sweep:
    """A sweep's runs. It displays as their comparison, and can go wherever runs are expected."""

    folder: Path
    runs: list[Run]

    def __iter__(self) -> Iterator[Run]:
        return iter(self.runs)

    def __repr__(self) -> str:
        states = [run.status.state for run in self.runs]
        return f"<Sweep {self.folder.name}: {states.count('finished')} of {len(states)} finished>"

    def stop(self) -> None:
        """Takes the waiting runs off the queue. The one that is training saves and stops."""
        for run in reversed(self.runs):
            run.stop(wait=False)
        for run in self.runs:
            run.stop()

    def wait(self, *, progress: bool = True) -> None:
        """Blocks until every run has ended, then raises with the causes if any failed."""
        for run in self.runs:
            with suppress(TunebookError):
                run.wait(progress=progress)
        self._raise_failures()

    async def wait_async(self, *, progress: bool = True) -> None:
        """Waits as `wait` does, while a notebook's widgets keep working."""
        for run in self.runs:
            with suppress(TunebookError):
                await run.wait_async(progress=progress)
        self._raise_failures()

    def scores(self, *prompts: Any, **options: Any) -> dict[str, dict[int, dict[str, float]]]:
        """Returns `run.scores(...)` by the name of each run that has a checkpoint. The comparison
        then shows them."""
        trained = (run for run in self.runs if run.checkpoints())
        return {run.folder.name: run.scores(*prompts, **options) for run in trained}

    def _raise_failures(self) -> None:
        ends = ((run.folder, run.status) for run in self.runs)
        causes = [f"{at}: {end.message}" for at, end in ends if end.state in ("failed", "killed")]
        if causes:
            raise TunebookError(listed("these runs failed:", causes))

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        from tunebook import explore

        return {**explore.runs(self)._repr_mimebundle_(), "text/plain": repr(self)}

    def _ipython_display_(self) -> None:
        from tunebook import explore

        if in_a_notebook():
            explore.runs(self)._ipython_display_()
        else:
            print(self)
