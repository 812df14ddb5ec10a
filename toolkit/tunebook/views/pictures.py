"""What does the model make, and what is in the folder?"""

import bisect
import math
import textwrap

from matplotlib.figure import Figure

from tunebook.analysis.album import tile
from tunebook.analysis.curves import spread
from tunebook.analysis.shelf import Entry
from tunebook.data.check import Findings
from tunebook.store import pictures
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.views import style

_COLUMNS = 8
_MOST_ITEMS = 18


def plot_samples(run: RunLike, last_step: int | None = None) -> Figure:
    """The same seeds at up to eight steps, from the first to `last_step`, by default the latest."""
    run = as_run(run)
    run._record().refuse_keras("samples")
    figure = style.figure(samples_height(run))
    draw_samples(figure, run, last_step)
    return figure


def samples_height(run: RunReader) -> float:
    config = run.config
    count = (config.preview_count or 4) * len(config.preview_prompts or [""])
    return 0.8 + min(count, _COLUMNS) * (1.4 if _is_prompted(run) else 1)


def _is_prompted(run: RunReader) -> bool:
    """Such samples are large enough to want more room."""
    return run.config.preview_guidance is not None or run._record().is_midi


def draw_samples(panel: style.Panel, run: RunReader, last_step: int | None = None) -> None:
    what = "Middle frames of the samples" if run.config.fps else "Samples"
    what = "Piano rolls, with a line at middle C" if run._record().is_midi else what
    style.heading(panel, f"{what}: a row keeps its seed, so only training changes it")
    steps = [step for step in run.sample_steps() if last_step is None or step <= last_step]
    if not steps:
        style.nothing_yet(panel, "No samples yet")
        return
    latest = pictures.labels(pictures.samples_path(run.folder, steps[-1]))

    def matches(step: int) -> bool:
        """A resume may have changed the prompts, and a row should be of one."""
        own = pictures.labels(pictures.samples_path(run.folder, step))
        return all(a == b for a, b in zip(own, latest, strict=False))

    steps = steps[bisect.bisect(steps, False, key=matches) :]
    chosen = filter(matches, (steps[index] for index in spread(len(steps), _COLUMNS)))
    columns = {step: run._stills(step)[:_COLUMNS] for step in chosen}
    rows = max(map(len, columns.values()))
    # One axes for the whole grid: an axes for each picture draws several times slower.
    axes = panel.subplots()
    for x, samples in enumerate(columns.values()):
        for y, sample in enumerate(samples):
            style.show(axes, sample, x, y)
    style.frameless(axes)
    is_prompted = _is_prompted(run)
    slots = max(len(columns), 5) if is_prompted else _COLUMNS
    axes.set(xlim=(-0.5, slots - 0.5), ylim=(rows - 0.5, -0.5), ylabel="seed")
    axes.set_xticks(range(len(columns)), [f"step {step}" for step in columns], fontsize=9)
    seed = run.config.seed
    names = [f"{textwrap.fill(style.shorten(text, 54), 20)}\n{own}".strip() for own, text in latest]
    names += [str(seed + row) for row in range(len(names), rows)]
    axes.set_yticks(range(rows), names[:rows], **style.literal())
    if is_prompted:
        axes.set_ylabel("prompt and seed")
    axes.tick_params(length=0)
    axes.set_anchor("W")


def findings_figure(findings: Findings) -> Figure:
    """The first pictures of a checked folder, as they will be read."""
    items = [item for item in findings.items if not item.notes][:_MOST_ITEMS]
    rows = math.ceil(len(items) / 6)
    lines = any(item.frames for item in items) + any(item.caption for item in items)
    figure = style.figure(0.4 + (1.95 + 0.17 * lines) * rows)
    part = f" (first {len(items)} shown)" if len(items) < len(findings.items) else ""
    style.heading(figure, style.shorten(repr(findings).partition("\n")[0] + part, 90))
    for index, item in enumerate(items):
        axes = figure.add_subplot(rows, 6, index + 1)
        style.frameless(axes)
        axes.set_title(style.shorten(item.path, 18), **style.literal())
        caption = style.shorten(item.caption or "", 20)
        length = f"\n{item.frames:,} frames, {item.seconds:.1f} s" if item.frames else ""
        axes.set_xlabel(
            f"{item.width} × {item.height}{length}\n{caption}".strip(), **style.literal()
        )
        shown = tile(Entry(item.path, file=item.file, is_clip=bool(item.frames))).picture
        if shown is not None:  # or it has changed since the check, and its frame stays empty
            axes.imshow(shown)
    return figure
