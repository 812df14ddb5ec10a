"""What will the model be shown, and will it fit?"""

import numpy as np
from matplotlib.figure import Figure

from tunebook.data import images
from tunebook.data.folders import finder
from tunebook.data.plan import Forecast, amount
from tunebook.views import style

_MOST_BUCKETS, _COLUMNS = 6, 8


def plan_figure(plan: Forecast) -> Figure:
    heights = [0.45 + min(len(plan.buckets), _MOST_BUCKETS), 1.1 + 0.32 * len(plan.needs)]
    figure = style.figure(sum(heights))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    _draw_buckets(figure.add_subfigure(grid[0]), plan)
    _draw_memory(figure.add_subfigure(grid[1]), plan)
    return figure


def _draw_buckets(panel: style.Panel, plan: Forecast) -> None:
    fullest = sorted(plan.buckets, key=lambda size: -len(plan.buckets[size]))[:_MOST_BUCKETS]
    part = f" (fullest {len(fullest)} of {len(plan.buckets)})" * (len(fullest) < len(plan.buckets))
    style.heading(panel, f"Buckets{part}: a batch comes from one row, cropped as shown")
    axes, find = panel.subplots(), finder(plan.folder)
    for y, size in enumerate(fullest):
        scale = min(1, 160 / max(size))
        small = max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)
        for x, path in enumerate(plan.buckets[size][:_COLUMNS]):
            try:
                raw, _ = images.read_bytes(find(path))
                style.show(axes, images.crop(images.decode(raw, at_least=160)[0], small), x, y)
            except ValueError:
                continue  # changed since the plan was made
    style.frameless(axes)
    axes.set(xlim=(-0.5, _COLUMNS - 0.5), ylim=(len(fullest) - 0.5, -0.5), anchor="W")
    counts = (len(plan.buckets[size]) for size in fullest)
    labels = [
        f"{width} × {height}\n{count:,} picture{'s' * (count > 1)}"
        for (width, height), count in zip(fullest, counts, strict=True)
    ]
    axes.set_yticks(range(len(fullest)), labels, fontsize=9)
    axes.tick_params(length=0)


def _draw_memory(panel: style.Panel, plan: Forecast) -> None:
    peak = max(plan.memory.values())
    verdict = "fits" if peak <= plan.available else "does not fit"
    style.heading(
        panel,
        f"Memory for {style.shorten(plan.model, 28)}: about {amount(peak)} at the peak, which "
        f"{verdict} in {amount(plan.available)}",
    )
    unit, name = (1e9, "GB") if peak >= 1e9 else (1e6, "MB")
    weights, working = np.array([(n.weights, n.working) for n in plan.needs.values()]).T / unit
    axes = panel.subplots()
    axes.barh(list(plan.needs), weights, color=style.BLUE, label="weights")
    bars = axes.barh(list(plan.needs), working, left=weights, color=style.GREY, label="working")
    axes.bar_label(bars, [amount(total) for total in plan.memory.values()], padding=4, fontsize=9)
    is_near = plan.available < 4 * peak
    if is_near:
        axes.axvline(plan.available / unit, color=style.VERMILION, label=plan.device)
    axes.set_xlim(0, 1.15 * max(peak, plan.available * is_near) / unit)
    axes.set_xlabel(f"estimated {name}; one stage runs at a time")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
