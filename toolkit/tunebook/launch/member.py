"""What each Ray Train worker runs. Ray starts it again, on all of them, when one is lost."""

import os
import re
import traceback
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.core.errors import TunebookError
from tunebook.core.team import Team
from tunebook.launch import local
from tunebook.store import atomic, checkpoints, history, lock, status
from tunebook.store import record as records

FAILURE = "failure"
_BEGUN = "begun"


@dataclass(frozen=True)
class Orders:
    folder: Path
    post: Path  # a folder in the run that exists only while this job's driver is in charge
    cache: Path
    device: str
    notes: list[str]


def work(given: dict[str, Orders]) -> None:
    """An error of this worker's own is left for the driver, which ends the job: a restart would
    only meet it again. Losing touch with another worker is raised, for Ray to restart them."""
    from torch import distributed

    orders = given["orders"]
    os.environ["TUNEBOOK_CACHE"] = str(orders.cache)

    def gather(value: Any) -> list[Any]:
        values = [None] * distributed.get_world_size()
        distributed.all_gather_object(values, value)
        if not orders.post.exists():
            raise SystemExit("the run has ended, or another process has taken it over")
        return values

    team = Team(distributed.get_rank(), distributed.get_world_size(), gather)
    try:
        with lock.acquire_as_worker(orders.folder) if team.leads else nullcontext():
            gather(None)
            notes = team.agree(orders.notes + _go_back(orders) if team.leads else [])
            local.work(orders.folder, False, team, orders.device, notes)
    except Exception as error:
        is_peers = re.search(r"/gloo/|NCCL", str(error)) and isinstance(error, RuntimeError)
        if is_peers or isinstance(error, distributed.DistError) or not orders.post.exists():
            raise
        where = f"worker {team.rank + 1} of {team.size} failed:\n{traceback.format_exc()}"
        message = str(error) if isinstance(error, TunebookError) else where
        traceback.print_exc()  # into the run's log
        atomic.write(orders.post / FAILURE, message.encode(errors="backslashreplace"))


def _go_back(orders: Orders) -> list[str]:
    """After a restart, drop the steps since the last checkpoint, and say so."""
    folder = orders.folder
    if not (orders.post / _BEGUN).exists():
        (orders.post / _BEGUN).touch()
        status.write(folder, "starting", "Loading the model")
        return []
    step = point.step if (point := checkpoints.newest(folder)) else 0
    note = f"A worker was lost, and the run went on from step {step}."
    status.write(folder, "starting", note, step)
    history.rewind(folder, records.read(folder), step)
    return [note]
