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
    # If each seed splits the data anew, the number of held-out examples for each that trains.
    resplit: float = 0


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
    # Splits of one dataset overlap, so more of them tell less than new data would (Nadeau and
    # Bengio, "Inference for the generalization error", 2003).
    resplit, examples = max(result.resplit for side in sides for result in side), 0
    parts = [(s.var(ddof=1) * (1 / len(s) + resplit), len(s) - 1) for s in samples if len(s) > 1]
    if not resplit and all(result.terms for side in sides for result in side):
        mine, others = ([result.terms for result in side if result.terms] for side in sides)
        if (shares := _shares([*mine, *others])) is not None:
            parts.append(_noise_of_examples([shares[: len(a)], shares[len(a) :]], is_paired))
            examples = len(mine[0].values)
        else:
            apart = (shares for shares in map(_shares, (mine, others)) if shares is not None)
            parts += [_noise_of_examples([shares], False) for shares in apart]

    total = sum(variance for variance, _ in parts) if parts else np.inf
    spread = sum(variance**2 / freedom for variance, freedom in parts)
    freedom = total**2 / spread if spread else 1  # Satterthwaite's
    size, seeds = float(a.mean() - b.mean()), min(len(a), len(b))
    return Lead(size, float(total), float(freedom), seeds, is_paired, examples)


def _noise_of_examples(sides: Sequence[_Floats], is_paired: bool) -> tuple[float, int]:
    """Returns the variance that the choice of examples gives one side's mean, or the difference
    between two, and its degrees of freedom."""
    count, means = sides[0].shape[1], [side.mean(0) for side in sides]
    variance = (means[0] - sum(means[1:])).var(ddof=1) * count
    # What differs from seed to seed within an example is in the seeds' variance already.
    for table in [sides[0] - sides[1]] if is_paired else sides:
        if len(table) > 1:
            variance -= table.var(0, ddof=1).sum() / len(table) * count / (count - 1)
    return max(float(variance), 0), count - 1


def _shares(every: Sequence[Terms]) -> _Floats | None:
    """Returns (runs, examples): how far each example pulls its run's weighted mean. A metric that
    is one number for each pass has a column for each pass. None means that the runs lack the same
    examples, or the same passes."""
    is_by_pass, rows, layouts = all(terms.is_by_pass for terms in every), [], set()
    for terms in every:
        order = np.argsort(terms.examples, kind="stable")  # each batch size has its own
        units = np.arange(len(order))
        if is_by_pass:
            units = np.unique(terms.passes[order], return_inverse=True)[1]
        layouts.add((terms.examples[order].tobytes(), units.tobytes()))
        if len(layouts) > 1 or not terms.weights.any() or not units.any():
            return None
        weights, values = terms.weights[order] / terms.weights.sum(), terms.values[order]
        rows.append(np.bincount(units, weights * (values - weights @ values)))
    return np.array(rows, np.float64)


@dataclass(frozen=True)
class Verdict:
    """Settings go by their places in the list that was judged."""

    order: list[int]  # the best first
    leads: dict[int, Lead]  # of the best over each other, above zero where it is better
    is_clear: bool
    contenders: list[int]  # the others that may be as good


def rank(settings: Sequence[Results], is_higher_better: bool) -> tuple[list[int], list[Lead]]:
    """Returns the places from the best down, and by place, how far the best is ahead."""
    means = [np.mean([result.value for result in setting.values()]) for setting in settings]
    order = sorted(range(len(settings)), key=means.__getitem__, reverse=is_higher_better)
    best = settings[order[0]]
    return order, [lead(best, own) if is_higher_better else lead(own, best) for own in settings]


def judge(settings: Sequence[Results], is_higher_better: bool) -> Verdict:
    """The leader is clear if a two-sided test puts it ahead of every other setting. That allows
    for having picked it from any number (Hung and Fithian, "Rank verification for exponential
    families", 2019): the more equals there are, the nearer one of them comes to the leader.

    To beat only some proves less, so a setting stays a contender unless it is beaten at a level
    that is divided among all the rivals."""
    order, behind = rank(settings, is_higher_better)
    leads = {at: behind[at] for at in order[1:]}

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
