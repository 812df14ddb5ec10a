"""Training a run on Ray Train. The driver holds the lock, and its workers train."""

import os
import re
import secrets
import shutil
import site
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunebook.backends.memory import keep_freed
from tunebook.errors import TunebookError, require
from tunebook.launch import processes
from tunebook.launch.train import work
from tunebook.runs import atomic, checkpoints, history, lock, metrics, status
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.job import OpenRun, job_named
from tunebook.training.config import TrainingConfig
from tunebook.training.workers import Workers

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on any system, Ray then uses 127.0.0.1


def start_ray(cpus: int | None = None) -> str:
    """Starts a Ray cluster on this machine, connects to it, and returns its address. It ends with
    this process, or at `ray.shutdown()`. A process that is connected already stays so."""
    require("ray", "A Ray cluster", "ray")
    if cpus is not None and cpus < 1:
        raise TunebookError(f"cpus is a whole number from 1 up, not {cpus}")
    quieten()
    import ray

    if not ray.is_initialized():
        _start(cpus)
    return str(ray.get_runtime_context().gcs_address)


def quieten() -> None:
    """Without Ray's dashboard, Ray Train complains every second. Ray reads this when imported."""
    os.environ.setdefault("RAY_DEDUP_LOGS_SKIP_REGEX", "Failed to query Ray Train Controller")


def _start(cpus: int | None) -> None:
    import ray
    from ray._private import ray_constants
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    # A head asks cloud metadata addresses where it is, even with usage statistics off, unless its
    # home has this file. It looks after `init` has returned, so the folder must last.
    home = Path.home() / ".ray/tunebook"
    atomic.write(home / "ray_bootstrap_config.yaml", b"{}\n")
    interface = "lo0" if sys.platform == "darwin" else "lo"
    # The same Tunebook as here, even where it was found through a change to sys.path.
    ours = str(Path(__file__).parents[2])
    path = [os.environ.get("PYTHONPATH"), None if ours in site.getsitepackages() else ours]
    for_workers = {
        "HOME": str(Path.home()),
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        **dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface),
    }
    for_head = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), **LOOPBACK}
    for_head["RAY_USAGE_STATS_ENABLED"] = "0"
    ensure_token_if_auth_enabled()  # in the user's own home, where whoever connects will look
    if (token := home.parent / "auth_token").exists() and "RAY_AUTH_TOKEN_PATH" not in os.environ:
        for_head["RAY_AUTH_TOKEN_PATH"] = str(token)
    before = {name: os.environ.get(name) for name in for_head}
    os.environ.update(for_head)
    ray_constants.ENABLE_RAY_CLUSTER = False  # LOOPBACK, which Ray read when it was imported
    try:
        ray.init(
            "local",
            num_cpus=cpus,
            resources={"TPU": 0},  # or it would ask a metadata address about them
            include_dashboard=False,
            runtime_env={"env_vars": for_workers},
        )
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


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


def work_on_ray(given: dict[str, Assignment]) -> None:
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
            point = point or (checkpoints.read(path) if path else None)
            run = OpenRun(record, point, processes.unpack(assignment.code), workers=workers)
            del point
            work(job_named(record.job), run, False, assignment.device, notes)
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


RESTARTS = 3
_OWN_CACHE = "_cache"
_POLL_SECONDS, _GRACE_SECONDS = 0.2, 10
_START_ATTEMPTS = 10  # of a minute each
# Ray notices a lost worker by itself. This is only how long one may wait for another's encoding or
# samples.
_PATIENCE_SECONDS = 24 * 3600


def main() -> None:
    """Drives the workers of the run that this background process was handed."""
    processes.take_over(lambda record, packed: drive(record.user_config, packed.pop()))


def drive(config: TrainingConfig, code: bytes) -> tuple[int, list[int]]:
    """Has the workers train, and returns the step reached and the signals received."""
    folder = config.out
    job_folder = folder / lock.JOB_FOLDERS / secrets.token_hex(8)
    with atomic.writing(job_folder):
        job_folder.mkdir(parents=True)
    address = config.ray_address or os.environ.get("RAY_ADDRESS")
    if address and address.startswith(("127.", "localhost")):
        os.environ.update(LOOPBACK)
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    quieten()
    status.write(
        folder, "starting", f"Connecting to Ray at {address}" if address else "Starting Ray"
    )
    import ray

    with processes.deferring_signals() as received:
        try:
            _supervise(
                folder, job_folder, lambda: _fit(config, address, job_folder, code), received
            )
        finally:
            shutil.rmtree(job_folder, ignore_errors=True)
            ray.shutdown()
            lock.dismiss_workers(folder)
    if status.last_written(folder)["state"] not in ("stopped", "finished"):
        if not (folder / status.STOP).exists():
            raise TunebookError(f"the workers ended early; see {status.OUTPUT} for the cause")
        status.write(folder, "stopped")
    return metrics.Log(folder).last_step(), received


def _supervise(
    folder: Path, job_folder: Path, fit: Callable[[], None], received: list[int]
) -> None:
    """Waits until the workers return or one fails. Stop needs no help from them while they
    start."""
    ended: Future[None] = Future()

    def run() -> None:
        try:
            fit()
            ended.set_result(None)
        except BaseException as error:
            ended.set_exception(error)
        threading.Event().wait()  # Linux ends a cluster with the thread that started it

    threading.Thread(target=run, daemon=True).start()
    grace = _GRACE_SECONDS / _POLL_SECONDS
    while grace > 0:
        is_over = ended.done()
        if FAILURE in os.listdir(job_folder):  # NFS would remember a failed look for the file
            raise TunebookError((job_folder / FAILURE).read_text())
        if is_over:
            return ended.result()
        if received:
            (folder / status.STOP).touch()
        state = status.last_written(folder)["state"]
        if state == "starting" and (folder / status.STOP).exists():
            return
        grace -= state in ("stopped", "finished")
        time.sleep(_POLL_SECONDS)


def _fit(config: TrainingConfig, address: str | None, job_folder: Path, code: bytes) -> None:
    import pyarrow.fs
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer

    from tunebook.launch import ray_nodes

    _connect(config, address)
    folder, found = config.out, ray_nodes.places(config)
    on_gpu = found.resource == "GPU"
    wanted = f"{config.workers} workers need a {found.resource} each"
    if found.count < config.workers and not address:
        raise TunebookError(
            f'{wanted}, and this machine has {found.count}; lower `workers`, or set device to "cpu"'
        )
    shared = ray_nodes.shared_cache(config, found.nodes, job_folder)
    note = f"The nodes do not share this machine's cache, so the run has its own, in {_OWN_CACHE}."
    cache, notes = (shared, []) if shared else (folder / _OWN_CACHE, [note])
    short = f"{wanted}, and the cluster has {found.count}" if found.count < config.workers else ""
    waiting = f"Waiting for nodes: {short}" if short else f"Starting {config.workers} workers"
    status.write(folder, "starting", waiting)

    assignment = Assignment(folder, job_folder, cache, "cuda" if on_gpu else "cpu", notes, code)
    trainer = TorchTrainer(
        work_on_ray,
        train_loop_config={"assignment": assignment},
        torch_config=TorchConfig(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout_s=_PATIENCE_SECONDS
        ),
        scaling_config=train.ScalingConfig(
            num_workers=config.workers,
            use_gpu=on_gpu,
            resources_per_worker={found.resource: found.each},
        ),
        run_config=train.RunConfig(
            name="tunebook",
            storage_path=str(job_folder),
            storage_filesystem=pyarrow.fs.LocalFileSystem(),
            failure_config=train.FailureConfig(RESTARTS, controller_failure_limit=_START_ATTEMPTS),
        ),
    )
    try:
        trainer.fit()
    except train.ControllerError as error:
        raise TunebookError(f"Ray could not start the workers. {short or error}") from error
    except train.TrainingFailedError as error:
        raise TunebookError(
            f"workers were lost {RESTARTS + 1} times, often a sign of too little memory. A resume "
            f"goes on from the last checkpoint. {error}"
        ) from error


def _connect(config: TrainingConfig, address: str | None) -> None:
    import ray

    if not address:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        start_ray(max(cores or 1, config.workers))
        return
    host, _, port = address.rpartition(":")
    try:
        if port.isdecimal():  # or Ray would try for minutes, or blame its token
            socket.create_connection((host.strip("[]"), int(port)), timeout=20).close()
        ray.init(address)
    except (OSError, OverflowError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise TunebookError(
            f"{address}: cannot join a Ray cluster there ({error}). Run this on one of its nodes, "
            "or resume with another ray_address, or with none for a cluster on this machine"
        ) from error
