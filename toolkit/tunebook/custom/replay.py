"""Telling whether a user's code has changed, by taking some of the run's steps again. The same
weights, examples and seeds must give the losses and the gradient that the log has."""

import itertools
import math
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from tunebook.backends import frameworks
from tunebook.backends.memory import OutOfMemoryError
from tunebook.custom import fingerprints
from tunebook.custom.fingerprints import Source, described, is_hint
from tunebook.custom.loading import borrowed, is_narrow, learner_at, rounding, values_at
from tunebook.custom.record import CustomRecord, record_at
from tunebook.custom.references import kept
from tunebook.custom.task import UserCode, user_evaluation
from tunebook.errors import TunebookError
from tunebook.runs import checkpoints
from tunebook.runs.checkpoints import Checkpoint
from tunebook.runs.metrics import CURVES, Line, Log
from tunebook.runs.writer import INEXACT, SINCE, is_same_environment
from tunebook.training.loop import evaluate
from tunebook.training.task import CallbackError, Outcome, mean_metrics

# How long to replay for. A source that looks as it was needs only to be confirmed.
_SECONDS, _SECONDS_AFTER_AN_EDIT = 1, 30
_FEWEST_STEPS = 2  # of a stretch, since only the second shows what the optimizer did
_SAME_MACHINE = 1e-5  # the rounding of one formula that is written in two ways
_DRIFT = 100  # how many times as far apart the steps may be that follow one with other rounding

_Evaluations = dict[int, dict[str, Any]]  # by step
_Step = tuple[Line, Outcome, _Evaluations]  # as the log has it, and as it comes out now


@dataclass
class Finding:
    """What the source and the replay say of the code."""

    edits: list[str]  # the names in the source that differ
    mismatch: str = ""  # how a step came out differently, if one did
    steps: set[int] = field(default_factory=set)  # those that came out as before
    is_whole: bool = False  # whether those are all the steps that the weights came from
    has_other_metrics: bool = False
    changing: frozenset[str] = frozenset()  # the names of the values that the code itself changes

    def is_change(self, trains_on: bool) -> bool:
        """An edit may matter only to examples that were not replayed. Where the old weights would
        be the whole answer, it must be seen to matter to none."""
        is_enough = trains_on or all(is_hint(e) or e in self.changing for e in self.edits)
        is_cleared = self.is_whole or (is_enough and bool(self.steps))
        return bool(self.mismatch) or (bool(self.edits) and not is_cleared)

    def lines(self) -> list[str]:
        found = described(self.edits)
        unproved = "not all of the run's steps could be replayed, to see whether that matters"
        return [self.mismatch, *found] if self.mismatch else [*found, unproved]


def examine(
    code: UserCode,
    record: CustomRecord,
    newest: Checkpoint,
    edits: list[str] | None,
    source: Source,
) -> Finding:
    """Compares the code with that which trained a run up to its `newest` checkpoint. The model's
    weights, the data and the settings must be the run's. `edits` is None if they are unknown."""
    before = record_at(newest).source().of_training()
    finding = Finding(edits or [], changing=before.changing)
    only_collects = before.changing <= source.results
    # Then the state is as the run began with it, so the run's first steps must repeat.
    starts_afresh = not (only_collects or before.other_starts(source.of_training()))
    replay = _Replay(code, record, newest, finding, starts_afresh)
    is_as_it_was = edits is not None and before.changing.issuperset(edits)
    try:
        replay.run(_SECONDS if is_as_it_was else _SECONDS_AFTER_AN_EDIT, only_collects)
    except CallbackError as error:
        raise TunebookError(f"as the run's steps were replayed, {error}") from error.__cause__
    except (OutOfMemoryError, TunebookError):
        finding.is_whole = False  # this machine cannot take the steps as they were taken
    return finding


def other_evaluation(code: UserCode, record: CustomRecord, newest: Checkpoint) -> str:
    """Returns how `evaluate` now differs from the log on the `newest` checkpoint, if it does. That
    shows a file which it reads to have changed. A number that varies by itself shows nothing."""
    folder, then = record.user_config.out, newest.environment
    curves = Log(folder).evaluations().items()
    logged = {name: y[x == newest.step] for name, (x, y) in curves}
    if not code.evaluate or record.user_config.workers > 1:
        return ""
    with borrowed(code.model, values_at(folder, newest), bool(record.config.targets), newest):
        learner = learner_at(code, record, newest, {})[0].learner
        if INEXACT in then or not is_same_environment(then, learner.environment()):
            return ""
        measure = partial(user_evaluation, code.evaluate, record.config, learner)
        for name, now in measure().items():
            for was in logged.get(name, ()):
                if not math.isclose(was, now, rel_tol=_SAME_MACHINE) and measure().get(name) == now:
                    return f"`evaluate` gave {was:.6g} as the last {name}, and now gives {now:.6g}"
    return ""


class _Replay:
    def __init__(
        self,
        code: UserCode,
        record: CustomRecord,
        newest: Checkpoint,
        finding: Finding,
        starts_afresh: bool,
    ) -> None:
        self._code, self._record, self._newest, self._finding = code, record, newest, finding
        self._folder, self._log = record.user_config.out, Log(record.user_config.out)
        self._saved = checkpoints.listing(self._folder)
        self._allowed, self._starts_afresh = _SAME_MACHINE, starts_afresh
        switches = [each.last_step for each in record.phases if each.ends_optimizer]
        moved_at = int(newest.environment.get(SINCE, 0))
        self._since = max(record.comparable_since, moved_at, *switches)
        self._logged = {name: self._log.by_step(name) for name in CURVES}
        self._evaluates = bool(finding.edits)

    def run(self, seconds: float, only_collects: bool) -> None:
        """Replays stretches from one checkpoint to the next: the first, the last, then the rest."""
        record, finding, last = self._record, self._finding, self._newest.step
        starts = [step for step in (0, *self._saved) if self._since <= step < last]
        stretches = list(itertools.pairwise([*starts, last]))
        stretches = [*stretches[:1], *stretches[:0:-1]]
        began, mismatches, agreed = time.monotonic(), dict[int, str](), 0
        for at, (start, end) in enumerate(stretches):
            deadline = began + (seconds / 2 if at == 0 and stretches[1:] else seconds)
            if at > 1 and (mismatches or time.monotonic() > deadline):
                break
            known = len(finding.steps)
            replay = self._from_start if self._starts_afresh and not start else self._stretch
            if mismatch := replay(start, min(max(end, start + _FEWEST_STEPS), last), deadline):
                mismatches[start] = mismatch
            else:
                agreed += len(finding.steps) > known
        finding.is_whole = finding.steps.issuperset(range(record.comparable_since + 1, last + 1))
        # A counter or a moving average is not what it was at those steps. A list that only grows is
        # most often a history, and taken for one unless a part of the run did agree.
        is_explained = bool(finding.changing) and (agreed or not only_collects)
        differs_from_start = self._starts_afresh and 0 in mismatches
        if mismatches and (finding.edits or differs_from_start or not is_explained):
            finding.mismatch = next(iter(mismatches.values()))

    def _from_start(self, start: int, end: int, deadline: float) -> str:
        """The run's evaluations moved its state too. They may be slow, and so are repeated only to
        confirm a mismatch."""
        if not self._evaluates:
            with kept(self._code.values(self._record.data, self._finding.changing)):
                if not self._stretch(start, end, deadline):
                    return ""
        self._evaluates = True
        return self._stretch(start, end, deadline)

    def _stretch(self, start: int, end: int, deadline: float) -> str:
        """Returns how a step differs from the log, if one does."""
        finding, is_exact = self._finding, True
        with closing(self._steps(start, end)) as steps:
            for line, outcome, evaluations in steps:
                step, gap = line["step"], _gap(outcome, line["example_loss"], line["grad_norm"])
                if not gap <= self._allowed * (1 if is_exact else _DRIFT):
                    break
                if (
                    finding.edits
                    and self._record.user_config.workers == 1
                    and (name := self._other_buffer(step))
                ):
                    return f"step {step:,} now leaves other values in {name}"
                if finding.edits and (other := self._other_evaluation(evaluations, is_exact)):
                    return other
                finding.steps.add(step)
                is_exact &= gap == 0
                if is_exact and finding.edits and mean_metrics(outcome) != line.get("metrics", {}):
                    finding.has_other_metrics = True
                is_late = step >= start + _FEWEST_STEPS and time.monotonic() > deadline
                # Rounding grows from step to step, until it looks like a change.
                if is_late or not (is_exact or finding.edits):
                    return ""
            else:
                return ""
        if not finding.edits and not self._repeats(start, step, outcome):
            return ""
        was, now = line["loss"], float(outcome.mean_loss())
        if math.isclose(was, now, rel_tol=gap / 10):
            was, now = line["grad_norm"], outcome.grad_norm
            return f"step {step:,} had a gradient norm of {was:.6g}, and now has {now:.6g}"
        return f"step {step:,} had a loss of {was:.6g}, and now has {now:.6g}"

    def _other_evaluation(self, evaluations: _Evaluations, is_exact: bool) -> str:
        """Returns how an evaluation differs from the log, if one does. No step shows an edit to
        what the code does in evaluation mode."""
        allowed = self._allowed * (1 if is_exact else _DRIFT)
        for step, numbers in evaluations.items():
            for name, logged in self._logged.items():
                if step not in logged or name not in numbers:
                    continue
                if name == "held_out_loss" and not (self._record.held_out or {}).get("digest"):
                    continue  # its examples have randomness of their own
                was, now = logged[step], numbers[name]
                if not math.isclose(was, now, rel_tol=allowed):
                    return f"step {step:,} had a {name} of {was:.6g}, and now has {now:.6g}"
        return ""

    def _other_buffer(self, step: int) -> str:
        """Returns a buffer that is not as a checkpoint has it. BatchNorm's statistics are part of
        the result, and no step's loss shows them."""
        if step != self._newest.step:
            return ""
        now = frameworks.of(self._code.model).statistics(self._code.model)
        for name, was in sorted(self._newest.state.buffers.items()):
            if name in now and tuple(now[name].shape) == was.shape and was.dtype.kind == "f":
                gap = np.abs(frameworks.as_array(now[name]) - was).sum()
                if gap > np.abs(was).sum() * self._allowed * _DRIFT:
                    return name
        return ""

    def _repeats(self, start: int, step: int, outcome: Outcome) -> bool:
        """Whether a second replay agrees with the first. If not, the code has randomness or state
        of its own, and only its source can tell of an edit."""
        *_, (_, again, _) = self._steps(start, step)
        is_finite = np.isfinite([*outcome.losses, outcome.grad_norm]).all()
        allowed = 0 if self._allowed == _SAME_MACHINE else self._allowed
        return not is_finite or _gap(again, outcome.losses, outcome.grad_norm) <= allowed

    def _steps(self, start: int, end: int) -> Generator[_Step, None, None]:
        """Yields each step after `start`, with any evaluations that are repeated."""
        model, record, then = self._code.model, self._record, self._newest.environment
        try:
            point = checkpoints.read(self._saved[start]) if start else None
        except TunebookError:  # it is damaged, or a live run has pruned it
            return
        size = min(int(then["micro_batch_size"]), record.config.slice_size)
        settings: dict[str, Any] = {"micro_batch_size": size, "precision": then["precision"]}
        settings["compile"] = "compile" in then
        values = values_at(self._folder, point)
        with borrowed(model, values, bool(record.config.targets), self._newest):
            if not point and fingerprints.of_weights(model) != record.weights:
                return  # the run has not kept all that it began with
            has_narrow_weights = is_narrow(model)
            learner, data = learner_at(self._code, record, point, settings)
            now = learner.learner.environment()
            if not self._finding.edits and not _has_same_draws(then, now):
                return
            is_inexact = INEXACT in then or then.get("deterministic") == "False"
            if is_inexact or not is_same_environment(then, now):
                self._allowed = rounding(has_narrow_weights, then)
            due = set[int]().union(*self._logged.values()) if self._evaluates else set()
            if self._since:
                due.discard(self._since)  # that evaluation is from before the change

            def evaluated(step: int) -> _Evaluations:
                return {step: evaluate(step, data, learner).numbers} if step in due else {}

            evaluations = evaluated(start)
            for step in range(start + 1, end + 1):
                if not (line := self._log.line(step)):
                    return
                outcome = learner.step(data.load(data.plan(step)), record.rate(step))
                yield line, outcome, evaluations | evaluated(step)
                evaluations = {}


def _has_same_draws(then: dict[str, str], now: dict[str, str]) -> bool:
    """Whether dropout and BatchNorm do the same. Each kind of GPU has random numbers of its own."""
    devices = [each["device"].partition(" (")[0] for each in (then, now)]
    return devices[0] == devices[1] and then["micro_batch_size"] == now["micro_batch_size"]


def _gap(outcome: Outcome, losses: object, grad_norm: float) -> float:
    """Returns how far apart two outcomes of a step are, as a share of their size."""
    theirs = np.asarray(losses, np.float64)
    of_losses = np.abs(outcome.losses - theirs).sum() / max(np.abs(theirs).sum(), 1e-30)
    return float(np.max([of_losses, abs(outcome.grad_norm - grad_norm) / max(grad_norm, 1e-30)]))
