"""Fitting a run to its memory_budget, before any weights load."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tunebook.backends.torch.device import choose_device, half_precision
from tunebook.core.protocols import Family, State
from tunebook.core.settings import Settings
from tunebook.data.buckets import View
from tunebook.data.plan import Need, amount
from tunebook.models import memory
from tunebook.store.record import Record

_FRAMEWORKS = 10**9  # Python and its libraries, or a GPU's context and workspaces
_USABLE = 0.9  # an allocator keeps some of what is freed
_CHOICES = ("micro_batch_size", "gradient_checkpointing", "checkpointed_blocks")


def fit(
    record: Record, family: Family, state: State, views: Sequence[View]
) -> tuple[Record, list[str]]:
    """The record with its choice, and any warnings. A choice stands for as long as the settings
    that it was made for do, whatever a later release would estimate."""
    settings = Settings.of(replace(record, fit={}).config)
    asked, (device, whole) = record.asked, memory.available(settings)
    budget = settings.memory_budget or 0
    footprint = memory.Footprint.of(family, settings, state, views)
    circumstances = {
        "memory_budget": min(budget, whole),
        **{key: getattr(asked, key) for key in ("quantize", "workers", "shard", *_CHOICES)},
        "backend": settings.backend,
        "precision": memory.precision(settings),
        "bucket": list(footprint.bucket),
    }
    if record.fit.get("for") != circumstances:
        is_free = asked.gradient_checkpointing is None and asked.checkpointed_blocks is None
        chosen = _choose(footprint, settings, is_free)
        record = replace(record, fit={"for": circumstances, "chosen": chosen})
    warnings = shortfalls(footprint.needs(Settings.of(record.config)), record)
    if budget > whole:
        warnings.append(f"memory_budget is {amount(budget)}, and {device} has {amount(whole)}")
    return record, warnings


def room(settings: Settings) -> int:
    """The bytes that the run's models and activations may take."""
    whole, budget = memory.available(settings)[1], settings.memory_budget
    return usable(min(budget, whole)) if budget else whole


def usable(size: int) -> int:
    """What is left of so many bytes after the reserve."""
    return max(int(size * _USABLE) - _FRAMEWORKS, 0)


def shortfalls(needs: Mapping[str, Need], record: Record) -> list[str]:
    settings = Settings.of(record.config)
    available = room(settings)
    limit = f"{memory.available(settings)[0]} has {amount(available)}"
    if budget := settings.memory_budget:
        limit = f"a memory_budget of {amount(budget)} leaves {amount(available)} after its reserve"
    return [
        f"{stage} needs about {amount(need.total)}, and {limit}; try "
        + ", or ".join(_cures(stage, record, settings, has_encoders=len(needs) > 1))
        for stage, need in needs.items()
        if need.total > available
    ]


def _cures(stage: str, record: Record, settings: Settings, has_encoders: bool) -> list[str]:
    """Only those that apply to this model, and are not in force."""
    has_budget, is_training = bool(settings.memory_budget), stage == "training"
    pinned = [key for key in _CHOICES if getattr(record.asked, key) is not None]
    cures = {
        f"leaving out {' and '.join(pinned)}": is_training and has_budget and bool(pinned),
        "memory_budget": is_training and not has_budget,
        "quantize = 4": has_encoders and settings.quantize != 4 and "encoding" not in stage,
        f'precision "{half_precision(choose_device(settings.device))}"': has_encoders
        and memory.precision(settings) == "float32"
        and stage in ("encoding captions", "training"),
        "preview_every = 0": stage == "previews" and settings.preview_every > 0,
        "a lower resolution": stage != "encoding captions",
    }
    return [cure for cure, applies in cures.items() if applies] or ["more memory"]


def _choose(footprint: memory.Footprint, settings: Settings, is_free: bool) -> dict[str, int]:
    """The fewest checkpointed blocks, since each is computed twice, and then the fewest slices.
    Where nothing fits, what takes the least."""
    most, available = settings.slice_size, room(settings)
    sizes = sorted({math.ceil(most / count) for count in range(1, most + 1)}, reverse=True)
    blocks = len(footprint.working) - 1
    options = [
        (size, count)
        for count in (range(blocks + 1) if is_free else [settings.checkpointed(blocks)])
        for size in ([most] if settings.micro_batch_size else sizes)
    ]
    size, count = min(options, key=lambda each: max(footprint.training(*each).total, available))
    return {"micro_batch_size": size, "checkpointed_blocks": count}
