"""Fitting a run to its memory_budget, before any weights load."""

import math
from collections.abc import Mapping
from dataclasses import replace

from tunebook.core.protocols import Family, State
from tunebook.core.settings import Settings
from tunebook.data.buckets import View
from tunebook.data.plan import Need, amount
from tunebook.models import memory
from tunebook.store.record import Record

_FRAMEWORKS = 10**9  # Python and its libraries, or a GPU's context and workspaces
_USABLE = 0.9  # an allocator keeps some of what is freed
_CIRCUMSTANCES = (
    *("memory_budget", "quantize", "workers", "shard"),
    *("micro_batch_size", "gradient_checkpointing", "checkpointed_blocks"),
)
_CURES = {
    "encoding captions": 'precision "bfloat16"',
    "training": "quantize, gradient_checkpointing, or a lower resolution or micro_batch_size",
    "previews": "quantize, a lower resolution, or preview_every = 0",
}


def fit(record: Record, family: Family, state: State, view: View) -> tuple[Record, list[str]]:
    """The record with its choice, and any warnings. A choice stands for as long as the settings
    that it was made for do, whatever a later release would estimate."""
    settings = Settings.of(replace(record, fit={}).config)
    asked, (device, whole) = record.asked, memory.available(settings)
    circumstances = {
        **{key: getattr(asked, key) for key in _CIRCUMSTANCES},
        "backend": settings.backend,
        "precision": memory.precision(settings),
        "bucket": list(view.bucket),
    }
    footprint = memory.Footprint.of(family, settings, state, view)
    if record.fit.get("for") != circumstances:
        is_free = asked.gradient_checkpointing is None and asked.checkpointed_blocks is None
        chosen = _choose(footprint, settings, is_free)
        record = replace(record, fit={"for": circumstances, "chosen": chosen})
    warnings = shortfalls(footprint.needs(Settings.of(record.config)), settings)
    if (budget := settings.memory_budget or 0) > whole:
        warnings.append(f"memory_budget is {amount(budget)}, and {device} has {amount(whole)}")
    return record, warnings


def room(settings: Settings) -> tuple[str, int]:
    """What bounds the run's models and activations, and the bytes that it leaves them."""
    device, whole = memory.available(settings)
    if not (budget := settings.memory_budget):
        return device, whole
    usable = max(int(min(budget, whole) * _USABLE) - _FRAMEWORKS, 0)
    return f"a memory_budget of {amount(budget)}, less its reserve,", usable


def shortfalls(needs: Mapping[str, Need], settings: Settings) -> list[str]:
    limit, available = room(settings)
    cures = _CURES | (
        {"training": "quantize, or a lower resolution"} if settings.memory_budget else {}
    )
    return [
        f"{stage} needs about {amount(need.total)}, and {limit} has {amount(available)}; "
        f"try {cures.get(stage, 'a lower resolution')}"
        for stage, need in needs.items()
        if need.total > available
    ]


def _choose(footprint: memory.Footprint, settings: Settings, is_free: bool) -> dict[str, int]:
    """The fewest checkpointed blocks, since each is computed twice, and then the fewest slices.
    Where nothing fits, what takes the least."""
    most, available = settings.slice_size, room(settings)[1]
    sizes = sorted({math.ceil(most / count) for count in range(1, most + 1)}, reverse=True)
    blocks = len(footprint.working) - 1
    options = [
        (size, count)
        for count in (range(blocks + 1) if is_free else [settings.checkpointed(blocks)])
        for size in ([most] if settings.micro_batch_size else sizes)
    ]
    size, count = min(options, key=lambda each: max(footprint.training(*each).total, available))
    return {"micro_batch_size": size, "checkpointed_blocks": count}
