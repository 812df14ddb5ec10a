"""Which setting leads by a metric, by how much, and whether that is more than noise."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tunebook.errors import TunebookError, counted, suggest
from tunebook.runs import held_out, judging, scores
from tunebook.runs.metrics import Curve
from tunebook.runs.reader import RunReader
from tunebook.runs.significance import Result, Verdict, judge
from tunebook.runs.status import Status
from tunebook.views.grouping import Settings
from tunebook.views.job_views import INITIAL_WEIGHTS
from tunebook.views.settings import VERSION, incomparable, spoken
from tunebook.views.verdict import MOST_NAMED, Group, Sentences, tied_with_leader


@dataclass(frozen=True, eq=False)
class Progress:
    """What a run had measured at one moment."""

    run: RunReader
    status: Status
    curves: dict[str, Curve]  # since its code or its data last changed
    saved: list[int]  # the steps of its checkpoints
    metric: str | None  # that it is judged by
    scoring: str = ""  # how its samples were scored
    _results: dict[tuple[str, int], Result] = field(default_factory=dict)

    @classmethod
    def of(cls, run: RunReader) -> "Progress":
        status, record = run.status, run.record
        since, scored = record.comparable_since, scores.read(run.folder)
        every = (scored.curves() | run.log.evaluations()).items()
        curves = {name: (x[x > since], y[x > since]) for name, (x, y) in every}
        scoring = repr([scored.method.get(key) for key in scores.SAME_METHOD])
        metric = judging.metric_of(record, run.log)
        return cls(run, status, curves, list(run.checkpoints()), metric, scoring)

    def curve(self, metric: str) -> Curve:
        steps, values = self.curves.get(judging.find_metric(metric, self.curves) or "", ([], []))
        return np.asarray(steps), np.asarray(values)

    def best_step(self, metric: str, is_higher_better: bool) -> int | None:
        """Returns the checkpoint that is best by a metric, or before there is one, the step."""
        steps, values = self.curve(metric)
        if (is_saved := np.isin(steps, self.saved)).any():
            steps, values = steps[is_saved], values[is_saved]
        if not len(steps):
            return None
        return int(steps[values.argmax() if is_higher_better else values.argmin()])

    def metrics_at(self, step: int | None) -> dict[str, float]:
        at_step = ((name, values[steps == step]) for name, (steps, values) in self.curves.items())
        return {name: float(values[0]) for name, values in at_step if len(values)}

    def result(self, metric: str, step: int) -> Result:
        name = judging.find_metric(metric, self.curves) or metric
        if (name, step) not in self._results:
            terms = held_out.terms(self.run.folder, step, name)
            self._results[name, step] = Result(self.metrics_at(step)[name], terms)
        return self._results[name, step]


@dataclass(frozen=True)
class Standings:
    """Each list of runs is in the order in which they were given."""

    progress: Sequence[Progress]
    settings: Settings
    metric: str
    is_higher_better: bool | None  # None if nothing says, and then no run is ranked
    steps: list[int | None]  # at which each run's metrics are read
    sentences: Sequence[str] = ()
    shared_step: int = 0  # at which runs that have not finished are ranked, if they are
    groups: Sequence[Group] = ()  # the leader first. There are none if the runs do not compete
    tied: Sequence[Group] = ()  # those that are level with it, or had the seeds and are not behind
    is_clear: bool = False

    @property
    def is_tie(self) -> bool:
        return bool(self.tied)

    @property
    def best(self) -> dict[str, Any] | None:
        if not self.groups:
            return None
        return {c.name: c.values[self.groups[0].members[0]] for c in self.settings.naming}

    def order(self) -> list[int]:
        """Returns the runs' places: the leader's first, and those that are not ranked last."""
        sign = -1 if self.is_higher_better else 1

        def score(at: int) -> float:
            return sign * self.progress[at].result(self.metric, self.steps[at] or 0).value

        ranked = [at for group in self.groups for at in sorted(group.members, key=score)]
        return list(dict.fromkeys([*ranked, *range(len(self.progress))]))


def metric_names(progress: Sequence[Progress]) -> list[str]:
    """Returns every metric that a run has, with those on the training examples last."""
    names = dict.fromkeys(name for run in progress for name in run.curves)
    return sorted(names, key=lambda name: (_is_on_training(name, names), name.endswith("_loss")))


def _is_on_training(name: str, names: Collection[str]) -> bool:
    """Keras gives those no prefix, and marks the others."""
    return name.startswith("fixed_") or f"val_{name}" in names


def usual_metric(progress: Sequence[Progress], settings: Settings) -> str:
    """Returns the metric that most of the runs are judged by. If they do not compare in that, it
    is a held-out one in which they do, such as accuracy."""
    chosen = [run.metric for run in progress if run.metric and run.run.record.user_config.metric]
    votes = Counter(chosen or [run.metric for run in progress if run.metric])
    usual = next((name for name, _ in votes.most_common(1)), "held_out_loss")
    if not _unlike(progress, settings, usual):
        return usual
    return next(_comparable_metrics(progress, settings), usual)


def _comparable_metrics(progress: Sequence[Progress], settings: Settings) -> Iterator[str]:
    for name in (names := metric_names(progress)):
        is_usable = not _is_on_training(name, names) and direction(progress, name) is not None
        if is_usable and not _unlike(progress, settings, name):
            yield name


def known_metric(progress: Sequence[Progress], name: str) -> str:
    """Returns what the runs call a metric. Raises if they have some, and not this."""
    known = metric_names(progress)
    if not (found := judging.find_metric(name, known)) and known:
        cure = "call `scores()` on each run first" if name in scores.NAMES else suggest(name, known)
        raise TunebookError(f'no run has a metric called "{name}"; {cure}')
    return found or name


def direction(progress: Sequence[Progress], metric: str) -> bool | None:
    """Returns whether higher is better, if the runs or the metric's name say."""
    configs = (run.run.record.user_config for run in progress if run.metric == metric)
    said = {bool(config.maximize) for config in configs if config.metric}
    return said.pop() if len(said) == 1 else judging.is_higher_better(metric)


def _unlike(progress: Sequence[Progress], settings: Settings, metric: str) -> list[str]:
    """Returns the settings by which the runs measure this metric in other ways. What only follows
    the seed, such as the fixed noise, is as much noise as the seed is."""
    return incomparable([run.run for run in progress], settings.parts, metric)


def rivals(progress: Sequence[Progress], settings: Settings, metric: str) -> list[list[int]]:
    """Returns the places of the runs, in lists of those that measure the metric alike. Each job
    says that for its own runs."""
    one_of = {run.run.job.name: run for run in progress}
    unlike_in = {job: _unlike([run], settings, metric) for job, run in one_of.items()}
    alike = defaultdict[Hashable, list[int]](list)
    for at, run in enumerate(progress):
        unlike = unlike_in[run.run.job.name]
        alike[settings.key(at, unlike), metric in scores.NAMES and run.scoring].append(at)
    return list(alike.values())


def grouped(
    progress: Sequence[Progress], settings: Settings, results: dict[int, Result]
) -> list[Group]:
    """Puts the runs with these places into settings. Two with one seed count as one, since they may
    be copies."""
    members = defaultdict[Hashable, list[int]](list)
    for at in results:
        members[settings.key(at)].append(at)
    groups = []
    for places in members.values():
        by_seed = defaultdict[Hashable, list[Result]](list)
        for at in places:
            by_seed[settings.seeds[at]].append(results[at])
        resplit = progress[places[0]].run.record.held_out_ratio if settings.is_resplit else 0
        means = {
            seed: Result(float(np.mean([twin.value for twin in twins])), twins[0].terms, resplit)
            for seed, twins in by_seed.items()
        }
        label = settings.label(places[0])
        if len(settings.naming) > MOST_NAMED:  # the table has them all
            label = f"the setting of {progress[places[0]].run.folder.name}"
        elif len(places) == 1 and VERSION in label:  # whose number alone says little
            label = f"{progress[places[0]].run.folder.name} with {label}"
        groups.append(Group(places, label, means))
    return groups


def standings(
    progress: Sequence[Progress],
    settings: Settings,
    metric: str,
    is_higher_better: bool | None,
    over: str | None = "seed",
) -> Standings:
    """Ranks the runs that have finished, each at its best checkpoint. Until one has, it
    ranks all at the last step that all have been evaluated at."""
    if is_higher_better is None:
        last = [int(max(run.curve(metric)[0], default=0)) or None for run in progress]
        sentence = f"The runs do not say, or do not agree, which way {metric} is better."
        return Standings(progress, settings, metric, None, last, [sentence])
    steps = [run.best_step(metric, is_higher_better) for run in progress]
    found = Standings(progress, settings, metric, is_higher_better, steps)
    measured = [at for at, step in enumerate(steps) if step is not None]
    if not measured:
        return replace(found, sentences=[f"No run has measured {metric} yet."])
    ranked = {at: steps[at] or 0 for at in measured if progress[at].status.state == "finished"}
    sound = [at for at in measured if progress[at].status.state != "failed"]
    shared = 0 if ranked else _last_shared_step([progress[at] for at in sound], metric)
    if shared:
        ranked = dict.fromkeys(sound, shared)
        steps = [ranked.get(at, step) for at, step in enumerate(steps)]
        found = replace(found, steps=steps, shared_step=shared)
    results = {at: progress[at].result(metric, step) for at, step in ranked.items()}
    unranked = [*_unscored(progress, ranked, metric), *_unranked(progress, ranked, metric)]
    heats = [[at for at in heat if at in ranked] for heat in rivals(progress, settings, metric)]
    contests = [
        grouped(progress, settings, {at: results[at] for at in heat}) for heat in heats if heat
    ]
    if not contests:
        return replace(found, sentences=unranked)

    failed = {settings.key(at) for at, run in enumerate(progress) if run.status.state == "failed"}
    untried = set(map(settings.key, range(len(progress)))) - failed - set(map(settings.key, ranked))
    words = Sentences(metric, over or "seed", shared)

    def decide(groups: Sequence[Group]) -> tuple[Verdict, str]:
        """Returns the verdict, and any reason why its leader is no clear winner all the same."""
        verdict = judge([group.results for group in groups], is_higher_better)
        if settings.key(groups[verdict.order[0]].members[0]) in failed:
            return verdict, "one of its runs failed"
        if untried or shared:
            return verdict, "not every setting has been trained to its end"
        return verdict, ""

    if len(contests) > 1:
        sentences = [_why_not(progress, settings, metric)]
        for groups in [groups for groups in contests if len(groups) > 1][:MOST_NAMED]:
            said = " ".join(words.of(groups, *decide(groups)))
            sentences.append(f"Among {counted(len(groups), 'setting')} that compare: {said}")
        return replace(found, sentences=[*sentences, *unranked])

    (groups,) = contests
    verdict, doubt = decide(groups)
    leaders, tied = [groups[at] for at in verdict.order], tied_with_leader(groups, verdict)
    return replace(
        found,
        groups=leaders,
        tied=[groups[at] for at in tied],
        is_clear=verdict.is_clear and not (doubt or tied),
        sentences=[
            *words.of(groups, verdict, doubt),
            *_other_starts(settings, leaders[:2]),
            *unranked,
        ],
    )


def _other_starts(settings: Settings, leaders: Sequence[Group]) -> Iterator[str]:
    """Weights that were left unseeded look just like those that were meant to differ."""
    is_named = any(column.name == INITIAL_WEIGHTS for column in settings.defining)
    starts = {settings.key(at, [INITIAL_WEIGHTS]) for group in leaders for at in group.members}
    if len(leaders) > 1 and len(starts) > 1 and not is_named:
        yield "The two also differ in their initial weights, even with one seed."


def _last_shared_step(progress: Sequence[Progress], metric: str) -> int:
    steps = [set(run.curve(metric)[0].tolist()) for run in progress]
    return int(max(set.intersection(*steps), default=0)) if steps else 0


def _why_not(progress: Sequence[Progress], settings: Settings, metric: str) -> str:
    if not (keys := " and ".join(map(spoken, _unlike(progress, settings, metric)))):
        return (
            f"These runs were scored in other ways, so their {metric} measures different things. "
            "Score each on the same prompts, seeds, settings and pictures."
        )
    sentence = f"These runs differ in {keys}, so their {metric} measures different things."
    if other := next(_comparable_metrics(progress, settings), None):
        return f"{sentence} Compare them by {other}."
    return f"{sentence} Compare their samples, or a metric that they measure alike."


def _unscored(progress: Sequence[Progress], ranked: Collection[int], metric: str) -> list[str]:
    """Returns a sentence if a run that is ranked by a score has trained on since it was scored."""
    runs = [progress[at] for at in ranked] if metric in scores.NAMES else []
    behind = sum(max(run.saved, default=0) > max(run.curve(metric)[0]) for run in runs)
    return [f"The last checkpoint of {counted(behind, 'run')} is not scored."] if behind else []


def _unranked(progress: Sequence[Progress], ranked: Collection[int], metric: str) -> list[str]:
    causes = Counter[str]()
    for run in (run for at, run in enumerate(progress) if at not in ranked):
        if run.status.state in ("failed", "finished"):
            causes["failed" if run.status.state == "failed" else f"without {metric}"] += 1
        else:
            causes["still to finish" if run.status.alive else "stopped"] += 1
    if not causes:
        return []
    counts = (f"{counted(count, 'run')} {cause}" for cause, count in causes.items())
    sentence = f"Not ranked: {', '.join(counts)}."
    if causes["stopped"]:
        sentence += " Nothing is known of a stopped run at a length that it did not reach."
    return [sentence]
