"""Fitting a run to its memory_budget, before any weights load."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunebook.backends.torch.device import choose_device, half_precision, has_own_memory
from tunebook.data.buckets import View
from tunebook.diffusion import memory
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.family import Family, checkpointed
from tunebook.diffusion.plan import Need
from tunebook.diffusion.record import DiffusionRecord
from tunebook.errors import amount
from tunebook.training.task import State

_FRAMEWORKS = 10**9  # Python and its libraries, or a GPU's context and workspaces
_USABLE = 0.9  # an allocator keeps some of what is freed
_CIRCUMSTANCES = ("quantize", "allow_quantize", "offloaded_blocks", "workers", "shard")
_CHOICES = ("micro_batch_size", "gradient_checkpointing", "checkpointed_blocks")


def fit(
    record: DiffusionRecord, family: Family, state: State, views: Sequence[View]
) -> tuple[DiffusionRecord, list[str]]:
    """Returns the record with its `memory_fit`, and any warnings. A choice stands for as long as
    the config that it was made for does, whatever a later release would estimate."""
    config = replace(record, memory_fit={}).config
    user_config, (device, whole) = record.user_config, memory.available(config)
    budget = config.memory_budget or 0
    footprint = memory.Footprint.of(family, config, state, views)
    circumstances = {
        "memory_budget": min(budget, whole),
        **{key: getattr(user_config, key) for key in (*_CIRCUMSTANCES, *_CHOICES)},
        "backend": config.backend,
        "precision": memory.precision(config),
        "bucket": list(footprint.bucket),
    }
    if record.memory_fit.get("for") != circumstances:
        is_free = (
            user_config.gradient_checkpointing is None and user_config.checkpointed_blocks is None
        )
        chosen = _place_weights(footprint, config, is_free)
        chosen |= _choose(footprint, config.model_copy(update=chosen), is_free)
        record = replace(record, memory_fit={"for": circumstances, "chosen": chosen})
    warnings = shortfalls(footprint.needs(record.config), record)
    if (away := footprint.offloaded(record.config)) > usable(memory.main_memory()):
        warnings.append(
            f"the offloaded blocks take {amount(away)} of this machine's "
            f"{amount(memory.main_memory())}"
            + "; quantize = 4 makes them smaller"
            * (record.config.quantize != 4)
        )
    if budget > whole:
        warnings.append(f"memory_budget is {amount(budget)}, and {device} has {amount(whole)}")
    return record, warnings


def room(config: DiffusionConfig) -> int:
    """Returns the bytes that the run's models and activations may take."""
    whole, budget = memory.available(config)[1], config.memory_budget
    return usable(min(budget, whole)) if budget else whole


def usable(size: int) -> int:
    """Returns what is left of so many bytes after the reserve."""
    return max(int(size * _USABLE) - _FRAMEWORKS, 0)


def shortfalls(needs: Mapping[str, Need], record: DiffusionRecord) -> list[str]:
    config = record.config
    available = room(config)
    limit = f"{memory.available(config)[0]} has {amount(available)}"
    if budget := config.memory_budget:
        limit = f"a memory_budget of {amount(budget)} leaves {amount(available)} after its reserve"
    return [
        f"{stage} needs about {amount(need.total)}, and {limit}; try "
        + ", or ".join(_cures(stage, record, has_encoders=len(needs) > 1))
        for stage, need in needs.items()
        if need.total > available
    ]


def lower_precision(config: DiffusionConfig) -> str | None:
    """Returns the 16-bit precision to suggest to a run in float32, if there is one."""
    half = half_precision(choose_device(config.device))
    # Where "auto" is float16, a run has float32 because float16 would not do.
    is_chosen = half == "float16" and config.precision == "float32"
    return half if memory.precision(config) == "float32" and not is_chosen else None


def _cures(stage: str, record: DiffusionRecord, has_encoders: bool) -> list[str]:
    """Returns the remedies that apply to this model and are not already in force."""
    config: DiffusionConfig = record.config
    has_budget, is_training = bool(config.memory_budget), stage == "training"
    pinned = [key for key in _CHOICES if getattr(record.user_config, key) is not None]
    half = lower_precision(config)
    cures = {
        f"leaving out {' and '.join(pinned)}": is_training and has_budget and bool(pinned),
        "memory_budget": is_training and not has_budget,
        "leaving out offloaded_blocks": has_budget
        and "encoding" not in stage
        and record.user_config.offloaded_blocks is not None
        and has_own_memory(config),
        "quantize = 4": has_encoders and config.quantize != 4 and "encoding" not in stage,
        f'precision "{half}"': has_encoders
        and half is not None
        and stage in ("encoding captions", "training"),
        "preview_every = 0": stage == "previews" and config.preview_every > 0,
        "a lower resolution": stage != "encoding captions",
    }
    return [cure for cure, applies in cures.items() if applies] or ["more memory"]


def _place_weights(
    footprint: memory.Footprint, config: DiffusionConfig, is_free: bool
) -> dict[str, int]:
    """Returns the least change to the frozen weights that leaves room for the leanest step: none,
    then fewer bits where the user allows them, and then the fewest blocks in main memory."""
    options: list[dict[str, int]] = [{}]
    if config.shard:
        return {}
    if config.allow_quantize and not config.quantize:
        options += [{"quantize": 8}, {"quantize": 4}]
    if config.offloaded_blocks is None and has_own_memory(config):
        counts = range(1, len(footprint.blocks(None)) + 1)
        options += [options[-1] | {"offloaded_blocks": count} for count in counts]
    blocks = len(footprint.working) - 1
    each = min(footprint.working) if is_free else footprint.working[checkpointed(config, blocks)]
    step = each * (config.slice_size if config.micro_batch_size else 1)
    spare = [room(config) - footprint.held(config.model_copy(update=own)) for own in options]
    # Previews that nothing would make room for get a warning, and do not slow the training.
    previews = footprint.previews.total if footprint.previews else 0
    needed = max(step, previews if previews <= max(spare) else 0)
    fitting = (own for own, left in zip(options, spare, strict=True) if needed <= left)
    return next(fitting, options[-1])


def _choose(footprint: memory.Footprint, config: DiffusionConfig, is_free: bool) -> dict[str, int]:
    """Chooses the fewest checkpointed blocks, since each is computed twice, and then the fewest
    slices. Where nothing fits, it chooses what takes the least."""
    most, available = config.slice_size, room(config)
    sizes = sorted({math.ceil(most / count) for count in range(1, most + 1)}, reverse=True)
    blocks = len(footprint.working) - 1
    options = [
        (size, count)
        for count in (range(blocks + 1) if is_free else [checkpointed(config, blocks)])
        for size in ([most] if config.micro_batch_size else sizes)
    ]
    spare = available - footprint.held(config)
    size, count = min(options, key=lambda each: max(each[0] * footprint.working[each[1]], spare))
    return {"micro_batch_size": size, "checkpointed_blocks": count}
