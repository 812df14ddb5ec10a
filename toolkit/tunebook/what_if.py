"""Questions about a run's past: `run.at`, the moment before a step, and `run.find_rate`."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from tunebook.backends.frameworks import generators_kept
from tunebook.errors import TunebookError, warn
from tunebook.launch import sampling_process
from tunebook.launch.branch import Trial, alone, branch, run_before, whole_step
from tunebook.launch.phases import PhasedLearner, unlike_the_log
from tunebook.launch.progress import tracked
from tunebook.launch.train import on_this_device
from tunebook.runs.job import AnyJob, OpenRun
from tunebook.runs.reader import RunReader, as_run
from tunebook.runs.record import Record, is_run
from tunebook.training.config import Role, revise
from tunebook.training.kinds import split_name
from tunebook.training.streams import Floats
from tunebook.training.task import Data, DivergedError, Learner, Probe, State, Task
from tunebook.values import MOST_QUEUED


@dataclass(frozen=True)
class Fault:
    """Where a number that is not finite first arose."""

    layer: str | None  # None if it is outside every layer
    examples: list[str]
    stage: str  # "input", "output", "loss" or "gradient"

    def __str__(self) -> str:
        place = {
            "input": f"in what {self.layer} is given",
            "output": f"in the output of {self.layer}",
            "loss": "in the loss function, after the model",
            "gradient": f"in the backward pass, at {self.layer or 'the loss'}",
        }[self.stage]
        whose = f", for {', '.join(self.examples)}" if self.examples else ""
        return f"The first number that is not finite arises {place}{whose}."


@dataclass(frozen=True, eq=False, repr=False)
class Moment:
    """A run just before one of its steps. Nothing that is done with it changes the run. Under
    `tb.train`, `model` is a copy, whose frozen weights share their memory with the original's."""

    step: int
    model: Any
    batch: Any
    examples: list[str]  # the name of each row
    losses: Floats
    layer_norms: dict[str, float]  # of the step's gradient, before clipping
    fault: Fault | None
    _probe: Probe = field(kw_only=True)
    _guard: Callable[[], AbstractContextManager[object]] = field(kw_only=True)

    @property
    def grad_norm(self) -> float:
        return math.hypot(*self.layer_norms.values())

    @cached_property
    def example_norms(self) -> Floats:
        """The norm of the gradient of each example's own loss. It takes a backward pass for each,
        when it is first asked for."""
        with self._guard():
            return self._probe.example_norms()

    def loss(self) -> Any:
        """Runs the step's forward pass on `model` again, and returns the losses as a tensor."""
        with self._guard():
            return self._probe.forward()

    def __repr__(self) -> str:
        numbers = f"mean loss {self._probe.mean_loss:.4g}, gradient norm {self.grad_norm:.4g}"
        summary = f"<Before step {self.step}: {numbers}>"
        return f"{summary}\n{self.fault}" if self.fault else summary

    def _repr_html_(self) -> str:
        from tunebook.views.batch import moment_figure
        from tunebook.views.markup import with_notes

        numbers = self.examples, self.losses, self.example_norms, self.layer_norms
        return with_notes(moment_figure(self.step, *numbers), "The step", [str(self.fault or "")])


def moment_before(run: RunReader, step: int, given: Mapping[str, Any], progress: bool) -> Moment:
    """Replays a run up to a step. A run that failed has one more step than it logged."""
    step = whole_step(run, step, 1, run.log.last_step() + 1)
    sampling_process.unload()

    def plan(old: Record, settings: Mapping[str, Any], has_new_optimizer: bool = False) -> Record:
        others = set(settings) - set(old.config.keys_with(Role.MACHINE))
        if settings.get("optimizer") == old.config.optimizer:
            others.remove("optimizer")
        if has_new_optimizer:
            others.add("optimizer")
        if others:
            raise TunebookError(
                f"{min(others)} does not apply to a step that the run has taken; try it in a branch"
            )
        return replace(old, user_config=revise(old.user_config, alone(run) | dict(settings)))

    job, stored = run.job, replace(run_before(run, step - 1), read_only=True)
    with job.reopen(stored, given, plan) as opened:
        assert job.make_task
        point = opened.checkpoint
        here = on_this_device(opened.record, point, None)
        record, task, state = job.make_task(replace(opened, record=here, read_only=True))
        task.prepare(lambda items, label: tracked(items, label, progress and len(items) > 20))
        start = point.step if point else 0
        stepper = PhasedLearner(record, task, state, start)
        for each in tracked(range(start + 1, step), "Replaying", progress):
            stepper.step(task.data.load(task.data.plan(each)), record.rate(each))

        draws = task.data.plan(step)
        probe = stepper.learner.probe(stepper.ready(task.data.load(draws)))
        losses, norms = probe.gradient()
        names, fault = list(map(task.data.name, draws)), None
        if not np.isfinite([*losses, *norms.values()]).all():
            fault = _fault(probe, names, losses)
        elif step > run.log.last_step() and run.status.state == "failed":
            fault = _fault_in_evaluation(task.data, stepper.learner)
        if not task.is_pure:  # the model is the user's own, and goes back as it was
            probe.copy_model()
        _compare(run, step, losses)
        return Moment(
            step,
            probe.model,
            probe.batch(),
            names,
            losses,
            _by_layer(norms),
            fault,
            _probe=probe,
            _guard=nullcontext if task.is_pure else generators_kept,
        )


def _fault(probe: Probe, names: list[str], losses: Floats) -> Fault:
    is_bad = ~np.isfinite(losses.reshape(len(names), -1)).all(axis=1)
    layer, stage, rows = probe.first_fault(is_backward=not is_bad.any())
    rows = rows or np.flatnonzero(is_bad).tolist()
    return Fault(layer, list(dict.fromkeys(names[row] for row in rows)), stage)


def _fault_in_evaluation(data: Data, learner: Learner) -> Fault | None:
    """An evaluation may meet a bad example before a step does."""
    for draws in (each for batches in data.evaluation_batches().values() for each in batches):
        batch = data.load(draws)
        if not np.isfinite(losses := learner.evaluate(batch).losses).all():
            with learner.evaluating():
                return _fault(learner.probe(batch), list(map(data.name, draws)), losses)
    return None


def _by_layer(norms: Mapping[str, float]) -> dict[str, float]:
    layers = defaultdict(list)
    for name, norm in norms.items():
        layers[split_name(name)[0] or name].append(norm)
    return {name: math.hypot(*norms) for name, norms in layers.items()}


def _compare(run: RunReader, step: int, losses: Floats) -> None:
    if (line := run.log.line(step)) and (gap := unlike_the_log(losses, line["example_loss"])):
        warn(f"{run.folder}: the losses of step {step:,} {gap}")


_FACTORS = (0.1, 0.3, 1, 3, 10)
_FEWEST_STEPS = 6
# A trial needs only its losses.
_BARE = {"preview_every": 0, "evaluate_every": 0, "checkpoint_every": 0, "keep_checkpoints": None}
_BARE |= {"maximize": None, "minimize": None, "patience": None}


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
        from tunebook.views.markup import with_notes
        from tunebook.views.paired import paired_figure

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
    usual = run.record.at(step + 1).config.learning_rate
    wanted = [float(f"{usual * factor:.3g}") for factor in _FACTORS] if rates is None else rates
    tried = sorted({revise(run.config, {"learning_rate": each}).learning_rate for each in wanted})
    if not 2 <= len(tried) <= MOST_QUEUED or not isinstance(steps, int) or steps < _FEWEST_STEPS:
        raise TunebookError(f"give 2 to {MOST_QUEUED} rates, and at least {_FEWEST_STEPS} steps")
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
    from tunebook.views.paired import gap, pair

    whole = {rate: run for rate, run in runs.items() if run.status.state == "finished"}
    if not whole:
        raise TunebookError(f"every rate diverged or was stopped; try some below {min(runs):g}")
    last = min(run.log.last_step() for run in whole.values())  # an earlier call may have gone on
    first = (step + last) // 2 + 1

    def loss(rate: float) -> float:
        table = whole[rate].log.table()
        return float(table["loss"][(table["step"] >= first) & (table["step"] <= last)].mean())

    best = min(whole, key=loss)
    sentences = [f"{best:g} has the lowest loss over steps {first:,} to {last:,}."]
    pairs = {rate: pair(whole[best], run) for rate, run in whole.items() if rate != best}
    gaps = {rate: gap(each, first) for rate, each in pairs.items() if each}
    if ties := [f"{rate:g}" for rate in pairs if rate not in gaps or not gaps[rate].is_clear]:
        sentences.append(
            f"It is not clearly better than {' or '.join(ties)}; more steps would tell."
        )
    if broken := [f"{rate:g}" for rate in runs if rate not in whole]:
        sentences.append(f"{' and '.join(broken)} diverged or did not finish.")
    if best in (min(runs), max(runs)):
        sentences.append(
            f"It is the {'lowest' if best == min(runs) else 'highest'} that was tried."
        )
    if (share := whole[best].record.rate(first) / best) < 0.25:
        sentences.append(
            f"The schedule is at {share:.0%} of its peak there, which favours high rates."
        )
    return RateSearch(
        best, " ".join(sentences), [runs[best], *(runs[r] for r in runs if r != best)]
    )
