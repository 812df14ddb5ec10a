"""Which of a user's weights a run trains, and which others its checkpoints hold."""

import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from tunebook.backends import frameworks
from tunebook.backends.frameworks import as_array
from tunebook.custom.record import CustomConfig, Selection
from tunebook.errors import TunebookError, counted, suggest
from tunebook.training.kinds import of_layers
from tunebook.training.lora import initial_state, uncompiled
from tunebook.training.task import State

_CUT_OFF = "None of the inputs have requires_grad"  # how torch's reentrant checkpoint tells of it


def choose(model: Any, config: CustomConfig) -> Selection:
    """Returns the weights which train in full beside LoRA, and the frozen ones
    which an export needs because the base model's files lack them or have other values."""
    framework = frameworks.of(model)
    framework.refuse_peft_layers(model, bool(config.targets))
    new, held = framework.new_weights(model)
    if config.targets:
        trained = in_full = sorted({*new, *_named(model, config.also_train or ())})
    else:
        trained, in_full = list(framework.trainable(model)), []
    held = [name for name in (*new, *held) if name not in trained]
    changed, are_few = framework.changed_weights(model, {*trained, *held})
    held += changed if are_few else []
    sums = {k: checksum(model, v) for k, v in framework.stored(model).items() if k not in trained}
    return Selection(tuple(in_full), tuple(held), () if are_few else tuple(changed), sums)


def checksum(model: Any, tensor: Any) -> str:
    """Returns a checksum of every value in one of the model's tensors. Its fingerprint reads only
    some, and so misses a few edited rows."""
    sums = frameworks.of(model).bit_sums(tensor)
    return f"{zlib.crc32(b''.join(as_array(each).tobytes() for each in sums)):08x}"


def _named(model: Any, patterns: Sequence[str]) -> list[str]:
    """Returns the weights that have a pattern among the dotted parts of one of their names."""
    framework, found = frameworks.of(model), []
    aliases, stored = framework.weight_names(model), framework.stored(model) if patterns else {}
    for pattern in patterns:
        part = f".{uncompiled(pattern)}."
        names = [name for alias, name in aliases.items() if part in f".{uncompiled(alias)}."]
        if not names:
            valid = {word for alias in aliases for word in uncompiled(alias).split(".")}
            raise TunebookError(
                f'also_train: "{pattern}" matches no layer or weight; {suggest(pattern, valid)}'
            )
        if quantised := [name for name in names if not framework.can_train(stored[name])]:
            raise TunebookError(
                f"also_train: {quantised[0]} is quantised, so it cannot be trained. Leave that "
                "layer unquantised, or give it LoRA with `targets`"
            )
        found += names
    return found


def first_state(model: Any, config: CustomConfig, selection: Selection) -> State:
    """Returns the state before step 1, for a model without LoRA layers of ours."""
    framework = frameworks.of(model)
    stored = framework.stored(model)
    held = {name: as_array(stored[name]) for name in selection.held}
    if not config.targets:
        trainable = framework.trainable(model)
        return State({name: as_array(each) for name, each in trainable.items()}, buffers=held)
    in_full = {name: as_array(stored[name]) for name in selection.in_full}
    layers = framework.layers(model)
    try:
        if not layers:
            raise TunebookError("the model has no inner layer that can take LoRA")
        draws_by = str if selection.seeds_by_compiled_name else uncompiled
        state = initial_state(layers, config, framework.outside_all_linear(model), draws_by)
    except TunebookError as error:
        raise TunebookError(f"{error}. LoRA goes on {framework.LORA_LAYERS}") from None
    alphas = {k: alpha for k, alpha in state.alphas.items() if f"{k}.weight" not in in_full}
    if not alphas:
        raise TunebookError(
            f"every layer in `targets`, such as {min(state.alphas)}, is trained in full, so none "
            "is left for LoRA. Name others, or leave `targets` out and freeze the rest yourself"
        )
    factors = of_layers(state.weights, alphas)
    # An export merges these layers' updates, for which it needs their weights.
    merged = (f"{layer}.weight" for layer in framework.on_fast_path(model, alphas))
    for name in merged if selection.holds_merged_weights else ():
        if name in stored and framework.can_train(stored[name]):
            held[name] = as_array(stored[name])
    return replace(state, weights=factors | in_full, alphas=alphas, buffers=held)


def refusing_bypassed_layers(loss: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Returns a Task's loss whose first pass in each mode raises if the model uses a LoRA layer's
    weight without calling the layer, as Mamba does with dt_proj, or if gradient checkpointing
    cuts the layer off from the gradient."""
    checked_modes: set[bool] = set()

    def checked(model: Any, part: Any) -> Any:
        if model.training in checked_modes:
            return loss(model, part)
        layers = frameworks.of(model).adapted(model)
        for layer in layers.values():
            layer.uses.clear()
        with warnings.catch_warnings(record=True) as told:
            warnings.filterwarnings("always", _CUT_OFF)
            result = loss(model, part)
        cut_off = [
            k for k, v in layers.items() if v.uses - {"read"} == {"called without gradients"}
        ]
        if cut_off and model.training and any(_CUT_OFF in str(each.message) for each in told):
            raise TunebookError(
                f"LoRA on {uncompiled(cut_off[0])} would get no gradient, since it is in a "
                "reentrant gradient checkpoint whose inputs are frozen. Give "
                "torch.utils.checkpoint use_reentrant=False"
            )
        for each in told:
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        if bypassed := [name for name, layer in layers.items() if layer.uses == {"read"}]:
            raise TunebookError(
                f"the model reads the weight of {uncompiled(bypassed[0])} and never calls that "
                "layer, so LoRA on it would do nothing. Leave it out of `targets`, or train it in "
                "full with `also_train`"
            )
        checked_modes.add(model.training)
        return result

    return checked


def idle_layer_warnings(model: Any) -> list[str]:
    """Returns a warning if some of a trained model's LoRA layers still change nothing."""
    layers = frameworks.of(model).adapted(model)
    idle = [name for name, layer in layers.items() if not as_array(layer.up).any()]
    if not idle or len(idle) == len(layers):  # the first step has told of a gradient of zero
        return []
    return [
        f"{counted(len(idle), 'LoRA layer')} learnt nothing, such as {uncompiled(idle[0])}: the "
        "loss has not depended on them. You can leave them out of `targets`"
    ]


def layers_of(names: Iterable[str]) -> list[str]:
    """Returns the layers that have these weights, for a message."""
    return list(dict.fromkeys(uncompiled(name).rpartition(".")[0] or name for name in names))
