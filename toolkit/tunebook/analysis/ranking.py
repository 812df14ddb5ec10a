"""Which picture hurts? A loss mostly tells its timestep, so that is taken out first."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunebook.analysis import likeness, seen
from tunebook.analysis.curves import between
from tunebook.store.reader import RunReader

HARD, EASY, ODD = "far harder than the rest", "far easier than the rest", "unusual colours"
_DRAWS, _DRAWS_A_PICTURE = 40_000, 20  # the latest count, whichever is more
_MARGIN = math.log(1.35)


@dataclass(frozen=True)
class Rank:
    path: str
    ratio: float  # its loss over the median picture's, at the same timestep and stage of training
    low: float  # two standard errors either side
    high: float
    seen: int
    flags: tuple[str, ...]
    index: int  # in the run's record


def ranking(run: RunReader, first: int | None = None, last: int | None = None) -> list[Rank]:
    """The pictures that these steps trained on, hardest first."""
    run._record().refuse_keras("record of its examples")
    table, examples = run._log.table(), run._record().examples
    rows = between(table["step"], first, last)
    most = max(_DRAWS, _DRAWS_A_PICTURE * len(examples)) // max(table["example"].shape[1], 1) + 1
    rows = slice(max(rows.start, rows.stop - most), rows.stop)
    drawn, timesteps, losses = (table[k][rows] for k in ("example", "timestep", "example_loss"))
    # Not class pictures, and not a crop that its mask blanks.
    own = (drawn >= 0) & (drawn < len(examples)) & (losses > 0)
    own &= ~np.isin(drawn, [index for index, each in enumerate(examples) if each.is_class])
    if not own.any():
        return []
    steps = np.broadcast_to(table["step"][rows, None], own.shape)[own]
    indices, which, counts = np.unique(drawn[own], return_inverse=True, return_counts=True)
    effects, errors = _effects(np.log(losses[own]), _basis(timesteps[own], steps), which, counts)

    in_use = np.isin(indices, run._record().active)  # and not replaced or removed since
    if not in_use.any():
        return []
    indices, counts, effects, errors = (x[in_use] for x in (indices, counts, effects, errors))
    effects -= np.median(effects)
    chosen = [examples[int(each)] for each in indices]
    odd = set()
    if len(chosen) <= seen.MOST_PICTURES:
        looks = {at: seen.look("", files) for at, files in enumerate(seen.crop_files(run, chosen))}
        palettes = {at: look.palette for at, look in looks.items() if look}
        odd = {list(palettes)[at] for at in likeness.strangers(np.array(list(palettes.values())))}
    share = min(max(2.5 / len(chosen), 0.05), 0.25)
    easy, hard = np.quantile(effects, [share, 1 - share])
    ranks = []
    for at in np.argsort(-effects, kind="stable"):
        effect, error = float(effects[at]), float(errors[at])
        marks = {HARD: effect - error > hard + _MARGIN, EASY: effect + error < easy - _MARGIN}
        flags = tuple(flag for flag, is_so in (marks | {ODD: at in odd}).items() if is_so)
        ratio, low, high = (math.exp(effect + away * error) for away in (0, -2, 2))
        path, index = chosen[at].path, int(indices[at])
        ranks.append(Rank(path, ratio, low, high, int(counts[at]), flags, index))
    return ranks


def _basis(timesteps: NDArray[Any], steps: NDArray[Any]) -> NDArray[Any]:
    """Columns whose sums are the curves that log loss may follow: straight pieces over timesteps,
    and once there are draws enough, a fall in the course of training that differs by timestep."""
    level, stage = (np.searchsorted(np.sort(x), x)[:, None] / len(x) for x in (timesteps, steps))
    pieces = min(max(len(level) // 16, 1), 11)
    # Loss is steepest at the lowest timesteps, so the pieces are shortest there.
    columns = [(1 - np.abs(level**0.7 * pieces - np.arange(pieces + 1))).clip(0)]
    if len(level) >= 100:
        columns += [stage**i * level**j for i in (0.5, 1) for j in (0, 1, 2)]
    return np.hstack(columns)


def _effects(
    values: NDArray[Any], basis: NDArray[Any], which: NDArray[Any], counts: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Each picture's mean above the common curve, and its standard
    error. The two are fitted in turn, so a hard picture's timesteps do not bend the curve."""
    solve, effects = np.linalg.pinv(basis.T @ basis, hermitian=True), np.zeros(len(counts))
    for _ in range(8):
        # Damped, or pictures that were seen once would explain everything.
        steady = (effects * counts / (counts + 0.5))[which]
        above = values - basis @ (solve @ (basis.T @ (values - steady)))
        effects = np.bincount(which, above) / counts
    spare = len(values) - len(counts) - basis.shape[1]
    left = above - effects[which]
    deviation = math.sqrt(left @ left / spare) if spare >= 10 else max(float(above.std()), 0.5)
    return effects, deviation / np.sqrt(counts)
