"""Giving a user's model the weights of a checkpoint, for good or for a while."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tunebook.adapters.peft_format import ORIGINAL
from tunebook.adapters.tensors import read_arrays
from tunebook.backends import attributes, frameworks
from tunebook.custom import ancestry, fingerprints
from tunebook.custom.record import CustomRecord
from tunebook.custom.task import FIRST_BUFFERS, UserCode, make_task
from tunebook.custom.weights import checksum
from tunebook.errors import TunebookError
from tunebook.launch.phases import PhasedLearner
from tunebook.runs import checkpoints
from tunebook.runs.checkpoints import FIRST_WEIGHTS, Checkpoint
from tunebook.runs.job import OpenRun
from tunebook.runs.reader import RunReader, Step
from tunebook.text import downloaded
from tunebook.training.config import revise
from tunebook.training.kinds import in_full, split_name
from tunebook.training.lora import fitted, uncompiled
from tunebook.training.task import Arrays, Data, State, Task

_MAKE_IT_ALIKE = (
    "Make the model as it was made for the run, with the same seed and dtype. To put it on another "
    "base deliberately, pass accept_changed_weights=True"
)


def load_into(
    model: Any,
    run: RunReader,
    step: Step,
    accept_changed_weights: bool = False,
    *,
    unchecked: Collection[str] = (),
    advice: str = _MAKE_IT_ALIKE,
) -> None:
    """Changes nothing unless the checkpoint fits the model, compiled or not. The frozen weights
    that are `unchecked` may differ from the run's, and `advice` is for when another does."""
    framework, checkpoint = frameworks.of(model), run.checkpoint(step)
    if not run.record.HAS_ADAPTER:
        checkpoint.adapter.as_lora()  # raises, and says how to load it
    saved, name = checkpoint.state, checkpoint.adapter.name
    with without_adapter(model) as keep_off:
        own, paths = framework.stored(model), {uncompiled(k): k for k, _ in model.named_modules()}

        def renamed(values: dict[str, Any]) -> dict[str, Any]:
            return {_name_among(paths, key): value for key, value in values.items()}

        weights, buffers = renamed(saved.weights), renamed(saved.buffers)
        alphas = {paths.get(uncompiled(k), k): alpha for k, alpha in saved.alphas.items()}
        whole = {key: weights.pop(key) for key in in_full(weights, alphas)}
        factors = fitted(weights, framework.layers(model), name)
        digests, checksums = {}, {}
        if isinstance(record := checkpoint.record, CustomRecord):
            digests, checksums = renamed(record.weights), renamed(record.selection.checksums)
        frozen = {key: buffers[key] for key in buffers.keys() & framework.weight_names(model)}
        for key, weight in (whole | frozen).items():
            if (shape := tuple(own[key].shape) if key in own else "absent") != weight.shape:
                raise TunebookError(
                    f"{name}: is for another model; {key} is {weight.shape} there and {shape} here"
                )
        # A later step may have changed a buffer that this checkpoint has no need to hold.
        first = renamed(read_first(run.folder / FIRST_BUFFERS))
        first |= renamed(read_first(run.folder / FIRST_WEIGHTS)) if alphas else {}
        first = {k: v for k, v in first.items() if k in own and own[k].shape == v.shape}
        for key in () if accept_changed_weights else digests:
            is_given = key in whole or key in buffers or key in first or ORIGINAL in key
            if key not in own or is_given or key in unchecked:
                continue
            is_other = fingerprints.of_tensor(own[key]) != digests[key]
            if is_other or (key in checksums and checksum(model, own[key]) != checksums[key]):
                raise TunebookError(
                    f"{name}: was trained beside other values of {key} than this model has, so it "
                    f"would not give the trained outputs. {advice}"
                )
        keep_off()
    # Taking the adapter off again then leaves the model as the run began with it.
    framework.load(
        model, {k: v for k, v in first.items() if k in whole or not accept_changed_weights}
    )
    if saved.kind:
        framework.attach(model, State(factors | whole, alphas=alphas, kind=saved.kind))
    framework.load(model, whole | buffers | renamed(saved.attributes))
    ancestry.recent.append(run.folder)


def _name_among(paths: dict[str, str], key: str) -> str:
    """Returns a tensor's name in a model whose modules have these paths, by their plain names."""
    path, suffix = split_name(uncompiled(key))
    return (paths.get(path, path) + suffix).removeprefix(".")


def read_first(path: Path) -> Arrays:
    """Returns the values that a run began with, or none if the file cannot be read."""
    downloaded(path)  # a failure of that must not pass for a run that has none
    with suppress(OSError, TunebookError):
        return read_arrays(path)
    return {}


@contextmanager
def without_adapter(model: Any) -> Iterator[Callable[[], bool]]:
    """Takes any LoRA layers of ours off the model. They are put back afterwards, unless the
    function that this yields is called, which returns whether there were any."""
    framework = frameworks.of(model)
    with ExitStack() as undo:
        if adapter := framework.detach(model):
            undo.callback(framework.attach, model, adapter)

        def keep_off() -> bool:
            undo.pop_all()
            return adapter is not None

        yield keep_off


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
        # A buffer that is neither saved nor moved by the run is part of the code, as RoPE's is.
        stored = framework.stored(model)
        stored |= {k: v for k, v in framework.statistics(model).items() if k in moved}
        caches = moved.keys() - framework.weight_names(model)  # which may have grown
        fitting = {
            name: value
            for name, value in values.items()
            if name in stored and (name in caches or stored[name].shape == value.shape)
        }
        layers = {attributes.name_of(path) for path, _ in model.named_modules()}
        first = attributes.at_start({k: v for k, v in trained.attributes.items() if k in layers})
        weights_at_risk = {*values, *moved, *(() if has_lora else framework.trainable(model))}
        snapshot = frameworks.ModelSnapshot(model, weights_at_risk)
        try:
            framework.load(model, fitting | first)
            yield
        finally:
            snapshot.restore()


def learner_at(
    code: UserCode, record: CustomRecord, point: Checkpoint | None, settings: Mapping[str, Any]
) -> tuple[PhasedLearner, Data]:
    """Returns a learner in this process, for a model that is borrowed. It writes nothing."""
    record, task, state = task_at(code, record, point, settings)
    return PhasedLearner(record, task, state, point.step if point else 0), task.data


def task_at(
    code: UserCode, record: CustomRecord, point: Checkpoint | None, settings: Mapping[str, Any]
) -> tuple[CustomRecord, Task, State]:
    """Returns what `learner_at` makes its learner of."""
    if record.user_config.workers > 1:  # whose devices this machine may lack
        settings = {**settings, "device": "cpu" if record.user_config.device == "cpu" else "auto"}
    record = replace(record, user_config=revise(record.user_config, {**settings, **_ALONE}))
    return make_task(OpenRun(record, point, replace(code, show=None), read_only=True))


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
