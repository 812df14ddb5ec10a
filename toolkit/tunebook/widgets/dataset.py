"""The dataset browser."""

import threading
from collections.abc import Hashable
from functools import lru_cache

import ipywidgets as w
from matplotlib.figure import Figure

from tunebook.analysis.album import KINDS, Album, Show, Source, tile
from tunebook.analysis.shelf import Entry
from tunebook.core.settings import Size
from tunebook.data.buckets import usual_sizes, words
from tunebook.views import dataset, markup, style, tables
from tunebook.widgets import controls
from tunebook.widgets.clips import ClipPanel
from tunebook.widgets.instrument import Instrument
from tunebook.widgets.panels import Plot


def dataset_browser(source: Source, resolution: int | Size) -> Instrument:
    usual_sizes(resolution)  # refuses a bad one
    album = Album(source)
    run, version, surveyor = album.run, _version(album), None
    show, pager = controls.dropdown("Show", [], 240), controls.Pager(dataset.PAGE)
    search = w.Text(
        description="Search", placeholder="name or caption", continuous_update=False,
        style=controls.TIGHT, layout={"width": "210px"},
    )  # fmt: skip
    sizes = dict.fromkeys([resolution, 512, 768, 1024, (512, 512)])
    names = [f"{s} buckets" if isinstance(s, int) else f"{s[0]} × {s[1]}" for s in sizes]
    crop = controls.dropdown("Crop to", list(zip(names, sizes, strict=True)), 190)
    read_all = controls.button("Read all", "Find damaged pictures, look-alikes and buckets")
    plot, progress, details = Plot("dataset"), w.HTML(), w.HTML()
    clips, on_page = ClipPanel(), list[Entry]()
    pager.restart_on(show, search)
    read = lru_cache(4 * dataset.PAGE)(tile)

    def survey(*_: object) -> None:
        """In a thread of its own, so that paging goes on meanwhile."""
        nonlocal surveyor
        if surveyor is None:
            surveyor = threading.Thread(target=album.survey, args=[instrument.wake], daemon=True)
            surveyor.start()

    read_all.on_click(survey)

    @lru_cache(1)
    def choices(_: Hashable, size: int | Size) -> list[tuple[str, Show]]:
        counts = album.buckets(size).items()
        return [*((k, k) for k in KINDS), *((f"{words(s, ' × ')}: {n:,}", s) for s, n in counts)]

    def update() -> None:
        nonlocal album, version, surveyor
        if run and (now := _version(album)) != version:
            album, version, surveyor = Album(run), now, None
        is_read = album.groups is not None
        controls.offer(show, choices((album, is_read), crop.value))
        if is_waiting := album.needs_survey(show.value):
            survey()
        read_all.layout.display = "none" if is_read or surveyor else None
        busy = surveyor and not is_read
        progress.value = markup.text(f"Read {album.surveyed:,} of {album.count:,}" if busy else "")
        asked, wanted = (show.value, search.value, crop.value), pager.page.value

        def draw() -> Figure:
            chosen = album.select(*asked)
            page = pager.choose(len(chosen), wanted)
            tiles = [read(entry) for entry in style.paged(chosen, page, dataset.PAGE)]
            on_page[:] = [each.entry for each in tiles]
            details.value = tables.entries_table(on_page)
            where = style.page_words(chosen, page, dataset.PAGE)
            return dataset.dataset_figure(album, tiles, asked[2], where)

        plot.show((album, is_read, asked, wanted), None if is_waiting else draw)
        details.layout.display = "none" if is_waiting else None
        clips.update([] if is_waiting else on_page)

    bar = controls.row(
        show, search, *([] if album.is_framed else [crop]), pager.box, read_all, progress
    )
    title = f"Dataset browser of {album.folder.name}"
    instrument = Instrument(
        title, [bar, plot.box, clips.box, details], update, [run] if run else []
    )
    return instrument


def _version(album: Album) -> Hashable:
    """Changes when a run's pictures do, and once it has cropped them."""
    if album.run is None:
        return None
    return tuple(album.run._record().active), album.run.status.state == "starting"
