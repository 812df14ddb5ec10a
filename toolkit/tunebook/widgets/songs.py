"""The song browser, and the prompt box."""

from collections.abc import Callable
from functools import lru_cache

import ipywidgets as w

from tunebook.analysis.setlist import Setlist
from tunebook.core.errors import TunebookError
from tunebook.music.lessons import TEMPERATURE
from tunebook.music.score import Score
from tunebook.music.vocab import in_words
from tunebook.views import markup, rolls, songs, style
from tunebook.widgets import controls
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Players, Plot


def song_browser(setlist: Setlist) -> Instrument:
    names = [each.name + " (held out)" * each.is_held_out for each in setlist.listings]
    choice = controls.dropdown("Song", [(name, at) for at, name in enumerate(names)], 340)
    pager, plot, players, facts = controls.Pager(1), Plot("song"), Players(), w.HTML()
    pager.page.description, pager.page.layout.width = "Phrase", "135px"
    pager.restart_on(choice)
    read = lru_cache(1)(setlist.read)

    def update() -> None:
        listing = setlist.listings[choice.value]
        try:
            song = read(listing)
        except TunebookError:
            plot.show(None, None)
            players.show(None, None)
            facts.value = ""
            raise
        number = pager.choose(len(song.phrases)) - 1
        phrase, key = song.phrase(number), (listing, number)
        plot.show(key, lambda: songs.phrase_figure(listing.name, song, number))
        players.show(key, lambda: rolls.players([(f"phrase {number + 1}", phrase)]))
        lines = {
            "captions": "\n".join(song.captions(phrase)),
            "lost from this song": in_words(song.losses()),
            "problems in the folder": "\n".join(setlist.problems[:20]),
        }
        shown = {name: text for name, text in lines.items() if text}
        facts.value = markup.table(list(shown), [list(shown.values())])

    children = [controls.row(choice, pager.box), plot.box, players.box, facts]
    return Instrument(f"Song browser of {setlist.folder.name}", children, update)


def prompt_box(name: str, prompt: str, compose: Callable[[str, int, float], Score]) -> Instrument:
    """`compose` takes a prompt, a seed and a temperature."""
    text = w.Text(
        prompt, description="Prompt", continuous_update=False, style=controls.TIGHT,
        layout={"flex": "1 1 260px"},
    )  # fmt: skip
    seed = w.BoundedIntText(
        max=2**31, description="Seed", style=controls.TIGHT, layout={"width": "115px"}
    )
    temperature = w.FloatSlider(
        TEMPERATURE, min=0, max=1.5, step=0.05, description="Temperature", continuous_update=False,
        style=controls.TIGHT, layout={"width": "280px"},
    )  # fmt: skip
    another = controls.button("Another", "The same prompt with the next seed")
    another.on_click(lambda _: setattr(seed, "value", seed.value + 1))
    plot, players, made = Plot("roll"), Players(), lru_cache(1)(compose)

    def update() -> None:
        asked = text.value, seed.value, temperature.value
        title = f"“{style.shorten(asked[0], 36)}”"
        plot.show(asked, lambda: rolls.roll_figure(made(*asked), title=title))
        label = f"{style.shorten(asked[0], 60)}, seed {asked[1]}"
        players.show(asked, lambda: rolls.players([(label, made(*asked))]))

    bar = controls.row(text, seed, temperature, another)
    return Instrument(f"Prompt box of {name}", [bar, plot.box, players.box], update)
