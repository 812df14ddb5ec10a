"""A list of named things with their thumbnails and numbers, for both a figure and a page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from tunebook.training.task import Pixels
from tunebook.views import style
from tunebook.views.gallery import Media
from tunebook.views.markup import flags, tag, words
from tunebook.views.style import Sheet

THUMBNAIL_SIDE = 256  # pixels, of which a click shows all
_THUMBNAIL, _PLOT, _LINE_KEY, _PADDING = 0.46, 3.4, 0.5, 0.03  # inches


@dataclass(frozen=True, eq=False)
class Row:
    name: str
    note: str = ""  # under the name
    text: str = ""  # under the note
    pictures: Sequence[Media] = ()
    result: str = ""  # in a column of its own
    value: float = 0  # on the table's axis
    interval: tuple[float, float] | None = None  # around the value; without one, that is a bar
    is_flagged: bool = False
    line: tuple[str, str] | None = None  # its colour and dashes, for a figure that has no legend
    tip: str = ""  # that a page shows when the pointer is on the interval
    controls: str = ""  # HTML for a page


@dataclass(frozen=True)
class Axis:
    label: str
    origin: float = 0  # which gets a line, and where bars start
    limits: tuple[float, float] | None = None  # by default they fit the rows
    is_log: bool = False
    tick_format: str = "{x:g}"


@dataclass(frozen=True, eq=False)
class Table:
    title: str
    rows: Sequence[Row]
    hint: str = ""
    axis: Axis | None = None  # along which the rows' values are plotted

    def html(self) -> str:
        lines = []
        if self.axis and self.rows:
            lines.append(tag("tr", tag("th", colspan=2), words("th", self.axis.label, colspan=2)))
        for row in self.rows:
            pictures = (picture.button(row.name) for picture in row.pictures)
            about = words("div.tb-flags", row.note) + words("div.tb-text", row.text)
            cells = [
                tag("td.tb-thumbnail", tag("div.tb-strip", *pictures)),
                tag("td", words("b", row.name), about, row.controls),
                tag("td.tb-number" + flags(warning=row.is_flagged), words("div", row.result)),
            ]
            if self.axis:
                cells.append(tag("td", self._plot_html(self.axis, row), style="width: 40%"))
            lines.append(tag("tr" + flags(flagged=row.is_flagged), *cells))
        table = tag("table.tb-table.tb-gallery", *lines)
        return words("h4", self.title) + words("p", self.hint) + table

    def figure(self) -> Figure:
        return style.stacked(self.draw)

    def draw(self, sheet: Sheet) -> None:
        sheet.heading(self.title, self.hint)
        if not self.rows:
            return
        pictures_left = sheet.LEFT + (_LINE_KEY if self.rows[0].line else 0)
        name_left = pictures_left + max(len(row.pictures) for row in self.rows) * (
            _THUMBNAIL + 0.05
        )
        longest = max(len(line) for row in self.rows for line in row.result.split("\n"))
        result_width = min(0.064 * longest + 0.1, 3)
        result_left = sheet.LEFT + sheet.WIDTH - result_width - (_PLOT if self.axis else 0)
        name_width = result_left - name_left - 0.1

        first_top, middles = sheet.top, []
        for row in self.rows:
            sheet.line(sheet.LEFT, sheet.WIDTH, sheet.top, "#DDDDDD", linewidth=0.6)
            top = bottom = sheet.top + _PADDING
            ink = style.WARNING if row.is_flagged else "black"
            note_ink = style.WARNING if row.is_flagged else style.QUIET
            name = style.shorten(row.name, style.letters(name_width, 9))
            bottom += sheet.text(name, name_left, bottom, name_width, 1, 9)
            bottom += sheet.text(row.note, name_left, bottom, name_width, 2, colour=note_ink)
            bottom += sheet.text(row.text, name_left, bottom, name_width, 3)
            result_height = sheet.text(row.result, result_left, top, result_width, 4, colour=ink)
            bottom = max(bottom, top + result_height)
            for at, picture in enumerate(row.pictures):
                assert not isinstance(picture.content, str)
                left = pictures_left + at * (_THUMBNAIL + 0.05)
                sheet.picture(picture.content, left, top, _THUMBNAIL, _THUMBNAIL)
                bottom = max(bottom, top + _THUMBNAIL)
            middles.append((top + bottom) / 2)
            if row.line:
                colour, dashes = row.line
                sheet.line(sheet.LEFT, _LINE_KEY - 0.1, middles[-1], colour, 2.5, dashes)
            sheet.top = bottom + _PADDING
        if self.axis:
            self._draw_plot(sheet, self.axis, first_top, middles)
        sheet.top += 0.1

    def _limits(self, axis: Axis) -> tuple[float, float]:
        if axis.limits:
            return axis.limits
        ends = [axis.origin, *(end for row in self.rows for end in row.interval or [row.value])]
        spare = 0.03 * (max(ends) - min(ends)) or 1
        return min(ends) - spare, max(ends) + spare

    def _plot_html(self, axis: Axis, row: Row) -> str:
        scale = math.log if axis.is_log else float
        start, end = map(scale, self._limits(axis))

        def share(value: float) -> float:
            return (scale(value) - start) / (end - start)

        if row.interval is None:
            low, high = sorted([share(axis.origin), share(row.value)])
            return tag("div.tb-bar", style=f"margin-left: {low:.1%}; width: {high - low:.1%}")
        low, high = row.interval
        places = {"origin": axis.origin, "low": low, "high": high, "value": row.value}
        marks = "; ".join(f"--{name}: {share(value):.1%}" for name, value in places.items())
        return tag("div.tb-interval", tag("i"), style=marks, data_tip=row.tip or None)

    def _draw_plot(self, sheet: Sheet, axis: Axis, top: float, middles: Sequence[float]) -> None:
        """Plots the values beside their rows, whose middles are at these heights on the sheet."""
        axes = sheet.axes(sheet.LEFT + sheet.WIDTH - _PLOT, top, _PLOT - 0.1, sheet.top - top)
        for y, row in zip(middles, self.rows, strict=True):
            colour = style.WARNING if row.is_flagged else style.BLUE
            if row.interval is None:
                axes.barh(y, row.value - axis.origin, 0.12, axis.origin, color=colour)
            else:
                axes.plot(row.interval, [y, y], color=colour)
                axes.plot(row.value, y, "D" if row.is_flagged else "o", color=colour)
        axes.axvline(axis.origin, color=style.GREY, zorder=1)
        style.chart(axes, "", "", "")
        low, high = self._limits(axis)
        if axis.is_log:
            axes.set_xscale("log")
            ticks = (1, 1.5, 2, 3, 5, 7) if high / low < 20 else (1, 3)
            axes.xaxis.set(major_locator=LogLocator(subs=ticks), minor_locator=NullLocator())
        else:
            axes.locator_params("x", nbins=5)
        axes.xaxis.set_major_formatter(StrMethodFormatter(axis.tick_format))
        axes.set(xlim=(low, high), ylim=(sheet.top, top), yticks=[], facecolor="none")
        axes.set_xlabel(axis.label, **style.literal(8))
        axes.spines["left"].set_visible(False)
        axes.tick_params(labelsize=8)
        sheet.top += 0.4


def thumbnail_of(shown: Pixels | Sequence[Pixels | str] | None) -> tuple[list[Media], str]:
    """Returns a row's picture and its text, for an example's picture or for all that it shows."""
    items = shown if isinstance(shown, Sequence) else [] if shown is None else [shown]
    pictures = [Media(item, THUMBNAIL_SIDE) for item in items if not isinstance(item, str)]
    return pictures[:1], style.shorten(" · ".join(i for i in items if isinstance(i, str)), 300)
