"""The one widget class. It shows the page that a function builds, and keeps it up to date.

No other module imports the widget libraries.
"""

import io
import json
import math
import os
import threading
import time
import uuid
import weakref
from base64 import b64encode
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import anywidget
import ipywidgets
import numpy as np
import traitlets
from IPython.core.getipython import get_ipython
from IPython.display import display
from matplotlib.figure import Figure
from PIL import Image

from tunebook.errors import collected_notes, explain_failure, in_a_notebook
from tunebook.runs.reader import RunReader
from tunebook.runs.remote import replica
from tunebook.views import style
from tunebook.views.markup import static, tag, words
from tunebook.views.page import Drawing, Memory, Page, Refusal
from tunebook.views.watch import Feed, RunWatch, stamp_files

# Drawing competes with training for the cores, so it then rests 30 times as long as it works.
_REST, _SHORTEST_REST_SECONDS = 30, 5
_PAUSE_SECONDS = 0.7  # after the last use of a control
# With no kernel, JupyterLab has "model not found" in the place of the widget above the note.
_HIDE_DEAD_WIDGET = (
    ".jp-OutputArea-child:has(+ .jp-OutputArea-child .tb-saved):not(:has(.tunebook))"
    "{ display: none }"
)


class SavedPicture:
    """The picture of an instrument that a saved notebook keeps.

    A reopened notebook cannot show an output that holds a widget. So the picture is an output of
    its own, which is replaced as the instrument changes, and which the widget hides while it is
    drawn.
    """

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
                key: self._drawn.get(key) or _png_or_error(drawing)
                for key, drawing in zip(_keys(wanted), wanted, strict=True)
            }
            self.png, self.version = _stacked(list(self._drawn.values())), self.version + 1
            self._seconds = time.thread_time() - began
            if self._is_displayed:
                self.publish()

    def publish(self, *, update: bool = True) -> None:
        """Without `update`, it adds the note and the picture to the cell that is running."""
        self._is_displayed = True
        notice = words("small", "This is a saved picture. Run the cell to make it live.")
        note = tag("div.tb-saved", notice, data_of=self.id, data_version=self.version)
        outputs = {
            "note": {"text/html": tag("style", _HIDE_DEAD_WIDGET) + note, "text/plain": ""},
            "picture": {
                "image/png": b64encode(self.png).decode(),
                "text/plain": f"<{self._title}>",
            },
        }
        for name, data in outputs.items():
            display(data, raw=True, display_id=f"{self.id}-{name}", update=update)  # type: ignore[no-untyped-call]


def text_drawing(text: str) -> Drawing:
    """Returns a drawing of some lines of text."""

    def draw() -> Figure:
        lines = [style.wrap(line, 110, 4) for line in text.splitlines()[:30]]
        figure = style.figure(0.4 + 0.17 * len("\n".join(lines).splitlines()), layout="none")
        figure.text(0.005, 0.5, "\n".join(lines), va="center", **style.literal())
        return figure

    return text, draw


def _keys(drawings: Sequence[Drawing]) -> list[Hashable]:
    return [(at, key) for at, (key, _) in enumerate(drawings)]


def _png_or_error(drawing: Drawing) -> bytes:
    try:
        return style.png(drawing[1]())
    except Exception as error:  # nobody would see it in this thread
        return style.png(text_drawing(explain_failure(error))[1]())


def _stacked(pictures: Sequence[bytes]) -> bytes:
    if len(pictures) == 1:
        return pictures[0]
    rows = [np.asarray(Image.open(io.BytesIO(picture)).convert("RGB")) for picture in pictures]
    Image.fromarray(np.vstack(rows)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


_PARTS = [f"part_{number}" for number in range(16)]
_NEWS = ("version", "answered", "is_live")
_SILENT_SECONDS = 3  # after which a page that has not asked for news probably cannot
_LOST_SECONDS = 7  # in which a page that has the widget in view asks twice
_displayed: "weakref.WeakSet[Instrument]" = weakref.WeakSet()


class Instrument(anywidget.AnyWidget):
    """`build` runs when a control changes, and as the runs in `folders` go on. With `polls`, it
    also runs whenever the page asks for news. `code` shows the same in a new kernel. `values`
    are the first of some controls, and those controls outlast a run that is trained anew."""

    _esm = "\n".join(map(static, ("viewer.js", "chart.js", "instrument.js")))
    _css = static("page.css")
    layout: Any
    part_count = traitlets.Int(len(_PARTS)).tag(sync=True)
    version = traitlets.Int().tag(sync=True)
    answered = traitlets.Int().tag(sync=True)  # the time of the last thing that the user did
    is_live = traitlets.Bool().tag(sync=True)
    code = traitlets.Unicode().tag(sync=True)
    saved_id = traitlets.Unicode().tag(sync=True)
    comm_id = traitlets.Unicode().tag(sync=True)  # by which the page's script finds its model

    def __init__(
        self,
        title: str,
        build: Callable[[Page], None],
        folders: Callable[[], Sequence[Path]] = tuple,
        *,
        code: str = "",
        polls: bool = False,
        values: dict[str, Any] | None = None,
    ) -> None:
        self._title, self._build, self._folders, self._polls = title, build, folders, polls
        self._memory, self._saved = Memory(values or {}), SavedPicture(title)
        self._lasting, self._runs = set(self._memory.values), RunWatch()
        self._feed, self._building = Feed(self.refresh, folders), threading.RLock()
        self._changed_in = dict.fromkeys(_PARTS, 0)  # which version
        self._acted = self._delivered = self._delivered_picture = 0
        self._asked_at = -math.inf
        self._cells: dict[str, str] = {}  # that show it, each with the request that ran it
        self.failure = ""  # why the page is not whole
        self.add_traits(**{name: traitlets.Unicode().tag(sync=True) for name in _PARTS})
        self.refresh()  # first, so that the message which opens the widget holds the whole page
        self.comm_id = uuid.uuid4().hex
        super().__init__(model_id=self.comm_id, code=code, saved_id=self._saved.id)
        self.on_msg(lambda _, message, __: self._receive(message))
        self._feed.start()

    def __repr__(self) -> str:
        return f"<{self._title}>"

    def refresh(self) -> None:
        """Builds the page again. A failure shows in it, where someone sees it."""
        with self._building:
            self._forget_replaced_runs()
            self._withdraw_refusals(lambda refusal: refusal.stamp != stamp_files(refusal.paths))
            acted, page, self.failure = self._acted, Page(self._memory), ""
            is_live = any(map(replica.is_training, self._folders()))
            try:
                self._build(page)
            except Exception as error:
                self.failure = explain_failure(error)
                page.add(words("div.tb-error", self.failure))
                page.drawings.append(text_drawing(self.failure))
            self._page, was_asked = page, acted != self.answered
            most = len(_PARTS) - 1
            parts = [*(page.parts + [""] * most)[:most], "".join(page.parts[most:])]
            state = dict(zip(_PARTS, parts, strict=True)) | {"answered": acted, "is_live": is_live}
            if changed := {k: v for k, v in state.items() if getattr(self, k) != v}:
                self._changed_in |= dict.fromkeys(changed, self.version + 1)
                with self.hold_sync():
                    for name, value in changed.items():
                        setattr(self, name, value)
                    self.version += 1
            drawings = page.drawings or [text_drawing(self._title)]
            self._saved.offer(drawings, may_rest=is_live and not was_asked)

    def wake(self) -> None:
        """Has the page built again, in another thread."""
        self._feed.wake()

    def set_value(self, label: str, value: Any) -> None:
        self._memory.values[label] = value
        self._clear_outcomes()

    def reopen(self) -> None:
        """Takes back what the cell that shows it must not inherit when it is run again."""
        with self._building:
            self._forget_replaced_runs()
            self._withdraw_refusals(lambda _: True)

    def forget(self) -> None:
        """Has every part made afresh, since it may rest on more than the run."""
        with self._building:
            self._memory.made.clear()
            self.refresh()

    def close(self) -> None:
        if self.comm:  # one whose arguments were refused has none, and is closed when collected
            self._feed.close()
            self._saved.cancel()
            _displayed.discard(self)
            self.layout.close()
        super().close()

    def _forget_replaced_runs(self) -> None:
        """What was chosen or said of a run does not hold for the next one in its folder."""
        if not self._runs.finds_new_run(self._folders()):
            return
        memory = self._memory
        for label in memory.values.keys() - self._lasting:
            del memory.values[label]
        memory.made.clear()
        memory.restarts += 1
        self._clear_outcomes()

    def _clear_outcomes(self) -> None:
        self._memory.outcomes.clear()
        self._memory.refusals.clear()

    def _withdraw_refusals(self, is_outdated: Callable[[Refusal], bool]) -> None:
        for label, refusal in self._memory.refusals.copy().items():
            if is_outdated(refusal):
                self._memory.refusals.pop(label, None)
                self._memory.outcomes.pop(label, None)

    def _receive(self, message: dict[str, Any]) -> None:
        if "seen" in message:
            self._asked_at = time.monotonic()
            self._deliver(message["seen"])
            self.send({"saved": self._saved.version})
            # What mends an error may lie outside the runs' folders, where the feed does not look.
            if self._polls or self.failure or self._page.polls or self._memory.refusals:
                self.wake()
        elif "enlarge" in message and self._page.enlarged:
            place = message["enlarge"]
            self.send({"enlarged": place, "html": self._page.enlarged(*place)})
        elif "time" in message:
            if "set" in message:
                self.set_value(message["set"], message["value"])
            elif "submit" in message:
                self.refresh()
                if submit := self._page.submit:
                    typed = message["submit"], message["value"], message["seen_text"]
                    self._act(message["submit"], partial(submit, *typed))
            else:
                self._press(message["press"])
            self._acted = max(self._acted, message["time"])
            self.wake()

    def _press(self, label: str) -> None:
        self.refresh()  # so that a button acts on what the controls say now
        if label in self._page.actions:  # or it has been disabled, as the page now shows
            self._act(label, *self._page.actions[label])

    def _act(self, label: str, action: Callable[[], object], is_slow: bool = False) -> None:
        def act() -> None:
            failure = ""
            with collected_notes() as notes:
                try:
                    action()
                except Exception as error:
                    failure = explain_failure(error)
            outcome = words("div.tb-note", "\n".join(notes)) + words("div.tb-error", failure)
            with self._building:
                self._forget_replaced_runs()  # now, or it would take this outcome too
                self._memory.outcomes[label] = outcome
                if failure:
                    folders = self._folders()
                    paths = [*folders, *self._runs.inputs(folders), *self._page.watched]
                    self._memory.refusals[label] = Refusal(paths, stamp_files(paths))
            self._memory.busy.discard(label)
            self.wake()

        self._clear_outcomes()
        if is_slow:
            self._memory.busy.add(label)
            threading.Thread(target=act, name="tunebook-button", daemon=True).start()
        else:
            act()

    def _deliver(self, seen: int) -> None:
        """Sends again, from the kernel's own thread, what the page lacks. On Colab, what another
        thread sends is lost."""
        if not self._building.acquire(timeout=0.05):
            return  # the next question gets the whole of what is being built
        try:
            if seen < self.version:
                self.send_state(
                    [*(name for name in _PARTS if self._changed_in[name] > seen), *_NEWS]
                )
            self._delivered = self.version
        finally:
            self._building.release()
        if self in _displayed and self._delivered_picture < self._saved.version:
            self._delivered_picture = self._saved.version
            self._saved.publish()

    def _settle(self) -> None:
        """Brings the saved picture up to date now, unless its run is still training."""
        if any(map(replica.is_training, self._folders())) or not self._building.acquire(timeout=1):
            return
        try:
            if self.is_live or self._feed.has_changed():
                self.refresh()
        finally:
            self._building.release()
        self._saved.update()
        self._deliver(self._delivered)

    def _renew_if_run_again(self, request: dict[str, Any]) -> None:
        """Opens a new comm for a cell that is run again. The page may have lost the old one, as
        JupyterLab can when it reloads on a busy machine. One that other cells are using stays."""
        cell = request["metadata"].get("cellId") or request["content"].get("code", "")
        request_id = request["header"]["msg_id"]
        is_again = self._cells.get(cell, request_id) != request_id
        is_in_use = len(self._cells) > 1 and time.monotonic() - self._asked_at < _LOST_SECONDS
        if is_again and not is_in_use:
            with self._building:
                self.layout.close()
                super().close()
                for name in ("_repr_mimebundle_", "_ipython_display_"):
                    self.__dict__.pop(name, None)  # which closing has set to None
                self.layout = ipywidgets.Layout()
                self._model_id = self.comm_id = uuid.uuid4().hex
                self.open()
            self._cells, self._asked_at = {}, -math.inf
        self._cells[cell] = request_id

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:  # type: ignore[override]
        self.refresh()
        self._saved.update()
        return {**self._widget_output()[0], "image/png": self._saved.png}

    def _widget_output(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return super()._repr_mimebundle_() or ({}, {})

    def _ipython_display_(self) -> None:
        if not in_a_notebook():
            print(self)
            return
        self.reopen()
        self.refresh()
        self._saved.update()
        shell: Any = get_ipython()
        if shell:
            self._renew_if_run_again(shell.parent_header)
        data, metadata = self._widget_output()
        # Where the widget cannot be shown, the picture below says all.
        display(data | {"text/plain": ""}, metadata=metadata, raw=True)  # type: ignore[no-untyped-call]
        self._saved.publish(update=False)
        self._delivered, self._delivered_picture = self.version, self._saved.version
        _displayed.add(self)
        if shell and _after_a_cell not in shell.events.callbacks["post_run_cell"]:
            shell.events.register("post_run_cell", _after_a_cell)


def deliver_news() -> None:
    """A cell that waits calls this, since a busy kernel does not hear the page's questions."""
    for instrument in list(_displayed):
        if time.monotonic() - instrument._asked_at > _SILENT_SECONDS:
            instrument._deliver(instrument._delivered)


def _after_a_cell(_: object = None) -> None:
    """A notebook that runs with nobody watching may be saved the moment that its last cell ends."""
    for instrument in list(_displayed):
        if instrument._folders():
            instrument._settle()


def code_for(function: str, folder: Path) -> str:
    """Returns a line that calls one of Tunebook's functions on a folder."""
    path = os.path.relpath(folder) if folder.is_relative_to(Path.cwd()) else str(folder)
    path = remote.url if (remote := replica.of(folder)) else path
    return f"import tunebook as tb; tb.{function}({json.dumps(path, ensure_ascii=False)})"


MOST_OPEN = 50
Widget = TypeVar("Widget", bound=Instrument)
# By what they show, with their runs' folders and jobs. Those last asked for come last.
opened: dict[tuple[Hashable, tuple[tuple[Path, str], ...]], Any] = {}


def shared(name: Hashable, runs: Sequence[RunReader], make: Callable[[], Widget]) -> Widget:
    """Returns the open instrument of this name for these runs, or a new one. Otherwise a cell that
    is run again would add another that follows the run. Past the limit, the oldest whose runs are
    idle are closed."""
    # An instrument's buttons depend on the job, and another may have taken the folder over.
    key = name, tuple((run.folder, run.record.job) for run in runs)
    widget: Widget | None = opened.pop(key, None)
    if widget is None or not widget.comm:
        widget = make()
    else:
        widget.reopen()
    opened[key] = widget
    for old in list(opened)[:-MOST_OPEN]:
        if not opened[old].is_live:
            opened.pop(old).close()
    return widget
