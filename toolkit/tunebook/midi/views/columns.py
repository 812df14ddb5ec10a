"""Charts of loss by token column, which show whether rhythm, pitch or loudness is being learnt."""

from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.midi import songs
from tunebook.midi.vocab import COLUMNS
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import style
from tunebook.views.chart import Chart, Line
from tunebook.views.curves import around, decimate

_CURVES = {"fixed_loss": ("training", style.BLUE), "held_out_loss": ("held-out", style.VERMILION)}


def plot_columns(run: RunLike) -> Figure:
    """Draws a MIDI run's loss for each column of its tokens, against a bigram's."""
    run = as_run(run)
    if run.record.kind != "midi":
        raise TunebookError(f"{run.folder}: is not a text-to-MIDI run, so its loss has no columns")
    figure, baseline = style.figure(4.3), songs.read_baseline(run.folder)
    style.heading(figure, "Loss by column: under its dashed line, a curve beats counting pairs")
    *panels, key = figure.subplots(2, 4).flat
    for column, axes in enumerate(panels):
        top = 0.0
        for curve, (name, colour) in _CURVES.items():
            steps, parts = run.log.parts(curve)
            if len(steps):
                axes.plot(steps, parts[column], ".-", color=colour, label=f"{name} songs")
                # Step 0 is a blind guess, and would flatten the rest.
                top = max(top, *parts[column][steps > 0], parts[column][-1])
            if curve in baseline:
                level, label = baseline[curve][column], f"bigram, {name}"
                axes.axhline(level, color=colour, linestyle="--", linewidth=1, label=label)
                top = max(top, level)
        style.chart(axes, COLUMNS[column], "step", "" if column % 4 else "nats a token")
        axes.set_ylim(0, 1.3 * top or 1)
        axes.locator_params("x", nbins=3)
    key.axis("off")
    if panels[0].lines:
        key.legend(*panels[0].get_legend_handles_labels(), frameon=False, fontsize=9)
    return figure


def columns_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    """Returns every column in one chart, for the held-out songs if there are any."""
    curve = "held_out_loss" if len(run.log.parts("held_out_loss")[0]) else "fixed_loss"
    steps, parts = run.log.parts(curve)
    rows = around(steps, first, last)
    lines = [
        Line(name, *decimate(steps[rows], losses[rows]), colour, marker="")
        for name, colour, losses in zip(COLUMNS, style.PALETTE, parts, strict=False)
    ]
    title = f"Loss by column, {_CURVES[curve][0]}: what is hard"
    return Chart(title, "step", "nats a token", lines)
