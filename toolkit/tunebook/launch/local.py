"""Training a claimed run in this process."""

import signal
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tunebook import models
from tunebook.core import loop
from tunebook.core.config import Settings
from tunebook.core.errors import TunebookError, warn
from tunebook.data.dataset import PictureData
from tunebook.launch import signals
from tunebook.launch.progress import progress_bar
from tunebook.store import checkpoints, status
from tunebook.store import record as records
from tunebook.store.lock import Lock
from tunebook.store.writer import Writer


def train(lock: Lock, *, progress: bool) -> None:
    """Train until finished or stopped, record how it ended, and release the lock.

    After a signal, this saves and then ends as the signal asked, so a script does not run on.
    """
    folder = lock.folder
    with lock:
        try:
            step, received = _train(folder, progress)
        except KeyboardInterrupt:
            status.write(folder, "stopped")
            raise
        except Exception as error:
            known = isinstance(error, TunebookError)
            with suppress(TunebookError):  # on a full disk, the first error is the one to show
                status.write(folder, "failed", str(error) if known else traceback.format_exc())
            raise
        finally:
            with suppress(OSError):
                (folder / status.STOP).unlink()
    if signal.SIGINT in received:
        raise KeyboardInterrupt(f"{folder}: saved and stopped at step {step}; resume to go on")
    if received:
        raise SystemExit(128 + received[0])


def _train(folder: Path, progress: bool) -> tuple[int, list[int]]:
    record = records.read(folder)
    pretrained = models.locate(record.asked.model, record.model_revision)
    if record.model_fingerprint not in (None, pretrained.fingerprint):
        raise TunebookError(f"{record.asked.model}: has other weights than the run began with")
    family = pretrained.family()
    record = replace(
        record,
        defaults={**family.defaults(), **record.defaults},
        model_revision=pretrained.revision or record.model_revision,
        model_fingerprint=pretrained.fingerprint,
    )
    records.write(folder, record)
    settings = Settings.of(record.config)

    from tunebook.backends.torch.learner import TorchLearner

    learner = TorchLearner(family, settings)
    environment = learner.environment()
    start, note = 0, ""
    if checkpoint := checkpoints.newest(folder):
        start, note = checkpoint.step, _drift(checkpoint.environment, environment)
        learner.restore(checkpoint.state, start)
    del checkpoint
    if note:
        warn(note)
    data = PictureData(folder, record, settings, family.noise_levels)
    data.prepare()
    writer = Writer(folder, record, environment)

    with signals.deferred() as received:
        status.write(folder, "running", note, start)

        def should_stop() -> bool:
            return bool(received) or (folder / status.STOP).exists()

        steps = loop.train(
            settings, data, learner, writer, start=start, legs=record.legs, should_stop=should_stop
        )
        step = next(steps)  # the bar's clock starts after step 0's samples
        with progress_bar(step, settings.steps, folder.name, progress) as show:
            for step in steps:
                show(step, writer.latest)
        writer.prune()  # in case a kill came between the last save and its pruning
        status.write(folder, "finished" if step == settings.steps else "stopped", note)
    return step, received


def _drift(then: dict[str, str], now: dict[str, str]) -> str:
    changed = [f"{k} was {then[k]} and is {now[k]}" for k in now if then.get(k, now[k]) != now[k]]
    if not changed:
        return ""
    return f"Since the checkpoint, {'; '.join(changed)}. The run goes on, but rounding will differ."
