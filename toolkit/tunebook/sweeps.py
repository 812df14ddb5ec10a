"""Sweep: a grid of runs that train one after another."""

import hashlib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError, in_a_notebook, listed
from tunebook.run import Run
from tunebook.training.config import AnyConfig, TrainingConfig, revise
from tunebook.values import MOST_RUNS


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


def expand(config: AnyConfig, grid: Mapping[str, Any]) -> list[AnyConfig]:
    """Returns the configs. Each has a folder in `config.out` that is named for its values, so a
    wider grid finds the runs of a narrower one."""
    if not grid or "out" in grid:
        raise TunebookError("give lists of values for keys other than `out`, as in rank=[4, 16]")
    lists = {}
    for key, values in grid.items():
        is_list = isinstance(values, Iterable) and not isinstance(
            values, str | Mapping | TrainingConfig
        )
        lists[key] = list(itertools.islice(values, MOST_RUNS + 1)) if is_list else []
        if not lists[key]:
            raise TunebookError(f"{key}: give a list of values to try, not {values!r}")
    if math.prod(map(len, lists.values())) > MOST_RUNS:
        raise TunebookError(f"this grid has more than the limit of {MOST_RUNS} runs")
    configs = {}
    for values in itertools.product(*lists.values()):
        # NumPy's numbers, as from logspace, become Python's.
        plain = (value.tolist() if hasattr(value, "tolist") else value for value in values)
        changed = revise(config, dict(zip(lists, plain, strict=True)))
        name = ",".join(f"{key}={_word(getattr(changed, key))}" for key in sorted(lists))
        name = name if len(name) <= 200 else f"{name[:190]}-{_digest(name)}"
        configs[name] = revise(changed, {"out": config.out / name})
    return list(configs.values())


def _word(value: object) -> str:
    """Returns a word that is safe in a file name, and differs for two values even without case."""
    text = repr(value).removesuffix(".0").lower() if isinstance(value, int | float | None) else ""
    if text or (
        isinstance(value, str) and re.fullmatch(r"(?!none$)[a-z0-9][a-z0-9_.-]{0,23}", value)
    ):
        return text or str(value)
    words = re.findall(r"[a-z0-9]+", str(value).rpartition("/")[2].lower())
    return f"{'-'.join(words)[:16]}-{_digest(str(value))}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:6]
