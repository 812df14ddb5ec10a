"""What an export for peft needs to know of a torch model, besides its trained weights."""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from tunebook.adapters.adapter import PEFT
from tunebook.adapters.peft_format import MERGED, ORIGINAL, PREFIX, TIES
from tunebook.backends.torch import lora
from tunebook.custom import pretrained
from tunebook.errors import TunebookError
from tunebook.training.lora import in_full, uncompiled
from tunebook.training.task import State

# These take LoRA's first values out of the base model's weights, by chance or by the data.
_UNREPEATABLE = ("pissa_niter", "lora_ga", "corda", "astra")
_CONTAINERS = (nn.ParameterList, nn.ParameterDict, nn.ModuleList, nn.ModuleDict)
_FAST_PATH_OFF = "torch.backends.mha.set_fastpath_enabled(False)"


def refuse_peft_layers(model: nn.Module, has_targets: bool) -> None:
    """Raises if the layers that peft has put on the model would make a run's result wrong."""
    layers = _peft_layers(model)
    if has_targets and (layers or _is_peft_model(model)):
        raise TunebookError(
            "the model already has an adapter of peft's, and no export could hold that and LoRA on "
            "`targets` too. To train that adapter on, load it with is_trainable=True and leave "
            "`targets` out. To train a new one on top, first merge it: "
            "model = PeftModel.from_pretrained(base, folder).merge_and_unload()"
        )
    if torch.backends.mha.get_fastpath_enabled() and (skipped := on_fast_path(model, layers)):
        raise TunebookError(
            f"in evaluation mode, torch's fast path skips peft's layer on {uncompiled(skipped[0])}"
            f". Give the plain model and `targets`, or call {_FAST_PATH_OFF} here and wherever "
            "the adapter is loaded"
        )


def on_fast_path(model: nn.Module, layers: Iterable[str]) -> list[str]:
    """Returns the layers whose weights torch's encoder layer reads in evaluation mode, without
    calling them. That skips peft's LoRA, though not ours."""

    def is_read(name: str) -> bool:
        path, _, own = name.rpartition(".")
        parent = model.get_submodule(path)
        if not isinstance(parent, nn.TransformerEncoderLayer):
            return False
        attention = parent.self_attn
        return bool(
            own in ("linear1", "linear2")
            and parent.activation_relu_or_gelu
            and attention.batch_first
            and attention.in_proj_bias is not None
            and attention.num_heads % 2 == 0
        )

    return list(filter(is_read, layers))


def _peft_layers(model: nn.Module) -> dict[str, Any]:
    """Whoever added one has imported peft."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    modules = model.named_modules()
    return {k: v for k, v in modules if tuners and isinstance(v, tuners.BaseTunerLayer)}


def _is_peft_model(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(lora.unwrapped(model), peft.PeftModel)


def peft_options(model: nn.Module, state: State) -> dict[str, Any]:
    """Returns the options, or nothing if there can be no export. The model has no LoRA layers of
    ours, and `state` is the run's first."""
    if not state.alphas:
        options = _of_wrapped(model)
        return options and options | _ties(model)
    layers = [model.get_submodule(name) for name in state.alphas]
    options = {"fan_in_fan_out": any(map(lora.is_transposed, layers)), **_auto_mapping(model)}
    if saved := _modules_to_save(model, state):
        options["modules_to_save"] = saved
    uses = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    for name, layer in zip(state.alphas, layers, strict=True):
        if uses[layer] > uses[model.get_submodule(name.rpartition(".")[0])]:
            options["refusal"] = (
                f"the model holds {uncompiled(name)} under two names, and peft would put LoRA on "
                "only one of them"
            )
        if pretrained.is_mamba(model) and name.endswith((".out_proj", ".conv1d")):
            options["refusal"] = (
                f"peft takes no LoRA on {uncompiled(name)} of a Mamba model, so an export needs "
                "`targets` without it"
            )
    return options | _merged(model, state) | _ties(model)


def _merged(model: nn.Module, state: State) -> dict[str, Any]:
    """Where peft's LoRA layer would be skipped, the export adds the update to the weight."""
    layers = on_fast_path(model, state.alphas)
    owners = Counter(each for layer in model.modules() for each in layer.parameters(recurse=False))
    for name in layers:
        weight: Any = model.get_submodule(name).weight
        is_held = f"{name}.weight" in state.buffers
        if not is_held or weight.element_size() < 4 or owners[weight] > 1:
            return {
                "refusal": f"torch's fast path would skip peft's LoRA on {uncompiled(name)}, and "
                "the update cannot be merged into a 16-bit, quantised or tied weight"
            }
    return {MERGED: list(map(uncompiled, layers))} if layers else {}


def _ties(model: nn.Module) -> dict[str, Any]:
    """transformers' `load_adapter` unties a weight that it loads, so it needs each of its names."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if ORIGINAL not in name:
            names.setdefault(weight, []).append(uncompiled(name))
    ties = {alias: first for first, *others in names.values() for alias in others}
    return {TIES: ties} if ties and hasattr(model, "load_adapter") else {}


def _auto_mapping(model: nn.Module) -> dict[str, Any]:
    """Every AutoPeftModel class loads an adapter that names its model's class. A `task_type` would
    suit only one of them."""
    model_class = type(lora.unwrapped(model))
    if not hasattr(model_class, "from_pretrained"):
        return {}
    names = {"base_model_class": model_class.__name__, "parent_library": model_class.__module__}
    return {"auto_mapping": names}


def _modules_to_save(model: nn.Module, state: State) -> list[str]:
    """Returns the layers that are trained in full, and of which peft can safely make a copy. It
    loads any other weight into the base model, which keeps a tied one tied. Its task classes copy
    a head as a whole, and fail if a part of it is listed too."""
    trained = in_full(state.weights, state.alphas)
    exported = {*trained, *state.buffers}
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    paths = {uncompiled(path) for path, _ in model.named_modules(remove_duplicate=False)}
    head_layers = pretrained.heads(model)
    heads = [path for path, layer in model.named_modules() if layer in head_layers]

    def owner(weight: str) -> str:
        within = (head for head in heads if weight.startswith(f"{head}."))
        return next(within, weight.rpartition(".")[0])

    found = []
    for path in sorted(set(map(owner, trained)) - {""}):
        layer, name = model.get_submodule(path), uncompiled(path)
        is_whole = all(f"{path}.{key}" in exported for key in layer.state_dict())
        is_tied = any(uses[weight] > 1 for weight in layer.parameters())
        is_container = isinstance(layer, _CONTAINERS)
        is_container |= bool(list(layer.children())) and path not in heads
        is_ambiguous = any(other.endswith(f".{name}") for other in paths)  # peft matches the end
        if name and is_whole and not (is_tied or is_container or is_ambiguous):
            found.append(name)
    return found


def _of_wrapped(model: nn.Module) -> dict[str, Any]:
    """Returns the options for a PeftModel, or for a model that has peft's layers with no wrapper,
    as after transformers' `add_adapter`."""
    wrapped: Any = lora.unwrapped(model)
    active = {name for layer in _peft_layers(model).values() for name in layer.active_adapters}
    if not active or not hasattr(wrapped, "peft_config"):
        return {}
    adapter = min(active)
    saved = sys.modules["peft"].get_peft_model_state_dict(
        wrapped, wrapped.state_dict(keep_vars=True), adapter, save_embedding_layers=False
    )
    # bias="all" also gives the biases inside a layer that peft has copied, which it never loads.
    saved = {k: v for k, v in saved.items() if ORIGINAL not in k and ".modules_to_save." not in k}
    ours = {weight: name for name, weight in lora.trainable(model).items()}
    if not ours.keys() >= (pefts := set(saved.values())):
        return {}
    # peft loads any weight by its own name, such as a head that was unfrozen by hand.
    unfrozen = ours.keys() - pefts
    saved |= {k: v for k, v in wrapped.named_parameters(remove_duplicate=False) if v in unfrozen}
    names = {ours[weight]: key for key, weight in saved.items()}
    config = json.loads(json.dumps(wrapped.peft_config[adapter].to_dict(), default=sorted))
    options: dict[str, Any] = {"config": config, "weight_names": names}
    if not _is_peft_model(model):
        options[PREFIX] = PEFT
    if not config["task_type"]:
        config |= _auto_mapping(wrapped if PREFIX in options else wrapped.get_base_model())
    if (start := str(config.get("init_lora_weights"))).startswith(_UNREPEATABLE):
        refusal = f'init_lora_weights="{start}" changed the base in a way that peft cannot repeat'
        return options | {"refusal": refusal}
    if len(active) > 1:
        return options | {"refusal": "several adapters were active, and peft's folder holds one"}
    # peft wants a tied weight under each of its keys.
    kept = {key: names[ours[weight]] for key, weight in saved.items()}
    copies = {uncompiled(key): uncompiled(source) for key, source in kept.items() if key != source}
    return options | ({"copies": copies} if copies else {})
