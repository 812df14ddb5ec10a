"""`tb.plan`: what a run would do with its data, and the memory that it would need."""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tunebook.data.buckets import words
from tunebook.diffusion import models
from tunebook.diffusion.checks import untrained_prompt
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.entries import Entry, known_entry
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.training import DiffusionSetup, assemble
from tunebook.errors import amount, counted, printable

if TYPE_CHECKING:
    from tunebook.diffusion.memory import Need


@dataclass(frozen=True, repr=False)
class Plan:
    """A config's `buckets`, `memory` and `warnings`. Displaying it shows them."""

    model: str
    folder: Path
    # The training files of each (width, height), or for a video model (frames, height, width).
    buckets: dict[tuple[int, ...], list[str]]
    needs: dict[str, "Need"]  # by stage
    available: int  # bytes: the device's, or what memory_budget leaves
    warnings: list[str]
    planned: dict[str, Entry]  # by path; without held-out files
    chosen: dict[str, int]  # config values, by memory_budget
    remarks: list[str]  # how settings were understood, and what would fit
    _to_html: Callable[["Plan"], str]  # given from outside, since the views import this module

    @property
    def memory(self) -> dict[str, int]:
        """The bytes that each stage needs. Stages do not overlap, so the largest decides."""
        return {stage: need.total for stage, need in self.needs.items()}

    def __repr__(self) -> str:
        sizes = "; ".join(f"{len(paths)} at {words(b)}" for b, paths in self.buckets.items())
        peak = amount(max(self.memory.values()))
        summary = f"{self.model}: {sizes}; about {peak} of {amount(self.available)}"
        return printable("\n".join([summary, *self.notes]))

    @property
    def notes(self) -> list[str]:
        choice = ", ".join(f"{key} = {value}" for key, value in self.chosen.items())
        fit = [f"To fit memory_budget: {choice}"] if choice else []
        return fit + self.warnings + self.remarks

    def _repr_html_(self) -> str:
        return self._to_html(self)


def make_plan(record: DiffusionRecord, to_html: Callable[[Plan], str]) -> Plan:
    """Returns the plan of a new run. It reads the model's configs, and no weights."""
    from tunebook.diffusion import budget  # which imports torch

    user_config = record.user_config
    pretrained = models.of(user_config, weights=False)
    setup, state = assemble(None, record, pretrained, None)
    adviser, available = setup.adviser(state), budget.room(setup.config)
    needs = adviser.needs(setup.config)
    remarks = [
        *pretrained.remarks,
        *_resolution_remarks(user_config),
        *_batch_remarks(setup),
        *_fit_remarks(setup),
        *record.notes,
        *untrained_prompt(setup.record),
    ]
    if budget.peak(needs) > available:
        remarks.append(setup.what_would_fit(adviser))
    return Plan(
        model=os.path.basename(user_config.model),
        folder=user_config.data,
        buckets={
            bucket: [record.examples[index].path for index in dict.fromkeys(indices)]
            for bucket, indices in sorted(setup.data.buckets.items())
        },
        needs=needs,
        available=available,
        warnings=list(dict.fromkeys(setup.warnings + adviser.shortfalls(setup.config))),
        planned=_planned_entries(setup),
        chosen=setup.record.chosen,
        remarks=remarks,
        _to_html=to_html,
    )


def _planned_entries(setup: DiffusionSetup) -> dict[str, Entry]:
    """Returns the subject's training files by path, as the dataset browser shows them."""
    data, entries = setup.data, {}
    for index, example in sorted(enumerate(setup.record.examples), key=lambda pair: pair[1].path):
        if example.held_out or example.is_class:
            continue
        file, cause = data.originals.file(example), data.framing.left_out.get(index)
        entry = known_entry(example, file, data.views(index), cause)
        entries[example.path] = replace(
            entry,
            trained_with="\n".join(entry.captions(setup.config)),
            control_files=tuple(
                (data.originals.partner(entry, "controls", slot),)
                for slot in range(len(entry.control_digests))
            ),
        )
    return entries


def _batch_remarks(setup: DiffusionSetup) -> list[str]:
    """Returns a remark if the shapes of references split the buckets that batches come from."""
    groups, buckets = len(setup.data.batch_views), len(setup.data.buckets)
    if groups == buckets or setup.config.batch_size == 1:
        return []
    return [
        f"The shapes of the controls split {counted(buckets, 'bucket')} into {groups} groups. A "
        "batch comes from one group, so a lone file fills its batch"
    ]


def _fit_remarks(setup: DiffusionSetup) -> list[str]:
    choice = ", ".join(f"{key} = {value}" for key, value in setup.fitted.items() if value)
    return [f"To fit the memory that is free now: {choice}"] if choice else []


def _resolution_remarks(config: DiffusionConfig) -> list[str]:
    """Returns a remark if `resolution` is a pair, which other trainers read as two sizes."""
    if not isinstance(config.resolution, tuple) or len(set(config.resolution)) == 1:
        return []
    width, height = config.resolution
    return [
        f"resolution = [{width}, {height}] is one size, {width} wide and {height} high, and not "
        "two resolutions. For buckets of every shape, give one number, or several as `resolutions`"
    ]
