"""Computing with a user's model at some point of a run, and giving it back as it was."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.backends import attributes
from tunebook.custom import frameworks
from tunebook.custom.job import FIRST_BUFFERS, CustomJob
from tunebook.custom.loading import read_first, without_adapter
from tunebook.launch.local import Context
from tunebook.launch.phases import PhasedLearner
from tunebook.runs import checkpoints
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.record import Record
from tunebook.training.config import revise
from tunebook.training.lora import in_full
from tunebook.training.task import Arrays, Data, State

_ALONE = {"workers": 1, "shard": False, "ray_address": None}


def saved_values(point: Checkpoint) -> Arrays:
    """Returns what a checkpoint holds of the model itself, which is all but LoRA's factors."""
    state = point.state
    return state.buffers | {k: state.weights[k] for k in in_full(state.weights, state.alphas)}


def values_at(folder: Path, point: Checkpoint | None) -> Arrays:
    """Returns the values that the model had at a checkpoint, or at the start."""
    saved = saved_values(point) if point else read_first(folder / checkpoints.FIRST_WEIGHTS)
    return read_first(folder / FIRST_BUFFERS) | saved


@contextmanager
def borrowed(
    model: Any, values: Arrays, has_lora: bool, newest: Checkpoint | None = None
) -> Iterator[None]:
    """Gives the model these values for a while. The run's `newest` checkpoint tells which buffers,
    frozen weights and attributes training has moved."""
    framework, trained = frameworks.of(model), newest.state if newest else State({})
    moved = trained.buffers
    with without_adapter(model):
        modes = [(module, module.training) for _, module in model.named_modules()]
        # A buffer that is neither saved nor moved by the run is part of the code, as RoPE's is.
        stored = framework.stored(model)
        stored |= {k: v for k, v in framework.statistics(model).items() if k in moved}
        home = framework.home(model)
        before = framework.changeable(model, not has_lora)
        for name in ({*values, *moved} - before.keys()) & stored.keys():
            before[name] = frameworks.as_array(stored[name])
        caches = moved.keys() - framework.weight_names(model)  # which may have grown
        fitting = {
            name: value
            for name, value in values.items()
            if name in stored and (name in caches or stored[name].shape == value.shape)
        }
        layers = {attributes.name_of(path) for path, _ in model.named_modules()}
        first = attributes.at_start({k: v for k, v in trained.attributes.items() if k in layers})
        restore = framework.snapshot(model)
        try:
            framework.load(model, fitting | first)
            yield
        finally:
            framework.detach(model)
            restore()
            framework.load(model, before)
            if home:
                framework.place(model, home)
            for module, mode in modes:  # a module comes before its children, which it sets too
                module.train(mode)


def learner_at(
    job: CustomJob, record: Record, point: Checkpoint | None, settings: Mapping[str, Any]
) -> tuple[PhasedLearner, Data]:
    """Returns a learner in this process, for a model that is borrowed. It writes nothing."""
    if record.asked.workers > 1:  # whose devices this machine may lack
        settings = {**settings, "device": "cpu" if record.asked.device == "cpu" else "auto"}
    record = replace(record, asked=revise(record.asked, {**settings, **_ALONE}))
    context = Context(record.asked.out, record, point, is_looking=True)
    record, task, state = replace(job, show=None).make_task(context)
    return PhasedLearner(record, task, state, point.step if point else 0), task.data


def is_narrow(model: Any) -> bool:
    """Whether a model without LoRA layers of ours has weights of fewer than 32 bits."""
    framework = frameworks.of(model)
    stored = framework.stored(model)
    names = stored.keys() & framework.weight_names(model)
    return any(str(stored[name].dtype).endswith(("16", "8")) for name in names)


def rounding(has_narrow_weights: bool, environment: Mapping[str, str]) -> float:
    """Returns how far apart, as a share, two kernels or two machines may put the same loss."""
    if has_narrow_weights or environment["precision"] != "float32":
        return 3e-2
    return 1e-4 if environment["device"].startswith("cpu") else 2e-3  # a GPU may use TF32
