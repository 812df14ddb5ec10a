"""Making a frozen torch denoiser ready to train."""

from typing import Any

import torch
from torch.utils import checkpoint

from tunebook.adapters.names import SECOND_EXPERT
from tunebook.backends.torch import distributed, lora
from tunebook.config import Config
from tunebook.diffusion.family import checkpointed
from tunebook.training.task import State


def with_adapter(model: Any, config: Config, state: State, device: torch.device) -> Any:
    """Returns the model with its LoRA layers, its checkpointed blocks and its memory layout."""
    lora.attach(model, state)
    _checkpoint_blocks(model, config)
    if distributed.is_sharded(config):
        distributed.shard(model, device)
    elif device.type != "mps" and not config.fps:  # video has no 2D convolutions
        model.to(memory_format=torch.channels_last)
    return model.eval()  # a denoiser trains without its dropout


def _checkpoint_blocks(model: Any, config: Config) -> None:
    places: dict[int, int] = {}  # of each block, in the order that they run

    def run(block: torch.nn.Module, *inputs: Any) -> Any:
        place = places.setdefault(id(block), len(places))
        if place < checkpointed(config, len(places)):
            return checkpoint.checkpoint(block.__call__, *inputs, use_reentrant=False)
        return block(*inputs)

    if checkpointed(config, 1):
        model.enable_gradient_checkpointing(run)
    if second := getattr(model, SECOND_EXPERT, None):  # an example passes through only one
        _checkpoint_blocks(second, config)
