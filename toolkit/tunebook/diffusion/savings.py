"""The settings that would take less memory: the next one to try, and a set that would fit."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tunebook.backends.torch.device import has_own_memory
from tunebook.backends.weights import by_block
from tunebook.diffusion import budget, family, memory, models
from tunebook.diffusion.plan import Need
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.training import DiffusionSetup, assemble, make_setup
from tunebook.errors import TunebookError, amount
from tunebook.runs.checkpoints import Checkpoint
from tunebook.training.config import revise
from tunebook.training.task import State

_OF_THE_WEIGHTS = ("precision", "quantize", "offloaded_blocks")


def savings(job: DiffusionSetup) -> Iterator[tuple[str, Any]]:
    """Yields config keys and values that are not in force, those that cost the least first."""
    config = job.config
    if config.slice_size > 1:
        yield "micro_batch_size", 1
    if config.checkpointed_blocks is None and not config.gradient_checkpointing:
        yield "gradient_checkpointing", True
    elif config.checkpointed_blocks is not None:
        bare = memory.Footprint.of(job.family, config, State({}), job.bucket_views())
        if config.checkpointed_blocks < (blocks := len(bare.working) - 1):
            yield "checkpointed_blocks", blocks
    if half := budget.lower_precision(config):
        yield "precision", half
    if job.data.conditioning is None:
        return
    if not config.shard:
        yield from (("quantize", bits) for bits in (8, 4) if bits < (config.quantize or 16))
    if has_own_memory(config) and not config.shard:
        shapes = {name: tuple(w.shape) for name, w in job.family.skeleton().named_parameters()}
        if (config.offloaded_blocks or 0) < (blocks := len(by_block(shapes))):
            yield "offloaded_blocks", blocks
    if isinstance(side := config.resolution, int):
        smaller = (side * quarters // 4 // 64 * 64 for quarters in (3, 2))
        yield from (("resolution", each) for each in smaller if each >= 256)


def next_to_try(job: DiffusionSetup, while_loading: bool) -> str:
    """Returns the advice for a run that has run out of memory."""
    for key, value in savings(job):
        if key == "resolution":
            return f"start a new run with {_as_toml({key: value})}"
        if key in _OF_THE_WEIGHTS or not while_loading:
            return f"resume with {_as_toml({key: value})}"
    return "use a device with more memory, a smaller model, or smaller pictures or clips"


def needs(job: DiffusionSetup, state: State) -> dict[str, Need]:
    """Returns the memory that each stage of the job takes."""
    config = job.config
    return memory.Footprint.of(job.family, config, state, job.bucket_views()).needs(config)


def peak(stages: dict[str, Need]) -> int:
    """Returns the largest need but that of text encoders, which on CUDA fall back to the CPU."""
    return max(need.total for stage, need in stages.items() if stage != "encoding captions")


def what_would_fit(job: DiffusionSetup, state: State, pretrained: family.Pretrained) -> str:
    """Returns a sentence with the first savings that together leave the device a reserve."""
    whole = memory.available(job.config)[1]
    room = budget.usable(min(whole, job.config.memory_budget or whole))
    changes: dict[str, Any] = {}
    for key, value in savings(job):
        changes[key] = value
        defaults = {k: v for k, v in job.record.defaults.items() if k != "preview_bucket"}
        record = replace(
            job.record, user_config=revise(job.record.user_config, changes), defaults=defaults
        )
        try:
            stages = needs(make_setup(None, record, pretrained), state)
        except TunebookError:  # such as quantize, where its extra is not installed
            del changes[key]
            continue
        if peak(stages) <= room:
            return f"It would fit with {_as_toml(changes)}"
        if stages.pop("previews", None) and peak(stages) <= room:
            return f"It would fit with {_as_toml(changes | {'preview_every': 0})}"
    return f"It would not fit even with {_as_toml(changes)}" if changes else "Nothing would fit"


def _as_toml(changes: dict[str, Any]) -> str:
    return ", ".join(f"{key} = {json.dumps(value)}" for key, value in changes.items())


def refuse_if_too_large(record: DiffusionRecord, checkpoint: Checkpoint | None) -> None:
    """Raises if a run whose weights have yet to be downloaded would not fit on its device. With
    the weights at hand, trying costs little and is surer than the estimate."""
    name = record.user_config.model
    configs = models.of(record.user_config, record, weights=False)
    job, state = assemble(None, record, configs, checkpoint)
    needed = peak(needs(job, state))
    device, whole = memory.available(job.config)
    if needed > whole:
        raise TunebookError(
            f"{name}: this run needs about {amount(needed)}, and {device} has {amount(whole)}, so "
            f"no weights were downloaded. {what_would_fit(job, state, configs)}. To try it "
            "as it is, download them first with tb.precompute or `tunebook precompute`"
        )
