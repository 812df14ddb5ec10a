"""What does the model make?"""

import bisect
from collections.abc import Sequence
from functools import cache

from matplotlib.figure import Figure

from tunebook.errors import TunebookError
from tunebook.runs.reader import RunLike, RunReader, as_run
from tunebook.runs.samples import Still
from tunebook.views import style
from tunebook.views.curves import spread
from tunebook.views.panels import words_of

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
