"""Piano rolls and players to hear them, of a piece and of a step's packed batch."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import ListedColormap, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MultipleLocator

from tunebook.data.views import sample_names
from tunebook.errors import TunebookError, counted
from tunebook.midi import files, music, songs
from tunebook.midi.score import DRUMS, Score
from tunebook.midi.songs import NONE, PackedBatch, Recipe
from tunebook.midi.vocab import ACCOMPANIMENT, TYPE, Tokens, Vocabulary
from tunebook.runs import samples
from tunebook.runs.reader import RunReader
from tunebook.views import markup, style

_SECONDS = 60  # of a player; its file is whole
_MOST_NOTES, _MOST_PLAYERS = 50_000, 4
_COLOURS = to_rgba_array([c for c in style.PALETTE if c != style.VERMILION] + [style.VERMILION])


def plot_roll(midi: Score, accompany: Score | None = None) -> Figure:
    """Draws a piano roll: a colour for each part, darker where louder, and drums as ticks below."""
    if not isinstance(midi, Score):
        raise TunebookError("give a Midi, such as tunebook.midi.Midi.read(path)")
    return roll_figure(midi, accompany)


def roll_figure(score: Score, backing: Score | None = None, title: str = "") -> Figure:
    figure = style.figure(2.9)
    facts = f"{counted(len(score.notes), 'note')} at {score.tempo:.0f} beats a minute"
    grey = "" if backing is None else "; the accompaniment is grey"
    heading = f"{title or 'Piano roll'}: {facts}, darker where louder{grey}"
    axes = figure.subplots()
    style.chart(axes, heading, "beat", "pitch")
    draw_roll(axes, score, backing)
    return figure


def draw_roll(axes: Axes, score: Score, backing: Score | None = None, beats: float = 4) -> None:
    """Draws a piano roll that is at least `beats` wide."""
    shown = [score] if backing is None else [backing, score]
    pitches = np.concatenate([piece.pitches for piece in shown])
    low, high = (int(pitches.min()), int(pitches.max())) if len(pitches) else (60, 60)
    spare = max(18 - (high - low), 3) / 2
    low, high = int(low - spare), int(high + spare) + 1
    keys = np.unique([k for e in shown for k in e.notes["pitch"][e.notes["instrument"] == DRUMS]])
    # Drums have a band of their own, a row for each, so that none looks like a pitch.
    band = 0 if not len(keys) else (high - low) / (4 if len(pitches) else 1)
    top = high if len(pitches) or not band else low
    beats = max(beats, *(piece.beats for piece in shown))
    for piece in shown:
        notes = piece.notes[np.argsort(piece.notes["start"])[:_MOST_NOTES]]
        is_drum, row = notes["instrument"] == DRUMS, band / max(len(keys), 1)
        y = np.where(is_drum, low - band + row * np.searchsorted(keys, notes["pitch"]), 0)
        y, tall = np.where(is_drum, y, notes["pitch"] - 0.5), np.where(is_drum, 0.8 * row, 1)
        narrowest = beats / 400 if beats > 64 else 0.1
        wide = np.where(is_drum, 0, 0.92 * notes["duration"]).clip(narrowest)
        parts = np.unique(notes["part"], return_inverse=True)[1] % (len(_COLOURS) - 1)
        colours = _COLOURS[np.where(is_drum, -1, parts)]
        if piece is not score:
            colours[:, :3] = 0.65
        colours[:, 3] = 0.4 + 0.6 * notes["velocity"] / 127
        boxes = _boxes(notes["start"], y, wide, tall)
        axes.add_collection(PolyCollection(list(boxes), facecolors=colours, linewidths=0))
    axes.set(xlim=(0, beats), ylim=(low - band, top))
    marks = {float(p): f"C{p // 12 - 1}" for p in range(0, 128, 12) if low < p < top}
    if len(marks) > 5:
        marks = dict(list(marks.items())[::2])
    if band:
        marks[low - band / 2] = "drums"
    axes.set_yticks(list(marks), list(marks.values()), fontsize=8)
    if beats <= 64:
        axes.xaxis.set_major_locator(MultipleLocator(score.metres[0][1] * (2 if beats > 32 else 1)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda beat, _: f"{beat:g}"))
    axes.tick_params(labelsize=8)
    axes.set_axisbelow(True)


def _boxes(x: Any, y: Any, wide: Any, tall: Any) -> Any:
    corners = [(x, y), (x + wide, y), (x + wide, y + tall), (x, y + tall)]
    return np.array(corners).transpose(2, 0, 1)


def players(scores: Iterable[tuple[str, Score]]) -> str:
    """Returns, under each label, a player and a link to a .mid file that is named after it."""
    pieces = (
        (
            f"{label} (first {_SECONDS} s)" if score.seconds > _SECONDS else label,
            music.mp3(music.synthesise(score, _SECONDS)),
            ("-".join(re.findall(r"\w+", label))[:60] or "music") + ".mid",
            files.dump(score),
        )
        for label, score in scores
    )
    return markup.sounds(pieces, "mpeg", "midi")


def sample_players(run: RunReader, step: int) -> str:
    paths = samples.numbered(run.folder, step, ".mid")[:_MOST_PLAYERS]
    names = sample_names(run, step) if paths else []
    return players(zip(names, map(songs.read_sample, paths), strict=False))


# By type of token.
_KINDS = {
    "padding": "#FFFFFF",
    "begin": "#000000",
    "accompaniment": "#D0D0D0",
    "tempo": "#E69F00",
    "note": "#56B4E9",
    "end": style.BLUE,
}
_MOST_ROWS = 24


def packing_figure(tokens: Tokens, segments: Any) -> Figure:
    figure = style.figure(_height(tokens), layout="none")
    _draw_packing(figure, "Batch", tokens, segments)
    return figure


@dataclass(frozen=True, eq=False)
class PackedView:
    """How a step's phrases were packed, and the piano rolls of those that are `shown`."""

    run: RunReader
    batch: PackedBatch
    shown: Sequence[int]

    def figure(self) -> Figure:
        return _packed_figure(self.run, self.batch, self.shown)

    def html(self) -> str:
        figure = markup.image(self.figure(), f"The batch of step {self.batch.step}")
        return figure + _phrases_table(self.batch, self.shown)


def _packed_figure(run: RunReader, batch: PackedBatch, shown: Sequence[int]) -> Figure:
    recipe = Recipe.of(run.config)
    top = _height(batch.tokens)
    figure = style.figure(top + 0.3 + 1.85 * math.ceil(len(shown) / 4), layout="none")
    _draw_packing(figure, f"Batch of step {batch.step}", batch.tokens, batch.segments)
    where = f"Phrases {shown[0] + 1} to {shown[-1] + 1} of {len(batch.paths)}"
    style.note(figure, top + 0.15, f"{where}, as pitch by beat. An accompaniment is grey.")
    for at, number in enumerate(shown):
        axes = style.placed(figure, 0.5 + 2.22 * (at % 4), top + 0.7 + 1.85 * (at // 4), 1.65, 1.15)
        style.chart(axes, "", "", "")
        draw_roll(axes, *_scores(recipe.vocab, batch, number), recipe.beats)
        name = f"{number + 1}. {style.shorten(batch.paths[number], 15)}"
        caption = style.shorten(batch.captions[number] or "(no caption)", 30)
        title = f"{name}, loss {batch.losses[number]:.3g}\n{caption}"
        axes.set_title(title, loc="left", pad=3, **style.literal(8))
    return figure


def _scores(vocab: Vocabulary, batch: PackedBatch, number: int) -> tuple[Score, Score | None]:
    tokens, is_alone = batch.tokens[batch.segments == number], batch.choices[number].backing == NONE
    return vocab.decode(tokens), None if is_alone else vocab.decode(tokens, ACCOMPANIMENT)


def _height(tokens: Tokens) -> float:
    return 1.15 + 0.19 * max(min(len(tokens), _MOST_ROWS), 3)


def _draw_packing(figure: Figure, name: str, tokens: Tokens, segments: Any) -> None:
    (rows, width), count = segments.shape, len(np.unique(segments[segments >= 0]))
    sizes = (
        f"{count:,} sequences in {rows:,} × {width:,} tokens, {np.mean(segments < 0):.1%} padding"
    )
    style.heading(figure, f"{name}: {sizes}")
    axes: Axes = style.placed(figure, 0.55, 0.65, 8.3, _height(tokens) - 1.15)
    colours = ListedColormap(list(_KINDS.values()))
    types = tokens[..., TYPE]
    extent = (0, width, rows + 0.5, 0.5)
    axes.imshow(
        types, colours, vmin=-0.5, vmax=5.5, aspect="auto", interpolation="none", extent=extent
    )
    axes.set(xlabel="position", ylabel="row", yticks=np.unique([1, rows]))
    axes.tick_params(labelsize=8)
    if rows <= _MOST_ROWS:
        axes.hlines(np.arange(rows) + 0.5, 0, width, color="white", linewidth=1.5)
        for number in np.unique(segments[segments >= 0]):
            row, places = np.nonzero(segments == number)
            axes.vlines(places[0], row[0] + 0.5, row[0] + 1.5, color="black", linewidth=0.8)
            if len(places) > width / 40:
                axes.text(
                    places.mean() + 0.7, row[0] + 1, number + 1, ha="center", va="center", size=8
                )
    marks = [
        Patch(facecolor=c, edgecolor="#888888", label=token_type)
        for token_type, c in _KINDS.items()
    ]
    axes.legend(
        handles=marks,
        ncols=6,
        loc="lower left",
        bbox_to_anchor=(-0.01, 1),
        frameon=False,
        fontsize=8,
    )


def _phrases_table(batch: PackedBatch, shown: Sequence[int]) -> str:
    rows = (
        (
            f"{at + 1}. {batch.paths[at]}",
            f"{batch.starts[at]:g}",
            f"{batch.choices[at].semitones:+} semitones, {batch.choices[at].louder:+} velocity",
            f"{batch.losses[at]:.3g}",
            batch.captions[at] or "(none)",
        )
        for at in shown
    )
    return markup.table(("song", "from beat", "varied by", "loss", "caption"), rows)


def packed_players(run: RunReader, batch: PackedBatch, shown: Sequence[int]) -> str:
    vocab = Recipe.of(run.config).vocab
    return players(
        (f"{at + 1}. {style.shorten(batch.paths[at], 40)}", _scores(vocab, batch, at)[0])
        for at in shown
    )
