"""What a step's gradient is made of."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tunebook.training.streams import Floats
from tunebook.views import style

_MOST_BARS = 12


def moment_figure(
    step: int, examples: Sequence[str], losses: Floats, norms: Floats, layers: Mapping[str, float]
) -> Figure:
    figure = style.figure(1.3 + 0.22 * min(max(len(examples), len(layers)), _MOST_BARS))
    style.heading(figure, f"Before step {step:,}: the longest bars pull hardest on the weights")
    left, right = figure.subplots(1, 2)
    rows = zip(examples, losses, strict=True)
    named = [f"{style.shorten(name, 22)}, loss {loss:.3g}" for name, loss in rows]
    _bars(left, "By example", named, norms)
    short = [name if len(name) <= 42 else f"…{name[-41:]}" for name in layers]
    _bars(right, "By layer", short, np.array(list(layers.values()), np.float32))
    return figure


def _bars(axes: Axes, title: str, names: Sequence[str], norms: Floats) -> None:
    is_bad = ~np.isfinite(norms)
    order = np.argsort(-np.where(is_bad, np.inf, norms), kind="stable")[:_MOST_BARS]
    bars = axes.barh(range(len(order)), np.where(is_bad, 0, norms)[order], color=style.BLUE)
    axes.bar_label(bars, ["not finite" * int(is_bad[at]) for at in order], color=style.WARNING)
    part = f": the largest {len(order)} of {len(norms):,}" * (len(order) < len(norms))
    style.chart(axes, title + part, "norm of the gradient", "")
    axes.set_yticks(range(len(order)), [names[at] for at in order], **style.literal(8))
    axes.set(ylim=(max(len(order), 4) - 0.5, -0.5), xlim=(0, None))
