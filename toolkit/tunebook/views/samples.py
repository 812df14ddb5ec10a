"""What does the model make?"""

import bisect
import json
from collections.abc import Callable, Hashable, Sequence
from functools import cache, lru_cache

from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs import samples
from tunebook.runs.atomic import stamp
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.samples import Still
from tunebook.views import gallery, style
from tunebook.views.chart import spread
from tunebook.views.job_views import SampleNotes, words_of
from tunebook.views.markup import tag, words

_COLUMNS = 8
Request = tuple[int | None, str]  # a sample's seed and label


def plot_samples(run: RunLike, last_step: int | None = None) -> Figure:
    """Draws the same samples at up to eight steps, from the first to `last_step`, by default the
    latest."""
    run = as_run(run)
    run.require(run.kind.stills, "samples")
    figure = style.figure(samples_height(run))
    draw_samples(figure, run, last_step)
    return figure


def whole_stills(run: RunReader, step: int | None) -> list[Still]:
    """Returns a step's samples, or none if their files are missing or damaged."""
    try:
        return run.stills(step)
    except TunebookError:
        return []


def places(own: Sequence[Request], rows: Sequence[Request]) -> dict[int, int]:
    """Returns where each row's sample is among a step's own. A resume may have changed the prompts,
    so some may be missing."""
    found = {}
    for row, request in enumerate(rows):
        matching = [at for at, each in enumerate(own) if each == request]
        for at in matching[rows[:row].count(request) :][:1]:
            found[row] = at
    return found


def samples_height(run: RunReader) -> float:
    stills = whole_stills(run, None)
    return 0.8 + min(len(stills) or 1, _COLUMNS) * (1.5 if _wants_room(stills) else 1)


def row_name(still: Still, width: int, lines: int, seed: str = "") -> str:
    """Returns a sample's label, and under it any seed, after the word `seed`."""
    number = "" if still.seed is None else f"{seed} {still.seed}".strip()
    return f"{style.wrap(still.label, width, lines)}\n{number}".strip()


def _wants_room(stills: Sequence[Still]) -> bool:
    return any(each.label or isinstance(each.content, str) for each in stills)


def draw_samples(panel: style.Panel, run: RunReader, last_step: int | None = None) -> None:
    style.heading(panel, words_of(run).samples)
    steps = [step for step in run.sample_steps() if last_step is None or step <= last_step]
    if not steps:
        style.nothing_yet(panel, "No samples yet")
        return
    read = cache(lambda step: run.stills(step)[:_COLUMNS])
    latest = read(steps[-1])

    def matches(step: int) -> bool:
        """A resume may have changed the prompts, and a row should be of one."""
        return all(a[:2] == b[:2] for a, b in zip(read(step), latest, strict=False))

    if not matches(steps[0]):
        steps = steps[bisect.bisect(steps, False, key=matches) :]
    most = 5 if any(isinstance(each.content, str) for each in latest) else _COLUMNS
    chosen = list(filter(matches, (steps[index] for index in spread(len(steps), most))))
    rows = max(len(read(step)) for step in chosen)
    # One axes for the whole grid: an axes for each picture draws several times slower.
    axes = panel.subplots()
    for x, step in enumerate(chosen):
        for y, still in enumerate(read(step)):
            style.cell(axes, still.content, x, y)
    style.frameless(axes)
    slots = max(len(chosen), 5) if _wants_room(latest) else _COLUMNS
    axes.set(xlim=(-0.5, slots - 0.5), ylim=(rows - 0.5, -0.5), anchor="W")
    axes.set_xticks(range(len(chosen)), [f"step {step}" for step in chosen], fontsize=9)
    axes.set_yticks(range(len(latest)), [row_name(s, 20, 4) for s in latest], **style.literal())
    if any(each.seed is not None for each in latest):
        axes.set_ylabel("prompt and seed" if _wants_room(latest) else "seed")
    axes.tick_params(length=0)


_SIDE = 384  # pixels in a widget's grid, which asks for the whole picture when one is enlarged


class SampleGrid:
    """It keeps the columns that it has encoded. With `is_whole`, as for a report, every picture has
    its own size and every clip plays."""

    def __init__(self, run: RunReader, is_whole: bool = False) -> None:
        self._run, self._is_whole = run, is_whole
        self._column = lru_cache(32)(self._read_column)
        self._notes = lru_cache(32)(self._read_notes)

    def version(self, step: int) -> Hashable:
        """Returns a value that changes when a step is sampled again."""
        paths = (samples.path_of(self._run.folder, step, end) for end in (".png", ".json"))
        return tuple(map(stamp, paths))

    def has(self, step: int) -> bool:
        """Whether a step has samples, and they are whole."""
        return bool(self._column(step, self.version(step))[0])

    def requests(self, last_step: int | None = None) -> list[Request]:
        """Returns the seeds and labels of the latest whole samples, which name the rows."""
        steps = (
            s for s in reversed(self._run.sample_steps()) if last_step is None or s <= last_step
        )
        return next(filter(None, (self._column(s, self.version(s))[0] for s in steps)), [])

    def html(
        self,
        steps: Sequence[int],
        requests: Sequence[Request],
        rows: Sequence[int],
        heading: Callable[[int], str] = lambda step: words("div", f"step {step:,}"),
        notes: SampleNotes | None = None,
    ) -> str:
        """Returns these rows of `requests` at these steps. `heading` gives a column's HTML."""
        cells = [tag("div.tb-heading", heading(step)) for step in steps]
        for row in rows:
            seed, label = requests[row]
            name = ", ".join(filter(None, [label, "" if seed is None else f"seed {seed}"]))
            cells.append(words("div.tb-request", name))
            for step in steps:
                own, shown = self._column(step, self.version(step))
                if (at := places(own, requests).get(row)) is None:
                    cells.append(words("div.tb-missing", "not sampled"))
                    continue
                is_playing = self._is_whole or step == steps[-1]
                inner = (is_playing and self._clip(step, at)) or shown[at]
                place = {"data_row": row, "data_step": step}
                sample = gallery.enlargeable(inner, name or f"sample {row + 1}", **place)
                note = self._notes(step, self.version(step), notes)[at] if notes else ""
                cells.append(tag("div", sample, note))
        every = steps if self._is_whole else self._run.sample_steps()
        return tag(
            "div.tb-gallery.tb-grid",
            *cells,
            style=f"--columns: {len(steps)}",
            data_steps=json.dumps(list(every)),
        )

    def enlarged(self, requests: Sequence[Request], row: int, step: int) -> str:
        """Returns one sample exactly as it was drawn."""
        stills = whole_stills(self._run, step)
        if (at := places([each[:2] for each in stills], requests).get(row)) is None:
            return words("span.tb-text", "This was not sampled at this step.")
        return self._clip(step, at) or gallery.content(stills[at].content, None, is_exact=True)

    def _clip(self, step: int, at: int) -> str:
        try:
            return gallery.clip(
                samples.path_of(self._run.folder, step, f"_{at + 1}.mp4").read_bytes()
            )
        except OSError:
            return ""

    def _read_column(self, step: int, _: Hashable) -> tuple[list[Request], list[str]]:
        stills, side = whole_stills(self._run, step), None if self._is_whole else _SIDE
        return [each[:2] for each in stills], [gallery.content(e.content, side) for e in stills]

    def _read_notes(self, step: int, _: Hashable, notes: SampleNotes) -> list[str]:
        pictures = (each.content for each in whole_stills(self._run, step))
        found = (notes.of(each) for each in pictures if not isinstance(each, str))
        return [
            tag(
                "div.tb-nearest" + ".tb-warning" * note.is_warning,
                gallery.picture(note.picture, 96),
                words("span.tb-text", f"{note.name}\n{note.verdict}"),
            )
            for note in found
        ]
