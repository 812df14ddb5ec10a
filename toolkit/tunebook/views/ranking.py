"""Which example hurts? What a loss owes to the stage of training, and to any column of the job's,
such as a timestep, is taken out first."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, overload

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.errors import counted
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import style
from tunebook.views.branching import Brancher, offer_without
from tunebook.views.chart import between
from tunebook.views.job_views import views_of, words_of
from tunebook.views.markup import words
from tunebook.views.page import Page
from tunebook.views.table import Axis, Row, Table, thumbnail_of

HARD, EASY = "far harder than the rest", "far easier than the rest"
_DRAWS, _DRAWS_AN_EXAMPLE = 40_000, 20  # the latest count, whichever is more
_MARGIN = math.log(1.35)
_GAP, _FAR = math.log(2), math.log(4)  # between two neighbours; and from the median example
_CHUNK = 50_000  # examples that are Python objects at one time


@dataclass(frozen=True, slots=True)
class Rank:
    path: str
    ratio: float  # its loss over the median example's, under the same conditions
    low: float  # two standard errors either side
    high: float
    seen: int
    flags: tuple[str, ...]
    index: int  # in the run's record, or for `tb.train` in its data


@dataclass(frozen=True, eq=False)
class Ranking(Sequence[Rank]):
    """Ranks as arrays with a row for each example. A `Rank` is made only when it is read, since a
    page shows twelve and a run may have a million."""

    names: Callable[[Sequence[int]], Mapping[int, str]]
    indices: NDArray[Any]
    effects: NDArray[Any]  # the logarithms of the ratios
    errors: NDArray[Any]
    seen: NDArray[Any]
    flags: NDArray[np.object_]  # tuples
    rows: NDArray[Any]  # those that it lists, in order. A row's number is its place, from 0

    def __len__(self) -> int:
        return len(self.rows)

    @overload
    def __getitem__(self, at: int) -> Rank: ...
    @overload
    def __getitem__(self, at: slice) -> Self: ...
    def __getitem__(self, at: int | slice) -> Rank | Self:
        if isinstance(at, slice):
            return replace(self, rows=self.rows[at])
        return next(self._ranks(self.rows[[at]]))

    def __iter__(self) -> Iterator[Rank]:
        for rows in _chunks(self.rows):
            yield from self._ranks(rows)

    def _ranks(self, rows: NDArray[Any]) -> Iterator[Rank]:
        indices, effects, errors = (
            self.indices[rows].tolist(),
            self.effects[rows],
            self.errors[rows],
        )
        paths = map(self.names(indices).__getitem__, indices)
        ratios, lows, highs = (np.exp(effects + away * errors).tolist() for away in (0, -2, 2))
        seen, flags = self.seen[rows].tolist(), self.flags[rows].tolist()
        return map(Rank, paths, ratios, lows, highs, seen, flags, indices)

    def flagged(self) -> Self:
        return replace(self, rows=self.rows[self.flags.astype(bool)[self.rows]])

    def without(self, indices: Sequence[int]) -> Self:
        """Returns the ranking of the other examples, whose places close up."""
        rows = self.rows[~np.isin(self.indices[self.rows], indices)]
        columns = self.indices, self.effects, self.errors, self.seen, self.flags
        indices_left, effects, errors, seen, flags = (column[rows] for column in columns)
        places = np.arange(len(rows))
        return type(self)(self.names, indices_left, effects, errors, seen, flags, places)

    def limits(self) -> tuple[float, float]:
        """Returns the lowest `low` and the highest `high`."""
        effects, margins = self.effects[self.rows], 2 * self.errors[self.rows]
        return math.exp((effects - margins).min()), math.exp((effects + margins).max())


def _chunks(values: NDArray[Any]) -> list[NDArray[Any]]:
    return np.split(values, range(_CHUNK, len(values), _CHUNK))


def ranking(run: RunReader, first: int | None = None, last: int | None = None) -> Ranking:
    """Returns the examples that these steps trained on, hardest first."""
    run.require(run.job.read_batch, "record of its examples")
    names = run.record.example_names
    indices, counts, effects, errors = _fit(run, _rows_to_rank(run, first, last))
    flags = _flags(run, indices, effects, errors)
    order = np.argsort(-effects, kind="stable")
    columns = (column[order] for column in (indices, effects, errors, counts, flags))
    indices, effects, errors, counts, flags = columns
    return Ranking(names, indices, effects, errors, counts, flags, np.arange(len(order)))


def _rows_to_rank(run: RunReader, first: int | None, last: int | None) -> slice:
    """Returns the latest rows of the log within these steps, back to a change of code or data."""
    table = run.log.table()
    end = run.log.last_step() if last is None else min(last, run.log.last_step())
    cuts = [step + 1 for step in run.record.ranking_cuts if step < end]
    rows = between(table["step"], max([first or 0, *cuts]), last)
    count = int(np.nanmax(table["example"][rows][-1000:], initial=0)) + 1
    most = max(_DRAWS, _DRAWS_AN_EXAMPLE * count) // max(table["example"].shape[1], 1) + 1
    return slice(max(rows.start, rows.stop - most), rows.stop)


def _fit(run: RunReader, rows: slice) -> tuple[NDArray[Any], ...]:
    """Returns the examples' indices in ascending order, and for each one how often these rows of
    the log drew it, its log loss above the median example's, and the standard error of that."""
    table, columns = run.log.table(), run.record.LOG_COLUMNS
    losses = table["example_loss"][rows]
    # A step with fewer examples is padded. With a column, a loss of zero is of a crop that its mask
    # blanks.
    is_ranked = losses > 0 if columns else ~np.isnan(losses)
    drawn = table["example"][rows][is_ranked].astype(int)
    indices, counts = np.unique(drawn, return_counts=True)
    is_named = np.concatenate(
        [np.isin(chunk, list(run.example_names(chunk.tolist()))) for chunk in _chunks(indices)]
    )
    if not is_named.all():
        indices, counts = indices[is_named], counts[is_named]
        is_ranked[is_ranked.copy()] = is_drawn = np.isin(drawn, indices)
        drawn = drawn[is_drawn]
    if not len(indices):
        return indices, counts, np.zeros(0), np.zeros(0)
    which = _positions(drawn, indices)
    per_step = is_ranked.sum(axis=1)
    stage = np.repeat(np.cumsum(per_step) - per_step, per_step) / len(drawn)
    level = np.zeros(1)
    if columns:
        column = table[columns[0]][rows][is_ranked]
        level = np.searchsorted(np.sort(column), column) / len(column)
    basis, terms = _basis(level, stage)
    del drawn, stage  # each is 8 MB for a million draws
    effects, errors = _effects(np.log(_positive(losses[is_ranked])), basis, terms, which, counts)
    return indices, counts, effects - np.median(effects), errors


def _positions(drawn: NDArray[Any], indices: NDArray[Any]) -> NDArray[Any]:
    """Returns where each draw is among the sorted indices."""
    span = int(indices[-1]) - int(indices[0]) + 1
    if span > 4 * len(drawn):
        return np.searchsorted(indices, drawn)
    positions = np.zeros(span, int)  # among a million, a search takes twenty times as long
    positions[indices - indices[0]] = np.arange(len(indices))
    return np.asarray(positions[drawn - indices[0]])


def _flags(
    run: RunReader, indices: NDArray[Any], effects: NDArray[Any], errors: NDArray[Any]
) -> NDArray[np.object_]:
    """Returns a tuple of flags for each of these examples, whose indices ascend."""
    flags = np.empty(len(indices), object)
    flags.fill(())
    if not len(indices):
        return flags
    share = min(max(2.5 / len(indices), 0.05), 0.25)
    easy, hard = np.quantile(effects, [share, 1 - share])
    hard = min(hard, _hardest_of_the_rest(effects))
    for at in np.flatnonzero(effects - errors > hard + _MARGIN):
        flags[at] += (HARD,)
    for at in np.flatnonzero(effects + errors < easy - _MARGIN):
        flags[at] += (EASY,)
    for index, flag in views_of(run).flags(run, indices.tolist()).items():
        flags[np.searchsorted(indices, index)] += (flag,)
    return flags


def _hardest_of_the_rest(effects: NDArray[Any]) -> float:
    """Returns where the usual examples end, however many others there are, up to a third. That is
    under the lowest wide gap among the hardest, or at Tukey's fence if that comes first."""
    ordered = np.sort(effects)[len(effects) * 2 // 3 :]
    low, high = np.quantile(effects, [0.25, 0.75])
    fence = max(high + 1.5 * (high - low), _FAR)
    is_gap = (np.diff(ordered) > _GAP) & (ordered[1:] > _FAR)
    return float(ordered[:-1][is_gap].min(initial=fence))


def _positive(losses: NDArray[Any]) -> NDArray[Any]:
    """Losses that reach zero, or go below it, are counted from a little under the lowest."""
    if losses.min() > 0:
        return losses
    return np.asarray(losses - losses.min() + (0.01 * (losses.mean() - losses.min()) or 1))


def _basis(level: NDArray[Any], stage: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Returns terms whose sums are the curves that log loss may follow: straight pieces over the
    job's column, and once there are draws enough, a fall in the course of training.

    `level` and `stage` are the shares of the draws that have a lower column and an earlier step.
    A job without a column has one level, of zero, which makes most terms zero throughout. So the
    result is the others as (terms, draws), and the number of all.
    """
    pieces = min(max(len(stage) // 16, 1), 11)
    # Loss is steepest at the lowest timesteps, so the pieces are shortest there.
    place = level**0.7 * pieces
    factors = [(0.0, (1 - np.abs(place - piece)).clip(0)) for piece in range(pieces + 1)]
    if len(stage) >= 100:
        factors += [(i, level**j) for i in (0.5, 1) for j in (0, 1, 2)]
    used = [(power, factor) for power, factor in factors if factor.any()]
    basis = np.empty((len(used), len(stage)))
    for term, (power, factor) in zip(basis, used, strict=True):
        np.multiply(stage**power, factor, out=term)
    return basis, len(factors)


def _effects(
    values: NDArray[Any],
    basis: NDArray[Any],
    terms: int,
    which: NDArray[Any],
    counts: NDArray[Any],
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns each example's mean above the common curve, and its standard error. The means and the
    curve are fitted in turn, so a hard example does not bend the curve."""
    solve, effects = np.linalg.pinv(basis @ basis.T, hermitian=True), np.zeros(len(counts))
    for _ in range(8):
        # Damped, or examples that were seen once would explain everything.
        steady = (effects * counts / (counts + 0.5))[which]
        above = values - (solve @ (basis @ (values - steady))) @ basis
        effects = np.bincount(which, above) / counts
    spare = len(values) - len(counts) - terms
    left = above - effects[which]
    deviation = math.sqrt(left @ left / spare) if spare >= 10 else max(float(above.std()), 0.5)
    return effects, deviation / np.sqrt(counts)


PAGE = 12


def plot_ranking(
    run: RunLike, page: int = 1, *, first_step: int | None = None, last_step: int | None = None
) -> Figure:
    """Draws twelve examples a page, hardest first."""
    run = as_run(run)
    ranks = ranking(run, first_step, last_step)
    return ranking_table(run, ranks, ranks, page).figure()


def ranking_table(
    run: RunReader,
    ranks: Ranking,
    chosen: Ranking,
    page: int,
    buttons: Mapping[int, str] | None = None,
) -> Table:
    """Returns a page of `chosen`, on the scale of all `ranks`. `buttons` has HTML by the example's
    index."""
    terms = words_of(run)
    title = f"{terms.example.capitalize()}s by loss{terms.ranked}: look at both ends, and at flags"
    if not (shown := list(style.paged(chosen, page, PAGE))):
        return Table(title, [], "Nothing is flagged" if ranks else "No steps yet")
    thumbnails = views_of(run).thumbnails(run, [rank.index for rank in shown])
    places = chosen.rows[(int(page) - 1) * PAGE :] + 1
    rows = []
    for rank, place in zip(shown, places, strict=False):
        pictures, text = thumbnail_of(thumbnails.get(rank.index))
        seen = f"seen {counted(rank.seen, 'time')}"
        rows.append(
            Row(
                f"{place}. {rank.path}",
                note=", ".join(rank.flags) or seen,
                text=text,
                pictures=pictures,
                result=f"{rank.ratio:.2f}×",
                value=rank.ratio,
                interval=(rank.low, rank.high),
                is_flagged=bool(rank.flags),
                tip=f"{rank.low:.2f}× to {rank.high:.2f}×, {seen}",
                controls=buttons[rank.index] if buttons else "",
            )
        )
    lowest, highest = ranks.limits()
    low, high = min(0.7, lowest), max(1.4, highest)
    label = f"loss ÷ the median {terms.example}'s, ± 2 standard errors"
    axis = Axis(label, 1, (low / 1.08, high * 1.08), is_log=True, tick_format="{x:g}×")
    flagged = len(ranks.flagged())
    hint = f"{style.page_words(chosen, page, PAGE)}; {flagged:,} flagged. {terms.hard}"
    return Table(title, rows, hint, axis)


def show_ranking(page: Page, run: RunReader, start: Brancher) -> None:
    with page.row():
        page.add(words("b", run.folder.name))
        stretch = page.stretch(run.log.last_step())
        order = page.select("Show", {k: k for k in ("hardest first", "easiest first", "flagged")})
        key = run.log.position(), stretch
        ranks = page.cached("ranks", key, lambda: ranking(run, *stretch))
        chosen = ranks.flagged() if order == "flagged" else ranks
        chosen = chosen[::-1] if order == "easiest first" else chosen
        number = page.pager(len(chosen), PAGE, of=order)
    listed = list(style.paged(chosen, number, PAGE))
    offered, buttons = views_of(run).buttons(run, [rank.index for rank in listed]), {}
    for rank in listed:
        actions = dict(offered.get(rank.index, {}))
        if rank.flags:
            actions = {"Train without": offer_without(run, rank.index, rank.path, start)} | actions
        buttons[rank.index] = page.inline_buttons(rank.path, actions)
    table = partial(ranking_table, run, ranks, chosen, number, buttons)
    page.show("ranking", (key, order, number, *buttons.values()), lambda: table().html())
    page.save((key, order, number), lambda: table().figure())
