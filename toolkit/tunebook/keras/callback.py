"""One callback for Keras 3 and tf-keras. It derives from neither's, since each rejects the other's;
both ask only for these methods."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from functools import partialmethod
from pathlib import Path
from typing import Any

import numpy as np

from tunebook import urls
from tunebook.errors import TunebookError, require, suggest
from tunebook.keras.judging import STORED_NAMES
from tunebook.keras.recorder import Recorder, is_first_worker, ray_context
from tunebook.training.config import TrainingConfig, revise

_STAGES = ("epoch", "train", "test", "predict", "train_batch", "test_batch", "predict_batch")
EVENTS = tuple(f"{stage}_{end}" for stage in _STAGES for end in ("begin", "end"))
Logs = Mapping[str, Any] | None


class ReportCheckpointCallback:
    """Reports metrics and checkpoints to Ray Train at the events named. With `out`, it also keeps
    a Tunebook run there, and needs no Ray; `fit` then goes on from that run's last epoch.

    Example:
        callback = ReportCheckpointCallback(out="runs/mine", maximize="val_accuracy", patience=3)
        model.fit(x, y, validation_split=0.1, epochs=50, callbacks=[callback])

    Args:
        checkpoint_on, report_metrics_on: The events at which Ray gets a checkpoint, and metrics.
        metrics: Those to report to Ray: a name, a list, or {name to report: Keras's name}.
        out: The run's folder. All that follow need it.
        mirror: A second home for the run, from which the same script goes on on a new machine.
        keep_checkpoints: How many of the newest checkpoints to keep, besides the best.
        maximize, minimize: Keras's name for the metric that decides the best checkpoint. The
            default is the lowest "val_loss", or without validation, the lowest "loss".
        patience: Ends `fit` once this many epochs have measured that metric and not improved it.
        notes: Your own words about the run, which a later call may change.
        params: Values that define the run, such as {"seed": 1}, for `tb.compare` to show.
    """

    def __init__(
        self,
        checkpoint_on: str | Iterable[str] = "epoch_end",
        report_metrics_on: str | Iterable[str] = "epoch_end",
        metrics: str | Iterable[str] | Mapping[str, str] | None = None,
        *,
        out: str | os.PathLike[str] | None = None,
        mirror: str | os.PathLike[str] | None = None,
        keep_checkpoints: int | None = None,
        maximize: str | None = None,
        minimize: str | None = None,
        patience: int | None = None,
        notes: str | None = None,
        params: Mapping[str, Any] | None = None,
    ) -> None:
        self._checkpoint_on = _events("checkpoint_on", checkpoint_on)
        self._report_on = _events("report_metrics_on", report_metrics_on) | self._checkpoint_on
        self._metrics: Mapping[str, str] | None = None
        if metrics is not None:
            names = _names("metrics", metrics.values() if isinstance(metrics, Mapping) else metrics)
            keys = metrics if isinstance(metrics, Mapping) else names
            self._metrics = dict(zip(keys, names, strict=True))
        if out is not None and not os.path.isabs(os.path.expanduser(out)) and ray_context():
            raise TunebookError(
                f"{out}: a Ray worker has a working folder of its own; give a full path"
            )
        if keep_checkpoints is not None and (out is None or keep_checkpoints < 1):
            raise TunebookError("keep_checkpoints is a number from 1 up, and needs `out`")
        self._out = None if out is None else Path(urls.out_folder(out))
        settings: dict[str, Any] = {"maximize": maximize, "minimize": minimize}
        # To a run, a bare "loss" would mean the held-out one.
        settings |= {key: STORED_NAMES["loss"] for key, name in settings.items() if name == "loss"}
        settings |= {"patience": patience, "notes": notes, "params": params}
        settings |= {"keep_checkpoints": keep_checkpoints, "mirror": mirror}
        self._config: TrainingConfig | None = None
        if self._out:
            self._config = revise(TrainingConfig(model="keras", out=self._out), settings)
        elif given := [key for key, value in settings.items() if value is not None]:
            raise TunebookError(f"{', '.join(given)}: only a run has this; give `out`, its folder")
        self._recorder: Recorder | None = None
        self._unseen = set((self._metrics or {}).values())
        self.model: Any = None
        self.params: Mapping[str, Any] = {}

    def set_model(self, model: Any) -> None:
        self.model = model

    def set_params(self, params: Mapping[str, Any]) -> None:
        self.params = params

    def on_train_begin(self, logs: Logs = None) -> None:
        if self._config:
            self._recorder = Recorder(self._config, self.model, self.params)
            self._unseen -= self._recorder.metric_names()
        self._report("train_begin", logs)

    def on_train_end(self, logs: Logs = None) -> None:
        if recorder := self._recorder:
            self._recorder = None
            recorder.train_end()
            if recorder.is_over:  # or Ray's result would have no checkpoint
                self._report("epoch_end", recorder.last_logs(), is_whole=False)
        self._report("train_end", logs)

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        if self._recorder:
            self._recorder.epoch_begin(epoch)
        self._report("epoch_begin", logs)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._recorder:
            self._recorder.epoch_end(_numbers(logs))
        self._report("epoch_end", logs)
        self._unseen -= set(logs or ())
        if self._unseen and "epoch_end" in self._report_on and self._is_last(epoch):
            raise TunebookError(
                f"Keras has no metric {min(self._unseen)!r} at epoch_end, in any epoch; it has "
                f"{', '.join(logs or ())}. Give fit validation data"
            )

    def _is_last(self, epoch: int) -> bool:
        return epoch + 1 >= (self.params.get("epochs") or 0)

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._recorder:
            self._recorder.batch_begin()
        self._report("train_batch_begin", logs)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._recorder:
            self._recorder.batch_end(batch, _numbers(logs))
        self._report("train_batch_end", logs)

    def _report(self, event: str, logs: Logs = None, *, is_whole: bool = True) -> None:
        if event not in self._report_on:
            return
        if logs and is_whole and "predict" not in event:
            self._refuse_unknown(event, logs)
        metrics = self._chosen(logs or {})
        if self._out and not ray_context():
            return
        require("ray", "Without `out`, ReportCheckpointCallback", "ray", "pyarrow")
        if event not in self._checkpoint_on:
            _send(metrics, None)
            return
        from tunebook.keras.checkpoint import TensorflowCheckpoint

        with tempfile.TemporaryDirectory() as folder:
            # Under a strategy, saving takes every worker. The copies are alike, so one is sent.
            checkpoint = TensorflowCheckpoint.from_model(self.model, path=folder)
            _send(metrics, checkpoint if is_first_worker(self.model) else None)

    def _report_batch(self, event: str, batch: int, logs: Logs = None) -> None:
        self._report(event, logs)

    def _refuse_unknown(self, event: str, logs: Mapping[str, Any]) -> None:
        for name in (self._metrics or {}).values():
            # Validation comes only at an epoch's end, and maybe not at each one's.
            if name not in logs and name.removeprefix("val_") not in logs:
                known = ", ".join(logs)
                raise TunebookError(f"Keras has no metric {name!r} at {event}; it has {known}")

    def _chosen(self, logs: Mapping[str, Any]) -> dict[str, Any]:
        if self._metrics is None:
            return _numbers(logs)
        found = {key: logs[name] for key, name in self._metrics.items() if name in logs}
        return {key: np.asarray(value).tolist() for key, value in found.items()}

    on_test_begin = partialmethod(_report, "test_begin")
    on_test_end = partialmethod(_report, "test_end")
    on_predict_begin = partialmethod(_report, "predict_begin")
    on_predict_end = partialmethod(_report, "predict_end")
    on_test_batch_begin = partialmethod(_report_batch, "test_batch_begin")
    on_test_batch_end = partialmethod(_report_batch, "test_batch_end")
    on_predict_batch_begin = partialmethod(_report_batch, "predict_batch_begin")
    on_predict_batch_end = partialmethod(_report_batch, "predict_batch_end")
    on_batch_begin, on_batch_end = on_train_batch_begin, on_train_batch_end

    def _implements_train_batch_hooks(self) -> bool:
        """Tells tf-keras whether this callback needs it to wait for each batch's result."""
        return bool(self._out) or any("_batch_" in event for event in self._report_on)

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


def _send(metrics: dict[str, Any], checkpoint: Any) -> None:
    import ray.train

    try:
        ray.train.report(metrics, checkpoint=checkpoint)
    except RuntimeError as error:
        if ray_context():
            raise
        raise TunebookError(
            "ReportCheckpointCallback has nowhere to report outside a Ray Train worker; give it "
            "`out`, a folder for the run"
        ) from error


def _numbers(logs: Logs) -> dict[str, float]:
    """Returns the logs that are one number each."""
    plain = {k: v for k, v in (logs or {}).items() if not isinstance(v, dict | list | tuple | str)}
    return {key: float(value) for key, value in plain.items() if np.ndim(value) == 0}


def _names(argument: str, given: str | Iterable[str]) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if not all(isinstance(name, str) for name in names):
        raise TunebookError(f"{argument} takes a name or a list of names, not {given!r}")
    return names


def _events(argument: str, given: str | Iterable[str]) -> set[str]:
    names = _names(argument, given)
    for event in names:
        if event not in EVENTS:
            raise TunebookError(
                f"{argument}: Keras has no event {event!r}; {suggest(event, EVENTS)}"
            )
    return set(names)
