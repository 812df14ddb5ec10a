"""Which of a sweep's runs go on after a round: successive halving, checked against noise."""

import math
from collections.abc import Sequence

from tunebook.runs import trial
from tunebook.runs.reader import RunReader
from tunebook.runs.significance import Lead, Result, Results, rank
from tunebook.views.grouping import settings_of
from tunebook.views.standings import Progress, grouped, rivals

SHARES = (1 / 9, 1 / 3, 1)  # of its steps, that a run has trained after each round
_KEPT_ONE_IN = 3
_LOSS = "held_out_loss"
_BY_CHANCE = 0.02  # how often a run that is as good as the leader may seem to be ruled out


def survivors(
    settings: Sequence[Results],
    is_higher_better: bool,
    is_first_round: bool,
    losses: Sequence[Results] | None = None,
) -> list[int]:
    """Returns the places of the best third. An early leader can mislead, so the next in line goes
    on too, unless the leader is ahead of it by more than noise on the same examples.

    If the first round has not even ruled out the middle of the field, it is too early for the order
    to mean much, and all go on that are not ruled out. The held-out `losses` move well before an
    accuracy does, so they may rule out their own worst third."""
    order, leads = rank(settings, is_higher_better)
    count, middle = max(len(order) // _KEPT_ONE_IN, 1), order[len(order) // 2]
    in_reach = [at for at in order[count:] if not _is_ruled_out(leads[at])]
    # A metric of the whole set, from one seed, shows no noise, and so can rule nothing out.
    is_too_early = middle in in_reach and (
        math.isfinite(leads[middle].variance) or not leads[middle].size
    )
    if not (is_first_round and is_too_early):
        return order[:count] + in_reach[:1]
    by_loss, behind = rank(losses, False) if losses else ([], [])
    worst = {at for at in by_loss[-count:] if at != order[0] and _is_ruled_out(behind[at])}
    return [at for at in order[:count] + in_reach if at not in worst]


def _is_ruled_out(behind: Lead) -> bool:
    return behind.size > behind.margin(_BY_CHANCE)


def going_on(runs: Sequence[RunReader], share: float) -> list[RunReader]:
    """Returns the runs that go on after each has trained this share of its steps. Nothing later in
    a log counts, so a sweep that is called again decides as it did. The seeds of a setting go on
    together, and a run loses only to one that measures the same thing."""
    progress, settings = list(map(Progress.of, runs)), settings_of(runs, "seed")
    goals = [(run.metric, bool(run.run.record.user_config.maximize)) for run in progress]
    results = [_so_far(run, *goal, share) for run, goal in zip(progress, goals, strict=True)]
    alike_in_loss = list(map(set, rivals(progress, settings, _LOSS)))

    def losses_of(places: list[int]) -> list[Results] | None:
        found = {at: loss for at in places if (loss := _so_far(progress[at], _LOSS, False, share))}
        if not any(alike.issuperset(places) for alike in alike_in_loss) or len(found) < len(places):
            return None
        return [group.results for group in grouped(progress, settings, found)]

    kept = {at for at, result in enumerate(results) if result is None}
    for metric, is_higher_better in set(goals):
        for heat in rivals(progress, settings, metric) if metric else ():
            places = [at for at in heat if goals[at] == (metric, is_higher_better)]
            field = {at: result for at in places if (result := results[at])}
            if groups := grouped(progress, settings, field):
                contest, losses = [group.results for group in groups], losses_of(list(field))
                best = survivors(contest, is_higher_better, share == SHARES[0], losses)
                kept.update(at for place in best for at in groups[place].members)
    return [runs[at] for at in sorted(kept)]


def _so_far(
    run: Progress, metric: str | None, is_higher_better: bool, share: float
) -> Result | None:
    """Returns a run's best up to its pause, since a finished one is judged by its best too."""
    steps, values = run.curve(metric or "")
    reached = values[steps <= trial.pause_step(run.run.config, share)]
    if not metric or not len(reached):
        return None
    return run.result(
        metric, int(steps[reached.argmax() if is_higher_better else reached.argmin()])
    )
