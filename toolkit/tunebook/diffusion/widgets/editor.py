"""The part of the dataset browser that edits one file at a time, and undoes any edit."""

import os
from collections.abc import Callable, Sequence
from functools import partial

from tunebook.data import edits, history
from tunebook.data.captions import refuse_hiding
from tunebook.data.check import Listing
from tunebook.data.history import Change
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.picture_index import PictureIndex
from tunebook.errors import TunebookError, printable, tell
from tunebook.views import style
from tunebook.views.markup import tag, words
from tunebook.widgets.page import Page

_CAPTION = "Caption of "


class Editor:
    """Edits the folder as `index` found it. `on_edit` is then told whether the list of files must
    stay as it is, as it should under someone who works through it. `unsaved` keeps the
    messages that have what was typed and could not be saved."""

    def __init__(
        self,
        index: PictureIndex,
        listing: Listing,
        on_edit: Callable[[bool], None],
        unsaved: dict[str, str],
    ) -> None:
        self.folder, self.listing, self._on_edit = index.folder, listing, on_edit
        self.is_writable = os.access(self.folder, os.W_OK)
        self._unsaved = unsaved

    def do(self, action: Callable[[], object], keeps_list: bool = False) -> None:
        try:
            action()
        finally:
            self._on_edit(keeps_list)

    def edit(self, title: str, own: Sequence[Change], keeps_list: bool = False) -> None:
        self.do(partial(edits.edit, self.folder, title, own), keeps_list)

    def show_history(self, page: Page) -> None:
        page.submit = self._submit
        last, undone, fault = page.cached("history", self, self._read_history)
        for label, action, edit in (("Undo", edits.undo, last), ("Redo", edits.redo, undone)):
            press, tip = partial(self.do, partial(action, self.folder)), edit.title if edit else ""
            page.button(label, press, tip, is_enabled=bool(edit) and self.is_writable)
        said = last and f"Last edit: {style.shorten(last.title, 60)}"
        is_cut = last and not last.is_finished
        page.add(
            words("span.tb-hint", f"{said or ''}{', which is not finished' if is_cut else ''}")
        )
        page.add(words("div.tb-error", fault))

    def _read_history(self) -> tuple[edits.Edit | None, edits.Edit | None, str]:
        """Returns the edits that Undo and Redo act on, or else why they are not known."""
        try:
            return *edits.next_edits(self.folder), ""
        except TunebookError as error:
            return None, None, str(error)

    def show_unsaved(self, page: Page) -> None:
        """The card that has such a message may be on another page by now."""
        with page.row():
            page.add(*(words("div.tb-error", each) for each in self._unsaved.values()))
            if self._unsaved:
                page.button("Dismiss", self._unsaved.clear)

    def controls(self, page: Page, entry: Entry) -> str:
        """Returns the HTML under a picture. Its shape never varies, so that a field keeps its
        place, and what is being typed there, when the page changes."""
        name, caption = entry.path, self.listing.captions.get(entry.path, "")
        field = _CAPTION + printable(name)
        offers = edits.offers(self.folder, entry, partial(self.do, keeps_list=True))
        if entry.is_model_written:
            offers = {"Accept": partial(self._accept, entry)} | offers
        area = page.text_area(field, caption, entry.caption or "Type a caption")
        return area + page.inline_buttons(name, offers) + tag("div", page.outcome(field))

    def _accept(self, entry: Entry) -> None:
        signed = self.listing.marks.model_written[entry.path]
        change = history.mark_change(entry.file, "model_written", signed, None)
        self.edit(f"accept the caption of {entry.path}", [change], keeps_list=True)

    def _submit(self, field: str, typed: str, seen: str) -> None:
        """Saves what was typed over the caption that was `seen`."""
        listing, shown = self.listing, field.removeprefix(_CAPTION)
        name = next((each for each in listing.every_file if printable(each) == shown), None)
        try:
            if name is None or printable(listing.captions.get(name, "")) != seen.strip():
                raise TunebookError(
                    f"{shown}: was changed meanwhile by another program, so nothing was saved"
                )
            own = history.caption_changes(listing, {name: typed})
            if own and name not in listing.captions:
                refuse_hiding(self.folder, [name])
            self.edit(f"the caption of {name}", own, keeps_list=True)
        except TunebookError as error:
            self._unsaved[field] = f"{error}. You typed: {typed}"
            raise TunebookError(self._unsaved[field]) from error
        self._unsaved.pop(field, None)
        places = {(each.file, each.key) for each in own}
        for other, homes in listing.homes.items():
            if other != name and any(home[:2] in places for home in homes):
                tell(f"{other} shares this caption, and has changed too")
