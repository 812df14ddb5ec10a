"""One clip before and after bucketing, as film strips and players that show which of its frames
the model gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import AutoLocator

from tunebook.data import clips, samples
from tunebook.data.buckets import View, words
from tunebook.data.clips import Clip
from tunebook.data.data_file import Window
from tunebook.diffusion import inputs
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.inputs import Batch
from tunebook.diffusion.views.dataset import with_crops
from tunebook.diffusion.views.picture_index import PictureIndex, Source, open_clip
from tunebook.errors import TunebookError, printable, suggest
from tunebook.runs.reader import RunReader
from tunebook.training.task import Pixels
from tunebook.views import markup, style
from tunebook.views.chart import spread
from tunebook.views.page import Page

SIDE = 400
_MOST_SECONDS, _MOST_FPS = 10, 30  # of the original, in a player


@dataclass(frozen=True, eq=False)
class ClipPreview:
    """A clip with its windows, of which one is chosen."""

    entry: Entry
    clip: Clip | None  # None where a run has outlived its originals
    views: list[View]  # the most central crop of each window, in order
    view: View | None  # the chosen one

    def overview(self, count: int) -> list[tuple[float, Pixels]]:
        """Returns frames from the start of the whole clip to its end, with their times."""
        if self.clip is None:
            return []
        numbers = list(spread(self.clip.frames, count))
        pixels = self._read(numbers, clips.size_within(self.clip.size, SIDE // 2))
        return list(zip(self.clip.times[numbers].tolist(), pixels, strict=True))

    def before(self) -> tuple[Pixels, float] | None:
        """Returns the original's frames for the window (or else from its start), and their fps."""
        if self.clip is None:
            return None
        chosen = self.view.window if self.view else None
        rate = min(self.clip.frames / self.clip.seconds, _MOST_FPS)
        start, end = (chosen.start, chosen.end) if chosen else (0, self.clip.seconds)
        count = max(round(min(end - start, _MOST_SECONDS) * rate), 1)
        numbers = self.clip.numbers(Window(round(start * rate), count, rate))
        return self._read(numbers, clips.size_within(self.clip.size, SIDE)), rate

    @cached_property
    def after(self) -> Pixels | None:
        """The chosen window: a run's own copy, or what a run would make."""
        view = self.view
        if view is None or view.window is None:
            return None
        if self.entry.inputs:
            return samples.read_mp4(
                self.entry.inputs[self.entry.views.index(view)].with_suffix(".mp4")
            )
        assert self.clip
        size = clips.size_within(view.size, SIDE)
        whole = self._read(
            self.clip.numbers(view.window), clips.size_covering(self.clip.size, size)
        )
        return clips.crop_frames(whole, size, view.place)

    def _read(self, numbers: list[int], size: tuple[int, int]) -> Pixels:
        assert self.clip
        try:
            return clips.read_frames(self.clip, numbers, size)
        except ValueError as error:
            raise TunebookError(f"{self.entry.path}: {error}") from error


def central(entry: Entry) -> list[View]:
    """Returns the most central, unflipped crop of each of a clip's windows, in order."""
    views = sorted(entry.views, key=lambda view: (view.flip, abs(view.place - 0.5)), reverse=True)
    by_window = {view.window: view for view in views if view.window}
    return [by_window[window] for window in sorted(by_window)]


def preview_clip(entry: Entry, window: int = 1) -> ClipPreview:
    """Returns the preview of one of a clip's windows, which are counted from 1."""
    if not entry.is_clip:
        raise TunebookError(f"{entry.path}: is not a clip")
    views = central(entry)
    if window not in range(1, max(len(views), 1) + 1):
        raise TunebookError(f"{entry.path}: has no window {window}; it has {len(views)}")
    try:
        entry, clip = open_clip(entry)
    except ValueError as error:
        if not entry.inputs:
            raise TunebookError(f"{entry.path}: {error}") from error
        clip = None
    return ClipPreview(entry, clip, views, views[window - 1] if views else None)


_MOST_PLAYERS = 8
_INCHES = 8.8  # of a strip


def plot_clip(source: Source, path: str, window: int = 1) -> Figure:
    """Draws film strips of a whole clip and of one window of it, and where its windows lie."""
    entries = PictureIndex(source, surveys=False).entries
    if path not in entries:
        raise TunebookError(f'there is no clip called "{path}"; {suggest(path, entries)}')
    return clip_figure(preview_clip(entries[path], window))


def clip_figure(shown: ClipPreview) -> Figure:
    entry, view, after = shown.entry, shown.view, shown.after
    assert entry.size
    count, tall = _layout(entry.size)
    overview = shown.overview(count)
    top = 0.95 + tall if overview else 0.95
    below = _layout(view.size) if view else (0, 0)
    figure = style.figure(top + (1.65 + below[1] if view else 0.25), layout="none")
    facts = f"{words(entry.size)}, {entry.frames:,} frames in {entry.seconds:.2f} s"
    style.heading(figure, f"{style.shorten(entry.path, 40)}: {facts}")
    hint = "Before: the whole clip." + (" What is faded is cropped away." if view else "")
    style.subheading(figure, hint if overview else "The original is not on this machine.")
    if overview:
        framed = [with_crops(picture, entry.views) if view else picture for _, picture in overview]
        labels = [f"{time:.2f} s" for time, _ in overview]
        draw_strip(style.placed(figure, 0.1, 0.55, _INCHES, tall), framed, labels, count)
    if view is None or view.window is None or after is None:
        cause = "; ".join(entry.problems) or "A plan or a run shows which frames are trained on."
        ink = style.WARNING if entry.problems else "black"
        style.note(figure, top + 0.1, style.shorten(cause, 130), color=ink)
        return figure

    _draw_windows(style.placed(figure, 0.1, top + 0.1, _INCHES, 0.5), shown)
    window, chosen = view.window, spread(len(after), below[0])
    where = f"window {shown.views.index(view) + 1} of {len(shown.views)}, {window}"
    bucket = f"{window.frames} frames of {words(view.size)} at {window.fps:g} fps"
    style.note(figure, top + 1.25, f"After: {where}, as {bucket}.")
    numbers = shown.clip.numbers(window) if shown.clip else None
    labels = [f"{at + 1}: frame {numbers[at] + 1:,}" if numbers else f"{at + 1}" for at in chosen]
    axes = style.placed(figure, 0.1, top + 1.35, _INCHES, below[1])
    draw_strip(axes, list(after[chosen]), labels, below[0])
    return figure


def draw_strip(axes: Axes, frames: Sequence[Pixels], labels: Sequence[str], room: int) -> None:
    """Draws the frames side by side, from the left of `room` places."""
    shape = frames[0].shape[0] / frames[0].shape[1]
    for x, picture in enumerate(frames):
        style.show(axes, picture, x, 0, side=0.98 * max(shape, 1))
    style.frameless(axes)
    axes.set(xlim=(-0.5, room - 0.5), ylim=(shape / 2, -shape / 2), anchor="NW")
    axes.set_xticks(range(len(labels)), labels, fontsize=8)
    axes.tick_params(length=0)


def _layout(size: tuple[int, int]) -> tuple[int, float]:
    """Returns how many frames a strip has, and its height in inches."""
    count = int(np.clip(round(_INCHES * size[1] / size[0] / 1.1), 5, 10))
    return count, min(_INCHES / count * size[1] / size[0], 2)


def _draw_windows(axes: Axes, shown: ClipPreview) -> None:
    for number, view in enumerate(shown.views, 1):
        assert view.window
        start, end = view.window.start, view.window.end
        colour = style.BLUE if view == shown.view else style.GREY
        axes.barh(1, end - start, 0.8, start, color=colour, edgecolor="white", linewidth=0.5)
        if end - start > shown.entry.seconds / 40:
            ink = "white" if view == shown.view else "black"
            axes.text(
                (start + end) / 2, 1, str(number), ha="center", va="center", color=ink, size=8
            )
        if shown.clip:
            times = shown.clip.times[shown.clip.numbers(view.window)]
            axes.vlines(times, 0, 0.45, colour, linewidth=1)
    style.frameless(axes)
    axes.spines["bottom"].set_visible(True)
    axes.xaxis.set_major_locator(AutoLocator())
    axes.set(xlim=(0, shown.entry.seconds), ylim=(0, 1.5))
    axes.tick_params(labelsize=8)
    axes.set_xlabel(
        "seconds; a bar is a window, and a tick is a frame that it takes", size=9, labelpad=1
    )


def clip_players(shown: ClipPreview) -> str:
    found = []
    if before := shown.before():
        found.append(("Before", samples.encode_mp4(*before)))
    if shown.after is not None and shown.view and shown.view.window:
        found.append(("After", samples.encode_mp4(shown.after, shown.view.window.fps)))
    return markup.players(found)


def batch_players(run: RunReader, batch: Batch, shown: Sequence[int]) -> str:
    moving = [at for at in shown if inputs.window_of(batch.inputs[at])][:_MOST_PLAYERS]
    files = (inputs.movie_path(run.folder, batch.inputs[at]) for at in moving)
    names = (batch.paths[at] for at in moving)
    return markup.players(zip(names, map(samples.read_mp4_bytes, files), strict=True))


def show_clip(page: Page, entries: Sequence[Entry]) -> None:
    """Offers the clips among these entries, if there are any."""
    clips = {printable(e.path): e for e in sorted(entries, key=lambda e: e.is_dropped) if e.is_clip}
    if not clips:
        return
    with page.row():
        entry = page.select("Clip", clips)
        windows = {f"{n}: {view.window}": n for n, view in enumerate(central(entry), 1)}
        number = page.select("Window", windows) if windows else 1
    shown = page.cached("preview", (entry, number), lambda: preview_clip(entry, number))
    page.figure("The clip's frames", (entry, number), lambda: clip_figure(shown))
    page.show("players", (entry, number), lambda: clip_players(shown))
