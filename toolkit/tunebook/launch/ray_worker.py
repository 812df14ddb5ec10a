"""What each Ray Train worker runs. Ray starts it again, on all of them, when one is lost."""

import os
import re
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.backends.memory import keep_freed
from tunebook.errors import TunebookError
from tunebook.launch import local
from tunebook.launch.background import unpack
from tunebook.launch.claim import Start
from tunebook.runs import atomic, checkpoints, history, lock, status
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.training.workers import Workers

FAILURE = "failure"
_BEGUN = "begun"


@dataclass(frozen=True)
class Assignment:
    folder: Path
    job_folder: Path  # a folder in the run that exists only while this job's driver is in charge
    cache: Path
    device: str
    notes: list[str]
    code: bytes = b""  # a user's own, packed


def work(given: dict[str, Assignment]) -> None:
    """An error of this worker's own is left for the driver, which ends the job: a restart would
    only meet it again. Losing touch with another worker is raised, for Ray to restart them."""
    from torch import distributed

    assignment = given["assignment"]
    folder = assignment.folder
    keep_freed()
    os.environ["TUNEBOOK_CACHE"] = str(assignment.cache)

    def gather(value: Any) -> list[Any]:
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        if not assignment.job_folder.exists():
            raise SystemExit("the run has ended, or another process has taken it over")
        return values

    workers = Workers(distributed.get_rank(), distributed.get_world_size(), gather)
    try:
        with lock.acquire_as_worker(folder) if workers.is_first else nullcontext():
            gather(None)
            point = checkpoints.newest(folder) if workers.is_first else None
            notes = assignment.notes + _go_back(assignment, point) if workers.is_first else []
            record, path, notes = workers.agree((records.read(folder), point and point.path, notes))
            start = Start(record, point or (checkpoints.read(path) if path else None))
            del point
            make_task = unpack(assignment.code)
            local.work(start, make_task, False, workers, assignment.device, notes)
    except Exception as error:
        is_peers = re.search(r"/gloo/|NCCL", str(error)) and isinstance(error, RuntimeError)
        if (
            is_peers
            or isinstance(error, distributed.DistError)
            or not distributed.is_initialized()  # Ray ends the group while survivors still work
            or not assignment.job_folder.exists()
        ):
            raise
        where = f"worker {workers.rank + 1} of {workers.size} failed:\n{traceback.format_exc()}"
        message = str(error) if isinstance(error, TunebookError) else where
        traceback.print_exc()  # into the run's log
        atomic.write(assignment.job_folder / FAILURE, message.encode(errors="backslashreplace"))


def _go_back(assignment: Assignment, point: Checkpoint | None) -> list[str]:
    """After a restart, drops the steps since the last checkpoint, and returns a note of that."""
    folder = assignment.folder
    if not (assignment.job_folder / _BEGUN).exists():
        (assignment.job_folder / _BEGUN).touch()
        status.write(folder, "starting", "Loading the model")
        return []
    step = point.step if point else 0
    note = f"A worker was lost, and the run went on from step {step}."
    status.write(folder, "starting", note, step)
    history.rewind(folder, records.read(folder), step)
    return [note]
