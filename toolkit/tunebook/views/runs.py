"""Which run is better?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.analysis.comparison import Sources, differences, find_runs, incomparable
from tunebook.analysis.curves import decimate, smoothed, window_for
from tunebook.core.errors import TunebookError
from tunebook.store.metrics import Curve
from tunebook.store.reader import RunReader
from tunebook.views import style
from tunebook.views import words as wording
from tunebook.views.summary import describe

_DASHES = ("-", "--", ":", "-.")
_ROW, _SAMPLES = 0.62, 4  # inches; pictures
_TITLES = {
    "fixed_loss": "{}: lower fits better",
    "held_out_loss": "Held-out: lower is better",
    "loss": "Training loss, smoothed",
}


def plot_runs(runs: Sources, *, x: str = "step", log: bool = False) -> Figure:
    """Runs overlaid by "step" or by "minutes" of training, with the settings that differ."""
    found = find_runs(runs)
    return runs_figure(found, range(len(found)), x, log)


def runs_figure(every: Sequence[RunReader], chosen: Sequence[int], x: str, log: bool) -> Figure:
    """A run keeps its number and colour, whichever others are chosen."""
    if x not in ("step", "minutes"):
        raise TunebookError(f'x is "step" or "minutes", not {x!r}')
    runs = [every[at] for at in chosen]
    figure = style.figure(3.45 + _ROW * len(runs), layout="none")
    settings = differences(runs)
    style.heading(figure, style.shorten(_headline(settings, len(runs)), 100))
    has_held_out = any(len(run._log.curve("held_out_loss")[0]) for run in runs)
    keys = [key for key in _TITLES if has_held_out or key != "held_out_loss"]
    width, said = style.WIDTH / len(keys), wording.of(runs[0]) if runs else wording.PICTURES
    window = window_for(max((run._log.last_step() for run in runs), default=0))
    for column, key in enumerate(keys):
        axes = style.placed(figure, 0.78 + width * column, 0.65, width - 0.95, 2)
        for at, run in zip(chosen, runs, strict=True):
            steps, values = _curve(run, key, window)
            if len(steps):
                along = steps if x == "step" else _minutes(run, steps)
                axes.plot(along, values, marker="o" * (len(steps) < 30), ms=3, **_look(at))
                axes.annotate(f" {at + 1}", (along[-1], values[-1]), va="center", fontsize=8)
        title = _TITLES[key].format(said.fixed.capitalize())
        style.chart(axes, title, "step" if x == "step" else "minutes of training", said.loss)
        axes.tick_params(labelsize=8)
        axes.margins(x=0.07)
        if log and axes.dataLim.y1 > 0:
            axes.set_yscale("log")
    if runs:
        table = style.placed(figure, 0.05, 3.35, 8.9, _ROW * len(runs))
        style.frameless(table)
        table.set(xlim=(0, 8.9 / _ROW), ylim=(len(runs) - 0.5, -0.5), autoscale_on=False)
        winner = _winner(runs) if not incomparable(settings) else None
        for y, at in enumerate(chosen):
            words = ", ".join(f"{key} {style.shorten(own[y], 30)}" for key, own in settings.items())
            _draw_row(table, y, at, every[at], words, every[at] is winner)
    return figure


def _headline(settings: dict[str, list[str]], count: int) -> str:
    if "loss" in settings:
        return "These runs have different losses, which do not compare"
    if keys := incomparable(settings):
        return f"These runs differ in {', '.join(keys)}, so compare their samples, not their losses"
    if settings:
        return f"These runs differ only in {', '.join(settings)}"
    return ("Choose runs to compare", "One run", "These runs have the same settings")[min(count, 2)]


def _look(at: int) -> dict[str, Any]:
    turn, colour = divmod(at, len(style.PALETTE))
    return {"color": style.PALETTE[colour], "linestyle": _DASHES[turn % len(_DASHES)]}


def _curve(run: RunReader, key: str, window: int) -> Curve:
    if key != "loss":
        return decimate(*run._log.curve(key))
    table = run._log.table()
    count = len(table["step"])
    # A mean of the first few steps is as noisy as they are, and would set the scale.
    return smoothed(table["step"], table["loss"], window, slice(min(window, count) // 2, count))


def _minutes(run: RunReader, steps: Any) -> Any:
    """Of the steps themselves, so that pauses and previews do not count."""
    table = run._log.table()
    spent = np.concatenate([[0], np.cumsum(table["seconds"])])
    return spent[np.searchsorted(table["step"], steps, "right")] / 60


def _score(run: RunReader) -> tuple[str, int, float] | None:
    """What its best checkpoint is judged by, its step and its loss."""
    if (best := run.best_step()) is None:
        return None
    steps, values = run._log.curve("score")
    kind = "held-out" if best in run._log.curve("held_out_loss")[0] else wording.of(run).fixed
    return kind, best, float(values[np.searchsorted(steps, best)])


def _winner(runs: Sequence[RunReader]) -> RunReader | None:
    scores = {run: score[2] for run in runs if (score := _score(run))}
    return min(scores, key=scores.__getitem__) if len(scores) > 1 else None


def _draw_row(axes: Axes, y: int, at: int, run: RunReader, words: str, is_best: bool) -> None:
    axes.axhline(y - 0.5, color="#DDDDDD", linewidth=0.8)
    axes.plot([0.1, 0.75], [y, y], linewidth=2.5, **_look(at))
    name = f"{at + 1}. {words or run.folder.name}"
    axes.text(0.95, y, style.wrap(name, 44, 3), va="center", **style.literal())
    facts = describe(run.status)
    if score := _score(run):
        facts += f"\n{'★ ' * is_best}{score[0]} {score[2]:.4g} at step {score[1]:,}"
    ink = style.WARNING if is_best else "black"
    axes.text(6, y, facts, va="center", color=ink, **style.literal(8))
    try:
        samples = run._stills()[:_SAMPLES]
    except TunebookError:
        return  # none yet
    for x, sample in enumerate(samples):
        style.show(axes, sample, 8.9 / _ROW - _SAMPLES + 0.5 + x, y, side=0.92)
