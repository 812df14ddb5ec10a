"""Is it learning?"""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.analysis.curves import between, decimate, smoothed, window_for
from tunebook.core.protocols import Arrays
from tunebook.store import songs
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.views import style, words

HEIGHT = 3.0


def plot_loss(run: RunLike) -> Figure:
    """Loss on fixed noise, which shows progress, beside training loss, which mostly does not."""
    figure = style.figure(HEIGHT)
    draw_loss(figure, as_run(run))
    return figure


def draw_loss(panel: style.Panel, run: RunReader) -> None:
    fixed, training = panel.subplots(1, 2)
    table, total = run._log.table(), run.config.steps or 1
    draw_fixed(fixed, run)
    draw_training(training, table, slice(0, len(table["step"])), window_for(len(table["step"])))
    said = words.of(run)
    for axes, title in (
        (fixed, f"Loss on {said.fixed}: falling means learning"),
        (training, f"Training loss: {said.training}"),
    ):
        style.chart(axes, title, "step", said.loss)
        axes.set_xlim(-0.02 * total, 1.02 * total)
        style.from_zero(axes, 1.08 if axes is fixed else 1.2)


def draw_fixed(
    axes: Axes, run: RunReader, first: int | None = None, last: int | None = None
) -> None:
    files = f"{words.of(run).file}s"
    curves = (
        (f"training {files}", "fixed_loss", style.BLUE, "o"),
        (f"held-out {files}", "held_out_loss", style.VERMILION, "s"),
    )
    for name, key, colour, marker in curves:
        steps, losses = run._log.curve(key)
        rows = between(steps, first, last)
        # A point to either side too, or a narrow stretch would have no line through it.
        rows = slice(max(rows.start - 1, 0), rows.stop + 1)
        steps, losses = steps[rows], losses[rows]
        if len(steps):
            change = (
                f" ({losses[-1] / losses[0] - 1:+z.0%})" if len(steps) > 1 and losses[0] > 0 else ""
            )
            axes.plot(
                *decimate(steps, losses),
                color=colour,
                marker=marker if len(steps) < 60 else "",
                markersize=4,
                label=f"{name}: {losses[-1]:.3g}{change}",
            )
    if bigram := sum(songs.baseline(run.folder).get("held_out_loss", ())):
        label = f"a bigram on those: {bigram:.3g}"
        axes.axhline(bigram, color=style.VERMILION, linestyle="--", linewidth=1, label=label)
    if axes.lines:
        axes.legend(
            loc="lower left" if files in ("pictures", "clips") else "upper right",
            frameon=False,
            fontsize=9,
        )


def draw_training(axes: Axes, table: Arrays, rows: slice, window: int) -> None:
    steps, losses = table["step"], table["loss"]
    if rows.stop > rows.start:
        raw = decimate(steps[rows], losses[rows])
        axes.plot(*raw, color=style.GREY, linewidth=0.8, label="each step")
        mean = smoothed(steps, losses, window, rows)
        axes.plot(*mean, color=style.BLUE, label=f"mean of the last {window:,}")
        axes.legend(loc="upper right", frameon=False, fontsize=9, ncols=2)
