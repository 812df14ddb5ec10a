"""The dataset browser. That of a folder edits it too."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial

from tunebook.data.buckets import usual_sizes, words
from tunebook.data.data_file import Size
from tunebook.data.examples import relocate
from tunebook.data.folders import FolderWatch
from tunebook.diffusion.entries import Entry
from tunebook.diffusion.plan import Plan
from tunebook.diffusion.record import record_of
from tunebook.diffusion.views import dataset
from tunebook.diffusion.views.clips import show_clip
from tunebook.diffusion.views.picture_index import FILTERS, PictureIndex, Show, Source, read_tile
from tunebook.diffusion.views.workshop import MODEL, SEARCH, TRIGGER, Editor, Workshop
from tunebook.errors import TunebookError
from tunebook.views import markup, style
from tunebook.views.gallery import Card
from tunebook.views.instrument import Instrument
from tunebook.views.page import Page

_PLAN_IS_OLD = "Files have changed since this plan was made. Run `tb.plan` again to see them."
_QUICK_SURVEY = 2000  # pictures that were read before


class DatasetBrowser(Instrument):
    def __init__(self, source: Source, resolution: int | Size) -> None:
        usual_sizes(resolution)  # refuses a bad one
        self._source, self._workshop = source, Workshop(self.wake)
        self._unsaved: dict[str, str] = {}
        self._take(PictureIndex(source))
        run = self._index.run
        self._data_version, self._surveyed = self._version_now(), set[PictureIndex]()
        self._was_shown = False
        self._lists = 0  # how often the list of files was to be made again
        self._sizes = {
            f"{size} buckets" if isinstance(size, int) else words(size, " × "): size
            for size in (resolution, 512, 768, 1024, (512, 512))
        }
        title = f"Dataset browser of {self._index.folder.name}"
        super().__init__(title, self._show, lambda: [run.folder] if run else [], polls=True)

    def prefill(self, trigger: str | None, model: str | None) -> None:
        """Takes the arguments of the cell that shows it, which may be run again after a look."""
        if not self._editor and (trigger or model):
            raise TunebookError("trigger and model are for a folder; a plan or a run has its own")
        if self._editor and self._was_shown:
            self._read_again()
        for label, value in ((TRIGGER, trigger), (MODEL, model)):
            if value is not None:
                self.set_value(label, value)
        self._was_shown = True
        self.refresh()

    def _take(self, index: PictureIndex) -> None:
        self._index, run = index, index.run
        self._files = FolderWatch(relocate(record_of(run)).data if run else index.folder)
        self._editor = index.dataset and Editor(
            index, index.dataset, self._read_again, self._unsaved
        )

    def _version_now(self) -> Hashable:
        """Returns a key that changes when the files do, and once a run has cropped its pictures."""
        run = self._index.run
        if run is None:
            return self._files.version()
        examples, is_starting = tuple(record_of(run).in_use), run.status.state == "starting"
        return self._files.version(), examples, is_starting, run.log.position()[0]

    def _read_again(self, keeps_list: bool = False) -> None:
        with self._building:
            self._files.forget()
            self._data_version = self._version_now()
            self._take(PictureIndex(self._source))
            self._lists += not keeps_list
            if self._surveyed and keeps_list and self._index.count <= _QUICK_SURVEY:
                self._index.survey()
            elif self._surveyed:
                self._survey()

    def _survey(self) -> None:
        """Starts the survey in a thread of its own, so that paging goes on meanwhile."""
        if self._index not in self._surveyed:
            self._surveyed = {self._index}
            threading.Thread(target=self._index.survey, args=[self.wake], daemon=True).start()

    def _show(self, page: Page) -> None:
        is_old = self._version_now() != self._data_version
        if is_old and not isinstance(self._source, Plan):
            self._read_again()
            is_old = False
        page.add(markup.words("div.tb-error", _PLAN_IS_OLD if is_old else ""))
        index, editor, workshop = self._index, self._editor, self._workshop
        page.watch(index.folder)
        tool = workshop.show_top(page, index, editor) if editor else ""
        chosen, number, size = self._choose(page)
        if editor:
            workshop.show_tool(page, tool, index, editor, chosen or [])
            editor.show_unsaved(page)
        if chosen is None:
            return
        shown = style.paged(chosen, number, dataset.PAGE)
        key = index, index.groups is None, tuple(entry.path for entry in shown), size
        tiles = page.cached("tiles", key, lambda: list(map(read_tile, shown)))
        where = style.page_words(chosen, number, dataset.PAGE)

        def with_controls(card: Card, entry: Entry) -> Card:
            warning = "; ".join(filter(None, [card.warning, *workshop.remarks(entry)]))
            if editor and editor.is_writable and entry.file:
                return replace(card, warning=warning, controls=editor.controls(page, entry))
            return replace(card, warning=warning)

        page.add(dataset.alert(index, tiles))
        gallery = dataset.dataset_gallery(index, tiles, size, where, with_controls)
        buckets = dataset.buckets_table(index, size)
        page.add(gallery.html(), buckets.html() if buckets else "")
        page.save((key, where), partial(dataset.dataset_figure, index, tiles, size, where))
        show_clip(page, [tile.entry for tile in tiles])

    def _choose(self, page: Page) -> tuple[Sequence[Entry] | None, int, int | Size]:
        """Adds the controls that say what to list. Returns the files, or None until they are read,
        the page of them, and the size to crop to."""
        index, workshop = self._index, self._workshop
        is_read = index.groups is not None
        filters: dict[str, Callable[[Entry], object]] = {}
        if self._editor:
            filters = {
                "lacking the trigger": workshop.lacks_trigger,
                "cut off": workshop.lost_words,
            }
        with page.row():
            size = next(iter(self._sizes.values()))
            size = size if index.is_framed else page.select("Crop to", self._sizes)
            offered = page.cached("choices", (index, is_read, size), partial(_choices, index, size))
            show = page.select("Show", offered | {name: name for name in filters})
            search, test = page.text(SEARCH, "", "name or caption"), filters.get(str(show))
            query = "all" if test else show, search, size
            if is_waiting := index.needs_survey(query[0]):
                self._survey()

            def select() -> list[str]:
                return [e.path for e in index.select(*query) if not test or test(e)]

            key = self._lists, is_read, show, query, test and workshop.version
            names = [] if is_waiting else page.cached("chosen", key, select)
            number = page.pager(len(names), dataset.PAGE, of=(show, query))
            if index in self._surveyed and not is_read:
                page.add(markup.words("span", f"Read {index.surveyed:,} of {index.count:,}"))
            elif not is_read:
                tip = "Find damaged pictures, look-alikes and buckets"
                page.button("Read all", self._survey, tip)
        chosen = [index.entries[name] for name in names if name in index.entries]
        return None if is_waiting else chosen, number, size


def _choices(index: PictureIndex, size: int | Size) -> dict[str, Show]:
    buckets = {words(bucket, " × "): bucket for bucket in index.buckets(size)}
    return {name: name for name in FILTERS} | buckets
