"""What every figure shares."""

import io
import logging
import re
import textwrap
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeVar

import matplotlib
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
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
    down, across = (side / 2 * own / max(picture.shape[:2]) for own in picture.shape[:2])
    extent = (x - across, x + across, y + down, y - down)
    is_enlarged = max(picture.shape[:2]) <= 96 * side / 0.96
    axes.imshow(picture, extent=extent, interpolation="nearest" if is_enlarged else None)


def cell(axes: Axes, content: Pixels | str, x: float, y: float, letters: int = 24) -> None:
    """Draws a picture, or a text of so many letters to a line, in the square around (x, y)."""
    if not isinstance(content, str):
        show(axes, content, x, y)
        return
    axes.set_aspect("equal")
    axes.add_patch(Rectangle((x - 0.48, y - 0.48), 0.96, 0.96, facecolor="#F3F3F3", linewidth=0))
    words = wrap(content, letters, round(letters * 0.38)) or "(empty)"
    axes.text(x - 0.45, y - 0.45, words, va="top", **literal(7.5))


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
    return "\n".join(found[:lines]) + "…" * (len(found) > lines)


def shorten(text: str, most: int) -> str:
    """Returns one line that keeps both ends, since file names differ at the end."""
    line = " ".join(printable(text).split())
    return line if len(line) <= most else f"{line[: most // 2 - 1]}…{line[-(most // 2) :]}"


def frameless(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def nothing_yet(panel: Panel, text: str) -> None:
    panel.text(0.5, 0.45, text, ha="center", color="#666666", **literal(10))
