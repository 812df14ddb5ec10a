"""Piano rolls of a dataset's songs and of their phrases."""

import math

from matplotlib.figure import Figure

from tunebook.data.check import kinds
from tunebook.errors import TunebookError
from tunebook.midi.examples import Song
from tunebook.midi.views import rolls
from tunebook.midi.views.song_index import SongIndex
from tunebook.views import style

PAGE = 9


def plot_songs(index: SongIndex, page: int = 1, show: object = "all", search: str = "") -> Figure:
    chosen = index.select(show, search)
    shown, where = style.paged(chosen, page, PAGE), style.page_words(chosen, page, PAGE)
    figure = style.figure(0.75 + 1.95 * max(math.ceil(len(shown) / 3), 0.3), layout="none")
    count = kinds(0, 0, len(index.listings))
    style.heading(figure, f"{style.shorten(index.folder.name, 40)}: {count}")
    style.subheading(figure, f"{where}. Each is pitch by beat, with a colour for each part.")
    if not shown:
        style.nothing_yet(figure, "Nothing matches")
    for at, listing in enumerate(shown):
        axes = style.placed(figure, 0.55 + 2.95 * (at % 3), 1.05 + 1.95 * (at // 3), 2.35, 1.25)
        name = style.shorten(listing.path, 26) + (" (held out)" if listing.held_out else "")
        try:
            song = index.read(listing)
        except TunebookError as error:
            style.frameless(axes)
            words = style.wrap(str(error), 36, 6)
            axes.text(0, 1, words, va="top", color=style.WARNING, **style.literal(8))
            continue
        style.chart(axes, "", "", "")
        rolls.draw_roll(axes, song.score)
        axes.set_title(f"{name}\n{_facts(song)}", loc="left", pad=3, **style.literal(8))
    return figure


def _facts(song: Song) -> str:
    length = "{}:{:02}".format(*divmod(round(song.score.seconds), 60))
    return f"{len(song.score.notes):,} notes, {len(song.phrases):,} phrases, {length}"


def phrase_figure(name: str, song: Song, number: int) -> Figure:
    """Draws the piano rolls of a song and of one of its phrases."""
    figure, place = style.figure(5), song.phrases[number]
    whole, part = figure.subplots(2)
    style.chart(whole, f"{style.shorten(name, 30)}: {_facts(song)}", "beat", "pitch")
    rolls.draw_roll(whole, song.score)
    whole.axvspan(place["start"], place["end"], facecolor="#00000022", edgecolor="black")
    title = f"Phrase {number + 1}: one part of the marked bars, darker where louder"
    style.chart(part, title, "beat", "pitch")
    rolls.draw_roll(part, song.phrase(number), beats=place["end"] - place["start"])
    return figure
