"""Turning what training measures into the files of a run folder."""

import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from tunebook.runs import checkpoints, held_out, judging, metrics, samples
from tunebook.runs.record import Record
from tunebook.training.task import Arrays, Evaluation, Files, Outcome, State, Task, mean_metrics

# Besides the learner's own keys, a checkpoint's environment may say why the run does not repeat to
# the bit, and after which step the environment last changed.
INEXACT, SINCE = "inexact", "since step"


def is_same_environment(then: Mapping[str, str], now: Mapping[str, str]) -> bool:
    return {key: value for key, value in then.items() if key not in (INEXACT, SINCE)} == now


class RunWriter:
    """Only the holder of the run's lock may make one."""

    def __init__(
        self, folder: Path, record: Record, task: Task, environment: Mapping[str, str]
    ) -> None:
        self._folder, self._record, self._task = folder, record, task
        self._environment = environment
        self.log = metrics.Log(folder)
        self.latest = ""  # the last evaluation in words, for a progress bar

    def log_step(self, step: int, batch: Arrays, outcome: Outcome, seconds: float) -> None:
        line = {
            "step": step,
            "loss": float(outcome.mean_loss()),
            "grad_norm": outcome.grad_norm,
            "learning_rate": outcome.learning_rate,
            "seconds": seconds,
            "time": time.time(),
            "example_loss": outcome.losses.tolist(),
            "example": batch["example"].tolist(),
            **self._task.log(batch, outcome),
        }
        if named := mean_metrics(outcome):
            line["metrics"] = named
        metrics.append(self._folder, line)

    def log_evaluation(self, step: int, evaluation: Evaluation) -> None:
        config, numbers = self._record.user_config, evaluation.numbers
        judging.refuse_unknown_metric(config, evaluation.names)
        if evaluation.held_out and step:
            held_out.write(self._folder, step, evaluation.held_out)
            if self._task.keep_held_out:
                self._task.keep_held_out(evaluation.held_out)
        line = {"step": step, **numbers, "data": self._task.data_version, "time": time.time()}
        metrics.append(self._folder, line)
        values = numbers | numbers.get("metrics", {})
        shown = dict.fromkeys([*metrics.CURVES, judging.find_metric(config.metric or "", values)])
        self.latest = ", ".join(f"{k}={values[k]:.4f}" for k in shown if k in values)

    def has_samples(self, step: int) -> bool:
        return samples.exist(self._folder, step)

    def save_samples(self, step: int, files: Files) -> None:
        samples.write(self._folder, step, files)

    def save_checkpoint(self, step: int, state: State) -> None:
        metrics.sync(self._folder)
        environment = dict(self._environment)
        if self._task.inexact:
            environment[INEXACT] = "\n".join(self._task.inexact)
        if fixed := self._task.fixed_layers:
            weights, alphas = state.weights | fixed.weights, state.alphas | fixed.alphas
            state = replace(state, weights=weights, alphas=alphas)
        checkpoints.write(self._folder, step, self._record, state, environment)
        self.prune()

    def prune(self) -> None:
        if keep := self._record.user_config.keep_checkpoints:
            checkpoints.prune(self._folder, keep, judging.scores(self._record, self.log))
