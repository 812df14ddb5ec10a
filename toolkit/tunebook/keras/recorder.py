"""One call of `fit`, written as a run folder: a line a batch, and a checkpoint an epoch."""

import math
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import FrameType
from typing import Any

from tunebook.core.config import revise
from tunebook.core.errors import TunebookError, warn
from tunebook.keras import opening, variables, workers
from tunebook.store import checkpoints, metrics, status
from tunebook.store import record as records
from tunebook.store.lock import Lock

_POLL_SECONDS = 0.1


class Recorder:
    """Every worker has one, and the first writes."""

    def __init__(self, folder: Path, model: Any, params: Mapping[str, Any], keep: int | None):
        self._folder, self._model, self._log = folder, model, metrics.Log(folder)
        self._epochs, self._batches = params.get("epochs") or 1, params.get("steps")
        self._batches = self._batches and int(self._batches)
        self._lock: Lock | None = None
        self._guard = threading.Lock()
        self._is_stopped = False
        point, complaint = None, ""
        if workers.leads(model):
            facts = variables.describe(model) | {"epochs": self._epochs, "batches": self._batches}
            try:
                self._lock, self._record, point = opening.claim(folder, model, facts, keep)
            except TunebookError as error:
                complaint = str(error)
            self._watch()
        is_over = point is not None and self._has_ended(point)
        complaint, path, is_over = workers.agree((complaint, point and point.path, is_over))
        if complaint:
            raise TunebookError(complaint)
        if not self._lock:
            point = path and checkpoints.read(path)
            point = point if workers.can_agree(model) else checkpoints.newest(folder)
            if point:
                opening.resume(model, point)
        self._step, self._epoch = (point.step, int(point.environment["epoch"])) if point else (0, 0)
        self._is_resumed = point is not None
        if point:
            opening.begin_at(model, self._epochs if is_over else self._epoch)
        if self._lock:
            if is_over:
                warn(
                    f"{folder}: has finished, and the model has its weights; raise epochs to go on"
                )
                self._record = replace(self._record, facts=point.record.facts)  # type: ignore[union-attr]
            self._plan(0 if is_over else self._epochs - self._epoch)
            status.write(folder, "running", first_step=self._step)

    def _has_ended(self, point: checkpoints.Checkpoint) -> bool:
        """A run that another callback stopped early has ended too."""
        is_finished = status.last_word(self._folder)["state"] == "finished"
        is_whole = is_finished and point.step == records.read(self._folder).asked.steps
        reached = point.record.facts["epochs"] if is_whole else int(point.environment["epoch"])
        return bool(self._epochs <= reached)

    def epoch_begin(self, epoch: int) -> None:
        if self._is_resumed and epoch != self._epoch:
            raise TunebookError(f"{self._folder}: give fit initial_epoch={self._epoch} to go on")
        if self._is_resumed:
            opening.begin_at(self._model, None)
        self._is_resumed, self._epoch = False, epoch
        self._first, self._mean = self._step, 0.0

    def batch_begin(self) -> None:
        self._began = time.perf_counter()
        self._rate = variables.learning_rate(self._model.optimizer)

    def batch_end(self, batch: int, logs: Mapping[str, Any]) -> None:
        """Keras gives the epoch's mean so far, so a batch's own loss is what moved it."""
        before, done = self._step - self._first, batch + 1
        done = min(done, self._batches or done)  # the last of several steps in one execution
        mean = self._finite(logs)
        loss = (mean * done - self._mean * before) / max(done - before, 1)
        self._step, self._mean = self._first + done, mean
        if variables.is_legacy(self._model):  # which works a schedule out during the step
            self._rate = variables.learning_rate(self._model.optimizer)
        if self._lock:
            seconds = time.perf_counter() - self._began
            line = {"loss": loss, "learning_rate": self._rate, "seconds": seconds}
            self._append(line)

    def epoch_end(self, logs: Mapping[str, Any]) -> None:
        state = variables.read(self._model)
        if self._lock and self._step > self._first:
            numbers = {k: v for k, v in logs.items() if isinstance(v, float) and math.isfinite(v)}
            line: dict[str, Any] = {"fixed_loss": self._finite(logs)}
            line |= {"held_out_loss": numbers["val_loss"]} if "val_loss" in numbers else {}
            known = ("loss", "val_loss", "lr", "learning_rate")
            self._append(line | {"metrics": {k: v for k, v in numbers.items() if k not in known}})
            metrics.sync(self._folder)
            size = {"parameters": self._model.count_params()} if self._model.built else {}
            self._record = replace(self._record, facts=self._record.facts | size)
            self._plan(self._epochs - self._epoch - 1, self._step - self._first)
            reached = {"epoch": str(self._epoch + 1)}
            checkpoints.write(self._folder, self._step, self._record, state, reached)
            if keep := self._record.asked.keep_checkpoints:
                checkpoints.prune(self._folder, keep, self._log.curve("score"))
        is_asked = (self._folder / status.STOP).exists() and self._epoch + 1 < self._epochs
        if workers.can_agree(self._model) and workers.agree(is_asked):
            self._model.stop_training = self._is_stopped = True

    def train_end(self) -> None:
        opening.begin_at(self._model, None)
        if self._lock and not self._is_stopped:
            self._plan(0)
        self._close("stopped" if self._is_stopped else "finished")

    def _finite(self, logs: Mapping[str, Any]) -> float:
        if "loss" not in logs:
            cause = f"a run needs a metric called loss, and Keras gave {', '.join(logs) or 'none'}"
        elif not math.isfinite(logs["loss"]):
            cause = f"step {self._step + 1}: the loss is not finite. Earlier checkpoints are intact"
        else:
            return float(logs["loss"])
        self._close("failed", cause)
        raise TunebookError(f"{self._folder}: {cause}")

    def _append(self, line: dict[str, Any]) -> None:
        when = {"step": self._step, "epoch": self._epoch + 1}
        metrics.append(self._folder, when | line | {"time": time.time()})

    def _plan(self, epochs_left: int, batches: int | None = None) -> None:
        """Record the total of steps. Of some datasets, Keras learns the length by using it."""
        batches = batches or self._batches
        total = self._step + epochs_left * (batches or 0) if batches or not epochs_left else None
        record = self._record
        self._record = replace(record, asked=revise(record.asked, {"steps": total or None}))
        records.write(self._folder, self._record)

    def _close(self, state: status.RunState, message: str = "") -> None:
        with self._guard:
            if lock := self._lock:
                self._lock = None
                with lock, suppress(TunebookError, OSError):
                    (self._folder / status.STOP).unlink(missing_ok=True)
                    status.write(self._folder, state, message)

    def _watch(self) -> None:
        """Keras tells no callback of an error or an interrupt. In a notebook, whose process lives
        on, the run would stay locked; so a thread looks for `fit` to have returned."""
        callers = (frame for frame, _ in traceback.walk_stack(None))
        fit = next((frame for frame in callers if frame.f_code.co_name == "fit"), None)

        def watch(frame: FrameType) -> None:
            while self._lock and _is_running(frame):
                time.sleep(_POLL_SECONDS)
            self._close("stopped", "An error or an interrupt ended fit. Call it again to go on.")

        if fit:
            threading.Thread(target=watch, args=[fit], name="tunebook-fit", daemon=True).start()


def _is_running(frame: FrameType) -> bool:
    """Walking another thread's stack would race with it."""
    try:
        frame.clear()
    except RuntimeError:
        return True
    return False
