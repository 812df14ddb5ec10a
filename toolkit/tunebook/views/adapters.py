"""What changed in the adapter?"""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from tunebook.adapters import layout
from tunebook.adapters.diff import Change, Difference, diff, effective_rank, singular_values
from tunebook.analysis.drift import drift
from tunebook.core.errors import TunebookError, suggest
from tunebook.store.adapter_files import Source, as_adapter
from tunebook.store.reader import RunLike, as_run
from tunebook.views import style

_NORM = "Frobenius norm"


def plot_diff(a: Source, b: Source | None = None, *, norm: str = "b") -> Figure:
    """Block × layer heat maps: the norm of "a" or "b", their distance and their cosine. Of one
    adapter, the norm alone."""
    first = as_adapter(a, whole=False)
    return diff_figure(
        diff(first, first if b is None else as_adapter(b, whole=False)), norm, b is None
    )


def diff_figure(difference: Difference, norm: str = "b", alone: bool = False) -> Figure:
    if norm not in ("a", "b"):
        raise TunebookError(f'norm is "a" or "b", not {norm!r}')
    cells = {layout.split(layer.name): layer for layer in difference.layers}
    blocks = layout.in_order(block for block, _ in cells)
    kinds = layout.in_order(kind for _, kind in cells)
    panels = {f"norm_{norm}": f"Norm of {norm.upper()}: bright is large"}
    if not alone:
        panels |= {"distance": "Distance: bright moved", "cosine": "Cosine: blue agrees"}
    pitch = min(max(3 / len(blocks), 0.125), 0.3, 40 / len(blocks))
    figure = style.figure(1.9 + 0.065 * min(max(map(len, kinds)), 24) + pitch * len(blocks))
    style.heading(figure, _headline(difference, alone))
    most = max(max(c.norm_a, c.norm_b) for c in cells.values()) or 1
    farthest = max(c.distance for c in cells.values()) or most
    grid = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (key, title) in zip(grid, panels.items(), strict=True):
        values = np.full((len(blocks), len(kinds)), np.nan)
        for (block, kind), change in cells.items():
            if key != "cosine" or (change.norm_a and change.norm_b):
                values[blocks.index(block), kinds.index(kind)] = getattr(change, key)
        low, high = {"cosine": (-1, 1), "distance": (0, farthest)}.get(key, (0, most))
        colours = colormaps["coolwarm_r" if key == "cosine" else "viridis"].with_extremes(
            bad="white"
        )
        image = axes.imshow(
            values, colours, vmin=low, vmax=high, aspect="auto", interpolation="nearest"
        )
        bar = figure.colorbar(
            image, location="top", fraction=0.12 / (1 + pitch * len(blocks)), pad=0.01
        )
        bar.ax.tick_params(labelsize=8)
        bar.ax.set_title(title, fontsize=9.5, fontweight="bold")
        small = style.literal(7.5 if len(kinds) * len(panels) < 56 else 5.5)
        axes.set_xticks(
            range(len(kinds)), [style.shorten(k, 24) for k in kinds], rotation=90, **small
        )
        axes.set_xlabel("layer (white: none)")
        axes.tick_params(length=0)
        axes.spines[:].set_color(style.GREY)
    names = [style.shorten(block, 48) for block in blocks]
    grid[0].set_yticks(range(len(blocks)), names, **style.literal(min(7.5, 60 * pitch)))
    grid[0].set_ylabel("block")
    return figure


def _headline(difference: Difference, alone: bool) -> str:
    total, (a, b) = difference.total, (style.shorten(name, 38) for name in difference.names)
    if alone:
        return f"{a}: norm {total.norm_a:.3g} over {len(difference.layers):,} layers"
    numbers = f"Norms {total.norm_a:.3g} and {total.norm_b:.3g}, distance {total.distance:.3g}"
    return f"A is {a}; B is {b}\n{numbers}, cosine {total.cosine:.2f}"


def most_changed(difference: Difference) -> list[Change]:
    return sorted(difference.layers, key=lambda layer: (-layer.distance, -layer.norm_b))


def plot_spectrum(a: Source, b: Source | None = None, *, layer: str | None = None) -> Figure:
    """One layer's singular values and effective rank, by default the one that changed most."""
    adapters = [as_adapter(each) for each in ([a] if b is None else [a, b])]
    layout.refuse_other_models(adapters)
    layer = layer or most_changed(diff(adapters[0], adapters[-1]))[0].name
    sums = {
        f"{letter}: {style.shorten(each.name, 36)}".rstrip(": "): ([each], [1])
        for letter, each in zip("AB", adapters, strict=False)
        if layer in each.alphas
    }
    if len(sums) != 1:  # with none, this raises
        sums["B less A"] = adapters, [-1, 1][: len(adapters)]
    figure = style.figure(2.8)
    axes = figure.subplots()
    looks = zip((style.GREY, style.BLUE, style.VERMILION)[len(sums) == 1 :], "sod", strict=False)
    for (name, terms), (colour, marker) in zip(sums.items(), looks, strict=False):
        values = singular_values(*terms, layer)
        label = f"{name}, effective rank {effective_rank(values):.1f}"
        axes.plot(range(1, len(values) + 1), values, color=colour, marker=marker, ms=4, label=label)
    title = f"{style.shorten(layer, 50)}: a steep fall means that a lower rank would do"
    style.chart(axes, title, "index, largest first", "singular value")
    axes.set_ylim(bottom=0)
    style.legend(axes)
    return figure


def plot_drift(run: RunLike, *, layer: str | None = None) -> Figure:
    """The update of one layer, or of all, over up to 16 checkpoints."""
    found, figure = drift(as_run(run)), style.figure(2.8)
    unread = f" (cannot read step {', '.join(map(str, found.unread))})" * bool(found.unread)
    style.heading(figure, f"Drift of {style.shorten(layer or 'all layers', 60)}{unread}")
    if not found.to_newest:
        style.nothing_yet(figure, "No checkpoints yet")
        return figure

    def pick(difference: Difference) -> Change:
        layers = {each.name: each for each in difference.layers}
        if layer and layer not in layers:
            raise TunebookError(f'there is no layer "{layer}"; {suggest(layer, layers)}')
        return layers[layer] if layer else difference.total

    steps = sorted(found.to_newest)
    changes = [pick(found.to_newest[step]) for step in steps]
    speeds = np.array([pick(found.to_next[step]).distance for step in steps[:-1]]) / np.diff(steps)
    size, speed, direction = figure.subplots(1, 3, sharex=True)
    size.plot(steps, [change.norm_a for change in changes], "o-", color=style.BLUE, ms=4)
    if len(speeds):
        speed.stairs(speeds, steps, baseline=None, color=style.BLUE, linewidth=1.5)
    direction.plot(steps, [change.cosine for change in changes], "o-", color=style.BLUE, ms=4)
    style.chart(size, "Size: flat is settled", "step", _NORM)
    style.chart(speed, "Speed: near 0 is settled", "step", "distance a step")
    style.chart(direction, "Direction: 1 is the newest's", "step", "cosine")
    for axes in (size, speed, direction):
        axes.set_ylim(min(axes.dataLim.y0, 0), 1.1 * max(axes.dataLim.y1, 0) or 1)
    size.set_xlim(0, 1.03 * steps[-1])
    return figure
