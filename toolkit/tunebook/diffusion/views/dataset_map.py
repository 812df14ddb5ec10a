"""A map of a folder, on which pictures that look alike lie near each other."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tunebook.data.data_file import DataFile
from tunebook.data.looks import Look
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.picture_index import tile
from tunebook.training.task import Pixels
from tunebook.views import gallery, style
from tunebook.views.curves import spread
from tunebook.views.markup import tag, words

AXES = "their largest difference", "their second largest difference"
TITLE = "Map: pictures that look alike lie close, and a framed one is flagged"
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
    style.chart(axes, TITLE, *AXES)
    axes.set(xlim=(-0.55, columns - 0.45), ylim=(columns / 2 - 0.45, -0.55), xticks=[], yticks=[])
    return figure


def map_html(files: Mapping[str, DataFile], looks: Mapping[str, Look], control: str) -> str:
    """Returns what `map_figure` draws. A click puts a picture's name into `control`."""
    spots, columns = _spots(files, looks)
    shown = (
        tag(
            "button.tb-spot" + ".tb-dot" * (spot.picture is None) + ".tb-odd" * bool(spot.flag),
            "" if spot.picture is None else gallery.picture(spot.picture, 160),
            "" if spot.picture is None else words("span.tb-badge", spot.flag),
            style=f"--x: {spot.column:.3f}; --y: {spot.row:.3f}",
            aria_label=f"Find {spot.path}",
            data_tip=f"{spot.path}\n{spot.flag}".strip(),
            data_name=control,
            data_value=spot.path,
        )
        for spot in reversed(spots)
    )
    title = words("h4", f"{TITLE}. Click one to find it")
    return title + tag("div.tb-map", *shown, style=f"--columns: {columns}")
