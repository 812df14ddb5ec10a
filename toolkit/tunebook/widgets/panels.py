"""The parts of a widget. Each redraws only when what it shows has changed."""

import bisect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import ipywidgets as w
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.core.errors import TunebookError
from tunebook.views import style
from tunebook.views.markup import text


class Plot:
    """A figure, or in its place, the reason why it cannot be drawn."""

    def __init__(self, name: str) -> None:
        self.image = w.Image(
            format="png", layout={"display": "none", "max_width": "100%", "margin": "0"}
        )
        self.image.add_class(f"tunebook-{name}")
        self.note = w.HTML()
        # As wide as the picture, so that what is laid over it can be placed in per cent.
        layout = {"align_items": "flex-start", "max_width": "900px", "overflow": "hidden"}
        self.frame = w.HBox([self.image], layout=layout).add_class("tunebook-frame")
        self.box = w.VBox([self.frame, self.note])
        self._shown: Hashable = object()

    def show(self, key: Hashable, draw: Callable[[], Figure] | None) -> bool:
        """Draw and return True, unless the last drawing had the same key. None draws nothing."""
        if key == self._shown:
            return False
        picture, note = b"", ""
        try:
            picture = style.png(draw()) if draw else b""
        except TunebookError as error:
            note = str(error)
        self.image.value, self.note.value = picture, text(note)
        self.image.layout.display = None if picture else "none"
        self._shown = key
        return True


class Players:
    """Clips that play. They start again only when they are others."""

    def __init__(self) -> None:
        self.box = w.HTML(layout={"display": "none"}).add_class("tunebook-players")
        self._shown: Hashable = object()

    def show(self, key: Hashable, make: Callable[[], str] | None) -> None:
        if key != self._shown:
            try:
                self.box.value = make() if make else ""
            except TunebookError as error:
                self.box.value = text(str(error))
            self.box.layout.display = None if self.box.value else "none"
            self._shown = key


class StepPicker:
    """A slider over recorded steps. It follows the newest until the user picks another."""

    def __init__(self, label: str, on_pick: Callable[[], None] = lambda: None) -> None:
        self.slider = w.IntSlider(
            description=label,
            max=0,
            continuous_update=False,
            style={"description_width": "initial"},
            layout={"flex": "1", "max_width": "640px"},
        )
        self.follow = w.Checkbox(True, description="follow", indent=False, layout={"width": "90px"})
        self.box = w.HBox([self.slider, self.follow])
        self._placed = 0  # where we last put the slider; any other value is the user's

        def moved(_: object) -> None:
            if not self.follow.value or self.slider.value != self._placed:
                self.follow.value = False
                on_pick()

        self.slider.observe(moved, "value")
        self.follow.observe(lambda _: on_pick(), "value")

    def choose(self, steps: Sequence[int] | NDArray[Any]) -> int | None:
        """Offer these steps, in order, and return the one to show."""
        self.box.layout.display = None if len(steps) else "none"
        if not len(steps):
            return None
        first, last = int(steps[0]), int(steps[-1])
        self._placed = last if self.follow.value else min(max(self.slider.value, first), last)
        # In one message: a browser that gets the range first moves the handle, as a user would.
        with self.slider.hold_sync(), self.slider.hold_trait_notifications():
            self.slider.min, self.slider.max = first, last
            if self.follow.value:
                self.slider.value = self._placed
        return int(steps[bisect.bisect(steps, self._placed) - 1])
