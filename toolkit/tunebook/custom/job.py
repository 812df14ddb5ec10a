"""The job behind `tb.train`. Its inputs are the user's own model, data and functions."""

from typing import TYPE_CHECKING

from tunebook.custom.describe import describe
from tunebook.custom.past import reopen
from tunebook.custom.record import CustomConfig, CustomRecord, read_batch, read_samples, read_stills
from tunebook.custom.task import UserCode, make_task
from tunebook.runs.job import Job, Wording

if TYPE_CHECKING:
    from tunebook.views.job_views import JobViews


def _views() -> "JobViews":
    from tunebook.custom.views import VIEWS

    return VIEWS


JOB: Job[CustomConfig, CustomRecord, UserCode] = Job(
    name="custom",
    config=CustomConfig,
    record=CustomRecord,
    describe=describe,
    make_task=make_task,
    wording=Wording(
        "run of tb.train",
        whole_model="holds a model's trained weights, not a LoRA adapter; put them into the "
        "model with `run.load_into(model)`, and save that. Comparing them needs their "
        "run's folder",
        how_to_resume="call tb.train again in the same way to go on",
    ),
    reopen=reopen,
    read_batch=read_batch,
    read_samples=read_samples,
    read_stills=read_stills,
    views=_views,
)
