"""The figure of a plan: its buckets, and the memory that each stage needs."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from matplotlib.figure import Figure

from tunebook.data import clips, images
from tunebook.data.buckets import words
from tunebook.data.scan import file_counts
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.plan import Plan
from tunebook.diffusion.views.clips import preview_clip
from tunebook.errors import TunebookError, amount
from tunebook.training.task import Pixels
from tunebook.views import style
from tunebook.views.chart import spread
from tunebook.views.markup import with_notes

_MOST_BUCKETS, _COLUMNS = 6, 8


def plan_html(plan: Plan) -> str:
    return with_notes(plan_figure(plan), "The buckets and the memory needed", plan.notes)


def plan_figure(plan: Plan) -> Figure:
    heights = [0.45 + min(len(plan.buckets), _MOST_BUCKETS), 1.1 + 0.32 * len(plan.needs)]
    figure = style.figure(sum(heights))
    grid = figure.add_gridspec(2, 1, height_ratios=heights)
    _draw_buckets(figure.add_subfigure(grid[0]), plan)
    _draw_memory(figure.add_subfigure(grid[1]), plan)
    return figure


def _draw_buckets(panel: style.Panel, plan: Plan) -> None:
    fullest = sorted(plan.buckets, key=lambda size: -len(plan.buckets[size]))[:_MOST_BUCKETS]
    total = len(plan.buckets)
    part = f" (fullest {len(fullest)} of {total})" if len(fullest) < total else ""
    style.heading(
        panel, f"Buckets, width × height{part}: a batch comes from one row, cropped as shown"
    )
    axes, entries = panel.subplots(), plan.planned
    for y, bucket in enumerate(fullest):
        with suppress(ValueError, TunebookError):  # changed since the plan was made
            for x, picture in enumerate(_row([entries[path] for path in plan.buckets[bucket]])):
                style.show(axes, picture, x, y)
    style.frameless(axes)
    axes.set(xlim=(-0.5, _COLUMNS - 0.5), ylim=(len(fullest) - 0.5, -0.5), anchor="W")
    labels = []
    for bucket in fullest:
        moving = sum(entries[path].is_clip for path in plan.buckets[bucket])
        size = words(bucket, " × ", "\n")
        labels.append(f"{size}\n{file_counts(len(plan.buckets[bucket]) - moving, moving)}")
    axes.set_yticks(range(len(fullest)), labels, fontsize=9)
    axes.tick_params(length=0)


def _row(entries: Sequence[Entry]) -> Iterator[Pixels]:
    """Yields the first pictures of a bucket, or frames of its first clip."""
    for entry in entries[:_COLUMNS]:
        assert entry.file
        if not entry.is_clip:
            picture, _ = images.decode(images.read_bytes(entry.file)[0], at_least=160)
            yield images.crop(picture, clips.size_within(entry.views[0].size, 160))
        elif (window := preview_clip(entry).after) is not None:
            yield from window[spread(len(window), _COLUMNS)]
            if len(window) > 1:
                return


def _draw_memory(panel: style.Panel, plan: Plan) -> None:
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
        axes.axvline(plan.available / unit, color=style.VERMILION, label="the limit")
    axes.set_xlim(0, 1.15 * max(peak, plan.available if is_near else 0) / unit)
    axes.set_xlabel(f"estimated {name}; one stage runs at a time")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize=9)
