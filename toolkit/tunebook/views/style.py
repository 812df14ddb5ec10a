"""What every figure shares."""

import io
import logging
import re
import textwrap
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from tunebook.errors import TunebookError, printable
from tunebook.training.task import Pixels

Panel = Figure | SubFigure
Item = TypeVar("Item")

WIDTH = 9.0  # inches
# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#B0B0B0"
PALETTE = (BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
WARNING = "#B34700"  # vermilion, dark enough for small text
QUIET = "#555555"

_CJK = re.compile(
    "Noto Sans (CJK|SC|TC|JP|KR)|Source Han Sans|WenQuanYi|Droid Sans Fallback|IPA.*Gothic|"
    "Arial Unicode|Hiragino Sans GB|PingFang|Nanum ?Gothic"
)

# matplotlib is not thread-safe, and dashboards draw from threads.
_DRAWING = threading.Lock()
# A file name in a script that no font has shows as boxes. That needs no warning at each redraw.
warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from font", module=r"tunebook\.views")
# Nor does a fallback font that has no bold.
logging.getLogger("matplotlib.font_manager").addFilter(
    lambda said: not _CJK.search(said.getMessage())
)
_CODE_COLUMNS = 120


class Picture(Figure):
    """A Figure that shows itself in a notebook, without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        return png(self)


def figure(height: float, layout: Literal["constrained", "none"] = "constrained") -> Figure:
    """Returns an empty figure. With layout "none", its axes are `placed`."""
    drawn = Picture(figsize=(WIDTH, height), dpi=100, facecolor="white")
    drawn.set_layout_engine(layout)
    return drawn


def placed(drawn: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """Adds axes at so many inches from the top left."""
    whole = drawn.get_figheight()
    return drawn.add_axes((left / WIDTH, 1 - (top + height) / whole, width / WIDTH, height / whole))


class Sheet:
    """A figure that is drawn from the top down, in inches, and is as tall as what it holds. `top`
    is where the next part starts."""

    LEFT, WIDTH = 0.1, WIDTH - 0.2  # of the space between the margins

    def __init__(self) -> None:
        self.top = 0.0
        self._figure = figure(1, layout="none")
        # One axes holds every picture and text: an axes for each draws several times slower.
        self._canvas = self._figure.add_axes((0, 0, 1, 1), autoscale_on=False)
        self._canvas.set_axis_off()
        self._places: dict[Axes, tuple[float, float, float, float]] = {}

    def heading(self, text: str, hint: str = "") -> None:
        self.top += 0.08
        title = "\n".join(wrap(line, 98, 2) for line in text.splitlines())
        self._canvas.text(self.LEFT, self.top, title, va="top", weight="bold", **literal(10.5))
        self.top += 0.18 * (title.count("\n") + 1) + 0.02
        self.paragraph(hint)
        self.top += 0.07

    def paragraph(self, text: str, colour: str = "black") -> None:
        self.top += self.text(text, self.LEFT, self.top, self.WIDTH, 8, 9, colour)

    def code(self, line: str, colour: str) -> None:
        """Writes one line with its indentation."""
        shown = printable(line.expandtabs(4))
        shown = shown if len(shown) <= _CODE_COLUMNS else f"{shown[: _CODE_COLUMNS - 1]}…"
        look = literal(8)
        look["fontfamily"] = ["DejaVu Sans Mono", *look["fontfamily"]]
        self._canvas.text(self.LEFT, self.top, shown, va="top", color=colour, **look)
        self.top += 0.15

    def text(
        self,
        text: str,
        left: float,
        top: float,
        width: float,
        most_lines: int,
        size: float = 8,
        colour: str = "black",
        is_centred: bool = False,
    ) -> float:
        """Writes a text that is wrapped to this width, and returns the height that it took."""
        room = letters(width, size)
        wrapped = (wrap(line, room, most_lines) for line in text.splitlines())
        if not (lines := "\n".join(wrapped).splitlines()):
            return 0
        shown = "\n".join(lines[:most_lines]) + ("…" if len(lines) > most_lines else "")
        x, side = (left + width / 2, "center") if is_centred else (left, "left")
        self._canvas.text(x, top + 0.02, shown, va="top", ha=side, color=colour, **literal(size))
        return min(len(lines), most_lines) * size / 60 + 0.04

    def picture(
        self, pixels: Pixels, left: float, top: float, most_width: float, most_height: float
    ) -> tuple[float, float]:
        """Draws a picture as large as fits, and returns its width and height. Small pictures keep
        their hard pixels."""
        scale = min(most_width / pixels.shape[1], most_height / pixels.shape[0])
        width, height = scale * pixels.shape[1], scale * pixels.shape[0]
        self._canvas.imshow(
            pixels,
            aspect="auto",
            extent=(left, left + width, top + height, top),
            interpolation="nearest" if scale * self._figure.dpi >= 1 else None,
        )
        return width, height

    def frame(
        self,
        left: float,
        top: float,
        width: float,
        height: float,
        colour: str,
        is_filled: bool = False,
    ) -> None:
        box = Rectangle((left, top), width, height, fill=is_filled, color=colour, linewidth=1.5)
        self._canvas.add_artist(box)

    def line(
        self, left: float, width: float, y: float, colour: str, linewidth: float, dashes: str = "-"
    ) -> None:
        line = Line2D([left, left + width], [y, y], color=colour, linewidth=linewidth)
        self._canvas.add_artist(line).set(linestyle=dashes)

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        axes = self._figure.add_axes((0, 0, 1, 1))
        self._places[axes] = left, top, width, height
        return axes

    def finish(self) -> Figure:
        whole = self.top + 0.05
        self._figure.set_figheight(whole)
        self._canvas.set(xlim=(0, WIDTH), ylim=(whole, 0))
        for axes, (left, top, width, height) in self._places.items():
            bottom = whole - top - height
            axes.set_position((left / WIDTH, bottom / whole, width / WIDTH, height / whole))
        return self._figure


def stacked(*parts: Callable[[Sheet], None]) -> Figure:
    """Returns a figure in which these functions have drawn, one under another."""
    sheet = Sheet()
    for draw in parts:
        draw(sheet)
    return sheet.finish()


def letters(inches: float, size: float) -> int:
    """Returns about how many letters of this size, in points, fit on a line."""
    return max(int(inches * 132 / size), 4)


def png(drawn: Figure) -> bytes:
    buffer = io.BytesIO()
    with _DRAWING:
        drawn.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return buffer.getvalue()


def literal(size: float = 9) -> dict[str, Any]:
    """Returns text options under which a user's `$` is a dollar sign and not mathematics."""
    families = [*matplotlib.rcParams["font.family"], *_cjk_fonts()]
    return {"parse_math": False, "usetex": False, "fontsize": size, "fontfamily": families}


@cache
def _cjk_fonts() -> list[str]:
    """Returns installed fonts for Chinese, Japanese and Korean, which matplotlib's own lacks."""
    manager = font_manager.fontManager
    # matplotlib lists the system's fonts once, and so misses any that were installed later.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in manager.ttflist}:
        with suppress(OSError, RuntimeError):
            manager.addfont(path)
    usual = {font.name for font in manager.ttflist if font.weight == 400}
    return sorted(filter(_CJK.search, usual))[:4]


def heading(panel: Panel, text: str) -> None:
    title = panel.suptitle(text, x=0.005, ha="left", fontweight="bold", **literal(10.5))
    if isinstance(panel, Figure) and not panel.get_constrained_layout():
        title.set_y(1 - 0.06 / panel.get_figheight())


def subheading(drawn: Figure, text: str) -> None:
    """Writes a line under the heading of a figure that has no layout."""
    note(drawn, 0.42, text)


def note(drawn: Figure, top: float, text: str, color: str = "black") -> None:
    drawn.text(0.005, 1 - top / drawn.get_figheight(), text, color=color, **literal())


def chart(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold", **literal(10.5))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if xlabel.startswith(("step", "index")):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def legend(axes: Axes, **options: Any) -> None:
    """Adds a legend whose labels may hold a user's text."""
    for label in axes.legend(frameon=False, fontsize=9, **options).get_texts():
        label.set(**literal())


def show(axes: Axes, picture: Pixels, x: float, y: float, side: float = 0.96) -> None:
    """Draws in the square around (x, y). Small pictures keep their hard pixels."""
    down, across = (side / 2 * length / max(picture.shape[:2]) for length in picture.shape[:2])
    extent = (x - across, x + across, y + down, y - down)
    is_enlarged = max(picture.shape[:2]) <= 96 * side / 0.96
    axes.imshow(picture, extent=extent, interpolation="nearest" if is_enlarged else None)


def page_count(count: int, size: int) -> int:
    return max(-(-count // size), 1)


def paged(items: Sequence[Item], page: int, size: int) -> Sequence[Item]:
    """Returns the items of a page. Pages start at 1."""
    if page not in range(1, (last := page_count(len(items), size)) + 1):
        raise TunebookError(f"there is no page {page}; the pages are 1 to {last:,}")
    return items[(int(page) - 1) * size : int(page) * size]


def page_words(items: Sequence[object], page: int, size: int) -> str:
    return f"Page {page:,} of {page_count(len(items), size):,}"


def wrap(text: str, width: int, lines: int) -> str:
    words = " ".join(printable(text[: 4 * width * lines]).split())
    found = textwrap.wrap(words, width)
    return "\n".join(found[:lines]) + ("…" if len(found) > lines else "")


def shorten(text: str, most: int) -> str:
    """Returns one line that keeps both ends, since file names differ at the end."""
    line = " ".join(printable(text).split())
    return line if len(line) <= most else f"{line[: most // 2 - 1]}…{line[-(most // 2) :]}"


def frameless(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def nothing_yet(panel: Panel, text: str) -> None:
    panel.text(0.5, 0.45, text, ha="center", color="#666666", **literal(10))
