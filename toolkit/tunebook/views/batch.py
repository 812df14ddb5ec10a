"""What did the model see?"""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from tunebook.analysis.curves import spread
from tunebook.core.noise import Pixels, to_pixels
from tunebook.store import pictures
from tunebook.store.batch import Batch
from tunebook.store.reader import RunLike, RunReader, as_run
from tunebook.store.songs import PackedBatch
from tunebook.views import style
from tunebook.views.clips import draw_strip
from tunebook.views.packed import packed_figure

BATCH_PAGE = 32
_FRAMES = 6


def plot_batch(run: RunLike, step: int, page: int = 1) -> Figure:
    """The examples of a step, 32 to a page, after the crop and with their noise. Of MIDI, the
    packed rows, and eight phrases to a page."""
    run = as_run(run)
    return batch_figure(run, run.batch(step), page)


def batch_figure(run: RunReader, batch: Batch | PackedBatch, page: int = 1) -> Figure:
    if isinstance(batch, PackedBatch):
        return packed_figure(run, batch, page)
    shown = list(style.paged(range(len(batch.paths)), page, BATCH_PAGE))
    part = f" ({shown[0] + 1}-{shown[-1] + 1} of {len(batch.paths)})" * (
        len(shown) < len(batch.paths)
    )
    is_latent = batch.noised.shape[1:] != (3, *batch.pixels.shape[1:3])
    seen = "three channels of its noised latent" if is_latent else "the model's input"
    masked = "" if batch.masks is None else " (dark where masked)"
    is_video = batch.pixels.ndim == 5
    figure = (_strips if is_video else _pairs)(batch, shown)
    each = "frames of each clip" if is_video else "each picture"
    style.heading(figure, f"Batch of step {batch.step}{part}: {each}{masked}, then {seen}")
    return figure


def _pairs(batch: Batch, shown: Sequence[int]) -> Figure:
    rows = math.ceil(len(shown) / 4)
    figure = style.figure(0.35 + 1.75 * rows)
    for at, index in enumerate(shown):
        axes = figure.add_subplot(rows, 4, at + 1)
        style.show(axes, _masked(batch, index, batch.pixels[index]), 0, 0)
        style.show(axes, _noised(batch, index), 1, 0)
        style.frameless(axes)
        axes.set(xlim=(-0.5, 1.5), ylim=(0.5, -0.5))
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
        top, window = 0.35 + (tall + 0.55) * at, pictures.window_of(batch.inputs[index])
        name = style.shorten(batch.paths[index], 28) + (f", {window}" if window else "")
        caption = style.shorten(batch.captions[index] or "", 50)
        style.note(
            figure, top + 0.18, "; ".join(filter(None, [name, _facts(batch, index), caption]))
        )
        latent = _noised(batch, index)
        frames = [*_masked(batch, index, batch.pixels[index, chosen]), latent[len(latent) // 2]]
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
    """It reaches well past [-1, 1]; scaled, not clipped, it shows all that is there."""
    channels = batch.noised[index, None, :3]
    picture: Pixels = to_pixels(channels / np.abs(channels).max().clip(min=1))[0]
    return picture
