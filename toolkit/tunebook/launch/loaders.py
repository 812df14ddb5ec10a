"""Processes that load batches ahead of the loop.

A batch follows from its draws alone, so it does not matter who loads it. torch's `DataLoader` does
not serve: MLX users lack it, it needs room in /dev/shm, and its workers die of the signal that asks
a run to save and stop.
"""

import ctypes
import fcntl
import io
import itertools
import os
import pickle
import queue
import signal
import socket
import stat
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, BinaryIO, cast

import cloudpickle
import numpy as np

from tunebook.launch import processes
from tunebook.launch.interpreter import python
from tunebook.training.streams import Draw
from tunebook.training.task import Arrays, Data, Read, Task

_AHEAD = 2  # batches for each loader
_PATIENCE = 30  # seconds
_STUCK = (
    "it did not answer, so none is used any more. A pool of threads that the dataset has made does "
    "not work in a loader; make one for each os.getpid()"
)
_ON_PARENTS_DEATH = 1  # prctl's PR_SET_PDEATHSIG
_FAILED = "A loader could not read a batch, so the training process read it, which is slower: "


@contextmanager
def loading(data: Data, task: Task) -> Iterator[Read | None]:
    """Starts the task's loaders, if it has any, and yields the function that reads through them."""
    if not task.loaders:
        yield None
        return
    # A forked loader starts at once and shares the data's memory. MLX and macOS do not survive one.
    can_fork = sys.platform == "linux" and task.config.backend == "torch"
    start = partial(_fork, data) if can_fork else partial(_spawn, processes.pack(data))
    idle: queue.SimpleQueue[BinaryIO] = queue.SimpleQueue()

    stuck = False

    def ask(draws: list[Draw]) -> Arrays | str:
        """Returns the batch, or why there is none."""
        channel = idle.get()
        try:
            _send(channel, pickle.dumps(draws))
            answer: Arrays | str = pickle.load(channel)
        except Exception as error:  # unpickling runs the examples' own code
            _close(channel)  # the rest of that answer would pass for the next
            return f"it ended, or its answer cannot be read ({type(error).__name__}: {error})"
        finally:
            idle.put(channel)
        return answer

    def read(batches: Iterable[list[Draw]]) -> Iterator[tuple[list[Draw], Arrays]]:
        asked = ((draws, None if stuck else threads.submit(ask, draws)) for draws in batches)
        coming = deque(itertools.islice(asked, _AHEAD * task.loaders))
        while coming:
            draws, future = coming.popleft()
            coming.extend(itertools.islice(asked, 1))
            yield draws, awaited(draws, future) if future and not stuck else data.load(draws)

    def awaited(draws: list[Draw], future: Future[Arrays | str]) -> Arrays:
        """A batch that comes late, or not at all, is read here. So are the data's faults raised."""
        nonlocal stuck
        if wait([future], _PATIENCE).done and not isinstance(answer := future.result(), str):
            return answer
        began, batch = time.monotonic(), data.load(draws)
        # It may only be slow, and share the machine with the other loaders.
        stuck = not wait([future], 2 * task.loaders * (time.monotonic() - began)).done
        cause = _STUCK if stuck else future.result()
        if isinstance(cause, str) and not any(each.startswith(_FAILED) for each in task.warnings):
            task.warnings.append(_FAILED + cause)
        return batch

    threads = ThreadPoolExecutor(task.loaders, "tunebook-loader")
    with ExitStack() as cleanup:
        cleanup.callback(threads.shutdown, wait=False, cancel_futures=True)
        for _ in range(task.loaders):
            ours, theirs = socket.socketpair()
            with ours, theirs:
                _ends.add(ours.fileno())
                cleanup.callback(_ends.discard, ours.fileno())
                cleanup.callback(_close, channel := _open(ours))
                cleanup.callback(start(theirs))
                idle.put(channel)
        yield read


# This process's ends of the channels. A loader that kept one would never see its parent die.
_ends: set[int] = set()


def _open(end: socket.socket) -> BinaryIO:
    return cast(BinaryIO, end.makefile("rwb"))


def _send(channel: BinaryIO, message: bytes | memoryview) -> None:
    channel.write(message)
    channel.flush()


def _close(channel: BinaryIO) -> None:
    with suppress(OSError, ValueError):
        channel.close()


def _fork(data: Data, end: socket.socket) -> Callable[[], None]:
    """Starts a loader, and returns the function that ends it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            os.setsid()  # out of reach of an interrupt, which is the training process's to obey
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            ctypes.CDLL(None).prctl(_ON_PARENTS_DEATH, signal.SIGKILL)  # even if it is stuck
            os.environ["TOKENIZERS_PARALLELISM"] = "false"  # whose threads it has lost
            for descriptor in _ends:
                os.close(descriptor)
            _reopen_files()
            _serve(data, _open(end), is_forked=True)
        finally:
            os._exit(0)

    def stop() -> None:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)

    return stop


def _reopen_files() -> None:
    """Gives a forked process its own place in each open file, and none of its parent's locks.
    Loaders that shared a place in a zip file, say, would read each other's bytes."""
    for descriptor in (number for number in map(int, os.listdir("/proc/self/fd")) if number > 2):
        with suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
                own = os.open(f"/proc/self/fd/{descriptor}", flags)
                os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, descriptor, inheritable=False)
                os.close(own)


def _spawn(packed: bytes, end: socket.socket) -> Callable[[], None]:
    """Does as `_fork`, with a new program that gets a copy of the data."""
    command, environment = python(f"from {__name__} import main; main()")
    child = subprocess.Popen(
        [*command, str(end.fileno())],
        stdin=subprocess.PIPE,
        env=environment,
        pass_fds=[end.fileno()],
        start_new_session=True,
    )
    assert child.stdin
    with suppress(BrokenPipeError), child.stdin:
        child.stdin.write(packed)

    def stop() -> None:
        child.kill()
        child.wait()

    return stop


def main() -> None:
    channel = _open(socket.socket(fileno=int(sys.argv[1])))
    _serve(processes.unpack(sys.stdin.buffer.read()), channel, is_forked=False)


def _serve(data: Data, channel: BinaryIO, is_forked: bool) -> None:
    """Answers until the training process closes the channel, or dies."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with suppress(EOFError, OSError):
        while True:
            draws, answer = pickle.load(channel), io.BytesIO()
            try:
                _Pickler(answer, is_forked).dump(data.load(draws))
            except Exception as error:
                answer = io.BytesIO(pickle.dumps(str(error)))
            _send(channel, answer.getbuffer())


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Sends a view without the rest of what it is a view of, and keeps the order of its axes in
    memory, by which torch chooses its kernels."""

    def __init__(self, file: BinaryIO, is_forked: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._is_forked = is_forked

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if type(value) is np.ndarray and not value.flags.c_contiguous:
            axes = np.argsort(np.negative(np.abs(value.strides)), kind="stable")
            return np.transpose, (np.ascontiguousarray(value.transpose(axes)), np.argsort(axes))
        is_dense = torch and type(value) is torch.Tensor and value.layout == torch.strided
        if torch and is_dense and value.is_cpu and value.numel() and not value.requires_grad:
            dense = value.clone()
            raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()
            return _tensor, (raw, dense.dtype, tuple(dense.shape), dense.stride())
        # A forked loader's classes are its parent's own, and go by their names.
        return NotImplemented if self._is_forked else super().reducer_override(value)


def _tensor(raw: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    return sys.modules["torch"].from_numpy(raw).view(dtype).as_strided(shape, strides)
