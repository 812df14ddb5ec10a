"""The dataset browser's tools. `Editor` edits one file at a time and undoes any edit, and
`Workshop` changes words, captions and looks across a whole folder."""

import difflib
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tunebook.data import edits, history, looks
from tunebook.data.captions import clean, refuse_hiding
from tunebook.data.history import Change
from tunebook.data.scan import Dataset
from tunebook.data.words import (
    ACTIONS,
    MATCHES,
    WORDS,
    change_words,
    fill_placeholder,
    has_trigger,
    longer_tags,
    with_trigger,
    word_counts,
)
from tunebook.diffusion import captioning, embeddings, models
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.dataset import map_figure, map_html
from tunebook.diffusion.views.picture_index import PictureIndex
from tunebook.errors import TunebookError, counted, printable, require, tell
from tunebook.launch.sampling_process import call
from tunebook.views import style
from tunebook.views.markup import escape, tag, words
from tunebook.views.page import Page

_CAPTION = "Caption of "


class Editor:
    """Edits the folder as `index` found it. `on_edit` is then told whether the list of files must
    stay as it is, as it should under someone who works through it. `unsaved` keeps the
    messages that have what was typed and could not be saved."""

    def __init__(
        self,
        index: PictureIndex,
        dataset: Dataset,
        on_edit: Callable[[bool], None],
        unsaved: dict[str, str],
    ) -> None:
        self.folder, self.dataset, self._on_edit = index.folder, dataset, on_edit
        self.is_writable = os.access(self.folder, os.W_OK)
        self._unsaved = unsaved

    def do(self, action: Callable[[], object], keeps_list: bool = False) -> None:
        try:
            action()
        finally:
            self._on_edit(keeps_list)

    def edit(self, title: str, changes: Sequence[Change], keeps_list: bool = False) -> None:
        self.do(partial(edits.edit, self.folder, title, changes), keeps_list)

    def show_history(self, page: Page) -> None:
        page.submit = self._submit
        last, undone, fault = page.cached("history", self, self._read_history)
        for label, action, edit in (("Undo", edits.undo, last), ("Redo", edits.redo, undone)):
            press, tip = partial(self.do, partial(action, self.folder)), edit.title if edit else ""
            page.button(label, press, tip, is_enabled=bool(edit) and self.is_writable)
        last_edit = last and f"Last edit: {style.shorten(last.title, 60)}"
        is_cut = last and not last.is_finished
        page.add(
            words("span.tb-hint", f"{last_edit or ''}{', which is not finished' if is_cut else ''}")
        )
        page.add(words("div.tb-error", fault))

    def _read_history(self) -> tuple[edits.Edit | None, edits.Edit | None, str]:
        """Returns the edits that Undo and Redo act on, or else why they are not known."""
        try:
            return *edits.next_edits(self.folder), ""
        except TunebookError as error:
            return None, None, str(error)

    def show_unsaved(self, page: Page) -> None:
        """Adds the captions that could not be saved, since their cards may be on another page."""
        with page.row():
            page.add(*(words("div.tb-error", message) for message in self._unsaved.values()))
            if self._unsaved:
                page.button("Dismiss", self._unsaved.clear)

    def controls(self, page: Page, entry: Entry) -> str:
        """Returns the HTML under a picture. Its shape never varies, so that a field keeps its
        place, and what is being typed there, when the page changes."""
        name, caption = entry.path, self.dataset.captions.get(entry.path, "")
        field = _CAPTION + printable(name)
        offers = edits.offers(self.folder, entry, partial(self.do, keeps_list=True))
        if entry.is_model_written:
            offers = {"Accept": partial(self._accept, entry)} | offers
        area = page.text_area(field, caption, entry.caption or "Type a caption")
        return area + page.inline_buttons(name, offers) + tag("div", page.outcome(field))

    def _accept(self, entry: Entry) -> None:
        signed = self.dataset.marks.model_written[entry.path]
        change = history.mark_change(entry.file, "model_written", signed, None)
        self.edit(f"accept the caption of {entry.path}", [change], keeps_list=True)

    def _submit(self, field: str, typed: str, seen: str) -> None:
        """Saves what was typed over the caption that was `seen`."""
        dataset, shown = self.dataset, field.removeprefix(_CAPTION)
        name = next((path for path in dataset.files if printable(path) == shown), None)
        try:
            if name is None or printable(dataset.captions.get(name, "")) != seen.strip():
                raise TunebookError(
                    f"{shown}: was changed meanwhile by another program, so nothing was saved"
                )
            changes = history.caption_changes(dataset, {name: typed})
            if changes and name not in dataset.captions:
                refuse_hiding(self.folder, [name])
            self.edit(f"the caption of {name}", changes, keeps_list=True)
        except TunebookError as error:
            self._unsaved[field] = f"{error}. You typed: {typed}"
            raise TunebookError(self._unsaved[field]) from error
        self._unsaved.pop(field, None)
        places = {(change.file, change.key) for change in changes}
        for other, homes in dataset.homes.items():
            if other != name and any(home[:2] in places for home in homes):
                tell(f"{other} shares this caption, and has changed too")


TRIGGER, MODEL, SEARCH = "Trigger", "Model to train", "Search"
_TOOLS = ("Browse", "Change words", "Caption", "Look")
_MOST_WORDS, _MOST_PREVIEWED = 30, 8


class _Stopped(Exception):
    pass


class Workshop:
    """The tools for a whole folder. They outlast the browser's pages, and work in threads."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake, self._progress, self._is_stopping = wake, "", False
        self._lost: dict[tuple[str, str], str] = {}  # by model and text
        self._faults: dict[str, str] = {}  # by model
        self._reader: threading.Thread | None = None
        self._trigger = self._model = ""
        self._applied: dict[tuple[str, ...], dict[str, str]] = {}  # the last Apply's captions

    @property
    def version(self) -> object:
        """A key that changes when `lacks_trigger` or `lost_words` may give another answer."""
        return self._trigger, self._model, len(self._lost)

    def show_top(self, page: Page, index: PictureIndex, editor: Editor) -> str:
        """Adds the row that every tool has, and returns the tool that is chosen."""
        with page.row():
            tool = page.tabs("Tool", _TOOLS)
            editor.show_history(page)
        with page.row():
            self._trigger = page.text(TRIGGER, "", "such as sks dog").strip()
            model = page.text(MODEL, "", "to see where it cuts captions off").strip()
            if model != self._model:
                self._model, self._faults = model, {}
            page.add(words("span", self._progress))
            if self._progress:
                page.button("Stop", partial(setattr, self, "_is_stopping", True))
        key = index, self.version, len(self._faults), self._reader
        page.show("caption facts", key, partial(self._caption_facts, index, editor))
        return tool

    def lacks_trigger(self, entry: Entry) -> bool:
        if not self._trigger or entry.is_class or not entry.caption:
            return False
        return not has_trigger(fill_placeholder(entry.caption, self._trigger), self._trigger)

    def lost_words(self, entry: Entry) -> str:
        lost = (self._lost.get((self._model, text), "") for text in self._texts(entry))
        return max(lost, key=len, default="")

    def remarks(self, entry: Entry) -> list[str]:
        remarks = ["lacks the trigger"] if self.lacks_trigger(entry) else []
        if lost := self.lost_words(entry):
            remarks.append(f"the text encoder cuts off “{lost}”")
        return remarks

    def _texts(self, entry: Entry) -> list[str]:
        if not entry.caption:
            return []
        is_added = self._trigger and not entry.is_class
        return [with_trigger(entry.caption, self._trigger) if is_added else entry.caption]

    def _caption_facts(self, index: PictureIndex, editor: Editor) -> str:
        entries = [
            entry for entry in index.entries.values() if entry.caption and not entry.is_dropped
        ]
        texts = {text for entry in entries for text in self._texts(entry)}
        unread = [text for text in texts if (self._model, text) not in self._lost]
        if unread and self._model and self._model not in self._faults and not self._reader:
            self._reader = threading.Thread(target=self._read, args=(self._model, unread))
            self._reader.daemon = True
            self._reader.start()
        counts = {
            "model-written": sum(entry.is_model_written for entry in entries),
            "lacking the trigger": sum(map(self.lacks_trigger, entries)),
            "cut off": sum(bool(self.lost_words(entry)) for entry in entries),
        }
        links = [
            words("button.tb-chip", f"{count:,} {choice}", data_name="Show", data_value=choice)
            for choice, count in counts.items()
            if count
        ]
        busy = words("span.tb-hint", "Counting tokens…" if self._reader else "")
        locked = f"{index.folder}: is read-only, so it cannot be edited. Allow writing, or copy it"
        return (
            tag("div.tb-row", *links, busy)
            + words("div.tb-error", self._faults.get(self._model, ""))
            + words("div.tb-note", "" if editor.is_writable else locked)
        )

    def _read(self, model: str, texts: list[str]) -> None:
        try:
            require("torch", "Counting a model's tokens", "torch", "diffusers", "transformers")
            lost = call(models.lost_words, embeddings.name_of(model), texts)
            self._lost |= {(model, text): lost.get(text, "") for text in texts}
        except TunebookError as error:
            self._faults[model] = str(error)
        finally:
            self._reader = None
            self._wake()

    def show_tool(
        self, page: Page, tool: str, index: PictureIndex, editor: Editor, chosen: Sequence[Entry]
    ) -> None:
        with page.row("div.tb-tool"):
            if tool == "Change words":
                _show_words(page, editor, chosen, self._trigger, self._applied)
            elif tool == "Caption":
                self._show_captioning(page, index, editor)
            elif tool == "Look":
                self._show_look(page, index, editor)

    def _show_captioning(self, page: Page, index: PictureIndex, editor: Editor) -> None:
        with page.row():
            instruction = page.text("Instruction", captioning.INSTRUCTION).strip()
        with page.row():
            model = page.text("Captioning model", "", "the best for this machine").strip()
            is_again = page.checkbox("Write model-written captions again")
            replaced: captioning.Replaced = "the model's" if is_again else "none"
            custom_instruction = instruction if instruction != captioning.INSTRUCTION else ""
            method = captioning.Method(
                self._trigger or None, custom_instruction or None, model or None
            )
            work = partial(
                captioning.caption, index.folder, method, replaced, self._track, by_hand=True
            )
            page.button(
                "Write captions",
                partial(self._run, editor, work),
                "For the files that have none. A person's caption is never replaced",
                is_enabled=editor.is_writable and not self._progress,
                is_primary=True,
                is_slow=True,
            )

    def _show_look(self, page: Page, index: PictureIndex, editor: Editor) -> None:
        def look() -> None:
            index.survey()
            embeddings.embed_files(index.readable(), looks.MODEL, self._track)
            looks.judge(index.readable(), looks.MODEL, self._track)

        found = index.verdict
        is_done = index.groups is not None and len(found.looks) == len(index.readable())
        with page.row():
            page.button(
                "Look at the pictures",
                partial(self._run, editor, look),
                is_enabled=not is_done and not self._progress,
                is_primary=True,
                is_slow=True,
            )
            about = "DINOv2 finds what does not belong, copies and blur"
            if found.looks:
                flagged = len({problem.path for problem in found.problems})
                about = f"{counted(len(found.looks), 'picture')} looked at, {flagged:,} flagged"
            page.add(words("span.tb-hint", ". ".join([about, *found.notes])))
        if found.looks:
            key, shown = tuple(found.looks.items()), (index.entries, found.looks)
            page.show("map", key, partial(map_html, *shown, SEARCH))
            page.save(key, partial(map_figure, *shown))

    def _run(self, editor: Editor, work: Callable[[], object]) -> None:
        self._progress, self._is_stopping = "Starting…", False
        try:
            with suppress(_Stopped):
                editor.do(work)
                return
            tell("Stopped. What was done is kept, and the button goes on from there.")
        finally:
            self._progress = ""

    def _track(self, items: Sequence[Any], label: str) -> Iterator[Any]:
        for done, item in enumerate(items):
            if self._is_stopping:
                raise _Stopped
            self._progress = f"{label}: {done:,} of {len(items):,}"
            if label == "Captioning" or done % 50 == 0:
                self._wake()
            yield item


def _show_words(
    page: Page,
    editor: Editor,
    chosen: Sequence[Entry],
    trigger: str,
    applied: dict[tuple[str, ...], dict[str, str]],
) -> None:
    """Changes the captions that are listed. A class picture must not gain the subject's words, and
    a file that has no caption would no longer get one from the model. A caption that is still as
    the last Apply left it does not get the same change twice."""
    dataset = editor.dataset
    old_captions = {
        e.path: text for e in chosen if (text := dataset.captions.get(e.path)) and not e.is_class
    }
    key = editor, tuple(old_captions)
    with page.row():
        match = page.select("Match", {name: name for name in MATCHES})
    texts = list(old_captions.values())
    page.show("word counts", (key, match), partial(_word_counts, texts, match))
    with page.row():
        action = page.select("Change", {name: name for name in ACTIONS})
        word = page.text("Word", "", "or several", is_eager=True).strip()
        other = page.text("With", is_eager=True).strip() if action == "Replace" else ""
        change = action, word, other, trigger, match

        def plan() -> dict[str, str]:
            left = old_captions.items() - applied.get(change, {}).items()
            new = ((name, change_words(old, *change)) for name, old in sorted(left))
            return {name: text for name, text in new if text != old_captions[name]} if word else {}

        new = page.cached("changed words", (key, change), plan)
        title = f"{action.split()[0].lower()} “{word}”" + (f" with “{other}”" if other else "")
        title += f" in {counted(len(new), 'caption')}"

        def apply() -> None:
            marks = history.still_model_written(dataset, new)
            changes = history.caption_changes(dataset, new) + marks
            captions = applied.get(change, {}) | {name: clean(text) for name, text in new.items()}
            applied.clear()
            applied[change] = captions
            editor.edit(title, changes)

        page.button("Apply", apply, is_enabled=bool(new) and editor.is_writable, is_primary=True)
    rows = [
        tag("tr", words("td", name), tag("td.tb-text", _difference(old_captions[name], text)))
        for name, text in list(new.items())[:_MOST_PREVIEWED]
    ]
    listed = counted(len(old_captions), "caption")
    preview = f"This would change {len(new):,} of the {listed} listed below"
    if any(entry.is_class for entry in chosen):
        preview += ", class pictures apart"
    page.add(words("p", preview) + tag("table.tb-table.tb-preview", *rows) if word else "")
    is_trigger_added = word == trigger and action.startswith("Add")
    hint = partial(_longer_tags_hint, texts if word and not is_trigger_added else [], word, match)
    page.show("longer tags", (key, change), hint)


def _longer_tags_hint(captions: Sequence[str], word: str, match: str) -> str:
    """Returns a note of the tags that are passed over because the word is only a part of them."""
    found = [tags for caption in captions if (tags := longer_tags(caption, word, match))]
    if not found:
        return ""
    commonest = Counter(name for tags in found for name in tags).most_common(3)
    examples = ", ".join(f"“{style.shorten(name, 40)}”" for name, _ in commonest)
    return words(
        "p.tb-hint",
        f"In {counted(len(found), 'caption')}, “{word}” is part of a longer tag, which does not "
        f"count: {examples}. To count those too, set Match to “{WORDS}”.",
    )


def _word_counts(captions: Sequence[str], match: str) -> str:
    chips = [
        words("button.tb-chip", f"{word} {count:,}", data_name="Word", data_value=word)
        for word, count in word_counts(captions, match).most_common(_MOST_WORDS)
    ]
    title = words("h4", "The commonest tags and words, and how many captions have each")
    return title + tag("div.tb-chips", *chips) if chips else ""


def _difference(old: str, new: str) -> str:
    before, after = (re.findall(r"\w+|\W", caption[:2000]) for caption in (old, new))
    parts = []
    for operation, *ends in difflib.SequenceMatcher(None, before, after, False).get_opcodes():
        gone, come = "".join(before[slice(*ends[:2])]), "".join(after[slice(*ends[2:])])
        parts.append(
            escape(gone) if operation == "equal" else words("del", gone) + words("ins", come)
        )
    return "".join(parts)
