"""What workers exchange in a step: the adapter's gradients, and the shards of a frozen model."""

from collections.abc import Iterable, Iterator

import torch
from torch import distributed, nn

from tunebook.core.settings import Settings


def is_joined(settings: Settings) -> bool:
    """False where one process draws samples or fills the cache for a run of several workers."""
    return settings.workers > 1 and distributed.is_available() and distributed.is_initialized()


def is_sharded(settings: Settings) -> bool:
    return settings.shard and is_joined(settings)


def sum_gradients(weights: Iterable[nn.Parameter]) -> None:
    """In one message, so the order of every sum is the same after a resume. DistributedDataParallel
    regroups its buckets after the first step that it sees."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
    distributed.all_reduce(flat)
    for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(total.view(gradient.shape))


def blocks(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The members of a model's lists, by name, each after those within it."""
    for name, child in module.named_children():
        yield from ((f"{name}.{inner}", block) for inner, block in blocks(child))
        if isinstance(module, nn.ModuleList) and _is_block(child):
            yield name, child


def _is_block(module: nn.Module) -> bool:
    """A lone layer, with LoRA or without, is too small to be worth a message of its own."""
    own = [name for name, _ in module.named_parameters() if "lora_" not in name]
    return len(own) > 2 and not isinstance(module, nn.ModuleList)


def shard(model: nn.Module, device: torch.device) -> None:
    """Keep only this worker's part of the frozen weights. FSDP2 gathers a block for each pass."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    for module in (*(block for _, block in blocks(model)), model):
        if not isinstance(module, FSDPModule):
            trained = {weight for weight in module.parameters() if weight.requires_grad}
            fully_shard(module, mesh=mesh, ignored_params=trained)
