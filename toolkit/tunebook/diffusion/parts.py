"""The parts of a diffusers pipeline: loaded one at a time, built with no weights, or made ready to
train."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from torch.utils import checkpoint

from tunebook import hub
from tunebook.adapters.names import SECOND_EXPERT, TEXT_ENCODER
from tunebook.backends.memory import OutOfMemoryError, naming_exhaustion
from tunebook.backends.torch import distributed, frozen, lora
from tunebook.backends.torch.device import undisturbed, with_same_draws
from tunebook.backends.weights import by_block
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import INDEX, Pretrained, checkpointed, has_part
from tunebook.errors import TunebookError
from tunebook.training.task import State

_LIBRARIES = {"diffusers": diffusers, "transformers": transformers}


def names(folder: Path, prefix: str = "") -> list[str]:
    index = hub.read_config(folder / INDEX)
    return [name for name in index if name.startswith(prefix) and has_part(index, name)]


def config(folder: Path, part: str) -> dict[str, Any]:
    """Returns a part's config, with its class's defaults for what the file leaves out."""
    if part == "scheduler":
        return dict(scheduler(folder).config)
    return dict(skeleton(folder, part).config)


def scheduler(folder: Path, **changes: Any) -> Any:
    saved = hub.read_config(folder / "scheduler/scheduler_config.json")
    return _class(folder, "scheduler").from_config(saved | changes)


def skeleton(folder: Path, part: str, with_buffers: bool = False) -> Any:
    """Returns a part with shapes and no weights. `with_buffers` has it compute what no file holds,
    such as a table of positions."""
    model_class, saved = _class(folder, part), hub.read_config(folder / part / "config.json")
    if saved.get("quantization_config"):
        raise TunebookError(
            f"{folder / part}: is already quantised; give the original model, and set `quantize`"
        )
    with init_empty_weights(include_buffers=False) if with_buffers else torch.device("meta"):
        if issubclass(model_class, diffusers.ModelMixin):
            return model_class.from_config(saved)
        return model_class(model_class.config_class.from_dict(saved))


def load(source: Pretrained, part: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Loads a frozen text encoder or VAE with its own library's loader."""
    folder, variant = source.folder, source.variants[part] or None

    def from_files() -> Any:
        return hub.load_whole(_class(folder, part), folder / part, dtype=dtype, variant=variant)

    with undisturbed(), hub.quiet():
        model = source.read(from_files)
    try:
        with naming_exhaustion(device):
            return model.to(device).requires_grad_(False)
    except OutOfMemoryError:
        return model.cpu().requires_grad_(False)  # slower, but an encoder runs only once


def named_as_in_files(encoder: Any) -> Any:
    """Returns a text encoder whose layers have the names in adapter files. CLIP's begin with
    `text_model`, a level that transformers has dropped."""
    if isinstance(encoder, transformers.CLIPTextModel) and not hasattr(encoder, "text_model"):
        (holder := torch.nn.Module()).add_module("text_model", encoder)
        return holder
    return encoder


def callable_of(named: Any) -> Any:
    """Returns the encoder that `named_as_in_files` was given."""
    return named.text_model if type(named) is torch.nn.Module else named


def tokenizer(folder: Path, part: str) -> Any:
    tokenizer_class = _class(folder, part)
    try:
        wanted = tokenizer_class.vocab_files_names.values()
        if wanted and not any((folder / part / name).exists() for name in wanted):
            raise ValueError("it has no vocabulary")  # transformers would make an empty one
        return tokenizer_class.from_pretrained(folder / part)
    except Exception as error:  # the tokenizers library raises plain Exception
        raise TunebookError(f"{folder / part}: cannot be read ({error})") from error


def image_processor(part: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    try:
        return AutoImageProcessor.from_pretrained(part, backend="pil")
    except (OSError, ValueError) as error:
        raise TunebookError(f"{part}: cannot be read ({error})") from error


def fingerprint(source: Pretrained, part: str) -> str:
    weights = hub.weight_patterns(part, source.variants.get(part, ""))
    patterns = (
        [f"{part}/*"]
        if part.startswith(("tokenizer", "processor"))
        else [f"{part}/*.json", *weights]
    )
    return hub.fingerprint(hub.matches(source.folder, patterns))


def _class(folder: Path, part: str) -> Any:
    try:
        library, name = hub.read_config(folder / INDEX)[part]
        return getattr(_LIBRARIES[library], name)
    except (KeyError, ValueError, TypeError, AttributeError) as error:
        raise TunebookError(
            f"{folder / INDEX}: names no {part} that diffusers or transformers has ({error})"
        ) from error


def with_adapter(model: Any, config: DiffusionConfig, state: State, device: torch.device) -> Any:
    """Returns the model with its LoRA layers, its checkpointed blocks and its memory layout."""
    lora.attach(model, state, dropout=config.lora_dropout)
    _checkpoint_blocks(model, config)
    if distributed.is_sharded(config):
        # The text encoders run outside the denoiser's pass, which is what gathers its weights.
        encoders = (part for name, part in model.named_children() if name.startswith(TEXT_ENCODER))
        distributed.shard(model, device, encoders)
    elif device.type != "mps" and not config.fps:  # video has no 2D convolutions
        model.to(memory_format=torch.channels_last)
    return model.eval()  # a denoiser trains without its dropout


def save_memory(model: Any, config: DiffusionConfig, offloaded: Collection[str]) -> None:
    """Has a loaded model checkpoint the blocks that this config does, and offload these weights."""
    _checkpoint_blocks(model, config)
    frozen.offload(model, offloaded)


def offloaded_weights(skeleton: Any, config: DiffusionConfig) -> list[str]:
    shapes = {name: tuple(weight.shape) for name, weight in skeleton.named_parameters()}
    return [name for block in by_block(shapes)[: config.offloaded_blocks or 0] for name in block]


def _checkpoint_blocks(model: Any, config: DiffusionConfig) -> None:
    places: dict[int, int] = {}  # of each block, in the order that they run

    def run(block: torch.nn.Module, *inputs: Any) -> Any:
        place = places.setdefault(id(block), len(places))
        if place < checkpointed(config, len(places)):
            call: Callable[..., Any] = block.__call__
            if config.lora_dropout:  # torch's checkpoint would not restore a Mac's generator
                call = with_same_draws(call, next(block.parameters()).device)
            return checkpoint.checkpoint(
                call, *inputs, use_reentrant=False, preserve_rng_state=False
            )
        return block(*inputs)

    if checkpointed(config, 1):
        model.enable_gradient_checkpointing(run)
    if second := getattr(model, SECOND_EXPERT, None):  # an example passes through only one
        _checkpoint_blocks(second, config)
