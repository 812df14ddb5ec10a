"""Figures of a step's phrases, and of how they were packed."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from tunebook.midi.examples import NONE, Recipe
from tunebook.midi.score import Score
from tunebook.midi.songs import PackedBatch
from tunebook.midi.views import rolls
from tunebook.midi.vocab import ACCOMPANIMENT, TYPE, Tokens, Vocabulary
from tunebook.runs.reader import RunReader
from tunebook.views import markup, style

PAGE = 8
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


def packed_figure(run: RunReader, batch: PackedBatch, page: int = 1) -> Figure:
    shown, recipe = style.paged(range(len(batch.paths)), page, PAGE), Recipe.of(run.config)
    top = _height(batch.tokens)
    figure = style.figure(top + 0.3 + 1.85 * math.ceil(len(shown) / 4), layout="none")
    _draw_packing(figure, f"Batch of step {batch.step}", batch.tokens, batch.segments)
    where = f"Phrases {shown[0] + 1} to {shown[-1] + 1} of {len(batch.paths)}"
    style.note(figure, top + 0.15, f"{where}, as pitch by beat. An accompaniment is grey.")
    for at, number in enumerate(shown):
        axes = style.placed(figure, 0.5 + 2.22 * (at % 4), top + 0.7 + 1.85 * (at // 4), 1.65, 1.15)
        style.chart(axes, "", "", "")
        rolls.draw_roll(axes, *_scores(recipe.vocab, batch, number), recipe.beats)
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
    marks = [Patch(facecolor=c, edgecolor="#888888", label=kind) for kind, c in _KINDS.items()]
    axes.legend(
        handles=marks,
        ncols=6,
        loc="lower left",
        bbox_to_anchor=(-0.01, 1),
        frameon=False,
        fontsize=8,
    )


def packed_table(run: RunReader, batch: PackedBatch, page: int = 1) -> str:
    rows = (
        (
            f"{at + 1}. {batch.paths[at]}",
            f"{batch.starts[at]:g}",
            f"{batch.choices[at].semitones:+} semitones, {batch.choices[at].louder:+} velocity",
            f"{batch.losses[at]:.3g}",
            batch.captions[at] or "(none)",
        )
        for at in style.paged(range(len(batch.paths)), page, PAGE)
    )
    return markup.table(("song", "from beat", "varied by", "loss", "caption"), rows)


def packed_players(run: RunReader, batch: PackedBatch, page: int = 1) -> str:
    vocab, shown = Recipe.of(run.config).vocab, style.paged(range(len(batch.paths)), page, PAGE)
    return rolls.players(
        (f"{at + 1}. {style.shorten(batch.paths[at], 40)}", _scores(vocab, batch, at)[0])
        for at in shown
    )
