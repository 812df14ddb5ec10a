"""A step's batch as the model saw it, and loss by timestep, since a diffusion model's loss
mostly tells how much noise there was."""

from collections.abc import Sequence

import numpy as np

from tunebook.diffusion import inputs
from tunebook.diffusion.inputs import Batch
from tunebook.diffusion.noise import to_pixels
from tunebook.runs.metrics import Curve
from tunebook.runs.paths import as_tuple
from tunebook.runs.reader import RunReader
from tunebook.training.task import Arrays, Pixels
from tunebook.views import style
from tunebook.views.batch import batch_title
from tunebook.views.chart import Chart, Line, between, spread
from tunebook.views.gallery import Card, Gallery, Media, Row

_FRAMES = 6


def batch_gallery(run: RunReader, batch: Batch, shown: Sequence[int]) -> Gallery:
    """Returns each example beside its noised input, after any controls."""
    usual = usual_losses(run.log.table(), batch.step, run.config.batch_size)
    is_video, cards = batch.pixels.ndim == 5, []
    for at in shown:
        facts = f"timestep {batch.timesteps[at]:.0f}, loss {batch.losses[at]:.3g}"
        if at < len(usual):
            facts += f", usual there {usual[at]:.3g}"
        noised = _noised(batch, at)
        if is_video:
            count = batch.pixels.shape[1]
            frames = spread(count, _FRAMES)
            pictures = [*_masked(batch, at, batch.pixels[at, frames]), noised[len(noised) // 2]]
            numbers = ", ".join(str(frame + 1) for frame in frames)
            facts += f"; frames {numbers} of {count}, then the latent midway"
        else:
            controls = [control[at] for control in as_tuple(batch.controls)]
            pictures = [*controls, _masked(batch, at, batch.pixels[at]), noised]
        window = inputs.window_of(batch.inputs[at])
        name = batch.paths[at] + (f", {window}" if window else "")
        media = [Media(picture, 256 if is_video else 512) for picture in pictures]
        cards.append(Card(media, name, facts, batch.captions[at] or ""))
    width = 700 if is_video else 95 * len(pictures)
    return Gallery(_title(batch, shown), [Row(cards)], card_width=width)


def _title(batch: Batch, shown: Sequence[int]) -> str:
    is_video, has_controls = batch.pixels.ndim == 5, batch.controls is not None
    if is_video:
        subject = "frames of each clip, given the first" if has_controls else "frames of each clip"
    elif isinstance(batch.controls, tuple):
        subject = f"{len(batch.controls)} controls in order, their picture"
    else:
        subject = "each control, its picture" if has_controls else "each picture"
    if batch.masks is not None:
        subject += " (dark where masked)"
    is_latent = batch.noised.shape[1:] != (3, *batch.pixels.shape[1:3])
    seen = "three channels of its noised latent" if is_latent else "the model's input"
    return f"{batch_title(batch.step, shown, len(batch.paths))}: {subject}, then {seen}"


def _masked(batch: Batch, index: int, pixels: Pixels) -> Pixels:
    if batch.masks is None:
        return pixels
    return np.asarray(pixels * (0.25 + batch.masks[index, ..., None] / 340)).astype(np.uint8)


def _noised(batch: Batch, index: int) -> Pixels:
    """Returns the noised input as pixels. It reaches well past [-1, 1], so it is scaled to fit."""
    channels = batch.noised[index, None, :3]
    picture: Pixels = to_pixels(channels / np.abs(channels).max().clip(min=1))[0]
    return picture


_NEARBY_STEPS, _NEAREST_DRAWS = 250, 15

_STEPS_AT_AN_END = 1000


def by_timestep(table: Arrays, rows: slice, batch_size: int | None = None, bins: int = 12) -> Curve:
    """Returns the median loss of the user's pictures, in bins that hold equally many."""
    timesteps, losses = _draws(table, rows, batch_size)
    order = np.argsort(timesteps, kind="stable")
    groups = np.array_split(order, min(max(len(order) // 6, 1), bins)) if len(order) else []
    x, y = (np.array([np.median(values[g]) for g in groups]) for values in (timesteps, losses))
    return x, y


def usual_losses(table: Arrays, step: int, batch_size: int | None = None) -> list[float]:
    """Returns, for each example of a step, the median loss at like timesteps in nearby steps."""
    row = int(np.searchsorted(table["step"], step))
    nearby = slice(max(row - _NEARBY_STEPS, 0), row + _NEARBY_STEPS)
    timesteps, losses = _draws(table, nearby, batch_size)
    count = min(max(len(losses) // 20, 3), _NEAREST_DRAWS)
    drawn = table["timestep"][row][:1024]
    nearest = (
        np.argsort(np.abs(timesteps - timestep))[:count] for timestep in drawn[~np.isnan(drawn)]
    )
    return [float(np.median(losses[indices])) for indices in nearest]


def _draws(table: Arrays, rows: slice, batch_size: int | None) -> Curve:
    """Returns timesteps and losses without class pictures, which come last in a batch."""
    timesteps, losses = (table[key][rows, :batch_size] for key in ("timestep", "example_loss"))
    is_subject = table["example"][rows, :batch_size] >= 0
    return timesteps[is_subject], losses[is_subject]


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
