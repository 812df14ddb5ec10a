"""How a text-to-MIDI run is shown. Its loss by token column tells whether rhythm, pitch or
loudness is being learnt."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure

from tunebook.data.edits import offers_in_ranking
from tunebook.data.record import trained_on
from tunebook.data.views import MEASURED_BY, folder_settings
from tunebook.errors import TunebookError
from tunebook.midi.songs import read_baseline, record_of
from tunebook.midi.views import rolls
from tunebook.midi.views.songs import SongIndex, dataset_browser, is_music, plot_songs
from tunebook.midi.vocab import COLUMNS
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.views import style
from tunebook.views.chart import Chart, Line, around, decimate
from tunebook.views.job_views import JobViews, Words
from tunebook.views.markup import image

_CURVES = {"fixed_loss": ("training", style.BLUE), "held_out_loss": ("held-out", style.VERMILION)}


def plot_columns(run: RunLike) -> Figure:
    """Draws a MIDI run's loss for each column of its tokens, against a bigram's."""
    run = as_run(run)
    if run.record.job != "midi":
        raise TunebookError(f"{run.folder}: is not a text-to-MIDI run, so its loss has no columns")
    figure, baseline = style.figure(4.3), read_baseline(run.folder)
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


_WORDS = Words(
    example="song",
    loss="nats a token",
    fixed="fixed phrases",
    training="varies with the phrases drawn",
    spike="a batch of unusual phrases",
    samples="Piano rolls, with a line at middle C: a row keeps its seed as training goes on",
    keep="does best on songs that it has never heard",
    base="untrained",
    hard="Free timing and varied velocity are hard; repeats are easy.",
)


def _baselines(run: RunReader) -> dict[str, float]:
    by_column = read_baseline(run.folder).get("held_out_loss")
    return {"a bigram on those": sum(by_column)} if by_column else {}


def _report_songs(run: RunReader) -> Iterator[str]:
    index, trained = SongIndex(run), {example.path for example in trained_on(record_of(run))}
    index.examples = [e for e in index.examples if e.path in trained and not e.held_out]
    yield image(plot_songs(index), "The songs")


def _plot_dataset(source: Any, page: int, show: object, search: str, resolution: object) -> Figure:
    return plot_songs(SongIndex(source), page, show, search)


VIEWS = JobViews(
    words=lambda run: replace(_WORDS, base="start") if run.config.start_from else _WORDS,
    loss_detail=columns_chart,
    baselines=_baselines,
    batch=rolls.PackedView,
    batch_players=rolls.packed_players,
    batch_page_size=8,
    sample_players=rolls.sample_players,
    buttons=offers_in_ranking,
    settings=folder_settings,
    measured_by=lambda metric: MEASURED_BY,
    report={
        "What is hard to learn?": lambda run: [image(plot_columns(run), "Loss by column")],
        "Is the data right?": _report_songs,
    },
    shows_dataset=is_music,
    dataset_browser=dataset_browser,
    figures={
        "plot_dataset": _plot_dataset,
        "plot_columns": plot_columns,
        "plot_roll": rolls.plot_roll,
    },
)
