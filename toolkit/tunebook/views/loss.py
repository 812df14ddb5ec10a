"""Is it learning?"""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from tunebook.store.reader import RunReader
from tunebook.views import style

HEIGHT = 3.0
_MOST_POINTS = 2000


def plot_loss(run: RunReader) -> Figure:
    """Loss on fixed noise, which shows progress, beside training loss, which mostly does not."""
    figure = style.figure(HEIGHT)
    draw_loss(figure, run)
    return figure


def draw_loss(panel: style.Panel, run: RunReader) -> None:
    fixed, training = panel.subplots(1, 2)
    _draw_fixed(fixed, run)
    _draw_training(training, run)
    total = run.config.steps or 1
    for axes in (fixed, training):
        axes.set(xlabel="step", ylabel="mean squared error", xlim=(-0.02 * total, 1.02 * total))
        axes.set_ylim(bottom=0, top=1.08 * axes.get_ylim()[1])
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 2.5, 5, 10]))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)


def _draw_fixed(axes: Axes, run: RunReader) -> None:
    axes.set_title("Loss on fixed noise: falling means learning", loc="left", **_TITLE)
    curves = (
        ("training pictures", run.fixed_loss(), style.BLUE, "o"),
        ("held-out pictures", run.held_out_loss(), style.VERMILION, "s"),
    )
    for name, curve, colour, marker in curves:
        if curve:
            steps, losses = np.array(list(curve)), np.array(list(curve.values()))
            change = f" ({losses[-1] / losses[0] - 1:+.0%})" if len(curve) > 1 and losses[0] else ""
            axes.plot(
                *decimate(steps, losses),
                color=colour,
                marker=marker if len(curve) < 60 else "",
                markersize=4,
                label=f"{name}: {losses[-1]:.3g}{change}",
            )
    if axes.lines:
        axes.legend(loc="lower left", frameon=False, fontsize=9)


def _draw_training(axes: Axes, run: RunReader) -> None:
    axes.set_title("Training loss: mostly timestep noise", loc="left", **_TITLE)
    metrics = run.metrics()
    steps, losses = metrics["step"], metrics["loss"]
    if len(steps):
        window = max(20, len(steps) // 50)
        mean = trailing_mean(losses, window)
        axes.plot(*decimate(steps, losses), color=style.GREY, linewidth=0.8, label="each step")
        axes.plot(*decimate(steps, mean), color=style.BLUE, label=f"mean of the last {window}")
        axes.set_ylim(top=1.1 * float(losses.max()) or None)  # room for the legend
        axes.legend(loc="upper right", frameon=False, fontsize=9, ncols=2)


_TITLE: dict[str, Any] = {"fontsize": 10.5, "fontweight": "bold"}


def trailing_mean(values: NDArray[Any], window: int) -> NDArray[Any]:
    sums = np.concatenate([[0], np.cumsum(values)])
    ends = np.arange(1, len(sums))
    starts = np.maximum(ends - window, 0)
    return np.asarray((sums[ends] - sums[starts]) / (ends - starts))


def decimate(steps: NDArray[Any], values: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The lowest and highest point of each stretch: the same picture, with every spike, sooner."""
    if len(values) <= _MOST_POINTS:
        return steps, values
    width = -(-2 * len(values) // _MOST_POINTS)
    rows = np.pad(values, (0, -len(values) % width), mode="edge").reshape(-1, width)
    starts = np.arange(len(rows)) * width
    kept = np.unique([*(starts + rows.argmin(1)), *(starts + rows.argmax(1)), 0, len(values) - 1])
    return steps[kept], values[kept]
