"""Forecasts of a config's buckets and memory use, made with no weights loaded."""

import os
from dataclasses import replace

from tunebook.diffusion import budget, models, savings
from tunebook.diffusion.checks import untrained_prompt
from tunebook.diffusion.config import DiffusionConfig
from tunebook.diffusion.entries import known_entry
from tunebook.diffusion.plan import Plan
from tunebook.diffusion.record import DiffusionRecord
from tunebook.diffusion.training import assemble


def forecast(record: DiffusionRecord) -> Plan:
    """Returns the plan for a new run."""
    config = record.user_config
    configs = models.of(config, weights=False)
    job, state = assemble(None, record, configs, None)
    data, examples = job.data, job.record.examples
    buckets = {
        size: [examples[index].path for index in dict.fromkeys(members)]
        for size, members in sorted(data.buckets.items())
    }
    planned = {
        each.path: known_entry(
            each, data.originals.file(each), data.views(i), data.framing.left_out.get(i)
        )
        for i, each in sorted(enumerate(examples), key=lambda pair: pair[1].path)
        if not each.held_out and not each.is_class
    }
    for each in planned.values():
        planned[each.path] = replace(each, trained_with="\n".join(each.captions(job.config)))
    for each in (each for each in planned.values() if each.control):
        files = (data.originals.partner(each, "controls"),)
        planned[each.path] = replace(each, control_files=files)
    needs, room = savings.needs(job, state), budget.room(job.config)
    warnings = list(dict.fromkeys(job.warnings + budget.shortfalls(needs, job.record)))
    remarks = [
        *configs.remarks,
        *_resolution_remarks(config),
        *record.notes,
        *untrained_prompt(job.record),
    ]
    if savings.peak(needs) > room:
        remarks.append(savings.what_would_fit(job, state, configs))
    name, chosen = os.path.basename(config.model), job.record.chosen
    return Plan(name, config.data, buckets, needs, room, warnings, planned, chosen, remarks)


def _resolution_remarks(config: DiffusionConfig) -> list[str]:
    """Returns a remark if `resolution` is a pair, which other trainers read as two sizes."""
    if not isinstance(config.resolution, tuple) or len(set(config.resolution)) == 1:
        return []
    width, height = config.resolution
    return [
        f"resolution = [{width}, {height}] is one size, {width} wide and {height} high, and not "
        "two resolutions. For buckets of every shape, give one number, or several as `resolutions`"
    ]
