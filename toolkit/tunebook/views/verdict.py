"""A verdict on some settings, in sentences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tunebook.errors import counted
from tunebook.runs.significance import FEWEST_SEEDS, Lead, Results, Verdict

MOST_NAMED = 4
_ROUNDING = 1e-6  # of float32, as a share


@dataclass(frozen=True)
class Group:
    """The runs of one setting that are ranked."""

    members: list[int]  # their places among all the runs
    label: str
    results: Results

    @property
    def values(self) -> list[float]:
        return [result.value for result in self.results.values()]

    @property
    def mean(self) -> float:
        return float(np.mean(self.values))


def _level(groups: Sequence[Group], verdict: Verdict) -> list[int]:
    """Returns the settings after the leader that have its mean, but for rounding."""
    leader, *others = verdict.order
    mean = groups[leader].mean
    return [at for at in others if math.isclose(groups[at].mean, mean, rel_tol=_ROUNDING)]


def tied_with_leader(groups: Sequence[Group], verdict: Verdict) -> list[int]:
    within_noise = [at for at in verdict.contenders if verdict.leads[at].seeds >= FEWEST_SEEDS]
    return list(dict.fromkeys([*_level(groups, verdict), *within_noise]))


@dataclass(frozen=True)
class Sentences:
    """Says a verdict in sentences."""

    metric: str
    seed: str  # what a repeat is called
    so_far: int  # the step at which unfinished runs are compared, or 0

    def of(self, groups: Sequence[Group], verdict: Verdict, doubt: str) -> Iterator[str]:
        leader = groups[verdict.order[0]]
        if self.so_far:
            yield f"No run has finished, so all are compared at step {self.so_far:,}."
        if len(groups) == 1:
            yield f"{_named([leader]) or 'This setting'} has {self._value(leader)}."
            yield "No other setting is ranked." if doubt else "There is no other setting."
            return
        second, lead = groups[verdict.order[1]], verdict.leads[verdict.order[1]]
        if level := _level(groups, verdict):
            equals = [leader, *(groups[at] for at in level)]
            yield f"A tie: {_named(equals)} each have {self.metric} {leader.mean:.4g}."
            return
        is_clear = verdict.is_clear and not doubt
        standing = "is best" if is_clear else "leads"
        yield f"{_named([leader])} {standing}, with {self._value(leader)}."
        gap = f"Next is {_named([second])}, {abs(leader.mean - second.mean):.2g} behind"
        if not np.isclose(lead.size, abs(leader.mean - second.mean)):
            gap += f" ({lead.size:.2g} on the {self.seed}s that both have)"
        if lead.seeds < FEWEST_SEEDS:
            yield f"{gap}."
            yield self._too_few(lead)
        else:
            yield f"{gap}, where noise could give {lead.margin():.2g}."
            yield from self._judged(groups, verdict, lead)
        if doubt and verdict.is_clear:
            yield f"But {doubt}, so it is no clear winner."

    def _value(self, group: Group) -> str:
        text, values = f"{self.metric} {group.mean:.4g}", group.values
        if len(group.members) == 1:
            return text
        if len(values) == 1:
            return f"{text}, the mean of {len(group.members):,} runs with one {self.seed}"
        ends = f"{min(values):.4g} to {max(values):.4g}"
        return f"{text}, the mean of {counted(len(values), self.seed)} from {ends}"

    def _too_few(self, lead: Lead) -> str:
        sentence = (
            f"With {counted(lead.seeds, self.seed)}, that may be the setting or the {self.seed}: "
            f"train each with at least {FEWEST_SEEDS} values of `{self.seed}` to tell."
        )
        if lead.seeds == 1 and lead.examples and lead.size <= lead.margin():
            sentence += (
                " The lead is also within what the choice of held-out examples could give, which "
                f"is {lead.margin():.2g}."
            )
        return sentence

    def _judged(self, groups: Sequence[Group], verdict: Verdict, lead: Lead) -> Iterator[str]:
        tied = tied_with_leader(groups, verdict)
        untried = [groups[at] for at in verdict.contenders if at not in tied]
        if verdict.is_clear:
            many = f", even for the best of {len(groups):,} settings" if len(groups) > 2 else ""
            yield f"That is more than noise{many}."
        elif tied:
            named = _named([groups[at] for at in (verdict.order[0], *tied)])
            yield f"No clear winner: it is a tie between {named}."
        if untried:
            yield f"{_named(untried)} had too few {self.seed}s to be ruled out."
        if lead.is_paired:
            examples = f" and {counted(lead.examples, 'held-out example')}" if lead.examples else ""
            yield f"The runs are paired on {counted(lead.seeds, self.seed)}{examples}."
        else:
            yield f"They share too few {self.seed}s to be paired, which makes the noise larger."


def _named(groups: Sequence[Group]) -> str:
    labels = [f"({group.label})" if ", " in group.label else group.label for group in groups]
    if len(labels) > MOST_NAMED + 1:
        labels[MOST_NAMED:] = [f"{len(labels) - MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(labels[:-1]), labels[-1]]))
