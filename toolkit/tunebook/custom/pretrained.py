"""Which of a transformers model's weights its published files cannot give back."""

import re
import sys
from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from tunebook.adapters.peft_format import ORIGINAL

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
        from tunebook.custom import published  # which needs what transformers brings

        configs = getattr(part, "peft_config", {}).values()
        starts = (str(getattr(each, "init_lora_weights", "")).lower() for each in configs)
        is_changed_by_peft = any(start.startswith(_CHANGED_BY_PEFT) for start in starts)
        own = {
            _PEFT_LEVELS.sub("", name): tensor
            for name, tensor in _tensors(part)
            if tensor in names and not (is_changed_by_peft and ".base_layer." in name)
        }
        changed |= {own[name] for name in published.differing(part, own)}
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
