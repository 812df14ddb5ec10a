"""The adapter diff."""

import zipfile
from collections.abc import Sequence
from functools import lru_cache, partial
from pathlib import Path

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.diff import Difference, diff
from tunebook.analysis.drift import Stamp, stamp, stamps
from tunebook.core.errors import TunebookError
from tunebook.store import checkpoints
from tunebook.store.adapter_files import read_any
from tunebook.store.reader import RunReader
from tunebook.views import adapters as views
from tunebook.widgets import controls
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot

# What a dropdown holds: an adapter, a checkpoint's file, or a run, which stands for its newest.
_Choice = Adapter | Path | RunReader


def adapter_diff(sources: Sequence[Adapter | RunReader]) -> Instrument:
    """Any two of these adapters, and of these runs' checkpoints."""
    runs = [source for source in sources if isinstance(source, RunReader)]
    first, second = controls.dropdown("A", [], 290), controls.dropdown("B", [], 290)
    norm = controls.dropdown("Norm of", [("B", "b"), ("A", "a")], 120)
    layer, own_drift = controls.dropdown("Layer", [], 520), controls.checkbox("drift of this layer")
    heat, spectrum, drift = Plot("diff"), Plot("spectrum"), Plot("drift")

    @lru_cache(1)
    def compared(*keys: Adapter | Stamp) -> tuple[Adapter, Adapter, Difference]:
        a, b = (key if isinstance(key, Adapter) else read_any(key[0]) for key in keys)
        return a, b, diff(a, b)

    def update() -> None:
        options, is_new = _options(sources), not first.options
        for choice in (first, second):
            controls.offer(choice, options)
        if not options:
            raise TunebookError(f"{runs[0].folder}: has no checkpoint yet")
        if is_new:
            values = [value for _, value in options]
            given = [source for source in sources if source in values] or values
            first.value = values[1] if len(sources) == 1 and runs else given[0]
            second.value = given[min(len(given) - 1, 1)]
        keys = _key(first.value), _key(second.value)
        try:
            a, b, difference = compared(*keys)
        except TunebookError:
            for plot in (heat, spectrum, drift):
                plot.show(None, None)
            raise
        alone = keys[0] == keys[1]
        heat.show((keys, norm.value), partial(views.diff_figure, difference, norm.value, alone))
        controls.offer(layer, [(each.name, each.name) for each in views.most_changed(difference)])
        name, other = layer.value, None if alone else b
        spectrum.show((keys, name), lambda: views.plot_spectrum(a, other, layer=name))
        if run := _home(second.value, runs) or _home(first.value, runs):
            which = name if own_drift.value else None
            drift.show((stamps(run), which), lambda: views.plot_drift(run, layer=which))
        else:
            drift.show(None, None)

    layers = controls.row(layer, *([own_drift] if runs else []))
    children = [controls.row(first, second, norm), heat.box, layers, spectrum.box, drift.box]
    return Instrument("Adapter diff", children, update, runs)


def _options(sources: Sequence[Adapter | RunReader]) -> list[tuple[str, _Choice]]:
    options: list[tuple[str, _Choice]] = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Adapter):
            options.append((source.name or f"adapter {number}", source))
        elif saved := source.checkpoints():
            options.append((f"{source.folder.name}, newest", source))
            options += [(checkpoints.title(path, step), path) for step, path in saved.items()]
    # A browser tells options apart by their labels.
    labels = [label for label, _ in options]
    repeats = (
        labels[:at].count(label) if len(sources) > 1 else 0 for at, label in enumerate(labels)
    )
    return [
        (f"{label} ({count + 1})" if count else label, value)
        for (label, value), count in zip(options, repeats, strict=True)
    ]


def _key(choice: _Choice) -> Adapter | Stamp:
    if isinstance(choice, RunReader):
        saved = list(choice.checkpoints().values())
        choice = next(filter(zipfile.is_zipfile, reversed(saved)), saved[-1])  # not cut short
    return choice if isinstance(choice, Adapter) else stamp(choice)


def _home(choice: _Choice, runs: Sequence[RunReader]) -> RunReader | None:
    folder = checkpoints.home(choice) if isinstance(choice, Path) else None
    return next((run for run in runs if run is choice or run.folder == folder), None)
