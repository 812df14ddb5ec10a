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
from tunebook.diffusion.views.timesteps import usual_losses
from tunebook.runs.reader import RunReader
from tunebook.training.task import Pixels
from tunebook.views import gallery, markup, style
from tunebook.views.curves import spread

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
