"""Drawing samples with any adapter, outside training. It needs the model, and not the data.

Another process draws. Widgets work from threads, and loading a model patches torch for the whole
process, which breaks a cell that loads one meanwhile.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Concatenate, ParamSpec, TypeVar

from tunebook.adapters.adapter import Adapter
from tunebook.backends.memory import keep_freed
from tunebook.errors import TunebookError, explain_failure
from tunebook.launch import processes
from tunebook.launch.interpreter import python
from tunebook.runs import samples
from tunebook.runs.job import RecordT
from tunebook.runs.reader import RunReader
from tunebook.runs.record import Record
from tunebook.training.task import Files

_IDLE_SECONDS = 600
Answer = TypeVar("Answer")
Sampler = TypeVar("Sampler")
Arguments = ParamSpec("Arguments")


def fill_samples(
    run: RunReader, steps: Sequence[int], draw: Callable[[Adapter, float], Files]
) -> None:
    """Stores the previews that training would have drawn at these checkpoints, or at step 0. `draw`
    takes an adapter and its strength."""
    try:
        for step in steps:
            files = draw(run.adapter(step or None), 1 if step else 0)
            if run.status.alive:  # and may have gone back to before this step
                raise TunebookError(f"{run.folder}: is training; sample more once it stops")
            samples.write(run.folder, step, files)
    finally:
        unload()


class _Process:
    """There is one process for all, so that a cell that is run again loads no second model.
    It starts when needed, and ends when idle."""

    def __init__(self) -> None:
        self._guard = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._packed = b""
        self._timer = threading.Timer(_IDLE_SECONDS, self.end)

    def call(self, function: Callable[..., Answer], *arguments: object) -> Answer:
        """Calls a module's function in that process, and returns its answer."""
        with self._guard:
            self._timer.cancel()
            packed = processes.pack(None)  # which an edit to a user's family changes
            if self._process is None or self._process.poll() is not None or packed != self._packed:
                self.end()
                self._packed = packed
                command, environment = python(f"from {__name__} import main; main()")
                pipe = subprocess.PIPE
                self._process = subprocess.Popen(
                    command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True
                )
            assert self._process.stdin
            assert self._process.stdout
            try:
                pickle.dump((packed, function, arguments), self._process.stdin)
                self._process.stdin.flush()
                answer: Answer = pickle.load(self._process.stdout)
            except BaseException as error:
                self.end()  # after an interrupt too, or its answer would go to the next question
                if isinstance(error, EOFError | OSError | pickle.UnpicklingError):
                    raise TunebookError(
                        "the process that draws samples ended without warning, most likely out "
                        "of memory; try quantize=4, or a lower resolution"
                    ) from error
                raise
            self._timer = threading.Timer(_IDLE_SECONDS, self.end)
            self._timer.daemon = True
            self._timer.start()
        if isinstance(answer, TunebookError):
            raise answer
        return answer

    def end(self) -> None:
        """Gives the model's memory back."""
        with self._guard:
            process, self._process = self._process, None
            if process:
                with suppress(OSError), process:
                    process.kill()


_process = _Process()
call, unload = _process.call, _process.end
_loaded: dict[Callable[[Any], object], tuple[Record, object]] = {}  # in that process: one sampler


def ask(
    sampler: Callable[[RecordT], Sampler],
    record: RecordT,
    method: Callable[Concatenate[Sampler, Arguments], Answer],
    *arguments: Arguments.args,
    **_: Arguments.kwargs,
) -> Answer:
    """Calls a method of `sampler(record)` in that process, where the sampler then stays loaded."""
    answer: Answer = call(_answer, sampler, record, method, *arguments)
    return answer


def _answer(
    sampler: Callable[[Any], object], record: Record, method: Callable[..., Any], *arguments: object
) -> Any:
    if sampler not in _loaded or _loaded[sampler][0] != record:
        _loaded.clear()  # so that two models are never in memory
        _loaded[sampler] = record, sampler(record)
    return method(_loaded[sampler][1], *arguments)


def main() -> None:
    """Answers the parent's requests until it closes the pipe, or dies."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints is no answer
    keep_freed()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            packed, function, arguments = pickle.load(sys.stdin.buffer)
            try:
                processes.unpack(packed)
                answer = function(*arguments)
            except Exception as error:
                answer = TunebookError(explain_failure(error))
            pickle.dump(answer, answers)
            answers.flush()
