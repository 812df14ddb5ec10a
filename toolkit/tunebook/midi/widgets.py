"""The song browser, and the prompt box."""

from functools import partial
from typing import Any

from tunebook.data.folders import FolderWatch
from tunebook.errors import printable
from tunebook.midi.composer import Composer
from tunebook.midi.examples import TEMPERATURE
from tunebook.midi.views import rolls, songs
from tunebook.midi.views.song_index import SongIndex
from tunebook.midi.vocab import in_words
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunLike
from tunebook.runs.record import NAME, is_run
from tunebook.views import markup, style
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.page import Page


def dataset_browser(source: RunLike, resolution: object) -> Instrument:
    folder = SongIndex(source).folder
    files = FolderWatch(folder)

    def show(page: Page) -> None:
        version = stamp(folder / NAME) if is_run(folder) else files.version()
        index = page.cached("index", version, partial(SongIndex, folder))
        page.add(markup.words("div.tb-error", "\n".join(index.problems[:20])))
        named = {printable(e.path) + " (held out)" * e.held_out: e for e in index.listings}
        if not named:
            return
        with page.row():
            listing = page.select("Song", named)
            song = page.cached("song", (index, listing), partial(index.read, listing))
            number = page.pager(len(song.phrases), 1, of=listing.path, label="Phrase") - 1
        phrase, key = song.phrase(number), (index, listing, number)
        page.figure("Piano rolls", key, partial(songs.phrase_figure, listing.path, song, number))
        page.show("player", key, partial(rolls.players, [(f"phrase {number + 1}", phrase)]))
        lines = {
            "captions": "\n".join(song.captions(phrase)),
            "lost from this song": in_words(song.losses()),
        }
        shown = {name: text for name, text in lines.items() if text}
        page.add(markup.table(list(shown), [list(shown.values())]))

    return Instrument(f"Song browser of {folder.name}", show, polls=True)


def prompt_box(source: RunLike, step: int | None, accompany: Any) -> Instrument:
    composer = Composer(source, step)  # here, since no model may load in a widget's thread

    def show(page: Page) -> None:
        with page.row():
            text, seed = page.text("Prompt", composer._prompts[0]), page.number("Seed", 0, 0, 2**31)
            temperature = page.slider("Temperature", TEMPERATURE, 1.5)
            another = partial(page.values.update, Seed=seed + 1)
            page.button("Another", another, "The same prompt with the next seed")
        key = text, seed, temperature
        compose = partial(composer, text, seed=seed, temperature=temperature, accompany=accompany)
        score = page.cached("score", key, compose)
        title, label = f"“{style.shorten(text, 36)}”", f"{style.shorten(text, 60)}, seed {seed}"
        page.figure("Piano roll", key, partial(rolls.roll_figure, score, title=title))
        page.show("player", key, partial(rolls.players, [(label, score)]))

    return Instrument(f"Prompt box of {composer._name}", show)
