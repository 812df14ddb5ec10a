"""What an instrument shows. Its function builds a new page whenever anything has changed."""

import bisect
import json
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunebook.errors import TunebookError, printable
from tunebook.views import style
from tunebook.views.chart import Chart, to_json
from tunebook.views.markup import escape, flags, image, tag, words

Value = TypeVar("Value")
Stretch = tuple[Any, Any]  # the first and the last step, with None for an end of the run
Drawing = tuple[Hashable, Callable[[], Figure]]  # the key changes when the figure would


class Refusal(NamedTuple):
    """The files that a button's error may be about, as they were when it was shown."""

    paths: Sequence[Path]
    stamp: int


@dataclass
class Memory:
    """What lasts from one page to the next."""

    values: dict[str, Any] = field(default_factory=dict)  # of the controls, by label
    outcomes: dict[str, str] = field(default_factory=dict)  # the HTML of what a button did
    refusals: dict[str, Refusal] = field(default_factory=dict)  # the outcomes that are errors
    busy: set[str] = field(default_factory=set)  # the slow buttons that are at work
    inline: dict[str, set[str]] = field(default_factory=dict)  # the buttons of each listed thing
    made: dict[str, tuple[Hashable, Any]] = field(default_factory=dict)
    restarts: int = 0  # how often a run was trained anew, and all this was forgotten


class Page:
    """HTML in parts, of which only those that have changed go to the browser. Adding a control
    returns its value."""

    def __init__(self, memory: Memory) -> None:
        self.values, self._memory = memory.values, memory
        self.parts: list[str] = []
        self._buttons: list[str] = []  # whose outcome has no place yet
        self.actions: dict[str, tuple[Callable[[], object], bool]] = {}  # and whether it is slow
        self.drawings: list[Drawing] = []  # for a saved notebook
        self.enlarged: Callable[[int, int], str] | None = None  # a sample, by row and step
        # Takes a text area's name, what was typed there, and what it showed before.
        self.submit: Callable[[str, str, str], None] | None = None
        self.watched: list[Path] = []
        self.polls = False  # whether to build it again whenever the browser asks for news

    def add(self, *html: str) -> None:
        self.parts.append("".join(html))

    def watch(self, *paths: str | os.PathLike[str] | None) -> None:
        """Names files or folders that the buttons use, besides the runs and what those read. A
        button's error goes away when one of them changes."""
        self.watched += [Path(os.path.expanduser(path)).absolute() for path in paths if path]

    @contextmanager
    def row(self, element: str = "div.tb-row") -> Iterator[None]:
        """Puts what is added meanwhile side by side, above whatever its buttons have to say."""
        start, earlier = len(self.parts), len(self._buttons)
        try:
            yield
        finally:
            buttons = self._buttons[earlier:]
            self._buttons[earlier:] = []  # a row around this one does not say it again
            outcomes = map(self.outcome, buttons)
            self.parts[start:] = [tag(element, *self.parts[start:]) + "".join(outcomes)]

    def cached(self, name: str, key: Hashable, make: Callable[[], Value]) -> Value:
        """Returns what `make` gave before under this name, unless the key has changed since."""
        made = self._memory.made
        if name not in made or made[name][0] != key:
            made[name] = key, make()
        value: Value = made[name][1]
        return value

    def show(self, name: str, key: Hashable, make: Callable[[], str]) -> None:
        """Adds cached HTML. What cannot be read costs only this part, and is tried again."""
        try:
            self.add(self.cached(name, key, make))
        except TunebookError as error:
            self.polls = True
            self.add(words("div.tb-error", error))

    def save(self, key: Hashable, draw: Callable[[], Figure]) -> None:
        """Adds a figure to the picture that a saved notebook keeps. It is drawn later."""
        self.drawings.append((key, draw))

    def figure(self, name: str, key: Hashable, draw: Callable[[], Figure]) -> None:
        """Adds a matplotlib figure, both here and to the saved picture."""
        self.show(name, key, lambda: image(draw(), name))
        self.save(key, draw)

    def charts(
        self,
        name: str,
        key: Hashable,
        make: Callable[[Any, Any], Sequence[Chart]],
        *,
        look: str = "",
        pick: str | None = None,
        has_one_legend: bool = False,
    ) -> Stretch:
        """Adds the charts that `make` gives for a stretch, and returns the one that is zoomed to.
        A click sets the step of the control `pick`."""
        zoom = self.values.get(name)
        first, last = zoom or (None, None)
        whole = self.cached(name, key, lambda: to_json(make(None, None)))
        fine = f"{name}, zoomed"
        detail = zoom and self.cached(fine, (key, *zoom), lambda: to_json(make(first, last)))
        hint = "Hover for values, drag to zoom, and click a name to hide its line."
        group = tag(
            f"div.tb-charts.{look}",
            data_charts=whole,
            data_detail=detail or "null",
            data_zoom=json.dumps(zoom),
            data_hidden=json.dumps(self.hidden_lines()),
            data_restarts=self._memory.restarts,
            data_control=name,
            data_pick=pick,
            data_shared_legend=has_one_legend,
            data_hint=f"{hint} Click a step to see its batch." if pick else hint,
        )
        self.add(group)
        return first, last

    def hidden_lines(self) -> list[str]:
        return list(self.values.get("Hidden lines", ()))

    def button(
        self,
        label: str,
        action: Callable[[], object],
        tip: str = "",
        *,
        is_enabled: bool = True,
        is_primary: bool = False,
        is_slow: bool = False,
    ) -> None:
        """A slow action has a thread of its own, and leaves the kernel free."""
        if is_enabled := is_enabled and label not in self._memory.busy:
            self.actions[label] = action, is_slow
        self._buttons.append(label)
        element = "button" + flags(primary=is_primary)
        caption = f"{label}…" if label in self._memory.busy else label
        self.add(
            words(element, caption, data_name=label, title=tip or None, disabled=not is_enabled)
        )

    def outcome(self, name: str) -> str:
        """Returns the HTML of what a button or a text area has to say."""
        return self._memory.outcomes.get(name, "")

    def inline_buttons(self, of: str, actions: Mapping[str, Callable[[], object]]) -> str:
        """Returns the HTML of buttons that act on one thing in a list, and of what they said."""
        names = {label: f"{label} {printable(of)}" for label in actions}
        self.actions |= {names[label]: (action, False) for label, action in actions.items()}
        shown = (words("button", k, data_name=name, aria_label=name) for k, name in names.items())
        # A button that has done its work may have given way to its opposite.
        earlier = self._memory.inline.setdefault(of, set())
        earlier.update(names.values())
        outcomes = map(self.outcome, sorted(earlier))
        return tag("div.tb-buttons", *shown) + tag("div", *outcomes)

    def text_area(self, name: str, value: str, placeholder: str) -> str:
        """Returns the HTML of a field whose text goes to `submit`, and is not kept."""
        look = {"rows": 4, "placeholder": placeholder, "data_lm_suppress_shortcuts": "true"}
        return tag("textarea", escape(value), name=name, aria_label=name, **look)

    def tabs(self, label: str, options: Sequence[str]) -> str:
        chosen = str(self.values.get(label, options[0]))
        marks = (
            {"data_value": option, "aria_pressed": str(option == chosen).lower()}
            for option in options
        )
        tabs = (
            words("button", attributes["data_value"], data_name=label, **attributes)
            for attributes in marks
        )
        self.add(tag("span.tb-tabs", *tabs))
        return chosen

    def checkbox(self, label: str, default: bool = False) -> bool:
        value = bool(self.values.get(label, default))
        box = tag("input", type="checkbox", name=label, checked=value)
        self.add(tag("label", box, words("span", label)))
        return value

    def select(self, label: str, options: Mapping[str, Value], default: str = "") -> Value:
        """Without a choice that is still on offer, it is `default`, or else the first."""
        known = (
            name for name in (self.values.get(label, ""), default, *options) if name in options
        )
        chosen = next(known)
        listed = (words("option", name, value=name, selected=name == chosen) for name in options)
        self._labelled(label, tag("select", *listed, name=label, aria_label=label))
        return options[chosen]

    def text(
        self,
        label: str,
        default: str = "",
        placeholder: str = "",
        is_short: bool = False,
        *,
        is_eager: bool = False,
    ) -> str:
        """An eager field sends its text at each key, and any other on Enter or on leaving it."""
        value = str(self.values.get(label, default))
        look = {"placeholder": placeholder, "data_eager": is_eager}
        field = tag("input", type="text", name=label, value=value, **look)
        self._labelled(label, field, ".tb-short" if is_short else ".tb-grows")
        return value

    def number(self, label: str, default: int, low: int, high: int) -> int:
        value = round(self._within(label, default, low, high))
        self._labelled(
            label, tag("input", type="number", name=label, value=value, min=low, max=high)
        )
        return value

    def slider(self, label: str, default: float, high: float, shown_as: str = "") -> float:
        """Adds a slider from zero, and a field for the same number."""
        value = self._within(label, default, 0, high)
        limits = {"name": label, "value": f"{value:g}", "min": 0, "max": high, "step": 0.05}
        handle = tag("input", type="range", aria_label=f"{label} slider", **limits)
        field = tag("input", type="number", aria_label=label, **limits)
        self.add(
            tag("label.tb-grows", words("span", shown_as or label, title=label), handle, field)
        )
        return value

    def stretch(self, last_step: int) -> Stretch:
        """Adds fields for a first and a last step. The end of the run follows it as it grows."""
        first = self.number("From step", 0, 0, last_step)
        last = self.number("To step", last_step, first, last_step)
        return first or None, last if last < last_step else None

    def pager(self, count: int, size: int, of: Hashable = None, label: str = "Page") -> int:
        """Adds a page number if there are several. It goes back to 1 when `of` changes."""
        if self.cached(f"{label} is of", None, lambda: [of]) != [of]:
            self.values.pop(label, None)
            self._memory.made[f"{label} is of"] = None, [of]
        last = style.page_count(count, size)
        number = round(self._within(label, 1, 1, last))
        field = tag("input", type="number", name=label, value=number, min=1, max=last)
        inner = tag("label", words("span", label), field), words("span", f"of {last:,}")
        self.add(tag("span.tb-stepper", *inner, _arrows(label, label.lower())) if last > 1 else "")
        return number

    def step(
        self, label: str, steps: Sequence[int] | NDArray[Any], arrows: bool = True
    ) -> int | None:
        """Adds a slider over these steps, which follows the newest until the user picks one."""
        if not len(steps):
            return None
        first, last, is_following = int(steps[0]), int(steps[-1]), self.values.get(label, "") == ""
        step = int(steps[bisect.bisect(steps, self._within(label, last, first, last)) - 1])
        limits = {"name": label, "value": step, "min": first, "max": last}
        element = "input" + flags(picked_step=not is_following)
        parts = (
            words("span", label),
            tag("input", type="range", aria_label=f"{label} slider", **limits),
            tag(element, type="number", aria_label=label, **limits),
            _arrows(label, "step") if arrows else "",
            words("button", "Follow", data_name=label, data_value="", disabled=is_following),
        )
        self.add(tag("span.tb-stepper.tb-grows", *parts))
        return step

    def _labelled(self, label: str, control: str, look: str = "") -> None:
        self.add(tag(f"label{look}", words("span", label), control))

    def _within(self, label: str, default: float, low: float, high: float) -> float:
        """Returns a control's number. A browser gives an empty text for one that has none."""
        typed = self.values.get(label, "")
        return min(max(default if typed == "" else float(typed), low), high)


def _arrows(label: str, noun: str) -> str:
    return "".join(
        words("button", sign, data_name=label, data_by=by, aria_label=f"{word} {noun}")
        for sign, by, word in (("←", -1, "Previous"), ("→", 1, "Next"))
    )
