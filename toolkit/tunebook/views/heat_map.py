"""Two adapters' layers as heat maps, by block and by kind of layer."""

from dataclasses import dataclass

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.adapters.diff import Difference
from tunebook.adapters.names import in_model_order, split_parts
from tunebook.errors import TunebookError
from tunebook.views import style
from tunebook.views.markup import tag, words


@dataclass(frozen=True, eq=False)
class HeatMap:
    title: str
    quantity: str
    values: NDArray[np.float64]  # (blocks, kinds), NaN where there is none
    low: float
    high: float
    colours: Colormap


@dataclass(frozen=True, eq=False)
class HeatMaps:
    headline: str
    blocks: list[str]
    kinds: list[str]
    layers: dict[tuple[int, int], str]  # their names, by row and column
    maps: list[HeatMap]


def heat_maps(difference: Difference, norm: str = "b", alone: bool = False) -> HeatMaps:
    if norm not in ("a", "b"):
        raise TunebookError(f'norm is "a" or "b", not {norm!r}')
    named = {split_parts(layer.name): layer for layer in difference.layers}
    blocks = in_model_order(block for block, _ in named)
    kinds = in_model_order(kind for _, kind in named)
    cells = {(blocks.index(b), kinds.index(k)): change for (b, k), change in named.items()}

    def of(key: str) -> NDArray[np.float64]:
        values = np.full((len(blocks), len(kinds)), np.nan)
        for place, change in cells.items():
            if key != "cosine" or (change.norm_a and change.norm_b):
                values[place] = getattr(change, key)
        return values

    most = max(max(c.norm_a, c.norm_b) for c in cells.values()) or 1
    farthest = max(c.distance for c in cells.values()) or most
    bright, signed = colormaps["viridis"], colormaps["coolwarm_r"]
    title = f"Norm of {'the update' if alone else norm.upper()}: bright is large"
    maps = [
        HeatMap(title, "norm", of(f"norm_{norm}"), 0, most, bright),
        HeatMap("Distance: bright moved", "distance", of("distance"), 0, farthest, bright),
        HeatMap("Cosine: blue agrees", "cosine", of("cosine"), -1, 1, signed),
    ]
    layers = {place: change.name for place, change in cells.items()}
    return HeatMaps(_headline(difference, alone), blocks, kinds, layers, maps[: 1 if alone else 3])


def _headline(difference: Difference, alone: bool) -> str:
    total, (a, b) = difference.total, (style.shorten(name, 38) for name in difference.names)
    if alone:
        return f"{a}: norm {total.norm_a:.3g} over {len(difference.layers):,} layers"
    numbers = f"Norms {total.norm_a:.3g} and {total.norm_b:.3g}, distance {total.distance:.3g}"
    return f"A is {a}; B is {b}\n{numbers}, cosine {total.cosine:.2f}"


def heat_figure(heat: HeatMaps) -> Figure:
    blocks, kinds = heat.blocks, heat.kinds
    pitch = min(max(3 / len(blocks), 0.125), 0.3, 40 / len(blocks))
    figure = style.figure(1.9 + 0.065 * min(max(map(len, kinds)), 24) + pitch * len(blocks))
    style.heading(figure, heat.headline)
    grid = figure.subplots(1, len(heat.maps), sharey=True, squeeze=False)[0]
    for axes, each in zip(grid, heat.maps, strict=True):
        image = axes.imshow(
            each.values,
            each.colours.with_extremes(bad="white"),
            vmin=each.low,
            vmax=each.high,
            aspect="auto",
            interpolation="nearest",
        )
        share = 0.12 / (1 + pitch * len(blocks))
        bar = figure.colorbar(image, location="top", fraction=share, pad=0.01)
        bar.ax.tick_params(labelsize=8)
        bar.ax.set_title(each.title, fontsize=9.5, fontweight="bold")
        small = style.literal(7.5 if len(kinds) * len(heat.maps) < 56 else 5.5)
        labels = [style.shorten(kind, 24) for kind in kinds]
        axes.set_xticks(range(len(kinds)), labels, rotation=90, **small)
        axes.set_xlabel("layer (white: none)")
        axes.tick_params(length=0)
        axes.spines[:].set_color(style.GREY)
    names = [style.shorten(block, 48) for block in blocks]
    grid[0].set_yticks(range(len(blocks)), names, **style.literal(min(7.5, 60 * pitch)))
    grid[0].set_ylabel("block")
    return figure


def heat_table(heat: HeatMaps, control: str | None) -> str:
    """Returns the maps side by side as HTML. A click on a cell gives `control` its layer's name."""
    gap = tag("td.tb-gap")
    scales = (tag("th", _scale(each), colspan=len(heat.kinds)) for each in heat.maps)
    kinds = "".join(tag("th.tb-kind", words("span", kind)) for kind in heat.kinds)
    rows = [tag("tr", tag("th"), gap.join(scales))]
    shades = [_shades(each, each.values) for each in heat.maps]
    for row, block in enumerate(heat.blocks):
        groups = [""] * len(heat.maps)
        for column in range(len(heat.kinds)):
            name = heat.layers.get((row, column))
            for at, each in enumerate(heat.maps):
                if np.isnan(value := each.values[row, column]):
                    groups[at] += tag("td")
                    continue
                groups[at] += tag(
                    "td",
                    style=f"background: #{shades[at][row, column].tobytes().hex()}",
                    data_name=control,
                    data_value=name,
                    data_tip=f"{name}\n{each.quantity} {value:.4g}",
                )
        rows.append(tag("tr", words("th.tb-block", block), gap.join(groups)))
    rows.append(tag("tr", tag("th"), gap.join([kinds] * len(heat.maps))))
    click = " Click a cell to open it." * bool(control)
    hint = words("p", f"A row is a block, and a column a kind of layer.{click}")
    return words("h4", heat.headline) + hint + tag("div.tb-heat", tag("table", *rows))


def _shades(heat: HeatMap, values: NDArray[np.float64]) -> NDArray[np.uint8]:
    return heat.colours((values - heat.low) / (heat.high - heat.low), bytes=True)


def _scale(heat: HeatMap) -> str:
    stops = (f"#{e.tobytes().hex()}" for e in _shades(heat, np.linspace(heat.low, heat.high, 9)))
    bar = tag("i", style=f"background: linear-gradient(to right, {', '.join(stops)})")
    ends = words("span", f"{heat.low:.3g}"), words("span", f"{heat.high:.3g}")
    return words("div", heat.title) + tag("div.tb-scale", ends[0], bar, ends[1])
