"""Which of a transformers model's weights its published files cannot give back."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from tunebook.adapters.peft_format import ORIGINAL

_HEADS = ("classifier", "score", "qa_outputs")  # peft trains these, whether or not they are new


def new_weights(model: nn.Module) -> tuple[list[str], list[str]]:
    """Returns the names of the weights that should train beside LoRA, such as a new head's, and of
    the others that an adapter must hold, such as embeddings with added tokens."""
    trained: set[nn.Parameter] = set()
    held: set[nn.Parameter] = set()
    for part in _transformers_models(model):
        resized = _resized_embeddings(part)
        unloaded, doubtful = _unloaded(part)
        new = (_heads(part) | unloaded) - resized
        held |= resized | doubtful | new
        if not hasattr(part, "peft_config"):  # or peft has chosen what trains
            trained |= new
        if part.name_or_path:
            held |= set(_outside_published_parts(model))
    # peft keeps an unused original of each layer that it saves, which a tied layer may still use.
    aliases = model.named_parameters(remove_duplicate=False)
    used = {weight for name, weight in aliases if ORIGINAL not in name}
    names = {
        weight: name
        for name, weight in model.named_parameters()
        if weight in used and type(weight) is nn.Parameter and weight.is_floating_point()
    }
    return (
        [name for weight, name in names.items() if weight in trained],
        [name for weight, name in names.items() if weight in held and weight not in trained],
    )


def output_layers(model: nn.Module) -> list[str]:
    """Returns the names of the layers that give a language model's logits."""
    layers = [part.get_output_embeddings() for part in _transformers_models(model)]
    return [name for name, layer in model.named_modules() if layer in layers]


def _transformers_models(model: nn.Module) -> Iterator[Any]:
    """Yields the outermost ones. Whoever made one has imported its base class."""
    library = sys.modules.get("transformers.modeling_utils")
    if library and isinstance(model, library.PreTrainedModel):
        yield model
    elif library:
        for child in model.children():
            yield from _transformers_models(child)


def _heads(model: Any) -> set[nn.Parameter]:
    heads = (layer for name, layer in model.named_children() if name in _HEADS)
    return {weight for layer in heads for weight in layer.parameters()}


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
    try:
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    except NotImplementedError:  # so nothing can have resized them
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
