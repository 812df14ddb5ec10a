"""What `run.at` and `run.find_rate` give, as a notebook shows it; and the search for a rate."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunebook.errors import TunebookError
from tunebook.launch import moment
from tunebook.launch.branch import Trial, alone, branch, whole_step
from tunebook.runs.job import AnyJob, OpenRun
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record, is_run
from tunebook.training.config import revise
from tunebook.training.task import DivergedError, State, Task
from tunebook.values import MOST_RUNS

_FACTORS = (0.1, 0.3, 1, 3, 10)
_FEWEST_STEPS = 6
# A trial needs only its losses.
_BARE = {"preview_every": 0, "evaluate_every": 0, "checkpoint_every": 0, "keep_checkpoints": None}


class Moment(moment.Moment):
    def _repr_html_(self) -> str:
        from tunebook.views.batch import moment_figure
        from tunebook.views.markup import with_notes

        numbers = self.examples, self.losses, self.example_norms, self.layer_norms
        return with_notes(moment_figure(self.step, *numbers), "The step", [str(self.fault or "")])


@dataclass(frozen=True, repr=False)
class RateSearch:
    """It can go wherever runs are expected."""

    rate: float
    reason: str
    runs: list[Any]  # the recommended one first

    def __iter__(self) -> Iterator[Any]:
        return iter(self.runs)

    def __repr__(self) -> str:
        return self.reason

    def _repr_html_(self) -> str:
        from tunebook.views.comparison import paired_figure
        from tunebook.views.markup import with_notes

        figure = paired_figure(dict(enumerate(map(as_run, self.runs), 1)))
        return with_notes(figure, "Each rate's loss, less the best one's", [self.reason])


def find_rate(
    run: RunReader,
    step: int,
    out: str | os.PathLike[str],
    rates: Iterable[float] | None,
    steps: int,
    given: Mapping[str, Any],
    progress: bool,
    as_public: Callable[[RunReader], object],
) -> RateSearch:
    step = whole_step(run, step, 0, run.log.last_step())
    own = run.record.at(step + 1).config.learning_rate
    wanted = [float(f"{own * each:.3g}") for each in _FACTORS] if rates is None else rates
    tried = sorted({revise(run.config, {"learning_rate": each}).learning_rate for each in wanted})
    if not 2 <= len(tried) <= MOST_RUNS or not isinstance(steps, int) or steps < _FEWEST_STEPS:
        raise TunebookError(f"give 2 to {MOST_RUNS} rates, and at least {_FEWEST_STEPS} steps")
    if "learning_rate" in given:
        raise TunebookError("give the learning rates to try as `rates`")
    if is_run(folder := Path(os.path.expanduser(out)).resolve()):
        raise TunebookError(f"{folder}: is a run; give the search an `out` of its own")

    runs, job = dict[float, RunReader](), _sharing_one_model(run.job)
    for rate in tried:
        changes = {**_BARE, **alone(run), **given, "learning_rate": rate}
        sibling = next((each.folder for each in runs.values()), None)
        place = folder / f"learning_rate={rate:g}"
        with suppress(DivergedError):
            branch(run, step, place, changes, progress=progress, trial=Trial(steps, sibling, job))
        runs[rate] = RunReader(place)
    search = _recommend(runs, step)
    return replace(search, runs=list(map(as_public, search.runs)))


def _sharing_one_model(job: AnyJob) -> AnyJob:
    """Has every task build the same model. A learner gives it the weights that it begins with."""
    built: list[Any] = []

    def make_task(run: OpenRun[Record, Any]) -> tuple[Record, Task, State]:
        assert job.make_task
        record, task, state = job.make_task(run)

        def build(state: State, device: Any, dtype: Any) -> Any:
            if not built:
                built.append(task.build(state, device, dtype))
            return built[0]

        # A user's own model is loaded already.
        return record, replace(task, build=build) if task.is_pure else task, state

    return replace(job, make_task=make_task)


def _recommend(runs: Mapping[float, RunReader], step: int) -> RateSearch:
    from tunebook.views.comparison import gap, pair

    whole = {rate: run for rate, run in runs.items() if run.status.state == "finished"}
    if not whole:
        raise TunebookError(f"every rate diverged or was stopped; try some below {min(runs):g}")
    last = min(run.log.last_step() for run in whole.values())  # an earlier call may have gone on
    first = (step + last) // 2 + 1

    def loss(rate: float) -> float:
        table = whole[rate].log.table()
        return float(table["loss"][(table["step"] >= first) & (table["step"] <= last)].mean())

    best = min(whole, key=loss)
    said = [f"{best:g} has the lowest loss over steps {first:,} to {last:,}."]
    pairs = {rate: pair(whole[best], run) for rate, run in whole.items() if rate != best}
    gaps = {rate: gap(each, first) for rate, each in pairs.items() if each}
    if ties := [f"{rate:g}" for rate in pairs if rate not in gaps or not gaps[rate].is_clear]:
        said.append(f"It is not clearly better than {' or '.join(ties)}; more steps would tell.")
    if broken := [f"{rate:g}" for rate in runs if rate not in whole]:
        said.append(f"{' and '.join(broken)} diverged or did not finish.")
    if best in (min(runs), max(runs)):
        said.append(f"It is the {'lowest' if best == min(runs) else 'highest'} that was tried.")
    if (share := whole[best].record.rate(first) / best) < 0.25:
        said.append(f"The schedule is at {share:.0%} of its peak there, which favours high rates.")
    return RateSearch(best, " ".join(said), [runs[best], *(runs[r] for r in runs if r != best)])
