"""A dataset that is read a page at a time, and whole only when a question needs all of it."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from tunebook.analysis import likeness, shelf
from tunebook.analysis.shelf import Entry
from tunebook.core.errors import TunebookError, suggest
from tunebook.core.noise import Pixels
from tunebook.core.settings import Size
from tunebook.core.streams import Floats
from tunebook.data import buckets, clips, frames, images
from tunebook.data.buckets import View
from tunebook.data.plan import Forecast
from tunebook.data.timeline import Clip
from tunebook.store import pictures
from tunebook.store import record as records
from tunebook.store.reader import as_run
from tunebook.store.record import DamagedError

KINDS = ("all", "problems", "dropped", "near-duplicates", "no caption")
READ_AT_ONCE = 100  # a dataset up to this size is surveyed unasked
MOST_COMPARED = 30_000  # every pair is compared
RESOLUTION = 512
_CHANGED = "has changed since it was read"
Source = str | os.PathLike[str] | Forecast
Show = str | tuple[int, ...]  # one of KINDS, or a bucket


@dataclass(frozen=True, eq=False)
class Tile:
    entry: Entry  # with all that reading it has told
    picture: Pixels | None
    is_original: bool  # or else a run's crop of it


class Album:
    def __init__(self, source: Source, surveys: bool = True) -> None:
        self.run, self.is_framed = None, True  # its entries say how they are cropped
        if isinstance(source, Forecast):
            self.folder, self.entries = source.folder, shelf.of_plan(source)
        elif isinstance(source, str | os.PathLike):
            self.folder = Path(os.path.expanduser(source)).resolve()
            if not self.folder.is_dir():
                raise TunebookError(f"{self.folder}: no such folder")
            self.is_framed = records.is_run(self.folder)
            self.run = as_run(source) if self.is_framed else None
            if self.run:
                self.run._record().refuse_keras("record of its examples")
            self.entries = shelf.of_run(self.run) if self.run else shelf.of_folder(self.folder)
        else:
            raise TunebookError(
                "give a folder of pictures, such as `config.data`, or a run, or `tb.plan(config)`"
            )
        self.count = sum(entry.file is not None for entry in self.entries.values())
        self.groups: dict[str, str] | None = None  # after a survey: each look-alike's first
        self.surveyed = 0
        if surveys and self.count <= READ_AT_ONCE:
            self.survey()

    def survey(self, on_progress: Callable[[], object] = lambda: None) -> None:
        """Read every picture once, for its size, its faults and its look-alikes."""
        if self.groups is not None:
            return
        entries, outlines, digests = dict(self.entries), {}, {}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for entry, outline in pool.map(_outlined, self.entries.values()):
                entries[entry.name] = entry
                self.surveyed += entry.file is not None
                if self.surveyed % 100 == 0:
                    on_progress()
                if outline is not None and not entry.is_dropped:
                    outlines[entry.name], digests[entry.name] = outline, entry.digest
        names, groups = list(outlines)[:MOST_COMPARED], dict[str, str]()
        # Clips of one scene look alike in any one frame, so only their exact copies count.
        stills = [name for name in names if not entries[name].is_clip]
        twins = likeness.twins(np.array([outlines[name] for name in stills])).items()
        pairs = [(stills[later], stills[at], score) for later, (at, score) in twins]
        firsts: dict[str | None, str] = {}
        for name in (name for name in names if entries[name].is_clip):
            if (first := firsts.setdefault(digests[name], name)) != name:
                pairs.append((name, first, 1))
        for name, other, score in pairs:
            groups[name] = groups.setdefault(other, other)
            is_exact = digests[name] == digests[other]
            note = f"is a duplicate of {other}" if is_exact else f"looks like {other} ({score:.0%})"
            entries[name] = replace(entries[name], problems=(*entries[name].problems, note))
        self.entries, self.groups = entries, groups
        on_progress()

    def views(self, entry: Entry, resolution: int | Size) -> Sequence[View]:
        """A run's own crops; or for a folder, the one that this resolution would give."""
        if self.is_framed or not entry.size or entry.is_dropped:
            return entry.views
        return [View(buckets.nearest(entry.size, buckets.usual_sizes(resolution)))]

    def buckets(self, resolution: int | Size) -> dict[tuple[int, ...], int]:
        """How many pictures each has, from tall to wide. Empty for a folder before its survey."""
        trained = (e for e in self.entries.values() if not e.is_dropped and not e.is_held_out)
        views = (self.views(entry, resolution) for entry in trained)
        firsts = sorted(
            (each[0] for each in views if each),
            key=lambda v: (v.bucket[:-2], v.size[0] / v.size[1]),
        )
        return dict(Counter(view.bucket for view in firsts))

    def select(self, show: Show, search: str, resolution: int | Size) -> list[Entry]:
        """The entries of one of KINDS or of one bucket, whose name or caption has `search`."""
        if not isinstance(show, tuple | list) and show not in KINDS:
            raise TunebookError(f'cannot show "{show}"; {suggest(str(show), KINDS)}')
        if self.needs_survey(show):
            self.survey()
        groups, entries = self.groups or {}, list(self.entries.values())
        if show == "near-duplicates":
            entries = sorted((e for e in entries if e.name in groups), key=lambda e: groups[e.name])
        elif show in ("problems", "dropped"):
            entries = [e for e in entries if (e.is_dropped if show == "dropped" else e.problems)]
        elif show == "no caption":
            entries = [e for e in entries if e.file and not e.caption and not e.is_dropped]
        elif show != "all":
            sizes = ([view.bucket for view in self.views(e, resolution)] for e in entries)
            entries = [e for e, own in zip(entries, sizes, strict=True) if tuple(show) in own]
        wanted = search.strip().casefold()
        return [e for e in entries if wanted in f"{e.name}\n{e.caption or ''}".casefold()]

    def needs_survey(self, show: Show) -> bool:
        is_known = show in ("all", "no caption") or (self.is_framed and not isinstance(show, str))
        return self.groups is None and not is_known


def tile(entry: Entry, side: int = 256) -> Tile:
    entry, picture, is_original = _open(entry, side)
    if picture:
        picture.thumbnail((side, side))
    return Tile(entry, np.asarray(picture) if picture else None, is_original)


def open_clip(entry: Entry) -> tuple[Entry, Clip]:
    """Raises ValueError with the cause."""
    assert entry.file
    clip, digest = clips.probe(entry.file), clips.digest(entry.file)
    if entry.digest not in (None, digest):
        raise ValueError(_CHANGED)
    return replace(
        entry, size=clip.size, digest=digest, frames=clip.frames, seconds=clip.seconds
    ), clip


def _outlined(entry: Entry) -> tuple[Entry, Floats | None]:
    entry, picture, _ = _open(entry, 64)
    return entry, likeness.outline(picture) if picture else None


def _open(entry: Entry, side: int) -> tuple[Entry, Image.Image | None, bool]:
    if (original := entry.file) is None:
        return entry, None, False
    try:
        if entry.is_clip:
            entry, clip = open_clip(entry)
            return entry, Image.fromarray(frames.poster(clip, side)), True
        raw, digest = images.read_bytes(original)
        if entry.digest not in (None, digest):
            raise ValueError(_CHANGED)
        picture, size = images.decode(raw, at_least=side)
        return replace(entry, size=size, digest=digest), picture, True
    except ValueError as error:
        # A run has its own copy, and needs no original to be shown.
        problems = () if entry.inputs and not original.exists() else (str(error),)
        entry = replace(entry, problems=tuple(dict.fromkeys([*entry.problems, *problems])))
    for file in entry.inputs:
        with suppress(DamagedError):
            return entry, Image.fromarray(pictures.read(file)[0]), False
    return replace(entry, is_dropped=entry.is_dropped or entry.digest is None), None, False
