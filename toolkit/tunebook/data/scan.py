"""The dataset check: every item and every problem, before any model loads."""

import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tunebook.data import clips, images, similarity
from tunebook.data.captions import Finder, Home, read_captions
from tunebook.data.config import DatasetConfig
from tunebook.data.data_file import DataFile
from tunebook.data.folders import (
    EXCLUDED,
    HELD_OUT,
    MARKS_FILE,
    Marks,
    Problem,
    finder,
    list_files,
    listed_problems,
    plain,
    read_marks,
)
from tunebook.data.layout import Role, dataset_configs, describe, read_layout, unused_beside
from tunebook.errors import counted, printable

_SONG_SUFFIXES = (".mid", ".midi", ".kar", ".rmi", ".smf")
_UNSUPPORTED = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"}
_UNSUPPORTED |= {".exr", ".jp2", ".jxl", ".psd", ".svg", ".tga"}


@dataclass(frozen=True, repr=False)
class Findings:
    folder: Path
    items: list[DataFile]
    problems: list[Problem]
    notes: list[str] = field(default_factory=list)  # what was understood of its layout
    excluded: list[str] = field(default_factory=list)  # by its marks, and so not read

    def __repr__(self) -> str:
        captioned = sum(item.caption is not None for item in self.items)
        moving = sum(item.frames is not None for item in self.items)
        played = sum(item.notes is not None for item in self.items)
        counts = file_counts(len(self.items) - moving - played, moving, played)
        counts += f", {captioned} with a caption"
        summary = f"{self.folder.name}: {counts}, {counted(len(self.problems), 'problem')}"
        return listed_problems(printable("\n  ".join([summary, *self.notes])), self.problems)

    def visuals(self) -> list[str]:
        """Returns the paths of the pictures and clips, unreadable and excluded ones too."""
        unread = (each.path for each in self.problems if each.blocks_training)
        pictures = [path for path in unread if path.lower().endswith(tuple(images.SUFFIXES))]
        endings = *images.SUFFIXES, *clips.SUFFIXES
        pictures += [path for path in self.excluded if path.lower().endswith(endings)]
        return [*(item.path for item in self.items if not item.notes), *pictures]

    def to_dict(self) -> dict[str, Any]:
        """Returns what `tunebook check --json` prints."""
        keys = ("width", "height", "frames", "notes", "seconds")
        return {
            "items": [
                {"path": item.path, "caption": item.caption}
                | {key: value for key in keys if (value := getattr(item, key))}
                | ({"repeats": item.repeats} if item.repeats > 1 else {})
                | ({"is_class": True} if item.is_class else {})
                | ({"held_out": True} if item.held_out else {})
                for item in self.items
            ],
            "problems": [asdict(problem) for problem in self.problems],
        } | {key: value for key in ("notes", "excluded") if (value := getattr(self, key))}


def with_layout(findings: Findings) -> Findings:
    """Returns the findings with what the folder's layout says of each picture and clip."""
    layout = read_layout(findings.visuals(), excluded=findings.excluded)
    items = [
        replace(
            item, caption=item.caption or role.label, repeats=role.repeats, is_class=role.is_class
        )
        for item in findings.items
        if (role := Role() if item.notes else layout.roles.get(item.path))
    ]
    roles = {item.path: layout.roles[item.path] for item in items if not item.notes}
    notes = describe(roles, layout.notes + unused_beside(findings.folder, layout))
    notes += describe_marks(findings)
    problems = [each for each in findings.problems if not layout.leaves_out(each.path)]
    return replace(findings, items=items, problems=problems + layout.problems, notes=notes)


def describe_marks(findings: Findings) -> list[str]:
    held_out = [item.path for item in findings.items if item.held_out]
    return [
        f"{MARKS_FILE}: {verb} {', '.join(names[:5])}"
        + f" and {len(names) - 5:,} more" * (len(names) > 5)
        for verb, names in (("excludes", findings.excluded), ("holds out", held_out))
        if names
    ]


@dataclass(frozen=True)
class Medium:
    """One kind of file that a job trains on."""

    noun: str
    formats: str  # for a message that none was found
    needs: str  # for a message that some were found, which this model does not read
    suffixes: Collection[str]
    takes: Callable[[Path], bool]
    # Yields the file with what reading it tells, and any lesser problems. Raises ValueError.
    read: Callable[[DataFile], Iterable[DataFile | Problem]]
    # Marks the files to hold out, where a config names no folder of them.
    hold_out: Callable[[DatasetConfig, list[DataFile]], list[DataFile]] = similarity.hold_out


def _read_picture(item: DataFile) -> Iterator[DataFile]:
    raw, digest = images.read_bytes(item.file)
    _, (width, height) = images.decode(raw, at_least=64)
    yield replace(item, digest=digest, width=width, height=height)


def _read_clip(item: DataFile) -> Iterator[DataFile]:
    clip, digest = clips.probe(item.file), clips.digest(item.file)
    sized = replace(item, digest=digest, width=clip.size[0], height=clip.size[1])
    yield replace(sized, frames=clip.frames, seconds=clip.seconds)


PICTURES = Medium(
    noun="picture",
    formats="pictures (JPEG, PNG, WebP, HEIC, AVIF, TIFF, BMP or GIF)",
    needs="its pictures need a diffusion model",
    suffixes=images.SUFFIXES,
    takes=lambda file: file.suffix.lower() in images.SUFFIXES,
    read=_read_picture,
)
CLIPS = Medium(
    noun="clip",
    formats="clips (such as MP4, MOV, MKV or WebM)",
    needs="its clips need a video model",
    suffixes=clips.SUFFIXES,
    takes=clips.is_clip,
    read=_read_clip,
)
VIDEO = (PICTURES, CLIPS)  # of two media that take a file, such as a GIF, the later reads it
# Reading a song is the MIDI job's part. Any check can tell that a folder holds some.
SONG_FILES = Medium(
    noun="song",
    formats="MIDI files (.mid, .midi, .kar, .rmi or .smf)",
    needs='its MIDI files need a T5 model, such as "google-t5/t5-small"',
    suffixes=_SONG_SUFFIXES,
    takes=lambda file: file.name.lower().endswith(_SONG_SUFFIXES),
    read=lambda item: [item],
)
EVERY_MEDIUM = (*VIDEO, SONG_FILES)


def check_folder(
    folder: Path, media: Sequence[Medium], without: Collection[Path | None] = ()
) -> Findings:
    """Reads every file of these media. Without CLIPS, a GIF is read as its first frame."""
    return read_listing(folder, list_folder(folder, media, without), media)


@dataclass(frozen=True)
class Listing:
    """What a folder holds, as far as that is known without decoding."""

    every_file: dict[str, Path]  # of the media that were asked for
    captions: dict[str, str]
    homes: dict[str, list[Home]]
    marks: Marks
    problems: list[Problem]

    @cached_property
    def find(self) -> Finder:
        return Finder(self.every_file)

    @property
    def excluded(self) -> list[str]:
        return [name for name in self.every_file if self.marks.use.get(name) == EXCLUDED]

    @property
    def files(self) -> dict[str, Path]:
        """Those that are not excluded."""
        use = self.marks.use
        return {name: file for name, file in self.every_file.items() if use.get(name) != EXCLUDED}


def list_folder(
    folder: Path, media: Sequence[Medium], without: Collection[Path | None] = ()
) -> Listing:
    files, problems = list_files(folder, without)
    suffixes = {name: posixpath.splitext(name)[1].lower() for name in files}
    chosen = {name: medium for name in files if (medium := _medium_of(files[name], media))}
    if not chosen and not problems:
        found = set(suffixes.values())
        others = (each for each in EVERY_MEDIUM if all(each.noun != read.noun for read in media))
        hints = [each.needs for each in others if not found.isdisjoint(each.suffixes)]
        cause = "holds no " + " or ".join(each.formats for each in media)
        problems.append(Problem(str(folder), "; ".join([cause, *hints])))
    marks, mark_problems = read_marks(files)
    excluded = {name for name in chosen if marks.use.get(name) == EXCLUDED}
    problems += [
        Problem(name, "is in a format that is not read, so it is left out; save it as PNG", False)
        for name in files
        if suffixes[name] in _UNSUPPORTED and PICTURES in media
    ]
    visuals = [name for name, medium in chosen.items() if medium in VIDEO]
    problems += mark_problems + dataset_configs(files)
    noun = next(iter(chosen.values())).noun if chosen and not visuals else "picture"
    captions, homes, faults = read_captions(files, list(chosen), CLIPS in media, noun, excluded)
    problems += [each for each in faults if each.path not in excluded]
    if chosen and len(excluded) == len(chosen):
        problems.append(Problem(str(folder), f"every {noun} is excluded; include some again"))
    return Listing({name: files[name] for name in chosen}, captions, homes, marks, problems)


def _medium_of(file: Path, media: Sequence[Medium]) -> Medium | None:
    return next((each for each in reversed(media) if each.takes(file)), None)


def check_listed(folder: Path, captions: Mapping[str, str], media: Sequence[Medium]) -> Findings:
    """Reads only the files that are named, with these captions."""
    named = {name: plain(name) for name in captions}
    find = finder(folder)
    files = {named[name]: find(name) for name in captions}
    texts = {named[name]: text.strip() for name, text in captions.items() if text.strip()}
    return read_listing(folder, Listing(files, texts, {}, *read_marks(files)), media)


def read_listing(
    folder: Path, listing: Listing, media: Sequence[Medium], only: Collection[str] | None = None
) -> Findings:
    files = {name: file for name, file in listing.files.items() if only is None or name in only}
    problems = list(listing.problems)

    def inspect(name: str) -> list[DataFile | Problem]:
        medium, mark = _medium_of(files[name], media) or media[0], listing.marks.use.get(name)
        known = DataFile(name, listing.captions.get(name), file=files[name], mark=mark)
        try:
            return list(medium.read(replace(known, held_out=mark == HELD_OUT)))
        except ValueError as error:
            return [Problem(name, str(error))]

    with images.strict(), ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        results = [result for own in pool.map(inspect, files) for result in own]
    items = [result for result in results if isinstance(result, DataFile)]
    problems += [result for result in results if isinstance(result, Problem)]

    firsts: dict[str, str] = {}
    for item in sorted(items, key=lambda item: not item.caption):  # a copy often lacks one
        if (first := firsts.setdefault(item.digest, item.path)) != item.path:
            problems.append(Problem(item.path, f"is a duplicate of {first}", False))
    problems.sort(key=lambda problem: problem.path)
    return Findings(folder, items, problems, excluded=listing.excluded)


def file_counts(pictures: int, moving: int, played: int = 0) -> str:
    """Returns words such as "3 clips and 1 picture"."""
    counts = {"MIDI file": played, "clip": moving, "picture": pictures}
    return " and ".join(counted(n, noun) for noun, n in counts.items() if n) or "0 pictures"
