"""`run.at`: the moment before a step, rebuilt in this process."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from tunebook.backends.frameworks import generators_kept
from tunebook.errors import TunebookError, warn
from tunebook.launch import sampling_process
from tunebook.launch.branch import alone, run_before, whole_step
from tunebook.launch.phases import PhasedLearner, unlike_the_log
from tunebook.launch.progress import tracked
from tunebook.launch.train import on_this_device
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.config import Role, revise
from tunebook.training.lora import A, B
from tunebook.training.streams import Floats
from tunebook.training.task import Data, Learner, Probe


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
        whose = f", for {', '.join(self.examples)}" * bool(self.examples)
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
        numbers = f"mean loss {self.losses.mean():.4g}, gradient norm {self.grad_norm:.4g}"
        return f"<Before step {self.step}: {numbers}>" + f"\n{self.fault}" * bool(self.fault)


def rebuild(run: RunReader, step: int, given: Mapping[str, Any], progress: bool) -> dict[str, Any]:
    """Returns the fields of the Moment. A run that failed has one more step than it logged."""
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
        found = {"step": step, "model": probe.model, "batch": probe.batch(), "examples": names}
        found |= {"losses": losses, "layer_norms": _by_layer(norms), "fault": fault}
        return found | {"_probe": probe, "_guard": nullcontext if task.is_pure else generators_kept}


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
        is_lora = name.endswith((A, B))
        layers[name[: -len(A)] if is_lora else name.rpartition(".")[0] or name].append(norm)
    return {name: math.hypot(*own) for name, own in layers.items()}


def _compare(run: RunReader, step: int, losses: Floats) -> None:
    if (line := run.log.line(step)) and (gap := unlike_the_log(losses, line["example_loss"])):
        warn(f"{run.folder}: the losses of step {step:,} {gap}")
