"""One call of `fit`, written as a run folder: a line a batch, and a checkpoint an epoch."""

import atexit
import math
import sys
import threading
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from tunebook.errors import DamagedError, TunebookError, counted, tell, warn
from tunebook.keras import claim, job, variables
from tunebook.keras.judging import STORED_NAMES, is_out_of_patience, metric_name, unknown_metric
from tunebook.launch import mirroring
from tunebook.launch.claim import own_record, rewind
from tunebook.launch.tending import tending
from tunebook.runs import checkpoints, judging, lock, metrics, status, trial
from tunebook.runs import record as records
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.lock import Lock
from tunebook.training.config import TrainingConfig, revise
from tunebook.training.task import Arrays, State


def ray_context() -> Any:
    """Returns Ray Train's context, or None outside a Ray Train worker."""
    with suppress(KeyError, RuntimeError):
        return sys.modules["ray.train"].get_context()
    return None


def is_first_worker(model: Any) -> bool:
    if context := ray_context():
        return bool(context.get_world_rank() == 0)
    strategy = getattr(model, "distribute_strategy", None)
    return strategy is None or bool(strategy.extended.should_checkpoint)


def can_agree(model: Any) -> bool:
    """Returns whether `agree` works, which it does not for several workers outside Ray."""
    extended = getattr(getattr(model, "distribute_strategy", None), "extended", None)
    return bool(ray_context()) or getattr(extended, "_num_workers", 1) == 1


def agree_among_workers(value: Any) -> Any:
    """Returns the first worker's value. On Ray, every worker must call this."""
    if (context := ray_context()) and context.get_world_size() > 1:
        from ray.train.collective import broadcast_from_rank_zero

        return broadcast_from_rank_zero(value)
    return value


def release_when_fit_ends(folder: Path, release: Callable[[], None]) -> Callable[[], None]:
    """Has `release` called once the `fit` that is running cannot be: when its cell or its thread
    ends, when this thread waits for the run or begins it again, or when Python exits.

    Returns a function that takes this back.
    """
    key, ipython = (folder, threading.get_ident()), sys.modules.get("IPython")
    is_main = threading.current_thread() is threading.main_thread()
    shell = ipython.get_ipython() if ipython and is_main else None

    def after_cell(*_: object) -> None:
        release()

    def after(thread: threading.Thread) -> None:
        thread.join()
        release()

    def stop() -> None:
        del lock.by_callback[key]
        atexit.unregister(release)
        if shell:
            shell.events.unregister("post_run_cell", after_cell)

    lock.by_callback[key] = release
    atexit.register(release)
    if shell:
        shell.events.register("post_run_cell", after_cell)
    if not is_main:
        threading.Thread(target=after, args=[threading.current_thread()], daemon=True).start()
    return stop


_INTERRUPTED = "An error or an interrupt ended fit. Call it again to go on."


class Recorder:
    """The writer of a Keras run. Every worker has one, and only the first worker's writes."""

    def __init__(self, config: TrainingConfig, model: Any, params: Mapping[str, Any]):
        folder, config = config.out, mirroring.for_sweep(config)
        self._tended = ExitStack()
        self._folder, self._model, self._log = folder, model, metrics.Log(folder)
        self._epochs, self._batches = params.get("epochs") or 1, params.get("steps")
        self._batches = self._batches and int(self._batches)
        self._validates = job.has_validation_data(model)
        self._lock: Lock | None = None
        self._record: job.KerasRecord  # of the worker that has the lock
        self._guard = threading.Lock()
        self._is_stopped = self._is_closed = False
        self._is_mean: bool | None = None
        self._unwatch: Callable[[], None] = lambda: None
        self._saved: State | None = None  # at the end of the last epoch
        self._checksums: set[int] = set()  # of the weights that this call has saved
        self._restored: State | None = None  # to be set again as the first epoch begins
        self._unaveraged: Arrays | None = None  # to be set again as a `fit` that is skipped ends
        self._ending = ""  # why the run ended early
        try:
            start, point, self.is_over = self._open(config)
        except BaseException:
            self._close(None)
            raise
        self._step, self._epoch = (point.step, int(point.environment["epoch"])) if point else (0, 0)
        self._is_resumed = point is not None
        if point:
            job.begin_at(model, self._epochs if self.is_over else self._epoch)
        if not (self._lock and start):
            return
        state: status.RunState | None = None if self.is_over else "stopped"
        self._unwatch = release_when_fit_ends(folder, partial(self._close, state, _INTERRUPTED))
        if start.is_past:
            self._write_notes()
        elif self.is_over:
            self._finish_again()
        else:
            rewind(folder, self._record, self._step)
            self._record_total_steps(self._epochs - self._epoch)
            status.write(folder, "running", first_step=self._step)
            self._tended.enter_context(tending(folder, config.mirror))
        if start.note:
            tell(start.note)
        for warning in start.warnings:
            warn(warning)

    def _open(self, config: TrainingConfig) -> tuple[claim.Start | None, Checkpoint | None, bool]:
        """Restores every worker's model. Returns the start if this worker has worked it out, the
        checkpoint, and whether there is nothing to train."""
        model, start, complaint = self._model, None, ""
        config = config.model_copy(update={"model": model.name})
        fit = job.Fit(model, self._epochs, self._batches, self._validates)
        if config.patience and not can_agree(model):
            raise TunebookError(
                "patience cannot stop several workers at the same epoch unless Ray started them; "
                "use Keras's EarlyStopping"
            )
        if config.mirror and not can_agree(model):
            raise TunebookError("mirror needs one worker, or several that Ray has started")
        if is_first_worker(model):
            try:
                self._lock, start = claim.claim(config, fit)
                self._record = start.record
            except TunebookError as error:
                complaint = str(error)
        elif not can_agree(model):
            start = claim.find_start(config, fit)
        point = start.checkpoint if start else None
        plan = start and (
            point and point.path,
            start.phase,
            start.restores_optimizer,
            start.is_over,
        )
        complaint, plan = agree_among_workers((complaint, plan))
        if complaint:
            raise TunebookError(complaint)
        path, phase, restores_optimizer, is_over = plan
        if path:  # on all workers at once, since making the optimizer's variables takes them all
            point = point or checkpoints.read(path)
            self._restore(point, restores_optimizer, is_over)
        claim.last_fits[model] = self._folder, phase
        return start, point, is_over

    def _restore(self, point: Checkpoint, with_optimizer: bool, is_over: bool) -> None:
        model = self._model
        is_next_phase = not (with_optimizer or is_over)
        held = variables.read(model) if is_next_phase and model in claim.last_fits else None
        if held and _checksum(held) != _checksum(point.state):
            raise TunebookError(
                f"{self._folder}: the model's weights have changed since its last epoch, as by "
                "restore_best_weights, use_ema or load_weights, and a new phase goes on from that "
                "epoch's. To begin from the changed ones, choose a new `out`; or first call "
                "load_weights(model, out)"
            )
        job.resume(model, point, with_optimizer)
        if with_optimizer and "begun" in point.environment:
            self._restored = variables.read(model)
        if is_over and not with_optimizer:
            variables.mark_as_used(model)
            self._unaveraged = point.state.weights  # `use_ema` would put in an average of nothing
        is_old = "trainable" not in own_record(job.JOB, point.record).settings
        if is_over and is_old and variables.trainable_settings(model):
            # An earlier release did not save which layers were trained, and a next phase must know.
            state = variables.read(model)
            if self._lock:
                checkpoints.write(self._folder, point.step, self._record, state, point.environment)

    def _write_notes(self) -> None:
        """Changes nothing else in a run that has gone beyond this call."""
        with suppress(DamagedError):
            stored, notes = records.read(self._folder), self._record.user_config.notes
            if stored.user_config.notes != notes:
                config = revise(stored.user_config, {"notes": notes})
                records.write(self._folder, replace(stored, user_config=config))

    def _finish_again(self) -> None:
        """Does what a kill may have left undone at a run's end. It never shows as running, or a
        kill now would lose that another callback had ended it."""
        rewind(self._folder, self._record, self._step)
        if status.last_written(self._folder)["state"] != "finished":
            self._prune()
            status.write(self._folder, "finished", self._why_it_ends_early())
        self._record_total_steps(0)

    def metric_names(self) -> set[str]:
        """Returns Keras's names for the metrics that the run has had."""
        return {name for name, (steps, _) in self._curves().items() if len(steps)}

    def last_logs(self) -> dict[str, float]:
        """Returns the metrics of the last epoch saved, under Keras's names."""
        curves = self._curves().items()
        return {key: float(values[-1]) for key, (steps, values) in curves if self._step in steps}

    def _curves(self) -> dict[str, metrics.Curve]:
        losses = {name: self._log.curve(key) for name, key in STORED_NAMES.items()}
        return losses | self._log.named()

    def epoch_begin(self, epoch: int) -> None:
        if self._is_resumed and epoch != self._epoch:
            raise TunebookError(f"{self._folder}: give fit initial_epoch={self._epoch} to go on")
        if self._is_resumed:
            job.begin_at(self._model, None)
        # Earlier callbacks have just repeated changes that the checkpoint holds already.
        if restored := self._restored:
            self._restored = None
            variables.assign(self._model, restored)
        self._save_changes(has_begun=True)
        self._is_resumed, self._epoch = False, epoch
        self._first, self._mean = self._step, 0.0

    def batch_begin(self) -> None:
        self._began = time.perf_counter()
        self._rate = variables.learning_rate(self._model.optimizer)

    def batch_end(self, batch: int, logs: Mapping[str, Any]) -> None:
        """Logs a batch's own loss, worked out from the epoch's running mean that Keras gives."""
        before, done = self._step - self._first, batch + 1
        done = min(done, self._batches or done)  # the last of several steps in one execution
        mean = self._finite(logs)
        if self._is_mean is None:
            self._is_mean = variables.has_mean_loss(self._model, mean)
        loss = mean
        if self._is_mean:
            loss = (mean * done - self._mean * before) / max(done - before, 1)
        self._step, self._mean = self._first + done, mean
        if variables.is_legacy(self._model):  # which works a schedule out during the step
            self._rate = variables.learning_rate(self._model.optimizer)
        if self._lock:
            seconds = time.perf_counter() - self._began
            self._append({"loss": loss, "learning_rate": self._rate, "seconds": seconds})

    def epoch_end(self, logs: Mapping[str, Any]) -> None:
        self._saved = state = variables.read(self._model)
        complaint = ending = ""
        if self._lock and self._step > self._first:
            numbers = {k: v for k, v in logs.items() if isinstance(v, float) and math.isfinite(v)}
            line: dict[str, Any] = {"fixed_loss": self._finite(logs)}
            line |= {"held_out_loss": numbers["val_loss"]} if "val_loss" in numbers else {}
            known = ("loss", "val_loss", "lr", "learning_rate")
            self._append(line | {"metrics": {k: v for k, v in numbers.items() if k not in known}})
            metrics.sync(self._folder)
            if "layers" not in (settings := self._record.settings):
                # A model that was not built at the start has its layers by now.
                settings = variables.trainable_settings(self._model) | settings
                settings |= variables.layer_settings(self._model)
                self._record = replace(self._record, settings=settings)
            self._record_total_steps(self._epochs - self._epoch - 1, self._step - self._first)
            self._save(state)
            self._prune()
            if "val_loss" in logs or not self._awaits_validation():
                complaint = unknown_metric(self._record, self._log, logs)
            ending = self._why_it_ends_early()
        is_asked = (self._folder / status.STOP).exists() and self._epoch + 1 < self._epochs
        if can_agree(self._model):
            complaint, ending, is_asked = agree_among_workers((complaint, ending, is_asked))
            if ending or is_asked:
                self._model.stop_training = True
                self._ending, self._is_stopped = ending, not ending
        if complaint:
            self._fail(complaint)

    def _awaits_validation(self) -> bool:
        """Whether the chosen metric may yet come, with an epoch that is validated."""
        metric = self._record.user_config.metric or ""
        return self._validates and metric.startswith(("val_", "held_out_"))

    def _prune(self) -> None:
        """Until the metric has been measured, it may be misspelt, and any checkpoint the best."""
        keep = self._record.user_config.keep_checkpoints
        if keep and judging.metric_of(self._record, self._log):
            checkpoints.prune(self._folder, keep, judging.scores(self._record, self._log))

    def _why_it_ends_early(self) -> str:
        """Returns "" unless patience has run out with epochs left."""
        record, log, step = self._record, self._log, self._step
        if step >= (record.user_config.steps or math.inf) or not is_out_of_patience(
            record, log, step, since=record.phase_start, validates=self._validates
        ):
            return ""
        best = judging.best_evaluation(record, log, step)
        return (
            f"Ended early at step {step:,}, since {metric_name(record, log)} had not improved in "
            f"{counted(record.user_config.patience or 0, 'evaluation')}. Its best was at step "
            f"{best:,}."
        )

    def _save(self, state: State, has_begun: bool = False) -> None:
        self._checksums.add(_checksum(state))
        reached = {"epoch": str(self._epoch + 1)} | ({"begun": "the next"} if has_begun else {})
        checkpoints.write(self._folder, self._step, self._record, state, reached)

    def _save_changes(self, has_begun: bool) -> None:
        """Saves the last epoch again if other callbacks have changed the model since, as
        ReduceLROnPlateau does the rate. Weights that were put back from an earlier epoch, as by
        EarlyStopping, or averaged at the end, are not those to go on from."""
        saved, self._saved = self._saved, None
        if saved is None:
            return
        state = variables.read(self._model)
        is_averaged = getattr(self._model.optimizer, "use_ema", False)
        if not has_begun and (is_averaged or _checksum(state) in self._checksums):
            state = replace(state, weights=saved.weights)
        pairs = (saved.weights, state.weights), (saved.optimizer, state.optimizer)
        is_same = all(np.array_equal(old.get(k, []), new[k]) for old, new in pairs for k in new)
        if self._lock and self._step > self._first and not is_same:
            self._save(state, has_begun)

    def train_end(self) -> None:
        if self.is_over:
            if self._unaveraged:
                variables.restore_weights(self._model, self._unaveraged, str(self._folder))
            self._close(None)
            return
        self._save_changes(has_begun=False)
        if self._lock and not self._is_stopped:
            if self._step and (complaint := unknown_metric(self._record, self._log)):
                self._fail(complaint)
            self._record_total_steps(0)
            if self._ending:
                tell(f"{self._folder.name}: {self._ending}")
        self._close("stopped" if self._is_stopped else "finished", self._ending)
        if self._is_stopped and trial.of_run(self._folder):
            raise trial.Paused

    def _finite(self, logs: Mapping[str, Any]) -> float:
        if "loss" not in logs:
            cause = f"a run needs a metric called loss, and Keras gave {', '.join(logs) or 'none'}"
        elif not math.isfinite(logs["loss"]):
            cause = f"step {self._step + 1}: the loss is not finite. Earlier checkpoints are intact"
        else:
            return float(logs["loss"])
        self._fail(cause)

    def _fail(self, cause: str) -> NoReturn:
        self._close("failed", cause)
        raise TunebookError(f"{self._folder}: {cause}")

    def _append(self, line: dict[str, Any]) -> None:
        when = {"step": self._step, "epoch": self._epoch + 1}
        metrics.append(self._folder, when | line | {"time": time.time()})

    def _record_total_steps(self, epochs_left: int, batches: int | None = None) -> None:
        """Records the total of steps. Keras learns some datasets' length only by using them."""
        batches = batches or self._batches
        total = self._step + epochs_left * (batches or 0) if batches or not epochs_left else None
        record = self._record
        self._record = replace(
            record, user_config=revise(record.user_config, {"steps": total or None})
        )
        records.write(self._folder, self._record)

    def _close(self, state: status.RunState | None, message: str = "") -> None:
        """Releases the run and records its end. With no `state`, the folder is left as it was."""
        with self._guard:
            if self._is_closed:
                return
            self._is_closed, lock, self._lock = True, self._lock, None
            self._unwatch()
            job.begin_at(self._model, None)
            if lock:
                with lock, ExitStack() as last:
                    last.callback(lock.give_up)
                    with self._tended, suppress(TunebookError, OSError):
                        if state:
                            status.end(self._folder, state, message)


def _checksum(state: State) -> int:
    """It leaves out the state of dropout's generators, which no callback puts back."""
    weights = (each for _, each in sorted(state.weights.items()) if each.dtype.kind == "f")
    return hash(tuple(zlib.crc32(each.tobytes()) for each in weights))
