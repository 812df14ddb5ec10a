"""The picture of an instrument that a saved notebook keeps.

A reopened notebook cannot show an output that holds a widget. So the picture is an output of its
own, which is replaced as the instrument changes, and which the widget hides while it is drawn.
"""

import io
import threading
import time
import uuid
from base64 import b64encode
from collections.abc import Hashable, Sequence

import numpy as np
from IPython.display import display
from matplotlib.figure import Figure
from PIL import Image

from tunebook.errors import explain_failure
from tunebook.views import style
from tunebook.views.markup import tag, words
from tunebook.widgets.page import Drawing

# Drawing competes with training for the cores, so it then rests 30 times as long as it works.
_REST, _SHORTEST_REST_SECONDS = 30, 5
_PAUSE_SECONDS = 0.7  # after the last use of a control
# With no kernel, JupyterLab has "model not found" in the place of the widget above the note.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .tb-saved):not(:has(.tunebook))"
    "{ display: none }"
)


class SavedPicture:
    def __init__(self, title: str) -> None:
        self.id, self.version, self.png = uuid.uuid4().hex, 0, b""
        self._title, self._is_displayed = title, False
        self._wanted: Sequence[Drawing] = ()
        self._drawn: dict[Hashable, bytes] = {}
        self._seconds, self._is_resting = 0.0, False
        self._drawing, self._timer = threading.Lock(), threading.Timer(0, self.update)

    def offer(self, drawings: Sequence[Drawing], *, may_rest: bool) -> None:
        """Has these drawn soon, or with `may_rest`, when training can spare the time."""
        is_new = _keys(drawings) != _keys(self._wanted)
        self._wanted = drawings
        if not self._is_displayed or not self.is_behind():
            return
        if not self._timer.is_alive() or (not may_rest and (is_new or self._is_resting)):
            self.cancel()
            rest = max(_REST * self._seconds, _SHORTEST_REST_SECONDS)
            self._timer = threading.Timer(rest if may_rest else _PAUSE_SECONDS, self.update)
            self._timer.daemon, self._is_resting = True, may_rest
            self._timer.start()

    def cancel(self) -> None:
        self._timer.cancel()

    def is_behind(self) -> bool:
        return _keys(self._wanted) != list(self._drawn)

    def update(self) -> None:
        """Draws the figures that have changed, and replaces the picture wherever it is shown."""
        with self._drawing:
            if not self.is_behind():
                return
            began, wanted = time.thread_time(), self._wanted
            self._drawn = {
                key: self._drawn.get(key) or _png(drawing)
                for key, drawing in zip(_keys(wanted), wanted, strict=True)
            }
            self.png, self.version = _stacked(list(self._drawn.values())), self.version + 1
            self._seconds = time.thread_time() - began
            if self._is_displayed:
                self.publish()

    def publish(self, *, update: bool = True) -> None:
        """Without `update`, it adds the note and the picture to the cell that is running."""
        self._is_displayed = True
        said = words("small", "This is a saved picture. Run the cell to make it live.")
        note = tag("div.tb-saved", said, data_of=self.id, data_version=self.version)
        outputs = {
            "note": {"text/html": tag("style", _HIDE_DEAD_WIDGET) + note, "text/plain": ""},
            "picture": {
                "image/png": b64encode(self.png).decode(),
                "text/plain": f"<{self._title}>",
            },
        }
        for name, data in outputs.items():
            display(data, raw=True, display_id=f"{self.id}-{name}", update=update)  # type: ignore[no-untyped-call]


def message(text: str) -> Drawing:
    """Returns a drawing of some lines of text."""

    def draw() -> Figure:
        lines = [style.wrap(line, 110, 4) for line in text.splitlines()[:30]]
        figure = style.figure(0.4 + 0.17 * len("\n".join(lines).splitlines()), layout="none")
        figure.text(0.005, 0.5, "\n".join(lines), va="center", **style.literal())
        return figure

    return text, draw


def _keys(drawings: Sequence[Drawing]) -> list[Hashable]:
    return [(at, key) for at, (key, _) in enumerate(drawings)]


def _png(drawing: Drawing) -> bytes:
    try:
        return style.png(drawing[1]())
    except Exception as error:  # nobody would see it in this thread
        return style.png(message(explain_failure(error))[1]())


def _stacked(pictures: Sequence[bytes]) -> bytes:
    if len(pictures) == 1:
        return pictures[0]
    rows = [np.asarray(Image.open(io.BytesIO(each)).convert("RGB")) for each in pictures]
    Image.fromarray(np.vstack(rows)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
