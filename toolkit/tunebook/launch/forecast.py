"""A dry run: everything that is checked before weights load, and what they would need."""

import os

from tunebook import models
from tunebook.core.config import Config
from tunebook.core.errors import require
from tunebook.data.examples import adopt, survey
from tunebook.data.plan import Forecast, amount
from tunebook.launch.job import assemble
from tunebook.store.record import Record


def forecast(config: Config) -> Forecast:
    record = adopt(Record(config), survey(config))
    require("torch", "A plan", "torch", "diffusers", "peft", "transformers")
    job, state = assemble(
        config.out, record, models.locate(config.model, None, weights=False), None
    )

    from tunebook.models import memory

    buckets = {
        size: [record.examples[index].path for index in dict.fromkeys(members)]
        for size, members in sorted(job.data.buckets.items())
    }
    largest = max([job.settings.size, *buckets], key=lambda size: size[0] * size[1])
    needs = memory.estimate(job.family, job.settings, state, largest)
    device, available = memory.available(job.settings)
    cures = {
        "encoding captions": 'precision "bfloat16"',
        "training": "quantize, gradient_checkpointing, or a lower resolution or micro_batch_size",
        "previews": "quantize, a lower resolution, or preview_every = 0",
    }
    warnings = job.warnings + [
        f"{stage} needs about {amount(need.total)}, and {device} has {amount(available)}; "
        f"try {cures.get(stage, 'a lower resolution')}"
        for stage, need in needs.items()
        if need.total > available
    ]
    name = os.path.basename(config.model)
    return Forecast(name, config.data, buckets, needs, device, available, warnings)
