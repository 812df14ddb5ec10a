"""What changed in the adapter? Heat maps of its layers, a layer's spectrum, its drift over a
run, and the page that has all three."""

import zipfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import Colormap
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.adapters import names
from tunebook.adapters.adapter import Adapter
from tunebook.adapters.diff import Change, Difference, diff, effective_rank, singular_values
from tunebook.adapters.names import in_model_order, split_parts
from tunebook.errors import DamagedError, TunebookError, printable, suggest
from tunebook.runs import checkpoints
from tunebook.runs.adapter_files import Source, as_adapter, read_any
from tunebook.runs.atomic import Stamp, stamp
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.training.kinds import DORA
from tunebook.views import chart, style
from tunebook.views.chart import Chart, Line, spread
from tunebook.views.markup import tag, words
from tunebook.views.page import Page


@dataclass(frozen=True, eq=False)
class HeatMap:
    title: str
    quantity: str
    values: NDArray[np.float64]  # (blocks, layer types), NaN where there is none
    low: float
    high: float
    colours: Colormap


@dataclass(frozen=True, eq=False)
class HeatMaps:
    """Some maps of the same layers, side by side, for both a figure and a page."""

    headline: str
    blocks: list[str]
    layer_types: list[str]
    layers: dict[tuple[int, int], str]  # their names, by row and column
    maps: list[HeatMap]

    def figure(self) -> Figure:
        blocks, layer_types = self.blocks, self.layer_types
        pitch = min(max(3 / len(blocks), 0.125), 0.3, 40 / len(blocks))
        figure = style.figure(
            1.9 + 0.065 * min(max(map(len, layer_types)), 24) + pitch * len(blocks)
        )
        style.heading(figure, self.headline)
        grid = figure.subplots(1, len(self.maps), sharey=True, squeeze=False)[0]
        for axes, heat in zip(grid, self.maps, strict=True):
            image = axes.imshow(
                heat.values,
                heat.colours.with_extremes(bad="white"),
                vmin=heat.low,
                vmax=heat.high,
                aspect="auto",
                interpolation="nearest",
            )
            share = 0.12 / (1 + pitch * len(blocks))
            bar = figure.colorbar(image, location="top", fraction=share, pad=0.01)
            bar.ax.tick_params(labelsize=8)
            bar.ax.set_title(heat.title, fontsize=9.5, fontweight="bold")
            small = style.literal(7.5 if len(layer_types) * len(self.maps) < 56 else 5.5)
            labels = [style.shorten(layer_type, 24) for layer_type in layer_types]
            axes.set_xticks(range(len(layer_types)), labels, rotation=90, **small)
            axes.set_xlabel("layer (white: none)")
            axes.tick_params(length=0)
            axes.spines[:].set_color(style.GREY)
        names = [style.shorten(block, 48) for block in blocks]
        grid[0].set_yticks(range(len(blocks)), names, **style.literal(min(7.5, 60 * pitch)))
        grid[0].set_ylabel("block")
        return figure

    def html(self, control: str | None = None) -> str:
        """Returns the maps as a table. A click on a cell gives `control` its layer's name."""
        gap = tag("td.tb-gap")
        scales = (tag("th", _scale(heat), colspan=len(self.layer_types)) for heat in self.maps)
        footer = "".join(
            tag("th.tb-kind", words("span", layer_type)) for layer_type in self.layer_types
        )
        rows = [tag("tr", tag("th"), gap.join(scales))]
        shades = [_shades(heat, heat.values) for heat in self.maps]
        for row, block in enumerate(self.blocks):
            groups = [""] * len(self.maps)
            for column in range(len(self.layer_types)):
                name = self.layers.get((row, column))
                for at, heat in enumerate(self.maps):
                    if np.isnan(value := heat.values[row, column]):
                        groups[at] += tag("td")
                        continue
                    groups[at] += tag(
                        "td",
                        style=f"background: #{shades[at][row, column].tobytes().hex()}",
                        data_name=control,
                        data_value=name,
                        data_tip=f"{name}\n{heat.quantity} {value:.4g}",
                    )
            rows.append(tag("tr", words("th.tb-block", block), gap.join(groups)))
        rows.append(tag("tr", tag("th"), gap.join([footer] * len(self.maps))))
        click = " Click a cell to open it." if control else ""
        hint = words("p", f"A row is a block, and a column a kind of layer.{click}")
        return words("h4", self.headline) + hint + tag("div.tb-heat", tag("table", *rows))


def heat_maps(difference: Difference, norm: str = "b", alone: bool = False) -> HeatMaps:
    if norm not in ("a", "b"):
        raise TunebookError(f'norm is "a" or "b", not {norm!r}')
    named = {split_parts(layer.name): layer for layer in difference.layers}
    blocks = in_model_order(block for block, _ in named)
    layer_types = in_model_order(layer_type for _, layer_type in named)
    cells = {(blocks.index(b), layer_types.index(k)): change for (b, k), change in named.items()}

    def of(key: str) -> NDArray[np.float64]:
        values = np.full((len(blocks), len(layer_types)), np.nan)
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
    return HeatMaps(
        _headline(difference, alone), blocks, layer_types, layers, maps[: 1 if alone else 3]
    )


def _headline(difference: Difference, alone: bool) -> str:
    total, (a, b) = difference.total, (style.shorten(name, 38) for name in difference.names)
    if alone:
        return f"{a}: norm {total.norm_a:.3g} over {len(difference.layers):,} layers"
    numbers = f"Norms {total.norm_a:.3g} and {total.norm_b:.3g}, distance {total.distance:.3g}"
    return f"A is {a}; B is {b}\n{numbers}, cosine {total.cosine:.2f}"


def _shades(heat: HeatMap, values: NDArray[np.float64]) -> NDArray[np.uint8]:
    return heat.colours((values - heat.low) / (heat.high - heat.low), bytes=True)


def _scale(heat: HeatMap) -> str:
    stops = (f"#{e.tobytes().hex()}" for e in _shades(heat, np.linspace(heat.low, heat.high, 9)))
    bar = tag("i", style=f"background: linear-gradient(to right, {', '.join(stops)})")
    ends = words("span", f"{heat.low:.3g}"), words("span", f"{heat.high:.3g}")
    return words("div", heat.title) + tag("div.tb-scale", ends[0], bar, ends[1])


MOST_CHECKPOINTS = 16


@dataclass(frozen=True)
class Drift:
    to_newest: dict[int, Difference]  # by step
    to_next: dict[int, Difference]  # from a step to the next that is here
    unread: list[int]


def stamps(run: RunReader) -> tuple[tuple[int, Stamp], ...]:
    saved = list(run.checkpoints().items())
    return tuple((saved[at][0], stamp(saved[at][1])) for at in spread(len(saved), MOST_CHECKPOINTS))


def drift(run: RunReader) -> Drift:
    """Compares up to 16 checkpoints, of which three are in memory at a time."""
    if not run.record.HAS_ADAPTER:
        raise TunebookError(f"{run.folder}: {run.job.wording.whole_model}")
    return _drift(stamps(run))


@lru_cache(maxsize=8)
def _drift(saved: tuple[tuple[int, Stamp], ...]) -> Drift:
    found = Drift({}, {}, [])
    newest = later = None
    for step, (path, *_) in reversed(saved):
        try:
            adapter = read_any(path).as_update()
        except TunebookError as error:
            if path.exists() and not isinstance(error, DamagedError):  # else pruned, or damaged
                raise
            found.unread.insert(0, step)
            continue
        newest = newest or adapter
        found.to_newest[step] = diff(adapter, newest)
        if later:
            found.to_next[step] = diff(adapter, later)
        later = adapter
    return found


def plot_diff(a: Source, b: Source | None = None, *, norm: str = "b") -> Figure:
    """Draws heat maps by block and layer: the norm of "a" or "b", their distance and their cosine.
    One adapter has its norm alone, which for a full fine-tune is how far each layer has moved."""
    first = as_adapter(a, whole=False)
    second = first if b is None else as_adapter(b, whole=False)
    return heat_maps(diff(first, second), norm, alone=b is None).figure()


def most_changed(difference: Difference) -> list[Change]:
    return sorted(difference.layers, key=lambda layer: (-layer.distance, -layer.norm_b))


def plot_spectrum(a: Source, b: Source | None = None, *, layer: str | None = None) -> Figure:
    """Draws a layer's singular values. By default it is the layer that changed most."""
    adapters = [as_adapter(source, whole=False) for source in ([a] if b is None else [a, b])]
    names.refuse_other_models(adapters)
    layer = layer or most_changed(diff(adapters[0], adapters[-1]))[0].name
    figure = style.figure(2.8)
    chart.draw(figure.subplots(), spectrum_chart(adapters, layer))
    return figure


def spectrum_chart(adapters: Sequence[Adapter], layer: str) -> Chart:
    sums: dict[str, tuple[Sequence[Adapter], list[int]]] = {
        f"{letter}: {style.shorten(adapter.name, 36)}".rstrip(": "): ([adapter], [1])
        for letter, adapter in zip("AB", adapters, strict=False)
        if layer in adapter.layers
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
    for axes, curves in zip(figure.subplots(1, 3), drift_charts(found, layer), strict=True):
        chart.draw(axes, curves)
    return figure


def drift_title(found: Drift, layer: str | None) -> str:
    unread = f" (cannot read step {', '.join(map(str, found.unread))})" if found.unread else ""
    return f"Drift of {style.shorten(layer or 'all layers', 60)}{unread}"


def drift_charts(found: Drift, layer: str | None) -> list[Chart]:
    def pick(difference: Difference) -> Change:
        layers = {change.name: change for change in difference.layers}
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


# What can be chosen: an adapter, a checkpoint's file, or a run, which stands for its newest.
_Choice = Adapter | Path | RunReader


def show_diff(page: Page, sources: Sequence[Adapter | RunReader]) -> None:
    """Compares any two of these adapters, or of these runs' checkpoints."""
    runs = [source for source in sources if isinstance(source, RunReader)]
    if not (options := _options(sources)):
        raise TunebookError(f"{runs[0].folder}: has no checkpoint yet")
    given = [label for label, choice in options.items() if choice in sources]
    with page.row():
        # One run's first checkpoint is compared with its newest.
        first = page.select("A", options, list(options)[1] if [*sources] == runs[:1] else given[0])
        second = page.select("B", options, given[:2][-1])
        norm = page.select("Norm of", {"B": "b", "A": "a"})
    keys = _key(first), _key(second)
    a, b, difference = page.cached("difference", keys, lambda: _compare(*keys))
    alone = keys[0] == keys[1]
    heat = page.cached("heat", (keys, norm), lambda: heat_maps(difference, norm, alone))
    page.show("heat table", (keys, norm), lambda: heat.html("Layer"))
    page.save((keys, norm), heat.figure)

    run = _home(second, runs) or _home(first, runs)
    with page.row():
        names = (change.name for change in most_changed(difference))
        layer = page.select("Layer", {printable(name): name for name in names})
        which = layer if run and page.checkbox("drift of this layer") else None
    pair = [a] if alone else [a, b]
    page.charts("Indices", (keys, layer), lambda *_: [spectrum_chart(pair, layer)])
    page.save((keys, layer), partial(plot_spectrum, *pair, layer=layer))
    # Each of a DoRA's diffs reads the base model, and its drift takes up to 31 of them.
    if DORA in (a.kind, b.kind) and run and not page.checkbox("drift, which reads the base model"):
        return
    if run and (found := drift(run)).to_newest:
        key = stamps(run), which
        page.add(words("h4", drift_title(found, which)))
        page.charts("Steps", key, lambda *_: drift_charts(found, which), look="tb-narrow")
        page.save(key, partial(plot_drift, run, layer=which))


def _compare(*keys: Adapter | Stamp) -> tuple[Adapter, Adapter, Difference]:
    a, b = (key if isinstance(key, Adapter) else read_any(key[0]) for key in keys)
    return a, b, diff(a, b)


def _options(sources: Sequence[Adapter | RunReader]) -> dict[str, _Choice]:
    named: list[tuple[str, _Choice]] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Adapter):
            named.append((source.name or f"adapter {number}", source))
        elif saved := source.checkpoints():
            named.append((f"{source.folder.name}, newest", source))
            named += [(checkpoints.title(path, step), path) for step, path in saved.items()]
    options, seen = {}, Counter[str]()
    for label, choice in named:  # a browser tells options apart by their labels
        seen[label] += 1
        suffix = f" ({seen[label]})" if seen[label] > 1 else ""
        options[printable(label) + suffix] = choice
    return options


def _key(choice: _Choice) -> Adapter | Stamp:
    if isinstance(choice, RunReader):
        saved = list(choice.checkpoints().values())
        choice = next(filter(zipfile.is_zipfile, reversed(saved)), saved[-1])  # not cut short
    return choice if isinstance(choice, Adapter) else stamp(choice)


def _home(choice: _Choice, runs: Sequence[RunReader]) -> RunReader | None:
    folder = checkpoints.home(choice) if isinstance(choice, Path) else None
    return next((run for run in runs if run is choice or run.folder == folder), None)
