"""What does each block do?"""

from collections.abc import Mapping

from matplotlib.figure import Figure

from tunebook.core.noise import Pixels
from tunebook.views import style


def blocks_figure(groups: Mapping[str, Pixels]) -> Figure:
    """Samples of the same seeds from several adapters: side by side if there is one of each, or
    else a row each."""
    count = max(map(len, groups.values()))
    figure = style.figure(3.6 if count == 1 else 0.45 + 1.25 * len(groups))
    style.heading(figure, "The same noise each time, so only the adapter makes the difference")
    axes = figure.subplots()
    for at, samples in enumerate(groups.values()):
        for index, sample in enumerate(samples):
            style.show(axes, sample, *((at, 0) if count == 1 else (index, at)))
    style.frameless(axes)
    across, down = (len(groups), 1) if count == 1 else (count, len(groups))
    axes.set(xlim=(-0.5, across - 0.5), ylim=(down - 0.5, -0.5), anchor="W")
    (axes.set_xticks if count == 1 else axes.set_yticks)(range(len(groups)), list(groups))
    axes.tick_params(length=0)
    return figure
