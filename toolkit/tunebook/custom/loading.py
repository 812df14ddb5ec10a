"""Giving a user's model the weights of a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from tunebook.custom import fingerprints, frameworks
from tunebook.errors import TunebookError, warn
from tunebook.runs.reader import RunReader, Step
from tunebook.training.lora import fitted


def load_into(model: Any, run: RunReader, step: Step) -> None:
    """Changes nothing unless the checkpoint fits the model."""
    framework, checkpoint = frameworks.of(model), run.checkpoint(step)
    if not run.kind.has_adapter:
        checkpoint.adapter.as_lora()  # raises, and says how to load it
    state, name = checkpoint.state, checkpoint.adapter.name
    with without_adapter(model) as keep_off:
        own = framework.stored(model)
        if state.alphas:
            state = replace(state, weights=fitted(state.weights, framework.layers(model), name))
        for key, weight in () if state.alphas else state.weights.items():
            if (shape := tuple(own[key].shape) if key in own else "absent") != weight.shape:
                raise TunebookError(
                    f"{name}: is for another model; {key} is {weight.shape} there and {shape} here"
                )
        keep_off()
    first = checkpoint.record.facts.get("weights", {})
    frozen = [key for key in first if key in own and key not in state.weights | state.buffers]
    if other := [key for key in frozen if fingerprints.of_tensor(own[key]) != first[key]]:
        warn(
            f"{name}: was trained beside other values of {other[0]} than this model has, so its "
            "outputs will differ. Make the model as it was made for the run, with the same seed"
        )
    if state.alphas:
        framework.attach(model, state)
    framework.load(model, state.weights | state.buffers)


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
