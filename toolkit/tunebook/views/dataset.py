"""Is my data right?"""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tunebook.analysis.album import MOST_COMPARED, RESOLUTION, Album, Show, Source, Tile, tile
from tunebook.analysis.setlist import Setlist, is_music
from tunebook.core.noise import Pixels
from tunebook.core.settings import Size
from tunebook.data.buckets import View, words
from tunebook.data.check import kinds
from tunebook.views import style
from tunebook.views.songs import plot_songs

PAGE, _COLUMNS = 15, 5


def plot_dataset(
    source: Source,
    page: int = 1,
    *,
    show: Show = "all",
    search: str = "",
    resolution: int | Size = RESOLUTION,
) -> Figure:
    """Fifteen files of a folder, a plan or a run, each with its crop, caption and problems."""
    if is_music(source):
        return plot_songs(Setlist(source), page, show, search)
    album = Album(source)
    chosen = album.select(show, search, resolution)
    tiles = [tile(entry) for entry in style.paged(chosen, page, PAGE)]
    return dataset_figure(album, tiles, resolution, style.page_words(chosen, page, PAGE))


def summary(album: Album) -> str:
    entries = album.entries.values()
    counts = {
        "with a caption": sum(bool(e.file and e.caption) for e in entries),
        "with a problem": sum(bool(e.problems) for e in entries),
        "dropped": sum(e.is_dropped for e in entries),
    }
    moving = sum(e.is_clip for e in entries)
    facts = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    more = " so far; pictures are read a page at a time" if album.groups is None else ""
    if album.groups is not None and album.count > MOST_COMPARED:
        more = f"; look-alikes are of the first {MOST_COMPARED:,}"
    return f"{kinds(album.count - moving, moving)}, {facts}{more}"


def dataset_figure(
    album: Album, tiles: Sequence[Tile], resolution: int | Size, where: str
) -> Figure:
    rows, counts = math.ceil(len(tiles) / _COLUMNS), album.buckets(resolution)
    texts = [_words(each, album.views(each.entry, resolution)) for each in tiles]
    lines = [
        max(f"{facts}\n{notes}".strip().count("\n") + 1 for facts, notes in texts[at:][:_COLUMNS])
        for at in range(0, len(tiles), _COLUMNS)
    ]
    heights = [1.95 + 0.145 * count for count in lines] or [0.6]
    chart = 1.5 if len(counts) > 1 else 0
    figure = style.figure(0.55 + sum(heights) + chart, layout="none")
    style.heading(figure, f"{style.shorten(album.folder.name, 24)}: {summary(album)}")
    box = "box" if any(each.entry.is_clip for each in tiles) else "frame"
    hint = f"{where}. A {box} is a crop; what is faded never reaches the model."
    style.subheading(figure, hint)
    if not tiles:
        style.nothing_yet(figure, "Nothing matches")
    for index, (each, (facts, notes)) in enumerate(zip(tiles, texts, strict=True)):
        row, column = divmod(index, _COLUMNS)
        axes = style.placed(figure, 0.08 + 1.78 * column, 0.78 + sum(heights[:row]), 1.66, 1.6)
        _draw_tile(axes, each, album.views(each.entry, resolution))
        axes.set_title(style.shorten(each.entry.name, 24), pad=3, **style.literal())
        below = {"transform": axes.transAxes, "va": "top", **style.literal(8)}
        axes.text(0, -0.03, facts, **below)
        after = "\n" * len(facts.splitlines())
        axes.text(0, -0.03, after + notes, color=style.WARNING, **below)
    if chart:
        top = 0.85 + sum(heights) if rows else 1.4
        _draw_buckets(style.placed(figure, 0.65, top, 8.2, 0.65), counts)
    return figure


def _words(each: Tile, views: Sequence[View]) -> tuple[str, str]:
    """What to write under a picture: its facts, and its problems."""
    entry, lines = each.entry, []
    if entry.size:
        lines.append(words(entry.size) + (f" → {words(views[0].size)}" if views else ""))
        if entry.frames:
            lines.append(f"{entry.frames:,} frames in {entry.seconds:.1f} s")
        if entry.frames and (windows := [*{view.window for view in views if view.window}]):
            lines.append(
                f"→ {len(windows)} window{'s' * (len(windows) > 1)} of {windows[0].frames} frames"
            )
        if views and (gain := views[0].size[0] / views[0].box(entry.size)[2]) > 1.25:
            lines.append(f"enlarged {gain:.1f}×, so it blurs")
    if each.picture is not None and not each.is_original:
        lines.append("the run's crop; no original")
    if entry.is_held_out:
        lines.append("held out")
    if entry.caption:
        lines.append(style.wrap(f"“{entry.caption}”", 29, 3))
    cause = "Dropped: " * entry.is_dropped + "; ".join(entry.problems)
    return "\n".join(lines), style.wrap(cause, 29, 4)


def with_crops(picture: Pixels, views: Sequence[View]) -> Pixels:
    """Faded where none of them reaches."""
    height, width = picture.shape[:2]
    kept = np.zeros((height, width, 1), bool)
    for left, top, across, down in {view.box((width, height)) for view in views}:
        kept[round(top) : round(top + down), round(left) : round(left + across)] = True
    return np.where(kept, picture, picture // 3 + 170)


def _draw_tile(axes: Axes, each: Tile, views: Sequence[View]) -> None:
    style.frameless(axes)
    axes.set(xlim=(-0.5, 0.5), ylim=(0.48, -0.48), autoscale_on=False)
    if each.picture is None:
        axes.set_facecolor("#EEEEEE")
        axes.text(0, 0, "no picture", ha="center", va="center", color="#555555")
        return
    height, width = each.picture.shape[:2]
    boxes = {view.box((width, height)) for view in views} if each.is_original else set()
    is_whole = not boxes and not each.entry.is_dropped
    style.show(
        axes, each.picture if is_whole else with_crops(each.picture, views if boxes else ()), 0, 0
    )
    unit = 0.96 / max(width, height)
    for left, top, across, down in boxes:
        corner = (left - width / 2) * unit, (top - height / 2) * unit
        frame = Rectangle(corner, across * unit, down * unit, fill=False, clip_on=False)
        axes.add_patch(frame).set(edgecolor=style.BLUE, linewidth=1.5)


def _draw_buckets(axes: Axes, counts: dict[tuple[int, ...], int]) -> None:
    is_video = len(next(iter(counts))) == 3
    is_crowded = len(counts) > (10 if is_video else 12)
    names = [words(bucket, "\n" if is_crowded else "×") for bucket in counts]
    axes.bar_label(axes.bar(names, list(counts.values()), 0.6, color=style.BLUE), fontsize=8)
    noun = "file" if is_video else "picture"
    style.chart(
        axes, f"Buckets: a batch comes from one, so a lone {noun} fills its batch", "", f"{noun}s"
    )
    axes.set(xlim=(-0.6, max(len(counts), 8) - 0.4), ylim=(0, 1.35 * max(counts.values())))
    axes.set_xlabel(
        "frames × height × width" if is_video else "width × height", labelpad=1, fontsize=9
    )
    axes.set_yticks([])
    axes.tick_params(labelsize=7 if is_crowded else 8)
    axes.grid(False)
