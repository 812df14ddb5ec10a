"""A dataset that is read a page at a time, and whole only when a question needs all of it."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunebook.data import buckets, clips, images, looks, samples, similarity
from tunebook.data.buckets import View
from tunebook.data.clips import Clip
from tunebook.data.data_file import Size
from tunebook.data.examples import partner_digest
from tunebook.data.folders import EXCLUDED
from tunebook.data.scan import VIDEO, Dataset, scan
from tunebook.data.text_data import why_no_folder
from tunebook.diffusion.entries import Entry, of_folder, of_run
from tunebook.diffusion.plan import Plan
from tunebook.errors import DamagedError, TunebookError, suggest
from tunebook.runs import record as records
from tunebook.runs.atomic import Stamp, stamp
from tunebook.runs.reader import as_run
from tunebook.runs.remote.replica import local_path
from tunebook.training.task import Pixels

FILTERS: tuple[str, ...] = ("all", "problems", "dropped", "near-duplicates", "no caption")
FILTERS += ("model-written", "excluded", "held out")
READ_AT_ONCE = 100  # a dataset up to this size is surveyed unasked
MOST_COMPARED = 30_000  # every pair is compared
_OUTLINE = 64  # the side at which a picture is read for its outline
_CHANGED = "has changed since it was read"
Source = str | os.PathLike[str] | Plan
Show = str | tuple[int, ...]  # one of FILTERS, or a bucket


@dataclass(frozen=True, eq=False)
class Tile:
    """An entry with its thumbnail, of (height, width, 3)."""

    entry: Entry  # with all that reading it has told
    picture: Pixels | None
    is_original: bool  # or else a run's crop of it
    controls: tuple["Tile", ...] = ()


class PictureIndex:
    """The entries of a folder, a plan or a run, by path. `survey` decodes them all."""

    def __init__(self, source: Source, surveys: bool = True) -> None:
        self.run, self.is_framed = None, True  # its entries say how they are cropped
        self.dataset: Dataset | None = None  # of a plain folder
        if isinstance(source, Plan):
            self.folder, self.entries = source.folder, source.planned
        elif isinstance(source, str | os.PathLike):
            self.folder = local_path(source).resolve()
            if not self.folder.is_dir():
                raise TunebookError(f"{self.folder}: {why_no_folder(self.folder)}")
            self.is_framed = records.is_run(self.folder)
            self.run = as_run(source) if self.is_framed else None
            if self.run:
                self.entries = of_run(self.run)
            else:
                self.dataset = scan(self.folder, VIDEO)
                self.entries = of_folder(self.dataset)
        else:
            raise TunebookError(
                "give a folder of pictures, such as `config.data`, or a run, or `tb.plan(config)`"
            )
        self.count = sum(entry.file is not None for entry in self.entries.values())
        self.groups: dict[str, str] | None = None  # after a survey: each look-alike's first
        self.surveyed, self.verdict = 0, looks.Verdict({}, [], [])  # by the cached embeddings
        if surveys and self.count <= READ_AT_ONCE:
            self.survey()

    def survey(self, on_progress: Callable[[], object] = lambda: None) -> None:
        """Reads every picture once, for its size, its faults and its look-alikes."""
        if self.groups is not None:
            return
        entries, outlines, digests = dict(self.entries), {}, {}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for entry, outline in pool.map(_outlined, self.entries.values()):
                entries[entry.path] = entry
                self.surveyed += entry.file is not None
                if self.surveyed % 100 == 0:
                    on_progress()
                if outline is not None and not entry.is_dropped:
                    outlines[entry.path], digests[entry.path] = outline, entry.digest
        # Of two that are alike, the later is blamed, and a copy is the one that lacks a caption.
        names = sorted(list(outlines)[:MOST_COMPARED], key=lambda name: not entries[name].caption)
        groups: dict[str, str] = {}
        # Clips of one scene look alike in any one frame, so only their exact copies count.
        stills = [name for name in names if not entries[name].is_clip]
        twins = similarity.twins(np.array([outlines[name] for name in stills])).items()
        pairs = [(stills[later], stills[at], score) for later, (at, score) in twins]
        firsts: dict[str | None, str] = {}
        for name in (name for name in names if entries[name].is_clip):
            if (first := firsts.setdefault(digests[name], name)) != name:
                pairs.append((name, first, 1))
        verdict = looks.judge(_readable(entries))
        copies = {name: look.copy_of for name, look in verdict.looks.items() if look.copy_of}
        notes = [(problem.path, problem.message) for problem in verdict.problems]
        for name, other, score in pairs:
            if digests[name] == digests[other]:
                notes.append((name, f"is a duplicate of {other}"))
            elif copies.keys().isdisjoint((name, other)):
                notes.append((name, f"looks like {other} ({score:.0%})"))
        for name, other in (*(pair[:2] for pair in pairs), *copies.items()):
            groups[name] = groups.setdefault(other, other)
        for name, note in notes:
            entries[name] = replace(entries[name], problems=(*entries[name].problems, note))
        self.entries, self.verdict, self.groups = entries, verdict, groups
        on_progress()

    def readable(self) -> list[Entry]:
        """Returns the files in use that a survey has read."""
        return _readable(self.entries)

    def views(self, entry: Entry, resolution: int | Size) -> Sequence[View]:
        """Returns a run's own crops; or for a folder, the one that this resolution would give."""
        if self.is_framed or not entry.size or entry.is_dropped:
            return entry.views
        return [View(buckets.nearest(entry.size, buckets.usual_sizes(resolution)))]

    def buckets(self, resolution: int | Size) -> dict[tuple[int, ...], int]:
        """Counts the pictures in each bucket, tall to wide. An unsurveyed folder has none."""
        trained = (e for e in self.entries.values() if not e.is_dropped and not e.held_out)
        views = (self.views(entry, resolution) for entry in trained)
        firsts = sorted(
            (crops[0] for crops in views if crops),
            key=lambda v: (v.bucket[:-2], v.size[0] / v.size[1]),
        )
        return dict(Counter(view.bucket for view in firsts))

    def select(self, show: Show, search: str, resolution: int | Size) -> list[Entry]:
        """Returns the entries of one of FILTERS or one bucket with `search` in name or caption."""
        if not isinstance(show, tuple | list) and show not in FILTERS:
            raise TunebookError(f'cannot show "{show}"; {suggest(str(show), FILTERS)}')
        if self.needs_survey(show):
            self.survey()
        groups, entries = self.groups or {}, list(self.entries.values())
        if show == "near-duplicates":
            entries = sorted((e for e in entries if e.path in groups), key=lambda e: groups[e.path])
        elif show in ("problems", "dropped"):
            entries = [e for e in entries if (e.is_dropped if show == "dropped" else e.problems)]
        elif show == "no caption":
            entries = [e for e in entries if e.file and not e.caption and not e.is_dropped]
        elif show == "model-written":
            entries = [e for e in entries if e.is_model_written]
        elif show in ("excluded", "held out"):
            entries = [e for e in entries if (e.held_out if show == "held out" else _is_out(e))]
        elif show != "all":
            sizes = ([view.bucket for view in self.views(e, resolution)] for e in entries)
            entries = [
                e
                for e, its_buckets in zip(entries, sizes, strict=True)
                if tuple(show) in its_buckets
            ]
        entries.sort(key=lambda entry: not entry.blocks_training)
        wanted = search.strip().casefold()
        return [
            e
            for e in entries
            if wanted in f"{e.path}\n{e.trained_with or e.caption or ''}".casefold()
        ]

    def needs_survey(self, show: Show) -> bool:
        is_known = show in ("all", *FILTERS[4:]) or (self.is_framed and not isinstance(show, str))
        return self.groups is None and not is_known


def _readable(entries: dict[str, Entry]) -> list[Entry]:
    return [entry for entry in entries.values() if entry.size and not entry.is_dropped]


def _is_out(entry: Entry) -> bool:
    return entry.mark == EXCLUDED


def read_tile(entry: Entry, side: int = 256) -> Tile:
    controls = []
    for slot, files in enumerate(entry.control_files):
        digest, original = partner_digest(entry, "controls", slot), files[0] if files else None
        control = Entry(entry.path, digest=digest or "", file=original, inputs=files[-1:])
        controls.append(Tile(*_open(control, side, _read_thumbnail)))
    return Tile(*_open(entry, side, _read_thumbnail), tuple(controls))


def open_clip(entry: Entry) -> tuple[Entry, Clip]:
    """Returns the measured entry and its clip. Raises ValueError with the cause."""
    assert entry.file
    clip, digest = clips.probe(entry.file), clips.digest(entry.file)
    if entry.digest not in ("", digest):
        raise ValueError(_CHANGED)
    entry = replace(entry, width=clip.size[0], height=clip.size[1], digest=digest)
    return replace(entry, frames=clip.frames, seconds=clip.seconds), clip


def _outlined(entry: Entry) -> tuple[Entry, NDArray[Any] | None]:
    return _open(entry, _OUTLINE, _read_outline)[:2]


def _shrunk(picture: Image.Image, side: int) -> NDArray[Any]:
    if side == _OUTLINE:
        return similarity.outline(picture)
    picture.thumbnail((side, side))
    return np.asarray(picture)


def _read(stamped: Stamp, is_clip: bool, side: int) -> tuple[dict[str, Any], NDArray[Any]]:
    """Returns what reading a file tells, and its thumbnail or outline."""
    if is_clip:
        entry, clip = open_clip(Entry("", file=stamped[0]))
        facts = {key: getattr(entry, key) for key in ("digest", "frames", "seconds")}
        picture, size = Image.fromarray(clips.poster(clip, side)), clip.size
    else:
        raw, digest = images.read_bytes(stamped[0])
        (picture, size), facts = images.decode(raw, at_least=side), {"digest": digest}
    return facts | {"width": size[0], "height": size[1]}, _shrunk(picture, side)


# After an edit the folder is listed again, but a file that has not changed is not read again.
_read_thumbnail, _read_outline = lru_cache(100)(_read), lru_cache(MOST_COMPARED)(_read)


def _open(
    entry: Entry, side: int, read: Callable[[Stamp, bool, int], tuple[dict[str, Any], NDArray[Any]]]
) -> tuple[Entry, NDArray[Any] | None, bool]:
    if (original := entry.file) is None:
        return entry, None, False
    try:
        facts, shown = read(stamp(original), entry.is_clip, side)
        if entry.digest not in ("", facts["digest"]):
            raise ValueError(_CHANGED)
        return replace(entry, **facts), shown, True
    except ValueError as error:
        # A run has its own copy, and needs no original to be shown.
        problems = () if entry.inputs and not original.exists() else (str(error),)
        entry = replace(entry, problems=tuple(dict.fromkeys([*entry.problems, *problems])))
    for file in entry.inputs:
        with suppress(DamagedError):
            return entry, _shrunk(Image.fromarray(samples.read_strip(file)[0]), side), False
    if not entry.digest:  # it has never been read
        entry = replace(entry, is_dropped=True, blocks_training=not _is_out(entry))
    return entry, None, False
