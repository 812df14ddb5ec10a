"""The songs of a folder or a run with their figures and their browser, and the prompt box."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from tunebook.data.data_file import DataFile
from tunebook.data.folders import FolderWatch, Problem, list_files
from tunebook.data.scan import VIDEO, file_counts, scan
from tunebook.errors import TunebookError, collected_notes, printable
from tunebook.midi import files, songs
from tunebook.midi.config import MidiConfig
from tunebook.midi.score import Score
from tunebook.midi.songs import SONGS, TEMPERATURE, Recipe, Song, record_of
from tunebook.midi.views import rolls
from tunebook.midi.vocab import in_words
from tunebook.runs import record as records
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunLike, as_run
from tunebook.runs.record import NAME, is_run
from tunebook.runs.remote.replica import local_path
from tunebook.views import markup, style
from tunebook.views.page import Page

if TYPE_CHECKING:
    from tunebook.views.instrument import Instrument


class SongIndex:
    """The songs of a folder or of a run. Each is parsed only when it is asked for."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.folder = local_path(source).resolve()
        self.problems: list[Problem] = []
        if records.is_run(self.folder):
            record = record_of(as_run(source))
            self.recipe = Recipe.of(record.config)
            self.examples = [
                replace(
                    example,
                    caption="\n".join(example.captions(record.config.dataset)),
                    file=songs.stored_path(self.folder, example),
                )
                for example in record.in_use
            ]
            return
        self.recipe = Recipe.of(MidiConfig(model="-", data=self.folder, out=self.folder))
        dataset = scan(self.folder, [SONGS])
        excluded = [
            Problem(path, "is excluded", False, is_left_out=True) for path in dataset.excluded
        ]
        self.problems = dataset.problems + excluded
        self.examples = list(dataset.included.values())

    def read(self, example: DataFile) -> Song:
        try:
            score = files.parse(songs.read_bytes(example.file)[0])
            if not len(score.notes):
                raise ValueError("has no notes")
        except ValueError as error:
            raise TunebookError(f"{example.path}: {error}") from error
        return Song(score, self.recipe, list(map(str.strip, (example.caption or "").split("\n"))))

    def select(self, show: object, search: str) -> list[DataFile]:
        tests = {
            "all": lambda _: True,
            "problems": self._is_faulty,
            "dropped": self._is_unreadable,
            "no caption": lambda example: not example.caption,
        }
        if not isinstance(show, str) or show not in tests:
            raise TunebookError(f"for songs, show is one of {', '.join(tests)}; not {show!r}")
        wanted = search.casefold()
        named = (e for e in self.examples if wanted in f"{e.path}\n{e.caption or ''}".casefold())
        return list(filter(tests[show], named))

    def _is_faulty(self, example: DataFile) -> bool:
        with suppress(TunebookError):
            return files.UNENDED in self.read(example).score.unread
        return True

    def _is_unreadable(self, example: DataFile) -> bool:
        with suppress(TunebookError):
            self.read(example)
            return False
        return True


def is_music(source: object) -> bool:
    """Returns whether the source is a folder that has more songs than pictures and clips."""
    if not isinstance(source, str | os.PathLike):
        return False
    folder = local_path(source).resolve()
    count = sum(map(SONGS.takes, list_files(folder)[0].values()))
    return bool(count) and count > len(scan(folder, VIDEO).files)


PAGE = 9


def plot_songs(index: SongIndex, page: int = 1, show: object = "all", search: str = "") -> Figure:
    chosen = index.select(show, search)
    shown, where = style.paged(chosen, page, PAGE), style.page_words(chosen, page, PAGE)
    figure = style.figure(0.75 + 1.95 * max(math.ceil(len(shown) / 3), 0.3), layout="none")
    count = file_counts(0, 0, len(index.examples))
    style.heading(figure, f"{style.shorten(index.folder.name, 40)}: {count}")
    style.subheading(figure, f"{where}. Each is pitch by beat, with a colour for each part.")
    if not shown:
        style.nothing_yet(figure, "Nothing matches")
    for at, example in enumerate(shown):
        axes = style.placed(figure, 0.55 + 2.95 * (at % 3), 1.05 + 1.95 * (at // 3), 2.35, 1.25)
        name = style.shorten(example.path, 26) + (" (held out)" if example.held_out else "")
        try:
            song = index.read(example)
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


def dataset_browser(source: RunLike, resolution: object) -> "Instrument":
    from tunebook.views.instrument import Instrument

    folder = SongIndex(source).folder
    files = FolderWatch(folder)

    def show(page: Page) -> None:
        version = stamp(folder / NAME) if is_run(folder) else files.version()
        index = page.cached("index", version, partial(SongIndex, folder))
        for element, blocks in (("div.tb-error", True), ("div.tb-note", False)):
            problems = [str(found) for found in index.problems if found.blocks_training == blocks]
            page.add(markup.words(element, "\n".join(problems[:20])))
        named = {
            printable(e.path) + (" (held out)" if e.held_out else ""): e for e in index.examples
        }
        if not named:
            return
        with page.row():
            example = page.select("Song", named)
            song = page.cached("song", (index, example), partial(index.read, example))
            number = page.pager(len(song.phrases), 1, of=example.path, label="Phrase") - 1
        phrase, key = song.phrase(number), (index, example, number)
        page.figure("Piano rolls", key, partial(phrase_figure, example.path, song, number))
        page.show("player", key, partial(rolls.players, [(f"phrase {number + 1}", phrase)]))
        lines = {
            "captions": "\n".join(song.captions(phrase)),
            "lost from this song": in_words(song.losses()),
        }
        shown = {name: text for name, text in lines.items() if text}
        page.add(markup.table(list(shown), [list(shown.values())]))

    return Instrument(f"Song browser of {folder.name}", show, polls=True)


def show_prompt_box(page: Page, compose: Callable[..., Score], first_prompt: str) -> None:
    """Builds the prompt box. `compose` takes a prompt, a `seed` and a `temperature`."""
    with page.row():
        text, seed = page.text("Prompt", first_prompt), page.number("Seed", 0, 0, 2**31)
        temperature = page.slider("Temperature", TEMPERATURE, 1.5)
        another = partial(page.values.update, Seed=seed + 1)
        page.button("Another", another, "The same prompt with the next seed")
    key = text, seed, temperature

    def compose_with_warnings() -> tuple[Score, list[str]]:
        with collected_notes() as warnings:  # a page is built in a thread that has no cell
            return compose(text, seed=seed, temperature=temperature), warnings

    score, warnings = page.cached("score", key, compose_with_warnings)
    page.add(*(markup.words("div.tb-note", f"Note: {warning}") for warning in warnings))
    title, label = f"“{style.shorten(text, 36)}”", f"{style.shorten(text, 60)}, seed {seed}"
    page.figure("Piano roll", key, partial(rolls.roll_figure, score, title=title))
    page.show("player", key, partial(rolls.players, [(label, score)]))
