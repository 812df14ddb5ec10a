"""Is one setting's lead over another more than noise?

There are two kinds of noise. Another seed gives another model, and other held-out examples would
give another number for the same model. A lead must stand above both.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from tunebook.runs.held_out import Terms

# How often equal settings may get a clear winner. A test from a few seeds is only approximate, so
# this leaves room under the 5% that is promised.
ERROR_RATE = 0.03
# Fine-tuning often works on one seed and fails on the next. With two seeds each, one of two equal
# settings then gets both good ones and the other both bad ones, one time in eight.
FEWEST_SEEDS = 3
_Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Result:
    """One run's metric."""

    value: float
    terms: Terms | None = None


Results = Mapping[Hashable, Result]  # of one setting, by seed


@dataclass(frozen=True)
class Lead:
    """By how much one setting's mean is above another's."""

    size: float
    variance: float  # of that size. It is infinite if nothing shows it
    freedom: float  # the degrees of freedom of that variance
    seeds: int  # of the setting that has fewer
    is_paired: bool  # whether both had the same seeds
    examples: int  # whose noise is counted

    def margin(self, tail: float = ERROR_RATE / 2) -> float:
        """Returns the size that noise alone exceeds with this probability."""
        return float(t_quantile(tail, round(self.freedom, 2)) * np.sqrt(self.variance))


def lead(ours: Results, theirs: Results) -> Lead:
    """Compares two settings on the seeds that they share, or if those are too few, on all."""
    shared = [seed for seed in ours if seed in theirs]
    is_paired = len(shared) >= min(FEWEST_SEEDS, max(len(ours), len(theirs)))
    sides = [[side[seed] for seed in (shared if is_paired else side)] for side in (ours, theirs)]
    a, b = (np.array([result.value for result in side]) for side in sides)
    samples = [a - b] if is_paired else [a, b]
    parts = [(s.var(ddof=1) / len(s), len(s) - 1) for s in samples if len(s) > 1]

    examples = 0
    if (shares := _shares([*sides[0], *sides[1]])) is not None:
        mine, others = shares[: len(a)], shares[len(a) :]
        count, examples = shares.shape[1], len(sides[0][0].terms.values)  # type: ignore[union-attr]
        variance = (mine.mean(0) - others.mean(0)).var(ddof=1) * count
        # What differs from seed to seed within an example is in the seeds' variance already.
        for table in [mine - others] if is_paired else [mine, others]:
            if len(table) > 1:
                variance -= table.var(0, ddof=1).sum() / len(table) * count / (count - 1)
        parts.append((max(variance, 0), count - 1))

    total = sum(variance for variance, _ in parts) if parts else np.inf
    spread = sum(variance**2 / freedom for variance, freedom in parts)
    freedom = total**2 / spread if spread else 1  # Satterthwaite's
    size, seeds = float(a.mean() - b.mean()), min(len(a), len(b))
    return Lead(size, float(total), float(freedom), seeds, is_paired, examples)


def _shares(results: Sequence[Result]) -> _Floats | None:
    """Returns (runs, examples): how far each example pulls its run's weighted mean. A metric that
    is one number for each pass has a column for each pass. None means that the runs lack the same
    examples."""
    every = [result.terms for result in results if result.terms and result.terms.weights.any()]
    if len(every) < len(results):
        return None
    first = every[0]
    if not all(np.array_equal(terms.examples, first.examples) for terms in every):
        return None
    units = np.arange(len(first.values))
    if all(terms.is_by_pass for terms in every):
        units = np.unique(first.passes, return_inverse=True)[1]
    rows = []
    for terms in every:
        weights = terms.weights / terms.weights.sum()
        rows.append(np.bincount(units, weights * (terms.values - weights @ terms.values)))
    return np.array(rows, np.float64) if units.max() > 0 else None


@dataclass(frozen=True)
class Verdict:
    """Settings go by their places in the list that was judged."""

    order: list[int]  # the best first
    leads: dict[int, Lead]  # of the best over each other, above zero where it is better
    is_clear: bool
    contenders: list[int]  # the others that may be as good


def judge(settings: Sequence[Results], is_higher_better: bool) -> Verdict:
    """The leader is clear if a two-sided test puts it ahead of every other setting. That allows
    for having picked it from any number (Hung and Fithian, "Rank verification for exponential
    families", 2019): the more equals there are, the nearer one of them comes to the leader.

    To beat only some proves less, so a setting stays a contender unless it is beaten at a level
    that is divided among all the rivals."""
    means = [np.mean([result.value for result in setting.values()]) for setting in settings]
    order = sorted(range(len(settings)), key=means.__getitem__, reverse=is_higher_better)
    best, leads = settings[order[0]], {}
    for at in order[1:]:
        leads[at] = lead(best, settings[at]) if is_higher_better else lead(settings[at], best)

    def survivors(tail: float) -> list[int]:
        return [
            at
            for at, found in leads.items()
            if found.seeds < FEWEST_SEEDS or not found.size > found.margin(tail)
        ]

    is_clear = bool(leads) and not survivors(ERROR_RATE / 2)
    contenders = [] if is_clear else survivors(ERROR_RATE / max(len(leads), 2))
    return Verdict(order, leads, is_clear, contenders)


@lru_cache(maxsize=4096)
def t_quantile(tail: float, freedom: float) -> float:
    """Returns the value that Student's t exceeds with this probability.

    With t = sqrt(freedom) / tan(angle), the density of the angle is sin(angle) ** (freedom - 1),
    on a finite range. That spares a dependency on SciPy."""
    freedom = min(max(freedom, 1), 2000)
    angles = np.linspace(0, np.pi / 2, 4001)
    areas = np.cumsum(np.sin((angles[1:] + angles[:-1]) / 2) ** (freedom - 1))
    return float(
        np.sqrt(freedom) / np.tan(np.interp(2 * tail, np.r_[0, areas / areas[-1]], angles))
    )
