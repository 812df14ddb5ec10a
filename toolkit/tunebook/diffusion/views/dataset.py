"""Figures of a dataset's pictures, with their crops, captions and problems."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tunebook.data.buckets import View, words
from tunebook.data.check import Findings, kinds
from tunebook.data.data_file import DataFile, Size
from tunebook.data.looks import Look
from tunebook.data.marks import EXCLUDED
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.picture_index import (
    MOST_COMPARED,
    PictureIndex,
    Show,
    Source,
    Tile,
    tile,
)
from tunebook.errors import listed
from tunebook.training.task import Pixels
from tunebook.views import gallery, markup, style
from tunebook.views.chart import spread

PAGE, _COLUMNS = 15, 5
_MOST_CHECKED = 18
_SIDE_BY_SIDE = "display: grid; grid-template-columns: 1fr 1fr; gap: 4px"


def plot_pictures(
    source: Source, page: int, show: Show, search: str, resolution: int | Size
) -> Figure:
    index = PictureIndex(source)
    chosen = index.select(show, search, resolution)
    tiles = [tile(entry) for entry in style.paged(chosen, page, PAGE)]
    return dataset_figure(index, tiles, resolution, style.page_words(chosen, page, PAGE))


def summary(index: PictureIndex) -> str:
    entries = index.entries.values()
    counts = {
        "with a caption": sum(bool(e.file and e.caption) for e in entries),
        "with a problem": sum(bool(e.problems) for e in entries),
        "dropped": sum(e.is_dropped for e in entries),
    }
    moving = sum(e.is_clip for e in entries)
    facts = ", ".join(f"{count:,} {what}" for what, count in counts.items())
    more = " so far; pictures are read a page at a time" if index.groups is None else ""
    if index.groups is not None and index.count > MOST_COMPARED:
        more = f"; look-alikes are of the first {MOST_COMPARED:,}"
    return f"{kinds(index.count - moving, moving)}, {facts}{more}"


def dataset_figure(
    index: PictureIndex, tiles: Sequence[Tile], resolution: int | Size, where: str
) -> Figure:
    rows, counts = math.ceil(len(tiles) / _COLUMNS), index.buckets(resolution)
    texts = [_short_words(each, index.views(each.entry, resolution)) for each in tiles]
    lines = [
        max(f"{facts}\n{notes}".strip().count("\n") + 1 for facts, notes in texts[at:][:_COLUMNS])
        for at in range(0, len(tiles), _COLUMNS)
    ]
    heights = [1.95 + 0.145 * count for count in lines] or [0.6]
    chart = 1.65 if len(counts) > 1 else 0
    figure = style.figure(0.55 + sum(heights) + chart, layout="none")
    style.heading(figure, f"{style.shorten(index.folder.name, 24)}: {summary(index)}")
    style.subheading(figure, f"{where}. {_hint(tiles)}")
    if not tiles:
        style.nothing_yet(figure, "Nothing matches")
    for at, (each, (facts, notes)) in enumerate(zip(tiles, texts, strict=True)):
        row, column = divmod(at, _COLUMNS)
        axes = style.placed(figure, 0.08 + 1.78 * column, 0.78 + sum(heights[:row]), 1.66, 1.6)
        sides = [each.control, each] if each.control else [each]
        for place, side in enumerate(sides):
            own = axes.inset_axes((place / 2, 0.25, 0.5, 0.5)) if each.control else axes
            _draw_tile(own, side, index.views(each.entry, resolution))
        style.frameless(axes)
        axes.set_title(style.shorten(each.entry.path, 24), pad=3, **style.literal())
        below = {"transform": axes.transAxes, "va": "top", **style.literal(8)}
        axes.text(0, -0.03, facts, **below)
        after = "\n" * len(facts.splitlines())
        axes.text(0, -0.03, after + notes, color=style.WARNING, **below)
    if chart:
        top = 0.85 + sum(heights) if rows else 1.4
        _draw_buckets(style.placed(figure, 0.65, top, 8.2, 0.65), counts)
    return figure


def alert(index: PictureIndex, tiles: Sequence[Tile]) -> str:
    entries = index.entries | {each.entry.path: each.entry for each in tiles}
    blocking = [f"{e.path}: {'; '.join(e.problems)}" for e in entries.values() if e.blocks_training]
    heading = "Training cannot start or resume until you mend, exclude or remove:"
    return markup.words("div.tb-error", listed(heading, blocking, 5)) if blocking else ""


def dataset_cards(
    index: PictureIndex, tiles: Sequence[Tile], resolution: int | Size, cards: Sequence[str]
) -> str:
    """Returns what `dataset_figure` draws, as HTML, given the `card` of each tile."""
    title = f"{index.folder.name}: {summary(index)}"
    hint = markup.words("p", _hint(tiles) if tiles else "Nothing matches")
    width = 190 if index.listing else 300 if any(each.control for each in tiles) else 150
    return gallery.cards(title, cards, width) + hint + _bucket_bars(index, resolution)


def card(each: Tile, views: Sequence[View], controls: str, remarks: Sequence[str]) -> str:
    """Returns a file's HTML. Any `controls` take the place of its caption."""
    entry, shown = each.entry, _with_frames(each, views)
    if each.control:
        sides = (markup.tag("div", side) for side in (_with_frames(each.control, views), shown))
        shown = markup.tag("div", *sides, style=_SIDE_BY_SIDE)
    facts, caption, cause = _words(each, views)
    return markup.tag(
        "div.tb-card" + ".tb-blocking" * entry.blocks_training,
        markup.tag("div", markup.words("div.tb-badge", "Blocks training") * entry.blocks_training),
        markup.words("b", entry.path),
        shown,
        markup.tag("div.tb-text.tb-hint", markup.escape(facts)),
        markup.tag("div", controls or markup.words("div.tb-text", caption)),
        markup.words("div.tb-text.tb-warning", "; ".join(filter(None, [cause, *remarks]))),
    )


def _with_frames(each: Tile, views: Sequence[View]) -> str:
    if each.picture is None:
        return markup.words("div.tb-missing", "no picture")
    height, width = each.picture.shape[:2]
    picture, boxes = _framed(each, views)
    places = (
        f"left: {x / width:.1%}; top: {y / height:.1%}; "
        f"width: {w / width:.1%}; height: {h / height:.1%}"
        for x, y, w, h in sorted(boxes)
    )
    frames = (markup.tag("i", style=place) for place in places)
    return markup.tag("div.tb-cropped", gallery.picture(picture), *frames)


def _bucket_bars(index: PictureIndex, resolution: int | Size) -> str:
    if len(counts := index.buckets(resolution)) < 2:
        return ""
    rows = (
        markup.tag(
            "tr",
            markup.words("td", words(bucket, " × ")),
            markup.words("td.tb-number", f"{count:,}"),
            markup.tag(
                "td",
                markup.tag("div.tb-bar", style=f"width: {count / max(counts.values()):.1%}"),
                style="width: 65%",
            ),
        )
        for bucket, count in counts.items()
    )
    title = "Buckets, width × height: a batch comes from one, so a lone file fills its batch"
    return markup.words("h4", title) + markup.tag("table.tb-table", *rows)


def _hint(tiles: Sequence[Tile]) -> str:
    box = "box" if any(each.entry.is_clip for each in tiles) else "frame"
    pairs = " The control is on the left." * any(each.control for each in tiles)
    return f"A {box} is a crop; what is faded never reaches the model.{pairs}"


def _short_words(each: Tile, views: Sequence[View]) -> tuple[str, str]:
    facts, caption, cause = _words(each, views)
    cause = "BLOCKS TRAINING: " * each.entry.blocks_training + cause
    return f"{facts}\n{style.wrap(caption, 29, 3)}".strip(), style.wrap(cause, 29, 4)


def _words(each: Tile, views: Sequence[View]) -> tuple[str, str, str]:
    """Returns what to write under a picture: its facts, its caption and its problems."""
    entry, lines = each.entry, []
    if entry.size:
        lines.append(words(entry.size) + (f" → {words(views[0].size)}" if views else ""))
        if entry.frames:
            lines.append(f"{entry.frames:,} frames in {entry.seconds:.1f} s")
        if entry.frames and (windows := [*{view.window for view in views if view.window}]):
            noun = "windows" if len(windows) > 1 else "window"
            lines.append(f"→ {len(windows)} {noun} of {windows[0].frames} frames")
        if views and (gain := views[0].size[0] / views[0].box(entry.size)[2]) > 1.25:
            lines.append(f"enlarged {gain:.1f}×, so it blurs")
    if each.picture is not None and not each.is_original:
        lines.append("the run's crop; no original")
    if entry.held_out:
        lines.append("held out")
    if entry.is_model_written:
        lines.append("model-written caption")
    if entry.trained_with and not entry.caption:
        lines.append("no caption, so trained with")
    text = entry.trained_with or entry.caption
    is_left_out = entry.is_dropped and not entry.blocks_training
    cause = "Dropped: " * is_left_out + "; ".join(entry.problems)
    if entry.mark == EXCLUDED:
        cause = "; ".join(["Excluded", *entry.problems])
    return "\n".join(lines), f"“{text}”" if text else "", cause


def with_crops(picture: Pixels, views: Sequence[View]) -> Pixels:
    """Returns the picture, faded where no crop reaches."""
    height, width = picture.shape[:2]
    kept = np.zeros((height, width, 1), bool)
    for left, top, across, down in {view.box((width, height)) for view in views}:
        kept[round(top) : round(top + down), round(left) : round(left + across)] = True
    return np.where(kept, picture, picture // 3 + 170)


def _framed(each: Tile, views: Sequence[View]) -> tuple[Pixels, set[tuple[float, ...]]]:
    """Returns the picture, faded where it is not trained on, and the boxes of its crops."""
    assert each.picture is not None
    height, width = each.picture.shape[:2]
    cropped = views if each.is_original else ()
    is_whole = not cropped and not each.entry.is_dropped
    picture = each.picture if is_whole else with_crops(each.picture, cropped)
    return picture, {view.box((width, height)) for view in cropped}


def _draw_tile(axes: Axes, each: Tile, views: Sequence[View]) -> None:
    style.frameless(axes)
    axes.set(xlim=(-0.5, 0.5), ylim=(0.48, -0.48), autoscale_on=False)
    if each.picture is None:
        axes.set_facecolor("#EEEEEE")
        axes.text(0, 0, "no picture", ha="center", va="center", color="#555555")
        return
    height, width = each.picture.shape[:2]
    picture, boxes = _framed(each, views)
    style.show(axes, picture, 0, 0)
    unit = 0.96 / max(width, height)
    for left, top, across, down in boxes:
        corner = (left - width / 2) * unit, (top - height / 2) * unit
        frame = Rectangle(corner, across * unit, down * unit, fill=False, clip_on=False)
        axes.add_patch(frame).set(edgecolor=style.BLUE, linewidth=1.5)


def _draw_buckets(axes: Axes, counts: dict[tuple[int, ...], int]) -> None:
    is_video = len(next(iter(counts))) == 3
    is_crowded = len(counts) > (10 if is_video else 12)
    names = [words(bucket, "\n" if is_crowded else "×", "\n") for bucket in counts]
    axes.bar_label(axes.bar(names, list(counts.values()), 0.6, color=style.BLUE), fontsize=8)
    noun = "file" if is_video else "picture"
    style.chart(
        axes, f"Buckets: a batch comes from one, so a lone {noun} fills its batch", "", f"{noun}s"
    )
    axes.set(xlim=(-0.6, max(len(counts), 8) - 0.4), ylim=(0, 1.35 * max(counts.values())))
    axes.set_xlabel("width × height", labelpad=1, fontsize=9)
    axes.set_yticks([])
    axes.tick_params(labelsize=7 if is_crowded else 8)
    axes.grid(False)


def findings_figure(findings: Findings) -> Figure:
    """Draws the first pictures of a checked folder, as they will be read."""
    items = [item for item in findings.items if not item.notes][:_MOST_CHECKED]
    rows = math.ceil(len(items) / 6)
    captions = [style.wrap(item.caption or "", 19, 3) for item in items]
    longest = max((len(each.splitlines()) for each in captions), default=0)
    lines = longest + any(item.frames for item in items)
    figure = style.figure(0.4 + (1.95 + 0.17 * lines) * rows)
    part = f" (first {len(items)} shown)" if len(items) < len(findings.items) else ""
    style.heading(figure, style.shorten(repr(findings).partition("\n")[0] + part, 90))
    for index, (item, caption) in enumerate(zip(items, captions, strict=True)):
        axes = figure.add_subplot(rows, 6, index + 1)
        style.frameless(axes)
        axes.set_title(style.shorten(item.path, 18), **style.literal())
        length = f"\n{item.frames:,} frames, {item.seconds:.1f} s" if item.frames else ""
        axes.set_xlabel(
            f"{item.width} × {item.height}{length}\n{caption}".strip(), **style.literal()
        )
        shown = tile(Entry(item.path, file=item.file, is_clip=bool(item.frames))).picture
        if shown is not None:  # or it has changed since the check, and its frame stays empty
            axes.imshow(shown)
    return figure


_MAP_AXES = "their largest difference", "their second largest difference"
_MAP_TITLE = "Map: pictures that look alike lie close, and a framed one is flagged"
_MOST_PICTURES, _MOST_DOTS = 48, 3000


class _Spot(NamedTuple):
    path: str
    column: float
    row: float
    flag: str
    picture: Pixels | None  # or it is a dot


def _spots(files: Mapping[str, DataFile], looks: Mapping[str, Look]) -> tuple[list[_Spot], int]:
    """Returns the spots, and the columns of a grid that has half as many rows. Each picture takes
    the free cell that is nearest its place, so that none hides another."""
    flagged = sorted(
        (name for name in looks if _flag(looks[name])), key=lambda n: looks[n].likeness
    )
    every = list(looks)
    some, many = ([every[at] for at in spread(len(every), n)] for n in (_MOST_PICTURES, _MOST_DOTS))
    order = list(dict.fromkeys([*flagged[: _MOST_PICTURES // 2], *some, *flagged, *many]))
    rows = min(max(math.ceil(math.sqrt(len(every))), 4), 7)
    free, spots = {(x, y) for x in range(2 * rows) for y in range(rows)}, []
    for at, name in enumerate(order[:_MOST_DOTS]):
        file, picture = files[name], None
        x, y = np.multiply(looks[name].place, (2 * rows - 1, rows - 1)).tolist()
        if at < _MOST_PICTURES:
            x, y = min((math.dist(cell, (x, y)), cell) for cell in free)[1]
            free.remove((x, y))
            picture = tile(Entry(name, file=file.file, is_clip=bool(file.frames))).picture
        spots.append(_Spot(name, x, y, _flag(looks[name]), picture))
    return spots, 2 * rows


def _flag(look: Look) -> str:
    flags = {"unlike the rest": look.outlier, "blurred": look.blurred, "copy": look.copy_of}
    return ", ".join(flag for flag, holds in flags.items() if holds)


def map_figure(files: Mapping[str, DataFile], looks: Mapping[str, Look]) -> Figure:
    spots, columns = _spots(files, looks)
    figure = style.figure(5)
    axes = figure.add_subplot()
    for spot in spots:
        if spot.picture is None:
            continue
        style.show(axes, spot.picture, spot.column, spot.row, 0.9)
        if spot.flag:
            frame = Rectangle((spot.column - 0.47, spot.row - 0.47), 0.94, 0.94, fill=False)
            axes.add_patch(frame).set(edgecolor=style.VERMILION, linewidth=2)
            look = {"ha": "center", "va": "bottom", "color": "white", **style.literal(7)}
            box = {"facecolor": style.WARNING, "pad": 1, "linewidth": 0}
            axes.text(spot.column, spot.row + 0.45, style.wrap(spot.flag, 15, 2), bbox=box, **look)
    if dots := [spot for spot in spots if spot.picture is None]:
        colours = [style.VERMILION if spot.flag else style.GREY for spot in dots]
        axes.scatter([s.column for s in dots], [s.row for s in dots], 6, colours, zorder=-1)
    style.chart(axes, _MAP_TITLE, *_MAP_AXES)
    axes.set(xlim=(-0.55, columns - 0.45), ylim=(columns / 2 - 0.45, -0.55), xticks=[], yticks=[])
    return figure


def map_html(files: Mapping[str, DataFile], looks: Mapping[str, Look], control: str) -> str:
    """Returns what `map_figure` draws. A click puts a picture's name into `control`."""
    spots, columns = _spots(files, looks)
    shown = (
        markup.tag(
            "button.tb-spot" + ".tb-dot" * (spot.picture is None) + ".tb-odd" * bool(spot.flag),
            "" if spot.picture is None else gallery.picture(spot.picture, 160),
            "" if spot.picture is None else markup.words("span.tb-badge", spot.flag),
            style=f"--x: {spot.column:.3f}; --y: {spot.row:.3f}",
            aria_label=f"Find {spot.path}",
            data_tip=f"{spot.path}\n{spot.flag}".strip(),
            data_name=control,
            data_value=spot.path,
        )
        for spot in reversed(spots)
    )
    title = markup.words("h4", f"{_MAP_TITLE}. Click one to find it")
    return title + markup.tag("div.tb-map", *shown, style=f"--columns: {columns}")
