"""Which of a sweep's runs go on after a round: successive halving, checked against noise."""

import math
from collections.abc import Sequence

import numpy as np

from tunebook.runs import judging, trial
from tunebook.runs.reader import RunReader
from tunebook.runs.significance import Result, Results, lead
from tunebook.views.grouping import settings_of
from tunebook.views.standings import Progress, grouped, rivals

SHARES = (1 / 9, 1 / 3, 1)  # of its steps, that a run has trained after each round
_KEPT_ONE_IN = 3
_BY_CHANCE = 0.02  # how often a run that is as good as the leader may seem to be ruled out


def survivors(
    settings: Sequence[Results], is_higher_better: bool, is_first_round: bool
) -> list[int]:
    """Returns the places of the best third. An early leader can mislead, so the next in line goes
    on too, unless the leader is ahead of it by more than noise on the same examples.

    If the first round has not even ruled out the middle of the field, it is too early for the order
    to mean much, and all go on that are not ruled out."""
    means = [np.mean([result.value for result in setting.values()]) for setting in settings]
    order = sorted(range(len(settings)), key=means.__getitem__, reverse=is_higher_better)
    count, best = max(len(order) // _KEPT_ONE_IN, 1), settings[order[0]]
    leads = {
        at: lead(best, settings[at]) if is_higher_better else lead(settings[at], best)
        for at in order[count:]
    }
    in_reach = [at for at, found in leads.items() if not found.size > found.margin(_BY_CHANCE)]
    middle = order[len(order) // 2]
    # A metric of the whole set, from one seed, shows no noise, and so can rule nothing out.
    is_too_early = middle in in_reach and (
        math.isfinite(leads[middle].variance) or not leads[middle].size
    )
    return order[:count] + (in_reach if is_first_round and is_too_early else in_reach[:1])


def going_on(runs: Sequence[RunReader], share: float) -> list[RunReader]:
    """Returns the runs that go on after each has trained this share of its steps. Nothing later in
    a log counts, so a sweep that is called again decides as it did. The seeds of a setting go on
    together, and a run loses only to one that measures the same thing."""
    progress, settings = list(map(Progress.of, runs)), settings_of(runs, "seed")
    goals = [(run.metric, bool(run.run.record.user_config.maximize)) for run in progress]
    results = [_result(run, share) for run in progress]
    kept = {at for at, result in enumerate(results) if result is None}
    for metric, is_higher_better in set(goals):
        for heat in rivals(progress, settings, metric) if metric else ():
            places = [at for at in heat if goals[at] == (metric, is_higher_better)]
            groups = grouped(
                progress, settings, {at: found for at in places if (found := results[at])}
            )
            contest = [group.results for group in groups]
            best = survivors(contest, is_higher_better, share == SHARES[0]) if groups else []
            kept.update(at for place in best for at in groups[place].members)
    return [runs[at] for at in sorted(kept)]


def _result(run: Progress, share: float) -> Result | None:
    """Returns a run's best so far, since a finished one is judged by its best too."""
    record = run.run.record
    step = judging.best_evaluation(record, run.run.log, trial.pause_step(record.config, share))
    return run.result(run.metric, step) if run.metric and step else None
