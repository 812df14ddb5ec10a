"""What every figure shares."""

import io
import threading
import warnings
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

Panel = Figure | SubFigure

WIDTH = 9.0  # inches
# From the Okabe-Ito palette, which colour-blind readers can tell apart.
BLUE, VERMILION, GREY = "#0072B2", "#D55E00", "#B0B0B0"

# matplotlib is not thread-safe, and dashboards draw from threads.
_DRAWING = threading.Lock()
# A file name in a script that the font lacks shows as boxes. That needs no warning at each redraw.
warnings.filterwarnings("ignore", r"Glyph \d+ .*missing from font", module=r"tunebook\.views")


class Picture(Figure):
    """A Figure that shows itself in a notebook, without pyplot and its global state."""

    def _repr_png_(self) -> bytes:
        return png(self)


def figure(height: float) -> Figure:
    return Picture(figsize=(WIDTH, height), dpi=100, layout="constrained", facecolor="white")


def png(drawn: Figure) -> bytes:
    buffer = io.BytesIO()
    with _DRAWING:
        drawn.savefig(buffer, format="png", dpi=100, metadata={"Software": None})
    return buffer.getvalue()


def literal(size: float = 9) -> dict[str, Any]:
    """Text options under which a user's `$` is a dollar sign and not mathematics."""
    return {"parse_math": False, "usetex": False, "fontsize": size}


def heading(panel: Panel, text: str) -> None:
    panel.suptitle(text, x=0.005, horizontalalignment="left", fontweight="bold", **literal(10.5))


def shorten(text: str, most: int) -> str:
    """One line that keeps both ends, since file names differ at the end."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most // 2 - 1]}…{line[-(most // 2) :]}"


def frameless(axes: Axes) -> None:
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set_visible(False)


def nothing_yet(panel: Panel, text: str) -> None:
    panel.text(0.5, 0.45, text, ha="center", color="#666666", **literal(10))
