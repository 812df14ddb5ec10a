"""A run as one HTML page, which fetches nothing.

It is made to be shared, so it is drawn from the run's folder alone, and shows only the examples
that the run trains on. It quotes no message, since one may hold any path, source line or token.
"""

import hashlib
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from tunebook.errors import TunebookError, printable, tell
from tunebook.runs import atomic
from tunebook.runs import scores as stored_scores
from tunebook.runs.reader import RunReader
from tunebook.views import adapters, checkpoints, scores
from tunebook.views import ranking as ranking_view
from tunebook.views.adapters import drift, heat_maps
from tunebook.views.batch import batch_view
from tunebook.views.dashboard import describe
from tunebook.views.job_views import views_of, words_of
from tunebook.views.loss import plot_training
from tunebook.views.markup import RED, image, static, table, tag, text, words
from tunebook.views.ranking import ranking
from tunebook.views.samples import SampleGrid

_MOST_PAGES = 4
# These settings name a host, or files and folders that need not have been trained on.
_PRIVATE = ("ray_address", "mirror", "examples", "repeats", "starts from")
_START = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="generator" content="Tunebook">"""
_SCRIPT = static("viewer.js") + "enlargeOnClick(document.body);\n"
_HEAD = f"""
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline';
 script-src 'sha256-{b64encode(hashlib.sha256(_SCRIPT.encode()).digest()).decode()}'">
<meta name="viewport" content="width=device-width">
"""
_STYLE = """
:root { color-scheme: light dark }
body.tunebook { font-size: 15px; max-width: 900px; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em }
"""


def write_report(run: RunReader, out: Path, has_code: bool = False) -> Path:
    """It replaces an earlier report, but no other file."""
    if out.is_dir():
        raise TunebookError(f"{out}: is a folder; name the page, as in {out / 'report.html'}")
    with suppress(OSError), out.open("rb") as file:
        if file.read(len(_START)) not in (b"", _START.encode()):
            raise TunebookError(f"{out}: is not a report that Tunebook wrote; choose another name")
    atomic.write(out, page(run, has_code).encode())
    return out


def page(run: RunReader, has_code: bool = False) -> str:
    status, name = run.status, printable(run.folder.name)
    parts = [_START, _HEAD, tag("style", static("page.css"), _STYLE), words("title", name)]
    parts.append('</head><body class="tunebook">')
    parts += [f"<h1>{text(name)}</h1>", text(describe(status))]
    if status.state in ("failed", "killed"):
        parts.append(text("The cause is left out of this page. The run's dashboard shows it.", RED))
    for title, section in (_sections(run) | ({"Code": _code} if has_code else {})).items():
        parts.append(f"<h2>{title}</h2>")
        try:
            for part in section(run):
                parts.append(part)
        except TunebookError as error:  # what is missing costs only the rest of its section
            parts.append(text("The rest of this section needs a file that is missing or damaged."))
            tell(f'The report lacks part of "{title}": {error}')
    return "\n".join([*parts, tag("script", _SCRIPT), "</body></html>\n"])


def _sections(run: RunReader) -> dict[str, Callable[[RunReader], Iterable[str]]]:
    sections: dict[str, Callable[[RunReader], Iterable[str]]] = {"Is it learning?": _learning}
    if run.job.read_stills and (run.config.preview_every or run.sample_steps()):
        sections["Which checkpoint do I keep?"] = _checkpoints
    if stored_scores.read(run.folder).by_step:
        sections["What do the scores say?"] = _scores
    if run.job.read_batch:
        sections[f"Which {words_of(run).example} hurts?"] = _ranking
    after = {"What changed in the adapter?": _adapter} if run.record.HAS_ADAPTER else {}
    return {**sections, **views_of(run).report, **after, "Settings": _settings}


def _learning(run: RunReader) -> Iterator[str]:
    yield image(plot_training(run), "Loss, gradient norm and learning rate by step")
    curves = run.log.table()
    # An earlier batch may hold a file that has since been taken out, or changed.
    is_shown = curves["step"] > run.record.data_since
    is_shown &= ~np.isin(curves["example"], run.record.left_out).any(axis=1)
    if curves["example"].size and is_shown.any():
        yield text("The step with the highest training loss:")
        step = int(curves["step"][is_shown][curves["loss"][is_shown].argmax()])
        yield batch_view(run, step).html()


def _checkpoints(run: RunReader) -> Iterator[str]:
    grid = SampleGrid(run, is_whole=True)
    if not (requests := grid.requests()):
        yield text("No samples yet")
        return
    steps = checkpoints.columns(run, None, None)
    rows = range(min(len(requests), _MOST_PAGES * checkpoints.PAGE))
    notes = views_of(run).sample_notes(run, True)
    yield checkpoints.checkpoints_gallery(run, grid, steps, rows, notes).html()
    yield text("The arrow keys move an enlarged sample through the steps.")
    yield views_of(run).sample_players(run, run.sample_steps()[-1])


def _scores(run: RunReader) -> Iterator[str]:
    yield image(scores.plot_scores(run), "The scores by step")
    found = stored_scores.read(run.folder)
    rows = (
        [
            f"{step:,}",
            *(f"{means[name]:.3f} ± {means[name + '_spread']:.3f}" for name in found.names()),
        ]
        for step, means in found.summary().items()
    )
    yield table(["step", *found.names()], rows)
    yield text("\n".join(found.method["prompts"]))


def _ranking(run: RunReader) -> Iterator[str]:
    ranks = ranking(run).without(run.record.left_out)
    yield image(ranking_view.ranking_table(run, ranks, ranks, 1).figure(), "The hardest examples")
    if flagged := ranks[ranking_view.PAGE :].flagged():
        yield image(
            ranking_view.ranking_table(run, ranks, flagged, 1).figure(), "Other flagged examples"
        )


def _adapter(run: RunReader) -> Iterator[str]:
    steps = (found := drift(run)).to_newest
    if steps:
        heat = heat_maps(steps[min(steps)], alone=len(steps) == 1).figure()
        yield image(heat, "The first checkpoint against the newest, by block and layer")
        layer = adapters.most_changed(found.to_newest[max(steps)])[0].name
        spectrum = adapters.plot_spectrum(run, layer=layer)
        yield image(spectrum, "The singular values of the largest layer")
    yield image(adapters.plot_drift(run), "The adapter's size, speed and direction by step")


def _settings(run: RunReader) -> Iterator[str]:
    settings = views_of(run).settings(run.record).items()
    shown = (
        (k, v) for k, v in settings if v not in ("", "none", "not recorded") and k not in _PRIVATE
    )
    yield table(("key", "value"), shown)


def _code(run: RunReader) -> Iterator[str]:
    yield words("pre.tb-code", "\n\n".join(run.record.provenance.code.values()) or "It has none.")
