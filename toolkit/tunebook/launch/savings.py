"""The settings that would take less memory: the next one to try, and a set that would fit."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tunebook import models
from tunebook.backends.torch.device import choose_device, half_precision
from tunebook.core.config import revise
from tunebook.core.errors import TunebookError
from tunebook.core.protocols import State
from tunebook.data.plan import Need
from tunebook.launch import budget
from tunebook.launch.job import Job, make_job
from tunebook.models import memory

if TYPE_CHECKING:
    from tunebook.launch.midi_job import MidiJob

_OF_THE_WEIGHTS = ("precision", "quantize")


def savings(job: "Job | MidiJob") -> Iterator[tuple[str, Any]]:
    """Yields config keys and values that are not in force, those that cost the least first."""
    settings = job.settings
    if settings.slice_size > 1:
        yield "micro_batch_size", 1
    if isinstance(job, Job):
        if settings.checkpointed_blocks is None and not settings.gradient_checkpointing:
            yield "gradient_checkpointing", True
        elif settings.checkpointed_blocks is not None:
            bare = memory.Footprint.of(job.family, settings, State({}, {}, {}), job.bucket_views())
            blocks = len(bare.working) - 1
            if settings.checkpointed_blocks < blocks:
                yield "checkpointed_blocks", blocks
    half = half_precision(choose_device(settings.device))
    # Where "auto" is float16, a run has float32 because float16 would not do.
    is_chosen = half == "float16" and settings.precision == "float32"
    if memory.precision(settings) == "float32" and not is_chosen:
        yield "precision", half
    if not isinstance(job, Job) or job.data.texts is None:
        return
    if not settings.shard:
        yield from (("quantize", bits) for bits in (8, 4) if bits < (settings.quantize or 16))
    if isinstance(side := settings.resolution, int):
        smaller = (side * quarters // 4 // 64 * 64 for quarters in (3, 2))
        yield from (("resolution", each) for each in smaller if each >= 256)


def next_to_try(job: "Job | MidiJob", while_loading: bool) -> str:
    """Returns the advice for a run that has run out of memory."""
    for key, value in savings(job):
        if key == "resolution":
            return f"start a new run with {_spelt({key: value})}"
        if key in _OF_THE_WEIGHTS or not while_loading:
            return f"resume with {_spelt({key: value})}"
    if isinstance(job, Job):
        return "use a device with more memory, a smaller model, or smaller pictures or clips"
    return "start a new run with a lower sequence_length or decoder_width"


def needs(job: Job, state: State) -> dict[str, Need]:
    """Returns the memory that each stage of the job takes."""
    settings = job.settings
    return memory.Footprint.of(job.family, settings, state, job.bucket_views()).needs(settings)


def peak(stages: dict[str, Need]) -> int:
    """Text encoders are left out: on CUDA they move to the CPU if they do not fit."""
    return max(need.total for stage, need in stages.items() if stage != "encoding captions")


def what_would_fit(job: Job, state: State, pretrained: models.Pretrained) -> str:
    """Returns a sentence with the first savings that together leave the device a reserve."""
    whole = memory.available(job.settings)[1]
    room = budget.usable(min(whole, job.settings.memory_budget or whole))
    changes: dict[str, Any] = {}
    for key, value in savings(job):
        changes[key] = value
        defaults = {k: v for k, v in job.record.defaults.items() if k != "preview_bucket"}
        record = replace(job.record, asked=revise(job.record.asked, changes), defaults=defaults)
        try:
            stages = needs(make_job(None, record, pretrained), state)
        except TunebookError:  # such as quantize, where its extra is not installed
            del changes[key]
            continue
        if peak(stages) <= room:
            return f"It would fit with {_spelt(changes)}"
        if stages.pop("previews", None) and peak(stages) <= room:
            return f"It would fit with {_spelt(changes | {'preview_every': 0})}"
    return f"It would not fit even with {_spelt(changes)}" if changes else "Nothing would fit"


def _spelt(changes: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())
