"""The two processes of a sweep that calls a function. One holds the folder and decides what comes
next. The other calls the function for one trial after another, so torch is imported once, and it is
replaced if it dies."""

import gc
import linecache
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunebook.backends import frameworks
from tunebook.backends.memory import empty_caches, keep_freed
from tunebook.errors import TunebookError, explain_failure
from tunebook.launch import processes
from tunebook.launch.interpreter import python
from tunebook.redaction import redact
from tunebook.run import Run
from tunebook.runs import lock, status, trial
from tunebook.runs.lock import Lock
from tunebook.runs.reader import RunReader
from tunebook.runs.record import is_run
from tunebook.runs.trial import Trial

_POLL_SECONDS = 0.2
_ATTEMPTS = 2  # at a trial whose process dies. The second goes on from its last checkpoint


@dataclass(frozen=True)
class Experiment:
    """What the worker gets through a pipe."""

    function: Callable[..., object]
    arguments: dict[str, dict[str, Any]]  # by the name of each trial
    sources: dict[str, Any]  # the text of the user's cells, as `linecache` keeps it


class _Stopped(Exception):
    """The user has stopped the sweep."""


def main() -> None:
    """Trains the plan in the folder whose lock this process was handed."""
    held = Lock(Path(sys.argv[1]), int(sys.argv[2]))
    worker = _Worker(held, sys.stdin.buffer.read())
    with held:
        try:
            _train_plan(held.folder, worker)
        except _Stopped:
            trial.write_plan(held.folder, replace(trial.read_plan(held.folder), state="stopped"))
        finally:
            worker.close()
            for name in (status.STOP, trial.NAME):
                (held.folder / name).unlink(missing_ok=True)


def _train_plan(folder: Path, worker: "_Worker") -> None:
    from tunebook import race

    plan = trial.read_plan(folder)
    names, finished, shares = list(plan.trials), set[str](), race.SHARES if plan.race else (1,)
    is_new = not any(_has_finished(folder / name) for name in names)
    for share in shares:
        for name in [name for name in names if name not in finished]:
            mirror = plan.mirror and f"{plan.mirror}/{name}"
            is_checked = share != shares[0]
            wanted = Trial(name, plan.trials[name], plan.function, share, is_checked, mirror)
            failure = worker.train(wanted)
            if failure:
                plan = replace(plan, failures=plan.failures | {name: redact(failure)})
                trial.write_plan(folder, plan)
            elif _has_finished(folder / name):
                finished.add(name)
            if failure or not (name in finished or _has_reached(folder / name, share)):
                names.remove(name)  # a run that its user stopped is out, too
        if share < 1 and names:
            kept = race.going_on([RunReader(folder / name) for name in names], share)
            names = [run.folder.name for run in kept]
    if plan.race and is_new and len(finished) == len(plan.trials) > 2:
        plan = replace(plan, note=_NONE_STOPPED)
    trial.write_plan(folder, replace(plan, state="finished"))


_NONE_STOPPED = (
    "The race stopped no run. To be stopped, a run of tb.train or tb.fit must be evaluated before "
    "its end, have no counter or random generator of its own, and be behind another setting in a "
    "metric that both measure alike."
)


def _has_finished(folder: Path) -> bool:
    return bool(status.last_written(folder)["state"] == "finished")


def _has_reached(folder: Path, share: float) -> bool:
    with suppress(TunebookError):  # it has been deleted
        run = RunReader(folder)
        return run.record.has_begun and run.log.last_step() >= trial.pause_step(run.config, share)
    return False


class _Worker:
    """The driver's end of the process that calls the function."""

    def __init__(self, held: Lock, packed: bytes) -> None:
        self._held, self._packed = held, packed
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def train(self, wanted: Trial) -> str:
        """Returns why the trial failed, or "" if it did not."""
        folder = self._held.folder
        trial.write(folder, wanted)
        for _ in range(_ATTEMPTS):
            try:
                self._raise_if_stopped(folder / wanted.name)
                connection = self._connection()
                connection.send_bytes(os.fsencode(wanted.name))
                while not connection.poll(_POLL_SECONDS):
                    self._raise_if_stopped(folder / wanted.name)
                return connection.recv_bytes().decode()
            except (EOFError, OSError):
                self.close()
        return f"its process was killed or crashed {_ATTEMPTS} times; see {folder / status.OUTPUT}"

    def _raise_if_stopped(self, run: Path) -> None:
        if (self._held.folder / status.STOP).exists():
            if lock.is_held(run):  # which may be in yet another process
                (run / status.STOP).touch()
            raise _Stopped

    def _connection(self) -> Connection:
        if not self._running:
            ours, theirs = socket.socketpair()
            command, environment = python(f"from {__name__} import serve; serve()")
            # It shares the lock, so the sweep is not free until it has ended too.
            shared = [theirs.fileno(), self._held.descriptor]
            command += [str(self._held.folder), *map(str, shared)]
            with theirs:
                process = subprocess.Popen(
                    command, stdin=subprocess.PIPE, env=environment, pass_fds=shared
                )
            self._running = process, Connection(ours.detach())
            self._running[1].send_bytes(self._packed)
        return self._running[1]

    def close(self) -> None:
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            process.communicate()  # the end of its input has it save and exit


def serve() -> None:
    """Calls the function for each trial that the driver names."""
    folder, descriptors = Path(sys.argv[1]), list(map(int, sys.argv[2:]))
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    lifeline, connection = os.dup(0), Connection(descriptors[0])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a call of `input` fails, and cannot wait

    def end_with_driver() -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=end_with_driver, daemon=True).start()
    keep_freed()
    with suppress(EOFError, BrokenPipeError):
        packed = connection.recv_bytes()
        while True:
            failure = _call(packed, folder / os.fsdecode(connection.recv_bytes()))
            _free_memory()
            connection.send_bytes(failure.encode(errors="backslashreplace"))


def _call(packed: bytes, out: Path) -> str:
    """Returns the cause of any failure. The function is unpacked for each trial, so none meets a
    model or a variable that another has changed."""
    try:
        experiment: Experiment = processes.unpack(packed)
        linecache.cache.update(experiment.sources)
        arguments = experiment.arguments[out.name]
        # A model that the function makes must be the same each time that its run goes on.
        seed = arguments.get("seed")
        frameworks.seed_generators(seed if isinstance(seed, int) and seed >= 0 else 0)
        experiment.function(out, **arguments)
        if not is_run(out):
            raise TunebookError("the function trained no run there; pass its `out` to tb.train")
        Run(out).wait(progress=False)  # it may train in the background
    except trial.Paused:
        pass
    except SystemExit as ending:
        if ending.code in (128 + signal.SIGTERM, 128 + signal.SIGHUP):  # training has saved
            raise
        return f"the function called sys.exit({ending.code!r})"
    except Exception as error:
        return explain_failure(error)
    return ""


def _free_memory() -> None:
    if past := sys.modules.get("tunebook.custom.past"):
        past.forget_all()
    gc.collect()
    empty_caches()
