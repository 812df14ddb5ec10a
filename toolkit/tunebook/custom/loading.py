"""Giving a user's model the weights of a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from tunebook.adapters.peft_format import ORIGINAL
from tunebook.adapters.tensors import read_arrays
from tunebook.custom import fingerprints, frameworks
from tunebook.custom.job import FIRST_BUFFERS
from tunebook.custom.weights import CHECKSUMS, checksum
from tunebook.errors import TunebookError
from tunebook.runs.checkpoints import FIRST_WEIGHTS
from tunebook.runs.reader import RunReader, Step
from tunebook.training.lora import A, B, fitted, in_full, uncompiled
from tunebook.training.task import Arrays, State


def load_into(model: Any, run: RunReader, step: Step, accept_changed_weights: bool = False) -> None:
    """Changes nothing unless the checkpoint fits the model, compiled or not."""
    framework, checkpoint = frameworks.of(model), run.checkpoint(step)
    if not run.kind.has_adapter:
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
        digests = renamed(checkpoint.record.facts.get("weights", {}))
        checksums = renamed(checkpoint.record.facts.get(CHECKSUMS, {}))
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
            if key not in own or is_given:
                continue
            is_other = fingerprints.of_tensor(own[key]) != digests[key]
            if is_other or (key in checksums and checksum(model, own[key]) != checksums[key]):
                raise TunebookError(
                    f"{name}: was trained beside other values of {key} than this model has, so it "
                    "would not give the trained outputs. Make the model as it was made for the "
                    "run, with the same seed and dtype. To put it on another base deliberately, "
                    "pass accept_changed_weights=True"
                )
        keep_off()
    # Taking the adapter off again then leaves the model as the run began with it.
    framework.load(
        model, {k: v for k, v in first.items() if k in whole or not accept_changed_weights}
    )
    if alphas:
        framework.attach(model, State(factors | whole, alphas=alphas))
    framework.load(model, whole | buffers | renamed(saved.attributes))


def _name_among(paths: dict[str, str], key: str) -> str:
    """Returns a tensor's name in a model whose modules have these paths, by their plain names."""
    plain = uncompiled(key)
    ending = next((end[1:] for end in (A, B) if plain.endswith(end)), plain.rpartition(".")[2])
    path = plain.removesuffix(ending).removesuffix(".")
    return f"{paths.get(path, path)}.{ending}".removeprefix(".")


def read_first(path: Path) -> Arrays:
    """Returns the values that a run began with. What is missing or damaged is made up for by a
    model that is as it was first made."""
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
