"""What a model of transformers or peft needs: which of its weights its published files cannot give
back, and the options with which peft loads an export.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunebook.adapters.adapter import PEFT
from tunebook.adapters.peft_format import MERGED, ORIGINAL, PREFIX, TIES
from tunebook.backends.torch import lora
from tunebook.backends.torch.adapted import is_transposed
from tunebook.errors import TunebookError
from tunebook.training.kinds import in_full
from tunebook.training.lora import uncompiled
from tunebook.training.task import State

# peft trains these, whether or not they are new, and its task classes load no adapter without them.
_HEADS = ("classifier", "score", "pre_classifier", "qa_outputs")
# Their fused kernel reads out_proj's weight, so peft takes no adapter that has LoRA on it.
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
_PEFT_LEVELS = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
# With these, peft takes LoRA's first values out of the base, and does so again when it loads.
_CHANGED_BY_PEFT = ("pissa", "olora", "loftq")
_MOST_HELD = 1 << 24  # changed values besides the embeddings', which add 64 MiB to a checkpoint


def new_weights(model: nn.Module) -> tuple[list[str], list[str]]:
    """Returns the names of the weights that should train beside LoRA, such as a new head's, and of
    the others that an adapter must hold, such as embeddings with added tokens."""
    trained: set[nn.Parameter] = set()
    held: set[Tensor] = set()
    for part in _transformers_models(model):
        resized = _resized_embeddings(part)
        unloaded, doubtful = _unloaded(part)
        in_heads = {weight for head in heads(part) for weight in head.parameters()}
        new = (in_heads | unloaded) - resized
        held |= resized | doubtful | new
        held |= {each for head in heads(part) for each in head.buffers()}
        if not hasattr(part, "peft_config"):  # or peft has chosen what trains
            trained |= new
        if part.name_or_path:
            held |= set(_outside_published_parts(model))
    names = _names(model)
    return (
        [name for weight, name in names.items() if weight in trained],
        [name for weight, name in names.items() if weight in held and weight not in trained],
    )


def changed_weights(model: nn.Module, known: Collection[str]) -> tuple[list[str], bool]:
    """Returns the names of the weights and buffers that differ from the published files, besides
    the `known` ones, and whether they are few enough for each checkpoint to hold."""
    names = {tensor: name for tensor, name in _names(model).items() if name not in known}
    changed: set[Tensor] = set()
    embeddings: set[Tensor] = set()
    for part in (each for each in _transformers_models(model) if each.name_or_path):
        # which needs what transformers brings

        configs = getattr(part, "peft_config", {}).values()
        starts = (str(getattr(each, "init_lora_weights", "")).lower() for each in configs)
        is_changed_by_peft = any(start.startswith(_CHANGED_BY_PEFT) for start in starts)
        by_file_name = {
            _PEFT_LEVELS.sub("", name): tensor
            for name, tensor in _tensors(part)
            if tensor in names and not (is_changed_by_peft and ".base_layer." in name)
        }
        changed |= {by_file_name[name] for name in _differing_from_files(part, by_file_name)}
        embeddings |= _embeddings(part)
    are_few = sum(tensor.numel() for tensor in changed - embeddings) <= _MOST_HELD
    return [name for tensor, name in names.items() if tensor in changed], are_few


def outside_all_linear(model: nn.Module) -> list[str]:
    """Returns the names of the layers that give a language model's logits, and of Mamba's that
    LoRA cannot reach."""
    layers = []
    for part in _transformers_models(model):
        layers.append(part.get_output_embeddings())
        if is_mamba(part):
            layers += [v for k, v in part.named_modules() if k.endswith((".out_proj", ".dt_proj"))]
    return [name for name, layer in model.named_modules() if layer in layers]


def is_mamba(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "model_type", None) in _MAMBAS


def heads(model: nn.Module) -> list[nn.Module]:
    parts = _transformers_models(model)
    return [layer for part in parts for name, layer in part.named_children() if name in _HEADS]


def _tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors that the model would save, under each of their names."""
    saved = model.state_dict(keep_vars=True)
    return ((name, each) for name, each in saved.items() if isinstance(each, Tensor))


def _names(model: nn.Module) -> dict[Tensor, str]:
    """Returns the name in a checkpoint of each tensor that one can hold."""
    # peft keeps an unused original of each layer that it saves, which a tied layer may still use.
    used = {tensor for name, tensor in _tensors(model) if ORIGINAL not in name}
    weights = {
        weight: name
        for name, weight in model.named_parameters()
        if weight in used and type(weight) is nn.Parameter and weight.is_floating_point()
    }
    return weights | {buffer: name for name, buffer in model.named_buffers() if buffer in used}


def _transformers_models(model: nn.Module) -> Iterator[Any]:
    """Yields the outermost ones. Whoever made one has imported its base class."""
    library = sys.modules.get("transformers.modeling_utils")
    if library and isinstance(model, library.PreTrainedModel):
        yield model
    elif library:
        for child in model.children():
            yield from _transformers_models(child)


def _unloaded(model: Any) -> tuple[set[nn.Parameter], set[nn.Parameter]]:
    """Returns the weights that `from_pretrained` made at random, and those that it may have.

    It marks each weight that it reads from a file. A deep copy has lost the marks, and so is judged
    by its layout: what a task adds to the base model is new, and a pooler may be.
    """
    weights = set(model.parameters())
    if loaded := {each for each in weights if getattr(each, "_is_hf_initialized", False)}:
        unsaved = model._keys_to_ignore_on_save or ()  # such as a table of sines, made each time
        computed = {each for name, each in model.named_parameters() if name in unsaved}
        return weights - loaded - computed, set()
    added = weights - set(model.base_model.parameters())
    poolers = {each for name, each in model.named_parameters() if "pooler" in name.split(".")}
    if (output := model.get_output_embeddings()) is None:
        new, doubtful = added, poolers
    else:
        new, doubtful = set(), poolers | (added - {output.weight})
    return new, doubtful if model.name_or_path else set()


def _resized_embeddings(model: Any) -> set[nn.Parameter]:
    """Returns the embeddings' weights, unless the files are seen to have the same vocabulary."""
    size = getattr(model.config.get_text_config(), "vocab_size", None)
    if not size or not model.name_or_path or size == _published_vocabulary(model):
        return set()
    return _embeddings(model)


def _embeddings(model: Any) -> set[nn.Parameter]:
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:  # a model of pictures or sound may have none
        return set()
    return {weight for layer in layers if layer is not None for weight in layer.parameters()}


def _published_vocabulary(model: Any) -> int | None:
    try:
        config = type(model.config).from_pretrained(model.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return None
    return getattr(config.get_text_config(), "vocab_size", None)


def _outside_published_parts(model: nn.Module) -> Iterator[nn.Parameter]:
    """Yields the weights that a user's own class has added around pretrained models."""
    if not hasattr(model, "from_pretrained"):
        yield from model.parameters(recurse=False)
        for child in model.children():
            yield from _outside_published_parts(child)


_FILE = "model.safetensors"  # pytorch_model.bin is a pickle, and so is not read
_PLAIN = (torch.bfloat16, torch.float16, torch.float32, torch.float64)  # any other is quantised
_BLOCK = re.compile(r".*?\.\d+\.|")
_CHUNK = 1 << 20  # values that are converted at a time


def _differing_from_files(model: Any, tensors: Mapping[str, Tensor]) -> list[str]:
    """Returns the names of those of the model's tensors that have other values in its files. One
    that is quantised, or that the files on this machine lack, is taken to be the same.

    Nothing on a weight tells that it was edited in place, as a merged adapter's are, so its values
    are compared. The files are mapped and never loaded, and nothing is downloaded."""
    files = _published_tensors(model.name_or_path)
    # The files may have a block's weights fused or split, which takes a copy of the block to redo.
    blocks: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if files and type(tensor) in (Tensor, torch.nn.Parameter) and tensor.dtype in _PLAIN:
            blocks[_BLOCK.findall(name)[0]][name] = tensor
    prefix, found = f"{model.base_model_prefix}.", []
    for block in blocks.values():
        saved = _as_saved(model, block)
        changed, only_renamed = set(), set(saved.values()) & set(block.values())
        for key, tensor in saved.items():
            keys = (key, key.removeprefix(prefix), prefix + key)
            published = next((files[each] for each in keys if each in files), None)
            if published is not None and _differs(tensor, published):
                changed.add(tensor)
        if changed - only_renamed:
            changed |= set(block.values()) - only_renamed
        found += [name for name, tensor in block.items() if tensor in changed]
    return found


@torch.no_grad()
def _as_saved(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors with the names and the layout that they have in the model's files."""
    from transformers.core_model_loading import revert_weight_conversion

    try:
        return dict(revert_weight_conversion(model, tensors))
    except Exception:  # a conversion that has no inverse, or that needs a weight left out here
        return tensors


def _differs(tensor: Tensor, published: Tensor) -> bool:
    """A model that was loaded in 16 bits and then widened still counts as the published one."""
    if published.shape != tensor.shape or published.dtype not in _PLAIN:
        return False
    ours, theirs = (each.detach().reshape(-1).split(_CHUNK) for each in (tensor, published))
    return not any(
        all(
            torch.equal(part, other.to(part.device).to(loaded_as).to(part.dtype))
            for part, other in zip(ours, theirs, strict=True)
        )
        for loaded_as in (tensor.dtype, torch.bfloat16, torch.float16)
    )


def _published_tensors(name: str) -> dict[str, Tensor]:
    """Returns the tensors in a local folder, or in the Hugging Face cache."""
    from safetensors.torch import load_file

    try:
        if path := find_file(name, _FILE):
            return load_file(path)
        if index := find_file(name, f"{_FILE}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return {k: v for each in shards for k, v in load_file(index.parent / each).items()}
    except Exception:  # each reader has its own errors, and a file that none can read tells nothing
        return {}
    return {}


def find_file(name: str, file: str) -> Path | None:
    """Returns a model's file in its folder or in the Hugging Face cache, if it is there."""
    from huggingface_hub import try_to_load_from_cache  # which a model without transformers spares

    path = Path(name, file) if Path(name).is_dir() else try_to_load_from_cache(name, file)
    return Path(path) if isinstance(path, str | Path) and Path(path).is_file() else None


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
        path, _, attribute = name.rpartition(".")
        parent = model.get_submodule(path)
        if not isinstance(parent, nn.TransformerEncoderLayer):
            return False
        attention = parent.self_attn
        return bool(
            attribute in ("linear1", "linear2")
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
    if state.kind is None:
        options = _of_wrapped(model)
        return options and options | _ties(model)
    layers = [model.get_submodule(name) for name in state.alphas]
    options = {"fan_in_fan_out": any(map(is_transposed, layers)), **_auto_mapping(model)}
    if saved := _modules_to_save(model, state):
        options["modules_to_save"] = saved
    uses = Counter(layer for _, layer in model.named_modules(remove_duplicate=False))
    for name, layer in zip(state.alphas, layers, strict=True):
        if uses[layer] > uses[model.get_submodule(name.rpartition(".")[0])]:
            options["refusal"] = (
                f"the model holds {uncompiled(name)} under two names, and peft would put LoRA on "
                "only one of them"
            )
        if is_mamba(model) and name.endswith((".out_proj", ".conv1d")):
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
    head_layers = heads(model)
    head_paths = [path for path, layer in model.named_modules() if layer in head_layers]

    def owner(weight: str) -> str:
        within = (head for head in head_paths if weight.startswith(f"{head}."))
        return next(within, weight.rpartition(".")[0])

    found = []
    for path in sorted(set(map(owner, trained)) - {""}):
        layer, name = model.get_submodule(path), uncompiled(path)
        is_whole = all(f"{path}.{key}" in exported for key in layer.state_dict())
        is_tied = any(uses[weight] > 1 for weight in layer.parameters())
        is_container = isinstance(layer, _CONTAINERS)
        is_container |= bool(list(layer.children())) and path not in head_paths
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
