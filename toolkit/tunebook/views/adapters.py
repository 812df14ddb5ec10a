"""What changed in the adapter?"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from tunebook.adapters import names
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.diff import Change, Difference, diff, effective_rank, singular_values
from tunebook.errors import TunebookError, suggest
from tunebook.runs.adapter_files import Source, as_adapter
from tunebook.runs.reader import RunLike, as_run
from tunebook.views import chart, style
from tunebook.views.chart import Chart, Line
from tunebook.views.drift import Drift, drift
from tunebook.views.heat_map import heat_figure, heat_maps


def plot_diff(a: Source, b: Source | None = None, *, norm: str = "b") -> Figure:
    """Draws heat maps by block and layer: the norm of "a" or "b", their distance and their cosine.
    One adapter has its norm alone, which for a full fine-tune is how far each layer has moved."""
    first = as_adapter(a, whole=False)
    second = first if b is None else as_adapter(b, whole=False)
    return heat_figure(heat_maps(diff(first, second), norm, alone=b is None))


def most_changed(difference: Difference) -> list[Change]:
    return sorted(difference.layers, key=lambda layer: (-layer.distance, -layer.norm_b))


def plot_spectrum(a: Source, b: Source | None = None, *, layer: str | None = None) -> Figure:
    """Draws a layer's singular values. By default it is the layer that changed most."""
    adapters = [as_adapter(each) for each in ([a] if b is None else [a, b])]
    names.refuse_other_models(adapters)
    layer = layer or most_changed(diff(adapters[0], adapters[-1]))[0].name
    figure = style.figure(2.8)
    chart.draw(figure.subplots(), spectrum_chart(adapters, layer))
    return figure


def spectrum_chart(adapters: Sequence[Adapter], layer: str) -> Chart:
    sums: dict[str, tuple[Sequence[Adapter], list[int]]] = {
        f"{letter}: {style.shorten(each.name, 36)}".rstrip(": "): ([each], [1])
        for letter, each in zip("AB", adapters, strict=False)
        if layer in each.layers
    }
    if len(sums) != 1:  # with none, this raises
        sums["B less A"] = adapters, [-1, 1][: len(adapters)]
    looks = zip((style.GREY, style.BLUE, style.VERMILION)[len(sums) == 1 :], "sod", strict=False)
    lines = []
    for (name, terms), (colour, marker) in zip(sums.items(), looks, strict=False):
        values = singular_values(*terms, layer)
        label = f"{name}, effective rank {effective_rank(values):.1f}"
        lines.append(Line(label, np.arange(1, len(values) + 1), values, colour, marker=marker))
    title = f"{style.shorten(layer, 50)}: a steep fall means that a lower rank would do"
    return Chart(title, "index", "singular value", lines)


def plot_drift(run: RunLike, *, layer: str | None = None) -> Figure:
    """Draws the update of one layer, or of all, over up to 16 checkpoints."""
    found, figure = drift(as_run(run)), style.figure(2.8)
    style.heading(figure, drift_title(found, layer))
    if not found.to_newest:
        style.nothing_yet(figure, "No checkpoints yet")
        return figure
    for axes, each in zip(figure.subplots(1, 3), drift_charts(found, layer), strict=True):
        chart.draw(axes, each)
    return figure


def drift_title(found: Drift, layer: str | None) -> str:
    unread = f" (cannot read step {', '.join(map(str, found.unread))})" if found.unread else ""
    return f"Drift of {style.shorten(layer or 'all layers', 60)}{unread}"


def drift_charts(found: Drift, layer: str | None) -> list[Chart]:
    def pick(difference: Difference) -> Change:
        layers = {each.name: each for each in difference.layers}
        if layer and layer not in layers:
            raise TunebookError(f'there is no layer "{layer}"; {suggest(layer, layers)}')
        return layers[layer] if layer else difference.total

    def of(title: str, quantity: str, values: Sequence[float]) -> Chart:
        line = Line(quantity, np.array(steps[len(steps) - len(values) :]), np.array(values))
        return Chart(title, "step", quantity, [line], span=(0, steps[-1]), has_legend=False)

    steps = sorted(found.to_newest)
    changes = [pick(found.to_newest[step]) for step in steps]
    # Each is of the stretch that ends at its checkpoint.
    speeds = [pick(found.to_next[a]).distance / (b - a) for a, b in pairwise(steps)]
    return [
        of("Size: flat is settled", "Frobenius norm", [change.norm_a for change in changes]),
        of("Speed: near 0 is settled", "distance a step", speeds),
        of("Direction: 1 is the newest's", "cosine", [change.cosine for change in changes]),
    ]
