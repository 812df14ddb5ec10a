"""The figure and table of a step's batch, as the model saw it."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.diffusion import inputs
from tunebook.diffusion.batch import Batch
from tunebook.diffusion.noise import to_pixels
from tunebook.diffusion.views.clips import draw_strip
from tunebook.runs.metrics import Curve
from tunebook.runs.reader import RunReader
from tunebook.training.task import Arrays, Pixels
from tunebook.views import gallery, markup, style
from tunebook.views.chart import Chart, Line, between, spread

BATCH_PAGE = 32
_FRAMES = 6


def batch_figure(run: RunReader, batch: Batch, page: int) -> Figure:
    shown = style.paged(range(len(batch.paths)), page, BATCH_PAGE)
    figure = (_strips if batch.pixels.ndim == 5 else _pairs)(batch, shown)
    style.heading(figure, _title(batch, shown))
    return figure


def batch_cards(run: RunReader, batch: Batch, page: int) -> str:
    shown = style.paged(range(len(batch.paths)), page, BATCH_PAGE)
    usual = dict(enumerate(usual_losses(run.log.table(), batch.step, run.config.batch_size)))
    is_video, cards = batch.pixels.ndim == 5, []
    for at in shown:
        if is_video:
            pictures = _frames(batch, at, spread(batch.pixels.shape[1], _FRAMES))
        else:
            pictures = _pictures(batch, at)
        window = inputs.window_of(batch.inputs[at])
        name = batch.paths[at] + (f", {window}" if window else "")
        facts = _facts(batch, at) + (f", usual there {usual[at]:.3g}" if at in usual else "")
        caption = batch.captions[at] or ""
        cards.append(gallery.card(name, pictures, facts, caption, side=256 if is_video else 512))
    return gallery.cards(_title(batch, shown), cards, width=700 if is_video else 95 * len(pictures))


def _title(batch: Batch, shown: Sequence[int]) -> str:
    total = len(batch.paths)
    part = f" ({shown[0] + 1}-{shown[-1] + 1} of {total})" if len(shown) < total else ""
    is_latent = batch.noised.shape[1:] != (3, *batch.pixels.shape[1:3])
    seen = "three channels of its noised latent" if is_latent else "the model's input"
    masked = "" if batch.masks is None else " (dark where masked)"
    each = "frames of each clip" if batch.pixels.ndim == 5 else "each picture"
    if batch.controls is not None:
        each = f"{each}, given the first" if batch.pixels.ndim == 5 else "each control, its picture"
    return f"Batch of step {batch.step}{part}: {each}{masked}, then {seen}"


def _frames(batch: Batch, index: int, chosen: NDArray[np.int64]) -> list[Pixels]:
    """Returns some frames of a clip, and then the middle one of its noised latent."""
    latent = _noised(batch, index)
    return [*_masked(batch, index, batch.pixels[index, chosen]), latent[len(latent) // 2]]


def _pictures(batch: Batch, index: int) -> list[Pixels]:
    control = [] if batch.controls is None else [batch.controls[index]]
    return [*control, _masked(batch, index, batch.pixels[index]), _noised(batch, index)]


def _pairs(batch: Batch, shown: Sequence[int]) -> Figure:
    columns = 4 if batch.controls is None else 3
    rows = math.ceil(len(shown) / columns)
    figure = style.figure(0.35 + 1.75 * rows)
    for at, index in enumerate(shown):
        axes, pictures = figure.add_subplot(rows, columns, at + 1), _pictures(batch, index)
        for place, picture in enumerate(pictures):
            style.show(axes, picture, place, 0)
        style.frameless(axes)
        axes.set(xlim=(-0.5, len(pictures) - 0.5), ylim=(0.5, -0.5))
        axes.set_title(style.shorten(batch.paths[index], 28), **style.literal())
        caption = style.shorten(batch.captions[index] or "", 30)
        axes.set_xlabel(f"{_facts(batch, index)}\n{caption}".strip(), **style.literal())
    return figure


def _strips(batch: Batch, shown: Sequence[int]) -> Figure:
    _, count, height, width, _ = batch.pixels.shape
    room = _FRAMES + 1 if width > height else _FRAMES + 3
    tall, chosen = min(8.8 / room * height / width, 2), spread(count, room - 1)
    figure = style.figure(0.35 + (tall + 0.55) * len(shown), layout="none")
    for at, index in enumerate(shown):
        top, window = 0.35 + (tall + 0.55) * at, inputs.window_of(batch.inputs[index])
        name = style.shorten(batch.paths[index], 28) + (f", {window}" if window else "")
        caption = style.shorten(batch.captions[index] or "", 50)
        style.note(
            figure, top + 0.18, "; ".join(filter(None, [name, _facts(batch, index), caption]))
        )
        frames = _frames(batch, index, chosen)
        labels = [*(f"{number + 1} of {count}" for number in chosen), "latent, midway"]
        draw_strip(style.placed(figure, 0.1, top + 0.26, 8.8, tall), frames, labels, room)
    return figure


def _facts(batch: Batch, index: int) -> str:
    return f"timestep {batch.timesteps[index]:.0f}, loss {batch.losses[index]:.3g}"


def _masked(batch: Batch, index: int, pixels: Pixels) -> Pixels:
    if batch.masks is None:
        return pixels
    return np.asarray(pixels * (0.25 + batch.masks[index, ..., None] / 340)).astype(np.uint8)


def _noised(batch: Batch, index: int) -> Pixels:
    """Returns the noised input as pixels. It reaches well past [-1, 1], so it is scaled to fit."""
    channels = batch.noised[index, None, :3]
    picture: Pixels = to_pixels(channels / np.abs(channels).max().clip(min=1))[0]
    return picture


def batch_table(run: RunReader, batch: Batch, page: int) -> str:
    usual = dict(enumerate(usual_losses(run.log.table(), batch.step, run.config.batch_size)))
    rows = (
        (
            batch.paths[at],
            f"{batch.timesteps[at]:.0f}",
            f"{batch.losses[at]:.3g}",
            f"{usual[at]:.3g}" if at in usual else "",
            batch.captions[at] or "(none)",
        )
        for at in style.paged(range(len(batch.paths)), page, BATCH_PAGE)
    )
    return markup.table(("picture", "timestep", "loss", "usual there", "caption"), rows)


_NEARBY_STEPS, _NEAREST_DRAWS = 250, 15

_STEPS_AT_AN_END = 1000


def by_timestep(table: Arrays, rows: slice, batch_size: int | None = None, bins: int = 12) -> Curve:
    """Returns the median loss of the user's pictures, in bins that hold equally many."""
    timesteps, losses = _draws(table, rows, batch_size)
    order = np.argsort(timesteps, kind="stable")
    groups = np.array_split(order, min(max(len(order) // 6, 1), bins)) if len(order) else []
    x, y = (np.array([np.median(each[g]) for g in groups]) for each in (timesteps, losses))
    return x, y


def usual_losses(table: Arrays, step: int, batch_size: int | None = None) -> list[float]:
    """Returns, for each example of a step, the median loss at like timesteps in nearby steps."""
    row = int(np.searchsorted(table["step"], step))
    nearby = slice(max(row - _NEARBY_STEPS, 0), row + _NEARBY_STEPS)
    timesteps, losses = _draws(table, nearby, batch_size)
    count = min(max(len(losses) // 20, 3), _NEAREST_DRAWS)
    nearest = (np.argsort(np.abs(timesteps - own))[:count] for own in table["timestep"][row][:1024])
    return [float(np.median(losses[indices])) for indices in nearest]


def _draws(table: Arrays, rows: slice, batch_size: int | None) -> Curve:
    """Returns timesteps and losses without class pictures, which come last in a batch."""
    timesteps, losses = (table[key][rows, :batch_size] for key in ("timestep", "example_loss"))
    own = table["example"][rows, :batch_size] >= 0
    return timesteps[own], losses[own]


def timestep_chart(run: RunReader, first: int | None, last: int | None) -> Chart:
    """Compares the start of a stretch of steps with its end."""
    table, batch_size = run.log.table(), run.config.batch_size
    rows, lines = between(table["step"], first, last), []
    count = min(-(-(rows.stop - rows.start) // 3), _STEPS_AT_AN_END)
    ends = (
        (slice(rows.start, rows.start + count), style.GREY, "s"),
        (slice(rows.stop - count, rows.stop), style.BLUE, "o"),
    )
    for part, colour, marker in ends[-(rows.stop - rows.start) :] if count else ():
        steps = table["step"][part]
        name = f"steps {steps[0]:,.0f} to {steps[-1]:,.0f}"
        lines.append(Line(name, *by_timestep(table, part, batch_size), colour, marker=marker))
    title = "Loss by timestep: a gap is what was learnt"
    return Chart(title, "timestep", "median loss", lines, is_log=True)
