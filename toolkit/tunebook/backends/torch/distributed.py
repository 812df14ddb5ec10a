"""What workers exchange in a step: gradients, buffers, and the shards of a frozen model."""

import io
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import distributed, nn

from tunebook.backends import attributes
from tunebook.backends.torch import tensors
from tunebook.training.config import TrainingConfig
from tunebook.training.task import Arrays


def is_joined(config: TrainingConfig) -> bool:
    """This is False where one process draws samples or fills the cache for a run of several
    workers."""
    return config.workers > 1 and distributed.is_available() and distributed.is_initialized()


def is_sharded(config: TrainingConfig) -> bool:
    return config.shard and is_joined(config)


def sum_gradients(weights: Collection[nn.Parameter]) -> None:
    """Sums them in one message, so the order of every sum is the same after a resume.
    DistributedDataParallel regroups its buckets after the first step that it sees.

    A weight gets a gradient if any worker's examples gave it one.
    """
    users = torch.tensor(
        [w.grad is not None for w in weights], device=next(iter(weights)).device
    ).int()
    distributed.all_reduce(users)
    used = [weight for weight, count in zip(weights, users.tolist(), strict=True) if count]
    if not used:
        return
    gradients = [torch.zeros_like(w) if w.grad is None else w.grad.to_dense() for w in used]
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
    distributed.all_reduce(flat)
    for weight, gradient_here, total in zip(
        used, gradients, flat.split([w.numel() for w in used]), strict=True
    ):
        weight.grad = gradient_here.copy_(total.view(gradient_here.shape))


def sum_number(number: float, device: torch.device) -> float:
    total = torch.tensor(number, dtype=torch.float64, device=device)
    distributed.all_reduce(total)
    return float(total)


def share_attributes(model: nn.Module, changed: Arrays, device: torch.device) -> None:
    """Where any worker has `changed` the attributes beside a layer's buffers, gives them all the
    first one's attributes and buffers. Each may have grown a cache to another length."""
    if not sum_number(len(changed), device):
        return
    every: list[Any] = [None] * distributed.get_world_size()
    with torch.cuda.device(device if device.type == "cuda" else -1):  # where NCCL puts objects
        distributed.all_gather_object(every, changed)
        for name in sorted({name for of_worker in every for name in of_worker}):
            keys = {
                key
                for of_worker in every
                if name in of_worker
                for key in attributes.keys_of(of_worker[name])
            }
            _share_layer(tensors.layers(model)[name], keys, device)


def _share_layer(layer: nn.Module, keys: Collection[str], device: torch.device) -> None:
    """Buffers that are one tensor on the first worker are so on all, or `share_buffers` would
    count them differently."""
    plain = {key: vars(layer)[key] for key in keys if key in vars(layer)}
    message = [io.BytesIO()]
    torch.save((plain, layer._buffers), message[0])
    distributed.broadcast_object_list(message, 0)
    if distributed.get_rank():
        message[0].seek(0)
        for key in plain:  # the first worker may lack one
            del vars(layer)[key]
        plain, layer._buffers = torch.load(message[0], device, weights_only=True)
        vars(layer).update(plain)


def share_buffers(model: nn.Module) -> None:
    """Gives every worker the first one's buffers, which are the ones that a checkpoint holds."""
    for buffer in model.buffers():
        if buffer.layout == torch.strided and all(buffer.stride()):  # or it is a constant
            distributed.broadcast(buffer, 0)


def blocks(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the members of a model's lists, by name, each after those within it."""
    for name, child in module.named_children():
        yield from ((f"{name}.{inner}", block) for inner, block in blocks(child))
        if isinstance(module, nn.ModuleList) and _is_block(child):
            yield name, child


def _is_block(module: nn.Module) -> bool:
    """A lone layer, with LoRA or without, is too small to be worth a message of its own."""
    base_weights = [k for k, _ in module.named_parameters() if not re.search("lora_|lokr_", k)]
    return len(base_weights) > 2 and not isinstance(module, nn.ModuleList)


def shard(model: nn.Module, device: torch.device, whole: Iterable[nn.Module] = ()) -> None:
    """Keeps only this worker's part of the frozen weights, but for the parts that stay `whole`.
    FSDP2 gathers a block for each pass."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
    kept = {weight for part in whole for weight in part.parameters()}
    for module in (*(block for _, block in blocks(model)), model):
        ignored = {each for each in module.parameters() if each.requires_grad or each in kept}
        if not isinstance(module, FSDPModule) and ignored != set(module.parameters()):
            fully_shard(module, mesh=mesh, ignored_params=ignored)
