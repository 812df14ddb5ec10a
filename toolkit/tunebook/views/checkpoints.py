"""Which checkpoint do I keep?"""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from tunebook.analysis import likeness, seen
from tunebook.analysis.curves import between, spread
from tunebook.core.noise import Pixels
from tunebook.store import pictures
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.views import style

PAGE, COLUMNS = 4, 6


def plot_checkpoints(
    run: RunLike,
    page: int = 1,
    *,
    first_step: int | None = None,
    last_step: int | None = None,
    nearest: bool = True,
) -> Figure:
    """Four prompts and seeds a page, from the base model and up to five steps, the best marked.
    Under each sample is the training picture that is most like it."""
    run = as_run(run)
    best, rows = run.best_step(), labels(run)
    steps = columns(run.sample_steps(), best, first_step, last_step)
    shown = style.paged(list(enumerate(rows)), page, PAGE)
    candidates, is_all = seen.trained_on(run) if nearest and shown else ([], True)
    pitch = 1.42 if candidates else 1  # of a row, in the widths of a sample
    inch = 7.6 / COLUMNS
    figure = style.figure(1.25 + inch * pitch * max(len(shown), 0.3), layout="none")
    style.heading(figure, "Checkpoints: keep one that shows the subject, and does not copy a photo")
    if not shown:
        style.nothing_yet(figure, "No samples yet")
        return figure
    hint = style.page_words(rows, page, PAGE) + "."
    if candidates:
        among = "" if is_all else f" of the {len(candidates):,} compared"
        hint += f" Under a sample: the nearest training picture{among}, and how alike they are."
    style.subheading(figure, hint)

    axes = style.placed(figure, 1.35, 1.15, 7.6, inch * pitch * len(shown))
    style.frameless(axes)
    bottom = pitch * len(shown) - 0.5
    axes.set(xlim=(-0.5, COLUMNS - 0.5), ylim=(bottom, -0.5), autoscale_on=False)
    for x, step in enumerate(steps):
        samples = _samples(run, step, rows)
        for y, (row, _) in enumerate(shown):
            if row not in samples:
                axes.text(x, y * pitch, "not sampled", ha="center", color="#666666", fontsize=9)
                continue
            style.show(axes, samples[row], x, y * pitch)
            if candidates:
                _draw_nearest(axes, *seen.nearest(samples[row], candidates), x, y * pitch)
        ink = style.WARNING if step == best else "black"
        axes.text(x, -0.56, _title(run, step, best), ha="center", va="bottom", color=ink, size=9)
        if step == best:
            frame = Rectangle((x - 0.5, -0.5), 1, bottom + 0.5, fill=False, clip_on=False)
            axes.add_patch(frame).set(edgecolor=style.VERMILION, linewidth=2, zorder=3)
    names = [f"{style.wrap(text, 17, 5)}\nseed {seed}".strip() for _, (seed, text) in shown]
    axes.set_yticks([y * pitch for y in range(len(shown))], names, **style.literal())
    axes.tick_params(length=0)
    return figure


def labels(run: RunReader) -> list[tuple[int, str]]:
    """The seed and prompt of each of the latest samples."""
    steps = run.sample_steps()
    return _labels(run, steps[-1]) if steps else []


def columns(
    steps: Sequence[int], best: int | None, first: int | None, last: int | None
) -> list[int]:
    """Step 0, then an even spread of those within a stretch, in which the best has a place."""
    inside = steps[between(np.array(steps), first or 1, last)]
    chosen = [inside[at] for at in spread(len(inside), COLUMNS - 1)]
    if best and best not in chosen and (first or 0) <= best <= (last or best):
        if len(chosen) == COLUMNS - 1:
            chosen.remove(min(chosen[:-1], key=lambda step: abs(step - best)))
        chosen.append(best)
    return [0, *sorted(chosen)]


def _labels(run: RunReader, step: int) -> list[tuple[int, str]]:
    stored = pictures.labels(pictures.samples_path(run.folder, step))
    return stored or [(run.config.seed + row, "") for row in range(len(run.samples(step)))]


def _samples(run: RunReader, step: int, rows: Sequence[tuple[int, str]]) -> dict[int, Pixels]:
    """By row. A resume may have changed the prompts, so some may be missing."""
    if not pictures.samples_path(run.folder, step).exists():
        return {}
    own = list(zip(_labels(run, step), run.samples(step), strict=True))
    found = {}
    for row, label in enumerate(rows):
        if matching := [sample for has, sample in own if has == label][rows[:row].count(label) :]:
            found[row] = matching[0]
    return found


def _title(run: RunReader, step: int, best: int | None) -> str:
    name = f"step {step:,}" if step else "start" if run.config.start_from else "base model"
    note = "★ best" if step == best else "no checkpoint" * (step not in (0, *run.checkpoints()))
    for key, words in (("held_out_loss", "held-out"), ("fixed_loss", "fixed noise")):
        steps, losses = run._log.curve(key)
        for loss in losses[between(steps, step, step)]:
            return f"{note}\n{name}\n{words} {loss:.3g}"
    return f"{note}\n{name}\n "


def _draw_nearest(axes: Axes, picture: seen.Seen, score: float, x: float, y: float) -> None:
    style.show(axes, picture.thumbnail, x - 0.3, y + 0.68, side=0.36)
    is_copy = score >= likeness.SAME
    words = f"{style.shorten(picture.path, 11)}\n{max(score, 0):.0%}{': a copy' * is_copy}"
    ink = style.WARNING if is_copy else "#444444"
    axes.text(x - 0.09, y + 0.68, words, va="center", color=ink, **style.literal(8))
