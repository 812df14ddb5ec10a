"""Which example hurts? What a loss owes to the stage of training, and to any column of the job's,
such as a timestep, is taken out first."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.errors import counted
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import style
from tunebook.views.branching import Brancher, offer_without
from tunebook.views.chart import between
from tunebook.views.job_views import views_of, words_of
from tunebook.views.page import Page
from tunebook.views.table import Axis, Row, Table, thumbnail_of

HARD, EASY = "far harder than the rest", "far easier than the rest"
_DRAWS, _DRAWS_AN_EXAMPLE = 40_000, 20  # the latest count, whichever is more
_MARGIN = math.log(1.35)
_GAP, _FAR = math.log(2), math.log(4)  # between two neighbours; and from the median example


@dataclass(frozen=True)
class Rank:
    path: str
    ratio: float  # its loss over the median example's, under the same conditions
    low: float  # two standard errors either side
    high: float
    seen: int
    flags: tuple[str, ...]
    index: int  # in the run's record, or for `tb.train` in its data


def ranking(run: RunReader, first: int | None = None, last: int | None = None) -> list[Rank]:
    """Returns the examples that these steps trained on, hardest first."""
    run.require(run.job.read_batch, "record of its examples")
    table = run.log.table()
    end = run.log.last_step() if last is None else min(last, run.log.last_step())
    cuts = [step + 1 for step in run.record.ranking_cuts if step < end]
    rows = between(table["step"], max([first or 0, *cuts]), last)
    count = int(np.nanmax(table["example"][rows][-1000:], initial=0)) + 1
    most = max(_DRAWS, _DRAWS_AN_EXAMPLE * count) // max(table["example"].shape[1], 1) + 1
    rows = slice(max(rows.start, rows.stop - most), rows.stop)
    drawn, losses = np.nan_to_num(table["example"][rows]).astype(int), table["example_loss"][rows]
    is_logged = ~np.isnan(losses)  # a step with fewer examples is padded
    column = (
        table[run.record.LOG_COLUMNS[0]][rows] if run.record.LOG_COLUMNS else np.zeros(drawn.shape)
    )
    names = run.example_names(np.unique(drawn[is_logged]).tolist())
    is_ranked = np.isin(drawn, list(names)) & is_logged
    if run.record.LOG_COLUMNS:  # there, a loss of zero is of a crop that its mask blanks
        is_ranked &= losses > 0
    if not is_ranked.any():
        return []
    steps = np.broadcast_to(table["step"][rows, None], is_ranked.shape)[is_ranked]
    indices, which, counts = np.unique(drawn[is_ranked], return_inverse=True, return_counts=True)
    basis = _basis(column[is_ranked], steps)
    effects, errors = _effects(np.log(_positive(losses[is_ranked])), basis, which, counts)
    effects -= np.median(effects)

    marked = views_of(run).flags(run, indices.tolist())
    share = min(max(2.5 / len(indices), 0.05), 0.25)
    easy, hard = np.quantile(effects, [share, 1 - share])
    hard = min(hard, _hardest_of_the_rest(effects))
    ranks = []
    for at in np.argsort(-effects, kind="stable"):
        index, effect, error = int(indices[at]), float(effects[at]), float(errors[at])
        flags = []
        if effect - error > hard + _MARGIN:
            flags.append(HARD)
        if effect + error < easy - _MARGIN:
            flags.append(EASY)
        if index in marked:
            flags.append(marked[index])
        ratio, low, high = (math.exp(effect + away * error) for away in (0, -2, 2))
        ranks.append(Rank(names[index], ratio, low, high, int(counts[at]), tuple(flags), index))
    return ranks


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


def _basis(column: NDArray[Any], steps: NDArray[Any]) -> NDArray[Any]:
    """Returns terms whose sums are the curves that log loss may follow: straight pieces over the
    job's column, and once there are draws enough, a fall in the course of training."""
    level, stage = (np.searchsorted(np.sort(x), x)[:, None] / len(x) for x in (column, steps))
    pieces = min(max(len(level) // 16, 1), 11)
    # Loss is steepest at the lowest timesteps, so the pieces are shortest there.
    columns = [(1 - np.abs(level**0.7 * pieces - np.arange(pieces + 1))).clip(0)]
    if len(level) >= 100:
        columns += [stage**i * level**j for i in (0.5, 1) for j in (0, 1, 2)]
    return np.hstack(columns)


def _effects(
    values: NDArray[Any], basis: NDArray[Any], which: NDArray[Any], counts: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Returns each example's mean above the common curve, and its standard error. The means and the
    curve are fitted in turn, so a hard example does not bend the curve."""
    solve, effects = np.linalg.pinv(basis.T @ basis, hermitian=True), np.zeros(len(counts))
    for _ in range(8):
        # Damped, or examples that were seen once would explain everything.
        steady = (effects * counts / (counts + 0.5))[which]
        above = values - basis @ (solve @ (basis.T @ (values - steady)))
        effects = np.bincount(which, above) / counts
    spare = len(values) - len(counts) - basis.shape[1]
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
    ranks: Sequence[Rank],
    chosen: Sequence[Rank],
    page: int,
    buttons: Mapping[int, str] | None = None,
) -> Table:
    """Returns a page of `chosen`, on the scale of all `ranks`. `buttons` has HTML by the example's
    index."""
    terms = words_of(run)
    title = f"{terms.example.capitalize()}s by loss{terms.ranked}: look at both ends, and at flags"
    if not (shown := style.paged(chosen, page, PAGE)):
        return Table(title, [], "Nothing is flagged" if ranks else "No steps yet")
    thumbnails = views_of(run).thumbnails(run, [rank.index for rank in shown])
    places = {rank.index: place for place, rank in enumerate(ranks, 1)}
    rows = []
    for rank in shown:
        pictures, text = thumbnail_of(thumbnails.get(rank.index))
        seen = f"seen {counted(rank.seen, 'time')}"
        rows.append(
            Row(
                f"{places[rank.index]}. {rank.path}",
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
    low, high = min(0.7, *(rank.low for rank in ranks)), max(1.4, *(rank.high for rank in ranks))
    label = f"loss ÷ the median {terms.example}'s, ± 2 standard errors"
    axis = Axis(label, 1, (low / 1.08, high * 1.08), is_log=True, tick_format="{x:g}×")
    flagged = sum(bool(rank.flags) for rank in ranks)
    hint = f"{style.page_words(chosen, page, PAGE)}; {flagged:,} flagged. {terms.hard}"
    return Table(title, rows, hint, axis)


def show_ranking(page: Page, run: RunReader, start: Brancher) -> None:
    with page.row():
        stretch = page.stretch(run.log.last_step())
        order = page.select("Show", {k: k for k in ("hardest first", "easiest first", "flagged")})
        key = run.log.position(), stretch
        ranks = page.cached("ranks", key, lambda: ranking(run, *stretch))
        chosen = [rank for rank in ranks if rank.flags or order != "flagged"]
        chosen = chosen[::-1] if order == "easiest first" else chosen
        number = page.pager(len(chosen), PAGE, of=order)
    listed = style.paged(chosen, number, PAGE)
    offered, buttons = views_of(run).buttons(run, [rank.index for rank in listed]), {}
    for rank in listed:
        actions = dict(offered.get(rank.index, {}))
        if rank.flags:
            actions = {"Train without": offer_without(run, rank.index, rank.path, start)} | actions
        buttons[rank.index] = page.inline_buttons(rank.path, actions)
    table = partial(ranking_table, run, ranks, chosen, number, buttons)
    page.show("ranking", (key, order, number, *buttons.values()), lambda: table().html())
    page.save((key, order, number), lambda: table().figure())
