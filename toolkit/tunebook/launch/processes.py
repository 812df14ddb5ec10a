"""The process that trains: how it ends, at an error or a signal, and handing a claimed run to a new
one, which outlives this one."""

import importlib
import io
import marshal
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from tunebook.backends.memory import empty_caches, keep_freed
from tunebook.errors import TunebookError, explain_failure, warn
from tunebook.launch import inherited
from tunebook.launch.interpreter import python
from tunebook.launch.progress import run_progress
from tunebook.launch.tending import tending
from tunebook.runs import record as records
from tunebook.runs import status
from tunebook.runs.atomic import writing
from tunebook.runs.job import InputsT, OpenRun, RecordT
from tunebook.runs.lock import Lock
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record


@contextmanager
def deferring_signals() -> Iterator[list[int]]:
    """Yields a list that collects stop signals, for the loop to act on between steps.

    A second Ctrl-C interrupts at once. That is safe too; it only loses the unsaved steps.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received  # Python gives signals to the main thread alone
        return

    def note(number: int, _: FrameType | None) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup means "keep going"
        numbers.append(signal.SIGHUP)
    previous = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def obey_signals(received: list[int], folder: Path, step: int) -> None:
    """Once all is saved, ends as the signals asked, if there were any."""
    if signal.SIGINT in received:
        raise KeyboardInterrupt(f"{folder}: saved and stopped at step {step}; resume to go on")
    if received:
        raise SystemExit(128 + received[0])


# The first process exits at once, so the trainer is nobody's child: editors that end a kernel's
# whole process tree miss it, and it leaves no zombie. It starts a new program, because Metal does
# not work in a process that was only forked.
_DETACH = "import os, sys; os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ)"


_POLL_SECONDS = 0.2
Packed = list[bytes]  # one item, which its reader takes out so that the bytes can be freed


def hand_over(run: OpenRun[RecordT, InputsT], *, wait: bool, progress: bool) -> None:
    """Has a new process train a claimed run. With `wait`, this one shows the run's progress,
    warnings and errors, and an interrupt here saves and stops it."""
    assert run.lock
    lock, folder, workers = run.lock, run.lock.folder, run.record.config.workers
    run.checkpoint = None  # the other process reads its own
    try:
        packed = pack(run.inputs)
    except BaseException:
        with ending(lock, run.record.config.mirror):
            raise
    if not wait:
        spawn(lock, workers, packed)
        return
    reader, warned = RunReader(folder), set[str]()

    def pass_on(message: str) -> None:
        if new := [line for line in message.splitlines() if line not in warned]:
            warned.update(new)
            warn("\n".join(new))

    with deferring_signals() as received, run_progress(folder.name, progress) as show:
        spawn(lock, workers, packed)
        while (now := reader.status).alive:
            if received and now.state != "stopping":
                (folder / status.STOP).touch()
            if now.state == "running":
                pass_on(status.last_written(folder)["message"])
            show(now)
            time.sleep(_POLL_SECONDS)
        show(now)
    if now.has_failed:
        raise TunebookError(f"{folder}: {now.message.removeprefix(f'{folder}: ')}")
    pass_on(now.message)
    obey_signals(received, folder, now.step)


def spawn(lock: Lock, workers: int, packed: bytes = b"") -> None:
    """Starts the process that trains a run, or that drives its workers, and gives it the lock."""
    detach(f"tunebook.launch.{'ray' if workers > 1 else 'train'}", [lock], packed)


def take_over(train: Callable[[Record, Packed], tuple[int, list[int]]]) -> None:
    """In the process that `spawn` started, calls `train` under the run's lock. That returns the
    step reached and the signals received."""
    folder, descriptor = Path(sys.argv[1]), int(sys.argv[2])
    os.set_inheritable(descriptor, False)
    packed = [sys.stdin.buffer.read()]
    keep_freed()
    try:
        record = records.read(folder)
        with ending(Lock(folder, descriptor), record.user_config.mirror):
            step, received = train(record, packed)
        obey_signals(received, folder, step)
    except (TunebookError, KeyboardInterrupt) as error:
        sys.exit(str(error))


@contextmanager
def ending(lock: Lock, mirror: str | None) -> Iterator[None]:
    """Records an error or an interrupt as the run's end, completes any mirror, and then releases
    the lock."""
    with lock, tending(lock.folder, mirror):
        try:
            yield
        except KeyboardInterrupt:
            status.write(lock.folder, "stopped")
            raise
        except Exception as error:
            status.fail(lock.folder, explain_failure(error))
            raise
        finally:
            with suppress(OSError):
                (lock.folder / status.STOP).unlink()
            empty_caches()


def pack(inputs: object) -> bytes:
    """Returns a user's own functions, model and data, with all that is `inherited` and with where
    their modules are imported from. These bytes go through a pipe to a process that we start, and
    never into a file."""
    if inputs is None and not inherited.names():
        return b""
    # MLX takes its BLAS when it is first imported, and another would give other bits.
    mlx = sys.modules.get("tunebook.backends.mlx")
    first = [mlx.__name__] if mlx and mlx.BLAS == "OpenBLAS" else []
    paths = [os.path.abspath(each) for each in sys.path]
    try:
        return _pickled(inputs, pickle.dumps((paths, first, inherited.packed(_pickled))))
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise TunebookError(
            f"the model, the data or a function cannot be sent to another process ({error}). It "
            "may refer to an open file, a lock or a widget; leave that out, or train here"
        ) from error


def _pickled(value: object, header: bytes = b"") -> bytes:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            """cloudpickle drops a function's file name, without which an error has no lines."""
            if isinstance(value, types.CodeType):
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    (packed := io.BytesIO()).write(header)
    Pickler(packed).dump(value)
    return packed.getvalue()


def unpack(code: bytes) -> Any:
    """Returns what `pack` was given."""
    if not code:
        return None
    packed = io.BytesIO(code)
    paths, first, values = pickle.load(packed)
    sys.path += [each for each in paths if each not in sys.path]
    inherited.receive(values)
    for name in first:
        importlib.import_module(name)
    return pickle.load(packed)


def detach(module: str, locks: Sequence[Lock], given: bytes = b"") -> None:
    """Runs a module's `main` on these locks. Its argv is a folder and a descriptor for each, and it
    reads `given` as its input. What it prints goes to the first run's log."""
    folder = locks[0].folder
    pairs = [str(part) for lock in locks for part in (lock.folder, lock.descriptor)]
    command, environment = python(f"from {module} import main; main()")
    with ExitStack() as cleanup, writing(folder / status.OUTPUT):
        for lock in locks:
            cleanup.enter_context(lock)
        output = cleanup.enter_context((folder / status.OUTPUT).open("ab"))
        launcher = subprocess.run(
            [sys.executable, "-I", "-S", "-c", _DETACH, *command, *pairs],
            input=given,
            stdout=output,
            stderr=output,
            env=environment,
            pass_fds=[lock.descriptor for lock in locks],
            start_new_session=True,  # out of reach of the kernel's interrupt and the terminal's end
        )
    if launcher.returncode:
        raise TunebookError(f"{folder}: training could not start; see {status.OUTPUT} there")
