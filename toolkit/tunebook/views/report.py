"""A run as one HTML page, which has no script and fetches nothing."""

import html
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from tunebook.analysis.album import RESOLUTION, Album, tile
from tunebook.analysis.comparison import describe as in_words
from tunebook.analysis.drift import drift
from tunebook.analysis.ranking import ranking
from tunebook.analysis.shelf import Entry
from tunebook.core.config import PATHS
from tunebook.core.errors import TunebookError, printable
from tunebook.store import atomic
from tunebook.store.reader import RunReader
from tunebook.views import adapters, checkpoints, clips, dataset, style, tables
from tunebook.views import ranking as ranking_view
from tunebook.views.batch import batch_figure
from tunebook.views.columns import plot_columns
from tunebook.views.markup import RED, image, table, text
from tunebook.views.summary import describe
from tunebook.views.training import plot_training

_MOST_PAGES, _MOST_PROBLEMS = 4, 200
_START = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Tunebook">"""
_HEAD = """
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<style>
:root { color-scheme: light dark }
body { font: 15px system-ui, sans-serif; max-width: 900px; margin: 2em auto; padding: 0 1em }
img { display: block; max-width: 100%; margin: 1em 0 }
h2 { margin-top: 2em }
</style>
"""


def write_report(run: RunReader, out: Path) -> Path:
    """It replaces an earlier report, but no other file."""
    if out.is_dir():
        raise TunebookError(f"{out}: is a folder; name the page, as in {out / 'report.html'}")
    with suppress(OSError), out.open("rb") as file:
        if file.read(len(_START)) not in (b"", _START.encode()):
            raise TunebookError(f"{out}: is not a report that Tunebook wrote; choose another name")
    atomic.write(out, page(run).encode())
    return out


def page(run: RunReader) -> str:
    status, name = run.status, printable(run.folder.name)
    parts = [_START, _HEAD, f"<title>{html.escape(name)}</title></head><body>"]
    parts += [f"<h1>{text(name)}</h1>", text(describe(status))]
    parts.append(
        text(_private(run, status.message), RED if status.state == "failed" else "inherit")
    )
    sections: dict[str, Callable[[RunReader], Iterator[str]]] = {
        "Is it learning?": _learning,
        "Which checkpoint do I keep?": _checkpoints,
        "Which picture hurts?": _ranking,
        "Is the data right?": _data,
        "What changed in the adapter?": _adapter,
        "Settings": _settings,
    }
    if run._record().is_midi:
        sections = {
            "Is it learning?": _learning,
            "Which checkpoint do I keep?": _checkpoints,
            "Which song is hardest?": _ranking,
            "Is the data right?": lambda _: iter([image(dataset.plot_dataset(run), "The songs")]),
            "Settings": _settings,
        }
    if run._record().is_keras:
        sections = {"Is it learning?": _learning, "Settings": _settings}
    for title, section in sections.items():
        parts.append(f"<h2>{title}</h2>")
        try:
            for part in section(run):
                parts.append(part)
        except TunebookError as error:  # what is missing costs only the rest of its section
            parts.append(text(_private(run, str(error))))
    return "\n".join([*parts, "</body></html>\n"])


def _private(run: RunReader, message: str) -> str:
    """Without the folders above the run's own, which often name their user."""
    paths = (run.folder, *(Path(getattr(run.config, key) or "") for key in PATHS))
    above = {str(path.parent) for path in paths if path.is_absolute()} | {str(Path.home())}
    for folder in sorted(above - {"/"}, key=len, reverse=True):
        message = message.replace(folder + "/", "")
    return message


def _pages(count: int, size: int) -> range:
    return range(1, min(style.page_count(count, size), _MOST_PAGES) + 1)


def _learning(run: RunReader) -> Iterator[str]:
    yield image(plot_training(run), "Loss, gradient norm and learning rate by step")
    if run._record().is_midi:
        yield image(plot_columns(run), "Loss by column")
    curves = run._log.table()
    if curves["example"].size:
        batch = run.batch(int(curves["step"][curves["loss"].argmax()]))
        yield text("The step with the highest training loss:")
        yield image(batch_figure(run, batch), f"The batch of step {batch.step}")
        yield tables.batch_table(run, batch)


def _checkpoints(run: RunReader) -> Iterator[str]:
    for number in _pages(len(checkpoints.labels(run)), checkpoints.PAGE):
        yield image(checkpoints.plot_checkpoints(run, number), "Samples by step")
    for step in run.sample_steps()[-1:]:
        yield clips.sample_players(run, step)


def _ranking(run: RunReader) -> Iterator[str]:
    ranks = ranking(run)
    yield image(ranking_view.ranking_figure(run, ranks, ranks, 1), "The hardest pictures")
    if flagged := [rank for rank in ranks[ranking_view.PAGE :] if rank.flags]:
        yield image(ranking_view.ranking_figure(run, ranks, flagged, 1), "Other flagged pictures")


def _data(run: RunReader) -> Iterator[str]:
    album = Album(run)
    entries = list(album.entries.values())
    shown: dict[str, Entry] = {}
    for number in _pages(len(entries), dataset.PAGE):
        tiles = [tile(entry) for entry in style.paged(entries, number, dataset.PAGE)]
        where = style.page_words(entries, number, dataset.PAGE)
        yield image(dataset.dataset_figure(album, tiles, RESOLUTION, where), "Pictures and crops")
        shown |= {each.entry.name: each.entry for each in tiles}
    others = [entry for entry in entries if entry.problems and entry.name not in shown]
    yield tables.entries_table([*shown.values(), *others[:_MOST_PROBLEMS]])


def _adapter(run: RunReader) -> Iterator[str]:
    steps = (found := drift(run)).to_newest
    if steps:
        heat = adapters.diff_figure(steps[min(steps)], alone=len(steps) == 1)
        yield image(heat, "The first checkpoint against the newest, by block and layer")
        layer = adapters.most_changed(found.to_newest[max(steps)])[0].name
        spectrum = adapters.plot_spectrum(run, layer=layer)
        yield image(spectrum, "The singular values of the largest layer")
    yield image(adapters.plot_drift(run), "The adapter's size, speed and direction by step")


def _settings(run: RunReader) -> Iterator[str]:
    settings = run._record().facts or dict(run.config)
    values = ((key, value) for key, value in settings.items() if value is not None)
    yield table(("key", "value"), ((key, in_words(key, value)) for key, value in values))
