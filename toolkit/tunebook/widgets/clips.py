"""The part of the dataset browser that shows one clip before and after bucketing."""

from collections.abc import Sequence
from functools import cache

import ipywidgets as w

from tunebook.analysis.reel import central, reel
from tunebook.analysis.shelf import Entry
from tunebook.views.clips import clip_figure, clip_players
from tunebook.widgets import controls
from tunebook.widgets.panels import Players, Plot


class ClipPanel:
    def __init__(self) -> None:
        self._clip, self._window = (
            controls.dropdown("Clip", [], 300),
            controls.dropdown("Window", [], 260),
        )
        self._plot, self._players = Plot("clip"), Players()
        bar = controls.row(self._clip, self._window)
        self.box = w.VBox([bar, self._plot.box, self._players.box], layout={"display": "none"})

    def update(self, entries: Sequence[Entry]) -> None:
        """Offers the clips among these. Hidden if there is none."""
        clips = {e.name: e for e in sorted(entries, key=lambda e: e.is_dropped) if e.is_clip}
        controls.offer(self._clip, [(name, name) for name in clips])
        entry = clips.get(self._clip.value)
        windows = [view.window for view in central(entry)] if entry else []
        controls.offer(self._window, [(f"{n}: {each}", n) for n, each in enumerate(windows, 1)])
        self.box.layout.display = None if entry else "none"
        self._window.layout.display = None if windows else "none"
        number = self._window.value or 1
        shown = cache(lambda: reel(entry, number)) if entry else None
        self._plot.show((entry, number), shown and (lambda: clip_figure(shown())))
        is_drawn = shown and self._plot.image.value
        self._players.show(
            (entry, number), (lambda: clip_players(shown())) if shown and is_drawn else None
        )
