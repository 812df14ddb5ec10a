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
from tunebook.store.record import DamagedError
from tunebook.views import style
from tunebook.views import words as wording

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
    run._record().refuse_keras("samples")
    best, rows = run.best_step(), labels(run)
    steps = columns(run, first_step, last_step)
    shown = style.paged(list(enumerate(rows)), page, PAGE)
    candidates, is_all = seen.trained_on(run) if nearest and shown else ([], True)
    pitch = 1.42 if candidates else 1  # of a row, in the widths of a sample
    inch = 7.6 / COLUMNS
    figure = style.figure(1.25 + inch * pitch * max(len(shown), 0.3), layout="none")
    style.heading(figure, f"Checkpoints: keep one that {wording.of(run).keep}")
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
    """The seed and prompt of each of the latest samples that are whole."""
    latest = (_labelled(run, step) for step in reversed(run.sample_steps()))
    return [label for label, _ in next(filter(None, latest), [])]


def columns(run: RunReader, first: int | None, last: int | None) -> list[int]:
    """Step 0 and up to five steps with samples: checkpoints, as far as they have any."""
    sampled, saved = set(run.sample_steps()), list(run.checkpoints())
    if sampled >= set(ideal := ideal_columns(run, first, last)[1:]) and len(ideal) == COLUMNS - 1:
        return [0, *ideal]
    chosen = _choose([step for step in saved if step in sampled], run.best_step(), first, last)
    others = _choose(
        sorted(sampled.difference(chosen)), None, first, last, COLUMNS - 1 - len(chosen)
    )
    return [0, *sorted(chosen + others)]


def ideal_columns(run: RunReader, first: int | None, last: int | None) -> list[int]:
    """If every checkpoint had samples."""
    return [0, *_choose(list(run.checkpoints()), run.best_step(), first, last)]


def unsampled(run: RunReader, first: int | None, last: int | None) -> list[int]:
    """The ideal columns that lack samples. Step 0 is known only where it is the base model."""
    steps = ideal_columns(run, first, last)[bool(run.config.start_from or run._record().is_midi) :]
    return [step for step in steps if not _labelled(run, step)] if run.checkpoints() else []


def _choose(
    steps: Sequence[int],
    best: int | None,
    first: int | None,
    last: int | None,
    most: int = COLUMNS - 1,
) -> list[int]:
    """An even spread of those within a stretch, in which the best has a place."""
    inside = steps[between(np.array(steps), first or 1, last)]
    chosen = [inside[at] for at in spread(len(inside), most)]
    if best and best not in chosen and (first or 0) <= best <= (last or best):
        if len(chosen) == most:
            chosen.remove(min(chosen[:-1], key=lambda step: abs(step - best)))
        chosen.append(best)
    return sorted(chosen)


def _labelled(run: RunReader, step: int) -> list[tuple[tuple[int, str], Pixels]]:
    """A step's samples; none if their file is missing or damaged."""
    path = pictures.samples_path(run.folder, step)
    try:
        samples, stored = pictures.read(path), pictures.labels(path)
    except DamagedError:
        return []
    stored = stored or [(run.config.seed + row, "") for row in range(len(samples))]
    return list(zip(stored, samples, strict=True))


def _samples(run: RunReader, step: int, rows: Sequence[tuple[int, str]]) -> dict[int, Pixels]:
    """By row. A resume may have changed the prompts, so some may be missing."""
    own, found = _labelled(run, step), {}
    for row, label in enumerate(rows):
        if matching := [sample for has, sample in own if has == label][rows[:row].count(label) :]:
            found[row] = matching[0]
    return found


def _title(run: RunReader, step: int, best: int | None) -> str:
    said = wording.of(run)
    name = f"step {step:,}" if step else "start" if run.config.start_from else said.base
    note = "★ best" if step == best else "no checkpoint" * (step not in (0, *run.checkpoints()))
    for key, words in (("held_out_loss", "held-out"), ("fixed_loss", said.fixed)):
        steps, losses = run._log.curve(key)
        for loss in losses[between(steps, step, step)]:
            return f"{note}\n{name}\n{words} {loss:.4g}"
    return f"{note}\n{name}\n "


def _draw_nearest(axes: Axes, picture: seen.Seen, score: float, x: float, y: float) -> None:
    style.show(axes, picture.thumbnail, x - 0.3, y + 0.68, side=0.36)
    verdict = ": a copy" if score >= likeness.SAME else ": close" * (score >= likeness.CLOSE)
    words = f"{style.shorten(picture.path, 11)}\n{max(score, 0):.0%}{verdict}"
    ink = style.WARNING if verdict else "#444444"
    axes.text(x - 0.09, y + 0.68, words, va="center", color=ink, **style.literal(8))
