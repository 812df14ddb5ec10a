"""Training a claimed run on Ray Train. This process holds the lock, and its workers train.

It is always a background process: Ray takes over signals and logging, which a notebook or a script
should keep.
"""

import os
import secrets
import shutil
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from tunebook.errors import TunebookError
from tunebook.launch import ray_worker, signals
from tunebook.launch.ray_cluster import LOOPBACK, quieten, start_ray
from tunebook.runs import atomic, lock, metrics, status
from tunebook.training.config import TrainingConfig

RESTARTS = 3
_OWN_CACHE = "_cache"
_POLL_SECONDS, _GRACE_SECONDS = 0.2, 10
_START_ATTEMPTS = 10  # of a minute each
# Ray notices a lost worker by itself. This is only how long one may wait for another's encoding or
# samples.
_PATIENCE_SECONDS = 24 * 3600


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

    with signals.deferred() as received:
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
        if ray_worker.FAILURE in os.listdir(
            job_folder
        ):  # NFS would remember a failed look for the file
            raise TunebookError((job_folder / ray_worker.FAILURE).read_text())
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
    short = f"{wanted}, and the cluster has {found.count}" * (found.count < config.workers)
    waiting = f"Waiting for nodes: {short}" if short else f"Starting {config.workers} workers"
    status.write(folder, "starting", waiting)

    assignment = ray_worker.Assignment(
        folder, job_folder, cache, "cuda" if on_gpu else "cpu", notes, code
    )
    trainer = TorchTrainer(
        ray_worker.work,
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
