"""How a text-to-MIDI run is shown."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from matplotlib.figure import Figure

from tunebook.data.edits import offers_in_ranking
from tunebook.data.record import record_of, trained_on
from tunebook.data.views import MEASURED_BY, folder_settings
from tunebook.midi import songs
from tunebook.midi.views import packed, rolls
from tunebook.midi.views.columns import columns_chart, plot_columns
from tunebook.midi.views.song_index import SongIndex, is_music
from tunebook.midi.views.songs import plot_songs
from tunebook.runs.reader import RunReader
from tunebook.views.markup import image
from tunebook.views.panels import BatchView, Panels, Words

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
    by_column = songs.read_baseline(run.folder).get("held_out_loss")
    return {"a bigram on those": sum(by_column)} if by_column else {}


def _report_songs(run: RunReader) -> Iterator[str]:
    index, trained = SongIndex(run), {each.path for each in trained_on(record_of(run))}
    index.listings = [e for e in index.listings if e.path in trained and not e.held_out]
    yield image(plot_songs(index), "The songs")


def _plot_dataset(source: Any, page: int, show: object, search: str, resolution: object) -> Figure:
    return plot_songs(SongIndex(source), page, show, search)


PANELS = Panels(
    words=lambda run: replace(_WORDS, base="start") if run.config.start_from else _WORDS,
    detail=columns_chart,
    baselines=_baselines,
    batch=BatchView(packed.PAGE, packed.packed_figure, packed.packed_table, packed.packed_players),
    sample_players=rolls.sample_players,
    offers=offers_in_ranking,
    settings=folder_settings,
    measured_by=MEASURED_BY,
    report={
        "What is hard to learn?": lambda run: iter([image(plot_columns(run), "Loss by column")]),
        "Is the data right?": _report_songs,
    },
    shows_dataset=is_music,
    figures={
        "plot_dataset": _plot_dataset,
        "plot_columns": plot_columns,
        "plot_roll": rolls.plot_roll,
    },
)
