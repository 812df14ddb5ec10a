"""One clip, before and after bucketing, small enough to show."""

from dataclasses import dataclass
from functools import cached_property

from tunebook.data import clips, samples
from tunebook.data.buckets import View
from tunebook.data.clips import Clip
from tunebook.data.data_file import Window
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.picture_index import open_clip
from tunebook.errors import TunebookError
from tunebook.training.task import Pixels
from tunebook.views.curves import spread

SIDE = 400
_MOST_SECONDS, _MOST_FPS = 10, 30  # of the original, in a player


@dataclass(frozen=True, eq=False)
class ClipPreview:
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
