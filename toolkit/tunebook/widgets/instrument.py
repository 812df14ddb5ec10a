"""A widget over some views: controls, plots, and the function that brings them up to date."""

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ipywidgets as w
import numpy as np
from PIL import Image

from tunebook.store import lock
from tunebook.store.reader import RunReader
from tunebook.views.markup import RED, text
from tunebook.widgets.feed import Feed, explain

_OUTPUTS = (w.HTML, w.Image, w.Label)


class Instrument(w.VBox):  # type: ignore[misc]
    """`update` runs when a control changes, and as any of the `runs` goes on."""

    def __init__(
        self,
        title: str,
        children: Sequence[w.Widget],
        update: Callable[[], None],
        runs: Sequence[RunReader] = (),
    ) -> None:
        self._title, self._update, self._runs = title, update, runs
        self._updating = threading.Lock()
        # Several may be open beside one run, so each rests longer than the dashboard does.
        self._feed = Feed(self.refresh, [run.folder for run in runs], patience=3)
        self.wake = self._feed.wake
        self.message = w.HTML().add_class("tunebook-message")
        super().__init__([self.message, *children], layout={"max_width": "910px"})
        for part in parts(self):
            if isinstance(part, w.Button):
                part.on_click(self.wake)
            elif part.has_trait("value") and not isinstance(part, _OUTPUTS):
                part.observe(self.wake, "value")
        self.refresh()
        self._feed.start()

    def __repr__(self) -> str:
        return f"<{self._title}>"

    def refresh(self, may_draw: bool = True) -> None:
        """It rests only while something trains. A failure shows where someone sees it."""
        if may_draw or not any(lock.is_held(run.folder) for run in self._runs):
            with self._updating:
                try:
                    self._update()
                    self.message.value = ""
                except Exception as error:
                    self.message.value = text(explain(error), RED)

    def close(self) -> None:
        self._feed.close()
        close_parts(self)
        super().close()

    def _repr_mimebundle_(self, **options: object) -> dict[str, Any]:
        """With its plots as one still picture, for where widgets do not run."""
        self.refresh()
        bundle = dict(super()._repr_mimebundle_(**options))
        drawn = [part.value for part in parts(self) if isinstance(part, w.Image) and part.value]
        if drawn:
            rows = [np.asarray(Image.open(io.BytesIO(each)).convert("RGB")) for each in drawn]
            Image.fromarray(np.vstack(rows)).save(buffer := io.BytesIO(), "PNG")
            bundle["image/png"] = buffer.getvalue()
        return bundle


def parts(widget: w.Widget) -> Iterator[w.Widget]:
    for child in getattr(widget, "children", ()):
        yield child
        yield from parts(child)


def close_parts(widget: w.Widget) -> None:
    """ipywidgets keeps every widget that has not been closed, a closed box's children too."""
    for part in list(parts(widget)):
        for each in (part.layout, getattr(part, "style", None), part):
            if isinstance(each, w.Widget):
                each.close()
