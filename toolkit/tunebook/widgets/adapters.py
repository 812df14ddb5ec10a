"""The adapter diff."""

import zipfile
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from tunebook.adapters.adapter import Adapter
from tunebook.adapters.diff import Difference, diff
from tunebook.errors import TunebookError, printable
from tunebook.runs import checkpoints
from tunebook.runs.adapter_files import read_any
from tunebook.runs.atomic import Stamp, stamp
from tunebook.runs.reader import RunReader
from tunebook.views import adapters as views
from tunebook.views.drift import drift, stamps
from tunebook.views.heat_map import heat_figure, heat_maps, heat_table
from tunebook.views.markup import words
from tunebook.widgets.page import Page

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
    page.show("heat table", (keys, norm), lambda: heat_table(heat, "Layer"))
    page.save((keys, norm), partial(heat_figure, heat))

    run = _home(second, runs) or _home(first, runs)
    with page.row():
        names = (each.name for each in views.most_changed(difference))
        layer = page.select("Layer", {printable(name): name for name in names})
        which = layer if run and page.checkbox("drift of this layer") else None
    pair = [a] if alone else [a, b]
    page.charts("Indices", (keys, layer), lambda *_: [views.spectrum_chart(pair, layer)])
    page.save((keys, layer), partial(views.plot_spectrum, *pair, layer=layer))
    if run and (found := drift(run)).to_newest:
        key = stamps(run), which
        page.add(words("h4", views.drift_title(found, which)))
        page.charts("Steps", key, lambda *_: views.drift_charts(found, which), look="tb-narrow")
        page.save(key, partial(views.plot_drift, run, layer=which))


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
        options[printable(label) + f" ({seen[label]})" * (seen[label] > 1)] = choice
    return options


def _key(choice: _Choice) -> Adapter | Stamp:
    if isinstance(choice, RunReader):
        saved = list(choice.checkpoints().values())
        choice = next(filter(zipfile.is_zipfile, reversed(saved)), saved[-1])  # not cut short
    return choice if isinstance(choice, Adapter) else stamp(choice)


def _home(choice: _Choice, runs: Sequence[RunReader]) -> RunReader | None:
    folder = checkpoints.home(choice) if isinstance(choice, Path) else None
    return next((run for run in runs if run is choice or run.folder == folder), None)
