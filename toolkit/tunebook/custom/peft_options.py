"""What an export for peft needs to know of a torch model, besides its trained weights."""

import json
import sys
from collections import Counter
from typing import Any

from torch import nn

from tunebook.adapters.peft_format import ORIGINAL, TIES
from tunebook.backends.torch import lora
from tunebook.training.lora import in_full, uncompiled
from tunebook.training.task import State

# These take LoRA's first values out of the base model's weights, by chance or by the data.
_UNREPEATABLE = ("pissa_niter", "lora_ga", "corda", "astra")


def is_wrapped_by_peft(model: nn.Module) -> bool:
    peft = sys.modules.get("peft")
    return peft is not None and isinstance(lora.unwrapped(model), peft.PeftModel)


def peft_options(model: nn.Module, state: State) -> dict[str, Any]:
    """Returns the options, or nothing if there can be no export. The model has no LoRA layers of
    ours, and `state` is the run's first."""
    if not state.alphas:
        options = _of_wrapped(model) if is_wrapped_by_peft(model) else {}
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
    return options | _ties(model)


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
    loads any other weight into the base model, which keeps a tied one tied."""
    trained = in_full(state.weights, state.alphas)
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    paths = {uncompiled(path) for path, _ in model.named_modules(remove_duplicate=False)}
    found = []
    for path in sorted({name.rpartition(".")[0] for name in trained} - {""}):
        layer, name = model.get_submodule(path), uncompiled(path)
        is_whole = all(f"{path}.{key}" in trained for key in layer.state_dict())
        is_tied = any(uses[weight] > 1 for weight in layer.parameters())
        is_container = isinstance(layer, nn.ParameterList | nn.ParameterDict)
        is_container |= bool(list(layer.children()))
        is_ambiguous = any(other.endswith(f".{name}") for other in paths)  # peft matches the end
        if name and is_whole and not (is_tied or is_container or is_ambiguous):
            found.append(name)
    return found


def _of_wrapped(model: nn.Module) -> dict[str, Any]:
    wrapped: Any = lora.unwrapped(model)
    active = wrapped.active_adapter
    ours = {weight.data_ptr(): name for name, weight in lora.trainable(model).items()}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        wrapped, adapter_name=active, save_embedding_layers=False
    )
    names = {ours.get(weight.data_ptr()): name for name, weight in saved.items()}
    if names.keys() != {*ours.values()}:
        return {}
    config = json.loads(json.dumps(wrapped.peft_config[active].to_dict(), default=sorted))
    if (start := str(config.get("init_lora_weights"))).startswith(_UNREPEATABLE):
        refusal = f'init_lora_weights="{start}" changed the base in a way that peft cannot repeat'
        return {"config": config, "weight_names": names, "refusal": refusal}
    if not config["task_type"]:
        config |= _auto_mapping(wrapped.get_base_model())
    # peft wants a tied weight under each of its keys.
    kept = {key: names[ours[weight.data_ptr()]] for key, weight in saved.items()}
    copies = {uncompiled(key): uncompiled(source) for key, source in kept.items() if key != source}
    return {"config": config, "weight_names": names} | ({"copies": copies} if copies else {})
