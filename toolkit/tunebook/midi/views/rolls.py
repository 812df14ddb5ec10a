"""Piano rolls, and players to hear them."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MultipleLocator

from tunebook.data.views import sample_names
from tunebook.errors import TunebookError, counted
from tunebook.midi import files, songs, sound
from tunebook.midi.score import DRUMS, Score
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
    pitches = np.concatenate([each.pitches for each in shown])
    low, high = (int(pitches.min()), int(pitches.max())) if len(pitches) else (60, 60)
    spare = max(18 - (high - low), 3) / 2
    low, high = int(low - spare), int(high + spare) + 1
    keys = np.unique([k for e in shown for k in e.notes["pitch"][e.notes["instrument"] == DRUMS]])
    # Drums have a band of their own, a row for each, so that none looks like a pitch.
    band = 0 if not len(keys) else (high - low) / (4 if len(pitches) else 1)
    top = high if len(pitches) or not band else low
    beats = max(beats, *(each.beats for each in shown))
    for each in shown:
        notes = each.notes[np.argsort(each.notes["start"])[:_MOST_NOTES]]
        is_drum, row = notes["instrument"] == DRUMS, band / max(len(keys), 1)
        y = np.where(is_drum, low - band + row * np.searchsorted(keys, notes["pitch"]), 0)
        y, tall = np.where(is_drum, y, notes["pitch"] - 0.5), np.where(is_drum, 0.8 * row, 1)
        narrowest = beats / 400 if beats > 64 else 0.1
        wide = np.where(is_drum, 0, 0.92 * notes["duration"]).clip(narrowest)
        parts = np.unique(notes["part"], return_inverse=True)[1] % (len(_COLOURS) - 1)
        colours = _COLOURS[np.where(is_drum, -1, parts)]
        if each is not score:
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
        axes.xaxis.set_major_locator(MultipleLocator(score.metres[0][1] * (1 + (beats > 32))))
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
            sound.mp3(sound.synthesise(score, _SECONDS)),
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
