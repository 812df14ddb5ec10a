"""What every figure shares."""

import io
import textwrap
import threading
import warnings
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from tunebook.core.errors import TunebookError, printable
from tunebook.core.noise import Pixels

Panel = Figure | SubFigure
Item = TypeVar("Item")

WIDTH = 9.0  # inches
# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#B0B0B0"
PALETTE = (BLUE, VERMILION, "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
WARNING = "#B34700"  # vermilion, dark enough for small text

# matplotlib is not thread-safe, and dashboards draw from threads.
_DRAWING = threading.Lock()
# A file name in a script that the font lacks shows as boxes. That needs no warning at each redraw.
warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from font", module=r"tunebook\.views")


class Picture(Figure):
    """A Figure that shows itself in a notebook, without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        return png(self)


def figure(height: float, layout: Literal["constrained", "none"] = "constrained") -> Figure:
    """With layout "none", its axes are `placed`."""
    drawn = Picture(figsize=(WIDTH, height), dpi=100, facecolor="white")
    drawn.set_layout_engine(layout)
    return drawn


def placed(drawn: Figure, left: float, top: float, width: float, height: float) -> Axes:
    """In inches from the top left."""
    whole = drawn.get_figheight()
    return drawn.add_axes((left / WIDTH, 1 - (top + height) / whole, width / WIDTH, height / whole))


def png(drawn: Figure) -> bytes:
    buffer = io.BytesIO()
    with _DRAWING:
        drawn.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return buffer.getvalue()


def literal(size: float = 9) -> dict[str, Any]:
    """Text options under which a user's `$` is a dollar sign and not mathematics."""
    return {"parse_math": False, "usetex": False, "fontsize": size}


def heading(panel: Panel, text: str) -> None:
    title = panel.suptitle(text, x=0.005, ha="left", fontweight="bold", **literal(10.5))
    if isinstance(panel, Figure) and not panel.get_constrained_layout():
        title.set_y(1 - 0.06 / panel.get_figheight())


def subheading(drawn: Figure, text: str) -> None:
    """For a figure without a layout."""
    note(drawn, 0.42, text)


def note(drawn: Figure, top: float, text: str, color: str = "black") -> None:
    drawn.text(0.005, 1 - top / drawn.get_figheight(), text, color=color, **literal())


def from_zero(axes: Axes, room: float) -> None:
    """Show zero, and leave room above for a legend. A Keras loss may be negative."""
    low, high = min(axes.dataLim.y0, 0), max(axes.dataLim.y1, 0)
    axes.set_ylim(1.05 * low, low + room * (high - low) or 1)


def chart(axes: Axes, title: str, xlabel: str, ylabel: str) -> None:
    axes.set_title(title, loc="left", fontweight="bold", **literal(10.5))
    axes.set(xlabel=xlabel, ylabel=ylabel)
    if xlabel.startswith(("step", "index")):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def legend(axes: Axes) -> None:
    """One whose labels may hold a user's text."""
    for label in axes.legend(frameon=False).get_texts():
        label.set(**literal())


def show(axes: Axes, picture: Pixels, x: float, y: float, side: float = 0.96) -> None:
    """Draw in the square around (x, y). Small pictures keep their hard pixels."""
    down, across = (side / 2 * own / max(picture.shape[:2]) for own in picture.shape[:2])
    extent = (x - across, x + across, y + down, y - down)
    is_enlarged = max(picture.shape[:2]) <= 96 * side / 0.96
    axes.imshow(picture, extent=extent, interpolation="nearest" if is_enlarged else None)


def page_count(count: int, size: int) -> int:
    return max(-(-count // size), 1)


def paged(items: Sequence[Item], page: int, size: int) -> Sequence[Item]:
    """Pages start at 1."""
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
    """One line that keeps both ends, since file names differ at the end."""
    line = " ".join(printable(text).split())
    return line if len(line) <= most else f"{line[: most // 2 - 1]}…{line[-(most // 2) :]}"


def frameless(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def nothing_yet(panel: Panel, text: str) -> None:
    panel.text(0.5, 0.45, text, ha="center", color="#666666", **literal(10))
