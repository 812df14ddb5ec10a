"""A dataset's pictures with their crops, captions and problems, and a map on which those that
look alike lie near each other."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tunebook.data.buckets import View, words
from tunebook.data.data_file import DataFile, Size
from tunebook.data.folders import EXCLUDED
from tunebook.data.looks import Look
from tunebook.data.scan import file_counts
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.picture_index import (
    MOST_COMPARED,
    PictureIndex,
    Show,
    Source,
    Tile,
    read_tile,
)
from tunebook.errors import counted, listed
from tunebook.training.task import Pixels
from tunebook.views import gallery, markup, style, table
from tunebook.views.chart import spread
from tunebook.views.gallery import Card, Gallery, Media, Row
from tunebook.views.table import Axis, Table

PAGE = 15
_MOST_CHECKED = 18


def plot_pictures(
    source: Source, page: int, show: Show, search: str, resolution: int | Size
) -> Figure:
    index = PictureIndex(source)
    chosen = index.select(show, search, resolution)
    tiles = [read_tile(entry) for entry in style.paged(chosen, page, PAGE)]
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
    return f"{file_counts(index.count - moving, moving)}, {facts}{more}"


def dataset_figure(
    index: PictureIndex, tiles: Sequence[Tile], resolution: int | Size, where: str
) -> Figure:
    sheet = style.Sheet()
    dataset_gallery(index, tiles, resolution, where).draw(sheet)
    if buckets := buckets_table(index, resolution):
        buckets.draw(sheet)
    return sheet.finish()


def dataset_gallery(
    index: PictureIndex,
    tiles: Sequence[Tile],
    resolution: int | Size,
    where: str,
    extend: Callable[[Card, Entry], Card] = lambda card, entry: card,
) -> Gallery:
    """Returns a page of files. `where` says which page, and `extend` may add to a file's card."""
    cards = [extend(_card(tile, index.views(tile.entry, resolution)), tile.entry) for tile in tiles]
    outline = "box" if any(tile.entry.is_clip for tile in tiles) else "frame"
    hint = f"{where}. A {outline} is a crop; what is faded never reaches the model."
    width = 190 if any(card.controls for card in cards) else 160
    if most := max((len(tile.controls) for tile in tiles), default=0):
        place = "The control is on the left" if most == 1 else "The controls come first, in order"
        hint, width = f"{hint} {place}.", 145 * (most + 1)
    title = f"{index.folder.name}: {summary(index)}"
    return Gallery(
        title, [Row(cards)], hint if tiles else "Nothing matches", width, can_enlarge=False
    )


def buckets_table(index: PictureIndex, resolution: int | Size) -> Table | None:
    """Returns how many files each bucket has, if there are several buckets."""
    if len(counts := index.buckets(resolution)) < 2:
        return None
    rows = [
        table.Row(words(bucket, " × "), result=f"{count:,}", value=count)
        for bucket, count in counts.items()
    ]
    title = "Buckets, width × height: a batch comes from one, so a lone file fills its batch"
    return Table(title, rows, axis=Axis("files"))


def _card(tile: Tile, views: Sequence[View]) -> Card:
    entry = tile.entry
    caption = entry.trained_with or entry.caption
    problems = "; ".join(entry.problems)
    if entry.mark == EXCLUDED:
        problems = "; ".join(["Excluded", *entry.problems])
    elif entry.is_dropped and not entry.blocks_training:
        problems = f"Dropped: {problems}"
    # Only the first control is cropped with its picture.
    controls = [_cropped(each, () if slot else views) for slot, each in enumerate(tile.controls)]
    return Card(
        [*controls, _cropped(tile, views)],
        entry.path,
        _facts(tile, views),
        text=f"“{caption}”" if caption else "",
        warning=problems,
        badge="Blocks training" if entry.blocks_training else "",
    )


def _cropped(tile: Tile, views: Sequence[View]) -> Media:
    """Returns a tile's picture with the boxes of its crops, faded where it is not trained on."""
    if tile.picture is None:
        return Media("no picture" if tile.entry.file else "not a picture", is_missing=True)
    height, width = tile.picture.shape[:2]
    crops = views if tile.is_original else ()
    is_whole = not crops and not tile.entry.is_dropped
    picture = tile.picture if is_whole else with_crops(tile.picture, crops)
    return Media(picture, crops=sorted({view.box((width, height)) for view in crops}))


def _facts(tile: Tile, views: Sequence[View]) -> str:
    """Returns lines on a file's size, and on how it is used."""
    entry, lines = tile.entry, []
    if entry.size:
        lines.append(words(entry.size) + (f" → {words(views[0].size)}" if views else ""))
        if entry.frames:
            lines.append(f"{entry.frames:,} frames in {entry.seconds:.1f} s")
        if entry.frames and (windows := [*{view.window for view in views if view.window}]):
            lines.append(f"→ {counted(len(windows), 'window')} of {windows[0].frames} frames")
        if views and (gain := views[0].size[0] / views[0].box(entry.size)[2]) > 1.25:
            lines.append(f"enlarged {gain:.1f}×, so it blurs")
    if tile.picture is not None and not tile.is_original:
        lines.append("the run's crop; no original")
    if entry.held_out:
        lines.append("held out")
    if entry.is_model_written:
        lines.append("model-written caption")
    if entry.trained_with and not entry.caption:
        lines.append("no caption, so trained with")
    return "\n".join(lines)


def alert(index: PictureIndex, tiles: Sequence[Tile]) -> str:
    entries = index.entries | {tile.entry.path: tile.entry for tile in tiles}
    blocking = [f"{e.path}: {'; '.join(e.problems)}" for e in entries.values() if e.blocks_training]
    heading = "Training cannot start or resume until you mend, exclude or remove:"
    return markup.words("div.tb-error", listed(heading, blocking, 5)) if blocking else ""


def with_crops(picture: Pixels, views: Sequence[View]) -> Pixels:
    """Returns the picture, faded where no crop reaches."""
    height, width = picture.shape[:2]
    is_in_a_crop = np.zeros((height, width, 1), bool)
    for left, top, across, down in {view.box((width, height)) for view in views}:
        is_in_a_crop[round(top) : round(top + down), round(left) : round(left + across)] = True
    return np.where(is_in_a_crop, picture, picture // 3 + 170)


def check_figure(files: Sequence[DataFile], title: str) -> Figure:
    """Draws the first pictures of a checked folder, as they will be read."""
    items, cards = [item for item in files if not item.notes][:_MOST_CHECKED], []
    for item in items:
        facts = f"{item.width} × {item.height}"
        if item.frames:
            facts += f"\n{item.frames:,} frames, {item.seconds:.1f} s"
        # A file that has changed since the check may no longer have a picture.
        picture = _cropped(
            read_tile(Entry(item.path, file=item.file, is_clip=bool(item.frames))), ()
        )
        cards.append(Card([picture], item.path, facts, item.caption or ""))
    if len(items) < len(files):
        title += f" (first {len(items)} shown)"
    return Gallery(title, [Row(cards)], card_width=140).figure()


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
            picture = read_tile(Entry(name, file=file.file, is_clip=bool(file.frames))).picture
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
            "button.tb-spot" + markup.flags(dot=spot.picture is None, odd=spot.flag),
            "" if spot.picture is None else gallery.picture_html(spot.picture, 160),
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
