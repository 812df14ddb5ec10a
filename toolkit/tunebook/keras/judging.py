"""What Keras adds to `runs.judging`: its own names for the losses, and patience in epochs."""

from collections.abc import Collection

from tunebook.runs import judging
from tunebook.runs.metrics import Log
from tunebook.runs.record import Record

STORED_NAMES = {"loss": "fixed_loss", "val_loss": "held_out_loss"}


def keras_name(metric: str) -> str:
    return next((name for name, stored in STORED_NAMES.items() if stored == metric), metric)


def metric_name(record: Record, log: Log) -> str:
    """Returns Keras's name for the metric that a run is judged by."""
    return keras_name(judging.metric_of(record, log) or record.user_config.metric or "loss")


def unknown_metric(record: Record, log: Log, given: Collection[str] = ()) -> str:
    """Returns a complaint if the chosen metric is neither in the log nor among the names that Keras
    has just `given`, and otherwise ""."""
    config = record.user_config
    known = {*log.evaluations(), *(STORED_NAMES.get(name, name) for name in given)}
    if not config.metric or judging.find_metric(config.metric, known):
        return ""
    key = "maximize" if config.maximize else "minimize"
    advice = f"Choose one of {', '.join(sorted(map(keras_name, known)))}"
    if config.metric.startswith("val_") and "held_out_loss" not in known:
        advice += ", or give fit validation data"
    return f'{key} names "{keras_name(config.metric)}", which no epoch has measured. {advice}'


def is_out_of_patience(record: Record, log: Log, step: int, *, since: int, validates: bool) -> bool:
    """Whether a run ends early at this step. It counts the log's evaluations after the best one, or
    after step `since`, because neither an epoch's steps nor `validation_freq` need be regular."""
    config = record.user_config
    if not config.patience:
        return False
    if validates and not config.metric and judging.metric_of(record, log) != "held_out_loss":
        return False  # the training loss only stands in until the first validation
    steps, _ = judging.scores(record, log)
    best = max(judging.best_evaluation(record, log, step) or 0, since)
    return bool(((best < steps) & (steps <= step)).sum() >= config.patience)
