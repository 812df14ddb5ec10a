"""The controls that instruments share."""

from collections.abc import Sequence
from typing import Any

import ipywidgets as w

from tunebook.views import style

TIGHT = {"description_width": "initial"}


def row(*children: w.Widget) -> w.HBox:
    """It wraps in a narrow window."""
    layout = {"flex_flow": "row wrap", "align_items": "center", "grid_gap": "0 12px"}
    return w.HBox(children, layout=layout)


def checkbox(label: str, value: bool = False) -> w.Checkbox:
    return w.Checkbox(value, description=label, indent=False, layout={"width": "auto"})


def dropdown(label: str, options: Sequence[Any], width: int = 220, **more: Any) -> w.Dropdown:
    layout = {"width": f"{width}px"}
    return w.Dropdown(options=options, description=label, style=TIGHT, layout=layout, **more)


def button(label: str, tip: str = "", **more: Any) -> w.Button:
    return w.Button(description=label, tooltip=tip, layout={"width": "auto"}, **more)


def offer(choice: w.Dropdown, options: Sequence[tuple[str, Any]]) -> None:
    """Change a dropdown's options, and keep what is chosen if it is still among them."""
    if tuple(options) != choice.options:
        values, chosen = [value for _, value in options], choice.value
        with choice.hold_sync():
            choice.options = tuple(options)
            choice.index = values.index(chosen) if chosen in values else 0 if values else None
            choice.send_state("index")  # a browser forgets it when the options change


def arrows(control: w.Widget, what: str) -> list[w.Button]:
    """Two buttons that move a number down and up by one."""

    def move(pressed: w.Button) -> None:
        control.value = min(max(control.value + steps[pressed], control.min), control.max)

    steps = {
        w.Button(icon=f"chevron-{side}", tooltip=f"{word} {what}", layout={"width": "36px"}): by
        for side, word, by in (("left", "Previous", -1), ("right", "Next", 1))
    }
    for each in steps:
        each.on_click(move)
    return list(steps)


class Pager:
    """Hidden while there is one page."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.page = w.BoundedIntText(
            1, min=1, max=1, description="Page", style=TIGHT, layout={"width": "115px"}
        )
        self._total = w.Label()
        self.box = w.HBox([self.page, self._total, *arrows(self.page, "page")])

    def choose(self, count: int, wanted: int | None = None) -> int:
        """Offer this many items, and return the page to show: the one that is chosen now, or that
        was `wanted` when a drawing began."""
        self.page.max = style.page_count(count, self._size)
        self._total.value = f"of {self.page.max:,}"
        self.box.layout.display = None if self.page.max > 1 else "none"
        return int(min(wanted or self.page.value, self.page.max))

    def restart_on(self, *controls: w.Widget) -> None:
        for control in controls:
            control.observe(lambda _: setattr(self.page, "value", 1), "value")


class Zoom:
    """A stretch of steps. While it reaches the last step, it grows with the run."""

    def __init__(self) -> None:
        self.slider = w.IntRangeSlider(
            value=(0, 0),
            max=0,
            description="Steps",
            continuous_update=False,
            style=TIGHT,
            layout={"flex": "1 1 380px"},
        )

    def choose(self, last_step: int) -> tuple[int | None, int | None]:
        """The first and last step to show; None at an end of the run."""
        slider = self.slider
        if slider.max != last_step:
            start, end = slider.value
            end = last_step if end == slider.max else min(end, last_step)
            with slider.hold_sync():
                slider.max = last_step
                slider.value = min(start, end), end
        start, end = slider.value
        return start or None, end if end < last_step else None
