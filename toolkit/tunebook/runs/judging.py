"""The metric that a run is judged by: which checkpoint is its best, and when patience runs out."""

import re
from collections.abc import Collection

import numpy as np

from tunebook.errors import TunebookError
from tunebook.runs.metrics import Curve, Log
from tunebook.runs.record import Record
from tunebook.training.config import TrainingConfig

_LOWER = "loss error err errors wrong perplexity ppl nll mse mae rmse mape wer cer fid crossentropy"
_HIGHER = "accuracy acc correct right f1 auc auroc precision recall bleu rouge rougel iou miou dice"
_HIGHER += " mcc r2 psnr ssim exact em reward likeness match"


def find_metric(name: str, known: Collection[str]) -> str | None:
    """Returns what a run's evaluations call a metric. "accuracy" stands for the held-out one, which
    Keras calls "val_accuracy"."""
    bare = name.removeprefix("held_out_").removeprefix("val_")
    spellings = (name, f"held_out_{bare}", f"val_{bare}")
    return next((spelling for spelling in spellings if spelling in known), None)


def refuse_unknown_metric(config: TrainingConfig, known: Collection[str]) -> None:
    if config.metric and not find_metric(config.metric, known):
        key = "maximize" if config.maximize else "minimize"
        raise TunebookError(
            f'{config.out}: {key} names "{config.metric}", which no evaluation measures. Choose '
            f"one of {', '.join(sorted(known))}"
        )


def is_higher_better(metric: str) -> bool | None:
    """Returns which way a metric is better, if its name is one that always means the same."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    is_higher, is_lower = (not words.isdisjoint(names.split()) for names in (_HIGHER, _LOWER))
    return None if is_higher == is_lower else is_higher


def metric_of(record: Record, log: Log) -> str | None:
    """Returns the name of the curve that decides a run's best checkpoint, if it has that yet."""
    known = log.evaluations()
    if chosen := record.user_config.metric:
        return find_metric(chosen, known)
    return next((name for name in ("held_out_loss", "fixed_loss") if name in known), None)


def scores(record: Record, log: Log) -> Curve:
    """Returns the evaluations that count for the best checkpoint, signed so that less is better."""
    config, since = record.user_config, record.comparable_since
    if not config.metric:
        return log.scores(since)
    steps, values = log.evaluations().get(metric_of(record, log) or "", np.empty((2, 0)))
    return steps[steps > since], values[steps > since] * (-1 if config.maximize else 1)


def best_evaluation(record: Record, log: Log, last: int) -> int | None:
    """Returns the step with the best score up to `last`. Of equals, it is the earliest."""
    steps, values = scores(record, log)
    reached = steps <= last
    return int(steps[values[reached].argmin()]) if reached.any() else None


def is_out_of_patience(record: Record, log: Log, step: int) -> bool:
    """Whether a run ends early at this step. That follows from the log alone, so a run that was
    killed and resumed ends where a straight one does."""
    if not (patience := record.user_config.patience):
        return False
    every = record.config.evaluate_every
    if not every or step % every:
        return False
    # A branch has its own patience, or one from the end of its parent could never begin.
    left_parent = record.forks[-1].step if record.forks else 0
    best = max(best_evaluation(record, log, step) or record.comparable_since, left_parent)
    return bool(step // every - best // every >= patience)


def last_step(record: Record, log: Log, reached: int) -> int | None:
    """Returns the step at which a run ends: the one `reached` if patience has run out there, and
    otherwise its total, if that is known."""
    total: int | None = record.config.steps
    is_early = total and reached < total and is_out_of_patience(record, log, reached)
    return reached if is_early else total
