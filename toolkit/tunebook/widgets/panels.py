"""The parts of a dashboard. Each redraws only when what it shows has changed."""

import html
from collections.abc import Callable, Hashable, Sequence

import ipywidgets as w
from matplotlib.figure import Figure

from tunebook.core.errors import TunebookError
from tunebook.views import style

RED = "var(--jp-error-color1, #d32f2f)"


def text(content: str, colour: str = "inherit") -> str:
    """HTML that shows `content` as it was typed."""
    css = f"white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.4; color: {colour}"
    return f'<div style="{css}">{html.escape(content)}</div>' if content else ""


class Plot:
    """A figure, or in its place, the reason why it cannot be drawn."""

    def __init__(self, name: str) -> None:
        self.image = w.Image(format="png", layout={"display": "none", "max_width": "100%"})
        self.image.add_class(f"tunebook-{name}")
        self.note = w.HTML()
        self.box = w.VBox([w.HBox([self.image], layout={"align_items": "flex-start"}), self.note])
        self._shown: Hashable = object()

    def show(self, key: Hashable, draw: Callable[[], Figure] | None) -> None:
        """Draw, unless the last drawing had the same key. None draws nothing."""
        if key == self._shown:
            return
        picture, note = b"", ""
        try:
            picture = style.png(draw()) if draw else b""
        except TunebookError as error:
            note = str(error)
        self.image.value, self.note.value = picture, text(note)
        self.image.layout.display = None if picture else "none"
        self._shown = key


class StepPicker:
    """A slider over recorded steps. It follows the newest until the user picks another."""

    def __init__(self, label: str, on_pick: Callable[[], None]) -> None:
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

    def choose(self, steps: Sequence[int]) -> int | None:
        """Offer these steps, in order, and return the one to show."""
        self.box.layout.display = None if steps else "none"
        if not steps:
            return None
        wanted = steps[-1] if self.follow.value else self.slider.value
        self._placed = min(max(wanted, steps[0]), steps[-1])
        # In one message: a browser that gets the range first moves the handle, as a user would.
        with self.slider.hold_sync(), self.slider.hold_trait_notifications():
            self.slider.min, self.slider.max = steps[0], steps[-1]
            if self.follow.value:
                self.slider.value = self._placed
        return max(step for step in steps if step <= self._placed)
