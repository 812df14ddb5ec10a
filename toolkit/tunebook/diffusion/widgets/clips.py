"""The part of the dataset browser that shows one clip before and after bucketing."""

from collections.abc import Sequence

from tunebook.diffusion.entries import Entry
from tunebook.diffusion.views.clip_preview import central, preview_clip
from tunebook.diffusion.views.clips import clip_figure, clip_players
from tunebook.errors import printable
from tunebook.widgets.page import Page


def show_clip(page: Page, entries: Sequence[Entry]) -> None:
    """Offers the clips among these entries, if there are any."""
    clips = {printable(e.path): e for e in sorted(entries, key=lambda e: e.is_dropped) if e.is_clip}
    if not clips:
        return
    with page.row():
        entry = page.select("Clip", clips)
        windows = {f"{n}: {view.window}": n for n, view in enumerate(central(entry), 1)}
        number = page.select("Window", windows) if windows else 1
    shown = page.cached("preview", (entry, number), lambda: preview_clip(entry, number))
    page.figure("The clip's frames", (entry, number), lambda: clip_figure(shown))
    page.show("players", (entry, number), lambda: clip_players(shown))
